"""From risks to a choice of strength."""

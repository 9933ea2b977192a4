"""From risks to a choice of hyperparameters."""

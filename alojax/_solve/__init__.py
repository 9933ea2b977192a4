"""Find the optimum, and differentiate it."""

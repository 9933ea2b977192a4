"""The search over many hyperparameters at once, by the gradient of the risk."""

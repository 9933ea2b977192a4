"""Leave-one-out for a problem that has too many outputs to form its Hessian."""

"""Many problems tuned in one call."""

"""Many problems that are tuned side by side, for `tune_each`."""

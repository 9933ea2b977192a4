"""Cross-validation by refits, of a `Model` or a black box."""

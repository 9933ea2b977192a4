"""`Risk`: how it is built from held-out predictions, its standard error, and what it prints."""

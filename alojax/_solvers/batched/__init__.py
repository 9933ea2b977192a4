"""Many problems, or many refits of one, side by side."""

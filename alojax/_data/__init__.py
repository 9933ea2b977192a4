"""Data as users hold it: arrays, frames and their labels, the domains of values, and how a computation ended."""

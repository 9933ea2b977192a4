"""Fits on subsets of the rows: learning curves and risk monotonization."""

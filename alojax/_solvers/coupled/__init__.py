"""Losses that couple the rows: shared parameters, and Cox's partial likelihood."""

"""Refits without some rows: how to solve them, in what order, and when enough have been made."""

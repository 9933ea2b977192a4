"""Weakly convex penalties, whose fits are local minima."""

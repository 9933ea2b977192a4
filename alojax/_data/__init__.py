"""Conversion of users' arrays and data frames, the domains of values, and status codes."""

"""The checks and conversions that precede a public call's work, and the sets of rows to hold out."""

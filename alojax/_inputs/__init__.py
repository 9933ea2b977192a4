"""What a public call does before its work: checks, conversions and sets of rows."""

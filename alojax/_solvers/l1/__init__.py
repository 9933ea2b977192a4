"""A smooth loss under an ℓ1 penalty."""

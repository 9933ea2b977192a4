"""A smooth loss under a smooth penalty."""

"""Designs, and factors of the matrices that are formed from them."""

"""The two ways to run an algorithm: in NumPy on the host at exact sizes, or in JAX at fixed shapes."""

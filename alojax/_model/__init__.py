"""What the engine asks of what users supply: losses, metrics, links and kernels, and the `Model` that joins them."""

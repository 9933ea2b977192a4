"""The interfaces of losses, metrics, links and kernels, and the `Model` that joins a loss to a penalty."""

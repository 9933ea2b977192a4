"""Weighted Gram matrices."""

import jax.numpy as jnp
from jax import Array, lax

from .._shards import is_spread

_ROW_BLOCK = 2048


def gram(design: Array, d: Array) -> Array:
    """``design · diag(d) · designᵀ``, in the design's precision.

    Large ones go by blocks of rows, which spares a scaled copy of the design, and skip the upper right quarter, since
    XLA has no symmetric product. Rows that are spread over devices do not, since cutting a block would gather them.
    """
    (size, rows), d = design.shape, d.astype(design.dtype)
    if size <= 256 or rows <= _ROW_BLOCK or is_spread(design):
        return (design * d) @ design.T
    half, blocks = size // 2, -(-rows // _ROW_BLOCK)
    width = -(-rows // blocks)

    def add_block(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * width, rows - width)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(design, start, width, axis=1)
        scaled = block * jnp.where(
            start + jnp.arange(width) >= index * width, lax.dynamic_slice(d, [start], [width]), 0
        )
        return sums[0] + scaled[:half] @ block[:half].T, sums[1] + scaled[half:] @ block.T

    zeros = (jnp.zeros((half, half), d.dtype), jnp.zeros((size - half, size), d.dtype))
    upper, lower = lax.fori_loop(0, blocks, add_block, zeros)
    return jnp.block([[upper, lower[:, :half].T], [lower]])

"""Weighted Gram matrices."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from .._shards import is_spread

_ROW_BLOCK, _BANDS = 2048, 4


def gram(design: Array, d: Array) -> Array:
    """``design · diag(d) · designᵀ``, in the design's precision.

    Large ones go by blocks of rows, which spares a scaled copy of the design, and skip most of the upper triangle,
    as XLA has no symmetric product. Rows that are spread over devices do not, since cutting a block would gather them.
    """
    (size, rows), d = design.shape, d.astype(design.dtype)
    if size <= 256 or rows <= _ROW_BLOCK or is_spread(design):
        return (design * d) @ design.T
    blocks, edges = -(-rows // _ROW_BLOCK), [size * band // _BANDS for band in range(_BANDS + 1)]
    width, bands = -(-rows // blocks), list(itertools.pairwise(edges))

    def add_block(index: Array, sums: list[Array]) -> list[Array]:
        start = jnp.minimum(index * width, rows - width)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(design, start, width, axis=1)
        own = jnp.where(start + jnp.arange(width) >= index * width, lax.dynamic_slice(d, [start], [width]), 0)
        return [
            total + (block[low:high] * own) @ block[:high].T for total, (low, high) in zip(sums, bands, strict=True)
        ]

    sums = lax.fori_loop(0, blocks, add_block, [jnp.zeros((high - low, high), d.dtype) for low, high in bands])
    lower = jnp.concatenate([jnp.pad(total, ((0, 0), (0, size - total.shape[1]))) for total in sums])
    return jnp.where(jnp.tri(size, dtype=bool), lower, lower.T)

"""ALO for rows that have several outputs. With ``Q = XᵢGXᵢᵀ`` and ``D`` the row's own K×K curvature, taking away a
fraction ``f`` of it moves its predictions by ``fQ(I − fDQ)⁻¹g``."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .local import Local

_CHUNK_NUMBERS = 2**22


def shifts_without(local: Local, fraction: Array) -> tuple[Array, Array, Array]:
    """Each row's shift, its leverage, and how much leaving it out amplifies errors."""

    def chunk(index: Array) -> tuple[Array, Array, Array]:
        _, q, leverage, gains = _blocks(local, index, fraction)
        shift = fraction[index, None] * _times(q, _times(gains, local.g[index]))
        return shift, leverage, abs(jnp.diagonal(gains, axis1=1, axis2=2)).max(axis=1)

    return _by_chunks(local, chunk)


def variances(local: Local) -> Array:
    """Each row's ``q`` or, with several outputs that share no factor, its ``Q``."""
    if local.problem.outputs is not None and not local.problem.shares_factor:
        return _by_chunks(local, lambda index: _blocks(local, index, jnp.ones(len(local.z)))[1])
    white = local.root @ local.problem.design
    return jnp.sum(white * local.solve(white), axis=0)


def _by_chunks(local: Local, read: Callable[[Array], Any]) -> Any:
    rows, outputs = local.z.shape
    width = -(-rows // min(-(-rows * outputs * len(local.root) // _CHUNK_NUMBERS), rows))
    found = lax.map(jax.checkpoint(read), jnp.minimum(jnp.arange(rows + -rows % width), rows - 1).reshape(-1, width))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:rows], found)


def row_steps(local: Local, index: Any, fraction: Array, *forces: Array) -> list[Array]:
    """For each array of forces, the step that it causes through each of some rows, once that row is gone."""
    solved, _, _, gains = _blocks(local, index, fraction)
    return [_times(solved.mT, _times(gains, each[index])) for each in forces]


def _blocks(local: Local, index: Array, fraction: Array) -> tuple[Array, Array, Array, Array]:
    """For some rows: the steps that unit forces cause, ``Q``, the leverage, and ``(I − fDQ)⁻¹``."""
    white, d = local.whiten(index), local.d[index]
    solved = local.solve(white.reshape(-1, len(local.root)).T).T.reshape(white.shape)
    q = (white @ solved.mT).astype(d.dtype)
    leaving = d @ q if d.ndim == 3 else d[:, None, None] * q
    gains = jax.vmap(_inverse)(jnp.eye(q.shape[1]) - fraction[index, None, None] * leaving)
    return solved, q, jnp.trace(leaving, axis1=1, axis2=2), gains


def _times(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[:, None], axis=2)


def _inverse(matrix: Array) -> Array:
    """By Gauss–Jordan elimination. LAPACK takes longer to call on so small a matrix, and in a batch can deadlock."""
    places = jnp.arange(len(matrix))

    def eliminate(table: Array, column: Array) -> tuple[Array, None]:
        pivot = jnp.argmax(jnp.where(places >= column, abs(table[:, column]), -1))
        unit = table[pivot] / table[pivot, column]
        table = jnp.where((places == pivot)[:, None], table[column], table)
        return jnp.where((places == column)[:, None], unit, table - table[:, column, None] * unit), None

    return lax.scan(eliminate, jnp.hstack([matrix, jnp.eye(len(matrix))]), places)[0][:, len(matrix) :]

"""Dense factorizations and solves for both backends. A failure gives NaN, as in JAX, and raises nothing.

NumPy and SciPy each load their own BLAS, whose thread pools compete for cores. So large matrices go to NumPy, and SciPy
gets only work that it does in one thread.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from .arrays import Array, Numeric, xp
from .choice import accelerator, on_host
from .compilation import fetch, placed, program
from .control import opaque
from .derivatives import with_derivative
from .sharding import is_sharded

R = TypeVar("R")


_ONE_THREAD = 96
"""Up to this size, a factorization is too small for LAPACK to start threads."""
_CACHED_NUMBERS, _ROW_BLOCK, _BANDS = 2**20, 2048, 4
_WORTH_SENDING = 768
"""From this size, an eigendecomposition is faster on an accelerator, compilation included."""
_TINY = 16
"""Up to this size, elimination in JAX is quicker than a call to LAPACK."""


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of a matrix or a stack of them. Only the lower triangle is read."""
    if not on_host():
        return lax.linalg.cholesky(jnp.asarray(matrix), symmetrize_input=False)
    if matrix.ndim == 3:
        return np.array([cholesky(each) for each in matrix])
    if 0 < len(matrix) <= _ONE_THREAD:
        lower, failed = _lapack("potrf", matrix.dtype)(matrix, lower=True)
        return lower * np.nan if failed else lower
    return _or_nan(np.linalg.cholesky, matrix, lambda: matrix * np.nan)


def triangular_solve(lower: Array, right: Array, transposed: bool = False, unit_diagonal: bool = False) -> Array:
    """``lower⁻¹ · right``, for a vector or a few columns."""
    if not on_host():
        return jax.scipy.linalg.solve_triangular(lower, right, int(transposed), True, unit_diagonal)
    if not right.size:
        return right
    solve, options = _lapack("trtrs", lower.dtype), {"unitdiag": unit_diagonal}
    if lower.flags.f_contiguous:  # type: ignore[union-attr]
        found, failed = solve(lower, right, lower=True, trans=transposed, **options)
    else:
        found, failed = solve(lower.T, right, lower=False, trans=not transposed, **options)
    return found * np.nan if failed else found


def cholesky_solve(lower: Array, right: Array) -> Array:
    return triangular_solve(lower, triangular_solve(lower, right), transposed=True)


def triangular_inverse(lower: Array) -> Array:
    """The inverse of a lower triangular matrix, or of each of a stack."""
    size, half = lower.shape[-1], lower.shape[-1] // 2
    if not on_host():
        return triangular_solve(lower, jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape))
    if lower.ndim == 3:
        return np.array([triangular_inverse(each) for each in lower])
    if size <= _ONE_THREAD:
        return _lapack("trtri", lower.dtype)(lower, lower=True)[0] if size else lower
    inverse = np.zeros(lower.shape, lower.dtype)
    inverse[:half, :half] = triangular_inverse(lower[:half, :half])
    inverse[half:, half:] = triangular_inverse(lower[half:, half:])
    inverse[half:, :half] = -(inverse[half:, half:] @ lower[half:, :half]) @ inverse[:half, :half]
    return inverse


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors, from the lower triangle."""
    if not on_host():
        return jnp.linalg.eigh(matrix, symmetrize_input=False)
    if len(matrix) >= _WORTH_SENDING and accelerator() is not None:
        return jax.tree.map(np.array, fetch(program(eigh)(placed(matrix))))
    return _or_nan(np.linalg.eigh, matrix, lambda: (np.full(len(matrix), np.nan), matrix * np.nan))


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition."""
    if not on_host():
        left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
        return left, values, right
    rank, void = min(matrix.shape), np.full(matrix.shape, np.nan)
    thin = functools.partial(np.linalg.svd, full_matrices=False)
    return _or_nan(thin, matrix, lambda: (void[:, :rank], void[0, :rank], void[:rank]))


def solve(matrix: Array, right: Array) -> Array:
    """``matrix⁻¹ · right``, by LU factorization."""
    if not on_host():
        return jnp.linalg.solve(matrix, right)
    return _or_nan(lambda matrix: np.linalg.solve(matrix, right), matrix, lambda: right * np.nan)


@with_derivative(lambda inverse, _, changes: -inverse @ changes[0] @ inverse)
def inverses(matrices: Array) -> Array:
    """The inverse of each of a stack of matrices."""
    if not on_host():
        if matrices.shape[1] <= _TINY:
            return jax.vmap(_by_elimination)(matrices)
        in_turn = functools.partial(lax.map, jnp.linalg.inv)
        return opaque(functools.partial(lax.platform_dependent, cpu=in_turn, default=jnp.linalg.inv), matrices)
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        return np.stack([solve(matrix, np.eye(len(matrix))) for matrix in matrices])


def gram(matrix: Array, weights: Array) -> Array:
    """``matrix · diag(weights) · matrixᵀ``, in the matrix's precision, for weights of any sign."""
    weights = weights.astype(matrix.dtype)
    return _host_gram(matrix, weights) if on_host() else _jax_gram(matrix, weights)


def _host_gram(matrix: Array, weights: Array) -> Array:
    """As ``B·Bᵀ`` for ``B = matrix·√|weights|``, which NumPy computes with half the operations of a general product."""
    if np.count_nonzero(weights < 0) > np.count_nonzero(weights > 0):
        return -_host_gram(matrix, -weights)
    size, rows = matrix.shape
    total, width = np.zeros((size, size), matrix.dtype), max(_CACHED_NUMBERS // max(size, 1), 4 * size)
    for start in range(0, rows, width):
        block, own = matrix[:, start : start + width], weights[start : start + width]
        if 2 * np.count_nonzero(own) < len(own):
            block, own = block[:, own != 0], own[own != 0]
        block = block * np.sqrt(np.abs(own))
        total += block @ block.T
        if (own < 0).any():
            concave = block[:, own < 0]
            total -= 2 * (concave @ concave.T)
    return total


def _jax_gram(matrix: Array, weights: Array) -> Array:
    """A large product goes by blocks of rows, to avoid a scaled copy, and skips most of the upper triangle.

    Sharded rows take one plain product, because slicing them would gather them on one device.
    """
    size, rows = matrix.shape
    if size <= 256 or rows <= _ROW_BLOCK or is_sharded(matrix):
        return (matrix * weights) @ matrix.T
    blocks, edges = -(-rows // _ROW_BLOCK), [size * band // _BANDS for band in range(_BANDS + 1)]
    width, bands = -(-rows // blocks), list(itertools.pairwise(edges))

    def add_block(index: Array, sums: list[Array]) -> list[Array]:
        start = jnp.minimum(index * width, rows - width)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(matrix, start, width, axis=1)
        own = jnp.where(start + jnp.arange(width) >= index * width, lax.dynamic_slice(weights, [start], [width]), 0)
        pairs = zip(sums, bands, strict=True)
        return [total + (block[low:high] * own) @ block[:high].T for total, (low, high) in pairs]

    sums = lax.fori_loop(0, blocks, add_block, [jnp.zeros((high - low, high), matrix.dtype) for low, high in bands])
    lower = jnp.concatenate([jnp.pad(total, ((0, 0), (0, size - total.shape[1]))) for total in sums])
    return jnp.where(jnp.tri(size, dtype=bool), lower, lower.T)


def diagonal_of(matrix: Array) -> Array:
    """The diagonal over the last two axes. In JAX it is a strided slice, which XLA can fuse."""
    if on_host():
        return matrix.diagonal(0, -2, -1)
    side = matrix.shape[-1]
    return lax.slice_in_dim(matrix.reshape(*matrix.shape[:-2], side * side), 0, side * side, side + 1, axis=-1)


def plus_diagonal(matrix: Array, diagonal: Numeric) -> Array:
    """``matrix + diag(diagonal)``, in place on the host. Both may have leading axes."""
    if not on_host():
        return matrix + (jnp.asarray(diagonal)[..., None] * jnp.eye(matrix.shape[-1])).astype(matrix.dtype)
    np.einsum("...ii->...i", matrix)[:] += diagonal
    return matrix


def diagonally_dominant(matrices: Array, least: Array) -> Array:
    """The matrices with a new diagonal, at least ``least``, that makes them positive definite.

    After rows and columns are divided by ``√least``, each diagonal entry exceeds the absolute sum of the rest of its
    row.
    """
    apart = matrices * (1 - (identity := xp.eye(matrices.shape[-1])))
    roots = xp.where(least > 0, least**-0.5, 0)
    others = xp.sum(xp.abs(apart) * roots[..., None, :], axis=-1) * roots
    return apart + (least * xp.maximum(1.1 * others, 1))[..., None, :] * identity


def _by_elimination(matrix: Array) -> Array:
    """The inverse by Gauss–Jordan elimination, which unlike LAPACK is safe under ``vmap`` in JAX 0.10."""
    places = jnp.arange(len(matrix))

    def eliminate(table: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        pivot = jnp.argmax(jnp.where(places >= column, abs(table[:, column]), -1))
        unit = table[pivot] / table[pivot, column]
        table = jnp.where((places == pivot)[:, None], table[column], table)
        return jnp.where((places == column)[:, None], unit, table - table[:, column, None] * unit), None

    return lax.scan(eliminate, jnp.hstack([matrix, jnp.eye(len(matrix))]), places)[0][:, len(matrix) :]


@functools.cache
def _lapack(name: str, dtype: np.dtype) -> Callable[..., Any]:
    return scipy.linalg.get_lapack_funcs(name, dtype=dtype)


def _or_nan(factorize: Callable[[Array], R], matrix: Array, void: Callable[[], R]) -> R:
    try:
        return factorize(matrix) if np.isfinite(matrix.sum()) else void()
    except np.linalg.LinAlgError:
        return void()

"""A kernel model as ridge on as many features as there are rows, whose inner products are the kernel's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._batch import is_traced, opaque
from ._function import call_for_scalar, name_of
from ._precision import LOST_DIGITS, compiled, eps

_BLOCK_NUMBERS, _CHECKED_ROWS = 2**22, 64


class Expansion(NamedTuple):
    """The features of a row x are ``mixing @ kernel(rows, x)``.

    Attributes
    ----------
    values
        The kernel matrix's eigenvalues, ascending. ``mixing`` is 0 for those that rounding cannot tell from 0.
    """

    kernel: Callable[..., Any]
    rows: Array
    mixing: Array
    values: Array

    def resolves(self, strength: Array, curvature: Array) -> Array:
        """Whether the matrix's rounding leaves three digits of a fit whose loss has at most this curvature."""
        kept = _kept(self.values)
        # A direction that was dropped may not be exactly empty, and only a penalty makes that harmless.
        least = jnp.where(kept.all() | (strength == 0), jnp.where(kept, self.values, jnp.inf).min(), 0)
        return ~(eps() * self.values[-1] * curvature > LOST_DIGITS * (strength + curvature * least))


def expand(kernel: Callable[..., Any], X: Array) -> tuple[Array, Expansion]:
    """The features of the rows, which are NaN if the kernel is not positive semidefinite."""
    matrix = kernel_matrix(kernel, X, X)
    mixing, values = _whiten(matrix)
    features = matrix @ mixing.T * jnp.where(_is_semidefinite(matrix, values), 1, jnp.nan)
    return features, Expansion(kernel, X, mixing, values)


def kernel_matrix(kernel: Callable[..., Any], X: Array, rows: Array) -> Array:
    """(len(X), len(rows)). It goes by blocks, since each entry may pass through a whole row's worth of numbers."""

    @jax.checkpoint
    def against_all(a: Array) -> Array:
        return jax.vmap(lambda b: call_for_scalar(kernel, "kernel", "Write it for two rows of X.", a, b))(rows)

    return lax.map(against_all, X, batch_size=max(1, _BLOCK_NUMBERS // max(rows.size, 1)))


def check_kernel(kernel: Callable[..., Any], X: Array) -> None:
    """Raise if some of the rows show that this is no kernel."""
    passed = _passes(kernel, X[np.linspace(0, len(X) - 1, min(len(X), _CHECKED_ROWS)).astype(int)])
    if not is_traced(passed) and not passed:
        raise ValueError(
            f"The kernel {name_of(kernel)} gives a matrix that is not finite, symmetric and positive semidefinite. "
            "Give a similarity such as kernels.Rbf(), and not a distance."
        )


@compiled
def _passes(kernel: Callable[..., Any], X: Array) -> Array:
    matrix = kernel_matrix(kernel, X, X)
    return _is_semidefinite(matrix, opaque(jnp.linalg.eigvalsh, matrix))


def _is_semidefinite(matrix: Array, values: Array) -> Array:
    margin = eps() ** 0.5 * values[-1]
    return (values[0] >= -margin) & (abs(matrix - matrix.T).max() <= margin)


def _kept(values: Array) -> Array:
    return values > 8 * eps() * values[-1]


@jax.custom_jvp
def _whiten(matrix: Array) -> tuple[Array, Array]:
    """A ``mixing`` for which ``mixing @ matrix @ mixing.T`` is the identity, and the eigenvalues as constants."""
    values, vectors = opaque(jnp.linalg.eigh, matrix)
    return (vectors * jnp.where(_kept(values), lax.rsqrt(values), 0)).T, values


@_whiten.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # No fit depends on a rotation of the features, so take the change that has none. Eigenvectors' would be infinite.
    mixing, values = _whiten(*primals)
    with jax.default_matmul_precision("highest"):
        change = mixing @ tangents[0] @ mixing.T @ mixing
    return (mixing, values), (-change / 2, jnp.zeros_like(values))

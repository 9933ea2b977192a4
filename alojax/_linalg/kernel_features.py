"""A kernel model as ridge on as many features as there are rows, whose inner products are the kernel's."""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import fetch, program
from .._backend.control import opaque
from .._backend.derivatives import with_derivative
from .._backend.lapack import eigh
from .._backend.precision import LOST_DIGITS, eps, in_float64, working_dtype
from .._data.types import JaxFunction
from .._inputs.sizes import is_on_accelerator
from .._model.kernel import is_semidefinite, kernel_matrix


class KernelFeatures(NamedTuple):
    """The features of a row x are ``mixing @ kernel(rows, x)``.

    Attributes
    ----------
    values
        The kernel matrix's eigenvalues, ascending. ``mixing`` is 0 for those that rounding cannot tell from 0.
    """

    kernel: JaxFunction
    rows: Array
    mixing: Array
    values: Array

    def resolves(self, strength: Array, curvature: Array) -> Array:
        """Whether the matrix's rounding leaves three digits of a fit whose loss has at most this curvature."""
        kept = _kept(self.values)
        # A direction that was dropped may not be exactly empty, and only a penalty makes that harmless.
        least = xp.where(kept.all() | (strength == 0), xp.where(kept, self.values, np.inf).min(), 0)
        return ~(eps() * self.values[-1] * curvature > LOST_DIGITS * (strength + curvature * least))


def kernel_features(kernel: JaxFunction, X: Array) -> tuple[Array, KernelFeatures]:
    """The features of the rows, which are NaN if the kernel is not positive semidefinite."""
    features, *found = _features(kernel, X)
    rows, mixing, values = in_float64(fetch((X, *found))) if is_on_accelerator(X) else (X, *found)
    return features, KernelFeatures(kernel, rows, mixing, values)


@program
def _features(kernel: JaxFunction, X: Array) -> tuple[Array, Array, Array]:
    X = X.astype(working_dtype(), copy=False)
    matrix = kernel_matrix(kernel, X, X)
    mixing, values = _whiten(matrix)
    features = matrix @ mixing.T * xp.where(is_semidefinite(matrix, values), 1, np.nan)
    return features, mixing, values


def _kept(values: Array) -> Array:
    return values > 8 * eps() * values[-1]


def _without_rotation(found: tuple[Array, Array], _: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """The derivative with no rotation of the features, which no fit depends on. Eigenvectors' can be infinite."""
    mixing, values = found
    return -(mixing @ changes[0] @ mixing.T @ mixing) / 2, xp.zeros_like(values)


@with_derivative(_without_rotation)
def _whiten(matrix: Array) -> tuple[Array, Array]:
    """A ``mixing`` for which ``mixing @ matrix @ mixing.T`` is the identity, and the eigenvalues as constants."""
    values, vectors = opaque(eigh, matrix)
    return (vectors * xp.where(_kept(values), values**-0.5, 0)).T, values

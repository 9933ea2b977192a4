"""A kernel model as ridge on n features Φ of its n rows, with ``ΦΦᵀ`` equal to the kernel matrix K."""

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
        The eigenvalues of K, ascending. ``mixing`` has a row of zeros for each that is below rounding error.
    """

    kernel: JaxFunction
    rows: Array
    mixing: Array
    values: Array

    def resolves(self, strength: Array, curvature: Array) -> Array:
        """Whether K's rounding leaves a fit three digits, if the loss's second derivative is at most ``curvature``."""
        kept = _kept(self.values)
        # A dropped eigenvalue may not be exactly 0, which is harmless only under a penalty.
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
    """``dM = −M·dK·MᵀM / 2``, which keeps ``MKMᵀ = I``.

    It omits the rotation of the eigenvectors, which changes no fit and is infinite at repeated eigenvalues.
    """
    mixing, values = found
    return -(mixing @ changes[0] @ mixing.T @ mixing) / 2, xp.zeros_like(values)


@with_derivative(_without_rotation)
def _whiten(matrix: Array) -> tuple[Array, Array]:
    """A matrix M with ``M·matrix·Mᵀ = I``, and the eigenvalues, whose derivatives are taken to be 0."""
    values, vectors = opaque(eigh, matrix)
    return (vectors * xp.where(_kept(values), values**-0.5, 0)).T, values

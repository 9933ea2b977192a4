"""Columns of unit weighted standard deviation, for ``Model(standardize=True)``."""

from typing import Any

import numpy as np

from .._backend.arrays import Array, stop_gradient, total, xp
from .._backend.compilation import fetch, program
from .._backend.precision import eps
from .._backend.sharding import row_of
from .._data.stored import replaced
from .._inputs.checks import Data
from .._inputs.sizes import is_on_accelerator, is_sparse
from .._inputs.start import StartedModel
from .._model.model import Model


def standardized(model: Model, data: Data, weights: Array) -> tuple[Model, Data, Array]:
    """The equivalent model with ``standardize=False``, the data scaled for these weights, and the scales."""
    X, scale = _scaled(data.X, weights)
    scale = fetch(scale) if is_on_accelerator(X) else scale
    penalty = None if model.penalty is None else model.penalty.for_scaled_columns(scale)
    if isinstance(model, StartedModel):
        model = replaced(model, start=((model.start[0].T * scale).T, model.start[1]))
    return replaced(model, penalty=penalty, standardize=False), data._replace(X=X), scale


def scales_of(data: Data) -> Array:
    """The columns' scales over all rows, without a scaled copy of X."""
    scale = _scales(data.X, data.weights)
    return fetch(scale) if is_on_accelerator(data.X) else scale


@program
def _scales(X: Any, weights: Array) -> Array:
    return column_scales(X.astype(weights.dtype, copy=False), weights)


@program
def _scaled(X: Any, weights: Array) -> tuple[Any, Array]:
    if not is_sparse(X):
        X = X.astype(weights.dtype, copy=False)
        return X / (scale := column_scales(X, weights)), scale
    scale = column_scales(X, weights)
    return type(X)((X.data / np.repeat(scale, np.diff(X.indptr)), X.indices, X.indptr), X.shape), scale


def column_scales(X: Any, weights: Array) -> Array:
    """Each column's weighted standard deviation, or 1 if it is constant to working precision. A sparse X is CSC."""
    shares = weights / total(weights)
    level, deviation = _sparse_moments(X, np.asarray(shares)) if is_sparse(X) else _moments(X, shares)
    return xp.where(deviation > 2 * eps() * xp.abs(level), deviation, 1)


def _moments(X: Array, shares: Array) -> tuple[Array, Array]:
    # Subtracting a row of positive weight makes a constant column exactly 0. Dividing by `size` prevents overflow.
    level = stop_gradient(row_of(X, xp.argmax(shares)))
    centred = X - level
    size = stop_gradient(shares @ xp.abs(centred))
    centred /= xp.where(size > 0, size, 1)
    centred -= shares @ centred
    return level, size * xp.sqrt(xp.where(size > 0, shares @ centred**2, 1))


def _sparse_moments(X: Any, shares: np.ndarray) -> tuple[Array, Array]:
    columns, stored = np.repeat(np.arange(X.shape[1]), np.diff(X.indptr)), shares[X.indices]

    def sums(values: np.ndarray) -> np.ndarray:
        return np.bincount(columns, values, X.shape[1])

    means = sums(stored * X.data)
    full = sums(stored > 0) == np.count_nonzero(shares)
    of_zeros = np.where(full, 0, np.maximum(1 - sums(stored), 0))
    # The second term corrects for the rounding error in the mean.
    centred = X.data - means[columns]
    variances = sums(stored * centred**2) - full * sums(stored * centred) ** 2 + of_zeros * means**2
    return means, np.sqrt(np.maximum(variances, 0))

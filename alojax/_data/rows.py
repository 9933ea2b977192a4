"""Arrays with an entry per row, which may have an axis of outputs, and labels that are missing at rows of weight 0."""

from typing import Any

import numpy as np

from .._backend.arrays import Array, Numeric, xp
from .._backend.choice import is_traced
from .._backend.sharding import is_sharded
from .arrays import as_array, as_labels


def by_row(values: Array, like: Array) -> Array:
    """An entry per row, shaped to broadcast against ``like``."""
    return values if like.ndim == 1 else values[:, None]


def on_rows(mask: Array, values: Array, otherwise: Numeric = 0) -> Array:
    """``values`` on the rows of ``mask``, and ``otherwise`` on the rest."""
    return xp.where(by_row(mask, values), values, otherwise)


def row_sums(values: Array) -> Array:
    """The sum over any axis of outputs."""
    return values if values.ndim == 1 else values.sum(axis=1)


def missing_rows(y: Any, weights: Any) -> Array | None:
    """A mask of the rows that have weight 0 and a NaN in y. None if there are none, or if the shapes do not match."""
    if y is None or weights is None or is_sharded(y) or is_sharded(weights):
        return None
    weights = as_array("weights", weights)
    if weights.shape[1:] not in ((), (1,)) or not weights.ndim or (not is_traced(weights) and np.all(weights)):
        return None
    if (y := as_labels(y, classes=True)).dtype.kind != "f" or y.shape[:1] != weights.shape[:1]:
        return None
    space = xp if is_traced((y, weights)) else np
    found = space.isnan(y).reshape(len(y), -1).any(axis=1) & (space.ravel(weights) == 0)
    return found if is_traced(found) or found.any() else None


def with_placeholder_labels(y: Array, weights: Array) -> Array:
    """``y`` with each of the `missing_rows` given the label of the heaviest row, which is in the loss's domain."""
    if (missing := missing_rows(y, weights)) is None:
        return y
    space = xp if is_traced(missing) else np
    return space.where(by_row(missing, y), space.asarray(y)[space.argmax(weights)], y)


def masked(values: Any, missing: Array | None) -> Any:
    """``values``, which has an entry per row or is None, with NaN at the ``missing`` rows."""
    return values if values is None or missing is None else xp.where(missing, np.nan, values)

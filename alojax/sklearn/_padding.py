"""Data in one of a few shapes, so that the folds of a cross-validation or a search share compiled code."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .. import Model, penalties

_FEW_ROWS, _FEW_COLUMNS = 320, (8, 32)
"""Data within these sizes is rounded up to them: its arithmetic costs less than another compilation."""
_STEPS = 16
"""Larger data has its rows rounded up, by at most one part in this many."""
_DENSE_ENTRIES = 2**23


class Sample(NamedTuple):
    """Checked data, and how its rows are to be held out.

    Attributes
    ----------
    splits
        Training and test rows, or None for leave-one-out.
    rescale
        Whether the strength is per unit of weight, and so shrinks in each split.
    columns
        The labels of X's columns, if it was a data frame.
    class_weights
        A factor on the loss for each class, if there are any.
    """

    X: Any
    y: np.ndarray
    weights: np.ndarray
    frequency: bool
    groups: Any
    splits: Any
    columns: Any
    rescale: bool = False
    class_weights: np.ndarray | None = None


def padded(sample: Sample, widen: bool) -> Sample:
    """The same problem with more rows, of weight 0, and if ``widen`` perhaps with columns of zeros."""
    X, (rows, columns) = sample.X, sample.X.shape
    if small := rows <= _FEW_ROWS and columns <= max(_FEW_COLUMNS):
        width = min(width for width in _FEW_COLUMNS if width >= columns) if widen else columns
        X = np.pad(X, ((0, 0), (0, width - columns)))
        sample = _merged(sample._replace(X=X))
    step = _FEW_ROWS if small else 2 ** max(0, (rows // _STEPS).bit_length() - 1)
    # New rows would have to join a group, and the largest group sets the cost of all. Splits fix their own shapes.
    extra = -rows % step if sample.groups is None and sample.splits is None else 0
    if not extra:
        return sample
    # Copies of a row that counts have a valid label, and leave the range of each column as it is.
    index = np.append(np.arange(rows), np.full(extra, np.argmax(sample.weights)))
    return sample._replace(X=X[index], y=sample.y[index], weights=np.pad(sample.weights, (0, extra)))


def dense_if_modest(X: Any) -> Any:
    """X as an array unless it is large and sparse. Only some models take that, but all take an array."""
    return X.toarray() if sparse.issparse(X) and math.prod(X.shape) <= _DENSE_ENTRIES else X


def _merged(sample: Sample) -> Sample:
    """The first copy of each row takes the weight of all.

    Repeats and counts have the same risk, but a search ends by the number of rows, which on few moves its choice.
    """
    if not sample.frequency or sample.groups is not None or sample.splits or (sample.weights % 1).any():
        return sample
    _, first, which = np.unique(np.c_[sample.X, sample.y], axis=0, return_index=True, return_inverse=True)
    return sample._replace(weights=np.bincount(first[which.ravel()], sample.weights, len(sample.weights)))


def takes_any_columns(model: Model) -> bool:
    """Whether a column of zeros would change nothing."""
    penalty = model.penalty
    plain = isinstance(penalty, penalties.Ridge | penalties.Lasso | penalties.ElasticNet) and penalty.factors is None
    return plain and model.kernel is None

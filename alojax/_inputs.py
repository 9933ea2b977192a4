"""The checks that every entry point makes before any work."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.core import Tracer

from ._arrays import as_matrix, as_rows, require, to_working_precision
from ._batch import device_memory
from ._domain import NONNEGATIVE, hyperparameters
from ._expansion import check_kernel
from ._metric import Metric
from ._model import Model, loss_of
from ._precision import compiled, working_dtype
from .penalties._separable import Separable

_WEIGHTS = dataclasses.replace(NONNEGATIVE, remedy="Give a row the weight 0 to leave it out.")


class Data(NamedTuple):
    """Checked data. ``X`` is (rows, columns); the others have one entry per row."""

    X: Array
    y: Array
    weights: Array
    offset: Array

    @compiled
    def take(self, index: Any) -> "Data":
        """Some of the rows."""
        return Data(*(array[index] for array in self))


def checked(model: Model, X: Any, y: Any, weights: Any, offset: Any, metric: Any = None) -> Data:
    """Convert the data, and raise ``ValueError`` for anything wrong with it or the model that is not traced."""
    _check_model(model)
    X = as_matrix(X)
    rows, columns = X.shape
    if columns == 0 and not model.intercept:
        raise ValueError("X has no columns and the model has no intercept, so there is nothing to fit. Add either.")
    _check_size(model, rows, columns)
    data = checked_data(X, y, weights, offset, metric)
    loss = loss_of(model)
    require("y", data.y, loss.label_domain(), f" for the {type(loss).__name__} loss")
    if model.kernel is not None:
        check_kernel(model.kernel, data.X)
    return data


def checked_data(X: Any, y: Any, weights: Any, offset: Any, metric: Any) -> Data:
    """The part of `checked` that needs no model."""
    X, dtype = as_matrix(X), working_dtype()
    rows = len(X)
    if rows == 0:
        raise ValueError(f"X has no rows (its shape is {X.shape}). Check the filter or split that made it.")
    data = Data(
        *to_working_precision(
            X=X,
            y=as_rows("y", y, rows),
            weights=np.ones(rows, dtype) if weights is None else as_rows("weights", weights, rows),
            offset=np.zeros(rows, dtype) if offset is None else as_rows("offset", offset, rows),
        )
    )
    require("weights", data.weights, _WEIGHTS, " (never negative)")
    if not isinstance(data.weights, Tracer) and not np.asarray(data.weights).any():
        raise ValueError("All weights are zero, which leaves no rows. Give at least one row a positive weight.")
    if isinstance(metric, Metric):
        require("y", data.y, metric.labels, f" for the metric {metric}")
    return data


def in_domains(model: Model) -> bool:
    """Whether a concrete model's hyperparameters are all valid."""
    parts = (loss_of(model), model.penalty, model.kernel)
    return all(np.all(domain.contains(value)) for part in parts for _, value, domain in hyperparameters(part))


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"model is a {type(model).__name__}, and must be a Model. Write Model(loss, penalty). "
            "A black box has no ALO: use kfold or loo as its estimator."
        )
    for part in (loss_of(model), model.penalty, model.kernel):
        for name, value, domain in hyperparameters(part):
            require(name, value, domain, " (never negative)" if domain is NONNEGATIVE else "")
    if model.penalty is not None:
        model.penalty.check()


def _check_size(model: Model, rows: int, columns: int) -> None:
    """Refuse work that would run out of memory: about 5 copies of X and 10 of the matrix to be factored."""
    separable = model.penalty is None or isinstance(model.penalty, Separable)
    side = rows if model.kernel is not None else min(rows, columns) if separable else columns
    needed, available = working_dtype().itemsize * (5 * rows * columns + 10 * side**2), device_memory()
    if needed > available:
        remedy = "" if separable or columns <= rows else ", or Ridge, Lasso or ElasticNet, which suit wide data"
        remedy = remedy if model.kernel is None else ", or random features in place of the kernel"
        raise ValueError(
            f"X of shape {(rows, columns)} needs a {side}×{side} factorization and about {needed / 1e9:.0f} GB of "
            f"memory, but the device has {available / 1e9:.0f} GB. Use fewer rows or columns{remedy}."
        )

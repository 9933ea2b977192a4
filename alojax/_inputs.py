"""The checks that every entry point makes before any work."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.core import Tracer

from ._arrays import as_array, as_matrix, as_rows, require, to_working_precision
from ._domain import NONNEGATIVE, hyperparameters
from ._expansion import check_kernel
from ._memory import shortfall
from ._metric import as_metric, bound
from ._model import Model, loss_of, parts_of
from ._precision import compiled, working_dtype
from ._prox_check import check_proxes
from .penalties import MinL1, Slope
from .penalties._base import WORKING_COLUMNS, Penalty
from .penalties._separable import Separable

_WEIGHTS = dataclasses.replace(NONNEGATIVE, remedy="Give a row the weight 0 to leave it out.")


class Data(NamedTuple):
    """Checked data. ``X`` is (rows, columns); the others have one entry per row.

    ``y`` may have a second axis. ``offset`` has one if the predictions do, and so always has their shape.
    """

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
    columns = X.shape[1]
    if columns == 0 and not model.intercept:
        raise ValueError("X has no columns and the model has no intercept, so there is nothing to fit. Add either.")
    loss = loss_of(model)
    y = as_array("y", y, classes=loss.categorical)
    outputs, several = _outputs_of(model, y)
    _check_size(model, X, outputs)
    data = checked_data(X, y, weights, offset, outputs, several)
    if (metric := as_metric(metric)) is not None:
        bound(metric, loss.link).check(data.y, outputs)
    require("y", data.y, loss.label_domain(), f" for the {type(loss).__name__} loss")
    if outputs is not None and loss.categorical:
        _require_every_class(data, outputs)
    for part in () if model.penalty is None else model.penalty.summands:
        part.check_shape(columns, outputs or 1)
    check_proxes(loss, model.penalty, data.y, (columns,) if outputs is None else (columns, outputs))
    if model.kernel is not None:
        check_kernel(model.kernel, data.X)
    return data


def checked_data(X: Any, y: Any, weights: Any, offset: Any, outputs: int | None = None, several: bool = False) -> Data:
    """The part of `checked` that needs no model. A row has so many ``outputs``, and may have ``several`` labels."""
    X, dtype = as_matrix(X), working_dtype()
    rows = len(X)
    if rows == 0:
        raise ValueError(f"X has no rows (its shape is {X.shape}). Check the filter or split that made it.")
    data = Data(
        *to_working_precision(
            X=X,
            y=_as_table("y", y, (rows, np.shape(y)[1])) if several else as_rows("y", y, rows),
            weights=np.ones(rows, dtype) if weights is None else as_rows("weights", weights, rows),
            offset=as_offset(offset, rows, outputs),
        )
    )
    require("weights", data.weights, _WEIGHTS, " (never negative)")
    if not isinstance(data.weights, Tracer) and not np.asarray(data.weights).any():
        raise ValueError("All weights are zero, which leaves no rows. Give at least one row a positive weight.")
    return data


def as_offset(offset: Any, rows: int, outputs: int | None) -> Any:
    """With the shape of the predictions. One number serves for all."""
    zeros = np.zeros(rows if outputs is None else (rows, outputs), working_dtype())
    if offset is None:
        return zeros
    if not (offset := as_array("offset", offset)).ndim:
        return zeros + offset.astype(zeros.dtype)
    return as_rows("offset", offset, rows) if outputs is None else _as_table("offset", offset, (rows, outputs))


def _as_table(name: str, value: Any, shape: tuple[int, int]) -> Any:
    table = as_array(name, value)
    if table.shape != shape:
        raise ValueError(f"{name} has shape {table.shape}, and must have shape {shape}: a row for each row of X.")
    return table


def _outputs_of(model: Model, y: Any) -> tuple[int | None, bool]:
    """How many predictions a row has if they form a vector, and whether its labels do."""
    loss = loss_of(model)
    several = y.ndim == 2 and y.shape[1] > 1 and (loss.quadratic or (loss.outputs is not None and not loss.categorical))
    if several and isinstance(model.penalty, MinL1):
        raise ValueError(f"MinL1 cannot go with the {y.shape[1]} targets of y. Fit each column of y by itself.")
    return y.shape[1] if several and loss.quadratic else loss.outputs, several


def _require_every_class(data: Data, count: int) -> None:
    if not isinstance(data.y, Tracer) and not isinstance(data.weights, Tracer):
        present = np.bincount(np.asarray(data.y, int), np.asarray(data.weights), count)
        if not present.all():
            raise ValueError(
                f"The loss has {count} classes, but no row of class {np.argmin(present)} has any weight. "
                "Count only the classes that occur, and number them from 0."
            )


def in_domains(model: Model) -> bool:
    """Whether a concrete model's hyperparameters are all valid."""
    return all(np.all(domain.contains(value)) for part in parts_of(model) for _, value, domain in hyperparameters(part))


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"model is a {type(model).__name__}, and must be a Model. Write Model(loss, penalty). "
            "A black box has no ALO: use kfold or loo as its estimator."
        )
    for part in parts_of(model):
        for name, value, domain in hyperparameters(part):
            require(name, value, domain, " (never negative)" if domain is NONNEGATIVE else "")
        if isinstance(part, Penalty):
            part.check()


def _check_size(model: Model, X: Any, outputs: int | None) -> None:
    """Refuse work that would run out of memory: about 5 copies of X and 10 of the matrix to be factored."""
    loss, parts = loss_of(model), () if model.penalty is None else model.penalty.summands
    separable, kinks = all(isinstance(part, Separable) for part in parts), {part.kink for part in parts} - {None}
    rows, columns = X.shape
    side = columns
    if model.kernel is not None:
        side = rows
    elif separable and not (kinks and (outputs or loss.kinked)):
        side = min(rows, columns)
    elif all(isinstance(part, Separable) or part.kink == "groups" or isinstance(part, Slope) for part in parts):
        side = min(columns, WORKING_COLUMNS)
    blocks = 1 if outputs is None or (loss.quadratic and separable and not kinks) else outputs
    if lack := shortfall(X, 5 * columns + 16 * (outputs or 1) * blocks, 10 * (side * blocks) ** 2):
        remedy = (
            ", or shard_rows, or the matrix-free way: fit, alo, kfold, path or tune, for a smooth loss with Ridge, "
            "Lasso or ElasticNet, on a SciPy sparse or float64 NumPy X"
        )
        remedy = remedy if model.kernel is None else ", or random features in place of the kernel"
        raise ValueError(
            f"X of shape {(rows, columns)} needs a {side * blocks}×{side * blocks} factorization and {lack}. "
            f"Use fewer rows{', outputs' * (blocks > 1)} or columns{remedy}."
        )

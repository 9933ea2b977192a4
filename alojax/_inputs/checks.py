"""The checks that every entry point makes before any work."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from .._backend.arrays import Array, Index, to_backend, to_numpy, xp
from .._backend.choice import backend_for, is_traced, is_transforming, on_host, running_on
from .._backend.compilation import fetch, program
from .._backend.precision import as_floats, working_dtype
from .._backend.sharding import is_sharded
from .._data.arrays import (
    as_array,
    as_labels,
    as_matrix,
    as_rows,
    as_sparse_matrix,
    is_for_accelerator,
    on_accelerator,
    require,
    to_working_precision,
)
from .._data.domain import NONNEGATIVE, hyperparameters
from .._data.rows import with_placeholder_labels
from .._data.status import InsufficientData
from .._data.types import ArrayLike, Numbers
from .._model.function import name_of
from .._model.kernel import check_kernel
from .._model.links import beside
from .._model.loss import LogLinear, Loss
from .._model.metric import BoundMetric, HeldMetric, as_metric, bound
from .._model.model import Model, loss_of, parts_of, snapshot_of
from .._model.risk_sets import has_pairs
from .._model.targets import is_by_target, of_target
from ..losses import Custom
from ..penalties import MinL1
from ..penalties._base import Penalty
from .prox import check_proxes
from .sizes import allows_probes, is_better_dense, is_on_accelerator, is_sparse, require_memory, shortfall

_WEIGHTS = dataclasses.replace(NONNEGATIVE, remedy="Give a row the weight 0 to leave it out.")


class Data(NamedTuple):
    """Checked data. ``X`` is (rows, columns), and the other fields have one entry per row.

    On the host, X may be sparse, or a JAX array of any dtype on the call's accelerator. ``y`` may have a second axis.
    ``offset`` always has the shape of the predictions.
    """

    X: Any
    y: Array
    weights: Array
    offset: Array

    @property
    def outputs(self) -> int | None:
        """The number of predictions per row, or None if a row's prediction is a scalar."""
        return self.offset.shape[1] if self.offset.ndim == 2 else None

    def of_target(self, target: Array | int) -> "Data":
        """The data with only one column of y."""
        return self._replace(y=xp.asarray(self.y)[:, target], offset=xp.asarray(self.offset)[:, target])

    def take(self, index: Index) -> "Data":
        """Some of the rows."""
        return Data(*(array[index] for array in self))


class Inputs(NamedTuple):
    """Checked arguments, with a `snapshot` of each user function. A ``metric`` of None means the loss's default."""

    model: Model
    data: Data
    metric: BoundMetric | None


def checked(
    model: Model,
    X: Any,
    y: ArrayLike,
    weights: ArrayLike | None,
    offset: Numbers | None,
    metric: HeldMetric = None,
    probes: bool = False,
    in_turn: bool = False,
) -> Inputs:
    """Convert the data, and raise ``ValueError`` for anything wrong with it or the model that is not traced.

    ``in_turn`` says that the caller solves the targets of a model that `is_by_target` one at a time.
    """
    check_model(model)
    X = X if is_for_accelerator(X) else as_design_matrix(X, dense=model.kernel is not None)
    columns, loss = X.shape[1], loss_of(model)
    if columns == 0 and not model.intercept:
        raise ValueError("X has no columns and the model has no intercept, so there is nothing to fit. Add either.")
    y = as_labels(y if loss.label_columns is None else loss.label_columns.ordered(y), loss.categorical)
    outputs, several = _outputs_of(model, y)
    if probes and not (on_host() and allows_probes(model, outputs)):
        raise ValueError(
            "probes needs a smooth loss of one output that is not Cox and has no shared parameters, with Ridge, Lasso "
            "or ElasticNet and no kernel, outside jit, vmap and grad and with no mesh. Leave it out."
        )
    if in_turn and is_by_target(model):
        require_memory(of_target(model, 0), X, None)
    else:
        require_memory(model, X, outputs, probes)
    X = on_accelerator(X)
    data = checked_data(X, y, weights, offset, outputs, several)
    if (metric := as_metric(metric)) is not None:
        metric = checked_metric(bound(metric, loss.link), data.y, outputs)
    loss.require_labels(data.y, f" for the {type(loss).__name__} loss")
    _require_outcomes(loss, data)
    for part in () if model.penalty is None else model.penalty.summands:
        part.check_shape(columns, outputs or 1)
    if model.penalty is not None and (is_traced(left_out := model.penalty.left_out()) or np.any(left_out)):
        data = data._replace(X=with_zero_columns(data.X, left_out))
    taken = snapshot_of(model, columns, data.y.shape[1:], outputs)
    _require_every_shared(loss_of(taken), data.y)
    check_proxes(loss_of(taken), taken.penalty, data.y, (columns,) if outputs is None else (columns, outputs))
    if taken.kernel is not None:
        check_kernel(taken.kernel, name_of(model.kernel), as_floats(fetch(X)) if is_on_accelerator(X) else data.X)
    return Inputs(taken, data, metric)


@program
def with_zero_columns(X: Any, columns: Any) -> Any:
    """X with zeros in the columns of a mask. A sparse X is CSC."""
    if not is_sparse(X):
        return X * ~columns
    return type(X)((X.data * np.repeat(~columns, np.diff(X.indptr)), X.indices, X.indptr), X.shape)


def checked_metric(metric: BoundMetric, y: Array, outputs: int | None) -> BoundMetric:
    """A `snapshot` of the metric. Raises if it cannot score ``y`` against predictions with this many outputs."""
    metric.check(y, outputs)
    return to_backend(metric).snapshot(y.shape[1:], () if outputs is None else (outputs,))


def as_design_matrix(X: Any, dense: bool = False) -> Any:
    """X as an array or, if it is large and mostly 0 and need not be ``dense``, as a sparse matrix."""
    if not is_sparse(X):
        return as_matrix(X)
    # Even an empty column takes an index in CSC form.
    if X.ndim == 2 and (lack := shortfall(X, 0, X.shape[1])):
        raise ValueError(f"X of shape {X.shape} needs {lack}. Use fewer columns.")
    X, given = as_sparse_matrix(X), X.dtype
    if is_better_dense(X) or (dense and not shortfall(X, 2 * X.shape[1], 0)):
        return X.toarray().astype(np.float32 if given.itemsize < 4 or given == np.float32 else np.float64, copy=False)
    if dense or not on_host():
        raise ValueError(
            "A large sparse X is worked on by the host, so it cannot go with jit, vmap, grad or a JAX black "
            "box, and under a kernel it must fit in memory as an array. Pass X.toarray(), or leave those out."
        )
    return X


def checked_data(
    X: Any, y: Any, weights: ArrayLike | None, offset: Numbers | None, outputs: int | None = None, several: bool = False
) -> Data:
    """The checks of `checked` that need no model. ``several`` says whether y has several columns."""
    is_checked = is_sparse(X) or is_for_accelerator(X)
    X, dtype = X if is_checked else as_matrix(X), working_dtype()
    rows = X.shape[0]
    if rows == 0:
        raise ValueError(f"X has no rows (its shape is {X.shape}). Check the filter or split that made it.")
    arrays = {} if is_checked else {"X": X}
    arrays["y"] = _as_table("y", y, (rows, np.shape(y)[1])) if several else as_rows("y", y, rows)
    arrays["weights"] = np.ones(rows, dtype) if weights is None else as_rows("weights", weights, rows)
    arrays["y"] = with_placeholder_labels(arrays["y"], arrays["weights"])
    arrays["offset"] = as_offset(offset, rows, outputs)
    data = Data(*([X] if is_checked else []), *to_working_precision(**arrays))
    # Copy these, because a result keeps them and must not change when the caller's arrays do.
    data = data._replace(y=data.y.copy(), weights=data.weights.copy())
    require("weights", data.weights, _WEIGHTS, " (never negative)")
    if not isinstance(data.weights, Tracer) and not np.asarray(data.weights).any():
        raise ValueError("All weights are zero, which leaves no rows. Give at least one row a positive weight.")
    return data


def as_offset(offset: Numbers | None, rows: int, outputs: int | None) -> Array:
    """The offset in the shape of the predictions. A single number is used for every row."""
    zeros = np.zeros(rows if outputs is None else (rows, outputs), working_dtype())
    if offset is None:
        return zeros
    if not (offset := as_array("offset", offset)).ndim:
        return zeros + offset.astype(zeros.dtype)
    return as_rows("offset", offset, rows) if outputs is None else _as_table("offset", offset, (rows, outputs))


def _as_table(name: str, value: Numbers, shape: tuple[int, int]) -> Array:
    table = as_array(name, value)
    if table.shape != shape:
        raise ValueError(f"{name} has shape {table.shape}, and must have shape {shape}: a row for each row of X.")
    return table


def _outputs_of(model: Model, y: Array) -> tuple[int | None, bool]:
    """The number of predictions per row, or None for a scalar, and whether y has several columns."""
    loss = loss_of(model)
    if loss.label_columns is not None:
        loss.label_columns.require_shape(y, f" for the {type(loss).__name__} loss")
    several = y.ndim == 2 and y.shape[1] > 1
    if several and loss.label_columns is None and not loss.takes_any_labels:
        remedy = "For (successes, failures), use Binomial()." if loss.categorical else "Fit each column by itself."
        raise ValueError(f"y has shape {y.shape}, but {type(loss).__name__} takes one number per row. {remedy}")
    if several and isinstance(model.penalty, MinL1):
        raise ValueError(f"MinL1 cannot go with the {y.shape[1]} targets of y. Fit each column of y by itself.")
    return y.shape[1] if several and loss.quadratic else loss.outputs, several


def _require_outcomes(loss: Loss, data: Data) -> None:
    """Raise if the rows that have weight lack an outcome that the loss needs: a class, an event or a count."""
    if loss.categorical and (data.outputs or loss.shared_count):
        _require_every_class(data, data.outputs or loss.shared_count + 1)
    if loss.censored:
        _require_an_event(loss, data)
    elif isinstance(loss, LogLinear) and loss.shared_count:
        _require_a_count(data)


def _require_every_class(data: Data, count: int) -> None:
    if not isinstance(data.y, Tracer) and not isinstance(data.weights, Tracer):
        present = np.bincount(np.asarray(data.y, int), np.asarray(data.weights), count)
        if not present.all():
            raise InsufficientData(
                f"The loss has {count} classes, but no row of class {np.argmin(present)} has any weight. "
                "Count only the classes that occur, and number them from 0."
            )


def _require_an_event(loss: Loss, data: Data) -> None:
    if is_traced(data):
        return
    y, weights = np.asarray(data.y), np.asarray(data.weights)
    if not weights @ loss.spells(y).event:
        raise InsufficientData(
            "y has no events among the rows that have weight: every time is censored, so there is nothing to fit. "
            "Check the order of its columns, and that an event is 1."
        )
    with running_on(backend_for(needs_host=True)):
        if y.shape[1] > 2 and not is_transforming() and not has_pairs(loss.spells(y), weights):
            raise InsufficientData(
                "No event has another row of its stratum at risk at its time, so there is nothing to compare. Check "
                "the times of entry, and that the strata are not as many as the rows."
            )


def _require_a_count(data: Data) -> None:
    if not is_traced(data) and not np.asarray(data.weights) @ np.asarray(data.y):
        raise InsufficientData("y is all 0 among the rows that have weight, so no dispersion can be fitted. Check y.")


def _require_every_shared(loss: Loss, y: Array) -> None:
    """Raise if a `Custom` loss has zero slope in a shared parameter at and near the start, so does not use it."""
    if not isinstance(loss, Custom) or loss.shared is None or is_transforming() or is_sharded(y):
        return
    loss, y = to_numpy((loss, y))
    with running_on(backend_for(needs_host=True)):
        z = np.stack([np.zeros(len(y)), loss.location(y)]) + np.cos(np.arange(len(y)))
        shared = loss.shared_start(y, z, z) + np.array([0, 0.01])[:, None, None]
        slopes = loss.terms(y, beside(z, shared), 1 + loss.shared_count, curvature=False).g[..., 1:]
    if len(unused := np.flatnonzero(~slopes.any(axis=(0, 1)))):
        raise ValueError(
            f"Custom's start for shared has shape {shared.shape[-1:]}, but the loss does not depend on "
            f"shared[{unused[0]}]. Give a value only for each parameter that it reads."
        )


def in_domains(model: Model) -> bool:
    """Whether a concrete model's hyperparameters are all valid."""
    return all(np.all(domain.contains(value)) for part in parts_of(model) for _, value, domain in hyperparameters(part))


def check_model(model: Model) -> None:
    if isinstance(getattr(model, "model", None), Model):
        raise ValueError(f"model is a {type(model).__name__}, and must be a Model. Give its attribute model.")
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

"""A black box as the base procedure: a JAX function or a scikit-learn estimator. `as_base` picks the kind of base."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._backend.arrays import Array, xp
from .._backend.choice import as_called, batches_problems
from .._backend.compilation import compiled
from .._backend.control import map_together
from .._backend.memory import batch_size
from .._backend.precision import as_floats, working_dtype
from .._backend.snapshot import Snapshot
from .._cv.black_box import Clones, checked_for_box, estimator_predictions, holds_classes, is_estimator
from .._cv.procedure import checked_procedure, procedure_predictions, procedure_snapshot, train
from .._data.arrays import as_matrix, to_working_precision
from .._data.domain import BINARY
from .._data.status import Status
from .._data.types import ArrayLike, JaxFunction, Learner, MatrixLike, Numbers, SklearnEstimator
from .._inputs.checks import Data, checked
from .._inputs.sizes import is_on_accelerator, is_sparse, shortfall
from .._inputs.splits import as_groups
from .._model.function import as_pytree, name_of
from .._model.links import Labels
from .._model.metric import HeldMetric, as_metric
from .._model.model import Model, loss_of
from .._risk.results.metric_identity import identity_of
from .._solvers.fit import Fit
from .base import Base, Member, level_fit, prefix_weights
from .models import ModelBase

_COPIES = 6
"""How many copies of X are held at once: X itself, X in a member's order, and those that a fit makes."""


def as_base(
    model: Any,
    X: MatrixLike,
    y: ArrayLike,
    weights: ArrayLike | None,
    offset: Numbers | None,
    metric: Any,
    groups: ArrayLike | None = None,
) -> Base:
    """Check the arguments, and wrap the model or black box with its data as a `Base`."""
    base: Base
    if isinstance(model, Model):
        checked_model, data, bound = checked(model, X, y, weights, offset, metric)
        base = ModelBase(checked_model, _as_arrays(data), bound)
    else:
        data = _as_arrays(checked_for_box(model, X, y, weights, offset, metric))
        if is_estimator(model):
            base = _EstimatorBase(model, Clones(model, X, y, weights is not None, as_metric(metric)), data)
        else:
            base = _ProcedureBase(model, data, as_metric(metric))
    base.clusters = as_groups(groups, len(data.y))
    base.metric_name = identity_of(metric, loss_of(model) if isinstance(model, Model) else None)
    return base


def _as_arrays(data: Data) -> Data:
    """The data as dense arrays of the active backend, so that a traced order can index them."""
    if is_on_accelerator(data.X):
        return data
    if not is_sparse(data.X):
        return Data(*map(xp.asarray, data))
    if lack := shortfall(data.X, _COPIES * data.X.shape[1], 0):
        raise ValueError(
            f"Subsets are drawn from X as an array, which for the shape {data.X.shape} needs {lack}. Call holdout with "
            "weights of 0 for the rows to drop, or pass a scikit-learn estimator that takes a sparse X."
        )
    return data._replace(X=data.X.toarray(order="C"))


class _ProcedureBase(Base):
    """A JAX function ``(X, y, weights) -> predict``. It gets all rows, with weight 0 outside the subset."""

    def __init__(self, learn: Learner, data: Data, metric: HeldMetric) -> None:
        procedure = checked_procedure(learn, data, metric)
        super().__init__(data, procedure.metric)
        self._learn, self._given_metric, self._blank = as_pytree(learn), metric, procedure.blank
        self.outputs = len(procedure.blank) if procedure.blank.ndim else None

    def predictions(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        learn = procedure_snapshot(self._learn, orders.shape[1], self.data.X.shape[1], len(rows))
        return self._blank + _at_sizes(learn, self.data, orders, sizes, rows)

    def member(self, order: Array, size: int) -> Member:
        data = self.data.take(order)
        with as_called(), jax.default_matmul_precision("highest"):
            predict = train(self._learn, data.X, data.y, prefix_weights(data.weights, size))
        return Member(other=functools.partial(_call, predict))

    def why_no_residuals(self) -> str | None:
        metric = self._given_metric
        scores_classes = self.outputs is not None or getattr(metric, "labels", None) is BINARY
        return f"{name_of(self._learn)} is scored on classes, by {name_of(metric)}" if scores_classes else None


def _call(predict: JaxFunction, X: MatrixLike) -> Array:
    with as_called(), jax.default_matmul_precision("highest"):
        return procedure_predictions(predict, jnp.asarray(*to_working_precision(X=as_matrix(X))))


@compiled
def _at_sizes(learn: Snapshot, data: Data, orders: Array, sizes: Array, rows: Array) -> Array:
    """(members, sizes, rows): the procedure's predictions."""

    def of_member(order: Array) -> Array:
        X, y, weights, _ = data.take(order)
        one = jax.checkpoint(lambda size: learn(X, y, prefix_weights(weights, size), data.X[rows]))
        return lax.map(one, sizes, batch_size=batch)

    # On a CPU a batch gains little, and batched LAPACK can deadlock in JAX 0.10.
    batch = batch_size(len(sizes), 4 * len(orders) * data.X.size + 1) if batches_problems() else None
    return map_together(of_member, orders) if len(orders) > 1 else of_member(orders[0])[None]


class _EstimatorBase(Base):
    """A scikit-learn estimator, of which a clone is fitted for each member and size."""

    def __init__(self, estimator: SklearnEstimator, clones: Clones, data: Data) -> None:
        classes = np.unique(data.y) if isinstance(clones.metric.link, Labels) else None
        super().__init__(data, clones.checked_metric, classes)
        self.outputs = clones.outputs
        self._estimator, self._clones, self._weights = estimator, clones, np.asarray(data.weights)

    def members_at_once(self, members: int, sizes: int) -> int:
        return 1

    def predictions(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        (order,) = orders
        shape = (len(sizes), len(rows)) if self.outputs is None else (len(sizes), len(rows), self.outputs)
        found, X = np.full(shape, np.nan, working_dtype()), self._clones.rows(np.asarray(rows))
        for slot in reversed(range(len(sizes))):
            try:
                fitted = self._fit(order, sizes[slot])
                found[slot] = estimator_predictions(fitted, self._clones.metric, X, self.outputs)
            except ValueError:
                # A small subset may have too few rows for the estimator. At the largest size, the error is real.
                if slot == len(sizes) - 1:
                    raise
        return xp.asarray(found)[None]

    def member(self, order: Array, size: int) -> Member:
        """The fitted clone, with its coefficients as a ``summary`` if it predicts ``X @ coef_ + intercept_``."""
        fitted = self._fit(order, size)
        # The metric selects a classifier's method. A regressor has one, so the bag need not store the metric.
        metric = self._clones.metric if holds_classes(fitted) else None
        predict = functools.partial(estimator_predictions, fitted, metric, outputs=self.outputs)
        linear = isinstance(getattr(fitted, "coef_", 0), np.ndarray) and np.size(getattr(fitted, "intercept_", ())) == 1
        if linear and self.outputs is None:
            X = self._clones.rows(np.asarray(order))
            coef, intercept = fitted.coef_.ravel(), np.ravel(fitted.intercept_)[0]
            # Some estimators with coefficients apply a link function to them.
            if np.allclose((X if is_sparse(X) else as_matrix(X)) @ coef + intercept, predict(X)):
                summary = Fit(as_floats(coef), as_floats(intercept), np.array(Status.OK, np.int32))
                return Member(other=predict, summary=summary)
        return Member(other=predict)

    def null(self, level: Array, order: Array) -> Member:
        linear = self.member(order, len(order)).summary
        return super().null(level, order)._replace(summary=linear and level_fit(level, len(linear.coef)))

    def why_no_residuals(self) -> str | None:
        return f"{type(self._estimator).__name__} is a classifier" if holds_classes(self._estimator) else None

    def _all_rows(self) -> MatrixLike:
        return self._clones.rows(np.arange(len(self._weights)))

    def _fit(self, order: Array, size: int) -> Any:
        return self._clones.fit(np.asarray(order)[:size], self._weights)

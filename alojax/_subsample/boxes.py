"""A JAX procedure or a scikit-learn estimator as the base, and the choice between those and a `Model`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_matrix, to_working_precision
from .._batch import batches_models, lanes_for
from .._domain import BINARY
from .._function import name_of
from .._inputs import Data, checked
from .._links import Labels
from .._metric import as_metric
from .._model import Model
from .._precision import compiled, working_dtype
from .._risk.black_box import Clones, checked_for_box, estimator_predictions, holds_classes, is_estimator
from .._risk.procedure import Procedure, checked_procedure, procedure_predictions, train
from .._solve.fit import Fit
from .._status import Status
from .base import Base, Member, level_fit
from .models import ModelBase


def as_base(model: Any, X: Any, y: Any, weights: Any, offset: Any, metric: Any) -> Base:
    """Check the arguments, and join the base to its data."""
    check = checked if isinstance(model, Model) else checked_for_box
    data, metric = Data(*map(jnp.asarray, check(model, X, y, weights, offset, metric))), as_metric(metric)
    if isinstance(model, Model):
        return ModelBase(model, data, metric)
    if is_estimator(model):
        return _EstimatorBase(model, Clones(model, X, y, weights is not None, metric), data)
    return _ProcedureBase(checked_procedure(model, data, metric), data)


class _ProcedureBase(Base):
    """The procedure never sees a test row. The training rows beyond a size have weight 0."""

    def __init__(self, procedure: Procedure, data: Data) -> None:
        super().__init__(data, procedure.metric)
        self._learn, self._blank = procedure.learn, procedure.blank
        self.outputs = len(procedure.blank) if procedure.blank.ndim else None

    def predictions(self, order: Array, sizes: np.ndarray, rows: Array) -> Array:
        return self._blank + _at_sizes(self._learn, self.data.take(order), sizes, self.data.X[rows])

    def member(self, order: Array, size: int) -> Member:
        with jax.default_matmul_precision("highest"):
            return Member(other=functools.partial(_call, _trained(self._learn, self.data.take(order), size)))

    def why_no_residuals(self) -> str | None:
        metric = self.metric.metric
        scores_classes = self.outputs is not None or getattr(metric, "labels", None) is BINARY
        return f"{name_of(self._learn)} is scored on classes, by {name_of(metric)}" if scores_classes else None


def _trained(procedure: Callable[..., Any], data: Data, size: Any) -> Any:
    return train(procedure, data, data.weights * (jnp.arange(len(data.y)) < size))


def _call(predict: Any, X: Any) -> Array:
    with jax.default_matmul_precision("highest"):
        return procedure_predictions(predict, jnp.asarray(*to_working_precision(X=as_matrix(X))))


@compiled
def _at_sizes(procedure: Callable[..., Any], data: Data, sizes: Array, X: Array) -> Array:
    # On a CPU a batch gains little, and batched LAPACK can deadlock in JAX 0.10.
    lanes = lanes_for(len(sizes), 4 * data.X.size + 1) if batches_models() else None
    one = jax.checkpoint(lambda size: procedure_predictions(_trained(procedure, data, size), X))
    return lax.map(one, sizes, batch_size=lanes)


class _EstimatorBase(Base):
    def __init__(self, estimator: Any, clones: Clones, data: Data) -> None:
        super().__init__(data, clones.metric, np.unique(data.y) if isinstance(clones.metric.link, Labels) else None)
        self.outputs = clones.outputs
        self._estimator, self._clones, self._weights = estimator, clones, np.asarray(data.weights)

    def predictions(self, order: Array, sizes: np.ndarray, rows: Array) -> Array:
        shape = (len(sizes), len(rows)) if self.outputs is None else (len(sizes), len(rows), self.outputs)
        found, X = np.full(shape, np.nan, working_dtype()), self._clones.rows(np.asarray(rows))
        for slot in reversed(range(len(sizes))):
            try:
                found[slot] = estimator_predictions(self._fit(order, sizes[slot]), self.metric, X, self.outputs)
            except ValueError:
                # Too few rows for its neighbours or its folds; but an error at the largest size is the user's to see.
                if slot == len(sizes) - 1:
                    raise
        return jnp.asarray(found)

    def member(self, order: Array, size: int) -> Member:
        fitted = self._fit(order, size)
        predict = functools.partial(estimator_predictions, fitted, self.metric, outputs=self.outputs)
        linear = isinstance(getattr(fitted, "coef_", 0), np.ndarray) and np.size(getattr(fitted, "intercept_", ())) == 1
        if linear and self.outputs is None:
            X, coef, intercept = (
                self._clones.rows(np.asarray(order)),
                fitted.coef_.ravel(),
                np.ravel(fitted.intercept_)[0],
            )
            # Some estimators with coefficients apply a link function to them.
            if np.allclose((X if hasattr(X, "toarray") else as_matrix(X)) @ coef + intercept, predict(X)):
                summary = Fit(jnp.asarray(coef, float), jnp.asarray(intercept, float), jnp.int32(Status.OK))
                return Member(other=predict, summary=summary)
        return Member(other=predict)

    def null(self, level: Array, order: Array) -> Member:
        linear = self.member(order, len(order)).summary
        return super().null(level, order)._replace(summary=linear and level_fit(level, len(linear.coef)))

    def why_no_residuals(self) -> str | None:
        return f"{type(self._estimator).__name__} is a classifier" if holds_classes(self._estimator) else None

    def _all_rows(self) -> Any:
        return self._clones.rows(np.arange(len(self._weights)))

    def _fit(self, order: Array, size: int) -> Any:
        return self._clones.fit(np.asarray(order)[:size], self._weights)

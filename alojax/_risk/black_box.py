"""The risk of a procedure that is not a `Model`: a JAX function or a scikit-learn estimator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import metrics
from .._arrays import as_rows, to_working_precision
from .._batch import is_traced, lanes_for, progress
from .._function import as_pytree
from .._inputs import Data, checked_data
from .._loss import Loss
from .._precision import compiled
from .._sets import training_weights
from .._status import Status, flag
from .full_fit import Plan
from .result import HeldOut, Risk, as_risk
from .scoring import Scorer


def is_estimator(box: Any) -> bool:
    """Whether it follows scikit-learn's interface."""
    return hasattr(box, "fit") and hasattr(box, "predict")


def holds_classes(box: Any) -> bool:
    """Whether a black box says that y holds classes."""
    return hasattr(box, "__sklearn_tags__") and box.__sklearn_tags__().estimator_type == "classifier"


def checked_for_box(box: Any, X: Any, y: Any, weights: Any, offset: Any, metric: Any) -> Data:
    """Convert the data. An estimator reads X by its own rules, so that is only counted."""
    if isinstance(box, type | Loss) or not (callable(box) or is_estimator(box)):
        raise ValueError(
            f"model is {box!r}, and must be a Model, a JAX function (X, y, weights) -> predict, or an instance of a "
            "scikit-learn estimator."
        )
    if metric is None:
        raise ValueError("A black box has no loss to score it by. Give a metric, such as metrics.squared_error.")
    if offset is not None:
        raise ValueError("A black box takes no offset. Make it a column of X, or use a Model.")
    if is_estimator(box) and is_traced((X, y, weights)):
        raise ValueError("A scikit-learn estimator runs on the host, and cannot be used under jit, vmap or grad.")
    return checked_data(np.zeros((np.shape(X)[0], 0), np.float32) if is_estimator(box) else X, y, weights, None, metric)


def procedure_risk(procedure: Callable[..., Any], data: Data, plan: Plan) -> Risk:
    """By calling ``procedure(X, y, weights)(X)`` with the weights of each set's rows at 0."""
    return _procedure_risk(as_pytree(procedure), data, plan)


def estimator_risk(estimator: Any, X: Any, y: Any, weighted: bool, data: Data, plan: Plan) -> Risk:
    """By fitting a clone to the rows that remain."""
    from sklearn.base import clone
    from sklearn.utils import _safe_indexing, indexable  # despite its name, a documented function
    from sklearn.utils.validation import has_fit_parameter

    if weighted and not has_fit_parameter(estimator, "sample_weight"):
        raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight, so it cannot be given weights.")
    sets, scorer = plan.sets, _scorer(data, plan)
    (X,), y, labels = indexable(np.asarray(X) if isinstance(X, Array) else X), np.ravel(y), np.asarray(sets.labels)
    predictions = np.full(len(y), np.nan)
    with progress("refit", sets.count, "fits") as bar:
        for index in range(sets.count):
            weights = np.asarray(_training_weights(sets, scorer.weights, scorer.fraction, np.array(index, np.int32)))
            train, test = np.flatnonzero(weights), np.flatnonzero(labels == index)
            options = {"sample_weight": weights[train]} if weighted else {}
            fitted = clone(estimator).fit(_safe_indexing(X, train), y[train], **options)
            found = _predict(fitted, _safe_indexing(X, test), plan.metric)
            predictions[test] = as_rows("The estimator's prediction", found, len(test), "the test set")
            bar.update()
    return _scored(scorer, predictions.astype(data.y.dtype), plan)


def _predict(fitted: Any, X: Any, metric: Any) -> np.ndarray:
    """Its predictions, except that a metric that reads log-odds gets those, and not a classifier's labels."""
    if not holds_classes(fitted) or metric not in (metrics.log_loss, metrics.brier, metrics.auc):
        return fitted.predict(X)
    if hasattr(fitted, "predict_proba"):
        # As in scikit-learn's own log_loss, certainty is clipped.
        negative, positive = np.log(np.maximum(fitted.predict_proba(X), np.finfo(np.float64).eps)).T
        return positive - negative
    if metric is not metrics.auc:
        raise ValueError(f"{metric} needs probabilities, which {type(fitted).__name__} lacks. Use auc or error_rate.")
    return fitted.decision_function(X)


_training_weights = compiled(training_weights)


def _scorer(data: Data, plan: Plan) -> Scorer:
    return Scorer(plan.metric, None, data.y, data.weights, plan.frequency, plan.groups, plan.sets)


@compiled
def _procedure_risk(procedure: Callable[..., Any], data: Data, plan: Plan) -> Risk:
    sets, scorer, rows = plan.sets, _scorer(data, plan), len(data.y)

    def one(index: Array) -> Array:
        predict = procedure(data.X, data.y, training_weights(sets, data.weights, scorer.fraction, index))
        if not callable(predict):
            raise ValueError(
                f"The black box returned {type(predict).__name__}, and must return a function from X to predictions."
            )
        (z,) = to_working_precision(z=as_rows("The black box's prediction", predict(data.X), rows))
        return jnp.where(sets.labels == index, z, 0)

    # On a CPU a batch gains little, and batched LAPACK can deadlock in JAX 0.10.
    lanes = 1 if jax.default_backend() == "cpu" else lanes_for(sets.count, data.X.size // 4 + 1)

    @jax.checkpoint
    def chunk(indices: Array) -> Array:
        return one(indices[0]) if lanes == 1 else jax.vmap(one)(indices).sum(axis=0)

    chunks = np.pad(np.arange(sets.count), (0, -sets.count % lanes), constant_values=-1).reshape(-1, lanes)
    predictions, _ = lax.scan(lambda total, indices: (total + chunk(indices), None), jnp.zeros(rows), chunks)
    return _scored(scorer, jnp.where(sets.labels < sets.count, predictions, jnp.nan), plan)


@compiled
def _scored(scorer: Scorer, predictions: Array, plan: Plan) -> Risk:
    status = flag((jnp.isnan(predictions) & (scorer.tested > 0)).any(), Status.NOT_FINITE)
    held = HeldOut(predictions, refitted=plan.sets.labels < plan.sets.count, status=status, sets=plan.sets)
    return as_risk(scorer, None, held, plan.detail)

"""The risk of a procedure that is not a `Model`: a JAX function or a scikit-learn estimator."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import metrics
from .._arrays import as_rows
from .._batch import accumulate, is_traced, lanes_for_fits, progress
from .._function import as_pytree, traced_call
from .._inputs import Data, checked_data
from .._loss import Loss
from .._precision import compiled
from .._sets import training_weights
from .._status import Status, flag
from .full_fit import Plan
from .result import HeldOut, Risk, as_risk, reads_log_odds
from .scoring import Scorer

_SPAN = 10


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
    procedure, count = as_pytree(procedure), plan.sets.count
    # A running program cannot be stopped, so from the host the sets go in spans.
    span = min(count, max(_SPAN, lanes_for_fits(count, *data.X.shape[::-1])))
    predictions = _procedure_predictions(procedure, data, plan, np.array(0, np.int32), span)
    if is_traced(predictions):
        predictions = _procedure_predictions(procedure, data, plan, np.array(0, np.int32), count)
    else:
        data = jax.device_put(data)
        with progress("refit", count, "fits") as bar:
            for start in np.arange(span, count, span, dtype=np.int32):
                found = _procedure_predictions(procedure, data, plan, np.array(start), span)
                predictions = np.asarray(predictions) + np.asarray(found)
                bar.update(span)
    return _scored(data, predictions, plan)


class Clones:
    """Fits clones of a scikit-learn estimator to some of the rows, which it reads by its own rules."""

    def __init__(self, estimator: Any, X: Any, y: Any, weighted: bool) -> None:
        from sklearn.utils import indexable
        from sklearn.utils.validation import has_fit_parameter

        if weighted and not has_fit_parameter(estimator, "sample_weight"):
            raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight, so it cannot be given weights.")
        self._estimator, self._y, self._weighted = estimator, np.ravel(y), weighted
        (self._X,) = indexable(np.asarray(X) if isinstance(X, Array) else X)

    def rows(self, index: np.ndarray) -> Any:
        from sklearn.utils import _safe_indexing  # despite its name, a documented function

        return _safe_indexing(self._X, index)

    def fit(self, index: np.ndarray, weights: np.ndarray) -> Any:
        """On those of the rows ``index`` that have weight."""
        from sklearn.base import clone

        index = index[weights[index] > 0]
        options = {"sample_weight": weights[index]} if self._weighted else {}
        fresh = clone(self._estimator)
        # The rows, which the key chose, seed whatever the user has not.
        unseeded = [
            name for name, value in fresh.get_params().items() if name.endswith("random_state") and value is None
        ]
        fresh.set_params(**dict.fromkeys(unseeded, zlib.crc32(index.astype(np.int64).tobytes())))
        return fresh.fit(self.rows(index), self._y[index], **options)


def estimator_risk(clones: Clones, data: Data, plan: Plan) -> Risk:
    """By fitting a clone to the rows that remain."""
    sets, scorer = plan.sets, _scorer(data, plan)
    labels, predictions = np.asarray(sets.labels), np.full(len(data.y), np.nan)
    with progress("refit", sets.count, "fits") as bar:
        for index in range(sets.count):
            weights = np.asarray(_training_weights(sets, scorer.weights, scorer.fraction, np.array(index, np.int32)))
            fitted, test = clones.fit(np.arange(len(labels)), weights), np.flatnonzero(labels == index)
            predictions[test] = estimator_predictions(fitted, plan.metric, clones.rows(test))
            bar.update()
    risk = _scored(data, predictions.astype(data.y.dtype), plan)
    return dataclasses.replace(risk, _log_odds=reads_log_odds(plan.metric)) if holds_classes(fitted) else risk


def predicts_labels(estimator: Any, metric: Any) -> bool:
    """Whether the metric sees a classifier's labels. One that reads log-odds gets those instead."""
    return holds_classes(estimator) and not reads_log_odds(metric)


def estimator_predictions(fitted: Any, metric: Any, X: Any) -> np.ndarray:
    """What the metric sees of a fitted estimator."""
    if not holds_classes(fitted) or predicts_labels(fitted, metric):
        found = fitted.predict(X)
    elif hasattr(fitted, "predict_proba"):
        # As in scikit-learn's own log_loss, certainty is clipped.
        negative, positive = np.log(np.maximum(fitted.predict_proba(X), np.finfo(np.float64).eps)).T
        found = positive - negative
    elif metric is metrics.auc:
        found = fitted.decision_function(X)
    else:
        raise ValueError(f"{metric} needs probabilities, which {type(fitted).__name__} lacks. Use auc or error_rate.")
    return as_rows("The estimator's prediction", found, np.shape(X)[0], "the test set")


def train(procedure: Callable[..., Any], data: Data, weights: Array) -> Any:
    """Call a JAX procedure."""
    return traced_call(procedure, "black box", "It takes (X, y, weights), and returns a function.", *data[:2], weights)


def procedure_predictions(predict: Any, X: Array) -> Array:
    """By what a JAX procedure returned."""
    if not callable(predict):
        raise ValueError(
            f"The black box returned {type(predict).__name__}, and must return a function from X to predictions."
        )
    return as_rows(
        "The black box's prediction", traced_call(predict, "black box's result", "It takes X.", X), len(X)
    ).astype(X.dtype)


_training_weights = compiled(training_weights)


def _scorer(data: Data, plan: Plan) -> Scorer:
    return Scorer(plan.metric, None, data.y, data.weights, plan.frequency, plan.groups, plan.sets)


@compiled
def _procedure_predictions(procedure: Callable[..., Any], data: Data, plan: Plan, start: Array, span: int) -> Array:
    """Those of the rows in ``span`` sets from ``start`` on, and 0 for the other rows."""
    sets, fraction, rows = plan.sets, _scorer(data, plan).fraction, len(data.y)

    @jax.checkpoint
    def one(step: Array) -> tuple[Array, None]:
        index = jnp.minimum(start + step, sets.count - 1)
        predict = train(procedure, data, training_weights(sets, data.weights, fraction, index))
        own = (sets.labels == index) & (start + step < sets.count)
        return jnp.where(own, procedure_predictions(predict, data.X), 0), None

    return accumulate(one, jnp.zeros(rows), span, lanes_for_fits(span, *data.X.shape[::-1]))[0]


@compiled
def _scored(data: Data, predictions: Array, plan: Plan) -> Risk:
    scorer, predictions = _scorer(data, plan), jnp.where(plan.sets.labels < plan.sets.count, predictions, jnp.nan)
    status = flag((jnp.isnan(predictions) & (scorer.tested > 0)).any(), Status.NOT_FINITE)
    held = HeldOut(predictions, refitted=plan.sets.labels < plan.sets.count, status=status, sets=plan.sets)
    return as_risk(scorer, None, held, plan.detail)

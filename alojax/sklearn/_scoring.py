"""scikit-learn's ``scoring`` as a metric.

A scorer is a function ``(estimator, X, y)``. Held-out predictions come from many fits, so it is given a stand-in for
the estimator, whose methods return those predictions.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils.metaestimators import available_if

from .. import metrics
from .._model.links import Link, Shared
from .._model.loss import Loss
from .._model.metric import MetricLike

_BUILT_IN = {
    "neg_mean_squared_error": metrics.squared_error,
    "neg_mean_absolute_error": metrics.absolute_error,
    "r2": metrics.r2,
    "neg_log_loss": metrics.log_loss,
    "neg_brier_score": metrics.brier,
    "accuracy": metrics.error_rate,
    "roc_auc": metrics.auc,
    "concordance": metrics.concordance,
}
"""The names that have a metric of alojax's own, which is faster than a scorer and has a standard error."""

StandIn: TypeAlias = Callable[[Link, np.ndarray, np.ndarray], tuple[BaseEstimator, np.ndarray]]
"""From a link, numeric labels and linear predictions to the estimator and the labels that a scorer takes."""


class PredictedValues(RegressorMixin, BaseEstimator):
    """A regressor's predictions for some rows. X is ignored."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def predict(self, X: None = None) -> np.ndarray:
        return self.values


class PredictedClasses(ClassifierMixin, BaseEstimator):
    """A classifier's predictions for some rows, which all follow from its decision function. X is ignored."""

    def __init__(self, classes: np.ndarray, decisions: np.ndarray, logistic: bool, multilabel: bool) -> None:
        self.classes, self.decisions, self.logistic, self.multilabel = classes, decisions, logistic, multilabel

    @property
    def classes_(self) -> np.ndarray:
        return self.classes

    def decision_function(self, X: None = None) -> np.ndarray:
        return self.decisions

    def predict(self, X: None = None) -> np.ndarray:
        return (self.decisions > 0).astype(int) if self.multilabel else self.classes[self._per_class().argmax(axis=1)]

    @available_if(lambda self: self.logistic)
    def predict_log_proba(self, X: None = None) -> np.ndarray:
        return log_softmax(self._per_class(), axis=1)

    @available_if(lambda self: self.logistic)
    def predict_proba(self, X: None = None) -> np.ndarray:
        return np.exp(self.predict_log_proba())

    def _per_class(self) -> np.ndarray:
        z = self.decisions
        return z if z.ndim == 2 else np.column_stack([np.zeros_like(z), z])


class _OfScorer(metrics.Pooled):
    """A scorer as a pooled metric.

    If ``reads`` is a link with shared parameters, ``z`` has those as further columns.
    """

    reads: Link | None = None


def metric_of(scoring: str | MetricLike | None, link: Link, stand_in: StandIn) -> MetricLike | None:
    """The metric that a name or a scorer stands for. Anything else is taken to be a metric already."""
    if not isinstance(scoring, str):
        return _pooled(scoring, link, stand_in) if _is_scorer(scoring) else scoring
    if scoring in _BUILT_IN:
        return _BUILT_IN[scoring]
    if scoring not in get_scorer_names():
        raise ValueError(
            f"scoring is {scoring!r}, and must be a name from sklearn.metrics.get_scorer_names(), 'concordance', a "
            "scorer, or a JAX function (y, z) of one row."
        )
    return _pooled(get_scorer(scoring), link, stand_in)


def _is_scorer(scoring: object) -> bool:
    """Whether it is a function ``(estimator, X, y)``, and not a metric ``(y, z)``.

    A loss is never one, though it may take shared parameters as a third argument.
    """
    if not callable(scoring) or isinstance(scoring, Loss | type):
        return False
    try:
        inspect.signature(scoring).bind("estimator", "X")
    except TypeError:
        return True
    except ValueError:  # it has no signature
        pass
    return False


def _pooled(scorer: Any, link: Link, stand_in: StandIn) -> metrics.Pooled:
    """A pooled metric that calls the scorer on a stand-in for the estimator."""
    # make_scorer negates an error, and a risk is never negated. Only the repr makes that setting public.
    negated = "greater_is_better=False" in repr(scorer)

    def scoring(y: np.ndarray, z: np.ndarray, weights: np.ndarray) -> float:
        estimator, labels = stand_in(link, np.asarray(y), np.asarray(z))
        options = {"sample_weight": weights} if np.ptp(weights) else {}
        try:
            value = scorer(estimator, None, labels, **options)
        except ValueError as error:
            raise ValueError(f"scoring={scorer!r} cannot score this estimator's predictions of y: {error}") from error
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"scoring={scorer!r} failed: {str(error).rstrip('.')}. A scorer (estimator, X, y) can use only the "
                "predictions that this estimator has, and not X itself. With unequal weights it gets sample_weight."
            ) from error
        return -value if negated else value

    return _OfScorer(scoring, not negated, link if isinstance(link, Shared) else None)

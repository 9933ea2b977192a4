"""Classification by ridge regression on labels of ±1."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import roc_auc_score

from .. import Model, losses, metrics, penalties
from .._backend.arrays import Array
from .._data.types import ArrayLike, Folds, MatrixLike, Numbers
from .._model.metric import HeldMetric, MetricLike
from .._tuning.one_se import Rule
from ._choice import as_strengths
from ._classifiers import Classifier


def _wrong_sign(sign: Array, z: Array) -> Array:
    return 1.0 * ((sign > 0) != (z > 0))


def _wrong_class(signs: Array, z: Array) -> Array:
    return 1.0 * (jnp.argmax(signs) != jnp.argmax(z))


def _auc(signs: np.ndarray, z: np.ndarray, weights: np.ndarray) -> float:
    """Of each class against the rest, averaged."""
    return float(roc_auc_score(signs > 0, z, sample_weight=weights))


class RidgeClassifierALO(Classifier):
    """Ridge regression on ±1 for each class, tuned by exact leave-one-out. It stands in for ``RidgeClassifierCV``.

    Its other parameters and attributes are those of `RidgeALO`. It has no probabilities.

    Parameters
    ----------
    class_weight
        ``"balanced"``, or a weight for each label. It multiplies ``sample_weight``, in the fit and in the risk.
    scoring
        ``"accuracy"``, ``"roc_auc"``, or a metric as for `alojax.alo`, which gets the ±1. By default it tunes by the
        squared error, and `score` is the accuracy.
    """

    _own_loss = losses.Squared()

    def __init__(
        self,
        alphas: Numbers | None = None,
        *,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        scoring: str | MetricLike | None = None,
        cv: Folds | None = None,
        frequency: bool = False,
        tol: float | None = 0.01,
        rule: Rule = "min",
    ) -> None:
        self.alphas, self.fit_intercept, self.class_weight, self.scoring = alphas, fit_intercept, class_weight, scoring
        self.cv, self.frequency, self.tol, self.rule = cv, frequency, tol, rule

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Choose ``alpha_``, and fit on all rows. The arguments are those of `RidgeALO.fit`."""
        sample = self._coded_sample(X, y, sample_weight, groups)
        if sample.class_weights is not None:
            if sample.frequency:
                raise ValueError(
                    "With frequency=True, class_weight would be read as repeats of each row. Leave out either."
                )
            sample = sample._replace(weights=sample.weights * sample.class_weights[sample.y], class_weights=None)
        strengths = as_strengths("alphas", [self.alphas] if np.isscalar(self.alphas) else self.alphas, np.positive)
        with jax.enable_x64(True):
            model = Model(losses.Squared(), penalties.Ridge(), intercept=self.fit_intercept)
            choice = self._choose([model], sample._replace(y=self._signs(sample.y)), strengths)
        assert choice.model.penalty is not None
        self.alpha_, self.alphas_ = float(choice.model.penalty.strength), choice.strengths
        self._as_rows_of_classes()
        return self

    def _signs(self, codes: np.ndarray) -> np.ndarray:
        """A column per class, or for two classes one vector."""
        signs = np.where(codes[:, None] == np.arange(len(self.classes_)), 1.0, -1.0)
        return signs[:, 1] if len(self.classes_) == 2 else signs

    def _score(self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None) -> float:
        return super()._score(X, self._signs(np.asarray(y)), sample_weight)

    def _metric(self) -> HeldMetric:
        if self.scoring == "accuracy":
            return _wrong_sign if len(self.classes_) == 2 else _wrong_class
        if self.scoring == "roc_auc":
            return metrics.Pooled(_auc, greater_is_better=True)
        if isinstance(self.scoring, str):
            raise ValueError(f"scoring is {self.scoring!r}, but with no probabilities it must be accuracy or roc_auc.")
        return super()._metric()

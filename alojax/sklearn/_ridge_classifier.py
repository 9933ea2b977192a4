"""Classification by ridge regression on labels of ±1."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import column_or_1d

from .. import Model, losses, metrics, penalties
from .._backend.arrays import Array
from .._data.arrays import require
from .._data.domain import NONNEGATIVE
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._model.links import Link
from .._model.metric import HeldMetric
from ._choice import strengths_of_grid
from ._classifiers import Classifier


def _wrong_sign(sign: Array, z: Array) -> Array:
    return 1.0 * ((sign > 0) != (z > 0))


def _wrong_class(signs: Array, z: Array) -> Array:
    return 1.0 * (jnp.argmax(signs) != jnp.argmax(z))


def _any_wrong_sign(signs: Array, z: Array) -> Array:
    return _wrong_sign(signs, z).max(axis=-1)


def _indicators(y: Any) -> np.ndarray:
    """A multilabel y, as an array."""
    y = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if not np.isin(y, (0, 1)).all():
        raise ValueError("y has several columns, so each must be 0 or 1. For more classes, use MultiOutputClassifier.")
    return y.astype(int)


def _auc(signs: np.ndarray, z: np.ndarray, weights: np.ndarray) -> float:
    """The mean over the classes of the AUC of each against the rest."""
    return float(roc_auc_score(signs > 0, z, sample_weight=weights))


@dataclass(repr=False, eq=False)
class RidgeClassifierALO(Classifier):
    """Ridge regression on ±1 for each class, tuned by exact leave-one-out. It stands in for ``RidgeClassifierCV``.

    Its other parameters and attributes are those of `RidgeALO`. It has no probabilities. For several labels per row,
    y is a matrix of 0 and 1 with a column per label.

    Parameters
    ----------
    class_weight
        ``"balanced"``, or a weight for each label. It multiplies ``sample_weight``, in the fit and in the risk. As in
        ``RidgeClassifierCV``, ``"balanced"`` counts the rows of each class, whatever their weights.
    scoring
        A name or a scorer that needs no probabilities, or a metric as for `alojax.alo`, which gets the ±1. By default
        it tunes by the squared error, and `score` is the accuracy.
    """

    alphas: Numbers | None = None
    _: KW_ONLY
    class_weight: Mapping[Any, float] | str | None = None

    _own_loss = losses.Squared()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Choose ``alpha_``, and fit on all rows. The arguments are those of `RidgeALO.fit`."""
        sample = self._sample(X, y, sample_weight, groups, multi_output=True)
        self._multilabel = sample.y.ndim == 2 and sample.y.shape[1] > 1
        labels = _indicators(sample.y) if self._multilabel else column_or_1d(sample.y, warn=True)
        factors = compute_sample_weight(self.class_weight, labels) if self.class_weight else np.ones(len(labels))
        require("class_weight", factors, NONNEGATIVE)
        if sample.frequency and not np.isin(factors, (0, 1)).all():
            raise ValueError(
                "With frequency=True, class_weight would be read as repeats of each row. Leave out either."
            )
        sample = sample._replace(y=labels, weights=sample.weights * factors)
        if self._multilabel:
            self.classes_ = np.arange(labels.shape[1])
        else:
            sample = self._coded(sample, None)
        strengths = strengths_of_grid("alphas", [self.alphas] if np.isscalar(self.alphas) else self.alphas, np.positive)
        with jax.enable_x64(True):
            model = Model(losses.Squared(), penalties.Ridge(), intercept=self.fit_intercept)
            choice = self._choose([model], sample._replace(y=self._signs(sample.y)), strengths)
        assert choice.model.penalty is not None
        self.alpha_, self.alphas_ = float(choice.model.penalty.strength), choice.strengths
        self._as_rows_of_classes()
        return self

    def _signs(self, codes: np.ndarray) -> np.ndarray:
        """The regression's targets: ±1, in a column per class or label. Two classes take one vector."""
        if self._multilabel:
            return 2.0 * codes - 1
        signs = np.where(codes[:, None] == np.arange(len(self.classes_)), 1.0, -1.0)
        return signs[:, 1] if len(self.classes_) == 2 else signs

    def _encoded(self, y: Any) -> np.ndarray:
        return self._signs(_indicators(y) if self._multilabel else super()._encoded(y))

    def _stand_in(self, link: Link, y: np.ndarray, z: np.ndarray) -> tuple[BaseEstimator, np.ndarray]:
        codes = (y > 0).astype(int) if self._multilabel or y.ndim == 1 else y.argmax(axis=1)
        return super()._stand_in(link, codes, z)

    def _metric(self, link: Link) -> HeldMetric:
        if self.scoring == "accuracy" and self._multilabel:
            return _any_wrong_sign
        if self.scoring == "accuracy":
            return _wrong_sign if len(self.classes_) == 2 else _wrong_class
        if self.scoring in ("roc_auc", "roc_auc_ovr"):
            return metrics.Pooled(_auc, greater_is_better=True)
        if self.scoring in ("neg_log_loss", "neg_brier_score"):
            raise ValueError(f"scoring is {self.scoring!r}, but ridge gives no probabilities. Use 'accuracy' or 'f1'.")
        return super()._metric(link)

"""`alojax.monotonize` as a scikit-learn regressor."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, is_regressor
from sklearn.linear_model import LinearRegression
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from .. import metrics, monotonize
from .._backend.arrays import to_numpy
from .._data.frames import columns_of, require_same_order
from .._data.types import ArrayLike, MatrixLike, Numbers, SklearnEstimator
from .._model.links import Identity, Link
from .._model.metric import MetricLike, as_metric, bound
from .._model.model import Model, loss_of
from ._base import frozen_link, means_of, needs_positive_labels, signed_score
from ._scoring import PredictedValues, metric_of


@dataclass(repr=False, eq=False)
class MonotonizedRegressor(MetaEstimatorMixin, RegressorMixin, BaseEstimator):
    """A bag of a regressor's clones, each trained on a subset of the size that predicts best.

    This removes the peak in risk that many methods have at about as many rows as columns. It takes no
    ``sample_weight``, since the copies of a repeated row would fall on both sides of its test split.

    Parameters
    ----------
    estimator
        Any regressor, pipeline or `alojax.Model`; by default, least squares. It is given a data frame as it is.
    steps, bags, blocks, sizes, test
        As for `alojax.monotonize`.
    scoring
        As for `RidgeALO`. By default the squared error, or a `Model`'s own metric.
    random_state
        What the test set and the subsets are drawn by.

    Attributes
    ----------
    size_
        The number of rows that each member was trained on, or 0 if a constant predicted best.
    curve_
        The `alojax.Curve` that the choice was made on, for `alojax.plot.learning_curve`. Its best risk is optimistic.
    """

    estimator: SklearnEstimator | Model | None = None
    _: KW_ONLY
    steps: int = 0
    bags: int = 10
    blocks: int = 1
    sizes: ArrayLike | None = None
    test: Numbers | None = None
    scoring: str | MetricLike | None = None
    random_state: int | np.random.RandomState | None = 0
    _link: Link = field(default=Identity(), init=False)

    def __sklearn_tags__(self) -> Tags:
        tags, base = super().__sklearn_tags__(), self._base()
        if isinstance(base, Model):
            tags.input_tags.sparse, tags.target_tags.positive_only = True, needs_positive_labels(base.loss)
        else:
            inner = get_tags(base)
            tags.input_tags.sparse, tags.input_tags.allow_nan = inner.input_tags.sparse, inner.input_tags.allow_nan
            tags.target_tags.positive_only = inner.target_tags.positive_only
        return tags

    def fit(self, X: MatrixLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Choose the size on a test set, and train the bag. Each of any ``groups`` is wholly trained or tested on."""
        base = self._base()
        regresses = not loss_of(base).categorical if isinstance(base, Model) else is_regressor(base)
        if not regresses:
            raise ValueError(f"estimator is {self.estimator!r}, and must be a regressor. For others, call monotonize.")
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        require_same_order(X=X, y=y, groups=groups)
        X, y = self._checked(X, reset=True), column_or_1d(y, warn=True)
        self._link = frozen_link(loss_of(base).link) if isinstance(base, Model) else Identity()
        options = {name: getattr(self, name) for name in ("steps", "bags", "blocks", "sizes", "test")}
        key, metric = check_random_state(self.random_state).randint(2**31 - 1), self._metric()
        if metric is None and not isinstance(base, Model):
            metric = metrics.squared_error
        with jax.enable_x64(True):
            bag = monotonize(base, X, y, key=key, metric=metric, groups=groups, **options)
        self._bag = to_numpy(bag)
        self.size_, self.curve_ = bag.size, self._bag.curve
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The mean of the members' predictions. For a `Model`, the inverse link of their mean linear prediction."""
        return means_of(self._link, self._bagged(X))

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None) -> float:
        """By ``scoring``, signed so that greater is better. Without one, R²."""
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        if self.scoring is None:
            return super().score(X, y, sample_weight)
        with jax.enable_x64(True):
            return signed_score(bound(as_metric(self._metric()), self._link), y, self._bagged(X), sample_weight)

    def _bagged(self, X: MatrixLike) -> np.ndarray:
        """The members' mean prediction, before any inverse link."""
        check_is_fitted(self, "size_")
        with jax.enable_x64(True):
            return np.array(self._bag.predict(self._checked(X, reset=False)))

    def _metric(self) -> MetricLike | None:
        return metric_of(self.scoring, self._link, lambda link, y, z: (PredictedValues(means_of(link, z)), y))

    def _base(self) -> Any:
        return LinearRegression() if self.estimator is None else self.estimator

    def _checked(self, X: MatrixLike, reset: bool) -> MatrixLike:
        """Validate X. A data frame's values are not checked, since a pipeline may encode its text."""
        if columns_of(X) is not None:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        tags = get_tags(self).input_tags
        options = {"accept_sparse": tags.sparse and "csr", "ensure_all_finite": not tags.allow_nan}
        return validate_data(self, X, reset=reset, ensure_min_samples=1 + reset, **options)

"""What the estimators share: checks, float64, the search, and linear predictions."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import Model, ReliabilityWarning
from .._arrays import as_matrix, as_rows, require
from .._domain import NONNEGATIVE
from .._frames import columns_of
from .._status import warn
from ._choice import Choice, as_metric, choose
from ._padding import Sample, dense_if_modest, padded, takes_any_columns


class LinearALO(BaseEstimator):
    """A model of a linear prediction z, chosen by its leave-one-out risk."""

    scoring: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _sample(self, X: Any, y: Any, sample_weight: Any, groups: Any, **options: Any) -> Sample:
        _name_bad_columns(X)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, ensure_min_samples=2, **options)
        X, weights = dense_if_modest(X), as_weights(sample_weight, len(y))
        if groups is not None and np.array_equal(groups, np.arange(len(y))):
            return Sample(X, y, weights, False, None)
        if groups is None and getattr(self, "class_weight", None) is None and (weights % 1).any() and weights.max() > 1:
            warn(
                "sample_weight counts repeated rows, but is not whole. A row above 1 helps to predict itself, which "
                "makes risk_ optimistic. For weights of importance, give groups=np.arange(len(y)).",
                ReliabilityWarning,
            )
        return Sample(X, y, weights, True, groups)

    def _choose(self, models: Sequence[Model], sample: Sample, strengths: Any = None, over: Any = None) -> Choice:
        """Search, and record the outcome."""
        columns, widen = sample.X.shape[1], not over and all(map(takes_any_columns, models))
        if over is None and (models[0].penalty is None or not models[0].penalty.has_strength):
            over = False
        # A kernel fit would keep the added rows, and give each a coefficient.
        sample = padded(sample, widen) if models[0].kernel is None else sample
        choice = choose(models, sample, as_metric(self.scoring), strengths, over)

        self.model_, self.risk_, self.risk_se_ = choice.model, choice.risk, choice.se
        self.df_, self.reliable_, self.intercept_ = choice.df, choice.reliable, np.array(choice.fit.intercept)[()]
        self._kernel_fit = None if choice.model.kernel is None else choice.fit
        self.__dict__.pop("coef_", None)
        if self._kernel_fit is None:
            self.coef_ = np.array(choice.fit.coef[:columns].T)
        return choice

    def _linear_predictions(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        _name_bad_columns(X)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        if self._kernel_fit is None:
            return np.asarray(X @ self.coef_.T + self.intercept_)
        with jax.enable_x64(True):
            return np.array(self._kernel_fit.predict(dense_if_modest(X)))


def _name_bad_columns(X: Any) -> None:
    """scikit-learn's own checks would refuse text and missing values without saying where they are."""
    if columns_of(X) is not None:
        as_matrix(X)


def as_weights(given: Any, rows: int) -> np.ndarray:
    """``sample_weight``, which may be None or one number, as one checked number per row."""
    if given is None or np.isscalar(given):
        given = np.full(rows, 1.0 if given is None else given)
    weights = np.array(as_rows("sample_weight", given, rows), np.float64)
    require("sample_weight", weights, NONNEGATIVE)
    if not weights.any():
        raise ValueError("All sample weights are zero, which leaves no rows. Give at least one a positive weight.")
    return weights

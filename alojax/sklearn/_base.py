"""The base class of the estimators: input checks, the search in float64, and linear predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import Fit, Model, ReliabilityWarning
from .._backend.choice import backend_for, running_on
from .._backend.memory import CHUNK_NUMBERS
from .._data.arrays import as_array, as_matrix, as_rows, require
from .._data.domain import NONNEGATIVE
from .._data.frames import columns_of, is_series, require_same_order
from .._data.names import following_columns
from .._data.status import warn
from .._data.stored import portable, replaced
from .._data.types import ArrayLike, Folds, MatrixLike, Numbers
from .._inputs.checks import checked_data, checked_metric
from .._inputs.placement import accelerator_holding
from .._model.function import frozen
from .._model.links import Link, LogHazard, Margin, Shared, joined
from .._model.loss import Loss
from .._model.metric import BoundMetric, HeldMetric, MetricLike, OwnMetric, as_metric, bound, orientation, score_each
from .._model.model import Over, loss_of
from .._tuning.strength.one_se import Rule, require_rule
from ._choice import Selection, Strengths, choose_model
from ._sample import TrainingData, as_splits
from ._scoring import metric_of

_AS_GIVEN: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
"""Options with which scikit-learn's checks make no copy of an array of floats."""


@dataclass(repr=False, eq=False, kw_only=True)
class LinearALO(BaseEstimator):
    """A model of a linear prediction z, chosen by its leave-one-out risk.

    The estimators are dataclasses, whose fields are their parameters. One that was pickled before a parameter existed
    reads that parameter's default from its class.
    """

    fit_intercept: bool = True
    scoring: str | MetricLike | None = None
    cv: Folds | None = None
    frequency: bool = False
    tol: float | None = 0.01
    rule: Rule = "min"
    _fit: Fit | None = field(default=None, init=False)
    """Kept by the estimators that take any loss, for its shared parameters and survival curves."""

    def __getstate__(self) -> dict[str, object]:
        """Store JAX's functions, such as ``jnp.exp``, by name, since pickle cannot locate them."""
        return {name: portable(value) for name, value in super().__getstate__().items()}

    def __sklearn_clone__(self) -> Self:
        """Share JAX's functions with the clone, since pickle could not locate deep copies of them."""
        settings = self.get_params(deep=False).items()
        kept = {name: value for name, value in settings if callable(value) and portable(value) is not value}
        return super().__sklearn_clone__().set_params(**kept)

    def __copy__(self) -> Self:
        return replaced(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _sample(
        self, X: MatrixLike, y: Any, sample_weight: Numbers | None, groups: Any, events: Any = None, **options: Any
    ) -> TrainingData:
        """Check the arguments of ``fit``. Folds are stratified by class or, for censored times, by ``events``."""
        require_rule(self.rule)
        require_same_order(X=X, y=y, sample_weight=sample_weight, groups=groups)
        _require_numeric(X)
        if not is_classifier(self):
            _require_numeric(y, "y")
        checked = validate_data(self, _for_validation(X), y, ensure_min_samples=2, **_AS_GIVEN, **options)
        rows = X if _is_on_accelerator(X) else checked[0]
        labels = checked[1].toarray() if sparse.issparse(checked[1]) else checked[1]
        # A splitter sees a frame or a series as it was given, since it may read the index.
        strata = events if events is not None else y if is_series(y) or columns_of(y) is not None else labels
        splits = as_splits(self.cv, X, strata, groups, events is not None or is_classifier(self))
        columns = columns_of(X)
        X, y = rows, labels
        weights, frequency = as_weights(sample_weight, len(y)), bool(self.frequency)
        if groups is not None and np.array_equal(groups, np.arange(len(y))):
            groups, frequency = None, False
        if frequency and groups is None and splits is None and (weights % 1).any() and weights.max() > 1:
            warn(
                "With frequency=True, sample_weight counts repeated rows, but it is not whole. A row above 1 helps to "
                "predict itself, which makes risk_ optimistic. For weights of importance, leave frequency out.",
                ReliabilityWarning,
            )
        return TrainingData(X, y, weights, frequency, groups, splits, columns, self.tol, self.rule)

    def _choose(
        self,
        models: Sequence[Model],
        sample: TrainingData,
        strengths: Strengths = None,
        over: Over | Literal[False] | None = None,
    ) -> Selection:
        """Choose the best of the models and its hyperparameters, and set the fitted attributes."""
        if over is None and (models[0].penalty is None or not models[0].penalty.has_strength):
            over = False
        models = [following_columns(model, sample.columns) for model in models]
        return self._record(choose_model(models, sample, self._metric(loss_of(models[0]).link), strengths, over))

    def _record(self, choice: Selection) -> Selection:
        """Set the fitted attributes."""
        self.model_, self.risk_, self.risk_se_ = choice.model, choice.risk, choice.se
        self.df_, self.reliable_, self.intercept_ = choice.df, choice.reliable, np.array(choice.fit.intercept)[()]
        self.strengths_, self.risks_ = choice.strengths, choice.risks
        self._kernel_fit = None if choice.model.kernel is None else choice.fit
        self.__dict__.pop("coef_", None)
        if self._kernel_fit is None:
            self.coef_ = np.array(choice.fit.coef.T)
        return choice

    def _metric(self, link: Link) -> HeldMetric:
        return metric_of(self.scoring, link, self._stand_in)

    def _stand_in(self, link: Link, y: np.ndarray, z: np.ndarray) -> tuple[BaseEstimator, np.ndarray]:
        """The estimator and the labels that a scorer takes, from numeric labels and linear predictions."""
        raise NotImplementedError

    def _score(self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None) -> float:
        """`score` by the metric that ``scoring`` names. Classes in ``y`` must be numbered already."""
        z = self._joined(self._linear_predictions(X))
        return self._scored(self._metric(loss_of(self.model_).link), y, z, sample_weight)

    def _scored(self, metric: HeldMetric, y: ArrayLike, z: np.ndarray, sample_weight: Numbers | None) -> float:
        with jax.enable_x64(True):
            loss, given = loss_of(self.model_), as_metric(metric)
            chosen = BoundMetric(OwnMetric(loss), loss.link) if given is None else bound(given, self._link())
            return signed_score(chosen, y, z, sample_weight)

    def _linear_predictions(self, X: MatrixLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        _require_numeric(X)
        rows = validate_data(self, _for_validation(X), reset=False, **_AS_GIVEN)
        if self._kernel_fit is None and not _is_on_accelerator(X):
            return _linear(rows, self.coef_.T) + self.intercept_
        with jax.enable_x64(True):
            fit = self._kernel_fit or Fit(self.coef_.T, np.asarray(self.intercept_), np.zeros((), np.int32))
            return np.array(fit.predict(X if _is_on_accelerator(X) else rows, offset=0))

    def _link(self) -> Link:
        """The inverse link. That of the kept fit is preferred, since it froze a user's function when fitted."""
        return (self._fit and self._fit._link) or loss_of(self.model_).link

    def _joined(self, z: np.ndarray) -> np.ndarray:
        """``z`` with the fit's shared parameters, if any, as further columns. Links and metrics take that form."""
        if self._fit is None:
            return z
        with running_on(backend_for(needs_host=True)):
            return np.asarray(joined(loss_of(self.model_).link, z, self._fit.shared))


def _is_on_accelerator(X: object) -> bool:
    """Whether X is a matrix on an accelerator. Such a matrix is never copied to the host, even to be checked."""
    return accelerator_holding(X) is not None and np.ndim(X) == 2  # type: ignore[arg-type]


def _for_validation(X: MatrixLike) -> MatrixLike:
    """What scikit-learn is to check: X or, if that is on an accelerator, zeros of its shape that take no memory."""
    return np.broadcast_to(0.0, np.shape(X)) if _is_on_accelerator(X) else X  # type: ignore[arg-type]


def _linear(X: Any, coef: np.ndarray) -> np.ndarray:
    """``X @ coef`` in float64. A dense X of float32 is converted by blocks of rows."""
    if sparse.issparse(X) or X.dtype == np.float64:
        return np.asarray(X @ coef)
    return np.concatenate([block @ coef for block in np.array_split(X, 1 + X.size // CHUNK_NUMBERS)])


def means_of(link: Link, z: np.ndarray) -> np.ndarray:
    """The predicted means of y or, for a link that has none, ``z``."""
    if isinstance(link, Margin | LogHazard):
        return z
    with jax.enable_x64(True), running_on(backend_for()):
        return np.array(link.snapshot(z.shape[1:]).mean(z))


def frozen_link(link: Link) -> Link:
    """A link of one output, whose user-written mean no longer follows later changes to its globals."""
    with jax.enable_x64(True), running_on(backend_for()):
        return frozen(link, link.snapshot(()))


def needs_positive_labels(loss: object) -> bool:
    """Whether a loss refuses a negative y."""
    return isinstance(loss, Loss) and loss.label_columns is None and not loss.label_domain().contains(-1.0)


def signed_score(metric: BoundMetric, y: ArrayLike, z: np.ndarray, sample_weight: Numbers | None) -> float:
    """A metric of predictions, signed so that greater is better. Call it where float64 is on."""
    outputs = z.shape[1] if z.ndim == 2 and not isinstance(metric.link, Shared) else None
    weights, several = as_weights(sample_weight, len(z)), np.ndim(y) == 2 and (np.shape(y)[1] > 1 or outputs == 1)
    with running_on(backend_for()):
        data = checked_data(np.zeros((len(z), 0)), y, weights, None, outputs, several)
        risks = score_each(checked_metric(metric, data.y, outputs), data.y, z[None], data.weights)
    return -orientation(metric) * np.asarray(risks).item()


def _require_numeric(value: MatrixLike, name: str = "X") -> None:
    """Raise on columns of text or categories, and name them.

    scikit-learn's own checks would convert some of those to numbers, and not say where the others are.
    """
    if columns_of(value) is not None and name == "X":
        as_matrix(value)
    elif columns_of(value) is not None or is_series(value) or _holds_text(value):
        as_array(name, value)


def _holds_text(value: object) -> bool:
    cells = np.asarray(value) if isinstance(value, np.ndarray | list | tuple) else np.zeros(0)
    return cells.dtype.kind in "US" or (cells.dtype == object and any(isinstance(cell, str) for cell in cells.flat))


def as_weights(given: Numbers | None, rows: int) -> np.ndarray:
    """``sample_weight``, which may be None or one number, as one checked number per row."""
    if given is None or np.isscalar(given):
        given = np.full(rows, 1.0 if given is None else given)
    weights = np.array(as_rows("sample_weight", given, rows), np.float64)
    require("sample_weight", weights, NONNEGATIVE)
    if not weights.any():
        raise ValueError("All sample weights are zero, which leaves no rows. Give at least one a positive weight.")
    return weights

"""Regressors that choose their hyperparameters by leave-one-out."""

import contextlib
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from .. import Model, losses, metrics, penalties
from .._backend.choice import backend_for, running_on
from .._data.arrays import as_array, from_records, to_working_precision
from .._data.frames import require_same_order
from .._data.stored import replaced
from .._data.types import ArrayLike, JaxFunction, MatrixLike, Numbers, PerColumnLike
from .._inputs.checks import as_offset
from .._model.function import as_pytree
from .._model.links import Identity, Link, Shared, Supplied, has_strata
from .._model.metric import HeldMetric, as_metric, bound
from .._model.model import Over, loss_of
from .._model.shared import OwnShared
from .._model.survival_labels import stratum_names
from ..penalties._base import Penalty
from ._base import LinearALO, frozen_link, means_of, needs_positive_labels
from ._choice import choose_per_target, elastic_nets, l1_ratio_of, on_grid, strengths_of_grid
from ._scoring import PredictedValues, metric_of


class _Regressor(RegressorMixin, LinearALO):
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None) -> float:
        """By ``scoring``, signed so that greater is better. Without one, R²."""
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight) if self.scoring is None else self._score(X, y, sample_weight)


class _SquaredLossRegressor(_Regressor):
    """Ridge, the lasso and the elastic net. scikit-learn's ``alpha`` is per unit of weight for the last two."""

    alphas: Numbers | None
    positive: bool = False
    alpha_per_target: bool = False
    bands: PerColumnLike | None = None

    def fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Choose ``alpha_``, and fit on all rows.

        Parameters
        ----------
        sample_weight
            A row's weight in the fit and in the risk. It leaves with all of it, unless ``frequency`` is true.
        groups
            A label per row. The rows of a group leave together.
        """
        if self.bands is not None and self.alphas is not None:
            raise ValueError("alphas lists values of one strength, so it cannot go with bands. Leave one of them out.")
        ridge = isinstance(self, RidgeALO)
        sample = self._sample(X, y, sample_weight, groups, y_numeric=True, multi_output=ridge)
        sample = sample._replace(rescale=not ridge)
        scale = 1.0 if ridge else float(sample.weights.sum())
        grid = [self.alphas] if ridge and np.isscalar(self.alphas) else self.alphas
        strengths = strengths_of_grid("alphas", grid, lambda alphas: scale * alphas)
        with jax.enable_x64(True):
            mixes = elastic_nets("l1_ratio", getattr(self, "l1_ratio", not ridge))
            mixes = mixes if self.bands is None else [penalties.Ridge(groups=self.bands)]
            mixes = [mix + penalties.Box(lower=0) if self.positive else mix for mix in mixes]
            models = [Model(losses.Squared(), mix, intercept=self.fit_intercept) for mix in mixes]
            over = None if self.bands is None else "factors"
            if self.alpha_per_target and sample.y.shape[1:] > (1,):
                metric = metric_of(self.scoring, Identity(), self._stand_in)
                choice = self._record(choose_per_target(models[0], sample, metric, strengths, over))
            else:
                choice = self._choose(models, sample, strengths, over)
        assert choice.model.penalty is not None
        alpha = on_grid(np.asarray(choice.model.penalty.strength) / scale, grid)
        if over is not None:
            banded = choice.model.penalty.summands[0]
            assert isinstance(banded, penalties.Ridge)
            alpha = alpha * np.asarray(banded.factors)
        self.alpha_ = alpha if alpha.ndim else float(alpha)
        self.alphas_ = None if choice.strengths is None else on_grid(choice.strengths / scale, grid)
        if isinstance(self, ElasticNetALO):
            self.l1_ratio_ = l1_ratio_of(choice.model)
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """``X @ coef_.T + intercept_``."""
        return self._linear_predictions(X)

    def _stand_in(self, link: Link, y: np.ndarray, z: np.ndarray) -> tuple[BaseEstimator, np.ndarray]:
        # An intercept predicts a constant target up to rounding, which a scorer such as R² would divide by 0.
        exact = (np.ptp(y, axis=0) == 0) & np.isclose(z, y, rtol=1e-12, atol=0)
        return PredictedValues(np.where(exact, y, z)), y


@dataclass(repr=False, eq=False)
class RidgeALO(MultiOutputMixin, _SquaredLossRegressor):
    """Ridge regression, ``‖y − Xw‖² + alpha·‖w‖²``, tuned by exact leave-one-out. It stands in for ``RidgeCV``.

    Parameters
    ----------
    alphas
        The values to try, or one value. By default, a search that needs no grid.
    fit_intercept
        Whether to fit an intercept, which is never penalized.
    positive
        Whether to keep the coefficients at or above 0.
    alpha_per_target
        Whether each column of y gets its own strength, by `alojax.tune_each`. ``alpha_``, ``risk_``, ``df_`` and
        ``reliable_`` are then arrays, and ``risk_se_`` is NaN. ``risks_`` is (alphas, targets), or None with no grid.
    bands
        A label for each column, or a dict from a data frame's column names to labels. Each band of columns then gets
        its own strength. ``alpha_`` is (bands,) in the sorted order of the labels, or (bands, targets).
    scoring
        What to tune and `score` by: any of scikit-learn's names, such as ``"r2"``, a scorer from ``make_scorer``, or a
        metric as for `alojax.alo`.
    cv
        A number of folds, a splitter or a list of splits, to tune by in place of leave-one-out.
    frequency
        Whether ``sample_weight`` counts repeated rows, which then leave one at a time.
    tol
        The relative error allowed in the leave-one-out risks that decide the choice, as for `alojax.tune`. It is no
        solver's tolerance: fits are always exact.
    rule
        ``"min"`` for the least risk, or ``"1se"`` for the strongest penalty within one standard error of it.

    Attributes
    ----------
    alpha_, coef_, intercept_
        As in scikit-learn.
    risk_, risk_se_
        The leave-one-out risk at ``alpha_``, by default the mean squared error, and its standard error.
    df_, reliable_
        The effective degrees of freedom, and whether ``risk_`` can be trusted.
    alphas_, risks_
        The values tried, largest first, and their risks.
    model_
        The chosen `alojax.Model`.
    """

    alphas: Numbers | None = None
    _: KW_ONLY
    positive: bool = False
    alpha_per_target: bool = False
    bands: PerColumnLike | None = None


@dataclass(repr=False, eq=False, kw_only=True)
class LassoALO(_SquaredLossRegressor):
    """The lasso, ``‖y − Xw‖² / 2n + alpha·‖w‖₁``, tuned by leave-one-out. It stands in for ``LassoCV``.

    Its parameters and attributes are those of `RidgeALO` for one target. A whole number for ``alphas`` is a count.
    """

    alphas: Numbers | None = None
    positive: bool = False


@dataclass(repr=False, eq=False, kw_only=True)
class ElasticNetALO(_SquaredLossRegressor):
    """The elastic net, scaled as scikit-learn's is and tuned by leave-one-out. It stands in for ``ElasticNetCV``.

    Its other parameters and attributes are those of `LassoALO`.

    Parameters
    ----------
    l1_ratio
        From 0, which is ridge, to 1, which is the lasso; or a list to choose from.

    Attributes
    ----------
    l1_ratio_
        The chosen mix. ``alphas_`` and ``risks_`` are for it.
    """

    l1_ratio: Numbers = 0.5
    alphas: Numbers | None = None
    positive: bool = False

    @property
    def penalty(self) -> Penalty | None:
        """The penalty of ``model_``. ``SelectFromModel`` reads this attribute to detect an ℓ1 penalty."""
        return self.model_.penalty


@dataclass(repr=False, eq=False)
class ALORegressor(_Regressor):
    """Regression under any loss and penalty, tuned by leave-one-out.

    It has the attributes of `RidgeALO`, but for those named after ``alpha``: the strength is in ``model_``, and
    those tried are ``strengths_``, or None if anything else was tuned. Under a kernel it has no ``coef_``.

    Parameters
    ----------
    loss, penalty, kernel
        As for `alojax.Model`. By default, the squared loss and ridge; ``penalty=False`` means none.
    over
        What to tune, as for `alojax.tune`. By default the penalty's strength, and if False nothing.
    inverse_link
        What `predict` applies to the linear prediction. By default the loss's own mean, such as ``exp`` for
        ``Poisson``, and nothing if it has no mean.
    scoring
        As for `RidgeALO`. A name, a scorer or a built-in metric sees what `predict` gives, and your own metric the
        linear prediction. By default, the loss's own metric.
    cv, frequency, tol, rule
        As for `RidgeALO`.

    Attributes
    ----------
    shared_
        The parameters that the rows share, or None if the loss has none.
    """

    loss: JaxFunction | None = None
    penalty: Penalty | JaxFunction | None = None
    _: KW_ONLY
    kernel: JaxFunction | None = None
    over: Over | Literal[False] | None = None
    inverse_link: JaxFunction | None = None
    _supplied: Link | None = field(default=None, init=False)
    """``inverse_link`` as it was when fitted, if it is a JAX function of one number."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = needs_positive_labels(self.loss)
        return tags

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: Numbers | None = None,
        groups: ArrayLike | None = None,
        offset: Numbers | None = None,
    ) -> Self:
        """Tune, and fit on all rows. Other arguments are those of `RidgeALO.fit`.

        Parameters
        ----------
        y
            It may have several columns if the loss reads them, as (time, event).
        offset
            What is added to each row's linear prediction, such as the log of an exposure. Predictions then need one.
        """
        require_same_order(X=X, offset=offset)
        with jax.enable_x64(True):
            loss = losses.Squared() if self.loss is None else self.loss
            penalty = penalties.Ridge() if self.penalty is None else self.penalty or None
            model = Model(loss, penalty, intercept=self.fit_intercept, kernel=self.kernel)
            own, self._supplied = loss_of(model), None
            if self.inverse_link is not None and own.outputs is None:
                with contextlib.suppress(ValueError):  # It is in NumPy, or needs all rows.
                    self._supplied = frozen_link(Supplied(as_pytree(self.inverse_link)))
            strata, events = stratum_names(y) if has_strata(own.link) else None, None
            y = from_records(y if own.label_columns is None else own.label_columns.ordered(y))
            several = not own.quadratic and len(shape := np.asarray(y).shape) == 2 and shape[1] > 1
            if own.label_columns is not None:
                own.label_columns.require(labels := np.asarray(as_array("y", y)), f" for the {type(own).__name__} loss")
                events = own.spells(labels).event if own.censored else None
            sample = self._sample(X, y, sample_weight, groups, events, y_numeric=True, multi_output=several)
            fit = self._choose([model], sample._replace(offset=offset), over=self.over).fit
        self._fit = replaced(fit, _strata=strata)
        self.shared_ = None if self._fit.shared is None else np.array(self._fit.shared)
        return self

    def predict(self, X: MatrixLike, offset: Numbers | None = None) -> np.ndarray:
        """The predicted means of y or, for a loss that has none, such as ``Cox``, the linear predictions."""
        z = self._joined(self._with_offset(X, offset))
        return self._means(self._link(), z)

    def survival(
        self, X: MatrixLike, times: Numbers, offset: Numbers | None = None, *, strata: Any = None
    ) -> np.ndarray:
        """(rows, times). As `alojax.Fit.survival`, for ``Cox`` and ``Weibull``."""
        self._with_offset(X, offset)  # for scikit-learn's checks of the columns
        assert self._fit is not None
        with jax.enable_x64(True):
            return np.array(self._fit.survival(X, times, offset, strata=strata))

    def score(
        self, X: MatrixLike, y: ArrayLike, sample_weight: Numbers | None = None, offset: Numbers | None = None
    ) -> float:
        """By ``scoring``, signed so that greater is better.

        Without one it is R² or, for (time, event), the concordance.
        For other labels that R² cannot score, it is the loss.
        """
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        z, loss = self._with_offset(X, offset), loss_of(self.model_)
        y = from_records(y if loss.label_columns is None else loss.label_columns.ordered(y))
        amounts = np.shape(y)[1:] in ((), (1,)) and not (loss.categorical and loss.shared_count)
        if self.scoring is None and amounts:
            return float(r2_score(y, self.predict(X, offset), sample_weight=sample_weight))
        metric = metrics.concordance if self.scoring is None and loss.censored else self._metric(self._link())
        return self._scored(metric, y, self._joined(z), sample_weight)

    def _means(self, link: Link, z: np.ndarray) -> np.ndarray:
        """The predicted means, from linear predictions with any shared parameters as further columns."""
        if self.inverse_link is None:
            return means_of(link, z)
        z = z[:, 0] if isinstance(link, Shared) else z
        with jax.enable_x64(True):
            return np.array(self.inverse_link(z)) if self._supplied is None else means_of(self._supplied, z)

    def _stand_in(self, link: Link, y: np.ndarray, z: np.ndarray) -> tuple[BaseEstimator, np.ndarray]:
        return PredictedValues(self._means(link, z)), y

    def _with_offset(self, X: MatrixLike, offset: Numbers | None) -> np.ndarray:
        """The linear predictions, with the offset added."""
        z = self._linear_predictions(X)
        require_same_order(X=X, offset=offset)
        if self._fit is not None:
            self._fit._require_offset(offset)
        with running_on(backend_for(needs_host=True)):
            return z + to_working_precision(offset=as_offset(offset, len(z), (*z.shape, None)[1]))[0]

    def _metric(self, link: Link) -> HeldMetric:
        metric = as_metric(super()._metric(link))
        if metric is None or self.inverse_link is None or isinstance(metric, metrics.Pooled):
            return metric
        supplied = self._supplied or Supplied(as_pytree(self.inverse_link))
        return bound(metric, OwnShared(link.count, supplied, False) if isinstance(link, Shared) else supplied)

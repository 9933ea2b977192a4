"""`Risk`: its public methods, and the functions on a finished risk that other modules use."""

from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from ..._backend.arrays import Array, anywhere, ratio, xp
from ..._backend.choice import is_traced
from ..._backend.compilation import compiled
from ..._backend.control import map_together
from ..._data.rows import masked, row_sums
from ..._data.status import Status, flag, void_unless_ok
from ..._data.stored import replaced
from ..._inputs.checks import checked_metric
from ..._inputs.entry import Call, result_method
from ..._model.builtin_metric import Metric
from ..._model.function import frozen
from ..._model.links import Labels, Logit, Undeclared, joined
from ..._model.loss import Loss, with_counts
from ..._model.metric import (
    BoundMetric,
    MetricLike,
    as_metric,
    bound,
    default_of,
    orientation,
    ranks,
    runs_on_host,
    score,
)
from ..._model.model import loss_of
from ..._model.pooled import pooled_value
from ..._solvers.fit import is_single, mean_of
from ...losses import Custom
from ..scoring import Scorer
from .diagnostics import warn_if_pooling_misleads, warn_if_rounded
from .explanation import summary
from .interval import MetricSample, risk_interval
from .metric_identity import fingerprint_of, identity_of
from .observations import recorded
from .rescoring import error_by, rescored_variance, scorer_for, variance_of_values, warn_if_score_unreliable
from .risk_fields import RiskFields
from .table import has_mean, reads_label, require_means, row_table
from .variance import VarianceComponents, standard_error


class Risk(RiskFields):
    """An estimate of how well a model predicts new rows.

    Attributes
    ----------
    value
        The weighted mean of the metric over the held-out predictions; NaN unless ``status`` is ``OK``.
    predictions
        Each row's held-out linear prediction, offset included; NaN where it is undetermined, or never held out. With K
        outputs it is (rows, K). For a black box, what it predicted: a classifier's labels, log-odds or margins,
        whichever the metric needs.
    shared
        (rows, parameters). The shared parameters of each row's held-out fit, if the loss has any.
    pointwise
        Each row's metric, or None for a pooled metric.
    influence
        How far each row's prediction moves when it is held out. None for a black box.
    leverage, df
        Each row's leverage, and their sum: the effective degrees of freedom. None except from `alo` and `loo`.
    refitted
        Which rows' predictions come from a refit: an exact one or, under a tolerance, one that is close enough.
    fit
        The fit on all rows. None for a black box.
    status
        A `Status`, as an integer array.
    reliable
        False if ``value`` may be far from what it estimates.
    monte_carlo_error
        The standard error that sampling adds to ``value``: of the refitted rows if there are many classes, or of random
        leverages. Otherwise None. ``value`` is corrected for the noise of leverages, and ``predictions``, ``pointwise``
        and ``score`` are not.
    """

    @property
    @result_method
    def se(self) -> Array | None:
        """The standard error for the fitted target.

        None for a pooled metric, or with ``uncertainty=False``. `rescore` then gives one.
        """
        return None if self._variance is None else standard_error(self._variance, self.value, False)

    @property
    @result_method
    def means(self) -> Array:
        """The held-out predictions on the scale of y, as `Fit.predict_mean` gives them for new rows.

        That is a rate, an amount, the probability of a 1, or with several classes a row of probabilities.
        """
        return mean_of(require_means(self._link), self.predictions, self.shared, self.status.ndim)

    @result_method
    def table(self) -> dict[str, np.ndarray]:
        """A row for each row of X, for ``pandas.DataFrame`` or the like. The greatest ``"metric"`` is the worst row.

        The columns are ``"row"``, ``"y"``, the held-out ``"mean"``, ``"metric"`` and ``"leverage"``. A classifier has
        the likeliest ``"class"`` too and, with several classes, the ``"probability"`` of y in place of the mean. A
        loss that has no mean gives the linear ``"prediction"``. Under a pooled metric, ``"metric"`` is the loss's own.
        Whatever was not computed is NaN, as is all that depends on a missing label.
        """
        if not is_single(self):
            raise ValueError("table needs one concrete risk. Call it on one at a time, outside jit, vmap and grad.")
        values, unknown = self.pointwise, np.full(len(self._tested), np.nan)
        if values is None and self._loss is not None:
            own = checked_metric(default_of(self._required_loss()), self._y, next(iter(self._row_shapes()[1]), None))
            values = score(own, self._y, joined_predictions(self), self._tested)[1]
        means = np.asarray(self.means) if has_mean(self._link) else None
        table = row_table(self._link, self._loss, np.asarray(self._y), np.asarray(self.predictions), means) | {
            "metric": unknown if values is None else np.asarray(values),
            "leverage": unknown if self.leverage is None else np.asarray(self.leverage),
        }
        return {name: masked(column, self._missing) if reads_label(name) else column for name, column in table.items()}

    @result_method
    def interval(self, level: float = 0.95, target: str = "fitted") -> tuple[Array, Array]:
        """The lower and upper ends of a confidence interval.

        It allows for skewed errors, so it is not symmetric about ``value``, and for ALO's own error where that is
        material. It stays within the metric's range. It does not allow for tuning on the same rows.

        Parameters
        ----------
        target
            ``"fitted"`` for the risk of the models that were trained here, or ``"average"`` for its mean over
            training sets of this size.
        """
        sample = MetricSample(self.pointwise, self._tested, absolute_error_of(self))
        return risk_interval(required(self._variance), self.value, sample, level, target)

    @result_method
    def score(self, metric: MetricLike) -> Array:
        """The risk of the same held-out predictions by another metric.

        Warns
        -----
        ReliabilityWarning
            If it is an AUC or a concordance that pooling has biased, or ALO may be too far off for this metric.
        PrecisionWarning
            If the predictions are held in float32, and that has rounded away their errors.
        """
        if as_metric(metric) is None and self._by_default and self.pointwise is not None:
            return _weighted_mean(self.pointwise, self._tested)
        chosen = self._checked(metric)
        if is_single(self):
            warn_if_score_unreliable(self, error_by(self, chosen))
        return rescored(self, chosen)

    @result_method
    def rescore(self, metric: MetricLike) -> "Risk":
        """The same held-out predictions as a `Risk` by another metric, with ``se`` and ``interval`` if pooled too.

        Those allow for the groups, neighbors or time order that this risk had. They are DeLong's for `metrics.auc`, and
        a `metrics.Pooled` is evaluated up to 200 times for a jackknife. The pair term needs X, so it keeps the share of
        the variance that it has in this risk. ``reliable`` allows for ALO's error in the new metric, which without X is
        a cautious estimate. It warns as `score` does.
        """
        if self.status.ndim:
            raise ValueError("These are several risks. Call jax.vmap(lambda risk: risk.rescore(metric)) on them.")
        if as_metric(metric) is None and self._by_default:
            return with_error_bars(self)
        chosen, name = self._checked(metric), identity_of(metric, self._loss)
        if name is self._metric and self._variance is not None and isinstance(name, Metric):
            return self
        found = _by_metric(self, chosen, name)
        warn_if_score_unreliable(self, found._diagnostics.error)
        return replaced(found, _fingerprint=fingerprint_of(chosen, None, *self._row_shapes()))

    def _checked(self, metric: MetricLike) -> BoundMetric:
        """Bind a metric to this risk's link, check it against y, and warn if rounding or pooling would bias it."""
        given = as_metric(with_counts(metric) if self._observations and self._observations.frequency else metric)
        chosen = default_of(self._required_loss()) if given is None else bound(given, self._link or Undeclared())
        outputs = self.predictions.shape[-1] if self.predictions.ndim > self._tested.ndim else None
        chosen.check_predictions(self.predictions)
        chosen = checked_metric(chosen, self._y[(0,) * self.status.ndim], outputs)
        warn_if_rounded(self._y, self.predictions, self._tested)
        if ranks(chosen):
            warn_if_pooling_misleads(self._diagnostics, self._y.ndim > self._tested.ndim)
        return chosen

    def _made_by(self, call: Call) -> Self:
        """Record what compiled code did not see of the public call: its metric, loss, groups and missing labels."""
        loss, by_default = None if call.model is None else loss_of(call.model), as_metric(call.metric) is None
        observations = self._observations and self._observations.with_groups(call.groups, len(self._tested))
        name, fingerprint = identity_of(call.metric, loss), fingerprint_of(call.metric, loss, *self._row_shapes())
        self = replaced(self, _metric=name, _fingerprint=fingerprint, _observations=observations)
        if (missing := call.missing) is not None:
            self = replaced(
                self, pointwise=masked(self.pointwise, missing), _missing=None if is_traced(missing) else missing
            )
        if loss is None:
            return self
        fit, kept = self.fit and self.fit._made_by(call), None if by_default and isinstance(loss, Custom) else loss
        if isinstance(kept, Custom) and fit is not None:
            taken = kept.snapshot(self._y.shape[1:], fit.intercept.shape)
            kept = frozen(replaced(kept, _inferred=taken._inferred), taken)
        kept, link = kept and _as_constant(kept.without_start()), loss.link if fit is None else fit._link
        return replaced(self, fit=fit, _link=link, _by_default=by_default, _loss=kept)

    def __getstate__(self) -> dict[str, object]:
        # A user's loss may be a lambda, which must not keep the risk from being saved.
        return super().__getstate__() | ({"_loss": None} if isinstance(self._loss, Custom) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.2 recorded only whether a classifier's predictions were log-odds or labels.
        links = {True: Logit(of_classifier=True), False: Labels(of_classifier=True), None: None}
        super().__setstate__({"_link": links[state.pop("_log_odds", None)]} | state)

    def __repr__(self) -> str:
        return summary(self) if is_single(self) else eqx.tree_pformat(self)


def rescored(risk: Risk, metric: BoundMetric) -> Array:
    """The value of `Risk.score`, for a metric that is checked already. It gives no warnings."""
    if runs_on_host(metric):
        return pooled_value(metric.metric, risk._y, metric.read(joined_predictions(risk)), risk._tested)
    return _rescore(metric, risk._y, joined_predictions(risk), risk._tested)


def joined_predictions(risk: Risk) -> Array:
    """The held-out predictions, with any shared parameters as further columns, as a metric takes them."""
    return joined(risk._link, risk.predictions, risk.shared)


def with_error_bars(risk: Risk) -> Risk:
    """The risk with a variance, without the pair term, if it was made with ``uncertainty=False`` and is not pooled."""
    if risk._variance is not None or risk.pointwise is None:
        return risk
    return replaced(risk, _variance=variance_of_values(risk.pointwise, risk._tested, recorded(risk._observations)))


def _by_metric(risk: Risk, metric: BoundMetric, name: Metric | str | None) -> Risk:
    """`Risk.rescore` for a metric that is checked already. It gives no warnings."""
    scorer, z = scorer_for(metric, risk._y, risk._tested, recorded(risk._observations)), joined_predictions(risk)
    value, pointwise = (rescored(risk, metric), None) if scorer.pooled else compiled(Scorer.score)(scorer, z)
    undetermined = anywhere(xp.isnan(row_sums(z)) & (risk._tested > 0))
    status = xp.where(undetermined, risk.status, flag(~xp.isfinite(value), Status.NOT_FINITE))
    diagnostics = risk._diagnostics._replace(error=error_by(risk, metric), scale=None)
    found = replaced(
        risk,
        value=void_unless_ok(status, value),
        pointwise=masked(pointwise, risk._missing),
        status=status,
        reliable=(status == Status.OK) & diagnostics.is_reliable(ranks(metric)) & (not risk._unguarded),
        _diagnostics=diagnostics,
        _variance=rescored_variance(scorer, z, risk._variance),
        _metric=name,
        _by_default=False,
    )
    # The Monte Carlo error and the optimism are assumed to be the same share of the risk by any metric.
    scatter, optimism, growth = risk.monte_carlo_error, risk._optimism, ratio(_error_scale(found), _error_scale(risk))
    return replaced(
        found,
        monte_carlo_error=None if scatter is None else scatter * growth,
        _optimism=None if optimism is None else orientation(metric) * xp.abs(optimism) * growth,
    )


def after_search(risk: Risk, optimism: Array | None, unguarded: bool) -> Risk:
    """The risk with a search's ``optimism``. It is not reliable if that search could overfit and was ``unguarded``."""
    return replaced(risk, _optimism=optimism, _unguarded=unguarded, reliable=risk.reliable & (not unguarded))


def absolute_error_of(risk: Risk) -> Array:
    """A bound on the risk's distance from that of exact refits, in the metric's units."""
    return xp.where(risk._diagnostics.error < np.inf, risk._diagnostics.error * _error_scale(risk), np.inf)


def _error_scale(risk: Risk) -> Array:
    """What relative errors refer to: the risk's recorded scale, or ``|value|``, or ``1 − value`` for a score."""
    if risk._diagnostics.scale is not None:
        return risk._diagnostics.scale
    return xp.abs(1 - risk.value if isinstance(risk._metric, Metric) and risk._metric.greater_is_better else risk.value)


def _as_constant(loss: Loss | None) -> Loss | None:
    """The loss with Python numbers for its parameters, for a static field. None unless they are concrete scalars."""
    arrays = [leaf for leaf in jax.tree.leaves(loss) if eqx.is_array(leaf)]
    if is_traced(arrays) or any(array.ndim for array in arrays):
        return None
    return jax.tree.map(lambda leaf: leaf.item() if eqx.is_array(leaf) else leaf, loss)


@compiled
def _weighted_mean(values: Array, weights: Array) -> Array:
    return xp.sum(weights * xp.where(weights > 0, values, 0), axis=-1) / weights.sum(axis=-1)


def required(variance: VarianceComponents | None) -> VarianceComponents:
    """Return the variance, or raise if there is none to make an interval from."""
    if variance is None:
        raise ValueError(
            "There is no interval for a pooled metric, such as auc or r2, or with uncertainty=False. Call "
            "risk.rescore(metric) for one."
        )
    return variance


@compiled
def _rescore(metric: BoundMetric, y: Array, predictions: Array, weights: Array) -> Array:
    if weights.ndim > 1:
        return map_together(lambda each: _rescore(metric, *each), (y, predictions, weights))
    return score(metric, y, predictions, weights)[0]

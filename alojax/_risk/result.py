"""From held-out predictions to a `Risk`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from .. import losses, metrics
from .._metric import Metric, as_metric, score
from .._precision import compiled
from .._sets import row_sums
from .._solve.fit import Fit, is_single
from .._status import Status, first_failure, flag, void_unless_ok
from .._stored import Stored
from .coupling import Coupling, Detail
from .doubts import Doubts, explain, pooling_bias
from .scoring import Scorer
from .spread import Spread, as_spread, standard_error


class Risk(Stored):
    """An estimate of how well a model predicts new rows.

    Attributes
    ----------
    value
        The weighted mean of the metric over the held-out predictions; NaN unless ``status`` is ``OK``.
    predictions
        Each row's held-out linear prediction, offset included; NaN where it is undetermined, or never held out. With K
        outputs it is (rows, K).
    pointwise
        Each row's metric, or None for a pooled metric.
    influence
        How far each row's prediction moves when it is held out. None for a black box.
    leverage, df
        Each row's leverage, and their sum: the effective degrees of freedom. None except from `alo` and `loo`.
    refitted
        Which rows' predictions are those of an exact refit.
    fit
        The fit on all rows. None for a black box.
    status
        A `Status`, as an integer array.
    reliable
        False if ``value`` may be far from what it estimates.
    monte_carlo_error
        If leverages were randomized, the standard error that this adds to ``value``, and otherwise None. ``value`` is
        then corrected for their noise, and ``predictions``, ``pointwise`` and ``score`` are not.
    """

    value: Array
    predictions: Array
    pointwise: Array | None
    influence: Array | None
    leverage: Array | None
    df: Array | None
    refitted: Array
    fit: Fit | None
    status: Array
    reliable: Array
    _y: Array
    _tested: Array
    _doubts: Doubts
    _spread: Spread | None
    _log_odds: bool | None = eqx.field(static=True, default=None)
    """For a scikit-learn classifier, whether the predictions are log-odds and not labels."""
    monte_carlo_error: Array | None = None

    @property
    def se(self) -> Array | None:
        """The standard error for the fitted target. None for a pooled metric, or with ``uncertainty=False``."""
        return None if self._spread is None else standard_error(self._spread, self.value, False)

    def interval(self, level: float = 0.95, target: str = "fitted") -> tuple[Array, Array]:
        """The lower and upper ends of a confidence interval. It does not allow for tuning on the same rows.

        Parameters
        ----------
        target
            ``"fitted"`` for the risk of the models that were trained here, or ``"average"`` for its mean over
            training sets of this size.
        """
        return required(self._spread).interval(self.value, level, target)

    def score(self, metric: Callable[..., Any]) -> Array:
        """The risk of the same held-out predictions by another metric."""
        if self._log_odds not in (None, reads_log_odds(metric)) and metric is not metrics.error_rate:
            raise ValueError(
                f"These predictions are a classifier's {'log-odds' if self._log_odds else 'labels'}, which this metric "
                "would misread. Estimate the risk again, with it as the metric."
            )
        if isinstance(metric, Metric):
            lanes = (0,) * self.status.ndim
            metric.check(
                self._y[lanes], self.predictions.shape[-1] if self.predictions.ndim > self._tested.ndim else None
            )
        return _rescore(as_metric(metric), self._y, self.predictions, self._tested)

    def __repr__(self) -> str:
        if not is_single(self):
            return eqx.tree_pformat(self)
        if self.status != Status.OK:
            return f"Risk: failed ({Status(int(self.status)).name})"
        summary = f"Risk: {float(self.value):.6g}{'' if self._spread is None else self._spread.describe(self.value)}"
        summary += f" on {int((self._tested > 0).sum())} rows" + (
            "" if self.df is None else f", df {float(self.df):.4g}"
        )
        if self.monte_carlo_error is not None:
            summary += f", Monte Carlo error {float(self.monte_carlo_error):.2g}"
        if self.refitted.any() and self.df is not None:
            summary += f", {int(self.refitted.sum())} rows refitted"
        return summary if self.reliable else f"{summary}\n  unreliable: {explain(self)}"


class HeldOut(NamedTuple):
    """What an estimator found.

    Attributes
    ----------
    fitted
        The predictions of the fit on all rows.
    status
        The first failure among the refits.
    error
        The estimated relative distance from exact refits.
    sets
        The sets that were held out, if they are neither single rows nor the scorer's groups.
    curvature
        The loss's mean second derivative.
    """

    predictions: Any
    fitted: Any = None
    leverage: Any = None
    refitted: Any = False
    status: Any = 0
    error: Any = 0.0
    coupling: Coupling | None = None
    sets: Any = None
    curvature: Any = 1.0


def as_risk(scorer: Scorer, fit: Fit | None, held: HeldOut, detail: Detail) -> Risk:
    """Score held-out predictions."""
    fitting = jnp.int32(Status.OK) if fit is None else fit.status
    predictions = void_unless_ok(fitting, held.predictions)
    value, pointwise = scorer.score(predictions)
    undetermined = (jnp.isnan(row_sums(predictions)) & (scorer.tested > 0)).any()
    own = flag(undetermined, Status.SINGULAR, flag(~jnp.isfinite(value), Status.NOT_FINITE))
    status = first_failure(first_failure(fitting, jnp.int32(held.status)), own)

    bias = pooling_bias(scorer, held.sets or scorer.groups, predictions, held.curvature)
    doubts = stop_gradient(Doubts(jnp.asarray(held.error, value.dtype), bias))
    leverage = None if held.leverage is None else void_unless_ok(fitting, held.leverage)
    return Risk(
        void_unless_ok(status, value),
        predictions,
        pointwise,
        None if held.fitted is None else _distance(predictions - held.fitted),
        leverage,
        None if leverage is None else leverage.sum(),
        jnp.broadcast_to(held.refitted, len(predictions)),
        fit,
        status,
        (status == Status.OK) & doubts.dismissed(),
        scorer.y,
        scorer.tested,
        doubts,
        as_spread(scorer, predictions, held.coupling) if detail and not scorer.pooled else None,
    )


compiled_risk = compiled(as_risk)


def _distance(shift: Array) -> Array:
    return abs(shift) if shift.ndim == 1 else jnp.linalg.norm(shift, axis=1)


def reads_log_odds(metric: Any) -> bool:
    """Whether a metric is known to need more of a classifier than its labels."""
    return isinstance(metric, losses.Logistic) or any(
        metric is each for each in (metrics.log_loss, metrics.brier, metrics.auc)
    )


def required(spread: Spread | None) -> Spread:
    """Raise if there is nothing to make an interval from."""
    if spread is None:
        raise ValueError("There is no interval for a pooled metric, such as auc or r2, or with uncertainty=False.")
    return spread


@compiled
def _rescore(metric: Callable[..., Any], y: Array, predictions: Array, weights: Array) -> Array:
    if weights.ndim > 1:
        return jax.vmap(lambda *lane: _rescore(metric, *lane))(y, predictions, weights)
    return score(metric, y, predictions, weights)[0]

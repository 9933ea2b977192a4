"""From held-out predictions to a `Risk`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from .._batch import is_traced
from .._entry import Call, Result
from .._function import as_pytree
from .._links import Labels, Link, Logit, Undeclared
from .._loss import Loss
from .._metric import BoundMetric, as_metric, bound, default_of, ranks, runs_on_host, score, unbound
from .._pooled import pooled_value
from .._precision import compiled
from .._sets import Sets, row_sums
from .._solve.fit import Fit, is_single
from .._status import Status, first_failure, flag, void_unless_ok
from ..losses import Custom
from .coupling import Coupling, Detail
from .doubts import Doubts, explain, pooling_bias, warn_if_pooling_misleads
from .scoring import Scorer
from .spread import Spread, as_spread, standard_error


class Risk(Result):
    """An estimate of how well a model predicts new rows.

    Attributes
    ----------
    value
        The weighted mean of the metric over the held-out predictions; NaN unless ``status`` is ``OK``.
    predictions
        Each row's held-out linear prediction, offset included; NaN where it is undetermined, or never held out. With K
        outputs it is (rows, K). For a black box, what it predicted: a classifier's labels, log-odds or margins,
        whichever the metric needs.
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
    monte_carlo_error: Array | None = None
    _link: Link | None = None
    _by_default: bool = eqx.field(static=True, default=False)
    _loss: Loss | None = eqx.field(static=True, default=None)
    """For the deviance, if another metric was used. It is static, since Equinox files list a risk's arrays in order."""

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
        """The risk of the same held-out predictions by another metric.

        Warns
        -----
        ReliabilityWarning
            If it is an AUC that pooling has biased.
        """
        if (given := as_metric(metric)) is None and self._by_default:
            return _weighted_mean(self.pointwise, self._tested)
        chosen = default_of(self._required_loss()) if given is None else bound(given, self._link or Undeclared())
        if given is not None:
            outputs = self.predictions.shape[-1] if self.predictions.ndim > self._tested.ndim else None
            chosen.check(self._y[(0,) * self.status.ndim], outputs)
            chosen.check_predictions(self.predictions)
        if ranks(chosen):
            warn_if_pooling_misleads(self._doubts)
        return rescored(self, chosen)

    def _required_loss(self) -> Any:
        if self._loss is None:
            raise ValueError(
                "This risk has no loss to take the deviance of: it is a black box's, or was stored without its loss, "
                "or that had traced parameters. Give the loss itself, or estimate the risk with metrics.deviance."
            )
        return as_pytree(self._loss)

    def _made_by(self, call: Call) -> Self:
        by_default = call.loss is not None and as_metric(call.metric) is None
        fit, loss = self.fit and self.fit._made_by(call), None if by_default else _as_constant(call.loss)
        return dataclasses.replace(self, fit=fit, _by_default=by_default, _loss=loss)

    def __getstate__(self) -> dict[str, Any]:
        # A user's loss may be a lambda, which must not keep the risk from being saved.
        return vars(self) | ({"_loss": None} if isinstance(self._loss, Custom) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.2 recorded only whether a classifier's predictions were log-odds or labels.
        links = {True: Logit(of_classifier=True), False: Labels(of_classifier=True), None: None}
        super().__setstate__({"_link": links[state.pop("_log_odds", None)]} | state)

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
        (status == Status.OK) & doubts.dismissed(ranks(scorer.metric)),
        scorer.y,
        scorer.tested,
        doubts,
        as_spread(scorer, predictions, held.coupling) if detail and not scorer.pooled else None,
        _link=scorer.link,
    )


_compiled_risk = compiled(as_risk)


def risk_from_host(scorer: Scorer, fit: Fit | None, held: HeldOut, detail: Detail) -> Risk:
    """`as_risk` outside compiled code, for any metric."""
    return completed(_compiled_risk(scorer, fit, held, detail), scorer.metric, held.sets)


def completed(risk: Risk, metric: Any, sets: Sets | None = None) -> Risk:
    """What compiled code returned, with its value if the metric `runs_on_host`."""
    if not runs_on_host(metric):
        return risk
    # Under a transformation, only the rows of a single test set can be picked out.
    rows = sets.members[0][0] if sets is not None and sets.count == 1 else slice(None)
    value = pooled_value(unbound(metric), risk._y[rows], risk.predictions[rows], risk._tested[rows])
    status = first_failure(risk.status, flag(~jnp.isfinite(value), Status.NOT_FINITE))
    value, reliable = void_unless_ok(status, value), risk.reliable & (status == Status.OK)
    return dataclasses.replace(risk, value=value, status=status, reliable=reliable)


def rescored(risk: Risk, metric: BoundMetric) -> Array:
    """`Risk.score` without its checks."""
    arrays = (risk._y, risk.predictions, risk._tested)
    return pooled_value(metric.metric, *arrays) if runs_on_host(metric) else _rescore(metric, *arrays)


def _distance(shift: Array) -> Array:
    return abs(shift) if shift.ndim == 1 else jnp.linalg.norm(shift, axis=1)


def _as_constant(loss: Loss | None) -> Loss | None:
    """The loss with Python numbers for its parameters, if they are concrete scalars."""
    arrays = [leaf for leaf in jax.tree.leaves(loss) if eqx.is_array(leaf)]
    if is_traced(arrays) or any(array.ndim for array in arrays):
        return None
    return jax.tree.map(lambda leaf: leaf.item() if eqx.is_array(leaf) else leaf, loss)


@compiled
def _weighted_mean(values: Array, weights: Array) -> Array:
    return jnp.sum(weights * jnp.where(weights > 0, values, 0), axis=-1) / weights.sum(axis=-1)


def required(spread: Spread | None) -> Spread:
    """Raise if there is nothing to make an interval from."""
    if spread is None:
        raise ValueError("There is no interval for a pooled metric, such as auc or r2, or with uncertainty=False.")
    return spread


@compiled
def _rescore(metric: BoundMetric, y: Array, predictions: Array, weights: Array) -> Array:
    if weights.ndim > 1:
        return jax.vmap(lambda *lane: _rescore(metric, *lane))(y, predictions, weights)
    return score(metric, y, predictions, weights)[0]

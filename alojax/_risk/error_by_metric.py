"""ALO's error in a finished risk, by another metric than the one that it was checked by."""

from .. import metrics
from .._backend.arrays import Array, anywhere, stop_gradient, xp
from .._backend.choice import is_traced
from .._data.status import ReliabilityWarning, warn
from .._inputs.checks import checked_metric
from .._model.builtin_metric import Metric
from .._model.links import Undeclared, joined
from .._model.metric import BoundMetric, bound, default_of, is_pooled
from .diagnostics import TOLERATED_ERROR
from .rescoring import exposures
from .risk_fields import RiskFields
from .scoring import Scorer

_AFTER_LOSS, _MOST_GROWTH = 0.25, 10
"""See `error_by`. bench/rescoring.py measures how often the flags that follow from them are right."""


def error_by(risk: RiskFields, metric: BoundMetric) -> Array:
    """ALO's relative error by another metric: the ``error`` that was measured, plus what that check could not see.

    A check sees a row's error in proportion to its `exposures` e. So over the rows that were not refitted, the excess
    ``‖max(e_new − e_old, 0)‖`` is added. The loss's own metric depends on every row that moves the fit, so after a
    check by that, the excess is multiplied by `_AFTER_LOSS`. Then, and for least squares, it is also capped at
    `_MOST_GROWTH` times the measured error, so that an exact risk stays exact.
    """
    error, loss = risk._diagnostics.error, risk._loss
    if risk.influence is None or metric.metric is risk._metric:
        return error
    outputs = risk.predictions.shape[1] if risk.predictions.ndim > 1 else None
    own = None if loss is None else checked_metric(default_of(risk._required_loss()), risk._y, outputs)
    by_loss = risk._by_default or risk.pointwise is None  # a pooled metric is checked by the loss
    link = (risk._link or Undeclared()).snapshot(risk._row_shapes()[1])
    built_in = bound(risk._metric, link) if isinstance(risk._metric, Metric) else None
    old, new = own if by_loss else built_in, own if is_pooled(metric) else metric
    if metric.metric is metrics.r2:
        new = bound(metrics.squared_error, metric.link)
    if new is None or new is old:
        return error

    z = joined(risk._link, risk.predictions, risk.shared)
    moves = xp.where(risk.refitted | (risk._tested == 0), 0, risk.influence)

    def exposed(metric: BoundMetric) -> Array:
        return exposures(Scorer(metric, None, risk._y, risk._tested, False, None), z, moves, outputs or 1)

    excess = stop_gradient(xp.linalg.norm(xp.maximum(exposed(new) - (0 if old is None else exposed(old)), 0)))
    saw_loss = by_loss | anywhere(risk.refitted)  # Refits to a tolerance check the loss too.
    excess = xp.where(saw_loss, _AFTER_LOSS * excess, excess)
    capped = saw_loss | (loss is not None and loss.quadratic)
    return error + xp.where(capped, xp.minimum(excess, _MOST_GROWTH * error), excess).astype(error.dtype)


def warn_if_score_unreliable(risk: RiskFields, error: Array) -> None:
    """Warn if a risk is reliable by its own metric, but has too large an ``error`` by another."""
    if not is_traced((risk, error)) and risk.reliable and not error < TOLERATED_ERROR:
        warn(
            "The score is unreliable: this metric depends more on ALO's error than the one that was checked, and may "
            "be far off exact leave-one-out. Estimate the risk again with it as the metric, which checks it.",
            ReliabilityWarning,
        )

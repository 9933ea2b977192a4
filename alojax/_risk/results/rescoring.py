"""Another metric of a finished risk's held-out predictions, when X is gone: its variance, and ALO's error in it.

A metric of one row has a term per row. The AUC and R² have influence functions, of which the first gives DeLong's
variance. Any other pooled metric is jackknifed, a tenth of the observations at a time, since leaving out one at a time
fails for a median (Shao and Wu 1989).
"""

import math
from collections.abc import Callable

import numpy as np

from ... import metrics
from ..._backend.arrays import Array, anywhere, gather, put, ratio, stop_gradient, to_numpy, total, xp
from ..._backend.choice import backend_for, is_traced, is_transforming, running_on
from ..._backend.compilation import compiled
from ..._backend.control import map_in_turn
from ..._data.rows import on_rows
from ..._data.status import ReliabilityWarning, warn
from ..._data.stored import replaced
from ..._inputs.checks import checked_metric
from ..._inputs.sets import in_time_blocks, single_rows
from ..._model.builtin_metric import Metric, r2_factors
from ..._model.links import Identity, Undeclared, joined
from ..._model.metric import BoundMetric, bound, default_of, is_pooled, runs_on_host, score
from ..scoring import Scorer
from .diagnostics import TOLERATED_ERROR
from .observations import Observations
from .risk_fields import RiskFields
from .variance import VarianceComponents, variance_components

_DRAWS, _SHARE = 200, 0.1
"""The jackknife's number of draws, and the share that each leaves out. Its standard error then scatters by about 5%."""
_AFTER_LOSS, _MOST_GROWTH = 0.25, 10
"""See `error_by`. bench/rescoring.py measures how often the flags that follow from them are right."""


def scorer_for(metric: BoundMetric, y: Array, tested: Array, observations: Observations) -> Scorer:
    scorer = Scorer(metric, None, y, tested, observations.frequency, observations.groups(len(y)))
    return replaced(scorer, blocks=observations.blocks)


@compiled
def exposures(scorer: Scorer, z: Array, moves: Array, outputs: int) -> Array:
    """Each row's relative change in the risk if its prediction moves this far: ``‖∂metric/∂z‖ · move / Σ |metric|``."""
    found = scorer.sensitivity(z, z)
    slopes = found.slopes.reshape(len(z), -1)[:, :outputs]  # leave out the slopes in shared parameters
    return ratio(xp.linalg.norm(slopes, axis=1) * moves, total(xp.abs(found.values)))


def rescored_variance(scorer: Scorer, z: Array, known: VarianceComponents | None) -> VarianceComponents:
    """The variance of the risk by the scorer's metric.

    The pair term needs X. It is given the share of the variance that it has in the ``known`` one, by another metric.
    """
    if runs_on_host(scorer.metric) and not is_transforming():
        with running_on(backend_for(needs_host=True)):
            found = _of_metric(*to_numpy((scorer, z)))
    else:
        found = compiled(_of_metric)(scorer, z)
    if known is None or known.pair is None:
        return found
    return replaced(found, pair=known.pair * ratio(total(found.own**2), total(known.own**2)))


def variance_of_values(pointwise: Array, tested: Array, observations: Observations) -> VarianceComponents:
    """The variance of the mean of the rows' metrics, with no pair term."""
    scorer = scorer_for(BoundMetric(None, Identity()), tested, tested, observations)
    return variance_components(scorer, pointwise, None, tested * on_rows(tested > 0, pointwise))


def _of_metric(scorer: Scorer, z: Array) -> VarianceComponents:
    """The variance without a pair term: from the rows' own metrics, an influence function, or a jackknife."""
    assert scorer.metric is not None
    metric, y, weights = scorer.metric.metric, scorer.y, scorer.tested
    if not scorer.pooled:
        return variance_components(scorer, z, None)
    counted = on_rows(weights > 0, z)
    if metric is metrics.auc:
        found = variance_components(scorer, z, None, weights * _auc_influence(y, scorer.metric.read(counted), weights))
        # The effective sample size is that of the rarer class.
        rarer = xp.minimum(*(total((weights * each > 0) / scorer.fraction) for each in (y, 1 - y))).round()
        limit = (scorer.blocks or np.inf) if found.clusters is None else found.clusters
        return replaced(found, clusters=xp.minimum(rarer, limit).astype(np.int32), least=0.0, greatest=1.0)
    if metric is metrics.r2:
        found = variance_components(scorer, z, None, weights * _r2_influence(y, scorer.metric.read(counted), weights))
        return replaced(found, least=-math.inf, greatest=1.0)
    bound = scorer.metric
    own, overlap = _jackknife(scorer, lambda kept: score(bound, y, z, kept)[0])
    found = variance_components(scorer, z, None, weights)
    least, greatest = (0.0, 1.0) if metric is metrics.concordance else (-math.inf, math.inf)
    least, greatest = (-1.0, 1.0) if metric is metrics.correlation else (least, greatest)
    return replaced(found, own=own, frequency=False, overlap=overlap, least=least, greatest=greatest)


def _auc_influence(y: Array, z: Array, weights: Array) -> Array:
    """``(Vᵢ − AUC) / πᵢ``: Vᵢ is the share of row i's pairs that are ranked rightly, and πᵢ its class's share."""
    order, shares = xp.argsort(z), weights / total(weights)
    sides = [xp.searchsorted(z[order], z, side=side) for side in ("left", "right")]

    def below(members: Array) -> Array:
        running = xp.concatenate([xp.zeros(1), xp.cumsum((shares * members)[order])])
        return (running[sides[0]] + running[sides[1]]) / (2 * running[-1])

    positives, ranked = shares @ y, xp.where(y == 1, below(1 - y), 1 - below(y))
    return (ranked - (shares * y) @ ranked / positives) / xp.where(y == 1, positives, 1 - positives)


def _r2_influence(y: Array, z: Array, weights: Array) -> Array:
    """The influence function of R², ``((1 − R²)·(yᵢ − ȳ)² − (yᵢ − zᵢ)²) / var(y)``, averaged over the targets."""
    y, z, shares = y.reshape(len(y), -1), z.reshape(len(y), -1), weights / total(weights)
    errors, spreads = (y - z) ** 2, (y - shares @ y) ** 2
    return (ratio(shares @ errors, shares @ spreads) * spreads - errors) @ r2_factors(y, weights)


def _jackknife(scorer: Scorer, risk_of: Callable[[Array], Array]) -> tuple[Array, float]:
    """The delete-d jackknife: a term for each draw, whose squares sum to the variance of ``risk_of(weights)``.

    Also how many draws leave out a given row. The draws are the same for every risk of these rows, so terms can be
    paired.
    """
    weights, sets = scorer.tested, scorer.groups or single_rows(len(scorer.y))
    blocks = in_time_blocks(scorer.blocks, weights, weights, scorer.groups) if scorer.blocks else None
    count, size = (scorer.blocks, 1.0) if scorer.blocks else (sets.count, sets.overlap or 1.0)
    each, rng = max(round(_SHARE * count / size), 1), np.random.default_rng(0)
    rounds = [rng.permutation(count)[: count - count % each] for _ in range(-(-_DRAWS // (count // each)))]
    draws = np.concatenate(rounds).reshape(-1, each)[: count if each == 1 and count <= _DRAWS else _DRAWS]

    def without(drawn: Array) -> tuple[Array, Array, Array]:
        chosen = put(xp.zeros(count), drawn, 1)
        gone = (sets.covering(chosen) if blocks is None else gather(chosen, blocks)) > 0
        # Leaving out a share 1/√r of a row with r repeats gives the variance of r independent rows.
        kept = weights * (1 - gone * (1 if scorer.blocks else xp.sqrt(scorer.fraction)))
        return risk_of(kept), total(kept) / total(weights), total(weights * gone) / total(weights)

    risks, remaining, reached = map_in_turn(without, draws)
    terms = remaining * (risks.mean() - risks)
    return terms / xp.sqrt(total(reached * (1 - reached))), draws.size * size / count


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

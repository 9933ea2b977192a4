"""The one-standard-error rule of Breiman, Friedman, Olshen and Stone (1984).

A row's log-likelihood may hold a term that no model changes, such as the log of the unit of time. It cancels from every
comparison of strengths, but would widen the standard error. So the rule takes that of the rows' deviances, ℓᵢ − min ℓᵢ.
"""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from ..._backend.arrays import Array
from ..._data.rows import by_row, on_rows, row_sums
from ..._data.status import quiet
from ..._data.stored import replaced
from ..._model.links import Shared
from ..._model.loss import Loss
from ..._model.metric import BoundMetric, OwnMetric, unbound
from ..._risk.results.observations import recorded
from ..._risk.results.rescoring import variance_of_values
from ..._risk.results.risk import Risk, joined_predictions
from ..._risk.results.variance import standard_error
from ..._risk.scoring import Scorer
from .confirmation import Choice

Rule: TypeAlias = Literal["min", "1se"]

_RESOLUTION = 10 ** (1 / 32)
"""The choice is within this factor of a strength whose risk exceeds the bound."""
_DESCENT_STEPS = 120


def require_rule(rule: object) -> None:
    if not isinstance(rule, str) or rule not in ("min", "1se"):
        raise ValueError(
            f"rule is {rule!r}, and must be 'min' for the least risk, or '1se' for the strongest penalty whose risk is "
            "within one standard error of that."
        )


def required_error(risk: Risk, metric: Any) -> float:
    """The standard error of a risk, by `Risk.rescore` if its ``metric`` is pooled. It raises if there is none."""
    with quiet():
        se = (risk if metric is None or risk.se is not None else risk.rescore(metric)).se
    if se is None or math.isnan(se):
        raise ValueError("rule='1se' needs a standard error, and this risk has none. Test on more rows or groups.")
    return float(se)


def has_arbitrary_level(metric: BoundMetric | None, loss: Loss) -> bool:
    """Whether the risk is that of a loss, the model's or another, which holds a term that no model changes."""
    scored = loss if metric is None else _loss_in(metric)
    return scored is not None and scored.arbitrary_level


def _loss_in(metric: BoundMetric | None) -> Loss | None:
    """The loss that a metric is, or None for any other metric."""
    own = unbound(metric)
    own = own.loss if isinstance(own, OwnMetric) else own
    return own if isinstance(own, Loss) else None


def error_of_deviance(risk: Risk, scorer: Scorer) -> float | None:
    """The standard error of the rows' deviances, if the metric is a loss with an arbitrary constant. Otherwise None."""
    loss = _loss_in(scorer.metric or scorer.default)
    if loss is None or not loss.arbitrary_level or risk._variance is None or np.isnan(risk.value):
        return None
    tested = np.asarray(risk._tested)
    scorer, z = replaced(scorer, tested=tested), np.asarray(on_rows(tested > 0, joined_predictions(risk)))
    if (excess := _excess_by_descent(scorer, z) if loss.tie_rule is None else _excess_of_cox(loss, scorer, z)) is None:
        return None
    own = variance_of_values(excess / np.where(tested > 0, tested, 1), tested, recorded(risk._observations)).own
    # The pair term depends only on slopes, which a constant does not change.
    return float(standard_error(replaced(risk._variance, own=own), risk.value, False))


def _excess_of_cox(loss: Loss, scorer: Scorer, z: np.ndarray) -> np.ndarray:
    """Half of each row's weighted squared deviance residual: Λ − δ − δ·log Λ, for the hazard Λ and event δ."""
    slopes, events = np.asarray(scorer.terms(z)[1]), np.asarray(scorer.tested * loss.spells(scorer.y).event)
    hazards = np.divide(slopes + events, events, out=np.ones(len(z)), where=events > 0)
    return slopes - events * np.log(np.maximum(hazards, np.finfo(float).eps))


@np.errstate(all="ignore")
def _excess_by_descent(scorer: Scorer, z: np.ndarray) -> np.ndarray | None:
    """How far each row's weighted metric is above its least value over z, with any shared parameters held fixed.

    Each row steps against its gradient, doubling its step after a gain and quartering it otherwise. None if the gains
    do not die away, as under a loss with no lower bound.
    """
    free = np.arange(z.shape[1]) == 0 if isinstance(scorer.link, Shared) else True
    start, slopes = map(np.asarray, scorer.terms(z))
    values, steps, gains = start, np.full(len(z), np.std(z * free) or 1.0), []
    for _ in range(_DESCENT_STEPS):
        lengths = np.sqrt(row_sums((slopes * free) ** 2))
        moved = z - np.nan_to_num(by_row(steps / lengths, z) * slopes * free, posinf=0, neginf=0)
        new_values, new_slopes = scorer.terms(moved)
        gained = (new_values < values) & np.isfinite(new_values)
        gains.append(np.sum((values - new_values)[gained]))
        z, slopes = (np.where(by_row(gained, z), new, old) for new, old in ((moved, z), (new_slopes, slopes)))
        values, steps = np.where(gained, new_values, values), steps * np.where(gained, 2, 1 / 4)
    return start - values if sum(gains[-_DESCENT_STEPS // 4 :]) <= 1e-3 * sum(gains) else None


def within_one_se(choice: Choice, index: np.ndarray, errors: Array) -> None:
    """Move some problems' choices to the greatest strengths whose checked costs are at most ``errors`` above the least.

    Each round checks the strongest trial whose cost is within that bound. If there is none, it checks the next stronger
    trial if that one's floor is within it, or else the strength halfway to that trial.
    """
    search, bounds = choice.search, np.nextafter(choice.cost[index] + errors, np.inf)
    search.whole = True
    search.explore(index)
    while index.size:
        trials, chosen = search.trials.take(index), choice.strength[index]
        inside = (trials.strength > chosen[:, None]) & (trials.cost < bounds[:, None])
        above = trials.at(trials.place_of(chosen) - 1)
        has_gap = (above.strength > _RESOLUTION * chosen) & (not search.given)
        strengths = np.select(
            [inside.any(axis=1), above.floor < bounds, has_gap],
            [trials.at(inside.argmax(axis=1)).strength, above.strength, np.sqrt(above.strength * chosen)],
            np.nan,
        )
        index, strengths, bounds = (each[~np.isnan(strengths)] for each in (index, strengths, bounds))
        if index.size:
            choice.check(index, strengths, bounds)

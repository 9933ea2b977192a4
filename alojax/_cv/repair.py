"""From ALO towards exact leave-one-out, by refitting the rows that matter until the rest cannot."""

from typing import Any

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import compiled
from .._inputs.sets import Sets
from .._risk.scoring import Scorer
from .refitter import Refitter

_FIRST_BATCH = 16
_KINKED_SAMPLE = 64
"""Under a kinked loss most refits change little and a few change much, which a smaller sample would miss."""


def repair(refitter: Refitter, scorer: Scorer, sets: Sets, fitted: Array, tolerance: float, leverage: Any) -> None:
    """Refit until the risk is within a relative ``tolerance``, by its own metric and by the loss's.

    Sets go in order of their gap between held-out and fitted metric. What the latest refits changed, per unit of gap,
    is taken to hold for the rest, whose smaller steps are if anything more accurate.
    """
    before, gaps = _measure(scorer, sets, fitted, refitter.predictions)
    with np.errstate(all="ignore"):
        broken = ~np.isfinite(before + gaps).all(axis=0)
        before, gaps = np.where(broken, 0, before), np.where(broken, 0, gaps)
        if kinked := (slopes := refitter.kinked_slopes) is not None:
            at_kink, squares = (np.bincount(np.asarray(sets.labels), x) for x in (leverage > 0.5, np.square(slopes)))
            broken, gaps = _for_kinks(broken | (at_kink > 0), gaps, squares)
        urgency = np.nan_to_num(gaps / abs(before).sum(axis=1, keepdims=True)).sum(axis=0)
    refitter.refit(np.flatnonzero(broken))
    order, done = np.argsort(-urgency, kind="stable")[: np.count_nonzero(urgency)], 0
    while done < len(order) and not refitter.statuses.any():
        batch = min(_FIRST_BATCH, max(4, len(order) // 10)) if done < 4 * _FIRST_BATCH else done // 4
        batch = _KINKED_SAMPLE if kinked and not done else batch
        refitter.refit(order[done : done + batch])
        done += batch
        after, _ = _measure(scorer, sets, fitted, refitter.predictions)
        latest, rest = order[max(0, min(done // 2, done - (_KINKED_SAMPLE if kinked else 12))) : done], order[done:]
        left = _remaining((after - before)[:, latest], gaps[:, latest], gaps[:, rest])
        if (left <= tolerance * abs(after.sum(axis=1))).all():
            return


def _for_kinks(broken: np.ndarray, gaps: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Under a kinked loss, ALO can give a few rows all the gap, and hold still others that refits would move.

    So the outliers join the rows at a kink, which go first. The others are sampled nearly at random, by their slopes.
    """
    broken = broken | (gaps > 5 * gaps.sum(axis=1, keepdims=True) / max(np.count_nonzero(slopes), 1)).any(axis=0)
    sampled = np.where(broken, 0, slopes) * np.random.default_rng(0).uniform(0.9, 1.1, len(slopes))
    return broken, np.broadcast_to(sampled, gaps.shape)


def _remaining(changes: np.ndarray, gaps: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """A bound on the error in the rest: their mean change, the doubt about that mean, and their scatter."""
    scatter, seen = np.linalg.norm(changes, axis=1), np.maximum(gaps, np.finfo(np.float32).tiny, dtype=np.float64)
    drift = (abs(changes.sum(axis=1)) + scatter) * rest.sum(axis=1) / seen.sum(axis=1)
    return drift + 2 * scatter * np.linalg.norm(rest, axis=1) / np.linalg.norm(seen, axis=1)


def _measure(scorer: Scorer, sets: Sets, fitted: Array, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(metrics, sets). Each set's weighted metric, and its gap."""
    scorers = [scorer] if scorer.metric is None or scorer.pooled else [scorer, scorer.by_default()]
    values, gaps = np.array([_by_set(each, sets, fitted, predictions) for each in scorers]).swapaxes(0, 1)
    return values, gaps


@compiled
def _by_set(scorer: Scorer, sets: Sets, fitted: Array, predictions: Array) -> tuple[Array, Array]:
    sensitivity = scorer.sensitivity(fitted, predictions)
    # Where the metric is flat, a step that falls short hides all of it, so look one step further.
    beyond = abs(scorer.values(2 * predictions - fitted) - sensitivity.values)
    return sets.sum(sensitivity.values), sets.sum(xp.maximum(sensitivity.gaps, beyond))

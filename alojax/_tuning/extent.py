"""The range of strengths that an automatic path covers."""

import math

import numpy as np

from .confirmation import confirm
from .landmarks import is_dominated
from .risk_curve import RiskCurve
from .search import Search

_UNCHANGED = 1e-3
"""A fit whose training loss has moved by less than this share of its range is the null model."""
_FITTED = 1e-2
"""One that has less than this share of the null model's loss left matches the training rows."""
_SAME_FIT, _BISECTIONS = 1e-9, 6
_NEAR_NULL = 0.15
"""The null model may win if its ALO is within this share of the least."""


def automatic_strengths(curve: RiskCurve, count: int) -> np.ndarray:
    """Descending ones. Where ALO alone may misplace the best strength beyond either end, refits find it first."""
    search = Search(curve, whole=True)
    search.run(refines=False)
    dominated, null, best = is_dominated(curve.problem), search.trials.first, search.trials.best
    near_null = search.traits.sparse and (null.cost - best.cost < _NEAR_NULL * np.abs(best.cost)).all()
    start, (strongest, weakest) = null.strength[0], _useful_range(search)
    if curve.tolerance is None or not (dominated or near_null):
        return np.geomspace(strongest, weakest, count)
    chosen = confirm(search, curve.tolerance).strength[0]
    weakest = min(weakest, max(chosen / 10, search.trials.last.strength[0]))
    if search.traits.sparse and chosen > start and count > 2:
        return np.r_[chosen, np.geomspace(strongest, weakest, count - 1)]
    return np.geomspace(strongest, weakest, count)


def _useful_range(search: Search) -> tuple[float, float]:
    """From where one problem's fit starts to change, to where it stops or, well past the best, matches the rows."""
    trials, sparse = search.trials, search.traits.sparse
    if not (fitted := ~np.isnan(trials.df[0])).any():
        return trials.strength[0, 0], trials.strength[0, 0] / 1000
    strengths, losses, df = (field[0, fitted] for field in (trials.strength, trials.training_loss, trials.df))
    null, moved = losses[0], abs(losses[0] - losses[-1])
    if not moved > _SAME_FIT * abs(null):
        return strengths[0], strengths[0] / 1000

    unchanged = (_SAME_FIT if sparse else _UNCHANGED) * moved
    is_null = (np.abs(losses - null) <= unchanged) & (sparse | (np.abs(df - df[0]) < 0.005))
    count = int(is_null[:-1].cumprod().sum())
    strongest, weaker = strengths[count - 1], strengths[count]
    spent = ((losses >= 0) & (losses < _FITTED * null)) | (trials.cost[0, fitted] == np.inf)
    if search.traits.coupled and sparse:
        # Such a likelihood never nears 0, and only rises once it is surely worse than the null model's.
        spent |= trials.floor[0, fitted] > trials.cost[0, fitted][0]
    # Only the plain lasso has a formula for the strength at which the first column enters.
    for _ in range(_BISECTIONS * (sparse and not search.traits.exact_start)):
        middle = math.sqrt(strongest * weaker)
        search.visit(np.array([0]), np.array([middle]))
        still_null = abs(trials.training_loss[trials.strength == middle][0] - null) <= unchanged
        strongest, weaker = (middle, weaker) if still_null else (strongest, middle)

    spent &= strengths < min(trials.best.strength[0] / 10, strongest)
    return strongest, strengths[spent.argmax() if spent.any() else -1]

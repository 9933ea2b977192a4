"""The range of strengths that an automatic path covers."""

import math

import numpy as np

from .search import Search

_UNCHANGED = 1e-3
"""A fit whose training loss has moved by less than this share of its range is the null model."""
_FITTED = 1e-2
"""One that has less than this share of the null model's loss left matches the training rows."""
_SAME_FIT, _BISECTIONS = 1e-9, 6


def useful_range(search: Search) -> tuple[float, float]:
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
    # Only the plain lasso has a formula for the strength at which the first column enters.
    for _ in range(_BISECTIONS * (sparse and not search.traits.exact_start)):
        middle = math.sqrt(strongest * weaker)
        search.visit(np.array([0]), np.array([middle]))
        still_null = abs(trials.training_loss[trials.strength == middle][0] - null) <= unchanged
        strongest, weaker = (middle, weaker) if still_null else (strongest, middle)

    spent &= strengths < min(trials.best.strength[0] / 10, strongest)
    return strongest, strengths[spent.argmax() if spent.any() else -1]

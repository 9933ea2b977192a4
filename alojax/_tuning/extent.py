"""The range of strengths that an automatic path covers."""

import itertools
import math

from .line_search import LineSearch
from .risk_curve import Point

_UNCHANGED = 1e-3
"""A fit whose training loss has moved by less than this share of its range is the null model."""
_FITTED = 1e-2
"""One that has less than this share of the null model's loss left matches the training rows."""
_SAME_FIT, _BISECTIONS = 1e-9, 6


def useful_range(search: LineSearch) -> tuple[float, float]:
    """From where the fit starts to change, to where it stops or, well past the best, matches the training rows."""
    points = [point for point in search.points if not math.isnan(point.df)] or search.points
    null, least, best = points[0].training_loss, points[-1].training_loss, search.best
    moved, sparse = abs(null - least), search.landmarks.sparse

    if not moved > _SAME_FIT * abs(null):
        return points[0].strength, points[0].strength / 1000

    def is_null(point: Point) -> bool:
        same_df = sparse or abs(point.df - points[0].df) < 0.005
        return same_df and abs(point.training_loss - null) <= (_SAME_FIT if sparse else _UNCHANGED) * moved

    nulls = list(itertools.takewhile(is_null, points[:-1])) or points[:1]
    strongest, weaker = nulls[-1].strength, points[min(len(nulls), len(points) - 1)].strength
    # Only the plain lasso has a formula for the strength at which the first column enters.
    for _ in range(_BISECTIONS * (sparse and not search.landmarks.exact_start)):
        middle = math.sqrt(strongest * weaker)
        strongest, weaker = (middle, weaker) if is_null(search.visit(middle)[0]) else (strongest, middle)

    past = [point for point in points if point.strength < min(best.strength / 10, strongest)]
    spent = (point for point in past if 0 <= point.training_loss < _FITTED * null or point.cost == math.inf)
    return strongest, next(spent, points[-1]).strength

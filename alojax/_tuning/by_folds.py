"""Where a kinked loss holds most rows at a kink, ALO cannot rank the strengths, and a search goes by folds.

It still checks its choice by leave-one-out.
"""

import math

from .._cv.estimator import Estimator
from .._inputs.splits import as_groups, by_row_or_group
from .._risk.check import CROWDED
from .._solvers.kinked.margin import has_margin
from .._solvers.problem import Problem

_FOLDS = 10
_MOST_PATHS = 1000
"""On up to so many rows, following each row's path costs less than the folds do."""


def folds_like(estimator: Estimator, rows: int) -> Estimator:
    """k-fold with ALO's arguments."""
    split = by_row_or_group(as_groups(estimator.groups, rows), rows)
    return estimator.by_folds(min(_FOLDS, split.sets.count))


def stand_in(estimator: Estimator, problem: Problem) -> Estimator | None:
    """Those folds, if they may be needed and the choice is to be checked."""
    by_paths = has_margin(problem) and estimator.groups is None and len(problem.y) <= _MOST_PATHS
    if not problem.loss.kinked or estimator.tolerance is None or by_paths:
        return None
    return folds_like(estimator, len(problem.y))


def needs_folds(problem: Problem, cost: float, df: float) -> bool:
    """Whether a fit succeeded, but the rows at a kink leave it next to no freedom."""
    crowded = df >= CROWDED * problem.coordinates and not problem.interpolates
    return not math.isnan(df) and (cost == math.inf or crowded)

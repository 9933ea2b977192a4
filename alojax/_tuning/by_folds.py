"""Where ALO cannot rank the strengths, a search goes by folds. It still checks its choice by leave-one-out.

That is so where a kinked loss holds most rows at a kink, and under a penalty that is not convex. There ALO misses the
effect of each row on the choice of columns, and keeps falling as more of them enter.
"""

import math

from .._cv.estimator import Estimator
from .._inputs.splits import as_groups, by_row_or_group
from .._risk.check import CROWDED
from .._solvers.margin import has_margin
from .._solvers.problem import Problem

_FOLDS = 10
_MOST_PATHS = 1000
"""On up to so many rows, following each row's path costs less than the folds do."""


def stand_in(estimator: Estimator, problem: Problem) -> Estimator | None:
    """k-fold with ALO's arguments, if it may be needed and the choice is to be checked."""
    by_paths = has_margin(problem) and estimator.groups is None and len(problem.y) <= _MOST_PATHS
    if not (problem.loss.kinked or problem.nonconvex) or estimator.tolerance is None or by_paths:
        return None
    split = by_row_or_group(as_groups(estimator.groups, len(problem.y)), len(problem.y))
    folds = estimator.by_folds(min(_FOLDS, split.sets.count))
    return folds.replace(options=folds.options | {"rescale": True}) if problem.nonconvex else folds


def needs_folds(problem: Problem, cost: float, df: float) -> bool:
    """Whether a fit succeeded, but its penalty is not convex or the rows at a kink leave it next to no freedom."""
    crowded = df >= CROWDED * problem.coordinates and not problem.interpolates
    return not math.isnan(df) and (problem.nonconvex or cost == math.inf or crowded)

"""A search by 10 folds, for fits at which ALO cannot rank the strengths. Its choice is still checked by leave-one-out.

That happens under a kinked loss, once the rows at a kink nearly determine the fit.
"""

import math

from .._cv.estimator import Estimator
from .._inputs.splits import as_groups, by_row_or_group
from .._risk.check import CROWDED
from .._solvers.kinked.margin import has_margin
from .._solvers.problem import Problem

_FOLDS = 10
_MOST_PATHS = 1000
"""On up to so many rows, the exact refit of each row of an SVM costs less than the folds do."""


def folds_like(estimator: Estimator, rows: int) -> Estimator:
    """`kfold` with the estimator's weights, metric and groups."""
    split = by_row_or_group(as_groups(estimator.groups, rows), rows)
    return estimator.by_folds(min(_FOLDS, split.sets.count))


def stand_in(estimator: Estimator, problem: Problem) -> Estimator | None:
    """The folds that take the place of ALO where it `needs_folds`. None if they never do, or no check will follow."""
    by_paths = has_margin(problem) and estimator.groups is None and len(problem.y) <= _MOST_PATHS
    if not problem.loss.kinked or estimator.tolerance is None or by_paths:
        return None
    return folds_like(estimator, len(problem.y))


def needs_folds(problem: Problem, cost: float, df: float) -> bool:
    """Whether a fit succeeded, but its ALO failed or it has nearly as many rows at a kink as coefficients."""
    crowded = df >= CROWDED * problem.coordinates and not problem.interpolates
    return not math.isnan(df) and (cost == math.inf or crowded)

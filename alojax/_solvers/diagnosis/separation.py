"""Objectives with no minimum, because some change of the coefficients lowers the loss for ever.

Such a change moves each row only the way in which its loss keeps falling, if there is one (Albert and Anderson 1984).
"""

import numpy as np
import scipy.sparse
from scipy.optimize import linprog

from ..problem import Problem
from .case import Evidence, leading

_FAR = 30.0
"""A loss that still falls at this prediction, but all but level, is taken to fall for ever."""
_MOST_IN_PROGRAM = 2 * 10**5
_REMEDY = "Add a penalty that covers {}."


def separation(evidence: Evidence) -> str | None:
    """By the intercept, by one column, or by several."""
    problem = evidence.problem
    if not _may_fall(problem):
        return None
    if problem.outputs is not None:
        return _of_many_classes(evidence) if problem.loss.categorical else None
    if not (ways := _falling_ways(problem)).any():
        return None
    if problem.y.ndim > 1:
        return _of_several_labels(evidence, ways)
    classes = bool(ways.all())
    if has_one_outcome(problem):
        what = "y has only one class, which is separable by the intercept" if problem.loss.categorical else "y is all 0"
        return f"{what}, so the intercept grows without bound. Check y and the weights."
    if (X := evidence.values(evidence.unpenalized)) is None or not X.size:
        return None
    for place in np.flatnonzero(_separate_alone(X, ways, problem.intercept))[:1]:
        return _by_one_column(evidence, evidence.unpenalized[place], X[:, place], ways, classes)
    if (places := _separate_together(X, ways[:, None, None], problem.intercept)) is None:
        return None
    named = evidence.named(evidence.unpenalized[places])
    what = "The classes are separable" if classes else "Some rows with no counts are separable from the rest"
    return f"{what} by {named} together, whose coefficients grow without bound. {_REMEDY.format('them')}"


def has_one_outcome(problem: Problem) -> bool:
    """Whether the intercept alone lowers every row's loss for ever, so that no strength gives a minimum."""
    if not (problem.intercept and problem.outputs is None and _may_fall(problem)):
        return False
    return bool(abs(_falling_ways(problem).sum()) == np.count_nonzero(np.asarray(problem.weights)))


def _may_fall(problem: Problem) -> bool:
    return not (problem.loss.kinked or problem.loss.quadratic or problem.coupling is not None)


def _falling_ways(problem: Problem) -> np.ndarray:
    """For each row: 1 or −1 if its loss falls for ever as its prediction goes that way, and otherwise 0."""
    ways = np.zeros(len(problem.y))
    near = np.asarray(problem.slopes(ways))
    for way in (1, -1):
        far = np.asarray(problem.slopes(np.full(len(ways), way * _FAR)))
        level = (way * far <= 0) & (abs(far) < 1e-3 * abs(near))
        ways[(way * near < 0) & level & ((problem.y.ndim > 1) | (np.abs(problem.location) <= 1))] = way
    return 0 * ways if problem.loss.partly_linear else ways


def _separate_alone(X: np.ndarray, ways: np.ndarray, intercept: bool) -> np.ndarray:
    """Which columns have a threshold with the rising rows on one side, the falling on the other, and the rest on it."""

    def rises(X: np.ndarray) -> np.ndarray:
        low, high = X[ways <= 0].max(axis=0, initial=-np.inf), X[ways >= 0].min(axis=0, initial=np.inf)
        return (low <= high) & (np.ptp(X, axis=0) > 0) if intercept else (low <= 0) & (high >= 0) & X.any(axis=0)

    return rises(X) | rises(-X)


def _by_one_column(evidence: Evidence, column: int, values: np.ndarray, ways: np.ndarray, classes: bool) -> str:
    named, y, end = evidence.named(column), evidence.problem.y, "so its coefficient grows without bound."
    if len(levels := np.unique(values)) > 2:
        what = "The classes are separable" if classes else "Rows with no counts are separable from the rest"
        return f"{what} by {named}, {end} {_REMEDY.format('it')}"
    own = next(rows for level in levels[::-1] if abs(ways[rows := values == level].mean()) == 1)
    where = f"y is {y[own][0]:g} wherever {named} is {values[own][0]:g} ({evidence.numbered(own)})"
    what = "The classes are separable" if classes else "A category has no counts"
    return f"{what}: {where}, {end} {_REMEDY.format('it')[:-1]}, or merge that category with another."


def _of_several_labels(evidence: Evidence, ways: np.ndarray) -> str | None:
    """As where a category has no successes, or only censored times."""
    intercept, cause = evidence.problem.intercept, "The loss falls for ever as {} without bound, since {}."
    if has_one_outcome(evidence.problem):
        return cause.format("the intercept grows", "all rows have one outcome") + " Check y and the weights."
    if (X := evidence.values(evidence.unpenalized)) is None or not X.size:
        return None
    if (places := _separate_together(X, ways[:, None, None], intercept)) is None:
        return None
    since = f"rows of one outcome are separable from the rest by {evidence.named(evidence.unpenalized[places])}"
    return f"{cause.format('coefficients grow', since)} {_REMEDY.format('them')}"


def _of_many_classes(evidence: Evidence) -> str | None:
    problem, classes = evidence.problem, evidence.problem.outputs or 1
    own = np.asarray(problem.y)[:, None] == np.arange(classes)
    if (X := evidence.values(evidence.unpenalized)) is None or not X.size:
        return None
    for label in range(classes):
        for place in np.flatnonzero(_separate_alone(X, 2.0 * own[:, label] - 1, problem.intercept))[:1]:
            named = evidence.named(evidence.unpenalized[place])
            return (
                f"Class {label} is separable from the rest by {named}, whose coefficient grows without bound. "
                + _REMEDY.format("it")
            )
    if (places := _separate_together(X, own[:, None] - np.eye(classes), problem.intercept)) is None:
        return None
    named = evidence.named(evidence.unpenalized[places])
    return f"Some classes are separable by {named}, whose coefficients grow without bound. {_REMEDY.format('them')}"


def _separate_together(X: np.ndarray, margins: np.ndarray, intercept: bool) -> np.ndarray | None:
    """Few columns that lower no margin and raise some, by the linear program of least ℓ1 norm.

    ``margins`` is (rows, margins, outputs). With one output, a row whose margin is 0 may not move at all.
    """
    (rows, columns), outputs = X.shape, margins.shape[-1]
    if X.size * outputs**2 > _MOST_IN_PROGRAM:
        return None
    X = X - intercept * X.mean(axis=0)
    X = np.c_[X / np.where(X.any(axis=0), np.sqrt(np.mean(X**2, axis=0)), 1), np.ones((rows, int(intercept)))]
    rising = (margins[..., None] * X[:, None, None]).reshape(-1, outputs * X.shape[1])
    still = X[~margins.any(axis=(1, 2))] if outputs == 1 else rising[:0]
    costs = np.tile(np.arange(X.shape[1]) < columns, outputs)
    found = linprog(
        np.tile(1.0 * costs, 2),
        A_ub=_for_both_signs(-np.r_[rising, rising.mean(axis=0, keepdims=True)]),
        b_ub=np.append(np.zeros(len(rising)), -1),
        A_eq=_for_both_signs(still),
        b_eq=np.zeros(len(still)),
    )
    if not found.success:
        return None
    sizes = abs(np.subtract(*np.split(found.x, 2))).reshape(outputs, -1).sum(axis=0)[:columns]
    return leading(sizes, 0) if sizes.any() else None


def _for_both_signs(matrix: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(np.c_[matrix, -matrix])

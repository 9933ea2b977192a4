"""Separation: a direction of the coefficients along which the loss decreases without reaching a minimum.

Some rows' losses decrease monotonically as ``z → +∞`` or as ``z → −∞``. A separating direction moves those rows only
that way, and no other rows (Albert and Anderson 1984).
"""

import numpy as np
import scipy.sparse
from scipy.optimize import linprog

from ..problem import Problem
from .case import Evidence, leading

_FAR = 30.0
"""A loss whose slope is still nonzero but tiny at this ``|z|`` is taken to decrease monotonically."""
_MOST_IN_PROGRAM = 2 * 10**5
_REMEDY = "Add a penalty that covers {}."


def separation(evidence: Evidence) -> str | None:
    """Check for separation by the intercept, by one unpenalized column, or by several."""
    problem = evidence.problem
    if not _may_separate(problem):
        return None
    if problem.outputs is not None:
        return _of_many_classes(evidence) if problem.loss.categorical else None
    if not (signs := _descent_signs(problem)).any():
        return None
    if problem.y.ndim > 1:
        return _of_several_labels(evidence, signs)
    classes = bool(signs.all())
    if has_one_outcome(problem):
        what = "y has only one class, which is separable by the intercept" if problem.loss.categorical else "y is all 0"
        return f"{what}, so the intercept grows without bound. Check y and the weights."
    if (X := evidence.values(evidence.unpenalized)) is None or not X.size:
        return None
    for place in np.flatnonzero(_separate_alone(X, signs, problem.intercept))[:1]:
        return _by_one_column(evidence, evidence.unpenalized[place], X[:, place], signs, classes)
    if (places := _separate_together(X, signs[:, None, None], problem.intercept)) is None:
        return None
    named = evidence.named(evidence.unpenalized[places])
    what = "The classes are separable" if classes else "Some rows with no counts are separable from the rest"
    return f"{what} by {named} together, whose coefficients grow without bound. {_REMEDY.format('them')}"


def has_one_outcome(problem: Problem) -> bool:
    """Whether the intercept alone separates the rows, so that there is no minimum at any strength."""
    if not (problem.intercept and problem.outputs is None and _may_separate(problem)):
        return False
    return bool(abs(_descent_signs(problem).sum()) == np.count_nonzero(np.asarray(problem.weights)))


def _may_separate(problem: Problem) -> bool:
    return not (problem.loss.kinked or problem.loss.quadratic or problem.coupling is not None)


def _descent_signs(problem: Problem) -> np.ndarray:
    """For each row: ±1 if its loss decreases monotonically as ``z → ±∞``, and otherwise 0."""
    signs = np.zeros(len(problem.y))
    near = np.asarray(problem.slopes(signs))
    for sign in (1, -1):
        far = np.asarray(problem.slopes(np.full(len(signs), sign * _FAR)))
        is_flat = (sign * far <= 0) & (abs(far) < 1e-3 * abs(near))
        signs[(sign * near < 0) & is_flat & ((problem.y.ndim > 1) | (np.abs(problem.location) <= 1))] = sign
    return 0 * signs if problem.loss.partly_linear else signs


def _separate_alone(X: np.ndarray, signs: np.ndarray, intercept: bool) -> np.ndarray:
    """Which columns have a threshold with the rows of sign 1 on one side, of −1 on the other, and of 0 on it."""

    def rises(X: np.ndarray) -> np.ndarray:
        low, high = X[signs <= 0].max(axis=0, initial=-np.inf), X[signs >= 0].min(axis=0, initial=np.inf)
        return (low <= high) & (np.ptp(X, axis=0) > 0) if intercept else (low <= 0) & (high >= 0) & X.any(axis=0)

    return rises(X) | rises(-X)


def _by_one_column(evidence: Evidence, column: int, values: np.ndarray, signs: np.ndarray, classes: bool) -> str:
    named, y, end = evidence.named(column), evidence.problem.y, "so its coefficient grows without bound."
    if len(levels := np.unique(values)) > 2:
        what = "The classes are separable" if classes else "Rows with no counts are separable from the rest"
        return f"{what} by {named}, {end} {_REMEDY.format('it')}"
    own = next(rows for level in levels[::-1] if abs(signs[rows := values == level].mean()) == 1)
    where = f"y is {y[own][0]:g} wherever {named} is {values[own][0]:g} ({evidence.numbered(own)})"
    what = "The classes are separable" if classes else "A category has no counts"
    return f"{what}: {where}, {end} {_REMEDY.format('it')[:-1]}, or merge that category with another."


def _of_several_labels(evidence: Evidence, signs: np.ndarray) -> str | None:
    """Check a y of several columns, as for a category with no successes or with only censored times."""
    intercept, cause = evidence.problem.intercept, "The loss falls for ever as {} without bound, since {}."
    if has_one_outcome(evidence.problem):
        return cause.format("the intercept grows", "all rows have one outcome") + " Check y and the weights."
    if (X := evidence.values(evidence.unpenalized)) is None or not X.size:
        return None
    if (places := _separate_together(X, signs[:, None, None], intercept)) is None:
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
    """The columns of a separating direction, or None. A linear program finds the direction of least ℓ1 norm.

    ``margins`` is (rows, margins, outputs): linear functions of each row's predictions, none of which may decrease and
    some of which must increase. With one output, a row whose function is 0 may not move at all.
    """
    (rows, columns), outputs = X.shape, margins.shape[-1]
    if X.size * outputs**2 > _MOST_IN_PROGRAM:
        return None
    X = X - intercept * X.mean(axis=0)
    X = np.c_[X / np.where(X.any(axis=0), np.sqrt(np.mean(X**2, axis=0)), 1), np.ones((rows, int(intercept)))]
    rising = (margins[..., None] * X[:, None, None]).reshape(-1, outputs * X.shape[1])
    fixed = X[~margins.any(axis=(1, 2))] if outputs == 1 else rising[:0]
    costs = np.tile(np.arange(X.shape[1]) < columns, outputs)
    found = linprog(
        np.tile(1.0 * costs, 2),
        A_ub=_for_both_signs(-np.r_[rising, rising.mean(axis=0, keepdims=True)]),
        b_ub=np.append(np.zeros(len(rising)), -1),
        A_eq=_for_both_signs(fixed),
        b_eq=np.zeros(len(fixed)),
    )
    if not found.success:
        return None
    sizes = abs(np.subtract(*np.split(found.x, 2))).reshape(outputs, -1).sum(axis=0)[:columns]
    return leading(sizes, 0) if sizes.any() else None


def _for_both_signs(matrix: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(np.c_[matrix, -matrix])

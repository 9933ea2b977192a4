"""The (sparse) group lasso on the host, by the proximal Newton method on a working set.

Each quadratic model is minimized by proximal gradient steps, which find its active groups, and then by Newton's method
on those. The solver returns None if it meets negative curvature or ill-conditioning.
"""

import numpy as np

from ..._backend.arrays import put
from ...penalties._forms import WORKING_COLUMNS, Diagonal, Structured
from ..local_model import PathSolutions
from ..newton import Position, Step, line_search, relative_size
from ..problem import Problem
from .group_hessian import SupportHessian, times
from .group_penalty import Groups, groups_of, is_grouped

_ITERATIONS, _ROUNDS, _STEPS = 40, 8, 200
"""The most quadratic models per fit, Newton steps per model, and proximal steps before each of those."""
_FIRST_BATCH, _SETTLED = 256, 1e-6


def has_groups(problem: Problem) -> bool:
    """Whether `GroupNewton` applies."""
    form, smooth = problem.form, problem.outputs is None and problem.coupling is None and not problem.loss.kinked
    return smooth and isinstance(form, Structured) and isinstance(form.rest, Diagonal) and is_grouped(form)


class GroupNewton:
    """Solves one problem at any strength and weights, from a nearby solution."""

    def __init__(self, problem: Problem) -> None:
        form = problem.form
        assert isinstance(form, Structured) and isinstance(form.rest, Diagonal)
        self._groups, self._nonzero_columns = (
            groups_of(form, problem.intercept),
            problem.design.squares(problem.weights) > 0,
        )
        self._design, self._offset, self._l2 = map(
            np.asarray, (problem.design.written_out(), problem.offset, form.rest.l2)
        )

    @property
    def has_lone_columns(self) -> bool:
        """Whether some group has one column, so that the solution may not be unique, as with the lasso."""
        labels, bounds, _ = self._groups
        return bool(((np.bincount(labels, minlength=len(bounds)) == 1) & (bounds > 0)).any())

    def solve(self, problem: Problem, start: np.ndarray) -> PathSolutions | None:
        """The solution, with a leading axis of 1, or None."""
        strength = float(problem.strength)
        theta, l2, whole = (
            np.where(self._nonzero_columns, np.float64(start), 0),
            strength * self._l2,
            self._groups.scaled(strength),
        )
        z = self._offset + times(self._design[theta != 0].T, theta[theta != 0])
        smooth, terms = problem.replace(form=Diagonal(self._l2)), problem.terms(z)
        inside, hessian, (_, g, d) = np.zeros(len(theta), bool), None, map(np.asarray, terms)
        for _ in range(_ITERATIONS):
            gradient = times(self._design, g) + l2 * theta
            wanted = _working_set(whole, theta, gradient) & self._nonzero_columns
            if not 0 < np.count_nonzero(wanted) <= WORKING_COLUMNS or not (d >= 0).all():
                return None
            if hessian is None or not problem.loss.quadratic or (wanted & ~inside).any():
                inside, columns = wanted, self._design[wanted]
                hessian, groups = SupportHessian(columns, d, l2[inside]), whole.restricted(inside)

            point, slopes = theta[inside], gradient[inside]
            if (step := _minimize(hessian, groups, point, slopes)) is None:
                return None
            direction, shift = put(np.zeros(len(theta)), inside, step), times(columns.T, step)
            # By convexity, the penalty at a share of the step is at most that share of its rise.
            proposed = Step(direction, shift, np.array(groups.rise(point, step)), np.array(True), np.array(False), None)
            reached, length, _ = line_search(smooth, Position(theta, z, terms), proposed)
            theta, z, terms = np.asarray(reached.theta), np.asarray(reached.z), reached.terms
            moved, (_, g, d) = theta[inside], map(np.asarray, terms)
            small = relative_size(problem, z, g, d, shift) < hessian.goal
            if not (small or length):
                return None
            if small and np.array_equal(groups.support(moved), groups.support(point)):
                q, error = _on_support(hessian, groups, moved).variances(int(groups.support(moved).sum()))
                return PathSolutions(theta[None], z[None], g[None], d[None], q[None], np.array([error]))
        return None


def _working_set(groups: Groups, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The support, and up to as many other coordinates: those that most violate optimality."""
    support, entry_ratios = groups.support(theta), groups.entry_ratios(theta, gradient)
    least = np.sort(entry_ratios)[::-1][: max(_FIRST_BATCH, np.count_nonzero(support))][-1]
    return support | ((entry_ratios > 1) & (entry_ratios >= least))


def _on_support(hessian: SupportHessian, groups: Groups, theta: np.ndarray) -> SupportHessian:
    member = groups.support(theta)
    return hessian.plus(member, *groups.restricted(member).curvature(theta[member]))


def _minimize(hessian: SupportHessian, groups: Groups, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
    """The step that minimizes a quadratic model plus the penalty.

    Unless it changes the support, it ends with a Newton step that crosses no kink, so a small step proves optimality.
    """
    point, slopes = theta, gradient
    for attempt in range(_ROUNDS):
        if attempt or (groups.entry_ratios(theta, gradient) > 1).any():
            point, settled = _by_proximal_steps(hessian, groups, point, slopes)
            if settled and not np.array_equal(groups.support(point), groups.support(theta)):
                return point - theta
            slopes = gradient + hessian.multiply(point - theta)
        member, newton = groups.support(point), np.zeros(len(theta))
        newton[member] = -_on_support(hessian, groups, point).solve(
            member[member], (slopes + groups.gradient(point))[member]
        )
        if not np.isfinite(newton).all():
            break
        # The quadratic model of a group's norm holds only for a small relative change.
        too_long = groups.bounds * groups.lengths(newton) > groups.bounds * groups.lengths(point) / 2
        if not too_long.any() and not (groups.l1 * point * (point + newton) < 0).any():
            return point - theta + newton
    return None


def _by_proximal_steps(
    hessian: SupportHessian, groups: Groups, theta: np.ndarray, gradient: np.ndarray
) -> tuple[np.ndarray, bool]:
    """FISTA with restarts on the quadratic model, with a step length per group. The point, and whether it converged."""
    curvatures, lipschitz, age = np.zeros(len(groups.bounds)), 2.0, 0
    np.maximum.at(curvatures, groups.labels, hessian.diagonal)
    point, slopes, ahead, slopes_ahead = theta, gradient, theta, gradient
    for _ in range(_STEPS):
        metric = lipschitz * curvatures[groups.labels]
        trial = groups.prox(ahead - slopes_ahead / metric, 1 / (lipschitz * curvatures))
        product = hessian.multiply_roughly(move := trial - ahead)
        energy = metric @ move**2
        if move @ product > energy:
            lipschitz *= 2
            continue
        age = 0 if (metric * move) @ (trial - point) < 0 else age + 1
        momentum, product = age / (age + 3), slopes_ahead + product
        point, slopes, ahead, slopes_ahead = (
            trial,
            product,
            trial + momentum * (trial - point),
            product + momentum * (product - slopes),
        )
        lipschitz *= 0.95
        if energy <= _SETTLED**2 * (metric @ (point - theta) ** 2):
            return point, True
    return point, False

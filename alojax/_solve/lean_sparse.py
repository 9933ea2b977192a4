"""The method of `sparse` for a well-behaved problem on a CPU, with the linear algebra in SciPy.

A path's support grows from nothing to hundreds of columns. Compiled code must pay for the largest size at every step,
or compile once per size; BLAS takes each size as it comes, and has symmetric and triangular products. It gives up
on negative curvature and on ill-conditioning, so only a driver may use it.
"""

import numpy as np

from .._precision import by_precision, eps
from .._problem import Problem
from ..penalties._base import Sparse
from .lean import Hessian, evaluate, times
from .sparse import TIE_MARGIN, support_rungs
from .stops import Stops

_ITERATIONS = 60


class LeanSparse:
    """Solves one problem at any strength, from a nearby solution."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.form, Sparse)
        self._rows = problem.replace(design=None, form=None)
        self._design, self._offset, self._l1, self._l2, weights = (
            np.asarray(array, np.float64)
            for array in (problem.design, problem.offset, problem.form.l1, problem.form.ridge.l2, problem.weights)
        )
        self._lengths = np.sqrt(np.einsum("ji,ji,i->j", self._design, self._design, weights))
        self._capacity = support_rungs(problem)[-1]

    @property
    def penalized(self) -> np.ndarray:
        """Which coordinates have any penalty."""
        return self._l1 + self._l2 > 0

    @np.errstate(all="ignore")
    def solve(self, strength: float, start: np.ndarray, weights: np.ndarray | None = None) -> Stops | None:
        """The solution, with a leading axis of 1, or None. ``weights`` replace the problem's own."""
        rows = self._rows if weights is None else self._rows.replace(weights=weights, ignored=weights == 0)
        theta, l1, l2 = start.astype(np.float64), strength * self._l1, strength * self._l2
        z = self._offset + times(self._design[theta != 0].T, theta[theta != 0])
        value, g, d, _ = evaluate(rows, z, 0 * z)
        batch = max(16, np.count_nonzero(theta))
        for _ in range(_ITERATIONS):
            gradient = times(self._design, g) + l2 * theta
            support = np.flatnonzero(((theta != 0) | (l1 == 0)) & (self._lengths > 0))
            excess = np.where((theta == 0) & (l1 > 0), abs(gradient) - l1 * (1 + by_precision(*TIE_MARGIN)), 0)
            violators = np.flatnonzero(excess > 0)
            entering = violators[np.argsort(-excess[violators] / self._lengths[violators])[:batch]]
            index = np.concatenate([support, entering])
            if not 0 < len(index) <= self._capacity or not (d >= 0).all():
                return None

            columns, point = self._design[index], theta[index]
            hessian = Hessian(columns, d, l2[index])
            signs = np.sign(np.where(point != 0, point, -gradient[index])) * (l1[index] > 0)
            slopes = gradient[index] + l1[index] * signs
            step, hasty = _minimize_on(hessian, point, slopes, signs)
            batch = max(len(entering) // 4, 1) if hasty else max(batch, 2 * len(entering))

            shift = times(columns.T, step)
            for length in 0.5 ** np.arange(30):
                moved = point + length * step
                trial, next_g, next_d, size = evaluate(rows, z + length * shift, shift)
                penalty = (l1[index] * signs + l2[index] * (point + moved) / 2) @ (moved - point)
                if trial + penalty <= value + 1e-4 * length * (slopes @ step) + 1e3 * eps() * abs(value):
                    break
            else:
                return None
            theta[index], z, value, g, d = moved, z + length * shift, trial, next_g, next_d
            if size < hessian.goal and np.array_equal(moved != 0, point != 0):
                q, error = hessian.variances(len(support))
                return Stops(theta[None], z[None], g[None], d[None], q[None], np.array([error]))
        return None


def _minimize_on(
    hessian: Hessian, theta: np.ndarray, gradient: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, bool]:
    """As in `sparse`: drop all sign changes at once, or failing that, one at a time."""
    assured = np.where(theta == 0, gradient**2 / hessian.diagonal, 0).max() / 4
    for careful in (False, True):
        member, step = np.ones(len(theta), bool), np.zeros(len(theta))
        while True:
            leaving = np.where(member, 0, -theta)
            target = leaving - hessian.solve(member, gradient + hessian.multiply(leaving))
            crossing = member & (signs * (theta + target) < 0)
            if not crossing.any():
                break
            if careful:
                reach = np.where(crossing, (theta + step) / (step - target), np.inf)
                crossing &= ~(reach > reach.min())
                step += reach.min() * (target - step)
            member &= ~crossing
        if not leaving.any() or -target @ (gradient + hessian.multiply(target) / 2) >= assured:
            break
    return target, careful

"""The method of `sparse` for a well-behaved problem on a CPU, with the linear algebra in SciPy.

A path's support grows from nothing to hundreds of columns. Compiled code must pay for the largest size at every step,
or compile once per size; BLAS takes each size as it comes, and has symmetric and triangular products. The loss is
still evaluated by JAX. It gives up on negative curvature and on ill-conditioning, so only a driver may use it.
"""

import numpy as np
import scipy  # its linalg, which is slow to import, loads on first use
from jax import Array

from .._precision import by_precision, compiled, eps, working_dtype
from .._problem import Problem
from ..penalties._base import Sparse
from .newton import relative_size
from .sparse import TIE_MARGIN, support_rungs
from .stops import COARSE_ERROR, Stops, is_worth_coarsening, tolerated_error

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

    @np.errstate(all="ignore")
    def solve(self, strength: float, start: np.ndarray, weights: np.ndarray | None = None) -> Stops | None:
        """The solution, with a leading axis of 1, or None. ``weights`` replace the problem's own."""
        rows = self._rows if weights is None else self._rows.replace(weights=weights, ignored=weights == 0)
        theta, l1, l2 = start.astype(np.float64), strength * self._l1, strength * self._l2
        z = self._offset + _times(self._design[theta != 0].T, theta[theta != 0])
        value, g, d, _ = _evaluate(rows, z, 0 * z)
        batch = max(16, np.count_nonzero(theta))
        for _ in range(_ITERATIONS):
            gradient = _times(self._design, g) + l2 * theta
            support = np.flatnonzero(((theta != 0) | (l1 == 0)) & (self._lengths > 0))
            excess = np.where((theta == 0) & (l1 > 0), abs(gradient) - l1 * (1 + by_precision(*TIE_MARGIN)), 0)
            violators = np.flatnonzero(excess > 0)
            entering = violators[np.argsort(-excess[violators] / self._lengths[violators])[:batch]]
            index = np.concatenate([support, entering])
            if not 0 < len(index) <= self._capacity or not (d >= 0).all():
                return None

            columns, point = self._design[index], theta[index]
            hessian = _Hessian(columns, d, l2[index])
            signs = np.sign(np.where(point != 0, point, -gradient[index])) * (l1[index] > 0)
            slopes = gradient[index] + l1[index] * signs
            step, hasty = _minimize_on(hessian, point, slopes, signs)
            batch = max(len(entering) // 4, 1) if hasty else max(batch, 2 * len(entering))

            shift = _times(columns.T, step)
            for length in 0.5 ** np.arange(30):
                moved = point + length * step
                trial, next_g, next_d, size = _evaluate(rows, z + length * shift, shift)
                penalty = (l1[index] * signs + l2[index] * (point + moved) / 2) @ (moved - point)
                if trial + penalty <= value + 1e-4 * length * (slopes @ step) + 1e3 * eps() * abs(value):
                    break
            else:
                return None
            theta[index], z, value, g, d = moved, z + length * shift, trial, next_g, next_d

            # The last Hessian serves the leverages, so it is formed as near the optimum as it is accurate.
            goal = 1e-6 if hessian.coarse else by_precision(1e-9, 1e-4)
            if size < goal and np.array_equal(moved != 0, point != 0):
                q, error = hessian.variances(len(support))
                return Stops(theta[None], z[None], g[None], d[None], q[None], np.array([error]))
        return None


def _evaluate(rows: Problem, z: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, ...]:
    arrays = _loss_terms(rows, z.astype(working_dtype()), shift.astype(working_dtype()))
    return tuple(np.asarray(array, np.float64) for array in arrays)


@compiled
def _loss_terms(rows: Problem, z: Array, shift: Array) -> tuple[Array, ...]:
    g, d = rows.derivatives(z)
    return rows.losses(z).sum(), g, d, relative_size(rows, z, g, d, shift)


class _Hessian:
    """The Hessian on a face, scaled to a unit diagonal; in float32 if it is large."""

    def __init__(self, columns: np.ndarray, d: np.ndarray, l2: np.ndarray) -> None:
        self.coarse = is_worth_coarsening(*columns.shape)
        self._columns = columns.astype(np.float32 if self.coarse else np.float64, copy=False)
        weighted = self._columns * np.sqrt(d).astype(self._columns.dtype)
        upper = scipy.linalg.get_blas_funcs("syrk", [weighted])(1, weighted.T, trans=1)
        self.diagonal = upper.diagonal() + l2
        self._scale = self.diagonal**-0.5
        scale = self._scale.astype(upper.dtype)
        self._scaled = (upper + upper.T) * scale * scale[:, None]
        np.fill_diagonal(self._scaled, 1)
        self._eps = float(np.finfo(upper.dtype).eps)

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return _times(self._scaled, vector / self._scale) / self._scale

    def solve(self, member: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve on a part of the face, with the shift that `sparse` explains. NaN if that fails."""
        solution = np.zeros(len(member))
        if member.any():
            matrix, scale = self._scaled[member][:, member], self._scale[member]
            np.fill_diagonal(matrix, 1 + 4 * self._eps * len(matrix))
            _, found, failed = scipy.linalg.get_lapack_funcs("posv", [matrix])(
                matrix.T, scale * vector[member], overwrite_a=True
            )
            solution[member] = np.nan if failed else scale * found
        return solution

    def variances(self, size: int) -> tuple[np.ndarray, float]:
        """``xᵢᵀGxᵢ`` over the first ``size`` columns, and its rounding error over what is tolerated."""
        if size == 0:
            return np.zeros(self._columns.shape[1]), 0.0
        factorize, invert = scipy.linalg.get_lapack_funcs(("pstrf", "trtri"), [self._scaled])
        # Pivoting sets aside copies of a column, which enter together. Float32 cannot tell a copy from a near one.
        factor, pivots, rank, _ = factorize(self._scaled[:size, :size], tol=4 * size * np.finfo(np.float64).eps)
        inverse, _ = invert(np.triu(factor[:rank, :rank]))
        error = (
            max(self._eps, eps()) * np.square(inverse).sum(axis=1).max() if rank == size or not self.coarse else np.inf
        )
        kept = pivots[:rank] - 1
        inverse *= self._scale[kept, None].astype(inverse.dtype)
        white = scipy.linalg.get_blas_funcs("trmm", [inverse])(
            1, inverse, self._columns[kept].T, side=1, overwrite_b=True
        )
        q = np.einsum("ij,ij->i", white, white).astype(np.float64)
        return q, error / (COARSE_ERROR if self.coarse else tolerated_error())


def _minimize_on(
    hessian: _Hessian, theta: np.ndarray, gradient: np.ndarray, signs: np.ndarray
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


def _times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """``matrix @ vector`` by SciPy's BLAS. NumPy has its own, whose idle threads would compete with it."""
    if not matrix.size:
        return np.zeros(len(matrix))
    if matrix.dtype != np.float64:
        return np.einsum("ij,j->i", matrix, vector)
    gemv = scipy.linalg.blas.dgemv
    return gemv(1, matrix, vector) if matrix.flags.f_contiguous else gemv(1, matrix.T, vector, trans=1)

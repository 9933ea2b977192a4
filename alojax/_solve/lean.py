"""What the solvers share that run in SciPy at the exact size of a support. The loss is still evaluated by JAX."""

import copy

import numpy as np
import scipy  # its linalg, which is slow to import, loads on first use
from jax import Array

from .._precision import by_precision, compiled, eps, working_dtype
from .._problem import Problem
from .newton import relative_size
from .stops import COARSE_ERROR, is_worth_coarsening, tolerated_error

_WEAK_PIVOT = 1e-3
_SWAMPING = 4
"""In float32, entries of so many times the diagonal would round away too much of what they are added to."""


def evaluate(rows: Problem, z: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, ...]:
    """The loss, its derivatives by row, and the relative size of a ``shift`` of the predictions."""
    arrays = _loss_terms(rows, z.astype(working_dtype()), shift.astype(working_dtype()))
    return tuple(np.asarray(array, np.float64) for array in arrays)


@compiled
def _loss_terms(rows: Problem, z: Array, shift: Array) -> tuple[Array, ...]:
    g, d = rows.derivatives(z)
    return rows.losses(z).sum(), g, d, relative_size(rows, z, g, d, shift)


class Hessian:
    """The Hessian on a face, scaled to a unit diagonal; in float32 if it is large."""

    def __init__(self, columns: np.ndarray, d: np.ndarray, l2: np.ndarray) -> None:
        self.coarse = is_worth_coarsening(*columns.shape)
        self._columns = columns.astype(np.float32 if self.coarse else np.float64, copy=False)
        weighted = self._columns * np.sqrt(d).astype(self._columns.dtype)
        upper = scipy.linalg.get_blas_funcs("syrk", [weighted])(1, weighted.T, trans=1)
        self._rounding = np.full(len(upper), float(np.finfo(upper.dtype).eps))
        self._equilibrate(upper + upper.T, upper.diagonal() + l2)

    def _equilibrate(self, matrix: np.ndarray, diagonal: np.ndarray) -> None:
        self.diagonal, self._scale, self._scaled = diagonal, diagonal**-0.5, matrix
        scale = self._scale.astype(matrix.dtype)
        matrix *= scale
        matrix *= scale[:, None]
        np.fill_diagonal(matrix, 1)

    def _part(self, member: np.ndarray) -> np.ndarray:
        return self._scaled.copy() if member.all() else self._scaled[member].compress(member, axis=1)

    @property
    def goal(self) -> float:
        """For leverages it must be formed within a step of this size, which is as near as it is accurate."""
        return 1e-6 if self.coarse else by_precision(1e-9, 1e-4)

    def plus(self, member: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> "Hessian":
        """On a part of the face, with some entries added."""
        other, scale = copy.copy(self), self._scale[member]
        matrix, values = self._part(member), values * scale[rows] * scale[columns]
        matrix = matrix.astype(np.float64, copy=False) if values.max(initial=0) > _SWAMPING else matrix
        matrix[rows, columns] += values
        other._equilibrate(matrix, matrix.diagonal().astype(np.float64))
        other._rounding = np.maximum(self._rounding[member] / other.diagonal, np.finfo(matrix.dtype).eps)
        other._columns, other._scale = self._columns[member], other._scale * scale
        other.diagonal = other._scale**-2
        return other

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return times(self._scaled, vector / self._scale) / self._scale

    def multiply_roughly(self, vector: np.ndarray) -> np.ndarray:
        """In the matrix's own precision, and reading half of it."""
        symv = scipy.linalg.get_blas_funcs("symv", [self._scaled])
        return symv(1, self._scaled.T, vector / self._scale) / self._scale

    def solve(self, member: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve on a part of the face, with the shift that `sparse` explains. NaN if that fails."""
        solution = np.zeros(len(member))
        if member.any():
            matrix, scale = self._part(member), self._scale[member]
            np.fill_diagonal(matrix, 1 + 4 * self._rounding[member] * len(matrix))
            _, found, failed = scipy.linalg.get_lapack_funcs("posv", [matrix])(
                matrix.T, scale * vector[member], lower=True, overwrite_a=True
            )
            solution[member] = np.nan if failed else scale * found
        return solution

    def variances(self, size: int) -> tuple[np.ndarray, float]:
        """``xᵢᵀGxᵢ`` over the first ``size`` columns, and its rounding error over what is tolerated."""
        if size == 0:
            return np.zeros(self._columns.shape[1]), 0.0
        plain, pivoted, invert = scipy.linalg.get_lapack_funcs(("potrf", "pstrf", "trtri"), [self._scaled])
        block, kept = self._scaled[:size, :size].T, np.arange(size)
        factor, failed = plain(block, lower=True)
        if failed or factor.diagonal().min() < _WEAK_PIVOT:
            # Pivoting sets aside copies of a column, which enter together. Float32 cannot tell a copy from a near one.
            factor, pivots, rank, _ = pivoted(block, lower=True, tol=4 * size * np.finfo(np.float64).eps)
            factor, kept = np.tril(factor[:rank, :rank]), pivots[:rank] - 1
        inverse, _ = invert(factor, lower=True, overwrite_c=True)
        error = np.max(np.maximum(self._rounding[kept], eps()) * np.einsum("ij,ij->j", inverse, inverse))
        error = error if len(kept) == size or not self.coarse else np.inf
        inverse *= self._scale[kept].astype(inverse.dtype)
        white = scipy.linalg.get_blas_funcs("trmm", [self._columns])(
            1, inverse, self._columns[kept].T, side=1, lower=True, trans_a=True, overwrite_b=True
        )
        q = np.einsum("ij,ij->i", white, white).astype(np.float64)
        return q, error / (COARSE_ERROR if self.coarse else tolerated_error())


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """``matrix @ vector`` by SciPy's BLAS. NumPy has its own, whose idle threads would compete with it."""
    if not matrix.size:
        return np.zeros(len(matrix))
    if matrix.dtype != np.float64:
        return np.einsum("ij,j->i", matrix, vector)
    gemv = scipy.linalg.blas.dgemv
    return gemv(1, matrix, vector) if matrix.flags.f_contiguous else gemv(1, matrix.T, vector, trans=1)

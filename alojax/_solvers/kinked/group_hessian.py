"""The Hessian of `group_newton`. It calls SciPy's BLAS and LAPACK directly, in place and at the size of the support."""

import copy

import numpy as np
import scipy.linalg

from ..._backend.precision import eps
from ..options import FLOAT32_ERROR, WORTH_FLOAT32, tolerated_error

_WEAK_PIVOT = 1e-3
"""A Cholesky pivot below this indicates dependent columns."""
_MOST_ADDED = 4
"""Adding entries of more than this many times the diagonal would lose too many digits in float32."""


class SupportHessian:
    """``XᵀDX + diag(l2)`` on some columns, stored with a unit diagonal, and in float32 if it is large."""

    def __init__(self, columns: np.ndarray, d: np.ndarray, l2: np.ndarray) -> None:
        self.float32 = columns.shape[1] * len(columns) ** 2 > WORTH_FLOAT32
        self._columns = columns.astype(np.float32 if self.float32 else np.float64, copy=False)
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
        """The relative size of the last Newton step at which this Hessian is accurate enough for leverages."""
        return 1e-6 if self.float32 else 1e-9

    def plus(self, member: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> "SupportHessian":
        """The submatrix on the mask ``member``, with ``values`` added at ``[rows, columns]``."""
        other, scale = copy.copy(self), self._scale[member]
        matrix, values = self._part(member), values * scale[rows] * scale[columns]
        matrix = matrix.astype(np.float64, copy=False) if values.max(initial=0) > _MOST_ADDED else matrix
        matrix[rows, columns] += values
        other._equilibrate(matrix, matrix.diagonal().astype(np.float64))
        other._rounding = np.maximum(self._rounding[member] / other.diagonal, np.finfo(matrix.dtype).eps)
        other._columns, other._scale = self._columns[member], other._scale * scale
        other.diagonal = other._scale**-2
        return other

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return times(self._scaled, vector / self._scale) / self._scale

    def multiply_roughly(self, vector: np.ndarray) -> np.ndarray:
        """The product in the matrix's own precision, which reads only one triangle."""
        symv = scipy.linalg.get_blas_funcs("symv", [self._scaled])
        return symv(1, self._scaled.T, vector / self._scale) / self._scale

    def solve(self, member: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve on the mask ``member``, with a ridge of the size of rounding error. NaN if that fails."""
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
        """``xᵢᵀGxᵢ`` over the first ``size`` columns, and its rounding error divided by the tolerance."""
        if size == 0:
            return np.zeros(self._columns.shape[1]), 0.0
        plain, pivoted, invert = scipy.linalg.get_lapack_funcs(("potrf", "pstrf", "trtri"), [self._scaled])
        block, kept = self._scaled[:size, :size].T, np.arange(size)
        factor, failed = plain(block, lower=True)
        if failed or factor.diagonal().min() < _WEAK_PIVOT:
            # Pivoting drops copies of a column. In float32 a copy cannot be told from a near copy, so the error is
            # infinite.
            factor, pivots, rank, _ = pivoted(block, lower=True, tol=4 * size * np.finfo(np.float64).eps)
            factor, kept = np.tril(factor[:rank, :rank]), pivots[:rank] - 1
        inverse, _ = invert(factor, lower=True, overwrite_c=True)
        error = np.max(np.maximum(self._rounding[kept], eps()) * np.einsum("ij,ij->j", inverse, inverse))
        error = error if len(kept) == size or not self.float32 else np.inf
        inverse *= self._scale[kept].astype(inverse.dtype)
        white = scipy.linalg.get_blas_funcs("trmm", [self._columns])(
            1, inverse, self._columns[kept].T, side=1, lower=True, trans_a=True, overwrite_b=True
        )
        q = np.einsum("ij,ij->i", white, white).astype(np.float64)
        return q, error / (FLOAT32_ERROR if self.float32 else tolerated_error())


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """``matrix @ vector`` by SciPy's BLAS. NumPy has its own, whose idle threads would compete with it."""
    if not matrix.size:
        return np.zeros(len(matrix))
    if matrix.dtype != np.float64:
        return np.einsum("ij,j->i", matrix, vector)
    gemv = scipy.linalg.blas.dgemv
    return gemv(1, matrix, vector) if matrix.flags.f_contiguous else gemv(1, matrix.T, vector, trans=1)

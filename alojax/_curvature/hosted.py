"""The Hessian ``design · diag(d) · designᵀ + diag(l2)`` of an `Operator`, factored on its shorter side or not at all.

Each `solve` takes a vector or columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # its linalg, which is slow to import, loads on first use

from .._matrix_free import FACTORED
from .._operator import Operator

_EPS = float(np.finfo(np.float64).eps)

Solve = Callable[[np.ndarray], np.ndarray]


def by_diagonal(diagonal: np.ndarray) -> Solve:
    return lambda right: _ratio(right.T, diagonal).T


class Hessian(NamedTuple):
    """The Hessian as a product."""

    design: Operator
    d: np.ndarray
    l2: np.ndarray

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        moves = columns.T @ self.design
        moves *= self.d
        return self.design @ moves.T + (self.l2 * columns.T).T

    def iterate(self, right: np.ndarray, guess: Solve, forcing: float, limit: int) -> tuple[np.ndarray, bool]:
        """Conjugate gradients, preconditioned by ``guess``, and whether every residual has shrunk by ``forcing``."""
        solution, residual, heading = np.zeros_like(right), right.copy(), guess(right)
        energy = _dot(residual, heading)
        goal = forcing**2 * energy
        for _ in range(limit):
            if not (energy > goal).any():
                break
            bent = self.multiply(heading)
            curvature = _dot(heading, bent)
            length = _ratio(energy * (energy > goal), curvature)
            solution += length * heading
            residual -= length * bent
            smoothed = guess(residual)
            energy, earlier = _dot(residual, smoothed), energy
            heading = smoothed + _ratio(energy, earlier) * heading
        return solution, bool((energy <= goal).all())

    def factor(self) -> "Factored | None":
        """None if both sides are too long."""
        size, rows = self.design.shape
        if rows < size and rows + np.count_nonzero(self.l2 == 0) <= FACTORED + 1:
            return InRowSpace(self)
        return Cholesky(self) if size <= FACTORED + 1 else None


class Cholesky:
    """By the Gram matrix of the columns.

    Attributes
    ----------
    error
        The estimated relative rounding error in leverages, and infinite if there is negative curvature.
    rank
        Copies of a column are set aside, and do not count.
    """

    def __init__(self, hessian: Hessian) -> None:
        self._design = hessian.design
        self.root, self.error = _inverse_root(hessian.design.gram(hessian.d) + np.diag(hessian.l2))
        self.rank = len(self.root)

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ right)

    def row_variances(self) -> np.ndarray:
        """``xᵢᵀGxᵢ``, with ``G`` the inverse."""
        return self._design.norms(self.root)

    def variances(self) -> np.ndarray:
        """The diagonal of ``G``."""
        return np.sum(self.root**2, axis=0)


class InRowSpace:
    """By the n×n form. As in `rowspace`, the penalized coordinates give way to a basis of the rows."""

    def __init__(self, hessian: Hessian) -> None:
        self._design, self._free = hessian.design, hessian.l2 == 0
        self._inverse = _ratio(np.ones(len(hessian.l2)), hessian.l2)
        kernel = self._design.kernel(self._inverse)
        self._mixing, _ = _inverse_root(kernel)
        narrow = np.concatenate([self._mixing @ kernel, self._design[self._free].rows(slice(None)).T])
        l2 = 1.0 * (np.arange(len(narrow)) < len(self._mixing))
        self._narrow = Cholesky(Hessian(Operator(narrow, np.zeros(len(narrow))), hessian.d, l2))
        self.error, self.rank = (
            self._narrow.error,
            self._narrow.rank + np.count_nonzero(~self._free) - len(self._mixing),
        )

    def solve(self, right: np.ndarray) -> np.ndarray:
        spread = self._inverse * right.T
        inside = self._mixing @ (spread @ self._design).T
        step, free = np.split(self._narrow.solve(np.concatenate([inside, right[self._free]])), [len(inside)])
        solution = (spread + self._inverse * (self._design @ (self._mixing.T @ (step - inside))).T).T
        solution[self._free] = free
        return solution

    def row_variances(self) -> np.ndarray:
        return self._narrow.row_variances()

    def variances(self) -> np.ndarray:
        """With more columns than rows, each one's curvature is taken to be its penalty's alone."""
        return self._inverse


Factored = Cholesky | InRowSpace


def _inverse_root(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """(rank, size), by a pivoted Cholesky factorization, and its relative rounding error."""
    diagonal, size = matrix.diagonal(), len(matrix)
    if not (diagonal > 0).any():
        return np.zeros((0, size)), np.inf if matrix.any() else 0.0
    scale = np.where(diagonal != 0, abs(diagonal), np.inf) ** -0.5
    scaled = matrix * scale * scale[:, None]
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(scaled, tol=16 * size * _EPS)
    factor, pivots, root = np.triu(factor[:rank]), pivots - 1, np.zeros((rank, size))
    inverse = scipy.linalg.lapack.dtrtri(factor[:, :rank])[0]
    root[:, pivots[:rank]] = inverse.T * scale[pivots[:rank]]
    left_over = scaled.diagonal()[pivots] - np.sum(factor**2, axis=0)
    return root, _EPS * np.sum(inverse**2, axis=1).max() if left_over.min() > -(_EPS**0.5) else np.inf


def _dot(left: np.ndarray, right: np.ndarray) -> Any:
    return np.einsum("i...,i...->...", left, right)


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom > 0, bottom, np.inf)

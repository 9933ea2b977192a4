"""A design that is used where it lies on the host: a SciPy sparse matrix, or an array too large to copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy  # its sparse and linalg, which are slow to import, load on first use

_BLOCK = 2**17
"""About so many numbers are written out at once, which keeps them in the cache."""


class Operator:
    """(coordinates, rows). Stands for ``matrix − centre[:, None]``, which is never formed.

    ``centre`` has one more entry than ``matrix`` has rows if the last coordinate is the intercept. That entry is −1.
    """

    __array_ufunc__ = None  # so that ``array @ operator`` comes here

    def __init__(self, matrix: Any, centre: np.ndarray) -> None:
        self.matrix, self.centre, self.shape = matrix, centre, (len(centre), matrix.shape[1])
        self._stored, self._dense, self._by_rows = matrix.shape[0], isinstance(matrix, np.ndarray), matrix.T

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, chosen: np.ndarray) -> "Operator":
        """The coordinates in a mask."""
        return self if chosen.all() else Operator(self.matrix[chosen[: self._stored]], self.centre[chosen])

    def __matmul__(self, forces: Any) -> np.ndarray:
        forces = np.asarray(forces, np.float64)
        product = np.multiply.outer(-self.centre, forces.sum(axis=0))
        product[: self._stored] += self.matrix @ forces
        return product

    def __rmatmul__(self, theta: Any) -> np.ndarray:
        theta = np.asarray(theta, np.float64).T
        product = self._by_rows @ theta[: self._stored]
        product -= self.centre @ theta
        return product.T

    @property
    def T(self) -> "_Transposed":
        return _Transposed(self)

    def centred(self, weights: np.ndarray) -> "Operator":
        """With the weighted means taken off the columns, for an operator whose last coordinate is the intercept."""
        return Operator(self.matrix, np.append(self.matrix @ (weights / weights.sum()), -1))

    def rows(self, index: Any) -> np.ndarray:
        """(rows, coordinates). A few rows, written out."""
        part = self.matrix[:, index].T
        found, stored = np.empty((part.shape[0], len(self))), self._stored
        np.subtract(part if self._dense else part.toarray(), self.centre[:stored], out=found[:, :stored])
        found[:, stored:] = 1
        return found

    def squares(self, weights: Any) -> np.ndarray:
        """Each column's weighted sum of squares."""
        weights = np.asarray(weights, np.float64)
        if self._dense:
            return np.sum([weights[block] @ self.rows(block) ** 2 for block in self._blocks(len(self))], axis=0)
        squares = self.centre * (-2 * (self @ weights) - self.centre * weights.sum())
        squares[: self._stored] += self.matrix.power(2) @ weights
        return squares

    def gram(self, d: np.ndarray) -> np.ndarray:
        """``design · diag(d) · designᵀ``."""
        if self._dense:
            gram = np.zeros((len(self), len(self)))
            for block in self._blocks(len(self)):
                part = self.rows(block)
                part *= np.sqrt(abs(d[block, None]))
                concave = part[d[block] < 0]
                gram += part.T @ part - 2 * concave.T @ concave
            return gram
        cross = np.outer(self.centre, self @ d + self.centre * (d.sum() / 2))
        gram = -cross - cross.T
        gram[: self._stored, : self._stored] += (self.matrix.multiply(d).tocsr() @ self.matrix.T).toarray()
        return gram

    def kernel(self, weights: np.ndarray) -> np.ndarray:
        """``designᵀ · diag(weights) · design``."""
        stored, pulled = weights[: self._stored], weights * self.centre
        cross = pulled @ self + pulled @ self.centre / 2
        inner = (self.matrix.T * stored) @ self.matrix
        return (inner if self._dense else inner.toarray()) - cross - cross[:, None]

    def norms(self, root: np.ndarray) -> np.ndarray:
        """For each row ``x``, the squared length of ``root @ x``."""
        source = self.matrix if self._dense else self.matrix.tocsc()
        columns, norms = np.ascontiguousarray(root.T), np.empty(self.shape[1])
        for block in self._blocks(len(self)):
            white = columns.T @ Operator(source[:, block], self.centre)
            norms[block] = np.einsum("ji,ji->i", white, white)
        return norms

    def _blocks(self, width: int) -> Iterator[slice]:
        size = max(_BLOCK // max(width, 1), 1 + min(width, 512))
        return (slice(start, start + size) for start in range(0, self.shape[1], size))


class _Transposed:
    __array_ufunc__ = None

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def __rmatmul__(self, forces: Any) -> np.ndarray:
        return (self.operator @ np.asarray(forces).T).T


def as_operator(X: Any, weights: np.ndarray, intercept: bool) -> tuple[Operator, np.ndarray]:
    """The design for an array or a canonical CSC matrix, and what was taken off the columns before its ``centre``."""
    matrix, shift = X.T, np.zeros(X.shape[1])
    if not intercept:
        return Operator(matrix, shift), shift
    if not isinstance(X, np.ndarray):
        # Centring by a correction loses digits if a column is far from 0. Such a column is full, so can be moved.
        counted = weights > 0
        full = np.flatnonzero(np.diff(matrix.indptr) > counted.sum() / 2)
        for column in full:
            shift[column] = np.median(matrix[[column]].toarray()[0, counted])
        if shift.any():
            matrix = matrix - scipy.sparse.csr_array(shift[:, None]) @ scipy.sparse.csr_array(np.ones((1, X.shape[0])))
    return Operator(matrix, shift).centred(weights), shift

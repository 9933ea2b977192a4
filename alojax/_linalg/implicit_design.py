"""A design that is centred only within products: a SciPy sparse matrix, or an array too large to copy. Host only."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import scipy  # its sparse, which is slow to import, loads on first use

from .._backend.arrays import Array, Index
from .._backend.memory import CHUNK_NUMBERS
from .._backend.tree import memoized
from .._inputs.sizes import is_better_dense
from .design import DenseDesign, Design, is_all

_FULL, _FEW = 1 / 16, 100
"""In a Gram matrix, a row is treated as dense if its nonzeros exceed both this share and this count."""


class ImplicitDesign(Design):
    """The design ``(matrix − centre[:, None])ᵀ``, which is never formed.

    The intercept's column has ``centre = −1``. Its row of a sparse ``matrix`` is empty, and a dense ``matrix`` omits
    it.
    """

    matrix: Any
    centre: np.ndarray

    @property
    def rows(self) -> int:
        return self.matrix.shape[1]

    @property
    def size(self) -> int:
        return len(self.centre)

    @property
    def entries(self) -> int:
        return self.matrix.size

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.matrix, np.ndarray)

    def times(self, theta: Array) -> Array:
        flat = np.reshape(theta, (math.prod(theta.shape[:-1]), self.size))
        product = self._by_rows() @ flat[:, : self.matrix.shape[0]].T
        product -= flat @ self.centre
        return product.T.reshape(*theta.shape[:-1], self.rows)

    def transposed_times(self, vector: Array) -> Array:
        flat = np.reshape(vector, (math.prod(vector.shape[:-1]), self.rows))
        product = np.outer(-self.centre, flat.sum(axis=1))
        product[: self.matrix.shape[0]] += self.matrix @ flat.T
        return product.T.reshape(*vector.shape[:-1], self.size)

    def columns(self, index: Array, used: Array | None = None) -> Design:
        if self.is_sparse:
            chosen = ImplicitDesign(self.matrix[index], self.centre[index])
            return DenseDesign(chosen.written_out()) if is_better_dense(chosen.matrix) else chosen
        stored = index < len(self.matrix)
        values = self.matrix[np.where(stored, index, 0)]
        values[~stored] = 0
        values -= self.centre[index, None]
        return DenseDesign(values)

    def some_rows(self, index: Index) -> Design:
        if is_all(index):
            return self
        chosen = ImplicitDesign(self._indexed_by_rows()[index].T, self.centre)
        return chosen if self.is_sparse else DenseDesign(chosen.written_out())

    def written_out(self) -> Array:
        values = np.empty((self.size, self.rows), order="F")
        stored = self.matrix.shape[0]
        np.subtract(
            self.matrix.toarray() if self.is_sparse else self.matrix, self.centre[:stored, None], values[:stored]
        )
        values[stored:] = 1
        return values

    def squares(self, weights: Array) -> Array:
        if not self.is_sparse:
            return np.sum([block.squares(weights[..., rows]) for rows, block in self._blocks()], axis=0)
        means = 2 * self.transposed_times(weights) + self.centre * weights.sum(axis=-1, keepdims=True)
        return np.maximum((self._squared() @ weights.T).T - self.centre * means, 0)

    def row_squares(self, weights: Array) -> Array:
        if not self.is_sparse:
            return np.concatenate([block.row_squares(weights) for _, block in self._blocks()], axis=-1)
        weighted = weights * self.centre
        return np.maximum(weights @ self._squared() - 2 * self.times(weighted) - (weighted @ self.centre)[..., None], 0)

    def gram(self, weights: Array) -> Array:
        if not self.is_sparse:
            return sum((block.gram(weights[rows]) for rows, block in self._blocks()), np.zeros((self.size,) * 2))
        cross = self.transposed_times(weights) + self.centre * (weights.sum() / 2)
        return _centred_gram(self._indexed_by_rows(), weights, self.centre, cross)

    def row_gram(self, weights: Array) -> Array:
        if not self.is_sparse:
            return DenseDesign(self.written_out()).row_gram(weights)
        weighted = weights * self.centre
        cross = self.times(weighted) + weighted @ self.centre / 2
        return _centred_gram(self._by_columns(), weights, np.ones(self.rows), cross)

    def recentred(self, weights: Array) -> tuple[Design, Array]:
        means = np.zeros(self.size)
        means[: self.matrix.shape[0]] = self.matrix @ (weights / weights.sum())
        if self.is_sparse:
            # A column that is constant on the rows of positive weight must centre to exactly 0 there.
            full = np.flatnonzero(np.diff(self._by_columns().indptr) >= np.count_nonzero(weights > 0))
            counted = self._by_columns()[full][:, weights > 0].toarray()
            means[full] = np.where(counted.min(axis=1) == counted.max(axis=1), counted[:, 0], means[full])
        means[-1] = -1
        return ImplicitDesign(self.matrix, means), (means - self.centre)[:-1]

    def entries_above(self, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not self.is_sparse:
            found = [(rows.start, block.entries_above(limits)) for rows, block in self._blocks()]
            rows, columns, values = zip(*((first + rows, *rest) for first, (rows, *rest) in found), strict=True)
            return np.concatenate(rows), np.concatenate(columns), np.concatenate(values)
        stored = self.matrix.tocoo()
        centred = stored.data - self.centre[stored.row]
        large = abs(centred) > limits[stored.row]
        return stored.col[large], stored.row[large], centred[large]

    @memoized
    def in_float32(self) -> Self:
        if not self.is_sparse:
            return self
        return self.replace(matrix=self.matrix.astype(np.float32), centre=self.centre.astype(np.float32))

    @memoized
    def _by_rows(self) -> Any:
        return self.matrix.T

    @memoized
    def _by_columns(self) -> Any:
        return self.matrix.tocsr()

    @memoized
    def _indexed_by_rows(self) -> Any:
        return self.matrix.T.tocsr() if self.is_sparse else self.matrix.T

    @memoized
    def _squared(self) -> Any:
        matrix = self._by_columns()  # share its indices, which SciPy's power would copy
        return scipy.sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)

    def _blocks(self) -> Iterator[tuple[slice, Design]]:
        width = max(CHUNK_NUMBERS // 8 // self.size, self.size)
        return ((rows := slice(start, start + width), self.some_rows(rows)) for start in range(0, self.rows, width))


def _centred_gram(matrix: Any, weights: Array, left: Array, right: Array) -> np.ndarray:
    """``matrixᵀ·diag(weights)·matrix − left·rightᵀ − right·leftᵀ`` for a CSR matrix, in bands to spare memory."""
    side, counts = matrix.shape[1], np.diff(matrix.indptr)
    is_full = counts > max(side * _FULL, _FEW)
    thin, full = (np.flatnonzero((weights != 0) & chosen) for chosen in (~is_full, is_full))
    found, width = np.zeros((side, side)), max(CHUNK_NUMBERS // max(side, 1), 1)
    bands = [slice(start, start + width) for start in range(0, side, width)]

    part = matrix[thin]
    weighted = part.T.multiply(weights[thin].astype(found.dtype)).tocsr()
    for band in bands:
        (weighted[band] @ part).toarray(out=found[band])
    for start in range(0, len(full), width):
        block = matrix[index := full[start : start + width]].toarray()
        for band in bands:
            product = (block[:, band].T * weights[index]) @ block[:, : band.stop]
            found[band, : band.stop] += product
            found[: band.start, band] += product[:, : band.start].T
    for band in bands:
        found[band] -= np.outer(left[band], right)
        found[band] -= np.outer(right[band], left)
    return found


def implicit_design(X: Any, weights: Array, intercept: bool) -> tuple[Design, Array | None]:
    """The design of an array or a canonical CSC matrix, and the means that were subtracted if there is an intercept."""
    (rows, columns), matrix = X.shape, X.T
    if not intercept:
        return ImplicitDesign(matrix, np.zeros(columns)), None
    shift = np.zeros(columns)
    if not isinstance(X, np.ndarray):
        # Implicit centring loses digits if a column is far from 0. Such a column is mostly nonzero, so shift it
        # explicitly.
        counted = weights > 0
        for column in np.flatnonzero(np.diff(matrix.indptr) > counted.sum() / 2):
            shift[column] = np.median(matrix[[column]].toarray()[0, counted])
        if shift.any():
            matrix = matrix - scipy.sparse.csr_array(shift[:, None]) @ scipy.sparse.csr_array(np.ones((1, rows)))
        matrix = scipy.sparse.vstack([matrix, scipy.sparse.csr_array((1, rows))], format="csr")
    design, means = ImplicitDesign(matrix, np.append(np.zeros(columns), -1)).recentred(weights)
    return design, shift + means

"""The design matrix that solvers use: X with centred columns and a last column of ones, if there is an intercept."""

import abc
import math
from typing import Any, Self

import numpy as np

from .._backend.arrays import Array, Index, overwrite, put, stop_gradient, total, where_true, xp
from .._backend.choice import on_host
from .._backend.control import if_needed, in_chunks
from .._backend.lapack import gram
from .._backend.memory import CHUNK_NUMBERS
from .._backend.sharding import row_of
from .._backend.tree import Tree, memoized

_FEW_VECTORS = 4
_BAND = 96
"""Products with fewer vectors than this run below the BLAS's full speed."""


class Design(Tree, abc.ABC):
    """A matrix of ``rows`` rows and ``size`` columns. Vectors may have leading axes."""

    @property
    @abc.abstractmethod
    def rows(self) -> int: ...

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    def entries(self) -> int:
        """The number of stored entries."""
        return self.rows * self.size

    @property
    def is_sparse(self) -> bool:
        """Whether only its nonzeros are stored."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether it is held as one array, on the host or on a device, so that a copy of its size is affordable."""
        return False

    @property
    def fits_on_host(self) -> bool:
        """Whether `written_out` is affordable, as the solvers that run only on the CPU require."""
        return self.is_dense

    @abc.abstractmethod
    def times(self, theta: Array) -> Array:
        """``X·theta``."""

    @abc.abstractmethod
    def transposed_times(self, vector: Array) -> Array:
        """``Xᵀ·vector``."""

    @abc.abstractmethod
    def columns(self, index: Array, used: Array | None = None) -> "Design":
        """The columns at ``index``. In JAX, those not ``used`` are padding and are set to 0."""

    @abc.abstractmethod
    def some_rows(self, index: Index) -> "Design": ...

    @abc.abstractmethod
    def written_out(self) -> Array:
        """(size, rows). The transpose, as an array."""

    @abc.abstractmethod
    def squares(self, weights: Array) -> Array:
        """``Σᵢ weightsᵢ·Xᵢⱼ²`` for each column j."""

    @abc.abstractmethod
    def row_squares(self, weights: Array) -> Array:
        """``Σⱼ weightsⱼ·Xᵢⱼ²`` for each row i."""

    @abc.abstractmethod
    def gram(self, weights: Array) -> Array:
        """``Xᵀ·diag(weights)·X``."""

    @abc.abstractmethod
    def row_gram(self, weights: Array) -> Array:
        """``X·diag(weights)·Xᵀ``."""

    @abc.abstractmethod
    def recentred(self, weights: Array) -> tuple["Design", Array]:
        """For a design with an intercept: the design centred with other weights, and the means that were subtracted."""

    @abc.abstractmethod
    def entries_above(self, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the host: the rows, columns and values of the entries with ``|Xᵢⱼ| > limitsⱼ``."""

    @property
    def held(self) -> Array:
        """`written_out`, but left on any device that holds it, for a `program` to read."""
        return self.written_out()

    def in_basis(self, basis: Array) -> "Design":
        """``X·basisᵀ``: the design whose columns are the images of the rows of ``basis``."""
        return DenseDesign(self.times(basis))

    def row_norms(self, basis: Array) -> Array:
        """On the host: ``‖basis·xᵢ‖²`` for each row. If the basis is a root of G, that is ``xᵢᵀGxᵢ``."""

        def of_rows(rows: slice) -> Array:
            images = self.some_rows(rows).times(basis)
            return xp.einsum("ji,ji->i", images, images)

        return in_chunks(of_rows, self.rows, max(CHUNK_NUMBERS // max(self.size, 1), self.size))  # type: ignore[arg-type]

    def squared(self) -> "Design":
        """The design with each entry squared."""
        return DenseDesign(self.written_out() ** 2)

    def beside(self, values: Array) -> "Design":
        """A design whose transpose is ``values``, on the same device as this one."""
        return DenseDesign(values)

    def outlier_limits(self) -> Array:
        """For each column, the size above which an entry is 5 standard deviations and 1/20 of the sum of squares."""
        return self.lengths() * max(25 / self.rows, 1 / 20) ** 0.5

    @memoized
    def outliers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the host: the `entries_above` the `outlier_limits`."""
        return self.entries_above(np.asarray(self.outlier_limits()))

    def whole_gram(self, weights: Array) -> Array:
        """On the host: `gram`, cached for the last weights, which a quadratic loss never changes. Do not modify it."""
        known = vars(self).get("_whole_gram")
        if known is None or not np.array_equal(known[0], weights):
            known = vars(self)["_whole_gram"] = (weights, self.gram(weights))
        return known[1]

    def in_float32(self) -> Self:
        """A float32 copy for products that need few digits, or the design itself if a copy would not be faster."""
        return self

    @memoized
    def lengths(self) -> Array:
        """The Euclidean norm of each column."""
        return xp.sqrt(xp.maximum(self.squares(xp.ones(self.rows)), 0))


class DenseDesign(Design):
    """``values`` is (size, rows). In JAX its rows may be sharded."""

    values: Array
    is_dense = True

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    @property
    def size(self) -> int:
        return len(self.values)

    def times(self, theta: Array) -> Array:
        return _product(theta, self.values)

    def transposed_times(self, vector: Array) -> Array:
        if vector.ndim == 1 and not on_host():
            return self.values @ vector  # XLA takes twenty times as long to compile a product with the transpose
        return _product(vector, self.values.T)

    def columns(self, index: Array, used: Array | None = None) -> Design:
        chosen = self.values[index]
        return DenseDesign(chosen if used is None else if_needed(~used, lambda: chosen * used[:, None], lambda: chosen))

    def some_rows(self, index: Index) -> Design:
        return self if is_all(index) else DenseDesign(self.values[:, index])

    def written_out(self) -> Array:
        return self.values

    def squares(self, weights: Array) -> Array:
        if weights.ndim > 1 and math.prod(weights.shape[:-1]) > _FEW_VECTORS:
            return _product(weights, (self.values**2).T)
        # Neither form makes a squared copy of the design.
        if on_host():
            return np.einsum("ji,ji,...i->...j", self.values, self.values, weights)
        return xp.sum(self.values**2 * weights[..., None, :], axis=-1)

    def row_squares(self, weights: Array) -> Array:
        if weights.ndim > 1:
            return _product(weights, self.values**2)
        return xp.einsum("ji,ji,j->i", self.values, self.values, weights)

    def row_norms(self, basis: Array) -> Array:
        """Skips the zero blocks of a lower triangular ``basis``, which saves 40% of the work."""
        bands = np.array_split(basis, max(len(basis) // _BAND, 1))
        if len(bands) == 1 or bands[0][:, -1].any():
            return super().row_norms(basis)
        norms = np.zeros(self.rows, basis.dtype)
        for band in bands:
            width = np.flatnonzero(band.any(axis=0)).max(initial=0) + 1
            norms += Design.row_norms(DenseDesign(self.values[:width]), band[:, :width])
        return norms

    def gram(self, weights: Array) -> Array:
        return gram(self.values, weights).astype(weights.dtype, copy=False)

    def row_gram(self, weights: Array) -> Array:
        return gram(self.values.T, weights)

    def recentred(self, weights: Array) -> tuple[Design, Array]:
        return centred(self.values[:-1].T, weights)

    def entries_above(self, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = np.asarray(self.values)
        some = np.flatnonzero(np.maximum(values.max(axis=1), -values.min(axis=1)) > limits)
        places, rows = np.nonzero(abs(values[some]) > limits[some, None])
        return rows, some[places], values[some[places], rows]

    @memoized
    def in_float32(self) -> Self:
        return self.replace(values=self.values.astype(np.float32))


def centred(X: Array, weights: Array, by_columns: bool = False) -> tuple[DenseDesign, Array]:
    """The design of X's centred columns and a column of ones, and the weighted means that were subtracted.

    On the host it has X's memory layout, or is contiguous by columns if ``by_columns``.
    """
    return centred_by(X, weights / total(weights), xp.argmax(weights), by_columns)


def centred_by(X: Array, shares: Array, row: Any, by_columns: bool = False) -> tuple[DenseDesign, Array]:
    """`centred`, for weights ``shares`` that sum to 1. ``row`` is the index of a row of positive weight."""
    # Subtracting a row of positive weight first makes a constant column exactly 0, with no rounding error to fit.
    anchor = stop_gradient(row_of(X, row))
    if on_host():
        in_order = by_columns or X.strides[0] < X.strides[1]  # type: ignore[union-attr]
        values: np.ndarray = np.zeros((X.shape[1] + 1, len(X)), order="C" if in_order else "F")
        np.subtract(np.asarray(X), anchor, out=values[:-1].T)
    else:
        values = xp.pad((X - anchor).T, ((0, 1), (0, 0)))
    means = values @ shares
    values -= put(means, -1, -1)[:, None]
    if len(values) >= len(X):
        # Centre wide data twice, or the means' rounding error would add a spurious direction to the row space.
        left = overwrite(values @ shares, -1, 0)
        values -= left[:, None]
        means = means + left
    return DenseDesign(values), anchor + means[:-1]


def is_all(index: Index) -> bool:
    return isinstance(index, slice) and index == slice(None)


def with_weight(design: Design, weights: Array) -> tuple[Design, Index]:
    """The columns whose weight is not 0, and their indices. In JAX all columns are kept."""
    index = where_true(weights != 0)
    return (
        (design, slice(None))
        if isinstance(index, slice) or len(index) == design.size
        else (design.columns(index), index)
    )


def _product(vectors: Array, matrix: Array) -> Array:
    """``vectors @ matrix`` as one matrix product, computed in the matrix's precision."""
    flat = vectors if vectors.ndim <= 2 else vectors.reshape(math.prod(vectors.shape[:-1]), len(matrix))
    found = flat.astype(matrix.dtype, copy=False) @ matrix
    return found.astype(vectors.dtype, copy=False).reshape(*vectors.shape[:-1], matrix.shape[1])

"""A dense design that stays on an accelerator. Its methods take and return NumPy arrays, as any design's do.

Each method is one small program. Arguments are padded with zeros to a few sizes, so that few programs are compiled.
"""

import math
from collections.abc import Callable
from typing import Any, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .._backend.arrays import Array, Index
from .._backend.choice import accelerator
from .._backend.compilation import fetch, fetch_leading, in_pieces, placed, program
from .._backend.control import in_chunks
from .._backend.precision import as_floats
from .._backend.sharding import is_sharded
from .._backend.tree import memoized
from .design import DenseDesign, Design, centred, centred_by, is_all

R = TypeVar("R")

_WIDER = 16
"""A device takes chunks so many times as large as those that suit the host's caches."""
_VECTORS = (1, 32, 512)
"""Products take so many vectors at once."""
_FEWEST_COLUMNS, _ROWS = 128, 256
"""Some columns are padded to the first times a power of 4. Rows are fetched so many at a time."""


class DeviceDesign(Design):
    """The rows ``index`` of ``values``, which is (columns, rows) and may be sharded by rows. None stands for all."""

    values: Array
    index: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    @property
    def size(self) -> int:
        return len(self.values if self.index is None else self.index)

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def fits_on_host(self) -> bool:
        return not is_sharded(self.values)

    @property
    def held(self) -> Array:
        assert self.index is None
        return self.values

    def times(self, theta: Array) -> Array:
        return self._by_vectors(_times, self._scattered(theta))

    def transposed_times(self, vector: Array) -> Array:
        return self._by_vectors(_transposed_times, vector)[..., self._own]

    def columns(self, index: Array, used: Array | None = None) -> Design:
        return DeviceDesign(self.values, self._all[index])

    def some_rows(self, index: Index) -> Design:
        if is_all(index):
            return self
        rows = np.arange(self.rows)[index]
        parts = (fetch(_rows(self.values, np.resize(part, _ROWS)))[:, : len(part)] for part in _cut(rows, _ROWS))
        return DenseDesign(as_floats(np.hstack([np.zeros((self.size, 0)), *(part[self._own] for part in parts)])))

    def written_out(self) -> Array:
        return as_floats(fetch(self.values)) if self.index is None else self.times(np.eye(self.size))

    def squares(self, weights: Array) -> Array:
        return self._by_vectors(_squares, weights)[..., self._own]

    def row_squares(self, weights: Array) -> Array:
        return self._by_vectors(_row_squares, self._scattered(weights))

    def gram(self, weights: Array) -> Array:
        pieces = _gram(self.values, self._padded_index, weights, _shared_mesh())
        return np.array(fetch_leading(pieces, self.size)[:, : self.size], weights.dtype)

    def row_gram(self, weights: Array) -> Array:
        return np.array(fetch(_row_gram(self.values, self._scattered(weights))), weights.dtype)

    def in_basis(self, basis: Array) -> Design:
        values = _in_basis(self.values, self._padded_basis(basis))
        return DeviceDesign(values, None if len(values) == len(basis) else np.arange(len(basis)))

    def row_norms(self, basis: Array) -> Array:
        index = self._padded_index
        padded = np.zeros((self._padded(len(basis)), self.size if index is None else len(index)), self.values.dtype)
        padded[: len(basis), : self.size] = basis
        return np.array(fetch(_row_norms(self.values, index, padded, _shared_mesh())), basis.dtype)

    def row_images(self, basis: Array) -> Callable[[Index], Array]:
        """From some rows to their products with a basis of shape (directions, outputs, size), left on the device.

        They are (rows, outputs, directions), with the directions padded by zeros.
        """
        held = placed(self._padded_basis(basis))
        return lambda rows: _row_images(self.values, held, np.arange(self.rows)[rows])

    def squared(self) -> Design:
        return self.replace(values=_squared(self.values))

    def beside(self, values: Array) -> Design:
        return DeviceDesign(placed(values))

    def recentred(self, weights: Array) -> tuple[Design, Array]:
        assert self.index is None
        values, means = _recentred(self.values, weights)
        return DeviceDesign(values), fetch(means)

    def entries_above(self, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Few columns have such an entry, and each is fetched whole.
        some = np.flatnonzero(fetch(_extents(self.values))[self._own] > limits)
        found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for part in _cut(some, _VECTORS[1]):
            rows, places, values = DenseDesign(self.columns(part).written_out()).entries_above(limits[part])
            found.append((rows, part[places], values))
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        return rows, columns, values

    @memoized
    def in_float32(self) -> Self:
        # The columns of an active set change at every step, and a copy of all the others would cost more than it saves.
        return self if self.index is not None else self.replace(values=_in_float32(self.values))

    @property
    def _own(self) -> Index:
        return slice(None) if self.index is None else self.index

    @property
    def _all(self) -> np.ndarray:
        return np.arange(self.size) if self.index is None else self.index

    @property
    def _padded_index(self) -> np.ndarray | None:
        return None if self.index is None else np.resize(self.index if self.size else 0, self._padded(self.size))

    def _scattered(self, vectors: Array) -> np.ndarray:
        """With zeros for the columns that are not this design's."""
        if self.index is None:
            return np.asarray(vectors)
        whole = np.zeros((*vectors.shape[:-1], len(self.values)), vectors.dtype)
        whole[..., self.index] = vectors
        return whole

    def _padded(self, count: int) -> int:
        if count > len(self.values):
            return count
        powers = math.ceil(math.log(max(count / _FEWEST_COLUMNS, 1), 4))
        return min(_FEWEST_COLUMNS * 4**powers, len(self.values))

    def _padded_basis(self, basis: Array) -> np.ndarray:
        padded = np.zeros((self._padded(len(basis)), *basis.shape[1:-1], len(self.values)), self.values.dtype)
        padded[: len(basis), ..., self._own] = basis
        return padded

    def _by_vectors(self, product: Callable[[Array, Array], Array], vectors: Array) -> np.ndarray:
        """``product(values, vectors)``, for vectors with any leading axes."""
        flat = np.reshape(vectors, (math.prod(vectors.shape[:-1]), vectors.shape[-1]))
        width = _VECTORS[0] if len(flat) == 1 else _VECTORS[1] if 2 * len(flat) <= _VECTORS[2] else _VECTORS[2]
        found = np.empty((len(flat), self.values.shape[product in (_times, _row_squares)]), vectors.dtype)
        for start in range(0, len(flat), width):
            part = flat[start : start + width].astype(self.values.dtype, copy=False)
            padded = part if len(part) == width else np.pad(part, ((0, width - len(part)), (0, 0)))
            found[start : start + width] = fetch(product(self.values, padded))[: len(part)]
        return found.reshape(*vectors.shape[:-1], found.shape[1])


def device_design(X: jax.Array, weights: Array, intercept: bool) -> tuple[Design, Array | None]:
    """For X on an accelerator, in any dtype: the design, and the means taken off if there is an intercept."""
    values, means = _posed(X, weights / weights.sum(), np.argmax(weights) if intercept else None)
    return DeviceDesign(values), fetch(means)


def part_of(X: Array, index: Index, axis: int) -> np.ndarray:
    """Some rows or columns of a matrix on an accelerator, fetched as floats. The rest stays, unless it is sharded."""
    if is_all(index) or is_sharded(X):
        return as_floats(fetch(X)[(slice(None),) * axis + (index,)])
    index, width = np.arange(X.shape[axis])[index], _VECTORS[1] if axis else _ROWS
    parts = [fetch(_taken(X, np.resize(part, width), axis)) for part in _cut(index, width) or [index]]
    return as_floats(np.concatenate(parts, axis).take(np.arange(len(index)), axis))


def is_indexed_on_device(design: Design) -> TypeGuard[DeviceDesign]:
    """Whether programs can gather its rows. That would bring sharded rows onto every device."""
    return isinstance(design, DeviceDesign) and not is_sharded(design.values)


def in_held_chunks(design: Design, read: Callable[[Index], R], count: int, width: int) -> R:
    """`in_chunks` for a ``read`` that runs programs on a design's rows. Those get one size, and are fetched."""
    if not is_indexed_on_device(design):
        return in_chunks(read, count, width)
    width = min(max(_WIDER * width, 1), count)
    parts = [fetch(read(np.resize(part, width))) for part in _cut(np.arange(count), width)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)


def _cut(index: np.ndarray, width: int) -> list[np.ndarray]:
    return [index[start : start + width] for start in range(0, len(index), width)]


def _shared_mesh() -> Any:
    """That of the call, if each of its devices holds all of X."""
    held = accelerator()
    return held.mesh if held and held.shares > 1 else None


def _by_rows(values: Array, mesh: Any) -> Array:
    """Has each device of a mesh work on its share of the rows."""
    if mesh is None:
        return values
    return jax.lax.with_sharding_constraint(values, NamedSharding(mesh, PartitionSpec(None, mesh.axis_names)))


@program
def _posed(X: Array, shares: Array, row: np.integer | None) -> tuple[Array, Array | None]:
    """As in `centred_by`, or without a ``row`` only transposed."""
    if row is None:
        return X.T.astype(shares.dtype), None
    design, means = centred_by(X.astype(shares.dtype), shares, row)
    return design.values, means


@program
def _recentred(values: Array, weights: Array) -> tuple[Array, Array]:
    design, means = centred(values[:-1].T, weights)
    return design.values, means


@program
def _times(values: Array, thetas: Array) -> Array:
    return thetas @ values


@program
def _transposed_times(values: Array, vectors: Array) -> Array:
    return (values @ vectors.T).T


@program
def _squares(values: Array, weights: Array) -> Array:
    return (values**2 @ weights.T).T


@program
def _row_squares(values: Array, weights: Array) -> Array:
    return weights @ values**2


@program
def _gram(values: Array, index: Array | None, weights: Array, mesh: Any) -> list[Array]:
    columns = _by_rows(values if index is None else values[index], mesh)
    matrix = (columns * weights.astype(values.dtype)) @ columns.T
    return [matrix] if index is None else in_pieces(matrix)


@program
def _row_gram(values: Array, weights: Array) -> Array:
    return (values.T * weights.astype(values.dtype)) @ values


@program
def _in_basis(values: Array, basis: Array) -> Array:
    return basis @ values


@program
def _row_norms(values: Array, index: Array | None, basis: Array, mesh: Any) -> Array:
    return jnp.sum((basis @ _by_rows(values if index is None else values[index], mesh)) ** 2, axis=0)


@program
def _row_images(values: Array, basis: Array, index: Array) -> Array:
    return (basis @ values[:, index]).T


@program
def _rows(values: Array, index: Array) -> Array:
    # Indexing would gather all the rows if they are spread over devices.
    return values @ (jnp.arange(values.shape[1])[:, None] == index) if is_sharded(values) else values[:, index]


@program
def _taken(X: Array, index: Array, axis: int) -> Array:
    return jnp.take(X, index, axis, mode="clip")


@program
def _extents(values: Array) -> Array:
    return jnp.abs(values).max(axis=1)


@program
def _squared(values: Array) -> Array:
    return values**2


@program
def _in_float32(values: Array) -> Array:
    return values.astype(np.float32)

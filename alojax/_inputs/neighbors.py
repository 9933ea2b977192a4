"""Conversion of the argument ``neighbors`` to overlapping `Sets`."""

import dataclasses
from typing import Any

import numpy as np
import scipy  # its sparse, which is slow to import, loads on first use
from jax.core import Tracer

from .._backend.memory import host_memory
from .._data.types import ArrayLike, NeighborsLike, SparseMatrix
from .sets import Sets, from_neighborhoods
from .sizes import is_sparse

_BYTES_EACH = 64
"""The peak memory for each pair of a row and a neighbor."""


@dataclasses.dataclass(frozen=True, eq=False)
class Neighbors:
    """The argument ``neighbors``. It is passed on as ``groups``, since both say which rows are held out together."""

    given: NeighborsLike


def groups_or_neighbors(groups: ArrayLike | Neighbors | None, neighbors: NeighborsLike | None) -> Any:
    """``groups``, or ``neighbors`` wrapped in `Neighbors`, or None. Raises if both are given."""
    if neighbors is None:
        return groups
    if groups is not None:
        raise ValueError(
            "groups cannot go with neighbors. Give neighbors alone, as a matrix that marks all that leaves with a row."
        )
    if isinstance(neighbors, Tracer):
        raise ValueError(
            "neighbors fixes array shapes, so it cannot be traced. Close over it instead of passing it in."
        )
    return Neighbors(neighbors)


def neighborhoods(neighbors: Neighbors, rows: int) -> tuple[Sets, np.ndarray]:
    """A set for each row, and the row of each set."""
    given: Any = neighbors.given
    starts, listed = _in_matrix(given, rows) if is_sparse(given) or np.ndim(given) else _in_window(given, rows)
    if (sizes := np.diff(starts)).max() == rows:
        raise ValueError(
            f"neighbors leaves no rows to train on for row {np.argmax(sizes)}, since all {rows} leave with it. "
            "Give fewer."
        )
    return from_neighborhoods(starts, listed)


def pairs_of(sets: Sets) -> tuple[np.ndarray, np.ndarray]:
    """All pairs (row, member of that row's neighborhood), as two arrays."""
    owners = np.concatenate([np.repeat(bucket[:, 0], bucket.shape[1]) for bucket in sets.members])
    members = np.concatenate([bucket.ravel() for bucket in sets.members])
    return owners[members < sets.count], members[members < sets.count]


def matrix_of(owners: np.ndarray, members: np.ndarray, rows: int) -> SparseMatrix:
    """The sparse boolean matrix that is true at each pair (owner, member)."""
    return scipy.sparse.csr_array((np.ones(len(owners), bool), (owners, members)), (rows, rows))


def in_local_order(sets: Sets) -> np.ndarray:
    """An order of the rows that keeps neighbors close: the better of the given order and reverse Cuthill–McKee."""
    owners, members = pairs_of(sets)
    orders = np.arange(sets.count), scipy.sparse.csgraph.reverse_cuthill_mckee(matrix_of(owners, members, sets.count))
    return min(orders, key=lambda order: np.abs((places := np.argsort(order))[owners] - places[members]).sum())


def _in_window(width: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The neighborhoods of ``width`` rows on each side, as the ``indptr`` and ``indices`` of a CSR matrix."""
    if np.asarray(width).dtype.kind not in "iu" or width < 0:
        raise ValueError(
            f"neighbors is {width!r}, and must be a whole number of rows on each side, or a sparse boolean matrix."
        )
    width, own = min(int(width), rows), np.arange(rows)
    first = np.maximum(own - width, 0)
    sizes = np.minimum(own + width + 1, rows) - first
    _require_room(int(sizes.sum()))
    starts = np.append(0, np.cumsum(sizes))
    return starts, np.arange(starts[-1]) + np.repeat(first - starts[:-1], sizes)


def _in_matrix(matrix: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The neighborhoods that a matrix marks, as CSR ``indptr`` and ``indices``. Every row is its own neighbor."""
    matrix = matrix if is_sparse(matrix) else np.asarray(matrix)
    if matrix.shape != (rows, rows):
        raise ValueError(
            f"neighbors has shape {matrix.shape}, but X has {rows} rows. Give a matrix with a row and a column for "
            "each, or a whole number. For a label per row, use groups."
        )
    if matrix.dtype.kind not in "biuf" or not np.isin((marks := scipy.sparse.csr_array(matrix)).data, (0, 1)).all():
        raise ValueError("neighbors must hold booleans, or 0 and 1. For distances, mark those that are near enough.")
    _require_room(marks.nnz)
    marks = marks.astype(bool) + scipy.sparse.eye_array(rows, dtype=bool, format="csr")
    marks.eliminate_zeros()
    marks.sort_indices()
    return marks.indptr, marks.indices


def _require_room(count: int) -> None:
    if count > 2**20 and _BYTES_EACH * count > (available := host_memory()):
        raise ValueError(
            f"The rows have {count:,} neighbors, which need about {_BYTES_EACH * count / 1e9:,.1f} GB of memory, "
            f"but {available / 1e9:,.1f} GB is available. Give fewer, or give long runs of rows as groups."
        )

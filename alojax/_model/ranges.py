"""Products with the matrix ``A`` whose entry ``Aₖᵢ`` is 1 if place ``k`` lies in row ``i``'s range of places.

The difference of two running sums would give them too, but it cancels where a row outside a place's sum dwarfs those
within it. Nothing here subtracts. Arrays may have leading axes.
"""

import abc
from typing import Any

import numpy as np
import scipy  # its sparse, which is slow to import, loads on first use

from .._backend.arrays import Array, gather, running_max, segment_max, segment_sum, xp
from .._backend.choice import on_host
from .._backend.control import scan
from .._backend.tree import Tree, memoized, static


class Ranges(Tree, abc.ABC):
    """A range for each row. There are as many places as rows."""

    @abc.abstractmethod
    def covering(self, values: Array) -> Array:
        """``A·values``: at each place, the sum over the rows whose range covers it."""

    @abc.abstractmethod
    def totals(self, values: Array) -> Array:
        """``Aᵀ·values``: for each row, the sum over the places in its range."""

    @abc.abstractmethod
    def greatest(self, values: Array) -> Array:
        """`covering` of one vector, with the maximum for the sum."""


class Prefixes(Ranges):
    """Ranges that all begin at the first place, in order of length. They take one running sum.

    Attributes
    ----------
    ends, firsts
        Where each row's range ends, and the first row whose range covers each place. None stands for ranges that each
        end with the row's own place.
    """

    ends: Array | None = None
    firsts: Array | None = None

    def covering(self, values: Array) -> Array:
        later = running_sums(values[..., ::-1])[..., ::-1]
        return later[..., :-1] if self.firsts is None else at(later, self.firsts)

    def totals(self, values: Array) -> Array:
        return xp.cumsum(values, axis=-1) if self.ends is None else at(running_sums(values), self.ends)

    def greatest(self, values: Array) -> Array:
        later = xp.append(running_max(values[::-1])[::-1], -np.inf)
        return later[:-1] if self.firsts is None else later[self.firsts]


class Intervals(Ranges):
    """Any ranges, on a segment tree. Its node ``j`` of level ``l`` stands for the leaves ``[j·2ˡ, (j + 1)·2ˡ)``.

    A range is the disjoint union of at most two nodes of each level, and a leaf lies in one node of each. So
    ``A = P·N``, where ``N`` marks each range's nodes and ``P`` each place's.

    Attributes
    ----------
    leaves
        Each place's leaf, or −1 if no sum is wanted there. Several places may share one.
    low, high
        Each row's range is of the leaves ``[low, high)``.
    depth
        The number of levels, which is that of the bits of the longest range's length.
    """

    leaves: Array
    low: Array
    high: Array
    depth: int = static()

    def covering(self, values: Array) -> Array:
        if on_host():
            by_place, by_range = self._matrices()
            return _product(by_place, by_range.T, values)

        def add(total: Array, level: Array) -> tuple[Array, None]:
            own, left, right = self._nodes(level)
            nodes = segment_sum(values.T, left, len(own)) + segment_sum(values.T, right, len(own))
            return total + gather(nodes, own), None

        return scan(add, xp.zeros_like(values.T), xp.arange(self.depth))[0].T

    def totals(self, values: Array) -> Array:
        if on_host():
            by_place, by_range = self._matrices()
            return _product(by_range, by_place.T, values)

        def add(total: Array, level: Array) -> tuple[Array, None]:
            own, left, right = self._nodes(level)
            nodes = segment_sum(values.T, own, len(own))
            return total + gather(nodes, left) + gather(nodes, right), None

        return scan(add, xp.zeros_like(values.T), xp.arange(self.depth))[0].T

    def greatest(self, values: Array) -> Array:
        def widen(found: Array, level: Array) -> tuple[Array, None]:
            own, left, right = self._nodes(level)
            nodes = xp.maximum(segment_max(values, left, len(own) + 1), segment_max(values, right, len(own) + 1))
            return xp.where(self.leaves < 0, found, xp.maximum(found, nodes[own])), None

        return scan(widen, xp.full_like(values, -np.inf), xp.arange(self.depth))[0]

    def _nodes(self, level: Array | int) -> tuple[Array, Array, Array]:
        """On one level: each place's node, and those at each range's two ends. None is the number of places."""
        low, high, none = -(-self.low >> level), self.high >> level, len(self.leaves)
        left = xp.where((low < high) & (low & 1 == 1), low, none)
        right = xp.where((low < high) & (high & 1 == 1), high - 1, none)
        return xp.where(self.leaves < 0, none, self.leaves >> level), left, right

    @memoized
    def _matrices(self) -> tuple[Any, Any]:
        """``P`` and ``Nᵀ``, with the nodes of all levels numbered in turn."""
        widths = (self.leaves.max(initial=0) >> np.arange(self.depth)) + 1
        firsts = np.cumsum(widths, dtype=np.int32) - widths.astype(np.int32)
        own, left, right = np.stack([self._nodes(level) for level in range(self.depth)], axis=-1)

        def marking(nodes: np.ndarray, firsts: np.ndarray) -> Any:
            used = nodes < len(nodes)
            columns, rows = (nodes + firsts)[used], np.append(0, np.cumsum(used.sum(axis=1)))
            return scipy.sparse.csr_array((np.ones(len(columns)), columns, rows), (len(nodes), widths.sum()))

        return marking(own, firsts), marking(np.hstack([left, right]), np.tile(firsts, 2))


def _product(outer: Any, inner: Any, values: Array) -> Array:
    """Of two sparse matrices with each vector along the last axis."""
    return (outer @ (inner @ values.reshape(-1, values.shape[-1]).T)).T.reshape(values.shape)


def at(values: Array, index: Array) -> Array:
    """``values[..., index]``."""
    return xp.take(values, index, axis=-1, mode="clip")


def running_sums(values: Array) -> Array:
    """The sum before each place, and then the whole."""
    return xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)], axis=-1)

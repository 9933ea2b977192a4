"""Products with the matrix ``A`` that has ``Aₖᵢ = 1`` if position k lies in row i's range of positions, and else 0.

A difference of two cumulative sums would give them too, but cancels if a term outside the range is much larger than
those inside. So nothing here subtracts. Arrays may have leading axes.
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
    """A range of positions for each row. There are as many positions as rows."""

    @abc.abstractmethod
    def covering(self, values: Array) -> Array:
        """``A·values``: at each position, the sum over the rows whose range covers it."""

    @abc.abstractmethod
    def totals(self, values: Array) -> Array:
        """``Aᵀ·values``: for each row, the sum over the positions in its range."""

    @abc.abstractmethod
    def greatest(self, values: Array) -> Array:
        """At each position, the maximum of a vector over the rows whose range covers it."""


class Prefixes(Ranges):
    """Ranges that all begin at position 0, sorted by length. A product is one cumulative sum.

    Attributes
    ----------
    ends, firsts
        The end of each row's range, and the first row whose range covers each position. None if row i's range is
        ``[0, i]``.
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
    """Arbitrary ranges, on a segment tree. Node ``j`` of level ``l`` spans the leaves ``[j·2ˡ, (j + 1)·2ˡ)``.

    A range is the disjoint union of at most two nodes per level, and a leaf lies in one node per level. So ``A = P·N``,
    where ``N`` marks each range's nodes and ``P`` each position's.

    Attributes
    ----------
    leaves
        Each position's leaf, or −1 if no sum is needed there. Several positions may share a leaf.
    low, high
        Each row's range is of the leaves ``[low, high)``.
    depth
        The number of levels: the bit length of the longest range's length.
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
        """On one level: each position's node, and the nodes at each range's ends. ``len(leaves)`` means no node."""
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
    """``outer @ inner @ v`` for each vector v along the last axis."""
    return (outer @ (inner @ values.reshape(-1, values.shape[-1]).T)).T.reshape(values.shape)


def at(values: Array, index: Array) -> Array:
    """``values[..., index]``."""
    return xp.take(values, index, axis=-1, mode="clip")


def running_sums(values: Array) -> Array:
    """The cumulative sums along the last axis, with a leading 0."""
    return xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)], axis=-1)

"""Harrell's concordance in O(n log n), by range counts on a wavelet matrix."""

import numpy as np

from .._backend.arrays import Array, overwrite, xp
from .._backend.control import scan
from .ranges import running_sums
from .risk_sets import Timeline
from .survival_labels import Spells


def concordance_of(spells: Spells, z: Array, weights: Array) -> Array:
    """The weighted share of comparable pairs in which the event has the greater ``z``, with ties counting half.

    An event is comparable with the rows that follow it and its tied events in time order, unless they enter after it.
    """
    line = Timeline.of(spells)
    ranks, weights = xp.searchsorted(xp.sort(z), z)[line.order], xp.asarray(weights)[line.order]
    counts = _counts_from(ranks, weights, line.stop, ranks)
    if line.entries is not None:
        by_entry = xp.argsort(line.entries)
        late = xp.searchsorted(line.entries[by_entry], line.start, side="right")
        counts -= _counts_from(ranks[by_entry], weights[by_entry], late, ranks)
    lower, equal, pairs = counts @ (weights * line.events)
    return xp.where(xp.isnan(z).any(), np.nan, (lower + equal / 2) / pairs)


def _counts_from(ranks: Array, weights: Array, first: Array, own: Array) -> Array:
    """For each query k, the total weight at positions ``≥ first[k]`` of ranks below ``own[k]``, equal to it, and all.

    Each pass stably partitions the entries by one bit of their rank, from the highest. The entries that match a query
    in all bits so far stay in one range ``[low, high)``.
    """
    count = len(ranks)
    places = xp.arange(count)

    def partition(state: tuple[Array, ...], bit: Array) -> tuple[tuple[Array, ...], None]:
        moved_ranks, moved_weights, low, high, lower = state
        zero, own_zero = ((each >> bit) & 1 == 0 for each in (moved_ranks, own))
        zeros = xp.pad(xp.cumsum(zero), (1, 0))

        def moved(place: Array, to_front: Array) -> Array:
            return xp.where(to_front, zeros[place], zeros[-1] + place - zeros[place]).astype(first.dtype)

        lower = lower + ~own_zero * _between(zero * moved_weights, low, high)
        order = overwrite(xp.zeros_like(places), moved(places, zero), places)
        return (moved_ranks[order], moved_weights[order], moved(low, own_zero), moved(high, own_zero), lower), None

    start: tuple[Array, ...] = (ranks, weights, first, xp.full_like(first, count), xp.zeros_like(weights))
    (_, moved_weights, low, high, lower), _ = scan(partition, start, xp.arange(count.bit_length())[::-1])
    return xp.stack([lower, _between(moved_weights, low, high), _between(weights, first, start[3])])


def _between(values: Array, low: Array, high: Array) -> Array:
    sums = running_sums(values)
    return sums[high] - sums[low]

"""Harrell's concordance in O(n log n), by range counts on a wavelet matrix."""

import numpy as np

from .._backend.arrays import Array, overwrite, xp
from .._backend.control import scan
from .risk_sets import RiskSets


def concordance_of(y: Array, z: Array, weights: Array) -> Array:
    """The weighted share of the comparable pairs in which the earlier event has the greater ``z``."""
    sets = RiskSets.of(y)
    ranks, weights = sets.sorted(xp.searchsorted(xp.sort(z), z)), sets.sorted(weights)
    later = _between(weights, sets.stop, xp.full_like(sets.stop, len(z)))
    lower, equal = _counts_from(ranks, weights, sets.stop)
    events = weights * sets.events
    return xp.where(xp.isnan(z).any(), np.nan, events @ (lower + equal / 2) / (events @ later))


def _counts_from(ranks: Array, weights: Array, first: Array) -> tuple[Array, Array]:
    """For each entry, the weight of those from its place ``first`` on whose rank is lower, and whose rank is equal.

    Each pass moves the entries whose next bit is 0 to the front, in order. Those that agree with an entry in all bits
    so far then stay within one range, which is followed.
    """
    count = len(ranks)
    places = xp.arange(count)

    def partition(state: tuple[Array, ...], bit: Array) -> tuple[tuple[Array, ...], None]:
        moved_ranks, moved_weights, low, high, lower = state
        zero, own_zero = ((each >> bit) & 1 == 0 for each in (moved_ranks, ranks))
        zeros = xp.pad(xp.cumsum(zero), (1, 0))

        def moved(place: Array, to_front: Array) -> Array:
            return xp.where(to_front, zeros[place], zeros[-1] + place - zeros[place]).astype(first.dtype)

        lower = lower + ~own_zero * _between(zero * moved_weights, low, high)
        order = overwrite(xp.zeros_like(places), moved(places, zero), places)
        return (moved_ranks[order], moved_weights[order], moved(low, own_zero), moved(high, own_zero), lower), None

    start: tuple[Array, ...] = (ranks, weights, first, xp.full_like(first, count), xp.zeros_like(weights))
    (_, moved_weights, low, high, lower), _ = scan(partition, start, xp.arange(count.bit_length())[::-1])
    return lower, _between(moved_weights, low, high)


def _between(values: Array, low: Array, high: Array) -> Array:
    sums = xp.pad(xp.cumsum(values), (1, 0))
    return sums[high] - sums[low]

"""Sums over the rows at risk at each event, and Cox's partial likelihood.

Rows are sorted by stratum and time, events first. Event k has the denominator ``Rₖ = Σᵢ Aₖᵢ·wᵢ·exp(zᵢ)``, where ``Aₖᵢ``
is 1 if row i is in k's stratum and at risk at k's time. Each row is at risk for a range of consecutive events, so
`Ranges` gives the products with A. Under Efron's (1977) rule, the j-th of m tied events has ``φₖ = j/m`` for j = 0, …,
m − 1, and ``Aₖᵢ = 1 − φₖ`` for the events i tied with it. Arrays may have leading axes.

If weights are counts, a row is n tied *copies* of an event, each with its own φ. They are treated as one event whose
``1 / R`` is the mean of theirs, with one correction to the value and one to the Hessian.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Boolean, overwrite, ratio, segment_max, segment_sum, stop_gradient, xp
from .._backend.choice import on_host
from .._backend.control import if_any, map_in_turn
from .._backend.precision import by_precision, eps
from .._backend.tree import Tree, memoized, static
from .ranges import Intervals, Prefixes, Ranges, at, running_sums
from .survival_labels import Spells

_SAME_TIME, _ROUNDING = 2.0**-26, 2.0**-40
"""Relative tolerances for tied times. The first is that of R's ``coxph``."""
_RAISED, _BERNOULLI = 12, {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}


class Hazards(NamedTuple):
    """The quantities in the partial likelihood, in sorted order.

    Attributes
    ----------
    z, level
        For each event: ``z − level``, and the constant ``level`` that is subtracted in its risk set to avoid overflow.
    relative, scores
        ``exp(z − the row's level)``, and that times the row's weight.
    counted, copies
        1 for an event of positive weight, and its number of copies.
    events, removed, inverses
        For each event: the weight of its ``log R``, its ``φ``, and ``1 / R``.
    logs, scatter
        The mean of ``log R`` over an event's copies, and ``var(1/R) / mean(1/R)²`` over them.
    """

    z: Array
    level: Array
    relative: Array
    scores: Array
    counted: Array
    copies: Array
    events: Array
    removed: Array
    inverses: Array
    logs: Array
    scatter: Array


class Timeline(NamedTuple):
    """The order that sorts rows by stratum and time, events first. The other fields are in that order.

    Attributes
    ----------
    start, stop
        For each position, the range of positions of the events with the same stratum and time.
    strata, entries
        The first position of the row's stratum, and the first at whose time the row is at risk. None if all are 0.
    """

    order: Array
    events: Array
    start: Array
    stop: Array
    strata: Array | None
    entries: Array | None

    @classmethod
    def of(cls, spells: Spells) -> "Timeline":
        stop, event = xp.asarray(spells.stop), xp.asarray(spells.event)
        times = stop if spells.start is None else xp.concatenate([stop, spells.start])
        labels = None if spells.stratum is None else xp.tile(spells.stratum, len(times) // len(stop))
        ranks = _ranks(times, labels, stop.max() - stop.min())
        order = xp.lexsort((-event, ranks[: len(stop)]))
        exits, events = ranks[order], event[order]
        start, end = (xp.searchsorted(exits, exits, side=side) for side in ("left", "right"))
        before = running_sums(events.astype(start.dtype))

        strata = entries = None
        if labels is not None:
            strata = entries = xp.searchsorted(labels[order], labels[order])
        if spells.start is not None:
            # A row whose start ties with its stop is still at risk at its own time.
            entries = xp.minimum(xp.searchsorted(exits, ranks[len(stop) + order], side="right"), start)
        if on_host() and entries is not None and not entries.any():
            entries = None
        return cls(order, events, start, start + before[end] - before[start], strata, entries)

    def ranges(self, tied: bool, own_ties: bool) -> Ranges:
        """The events at which each row is at risk. Without ``own_ties``, an event's range omits its own time."""
        ends = self.stop if own_ties else xp.where(self.events > 0, self.start, self.stop)
        if self.entries is None:
            return Prefixes(ends, self.start if own_ties else self.stop) if tied else Prefixes()
        # The events at one time share a leaf.
        before = running_sums(((self.events > 0) & (self.start == xp.arange(len(ends)))).astype(np.int32))
        before = before.astype(np.int32)
        low, high = before[self.entries], before[ends]
        longest = max(int((high - low).max()), 1) if on_host() else len(ends)
        return Intervals(xp.where(self.events > 0, before[self.start], -1), low, high, longest.bit_length())


def tie_width(times: Array, span: Array) -> Array:
    """The distance within which another time is tied with each of ``times``.

    It is relative to the smaller of the time and the ``span`` of all times, so that large timestamps stay distinct.
    """
    return xp.maximum(_SAME_TIME * xp.minimum(xp.abs(times), span), _ROUNDING * xp.abs(times))


def _ranks(times: Array, strata: Array | None, span: Array) -> Array:
    """Dense ranks by stratum and then by time, which are equal for tied times."""
    order = xp.argsort(times) if strata is None else xp.lexsort((times, strata))
    is_new = xp.diff(times[order], prepend=times[order[:1]]) > tie_width(times[order], span)
    if strata is not None:
        is_new |= xp.diff(strata[order], prepend=strata[order[:1]]) > 0
    return overwrite(xp.zeros_like(order), order, xp.cumsum(is_new, dtype=order.dtype))


class RiskSets(Tree):
    """The rows that are at risk at each event.

    Attributes
    ----------
    order, events, start, stop, strata
        As in `Timeline`.
    places
        Each row's position in that order.
    ranges
        The matrix A. Under Efron's rule it omits the entries between tied events, which are added separately.
    tied
        False if it is known that no two events are tied.
    efron, counts
        Whether ties follow Efron's rule, and whether a weight above 1 then counts tied events.
    """

    order: Array
    places: Array
    events: Array
    start: Array
    stop: Array
    strata: Array
    ranges: Ranges
    tied: bool = static()
    efron: bool = static()
    counts: bool = static()

    @classmethod
    def of(cls, spells: Spells, rule: str = "breslow") -> "RiskSets":
        order, events, start, stop, strata, _ = line = Timeline.of(spells)
        counts = rule == "efron_counts"
        tied = counts or not on_host() or bool((stop - start > 1).any())
        efron, places = tied and rule != "breslow", overwrite(xp.zeros_like(order), order, xp.arange(len(order)))
        strata = xp.zeros_like(start) if strata is None else strata
        return cls(order, places, events, start, stop, strata, line.ranges(tied, not efron), tied, efron, counts)

    def sorted(self, values: Array) -> Array:
        return at(values, self.order)

    def unsorted(self, values: Array) -> Array:
        return at(values, self.places)

    def at_risk(self, values: Array, removed: Array) -> Array:
        """``A·values``, which is valid at the positions of events."""
        whole = self.ranges.covering(values)
        return whole + (1 - removed) * self.tie_sums(self.events * values) if self.efron else whole

    def accumulated(self, values: Array, removed: Array) -> Array:
        """``Aᵀ·values``, for values that are nonzero only at events."""
        whole = self.ranges.totals(values)
        return whole + self.events * self.tie_sums((1 - removed) * values) if self.efron else whole

    def tie_sums(self, values: Array) -> Array:
        """For each row, the sum of ``values`` over the rows with its stratum and time."""
        if on_host():  # up to three times as fast as segment_sum
            firsts, runs = self._runs()
            return at(np.add.reduceat(values, firsts, axis=-1), runs)
        return at(segment_sum(values.T, self.start, len(self.start)).T, self.start)

    @memoized
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first position of each run of tied rows, and the run of each position."""
        return np.unique(self.start, return_inverse=True)

    def tie_means(self, values: Array, copies: Array) -> Array:
        """For each event, the mean of ``values`` over its tied events, weighted by ``copies``. 0 for other rows."""
        if not self.tied:
            return copies * values
        return (copies > 0) * ratio(self.tie_sums(copies * values), self.tie_sums(copies))

    def hazards(self, z: Array, weights: Array) -> Hazards:
        """The `Hazards` at ``z``. A row of weight 0 is in no risk set, and is not counted among ties."""
        z, weights = xp.broadcast_arrays(self.sorted(z), self.sorted(weights))
        of_rows, level = self._levels(stop_gradient(xp.where(weights > 0, z, -np.inf)))
        relative = xp.exp(xp.minimum(z - of_rows, _negligible()))
        scores = weights * relative
        counted, events = self.events * (weights > 0), self.events * weights
        copies = counted * xp.where(weights > 1, weights, 1) if self.counts else counted
        removed = gap = scatter = xp.zeros_like(z)
        if self.efron:
            before = running_sums(copies)
            first, last = at(before, self.start), at(before, self.stop)
            removed = counted * ratio(before[..., :-1] - first, last - first)
            events = copies * self.tie_means(ratio(events, copies), copies) + (1 - counted) * events
            if self.counts:
                removed, gap, scatter = self._over_copies(scores, copies, last - first, last - before[..., 1:])
        inverses = ratio(self.events, self.at_risk(scores, removed))
        logs = gap - xp.log(xp.where(inverses > 0, inverses, 1))
        logs = xp.where((counted > 0) & (inverses == 0), np.nan, logs)  # Its whole risk set has underflowed.
        return Hazards(z - level, level, relative, scores, counted, copies, events, removed, inverses, logs, scatter)

    def _over_copies(self, scores: Array, copies: Array, tied: Array, following: Array) -> tuple[Array, Array, Array]:
        """For each row: the φ whose ``1/R`` is its copies' mean, their mean ``log R`` less that φ's, and ``scatter``.

        There are ``tied`` events at the row's time, of which ``following`` come after its own. In units of their mean
        score, its copies have ``R = later + following + i`` for i = 1, …, n, where ``later`` is due to the other rows.
        """
        counted = copies > 0
        n, tied, following = (
            xp.where(counted, copies, 1),
            xp.where(counted, tied, 1),
            counted * xp.maximum(following, 0),
        )
        others, own = self.ranges.covering(scores), self.tie_sums(counted * scores)
        # Cap `later` to avoid overflow. Tied events with less than √eps of the risk set have a negligible effect.
        later = tied * ratio(others, xp.maximum(own, eps() ** 0.5 * others))
        logs, inverses, squares = _progression_means(later + following, n)
        removed = 1 - (1 / inverses - later) / tied
        return counted * removed, counted * (logs + xp.log(inverses)), counted * (squares / inverses**2 - 1)

    def cumulative(self, found: Hazards) -> Array:
        """The cumulative baseline hazard over the time for which each row is at risk."""
        return self.accumulated(found.events * found.inverses, found.removed)

    def _levels(self, z: Array) -> tuple[Array, Array]:
        """The constants subtracted from ``z`` before ``exp``: for each row, and for each event's risk set.

        Usually both are ``max z``. If the risk sets' maxima have a gap wider than `_negligible`, the levels below it
        are lowered to narrow the gap. Only negligible terms of a risk set are changed by that.
        """
        top = xp.broadcast_to(z.max(axis=-1, keepdims=True), z.shape)

        def stepped(z: Array) -> tuple[Array, Array]:
            tied = segment_max(xp.where(self.events > 0, z, -np.inf), self.start, len(z))[self.start]
            tops = xp.where(self.events > 0, xp.maximum(self.ranges.greatest(z), tied), -np.inf)
            tops = xp.where(tops > -np.inf, tops, xp.where(tops.max() > -np.inf, tops.max(), 0))
            descending = -xp.sort(-tops)
            levels = descending[0] - xp.cumsum(
                xp.maximum(-xp.diff(descending, prepend=descending[:1]) - _negligible(), 0)
            )
            rows, sets = (levels[xp.maximum(xp.searchsorted(-descending, -each, "right") - 1, 0)] for each in (z, tops))
            return xp.where(z > -np.inf, rows, sets), sets

        def for_each() -> tuple[Array, Array]:
            rows, sets = map_in_turn(stepped, z.reshape(-1, z.shape[-1]))
            return rows.reshape(z.shape), sets.reshape(z.shape)

        return if_any((z < top - _negligible()) & (z > -np.inf), for_each, lambda: (top, top))


def has_pairs(spells: Spells, weights: Array) -> Boolean:
    """Whether, among the rows that have weight, some event has another row at risk."""
    counted = weights > 0
    if spells.start is None and spells.stratum is None:
        first_event = xp.where(counted & (spells.event > 0), spells.stop, np.inf).min()
        return xp.sum(counted & (spells.stop >= first_event)) > 1
    line = Timeline.of(spells)
    counted, places = counted[line.order], xp.arange(len(counted))
    entered = xp.cumsum(segment_sum(1 * counted, places * 0 if line.entries is None else line.entries, len(places)))
    return (counted & (line.events > 0) & (entered - running_sums(1 * counted)[line.start] > 1)).any()


def partial_likelihood(spells: Spells, z: Array, weights: Array, rule: str) -> tuple[Array, Array]:
    """Each row's share of minus the log partial likelihood, and the slope in its ``z``, per unit of weight.

    Row i's share is its influence on the total: ``δᵢ·(log Rᵢ − zᵢ) + exp(zᵢ)·Λᵢ``, less the mean of the second term,
    with δ the event indicator and Λ the cumulative hazard. The variance of the shares gives a standard error.
    """
    sets, known = RiskSets.of(spells, rule), xp.isfinite(z)
    found = sets.hazards(xp.where(known, z, 0), weights := weights * known)
    own = sets.tie_means(found.logs, found.copies) + (1 - found.counted) * found.logs - sets.events * found.z
    expected = found.relative * sets.cumulative(found)
    shares = own + expected - (weights @ spells.event / weights.sum(axis=-1))[..., None]
    values, slopes = (xp.where(known, sets.unsorted(each), np.nan) for each in (shares, expected - sets.events))
    return values, slopes


def _progression_means(x: Array, n: Array) -> tuple[Array, Array, Array]:
    """The means of ``log(x + i)``, ``1 / (x + i)`` and ``1 / (x + i)²`` over ``i = 1, …, n``, for any real ``n ≥ 1``.

    The sums are differences of ``log Γ`` and of its derivatives, which cancel for ``x ≫ n``. So both arguments are
    shifted up by the recurrence, to ``p`` and ``q``, and the leading terms of Stirling's series are subtracted in
    closed form.
    """
    low, high = (each[..., None] + xp.arange(1, _RAISED + 1, dtype=x.dtype) for each in (x, x + n))
    p, q = x + _RAISED + 1, x + n + _RAISED + 1
    growth, step, steps = xp.log1p(n / p), n / p / q, n[..., None] / low / high
    logs = (p - 0.5) * growth + n * (xp.log(q) - 1) - xp.log(high / low).sum(axis=-1)
    inverses = growth + step / 2 + steps.sum(axis=-1)
    squares = step * (1 + (1 / p + 1 / q) / 2) + (steps * (1 / low + 1 / high)).sum(axis=-1)
    for order, bernoulli in _BERNOULLI.items():
        at_p, at_q = bernoulli * (1 / p) ** order, bernoulli * (1 / q) ** order
        logs -= (at_p * p - at_q * q) / (order * (order - 1))
        inverses += (at_p - at_q) / order
        squares += at_p / p - at_q / q
    return logs / n, inverses / n, squares / n


def _negligible() -> float:
    """A gap in ``z`` at which the smaller ``exp(z)`` is lost to rounding in a sum with the larger."""
    return by_precision(60.0, 25.0)

"""Sums over the rows that are at risk at each event, and Cox's partial likelihood from them.

Rows are put in order of stratum and time, events first. Event ``k`` has the denominator ``Rₖ = Σᵢ Aₖᵢ·wᵢ·exp(zᵢ)``,
where ``Aₖᵢ`` is 1 if row ``i`` is of its stratum and at risk at its time. So each row is in the risk sets of a range of
consecutive events, and `Ranges` gives the products with ``A``. Under Efron's (1977) rule, the events that tie with
event ``k`` count only ``1 − φₖ``. Arrays may have leading axes.

Where weights are counts, a row stands for ``n`` tied events, each with its own ``φ``. They act as one event whose
``1 / R`` is the mean of theirs, with a correction to the value and one to the Hessian.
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
"""The first is the tolerance of R's ``coxph``."""
_RAISED, _BERNOULLI = 12, {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}


class Hazards(NamedTuple):
    """The parts of the partial likelihood, in order of time.

    Attributes
    ----------
    z, level
        For each event: its prediction less the level of its risk set, and that level. Levels keep exponentials finite.
    relative, scores
        ``exp(z)`` at the row's own level, and that times its weight.
    counted, copies
        1 for an event that has weight, and how many events it stands for.
    events, removed, inverses
        For each event: the weight of its ``log R``, its ``φ``, and ``1 / R``.
    logs, scatter
        Over its copies: the mean of ``log R``, and the variance of ``1 / R`` over its squared mean.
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
    """The order of some rows by stratum and time, events first. The other fields are in that order.

    Attributes
    ----------
    start, stop
        For each place, the range of the events that have its stratum and time.
    strata, entries
        The first place of its stratum, and the first at whose time its row is at risk. None if those are all 0.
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
        """The events at which each row is at risk. Without ``own_ties``, an event's range stops short of its time."""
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
    """The distance within which others tie with each time. It is relative to the time or, if less, the ``span`` of all.

    So timestamps, which are far from 0, stay distinct.
    """
    return xp.maximum(_SAME_TIME * xp.minimum(xp.abs(times), span), _ROUNDING * xp.abs(times))


def _ranks(times: Array, strata: Array | None, span: Array) -> Array:
    """Numbers that rise with the stratum and then with the time, and are equal for ties."""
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
        Each row's place in that order.
    ranges
        Under Efron's rule they leave out an event's own ties, which count only in part.
    tied
        False if no two events are known to have one time.
    efron, counts
        Whether ties follow Efron's rule, and whether a weight above 1 is then so many tied events.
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
        """``A·values``, at the places of events."""
        whole = self.ranges.covering(values)
        return whole + (1 - removed) * self.tie_sums(self.events * values) if self.efron else whole

    def accumulated(self, values: Array, removed: Array) -> Array:
        """``Aᵀ·values``, for values that are 0 but at events."""
        whole = self.ranges.totals(values)
        return whole + self.events * self.tie_sums((1 - removed) * values) if self.efron else whole

    def tie_sums(self, values: Array) -> Array:
        """For each row, the sum over those at its time."""
        if on_host():  # where this is up to three times as quick
            firsts, runs = self._runs()
            return at(np.add.reduceat(values, firsts, axis=-1), runs)
        return at(segment_sum(values.T, self.start, len(self.start)).T, self.start)

    @memoized
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first place of each run of tied rows, and the run of each place."""
        return np.unique(self.start, return_inverse=True)

    def tie_means(self, values: Array, copies: Array) -> Array:
        """For each event that has ``copies``, the mean over all those at its time. For other rows, 0."""
        if not self.tied:
            return copies * values
        return (copies > 0) * ratio(self.tie_sums(copies * values), self.tie_sums(copies))

    def hazards(self, z: Array, weights: Array) -> Hazards:
        """A row of no weight is in no risk set, and does not count among ties."""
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
        """The ``φ`` that gives the mean ``1 / R`` of a row's copies, their mean ``log R`` less its, and `scatter`.

        There are so many ``tied`` events at the row's time, some ``following`` its own. In units of their mean score,
        its copies have ``R = later + following + i`` for ``i = 1, …, n``, where ``later`` is from the other rows.
        """
        counted = copies > 0
        n, tied, following = (
            xp.where(counted, copies, 1),
            xp.where(counted, tied, 1),
            counted * xp.maximum(following, 0),
        )
        others, own = self.ranges.covering(scores), self.tie_sums(counted * scores)
        # Tied events whose share of the risk set is less than √eps change nothing by leaving it, and must not overflow.
        later = tied * ratio(others, xp.maximum(own, eps() ** 0.5 * others))
        logs, inverses, squares = _progression_means(later + following, n)
        removed = 1 - (1 / inverses - later) / tied
        return counted * removed, counted * (logs + xp.log(inverses)), counted * (squares / inverses**2 - 1)

    def cumulative(self, found: Hazards) -> Array:
        """The baseline hazard that each row has met."""
        return self.accumulated(found.events * found.inverses, found.removed)

    def _levels(self, z: Array) -> tuple[Array, Array]:
        """What is taken off each row's ``z``, and off that of each event's risk set. Usually it is the greatest ``z``.

        Where the greatest ``z`` of the risk sets are further apart than `_negligible`, the level steps down with them.
        That changes no ratio within a risk set, but for those that are negligible either way.
        """
        top = xp.broadcast_to(z.max(axis=-1, keepdims=True), z.shape)

        def stepped(z: Array) -> tuple[Array, Array]:
            tied = segment_max(xp.where(self.events > 0, z, -np.inf), self.start, len(z))[self.start]
            tops = xp.where(self.events > 0, xp.maximum(self.ranges.greatest(z), tied), -np.inf)
            tops = xp.where(tops > -np.inf, tops, xp.where(tops.max() > -np.inf, tops.max(), 0))
            ladder = -xp.sort(-tops)
            levels = ladder[0] - xp.cumsum(xp.maximum(-xp.diff(ladder, prepend=ladder[:1]) - _negligible(), 0))
            rows, sets = (levels[xp.maximum(xp.searchsorted(-ladder, -each, "right") - 1, 0)] for each in (z, tops))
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
    """Each row's share of minus its logarithm, and its slope in the row's ``z``, both per unit of weight.

    A share is the row's influence on the whole: its own event, and its part in the risk sets of others, less the mean
    of those parts. So the shares scatter as independent terms would, and give a standard error.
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
    raised by the recurrence, to ``p`` and ``q``, and Stirling's leading terms are subtracted in closed form.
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
    """A row whose ``z`` is so far below another's adds nothing to a sum with it."""
    return by_precision(60.0, 25.0)

"""Sums over the rows that are at risk at each event, in one pass, and Cox's partial likelihood from them.

Rows are put in order of time, events first. Event ``k`` has the denominator ``Rₖ = Σᵢ Aₖᵢ·wᵢ·exp(zᵢ)``, where ``Aₖᵢ``
is 1 if row ``i`` is still at risk. Under Efron's (1977) rule, the events that tie with it count only ``1 − φₖ``. The
matrix ``A`` is never formed. Arrays may have leading axes.

Where weights are counts, a row stands for ``n`` tied events, each with its own ``φ``. They act as one event whose
``1 / R`` is the mean of theirs, with a correction to the value and one to the Hessian.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, overwrite, ratio, running_max, segment_sum, stop_gradient, xp
from .._backend.choice import on_host
from .._backend.control import if_needed
from .._backend.precision import by_precision, eps
from .._backend.tree import Tree, static
from .._data.domain import BINARY, NONNEGATIVE, POSITIVE, Domain
from .labels import LabelColumns

_EVENT = dataclasses.replace(
    BINARY, remedy="Check the order of the columns, and code an event as 1 and a censored time as 0."
)
SAME_TIME = 2.0**-26
"""Times within this relative distance are tied. It is the tolerance of R's ``coxph``."""
_RAISED, _BERNOULLI = 12, {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_FROM_THE_START = "Measure it from the start of follow-up."


def survival_columns(times: Domain) -> LabelColumns:
    return LabelColumns(("time", "event"), (dataclasses.replace(times, remedy=_FROM_THE_START), _EVENT))


SURVIVAL, POSITIVE_SURVIVAL = survival_columns(NONNEGATIVE), survival_columns(POSITIVE)


class Hazards(NamedTuple):
    """The parts of the partial likelihood, in order of time.

    Attributes
    ----------
    z, level
        The predictions less a level that keeps their exponentials finite, and that level.
    scores
        ``w·exp(z)``.
    counted, copies
        1 for an event that has weight, and how many events it stands for.
    events, removed, inverses
        For each event: the weight of its ``log R``, its ``φ``, and ``1 / R``.
    logs, scatter
        Over its copies: the mean of ``log R``, and the variance of ``1 / R`` over its squared mean.
    """

    z: Array
    level: Array
    scores: Array
    counted: Array
    copies: Array
    events: Array
    removed: Array
    inverses: Array
    logs: Array
    scatter: Array


class RiskSets(Tree):
    """The order of some (time, event) labels.

    Attributes
    ----------
    order, places
        The rows in order of time, and each row's place in that order.
    events
        In that order.
    start, stop
        For each place, the range of the events that have its time.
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
    tied: bool = static()
    efron: bool = static()
    counts: bool = static()

    @classmethod
    def of(cls, y: Array, rule: str = "breslow") -> "RiskSets":
        by_time = xp.argsort(y[:, 0], stable=True)
        times, events = xp.asarray(y)[by_time].T
        ranks = xp.cumsum(xp.diff(times, prepend=times[:1]) > SAME_TIME * times, dtype=by_time.dtype)
        events_first = xp.lexsort((-events, ranks))
        order, events = by_time[events_first], events[events_first]
        start, end = (xp.searchsorted(ranks, ranks, side=side) for side in ("left", "right"))
        before = _running_sums(events.astype(start.dtype))
        stop = start + before[end] - before[start]
        counts = rule == "efron_counts"
        tied = counts or not on_host() or bool((stop - start > 1).any())
        places = overwrite(xp.zeros_like(order), order, xp.arange(len(order)))
        return cls(order, places, events, start, stop, tied, tied and rule != "breslow", counts)

    def sorted(self, values: Array) -> Array:
        return _at(values, self.order)

    def unsorted(self, values: Array) -> Array:
        return _at(values, self.places)

    def at_risk(self, values: Array, removed: Array) -> Array:
        """``A·values``, at the places of events."""
        later = xp.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
        if not self.efron:
            return _at(later, self.start) if self.tied else later
        later = xp.concatenate([later, xp.zeros_like(later[..., :1])], axis=-1)
        return (1 - removed) * _at(later, self.start) + removed * _at(later, self.stop)

    def accumulated(self, values: Array, removed: Array) -> Array:
        """``Aᵀ·values``, for values that are 0 but at events."""
        if not self.tied:
            return xp.cumsum(values, axis=-1)
        whole = _at(_running_sums(values), self.stop)
        if not self.efron:
            return whole
        missed = _running_sums(removed * values)
        return whole - self.events * (_at(missed, self.stop) - _at(missed, self.start))

    def tie_sums(self, values: Array) -> Array:
        """For each row, the sum over those at its time."""
        return _at(segment_sum(values.T, self.start, len(self.start)).T, self.start)

    def tie_means(self, values: Array, copies: Array) -> Array:
        """For each event that has ``copies``, the mean over all those at its time. For other rows, 0."""
        if not self.tied:
            return copies * values
        return (copies > 0) * ratio(self.tie_sums(copies * values), self.tie_sums(copies))

    def hazards(self, z: Array, weights: Array) -> Hazards:
        """A row of no weight is in no risk set, and does not count among ties."""
        z, weights = xp.broadcast_arrays(self.sorted(z), self.sorted(weights))
        level = stop_gradient(self._levels(xp.where(weights > 0, z, -np.inf)))
        z = z - level
        scores = weights * xp.exp(xp.minimum(z, _negligible()))
        counted, events = self.events * (weights > 0), self.events * weights
        copies = counted * xp.where(weights > 1, weights, 1) if self.counts else counted
        removed = gap = scatter = xp.zeros_like(z)
        if self.efron:
            before = _running_sums(copies)
            first, last = _at(before, self.start), _at(before, self.stop)
            removed = counted * ratio(before[..., :-1] - first, last - first)
            events = copies * self.tie_means(ratio(events, copies), copies) + (1 - counted) * events
            if self.counts:
                removed, gap, scatter = self._over_copies(scores, copies, last - first, last - before[..., 1:])
        inverses = ratio(self.events, self.at_risk(scores, removed))
        logs = gap - xp.log(xp.where(inverses > 0, inverses, 1))
        return Hazards(z, level, scores, counted, copies, events, removed, inverses, logs, scatter)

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
        others, own = self.at_risk(scores, xp.ones_like(scores)), self.tie_sums(counted * scores)
        # Tied events whose share of the risk set is less than √eps change nothing by leaving it, and must not overflow.
        later = tied * ratio(others, xp.maximum(own, eps() ** 0.5 * others))
        logs, inverses, squares = _progression_means(later + following, n)
        removed = 1 - (1 / inverses - later) / tied
        return counted * removed, counted * (logs + xp.log(inverses)), counted * (squares / inverses**2 - 1)

    def cumulative(self, found: Hazards) -> Array:
        """The baseline hazard that each row has met."""
        return self.accumulated(found.events * found.inverses, found.removed)

    def _levels(self, z: Array) -> Array:
        """The greatest ``z``. Once a row has left that dwarfs all later ones, the level follows most of the way down.

        That changes no ratio within a risk set, but for those that are negligible either way.
        """
        top = z.max(axis=-1, keepdims=True)

        def stepped() -> Array:
            tops = _at(running_max(z[..., ::-1].T).T[..., ::-1], self.start)
            drops = xp.where(tops > -np.inf, -xp.diff(tops, axis=-1, prepend=top), 0)
            return top - xp.cumsum(xp.maximum(drops - _negligible(), 0), axis=-1)

        return if_needed((z < top - _negligible()) & (z > -np.inf), stepped, lambda: xp.broadcast_to(top, z.shape))


def partial_likelihood(y: Array, z: Array, weights: Array, rule: str) -> tuple[Array, Array]:
    """Each row's share of minus its logarithm, and its slope in the row's ``z``, both per unit of weight.

    A share is the row's influence on the whole: its own event, and its part in the risk sets of others, less the mean
    of those parts. So the shares scatter as independent terms would, and give a standard error.
    """
    sets, known = RiskSets.of(y, rule), xp.isfinite(z)
    found = sets.hazards(xp.where(known, z, 0), weights := weights * known)
    own = sets.tie_means(found.logs, found.copies) + (1 - found.counted) * found.logs - sets.events * found.z
    expected = xp.exp(xp.minimum(found.z, _negligible())) * sets.cumulative(found)
    shares = own + expected - (weights @ y[:, 1] / weights.sum(axis=-1))[..., None]
    values, slopes = (xp.where(known, sets.unsorted(each), np.nan) for each in (shares, expected - sets.events))
    return values, slopes


def baseline_hazard(y: Array, z: Array, weights: Array) -> Array:
    """(2, rows). The distinct times of events, and Breslow's log cumulative hazard there for a ``z`` of 0.

    The last of them is repeated to fill the shape, so no censored time is kept.
    """
    sets = RiskSets.of(y)
    found = sets.hazards(z, weights)
    counted = found.counted > 0
    logs = running_max(xp.where(counted, xp.log(xp.where(counted, sets.cumulative(found), 1)) - found.level, -np.inf))
    before = _running_sums(counted.astype(sets.start.dtype))
    steps = xp.cumsum(counted & (before[:-1] == before[sets.start]))
    places = xp.searchsorted(steps, xp.minimum(xp.arange(1, len(y) + 1), steps[-1]))
    return xp.stack([sets.sorted(y[:, 0]) * counted, logs])[:, places]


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


def _at(values: Array, index: Array) -> Array:
    return xp.take(values, index, axis=-1, mode="clip")


def _running_sums(values: Array) -> Array:
    """The sum before each place, and then the whole."""
    return xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)], axis=-1)

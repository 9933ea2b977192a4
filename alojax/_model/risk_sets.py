"""Sums over the rows that are at risk at each event, in one pass, and Cox's partial likelihood from them.

Rows are put in order of time, events first. Event ``k`` has the denominator ``Rₖ = Σᵢ Aₖᵢ·wᵢ·exp(zᵢ)``, where ``Aₖᵢ``
is 1 if row ``i`` is still at risk. Under Efron's (1977) rule, the events that tie with it count only ``1 − φₖ``. The
matrix ``A`` is never formed. Arrays may have leading axes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, overwrite, ratio, running_max, segment_sum, stop_gradient, xp
from .._backend.choice import on_host
from .._backend.control import if_needed
from .._backend.precision import by_precision
from .._backend.tree import Tree, static
from .._data.domain import BINARY, NONNEGATIVE, POSITIVE, Domain
from .labels import LabelColumns

_EVENT = dataclasses.replace(
    BINARY, remedy="Check the order of the columns, and code an event as 1 and a censored time as 0."
)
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
    counted
        1 for an event that has weight.
    events, removed, inverses
        For each event: the weight of its ``log R``, its ``φ``, and ``1 / R``.
    """

    z: Array
    level: Array
    scores: Array
    counted: Array
    events: Array
    removed: Array
    inverses: Array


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
    """

    order: Array
    places: Array
    events: Array
    start: Array
    stop: Array
    tied: bool = static()
    efron: bool = static()

    @classmethod
    def of(cls, y: Array, efron: bool = False) -> "RiskSets":
        order = xp.lexsort((-y[:, 1], y[:, 0]))
        times, events = xp.asarray(y)[order].T
        start, end = (xp.searchsorted(times, times, side=side) for side in ("left", "right"))
        before = _running_sums(events.astype(start.dtype))
        stop = start + before[end] - before[start]
        tied = not on_host() or bool((stop - start > 1).any())
        places = overwrite(xp.zeros_like(order), order, xp.arange(len(order)))
        return cls(order, places, events, start, stop, tied, efron and tied)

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

    def tie_means(self, values: Array, counted: Array) -> Array:
        """For each event that is ``counted``, the mean over those at its time. For other rows, 0."""
        if not self.tied:
            return counted * values
        sums, counts = (segment_sum(each.T, self.start, len(self.start)).T for each in (counted * values, counted))
        return counted * _at(ratio(sums, counts), self.start)

    def hazards(self, z: Array, weights: Array) -> Hazards:
        """A row of no weight is in no risk set, and does not count among ties."""
        z, weights = xp.broadcast_arrays(self.sorted(z), self.sorted(weights))
        level = stop_gradient(self._levels(xp.where(weights > 0, z, -np.inf)))
        z = z - level
        scores = weights * xp.exp(xp.minimum(z, _negligible()))
        counted, events, removed = self.events * (weights > 0), self.events * weights, xp.zeros_like(z)
        if self.efron:
            before = _running_sums(counted)
            first = _at(before, self.start)
            removed = counted * ratio(before[..., :-1] - first, _at(before, self.stop) - first)
            events = self.tie_means(events, counted) + (1 - counted) * events
        inverses = ratio(self.events, self.at_risk(scores, removed))
        return Hazards(z, level, scores, counted, events, removed, inverses)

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


def partial_likelihood(y: Array, z: Array, weights: Array, efron: bool) -> tuple[Array, Array]:
    """Each row's share of minus its logarithm, and its slope in the row's ``z``, both per unit of weight.

    A share is the row's influence on the whole: its own event, and its part in the risk sets of others, less the mean
    of those parts. So the shares scatter as independent terms would, and give a standard error.
    """
    sets, known = RiskSets.of(y, efron), xp.isfinite(z)
    found = sets.hazards(xp.where(known, z, 0), weights := weights * known)
    logs = -xp.log(xp.where(found.inverses > 0, found.inverses, 1))
    own = sets.tie_means(logs, found.counted) + (1 - found.counted) * logs - sets.events * found.z
    expected = xp.exp(xp.minimum(found.z, _negligible())) * sets.cumulative(found)
    shares = own + expected - (weights @ y[:, 1] / weights.sum(axis=-1))[..., None]
    values, slopes = (xp.where(known, sets.unsorted(each), np.nan) for each in (shares, expected - sets.events))
    return values, slopes


def baseline_hazard(y: Array, z: Array, weights: Array) -> Array:
    """(2, rows). The times in order, and Breslow's estimate of the log cumulative hazard there, for a ``z`` of 0."""
    sets = RiskSets.of(y)
    found = sets.hazards(z, weights)
    logs = xp.log(xp.where(found.counted > 0, sets.cumulative(found), 1)) - found.level
    return xp.stack([sets.sorted(y[:, 0]), running_max(xp.where(found.counted > 0, logs, -np.inf))])


def _negligible() -> float:
    """A row whose ``z`` is so far below another's adds nothing to a sum with it."""
    return by_precision(60.0, 25.0)


def _at(values: Array, index: Array) -> Array:
    return xp.take(values, index, axis=-1, mode="clip")


def _running_sums(values: Array) -> Array:
    """The sum before each place, and then the whole."""
    return xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)], axis=-1)

"""Cox's partial likelihood as a `Coupling`. The notation is that of `risk_sets`.

Let ``pₖᵢ = Aₖᵢ·wᵢ·exp(zᵢ) / Rₖ``, ``cₖ`` be the weight of event k, and ``μᵢ = Σₖ cₖ·pₖᵢ``. The Hessian in ``z`` is
``diag(μ) − Σₖ cₖ·pₖpₖᵀ``. The likelihood is invariant to adding a constant to ``z``, so a multiple of the squared
weighted mean of ``z`` is added to it. The intercept then centres every fit and refit on its own rows.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from ..._backend.arrays import Array, ratio, segment_max, xp
from ..._backend.compilation import traced_once
from ..._backend.control import if_needed
from ..._backend.precision import by_precision
from ..._linalg.design import Design
from ..._model.loss import LossTerms
from ..._model.ranges import Prefixes
from ..._model.risk_sets import Hazards, RiskSets
from .coupling import Blocks, Coupled, Coupling, CouplingData


class _CoxTerms(NamedTuple):
    """The hazards, and the vector in the added term ``(centring·z)² / 2``."""

    hazards: Hazards
    centring: Array


class PartialLikelihood(Coupling):
    sets: RiskSets
    convex: ClassVar[bool] = True
    centres: ClassVar[bool] = True

    @traced_once
    def terms(self, sample: CouplingData, z: Array) -> LossTerms:
        sets, weights = self.sets, sample.weights
        found, events = sets.hazards(z, weights), weights * sets.unsorted(sets.events)
        values = sets.unsorted(found.events * found.logs - sets.sorted(events) * found.z)
        expected = sets.unsorted(found.scores * sets.cumulative(found))

        shares = xp.broadcast_to(weights / weights.sum(axis=-1, keepdims=True), expected.shape)
        centring = shares * xp.sqrt(events.sum(axis=-1, keepdims=True))
        level, whole = xp.vecdot(centring, z)[..., None], xp.ones(expected.shape[:-1])
        d = Coupled(expected, _CoxTerms(found, centring), whole, whole > 0)
        return LossTerms(values + shares * level**2 / 2, expected - events + centring * level, d)

    def coupled_times(self, parts: _CoxTerms, shift: Array) -> Array:
        sets, found, ordered = self.sets, parts.hazards, self.sets.sorted(shift)
        means = _means(sets, found, ordered)
        coupled = _transposed_means(sets, found, found.events * means)
        if sets.counts:
            # The p of a row's copies differ along τ − p, where τ is the distribution of the scores among the tied
            # events.
            tau = ratio(found.counted * found.scores, sets.tie_sums(found.counted * found.scores))
            along = found.events * found.scatter * (sets.tie_sums(tau * ordered) - means)
            coupled += tau * sets.tie_sums(along) - _transposed_means(sets, found, along)
        return sets.unsorted(coupled) - parts.centring * xp.vecdot(parts.centring, shift)[..., None]

    def blocks(self, sample: CouplingData, z: Array, d: Coupled) -> Blocks:
        sets, found = self.sets, d.parts.hazards
        weights, expected = sets.sorted(sample.weights), sets.sorted(d.diagonal)
        own = found.scores * sets.tie_means((1 - found.removed) * found.inverses, found.copies)
        # Squaring A turns 1 − φ into (1 − φ)² = 1 − φ·(2 − φ).
        squares = sets.accumulated(found.events * found.inverses**2, found.removed * (2 - found.removed))
        others = expected - weights * own
        variance = others - (found.scores**2 * squares - weights * own**2)

        # The curvature in the contrast at others' events is 1 / variance, with variance = Σₖ cₖ·pₖᵢ·(1 − pₖᵢ).
        least = by_precision(1e-10, 1e-5)
        in_others = ratio(variance > least * expected, variance)
        in_own = weights * own * ratio(1 - own > least, 1 - own)
        zeros, unsorted = xp.zeros_like(z), sets.unsorted
        g = xp.stack([zeros, unsorted(others * in_others), -unsorted(weights * sets.events)], axis=-1)
        curvatures = xp.stack([zeros, unsorted(in_others), unsorted(in_own)], axis=-1)[..., None] * xp.eye(3)
        functions = xp.stack([z, zeros, zeros], axis=-1)
        return _ContrastBlocks(functions, g, curvatures, xp.zeros((0, 0)), sets, found, expected, weights * own)


class _ContrastBlocks(Blocks):
    """Blocks in which row i has two functions besides ``zᵢ``, both contrasts with the risk sets' means ``mₖ = pₖ·z``.

    They are ``Σₖ cₖ·pₖᵢ·(zᵢ − mₖ)`` over other rows' events, and ``zᵢ − mₖ`` at its own event. Removing row i from risk
    set k lowers the gradient by ``pₖᵢ / (1 − pₖᵢ)`` times the contrast's gradient, and the Hessian by that times the
    same gradient again. Merging the sum over k into one term of rank one understates this, so the Hessian stays
    semidefinite.

    ``expected`` is ``μ``, and ``own`` is the part of it due to the row's own event. Both are in sorted order.
    """

    sets: RiskSets
    hazards: Hazards
    expected: Array
    own: Array

    def extended(self, shift: Array, own: Array) -> Array:
        sets, found, ordered = self.sets, self.hazards, self.sets.sorted(shift)
        means = _means(sets, found, ordered)
        at_own = found.counted * ordered - sets.tie_means(means, found.copies)
        at_others = self.expected * ordered - _transposed_means(sets, found, found.events * means) - self.own * at_own
        return xp.stack([shift, sets.unsorted(at_others), sets.unsorted(at_own)], axis=-1)

    def collected(self, slopes: Array) -> tuple[Array, Array]:
        sets, found = self.sets, self.hazards
        at_others = sets.sorted(slopes[..., 1])
        at_own = found.counted * sets.sorted(slopes[..., 2]) - self.own * at_others
        shared = sets.tie_means(ratio(at_own, found.copies), found.copies)
        by_means = found.events * _means(sets, found, at_others) + found.copies * shared
        ordered = self.expected * at_others + at_own - _transposed_means(sets, found, by_means)
        return slopes[..., 0] + sets.unsorted(ordered), slopes[..., 0, :0]

    def predictions(self, shift: Array, own: Array) -> Array:
        return self.z[:, 0] + shift

    def held_out(self, moved: Array, design: Design, steps: Callable[[], Array]) -> Array:
        return moved[:, 0]

    def changes(self, shift: Array) -> Array:
        return shift[..., None] * (xp.arange(3) == 0)

    def with_slopes(self, slopes: Array) -> tuple[Blocks, Array]:
        return self, self.changes(slopes)

    def leaving_in(self, labels: Array) -> Blocks:
        """If a whole stratum is held out, exactly its terms of the likelihood go, and no other risk set changes.

        The blocks for single rows would count a small risk set more than once, as they would a matched pair twice.
        """
        sets, counted = self.sets, self.hazards.scores > 0
        if isinstance(sets.ranges, Prefixes):
            return self
        ordered = 1.0 * sets.sorted(labels)
        high, low = (
            segment_max(xp.where(counted, sign * ordered, -np.inf), sets.strata, len(labels)) for sign in (1, -1)
        )
        is_whole = sets.unsorted((high == -low)[sets.strata])[:, None]

        def of_strata() -> Blocks:
            others = self.expected - self.own
            in_others = ratio(others > by_precision(1e-10, 1e-5) * self.expected, others)
            curvatures = sets.unsorted(xp.stack([0 * others, in_others, self.own])).T[..., None] * xp.eye(3)
            g = xp.where(is_whole & (xp.arange(3) == 1), 0, self.g)
            return self.replace(g=g, d=xp.where(is_whole[..., None], curvatures, self.d))

        return if_needed(is_whole, of_strata, lambda: self)


def _means(sets: RiskSets, found: Hazards, values: Array) -> Array:
    """``p·values``: the mean in each event's risk set."""
    return sets.at_risk(found.scores * values, found.removed) * found.inverses


def _transposed_means(sets: RiskSets, found: Hazards, values: Array) -> Array:
    """The transpose of `_means`."""
    return found.scores * sets.accumulated(values * found.inverses, found.removed)

"""Nonlinear conjugate gradients for a softmax under a ridge penalty, for each of a batch, in float32.

With the rows' slopes g and the penalty's Hessian Λ, the move δ from the predictions z to the minimum solves

    Xᵀ(g(z + Xδ) − g(z)) + Λδ = −gradient.

Directions follow Polak and Ribière, and each step's length is that of Newton's method along its direction. This takes
about half the products of a truncated Newton method, which restarts its conjugate gradients at each step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, dot, overwrite, ratio, xp
from ..._backend.control import batched_loop, choose, if_needed
from ..problem import Weighting
from .hessian_free import HessianFree

_SHORT = 1e-8
"""A step whose gain is below this share of `HessianFree.noise` is too short for a difference of float32 slopes."""
_OVERSHOT = 0.7
"""A step is taken back if the objective rises at its end with this share of the slope at which it fell at its start."""


class BatchElement(NamedTuple):
    """What differs between the elements of a batch. δ and the gradient are in units of ``scale``."""

    weighting: Weighting
    scale: Array
    noise: Array


class _Point(NamedTuple):
    step: Array
    residual: Array
    z: Array
    d: Array


class _State(NamedTuple):
    """``trust`` shortens the steps that follow one that was taken back."""

    point: _Point
    heading: Array
    energy: Array
    goal: Array
    trust: Array
    left: Array


def descend(
    problem: HessianFree,
    precondition: Callable[[Array], Array],
    members: BatchElement,
    start: tuple[Array, Array],
    downhill: Array,
    forcing: Array,
    limit: int,
) -> tuple[Array, Array, Array]:
    """δ, whether the residual shrank by ``forcing`` within so many steps, and the change in the predictions.

    ``start`` holds z and the curvatures there, and ``downhill`` is the negative gradient.
    """

    def advance(state: _State, members: BatchElement) -> _State:
        point, taken = _along_heading(problem.weighted(members.weighting), members, state)
        smoothed = precondition(point.residual)
        energy = dot(point.residual, smoothed)
        kept = xp.maximum(ratio(energy - dot(state.point.residual, smoothed), state.energy), 0)
        trust = xp.where(taken, xp.minimum(2 * state.trust, 1), state.trust / 4)
        return _State(point, smoothed + kept[:, None] * state.heading, energy, state.goal, trust, state.left - 1)

    (z, d), heading = start, precondition(downhill)
    point, energy = _Point(xp.zeros_like(downhill), downhill, xp.broadcast_to(z, d.shape), d), dot(downhill, heading)
    first = _State(point, heading, energy, forcing**2 * energy, xp.ones_like(energy), xp.full(len(energy), limit))
    end = batched_loop(lambda state: (state.energy > state.goal) & (state.left > 0), advance, first, members)
    return end.point.step, end.energy <= end.goal, end.point.z - z


def _along_heading(problem: HessianFree, members: BatchElement, state: _State) -> tuple[_Point, Array]:
    """The next point, and whether the step was taken."""
    (step, residual, z, d), heading, scale = state.point, state.heading, members.scale
    own = (slice(None), xp.arange(len(problem.y)), problem.y.astype(np.int32))
    shift, pull = problem.shift(heading), problem.strength[:, None] * problem.form.hessian_times(heading, heading)
    slope = dot(residual, heading)
    length = state.trust * ratio(slope, _curvature_along(problem, d, shift, shift[own]) + dot(heading, pull))
    moved, is_short = z + (scale * length)[:, None, None] * shift, scale**2 * length * slope <= _SHORT * members.noise

    def by_secant() -> tuple[Array, Array]:
        change = (curved := problem.curvature_at(moved)) - d
        # The changes sum to 0. Taking the own class's from the others' keeps its digits.
        change = overwrite(change, own, change[own] - change.sum(axis=-1))
        return problem.transposed_times(change) * ratio(1, scale)[:, None], curved

    def by_tangent() -> tuple[Array, Array]:
        change = length[:, None, None] * problem.curvature_times(d, shift)
        return problem.transposed_times(change), d + scale[:, None, None] * change

    def by_either() -> tuple[Array, Array]:
        return if_needed(~is_short, lambda: choose(is_short, by_tangent(), by_secant()), by_tangent)

    change, curved = if_needed(is_short, by_either, by_secant)
    point = _Point(step + length[:, None] * heading, residual - change - length[:, None] * pull, moved, curved)
    taken = is_short | (-dot(point.residual, heading) * xp.sign(slope) <= _OVERSHOT * xp.abs(slope))
    return if_needed(~taken, lambda: choose(taken, point, state.point), lambda: point), taken


def _curvature_along(problem: HessianFree, d: Array, shift: Array, own: Array) -> Array:
    """``Σᵢ shiftᵢᵀDᵢshiftᵢ``. Subtracting the shift of each row's ``own`` class avoids cancellation."""
    weighted = d * (shift := shift - own[..., None])
    means = weighted.sum(axis=-1)
    return xp.einsum("bik,bik->b", weighted, shift) - dot(means, ratio(means, problem.weights))

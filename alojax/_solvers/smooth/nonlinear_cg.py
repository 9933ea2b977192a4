"""Nonlinear conjugate gradients for a softmax under a ridge penalty, for each of a batch, in float32.

With the rows' slopes g and the penalty's Hessian Λ, the move δ from the predictions z to the minimum solves

    Xᵀ(g(z + Xδ) − g(z)) + Λδ = −gradient.

Directions follow Polak and Ribière, and each step's length is that of Newton's method along its direction. This takes
about half the products of a truncated Newton method, which restarts its conjugate gradients at each step.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..._backend.arrays import Array, dot, ratio, xp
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
    (step, residual, z, d), heading, scale = state.point, state.heading, members.scale[:, None, None]
    shift, pull = problem.shift(heading), problem.strength[:, None] * problem.form.hessian_times(heading, heading)
    tangent, slope, by_penalty = problem.curvature_times(d, shift), dot(residual, heading), dot(heading, pull)
    length = state.trust * ratio(slope, _inner(shift, tangent) + by_penalty)
    moved, is_short = (
        z + scale * length[:, None, None] * shift,
        members.scale**2 * length * slope <= _SHORT * members.noise,
    )

    def by_secant() -> tuple[Array, Array]:
        change = ((curved := problem.curvature_at(moved)) - d) * ratio(1, scale)
        # The changes sum to 0. Taking the own class's from the others' keeps its digits.
        return change - problem.labels() * change.sum(axis=-1, keepdims=True), curved

    def by_tangent() -> tuple[Array, Array]:
        return (change := length[:, None, None] * tangent), d + scale * change

    def by_either() -> tuple[Array, Array]:
        return if_needed(~is_short, lambda: choose(is_short, by_tangent(), by_secant()), by_tangent)

    change, curved = if_needed(is_short, by_either, by_secant)
    end_slope = _inner(shift, change) + length * by_penalty - slope
    taken = is_short | (end_slope * xp.sign(slope) <= _OVERSHOT * xp.abs(slope))
    residual = residual - problem.transposed_times(change) - length[:, None] * pull
    point = _Point(step + length[:, None] * heading, residual, moved, curved)
    return if_needed(~taken, lambda: choose(taken, point, state.point), lambda: point), taken


def _inner(a: Array, b: Array) -> Array:
    return xp.einsum("bik,bik->b", a, b)

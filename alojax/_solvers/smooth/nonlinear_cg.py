"""Preconditioned conjugate gradients for the move of a `HessianFree` problem, or of each of a batch, in float32.

With the rows' slopes g, the penalty's Hessian Λ and a scale s, the move δ solves

    Xᵀ(g(z + sXδ) − g(z)) / s + Λδ = right.

At s = 0 that is the linear system ``Hδ = right``, and this is the linear method. At s > 0, with ``right`` the negative
gradient over s, sδ leads to the minimum itself. That takes a third of the products that Newton's method needs, which
starts its conjugate gradients anew at each step. Headings follow Polak and Ribière, and lengths the local curvature.
Only a softmax is followed in this way: for any other loss s must be 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, dot, ratio, xp
from ..._backend.control import batched_loop, choose, if_needed
from ..problem import Weighting
from .hessian_free import HessianFree

_PRODUCTS = 500
_LINEAR = 1e-8
"""A step whose gain is below this share of `HessianFree.noise` is too short for a difference of float32 slopes."""
_OVERSHOT = 0.7
"""A step is taken back if the objective rises at its end with this share of the slope at which it fell at its start."""


class Move(NamedTuple):
    """For a batch: δ, the change ``sXδ`` in the predictions, and whether the residual shrank enough."""

    step: Array
    shift: Array
    solved: Array


class System(NamedTuple):
    """What differs between the elements of a batch. ``active`` masks the coordinates that may move, if not all may."""

    weighting: Weighting
    active: Array | None
    scale: Array
    noise: Array


class _Point(NamedTuple):
    step: Array
    residual: Array
    z: Array
    d: Array


class _State(NamedTuple):
    """``left`` counts the steps left, and is −1 after one that met no positive curvature. ``trust`` scales a step."""

    point: _Point
    heading: Array
    energy: Array
    goal: Array
    trust: Array
    left: Array


def solve_move(
    problem: HessianFree,
    precondition: Callable[[Array, Array | None], Array],
    system: System,
    z: Array,
    d: Array,
    right: Array,
    forcing: Array,
) -> Move:
    """From ``z``, where the curvature is ``d``, until the preconditioned residual has shrunk by ``forcing``."""

    def advance(state: _State, system: System) -> _State:
        point, convex, taken = _along_heading(problem.weighted(system.weighting), system, state)
        smoothed = precondition(point.residual, system.active)
        energy = dot(point.residual, smoothed)
        kept = xp.maximum(ratio(energy - dot(state.point.residual, smoothed), state.energy), 0)
        heading = smoothed + kept[:, None] * state.heading
        trust = xp.where(taken, xp.minimum(2 * state.trust, 1), state.trust / 4)
        return _State(point, heading, energy, state.goal, trust, xp.where(convex, state.left - 1, -1))

    def unfinished(state: _State) -> Array:
        return ~(state.energy <= state.goal) & (state.left > 0)

    heading = precondition(right, system.active)
    energy = dot(right, heading)
    point = _Point(xp.zeros_like(right), right, xp.broadcast_to(z, d.shape), d)
    start = _State(point, heading, energy, forcing**2 * energy, xp.ones_like(energy), xp.full(len(energy), _PRODUCTS))
    end = batched_loop(unfinished, advance, start, system)
    return Move(end.point.step, end.point.z - z, (end.left >= 0) & (end.energy <= end.goal))


def _along_heading(problem: HessianFree, system: System, state: _State) -> tuple[_Point, Array, Array]:
    """The next point, whether the curvature was positive, and whether the step was taken."""
    (step, residual, z, d), heading = state.point, state.heading
    shift, pull = problem.shift(heading), problem.strength[:, None] * problem.form.hessian_times(heading, heading)
    tangent, slope, by_penalty = problem.curvature_times(d, shift), dot(residual, heading), dot(heading, pull)
    curvature = _inner(shift, tangent) + by_penalty
    convex = curvature > 0
    # Without positive curvature, keep what has been found, or at first go downhill.
    length = xp.where(convex, state.trust * slope / curvature, state.left == _PRODUCTS)
    scale, taken = system.scale[:, None, None], xp.ones(len(length), bool)

    def by_tangent() -> Array:
        return length[:, None, None] * tangent

    def by_secant() -> tuple[Array, Array, Array, Array]:
        moved, is_long = z + scale * length[:, None, None] * shift, gain > _LINEAR * system.noise
        curved = problem.curvature_at(moved)
        change = problem.balanced(curved - d) * ratio(1, scale)

        def mixed() -> tuple[Array, Array]:
            return choose(is_long, (change, curved), (linear := by_tangent(), d + scale * linear))

        change, curved = if_needed(~is_long, mixed, lambda: (change, curved))
        end_slope = _inner(shift, change) + length * by_penalty - slope
        return change, moved, curved, ~is_long | (end_slope * xp.sign(slope) <= _OVERSHOT * xp.abs(slope))

    if problem.loss.softmax:
        gain = system.scale**2 * length * slope
        change, z, d, taken = if_needed(system.scale > 0, by_secant, lambda: (by_tangent(), z, d, taken))
    else:
        change = by_tangent()
    product = problem.transposed_times(change) + length[:, None] * pull
    residual = residual - (product if system.active is None else system.active * product)
    point = _Point(step + length[:, None] * heading, residual, z, d)
    return if_needed(~taken, lambda: choose(taken, point, state.point), lambda: point), convex, taken


def _inner(a: Array, b: Array) -> Array:
    return xp.einsum("bik,bik->b", a, b).astype(np.float32)

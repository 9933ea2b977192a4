"""Preconditioned conjugate gradients, for one system or a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend.arrays import Array, dot, xp
from .._backend.control import batched_loop


class _CgState(NamedTuple):
    """``energy`` is ``rᵀM⁻¹r`` for the residual r. ``left`` counts the steps left, and is −1 after one that met no
    positive curvature."""

    solution: Array
    residual: Array
    direction: Array
    energy: Array
    goal: Array
    left: Array


def conjugate_gradients(
    multiply: Callable[[Array, Any], Array],
    precondition: Callable[[Array, Any], Array],
    right: Array,
    forcing: float | Array,
    limit: int,
    given: Any = None,
) -> tuple[Array, Array]:
    """The solution, and whether the residual shrank by ``forcing`` within ``limit`` steps.

    ``multiply(vectors, given)`` applies the matrix, and ``precondition(vectors, given)`` its approximate inverse.
    ``given`` is what differs between the systems of a batch.
    """

    def advance(state: _CgState, given: Any) -> _CgState:
        product = multiply(state.direction, given)
        curvature = dot(state.direction, product)
        convex = curvature > 0
        # Without positive curvature, keep the solution so far or, in the first step, take the preconditioned gradient.
        length = xp.where(convex, state.energy / curvature, state.left == limit)[..., None]
        residual = state.residual - length * product
        preconditioned = precondition(residual, given)
        energy = dot(residual, preconditioned)
        direction = preconditioned + (energy / state.energy)[..., None] * state.direction
        solution = state.solution + length * state.direction
        return _CgState(solution, residual, direction, energy, state.goal, xp.where(convex, state.left - 1, -1))

    def unfinished(state: _CgState) -> Array:
        return ~(state.energy <= state.goal) & (state.left > 0)

    direction = precondition(right, given)
    energy = dot(right, direction)
    start = _CgState(xp.zeros_like(right), right, direction, energy, forcing**2 * energy, xp.full(energy.shape, limit))
    end = batched_loop(unfinished, advance, start, given)
    return end.solution, (end.left >= 0) & (xp.abs(end.energy) <= end.goal)

"""Preconditioned conjugate gradients, for one system or a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend.arrays import Array, dot, xp
from .._backend.control import batched_loop


class _CgState(NamedTuple):
    """``left`` counts the steps left, and is −1 after one that met no positive curvature."""

    solution: Array
    residual: Array
    heading: Array
    energy: Array
    goal: Array
    left: Array


def conjugate_gradients(
    multiply: Callable[[Array, Any], Array],
    precondition: Callable[[Array], Array],
    right: Array,
    forcing: float | Array,
    limit: int,
    given: Any = None,
) -> tuple[Array, Array]:
    """The solution, and whether the residual shrank by ``forcing`` within so many steps.

    ``multiply(vectors, given)`` applies the matrix. ``given`` is what differs between the systems of a batch.
    """
    return each_preconditioned(multiply, lambda vectors, _: precondition(vectors), right, forcing, limit, given)


def each_preconditioned(
    multiply: Callable[[Array, Any], Array],
    precondition: Callable[[Array, Any], Array],
    right: Array,
    forcing: float | Array,
    limit: int,
    given: Any,
) -> tuple[Array, Array]:
    """Likewise where the preconditioner differs between the systems too."""

    def advance(state: _CgState, given: Any) -> _CgState:
        product = multiply(state.heading, given)
        curvature = dot(state.heading, product)
        convex = curvature > 0
        # Without positive curvature, keep what has been found, or at first go downhill.
        length = xp.where(convex, state.energy / curvature, state.left == limit)[..., None]
        residual = state.residual - length * product
        smoothed = precondition(residual, given)
        energy = dot(residual, smoothed)
        heading = smoothed + (energy / state.energy)[..., None] * state.heading
        solution = state.solution + length * state.heading
        return _CgState(solution, residual, heading, energy, state.goal, xp.where(convex, state.left - 1, -1))

    def unfinished(state: _CgState) -> Array:
        return ~(state.energy <= state.goal) & (state.left > 0)

    heading = precondition(right, given)
    energy = dot(right, heading)
    start = _CgState(xp.zeros_like(right), right, heading, energy, forcing**2 * energy, xp.full(energy.shape, limit))
    end = batched_loop(unfinished, advance, start, given)
    return end.solution, (end.left >= 0) & (end.energy <= end.goal)

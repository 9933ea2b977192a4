"""Euclidean projection on a polyhedron, by the dual active-set method of Goldfarb and Idnani (1983).

It starts at the target and adds the most violated constraint, dropping any whose multiplier reaches 0. Unlike a primal
method, it is not slowed by degenerate vertices. Each step updates two matrices by rank one, with no factorization.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, put, ratio, totals, xp
from .._backend.control import choose, while_loop
from .._backend.precision import by_precision


class Limits(NamedTuple):
    """The constraints ``low ≤ point @ normals ≤ high``, up to ``tolerance``. Each normal is a column."""

    normals: Array
    low: Array
    high: Array
    tolerance: Array


class Projection(NamedTuple):
    """A point and its active constraints. Each of those takes a slot, and there are as many slots as dimensions.

    Attributes
    ----------
    along
        The projector on the null space of the active normals.
    across
        (slots, dimensions). The pseudo-inverse of the active normals, which are oriented to point inwards.
    held, signs
        Each slot's constraint, numbered through all the `Limits`, and 1 for its lower bound, −1 for its upper or 0 if
        unused.
    """

    point: Array
    along: Array
    across: Array
    held: Array
    signs: Array
    multipliers: Array


class _ProjectionState(NamedTuple):
    """``entering`` is the constraint that is being added, and ``multiplier`` its Lagrange multiplier so far."""

    projection: Projection
    entering: Array
    multiplier: Array
    steps: Array
    inside: Array
    stuck: Array


def project(target: Array, polyhedron: Sequence[Limits]) -> tuple[Projection, Array]:
    """The projection of ``target``, and whether it was found."""
    size, negligible = len(target), by_precision(1e-10, 1e-4)
    low, high, tolerance = (xp.concatenate(parts) for parts in list(zip(*polyhedron, strict=True))[1:])
    lengths = xp.sqrt(xp.concatenate([xp.sum(limits.normals**2, axis=0) for limits in polyhedron]))
    edges = np.cumsum([0] + [len(limits.low) for limits in polyhedron])

    def normal_of(index: Array) -> Array:
        """The normal of one constraint, by a product with a unit vector so that sharded normals are not gathered."""
        pairs = zip(polyhedron, edges, strict=False)
        parts = [limits.normals @ (1.0 * (edge + xp.arange(len(limits.low)) == index)) for limits, edge in pairs]
        return sum(parts[1:], parts[0])

    def advance(state: _ProjectionState) -> _ProjectionState:
        point, along, across, held, signs, multipliers = state.projection
        values = xp.concatenate([point @ limits.normals for limits in polyhedron])
        violations = xp.maximum(low - values, values - high)
        distances = ratio(xp.maximum(violations - tolerance, 0), lengths)
        index = xp.where(state.multiplier > 0, state.entering, xp.argmax(distances))
        sign = xp.where(values[index] < low[index], 1.0, -1.0)
        normal = sign * normal_of(index)

        direction, dual_step = along @ (along @ normal), across @ normal
        square, whole = totals(direction**2, normal**2)
        independent = square > negligible**2 * whole
        full_step = xp.where(independent, violations[index] / square, np.inf)
        blocking = (signs != 0) & (dual_step * lengths[held] > negligible * lengths[index])
        partial_step = xp.where(blocking, multipliers / dual_step, np.inf)
        enters = full_step <= partial_step.min()
        length = xp.minimum(full_step, partial_step.min())
        slot = xp.argmin(xp.where(enters, xp.abs(signs), partial_step))

        update = xp.where(enters, direction, across[slot])
        dual = update / (update @ update)
        multiplier = state.multiplier + length
        moved = Projection(
            point=point + length * independent * direction,
            along=along + xp.where(enters, -update, update)[:, None] * dual,
            across=put(across - xp.where(enters, dual_step, across @ update)[:, None] * dual, slot, enters * dual),
            held=put(held, slot, index),
            signs=put(signs, slot, enters * sign),
            multipliers=put(xp.maximum(multipliers - length * dual_step, 0), slot, enters * multiplier),
        )
        inside = (state.multiplier == 0) & (distances[index] == 0)
        projection = choose(inside, state.projection, moved)
        return _ProjectionState(
            projection, index, xp.where(enters, 0, multiplier), state.steps + 1, inside, ~xp.isfinite(length)
        )

    zeros, zero, no = xp.zeros(size), xp.zeros((), int), xp.array(False)
    free = Projection(target, xp.eye(size), xp.zeros((size, size)), xp.zeros(size, int), zeros, zeros)
    end = while_loop(
        lambda state: ~state.inside & ~state.stuck & (state.steps < 100 + 20 * size),
        advance,
        _ProjectionState(free, zero, xp.zeros(()), zero, no, no),
    )
    return end.projection, end.inside

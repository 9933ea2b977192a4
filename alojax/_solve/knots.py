"""The piecewise linear response of a quadratic program to a growing force, for many forces at once.

Each coordinate has a position and a slope, which lie on a staircase: at each *stage* one is fixed and the other, its
*value*, moves. The state is kept in the form of Beaton's sweep operator, where one symmetric matrix gives each value's
response. All lanes share that, and each keeps the change of rank one from each of its knots.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._batch import batches_models
from .._precision import eps


class Tableau(NamedTuple):
    """A solution and its responses, scaled so that the matrix had a unit diagonal before any sweep.

    Attributes
    ----------
    limits
        (2, stages, coordinates). A value that rises past the first goes a stage down, and starts there at the second.
        One that falls past the second goes a stage up.
    swept
        Whether the matrix has been swept on a coordinate. That changes at each stage.
    """

    matrix: Any
    values: Any
    limits: Any
    stages: Any
    swept: Any


class End(NamedTuple):
    """Where each lane has come to. ``condition`` is the inverse of the least pivot on the way."""

    values: Array
    stages: Array
    condition: Array
    finished: Array


class _Paths(NamedTuple):
    """Each array has an axis over the lanes, which is the second for ``changes`` and ``pivots``."""

    values: Array
    rates: Array
    top: Array
    bottom: Array
    stages: Array
    q: Array
    remaining: Array
    condition: Array
    changes: Array
    pivots: Array
    knots: Array


def push(tableau: Tableau, rates: Array, force: Array, q: Array, lost: Array, room: int) -> End:
    """Follow each lane's force, which moves the values at these ``rates``, through at most ``room`` knots.

    The point that it acts on moves by ``q`` per unit, and the force that is needed grows by ``lost`` times that.
    """
    if len(rates) > 1 and not batches_models():
        # Alone, a lane's changes stay in the cache, and it waits for no other.
        lone = tuple(array[:, None] for array in (rates, force, q, lost))
        ends = lax.map(lambda lane: push(tableau, lane[0], lane[1], lane[2], lane[3], room), lone)
        return End(*(array[:, 0] for array in ends))
    (lanes, size), limits = rates.shape, tableau.limits
    lane = jnp.arange(lanes)
    negligible = eps() ** 0.6 * abs(rates).max(axis=1, keepdims=True)

    def advance(paths: _Paths) -> _Paths:
        rates, slack = paths.rates, 1 - lost * paths.q
        ahead = (jnp.where(rates > 0, paths.top, paths.bottom) - paths.values) / rates
        reach = jnp.where(abs(rates) > negligible, jnp.maximum(ahead, 0), jnp.inf)
        column = jnp.argmin(reach, axis=1)
        whole = jnp.where(paths.remaining > 0, paths.remaining / jnp.maximum(slack, 0), 0)
        turns = reach[lane, column] < whole
        step = jnp.where(turns, reach[lane, column], whole)

        def correct(knot: Array, response: Array) -> Array:
            change = paths.changes[knot]
            return response - change * (change[lane, column] / paths.pivots[knot])[:, None]

        at = turns[:, None] & (jnp.arange(size) == column[:, None])
        rate, stage = rates[lane, column], paths.stages[lane, column]
        swept = tableau.swept[column] ^ ((stage - tableau.stages[column]) % 2 == 1)
        flipped = swept * 1.0 - tableau.swept[column]
        response = lax.fori_loop(0, paths.knots, correct, tableau.matrix[column]) - 2 * flipped[:, None] * at
        pivot = jnp.where(turns, response[lane, column], jnp.inf)
        change = response - jnp.where(swept, -1, 1)[:, None] * at
        stage = jnp.where(rate > 0, stage - 1, stage + 1)
        top, bottom = limits[:, stage, column, None]
        return _Paths(
            values=jnp.where(at, jnp.where(rate[:, None] > 0, bottom, top), paths.values + step[:, None] * rates),
            rates=rates - change * (rate / pivot)[:, None],
            top=jnp.where(at, top, paths.top),
            bottom=jnp.where(at, bottom, paths.bottom),
            stages=jnp.where(at, stage[:, None], paths.stages),
            q=paths.q + rate**2 / pivot,
            remaining=jnp.where(turns, paths.remaining - step * slack, 0),
            condition=jnp.maximum(paths.condition, jnp.where(turns, 1 / abs(pivot), 1 / abs(slack))),
            changes=paths.changes.at[paths.knots].set(change),
            pivots=paths.pivots.at[paths.knots].set(pivot),
            knots=paths.knots + 1,
        )

    values, top, bottom, stages = (
        jnp.tile(array, (lanes, 1))
        for array in (tableau.values, *limits[:, tableau.stages, jnp.arange(size)], tableau.stages)
    )
    changes, pivots = jnp.zeros((room, lanes, size)), jnp.ones((room, lanes))
    start = _Paths(values, rates, top, bottom, stages, q, force, jnp.ones(lanes), changes, pivots, jnp.zeros((), int))
    end = lax.while_loop(
        lambda paths: (paths.knots == 0) | ((paths.remaining > 0).any() & (paths.knots < room)), advance, start
    )
    return End(end.values, end.stages, end.condition, end.remaining == 0)

"""The piecewise linear response of a quadratic program to a growing linear term, for a batch of such terms.

Each coordinate has a position and a slope, which lie on a staircase: at each *stage* one is fixed and the other, its
*value*, moves. The state is kept in the form of Beaton's sweep operator, where one symmetric matrix gives each value's
response. The batch shares that, and each element keeps the change of rank one from each of its knots.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, first, overwrite, where_true, xp
from .._backend.control import while_loop
from .._backend.precision import eps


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

    matrix: Array
    values: Array
    limits: Array
    stages: Array
    swept: Array


class End(NamedTuple):
    """Where each path has come to. ``condition`` is the inverse of the least pivot on the way."""

    values: Array
    stages: Array
    condition: Array
    finished: Array


class _Paths(NamedTuple):
    """Each array has a leading axis over the paths."""

    values: Array
    rates: Array
    top: Array
    bottom: Array
    stages: Array
    q: Array
    remaining: Array
    condition: Array


class _State(NamedTuple):
    """``changes`` is (paths, knots, coordinates), and ``inverse_pivots`` (paths, knots)."""

    paths: _Paths
    changes: Array
    inverse_pivots: Array
    knots: Array


def follow_paths(tableau: Tableau, rates: Array, total: Array, q: Array, lost: Array, room: int) -> End:
    """Grow each linear term, which moves the values at these ``rates``, to its ``total``, in at most ``room`` knots.

    The prediction that it acts on moves by ``q`` per unit, and the total that is needed grows by ``lost`` times that.
    """
    (count, size), limits = rates.shape, tableau.limits
    negligible = eps() ** 0.6 * xp.abs(rates).max(axis=1, keepdims=True)

    def advance(state: _State) -> _State:
        live = where_true((state.paths.remaining > 0) | (state.knots == 0))
        values, rates, top, bottom, stages, q, remaining, condition = (array[live] for array in state.paths)
        each, slack = xp.arange(len(q)), 1 - lost[live] * q
        reach = xp.where(xp.abs(rates) > negligible[live], (xp.where(rates > 0, top, bottom) - values) / rates, np.inf)
        column = xp.argmin(reach, axis=1)
        at = (each, column)
        whole = xp.where(remaining > 0, remaining / xp.maximum(slack, 0), 0)
        turns = xp.maximum(reach[at], 0) < whole
        step = xp.where(turns, xp.maximum(reach[at], 0), whole)

        def turning(array: Array, value: Array) -> Array:
            return overwrite(array, at, xp.where(turns, value, array[at]))

        earlier, inverse_pivots = (
            state.changes[live, first(state.knots)],
            state.inverse_pivots[live, first(state.knots)],
        )
        response = tableau.matrix[column] - ((earlier[each, :, column] * inverse_pivots)[:, None] @ earlier)[:, 0]
        rate, stage = rates[at], stages[at]
        swept = tableau.swept[column] ^ ((stage - tableau.stages[column]) % 2 == 1)
        pivot = xp.where(turns, response[at] - 2 * (1.0 * swept - tableau.swept[column]), np.inf)
        change = turning(response, pivot - xp.where(swept, -1, 1))
        stage = xp.where(turns, xp.where(rate > 0, stage - 1, stage + 1), stage)
        next_top, next_bottom = limits[:, stage, column]
        moved = _Paths(
            values=turning(values + step[:, None] * rates, xp.where(rate > 0, next_bottom, next_top)),
            rates=rates - change * (rate / pivot)[:, None],
            top=turning(top, next_top),
            bottom=turning(bottom, next_bottom),
            stages=turning(stages, stage),
            q=q + rate**2 / pivot,
            remaining=xp.where(turns, remaining - step * slack, 0),
            condition=xp.maximum(condition, xp.where(turns, 1 / xp.abs(pivot), 1 / xp.abs(slack))),
        )
        return _State(
            _Paths(*(overwrite(whole, live, part) for whole, part in zip(state.paths, moved, strict=True))),
            overwrite(state.changes, (live, state.knots), change),
            overwrite(state.inverse_pivots, (live, state.knots), 1 / pivot),
            state.knots + 1,
        )

    top, bottom = limits[:, tableau.stages, xp.arange(size)]
    values, top, bottom, stages = (
        xp.tile(array, (count, 1)) for array in (tableau.values, top, bottom, tableau.stages)
    )
    paths = _Paths(values, xp.array(rates), top, bottom, stages, xp.array(q), xp.array(total), xp.ones(count))
    start = _State(paths, xp.zeros((count, room, size)), xp.zeros((count, room)), xp.zeros((), int))
    end = while_loop(
        lambda state: (state.knots == 0) | ((state.paths.remaining > 0).any() & (state.knots < room)), advance, start
    ).paths
    return End(end.values, end.stages, end.condition, end.remaining == 0)

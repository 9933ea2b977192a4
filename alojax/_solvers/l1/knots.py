"""The piecewise linear response of a quadratic program to a growing linear term, for a batch of such terms.

Each coordinate has a position and a slope, which lie on a staircase: at each *stage* one is fixed and the other, its
*value*, moves. The state is kept in the form of Beaton's sweep operator, where one symmetric matrix gives each value's
response. The batch shares that, and each element keeps the change of rank one from each of its knots.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, first, overwrite, put, xp
from ..._backend.choice import on_host
from ..._backend.control import while_loop
from ..._backend.precision import eps


class KnotTableau(NamedTuple):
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


class LastKnot(NamedTuple):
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
    lost: Array
    negligible: Array
    remaining: Array
    condition: Array


class _KnotState(NamedTuple):
    """``changes`` is (knots, paths, coordinates), and ``inverse_pivots`` (knots, paths)."""

    paths: _Paths
    changes: Array
    inverse_pivots: Array
    knots: Array


def follow_paths(tableau: KnotTableau, rates: Array, total: Array, q: Array, lost: Array, room: int) -> LastKnot:
    """Grow each linear term, which moves the values at these ``rates``, to its ``total``, in at most ``room`` knots.

    The prediction that it acts on moves by ``q`` per unit, and the total that is needed grows by ``lost`` times that.
    """
    (count, size), limits = rates.shape, tableau.limits[:, tableau.stages, xp.arange(rates.shape[1])]
    values, top, bottom, stages = (xp.tile(array, (count, 1)) for array in (tableau.values, *limits, tableau.stages))
    negligible = eps() ** 0.6 * xp.abs(rates).max(axis=1, keepdims=True)
    paths = _Paths(values, rates, top, bottom, stages, q, lost, negligible, total, xp.ones(count))
    end = _follow(tableau, _KnotState(paths, xp.zeros((room, count, size)), xp.zeros((room, count)), xp.zeros((), int)))
    return LastKnot(end.values, end.stages, end.condition, end.remaining == 0)


def _follow(tableau: KnotTableau, state: _KnotState) -> _Paths:
    """A path that has ended stands still. The host drops those once they are a third of all."""
    room, count = state.inverse_pivots.shape
    least = 2 * count // 3 if on_host() else 0

    def unfinished(state: _KnotState) -> Array:
        return (state.knots == 0) | (((state.paths.remaining > 0).sum() > least) & (state.knots < room))

    paths, changes, inverse_pivots, knots = while_loop(unfinished, functools.partial(_advance, tableau), state)
    if not on_host() or knots == room or not len(live := np.flatnonzero(paths.remaining > 0)):
        return paths
    kept = overwrite(np.empty((room, len(live), changes.shape[2])), first(knots), changes[first(knots), live])
    rest = _follow(tableau, _KnotState(_Paths(*(array[live] for array in paths)), kept, inverse_pivots[:, live], knots))
    return _Paths(*(put(whole, live, part) for whole, part in zip(paths, rest, strict=True)))


def _advance(tableau: KnotTableau, state: _KnotState) -> _KnotState:
    """Each path to its next knot, or to its end."""
    values, rates, top, bottom, stages, q, lost, negligible, remaining, condition = state.paths
    each, slack, touching = xp.arange(len(q)), 1 - lost * q, eps() ** 4
    rising = (rates - negligible) / xp.maximum(top - values, touching)
    falling = (rates + negligible) / xp.minimum(bottom - values, -touching)
    column = xp.argmax(speeds := xp.maximum(rising, falling), axis=1)
    at = (each, column)
    rate, stage = rates[at], stages[at]
    reach = xp.maximum((xp.where(rate > 0, top[at], bottom[at]) - values[at]) / rate, 0)
    whole = xp.where(remaining > 0, remaining / xp.maximum(slack, 0), 0)
    turns = (speeds[at] > 0) & (reach < whole)
    step = xp.where(turns, reach, whole)

    def turning(array: Array, value: Array) -> Array:
        return overwrite(array, at, xp.where(turns, value, array[at]))

    earlier, inverse_pivots = state.changes[first(state.knots)], state.inverse_pivots[first(state.knots)]
    multiples = xp.array((earlier[:, each, column] * inverse_pivots).T)
    response = tableau.matrix[column] - (multiples[:, None] @ earlier.swapaxes(0, 1))[:, 0]
    swept = tableau.swept[column] ^ ((stage - tableau.stages[column]) % 2 == 1)
    pivot = xp.where(turns, response[at] - 2 * (1.0 * swept - tableau.swept[column]), np.inf)
    change = turning(response, pivot - xp.where(swept, -1, 1))
    stage = xp.where(turns, xp.where(rate > 0, stage - 1, stage + 1), stage)
    next_top, next_bottom = tableau.limits[:, stage, column]
    moved = _Paths(
        values=turning(values + step[:, None] * rates, xp.where(rate > 0, next_bottom, next_top)),
        rates=rates - change * (rate / pivot)[:, None],
        top=turning(top, next_top),
        bottom=turning(bottom, next_bottom),
        stages=turning(stages, stage),
        q=q + rate**2 / pivot,
        lost=lost,
        negligible=negligible,
        remaining=xp.where(turns, remaining - step * slack, 0),
        condition=xp.maximum(condition, xp.where(turns, 1 / xp.abs(pivot), 1 / xp.abs(slack))),
    )
    changes = overwrite(state.changes, state.knots, change)
    return _KnotState(moved, changes, overwrite(state.inverse_pivots, state.knots, 1 / pivot), state.knots + 1)

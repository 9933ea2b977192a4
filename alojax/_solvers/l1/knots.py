"""The piecewise linear path of a quadratic program's solution as a linear term grows, for a batch of such terms.

This gives exact refits of a lasso or an SVM, where the linear term removes one row's gradient.

Each coordinate has a primal and a dual variable. At each *stage* of the coordinate one of them is fixed, and the other,
its *value*, moves between two limits. At a *knot* a value reaches a limit and its stage changes. One symmetric matrix,
in the form of Beaton's sweep operator, gives the values' response. The batch shares that matrix, and each path stores
the rank-one update from each of its knots.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, first, overwrite, put, room_for, xp
from ..._backend.choice import on_host
from ..._backend.control import while_loop
from ..._backend.precision import eps


class KnotTableau(NamedTuple):
    """A solution and its response matrix, scaled so that the matrix had a unit diagonal before any sweep.

    Attributes
    ----------
    limits
        (2, stages, coordinates). The upper and lower limits of each value. One that rises past its upper limit goes to
        the stage below, at that stage's lower limit. One that falls past its lower limit goes to the stage above.
    swept
        Whether the matrix has been swept on a coordinate. That changes at each stage.
    """

    matrix: Array
    values: Array
    limits: Array
    stages: Array
    swept: Array


class LastKnot(NamedTuple):
    """The end of each path. ``condition`` is the reciprocal of the smallest pivot along it."""

    values: Array
    stages: Array
    condition: Array
    finished: Array


class _KnotPaths(NamedTuple):
    """The state of each path. ``remaining`` is the growth of the linear term that is still to come."""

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

    paths: _KnotPaths
    changes: Array
    inverse_pivots: Array
    knots: Array


def follow_knots(tableau: KnotTableau, rates: Array, total: Array, q: Array, lost: Array, room: int) -> LastKnot:
    """Grow each linear term to its ``total``, with at most ``room`` knots. It moves the values at these ``rates``.

    One unit of the term moves the removed row's prediction by ``q``, and so its gradient by ``lost · q``, where
    ``lost`` is the row's curvature. So each unit uses up only ``1 − lost · q`` of the ``total``.
    """
    (count, size), limits = rates.shape, tableau.limits[:, tableau.stages, xp.arange(rates.shape[1])]
    values, top, bottom, stages = (xp.tile(array, (count, 1)) for array in (tableau.values, *limits, tableau.stages))
    negligible = eps() ** 0.6 * xp.abs(rates).max(axis=1, keepdims=True)
    paths = _KnotPaths(values, rates, top, bottom, stages, q, lost, negligible, total, xp.ones(count))
    end = _follow(tableau, _KnotState(paths, room_for((room, count, size)), xp.zeros((room, count)), xp.zeros((), int)))
    return LastKnot(end.values, end.stages, end.condition, end.remaining == 0)


def _follow(tableau: KnotTableau, state: _KnotState) -> _KnotPaths:
    """Advance all paths. Finished ones do not move, and the host drops them once they are a third of the batch."""
    room, count = state.inverse_pivots.shape
    least = 2 * count // 3 if on_host() else 0

    def unfinished(state: _KnotState) -> Array:
        return (state.knots == 0) | (((state.paths.remaining > 0).sum() > least) & (state.knots < room))

    paths, changes, inverse_pivots, knots = while_loop(unfinished, functools.partial(_advance, tableau), state)
    if not on_host() or knots == room or not len(live := np.flatnonzero(paths.remaining > 0)):
        return paths
    kept = overwrite(np.empty((room, len(live), changes.shape[2])), first(knots), changes[first(knots), live])
    rest = _follow(
        tableau, _KnotState(_KnotPaths(*(array[live] for array in paths)), kept, inverse_pivots[:, live], knots)
    )
    return _KnotPaths(*(put(whole, live, part) for whole, part in zip(paths, rest, strict=True)))


def _advance(tableau: KnotTableau, state: _KnotState) -> _KnotState:
    """Advance each path to its next knot, or to its end."""
    values, rates, top, bottom, stages, q, lost, negligible, remaining, condition = state.paths
    each, slack, tiny = xp.arange(len(q)), 1 - lost * q, eps() ** 4
    rising = (rates - negligible) / xp.maximum(top - values, tiny)
    falling = (rates + negligible) / xp.minimum(bottom - values, -tiny)
    column = xp.argmax(speeds := xp.maximum(rising, falling), axis=1)
    at = (each, column)
    rate, stage = rates[at], stages[at]
    reach = xp.maximum((xp.where(rate > 0, top[at], bottom[at]) - values[at]) / rate, 0)
    whole = xp.where(remaining > 0, remaining / xp.maximum(slack, 0), 0)
    turns = (speeds[at] > 0) & (reach < whole)
    step = xp.where(turns, reach, whole)

    def at_knot(array: Array, value: Array) -> Array:
        return overwrite(array, at, xp.where(turns, value, array[at]))

    earlier, inverse_pivots = state.changes[first(state.knots)], state.inverse_pivots[first(state.knots)]
    multiples = xp.array((earlier[:, each, column] * inverse_pivots).T)
    response = tableau.matrix[column] - (multiples[:, None] @ earlier.swapaxes(0, 1))[:, 0]
    swept = tableau.swept[column] ^ ((stage - tableau.stages[column]) % 2 == 1)
    pivot = xp.where(turns, response[at] - 2 * (1.0 * swept - tableau.swept[column]), np.inf)
    change = at_knot(response, pivot - xp.where(swept, -1, 1))
    stage = xp.where(turns, xp.where(rate > 0, stage - 1, stage + 1), stage)
    next_top, next_bottom = tableau.limits[:, stage, column]
    moved = _KnotPaths(
        values=at_knot(values + step[:, None] * rates, xp.where(rate > 0, next_bottom, next_top)),
        rates=rates - change * (rate / pivot)[:, None],
        top=at_knot(top, next_top),
        bottom=at_knot(bottom, next_bottom),
        stages=at_knot(stages, stage),
        q=q + rate**2 / pivot,
        lost=lost,
        negligible=negligible,
        remaining=xp.where(turns, remaining - step * slack, 0),
        condition=xp.maximum(condition, xp.where(turns, 1 / xp.abs(pivot), 1 / xp.abs(slack))),
    )
    changes = overwrite(state.changes, state.knots, change)
    return _KnotState(moved, changes, overwrite(state.inverse_pivots, state.knots, 1 / pivot), state.knots + 1)

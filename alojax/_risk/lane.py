"""ALO for one lane of a batch. It bets that the problem is well behaved, and says if that was wrong.

One hard problem would make the whole batch wait for its fallbacks, so a driver takes those up afterwards, alone.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._problem import Problem
from .._solve.optimum import Optimum, Start, solve
from .._solve.stops import tolerated_error
from .._status import Status
from .check import estimated_error
from .leave_out import Rows, leave_out
from .local import localize
from .scoring import Scorer

_CHECK_ARRAYS = 12 * 48
"""The self-check's arrays, in vectors over the rows and the coordinates."""


class Lane(NamedTuple):
    """A solution, the root of its factor if it is smooth, and ALO with its estimated ``error``.

    ``curvature`` is the loss's mean second derivative. Nothing counts unless the lane is ``trusted``.
    """

    theta: Any
    root: Any
    duals: Any
    rows: Rows
    error: Any
    curvature: Any
    trusted: Any


def alo_in_lane(problem: Problem, scorer: Scorer, start: Start | None) -> Lane:
    """From a start near the optimum. A problem that is not regular has no lean solver, so nothing is bet."""

    def read(optimum: Optimum) -> tuple[Rows, Array, Array, Array]:
        local = localize(optimum)
        rows = leave_out(optimum, local, scorer.fraction)
        error = estimated_error(local, rows, scorer.sensitivity(rows.fitted, rows.predictions), scorer.fraction, None)
        allowed = tolerated_error() * jnp.min(1 - scorer.fraction * rows.leverage) if problem.regular else jnp.inf
        return rows, error, local.d.sum() / problem.weights.sum(), optimum.factor.error < allowed

    found = solve(problem.replace(lean=problem.regular), read, start)
    rows, error, curvature, accurate = found.reading
    trusted = accurate & (found.status == Status.OK)
    return Lane(found.theta, found.as_start().root, found.duals, rows, error, curvature, trusted)


def lane_numbers(size: int, rows: int) -> int:
    """About how many numbers a lane holds at once, for a design of this shape."""
    return size * rows + 8 * min(size, 2 * rows) ** 2 + _CHECK_ARRAYS * (size + rows)

"""ALO for one element of a batch in JAX. It takes the fast path, and says if that failed.

One hard problem would make the whole batch wait for its fallbacks, so a driver takes those up afterwards, alone.
"""

from typing import NamedTuple

from .._backend.arrays import Array, xp
from .._data.status import Status
from .._linalg.factor import Factor
from .._solvers.envelope import Multipliers
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Start, solve
from .._solvers.options import Options
from .._solvers.problem import Problem
from .error import error_of
from .leave_out import is_accurate, leave_out
from .rows import Rows
from .scoring import Scorer

_CHECK_ARRAYS = 12 * 48
"""The check's arrays, in vectors over the rows and the coordinates."""


class Element(NamedTuple):
    """A solution, its factor if it is smooth, and ALO with its estimated ``error``.

    ``curvature`` is the loss's mean second derivative. Nothing counts unless it is ``trusted``.
    """

    theta: Array
    factor: Factor | None
    multipliers: Multipliers | None
    rows: Rows
    error: Array
    curvature: Array
    trusted: Array


def alo_in_batch(problem: Problem, scorer: Scorer, start: Start | None) -> Element:
    """From a start near the optimum. A problem that is not regular takes the general path."""

    def read(local: LocalModel) -> tuple[Rows, Array, Array, Array]:
        rows = leave_out(local, scorer.fraction)
        error = error_of(problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))
        accurate = is_accurate(local, rows, scorer.fraction) if problem.regular else xp.array(True)
        return rows, error, problem.mean_curvature(local.d), accurate

    found = solve(problem, read, start, Options(fast=problem.regular))
    rows, error, curvature, accurate = found.reading
    trusted = accurate & (found.status == Status.OK)
    return Element(found.theta, found.factor, found.multipliers, rows, error, curvature, trusted)


def element_numbers(size: int, rows: int) -> int:
    """About how many numbers an element holds at once, for a design of this shape."""
    return size * rows + 8 * min(size, 2 * rows) ** 2 + _CHECK_ARRAYS * (size + rows)

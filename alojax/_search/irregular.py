"""A quicker solver for the problems that have no fast path: the general one, without its fallbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._problem import Problem
from .._solve.optimum import Start
from .._solve.stops import is_worth_coarsening
from .._solve.working_set import fitted_to
from .._status import Status

Solver = Callable[[Problem, float, Start], tuple[Any, Start]]

_WORTHWHILE = 1e7
"""Below so many operations per Hessian, compiling a second solver would take longer than it could save."""


def lean_irregular(problem: Problem, solve: Solver) -> Callable[[float, Start], tuple[Any, Start] | None] | None:
    """From ``solve``, which gives a batch of one and the start that it offers."""
    size, rows = problem.coordinates, len(problem.y)
    if problem.shares_factor or rows * size**2 < _WORTHWHILE:
        return None
    coarse = not problem.nonsmooth and is_worth_coarsening(size, rows)
    lean = problem.replace(lean=True, coarse=problem.design.astype(np.float32) if coarse else None)

    def attempt(strength: float, start: Start) -> tuple[Any, Start] | None:
        sized = fitted_to(lean, start.theta)
        while True:
            batch, end = solve(sized, strength, start)
            if np.asarray(batch.status)[0] == Status.OK and np.isfinite(batch.rows.predictions).all():
                return batch, end
            larger = fitted_to(lean, end.theta)
            if (larger.capacity or 0) <= (sized.capacity or 0):
                return None
            sized, start = larger, end

    return attempt

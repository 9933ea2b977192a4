"""The host's solvers for special problems. Each is faster than the general one, but returns None if it fails."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array
from .._backend.choice import on_host
from .._backend.threads import serial_blas
from .._data.status import Status
from .kinked.envelope import Multipliers
from .kinked.group_newton import GroupNewton, has_groups
from .kinked.margin import Margins, MergedMargin, has_margin
from .kinked.resolution import is_negligible_strength, least_strength, resolved
from .kinked.simplex import Simplex, is_linear_program
from .local_model import PathSolutions
from .optimum import Solution, Start, with_ties_broken
from .problem import Problem


class SpecializedSolution(NamedTuple):
    """A solution and its predictions. ``margin`` or ``path`` gives its leverages, and ``simplex`` its refits."""

    solution: Solution[Any]
    z: Array
    margin: MergedMargin | None = None
    path: PathSolutions | None = None
    simplex: Simplex | None = None


Specialized = Callable[[Problem, Start], SpecializedSolution | None]
"""A solver for one problem, at any weights and strength."""


def specialized_for(problem: Problem) -> Specialized | None:
    """The specialized solver that applies, if any."""
    if not on_host() or not problem.design.fits_on_host:
        return None
    if is_linear_program(problem):
        return functools.partial(_by_simplex, Simplex(problem), least_strength(problem))
    if has_margin(problem):
        return functools.partial(_by_margin, Margins(problem))
    return functools.partial(_by_groups, GroupNewton(problem)) if has_groups(problem) else None


def _by_margin(solver: Margins, problem: Problem, start: Start) -> SpecializedSolution | None:
    with serial_blas(min(problem.design.rows, problem.design.size)):
        merged = solver.solve(float(problem.strength), np.asarray(problem.weights))
    if merged is None:
        return None
    margin, places, _ = merged
    return SpecializedSolution(
        _solved(margin.theta, Multipliers(margin.unit_slopes[places], None)), margin.z[places], merged
    )


def _by_simplex(solver: Simplex, least: Array | None, problem: Problem, start: Start) -> SpecializedSolution | None:
    given, problem = problem.strength, resolved(problem, least)
    if not is_linear_program(problem) or (found := solver.solve(problem, np.asarray(start.theta))) is None:
        return None
    solution = _solved(found.theta, found.multipliers)
    solution = solution if found.unique else with_ties_broken(problem, solution)
    return SpecializedSolution(
        solution, problem.predict(solution.theta), simplex=solver if problem.strength == given else None
    )


def _by_groups(solver: GroupNewton, problem: Problem, start: Start) -> SpecializedSolution | None:
    if is_negligible_strength(problem):
        return None
    with serial_blas(min(problem.design.rows, problem.design.size)):
        path = solver.solve(problem, np.asarray(start.theta))
    if path is None or not path.error[0] < 1:
        return None
    solution = _solved(path.theta[0], Multipliers(None, None))
    if problem.loss.partly_linear or solver.has_lone_columns:
        solution = with_ties_broken(problem, solution)
        if not np.array_equal(solution.theta, path.theta[0]):
            return SpecializedSolution(solution, problem.predict(solution.theta))
    return SpecializedSolution(solution, path.z[0], path=path)


def _solved(theta: Array, multipliers: Multipliers) -> Solution[None]:
    return Solution(theta, np.array(Status.OK, np.int32), None, None, multipliers)

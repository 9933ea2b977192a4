"""Working sets, for a penalty that drops whole columns: solve on a subset, and add columns until none would enter."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, overwrite, stop_gradient, xp
from ..._backend.control import at_size, while_loop
from ...penalties._forms import WORKING_COLUMNS, Diagonal, Form, Repeated, Structured
from ..options import Options
from ..problem import Problem
from .augmented_lagrangian import solve_by_multipliers
from .envelope import Multipliers, first_multipliers, subgradient_of, units_of

_FEW, _ROUNDS = 256, 50
_NEAR = 0.6
"""A column is near to entering if it would at this share of the strength."""


@dataclasses.dataclass(frozen=True)
class WorkingSet:
    """The problem on the columns ``index``, the last of which is any intercept, out of ``size``."""

    problem: Problem
    index: Array | None
    size: int

    def take(self, theta: Array) -> Array:
        return theta if self.index is None else theta.reshape(-1, self.size)[:, self.index].ravel()

    def restrict(self, rows: Array) -> Array:
        """The working columns of a matrix of rows."""
        return rows if self.index is None else rows[:, self.index]

    def put(self, theta: Array) -> Array:
        if self.index is None:
            return theta
        each = theta.reshape(-1, len(self.index))
        return overwrite(xp.zeros((len(each), self.size)), np.s_[:, self.index], each).ravel()


def working_sizes(problem: Problem) -> list[int]:
    """The least and the greatest number of columns at which the problem is solved."""
    form, columns = problem.form, problem.design.size - problem.intercept
    few = max(_FEW // (problem.outputs or 1), 128)
    if not isinstance(form, Structured) or form.matrix is not None or not form.term.sparse or columns <= 1.5 * few:
        return [columns]
    return [few, min(columns, WORKING_COLUMNS)] if isinstance(_ridge_of(form), Diagonal) else [columns]


def columns_needed(problem: Problem, theta: Array, room: float) -> Array:
    """The number of nonzero columns times ``1 + room``, and at least the smallest working size."""
    used = xp.sum(theta.reshape(-1, problem.design.size).any(axis=0))
    return xp.maximum(used + (room * used).astype(int), working_sizes(problem)[0])


def working_set(problem: Problem, theta: Array, multipliers: Multipliers, count: int) -> WorkingSet:
    """The problem on ``count`` columns: the nonzero ones, then those that would enter, then the nearest to entering."""
    form, size = problem.form, problem.design.size
    if count == size - problem.intercept:
        return WorkingSet(problem, None, size)
    assert isinstance(form, Structured)
    entering, near = stop_gradient(_after_proximal_step(problem, theta, multipliers, (1.0, _NEAR)))
    order = xp.lexsort((-near, -entering, ~form.arguments(theta).any(axis=1)))[:count]
    index, ridge = xp.append(order, xp.full(int(problem.intercept), size - 1)), _ridge_of(form)
    assert isinstance(ridge, Diagonal)
    l2 = ridge.l2 if problem.outputs is None or isinstance(form.rest, Repeated) else ridge.l2.reshape(-1, size)
    fewer: Form = Structured(Diagonal(l2[..., index]), form.term.restricted(order), None, count)
    fewer = fewer if problem.outputs is None else fewer.for_outputs(problem.outputs)
    return WorkingSet(problem.replace(design=problem.design.columns(index), form=fewer), index, size)


class _WorkingSetState(NamedTuple):
    theta: Array
    multipliers: Multipliers
    converged: Array
    more: Array
    number: Array


def solve_nonsmooth(
    problem: Problem, theta: Array, multipliers: Multipliers | None, cold: Array, options: Options
) -> tuple[Array, Multipliers, Array]:
    """The optimum, its multipliers, and whether it converged."""
    sizes, columns = working_sizes(problem), problem.design.size - problem.intercept
    if sizes == [columns]:
        return solve_by_multipliers(problem, theta, multipliers, cold, options)

    def advance(last: _WorkingSetState) -> _WorkingSetState:
        def within(count: int) -> tuple[Array, Multipliers, Array, Array]:
            part = working_set(problem, last.theta, last.multipliers, count)
            start = part.take(last.theta), last.multipliers, cold & (last.number == 0)
            theta, multipliers, converged = solve_by_multipliers(part.problem, *start, options)
            return part.put(theta), multipliers, converged, part.put(xp.ones_like(theta))[:columns] > 0

        theta, multipliers, converged, inside = at_size(columns_needed(problem, last.theta, 1 / 2), sizes, within)
        # Drop the columns that are nonzero only through rounding.
        nonzero = _after_proximal_step(problem, theta, multipliers, (1.0,))[0] > 0
        kept = xp.append(nonzero, xp.ones(int(problem.intercept), bool))
        theta, more = (theta.reshape(-1, len(kept)) * kept).ravel(), xp.any(nonzero & ~inside)
        full = more & (columns_needed(problem, theta, 1 / 8) > sizes[-1])
        return _WorkingSetState(theta, multipliers, converged & ~full, more, last.number + 1)

    yes = xp.array(True)
    first = _WorkingSetState(theta, multipliers or first_multipliers(problem, theta), yes, yes, xp.zeros((), int))
    end = while_loop(lambda last: last.converged & last.more & (last.number < _ROUNDS), advance, first)
    return end.theta, end.multipliers, end.converged & ~end.more


def _ridge_of(form: Structured) -> Form:
    return form.rest.each if isinstance(form.rest, Repeated) else form.rest


def _after_proximal_step(
    problem: Problem, theta: Array, multipliers: Multipliers, shares: tuple[float, ...]
) -> list[Array]:
    """Each column's ℓ1 norm after one proximal gradient step, at each of these ``shares`` of the strength."""
    form, subgradient = problem.form, subgradient_of(problem, theta, multipliers)
    assert isinstance(form, Structured) and subgradient is not None
    step = 1 / units_of(problem, theta, multipliers).curvatures.max()
    v = form.arguments(theta) + step * subgradient
    return [xp.abs(form.term.prox(v, share * step * problem.strength)).sum(axis=1) for share in shares]

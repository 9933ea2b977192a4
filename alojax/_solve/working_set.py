"""Wide data under a penalty that drops whole columns: solve on the likeliest columns, until no other would enter."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import rung_for, switch
from .._problem import Problem
from .._sets import row_sums
from ..penalties._base import WORKING_COLUMNS, Diagonal, Form, Repeated, Structured
from .envelope import Duals, first_duals, forces_of, units_of
from .multipliers import solve_by_multipliers

_FEW, _ROUNDS = 256, 50


class WorkingSet(NamedTuple):
    """The problem on the columns ``index``, the last of which is any intercept, out of ``size``."""

    problem: Problem
    index: Any
    size: int

    def take(self, theta: Array) -> Array:
        return theta if self.index is None else theta.reshape(-1, self.size)[:, self.index].ravel()

    def put(self, theta: Array) -> Array:
        if self.index is None:
            return theta
        each = theta.reshape(-1, len(self.index))
        return jnp.zeros((len(each), self.size)).at[:, self.index].set(each).ravel()


def working_sizes(problem: Problem) -> list[int]:
    """The numbers of columns at which the problem is solved. Each costs seconds of compilation."""
    form, columns = problem.form, len(problem.design) - problem.intercept
    few = max(_FEW // (problem.outputs or 1), 128)
    if not isinstance(form, Structured) or form.matrix is not None or not form.term.sparse or columns <= 1.5 * few:
        return [columns]
    if not isinstance(_ridge_of(form), Diagonal):
        return [columns]
    return [few, min(columns, WORKING_COLUMNS)] if problem.capacity is None else [min(columns, problem.capacity)]


def fitted_to(problem: Problem, theta: Any) -> Problem:
    """From the host: the problem with the capacity for a solution like this one, in steps of a factor of 2."""
    sizes = working_sizes(problem)
    if len(sizes) == 1:
        return problem
    used = np.count_nonzero(np.asarray(theta).reshape(-1, len(problem.design)).any(axis=0))
    doublings = max(0, math.ceil(math.log2((1.3 * used + 1) / sizes[0])))
    return problem.replace(capacity=min(sizes[0] * 2**doublings, sizes[1]))


def columns_used(problem: Problem, theta: Array) -> Array:
    """How many columns are nonzero, with room for some to enter."""
    used = jnp.sum(theta.reshape(-1, len(problem.design)).any(axis=0))
    return used + used // 8


def working_set(problem: Problem, theta: Array, duals: Duals, count: int) -> WorkingSet:
    """The columns that are nonzero, then those that would enter, then those that are nearest to it."""
    form, size = problem.form, len(problem.design)
    if count == size - problem.intercept:
        return WorkingSet(problem, None, size)
    assert isinstance(form, Structured)
    (entering, near), used = lax.stop_gradient(_pressures(problem, theta, duals)), row_sums(form.arguments(theta) != 0)
    order = jnp.lexsort((-near, -entering, used == 0))[:count]
    index, ridge = jnp.append(order, jnp.full(int(problem.intercept), size - 1)), _ridge_of(form)
    fewer: Form = Structured(Diagonal(ridge.l2[index]), form.term.restricted(order), None, count)
    fewer = fewer if problem.outputs is None else fewer.widened(problem.outputs)
    return WorkingSet(problem.replace(design=problem.design[index], form=fewer), index, size)


def solve_nonsmooth(problem: Problem, theta: Array, duals: Duals | None, cold: Array) -> tuple[Array, Duals, Array]:
    """The optimum, its multipliers, and whether it converged."""
    sizes = working_sizes(problem)
    if sizes == [len(problem.design) - problem.intercept]:
        return solve_by_multipliers(problem, theta, duals, cold)

    def within(count: int, theta: Array, duals: Duals, cold: Array) -> tuple[Array, Duals, Array, Array]:
        columns = working_set(problem, theta, duals, count)
        theta, duals, converged = solve_by_multipliers(columns.problem, columns.take(theta), duals, cold)
        inside = columns.put(jnp.ones_like(theta))[: problem.form.columns] > 0  # type: ignore[attr-defined]
        return columns.put(theta), duals, converged, inside

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        theta, duals, _, _, rounds = state
        branches = [functools.partial(within, count) for count in sizes]
        rung = rung_for(columns_used(problem, theta), sizes[:-1])
        theta, duals, converged, inside = switch(rung, branches, theta, duals, cold & (rounds == 0))
        theta, pressed = _dropped(problem, theta, duals)
        more = (pressed & ~inside).any()
        return theta, duals, converged & ~(more & (columns_used(problem, theta) > sizes[-1])), more, rounds + 1

    start = (theta, duals or first_duals(problem, theta), jnp.array(True), jnp.array(True), jnp.zeros((), int))
    theta, duals, converged, more, _ = lax.while_loop(
        lambda state: state[2] & state[3] & (state[4] < _ROUNDS), advance, start
    )
    return theta, duals, converged & ~more


def _ridge_of(form: Structured) -> Any:
    return form.rest.each if isinstance(form.rest, Repeated) else form.rest


def _proximal_step(problem: Problem, theta: Array, duals: Duals, share: Any) -> Array:
    """Each column's size after a step of the proximal gradient method, at a share of the strength."""
    form, forces = problem.form, forces_of(problem, theta, duals)
    assert isinstance(form, Structured) and forces is not None
    step = 1 / units_of(problem, theta, duals).curvatures.max()
    return row_sums(abs(form.term.prox(form.arguments(theta) + step * forces, share * step * problem.strength)))


def _pressures(problem: Problem, theta: Array, duals: Duals) -> Array:
    return jax.vmap(lambda share: _proximal_step(problem, theta, duals, share))(jnp.array([1.0, 0.6]))


def _dropped(problem: Problem, theta: Array, duals: Duals) -> tuple[Array, Array]:
    """The solution with 0 in the columns that only rounding keeps from it, and which columns press to be nonzero."""
    pressed = _proximal_step(problem, theta, duals, 1.0) > 0
    kept = jnp.append(pressed, jnp.ones(int(problem.intercept), bool))
    return (theta.reshape(-1, len(kept)) * kept).ravel(), pressed

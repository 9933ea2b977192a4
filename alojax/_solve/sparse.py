"""An active-set Newton method for ℓ1 penalties, which finds the support exactly.

Each step gives a sign to the support and to the columns that most violate optimality. On that face the penalty is
smooth, and the step minimizes the quadratic model there, dropping the coordinates that would change sign.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import ladder, rung_for, switch, totals
from .._curvature.factor import equilibrate
from .._curvature.gram import gram
from .._precision import by_precision, eps
from .._problem import Problem
from ..penalties._base import Sparse
from .newton import Step, minimize

TIE_MARGIN = (1e-10, 1e-5)
"""In float64 and float32: keeps out a column that only ties with an active one, such as its copy."""


def support_rungs(problem: Problem) -> list[int]:
    """The sizes at which active columns are gathered. The largest leaves room for columns that are about to leave."""
    size, rows = problem.design.shape
    return ladder(min(size, rows + min(rows, 1024) + 1))


def outgrows_rungs(problem: Problem) -> bool:
    """Whether the support may be too large to gather. A ridge term lets it, and then allows the n×n form."""
    assert isinstance(problem.form, Sparse)
    return problem.form.has_ridge and support_rungs(problem)[-1] < len(problem.design)


def support_of(problem: Problem, theta: Array) -> Array:
    """The coordinates that are free to move."""
    assert isinstance(problem.form, Sparse)
    return (theta != 0) | (problem.strength * problem.form.l1 == 0)


class _Face(NamedTuple):
    """The coordinates in play: their values, the gradient with the ℓ1 term, their signs (0 if either will do)."""

    theta: Array
    gradient: Array
    signs: Array
    member: Array


def solve_sparse(problem: Problem, theta: Array, cold: Array) -> tuple[Array, Array]:
    """The optimum, and whether it converged."""
    assert isinstance(problem.form, Sparse)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.ridge.l2
    lengths = jnp.sqrt(problem.column_squares(problem.weights))
    rungs = support_rungs(problem)
    branches = [functools.partial(_gathered_step, rung, problem, l2) for rung in rungs]
    capacity: Array | int = rungs[-1]
    if outgrows_rungs(problem):
        branches.append(functools.partial(_kernel_step, problem, l2))
        capacity = jnp.where((l2 > 0).any(), len(theta), capacity)

    def propose(theta: Array, gradient: Array, d: Array, near: Array, batch: Array) -> Step:
        support = support_of(problem, theta)
        excess = abs(gradient) - l1 * (1 + by_precision(*TIE_MARGIN))
        urgency = jnp.where(support, jnp.inf, jnp.where(excess > 0, excess / lengths, 0))
        order = jnp.argsort(-urgency)
        present, violators = totals(support.astype(int), (~support & (urgency > 0)).astype(int))
        entering = jnp.clip(capacity - present, 0, jnp.minimum(violators, batch))
        size = present + entering

        signs = jnp.where(l1 == 0, 0, jnp.sign(jnp.where(support, theta, -gradient)))
        member = jnp.zeros(len(theta), bool).at[order].set(jnp.arange(len(theta)) < size)
        face = _Face(theta, gradient + l1 * signs, signs, member)
        direction, shift, hasty = switch(rung_for(size, rungs), branches, face, order, size, d)

        changes, l1_slope = totals(1.0 * (support_of(problem, theta + direction) != support), l1 * signs * direction)
        settled = (changes == 0) & ((entering > 0) | (violators == 0))
        batch = jnp.where(hasty, jnp.maximum(entering // 4, 1), jnp.maximum(batch, 2 * entering))
        return Step(direction, shift, l1_slope, settled, ~jnp.isfinite(l1_slope), batch)

    batch = jnp.maximum(16, jnp.sum(theta != 0))
    theta, _, converged = minimize(problem, theta, cold, propose, batch, 40 if problem.lean else 500 + 20 * rungs[-1])
    return theta, converged


def _gathered_step(
    rung: int, problem: Problem, l2: Array, face: _Face, order: Array, size: Array, d: Array
) -> tuple[Array, Array, Array]:
    """The step on a face of at most ``rung`` coordinates, from the Gram matrix of their columns."""
    index = order[:rung]
    design = problem.design[index]
    identity = jnp.eye(rung)
    hessian = gram(design, d) + l2[index] * identity
    scaled, scale = equilibrate(hessian)
    # With this shift, a face of dependent columns gives a long step along their null vector, until one leaves.
    shifted = scaled + 4 * eps() * size * identity

    def solve(member: Array, vector: Array) -> Array:
        matrix = jnp.where(member & member[:, None], shifted, identity)
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return scale * jax.scipy.linalg.cho_solve((lower, True), jnp.where(member, scale * vector, 0))

    gathered = jax.tree.map(lambda array: array[index], face)
    step, hasty = _minimize_on(gathered, solve, lambda vector: hessian @ vector, scale**-2)
    return jnp.zeros_like(face.theta).at[index].set(step), step @ design, hasty


def _kernel_step(
    problem: Problem, l2: Array, face: _Face, order: Array, size: Array, d: Array
) -> tuple[Array, Array, Array]:
    """The step on a face of any size, from an n×n system for the change in the rows' slopes."""
    assert isinstance(problem.form, Sparse)
    design, free = problem.design, np.array(problem.form.ridge.free, int)
    diagonal = problem.column_squares(abs(d)) + l2
    shift = jnp.where(diagonal > 0, 16 * eps() * diagonal, 1)

    def solve(member: Array, vector: Array) -> Array:
        inverse = jnp.where(member.at[free].set(False), 1 / l2, 0)
        explicit = design[free] * member[free, None]
        kernel = (design.T * inverse) @ design
        matrix = jnp.block(
            [
                [jnp.eye(len(d)) + d[:, None] * kernel, -d[:, None] * explicit.T],
                [explicit, jnp.diag((l2 + shift)[free])],
            ]
        )
        right = jnp.concatenate([d * ((inverse * vector) @ design), vector[free] * member[free]])
        slopes, free_step = jnp.split(jnp.linalg.solve(matrix, right), [len(d)])
        return (inverse * (vector - design @ slopes)).at[free].set(free_step)

    step, hasty = _minimize_on(face, solve, lambda vector: design @ (d * (vector @ design)) + l2 * vector, diagonal)
    return step, step @ design, hasty


class _Descent(NamedTuple):
    step: Array
    member: Array
    careful: Array
    done: Array


def _minimize_on(
    face: _Face, solve: Callable[[Array, Array], Array], multiply: Callable[[Array], Array], diagonal: Array
) -> tuple[Array, Array]:
    """A step to the minimum of the quadratic model on a part of the face where no coordinate changes sign.

    It first drops every coordinate that would change sign, which usually takes two or three solves. If that gains less
    than moving one coordinate would, it starts again and stops at each sign change, which always descends. Returns
    the step and whether it had to.
    """
    theta, gradient, signs, _ = face
    assured = jnp.where(face.member & (theta == 0), gradient**2 / diagonal, 0).max() / 4

    def descend(state: _Descent) -> _Descent:
        leaving = jnp.where(state.member, 0, -theta)
        target = leaving - solve(state.member, gradient + multiply(leaving))
        crossing = state.member & (signs * (theta + target) < 0)
        reach = jnp.where(crossing, (theta + state.step) / (state.step - target), jnp.inf)
        first = reach[jnp.argmin(reach)]
        dropped = crossing & (~state.careful | (reach <= first))
        partial = jnp.where(state.careful, jnp.where(dropped, -theta, state.step + first * (target - state.step)), 0)

        change, left = totals(target * (gradient + multiply(target) / 2), abs(leaving))
        feasible = first == jnp.inf
        again = feasible & ~state.careful & (left > 0) & (-change < assured)
        return _Descent(
            step=jnp.where(again, 0, jnp.where(feasible, target, partial)),
            member=jnp.where(again, face.member, state.member & ~dropped),
            careful=state.careful | again,
            done=(feasible & ~again) | jnp.isnan(first),
        )

    no = jnp.array(False)
    end = lax.while_loop(lambda state: ~state.done, descend, _Descent(jnp.zeros_like(theta), face.member, no, no))
    return end.step, end.careful

"""Newton's method for smooth problems. A factor is kept as the preconditioner for as long as it serves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._batch import cond
from .._curvature.factor import Factor, factorize
from .._curvature.hessian import gauge
from .._problem import Problem
from .newton import Step, minimize

_ITERATIONS = 500
_FORCING = 1e-2
"""Conjugate gradients stop once the residual has shrunk by this."""


class _Memory(NamedTuple):
    factor: Factor
    stale: Array


def solve_smooth(problem: Problem, theta: Array, root: Array, cold: Array) -> tuple[Array, Factor, Array]:
    """The optimum, the factor of the Hessian there, and whether it converged.

    Unless ``cold``, ``theta`` and ``root`` come from a nearby problem.
    """
    # A factorization costs about as many products with the Hessian as this.
    budget = min(20, 2 + len(theta) // 25)

    def propose(theta: Array, gradient: Array, d: Array, near: Array, memory: _Memory) -> Step:
        # The last step is taken with a fresh factor, which both proves optimality and serves the leverages.
        refresh = memory.stale if problem.quadratic else memory.stale | near
        factor = cond(refresh, lambda: factorize(problem, theta, d), lambda: memory.factor)
        if problem.quadratic:
            direction, solved = -factor.solve(gradient), jnp.array(True)
        else:
            direction, solved = conjugate_gradients(problem, theta, gradient, d, factor, budget)
        shift, exact = problem.shift(direction), refresh | problem.quadratic
        return Step(direction, shift, jnp.zeros(()), exact, refresh & ~factor.definite, _Memory(factor, ~solved))

    memory = _Memory(Factor(root, jnp.zeros(()), jnp.array(True)), cold | problem.quadratic)
    theta, memory, converged = minimize(problem, theta, cold, propose, memory, _ITERATIONS)
    return theta, memory.factor, converged


class _Search(NamedTuple):
    direction: Array
    residual: Array
    heading: Array
    energy: Array
    steps: Array
    convex: Array


def conjugate_gradients(
    problem: Problem, theta: Array, gradient: Array, d: Array, factor: Factor, budget: int, forcing: float = _FORCING
) -> tuple[Array, Array]:
    """The Newton step, and whether it was found within the budget."""
    penalty = problem.penalty_hessian(theta) + gauge(problem, d)
    design = problem.hessian_design
    coarse = problem.replace(design=design)
    heading = -factor.solve(gradient)
    initial = -gradient @ heading

    def advance(search: _Search) -> _Search:
        moved = coarse.shift(search.heading.astype(design.dtype))
        bent = coarse.pull(problem.bend(d, moved).astype(design.dtype)) + penalty @ search.heading
        curvature = search.heading @ bent
        convex = curvature > 0
        # Without positive curvature, keep what has been found, or at first go downhill.
        length = jnp.where(convex, search.energy / curvature, search.steps == 0)
        residual = search.residual - length * bent
        smoothed = factor.solve(residual)
        energy = residual @ smoothed
        return _Search(
            search.direction + length * search.heading,
            residual,
            smoothed + energy / search.energy * search.heading,
            energy,
            search.steps + 1,
            convex,
        )

    def solved(search: _Search) -> Array:
        return search.energy <= forcing**2 * initial

    start = _Search(0 * theta, -gradient, heading, initial, jnp.zeros((), int), jnp.array(True))
    end = lax.while_loop(lambda search: search.convex & ~solved(search) & (search.steps < budget), advance, start)
    return end.direction, solved(end) & end.convex & factor.definite

"""Come near the optimum by products with the design alone, which many problems on one design do in one matrix product.

Newton's method then needs a Hessian of each problem's own only once or twice, where it would from afar need many.
Nothing here is trusted: it only gives a start.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._curvature.factor import factorize
from .._problem import Problem
from ..penalties._base import Sparse
from .accelerated import Flight, advance, take_off
from .newton import Step, minimize, relative_size, safe_curvature
from .optimum import Start
from .smooth import conjugate_gradients

_ITERATIONS, _PRODUCTS = 20, 30
_ROUNDS, _STEPS = 25, 16
"""Proximal steps go in rounds, since each test of whether to go on makes a GPU wait for the host."""


def approach(problem: Problem, theta: Array) -> Start:
    """A start for a regular problem. If lanes share ``theta`` and the loss, they share the only Gram matrix too."""
    z = problem.predict(theta)
    g, d = problem.derivatives(z)
    if not problem.loss.quadratic:
        safe = safe_curvature(problem, z, g, d)
        d = jnp.where(d < 1e-3 * safe, safe, d)
    if isinstance(problem.form, Sparse):
        found, root = _by_proximal_steps(problem, theta, d), None
    elif problem.quadratic:
        return Start(theta, None, jnp.array(False))
    else:
        found, root = _by_one_factor(problem.replace(lean=True), theta, d)
    return Start(jnp.where(jnp.isfinite(problem.objective(found)), found, theta), root, jnp.array(False))


def _by_one_factor(problem: Problem, theta: Array, d: Array) -> tuple[Array, Array]:
    """Newton's method, with the Hessian at the start as the preconditioner throughout."""
    factor = factorize(problem, theta, d)

    def propose(theta: Array, gradient: Array, d: Array, near: Array, memory: Any) -> Step:
        direction, _ = conjugate_gradients(problem, theta, gradient, d, factor, _PRODUCTS)
        return Step(direction, direction @ problem.design, jnp.zeros(()), jnp.array(True), jnp.array(False), None)

    return minimize(problem, theta, jnp.array(False), propose, None, _ITERATIONS)[0], factor.root


def _by_proximal_steps(problem: Problem, theta: Array, d: Array) -> Array:
    """Until the signs settle."""
    assert isinstance(problem.form, Sparse)
    l1, curvatures = (
        problem.strength * problem.form.l1,
        problem.column_squares(d) + problem.strength * problem.form.ridge.l2,
    )

    def step(_: Array, now: Flight) -> Flight:
        return advance(problem, now, curvatures, lambda v, steps: v - jnp.clip(v, -steps * l1, steps * l1))

    def fly(state: tuple[Flight, Array, Array]) -> tuple[Flight, Array, Array]:
        before, rounds, _ = state
        now = lax.fori_loop(0, _STEPS, step, before)
        size = relative_size(problem, now.z, *problem.derivatives(now.z), now.z - before.z)
        return now, rounds + 1, (jnp.sign(now.theta) == jnp.sign(before.theta)).all() & (size < 1e-4)

    start = (take_off(problem, theta), jnp.zeros((), int), jnp.array(False))
    return lax.while_loop(lambda state: (state[1] < _ROUNDS) & ~state[2], fly, start)[0].theta

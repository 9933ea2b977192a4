"""The accelerated proximal gradient method (Beck and Teboulle 2009), with restarts (O'Donoghue and Candès 2015).

On a large, well-conditioned problem it finds the structure for less than a few factorizations cost.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._precision import by_precision
from .._problem import Problem
from ..penalties._base import Structured
from .envelope import Duals, units_of

_ITERATIONS, _WORTHWHILE = 1000, 100


class _State(NamedTuple):
    """A point and its predictions; the same ahead of it, where the next gradient is taken; and the progress."""

    theta: Array
    z: Array
    ahead: Array
    z_ahead: Array
    step: Array
    run: Array
    trials: Array
    converged: Array


def is_worth_accelerating(problem: Problem) -> bool:
    """Whether the method applies, and is worth compiling."""
    has_prox = isinstance(problem.form, Structured) and problem.form.matrix is None
    return has_prox and not problem.loss.kinked and problem.coordinates > _WORTHWHILE


def accelerate(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """A better point, and whether the steps have become negligible, which on ill-conditioned data proves nothing."""
    form, units = problem.form, units_of(problem, theta, Duals(None, None))
    assert isinstance(form, Structured)
    # The prox takes one step length for all coefficients, but the intercept may have its own.
    penalized = form.spread(jnp.ones_like(form.arguments(theta)), len(theta)) > 0
    metric = jnp.where(penalized, form.arguments(units.curvatures).max(), units.curvatures)
    metric = jnp.where(metric > 0, metric, 1)

    def advance(state: _State) -> _State:
        g = problem.slopes(state.z_ahead)
        v = state.ahead - state.step * problem.gradient(state.ahead, g) / metric
        coef = form.term.prox(form.arguments(v), state.step * problem.strength / metric[0])
        theta = jnp.where(penalized, form.spread(coef, len(v)), v)
        z, move = problem.predict(theta), theta - state.ahead

        bending = jnp.vdot(problem.slopes(z) - g, z - state.z_ahead)
        bending += problem.strength * (form.gradient(theta) - form.gradient(state.ahead)) @ move
        energy = metric @ move**2 / state.step
        converged = energy <= by_precision(1e-16, 1e-10) * state.step * units.energy
        run = jnp.where((metric * move) @ (theta - state.theta) < 0, 0, state.run + 1)
        push = run / (run + 3)
        ahead, z_ahead = theta + push * (theta - state.theta), z + push * (z - state.z)
        taken = _State(theta, z, ahead, z_ahead, 1.05 * state.step, run, state.trials + 1, converged)
        refused = state._replace(step=state.step / 2, trials=state.trials + 1)
        accepted = (bending <= energy) | converged
        return _State(*(jnp.where(accepted, *both) for both in zip(taken, refused, strict=True)))

    z, zero = problem.predict(theta), jnp.zeros(())
    start = _State(theta, z, theta, z, zero + 0.5, zero, zero, jnp.array(False))
    end = lax.while_loop(lambda state: ~state.converged & (state.trials < _ITERATIONS), advance, start)
    return end.theta, end.converged

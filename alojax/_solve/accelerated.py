"""The accelerated proximal gradient method (Beck and Teboulle 2009), with restarts (O'Donoghue and Candès 2015).

On a large, well-conditioned problem it finds the structure for less than a few factorizations cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._precision import by_precision
from .._problem import Problem
from ..penalties._base import Structured
from .envelope import Duals, units_of

_ITERATIONS, _WORTHWHILE = 1000, 100


class Flight(NamedTuple):
    """The point and the one ahead of it, each with its predictions.

    Attributes
    ----------
    age
        How many steps ago the momentum was dropped.
    stiffness
        The multiple of each coordinate's own curvature that a step assumes.
    energy
        The size of the last step that was taken, in that metric.
    """

    theta: Array
    z: Array
    ahead: Array
    z_ahead: Array
    age: Array
    stiffness: Array
    energy: Array


def take_off(problem: Problem, theta: Array) -> Flight:
    z = problem.predict(theta)
    return Flight(theta, z, theta, z, jnp.zeros(()), jnp.ones(()), jnp.full((), jnp.inf))


def advance(problem: Problem, now: Flight, curvatures: Array, prox: Callable[[Array, Array], Array]) -> Flight:
    """Take a step or, if it is too long, shorten the next. ``prox`` takes a point and each coordinate's step length."""
    g, metric = problem.slopes(now.z_ahead), now.stiffness * jnp.where(curvatures > 0, curvatures, 1)
    theta = prox(now.ahead - problem.gradient(now.ahead, g) / metric, 1 / metric)
    z, move = problem.predict(theta), theta - now.ahead
    # The curvature met is measured by slopes, since differences of the objective drown in rounding.
    bending = jnp.vdot(problem.slopes(z) - g, z - now.z_ahead)
    bending += problem.strength * (problem.form.gradient(theta) - problem.form.gradient(now.ahead)) @ move
    energy = metric @ move**2
    age = jnp.where((metric * move) @ (theta - now.theta) < 0, 0, now.age + 1)
    push = age / (age + 3)
    taken = Flight(
        theta, z, theta + push * (theta - now.theta), z + push * (z - now.z), age, 0.95 * now.stiffness, energy
    )
    refused = now._replace(stiffness=2 * now.stiffness)
    return Flight(*(jnp.where((bending <= energy) | (energy == 0), *pair) for pair in zip(taken, refused, strict=True)))


def is_worth_accelerating(problem: Problem) -> bool:
    """Whether `accelerate` applies, and is worth compiling."""
    has_prox = isinstance(problem.form, Structured) and problem.form.matrix is None
    return has_prox and not problem.loss.kinked and problem.coordinates > _WORTHWHILE


def accelerate(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """A better point, and whether the steps have become negligible, which on ill-conditioned data proves nothing."""
    form, units = problem.form, units_of(problem, theta, Duals(None, None))
    assert isinstance(form, Structured)
    # The prox takes one step length for all coefficients, but the intercept may have its own.
    penalized = form.spread(jnp.ones_like(form.arguments(theta)), len(theta)) > 0
    curvatures = jnp.where(penalized, form.arguments(units.curvatures).max(), units.curvatures)

    def prox(v: Array, steps: Array) -> Array:
        return jnp.where(
            penalized, form.spread(form.term.prox(form.arguments(v), steps[0] * problem.strength), len(v)), v
        )

    def settled(now: Flight) -> Array:
        return now.stiffness * now.energy <= by_precision(1e-16, 1e-10) * units.energy

    end, _ = lax.while_loop(
        lambda state: ~settled(state[0]) & (state[1] < _ITERATIONS),
        lambda state: (advance(problem, state[0], curvatures, prox), state[1] + 1),
        (take_off(problem, theta), jnp.zeros((), int)),
    )
    return end.theta, settled(end)

"""The accelerated proximal gradient method (Beck and Teboulle 2009), with restarts (O'Donoghue and Candès 2015).

On a large, well-conditioned problem it finds the structure for less than a few factorizations cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, dot, xp
from ..._backend.control import choose, while_loop
from ..._backend.precision import by_precision
from ...penalties._forms import Structured
from ..problem import Problem
from .envelope import Multipliers, units_of

_ITERATIONS, _WORTHWHILE = 1000, 100


class FistaState(NamedTuple):
    """The point and the extrapolated one ahead of it, each with its predictions. They may be a batch.

    Attributes
    ----------
    age
        How many steps ago the momentum was dropped.
    lipschitz
        The multiple of each coordinate's own curvature that a step assumes.
    energy
        The size of the last step that was taken, in that metric.
    """

    theta: Array
    z: Array
    ahead: Array
    z_ahead: Array
    age: Array
    lipschitz: Array
    energy: Array


def at_rest(problem: Problem, theta: Array) -> FistaState:
    z, zero = problem.predict(theta), xp.zeros(theta.shape[:-1])
    return FistaState(theta, z, theta, z, zero, zero + 1, zero + np.inf)


def advance(problem: Problem, now: FistaState, curvatures: Array, prox: Callable[[Array, Array], Array]) -> FistaState:
    """Take a step or, if it is too long, shorten the next. ``prox`` takes a point and each coordinate's step length."""
    g, metric = problem.slopes(now.z_ahead), now.lipschitz[..., None] * xp.where(curvatures > 0, curvatures, 1)
    theta = prox(now.ahead - problem.gradient(now.ahead, g) / metric, 1 / metric)
    z, move = problem.predict(theta), theta - now.ahead
    # The curvature met is measured by slopes, since differences of the objective drown in rounding.
    met = problem.inner(problem.slopes(z) - g, z - now.z_ahead)
    met += problem.strength * dot(problem.form.gradient(theta) - problem.form.gradient(now.ahead), move)
    energy = dot(metric, move**2)
    age = xp.where(dot(metric * move, theta - now.theta) < 0, 0, now.age + 1)
    momentum = (age / (age + 3))[..., None]
    ahead = theta + momentum * (theta - now.theta), z + problem.by_row(momentum) * (z - now.z)
    taken = FistaState(theta, z, *ahead, age, 0.95 * now.lipschitz, energy)
    return choose((met <= energy) | (energy == 0), taken, now._replace(lipschitz=2 * now.lipschitz))


def is_worth_accelerating(problem: Problem) -> bool:
    """Whether `accelerate` applies, and its steps cost much less than Newton's."""
    has_prox = isinstance(problem.form, Structured) and problem.form.matrix is None
    return has_prox and not problem.loss.kinked and problem.coordinates > _WORTHWHILE


def accelerate(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """A better point, and whether the steps have become negligible, which on ill-conditioned data proves nothing."""
    form, units = problem.form, units_of(problem, theta, Multipliers(None, None))
    assert isinstance(form, Structured)
    # The prox takes one step length for all coefficients, but the intercept may have its own.
    penalized = form.transposed(xp.ones_like(form.arguments(theta)), len(theta)) > 0
    curvatures = xp.where(penalized, form.arguments(units.curvatures).max(), units.curvatures)

    def prox(v: Array, steps: Array) -> Array:
        coef = form.term.prox(form.arguments(v), steps[0] * problem.strength)
        return xp.where(penalized, form.transposed(coef, len(v)), v)

    def settled(now: FistaState) -> Array:
        return now.lipschitz * now.energy <= by_precision(1e-16, 1e-10) * units.energy

    end, _ = while_loop(
        lambda state: ~settled(state[0]) & (state[1] < _ITERATIONS),
        lambda state: (advance(problem, state[0], curvatures, prox), state[1] + 1),
        (at_rest(problem, theta), xp.zeros((), int)),
    )
    return end.theta, settled(end)

"""The accelerated proximal gradient method (Beck and Teboulle 2009), with restarts (O'Donoghue and Candès 2015).

On a large, well-conditioned problem it identifies the zeros and ties for less than the cost of a few factorizations.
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
    """The iterate ``theta`` and the extrapolated point ``ahead``, each with its predictions. They may be a batch.

    Attributes
    ----------
    age
        The number of steps since the momentum was restarted.
    lipschitz
        The estimate L of the Lipschitz constant. A coordinate's step length is ``1 / (L · its curvature)``.
    energy
        ``Σ L · curvature · Δθ²`` for the last accepted step.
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
    """One step, or a doubling of L if it is too long. ``prox`` takes a point and each coordinate's step length."""
    g, metric = problem.slopes(now.z_ahead), now.lipschitz[..., None] * xp.where(curvatures > 0, curvatures, 1)
    theta = prox(now.ahead - problem.gradient(now.ahead, g) / metric, 1 / metric)
    z, move = problem.predict(theta), theta - now.ahead
    # Measure the curvature along the step by gradients, since differences of the objective are lost to rounding.
    along_step = problem.inner(problem.slopes(z) - g, z - now.z_ahead)
    along_step += problem.strength * dot(problem.form.gradient(theta) - problem.form.gradient(now.ahead), move)
    energy = dot(metric, move**2)
    age = xp.where(dot(metric * move, theta - now.theta) < 0, 0, now.age + 1)
    momentum = (age / (age + 3))[..., None]
    ahead = theta + momentum * (theta - now.theta), z + problem.by_row(momentum) * (z - now.z)
    taken = FistaState(theta, z, *ahead, age, 0.95 * now.lipschitz, energy)
    return choose((along_step <= energy) | (energy == 0), taken, now._replace(lipschitz=2 * now.lipschitz))


def is_worth_accelerating(problem: Problem) -> bool:
    """Whether `accelerate` applies, and its steps cost much less than Newton's."""
    has_prox = isinstance(problem.form, Structured) and problem.form.matrix is None
    return has_prox and not problem.loss.kinked and problem.coordinates > _WORTHWHILE


def accelerate(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """A better point, and whether the steps became negligible, which does not prove it optimal."""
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

"""Solve a problem from the solution of a nearby one, which has more rows or other hyperparameters."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._curvature.factor import Factor, generic
from .._precision import by_precision
from .._problem import Frame, Problem, centred
from ..penalties._base import Sparse
from .fit import Fit
from .newton import Step, cold_start, minimize
from .optimum import Optimum, Solution, Start, solve
from .smooth import conjugate_gradients

R = TypeVar("R")

_ITERATIONS, _PRODUCTS = 30, 40
"""Beyond so many Newton steps, or products within one, a factor of the problem's own is the better buy."""


def start_from(problem: Problem, frame: Frame, near: Fit) -> Start:
    """The fit of another model to the same data, unless it has failed or a cold start is better."""
    theta = (near.coef if near._rows is None else problem.design[: len(near.coef)] @ near.coef).T
    if frame.centre is not None:
        theta = jnp.concatenate([theta, (near.intercept + theta @ frame.centre)[..., None]], axis=-1)
    theta, cold = theta.ravel(), cold_start(problem)
    return Start(jnp.where(problem.objective(theta) < problem.objective(cold), theta, cold), None, jnp.array(True))


def solve_again(fewer: Problem, start: Start, read: Callable[[Optimum], R]) -> Solution[R]:
    """By the general solver, with the result that a cold start on those rows would give."""
    start = lax.stop_gradient(start)
    theta = start.theta.reshape(-1, len(fewer.design))
    level = theta[:, -1]
    if fewer.intercept:
        design, centre = centred(fewer.design[:-1].T, fewer.weights)
        fewer, level = fewer.replace(design=design), level + theta[:, :-1] @ centre
    # If the remaining rows did not determine a free coefficient, its start would leak the others into the fit.
    if isinstance(fewer.form, Sparse):
        theta = jnp.where(fewer.strength * (fewer.form.l1 + fewer.form.ridge.l2) > 0, theta, 0)
    elif fewer.nonsmooth:
        held = fewer.strength * fewer.form.value(start.theta) > 0
        theta = jnp.where(held & (fewer.column_squares(fewer.weights) > 0), theta, 0)
        start = start._replace(cold=~held)
    theta = theta.at[:, -1].set(level) if fewer.intercept else theta
    return solve(fewer, read, start._replace(theta=theta.ravel()))


def solve_with_shared_factor(full: Problem, fewer: Problem, theta: Array, root: Array) -> tuple[Array, Array]:
    """The predictions of a smooth problem's solution, and whether they can be trusted.

    The full problem's factor is the only one used, so under ``vmap`` all the work is in matrix products.
    """
    fewer, factor = fewer.replace(lean=True), Factor(root, jnp.zeros(()), jnp.array(True))

    probe = generic(root.any(axis=1)) @ root
    pull = full.pull(full.bend(full.derivatives(full.predict(theta))[1], full.shift(probe)))
    pull += full.penalty_hessian(theta) @ probe
    pull /= jnp.linalg.norm(root @ pull)

    def propose(theta: Array, gradient: Array, d: Array, near: Array, memory: Any) -> Step:
        direction, solved = conjugate_gradients(fewer, theta, gradient, d, factor, _PRODUCTS)
        return Step(direction, fewer.shift(direction), jnp.zeros(()), solved, jnp.array(False), None)

    theta, _, converged = minimize(fewer, theta, jnp.array(False), propose, None, _ITERATIONS)
    z = fewer.predict(theta)

    # A direction that only the missing rows determined would keep its start. It shows as a system that has no
    # solution, or a very long one, for a right-hand side with a part in every direction.
    d = fewer.derivatives(z)[1]
    found, determined = conjugate_gradients(fewer, theta, pull, d, factor, _PRODUCTS, 1e-3 / len(theta) ** 0.5)
    return z, converged & determined & (-found @ pull < by_precision(1e4, 1e2))

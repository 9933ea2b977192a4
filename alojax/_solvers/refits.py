"""Solve a problem from the solution of one that has more rows."""

from typing import Any

from .._backend.arrays import Array, put, stop_gradient, xp
from .._backend.control import choose, if_needed, opaque
from .._backend.precision import by_precision
from .._linalg.factor import RootFactor, generic
from .._model.loss import LossTerms
from ..penalties._forms import Sparse, Structured
from .least_norm import may_keep_its_start
from .newton import Position, Step, minimize, point_at
from .optimum import Read, Solution, Start, from_scratch, solve
from .options import FAST, Options
from .problem import Problem
from .smooth import newton_step, stopping_for

_ITERATIONS, _PRODUCTS = 30, 40
"""Beyond so many Newton steps, or products within one, a factor of the problem's own is the better buy."""


def solve_again(fewer: Problem, start: Start, read: Read[Any], options: Options) -> Solution[Any]:
    """By the general solver, with the result that a cold start on those rows would give."""
    start = stop_gradient(start)
    theta, centre = start.theta.reshape(-1, fewer.design.size), xp.zeros(fewer.design.size - 1)
    if fewer.intercept and not options.fast:
        design, centre = fewer.design.recentred(fewer.weights)
        fewer = fewer.replace(design=design)
    level = theta[:, -1] + theta[:, :-1] @ centre
    # If the remaining rows did not determine a free coefficient, its start would leak the others into the fit.
    if isinstance(fewer.form, Sparse):
        theta = xp.where(fewer.strength * (fewer.form.l1 + fewer.form.rest.l2) > 0, theta, 0)
    elif fewer.nonsmooth:
        held = fewer.strength * fewer.form.value(start.theta) > 0
        theta = xp.where(held & (fewer.design.squares(fewer.weights) > 0), theta, 0)
        start = start._replace(cold=~held)
    theta = put(theta, (slice(None), -1), level) if fewer.intercept else theta
    start = start._replace(theta=theta.ravel())
    if isinstance(fewer.form, Structured) and start.multipliers is not None:
        blind = opaque(may_keep_its_start, fewer)
        start = if_needed(blind, lambda: choose(blind, stop_gradient(from_scratch(fewer)), start), lambda: start)
    found = solve(fewer, read, start, options)
    theta = found.theta.reshape(theta.shape)
    return found._replace(theta=put(theta, (slice(None), -1), theta[:, -1] - theta[:, :-1] @ centre).ravel())


def solve_with_shared_factor(full: Problem, batch: Problem, theta: Array, factor: RootFactor) -> tuple[Array, Array]:
    """For a batch of smooth problems with fewer rows: their predictions, and whether those can be trusted.

    The full problem's factor is the only one used, so all the work is in matrix products.
    """
    count, (_, z, unit_terms) = len(batch.weights), point_at(full, theta)
    shares = xp.where(full.weights > 0, batch.weights / full.weights, 0)
    terms = LossTerms(*(shares.reshape(shares.shape + (1,) * (each.ndim - 1)) * each for each in unit_terms))
    start = Position(xp.tile(theta, (count, 1)), xp.broadcast_to(z, (count, *z.shape)), terms)

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, memory: Any) -> Step:
        direction, solved = newton_step(problem, theta, gradient, d, factor, _PRODUCTS)
        return Step(direction, problem.shift(direction), xp.zeros(len(theta)), solved, xp.zeros_like(solved), None)

    end, _, converged = minimize(batch, start, xp.array(False), propose, None, stopping_for(FAST, _ITERATIONS))

    # A direction that only the missing rows determined would keep its start. It shows as a system that has no
    # solution, or a very long one, for a right-hand side with a part in every direction.
    probe = full.hessian_times(theta, unit_terms.d, generic(xp.any(factor.root, axis=1)) @ factor.root)
    probes = xp.tile(probe / xp.linalg.norm(factor.whiten(probe)), (count, 1))
    found, determined = newton_step(batch, end.theta, probes, end.terms.d, factor, _PRODUCTS, 1e-3 / len(theta) ** 0.5)
    return end.z, converged & determined & (-xp.vecdot(found, probes) < by_precision(1e4, 1e2))

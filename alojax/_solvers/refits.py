"""Solve a problem from the solution of one that has more rows."""

from typing import Any

from .._backend.arrays import put, stop_gradient, xp
from .._backend.control import choose, if_needed, opaque
from ..penalties._forms import Sparse, Structured
from ..penalties._weakly_convex import WeaklyConvex
from .least_norm import may_keep_its_start
from .optimum import Read, Solution, Start, from_scratch, solve
from .options import Options
from .problem import Problem
from .smooth.hessian_free import HessianFree


def solve_again(fewer: Problem, start: Start, read: Read[Any], options: Options) -> Solution[Any]:
    """By the general solver, with the result that a cold start on those rows would give."""
    start = stop_gradient(start)
    if isinstance(fewer, HessianFree):
        return solve(fewer, read, start, options)
    if isinstance(fewer.form, WeaklyConvex):
        start = start._replace(theta=xp.zeros(fewer.coordinates) if fewer.form.start is None else fewer.form.start)
    theta, centre = start.theta.reshape(-1, fewer.design.size), xp.zeros(fewer.design.size - 1)
    if fewer.intercept and not options.fast:
        design, centre = fewer.design.recentred(fewer.weights)
        fewer = fewer.replace(design=design)
    level = theta[:, -1] + theta[:, :-1] @ centre
    # If the remaining rows did not determine a free coefficient, its start would leak the held-out rows.
    if isinstance(fewer.form, WeaklyConvex):
        if fewer.form.start is not None:  # Without the user's start, it follows its own path from the null model.
            moved = put(theta, (slice(None), -1), level) if fewer.intercept else theta
            fewer = fewer.replace(form=fewer.form.replace(start=moved.ravel()))
    elif isinstance(fewer.form, Sparse):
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

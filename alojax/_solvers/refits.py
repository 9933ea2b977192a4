"""Solve a problem from the solution of one that has more rows."""

from typing import Any

from .._backend.arrays import put, stop_gradient, xp
from ..penalties._forms import Sparse
from .optimum import Read, Solution, Start, solve
from .options import Options
from .problem import Problem


def solve_again(fewer: Problem, start: Start, read: Read[Any], options: Options) -> Solution[Any]:
    """By the general solver, with the result that a cold start on those rows would give."""
    start = stop_gradient(start)
    theta = start.theta.reshape(-1, fewer.design.size)
    level = theta[:, -1]
    if fewer.intercept and not options.fast:
        design, centre = fewer.design.recentred(fewer.weights)
        fewer, level = fewer.replace(design=design), level + theta[:, :-1] @ centre
    # If the remaining rows did not determine a free coefficient, its start would leak the others into the fit.
    if isinstance(fewer.form, Sparse):
        theta = xp.where(fewer.strength * (fewer.form.l1 + fewer.form.rest.l2) > 0, theta, 0)
    elif fewer.nonsmooth:
        held = fewer.strength * fewer.form.value(start.theta) > 0
        theta = xp.where(held & (fewer.design.squares(fewer.weights) > 0), theta, 0)
        start = start._replace(cold=~held)
    theta = put(theta, (slice(None), -1), level) if fewer.intercept else theta
    return solve(fewer, read, start._replace(theta=theta.ravel()), options)

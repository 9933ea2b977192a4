"""Solving one problem many times: the shared setup, and refits from a warm start."""

from typing import Any, NamedTuple

from .._backend.arrays import Array, put, stop_gradient, xp
from .._backend.control import choose, if_needed, opaque
from .._inputs.checks import Data
from .._model.model import Model
from ..penalties._forms import L1, Structured
from ..penalties._weakly_convex import WeaklyConvex
from .fit import Fit, as_fit
from .least_norm import may_have_hidden_ties
from .optimum import Read, Solution, Start, from_scratch, lifted, solve
from .options import GENERAL, Options
from .problem import Coordinates, Problem, pose
from .smooth.hessian_free import by_cost
from .smooth.row_space import RowSpace, is_wide, row_space


class Prepared(NamedTuple):
    """A problem and, for wide data under a ridge penalty, its row space, which contains every refit's solution too."""

    given: Problem
    coordinates: Coordinates
    space: RowSpace | None

    @property
    def problem(self) -> Problem:
        """The problem to solve."""
        return self.given if self.space is None else self.space.narrow

    @property
    def start(self) -> Array | None:
        """The user's start in the coordinates of `problem`, if there is one."""
        start = self.coordinates.start
        return start if start is None or self.space is None else self.space.project(start)

    def fit(self, solution: Solution[Any], differentiable: bool = True, ties: bool = True) -> Fit:
        """The `Fit` for a solution of `problem`."""
        whole = solution if self.space is None else lifted(self.given, self.space, solution, differentiable)
        return as_fit(self.given, self.coordinates, whole.theta, whole.status, ties)


def prepare(model: Model, data: Data, options: Options = GENERAL) -> Prepared:
    """Join a checked model to its data."""
    problem, coordinates = pose(model, data)
    problem = problem if options.exact else by_cost(problem, model, data)
    return Prepared(problem, coordinates, row_space(problem) if is_wide(problem, options) else None)


def solve_again(fewer: Problem, start: Start, read: Read[Any], options: Options) -> Solution[Any]:
    """Refit on ``fewer`` rows by the general solver, from a warm start but with the result of a cold one."""
    start = stop_gradient(start)
    if fewer.hessian_free:
        return solve(fewer, read, start, options)
    if isinstance(fewer.form, WeaklyConvex):
        start = start._replace(theta=xp.zeros(fewer.coordinates) if fewer.form.start is None else fewer.form.start)
    theta, centre = start.theta.reshape(-1, fewer.design.size), xp.zeros(fewer.design.size - 1)
    if fewer.intercept and not options.fast:
        design, centre = fewer.design.recentred(fewer.weights)
        fewer = fewer.replace(design=design)
    level = theta[:, -1] + theta[:, :-1] @ centre  # the intercept for the recentred design
    # Restart unpenalized coefficients at 0: the start of one that these rows do not determine would leak held-out rows.
    if isinstance(fewer.form, WeaklyConvex):
        if fewer.form.start is not None:  # otherwise it follows its own path from the null model
            moved = put(theta, (slice(None), -1), level) if fewer.intercept else theta
            fewer = fewer.replace(form=fewer.form.replace(start=moved.ravel()))
    elif isinstance(fewer.form, L1):
        theta = xp.where(fewer.strength * (fewer.form.l1 + fewer.form.rest.l2) > 0, theta, 0)
    elif fewer.nonsmooth:
        penalized = fewer.strength * fewer.form.value(start.theta) > 0
        theta = xp.where(penalized & (fewer.design.squares(fewer.weights) > 0), theta, 0)
        start = start._replace(cold=~penalized)
    theta = put(theta, (slice(None), -1), level) if fewer.intercept else theta
    start = start._replace(theta=theta.ravel())
    if isinstance(fewer.form, Structured) and start.multipliers is not None:
        hidden = opaque(may_have_hidden_ties, fewer)
        start = if_needed(hidden, lambda: choose(hidden, stop_gradient(from_scratch(fewer)), start), lambda: start)
    found = solve(fewer, read, start, options)
    theta = found.theta.reshape(theta.shape)
    return found._replace(theta=put(theta, (slice(None), -1), theta[:, -1] - theta[:, :-1] @ centre).ravel())

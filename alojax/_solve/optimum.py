"""The optimum as a differentiable function of the problem.

Solvers only find a point. Around it every problem is a smooth one in few coordinates: the active columns under an ℓ1
penalty, the row space of wide data, the problem with stiff springs for its kinks, or the problem itself. The optimality
test, the implicit derivative and whatever is read off the optimum are written once, for that smooth problem.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._batch import opaque, rung_for, switch
from .._curvature.factor import Factor, factorize
from .._curvature.hessian import on_gauge
from .._curvature.rowspace import RowSpace, is_wide, row_space
from .._precision import LOST_DIGITS
from .._problem import Problem
from .._sets import row_sums
from .._status import Status, first_failure, flag
from ..penalties._base import Diagonal, LeastL1, Sparse
from .envelope import Duals, first_duals, gradient_at, on_structure, slopes_of, stiffened
from .least_l1 import solve_least_l1
from .newton import cold_start, relative_size, tolerance
from .smooth import solve_smooth
from .sparse import outgrows_rungs, solve_sparse, support_of, support_rungs
from .stops import COARSE_ERROR
from .working_set import columns_used, solve_nonsmooth, working_set, working_sizes

R = TypeVar("R")


class Support(NamedTuple):
    """The ℓ1 problem behind a smooth one, whose coordinates are those at ``index`` or, if that is None, a row space."""

    problem: Problem
    theta: Any
    index: Any


class Optimum(NamedTuple):
    """A smooth problem, its differentiable solution, and the factor of its Hessian there, which is a constant."""

    problem: Problem
    theta: Array
    factor: Factor
    support: Support | None = None


class Start(NamedTuple):
    """Where a solver begins. Unless ``cold``, that is a nearby solution, with its factor if it is smooth."""

    theta: Array
    root: Array | None
    cold: Array
    duals: Any = None


class Solution(NamedTuple, Generic[R]):
    """The optimum in the problem's own coordinates, and what was read off it."""

    theta: Array
    factor: Factor | None
    status: Array
    reading: R
    duals: Any = None

    def as_start(self) -> Start:
        """For a nearby problem."""
        return Start(self.theta, None if self.factor is None else self.factor.root, jnp.array(False), self.duals)


def from_scratch(problem: Problem) -> Start:
    """A cold start, of the same shapes as a warm one."""
    theta = cold_start(problem)
    if problem.nonsmooth:
        return Start(theta, None, jnp.array(True), first_duals(problem, theta))
    size = len(problem.design) if problem.shares_factor else problem.coordinates
    return Start(theta, None if isinstance(problem.form, Sparse) else jnp.zeros((size, size)), jnp.array(True))


def solve(problem: Problem, read: Callable[[Optimum], R], start: Start | None = None) -> Solution[R]:
    """Find the optimum and apply ``read``, whose result may have one entry per row but none per coordinate."""
    if is_wide(problem):
        space = row_space(problem)
        start = start and Start(space.project(start.theta), None, jnp.array(True), start.duals)
        return lifted(problem, space, solve(space.narrow, read, start))
    if problem.nonsmooth:
        theta, _, cold, duals = start or from_scratch(problem)
        return _on_structure(problem, *opaque(solve_nonsmooth, problem, theta, duals, cold), read)
    if isinstance(problem.form, LeastL1):
        return _on_support(problem, *opaque(solve_least_l1, problem), read)
    if isinstance(problem.form, Sparse):
        theta, converged = opaque(_run_sparse, problem, start)
        return _on_support(problem, theta, converged, read)
    theta, factor, converged = opaque(_run_smooth, problem, start)
    return _certified(problem, theta, converged, read, factor)._replace(factor=factor)


def revisit(problem: Problem, solution: Solution[Any], read: Callable[[Optimum], R]) -> R:
    """Read something more off the solution of a problem that is not wide."""
    if solution.factor is not None:
        return read(Optimum(problem, solution.theta, solution.factor))
    if problem.nonsmooth:
        theta, duals = lax.stop_gradient((solution.theta, solution.duals))
        return _on_structure(problem, theta, duals, solution.status == Status.OK, read).reading
    return _on_support(problem, lax.stop_gradient(solution.theta), solution.status == Status.OK, read).reading


def _run_smooth(problem: Problem, start: Start | None) -> tuple[Array, Factor, Array]:
    theta, root, cold, _ = start or from_scratch(problem)
    root = from_scratch(problem).root if root is None else root
    assert root is not None
    theta, factor, converged = solve_smooth(problem, theta, root, cold)
    if start is not None:
        # No step changes what a start holds in directions that this problem does not see, so take that out.
        moved = problem.shift(theta)
        pull = problem.pull(problem.bend(problem.derivatives(moved + problem.offset)[1], moved))
        seen = factor.solve(pull + problem.strength * jax.jvp(problem.form.gradient, (theta,), (theta,))[1])
        theta = jnp.where(factor.root.any(axis=1).all(), theta, seen)
    return theta, factor, converged


def _run_sparse(problem: Problem, start: Start | None) -> tuple[Array, Array]:
    theta, _, cold, _ = start or from_scratch(problem)
    return solve_sparse(problem, theta, cold)


def _gather(problem: Problem, theta: Array, support: Array, index: Array) -> Problem:
    """The smooth problem in the coordinates ``index`` that are in the support, whose signs make the ℓ1 term linear."""
    assert isinstance(problem.form, Sparse)
    used = support[index]
    form = Diagonal(used * problem.form.ridge.l2[index], (problem.form.l1 * jnp.sign(theta))[index])
    return problem.replace(design=problem.design[index] * used[:, None], form=form, intercept=False)


def _on_support(problem: Problem, theta: Array, converged: Array, read: Callable[[Optimum], R]) -> Solution[R]:
    if isinstance(problem.form, LeastL1):
        # A strength that tells the support from the free coordinates, and is too small to move anything.
        problem = problem.replace(form=problem.form.lasso, strength=jnp.asarray(1e4 * jnp.finfo(theta.dtype).tiny))
    form = problem.form
    assert isinstance(form, Sparse)
    support = support_of(problem, theta)
    order = jnp.argsort(~support)

    def reader(index: Array | None) -> Callable[[Optimum], R]:
        return lambda optimum: read(optimum._replace(support=Support(problem, theta, index)))

    def gathered(rung: int) -> Solution[R]:
        index = order[:rung]
        found = _certified(_gather(problem, theta, support, index), theta[index], converged, reader(index))
        return found._replace(
            theta=jnp.zeros_like(theta).at[index].set(jnp.where(support[index], found.theta, 0)),
            status=flag(support.sum() > rung, Status.SINGULAR, found.status),
        )

    def spanned() -> Solution[R]:
        face = problem.replace(form=Diagonal(form.ridge.l2, form.l1 * jnp.sign(theta), form.ridge.free))
        space = row_space(face, support)
        return lifted(face, space, _certified(space.narrow, space.project(theta), converged, reader(None)))

    rungs = support_rungs(problem)
    branches = [functools.partial(gathered, rung) for rung in rungs] + [spanned] * outgrows_rungs(problem)
    return switch(rung_for(support.sum(), rungs), branches)


def _on_structure(
    problem: Problem, theta: Array, duals: Duals, converged: Array, read: Callable[[Optimum], R]
) -> Solution[R]:
    def within(size: int) -> Solution[R]:
        columns = working_set(problem, theta, duals, size)
        near = columns.take(theta)
        stiff = stiffened(columns.problem, near, duals)
        found = _certified(stiff, near, converged, read)
        exact = opaque(on_structure, stiff, found.theta) + (found.theta - lax.stop_gradient(found.theta))
        return found._replace(theta=columns.put(exact), duals=duals)

    sizes = working_sizes(problem)
    return switch(rung_for(columns_used(problem, theta), sizes[:-1]), [functools.partial(within, x) for x in sizes])


def lifted(problem: Problem, space: RowSpace, found: Solution[R], differentiable: bool = True) -> Solution[R]:
    """The solution of a wide problem, from that of its narrow one."""
    theta = space.lift(found.theta)
    if differentiable:
        theta += space.escape(problem, slopes_of(space.narrow, found.theta, found.duals))
    status = first_failure(flag(~space.accurate, Status.SINGULAR), found.status)
    return found._replace(theta=theta, factor=None, status=status)


def _certified(
    problem: Problem, theta: Array, converged: Array, read: Callable[[Optimum], R], factor: Factor | None = None
) -> Solution[R]:
    theta, factor, status, ignored = opaque(_certify, problem, theta, converged, factor)
    problem = problem.replace(ignored=ignored)
    theta = _implicit(problem, theta, factor)
    return Solution(theta, None, status, read(Optimum(problem, theta, factor)))


def _certify(
    problem: Problem, theta: Array, converged: Array, factor: Factor | None
) -> tuple[Array, Factor, Array, Array]:
    """Apply the optimality test, and take the Newton step that it computes."""
    z = problem.predict(theta)
    g, d = problem.derivatives(z)
    factor = factorize(problem, theta, d) if factor is None else factor
    step = factor.solve(gradient_at(problem, theta, g))
    size = relative_size(problem, z, g, d, problem.shift(step))

    status = flag(~(converged & (size < tolerance())), Status.NOT_CONVERGED)
    inaccurate = factor.error > (LOST_DIGITS if problem.coarse is None else COARSE_ERROR)
    status = flag((converged & ~factor.definite) | inaccurate, Status.SINGULAR, status)
    if not problem.quadratic:
        # A fit that runs off to infinity ends up ill-conditioned too, but that is not the cause.
        status = flag(~converged, Status.NOT_CONVERGED, status)
    if problem.loss.kinked:
        # Its solver has proved optimality. A piecewise linear objective may well be flat there, as a median's is.
        status, step, size = flag(~converged, Status.NOT_CONVERGED), jnp.zeros_like(step), jnp.zeros(())
        factor = factor._replace(error=jnp.where(factor.definite, factor.error, jnp.inf))
    status = flag(~jnp.isfinite(size + problem.losses(z).sum()), Status.NOT_FINITE, status)
    # From here on a row of no weight is ignored only if it must be, since the derivative in its weight is wanted.
    overflows = ~jnp.isfinite(row_sums(jax.vmap(problem.loss)(problem.y, z)))
    return on_gauge(problem, theta - step), factor, status, problem.ignored & overflows


def _implicit(problem: Problem, theta: Array, factor: Factor) -> Array:
    """``theta``, with the derivatives of all orders that follow from the gradient's staying 0."""

    def gradient(theta: Array) -> Array:
        return problem.gradient(theta, problem.slopes(problem.predict(theta)))

    def solve_linear(hessian: Callable[[Array], Array], vector: Array) -> Array:
        return lax.custom_linear_solve(hessian, vector, lambda _, right: factor.solve(right), symmetric=True)

    return lax.custom_root(gradient, theta, lambda _, found: found, solve_linear)

"""From a problem to its optimum, as a differentiable function of the problem.

Solvers only find a point. Around it every problem is a smooth one in few coordinates: the active columns under an ℓ1
penalty, the row space of wide data, a tight Moreau envelope of its kinks, or the problem itself. The optimality test,
the implicit derivative and the `LocalModel` are written once, for that smooth problem.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .._backend.arrays import Array, anywhere, overwrite, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.control import at_size, choose, cond, if_needed, opaque, while_loop
from .._backend.derivatives import implicit
from .._data.status import Status, first_failure, flag
from .._linalg.factor import Factor
from ..penalties._forms import L1, Diagonal, LeastL1, Nonsmooth
from ..penalties._weakly_convex import WeaklyConvex
from .coupled.coupling import is_settled
from .hessian import factorize
from .kinked.envelope import Multipliers, first_multipliers, gradient_at, slopes_of, tightened, with_exact_structure
from .kinked.resolution import least_strength, resolved
from .kinked.simplex import solve_linear_program
from .kinked.working_set import columns_needed, solve_nonsmooth, working_set, working_sizes
from .l1.active_set import may_need_row_space, solve_l1, support_of, support_sizes, uses_all_columns
from .l1.least_l1 import solve_least_l1
from .least_norm import least_norm, may_have_hidden_ties
from .local_model import LocalModel, Restrict, Support, local_model, unrestricted
from .newton import cold_start, relative_size, tolerance
from .nonconvex.continuation import follow_path
from .options import GENERAL, Options, allowed_error, allows_flat
from .problem import Problem
from .smooth.hessian_free import HessianFree, ready
from .smooth.newton_cg import is_l1_negligible, is_negligible, is_stationary, no_factor, solve_smooth
from .smooth.row_space import RowSpace, is_wide, row_space
from .smooth.truncated_newton import IterativeFactor, active_in, alone, optimality, solve_each
from .solution_set import touches_linear_part

R = TypeVar("R")
Read = Callable[[LocalModel], R] | None
"""A function to evaluate on the local model. In JAX that model is padded, so the result must not depend on its size."""
_WORTH_TWO_SIZES = 1e9
"""For a Hessian of fewer operations, a second padded size would save far less time than it takes to compile."""


class Start(NamedTuple):
    """A solver's starting point. Unless ``cold`` it is a nearby problem's solution, with its factor or multipliers."""

    theta: Array
    cold: Array
    factor: Factor | None = None
    multipliers: Multipliers | None = None


class Solution(NamedTuple, Generic[R]):
    """The optimum in the problem's coordinates, its status, and the ``reading``, which is the result of a `Read`."""

    theta: Array
    status: Array
    reading: R
    factor: Factor | None = None
    multipliers: Multipliers | None = None

    def as_start(self) -> Start:
        """This solution as a warm start for a nearby problem."""
        return Start(self.theta, xp.array(False), self.factor, self.multipliers)


def from_scratch(problem: Problem) -> Start:
    """A cold start, which in JAX has the shapes of a warm one."""
    theta, cold = cold_start(problem), xp.array(True)
    if problem.nonsmooth:
        return Start(theta, cold, None, first_multipliers(problem, theta))
    needs_none = on_host() or isinstance(problem.form, Nonsmooth) or problem.hessian_free
    return Start(theta, cold, None if needs_none else no_factor(problem))


def solve(
    problem: Problem, read: Read[Any] = None, start: Start | None = None, options: Options = GENERAL
) -> Solution[Any]:
    """Find the optimum, test it, and ``read`` its local model."""
    if is_wide(problem, options):
        space = row_space(problem)
        start = start and Start(space.project(start.theta), xp.array(True), None, start.multipliers)
        return lifted(problem, space, solve(space.narrow, read, start, options))
    if isinstance(problem, HessianFree):
        return _without_hessian(problem, read, start or from_scratch(problem))
    found = opaque(_find, problem, start, options)
    return examine(problem, found, read, options)


def solve_from(
    problem: Problem, theta: Array | None, read: Read[Any] = None, options: Options = GENERAL
) -> Solution[Any]:
    """`solve` from the user's start, if there is one. Where the solver fails from there, it starts from scratch."""
    if theta is None or problem.nonconvex or (problem.quadratic and not isinstance(problem.form, L1)):
        return solve(problem, read, None, options)
    if is_wide(problem, options):
        space = row_space(problem)
        return lifted(problem, space, solve_from(space.narrow, space.project(theta), read, options))
    if problem.hessian_free:
        usable = xp.isfinite(theta).all() & (problem.strength > 0)
        return solve(problem, read, Start(xp.where(usable, theta, 0), xp.array(False)), options)
    return examine(problem, opaque(_find_from, problem, theta, options), read, options)


def _find_from(problem: Problem, theta: Array, options: Options) -> Solution[None]:
    """Run the solver from ``theta``, and again from a cold start if that fails."""
    scratch, objective = from_scratch(problem), problem.objective(theta)
    usable = xp.isfinite(objective) & ~may_have_hidden_ties(problem)
    cold = objective > problem.objective(scratch.theta)
    given = Start(theta, cold, None, scratch.multipliers and first_multipliers(problem, theta))

    def attempt(state: tuple[Solution[None], Array]) -> tuple[Solution[None], Array]:
        return _find(problem, choose(state[1] == 0, given, scratch._replace(factor=None)), options), state[1] + 1

    # As a loop, both attempts share one compiled solver.
    unsolved = Solution(scratch.theta, xp.array(Status.NOT_CONVERGED, np.int32), None, *scratch[2:])
    first = (unsolved, xp.where(usable, 0, 1))
    return while_loop(lambda state: (state[0].status != Status.OK) & (state[1] < 2), attempt, first)[0]


def _find(problem: Problem, start: Start | None, options: Options) -> Solution[None]:
    """Run the solver for the problem's form. The status says only whether it converged."""
    factor = multipliers = None
    if problem.nonconvex:
        return _by_continuation(problem, options)
    if isinstance(problem.form, LeastL1):
        theta, converged = solve_least_l1(problem)
    elif problem.nonsmooth:
        theta, cold, _, multipliers = start or from_scratch(problem)
        problem = resolved(problem, least_strength(problem))
        theta, multipliers, converged = solve_nonsmooth(problem, theta, multipliers, cold, options)
        if on_host() and not converged and (vertex := solve_linear_program(problem)):
            theta, multipliers, converged = vertex.theta, vertex.multipliers, np.array(True)
    elif isinstance(problem.form, L1):
        theta, converged = solve_l1(problem, *(start or from_scratch(problem))[:2], options)
    else:
        theta, cold, factor, _ = start or from_scratch(problem)
        (theta, _, terms), factor, converged = solve_smooth(problem, theta, factor, cold, options)
        if start is not None and not allows_flat(problem, options):
            theta = _project_out_null_space(problem, theta, terms.d, factor)
    found = Solution(theta, flag(~converged, Status.NOT_CONVERGED), None, factor, multipliers)
    if problem.nonsmooth:
        return with_ties_broken(problem, found)
    return _least_norm_if_flat(problem, found, options) if allows_flat(problem, options) else found


def _by_continuation(problem: Problem, options: Options) -> Solution[None]:
    """Solve a nonconvex problem along its path. The method of multipliers refines a result of proximal steps."""
    assert isinstance(problem.form, WeaklyConvex)
    theta, converged, _ = follow_path(problem, cold_start(problem))
    if problem.form.as_sparse() is None:
        theta, _, converged = solve_nonsmooth(_near(problem, theta), theta, None, xp.array(False), options)
    return Solution(theta, flag(~converged, Status.NOT_CONVERGED), None, None, Multipliers(None, None))


def _near(problem: Problem, theta: Array) -> Problem:
    """The problem that equals a `nonconvex` one near a point, with a form that the convex solvers accept."""
    assert isinstance(problem.form, WeaklyConvex)
    form, strength = problem.form.near(theta, problem.strength, problem.weights)
    return problem.replace(form=form, strength=strength)


def _without_hessian(problem: HessianFree, read: Read[Any], start: Start) -> Solution[Any]:
    """Solve by Hessian–vector products. The last step is the optimality test. A start's principal axes are reused."""
    constant = stop_gradient(problem)
    held = (
        start.factor.problem.weighted(constant.weighting)
        if isinstance(start.factor, IterativeFactor)
        else ready(constant)
    )
    found = opaque(solve_each, held, alone(constant), start.theta)
    theta, converged = problem.on_gauge(found.theta[0]), found.converged[0]
    factor = IterativeFactor(xp.zeros(()), converged, held, theta)
    if not on_host():
        problem = problem.replace(ignored=_overflowing(constant, found.z[0]))
    theta = implicit(
        functools.partial(optimality, problem, active_in(constant, theta), xp.sign(theta)), theta, factor.solve
    )
    reading = None
    if read is not None:
        _, g, d = problem.terms(z := problem.predict(theta))
        reading = read(LocalModel(problem, theta, factor, z, g, d, factor.finish))
    return Solution(theta, flag(~converged, Status.NOT_CONVERGED), reading, factor)


def with_ties_broken(problem: Problem, found: Solution[None]) -> Solution[None]:
    """Replace a solution of a nonsmooth problem by that of least norm. For a lasso, see `break_l1_ties`."""
    theta, multipliers = least_norm(problem, found.theta, found.multipliers, found.status == Status.OK)
    return found._replace(theta=theta, multipliers=multipliers)


def _least_norm_if_flat(problem: Problem, found: Solution[None], options: Options) -> Solution[None]:
    """The solution of least norm under a partly linear loss. Its Hessian may be singular, so test the gradient."""
    if on_host() and found.status == Status.OK and found.factor is not None and found.factor.is_explicit:
        regular = found.factor.definite and not found.factor.is_singular()
        if regular and not touches_linear_part(problem, problem.predict(found.theta)):
            return found
    stationary, failed = is_stationary(problem, found.theta), found.status != Status.OK
    stationary &= ~if_needed(failed, lambda: failed & is_l1_negligible(problem, found.theta), lambda: failed)
    theta, factor = least_norm(problem, found.theta, None, stationary)[0], found.factor
    if on_host() and stationary and factor is not None and not is_stationary(problem, theta):
        # A long step along a flat direction has lost digits. Solving again from here restores them.
        (again, _, _), _, _ = solve_smooth(problem, theta, None, np.array(False), options)
        theta = least_norm(problem, again, None, is_stationary(problem, again))[0]
    if factor is not None:
        stale = anywhere(theta != found.theta) | (stationary & failed)
        d = problem.terms(problem.predict(theta)).d
        factor = cond(stale, lambda: factorize(problem, theta, d, options), lambda: factor)
    return Solution(theta, flag(stationary, Status.OK, found.status), None, factor)


def _project_out_null_space(problem: Problem, theta: Array, d: Array, factor: Factor) -> Array:
    """Remove a warm start's part in the Hessian's null space, which no Newton step changes."""
    singular = factor.is_singular()
    seen = if_needed(singular, lambda: factor.solve(problem.hessian_times(theta, d, theta)), lambda: theta)
    return xp.where(singular, seen, theta)


def examine(problem: Problem, found: Solution[Any], read: Read[Any], options: Options = GENERAL) -> Solution[Any]:
    """Test a point that any solver has found for a problem that is not wide, and ``read`` its local model."""
    theta, converged, factor, multipliers = stop_gradient((found.theta, found.status == Status.OK, *found[3:]))
    problem = _near(problem, theta) if problem.nonconvex else problem
    if problem.nonsmooth:
        assert multipliers is not None
        return _on_structure(resolved(problem, least_strength(problem)), theta, multipliers, converged, read, options)
    if isinstance(problem.form, L1 | LeastL1):
        return _on_support(problem, theta, converged, read, options)
    return _tested_and_read(problem, theta, converged, read, options, factor)


def revisit(
    problem: Problem, solution: Solution[Any], read: Callable[[LocalModel], R], options: Options = GENERAL
) -> R:
    """Evaluate ``read`` on the local model of a solution that has already been tested."""
    if solution.factor is not None:
        return read(local_model(problem, solution.theta, solution.factor))
    return examine(problem, solution, read, options).reading


def lifted(problem: Problem, space: RowSpace, found: Solution[R], differentiable: bool = True) -> Solution[R]:
    """The solution of a wide problem, from that of its narrow one."""
    theta = space.lift(found.theta)
    if differentiable and not on_host():
        theta += space.escape(problem.strength, slopes_of(space.narrow, found.theta, found.multipliers))
    status = first_failure(flag(~space.accurate, Status.SINGULAR), found.status)
    return found._replace(theta=theta, factor=None, status=status)


def _on_support(problem: Problem, theta: Array, converged: Array, read: Read[Any], options: Options) -> Solution[Any]:
    """Test an ℓ1 solution as that of a smooth problem on its support, or on that support's row space if it is wide."""
    if isinstance(problem.form, LeastL1):
        # A negligible but positive strength, so that `support_of` can tell penalized coordinates from free ones.
        problem = problem.replace(form=problem.form.rest, strength=xp.asarray(1e4 * np.finfo(theta.dtype).tiny))
    form = problem.form
    assert isinstance(form, L1)
    support, slope = support_of(problem, theta), form.l1 * xp.sign(theta)  # the signs make the ℓ1 term linear
    order, count = xp.argsort(~support, stable=True), total(1 * support)

    def gathered(size: int) -> Solution[Any]:
        index: Any = slice(None) if uses_all_columns(problem, size) else order[:size]
        used = support[index]
        smooth = problem.replace(
            design=problem.design.columns(index, used),
            form=Diagonal(used * form.rest.l2[index], slope[index]),
            intercept=False,
        )
        behind, restrict = Support(problem, theta, xp.arange(len(theta))[index]), lambda rows: rows[:, index] * used
        found = _tested_and_read(smooth, theta[index], converged, read, options, None, behind, restrict)
        whole = overwrite(xp.zeros_like(theta), index, xp.where(used, found.theta, 0))
        return Solution(whole, flag(count > size, Status.SINGULAR, found.status), found.reading)

    def spanned() -> Solution[Any]:
        smooth = problem.replace(form=Diagonal(form.rest.l2, slope, form.rest.free))
        space, behind = row_space(smooth, support), Support(problem, theta, None)
        found = _tested_and_read(
            space.narrow, space.project(theta), converged, read, options, None, behind, space.restrict
        )
        return lifted(smooth, space, found)

    sizes = support_sizes(problem, options)
    if not options.fast and problem.design.rows * sizes[-1] ** 2 < _WORTH_TWO_SIZES:
        sizes = sizes[-1:]
    return at_size(count, sizes, gathered, spanned if may_need_row_space(problem, options) else None)


def _on_structure(
    problem: Problem, theta: Array, multipliers: Multipliers, converged: Array, read: Read[Any], options: Options
) -> Solution[Any]:
    """Test a solution of a nonsmooth problem as that of its `tightened` problem, on a working set."""

    def within(size: int) -> Solution[Any]:
        columns = working_set(problem, theta, multipliers, size)
        near = columns.take(theta)
        smooth = tightened(columns.problem, near, multipliers)
        found = _tested_and_read(smooth, near, converged, read, options, restrict=columns.restrict)
        exact = opaque(with_exact_structure, smooth, found.theta) + (found.theta - stop_gradient(found.theta))
        return Solution(columns.put(exact), found.status, found.reading, None, multipliers)

    return at_size(columns_needed(problem, theta, room=1 / 8), working_sizes(problem), within)


def _tested_and_read(
    problem: Problem,
    theta: Array,
    converged: Array,
    read: Read[Any],
    options: Options,
    factor: Factor | None = None,
    support: Support | None = None,
    restrict: Restrict = unrestricted,
) -> Solution[Any]:
    """Test a smooth problem's solution, attach its implicit derivative, and ``read`` its local model."""
    theta, factor, status, ignored = opaque(_test_optimality, problem, theta, converged, factor, options)
    problem = problem.replace(ignored=ignored)
    theta = implicit(functools.partial(_gradient, problem), theta, factor.solve)
    if support is not None:
        factor = factor.on_support(support_of(support.problem, support.theta))
    return Solution(theta, status, read and read(local_model(problem, theta, factor, support, restrict)), factor)


def _gradient(problem: Problem, theta: Array) -> Array:
    return problem.gradient(theta, problem.slopes(problem.predict(theta)))


def _test_optimality(
    problem: Problem, theta: Array, converged: Array, factor: Factor | None, options: Options
) -> tuple[Array, Factor, Array, Array]:
    """Take a Newton step, which must be small. Returns the new point, the factor, the status and rows to ignore."""
    z = problem.predict(theta)
    values, g, d = problem.terms(z)
    factor, converged = factorize(problem, theta, d, options) if factor is None else factor, converged & is_settled(d)
    if problem.loss.kinked:
        # Its solver has proved optimality. A piecewise linear objective may well be flat there, as a median's is.
        status, size = flag(~converged, Status.NOT_CONVERGED), xp.zeros(())
        factor = factor.replace(error=xp.where(factor.definite, factor.error, np.inf))
    else:
        step = factor.solve(gradient := gradient_at(problem, theta, g))
        # Keep a failed point for the diagnosis.
        step = xp.where(converged, step, 0) if problem.loss.shared_count else step
        theta, size = theta - step, relative_size(problem, z, g, d, problem.shift(step))
        inaccurate = factor.error > allowed_error(factor, fast=False)
        status = flag(~(converged & (size < tolerance())), Status.NOT_CONVERGED)
        determined = factor.definite
        if allows_flat(problem, options) and factor.is_explicit:
            # Where the objective is flat the fit is valid, but ALO is not: mark the factor as inaccurate.
            determined |= is_negligible(problem, gradient, z, g, tolerance())
            factor = factor.replace(error=xp.where(factor.definite, factor.error, np.inf))
        status = flag((converged & ~determined) | inaccurate, Status.SINGULAR, status)
        if not problem.quadratic:
            # A diverging fit is ill-conditioned too, but divergence is the cause to report.
            status = flag(~converged, Status.NOT_CONVERGED, status)
    if problem.loss.shared_count:
        factor = factor.replace(definite=factor.definite & converged)  # so that ALO's check skips its refits
    status = flag(~xp.isfinite(size + total(values)), Status.NOT_FINITE, status)
    ignored = problem.ignored
    if not on_host() and problem.loss.tie_rule is None:
        ignored = _overflowing(problem, problem.joined(z, d))
    return problem.on_gauge(theta), factor, status, ignored


def _overflowing(problem: Problem, joined: Array) -> Array:
    """The ignored rows whose loss is not finite. The rest are unmasked, so that their weights have derivatives."""
    outputs = joined.shape[1] if joined.ndim == 2 else None
    return problem.ignored & ~xp.isfinite(problem.loss.terms(problem.y, joined, outputs, False).values)

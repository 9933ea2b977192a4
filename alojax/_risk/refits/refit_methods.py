"""The methods that refit a batch of sets at once. The first in `METHODS` that applies is used.

Each checks its own solutions. A set whose solution is not trusted is refitted alone, by `refit_one`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, overwrite, xp
from ..._backend.choice import batches_problems, on_host
from ..._backend.control import map_together
from ..._backend.memory import batch_size, batch_size_for_fits
from ..._data.rows import on_rows
from ..._data.status import Status
from ..._linalg.device_design import DeviceDesign
from ..._solvers.batched.batch import can_be_batched
from ..._solvers.batched.batched_refits import solve_on_own_supports, solve_with_shared_factor
from ..._solvers.batched.device_refits import DeviceRefits, has_accurate_inverse
from ..._solvers.batched.own_scales import Rescaled, can_be_rescaled, scale_ratios, solve_with_own_kernels
from ..._solvers.hessian import factorize
from ..._solvers.kinked.margin import has_margin
from ..._solvers.kinked.margin_path import MarginPaths
from ..._solvers.kinked.simplex import is_linear_program
from ..._solvers.l1 import row_path
from ..._solvers.l1.stacked import can_be_stacked, solve_stacked
from ..._solvers.newton import cold_start
from ..._solvers.nonconvex.continuation import determine_free_columns, may_condense, refit_by_paths
from ..._solvers.options import FAST, GENERAL, is_matrix_free
from ..._solvers.problem import Problem
from ..._solvers.solution_set import touches_linear_part
from ...penalties._forms import L1, Diagonal
from ...penalties._weakly_convex import WeaklyConvex
from .refit import Refits, refit_one

_SMALL_SUPPORT, _SMALL_HESSIAN = 128, 2e7
"""The most active columns, and the most operations per Hessian, for ℓ1 refits in a batch."""
_SWEPT_SUPPORT = 1024
"""The most active columns if the loss couples the rows, since no refit then forms its own Hessian."""
_CACHED_NUMBERS = 2**20
"""About what a CPU's cache holds."""
_DEPARTURES, _VERTICES = 128, 64


class RefitBatch(NamedTuple):
    """The solutions for some sets, a prediction for each row of those sets, and which solutions are trusted.

    A trusted solution that is NaN means that the refit is known not to converge.
    """

    theta: Array
    z: Array
    trusted: Array


class Shortcut(NamedTuple):
    """``run(indices, accuracy)`` refits up to ``size`` sets. The accuracy is as in `batched_refits`, and 0 is exact."""

    size: int
    run: Callable[[Array, float], RefitBatch]


class Method(NamedTuple):
    """Where a method ``applies``, ``prepare`` does the work that all batches share. It may still give up, with None.

    A method is ``cheap`` if some dozens of its refits cost about as much as the fit, so that `alo` can afford them.
    """

    applies: Callable[[Refits], bool]
    prepare: Callable[[Refits], Shortcut | None]
    cheap: bool


def shortcut_for(refits: Refits) -> Shortcut | None:
    """The first batched method that applies, prepared for these refits, or None."""
    if refits.unscaled is not None:
        return _at_own_scales(refits)
    return next(filter(None, (method.prepare(refits) for method in METHODS if method.applies(refits))), None)


def are_cheap(refits: Refits) -> bool:
    return refits.unscaled is None and any(method.cheap and method.applies(refits) for method in METHODS)


def _by_continuation(refits: Refits) -> Shortcut:
    """Under a concave penalty, each refit follows its own path of strengths from the null model."""
    problem, first = refits.problem, cold_start(refits.problem)
    assert isinstance(problem.form, WeaklyConvex)
    by_active_sets = problem.form.as_sparse() is not None

    def run(indices: Array, accuracy: float) -> RefitBatch:
        theta, converged, _ = refit_by_paths(batch := refits.without(indices), first)
        theta, z = on_rows(converged, theta, np.nan), batch.joined(batch.predict(theta))
        z = xp.where(converged, z.T, np.nan).T
        # A failure of the active-set method is final, since solving the set alone would repeat it.
        trusted = (converged | (on_host() and by_active_sets)) & determine_free_columns(batch)
        return RefitBatch(theta, refits.sets.on_own_rows(indices, z), trusted)

    if not on_host():
        return Shortcut(1, run)
    side = 2 * int(np.count_nonzero(refits.start.theta)) + 16
    rows = min(problem.offset.size, 24 * problem.design.size) if may_condense(problem) else problem.offset.size
    numbers = 4 * side * (rows + side) + 8 * (problem.coordinates + problem.offset.size)
    return Shortcut(batch_size(refits.sets.count, numbers, on_cpu=128), run)


def _is_on_device(refits: Refits) -> bool:
    """Whether X is on an accelerator, and the refits can be solved there as one `Batch`."""
    problem = refits.problem
    if not (isinstance(problem.design, DeviceDesign) and can_be_batched(problem)) or is_matrix_free(problem, GENERAL):
        return False
    return isinstance(problem.form, L1) or (_has_root(refits) and has_accurate_inverse(refits.start.factor))


def _on_device(refits: Refits) -> Shortcut:
    batch = DeviceRefits(refits.problem, refits.start.theta, refits.start.factor, refits.sets, refits.fraction)
    return Shortcut(batch.most, lambda indices, accuracy: RefitBatch(*batch.solve(np.asarray(indices), not accuracy)))


def _is_lasso_by_rows(refits: Refits) -> bool:
    lasso = isinstance(refits.problem.form, L1) and refits.problem.quadratic
    return lasso and refits.sets.single and not is_matrix_free(refits.problem, GENERAL)


def _by_row_paths(refits: Refits) -> Shortcut:
    """For the lasso under the squared loss: follow each solution exactly as its row's weight falls to 0."""
    problem, theta = refits.problem, refits.start.theta
    shared = row_path.tabulate(problem, theta)

    def run(rows: Array, accuracy: float) -> RefitBatch:
        thetas, z, trusted = row_path.follow(problem, shared, rows, refits.fraction[rows])
        return RefitBatch(thetas, overwrite(xp.zeros_like(problem.y), rows, z), trusted)

    numbers = row_path.KNOTS * row_path.working_size(problem, theta) + 4 * (problem.design.size + problem.design.rows)
    return Shortcut(batch_size(refits.sets.count, numbers, on_cpu=128), run)


def _has_small_support(refits: Refits) -> bool:
    """Whether refits under an ℓ1 penalty are quicker side by side than in turn."""
    problem = refits.problem
    if not on_host() or not ((problem.regular and isinstance(problem.form, L1)) or can_be_stacked(problem)):
        return False
    active = int(np.count_nonzero(refits.start.theta))
    if problem.coupling is not None:
        return active <= _SWEPT_SUPPORT and problem.offset.size * active <= _SMALL_HESSIAN
    return active <= _SMALL_SUPPORT and problem.offset.size * (active + 8) ** 2 <= _SMALL_HESSIAN


def _on_own_supports(refits: Refits) -> Shortcut:
    """Under an ℓ1 penalty: Newton's method for a batch, each refit on its own active columns."""
    problem, theta = refits.problem, refits.start.theta
    solve = solve_on_own_supports if problem.outputs is None else solve_stacked
    side = int(np.count_nonzero(theta)) + 16
    per_row = side if problem.coupling is None else problem.loss.coupled_numbers
    numbers = 8 * (side**2 + per_row * problem.offset.size + problem.coordinates)
    size = batch_size(refits.sets.count, numbers, on_cpu=128)
    return _by_newton(refits, size, lambda batch, accuracy: solve(problem, batch, theta, accuracy, refits.least_norm))


def _has_large_hessian(refits: Refits) -> bool:
    """Whether the Hessian is too large to factor, and the full problem's iterative solver can precondition the refits.

    That pays for single rows, which change it little. Every column must have a ridge, so that none is left
    undetermined.
    """
    factor = refits.start.factor
    return factor is not None and not factor.is_explicit and refits.sets.single and _has_full_ridge(refits.problem)


def _has_full_ridge(problem: Problem) -> bool:
    form, columns = problem.form, problem.design.size - problem.intercept
    return isinstance(form, Diagonal) and bool(problem.strength > 0 and form.l2[:columns].all())


def _has_root(refits: Refits) -> bool:
    """Whether the full fit's Hessian is factored, and so can precondition the refits."""
    factor = refits.start.factor
    return factor is not None and factor.is_explicit and not (refits.closed_form or refits.problem.shares_factor)


def _with_shared_factor(refits: Refits) -> Shortcut:
    """Newton's method for a batch, with conjugate gradients that the full fit's factor preconditions."""
    problem, (theta, _, factor, _), count = refits.problem, refits.start, refits.sets.count
    assert factor is not None
    rows, columns, loss = problem.design.rows, problem.design.size, problem.loss
    numbers = 16 * (columns + rows) * (problem.outputs or 1) ** (2 - loss.softmax)
    numbers += 2 * rows * loss.couples_rows * loss.coupled_numbers
    # Passes over the rows are quickest within the caches, but products with many columns want a wide batch.
    on_cpu = int(np.clip(_CACHED_NUMBERS // numbers, min(1 + columns // 8, 32), 128))
    size = min(count, factor.widest_batch) if factor.widest_batch else batch_size(count, numbers, on_cpu)
    return _by_newton(
        refits, size, lambda batch, accuracy: solve_with_shared_factor(problem, batch, theta, factor, accuracy)
    )


def _by_newton(refits: Refits, size: int, solve: Callable[[Problem, float], tuple[Array, Array, Array]]) -> Shortcut:
    """A method from ``solve(batch, accuracy)``, which returns solutions, predictions and which are trusted."""

    def run(indices: Array, accuracy: float) -> RefitBatch:
        batch = refits.without(indices)
        if refits.unscaled is None:
            theta, z, trusted = solve(batch, accuracy)
        else:
            _, data, _, coordinates = refits.unscaled
            assert coordinates is not None and coordinates.scale is not None
            ratios, accurate = scale_ratios(batch, data.X, coordinates.scale)
            # Solve exactly: a rough refit could stop before it moves along a direction that has lost its curvature.
            theta, z, trusted = solve(Rescaled.of(batch, ratios), 0.0)
            theta, trusted = np.column_stack(coordinates.coefficients(theta))[:, None], trusted & accurate
        return RefitBatch(theta, refits.sets.on_own_rows(indices, z), trusted & ~touches_linear_part(batch, z))

    return Shortcut(size, run)


def _at_own_scales(refits: Refits) -> Shortcut | None:
    """For a standardized model.

    Scaling a column anew is the same as changing its penalty factor, which a batch can do.
    """
    problem, start, design = refits.problem, refits.start, refits.problem.design
    if not can_be_rescaled(problem) or is_matrix_free(problem, GENERAL):
        return None
    if isinstance(problem.form, L1):
        return _on_own_supports(refits) if problem.coupling is None and _has_small_support(refits) else None
    if design.size >= design.rows:
        if not (problem.coupling is None and design.fits_on_host and _has_full_ridge(problem)):
            return None
        size = batch_size(refits.sets.count, 4 * design.rows**2 + 16 * design.size, on_cpu=128)
        return _by_newton(refits, size, lambda batch, accuracy: solve_with_own_kernels(batch, start.theta))
    factor = factorize(problem, start.theta, problem.terms(problem.predict(start.theta)).d, FAST)
    return _with_shared_factor(refits.replace(start=start._replace(factor=factor))) if factor.definite else None


def _by_simplex(refits: Refits) -> Shortcut | None:
    """For a linear program: the simplex method, from the full fit's vertex."""
    if (found := refits.solved()) is None or (simplex := found.simplex) is None:
        return None

    def run(indices: Array, accuracy: float) -> RefitBatch:
        theta, z, trusted = simplex.solve_batch(refits.without(indices), np.asarray(refits.start.theta))
        return RefitBatch(theta, refits.sets.on_own_rows(indices, z), trusted)

    return Shortcut(batch_size(refits.sets.count, simplex.numbers_each, _VERTICES), run)


def _by_margin_paths(refits: Refits) -> Shortcut | None:
    """For a kinked loss under a quadratic penalty: follow each solution exactly as its row's weight falls to 0."""
    if (found := refits.solved()) is None or found.margin is None:
        return None
    margin, places, shares = found.margin
    paths, fraction = MarginPaths(margin), np.asarray(refits.fraction) * shares

    def run(rows: Array, accuracy: float) -> RefitBatch:
        theta, z, trusted = paths.follow(places[rows], fraction[rows])
        return RefitBatch(theta, overwrite(np.zeros(len(places)), rows, z), trusted)

    return Shortcut(batch_size(refits.sets.count, paths.numbers_each, _DEPARTURES), run)


def _side_by_side(refits: Refits) -> Shortcut:
    """The general solver under ``vmap``, for a traced call on an accelerator."""

    def run(indices: Array, accuracy: float) -> RefitBatch:
        found = map_together(lambda index: refit_one(refits, index), indices)
        return RefitBatch(found.theta, refits.sets.on_own_rows(indices, found.z), found.status == Status.OK)

    return Shortcut(batch_size_for_fits(refits.sets.count, refits.problem.design.rows, refits.problem.coordinates), run)


METHODS = (
    Method(lambda refits: refits.problem.nonconvex, _by_continuation, cheap=True),
    Method(_is_on_device, _on_device, cheap=True),
    Method(_is_lasso_by_rows, _by_row_paths, cheap=True),
    Method(_has_small_support, _on_own_supports, cheap=True),
    Method(_has_root, _with_shared_factor, cheap=True),
    Method(_has_large_hessian, _with_shared_factor, cheap=False),
    Method(lambda refits: on_host() and is_linear_program(refits.problem), _by_simplex, cheap=False),
    Method(lambda refits: has_margin(refits.problem) and refits.sets.single, _by_margin_paths, cheap=False),
    Method(lambda refits: batches_problems() and refits.start.factor is None, _side_by_side, cheap=False),
)

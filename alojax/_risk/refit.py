"""The fit without a set of rows: by a batched shortcut where one applies and passes its check, else one at a time."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._backend.arrays import Array, overwrite, xp
from .._backend.choice import batches_problems, on_host
from .._backend.compilation import compiled
from .._backend.control import map_together
from .._backend.memory import batch_size, batch_size_for_fits
from .._data.rows import on_rows
from .._data.status import Status, void_unless_ok
from .._inputs.sets import Sets, training_weights
from .._linalg.factor import RootFactor
from .._linalg.matrix_free import WIDTH, MatrixFreeFactor
from .._solvers import row_path
from .._solvers.batched_refits import solve_on_own_supports, solve_with_shared_factor
from .._solvers.least_norm import even_out, ties_only_in_coefficients
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Read, Solution, Start, examine
from .._solvers.options import FAST, GENERAL, is_matrix_free
from .._solvers.problem import Problem
from .._solvers.refits import solve_again
from .._solvers.solution_set import touches_linear_part
from .._solvers.specialized import Specialized
from .._solvers.stacked import can_be_stacked, solve_stacked
from ..penalties._forms import Diagonal, LeastL1, Sparse, Structured
from .check import is_exact

R = TypeVar("R")


_WORTH_A_FAST_PATH = 1e7
"""Below so many operations per Hessian, the general solver of a problem that is not regular is as quick."""
_SMALL_SUPPORT, _SMALL_HESSIAN = 128, 2e7
"""In columns, and in operations."""
_SWEPT_SUPPORT = 1024
"""Where the loss couples the rows, no refit's Hessian is formed."""
_CACHED_NUMBERS = 2**20


class Refits(NamedTuple):
    """A problem, its solution as a start, and the sets of rows to refit it without."""

    problem: Problem
    start: Start
    sets: Sets
    fraction: Array

    def without(self, index: Array) -> Problem:
        """For one set, or a batch of them."""
        weights = training_weights(self.sets, self.problem.weights, self.fraction, index)
        return self.problem.reweighted(weights, self.sets.rescale)

    @property
    def closed_form(self) -> bool:
        """Whether the Newton step has given every prediction that a shortcut could."""
        return is_exact(self.problem) and self.sets.plain and not is_matrix_free(self.problem, GENERAL)

    @property
    def follows_paths(self) -> bool:
        lasso = isinstance(self.problem.form, Sparse) and self.problem.quadratic
        return lasso and self.sets.single and not is_matrix_free(self.problem, GENERAL)

    @property
    def has_small_support(self) -> bool:
        """Whether, on the host, refits under an ℓ1 penalty are quicker side by side than in turn."""
        problem = self.problem
        if not on_host() or not ((problem.regular and isinstance(problem.form, Sparse)) or can_be_stacked(problem)):
            return False
        active = int(np.count_nonzero(self.start.theta))
        if problem.coupling is not None:
            return active <= _SWEPT_SUPPORT and problem.offset.size * active <= _SMALL_HESSIAN
        return active <= _SMALL_SUPPORT and problem.offset.size * (active + 8) ** 2 <= _SMALL_HESSIAN

    @property
    def shares_large_hessian(self) -> bool:
        """Whether, on the host, solves with the full problem's matrix-free Hessian precondition those of the refits.

        That pays for single rows, which change it little. Ridge on every column leaves none of them undetermined.
        """
        form, columns = self.problem.form, self.problem.design.size - self.problem.intercept
        if not (isinstance(self.start.factor, MatrixFreeFactor) and isinstance(form, Diagonal) and self.sets.single):
            return False
        return bool(self.problem.strength > 0 and form.l2[:columns].all())

    @property
    def batch(self) -> int:
        """How many sets `refit_batch` takes at once, or 0 if it does not apply."""
        problem, count, rows = self.problem, self.sets.count, self.problem.design.rows
        if self.follows_paths:
            numbers = row_path.KNOTS * row_path.working_size(problem, self.start.theta) + 4 * (
                problem.design.size + rows
            )
            return batch_size(count, numbers, on_cpu=128 if on_host() else 32)
        if self.has_small_support:
            side = int(np.count_nonzero(self.start.theta)) + 16
            per_row = side if problem.coupling is None else (3 + problem.loss.shared_count) ** 2
            return batch_size(count, 8 * (side**2 + per_row * problem.offset.size + problem.coordinates), on_cpu=128)
        if self.shares_large_hessian:
            return min(count, WIDTH)
        if not isinstance(self.start.factor, RootFactor):
            return batch_size_for_fits(count, rows, problem.coordinates) if batches_problems() else 0
        if self.closed_form or problem.shares_factor:
            return 0
        numbers = 16 * (problem.design.size + rows) * (problem.outputs or 1) ** (2 - problem.loss.softmax)
        numbers += 4 * rows * problem.loss.couples_rows * (2 + problem.loss.shared_count) ** 2
        # Passes over the rows are quickest within the caches, but products with many columns want a wide batch.
        on_cpu = int(np.clip(_CACHED_NUMBERS // numbers, min(1 + problem.design.size // 8, 32), 128))
        return batch_size(count, numbers, on_cpu=on_cpu if on_host() else 32)

    @property
    def are_cheap(self) -> bool:
        """Whether, on the host, some dozens of them cost about as much as the fit did."""
        return on_host() and self.batch > 0 and not self.shares_large_hessian


class Refit(NamedTuple):
    """The fit without a set: every row's prediction, its status, what was read off, and the solution itself."""

    z: Array
    status: Array
    reading: Any
    theta: Array


class RefitBatch(NamedTuple):
    """A shortcut's solutions for some sets, predictions that hold for those sets' rows, and which it got right."""

    theta: Array
    z: Array
    trusted: Array


def has_fast_path(problem: Problem) -> bool:
    """Whether it pays to try the solvers without their fallbacks first."""
    if is_matrix_free(problem, GENERAL) or problem.shares_factor or isinstance(problem.form, LeastL1):
        return False
    return on_host() if problem.regular else problem.design.rows * problem.coordinates**2 >= _WORTH_A_FAST_PATH


def refit_one(refits: Refits, index: Array, read: Read[Any] = None, specialized: Specialized | None = None) -> Refit:
    """By the quickest solver that succeeds."""

    def with_predictions(local: LocalModel) -> tuple[Array, Any]:
        return local.z, read and read(local)

    fewer, found = refits.without(index), None
    # Only the general solver notices a free column that the remaining rows leave undetermined.
    if specialized and (fewer.loss.kinked or _all_penalized(fewer)) and (quick := specialized(fewer, refits.start)):
        found = quick.solution._replace(reading=(quick.z, None))
        found = examine(fewer, found, with_predictions) if read else found
    if not _succeeded(found) and on_host() and has_fast_path(fewer) and _all_penalized(fewer):
        found = solve_again(fewer, refits.start, with_predictions, FAST)
    if found is None or not _succeeded(found):
        found = solve_again(fewer, refits.start, with_predictions, GENERAL)
    theta, status, (z, reading) = found.theta, found.status, found.reading
    if ties_only_in_coefficients(fewer):
        theta = even_out(fewer, theta, status == Status.OK)
        z += fewer.shift(theta - found.theta)
    return Refit(void_unless_ok(status, fewer.joined(z)), status, reading, theta)


@compiled
def shared_by_paths(refits: Refits) -> row_path.Shared | None:
    return row_path.tabulate(refits.problem, refits.start.theta) if refits.follows_paths else None


@compiled
def refit_batch(refits: Refits, shared: row_path.Shared | None, indices: Array, accuracy: float = 0.0) -> RefitBatch:
    """By the shortcut that applies. Rows outside these sets are predicted as 0."""
    problem, start, sets, fraction = refits
    if shared is not None:
        theta, z, trusted = row_path.follow(problem, shared, indices, fraction[indices])
        return RefitBatch(theta, overwrite(xp.zeros_like(problem.y), indices, z), trusted)
    batch = refits.without(indices)
    if isinstance(start.factor, RootFactor) or (start.factor is not None and refits.shares_large_hessian):
        theta, z, trusted = solve_with_shared_factor(problem, batch, start.theta, start.factor, accuracy)
    elif refits.has_small_support:
        method = solve_on_own_supports if problem.outputs is None else solve_stacked
        theta, z, trusted = method(problem, batch, start.theta, accuracy)
    else:
        found = map_together(lambda index: refit_one(refits, index), indices)
        return RefitBatch(found.theta, on_own_rows(sets, indices, found.z), found.status == Status.OK)
    return RefitBatch(theta, on_own_rows(sets, indices, z), trusted & ~touches_linear_part(batch, z))


def on_own_rows(sets: Sets, indices: Array, z: Array) -> Array:
    """From a batch of refits' predictions: each for the rows of its set, and 0 for other rows."""
    own = sets.labels == indices[:, None]
    return on_rows(own.any(axis=0), z[own.argmax(axis=0), xp.arange(len(sets.labels))])


def _succeeded(found: Solution[R] | None) -> bool:
    return found is not None and bool(found.status == Status.OK)


def _all_penalized(problem: Problem) -> bool:
    """Whether the penalty holds every coordinate but the intercept, as far as its form shows."""
    form, columns = problem.form, problem.design.size - problem.intercept
    if isinstance(form, Sparse):
        return bool(problem.strength > 0 and (form.l1 + form.rest.l2)[:columns].all())
    if not isinstance(form, Structured) or form.matrix is not None or not form.term.sparse:
        return False
    at_any_strength = form.term.prox(form.arguments(np.ones(problem.coordinates)), np.array(1e100))
    return bool(problem.strength > 0 and not at_any_strength.any())

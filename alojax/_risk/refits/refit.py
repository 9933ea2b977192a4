"""The fit without one set of rows, by the quickest solver that succeeds."""

from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, put, stop_gradient, xp
from ..._backend.choice import on_host
from ..._backend.tree import Tree, memoized, static
from ..._data.status import Status, void_unless_ok
from ..._inputs.checks import Data
from ..._inputs.sets import Sets, training_weights
from ..._model.model import Model
from ..._solvers.least_norm import break_l1_ties, ties_only_in_coefficients
from ..._solvers.local_model import LocalModel
from ..._solvers.optimum import Read, Solution, Start, examine, from_scratch
from ..._solvers.options import FAST, GENERAL, is_matrix_free
from ..._solvers.prepared import prepare, solve_again
from ..._solvers.problem import Coordinates, Problem
from ..._solvers.specialized import Specialized, SpecializedSolution, specialized_for
from ..._solvers.standardization import standardized
from ...penalties._forms import L1, LeastL1, Structured
from ...penalties._weakly_convex import WeaklyConvex
from ..leave_out import is_exact

_WORTH_A_FAST_PATH = 1e7
"""In operations per Hessian. Below this, a problem that is not ``regular`` gains nothing from the `FAST` options."""


class Unscaled(NamedTuple):
    """A standardized model, its data before scaling, and the coefficients of its fit on all rows.

    Batched refits also need the ``coordinates`` of their problem, which must then be as `pose` gives it.
    """

    model: Model
    data: Data
    coef: Array
    coordinates: Coordinates | None = None


class Refits(Tree):
    """A problem, its solution as a start, and the sets of rows to refit it without.

    Attributes
    ----------
    unscaled
        If given, each refit standardizes the columns anew, by the rows that it has.
    specialized
        The problem's specialized solver, if one has been made already.
    least_norm
        Whether to return the least-norm solution among ties. That matters only if new rows will be predicted.
    """

    problem: Problem
    start: Start
    sets: Sets
    fraction: Array
    unscaled: Unscaled | None = None
    specialized: Specialized | None = static(default=None)
    least_norm: bool = static(default=False)

    def without(self, index: Array) -> Problem:
        """The problem without the set ``index``, or a batch of problems if that is an array."""
        weights = training_weights(self.sets, self.problem.weights, self.fraction, index)
        return self.problem.reweighted(weights, self.sets.rescale)

    @property
    def closed_form(self) -> bool:
        """Whether ALO is exact, so that only the sets for which it gives NaN need a refit."""
        return is_exact(self.problem) and self.sets.plain and not is_matrix_free(self.problem, GENERAL)

    @memoized
    def solver(self) -> Specialized | None:
        """The specialized solver that applies, if any."""
        return self.specialized or specialized_for(self.problem)

    @memoized
    def solved(self) -> SpecializedSolution | None:
        """The specialized solver's solution on all rows, if there is such a solver."""
        solver = self.solver()
        return None if solver is None else solver(self.problem, self.start)


class Refit(NamedTuple):
    """The fit without a set: every row's prediction ``z``, the status, the result of ``read``, and the solution.

    If it was standardized anew, ``theta`` has a row per output: the coefficients in the units of X, then the intercept.
    """

    z: Array
    status: Array
    reading: Any
    theta: Array


def has_fast_path(problem: Problem) -> bool:
    """Whether it pays to try the `FAST` options first, which allow float32 Hessians and have no fallbacks."""
    if is_matrix_free(problem, GENERAL) or problem.shares_factor or isinstance(problem.form, LeastL1 | WeaklyConvex):
        return False
    if problem.hessian_free or not on_host():
        return False
    return problem.regular or problem.design.rows * problem.coordinates**2 >= _WORTH_A_FAST_PATH


def refit_one(refits: Refits, index: Array, read: Read[Any] = None) -> Refit:
    """The fit without the set of this number. ``read`` is applied to its local model."""
    if refits.unscaled is not None:
        return _at_own_scales(refits.unscaled, refits.sets, refits.fraction, index, read)

    def with_predictions(local: LocalModel) -> tuple[Array, Any]:
        return local.z, read and read(local)

    fewer, specialized, found = refits.without(index), refits.solver(), None
    # Only the general solver detects a free column that the remaining rows leave undetermined.
    if specialized and (fewer.loss.kinked or _all_penalized(fewer)) and (quick := specialized(fewer, refits.start)):
        found = quick.solution._replace(reading=(quick.z, None))
        found = examine(fewer, found, with_predictions) if read else found
    if not _succeeded(found) and has_fast_path(fewer) and _all_penalized(fewer):
        found = solve_again(fewer, refits.start, with_predictions, FAST)
    if found is None or not _succeeded(found):
        found = solve_again(fewer, refits.start, with_predictions, GENERAL)
    theta, status, (z, reading) = found.theta, found.status, found.reading
    if ties_only_in_coefficients(fewer):
        theta = break_l1_ties(fewer, theta, status == Status.OK)
        z += fewer.shift(theta - found.theta)
    return Refit(void_unless_ok(status, fewer.joined(z)), status, reading, theta)


def _at_own_scales(unscaled: Unscaled, sets: Sets, fraction: Array, index: Array, read: Read[Any]) -> Refit:
    """`refit_one` for a standardized model: scale the columns by the remaining rows, and start from the full fit."""
    model, data, coef, _ = unscaled
    model, data, scale = standardized(model, data, training_weights(sets, data.weights, fraction, index))
    prepared = prepare(model, data)
    problem = prepared.problem
    start = from_scratch(problem)
    if (problem.regular or problem.hessian_free) and prepared.space is None:
        each = start.theta.reshape(-1, problem.design.size)
        theta = put(each, np.s_[:, : len(coef)], stop_gradient(xp.nan_to_num(coef).T * scale)).ravel()
        start = start._replace(theta=theta, cold=xp.array(False))
    found = refit_one(Refits(problem, start, sets, fraction), index, read)
    theta = found.theta if prepared.space is None else prepared.space.lift(found.theta)
    coef, intercept = prepared.coordinates.coefficients(theta.reshape(-1, prepared.given.design.size))
    return found._replace(theta=xp.column_stack([coef / scale, intercept]))


def _succeeded(found: Solution[Any] | None) -> bool:
    return found is not None and bool(found.status == Status.OK)


def _all_penalized(problem: Problem) -> bool:
    """Whether every coordinate but the intercept is known to be penalized."""
    form, columns = problem.form, problem.design.size - problem.intercept
    if isinstance(form, L1):
        return bool(problem.strength > 0 and (form.l1 + form.rest.l2)[:columns].all())
    if not isinstance(form, Structured) or form.matrix is not None or not form.term.sparse:
        return False
    at_any_strength = form.term.prox(form.arguments(np.ones(problem.coordinates)), np.array(1e100))
    return bool(problem.strength > 0 and not at_any_strength.any())

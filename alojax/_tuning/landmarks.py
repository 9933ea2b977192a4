"""Where on the axis of strengths a problem's behaviour changes, whatever the units of X and y."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.precision import by_precision
from .._solvers.hessian import loss_diagonal
from .._solvers.newton import cold_start, point_at, safe_curvature
from .._solvers.problem import Problem
from ..penalties._forms import Sparse, Structured, coefficients_of
from .sweeps import Sweep


def has_top_strength(problem: Problem) -> bool:
    """Whether the penalty has a kink that keeps the fit constant above some strength."""
    if isinstance(problem.form, Structured):
        return bool(_of_structured(problem)[0] < np.inf)
    return isinstance(problem.form, Sparse) and bool(problem.form.l1.any())


def is_dominated(problem: Problem) -> bool:
    """Whether the null model's slopes g have fewer than 4 effective rows, (Σ g²)² / Σ g⁴, as with huge counts."""
    slopes = xp.abs(problem.slopes(problem.predict(cold_start(problem))))
    squares = (slopes / (slopes.max() or 1)) ** 2
    return bool(squares.sum() ** 2 < 4 * xp.sum(squares**2))


def measure(problem: Problem, sweep: Sweep) -> Array:
    """The `Landmarks` of one problem, from each column's gradient and curvature beside its penalty."""
    if not has_top_strength(problem):
        marks = _of_smooth(problem)
    elif isinstance(problem.form, Structured):
        marks = _of_structured(problem)
    else:
        # At a strength that nothing can overcome, only the free columns are fitted.
        null = sweep.at(np.array([by_precision(1e280, 1e28)])).batch.rows.fitted[0]
        marks = _of_sparse(problem, problem.linear(null))
    # Landmarks that a few huge rows have set say little of where the other rows are fitted.
    return marks * xp.array([1, 1, by_precision(1e-4, 1e-1) if is_dominated(problem) else 1, 1])


def rough_landmarks(problem: Problem) -> Array:
    """The `Landmarks` of one problem, without solving anything. A sparse penalty's start is then a guess."""
    if isinstance(problem.form, Sparse):
        return _of_sparse(problem, problem.predict(cold_start(problem)))
    return _of_structured(problem) if isinstance(problem.form, Structured) else _of_smooth(problem)


def _of_structured(problem: Problem) -> Array:
    """From the strength that holds the coefficients back along the loss's gradient, or infinity under a constraint."""
    assert isinstance(problem.form, Structured)
    gradients = problem.transposed_times(problem.slopes(problem.predict(cold_start(problem))))
    own = coefficients_of(gradients, problem.form.columns, problem.outputs)
    sizes = (problem.form.term.value(problem.form.arguments(each)) for each in (gradients, -gradients))
    guess = 1.5 * xp.sum(own**2) / xp.maximum(*sizes)
    start = xp.where(guess > 0, guess, xp.inf)
    full_df = xp.minimum(problem.coordinates, xp.count_nonzero(problem.weights) * (problem.outputs or 1))
    return xp.array([start, start, 1e-4 * start, full_df + _beside_columns(problem)])


def _of_sparse(problem: Problem, z: Array) -> Array:
    """From the size of the loss's gradient at the null model's ``z``, and its standard deviation under no signal."""
    assert isinstance(problem.form, Sparse)
    g, l1 = problem.slopes(z), problem.form.l1
    noise = xp.sqrt(problem.design.squares(g**2))
    start = xp.nanmax(_ratios(xp.abs(problem.transposed_times(g)), l1)) * (1 + by_precision(1e-9, 1e-5))
    weak = 1e-3 * xp.minimum(start, xp.nanmin(_ratios(noise, l1)))
    rank = xp.minimum(xp.count_nonzero(problem.weights), xp.count_nonzero(noise))
    return xp.array([start, start, weak, rank + _beside_columns(problem)])


def _of_smooth(problem: Problem) -> Array:
    curvature, penalty = _curvatures(problem)
    outputs = 1 if problem.shares_factor else problem.outputs or 1
    rank = xp.minimum(xp.count_nonzero(problem.weights), xp.count_nonzero(curvature) // outputs)
    ratios = _ratios(curvature, penalty)
    middle, weak = xp.exp(xp.nanmean(xp.log(ratios))), xp.nanmin(ratios) * by_precision(1e-7, 1e-3)
    full_df = rank * (outputs - problem.loss.shift_invariant) + _beside_columns(problem)
    return xp.array([middle, xp.nansum(ratios), weak, full_df])


def _beside_columns(problem: Problem) -> int:
    """The degrees of freedom of shared parameters, less that of an intercept which is not fitted."""
    return 0 if problem.coupling is None else problem.loss.shared_count - problem.coupling.centres


def _ratios(gradients: Array, penalties: Array) -> Array:
    """NaN for a coordinate that has none. If that is all of them, a single 1 stands in."""
    usable = (gradients > 0) & (penalties > 0) & xp.isfinite(gradients) & xp.isfinite(penalties)
    return xp.append(xp.where(usable, gradients / penalties, np.nan), xp.where(usable.any(), np.nan, 1.0))


def _curvatures(problem: Problem) -> tuple[Array, Array]:
    """The diagonals of the loss's Hessian at the null model, and of the penalty's at coefficients of a likely size."""
    problem = problem.first_output() if problem.shares_factor else problem
    _, z, terms = point_at(problem, cold_start(problem))
    d = safe_curvature(problem, z, terms)
    curvature = loss_diagonal(problem, d)
    likely = xp.where(curvature > 0, xp.abs(terms.g).sum() / xp.sqrt(xp.abs(d).sum() * curvature), 1)
    penalty = problem.form.diagonal(likely)
    if not problem.form.quadratic:
        # A penalty that has turned linear by then still has a slope, as a parabola through 0 might.
        penalty = xp.fmax(penalty, xp.abs(problem.form.gradient(likely)) / likely)
    return curvature, penalty

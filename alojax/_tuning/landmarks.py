"""Where on the axis of strengths a problem's behaviour changes, whatever the units of X and y."""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.compilation import compiled
from .._backend.precision import by_precision
from .._solvers.hessian import loss_diagonal
from .._solvers.newton import cold_start, point_at, safe_curvature
from .._solvers.problem import Problem
from ..penalties._forms import Sparse, Structured, coefficients_of
from .risk_curve import RiskCurve


class Landmarks(NamedTuple):
    """Landmarks for a search.

    Attributes
    ----------
    start
        Where to begin. For a sparse penalty, the weakest strength that keeps every penalized column out.
    strong, weak
        Beyond these, a stretch over which the fit does not change is taken to go on for ever.
    full_df
        The most degrees of freedom that a fit can have.
    sparse
        Whether the risk jumps as columns enter, and stays constant above ``start``.
    exact_start
        Whether it does so only there.
    """

    start: float
    strong: float
    weak: float
    full_df: float
    sparse: bool
    exact_start: bool = False


def measure(curve: RiskCurve) -> Landmarks:
    """Compare each column's gradient and curvature with its penalty."""
    problem = curve.problem
    rows = int(np.count_nonzero(np.asarray(problem.weights)))
    if isinstance(problem.form, Structured) and (guess := float(_likely_start(problem))) < np.inf:
        return _structured(curve, guess, rows)
    if not (isinstance(problem.form, Sparse) and np.asarray(problem.form.l1).any()):
        curvature, penalty = map(np.asarray, _curvatures(problem))
        outputs = 1 if problem.shares_factor else problem.outputs or 1
        columns = int(np.count_nonzero(curvature)) // outputs
        full = min(rows, columns) * (outputs - problem.loss.shift_invariant)
        ratios = _ratios(curvature, penalty)
        middle = np.exp(np.log(ratios).mean())
        return Landmarks(middle, ratios.sum(), ratios.min() * by_precision(1e-7, 1e-3), full, sparse=False)

    # At a strength that nothing can overcome, only the free columns are fitted.
    null = curve.sweep.at(np.array([by_precision(1e280, 1e28)])).batch
    gradients, noise = map(np.asarray, _gradients(problem, np.asarray(null.rows.fitted)[0]))
    columns = int(np.count_nonzero(noise))
    l1 = np.asarray(problem.form.l1)
    start = _ratios(gradients, l1).max() * (1 + by_precision(1e-9, 1e-5))
    return Landmarks(
        start, start, min(start, _ratios(noise, l1).min()) * 1e-3, min(rows, columns), sparse=True, exact_start=True
    )


def _structured(curve: RiskCurve, start: float, rows: int) -> Landmarks:
    """No formula gives the strength from which any penalty's fit stays the same, so walk up until it does."""
    problem, before, weak = curve.problem, None, 1e-4 * start
    for _ in range(16):
        fitted = np.asarray(curve.sweep.at(np.array([start])).batch.rows.fitted)[0]
        if before is not None and xp.abs(fitted - before).max() <= by_precision(1e-6, 1e-3) * xp.abs(fitted).max():
            break
        before, start = fitted, 3 * start
    full = min(problem.coordinates, rows * (problem.outputs or 1))
    return Landmarks(start / 3, start / 3, weak, full, sparse=True)


@compiled
def _likely_start(problem: Problem) -> Array:
    """The strength that holds the coefficients back along the loss's gradient, or infinity under a constraint."""
    assert isinstance(problem.form, Structured)
    gradients = problem.transposed_times(problem.slopes(problem.predict(cold_start(problem))))
    own = coefficients_of(gradients, problem.form.columns, problem.outputs)
    guess = (
        1.5
        * xp.sum(own**2)
        / xp.maximum(*(problem.form.term.value(problem.form.arguments(x)) for x in (gradients, -gradients)))
    )
    return xp.where(guess > 0, guess, xp.inf)


def _ratios(gradients: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    usable = (gradients > 0) & (penalties > 0) & np.isfinite(gradients) & np.isfinite(penalties)
    return np.float64(gradients[usable]) / penalties[usable] if usable.any() else np.ones(1)


@compiled
def _gradients(problem: Problem, z: Array) -> tuple[Array, Array]:
    """The size of the loss's gradient in each coordinate, and its standard deviation under no signal."""
    g = problem.slopes(z)
    return xp.abs(problem.transposed_times(g)), xp.sqrt(problem.design.squares(g**2))


@compiled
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

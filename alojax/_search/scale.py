"""Where on the axis of strengths a problem's behaviour changes, whatever the units of X and y."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._curvature.hessian import loss_diagonal
from .._operator import Operator
from .._precision import by_precision, compiled
from .._problem import Problem
from .._solve.matrix_free import curvatures, pulls_at
from .._solve.newton import cold_start, safe_curvature
from ..penalties._base import Sparse, Structured, coefficients_of
from .survey import Survey


class Scale(NamedTuple):
    """Landmarks for a search.

    Attributes
    ----------
    start
        Where to begin. For a sparse penalty, the weakest strength that keeps every penalized column out.
    strong, weak
        Beyond these, a stretch over which the fit does not change is taken to go on for ever.
    full_df
        The most degrees of freedom that a fit can have.
    crowded_df
        Beyond this, ALO for a sparse fit is far too high to be worth computing.
    sparse
        Whether the risk jumps as columns enter, and stays constant above ``start``.
    """

    start: float
    strong: float
    weak: float
    full_df: float
    crowded_df: float
    sparse: bool


def measure(survey: Survey) -> Scale:
    """Compare each column's pull on the fit with its penalty."""
    problem = survey.problem
    rows = int(np.count_nonzero(np.asarray(problem.weights)))
    if isinstance(problem.form, Structured) and (guess := float(_likely_start(problem))) < np.inf:
        return _structured(survey, guess, rows)
    if not (isinstance(problem.form, Sparse) and np.asarray(problem.form.l1).any()):
        curvature, penalty = map(np.asarray, _curvatures(problem))
        outputs = 1 if problem.shares_factor else problem.outputs or 1
        columns = int(np.count_nonzero(curvature)) // outputs
        full = min(rows, columns) * (outputs - problem.loss.shift_invariant)
        ratios = _ratios(curvature, penalty)
        middle = np.exp(np.log(ratios).mean())
        return Scale(middle, ratios.sum(), ratios.min() * by_precision(1e-7, 1e-3), full, np.inf, sparse=False)

    # At a strength that nothing can overcome, only the free columns are fitted.
    null = survey.sweep.at(np.array([by_precision(1e280, 1e28)])).batch
    pulls, noise = map(np.asarray, _pulls(problem, np.asarray(null.rows.fitted)[0]))
    columns = int(np.count_nonzero(noise))
    l1 = np.asarray(problem.form.l1)
    start = _ratios(pulls, l1).max() * (1 + by_precision(1e-9, 1e-5))
    return Scale(start, start, min(start, _ratios(noise, l1).min()) * 1e-3, columns, 0.9 * rows, sparse=True)


def _structured(survey: Survey, start: float, rows: int) -> Scale:
    """No formula gives the strength from which any penalty's fit stays the same, so walk up until it does."""
    problem, before, weak = survey.problem, None, 1e-4 * start
    for _ in range(16):
        fitted = np.asarray(survey.sweep.at(np.array([start])).batch.rows.fitted)[0]
        if before is not None and abs(fitted - before).max() <= by_precision(1e-6, 1e-3) * abs(fitted).max():
            break
        before, start = fitted, 3 * start
    crowded = np.inf if problem.loss.kinked else 0.9 * rows * (problem.outputs or 1)
    return Scale(start / 3, start / 3, weak, problem.coordinates, crowded, sparse=True)


@compiled
def _likely_start(problem: Problem) -> Array:
    """The strength that holds the coefficients back along the loss's gradient, or infinity under a constraint."""
    assert isinstance(problem.form, Structured)
    pulls = problem.pull(problem.slopes(problem.predict(cold_start(problem))))
    own = coefficients_of(pulls, problem.form.columns, problem.outputs)
    guess = (
        1.5
        * jnp.sum(own**2)
        / jnp.maximum(*(problem.form.term.value(problem.form.arguments(x)) for x in (pulls, -pulls)))
    )
    return jnp.where(guess > 0, guess, jnp.inf)


def hides_signal(problem: Problem, strength: float, z: np.ndarray) -> bool:
    """Whether columns that the penalty still holds back correlate with the residuals beyond chance, alone or together.

    Columns of small scale can be held back until all the others have long been overfitted.
    """
    if not isinstance(problem.form, Sparse):
        return False
    pulls, noise = map(np.asarray, _pulls(problem, z))
    bounds = strength * np.asarray(problem.form.l1)
    held = (noise > 0) & (bounds > np.clip(2 / _ratios(noise, bounds).max(), 1.2, 3) * noise)
    squares = (pulls[held] / noise[held]) ** 2
    alone = squares.max(initial=0) > (np.sqrt(2 * np.log(len(pulls))) + 1) ** 2
    return bool(alone or np.sum(squares - 1) > 3 * np.sqrt(2 * len(squares)))


def _ratios(pulls: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    usable = (pulls > 0) & (penalties > 0) & np.isfinite(pulls) & np.isfinite(penalties)
    return np.float64(pulls[usable]) / penalties[usable] if usable.any() else np.ones(1)


def _pulls(problem: Problem, z: Any) -> tuple[Any, Any]:
    return (pulls_at if isinstance(problem.design, Operator) else _dense_pulls)(problem, z)


def _curvatures(problem: Problem) -> tuple[Any, Any]:
    return (curvatures if isinstance(problem.design, Operator) else _dense_curvatures)(problem)


@compiled
def _dense_pulls(problem: Problem, z: Array) -> tuple[Array, Array]:
    """The size of the loss's gradient in each coordinate, and its standard deviation under no signal."""
    g = problem.slopes(z)
    return abs(problem.design @ g), jnp.sqrt(problem.column_squares(g**2))


@compiled
def _dense_curvatures(problem: Problem) -> tuple[Array, Array]:
    """The diagonals of the loss's Hessian at the null model, and of the penalty's at coefficients of a likely size."""
    problem = problem.first_output() if problem.shares_factor else problem
    z = problem.predict(cold_start(problem))
    g, d = problem.derivatives(z)
    d = safe_curvature(problem, z, g, d)
    curvature = loss_diagonal(problem, d)
    likely = jnp.where(curvature > 0, abs(g).sum() / jnp.sqrt(abs(d).sum() * curvature), 1)
    penalty = problem.form.diagonal(likely)
    if not problem.form.quadratic:
        # A penalty that has turned linear by then still pulls, as a parabola through 0 with the same slope would.
        penalty = jnp.fmax(penalty, abs(problem.form.gradient(likely)) / likely)
    return curvature, penalty

"""Where on the axis of strengths a problem's behaviour changes, whatever the units of X and y."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import by_precision, compiled
from .._problem import Problem
from .._solve.newton import cold_start, safe_curvature
from ..penalties._base import Sparse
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
    if not (isinstance(problem.form, Sparse) and np.asarray(problem.form.l1).any()):
        curvature, penalty = map(np.asarray, _curvatures(problem))
        columns = int(np.count_nonzero(curvature))
        ratios = _ratios(curvature, penalty)
        middle = np.exp(np.log(ratios).mean())
        return Scale(
            middle, ratios.sum(), ratios.min() * by_precision(1e-7, 1e-3), min(rows, columns), np.inf, sparse=False
        )

    # At a strength that nothing can overcome, only the free columns are fitted.
    null = survey.sweep.at(np.array([by_precision(1e280, 1e28)])).batch
    pulls, noise = map(np.asarray, _pulls(problem, np.asarray(null.rows.fitted)[0]))
    columns = int(np.count_nonzero(noise))
    l1 = np.asarray(problem.form.l1)
    start = _ratios(pulls, l1).max() * (1 + by_precision(1e-9, 1e-5))
    return Scale(start, start, min(start, _ratios(noise, l1).min()) * 1e-3, columns, 0.9 * rows, sparse=True)


def hides_signal(problem: Problem, strength: float, z: np.ndarray) -> bool:
    """Whether columns that the penalty still holds back correlate with the residuals beyond chance, alone or together.

    Columns of small scale can be held back until all the others have long been overfitted.
    """
    assert isinstance(problem.form, Sparse)
    pulls, noise = map(np.asarray, _pulls(problem, z))
    bounds = strength * np.asarray(problem.form.l1)
    held = (noise > 0) & (bounds > np.clip(2 / _ratios(noise, bounds).max(), 1.2, 3) * noise)
    squares = (pulls[held] / noise[held]) ** 2
    alone = squares.max(initial=0) > (np.sqrt(2 * np.log(len(pulls))) + 1) ** 2
    return bool(alone or np.sum(squares - 1) > 3 * np.sqrt(2 * len(squares)))


def _ratios(pulls: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    usable = (pulls > 0) & (penalties > 0) & np.isfinite(pulls) & np.isfinite(penalties)
    return np.float64(pulls[usable]) / penalties[usable] if usable.any() else np.ones(1)


@compiled
def _pulls(problem: Problem, z: Array) -> tuple[Array, Array]:
    """The size of the loss's gradient in each coordinate, and its standard deviation under no signal."""
    g = problem.slopes(z)
    return abs(problem.design @ g), jnp.sqrt(problem.column_squares(g**2))


@compiled
def _curvatures(problem: Problem) -> tuple[Array, Array]:
    """The diagonals of the loss's Hessian at the null model, and of the penalty's at coefficients of a likely size."""
    z = problem.predict(cold_start(problem))
    g, d = problem.derivatives(z)
    d = d if problem.loss.quadratic else safe_curvature(problem, z, g, d)
    curvature = problem.column_squares(d)
    likely = jnp.where(curvature > 0, abs(g).sum() / jnp.sqrt(d.sum() * curvature), 1)
    penalty = problem.form.diagonal(likely)
    if not problem.form.quadratic:
        # A penalty that has turned linear by then still pulls, as a parabola through 0 with the same slope would.
        penalty = jnp.fmax(penalty, abs(jax.grad(problem.form.smooth)(likely)) / likely)
    return curvature, penalty

"""Rao's score test of the columns that a penalty still holds back. A search goes on while they hide a signal.

Columns of small scale, and columns that help only together, can be held back until the rest have long been overfitted.
"""

import numpy as np

from .._backend.arrays import Array, ratio
from .._backend.lapack import cholesky, plus_diagonal, triangular_inverse, triangular_solve
from .._backend.precision import eps
from .._inputs.sizes import ALWAYS_FACTORED
from .._linalg.design import Design
from .._linalg.factor import equilibrate
from .._solvers.active_set import support_of
from .._solvers.newton import safe_curvature
from .._solvers.problem import Problem
from ..penalties._forms import Diagonal, Sparse

_CHANCE = 4
"""In standard deviations."""
_MEDIAN_SQUARE = 0.455
"""Of a standard normal variable."""
_MOST_COLUMNS = 4000
"""So many are tested jointly, if the rows are more."""


def hides_signal(problem: Problem, theta: Array, z: Array) -> bool:
    """Whether they explain the rows' slopes beyond chance, given the active columns: one, or all of them together."""
    z = problem.linear(z)
    if isinstance(problem.form, Diagonal):
        return _shrunk_away(problem, z)
    if not isinstance(problem.form, Sparse):
        return False
    design, active = problem.design, np.asarray(support_of(problem, theta))
    terms = problem.terms(z)
    g, d = terms.g, safe_curvature(problem, z, terms)
    if active.all():
        return False
    if design.size <= min(0.9 * np.count_nonzero(d), _MOST_COLUMNS):
        return _jointly(design, active, g, d)
    return _singly(design, active, g, d) or _held_back(problem, g)


def _jointly(design: Design, active: np.ndarray, g: Array, d: Array) -> bool:
    """By a Cholesky factor with the active columns first, which whitens the others' scores."""
    order = np.argsort(~active, stable=True)
    hessian, scale = equilibrate(design.whole_gram(d)[np.ix_(order, order)])
    lower = cholesky(plus_diagonal(hessian, eps() ** 0.6))
    white = triangular_solve(lower, scale * design.transposed_times(g)[order])
    dispersion = (np.sum(ratio(g**2, d)) - white @ white) / (np.count_nonzero(d) - design.size)
    own = white[np.count_nonzero(active) :] ** 2 / max(dispersion, eps() * np.mean(ratio(g**2, d)))
    return _has_outlier(own) or _is_large(own, len(own) / (np.count_nonzero(d) - design.size))


def _singly(design: Design, active: np.ndarray, g: Array, d: Array) -> bool:
    """Each column alone, less what the active ones explain of it if there are few enough to factor."""
    squares, count = design.squares(d), np.count_nonzero(active)
    if design.is_dense and count <= ALWAYS_FACTORED:
        columns = design.columns(np.flatnonzero(active))
        hessian, scale = equilibrate(columns.gram(d))
        basis = columns.times(triangular_inverse(cholesky(plus_diagonal(hessian, eps() ** 0.6))) * scale)
        g, explained = g - d * ((basis @ g) @ basis), design.in_float32().transposed_times(basis * d)
        squares = np.maximum(squares - np.einsum("ij,ij->j", explained, explained), 1e-5 * squares)
    tested = ~active & (squares > 0)
    # A column of few nonzeros has a score far from normal, so its own variance counts if that is larger.
    dispersions = np.maximum(np.sum(g**2) / np.sum(d), ratio(design.squares(g**2), design.squares(d)))
    own = design.transposed_times(g)[tested] ** 2 / (dispersions * squares)[tested]
    # An overfitted model misjudges the dispersion, so the scores' own median sets it, as in genomic control.
    return _has_outlier(own / max(np.median(own) / _MEDIAN_SQUARE, 1)) if own.size else False


def _held_back(problem: Problem, g: Array) -> bool:
    """All the columns whose bounds are so far above their scores' noise that the penalty has not yet sorted them."""
    assert isinstance(problem.form, Sparse)
    variances = problem.design.squares(g**2)
    tested = (variances > 0) & (problem.strength * problem.form.l1 > _CHANCE * np.sqrt(variances))
    return _is_large(problem.transposed_times(g)[tested] ** 2 / variances[tested], 0)


def _shrunk_away(problem: Problem, z: Array) -> bool:
    """Under ridge: the columns whose penalty outweighs their curvature, singly and together."""
    assert isinstance(problem.form, Diagonal)
    terms = problem.terms(z)
    variances, curvatures = problem.design.squares(np.stack([terms.g**2, safe_curvature(problem, z, terms)]))
    tested = (variances > 0) & (problem.strength * problem.form.l2 > curvatures)
    squares = problem.transposed_times(terms.g)[tested] ** 2 / variances[tested]
    return _has_outlier(squares) or _is_large(squares, len(squares) / len(z))


def _has_outlier(squares: Array) -> bool:
    """Among squared scores."""
    return bool(squares.max(initial=0) > (np.sqrt(2 * np.log(len(squares) + 1)) + _CHANCE / 2) ** 2)


def _is_large(squares: Array, per_row: float) -> bool:
    """Of their sum. That also varies with the dispersion, if there are so many of them per row that estimates it."""
    return bool(squares.sum() - len(squares) > _CHANCE * np.sqrt(2 * len(squares) * (1 + per_row)))

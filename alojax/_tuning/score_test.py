"""Rao's score test of the columns that an ℓ1 penalty still holds back. A search goes on while they hide a signal.

Columns of small scale, and columns that help only together, can be held back until the rest have long been overfitted.
"""

import numpy as np

from .._backend.arrays import Array, ratio, to_numpy
from .._backend.choice import backend_for, on_host, running_on
from .._backend.lapack import cholesky, plus_diagonal, triangular_inverse, triangular_solve
from .._backend.precision import eps
from .._inputs.sizes import ALWAYS_FACTORED
from .._linalg.design import DenseDesign, Design
from .._linalg.factor import equilibrate
from .._solvers.active_set import support_of
from .._solvers.newton import safe_curvature
from .._solvers.problem import Problem
from ..penalties._forms import Sparse

_CHANCE = 4
"""In standard deviations."""
_MOST_COLUMNS = 4000
"""So many are tested jointly, if the rows are more."""


def hides_signal(problem: Problem, theta: Array, z: Array) -> bool:
    """Whether they explain the rows' slopes beyond chance, given the active columns: one, or all of them together."""
    if not isinstance(problem.form, Sparse):
        return False
    if not on_host():
        problem, theta, z = to_numpy((problem, theta, z))
    with running_on(backend_for(needs_host=True)):
        design, active = problem.design, np.asarray(support_of(problem, theta))
        terms = problem.terms(z)
        g, d = terms.g, safe_curvature(problem, z, terms)
        if active.all():
            return False
        if design.size <= min(0.9 * np.count_nonzero(d), _MOST_COLUMNS):
            return _jointly(design, active, g, d)
        return _singly(design, active, g, d)


def _jointly(design: Design, active: np.ndarray, g: Array, d: Array) -> bool:
    """By a Cholesky factor with the active columns first, which whitens the others' scores."""
    order = np.argsort(~active, stable=True)
    hessian, scale = equilibrate(design.gram(d)[np.ix_(order, order)])
    lower = cholesky(plus_diagonal(hessian, eps() ** 0.6))
    white = triangular_solve(lower, scale * design.transposed_times(g)[order])
    dispersion = (np.sum(ratio(g**2, d)) - white @ white) / (np.count_nonzero(d) - design.size)
    own = white[np.count_nonzero(active) :] ** 2 / max(dispersion, _least_dispersion(g, d))
    return _is_beyond_chance(own, len(own) / (np.count_nonzero(d) - design.size))


def _singly(design: Design, active: np.ndarray, g: Array, d: Array) -> bool:
    """Each column alone, less what the active ones explain of it if there are few enough to factor."""
    squares, count = design.squares(d), np.count_nonzero(active)
    if isinstance(design, DenseDesign) and count <= ALWAYS_FACTORED:
        columns = design.columns(np.flatnonzero(active))
        hessian, scale = equilibrate(columns.gram(d))
        basis = columns.times(triangular_inverse(cholesky(plus_diagonal(hessian, eps() ** 0.6))) * scale)
        g, explained = g - d * ((basis @ g) @ basis), design.in_float32().transposed_times(basis * d)
        squares = np.maximum(squares - np.einsum("ij,ij->j", explained, explained), 1e-5 * squares)
    dispersion = np.sum(g**2) / np.sum(d) * len(g) / max(len(g) - count, 1)
    tested = ~active & (squares > 0)
    # A column of few nonzeros has a score far from normal, so its own variance counts if that is larger.
    variances = np.maximum(dispersion * squares, design.squares(g**2) * ratio(squares, design.squares(d)))
    own = design.transposed_times(g)[tested] ** 2 / variances[tested]
    return _is_beyond_chance(own, len(own) / len(g))


def _least_dispersion(g: Array, d: Array) -> float:
    return float(eps() * np.sum(ratio(g**2, d)) / len(g))


def _is_beyond_chance(squares: Array, per_row: float) -> bool:
    """Of squared scores. Their sum also varies with the dispersion, which so many of them ``per_row`` estimate."""
    count = max(len(squares), 1)
    alone = squares.max(initial=0) > (np.sqrt(2 * np.log(count)) + _CHANCE / 2) ** 2
    return bool(alone or squares.sum() - count > _CHANCE * np.sqrt(2 * count * (1 + min(per_row, 1))))

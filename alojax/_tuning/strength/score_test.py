"""Rao's score test of the columns that a penalty still excludes. A walk down does not end early if it finds a signal.

Columns of small scale, and columns that help only together, can be excluded until the rest have long been overfitted.
Column j's *score* is ``xⱼᵀg``, for the rows' slopes g. Without a signal, its square over its variance is about χ²₁.
"""

from typing import Any

import numpy as np

from ..._backend.arrays import Array, greatest_of_each, ratio, total, xp
from ..._backend.compilation import fetch, placed, program
from ..._backend.lapack import cholesky, plus_diagonal, triangular_inverse, triangular_solve
from ..._backend.precision import by_precision, eps
from ..._inputs.sizes import ALWAYS_FACTORED
from ..._linalg.design import Design
from ..._linalg.factor import equilibrate
from ..._solvers.batched.batch import Batch
from ..._solvers.l1.active_set import support_of
from ..._solvers.newton import safe_curvature
from ..._solvers.problem import Problem
from ...penalties._forms import L1, Diagonal
from ...penalties._weakly_convex import WeaklyConvex

_CHANCE = 4
"""A statistic is significant if it exceeds its mean by so many standard deviations."""
_MEDIAN_SQUARE = 0.455
"""The median of χ²₁."""
_SLIGHT = 1e-2
"""An ℓ1 bound of this share of a score's standard deviation holds back no single column."""
_MOST_COLUMNS = 4000
"""Up to so many columns are tested jointly, if there are more rows than columns."""


def hides_signal(problem: Problem, theta: Array, z: Array, least_gain: float = 0.0) -> bool:
    """Whether the excluded columns explain the rows' slopes beyond chance, singly or together, given the active ones.

    Where they are tested jointly, they must also be able to lower the mean loss by ``least_gain``.
    """
    z = problem.linear(z)
    problem = problem.replace(form=problem.form.rest) if isinstance(problem.form, WeaklyConvex) else problem
    if isinstance(problem.form, Diagonal):
        return _shrunk_away(problem, z)
    if not isinstance(problem.form, L1):
        return False
    design, active = problem.design, np.asarray(support_of(problem, theta))
    terms = problem.terms(z)
    g, d = terms.g, safe_curvature(problem, z, terms)
    if problem.form.has_ridge and (problem.strength * problem.form.l1 <= _SLIGHT * np.sqrt(design.squares(g**2))).all():
        active = np.asarray(problem.form.l1 == 0)  # the ridge term can still hold back a difference of active columns
    if active.all():
        return False
    if design.size <= min(0.9 * np.count_nonzero(d), _MOST_COLUMNS):
        return _jointly(design, active, g, d, least_gain * float(total(problem.weights)))
    return _singly(design, active, g, d) or _held_back(problem, g)


class BatchScoreTest:
    """The score test for the members of a batch under an ℓ1 penalty, with no factorization for each.

    Single scores are not adjusted for the active columns. The joint test takes all the columns, active ones too, and
    one Gram matrix at each member's mean curvature. Both err towards finding a signal.
    """

    def __init__(self, pattern: Problem) -> None:
        self._rows, self._root = int(np.count_nonzero(pattern.weights)), None
        if pattern.design.size <= min(0.9 * self._rows, _MOST_COLUMNS):
            gram, scale = equilibrate(pattern.design.gram(pattern.weights))
            self._root = triangular_inverse(cholesky(plus_diagonal(gram, eps() ** 0.6))) * scale
            self._root = placed(self._root)

    def hides_signal(self, members: Batch, is_zero: Array, z: Array) -> np.ndarray:
        return fetch(_in_batch(members, is_zero, z, self._root, self._rows))


@program
def _in_batch(members: Batch, is_zero: Array, z: Array, root: Array | None, rows: int) -> Array:
    """`BatchScoreTest.hides_signal`. ``root`` is the inverse root of the Gram matrix, or None for no joint test."""
    assert isinstance(members.form, L1)
    g, design, size = members.slopes(z), members.design, members.design.size
    scores, noise, pearson = design.transposed_times(g), design.squares(g**2), total(ratio(g**2, members.weights))
    # A column of few nonzeros has a score far from normal, so its own variance counts if that is larger.
    variances = xp.maximum(design.squares(members.weights) * (pearson / rows)[:, None], noise)
    inactive = is_zero & (variances > 0)
    hides = has_outlier(inactive * ratio(scores**2, variances), total(1 * inactive))
    if root is None:
        held_back = inactive & (members.strength[:, None] * members.form.l1 > _CHANCE * xp.sqrt(noise))
        return hides | _is_large(held_back * ratio(scores**2, noise), 0, total(1 * held_back))
    white = (scores @ root.T) ** 2
    dispersions = xp.maximum(pearson - total(white), eps() * pearson) / (rows - size)
    return hides | _is_large(white / dispersions[:, None], size / (rows - size))


def _jointly(design: Design, active: np.ndarray, g: Array, d: Array, least_gain: float) -> bool:
    """Test all columns. A Cholesky factor with the active ones first makes the others' scores independent."""
    order = np.argsort(~active, stable=True)
    hessian, scale = equilibrate(design.whole_gram(d)[order].take(order, axis=1))
    lower = cholesky(plus_diagonal(hessian, by_precision(1e-13, 7e-5)))
    white = triangular_solve(lower, scale * design.transposed_times(g)[order])
    # A Newton step in all the columns gains half of this. The default metric may be twice the loss.
    if white @ white < least_gain:
        return False
    dispersion = (np.sum(ratio(g**2, d)) - white @ white) / (np.count_nonzero(d) - design.size)
    own = white[np.count_nonzero(active) :] ** 2 / max(dispersion, eps() * np.mean(ratio(g**2, d)))
    return has_outlier(own) or _is_large(own, len(own) / (np.count_nonzero(d) - design.size))


def _singly(design: Design, active: np.ndarray, g: Array, d: Array) -> bool:
    """Test each column alone, after projecting out the active ones if they are few enough to factor."""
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
    return has_outlier(own / max(np.median(own) / _MEDIAN_SQUARE, 1)) if own.size else False


def _held_back(problem: Problem, g: Array) -> bool:
    """Test together the columns whose ℓ1 threshold is far above the standard deviation of their score."""
    assert isinstance(problem.form, L1)
    variances = problem.design.squares(g**2)
    tested = (variances > 0) & (problem.strength * problem.form.l1 > _CHANCE * np.sqrt(variances))
    return _is_large(problem.transposed_times(g)[tested] ** 2 / variances[tested], 0)


def _shrunk_away(problem: Problem, z: Array) -> bool:
    """Under ridge: test the columns whose penalty exceeds their curvature, singly and together."""
    assert isinstance(problem.form, Diagonal)
    terms = problem.terms(z)
    variances, curvatures = problem.design.squares(np.stack([terms.g**2, safe_curvature(problem, z, terms)]))
    tested = (variances > 0) & (problem.strength * problem.form.l2 > curvatures)
    squares = problem.transposed_times(terms.g)[tested] ** 2 / variances[tested]
    return has_outlier(squares) or _is_large(squares, len(squares) / len(z))


def has_outlier(squares: Array, count: Any = None) -> Any:
    """Whether the greatest of m squared scores, along the last axis, exceeds ``(√(2·log(m + 1)) + 2)²``.

    If only ``count`` of them are tested, m is that, and the others must be 0.
    """
    count = squares.shape[-1] if count is None else count
    return greatest_of_each(squares) > (xp.sqrt(2 * xp.log(count + 1)) + _CHANCE / 2) ** 2


def _is_large(squares: Array, per_row: float, count: Any = None) -> Any:
    """Whether the sum of m squared scores exceeds m by `_CHANCE` standard deviations, of ``√(2m·(1 + per_row))`` each.

    ``per_row`` is m over the residual degrees of freedom, and allows for an estimated dispersion.
    """
    count = squares.shape[-1] if count is None else count
    return total(squares) - count > _CHANCE * xp.sqrt(2 * count * (1 + per_row))

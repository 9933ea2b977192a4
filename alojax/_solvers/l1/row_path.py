"""The exact fit without one row, under a quadratic loss and an ℓ1 penalty, for many rows at once.

Removing a row is equivalent to adding a linear term in its prediction that cancels its slope. The solution is piecewise
linear in that term, with a knot wherever a column enters or leaves. With no knot the result is ALO.

In `knots`, a coordinate's *value* is minus its coefficient if it is active, and its gradient if not. The matrix gives
the values' response to a gradient on an active coordinate, or to a change in an inactive one.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, overwrite, put, ratio, where_true, xp
from ..._backend.choice import on_host
from ..._backend.control import if_any
from ..._backend.lapack import cholesky, eigh, plus_diagonal, triangular_inverse, triangular_solve
from ..._backend.precision import by_precision, eps
from ..._linalg.design import Design
from ..._linalg.factor import equilibrate
from ...penalties._forms import L1
from ..options import tie_tolerance, tolerated_error
from ..problem import Problem
from .active_set import support_of
from .knots import KnotTableau, follow_knots

KNOTS = 96
"""The most knots on a path. A row that needs more is left to another method."""
_LEAST_COLUMNS = 512
_DEPENDENT = 1e-11
"""An eigenvalue of the active columns' correlation matrix below this counts as 0."""


class WorkingColumns(NamedTuple):
    """The ``columns`` that are active or nearest to entering, scaled by ``scale`` to a curvature of 1.

    Attributes
    ----------
    design
        Those columns, unscaled.
    tableau
        Its matrix is ``H − crossᵀ·cross``, where H is the Hessian with the active rows and columns set to 0.
    root
        The inverse square root of the active columns' Hessian. They come first.
    z, squares
        The predictions, and every column's curvature.
    """

    columns: Array
    design: Design
    scale: Array
    tableau: KnotTableau
    cross: Array
    root: Array
    z: Array
    squares: Array


def working_size(problem: Problem, theta: Array) -> int:
    """How many columns a path may use."""
    return min(
        problem.design.size, max(_LEAST_COLUMNS, 2 * int(np.count_nonzero(theta)) if on_host() else problem.design.rows)
    )


def tabulate(problem: Problem, theta: Array) -> WorkingColumns:
    """The tableau that all rows' paths share, from the full fit. The host first drops dependent active columns."""
    shared = _tabulate(problem, theta)
    if on_host() and not np.sum(shared.root**2, axis=0).max(initial=1) < 1 / _DEPENDENT:
        return _tabulate(problem, _on_independent_columns(problem, theta))
    return shared


def _on_independent_columns(problem: Problem, theta: Array) -> Array:
    """Another solution, reached by moving along each null vector of the support until a coefficient is 0."""
    assert isinstance(problem.form, L1)
    index = np.flatnonzero(support_of(problem, theta))
    ridge, penalized = problem.strength * problem.form.rest.l2[index], problem.form.l1[index] > 0
    gram, scale = equilibrate(plus_diagonal(problem.design.columns(index).gram(problem.weights), ridge))
    values, vectors = eigh(gram)
    null, own = np.array(vectors[:, values < _DEPENDENT].T), np.array(theta[index] / scale)
    for place, vector in enumerate(null):
        moves = penalized & (own != 0) & (np.abs(vector) > _DEPENDENT**0.5 * np.abs(vector).max())
        if moves.any():
            leaving = np.argmin(np.where(moves, np.abs(own / vector), np.inf))
            own -= own[leaving] / vector[leaving] * vector
            null[place + 1 :] -= np.outer(null[place + 1 :, leaving] / vector[leaving], vector)
            own[leaving] = null[place + 1 :, leaving] = 0
    return put(theta, index, own * scale)


def _tabulate(problem: Problem, theta: Array) -> WorkingColumns:
    assert isinstance(problem.form, L1)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.rest.l2
    z = problem.predict(theta)
    _, g, d = problem.terms(z)
    gradient, squares = problem.gradient(theta, g), problem.design.squares(d) + l2
    scale = ratio(1, xp.sqrt(squares))
    support = support_of(problem, theta) & (squares > 0)
    room = xp.where(support, -np.inf, xp.where(squares > 0, (l1 - xp.abs(gradient)) * scale, np.inf))
    index = xp.argsort(room, stable=True)[: working_size(problem, theta)]

    lead = min(len(index), int(support.sum()) if on_host() else (1 + problem.form.has_ridge) * len(z) + 1)
    design, scale, active = problem.design.columns(index), scale[index], support[index] & (xp.arange(len(index)) < lead)
    uses_all = on_host() and len(index) == problem.design.size
    gram = problem.design.whole_gram(d)[index].take(index, axis=1) if uses_all else design.gram(d)
    hessian = plus_diagonal(gram, l2[index]) * scale * scale[:, None]
    block = xp.where(active[:lead] & active[:lead, None], hessian[:lead, :lead], xp.eye(lead))
    root = triangular_inverse(cholesky(block)) * active[:lead]
    cross = xp.where(active, -xp.pad(root, ((0, 0), (0, len(index) - lead))), root @ hessian[:lead])
    matrix = xp.where(active | active[:, None], 0, hessian) - cross.T @ cross
    values = xp.where(active, -theta[index] / scale, gradient[index] * scale)
    # The three stages are a negative coefficient, 0, and a positive one. An unpenalized coordinate never changes stage.
    bounds, turn, far = l1[index] * scale, xp.where(l1[index] > 0, 0, np.inf), xp.full(len(index), np.inf)
    limits = xp.array([[far, bounds, turn], [-turn, -bounds, -far]])
    stages = xp.where(active, xp.where(values > 0, 0, 2), 1).astype(np.int32)
    return WorkingColumns(
        index, design, scale, KnotTableau(matrix, values, limits, stages, active), cross, root, z, squares
    )


def follow(problem: Problem, shared: WorkingColumns, rows: Array, fraction: Array) -> tuple[Array, Array, Array]:
    """For each row: the fit without ``fraction`` of its weight, its prediction, and whether that is optimal."""
    columns, design, scale, tableau, cross, root, fitted, squares = shared
    _, g, d = problem.terms(fitted)
    own = design.some_rows(rows).written_out().T * scale
    white = own[:, : len(root)] @ root.T
    rates = xp.sign(g[rows])[:, None] * (white @ cross - xp.where(tableau.swept, 0, own))
    end = follow_knots(tableau, rates, fraction * xp.abs(g[rows]), xp.sum(white**2, axis=1), fraction * d[rows], KNOTS)
    condition = xp.maximum(end.condition, xp.sum(root**2, axis=0).max(initial=1))
    coef = -end.values * (end.stages != 1) * scale
    theta = overwrite(xp.zeros((len(rows), problem.design.size)), np.s_[:, columns], coef)
    z = design.times(coef) + problem.offset
    kept = 1 - fraction[:, None] * (rows[:, None] == xp.arange(len(g)))
    slopes = kept * (g + d * (z - fitted))
    gradient = problem.gradient(theta, slopes)
    violation = _violation(problem, theta, gradient, slopes, d, squares)
    trusted = xp.maximum(eps() * condition, xp.sqrt(condition) * violation) < tolerated_error()
    trusted &= ~_may_be_undetermined(problem, shared, rows, theta, gradient, trusted)
    return theta, z[xp.arange(len(rows)), rows], trusted


def _may_be_undetermined(
    problem: Problem, shared: WorkingColumns, rows: Array, theta: Array, gradient: Array, found: Array
) -> Array:
    """Whether a refit may have other solutions that predict its held-out row differently.

    That needs an inactive column whose gradient is at its bound, and a combination of it and the support that is 0 in
    all other rows. The row then has leverage 1 on those columns. One factor, on the union over the refits, tests for
    that.
    """
    assert isinstance(problem.form, L1)
    l1, no_ridge = problem.strength * problem.form.l1, problem.form.rest.l2 == 0
    ties = (theta == 0) & (xp.abs(gradient) > l1 * (1 - tie_tolerance())) & no_ridge & (l1 > 0) & found[:, None]
    tied = ties.any(axis=1)

    def by_leverage() -> Array:
        used = xp.any((ties | (theta != 0)) & tied[:, None], axis=0) | (l1 == 0)
        outside = xp.any(ties & put(xp.ones(len(l1), bool), shared.columns, False), axis=1)
        own = where_true(scale := shared.scale * used[shared.columns])
        design, scale, shift = shared.design.columns(xp.arange(len(scale))[own]), scale[own], by_precision(1e-11, 1e-5)
        lower = cholesky(plus_diagonal(design.gram(problem.weights) * scale * scale[:, None], shift))
        white = triangular_solve(lower, design.some_rows(rows).written_out() * scale[:, None])
        return tied & (outside | ~(problem.weights[rows] * xp.sum(white**2, axis=0) < 1 - shift**0.5))

    doubtful = if_any(tied, by_leverage, lambda: tied)
    if on_host() and len(rows) > 1:
        # The union includes other refits' columns, so test each doubtful row again on its own.
        for place in np.flatnonzero(doubtful).tolist():
            own = (array[place : place + 1] for array in (rows, theta, gradient, found))
            doubtful = overwrite(doubtful, place, _may_be_undetermined(problem, shared, *own)[0])
    return doubtful


def _violation(problem: Problem, theta: Array, gradient: Array, g: Array, d: Array, squares: Array) -> Array:
    """The largest violation of the optimality conditions over all columns, relative to the size of the residuals."""
    assert isinstance(problem.form, L1)
    excess = l1_violation(theta, gradient, problem.strength * problem.form.l1)
    return xp.max(excess * ratio(1, xp.sqrt(squares)), axis=1) / xp.sqrt(g**2 @ ratio(1, d))


def l1_violation(theta: Array, gradient: Array, l1: Array) -> Array:
    """In each coordinate, the distance from minus the gradient to the ℓ1 term's subdifferential."""
    return xp.where(theta == 0, xp.abs(gradient) - l1, xp.abs(gradient + l1 * xp.sign(theta)))

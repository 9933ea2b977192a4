"""The exact fit without one row, under a quadratic loss and an ℓ1 penalty, for many rows at once.

Taking a row away is the same as pushing on its prediction with a force that cancels its slope. The solution is
piecewise linear in that force, with a knot wherever a column enters or leaves; with no knot the result is ALO.

For `knots`, a coordinate's value is minus its coefficient if it is active, and its gradient if not. The matrix gives
each value's response to a force on an active coordinate, or to a move of an inactive one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._curvature.gram import gram
from .._precision import eps
from .._problem import Problem
from ..penalties._base import Sparse
from .knots import Tableau, push
from .sparse import support_of
from .stops import tolerated_error

FEW_KNOTS, KNOTS = 32, 96
"""A row whose path has more knots than there is room for is given up. Room takes time, so a driver starts with few."""


class Shared(NamedTuple):
    """The ``columns`` that are active or nearest to entering, scaled by ``scale`` to a curvature of 1.

    Attributes
    ----------
    tableau
        Its matrix is the inactive columns' Hessian less ``crossᵀ·cross``.
    root
        The inverse square root of the active columns' Hessian. They come first.
    z, squares
        The predictions, and every column's curvature.
    """

    columns: Array
    scale: Array
    tableau: Tableau
    cross: Array
    root: Array
    z: Array
    squares: Array


def working_size(problem: Problem) -> int:
    """How many columns a path may use."""
    size, rows = problem.design.shape
    return min(size, max(512, rows))


def tabulate(problem: Problem, theta: Array) -> Shared:
    """What all rows share, from the solution on all of them."""
    assert isinstance(problem.form, Sparse)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.ridge.l2
    z = problem.predict(theta)
    g, d = problem.derivatives(z)
    gradient, squares = problem.gradient(theta, g), problem.column_squares(d) + l2
    scale = jnp.where(squares > 0, lax.rsqrt(squares), 0)
    support = support_of(problem, theta) & (squares > 0)
    room = jnp.where(support, -jnp.inf, jnp.where(squares > 0, (l1 - abs(gradient)) * scale, jnp.inf))
    index = jnp.argsort(room)[: working_size(problem)]

    lead = min(len(index), 2 * len(z) + 1 if problem.form.has_ridge else len(z) + 1)
    scale, active = scale[index], support[index] & (jnp.arange(len(index)) < lead)
    hessian = (gram(problem.design[index], d) + l2[index] * jnp.eye(len(index))) * scale * scale[:, None]
    block = jnp.where(active[:lead] & active[:lead, None], hessian[:lead, :lead], jnp.eye(lead))
    lower = lax.linalg.cholesky(block, symmetrize_input=False)
    root = jax.scipy.linalg.solve_triangular(lower, jnp.eye(lead), lower=True) * active[:lead]
    cross = jnp.where(active, -jnp.pad(root, ((0, 0), (0, len(index) - lead))), root @ hessian[:lead])
    matrix = jnp.where(active | active[:, None], 0, hessian) - cross.T @ cross
    values = jnp.where(active, -theta[index] / scale, gradient[index] * scale)
    # The stages are a negative coefficient, 0 and a positive one. A free coordinate stays at the one that it has.
    bounds, turn, far = l1[index] * scale, jnp.where(l1[index] > 0, 0, jnp.inf), jnp.full(len(index), jnp.inf)
    limits = jnp.array([[far, bounds, turn], [-turn, -bounds, -far]])
    stages = jnp.where(active, jnp.where(values > 0, 0, 2), 1).astype(jnp.int32)
    return Shared(index, scale, Tableau(matrix, values, limits, stages, active), cross, root, z, squares)


def follow(problem: Problem, shared: Shared, rows: Array, fraction: Array, room: int) -> tuple[Array, Array]:
    """Each row's prediction once ``fraction`` of its weight is gone, and whether that fit is optimal."""
    columns, scale, tableau, cross, root, fitted, squares = shared
    g, d = problem.derivatives(fitted)
    own = problem.design[:, rows][columns].T * scale
    white = own[:, : len(root)] @ root.T
    rates = jnp.sign(g[rows])[:, None] * (white @ cross - jnp.where(tableau.swept, 0, own))
    end = push(tableau, rates, fraction * abs(g[rows]), jnp.sum(white**2, axis=1), fraction * d[rows], room)
    condition = jnp.maximum(end.condition, jnp.sum(root**2, axis=0).max(initial=1))
    theta = jnp.zeros((len(rows), len(problem.design))).at[:, columns].set(-end.values * (end.stages != 1) * scale)
    z = problem.predict(theta)
    kept = 1 - fraction[:, None] * (rows[:, None] == jnp.arange(len(g)))
    breach = _breach(problem, theta, kept * (g + d * (z - fitted)), d, squares)
    trusted = jnp.maximum(eps() * condition, jnp.sqrt(condition) * breach) < tolerated_error()
    return z[jnp.arange(len(rows)), rows], trusted


def _breach(problem: Problem, theta: Array, g: Array, d: Array, squares: Array) -> Array:
    """The largest violation of the optimality conditions over all columns, relative to the size of the residuals."""
    assert isinstance(problem.form, Sparse)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.ridge.l2
    gradient = g @ problem.design.T + l2 * theta
    excess = jnp.where(theta == 0, abs(gradient) - l1, abs(gradient + l1 * jnp.sign(theta)))
    worst = jnp.max(excess * jnp.where(squares > 0, lax.rsqrt(squares), 0), axis=1)
    return worst * lax.rsqrt(g**2 @ jnp.where(d > 0, 1 / d, 0))

"""The exact fit without one row, under a quadratic loss and an ℓ1 penalty, for many rows at once.

Taking a row away is the same as pushing on its prediction with a force that cancels its slope. The solution is
piecewise linear in that force, with a knot wherever a column enters or leaves; with no knot the result is ALO.

The state is kept in the form of Beaton's sweep operator. A coordinate's *value* is minus its coefficient if it is
active, and its gradient if not. One symmetric matrix gives each value's response to a force on an active coordinate,
or to a move of an inactive one. All rows share it, and each keeps the change of rank one from each of its knots.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._curvature.gram import gram
from .._precision import eps
from .._problem import Problem
from ..penalties._base import Sparse
from .sparse import support_of
from .stops import tolerated_error

FEW_KNOTS, KNOTS = 32, 96
"""A row whose path has more knots than there is room for is given up. Room takes time, so a driver starts with few."""


class Tableau(NamedTuple):
    """The ``columns`` that are active or nearest to entering, scaled by ``scale`` to a curvature of 1.

    Attributes
    ----------
    matrix
        The responses: the inactive columns' Hessian less ``crossᵀ·cross``.
    root
        The inverse square root of the active columns' Hessian. They come first.
    signs
        Of the active coefficients, and 0 elsewhere.
    """

    columns: Array
    scale: Array
    matrix: Array
    cross: Array
    root: Array
    values: Array
    bounds: Array
    signs: Array
    active: Array
    z: Array


def working_size(problem: Problem) -> int:
    """How many columns a path may use."""
    size, rows = problem.design.shape
    return min(size, max(512, rows))


def tabulate(problem: Problem, theta: Array) -> Tableau:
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
    signs = jnp.sign(theta * l1)[index] * active
    return Tableau(index, scale, matrix, cross, root, values, l1[index] * scale, signs, active, z)


class _Paths(NamedTuple):
    """Each array has an axis over the rows, which is the second for ``changes`` and ``pivots``."""

    values: Array
    rates: Array
    signs: Array
    active: Array
    q: Array
    remaining: Array
    condition: Array
    changes: Array
    pivots: Array
    knots: Array


def follow(problem: Problem, tableau: Tableau, rows: Array, fraction: Array, room: int) -> tuple[Array, Array]:
    """Each row's prediction once ``fraction`` of its weight is gone, and whether that fit is optimal."""
    g, d = problem.derivatives(tableau.z)
    lanes, size = len(rows), len(tableau.columns)
    lane, own = jnp.arange(lanes), problem.design[:, rows][tableau.columns].T * tableau.scale
    white = own[:, : len(tableau.root)] @ tableau.root.T
    heading, lost = jnp.sign(g[rows])[:, None], fraction * d[rows]
    negligible = eps() ** 0.6 * abs(own).max(axis=1, keepdims=True)

    def advance(paths: _Paths) -> _Paths:
        rates, slack = heading * paths.rates, 1 - lost * paths.q
        target = jnp.where(paths.active, 0, jnp.sign(rates) * tableau.bounds)
        moving = jnp.where(paths.active, paths.signs * rates, abs(rates)) > negligible
        reach = jnp.where(moving, jnp.maximum((target - paths.values) / rates, 0), jnp.inf)
        column = jnp.argmin(reach, axis=1)
        whole = jnp.where(paths.remaining > 0, paths.remaining / jnp.maximum(slack, 0), 0)
        turns = reach[lane, column] < whole
        step = jnp.where(turns, reach[lane, column], whole)

        def correct(knot: Array, response: Array) -> Array:
            change = paths.changes[knot]
            return response - change * (change[lane, column] / paths.pivots[knot])[:, None]

        at = turns[:, None] & (jnp.arange(size) == column[:, None])
        flipped = paths.active[lane, column] * 1.0 - tableau.active[column]
        response = lax.fori_loop(0, paths.knots, correct, tableau.matrix[column]) - 2 * flipped[:, None] * at
        pivot = jnp.where(turns, response[lane, column], jnp.inf)
        change, rate = response - jnp.where(paths.active, -1, 1) * at, paths.rates[lane, column]
        return _Paths(
            values=jnp.where(at, -paths.signs * tableau.bounds, paths.values + step[:, None] * rates),
            rates=paths.rates - change * (rate / pivot)[:, None],
            signs=jnp.where(at, jnp.where(paths.active, 0, -jnp.sign(rates)), paths.signs),
            active=paths.active ^ at,
            q=paths.q + rate**2 / pivot,
            remaining=jnp.where(turns, paths.remaining - step * slack, 0),
            condition=jnp.maximum(paths.condition, jnp.where(turns, 1 / abs(pivot), 1 / abs(slack))),
            changes=paths.changes.at[paths.knots].set(change),
            pivots=paths.pivots.at[paths.knots].set(pivot),
            knots=paths.knots + 1,
        )

    start = _Paths(
        values=jnp.tile(tableau.values, (lanes, 1)),
        rates=white @ tableau.cross - jnp.where(tableau.active, 0, own),
        signs=jnp.tile(tableau.signs, (lanes, 1)),
        active=jnp.tile(tableau.active, (lanes, 1)),
        q=jnp.sum(white**2, axis=1),
        remaining=fraction * abs(g[rows]),
        condition=jnp.full(lanes, jnp.sum(tableau.root**2, axis=0).max(initial=1)),
        changes=jnp.zeros((room, lanes, size)),
        pivots=jnp.ones((room, lanes)),
        knots=jnp.zeros((), int),
    )
    end = lax.while_loop(
        lambda paths: (paths.knots == 0) | ((paths.remaining > 0).any() & (paths.knots < room)), advance, start
    )
    theta = jnp.zeros((lanes, len(problem.design))).at[:, tableau.columns].set(-end.values * end.active * tableau.scale)
    z = problem.predict(theta)
    kept = 1 - fraction[:, None] * (rows[:, None] == jnp.arange(len(g)))
    breach = _breach(problem, theta, kept * (g + d * (z - tableau.z)), d)
    return z[lane, rows], jnp.maximum(eps() * end.condition, jnp.sqrt(end.condition) * breach) < tolerated_error()


def _breach(problem: Problem, theta: Array, g: Array, d: Array) -> Array:
    """The largest violation of the optimality conditions over all columns, relative to the size of the residuals."""
    assert isinstance(problem.form, Sparse)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.ridge.l2
    gradient, squares = g @ problem.design.T + l2 * theta, problem.column_squares(d) + l2
    excess = jnp.where(theta == 0, abs(gradient) - l1, abs(gradient + l1 * jnp.sign(theta)))
    worst = jnp.max(excess * jnp.where(squares > 0, lax.rsqrt(squares), 0), axis=1)
    return worst * lax.rsqrt(g**2 @ jnp.where(d > 0, 1 / d, 0))

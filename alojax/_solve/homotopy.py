"""The exact, piecewise linear path of the lasso under a quadratic loss (Osborne, Presnell and Turlach 2000).

At each knot one column enters or leaves, and the inverse Gram matrix of the active columns changes by ``±uuᵀ``. The
matrix is never formed: a table keeps one row ``[Hu | u]`` per knot, with ``H`` the whole Gram matrix. A knot then costs
one pass over the rows written so far, and leverages come from one matrix product per block of knots.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._curvature.factor import gram
from .._precision import by_precision, eps
from .._problem import Problem
from ..penalties._base import Sparse
from .newton import cold_start

_BLOCK = 32
_KNOTS_PER_CALL = 48
"""A call returns early after this many, so that a search can stop before the costly end of the path."""


class Track(NamedTuple):
    """What stays fixed along the path: ``H`` if it is small, its diagonal, and the problem's state at the origin."""

    gram: Array | None
    diagonal: Array
    d: Array
    origin: Array
    target: Array


class Position(NamedTuple):
    """A point on the path.

    Attributes
    ----------
    table, parity, count
        The rows ``[Hu | u]``, the sign of each one's term, and how many there are.
    lines
        Three sums over the table. The first minus the strength times the second is ``[Hθ | θ]``; the third holds the
        diagonals of ``HGH`` and ``G``.
    active, signs
        The columns in the fit, and their signs.
    knots
        The strength at which each column would next enter or leave.
    condition
        The largest diagonal entry that the equilibrated ``G`` has had.
    q
        ``xᵢᵀGxᵢ`` for each row, as of the end of the last call.
    """

    table: Array
    parity: Array
    count: Array
    lines: Array
    active: Array
    signs: Array
    knots: Array
    condition: Array
    q: Array


class Stops(NamedTuple):
    """The solutions at some strengths. ``error`` estimates their rounding, and is infinite where one is not optimal."""

    theta: Array
    z: Array
    q: Array
    error: Array
    reached: Array


def begin(problem: Problem) -> tuple[Track, Position]:
    """The start of the path, at infinite strength."""
    size, rows = problem.design.shape
    origin = cold_start(problem)
    g, d = problem.derivatives(problem.predict(origin))
    matrix = gram(problem.design, d) if size <= 2048 else None
    diagonal = problem.column_squares(d) if matrix is None else jnp.diag(matrix)
    track = Track(matrix, diagonal, d, origin, -problem.design @ g)

    rank = min(size, rows)
    capacity = min(rank + max(rank // 4, min(4 * rank, 128)), 2048) + _BLOCK
    table, lines, zeros = jnp.zeros((capacity, 2 * size)), jnp.zeros((3, 2 * size)), jnp.zeros(size)
    count, active = jnp.zeros((), int), jnp.zeros(size, bool)
    knots = _knots(problem, track, lines, active, zeros)
    return track, Position(
        table, jnp.zeros(capacity), count, lines, active, zeros, knots, jnp.ones(()), jnp.zeros(rows)
    )


def advance(problem: Problem, track: Track, position: Position, strengths: Array) -> tuple[Stops, Position]:
    """Follow the path down through as many of the descending strengths as one call's share of knots allows."""
    size, first = len(track.diagonal), position.count

    def blocked(position: Position, strength: Array) -> Array:
        return position.knots.max() > strength * (1 + by_precision(1e-12, 1e-6))

    def visit(state: tuple[Array, Position, Array, Array, Array]) -> tuple[Array, Position, Array, Array, Array]:
        index, position, thetas, counts, conditions = state
        strength = strengths[index]
        position = lax.while_loop(
            lambda position: blocked(position, strength) & (position.count < len(position.parity) - _BLOCK),
            lambda position: _cross(problem, track, position),
            position,
        )
        theta = jnp.where(position.active, (position.lines[0] - strength * position.lines[1])[size:], 0)
        return (
            index + 1,
            position,
            thetas.at[index].set(theta),
            counts.at[index].set(position.count),
            conditions.at[index].set(position.condition),
        )

    batch = len(strengths)
    start = (jnp.zeros((), int), position, jnp.zeros((batch, size)), jnp.full(batch, first), jnp.ones(batch))
    reached, position, thetas, counts, conditions = lax.while_loop(
        lambda state: (state[0] < batch) & (state[1].count < first + _KNOTS_PER_CALL), visit, start
    )

    def add_block(block: Array, q: Array) -> Array:
        at = first + block * _BLOCK
        images = lax.dynamic_slice(position.table, (at, size), (_BLOCK, size)) @ problem.design
        parity = lax.dynamic_slice(position.parity, (at,), (_BLOCK,))
        return q + jnp.where(at + jnp.arange(_BLOCK) < counts[:, None], parity, 0) @ images**2

    q = lax.fori_loop(0, -(-(position.count - first) // _BLOCK), add_block, jnp.tile(position.q, (batch, 1)))
    thetas += track.origin
    z = problem.predict(thetas)
    error = jnp.maximum(eps() * conditions, jnp.sqrt(conditions) * _violation(problem, track, strengths, thetas, z))
    return Stops(thetas, z, q, error, reached), position._replace(q=q[reached - 1])


def _cross(problem: Problem, track: Track, position: Position) -> Position:
    """Pass the next knot."""
    assert isinstance(problem.form, Sparse)
    size, column = len(track.diagonal), jnp.argmax(position.knots)
    leaves, chosen = position.active[column], jnp.arange(size) == column
    entry = column + size * leaves

    def add_block(block: Array, total: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(position.table, block * _BLOCK, _BLOCK)
        return total + lax.dynamic_slice(weights, (block * _BLOCK,), (_BLOCK,)) @ rows

    weights = position.parity * position.table[:, entry]
    combination = lax.fori_loop(0, -(-position.count // _BLOCK), add_block, jnp.zeros(2 * size))
    products = problem.design @ (track.d * problem.design[column]) if track.gram is None else track.gram[column]
    row = jnp.where(leaves, combination, jnp.concatenate([products, chosen]) - combination)
    row *= lax.rsqrt(row[entry])

    signs = jnp.where(chosen & ~leaves, jnp.sign(track.target - position.lines[0, :size]), position.signs)
    parity = jnp.where(leaves, -1.0, 1.0)
    loads = jnp.stack([track.target, problem.form.l1 * signs]) @ row[size:]
    lines = position.lines + parity * row * jnp.stack([jnp.full_like(row, loads[0]), jnp.full_like(row, loads[1]), row])
    active, signs = position.active ^ chosen, jnp.where(chosen & leaves, 0, signs)
    return Position(
        lax.dynamic_update_slice_in_dim(position.table, row[None], position.count, 0),
        lax.dynamic_update_slice(position.parity, parity[None], (position.count,)),
        position.count + 1,
        lines,
        active,
        signs,
        _knots(problem, track, lines, active, signs),
        jnp.maximum(position.condition, (lines[2, size:] * track.diagonal).max()),
        position.q,
    )


def _knots(problem: Problem, track: Track, lines: Array, active: Array, signs: Array) -> Array:
    """The strength at which each column next changes sides, or 0 if it never does."""
    assert isinstance(problem.form, Sparse)
    l1, size = problem.form.l1, len(active)
    (fitted, theta), (rate, slope), (explained, _) = ((line[:size], line[size:]) for line in lines)
    correlation = track.target - fitted
    room = l1 - jnp.sign(correlation) * rate
    enters = jnp.where(l1 == 0, jnp.inf, jnp.where(room > 0, abs(correlation) / room, 0))
    # A column in the span of the active ones, such as a copy, ties with them for ever and has nothing to add.
    independent = track.diagonal - explained > by_precision(1e-10, 1e-4) * track.diagonal
    leaves = jnp.where((l1 > 0) & (signs * theta < 0) & (signs * slope < 0), theta / slope, 0)
    return jnp.where(active, leaves, jnp.where(independent, enters, 0))


def _violation(problem: Problem, track: Track, strengths: Array, thetas: Array, z: Array) -> Array:
    """How far each solution is from optimal, computed afresh from the data, relative to the size of its residuals."""
    assert isinstance(problem.form, Sparse)
    g = jax.vmap(problem.slopes)(z)
    gradient, l1 = g @ problem.design.T, strengths[:, None] * problem.form.l1
    excess = jnp.where(thetas == 0, abs(gradient) - l1, abs(gradient + l1 * jnp.sign(thetas)))
    worst = jnp.where(track.diagonal > 0, excess * lax.rsqrt(track.diagonal), 0).max(axis=1)
    return worst * lax.rsqrt(jnp.sum(jnp.where(track.d > 0, g**2 / track.d, 0), axis=1))

"""Least squares, of least norm or with a ridge, on the first k rows for every k, in one pass over the rows.

This is recursive least squares in square-root form, by blocks. ``root`` times its transpose is the pseudo-inverse of
the Hessian, and ``null`` projects on the directions that no row has seen. A row with a part in those opens one, as in
Greville's method, and any other row shrinks ``root``, as in Potter's. So repeated rows and collinear columns need no
special case. Rows are measured from the first, which then opens the intercept alone and keeps it out of the norm.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._precision import by_precision, eps

_BLOCK = 32


class Prefixes(NamedTuple):
    """Solutions for several sizes and targets.

    Attributes
    ----------
    slopes, levels
        (sizes, targets, coordinates) and (sizes, targets). A row ``x`` is predicted from ``(x − anchor) @ basis``.
    basis
        The row space of wide data, or None.
    trusted
        For which sizes the estimated rounding error is small.
    residuals
        (sizes, rows). If asked for, the first target's leave-one-out residuals, which hold only within each prefix.
    """

    slopes: Array
    levels: Array
    anchor: Array
    basis: Array | None
    trusted: Array
    residuals: Array | None

    def predict(self, X: Array) -> Array:
        """(sizes, targets, rows)."""
        rows = X - self.anchor
        return self.slopes @ (rows if self.basis is None else rows @ self.basis).T + self.levels[..., None]

    def coefficients(self) -> tuple[Array, Array]:
        """The first target's coefficients and intercepts."""
        coefs = self.slopes[:, 0] if self.basis is None else self.slopes[:, 0] @ self.basis.T
        return coefs, self.levels[:, 0] - coefs @ self.anchor


class _Geometry(NamedTuple):
    """What the rows so far determine, and the worst condition number on the way."""

    root: Array
    null: Array
    unseen: Array
    condition: Array


class _Steps(NamedTuple):
    """For each row of a block: the move per unit of its residual, its weight in the sum of squares, the condition."""

    gains: Array
    shares: Array
    conditions: Array


class _Influence(NamedTuple):
    """``moves`` is the solution's derivative in each row's target. The others are running sums, one per row."""

    moves: Array
    residual: Array
    slack: Array
    length: Array


def solve_prefixes(
    X: Array, targets: Array, weights: Array, strength: Array, intercept: bool, sizes: Array, leave_out: bool = False
) -> Prefixes:
    """``targets`` is (rows, targets), and ``sizes`` are distinct. The first row must have weight."""
    rows, anchor, level, basis = len(X), X[0] * intercept, targets[0] * intercept, None
    roots = jnp.sqrt(weights)[:, None]
    design = roots * (X - anchor)
    squares = jnp.sum(design**2, axis=1)
    scale = jnp.sqrt(jnp.where(squares.any(), squares.max(), 1))
    # A column or a weight far smaller than the rest would pass for rounding.
    spans = (jnp.sum(design**2, axis=0) / rows / scale**2, weights / weights.max())
    condition = jnp.concatenate([jnp.where(span > 0, span, 1) for span in spans]).min() ** -0.5
    if design.shape[1] > rows:
        basis, upper = jnp.linalg.qr(design.T)
        design = upper.T
    columns, unit = design.shape[1], scale / roots.max()
    design = jnp.column_stack([design] + [roots * unit] * intercept)

    penalized = jnp.arange(design.shape[1]) < columns
    spread = jnp.where(strength > 0, penalized * lax.rsqrt(strength), 0)
    condition = jnp.maximum(condition, scale * spread.max())
    geometry = _Geometry(jnp.diag(spread), jnp.diag(1.0 * (spread == 0)), jnp.sum(spread == 0), condition)
    influence = _Influence(jnp.zeros(design.T.shape), *jnp.zeros((3, rows))) if leave_out else None
    slots = jnp.full(rows, len(sizes)).at[sizes - 1].set(jnp.arange(len(sizes)))

    def advance(carry: tuple, block: tuple[Array, ...]) -> tuple[tuple, None]:
        (geometry, theta, influence, kept), (x, y, index, slot) = carry, block
        geometry, steps = _absorb(geometry, x, scale)
        thetas = theta + jnp.cumsum(_innovations(x, steps, y - x @ theta.T)[:, :, None] * steps.gains[:, None], axis=0)
        found = [thetas, steps.conditions]
        if influence is not None:
            own = _innovations(x, steps, y[:, :1] - x @ theta[:1].T)
            influence, residuals = _leave_out(influence, x, index, steps, own, thetas[:, 0], penalized, strength > 0)
            found.append(residuals)
        kept = [whole.at[slot].set(part, mode="drop") for whole, part in zip(kept, found, strict=True)]
        return (geometry, thetas[-1], influence, kept), None

    theta = jnp.zeros((targets.shape[1], design.shape[1]))
    kept = [jnp.zeros((len(sizes), *shape)) for shape in [theta.shape, ()] + [(rows,)] * leave_out]
    inputs = ((design, 0), (roots * (targets - level), 0), (jnp.arange(rows), -1), (slots, len(sizes)))
    blocks = tuple(_in_blocks(*each) for each in inputs)
    (*_, (thetas, conditions, *residuals)), _ = lax.scan(advance, (geometry, theta, influence, kept), blocks)

    levels = level + unit * thetas[..., columns:].sum(axis=-1)
    trusted = eps() * conditions < by_precision(1e-6, 1e-2)
    return Prefixes(
        thetas[..., :columns], levels, anchor, basis, trusted, residuals[0] / roots.T if leave_out else None
    )


def _in_blocks(array: Array, fill: int) -> Array:
    padding = [(0, -len(array) % _BLOCK)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=fill).reshape(-1, _BLOCK, *array.shape[1:])


def _absorb(geometry: _Geometry, x: Array, scale: Array) -> tuple[_Geometry, _Steps]:
    """Take in a block of rows one by one, but put off the updates of the large matrices until the end."""
    root, null, unseen, condition = geometry
    outside = lax.cond(unseen > 0, lambda: x @ null @ null, lambda: jnp.zeros_like(x))

    def take(carry: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        inside, opened, unseen = carry
        f, v = inside[index], outside[index]
        for _ in range(2):
            v -= (opened @ v) @ opened
        # The row is a combination, of length ‖f‖, of the earlier ones, and its rounding is theirs.
        variance, length = 1 + f @ f, jnp.sqrt(v @ v)
        new = (unseen > 0) & (length > by_precision(64, 4) * eps() * scale * jnp.sqrt(variance))
        reach, damping = new / jnp.where(new, length, 1), ~new / (variance + jnp.sqrt(variance))
        inside -= (reach**2 * (outside @ v) + damping * (inside @ f))[:, None] * (f - reach * v)
        return (inside, opened.at[index].set(reach * v), unseen - new), (f, variance, reach, damping)

    start: tuple[Array, ...] = (x @ root, jnp.zeros_like(x), unseen)
    (_, opened, left), (f, variance, reach, damping) = lax.scan(take, start, jnp.arange(len(x)))
    opened, null = lax.cond(left < unseen, _close, lambda *same: same, opened, null)

    # Each row took ``lefts[t] ⊗ rights[t]`` from the root.
    rights, damped = f - opened, damping[:, None] * f
    lefts = _forward(damped @ rights.T, reach[:, None] * opened + damped @ root.T)
    gains = lefts * jnp.where(reach > 0, 1, 1 + lax.rsqrt(variance))[:, None]
    conditions = jnp.maximum(condition, lax.cummax(scale * jnp.sqrt(variance) * reach))
    steps = _Steps(gains, (reach == 0) / variance, conditions)
    return _Geometry(root - lefts.T @ rights, null, left, conditions[-1]), steps


def _close(opened: Array, null: Array) -> tuple[Array, Array]:
    opened = opened @ null
    return opened, null - opened.T @ opened


def _innovations(x: Array, steps: _Steps, residuals: Array) -> Array:
    """From residuals before a block, to each row's residual once the rows before it have been taken in."""
    return _forward(x @ steps.gains.T, residuals)


def _forward(lower: Array, right: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(lower, right, lower=True, unit_diagonal=True)


def _leave_out(
    before: _Influence, x: Array, index: Array, steps: _Steps, own: Array, thetas: Array, penalized: Array, ridge: Array
) -> tuple[_Influence, Array]:
    """Every row's leave-one-out residual after each row of a block.

    A row that others can check has its residual over its slack, both as sums that do not cancel. Without a row that
    alone opens a direction, the solution moves along that row's ``moves`` to the point of least norm. Where rounding
    leaves in doubt which of the two a row is, it gets NaN.
    """
    effects = _innovations(x, steps, (index[:, None] == jnp.arange(len(before.slack))) - x @ before.moves)
    lengths = (steps.shares == 0) * (steps.gains**2 @ (1.0 * penalized))
    terms = jnp.stack([steps.shares[:, None] * own, steps.shares[:, None], lengths[:, None]]) * effects
    terms = terms.at[1:].multiply(effects)
    residual, slack, length = jnp.stack(before[1:])[:, None] + jnp.tri(len(x)) @ terms

    thetas *= penalized
    along = thetas @ before.moves + jnp.tril(thetas @ steps.gains.T) @ effects
    clearance = jnp.sqrt(slack) / (eps() * steps.conditions[:, None])
    alone = jnp.where(clearance <= by_precision(30, 0.1), along / length, jnp.nan)
    after = _Influence(before.moves + steps.gains.T @ effects, residual[-1], slack[-1], length[-1])
    return after, jnp.where(ridge | (clearance > by_precision(300, 8)), residual / slack, alone)

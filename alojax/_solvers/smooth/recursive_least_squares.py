"""Least squares, of least norm or with a ridge, on the first k rows for every k, in one pass over the rows.

This is recursive least squares in square-root form, by blocks of rows. ``root·rootᵀ`` is the pseudo-inverse of the
Hessian so far, and ``null`` is the projector on its null space. A row with a component in that space raises the rank,
or *opens* a direction, as in Greville's method. Any other row shrinks ``root``, as in Potter's. So repeated rows and
collinear columns need no special case. The first row is subtracted from all, so it determines the intercept alone,
which keeps the intercept out of the norm.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, first, overwrite, put, running_max, xp
from ..._backend.choice import on_host
from ..._backend.control import cond, if_needed, scan
from ..._backend.lapack import cholesky, triangular_solve
from ..._backend.precision import by_precision, eps

_BLOCK = 32
_MOST_CANCELLATION = 10
"""A Cholesky factor is used only up to the first row whose pivot is this many times below its diagonal entry."""


class PrefixSolutions(NamedTuple):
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
        """(sizes, targets, rows). The predictions for the rows of X."""
        rows = X - self.anchor
        return self.slopes @ (rows if self.basis is None else rows @ self.basis).T + self.levels[..., None]

    def coefficients(self) -> tuple[Array, Array]:
        """The first target's coefficients and intercepts."""
        coefs = self.slopes[:, 0] if self.basis is None else self.slopes[:, 0] @ self.basis.T
        return coefs, self.levels[:, 0] - coefs @ self.anchor


class _Factorization(NamedTuple):
    """The root, the null space's projector and dimension, and the worst condition number so far."""

    root: Array
    null: Array
    nullity: Array
    condition: Array


class _RootUpdates(NamedTuple):
    """Each row's update of the root, given the rows before it in its block.

    Attributes
    ----------
    f, variance
        The row times the root, and ``1 + ‖f‖²``.
    opened, reach
        The unit vector that the row opens, and the reciprocal of its component along that. Both are 0 if it opens none.
    """

    f: Array
    variance: Array
    opened: Array
    reach: Array


class _Gains(NamedTuple):
    """For each row of a block: its Kalman gain, its innovation's weight in the sum of squares, the condition number."""

    gains: Array
    shares: Array
    conditions: Array


class _Influence(NamedTuple):
    """``moves`` is the solution's derivative in each row's target. The others are running sums for `_leave_out`."""

    moves: Array
    residual: Array
    slack: Array
    length: Array


class _Pass(NamedTuple):
    """The state after a block. ``kept`` has each size's solutions, condition number and perhaps residuals."""

    factorization: _Factorization
    theta: Array
    influence: _Influence | None
    kept: list[Array]


def solve_prefixes(
    X: Array, targets: Array, weights: Array, strength: Array, intercept: bool, sizes: Array, leave_out: bool = False
) -> PrefixSolutions:
    """``targets`` is (rows, targets), and ``sizes`` are distinct. The first row must have weight."""
    rows, anchor, level, basis = len(X), X[0] * intercept, targets[0] * intercept, None
    roots = xp.sqrt(weights)[:, None]
    design = roots * (X - anchor)
    squares = xp.sum(design**2, axis=1)
    scale = xp.sqrt(xp.where(squares.any(), squares.max(), 1))
    # A column or a weight far smaller than the rest could be mistaken for rounding error.
    spans = (xp.sum(design**2, axis=0) / rows / scale**2, weights / weights.max())
    condition = xp.concatenate([xp.where(span > 0, span, 1) for span in spans]).min() ** -0.5
    if design.shape[1] > rows:
        basis, upper = xp.linalg.qr(design.T)
        design = upper.T
    columns, unit = design.shape[1], scale / roots.max()
    design = xp.column_stack([design] + [roots * unit] * intercept)

    penalized = xp.arange(design.shape[1]) < columns
    prior = xp.where(strength > 0, penalized / xp.sqrt(strength), 0)
    condition = xp.maximum(condition, scale * prior.max())
    factorization = _Factorization(xp.diag(prior), xp.diag(1.0 * (prior == 0)), xp.sum(prior == 0), condition)
    influence = _Influence(xp.zeros(design.T.shape), *xp.zeros((3, rows))) if leave_out else None
    # Rows that do not end a requested prefix write to a spare slot.
    slots = put(xp.full(rows, len(sizes)), sizes - 1, xp.arange(len(sizes)))

    def advance(carry: _Pass, block: tuple[Array, ...]) -> tuple[_Pass, None]:
        (factorization, theta, influence, kept), (x, y, index, slot) = carry, block
        factorization, steps = _absorb(factorization, x, scale)
        innovations = _innovations(x, steps, y - x @ theta.T)
        thetas = theta + xp.cumsum(innovations[:, :, None] * steps.gains[:, None], axis=0)
        found = [overwrite(kept[0], slot, thetas), overwrite(kept[1], slot, steps.conditions)]
        if influence is not None:
            own, ridge = innovations[:, :1], strength > 0
            influence, residuals = _leave_out(influence, x, index, steps, own, thetas[:, 0], penalized, ridge)
            found.append(overwrite(kept[2], (slot, slice(residuals.shape[1])), residuals))
        return _Pass(factorization, thetas[-1], influence, found), None

    theta = xp.zeros((targets.shape[1], design.shape[1]))
    kept = [xp.zeros((len(sizes) + 1, *shape)) for shape in [theta.shape, ()] + [(rows,)] * leave_out]
    inputs = ((design, 0), (roots * (targets - level), 0), (xp.arange(rows), -1), (slots, len(sizes)))
    finished, _ = scan(
        advance, _Pass(factorization, theta, influence, kept), tuple(_in_blocks(*each) for each in inputs)
    )
    thetas, conditions, *residuals = (array[:-1] for array in finished.kept)

    levels = level + unit * thetas[..., columns:].sum(axis=-1)
    trusted = eps() * conditions < by_precision(1e-6, 1e-2)
    return PrefixSolutions(
        thetas[..., :columns], levels, anchor, basis, trusted, residuals[0] / roots.T if leave_out else None
    )


def _in_blocks(array: Array, fill: int) -> Array:
    padding = [(0, -len(array) % _BLOCK)] + [(0, 0)] * (array.ndim - 1)
    return xp.pad(array, padding, constant_values=fill).reshape(-1, _BLOCK, *array.shape[1:])


def _absorb(factorization: _Factorization, x: Array, scale: Array) -> tuple[_Factorization, _Gains]:
    """Process a block of rows in sequence, and apply their updates to the large matrices together at the end."""
    root, null, nullity, condition = factorization
    outside = cond(nullity > 0, lambda: x @ null @ null, lambda: xp.zeros_like(x))
    f, variance, opened, reach = (_run_by_run if on_host() else _row_by_row)(x @ root, outside, nullity, scale)
    opens = reach > 0
    opened, null = cond(opens.any(), lambda: _close(opened, null), lambda: (opened, null))

    # Row t subtracts the outer product of lefts[t] and rights[t] from the root.
    deviation = xp.sqrt(variance)
    rights, damped = f - opened, (~opens / (variance + deviation))[:, None] * f
    lefts = _forward(damped @ rights.T, reach[:, None] * opened + damped @ root.T)
    gains = lefts * xp.where(opens, 1, 1 + 1 / deviation)[:, None]
    conditions = xp.maximum(condition, running_max(scale * deviation * reach))
    steps = _Gains(gains, ~opens / variance, conditions)
    return _Factorization(root - lefts.T @ rights, null, nullity - opens.sum(), conditions[-1]), steps


def _is_new(length: Array, variance: Array, scale: Array) -> Array:
    """Whether a row's part outside the span of earlier rows exceeds its rounding error, which grows with ‖f‖."""
    return length > by_precision(64, 4) * eps() * scale * xp.sqrt(variance)


def _orthogonal(vectors: Array, opened: Array) -> Array:
    """Remove the components along the orthonormal rows ``opened``, by Gram–Schmidt applied twice."""
    for _ in range(2):
        vectors = vectors - (vectors @ opened.T) @ opened
    return vectors


def _row_by_row(inside: Array, outside: Array, nullity: Array, scale: Array) -> _RootUpdates:
    """The updates, from ``inside = x·root`` and ``outside = x·null`` as they were at the start of the block."""

    def take(carry: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        inside, opened, nullity = carry
        f, v = inside[index], _orthogonal(outside[index], opened)
        variance, length = 1 + f @ f, xp.sqrt(v @ v)
        new = (nullity > 0) & _is_new(length, variance, scale)
        reach, damping = new / xp.where(new, length, 1), ~new / (variance + xp.sqrt(variance))
        inside = inside - (reach**2 * (outside @ v) + damping * (inside @ f))[:, None] * (f - reach * v)
        return (inside, overwrite(opened, index, reach * v), nullity - new), (f, variance, reach)

    start: tuple[Array, ...] = (inside, xp.zeros_like(inside), nullity)
    (_, opened, _), (f, variance, reach) = scan(take, start, xp.arange(len(inside)))
    return _RootUpdates(f, variance, opened, reach)


def _run_by_run(inside: Array, outside: Array, nullity: Array, scale: Array) -> _RootUpdates:
    """`_row_by_row` for the host, vectorized over *runs* of consecutive rows that all raise the rank, or all do not."""
    runs: list[_RootUpdates] = []
    while len(inside):
        lengths = np.linalg.norm(outside, axis=1) if nullity else np.zeros(len(inside))
        if nullity and _is_new(lengths[0], 1 + inside[0] @ inside[0], scale):
            run, multiples = _opening_run(inside, outside, int(nullity), scale)
        else:
            run, multiples = _shrinking_run(inside, lengths, scale)
        count = len(run.f)
        inside, outside = inside[count:] - multiples @ (run.f - run.opened), outside[count:]
        if run.reach[0]:
            outside, nullity = _orthogonal(outside, run.opened), nullity - count
        runs.append(run)
    return runs[0] if len(runs) == 1 else _RootUpdates(*map(np.concatenate, zip(*runs, strict=True)))


def _opening_run(inside: Array, outside: Array, nullity: int, scale: Array) -> tuple[_RootUpdates, Array]:
    """The leading rows that each raise the rank, by QR, and the multiples of their updates to take from later rows."""
    basis, upper = np.linalg.qr(outside[:nullity].T)
    lengths = abs(upper.diagonal())
    opened = (basis * np.sign(upper.diagonal())).T
    f = opened + _forward(upper.T / upper.diagonal(), inside[:nullity] - opened)
    variance = 1 + np.vecdot(f, f)
    count = _run_length(_is_new(lengths, variance, scale))
    run = _RootUpdates(f[:count], variance[:count], opened[:count], 1 / lengths[:count])
    return run, outside[count:] @ run.opened.T * run.reach


def _shrinking_run(inside: Array, lengths: Array, scale: Array) -> tuple[_RootUpdates, Array]:
    """The leading rows that add no new direction, by the Cholesky factor of their covariance (Andrews 1968)."""
    covariance, size = np.eye(len(inside)) + inside @ inside.T, len(inside)
    while np.isnan(lower := cholesky(covariance[:size, :size])).any() and size > 1:
        size //= 2
    deviation = lower.diagonal()
    is_accurate = covariance.diagonal()[:size] < _MOST_CANCELLATION * deviation**2
    count = _run_length(is_accurate & ~_is_new(lengths[:size], deviation**2, scale))
    lower, deviation = lower[:count, :count], deviation[:count]
    f = _forward(lower / (1 + deviation), inside[:count])
    run = _RootUpdates(f, 1 + np.vecdot(f, f), np.zeros_like(f), np.zeros(count))
    return run, triangular_solve(lower, covariance[:count, count:]).T / (1 + deviation)


def _run_length(holds: Array) -> int:
    """The number of leading entries that hold, and at least 1."""
    return len(holds) if holds.all() else max(int(holds.argmin()), 1)


def _close(opened: Array, null: Array) -> tuple[Array, Array]:
    opened = opened @ null
    return opened, null - opened.T @ opened


def _innovations(x: Array, steps: _Gains, residuals: Array) -> Array:
    """Each row's residual given the rows before it, from the ``residuals`` at the start of the block."""
    return _forward(x @ steps.gains.T, residuals)


def _forward(lower: Array, right: Array) -> Array:
    return triangular_solve(lower, right, unit_diagonal=True)


def _leave_out(
    before: _Influence,
    x: Array,
    index: Array,
    steps: _Gains,
    own: Array,
    thetas: Array,
    penalized: Array,
    ridge: Array,
) -> tuple[_Influence, Array]:
    """Every row's leave-one-out residual after each row of a block.

    For a row of leverage h < 1 it is ``residual / (1 − h)``, where both are sums that do not cancel. Removing a row of
    leverage 1 moves the solution along that row's ``moves`` to the point of least norm. If rounding error leaves it
    unclear which case holds, the result is NaN.
    """
    seen = first(index.max() + 1)
    moves = before.moves[:, seen]
    effects = _innovations(x, steps, (index[:, None] == xp.arange(moves.shape[1])) - x @ moves)
    squares, running = effects**2, xp.tri(len(x))
    lengths = (steps.shares == 0) * (steps.gains**2 @ (1.0 * penalized))
    residual = before.residual[seen] + (running * (steps.shares * own[:, 0])) @ effects
    slack = before.slack[seen] + (running * steps.shares) @ squares
    rounding = eps() * steps.conditions[:, None]
    is_redundant = ridge | (slack > (by_precision(300, 8) * rounding) ** 2)

    def with_leverage_one() -> Array:
        slopes = thetas * penalized
        along = slopes @ moves + xp.tril(slopes @ steps.gains.T) @ effects
        length = before.length[seen] + (running * lengths) @ squares
        of_leverage_one = xp.where(slack <= (by_precision(30, 0.1) * rounding) ** 2, along / length, np.nan)
        return xp.where(is_redundant, residual / slack, of_leverage_one)

    # A row that comes later in the block has no residual yet.
    is_in_prefix = xp.arange(moves.shape[1]) <= index[:, None]
    residuals = if_needed(is_in_prefix & ~is_redundant, with_leverage_one, lambda: residual / slack)
    after = (moves + steps.gains.T @ effects, residual[-1], slack[-1], before.length[seen] + lengths @ squares)
    return _Influence(*(overwrite(old, (..., seen), new) for old, new in zip(before, after, strict=True))), residuals

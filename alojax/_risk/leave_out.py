"""The ALO formula: one Newton step, from the optimum, on the problem without each row.

With ``G`` the inverse Hessian, ``qᵢ = xᵢᵀGxᵢ``, and ``gᵢ``, ``dᵢ`` the row's weighted derivatives, taking away a
fraction ``f`` of row ``i`` moves its prediction by ``f qᵢ gᵢ / (1 − f dᵢ qᵢ)``.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import in_any_lane
from .._curvature.factor import Factor
from .._precision import LOST_DIGITS, as_floats, eps
from .._sets import on_rows
from .._solve.envelope import Duals
from .._solve.margin import Margin
from .._solve.optimum import Optimum
from .._solve.stops import Stops
from .local import Local
from .outputs import shifts_without

_NEAR_ONE = 0.9
"""From this leverage on, subtracting it from 1 is avoided."""
_CAREFUL_ROWS = 32
"""How many such rows are looked after when rows far outnumber coordinates. Every row at a kink is one."""


class Rows(NamedTuple):
    """Each row's prediction from the full fit, its held-out prediction (NaN if undetermined), and its leverage."""

    fitted: Any
    predictions: Any
    leverage: Any


def from_stops(stops: Stops, fraction: Any) -> tuple[Rows, Any]:
    """A fast path's held-out predictions, and at which strengths they are accurate. For JAX or NumPy arrays."""
    leverage = stops.d * stops.q
    slack = 1 - fraction * leverage
    return Rows(stops.z, stops.z + fraction * stops.q * stops.g / slack, leverage), stops.error < slack.min(axis=1)


def from_margin(margin: Margin, fraction: np.ndarray) -> tuple[Any, Rows, Duals]:
    """The solution, its held-out predictions and its multipliers, in the working precision."""
    rows = Rows(margin.z, margin.z + margin.shifts(fraction), margin.at_kink)
    return jax.tree.map(as_floats, (margin.theta, rows, Duals(margin.unit_slopes, None)))


def leave_out(optimum: Optimum, local: Local, fraction: Array) -> Rows:
    """Every row's held-out prediction."""
    z, g, d, factor = local.z, local.g, local.d, optimum.factor
    if local.problem.shares_factor:
        _, predictions, leverage = local.each_target(lambda one: leave_out(optimum, one, fraction))
        return Rows(z, predictions, leverage[:, 0])
    if local.problem.outputs is not None:
        shift, leverage, amplification = shifts_without(local, fraction)
        return Rows(z, z + on_rows(factor.error * amplification < LOST_DIGITS, shift, jnp.nan), leverage)
    white = local.whiten(slice(None)).T
    solved = local.solve(white)
    q = jnp.sum(white * solved, axis=0)

    leaving = fraction * d * q
    known = (1 - leaving) * LOST_DIGITS > factor.error
    shift = jnp.where(known, fraction * q * g / jnp.where(known, 1 - leaving, 1), jnp.nan)

    def careful() -> Array:
        size, rows = white.shape
        count = rows if rows <= 2 * size else size if local.problem.loss.kinked else min(size, _CAREFUL_ROWS)
        index = jnp.arange(rows) if count == rows else lax.top_k(leaving.astype(jnp.float32), count)[1]
        remaining = 1 - fraction * (index[:, None] == jnp.arange(rows))
        exact = _line_minimum(local, factor, solved[:, index].T, white, q, q[index], remaining)
        return shift.at[index].set(jnp.where(leaving[index] > _NEAR_ONE, exact, shift[index]))

    return Rows(z, z + lax.cond(in_any_lane((leaving > _NEAR_ONE).any()), careful, lambda: shift), d * q)


def _line_minimum(
    local: Local, factor: Factor, headings: Array, white: Array, q: Array, own: Array, kept: Array
) -> Array:
    """The same shifts for a few rows, whose own ``q`` is ``own``, without cancellation.

    The step for row ``i`` is along ``Gxᵢ``. Its length is slope over curvature, both summed over what remains: the
    other rows and the penalty. Row ``i`` of ``kept`` holds the shares of the weights that remain without it.
    """
    problem, theta, g, d = local.problem, local.theta, local.g, local.d
    moves, steps = headings @ white, headings @ factor.root
    unit_slope = steps @ problem.form.gradient(theta)
    unit_curvature = jnp.sum((steps @ problem.form.hessian(theta)) * steps, axis=1)
    slope = (kept * moves) @ g + problem.strength * unit_slope
    curvature = (kept * moves**2) @ d + problem.strength * unit_curvature

    # The move of row k has a rounding error of about error · √(own · qₖ).
    curvature_noise = factor.error**2 * own * (1 + kept @ (abs(d) * q))
    slope_noise = factor.error * jnp.sqrt(own * (kept**2 @ (g**2 * q)))
    if problem.loss.kinked:
        # At a kink it is the leverage alone that cancels. The slope is known, and balances the row's own.
        slope, slope_noise = -own * ((1 - kept) @ g), 0 * own
    residual = (kept @ abs(g)) / (kept @ abs(d))
    known = (curvature_noise < LOST_DIGITS * curvature) & (
        own * slope_noise <= LOST_DIGITS * (own * abs(slope) + residual * curvature)
    )
    if problem.interpolates:
        # Where no other row feels the step, the penalty alone sets its length, and its strength cancels, even if 0.
        alone = abs(curvature) * eps() ** 0.4 <= curvature_noise
        slope, curvature = jnp.where(alone, unit_slope, slope), jnp.where(alone, unit_curvature, curvature)
        # That fails for a row that a free column fits by itself, where the penalized part of the step is rounding.
        roots = jnp.sum(factor.root**2, axis=0) @ problem.form.diagonal(theta)
        known = jnp.where(alone, unit_curvature > eps() ** 1.25 * own * roots, known)
    return jnp.where(known, -own * slope / jnp.where(known, curvature, 1), jnp.nan)

"""The ALO formula: one Newton step, from the optimum, on the problem without each row.

With ``G`` the inverse Hessian, ``qᵢ = xᵢᵀGxᵢ``, and ``gᵢ``, ``dᵢ`` the row's weighted derivatives, taking away a
fraction ``f`` of row ``i`` moves its prediction by ``f qᵢ gᵢ / (1 − f dᵢ qᵢ)``.
"""

import jax
import numpy as np

from .._backend.arrays import Array, Numeric, largest, put, stop_gradient, xp
from .._backend.control import if_any
from .._backend.precision import LOST_DIGITS, eps
from .._linalg.factor import Probed
from .._linalg.matrix_free import without_noise
from .._solvers.coupled.block_model import block_model
from .._solvers.local_model import LocalModel, PathSolutions, is_tolerated
from .._solvers.options import allowed_error
from .._solvers.problem import Problem
from .._solvers.specialized import SpecializedSolution
from ..penalties._forms import L1
from .blocks import as_coupled_rows, leave_rows_out, leaving_in
from .scoring import Replicates, Rows

_NEAR_ONE = 0.9
"""Above this leverage h, the step comes from `_line_minimum`, since ``1 − h`` would lose digits."""
_INEXACT_ROUNDING = 0.03
"""The relative rounding error allowed in a step that `_is_rough`."""
_NOISE_MARGIN = 1e4
"""A curvature counts as 0 unless it is this many times its estimated rounding error."""
_CAREFUL_ROWS = 32
"""Under a transformation on tall data, the most rows that get `_line_minimum`. With a kinked loss, all at a kink do."""


def is_exact(problem: Problem) -> bool:
    """Whether one Newton step reaches the refit."""
    return problem.quadratic and not isinstance(problem.form, L1)


def one_step(g: Array, d: Array, q: Array, fraction: Array, least_slack: Numeric = 0) -> Array:
    """Each row's shift, ``f·q·g / (1 − f·d·q)``. It is NaN unless that denominator is above ``least_slack``."""
    slack = 1 - fraction * d * q
    known = slack > least_slack
    return xp.where(known, fraction * q * g / xp.where(known, slack, 1), np.nan)


def leave_out(local: LocalModel, fraction: Array) -> Rows:
    """Every row's held-out prediction."""
    if local.problem.coupling is not None:
        model = block_model(local)
        return as_coupled_rows(local, model, leave_rows_out(model, fraction), leaving_in(None, fraction))
    if local.problem.couples_outputs:
        return leave_rows_out(local, fraction)
    if local.problem.shares_factor:
        rows = leave_out(local.by_target(), fraction)
        return rows._replace(fitted=local.z, predictions=rows.predictions.T)
    if (probes := local.factor.probes()) is not None:
        return _randomized(local, probes, fraction)
    q = local.row_variances()
    if _is_rough(local):
        shift = one_step(local.g, local.d, q, fraction, local.factor.error / _INEXACT_ROUNDING)
        return Rows(local.z, local.z + shift, local.d * q)
    shift, leaving = one_step(local.g, local.d, q, fraction, local.factor.error / LOST_DIGITS), fraction * local.d * q
    if not local.factor.is_explicit:
        return Rows(local.z, local.z + shift, local.d * q)  # `_line_minimum` would take a solve per row

    def careful() -> Array:
        """The shifts, with those of the rows of highest leverage recomputed."""
        rows, size = local.problem.design.rows, local.problem.design.size
        capacity = rows if rows <= 2 * size else size if local.problem.loss.kinked else min(size, _CAREFUL_ROWS)
        index = largest(leaving, _NEAR_ONE, capacity)
        exact = _line_minimum(local, index, 1 - fraction * (index[:, None] == xp.arange(rows)), q)
        return put(shift, (..., index), xp.where(leaving[index] > _NEAR_ONE, exact, shift[..., index]))

    return Rows(local.z, local.z + if_any(leaving > _NEAR_ONE, careful, lambda: shift), local.d * q)


def _is_rough(local: LocalModel) -> bool:
    """Whether ALO is far off at a leverage near 1 in any case, so that `_line_minimum` would gain nothing.

    That is so for a lasso under a loss that is not quadratic, since both the curvature and the support then change.
    """
    form = None if local.support is None else local.support.problem.form
    is_lasso = isinstance(form, L1) and not form.has_ridge
    return is_lasso and local.factor.is_explicit and not local.problem.loss.quadratic


def from_path_solutions(found: PathSolutions, fraction: Array) -> tuple[Rows, Array]:
    """ALO for solutions at several strengths that come with their q. Also at which strengths it is accurate."""
    leverage = found.d * found.q
    rows = Rows(found.z, found.z + one_step(found.g, found.d, found.q, fraction), leverage)
    return rows, is_tolerated(found.error, 1 - fraction * leverage, found.reach)


def from_specialized(found: SpecializedSolution, fraction: Array) -> Rows | None:
    """ALO from what a specialized solver has computed, or None if that is lacking or not accurate."""
    if found.margin is not None:
        return Rows(found.z, found.z + found.margin.shifts(np.asarray(fraction)), found.margin.leverage)
    if found.path is None:
        return None
    rows, accurate = from_path_solutions(found.path, fraction)
    return jax.tree.map(lambda array: array[0], rows) if accurate[0] else None


def is_accurate(local: LocalModel, rows: Rows, fraction: Array) -> Array:
    """Whether ALO from a float32 factor is accurate: the factor's error is small beside the least ``1 − leverage``."""
    if not local.problem.regular or local.problem.coupling or local.problem.loss.kinked or local.problem.form.stiff:
        return xp.isfinite(rows.predictions).all()
    return local.factor.error < allowed_error(local.factor, fast=True) * xp.min(1 - fraction * rows.leverage)


def _randomized(local: LocalModel, probes: Probed, fraction: Array) -> Rows:
    """ALO with each q estimated from random probes."""
    q = probes.row_variances()
    predictions = local.z + one_step(local.g, local.d, q, fraction, local.factor.error / LOST_DIGITS)
    leverage = np.clip(without_noise(local.d * q, probes.count)[0], 0, 1)
    return Rows(local.z, predictions[0], leverage, Replicates(predictions, np.array(probes.count)))


def _line_minimum(local: LocalModel, index: Array, kept: Array, q: Array) -> Array:
    """ALO's shifts for the rows ``index``, without the cancellation in ``1 − leverage``. NaN where rounding dominates.

    The step for row i is along ``v = Gxᵢ``. Its length is ``−slope / curvature`` along v, both summed over the other
    rows and the penalty. ``kept`` is (len(index), rows), and holds the share of each weight that remains without row i.
    """
    problem, theta, g, d, error, own = local.problem, local.theta, local.g, local.d, local.factor.error, q[index]
    steps = local.factor.unwhiten(local.solve(local.whiten(index)[:, 0]))
    at = theta.reshape(-1, theta.shape[-1])[0]
    if problem.interpolates:
        # In the design's null space only the penalty has curvature, so a weak one magnifies rounding in Gxᵢ.
        steps -= _correction(local, index, at, steps)
    moves = problem.shift(steps)
    unit_slope = (steps @ problem.form.gradient(theta).T).T
    unit_curvature = xp.vecdot(problem.form.hessian_times(at, steps), steps)
    slope = ((kept * moves) @ g.T).T + problem.strength * unit_slope
    by_loss = (kept * moves**2) @ d
    curvature = by_loss + problem.strength * unit_curvature

    # The move of row k has a rounding error of about error · √(own · qₖ).
    curvature_noise = error**2 * own * (1 + kept @ (xp.abs(d) * q))
    slope_noise = error * xp.sqrt(own * (kept**2 @ (g**2 * q).T).T)
    if problem.loss.kinked:
        # At a kink only the leverage cancels. By optimality, the others' slope is minus the row's own.
        slope, slope_noise = -own * (g @ (1 - kept).T), 0 * own
    residual = (kept @ xp.abs(g).T).T / (kept @ xp.abs(d))
    known_slope = own * slope_noise <= LOST_DIGITS * (own * xp.abs(slope) + residual * curvature)
    known = (curvature_noise < LOST_DIGITS * curvature) & known_slope
    if problem.interpolates:
        # If the step moves no other row, its length depends only on the penalty, whose strength cancels even at 0.
        alone = xp.abs(by_loss) <= _NOISE_MARGIN * curvature_noise
        slope, curvature = xp.where(alone, unit_slope, slope), xp.where(alone, unit_curvature, curvature)
        # It is unknown if an unpenalized column alone fits the row. The step's penalized part is then only rounding.
        roots = local.factor.variances() @ problem.form.diagonal(at)
        known = xp.where(alone, unit_curvature > eps() ** 1.25 * own * roots, known)
        left = _correction(local, index, at, steps)
        known &= xp.vecdot(problem.form.hessian_times(at, left), left) <= LOST_DIGITS**2 * unit_curvature
    return xp.where(known, -own * slope / xp.where(known, curvature, 1), np.nan)


def _correction(local: LocalModel, index: Array, theta: Array, steps: Array) -> Array:
    """The error in ``steps = Gxᵢ``, by one round of iterative refinement.

    Its residual is formed per row, where it is small.
    """
    problem = local.problem
    by_rows = local.d * problem.shift(steps) - (index[:, None] == xp.arange(len(local.d)))
    residual = problem.transposed_times(by_rows) + problem.strength * problem.form.hessian_times(theta, steps)
    return stop_gradient(local.factor.solve(residual))

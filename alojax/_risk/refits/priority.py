"""Each row's *exposure*, a bound on the error of its metric under ALO, and the scale that such errors are relative to.

Refits go in order of exposure. `remainder.py` has its formula.
"""

from typing import Any

import numpy as np

from ..._backend.arrays import Array, total, xp
from ..._backend.choice import on_host
from ..._backend.precision import eps
from ..._data.rows import by_row
from ..._linalg.design import Design
from ..._solvers.newton import cold_start
from ..._solvers.problem import Problem
from ...penalties._forms import L1, Nonsmooth
from ..scoring import Rows, Scorer
from .remainder import exposure_of, stretch


def leaving_leverage(problem: Problem, leverage: Array, fraction: Array) -> Array:
    """The part of each row's leverage that leaves with it, from 0 to 1.

    With K coupled outputs the leverage h is a trace. The largest eigenvalue, between h/K and h, is taken as h/√K.
    """
    directions = (problem.outputs or 1) - problem.loss.shift_invariant if problem.couples_outputs else 1
    return xp.clip(fraction * leverage / directions**0.5, 0, 1)


def exposure(problem: Problem, scorer: Scorer, rows: Rows, entering: Array | None) -> tuple[Array, Array]:
    """Each row's weighted metric at its held-out prediction, and its exposure, as in `exposure_of`.

    ``entering`` holds the `entering_shifts`, if there are any.
    """
    sensitivity, shift = scorer.sensitivity(rows.fitted, rows.predictions), rows.predictions - rows.fitted
    longest = rows.fitted + by_row(stretch(leaving_leverage(problem, rows.leverage, scorer.fraction)), shift) * shift
    ends = [longest] + ([] if entering is None else [rows.predictions + entering])
    far_values = scorer.terms(xp.stack(ends), slopes=False, stacked=True)[0]
    # ``gaps`` already covers the change from the metric at the full fit's prediction.
    return sensitivity.values, exposure_of(sensitivity.values, sensitivity.gaps, *far_values)


def shortened(problem: Problem, rows: Rows, fraction: Array) -> Array:
    """The held-out predictions with each of ALO's steps multiplied by ``1 − leverage²``, and an undefined step by 0.

    Their risk is a low estimate of the exact one, for fits at which ALO overshoots.
    """
    shares = 1 - leaving_leverage(problem, rows.leverage, fraction) ** 2
    shares = shares if shares.ndim == rows.fitted.ndim else shares[..., None]
    return xp.where(xp.isnan(rows.predictions), rows.fitted, rows.fitted + shares * (rows.predictions - rows.fitted))


def entering_shifts(problem: Problem, theta: Array, rows: Rows, fraction: Array) -> Array | None:
    """How far each row's held-out prediction would move if inactive columns in which it is an outlier entered the fit.

    Without row i, the gradient of column j may exceed its ℓ1 threshold by some ``excess``. The coefficient then becomes
    ``−excess / Σₖ≠ᵢ dₖxₖⱼ²``. ALO holds the support fixed, and so misses this. None if no column can enter.
    """
    if not isinstance(problem.form, Nonsmooth) or problem.outputs is not None or problem.loss.kinked:
        return None
    index, columns, values = _inactive_outliers(problem.design, theta)
    if not values.size:
        return None
    _, g, d = problem.terms(problem.linear(rows.fitted))
    d, gradient = xp.abs(problem.diagonals(d)), problem.transposed_times(g)[columns]
    # A penalty other than ℓ1 has no threshold per column, so each is assumed to be at its threshold.
    bounds = problem.strength * problem.form.l1[columns] if isinstance(problem.form, L1) else xp.abs(gradient)
    gradient = gradient - (fraction * problem.slopes(problem.linear(rows.predictions)))[index] * values
    excess = gradient - xp.clip(gradient, -bounds, bounds)
    squares = problem.design.squares(d)[columns]
    others = xp.maximum(squares - (fraction * d)[index] * values**2, eps() * squares)
    shifts = xp.nan_to_num(-values * excess / others)
    return problem.padded(np.bincount(index, shifts, len(g)) if on_host() else total(shifts.T))


def _inactive_outliers(design: Design, theta: Array) -> tuple[Any, Any, Array]:
    """The rows, columns and values of the `Design.outliers` in columns whose coefficient is 0.

    A traced call gets the whole design, with 0 for other entries, and indices that broadcast against it.
    """
    if on_host():
        index, columns, values = design.outliers()
        inactive = theta[columns] == 0
        return index[inactive], columns[inactive], values[inactive]
    whole = design.written_out()
    outlying = (xp.abs(whole) > design.outlier_limits()[:, None]) & (theta[:, None] == 0)
    return np.s_[None, :], np.s_[:, None], xp.where(outlying, whole, 0)


def error_scale(problem: Problem, scorer: Scorer, values: Array) -> Array:
    """What the error in a sum of the rows' metrics is relative to.

    That is ``Σ|mᵢ|``. If the loss holds an arbitrary constant, it is ``min(Σ|mᵢ|, max(|Σ(mᵢ − nullᵢ)|, se))``, with
    the null model's metrics and the standard error of the sum.
    """
    return relative_to(values, scorer.tested, null_values(problem, scorer))


def null_values(problem: Problem, scorer: Scorer) -> Array | None:
    """Each row's weighted metric under the null model, if the loss holds an arbitrary constant. Otherwise None.

    For a `Batch` it has a leading axis over the members.
    """
    if not problem.loss.arbitrary_level or not (scorer.metric is None or scorer.pooled):
        return None
    z, shape = problem.joined(problem.predict(cold_start(problem))), problem.weights.shape
    return scorer.values(z.reshape(-1, *z.shape[len(shape) :])).reshape(shape)


def relative_to(values: Array, weights: Array, null: Array | None) -> Array:
    """The `error_scale` from the rows' weighted metrics and their `null_values`, along the last axis."""
    size = xp.maximum(total(xp.abs(values)), np.finfo(values.dtype).tiny)
    if null is None:
        return size
    spread = xp.sqrt(total((values - weights * (total(values) / total(weights))[..., None]) ** 2))
    reference = xp.maximum(xp.abs(total(values - null)), spread)
    return xp.where(reference > 0, xp.minimum(size, reference), size)


def likelihood_scale(problem: Problem, scorer: Scorer, predictions: Array) -> Array | None:
    """The `error_scale` per unit of weight, if the risk `records_scale`. Otherwise None."""
    if not scorer.records_scale:
        return None
    return error_scale(problem, scorer, scorer.values(predictions)) / total(scorer.tested)

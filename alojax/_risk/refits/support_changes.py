"""What ALO misses if X is sparse: leaving out a row drops some of its columns, admits others, and changes their scales.

ALO holds the support and the scales fixed. With few nonzeros in a column one row may be all that keeps it in, or hold
much of its variance. Here each column j of a row i is instead minimized over alone, as if the row's columns shared no
other row. That is the cavity method, or belief propagation (Mézard and Montanari 2009). The coefficient becomes

    soft(cⱼθⱼ − ∇ⱼ + xᵢⱼgᵢ, r·l1ⱼ) / (cⱼ + (r² − 1)·l2ⱼ),

where ∇ is the gradient of the smooth part, cⱼ the column's curvature without the row, and r the ratio of its scale
without the row to that with it. This takes a few passes over the nonzeros. At r = 1 it only gives the share of ALO's
step that is kept, so correlated columns still count through the leverage. Host only.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, ratio
from ..._backend.precision import eps
from ..._solvers.problem import Problem
from ...penalties._forms import L1, Diagonal
from ..scoring import Rows

_SWEEPS = 4
_CONSTANT = 1e-9
"""A column is constant without a row that leaves less than this share of its variance."""
_ALONE = 9
"""If ``leverage / (1 − leverage)`` exceeds this, a row nearly determines a coefficient, and ALO's step is not used."""


class SupportChanges(NamedTuple):
    """A row's corrected shift is ``share · (ALO's shift) + extra``."""

    share: np.ndarray
    extra: np.ndarray

    def of(self, shifts: Array, index: np.ndarray | slice = slice(None)) -> Array:
        """The corrected shifts of the rows ``index``. ALO's ``shifts`` may be NaN where ``share`` is 0."""
        return np.where(self.share[index] == 0, 0, self.share[index] * shifts) + self.extra[index]

    def applied(self, rows: Rows) -> Rows:
        fitted, replicates = rows.fitted, rows.replicates
        if replicates is not None:
            replicates = replicates._replace(predictions=fitted + self.of(replicates.predictions - fitted))
        return rows._replace(predictions=fitted + self.of(rows.predictions - fitted), replicates=replicates)


def support_changes(problem: Problem, theta: Array, fraction: Array, own_scales: bool = False) -> SupportChanges:
    """The corrections at a solution. They apply only to a sparse design, under an ℓ1 penalty or with ``own_scales``."""
    design, form, count = problem.design, problem.form, problem.design.rows
    if not design.is_sparse or not (isinstance(form, L1) or own_scales):
        return SupportChanges(np.ones(count), np.zeros(count))
    ridge = form.rest if isinstance(form, L1) else form
    assert isinstance(ridge, Diagonal)
    l2 = np.asarray(problem.strength * ridge.l2)
    l1 = problem.strength * form.l1 if isinstance(form, L1) else np.zeros(design.size)
    _, g, d = problem.terms(problem.predict(theta))
    d, active, gradient = np.maximum(d, 0), (theta != 0) | (l1 == 0), problem.transposed_times(g)
    # At fixed scales, an inactive column can enter only through an entry that closes the gap to its bound.
    entries = design.entries_above(np.where(active | own_scales, 0, (l1 - np.abs(gradient)) / np.abs(g).max()))
    ratios = _scale_ratios(problem, fraction, *entries) if own_scales else np.ones(len(entries[0]))
    inside = active[entries[1]]

    def minimum(columns: np.ndarray, pull: Array, curvatures: Array, r: Array | float) -> Array:
        bounds = r * l1[columns]
        return ratio(pull - np.clip(pull, -bounds, bounds), curvatures + (r**2 - 1) * l2[columns])

    rows, columns, x = (each[inside] for each in entries)
    curvatures, odds = _cavity_curvatures(rows, columns, d[rows] * x**2, l2, count)
    force = fraction * g / (1 + (1 - fraction) * odds)  # the row's remaining weight adds curvature
    pull = curvatures * theta[columns] + (l1 * np.sign(theta))[columns] + x * force[rows]
    at_fixed_scales = minimum(columns, pull, curvatures, 1.0)
    whole = np.bincount(rows, x**2 * force[rows] / curvatures, count)
    stopped = np.bincount(rows, x * (at_fixed_scales - theta[columns]), count)
    extra = np.bincount(rows, x * (minimum(columns, pull, curvatures, ratios[inside]) - at_fixed_scales), count)
    if not isinstance(form, L1):
        return SupportChanges(np.ones(count), extra)
    # A row that alone determines a free coefficient has no held-out prediction, and ALO says so.
    undetermined = np.bincount(rows, (l1 + l2 == 0)[columns] * d[rows] * x**2 / curvatures, count) > _ALONE
    alone = (odds > _ALONE) & (fraction == 1) & ~undetermined

    rows, columns, x = (each[~inside] for each in entries)
    pull, resistance = x * force[rows] - gradient[columns], d / (1 + odds)
    squares = design.squares(resistance)[columns]
    curvatures = np.maximum(squares - resistance[rows] * x**2, eps() ** 0.5 * squares) + l2[columns]
    extra = extra + np.bincount(rows, x * minimum(columns, pull, curvatures, ratios[~inside]), count)

    share = np.where(whole != 0, stopped / whole, 1)
    return SupportChanges(np.where(alone, 0, share), np.where(alone, stopped, 0) + extra)


def _scale_ratios(problem: Problem, fraction: Array, rows: Array, columns: Array, x: Array) -> np.ndarray:
    """For each entry of a design of unit variances, r. It is 1 if the column is constant without the row."""
    shares = problem.weights / problem.weights.sum()
    leaving, centred = (fraction * shares)[rows], x - problem.design.transposed_times(shares)[columns]
    variances = (1 - leaving * centred**2 / (1 - leaving)) / (1 - leaving)
    return np.sqrt(np.where(variances > _CONSTANT, variances, 1))


def _cavity_curvatures(
    rows: np.ndarray, columns: np.ndarray, squares: np.ndarray, l2: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, its column's curvature without its row. And for each row, ``leverage / (1 − leverage)``.

    Row i adds ``dᵢxᵢⱼ² / (1 + Σₖ≠ⱼ dᵢxᵢₖ²/cₖ)`` to column j's curvature. That is iterated to a fixed point in the c.
    """
    floor = eps() ** 0.5 * np.where(squares > 0, squares, 1) + l2[columns]
    offered = squares
    for _ in range(_SWEEPS):
        curvatures = np.maximum(np.bincount(columns, offered, len(l2))[columns] - offered, 0) + floor
        own = squares / curvatures
        odds = np.bincount(rows, own, count)
        offered = squares / (1 + np.maximum(odds[rows] - own, 0))
    return curvatures, odds

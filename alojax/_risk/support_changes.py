"""What ALO misses under an ℓ1 penalty if X is sparse: leaving out a row drops some of its columns, and admits others.

ALO holds the support fixed. With few nonzeros in a column one row may be all that keeps it in, and ALO's step then
carries its coefficient through 0. Here each column of the row is instead soft-thresholded, as if the columns of a row
met nowhere else. That is the cavity method, or belief propagation (Mézard and Montanari 2009), and takes a few passes
over the nonzeros. It only says what share of ALO's step is kept, so correlated columns still count through the
leverage. Host only.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, ratio
from .._backend.precision import eps
from .._solvers.l1.active_set import support_of
from .._solvers.problem import Problem
from ..penalties._forms import L1
from .rows import Rows

_SWEEPS = 4
_ALONE = 9
"""A row whose leverage is over 0.9, which is these odds, holds a column nearly alone. ALO's step then says little."""


class SupportChanges(NamedTuple):
    """A row's shift is ``share`` times ALO's, and ``extra``."""

    share: np.ndarray
    extra: np.ndarray

    def of(self, shifts: Array, index: np.ndarray | slice = slice(None)) -> Array:
        """From ALO's shifts for some rows, which may be NaN where they have no share."""
        return np.where(self.share[index] == 0, 0, self.share[index] * shifts) + self.extra[index]

    def applied(self, rows: Rows) -> Rows:
        fitted, replicates = rows.fitted, rows.replicates
        if replicates is not None:
            replicates = replicates._replace(predictions=fitted + self.of(replicates.predictions - fitted))
        return rows._replace(predictions=fitted + self.of(rows.predictions - fitted), replicates=replicates)


def support_changes(problem: Problem, theta: Array, fraction: Array) -> SupportChanges:
    """At a solution. They are none unless the penalty is ℓ1 and the design is sparse."""
    design, form, count = problem.design, problem.form, problem.design.rows
    if not isinstance(form, L1) or not design.is_sparse:
        return SupportChanges(np.ones(count), np.zeros(count))
    _, g, d = problem.terms(problem.predict(theta))
    l1, l2, d = problem.strength * form.l1, problem.strength * form.rest.l2, np.maximum(d, 0)
    active, gradient = support_of(problem, theta), problem.transposed_times(g)
    # An inactive column can enter only through an entry that closes the gap to its bound.
    entries = design.entries_above(np.where(active, 0, (l1 - np.abs(gradient)) / np.abs(g).max()))
    inside = active[entries[1]]

    rows, columns, x = (each[inside] for each in entries)
    curvatures, odds = _cavity_curvatures(rows, columns, d[rows] * x**2, np.asarray(l2), count)
    force = fraction * g / (1 + (1 - fraction) * odds)  # the row's remaining weight adds curvature
    linear, signs = x * force[rows] / curvatures, np.sign(theta)[columns]
    overshoot = -signs * (theta[columns] + linear)
    beyond = np.maximum(overshoot - 2 * l1[columns] / curvatures, 0)  # soft thresholding at 0
    moves = np.where(overshoot > 0, -signs * beyond - theta[columns], linear)
    whole, stopped = np.bincount(rows, x * linear, count), np.bincount(rows, x * moves, count)
    # A row that alone determines a free coefficient has no held-out prediction, and ALO says so.
    undetermined = np.bincount(rows, (l1 + l2 == 0)[columns] * d[rows] * x**2 / curvatures, count) > _ALONE
    alone = (odds > _ALONE) & (fraction == 1) & ~undetermined

    rows, columns, x = (each[~inside] for each in entries)
    pushed, resistance = gradient[columns] - x * force[rows], d / (1 + odds)
    squares = design.squares(resistance)[columns]
    curvatures = np.maximum(squares - resistance[rows] * x**2, eps() ** 0.5 * squares) + l2[columns]
    entered = np.bincount(rows, -x * ratio(pushed - np.clip(pushed, -l1[columns], l1[columns]), curvatures), count)

    share = np.where(whole != 0, stopped / whole, 1)
    return SupportChanges(np.where(alone, 0, share), np.where(alone, stopped, 0) + entered)


def _cavity_curvatures(
    rows: np.ndarray, columns: np.ndarray, squares: np.ndarray, l2: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, its column's curvature without its row. And for each row, ``leverage / (1 − leverage)``.

    A row adds its weighted square to a column's curvature, less what its other columns can take up.
    """
    floor = eps() ** 0.5 * np.where(squares > 0, squares, 1) + l2[columns]
    offered = squares
    for _ in range(_SWEEPS):
        curvatures = np.maximum(np.bincount(columns, offered, len(l2))[columns] - offered, 0) + floor
        own = squares / curvatures
        odds = np.bincount(rows, own, count)
        offered = squares / (1 + np.maximum(odds[rows] - own, 0))
    return curvatures, odds

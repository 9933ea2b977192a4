"""The calibration estimator of survey sampling, for approximate leave-one-out steps.

Rows are drawn by priority sampling (Duffield, Lund and Thorup 2007): in descending order of ``size / uniform``. If τ is
the greatest priority that was not drawn, a row is in the sample with probability ``π = min(size / τ, 1)``, and stands
for ``1/π − 1`` rows outside it. The sample is refitted. All steps are then multiplied by the one factor, the *stretch*,
at which the sample's estimate of their error is 0. What is left is the sampling error.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Index, Numeric, dot, put, ratio, stop_gradient, total, where_true, xp
from ..._backend.compilation import fetch, program
from ..._backend.control import in_cached_chunks, opaque, while_loop
from ..._backend.derivatives import implicit
from ..._data.rows import row_sums
from ..scoring import Scorer

_FEW = 8
"""A small sample understates its scatter, so that of n rows is multiplied by ``1 + _FEW/n``."""
_NEWTON_STEPS, _SETTLED, _LONGEST = 6, 0.03, 64.0
_CACHED_NUMBERS = 2**16


class Line(NamedTuple):
    """The predictions ``start + stretch·(end − start)``."""

    scorer: Scorer
    start: Array
    end: Array

    def values(self, stretch: Numeric = 1.0, rows: Array | None = None) -> Array:
        """(metrics, rows). The weighted `metrics_of` the scorer, which are 0 outside a mask of ``rows``."""
        return fetch(self._terms(stretch, rows)[0])

    def with_derivative(self, stretch: Numeric, rows: Array) -> tuple[Array, Array]:
        """Each row's default metric, and its derivative in the stretch."""
        values, derivative = fetch(self._terms(stretch, rows)[:2])
        return values[0], derivative

    def slopes(self) -> Array:
        """The last metric's slopes in z at the ``end``, in float32. They stay on any accelerator."""
        return self._terms(1.0, None, with_slopes=True)[2]

    def _terms(self, stretch: Numeric, rows: Array | None, with_slopes: bool = False) -> tuple[Array, ...]:
        rows = xp.ones(len(self.scorer.y), bool) if rows is None else rows
        # An accelerator always returns the slopes, so that one program serves.
        with_slopes |= not isinstance(self.start, np.ndarray)
        return _terms_along(self, xp.asarray(stretch, self.scorer.tested.dtype), rows, with_slopes)


def metrics_of(scorer: Scorer) -> list[Scorer]:
    """The loss's own metric, and then the user's if it has a value for each row."""
    return [scorer.by_default()] + [scorer] * (scorer.metric is not None and not scorer.pooled)


@program
def _terms_along(line: Line, stretch: Array, rows: Array, with_slopes: bool) -> tuple[Array, ...]:
    chosen = where_true(rows)

    def of_chunk(part: Index) -> tuple[Array, Array]:
        index = part if isinstance(chosen, slice) or len(chosen) == len(rows) else chosen[part]
        shifts = line.end[index] - line.start[index]
        found = [each.of_rows(index).terms(line.start[index] + stretch * shifts) for each in metrics_of(line.scorer)]
        table = xp.stack([row_sums(found[0][1] * shifts), *(values for values, _ in found)], axis=1)
        return table, found[-1][1].astype(np.float32) if with_slopes else table[:, :0]

    width = max(_CACHED_NUMBERS * len(rows) // line.start.size, 1)
    table, slopes = in_cached_chunks(of_chunk, len(rows[chosen]), width)
    table = xp.where(rows, put(xp.zeros((len(rows), table.shape[1])), chosen, table).T, 0)
    return table[1:], table[0], slopes


def represented(sizes: Array, priorities: Array, drawn: Array) -> Array:
    """``1/π − 1`` for each of those that are ``drawn``, and 0 for the others."""
    threshold = xp.max(xp.where(drawn, 0, priorities))
    return xp.where(drawn, xp.maximum(ratio(threshold, sizes) - 1, 0), 0)


def calibrated_stretch(line: Line, exact: Array, others: Array, guess: Array) -> Array:
    """The root of ``Σ others·(metric − exact)``, with ``others`` from `represented`. It is differentiable."""
    stretch, slope = opaque(_by_newton, line, exact, others, guess)

    def excess(stretch: Array) -> Array:
        return dot(others, line.values(stretch, others > 0)[0] - exact)

    return implicit(excess, stretch, lambda change: ratio(change, stop_gradient(slope)))


def _by_newton(line: Line, exact: Array, others: Array, guess: Array) -> tuple[Array, Array]:
    def improved(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        stretch, _, _, count = state
        values, derivatives = line.with_derivative(stretch, others > 0)
        step = ratio(dot(others, exact - values), slope := dot(others, derivatives))
        return xp.clip(stretch + step, stretch / 4, xp.minimum(4 * stretch, _LONGEST)), slope, step, count + 1

    stretch, slope, *_ = while_loop(
        lambda state: (xp.abs(state[2]) > _SETTLED * state[0]) & (state[3] < _NEWTON_STEPS),
        improved,
        (guess, xp.zeros(()), xp.full((), np.inf), xp.zeros((), int)),
    )
    return stretch, slope


def sampling_error(residuals: Array, others: Array) -> tuple[Array, Array]:
    """From the sample's residuals: the estimated sum of the other rows' residuals, and its standard error."""
    scatter = xp.sqrt(total(residuals**2 * others * (others + 1)))
    return total(residuals * others), scatter * (1 + _FEW / xp.maximum(total(1 * (others > 0)), 1))

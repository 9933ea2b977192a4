"""Leave-one-out from approximate steps, corrected by refits of thin folds.

A fold is *thin* if its rows hardly affect each other's predictions, so that one refit stands for a refit without each.
Rows are drawn by priority sampling (Duffield, Lund and Thorup 2007), in proportion to the size of their steps, and
dealt into such folds. All other steps are stretched by the one factor that gives the sample its refitted risk. That is
the calibration estimator of survey sampling. With R the risk and ``γ = (R − training risk) / R``, three errors remain:

- The sampling error, which the scatter of the sample about its stretched steps measures.
- A bias. A fold that holds the share f of the steps' sizes raises R by about ``f·γR/2``, since ``γ/2`` is the slope of
  a well-specified model's learning curve on logarithmic axes. The penalty's value stands in for ``γR/2`` if it is
  larger, since fewer rows also make the penalty stronger.
- The noise that the rows of a fold cause in each other. Its variance is f times the pair term of `covariance`, which is
  about γ times the variance of R.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend.arrays import (
    Array,
    Boolean,
    Numeric,
    dot,
    put,
    ratio,
    segment_sum,
    stop_gradient,
    total,
    where_true,
    xp,
)
from .._backend.choice import on_host
from .._backend.compilation import fetch, program
from .._backend.control import while_loop
from .._data.rows import on_rows, row_sums
from .._data.status import Status, flag
from .._inputs.sets import Sets
from .._model.metric import orientation, size_of
from .priority import relative_to
from .rows import Rows
from .scoring import Scorer

_FAR = 2.5
"""A step may be too short by this factor, which can take a confident row from no loss to a large one."""
_EVERY_ROW, _UNUSUAL = 0.1, 0.2
"""A row's size is its share of the rise in the risk along such steps. These shares of the total are added: the first
evenly, and the second by squared leverage."""
_THICKEST, _FOR_THICKNESS = 2.0, 0.6
"""In units of the tolerance: the greatest share of a fold, and the error that its thickness may cause."""
_DEVIATIONS, _FEW_SETS = 2.2, 600
"""A bound is at so many standard errors, and twice that among so few sets, where one that was not drawn can matter."""
_FEW = 8
"""A sample of so many understates its scatter by about half."""
_NEWTON_STEPS, _SETTLED, _LONGEST = 6, 0.03, 64.0

RefitFolds = Callable[[Array, Array, Array], tuple[Array, Array]]
"""Takes (folds, rows) masks of the rows that leave and of those that are predicted, and the predictions so far. Returns
those with the folds' own in place, and whether all the refits succeeded."""


class Steps(NamedTuple):
    """The approximate steps of a fit. ``rows`` may be on an accelerator, and the others have an entry per row.

    Attributes
    ----------
    training, stepped, far, null
        The weighted default metric: in the fit, after the step, after a far longer one and, if its level is arbitrary,
        with no coefficients.
    leverage
        How unusual each row's x is.
    penalty
        The fit's, in the units of the metric.
    """

    rows: Rows
    training: Array
    stepped: Array
    far: Array
    null: Array | None
    leverage: Array
    penalty: Array

    @classmethod
    def of(cls, rows: Rows, scorer: Scorer, leverage: Array, penalty: Array, null: Array | None) -> "Steps":
        """``null`` has the predictions of no coefficients, if the metric's level is arbitrary."""
        everywhere = xp.ones(len(leverage), bool)

        def values(predictions: Array, stretch: float) -> Array:
            return _along_steps(scorer, rows.fitted, predictions, stretch, everywhere)[0][0]

        training, stepped, far = (values(rows.predictions, stretch) for stretch in (0.0, 1.0, _FAR))
        return cls(rows, training, stepped, far, None if null is None else values(null, 1.0), leverage, penalty)


class Estimate(NamedTuple):
    """The state after so many ``folds``.

    Attributes
    ----------
    known, refitted
        Predictions that hold the refits' own, and the rows for which they do.
    values
        (metrics, rows). The weighted default metric of the predictions, and then the scorer's own, if it is of one row.
    scatter, error
        The Monte Carlo standard error of the last of those risks, and a bound on the whole relative error of either.
    """

    folds: Array
    succeeded: Array
    known: Array
    refitted: Array
    stretch: Array
    values: Array
    scatter: Array
    error: Array

    @property
    def status(self) -> Array:
        return flag(~self.succeeded, Status.NOT_CONVERGED)

    def predictions(self, rows: Rows) -> Array:
        """The refits' own, and the stretched steps of the other rows. Derivatives are those of the stretched steps."""
        stretched = rows.fitted + self.stretch * (rows.predictions - rows.fitted)
        return on_rows(self.refitted, self.known + (stretched - stop_gradient(stretched)), stretched)


class Deal(NamedTuple):
    """Each set's size, priority and fold. The sizes sum to 1, and are 0 for a set that is never drawn."""

    sizes: Array
    priorities: Array
    folds: Array


def sizes_of(steps: Steps, scorer: Scorer, sets: Sets) -> Array:
    """What each set's chance of being drawn is in proportion to."""
    rises, tested = xp.abs(steps.far - steps.training), scorer.tested
    parts = ((1, rises), (_EVERY_ROW, tested), (_UNUSUAL, (tested > 0) * steps.leverage**2))
    sizes = sets.sum(xp.stack([share * ratio(part, total(part)) for share, part in parts]).sum(axis=0))
    return sizes / total(sizes)


def thickness_for(tolerance: float, steps: Steps, scorer: Scorer, sets: Sets) -> Array:
    """The f at which the bias and the noise use up their share of a tolerance: the root of a quadratic."""
    (bias, noise), allowed = _errors_per_thickness(steps, scorer, sets), _FOR_THICKNESS * tolerance
    half = _deviations(sets) ** 2 * noise / 2
    return xp.minimum(allowed**2 / (half + xp.hypot(half, allowed * bias) + 1e-30), _THICKEST * tolerance)


def _deviations(sets: Sets) -> float:
    return _DEVIATIONS * min(1 + _FEW_SETS / sets.count, 2)


def _errors_per_thickness(steps: Steps, scorer: Scorer, sets: Sets) -> tuple[Array, Array]:
    """The relative bias, and the relative variance of the noise, over f."""
    tested = scorer.tested
    scale = relative_to(steps.stepped, tested, steps.null)
    optimism = xp.minimum(total(xp.abs(steps.stepped - steps.training)) / scale, 1)
    centred = sets.sum(steps.stepped - tested * (total(steps.stepped) / total(tested)))
    variance = total(centred**2 * (scorer.fraction if sets.single else 1)) / scale**2
    return xp.maximum(optimism / 2, steps.penalty / scale), optimism * variance


def dealt(
    sizes: Array, thickness: Numeric, scorer: Scorer, sets: Sets, classes: int | None, seed: tuple[int, ...]
) -> Deal:
    """In order of priority. A set that is thicker than a fold has one to itself.

    If y holds so many ``classes``, the sets of one that would leave all at once are not drawn.
    """
    priorities = sizes / np.random.default_rng(seed).random(sets.count)
    order, widths = xp.argsort(-priorities), xp.minimum(sizes * max(sets.overlap, 1) / xp.maximum(thickness, 1e-30), 1)
    places = xp.floor(xp.cumsum(widths[order]) - widths[order] / 2)
    folds, drawn = put(xp.zeros_like(order), order, places.astype(order.dtype)), sizes > 0
    if classes is not None:
        of_rows, labels = sets.to_rows(folds), xp.where(scorer.weights > 0, scorer.y.astype(folds.dtype), classes)
        any_fold = put(xp.zeros(classes + 1, folds.dtype), labels, of_rows)
        elsewhere = segment_sum(1.0 * (of_rows != any_fold[labels]), labels, classes + 1)
        drawn &= (widths == 1) | (sets.sum(1.0 * (elsewhere[labels] == 0) * (scorer.weights > 0)) == 0)
    return Deal(drawn * sizes, drawn * priorities, xp.where(drawn, folds, sets.count))


class ThinFolds:
    """Refits the folds of a `Deal`, so many ``at_once``. It may be traced."""

    def __init__(self, steps: Steps, scorer: Scorer, sets: Sets, deal: Deal, refit: RefitFolds, at_once: int) -> None:
        self._steps, self._scorer, self._sets, self._refit, self._at_once = steps, scorer, sets, refit, at_once
        (self._sizes, self._priorities, self._folds), self._absent = deal, deal.sizes * max(sets.overlap, 1)
        self._bias, self._noise = _errors_per_thickness(steps, scorer, sets)
        self._count = xp.max(xp.where(deal.sizes > 0, deal.folds, 0)) + 1

    def start(self) -> Estimate:
        """Before any refit."""
        steps, unknown = self._steps, xp.full((), np.inf)
        values = xp.stack([steps.stepped] * len(metrics_of(self._scorer)))
        none, nowhere = xp.zeros((), int), xp.zeros(len(steps.stepped), bool)
        return Estimate(none, xp.array(True), steps.rows.predictions, nowhere, xp.ones(()), values, unknown, unknown)

    def until(self, enough: Callable[[Estimate], Boolean]) -> Estimate:
        """Refit folds until an estimate is ``enough``, a refit fails, or none is left."""
        return while_loop(
            lambda last: last.succeeded & (last.folds < self._count) & ~xp.asarray(enough(last)),
            self._advance,
            self.start(),
        )

    def within(self, tolerance: float, loses: Callable[[float, float], bool] | None = None) -> Estimate:
        """Refit to a tolerance or, outside a transformation, until a risk and its error show that it ``loses``."""

        def has_lost(last: Estimate) -> bool:
            if loses is None or not last.folds:
                return False
            value, sign = self.value(last), orientation(self._scorer.metric)
            return loses(value, float(last.error * size_of(sign * value, sign)))

        return self.until(lambda last: (last.error <= tolerance) | has_lost(last))

    def value(self, estimate: Estimate) -> float:
        """Outside a transformation, the risk by the scorer's metric."""
        if self._scorer.pooled:
            return self._scorer.risk(
                estimate._replace(known=fetch(estimate.known)).predictions(fetch(self._steps.rows))
            )
        return float(np.sum(estimate.values[-1]) / np.sum(self._scorer.tested))

    def _advance(self, last: Estimate) -> Estimate:
        sets, count = self._sets, last.folds + self._at_once
        chosen = self._folds == (last.folds + xp.arange(self._at_once))[:, None]
        chosen = chosen[where_true(chosen.any(axis=1))]
        absent = xp.stack([sets.covering(1.0 * each) > 0 for each in chosen])
        known, succeeded = self._refit(absent, sets.to_rows(chosen.T).T, last.known)

        done = (self._folds < count) & (self._sizes > 0)
        threshold = xp.max(xp.where(done, 0, self._priorities))
        # Each set of the sample stands for 1/π − 1 others, where π is its chance of being drawn.
        others = xp.where(done, xp.maximum(ratio(threshold, self._sizes) - 1, 0), 0)
        refitted = sets.to_rows(done)
        stretch, values, residuals = self._calibrated(known, refitted, sets.to_rows(others), last.stretch)

        residuals, drawn = sets.sum(residuals.T).T, total(1 * (others > 0))
        scatter = xp.sqrt(total(residuals**2 * others * (others + 1))) * (1 + _FEW / xp.maximum(drawn, 1))
        scatter = xp.where((drawn < 2) & (threshold > 0), np.inf, scatter)
        scales = [
            relative_to(own, self._scorer.tested, null)
            for own, null in zip(values, (self._steps.null, None), strict=False)
        ]
        sampling = (xp.hypot(total(residuals * others), _deviations(sets) * scatter) / xp.stack(scales)).max()
        thickness = self._thickness(done)
        error = xp.sqrt(sampling**2 + (thickness * self._bias) ** 2 + _deviations(sets) ** 2 * thickness * self._noise)
        scatter = xp.hypot(scatter[-1], scales[-1] * xp.sqrt(thickness * self._noise)) / total(self._scorer.tested)
        return Estimate(count, succeeded, known, refitted, stretch, values, scatter, error)

    def _calibrated(self, known: Array, refitted: Array, others: Array, stretch: Array) -> tuple[Array, Array, Array]:
        """The stretch, by Newton's method. For each metric, every row's value, and its residual from the step's."""
        scorer, (fitted, stepped, *_), sample = self._scorer, self._steps.rows, others > 0
        exact = _along_steps(scorer, fitted, known, 1.0, refitted)[0]

        def improved(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stretch, _, count = state
            values, slopes = _along_steps(scorer, fitted, stepped, stretch, sample)
            step = ratio(dot(others, exact[0] - values[0]), dot(others, slopes))
            return xp.clip(stretch + step, stretch / 4, xp.minimum(4 * stretch, _LONGEST)), step, count + 1

        stretch, *_ = while_loop(
            lambda state: (xp.abs(state[1]) > _SETTLED * state[0]) & (state[2] < _NEWTON_STEPS),
            improved,
            (stretch, xp.full((), np.inf), xp.zeros((), int)),
        )
        values = _along_steps(scorer, fitted, stepped, stretch, xp.ones_like(refitted))[0]
        return stretch, xp.where(refitted, exact, values), xp.where(refitted, exact - values, 0)

    def _thickness(self, done: Array) -> Numeric:
        """The mean share of the sizes that left together with a set."""
        by_fold = segment_sum(self._absent, self._folds, self._sets.count + 1)
        return ratio(total(done * self._sizes * (by_fold[self._folds] - self._absent)), total(done * self._sizes))


def metrics_of(scorer: Scorer) -> list[Scorer]:
    return [scorer.by_default()] + [scorer] * (scorer.metric is not None and not scorer.pooled)


def _along_steps(scorer: Scorer, start: Array, end: Array, stretch: Numeric, rows: Array) -> tuple[Array, Array]:
    """At ``start + stretch·(end − start)``: the weighted metrics, and the first one's derivative in the stretch.

    They are 0 outside a mask of ``rows``.
    """
    return fetch(_metrics_along(scorer, start, end, xp.asarray(stretch, scorer.tested.dtype), rows)[:2])


def metric_slopes(scorer: Scorer, start: Array, end: Array) -> Array:
    """The weighted slopes of the last of the `metrics_of` at ``end``, by the same program."""
    return _metrics_along(scorer, start, end, xp.ones((), scorer.tested.dtype), xp.ones(len(scorer.y), bool))[2]


@program
def _metrics_along(scorer: Scorer, start: Array, end: Array, stretch: Array, rows: Array) -> tuple[Array, ...]:
    index = slice(None) if on_host() and rows.all() else where_true(rows)
    shifts = end[index] - start[index]
    found = [each.of_rows(index).terms(start[index] + stretch * shifts) for each in metrics_of(scorer)]
    values = xp.stack([row_sums(found[0][1] * shifts), *(values for values, _ in found)])
    values = xp.where(rows, put(xp.zeros((len(values), len(rows))), (slice(None), index), values), 0)
    return values[1:], values[0], found[-1][1]

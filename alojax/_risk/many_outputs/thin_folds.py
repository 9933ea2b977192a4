"""Leave-one-out from approximate steps, corrected by refits of thin folds.

A fold is *thin* if its rows hardly affect each other's predictions, so that one refit stands for a refit without each.
A `priority_sample` of the rows is drawn in proportion to the size of their steps, and put into such folds by a
`fold_plan`. All other steps are stretched to match it. The error of sampling, which the scatter of the sample about its
stretched steps measures, and that of sharing folds are added in squares.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Numeric, ratio, stop_gradient, total, where_true, xp
from ..._backend.compilation import fetch
from ..._backend.control import map_together
from ..._data.rows import on_rows
from ..._data.status import Status, flag
from ..._inputs.sets import Sets
from ..._model.metric import orientation, size_of
from ..refits.priority import relative_to
from ..refits.priority_sample import Line, calibrated_stretch, metrics_of, represented, sampling_error
from ..scoring import Rows, Scorer
from .fold_plan import FoldPlan, Interference

_FAR = 2.5
"""A step may be too short by this factor, which can take a confident row from no loss to a large one."""
_EVERY_ROW, _UNUSUAL = 0.1, 0.2
"""A row's size is its share of the rise in the risk along such steps, plus its share of any jumps. These shares of the
total are added: the first evenly, and the second by squared leverage."""
_DOUBTFUL = (0.6, 1.8)
"""Under a metric with jumps, such as the error rate, a row is *doubtful* if it jumps between these stretches."""
_CROSS_TALK = 0.1
"""The other rows of a fold change a step at random by a share whose square is about this times f · rows / outputs."""
_MOST_FOR_SHARING = 0.9
"""The greatest share of a tolerance that goes to the error of sharing folds."""
_STEP_ERROR = 0.15
"""A row's loss after its stretched step is typically off by this share of the rise."""
_DEVIATIONS, _FEW_SETS = 2.2, 600
"""A bound is at so many standard errors, and twice that among so few sets, where one that was not drawn can matter."""

Loses = Callable[[float, float], bool]
"""From a risk and a bound on its error: whether it is certainly worse than the best."""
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
    jumps
        The jump of each doubtful row as a share of the risk, and 0 for the others.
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
    jumps: Array
    leverage: Array
    penalty: Array

    @classmethod
    def of(cls, rows: Rows, scorer: Scorer, leverage: Array, penalty: Array, null: Array | None) -> "Steps":
        """``null`` has the predictions of no coefficients, if the metric's level is arbitrary."""
        line = Line(scorer, rows.fitted, rows.predictions)
        training, stepped, far = (line.values(stretch)[0] for stretch in (0.0, 1.0, _FAR))
        null = None if null is None else line._replace(end=null).values()[0]
        jumps = xp.zeros_like(stepped)
        if len(metrics_of(scorer)) > 1:
            short, long = (line.values(stretch)[-1] for stretch in _DOUBTFUL)
            jumps = xp.abs(long - short) / relative_to((long + short) / 2, scorer.tested, None)
            jumps = xp.where(fetch(line.slopes()).any(), 0, jumps)
        return cls(rows, training, stepped, far, null, jumps, leverage, penalty)

    def optimism(self, scorer: Scorer) -> Array:
        """``γ = (R − training risk) / R``, where R is the risk after the steps."""
        return xp.minimum(total(xp.abs(self.stepped - self.training)) / self._scale(scorer), 1)

    def sizes(self, scorer: Scorer, sets: Sets) -> Array:
        """What each set's chance of being drawn is in proportion to. They sum to 1."""
        rises, tested = xp.abs(self.far - self.training), scorer.tested
        parts = ((1, rises), (1, self.jumps), (_EVERY_ROW, tested), (_UNUSUAL, (tested > 0) * self.leverage**2))
        sizes = sets.sum(xp.stack([share * ratio(part, total(part)) for share, part in parts]).sum(axis=0))
        return sizes / total(sizes)

    def fragility(self, tolerance: float, sets: Sets) -> Array:
        """1/ε, where random errors of a share ε of each step move just enough rows across jumps to use the tolerance.

        A doubtful row then crosses with a chance of about ε/2. The result is 0 for a metric without jumps.
        """
        return ratio(_deviations(sets) ** 2 * total(self.jumps**2) / 2, tolerance**2)

    def interference(self, tolerance: float, scorer: Scorer, sets: Sets) -> Interference:
        """As `fold_plan` describes it. The noise from jumps is linearized in f where it uses the tolerance."""
        tested, optimism, scale = scorer.tested, self.optimism(scorer), self._scale(scorer)
        centred = sets.sum(self.stepped - tested * (total(self.stepped) / total(tested)))
        variance = total(centred**2 * (scorer.fraction if sets.single else 1)) / scale**2
        bias, deviations = xp.maximum(optimism / 2, self.penalty / scale), _deviations(sets)
        rows, outputs = self.rows.fitted.shape
        jump_bias = ratio(total(self.jumps) * rows, total(self.rows.leverage))
        jump_noise = _CROSS_TALK * rows / outputs * (self.fragility(tolerance, sets) * tolerance / deviations) ** 2
        return Interference(bias + jump_bias, optimism * variance + jump_noise, deviations)

    def allowed_for_sharing(self, tolerance: Numeric, scorer: Scorer, sets: Sets) -> Array:
        """The part φ of a tolerance at which the fewest folds are needed.

        In units of the tolerance, a sample with the share s of the sizes has a squared error of about ``r·(1 − s)/s``.
        It takes folds in proportion to s/φ, which is least at ``φ² = (1 + r)/3``.
        """
        each = _deviations(sets) * _STEP_ERROR * self.optimism(scorer) * self.sizes(scorer, sets)
        return xp.minimum(xp.sqrt((tolerance**2 + total(each**2)) / 3), _MOST_FOR_SHARING * tolerance)

    def _scale(self, scorer: Scorer) -> Array:
        return relative_to(self.stepped, scorer.tested, self.null)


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

    folds: int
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
        """The refits' own, and the stretched steps of the other rows."""
        return on_rows(self.refitted, self.known, rows.fitted + self.stretch * (rows.predictions - rows.fitted))

    def risk(self, rows: Rows, scorer: Scorer) -> float:
        """Outside a transformation, that by the scorer's metric."""
        if scorer.pooled:
            return scorer.risk(self._replace(known=fetch(self.known)).predictions(fetch(rows)))
        return float(np.sum(self.values[-1]) / np.sum(scorer.tested))


def _deviations(sets: Sets) -> float:
    return _DEVIATIONS * min(1 + _FEW_SETS / sets.count, 2)


class ThinFolds:
    """Refits the folds of a `FoldPlan`. Only `start` and `advance` may be traced."""

    def __init__(self, steps: Steps, scorer: Scorer, sets: Sets, refit: RefitFolds, tolerance: float) -> None:
        self._steps, self._scorer, self._sets, self._refit = steps, scorer, sets, refit
        self._interference = stop_gradient(steps).interference(tolerance, stop_gradient(scorer), sets)

    def start(self) -> Estimate:
        """Before any refit."""
        steps, unknown = self._steps, xp.full((), np.inf)
        values, nowhere = xp.stack([steps.stepped] * len(metrics_of(self._scorer))), xp.zeros(len(steps.stepped), bool)
        return Estimate(0, xp.array(True), steps.rows.predictions, nowhere, xp.ones(()), values, unknown, unknown)

    def within(self, rounds: Iterable[FoldPlan], tolerance: float, loses: Loses | None = None) -> Estimate:
        """Refit to a tolerance, or until a risk and its error show that it ``loses``, or a refit fails."""
        last, sign = self.start(), orientation(self._scorer.metric)
        for plan in rounds:
            last = self.advance(last, plan)
            if not last.succeeded or last.error <= tolerance:
                break
            if loses is not None:
                value = last.risk(self._steps.rows, self._scorer)
                if loses(value, float(last.error * size_of(sign * value, sign))):
                    break
        return last

    def advance(self, last: Estimate, plan: FoldPlan) -> Estimate:
        """After a plan's further folds. Derivatives pass through the refits and the stretch, but not the draw."""
        sets, (fitted, stepped, *_) = self._sets, self._steps.rows
        chosen = plan.folds == xp.arange(last.folds, plan.end)[:, None]
        chosen = chosen[where_true(chosen.any(axis=1))]
        absent = map_together(lambda each: sets.covering(1.0 * each) > 0, chosen) if sets.overlap else None
        own = sets.to_rows(chosen.T).T
        known, succeeded = self._refit(own if absent is None else absent, own, last.known)

        others, refitted = represented(plan.sizes, plan.priorities, plan.drawn), sets.to_rows(plan.drawn)
        exact, line = Line(self._scorer, fitted, known).values(rows=refitted), Line(self._scorer, fitted, stepped)
        stretch = calibrated_stretch(line, exact[0], sets.to_rows(others), last.stretch)
        by_steps = line.values(stretch)
        values, residuals = xp.where(refitted, exact, by_steps), xp.where(refitted, exact - by_steps, 0)
        rises = sets.sum(xp.abs(by_steps[0] - self._steps.training))
        scatter, error = self._errors(*stop_gradient((values, sets.sum(residuals.T).T, rises)), others, plan)
        return Estimate(plan.end, succeeded, known, refitted, stretch, values, scatter, error)

    def _errors(
        self, values: Array, residuals: Array, rises: Array, others: Array, plan: FoldPlan
    ) -> tuple[Array, Array]:
        """The ``scatter`` and the ``error`` of an `Estimate`."""
        tested, null = stop_gradient((self._scorer.tested, self._steps.null))
        scales = xp.stack([relative_to(own, tested, base) for own, base in zip(values, (null, None), strict=False)])
        missed, scatter = sampling_error(residuals, others)
        # A sample that understates the other sets' rises understates their errors as much (Särndal's g-weights).
        scatter = scatter * xp.maximum(ratio(total(~plan.drawn * rises), total(others * rises)), 1)
        # A sample may happen to hold no row whose step is on the wrong side of a jump, so one more is assumed.
        jumps = self._sets.sum(stop_gradient(self._steps.jumps))
        stands_for = ratio(total(~plan.drawn * jumps), xp.maximum(total(plan.drawn * jumps), jumps.max()))
        scatter = xp.hypot(scatter, scales * jumps.max() * xp.sqrt(stands_for * (1 + stands_for)))
        is_unknown = (total(1 * (others > 0)) < 2) & xp.any(~plan.drawn & (plan.sizes > 0))
        scatter, sharing = xp.where(is_unknown, np.inf, scatter), self._interference
        sampling = (xp.hypot(missed, sharing.deviations * scatter) / scales).max()
        mates, overlapping = plan.thickness()
        noise = scales[-1] * xp.sqrt(overlapping * sharing.noise)
        return xp.hypot(scatter[-1], noise) / total(tested), xp.hypot(sampling, sharing.bound(mates, overlapping))

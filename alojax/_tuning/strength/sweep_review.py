"""The `Review` of a solution that a sweep has found: by refits in order of exposure, or of a random sample."""

import contextlib
import functools

import numpy as np

from ..._backend.arrays import Array
from ..._backend.precision import as_floats
from ..._data.status import Status
from ..._inputs.checks import Inputs
from ..._inputs.sets import single_rows
from ..._linalg.matrix_free import without_noise
from ..._model.metric import orientation, size_of
from ..._model.model import refits_share_scales, with_strength
from ..._risk.covariance import Detail, at_full_fit
from ..._risk.error import error_of
from ..._risk.leave_out import is_exact, leave_out
from ..._risk.refits.calibration import Calibration
from ..._risk.refits.priority import error_scale, likelihood_scale
from ..._risk.refits.refit import Refits, Unscaled
from ..._risk.refits.refit_methods import are_cheap
from ..._risk.refits.refitter import Refitter, TooCostly
from ..._risk.refits.repair import RefitLoop, Repair
from ..._risk.refits.rescaling import Leak, Rescaling
from ..._risk.refits.support_changes import SupportChanges, support_changes
from ..._risk.results.diagnostics import TOLERATED_ERROR
from ..._risk.results.result import HeldOut, finished_risk
from ..._risk.results.risk import Risk
from ..._risk.scoring import Rows, Scorer
from ..._solvers.fit import Fit
from ..._solvers.local_model import LocalModel
from ..._solvers.optimum import Solution, Start, revisit
from ..._solvers.options import GENERAL, Options
from .review import Entry, Loses, is_small, tolerated_estimate
from .sweeps import NewtonSweep

_AFFORDABLE_REFITS = 128
"""The most refits in `Review.repair_if_cheap`. The bound on the other rows is reported as the error."""
_SAME_SCALES, _COSTLY_FIT = 0.5, 1e9
"""Strengths within `_SAME_SCALES` decades share one measurement of the error from the columns' scales. All strengths
share one if forming a Hessian takes over `_COSTLY_FIT` operations."""


class Scales:
    """The error of a standardized model's ALO from its scales, shared by the reviews of all its strengths.

    A sweep scales the columns by all rows, and an exact refit by the remaining ones. `leaks.py` explains the
    difference.
    """

    def __init__(self, inputs: Inputs, scorer: Scorer) -> None:
        (self._model, self._data, _), self._scorer = inputs, scorer
        rows, columns = self._data.X.shape
        self._sets, self._operations = single_rows(rows), rows * columns * min(rows, columns)
        self._leak = Leak.of(self._model, self._data, self._sets, scorer.fraction)
        self._rates: dict[float, float] = {}

    @classmethod
    def of(cls, inputs: Inputs, scorer: Scorer) -> "Scales | None":
        """None unless the model is standardized, and some row holds much of a column's variance."""
        if not refits_share_scales(inputs.model):
            return None
        scales = cls(inputs, scorer)
        return scales if scales._leak.is_material else None

    def loop(self, strength: float, fit: Fit, predictions: Array) -> Rescaling:
        """The loop of refits that corrects these held-out predictions for the scales."""
        model = with_strength(self._model, strength)
        return Rescaling(model, self._data, self._scorer, self._sets, fit.coef, predictions, self._leak)

    def refits(self, strength: float, fit: Fit, predictions: Array) -> Refits:
        """The refits of single rows, each of which standardizes the columns by its own rows."""
        unscaled = Unscaled(with_strength(self._model, strength), self._data, fit.coef)
        return self._leak.refits(unscaled, self._sets, self._scorer.fraction, predictions)

    def error(self, strength: float, loop: Rescaling) -> float:
        """The relative error that a new `loop` would correct.

        It is measured by refits. If that was done at a nearby strength, the ratio of error to exposure there is used
        instead.
        """
        exposure, reach = loop.error, _SAME_SCALES if self._operations <= _COSTLY_FIT else np.inf
        position = float(np.log10(max(strength, np.finfo(float).tiny)))
        nearest = min(self._rates, key=lambda other: abs(other - position), default=None)
        if nearest is not None and abs(nearest - position) <= reach and exposure:
            return self._rates[nearest] * exposure
        error = loop.measure()
        if loop.refitter.done.any() and not loop.failed:
            self._rates[position] = error / exposure
        return error


class SweepReview:
    """The review of a solution that a sweep has found.

    Its check first repairs ALO's Newton step, and then corrects for any ``scales``. The repair stops short of its
    tolerance after the batch that reaches ``most_refits``.
    """

    def __init__(
        self,
        sweep: NewtonSweep,
        scorer: Scorer,
        entry: Entry,
        fit: Fit,
        scales: Scales | None = None,
        most_refits: float = np.inf,
    ) -> None:
        self._batch, self._most_refits = entry.pick(entry.swept.batch), most_refits
        self._problem = sweep.problem.replace(strength=as_floats(entry.strength))
        self._sweep, self._scorer, self._entry, self._fit, self._rows = sweep, scorer, entry, fit, self._batch.rows
        self._refitted, self._status = np.zeros(len(scorer.y), bool), np.int32(Status.OK)
        self._fit_is_ok, self._scales, self._options = bool(fit.status == Status.OK), scales, GENERAL
        # Bounds on the relative errors of ALO's step and of the scales, or None until they are needed.
        self._step_error = None if self._fit_is_ok and not is_exact(self._problem) else 0.0
        self._scales_error = None if self._fit_is_ok and scales else 0.0

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        if not self._fit_is_ok:
            return
        has_lost = self._check_step(tolerance, loses)
        if self._scales is None or has_lost or (loop := self._rescaling()) is None:
            return

        def enough() -> bool:
            return loses is not None and loses(*loop.estimate())

        if not tolerance:
            loop.refitter.refit(np.flatnonzero(self._scorer.tested))
            loop.error = 0.0
        elif loop.error > tolerance and not enough():
            loop.until(tolerance / 2, enough)
        self._scales_error = self._adopt(loop)

    def repair_if_cheap(self) -> None:
        interpolates = np.isnan(self._rows.predictions).any() and not self._problem.loss.kinked
        known_reliable = (self._step_error or np.inf) < TOLERATED_ERROR
        if not self._fit_is_ok or is_exact(self._problem) or interpolates or known_reliable:
            return
        if (refitter := self._refitter(budgeted=True)).has_shortcut:
            with contextlib.suppress(TooCostly):
                repair = Repair(refitter, self._scorer, self._rows, by_loss_too=False)
                repair.until(TOLERATED_ERROR / 4, lambda: repair.count >= _AFFORDABLE_REFITS)
                error = abs(repair.change) + repair.error
                self._step_error = error if error < TOLERATED_ERROR and not repair.failed else self._adopt(repair)

    def for_comparison(self) -> Risk:
        return self._risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        self._refine()
        if self._scales is not None and self._scales_error is None:
            loop = self._rescaling()
            self._scales_error = 0.0 if loop is None else self._scales.error(self._entry.strength, loop)
        return self._risk(detail)

    def _check_step(self, tolerance: float, loses: Loses | None) -> bool:
        """Repair ALO's step, at the scales of all rows. Returns whether it stopped early, above the tolerance."""
        undetermined = np.isnan(self._rows.predictions).any()
        if is_exact(self._problem) and not undetermined:
            return False
        refitter = self._refitter(budgeted=False)
        costly = not (undetermined or is_small(self._problem) or refitter.has_shortcut)
        if tolerance and costly and self._error <= tolerated_estimate(tolerance):
            return False
        repair, most = Repair(refitter, self._scorer, self._rows), self._most_refits
        repair.until(tolerance, lambda: repair.count >= most or (loses is not None and loses(*repair.estimate())))
        self._step_error = self._adopt(repair)
        return self._step_error > tolerance

    def _refine(self) -> None:
        """Recompute the held-out predictions at full accuracy, if the sweep's were rough."""

    def _rescaling(self) -> Rescaling | None:
        """The loop that corrects for the scales. None if there are none, or the risk has failed already."""
        self._refine()
        failed = self._status != Status.OK or np.isnan(self._rows.predictions[self._scorer.tested > 0]).any()
        if self._scales is None or failed:
            return None
        return self._scales.loop(self._entry.strength, self._fit, self._rows.predictions)

    @property
    def _error(self) -> float:
        """A bound on the relative error of ALO's step."""
        if self._step_error is None:
            self._step_error = float(np.nan_to_num(self._estimated_error(), nan=np.inf))
        return self._step_error

    def _estimated_error(self) -> Array:
        return self._error_of(self._rows)

    def _error_of(self, rows: Rows) -> Array:
        """The estimated relative error of these ALO predictions."""
        local, scorer = self._local, self._scorer
        if local.problem.loss.kinked:
            # At a kink, the leverage must be that of the smoothed problem, whichever solver gave the rows.
            rows = rows._replace(leverage=local.d * local.row_variances())
        return error_of(self._problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))

    def _adopt(self, loop: RefitLoop) -> float:
        """Take the predictions of a loop's refits. Returns the error that the loop leaves."""
        refitter, replicates = loop.refitter, self._rows.replicates
        if replicates is not None:
            replicates = replicates._replace(
                predictions=np.where(refitter.done, refitter.predictions, replicates.predictions)
            )
        self._rows = self._rows._replace(predictions=refitter.predictions, replicates=replicates)
        self._refitted, self._status = self._refitted | refitter.done, refitter.statuses.max()
        return 0.0 if loop.failed else loop.error

    def _risk(self, detail: Detail) -> Risk:
        problem, rows, scorer, covariance = self._problem, self._rows, self._scorer, None
        if detail and self._fit_is_ok and not scorer.pooled:
            sensitivity = scorer.sensitivity(rows.fitted, rows.predictions)
            covariance = at_full_fit(self._local, rows.predictions, scorer, sensitivity, detail, sampled=True)
        held = HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            self._refitted,
            self._status,
            as_floats(self._error + (self._scales_error or 0.0)),
            covariance,
            curvature=problem.mean_curvature(problem.terms(problem.linear(rows.fitted)).d),
            replicates=rows.replicates,
            scale=likelihood_scale(problem, scorer, rows.predictions),
        )
        return finished_risk(scorer, self._fit, held, detail)

    def _refitter(self, budgeted: bool) -> Refitter:
        return Refitter(self._refits, self._rows.predictions, self._sweep.specialized, budgeted)

    @functools.cached_property
    def _refits(self) -> Refits:
        return self._make_refits()

    def _make_refits(self) -> Refits:
        return Refits(self._problem, self._start(), single_rows(len(self._scorer.y)), self._scorer.fraction)

    def _start(self) -> Start:
        return self._solution.as_start()

    @functools.cached_property
    def _solution(self) -> Solution[None]:
        factor = self._entry.swept.factor(self._entry.strength)
        factor = factor if factor is not None and factor.is_explicit else None
        return Solution(self._batch.theta, np.array(Status.OK, np.int32), None, factor, self._batch.multipliers)

    @functools.cached_property
    def _local(self) -> LocalModel:
        return revisit(self._problem, self._solution, lambda local: local, self._options)


class MatrixFreeReview(SweepReview):
    """The review of a successful iterative fit. A `Calibration` corrects ALO's steps, from a sample of refits.

    The sweep's few probes, the same at every strength, are enough to compare strengths. A risk that is reported gets
    as many as `alo` would use. The errors here leave out that of the probes.

    Parameters
    ----------
    corrects
        Whether to allow for `support_changes`, or to give plain ALO.
    own_scales
        Whether those changes and the sampled refits already rescale the columns, so that no `Rescaling` is needed.
    """

    def __init__(
        self,
        sweep: NewtonSweep,
        scorer: Scorer,
        entry: Entry,
        fit: Fit,
        corrects: bool,
        scales: Scales | None,
        own_scales: bool,
    ) -> None:
        super().__init__(sweep, scorer, entry, fit, None if own_scales else scales)
        self._own_scales = scales if own_scales else None
        if own_scales:
            self._step_error = None  # even for least squares
        self._options = Options(probing=sweep.options.probing._replace(rough=False))
        self._plain, self._rough = self._rows, self._rows.replicates is not None
        self._changes = SupportChanges(np.ones(len(scorer.y)), np.zeros(len(scorer.y)))
        if corrects:
            self._changes = support_changes(self._problem, self._batch.theta, scorer.fraction, own_scales)
        self._rows = self._changes.applied(self._plain)

    def repair_if_cheap(self) -> None:
        if are_cheap(self._refits) and self._error >= TOLERATED_ERROR and not np.isnan(self._rows.predictions).any():
            with contextlib.suppress(TooCostly):
                self._calibrate(TOLERATED_ERROR / 4, None, budgeted=True)

    def _check_step(self, tolerance: float, loses: Loses | None) -> bool:
        trusted = tolerance if are_cheap(self._refits) else tolerated_estimate(tolerance)
        doubted = np.isnan(self._rows.predictions).any() or self._change > trusted or self._own_scales is not None
        if doubted or (self._error > trusted and not self._loses(loses, self._rows, self._error)):
            self._calibrate(tolerance, loses, budgeted=False)
        return self._error > trusted and self._loses(loses, self._rows, self._error)

    def _calibrate(self, tolerance: float, loses: Loses | None, budgeted: bool) -> None:
        # The sample favours large steps. With few probes those would be the noisiest, which would bias the others low.
        self._refine()
        stepped = self._rows
        calibration = Calibration(self._refitter(budgeted), self._local, self._scorer, stepped, self._changes)
        calibration.until(tolerance, lambda: self._loses(loses, calibration.applied(stepped), calibration.error))
        self._step_error, self._rows = self._adopt(calibration), calibration.applied(stepped)

    def _refine(self) -> None:
        if self._rough:
            self._plain, self._rough = leave_out(self._local, self._scorer.fraction), False
            self._rows = self._changes.applied(self._plain)

    def _estimated_error(self) -> Array:
        return self._error_of(self._plain) + self._change

    @functools.cached_property
    def _change(self) -> float:
        """The relative change in the risk from the `support_changes`."""
        plain, changed = (self._scorer.values(rows.predictions) for rows in (self._plain, self._rows))
        change = abs(np.sum(changed - plain)) / error_scale(self._problem, self._scorer, changed)
        return float(np.nan_to_num(change, nan=np.inf))

    def _loses(self, loses: Loses | None, rows: Rows, error: float) -> bool:
        """Whether the risk of these predictions, which has this relative error, is certainly worse than the best."""
        if loses is None:
            return False
        scorer, sign, replicates = self._scorer, orientation(self._scorer.metric), rows.replicates
        value = scorer.risk(rows.predictions)
        if replicates is not None:
            value = float(without_noise(scorer.risks(replicates.predictions), int(replicates.probes))[0])
        return loses(value, error * float(size_of(sign * value, sign)))

    def _make_refits(self) -> Refits:
        if self._own_scales is None:
            return super()._make_refits()
        return self._own_scales.refits(self._entry.strength, self._fit, self._rows.predictions)

    def _start(self) -> Start:
        return Start(self._batch.theta, np.array(False), None if self._local.support else self._local.factor)

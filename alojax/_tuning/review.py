"""From one trial of a search to its `Risk`. A *review* estimates ALO's error, refits, and gives the standard error.

`SweepReview` works from a sweep's solution. `EstimatorReview` calls a public estimator instead.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from .._backend.arrays import Array, total
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Inputs
from .._inputs.sets import single_rows
from .._model.model import Model, refits_share_scales, with_strength
from .._risk.check import is_exact
from .._risk.covariance import CovarianceTerms, Detail, at_full_fit
from .._risk.diagnostics import TOLERATED_ERROR
from .._risk.error import error_of
from .._risk.priority import likelihood_scale
from .._risk.refit import Refits, Unscaled
from .._risk.refitter import Refitter, TooCostly
from .._risk.repair import RefitLoop, Repair
from .._risk.rescaling import Leak, Rescaling
from .._risk.result import HeldOut, finished_risk
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, revisit
from .._solvers.options import GENERAL
from .._solvers.problem import Problem
from .sweeps import NewtonSweep

_SMALL_ROWS, _SMALL_ENTRIES = 150, 30_000
_ERROR_OVERESTIMATE = 3.5
"""An estimate of ALO's error that makes no refits is usually this many times too large."""
_AFFORDABLE_REFITS = 128
"""The most refits in `Review.repair_if_cheap`. The bound on the other rows is reported as the error."""
_SAME_SCALES, _COSTLY_FIT = 0.5, 1e9
"""Strengths within so many decades share one measurement of the error from the columns' scales. All strengths share one
if a Hessian takes more than the second number of operations."""

Loses = Callable[[float, float], bool]
"""Takes a risk and a bound on its error, and says whether it is certainly worse than the best."""


class Entry(NamedTuple):
    """Where one strength's results are.

    Attributes
    ----------
    solved, slot
        The sweep's `SolvedStrengths`, or a `ThinFoldTrial`, and the strength's place in it.
    fits
        Returns the fit, in the units of X.
    risk
        The result of the estimator, if that was called.
    folds
        The k-fold risk, if that took the place of ALO.
    """

    strength: float
    solved: Any
    fits: Callable[[], Fit]
    slot: int
    risk: Risk | None = None
    folds: Risk | None = None

    def pick(self, batch: Any) -> Any:
        """This strength's part of a batch, as NumPy arrays."""
        return jax.tree.map(lambda array: np.asarray(array)[self.slot, ...], batch)


class Review(Protocol):
    """One model's risk, which refits can bring nearer to exact leave-one-out."""

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        """Refit until the risk is within a relative tolerance, or until it ``loses``."""
        ...

    def repair_if_cheap(self) -> None:
        """Refit rows if the risk is not reliable, and cheap refits can make it so."""
        ...

    def for_comparison(self) -> Risk:
        """The risk with no standard error, and only as accurate as a comparison with other strengths needs."""
        ...

    def risk(self, detail: Detail) -> Risk: ...


def is_small(problem: Problem) -> bool:
    """Whether refitting every row costs next to nothing."""
    return problem.design.rows <= _SMALL_ROWS and problem.design.rows * problem.coordinates <= _SMALL_ENTRIES


class EstimatorReview:
    """A review by calls of the estimator on a model, X and y. Its check replaces the estimator by `loo`."""

    def __init__(self, estimator: Estimator, arguments: tuple[Model, Any, Any], known: Risk | None = None) -> None:
        self._estimator, self._arguments, self._known = estimator, arguments, known

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        risk = self.risk(Detail.NONE)
        if risk.fit is not None and risk.fit.status == Status.OK and not relative_error(risk) <= tolerance:
            self._estimator, self._known = self._estimator.by_refits(tolerance), None

    def repair_if_cheap(self) -> None:
        if not relative_error(self.risk(Detail.NONE)) < TOLERATED_ERROR:
            self.check(TOLERATED_ERROR / 4)

    def for_comparison(self) -> Risk:
        return self.risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        if detail:
            return self._estimator.quietly(*self._arguments, detail)
        self._known = self._known or self._estimator.quietly(*self._arguments, detail)
        return self._known


class FoldsReview(EstimatorReview):
    """The review of folds that took the place of ALO. Its risk records their number, and the sweep's leverages."""

    def __init__(self, folds: Estimator, arguments: tuple[Model, Any, Any], entry: Entry) -> None:
        super().__init__(folds, arguments, entry.folds)
        self._leverage = entry.pick(entry.solved.batch.rows.leverage)

    def risk(self, detail: Detail) -> Risk:
        count = np.array(self._estimator.options["folds"], np.int32)
        return replaced(super().risk(detail), leverage=self._leverage, df=total(self._leverage), _folds=count)


def relative_error(risk: Risk) -> float:
    """A bound on the risk's relative distance from leave-one-out, which is infinite if it failed."""
    return float(np.nan_to_num(risk._diagnostics.error, nan=np.inf)) if risk.status == Status.OK else np.inf


def tolerated_estimate(tolerance: float) -> float:
    """The greatest estimated error at which no refit is made, where each would cost nearly as much as the fit."""
    return max(min(_ERROR_OVERESTIMATE * tolerance, TOLERATED_ERROR), tolerance)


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
        self._batch, self._most_refits = entry.pick(entry.solved.batch), most_refits
        self._problem = sweep.problem.replace(strength=as_floats(entry.strength))
        self._sweep, self._scorer, self._entry, self._fit, self._rows = sweep, scorer, entry, fit, self._batch.rows
        self._refitted, self._status = np.zeros(len(scorer.y), bool), np.int32(Status.OK)
        self._sound, self._scales, self._options = bool(fit.status == Status.OK), scales, GENERAL
        # Bounds on the relative errors of ALO's step and of the scales, or None until they are needed.
        self._step_error = None if self._sound and not is_exact(self._problem) else 0.0
        self._scales_error = None if self._sound and scales else 0.0

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        if not self._sound:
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
        if not self._sound or is_exact(self._problem) or interpolates or known_reliable:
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
        """Repair ALO's step, at the scales of all rows. Returns whether that stopped short of the tolerance."""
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
        return error_at(self._local, self._problem, self._rows, self._scorer)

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
        rows, wanted = self._rows, detail and self._sound and not self._scorer.pooled
        held = HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            self._refitted,
            self._status,
            as_floats(self._error + (self._scales_error or 0.0)),
            covariance_at(self._local, rows, self._scorer, detail) if wanted else None,
            curvature=mean_curvature(self._problem, rows.fitted),
            replicates=rows.replicates,
            scale=likelihood_scale(self._problem, self._scorer, rows.predictions),
        )
        return finished_risk(self._scorer, self._fit, held, detail)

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
        factor = self._entry.solved.factor(self._entry.strength)
        factor = factor if factor is not None and factor.is_explicit else None
        return Solution(self._batch.theta, np.array(Status.OK, np.int32), None, factor, self._batch.multipliers)

    @functools.cached_property
    def _local(self) -> LocalModel:
        return revisit(self._problem, self._solution, lambda local: local, self._options)


def mean_curvature(problem: Problem, z: Array) -> Array:
    return problem.mean_curvature(problem.terms(problem.linear(z)).d)


def error_at(local: LocalModel, problem: Problem, rows: Rows, scorer: Scorer) -> Array:
    """ALO's estimated relative error at a sweep's solution."""
    if local.problem.loss.kinked:
        # At a kink, 1 − leverage must be that of this envelope, whichever solver gave the rows.
        rows = rows._replace(leverage=local.d * local.row_variances())
    return error_of(problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))


def covariance_at(local: LocalModel, rows: Rows, scorer: Scorer, detail: Detail) -> CovarianceTerms:
    sensitivity = scorer.sensitivity(rows.fitted, rows.predictions)
    return at_full_fit(local, rows.predictions, scorer, sensitivity, detail, sampled=True)

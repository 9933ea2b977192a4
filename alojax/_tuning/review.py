"""From one trial of a search to its `Risk`: the check of ALO, its repair and the standard error."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from .._backend.arrays import Array
from .._backend.choice import on_host
from .._backend.compilation import compiled
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.status import Status
from .._inputs.sets import single_rows
from .._linalg.factor import RootFactor
from .._model.model import Model
from .._risk.check import is_exact
from .._risk.covariance import CovarianceTerms, Detail, at_full_fit
from .._risk.diagnostics import TOLERATED_ERROR
from .._risk.error import error_of
from .._risk.priority import likelihood_scale
from .._risk.refit import Refits
from .._risk.refitter import Refitter, TooCostly
from .._risk.repair import Repair
from .._risk.result import HeldOut, finished_risk
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, revisit
from .._solvers.problem import Problem
from .sweeps import NewtonSweep, Solved

_SMALL_ROWS, _SMALL_ENTRIES = 150, 30_000
CAUTION = 3.5
"""Where each refit costs nearly a fit, an estimate of the error may stand that is so many times the tolerance. It is
that much too cautious as a rule."""
_AFFORDABLE_REFITS = 128
"""For a strength that decides nothing. What they leave is reported as the error."""


class Entry(NamedTuple):
    """Where a strength's results are: at ``slot`` in a sweep's batch, and in ``risk`` if an estimator was called.

    ``fits`` gives those of the whole batch in the user's terms. ``folds`` is the k-fold risk, if that stood in for ALO.
    """

    strength: float
    solved: Solved
    fits: Callable[[], Fit]
    slot: int
    risk: Risk | None = None
    folds: Risk | None = None

    def pick(self, batch: Any) -> Any:
        """This strength's part of a batch, as NumPy arrays."""
        return jax.tree.map(lambda array: np.asarray(array)[self.slot, ...], batch)


class Review(Protocol):
    """One model's risk, which can be brought nearer to leave-one-out."""

    def check(self, tolerance: float, loses: Callable[[float, float], bool] | None = None) -> None:
        """Bring it within a relative tolerance, or until it ``loses``, given its value and how far that may be off."""
        ...

    def mend(self) -> None:
        """If it is not reliable, and cheap refits can make it so, let them."""
        ...

    def for_comparison(self) -> Risk:
        """Its risk, as accurately as comparing it with those of other strengths needs."""
        ...

    def risk(self, detail: Detail) -> Risk: ...


def is_small(problem: Problem) -> bool:
    """Whether refitting every row costs next to nothing."""
    return problem.design.rows <= _SMALL_ROWS and problem.design.rows * problem.coordinates <= _SMALL_ENTRIES


class EstimatorReview:
    """By public calls, for a model, X and y."""

    def __init__(self, estimator: Estimator, arguments: tuple[Model, Any, Any], known: Risk | None = None) -> None:
        self._estimator, self._arguments, self._known = estimator, arguments, known

    def check(self, tolerance: float, loses: Callable[[float, float], bool] | None = None) -> None:
        risk = self.risk(Detail.NONE)
        if risk.fit is not None and risk.fit.status == Status.OK and not relative_error(risk) <= tolerance:
            self._estimator, self._known = self._estimator.by_refits(tolerance), None

    def mend(self) -> None:
        if not relative_error(self.risk(Detail.NONE)) < TOLERATED_ERROR:
            self.check(TOLERATED_ERROR / 4)

    def for_comparison(self) -> Risk:
        return self.risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        if detail:
            return self._estimator.quietly(*self._arguments, detail)
        self._known = self._known or self._estimator.quietly(*self._arguments, detail)
        return self._known


def relative_error(risk: Risk) -> float:
    """How far it may be from leave-one-out. A failure may be any distance."""
    return float(np.nan_to_num(risk._diagnostics.error, nan=np.inf)) if risk.status == Status.OK else np.inf


class SweepReview:
    """From a solution that a sweep has found."""

    def __init__(self, sweep: NewtonSweep, scorer: Scorer, entry: Entry, fit: Fit) -> None:
        (batch, error), self._fit = entry.pick((entry.solved.batch, entry.solved.errors)), fit
        self._problem, self._sweep = sweep.problem.replace(strength=as_floats(entry.strength)), sweep
        self._scorer, self._entry, self._batch, self._rows = scorer, entry, batch, batch.rows
        self._refitted, self._status = np.zeros(len(scorer.y), bool), np.int32(Status.OK)
        self._sound = bool(self._fit.status == Status.OK)
        self._error = None if self._sound and not is_exact(self._problem) else 0.0
        if self._error is None and error is not None:
            self._error = float(np.nan_to_num(error, nan=np.inf))

    @property
    def error(self) -> float:
        """A bound on the relative error."""
        if self._error is None:
            found = self._read(error_at, self._problem, self._rows, self._scorer)
            self._error = float(np.nan_to_num(found, nan=np.inf))
        return self._error

    def check(self, tolerance: float, loses: Callable[[float, float], bool] | None = None) -> None:
        undetermined = np.isnan(self._rows.predictions).any()
        if not self._sound or (is_exact(self._problem) and not undetermined):
            return
        refitter = self._refitter(thrifty=False)
        costly = not (undetermined or is_small(self._problem) or refitter.has_shortcut)
        if tolerance and costly and self.error <= max(min(CAUTION * tolerance, TOLERATED_ERROR), tolerance):
            return
        repair = Repair(refitter, self._scorer, self._rows)
        repair.until(tolerance, lambda: loses is not None and loses(*repair.estimate()))
        self._adopt(repair)

    def mend(self) -> None:
        interpolates = np.isnan(self._rows.predictions).any() and not self._problem.loss.kinked
        if not self._sound or is_exact(self._problem) or interpolates or (self._error or np.inf) < TOLERATED_ERROR:
            return
        if (refitter := self._refitter(thrifty=True)).has_shortcut:
            with contextlib.suppress(TooCostly):
                repair = Repair(refitter, self._scorer, self._rows, by_loss_too=False)
                repair.until(TOLERATED_ERROR / 4, lambda: refitter.done.sum() >= _AFFORDABLE_REFITS)
                if repair.failed or not (error := abs(repair.change) + repair.error) < TOLERATED_ERROR:
                    self._adopt(repair)
                else:
                    self._error = error

    def _refitter(self, thrifty: bool) -> Refitter:
        solution, scorer = self._solution, self._scorer
        start = Start(solution.theta, np.array(False), solution.factor, solution.multipliers)
        refits = Refits(self._problem, start, single_rows(len(scorer.y)), scorer.fraction)
        return Refitter(refits, self._rows.predictions, self._sweep.specialized, thrifty)

    def _adopt(self, repair: Repair) -> None:
        refitter = repair.refitter
        self._rows = self._rows._replace(predictions=refitter.predictions)
        self._refitted, self._status = refitter.done, refitter.statuses.max()
        self._error = 0.0 if repair.failed else repair.error

    def for_comparison(self) -> Risk:
        return self.risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        rows, wanted = self._rows, detail and self._sound and not self._scorer.pooled
        held = HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            self._refitted,
            self._status,
            as_floats(self.error),
            self._read(covariance_at, rows, self._scorer, detail) if wanted else None,
            curvature=mean_curvature(self._problem, rows.fitted),
            scale=likelihood_scale(self._problem, self._scorer, rows.predictions),
        )
        return finished_risk(self._scorer, self._fit, held, detail)

    @functools.cached_property
    def _solution(self) -> Solution[None]:
        factor = self._entry.solved.factor(self._entry.strength)
        factor = factor if isinstance(factor, RootFactor) else None
        return Solution(self._batch.theta, np.array(Status.OK, np.int32), None, factor, self._batch.multipliers)

    @functools.cached_property
    def _local(self) -> LocalModel:
        return revisit(self._problem, self._solution, lambda local: local)

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """The host keeps the local model. JAX cannot, since its size is not known outside compiled code."""
        if on_host():
            return read(self._local, *arguments)
        return _revisit(self._problem, self._solution, read, arguments)


@compiled
def mean_curvature(problem: Problem, z: Array) -> Array:
    return problem.mean_curvature(problem.terms(problem.linear(z)).d)


@compiled
def _revisit(problem: Problem, solution: Solution[None], read: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return revisit(problem, solution, lambda local: read(local, *arguments))


def error_at(local: LocalModel, problem: Problem, rows: Rows, scorer: Scorer) -> Array:
    if local.problem.loss.kinked:
        # What a leverage at a kink lacks of 1 must be that of this envelope, whichever solver gave the rows.
        rows = rows._replace(leverage=local.d * local.row_variances())
    return error_of(problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))


def covariance_at(local: LocalModel, rows: Rows, scorer: Scorer, detail: Detail) -> CovarianceTerms:
    sensitivity = scorer.sensitivity(rows.fitted, rows.predictions)
    return at_full_fit(local, rows.predictions, scorer, sensitivity, detail, sampled=True)

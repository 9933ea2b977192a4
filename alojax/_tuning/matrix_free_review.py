"""The `Review` of a problem that is solved by products with X, where each refit costs about a fit. Host only."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from .._backend.precision import as_floats
from .._data.status import Status
from .._inputs.sets import single_rows
from .._linalg.matrix_free import without_noise
from .._model.metric import orientation, size_of
from .._risk.calibration import Calibration
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._risk.diagnostics import TOLERATED_ERROR
from .._risk.leave_out import leave_out
from .._risk.priority import error_scale, likelihood_scale
from .._risk.refit import Refits
from .._risk.refit_methods import are_cheap
from .._risk.refitter import Refitter, TooCostly
from .._risk.result import HeldOut, finished_risk
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._risk.support_changes import SupportChanges, support_changes
from .._solvers.fit import Fit
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, revisit
from .._solvers.options import Options
from .review import CAUTION, Entry, covariance_at, error_at, mean_curvature
from .sweeps import NewtonSweep


class MatrixFreeReview:
    """From a solution that a sweep has found without a failure.

    The sweep's few probes, the same at every strength, are enough to compare those. A risk
    that is reported gets as many as `alo` would use.

    Parameters
    ----------
    corrects
        Whether to allow for `support_changes`, or to give plain ALO.
    """

    def __init__(self, sweep: NewtonSweep, scorer: Scorer, entry: Entry, fit: Fit, corrects: bool) -> None:
        batch, self._problem = entry.pick(entry.solved.batch), sweep.problem.replace(strength=as_floats(entry.strength))
        self._theta, self._plain, self._probing = batch.theta, batch.rows, sweep.options.probing
        self._scorer, self._fit, self._rough = scorer, fit, batch.rows.replicates is not None
        self._changes = SupportChanges(np.ones(len(scorer.y)), np.zeros(len(scorer.y)))
        if corrects:
            self._changes = support_changes(self._problem, batch.theta, scorer.fraction)
        self._calibration: Calibration | None = None

    def check(self, tolerance: float, loses: Callable[[float, float], bool] | None = None) -> None:
        def has_lost(error: float) -> bool:
            return loses is not None and loses(*self._estimate(error))

        trusted = tolerance if are_cheap(self._refits) else max(min(CAUTION * tolerance, TOLERATED_ERROR), tolerance)
        doubted = np.isnan(self._rows.predictions).any() or self._change > trusted
        if doubted or (self._bound > trusted and not has_lost(self._bound)):
            calibration = self._calibration = self._calibrated(thrifty=False)
            calibration.until(tolerance, lambda: has_lost(calibration.error))

    def mend(self) -> None:
        if are_cheap(self._refits) and self._error >= TOLERATED_ERROR and not np.isnan(self._rows.predictions).any():
            with contextlib.suppress(TooCostly):
                (calibration := self._calibrated(thrifty=True)).until(TOLERATED_ERROR / 4)
                self._calibration = calibration

    def for_comparison(self) -> Risk:
        return self._risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        self._add_probes()
        return self._risk(detail)

    def _risk(self, detail: Detail) -> Risk:
        rows, scorer, refitter = self._rows, self._scorer, self._calibration and self._calibration.refitter
        held = HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            refitter.done if refitter else np.zeros(len(scorer.y), bool),
            refitter.statuses.max() if refitter else np.int32(Status.OK),
            as_floats(self._error),
            covariance_at(self._local, rows, scorer, detail) if detail and not scorer.pooled else None,
            curvature=mean_curvature(self._problem, rows.fitted),
            replicates=rows.replicates,
            scale=likelihood_scale(self._problem, scorer, rows.predictions),
        )
        return finished_risk(scorer, self._fit, held, detail)

    @property
    def _rows(self) -> Rows:
        rows = self._changes.applied(self._plain)
        return rows if self._calibration is None else self._calibration.applied(rows)

    @property
    def _error(self) -> float:
        """A bound on the relative error, but for that of the probes."""
        if self._calibration is None:
            return self._bound
        return 0.0 if self._calibration.failed else self._calibration.error

    @functools.cached_property
    def _bound(self) -> float:
        """The same without refits."""
        if is_exact(self._problem):
            return 0.0
        error = error_at(self._local, self._problem, self._plain, self._scorer) + self._change
        return float(np.nan_to_num(error, nan=np.inf))

    @functools.cached_property
    def _change(self) -> float:
        """How far the changes of support move the risk, relative to it."""
        plain, changed = (self._scorer.values(rows.predictions) for rows in (self._plain, self._rows))
        change = abs(np.sum(changed - plain)) / error_scale(self._problem, self._scorer, changed)
        return float(np.nan_to_num(change, nan=np.inf))

    def _estimate(self, error: float) -> tuple[float, float]:
        """The risk, and how far it may be off if it has this relative error. Strengths share that of the probes."""
        rows, scorer, sign = self._rows, self._scorer, orientation(self._scorer.metric)
        value = scorer.risk(rows.predictions)
        if rows.replicates is not None:
            value = float(without_noise(scorer.risks(rows.replicates.predictions), int(rows.replicates.probes))[0])
        return value, error * float(size_of(sign * value, sign))

    def _add_probes(self) -> None:
        if self._rough:
            self._plain, self._rough = leave_out(self._local, self._scorer.fraction), False

    def _calibrated(self, thrifty: bool) -> Calibration:
        """With few probes, the rows drawn would be those whose noise is highest, and the rest would be too low."""
        self._add_probes()
        refitter = Refitter(self._refits, self._rows.predictions, thrifty=thrifty)
        return Calibration(refitter, self._local, self._scorer, self._rows, self._changes)

    @functools.cached_property
    def _refits(self) -> Refits:
        start = Start(self._theta, np.array(False), None if self._local.support else self._local.factor)
        return Refits(self._problem, start, single_rows(len(self._scorer.y)), self._scorer.fraction)

    @functools.cached_property
    def _local(self) -> LocalModel:
        solution = Solution(self._theta, np.array(Status.OK, np.int32), None)
        return revisit(
            self._problem, solution, lambda local: local, Options(probing=self._probing._replace(rough=False))
        )

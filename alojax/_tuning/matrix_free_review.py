"""The `Review` of a problem that is solved by products with X, where each refit costs about a fit."""

import contextlib
import functools

import numpy as np

from .._backend.arrays import Array
from .._linalg.matrix_free import without_noise
from .._model.metric import orientation, size_of
from .._risk.calibration import Calibration
from .._risk.diagnostics import TOLERATED_ERROR
from .._risk.leave_out import leave_out
from .._risk.priority import error_scale
from .._risk.refit import Refits
from .._risk.refit_methods import are_cheap
from .._risk.refitter import TooCostly
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._risk.support_changes import SupportChanges, support_changes
from .._solvers.fit import Fit
from .._solvers.optimum import Start
from .._solvers.options import Options
from .review import Entry, Loses, Scales, SweepReview, error_at, tolerated_estimate
from .sweeps import NewtonSweep


class MatrixFreeReview(SweepReview):
    """The review of a successful iterative fit. A `Calibration` corrects ALO's steps, from a sample of refits.

    The sweep's few probes, the same at every strength, are enough to compare strengths. A risk that is reported gets
    as many as `alo` would use. The errors here leave out that of the probes.

    Parameters
    ----------
    corrects
        Whether to allow for `support_changes`, or to give plain ALO.
    own_scales
        Whether those changes and the sampled refits are at each refit's own ``scales``, so that no other loop follows.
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
        # With few probes, the rows drawn would be those whose noise is highest, and the rest would be too low.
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
        return error_at(self._local, self._problem, self._plain, self._scorer) + self._change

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

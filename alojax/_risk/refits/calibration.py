"""The check of ALO where rows are many, each refit costs a fit, and leverages may be noisy.

Refitting rows in order of exposure, as `Repair` does, would take too long. Here a `priority_sample` is refitted, and
every ALO step is multiplied by the one factor that makes ALO agree with those refits. The sampled rows' steps are
computed from exact leverages for that comparison.
"""

import numpy as np

from ..._backend.arrays import Array
from ..._solvers.local_model import LocalModel
from ..leave_out import one_step
from ..scoring import Rows, Scorer
from .priority import error_scale, exposure
from .priority_sample import Line, calibrated_stretch, sampling_error
from .refitter import Refitter
from .remainder import Queue
from .repair import ROUGHEST, RefitLoop
from .support_changes import SupportChanges

_SIZES = (16, 32, 64, 128)
"""The sample's successive sizes. Rows whose ALO step is undefined are refitted in addition."""
_LEAST_SIZE = 0.1
"""This share of the mean exposure is added to each row's sampling size, since even a short step may be wrong."""


class Calibration(RefitLoop):
    """The loop that refits the sample, scored by the loss's own metric. ``rows`` must include the ``changes``.

    Attributes
    ----------
    stretch
        What each step is to be multiplied by.
    error
        A bound on the relative error that is then left, at about two standard errors.
    """

    def __init__(
        self, refitter: Refitter, local: LocalModel, scorer: Scorer, rows: Rows, changes: SupportChanges
    ) -> None:
        self._local, self._scorer, self._changes = local, scorer.by_default(), changes
        sizes = np.asarray(exposure(refitter.refits.problem, self._scorer, rows, None)[1])
        known, tested = np.isfinite(sizes), np.asarray(scorer.tested) > 0
        floor = _LEAST_SIZE * sizes[known].sum() / tested.sum() or 1.0
        self._sizes = np.where(known, sizes + floor, np.inf) * np.where(tested, 1, np.nan)
        priorities = np.nan_to_num(self._sizes / np.random.default_rng(0).random(len(sizes)), posinf=np.inf)
        order, unknown = np.argsort(-priorities)[: tested.sum()], np.sum(tested & ~known)
        super().__init__(refitter, Queue(order, unknown, np.minimum(unknown + _SIZES[-1], len(order))))
        self._priorities, self._shifts = np.append(priorities[order], 0), np.zeros(len(sizes))
        self._has_shift, self.stretch = np.zeros(len(sizes), bool), 1.0

    def applied(self, rows: Rows) -> Rows:
        """The rows with each step multiplied by ``stretch``, or with the exact prediction if the row was refitted."""

        def calibrated(predictions: Array) -> Array:
            stretched = rows.fitted + self.stretch * (predictions - rows.fitted)
            return np.where(self.refitter.done, self.refitter.predictions, stretched)

        replicates = rows.replicates and rows.replicates._replace(predictions=calibrated(rows.replicates.predictions))
        return rows._replace(predictions=calibrated(rows.predictions), replicates=replicates)

    def _next_count(self) -> int:
        size = next(size for size in _SIZES if self.queue.forced + size > self.count)
        return int(min(self.queue.forced + size, self.queue.length))

    def _chances(self, rows: Array) -> np.ndarray:
        """These rows' probabilities of inclusion in the sample."""
        return np.minimum(self._sizes[rows] / self._priorities[self.count], 1)

    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        return np.where(self._chances(batch) == 1, 0, ROUGHEST)

    def _assess(self) -> None:
        if self.failed:
            return
        sample, others = np.asarray(self.queue.order[: self.count]), np.zeros(len(self._sizes))
        others[sample] = 1 / self._chances(sample) - 1
        new, scorer = np.flatnonzero((others > 0) & ~self._has_shift), self._scorer
        self._shifts[new], self._has_shift[new] = np.nan_to_num(self._exact_shifts(new)), True
        refitted = scorer.values(self.refitter.predictions)
        line, exact = Line(scorer, self._local.z, self._local.z + self._shifts), np.where(others > 0, refitted, 0)
        self.stretch = float(calibrated_stretch(line, exact, others, np.ones(())))
        missed, scatter = sampling_error(exact - line.values(self.stretch, others > 0)[0], others)
        scale = error_scale(self.refitter.refits.problem, scorer, refitted)
        self.error = float(np.nan_to_num((np.abs(missed) + 2 * scatter) / scale, nan=np.inf))

    def _exact_shifts(self, index: np.ndarray) -> Array:
        if not len(index):
            return np.zeros(0)
        local, white = self._local, self._local.whiten(index)[:, 0]
        q = np.vecdot(white, local.solve(white))
        return self._changes.of(one_step(local.g[index], local.d[index], q, self._scorer.fraction[index]), index)

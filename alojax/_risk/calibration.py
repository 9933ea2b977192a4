"""The check of ALO where rows are many, each refit costs a fit, and leverages may be noisy.

Refitting the rows that matter most, as `Repair` does, would take too long. Here a random sample is refitted, and
compared with the steps from its exact leverages. All steps are then stretched by the one factor that leaves the
sample's estimate of the error at 0, which is the calibration estimator of survey sampling. What is left is its
sampling error. Rows are drawn by priority sampling (Duffield, Lund and Thorup 2007), which is sure to take the largest.
"""

import numpy as np

from .._backend.arrays import Array
from .._solvers.local_model import LocalModel
from .leave_out import one_step
from .priority import error_scale, exposure
from .refitter import Refitter
from .remainder import Queue
from .repair import ROUGHEST, RefitLoop
from .scoring import Rows, Scorer
from .support_changes import SupportChanges

_SIZES = (16, 32, 64, 128)
"""The sample's successive sizes. Rows whose ALO step is undefined are refitted in addition."""
_STRETCHES = np.geomspace(1 / 4, 4, 9)
_ROUNDS = 4
"""The stretch is sought among these, and then so many times more closely."""
_LEAST_SIZE = 0.1
"""As a share of the mean exposure: a row may be wrong though its step is short."""


class Calibration(RefitLoop):
    """By the loss's own metric, which is smooth. ``rows`` have had the ``changes`` applied.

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
        """With the steps stretched, and the refits in place of theirs."""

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
        sample, scorer = np.asarray(self.queue.order[: self.count]), self._scorer
        sample = sample[self._chances(sample) < 1]
        new, chances = sample[~self._has_shift[sample]], self._chances(sample)
        self._shifts[new], self._has_shift[new] = self._exact_shifts(new), True
        refitted = scorer.values(self.refitter.predictions)

        def errors(stretch: float) -> Array:
            """Each row's error divided by its inclusion probability. An undefined step counts as 0."""
            stepped = scorer.values(self._local.z + stretch * np.nan_to_num(self._shifts))
            return (refitted - stepped)[sample] / chances

        def bias(stretch: float) -> float:
            """The estimated bias of the rows outside the sample. Ties go to the smallest stretch."""
            return float(
                np.nan_to_num(abs(errors(stretch) @ (1 - chances)), nan=np.inf) * (1 + 1e-9 * abs(stretch - 1))
            )

        self.stretch = 1.0
        for closer in range(_ROUNDS if len(sample) else 0):
            self.stretch = min(self.stretch * _STRETCHES ** (4.0**-closer), key=bias)
        # A small sample also understates its own scatter.
        scatter = np.sqrt(errors(self.stretch) ** 2 @ (1 - chances)) * (1 + _SIZES[0] / 2 / self.count)
        scale = error_scale(self.refitter.refits.problem, scorer, refitted)
        self.error = float(np.nan_to_num((bias(self.stretch) + 2 * scatter) / scale, nan=np.inf))

    def _exact_shifts(self, index: np.ndarray) -> Array:
        if not len(index):
            return np.zeros(0)
        local, white = self._local, self._local.whiten(index)[:, 0]
        q = np.vecdot(white, local.solve(white))
        return self._changes.of(one_step(local.g[index], local.d[index], q, self._scorer.fraction[index]), index)

"""From ALO towards exact leave-one-out, by continuing its step for the rows that matter until the rest cannot.

This both measures ALO's error and removes it. Sets go in order of their `exposure`. What the latest refits changed,
per unit of exposure, is taken to hold for the rest, whose smaller steps are if anything more accurate.
"""

from collections.abc import Callable, Iterator

import numpy as np

from .._backend.arrays import Array
from .._backend.compilation import compiled
from .._backend.precision import as_floats
from .._data.rows import row_sums
from .._model.metric import orientation, size_of
from ..penalties._forms import Nonsmooth
from .check import is_exact
from .priority import entering_shifts, error_scale, exposure, leaving_leverage
from .refitter import Refitter
from .remainder import FIRST_BATCH, FIRST_SAMPLE, is_forced, next_count, queue_of, remaining_change
from .rows import Rows
from .scoring import Scorer

ALL_SETS = 100
"""So few are all refitted, unless each takes the general solver for kinks."""
_TINY = 10_000
"""With so few entries in X as well, exact refits cost little more, and agree to rounding on every backend."""
_ALONE = 0.999
"""A row of this leverage may leave a direction open, or nearly so, which only an exact refit notices."""
_ROUGHEST = 0.02
"""A refit that stops at a step of this share of its move is off by about a thousandth of the move."""


class Repair:
    """Refits sets a batch at a time, and follows what that does to the risk by its own metric and by the loss's.

    Attributes
    ----------
    change
        How far the refits have moved the risk.
    error
        A bound on what the other sets would still change. Both are relative to ``scale``, which is per unit of weight.
    """

    @np.errstate(all="ignore")
    def __init__(self, refitter: Refitter, scorer: Scorer, rows: Rows, by_loss_too: bool = True) -> None:
        problem, start, sets, fraction = refitter.refits
        self.refitter, self._problem, self._sets = refitter, problem, sets
        both = by_loss_too and scorer.metric is not None and not scorer.pooled
        self._scorers = [scorer, scorer.by_default()] if both else [scorer]
        entering = entering_shifts(problem, start.theta, rows, fraction)
        found = np.array([exposure(problem, each, rows, entering) for each in self._scorers], np.float64)
        before, exposures = (self._by_set(part) for part in found.swapaxes(0, 1))
        leverage = np.asarray(leaving_leverage(problem, rows.leverage, fraction))
        influential = self._by_absent(1.0 * (leverage > 0.5)[None])[0] > 0
        first = is_forced(before, exposures, influential, is_exact(problem)).any(axis=0)
        self._before, self._exposures = before, np.where(first, 0, exposures)
        if (slopes := refitter.kinked_slopes) is not None:
            at_kink, squares = self._by_absent(np.array([np.asarray(rows.leverage) > 0.5, slopes**2]))
            first, self._exposures = _for_kinks(first | (at_kink > 0), self._exposures, squares)
        urgency = np.nan_to_num(self._exposures / self._exposures.sum(axis=1, keepdims=True)).sum(axis=0)
        alone = np.isnan(row_sums(rows.predictions)) | ((leverage > _ALONE) & (slopes is None))
        self._exactly = self._by_set(1.0 * alone[None])[0] > 0
        self._queue = queue_of(first, urgency * (not refitter.refits.closed_form))  # ALO is right where known
        self._done, self.change, self.error, self.scale = 0, 0.0, np.inf, np.inf
        if not first.any() and self._queue.length and slopes is None and sets.count > ALL_SETS:
            # With very many rows per coefficient, all that rests on leaving them out can be too little to matter.
            self.error = float(np.max(exposures.sum(axis=1) / self._scales(list(found[:, 0]))))

    @property
    def failed(self) -> bool:
        return bool(self.refitter.statuses.any())

    def until(self, tolerance: float, enough: Callable[[], bool] = lambda: False) -> None:
        """Refit until the ``error`` is within a tolerance, or there is another reason to stop."""
        tiny = self._sets.count <= ALL_SETS and self._problem.design.rows * self._problem.coordinates <= _TINY
        accuracy = 0.0 if tiny and tolerance < _ROUGHEST else min(2 * tolerance, _ROUGHEST)
        for wanted in self.batches(tolerance, enough):
            self.refitter.refit(wanted[self._exactly[wanted]])
            if not self.failed:
                self.refitter.refit(wanted[~self._exactly[wanted]], accuracy)

    def batches(self, tolerance: float, enough: Callable[[], bool]) -> Iterator[np.ndarray]:
        """The sets that `until` refits. The refitter must have each batch's predictions before the next is drawn."""
        while self.error > tolerance and not self.failed and not (self.refitter.done.any() and enough()):
            start, self._done = self._done, int(next_count(self._queue, self._done, self._first_batch()))
            yield self._queue.order[start : self._done]
            self._assess()

    def estimate(self) -> tuple[float, float]:
        """The risk so far, and how far that may be off."""
        scorer = self._scorers[0]
        value, sign = scorer.risk(self.refitter.predictions), orientation(scorer.metric)
        return value, self.error * float(size_of(sign * value, sign) if scorer.pooled else self.scale)

    @np.errstate(all="ignore")
    def _assess(self) -> None:
        values = [_values(each, self.refitter.predictions) for each in self._scorers]
        scales = self._scales(values)
        changes, order = self._by_set(np.array(values)) - self._before, self._queue.order
        left = remaining_change(
            changes[:, order], self._exposures[:, order], self._queue, self._done, self._first_size()
        )
        self.change = float(np.nan_to_num(changes[0].sum() / scales[0], nan=np.inf))
        self.error = float(np.nan_to_num(np.max(left / scales), nan=1.0)) if self._done < self._queue.length else 0.0

    def _scales(self, values: list[Array]) -> np.ndarray:
        pairs = zip(self._scorers, values, strict=True)
        scales = np.array([error_scale(self._problem, scorer, as_floats(each)) for scorer, each in pairs])
        self.scale = float(scales[0] / np.sum(np.asarray(self._scorers[0].tested)))
        return scales

    def _first_size(self) -> int:
        loss, form = self._problem.loss, self._problem.form
        return FIRST_SAMPLE if loss.kinked or loss.partly_linear or isinstance(form, Nonsmooth) else FIRST_BATCH

    def _first_batch(self) -> int:
        if self._sets.count <= ALL_SETS and (self.refitter.has_shortcut or not self._problem.nonsmooth):
            return ALL_SETS
        return self._first_size() if self._problem.loss.kinked or self.refitter.has_shortcut else FIRST_BATCH

    def _by_set(self, values: np.ndarray) -> np.ndarray:
        """For each of several vectors over the rows."""
        sets = self._sets
        if sets.single:
            return values
        return np.array([np.bincount(np.asarray(sets.labels), each, sets.count + 1)[:-1] for each in values])

    def _by_absent(self, values: np.ndarray) -> np.ndarray:
        """Likewise over all the rows that leave with a set, and not only those that it predicts."""
        if not self._sets.overlap:
            return self._by_set(values)
        padded = np.pad(values, ((0, 0), (0, 1)))
        return np.hstack([padded[:, np.asarray(bucket)].sum(axis=2) for bucket in self._sets.members])


_values = compiled(Scorer.values)


def _for_kinks(first: np.ndarray, exposures: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Under a kinked loss, ALO can give a few rows all the exposure, and hold still others that refits would move.

    So the outliers join the rows at a kink, which go first. The others are sampled nearly at random, by their slopes.
    """
    typical = exposures.sum(axis=1, keepdims=True) / max(np.count_nonzero(slopes), 1)
    first = first | (exposures > 5 * typical).any(axis=0)
    sampled = np.where(first, 0, slopes) * np.random.default_rng(0).uniform(0.9, 1.1, len(slopes))
    return first, np.broadcast_to(sampled, exposures.shape)

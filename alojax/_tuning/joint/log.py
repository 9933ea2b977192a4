"""`SearchLog`: the trials of a `JointSearch`, the best of those that are checked, and the search without gradients."""

import itertools
import math

import numpy as np

from .objective import Trial
from .requests import Asking, CheckedTrial, CheckRequest, StrengthRequest
from .space import REACH, Space

_STRIDES, _GAIN = (2.0, 1.0, 0.5), 1e-4


class SearchLog:
    """Every trial in order, on all rows or without those that are ``absent``.

    Attributes
    ----------
    chosen
        The best trial that has been checked.
    interior
        The position at which the next descent begins. Usually it is the ``interior`` of the ``chosen`` trial.
    """

    chosen: CheckedTrial
    interior: np.ndarray

    def __init__(self, space: Space, absent: np.ndarray | None = None) -> None:
        self._space, self._absent, self.trials = space, absent, list[Trial]()

    @property
    def best(self) -> Trial:
        return self.chosen.trial

    def search_axes(self, directions: np.ndarray | None = None) -> Asking[None]:
        """A pattern search, for a risk that jumps or has no slope. The ``directions`` are by default the coordinates.

        It goes both ways along each direction while the risk falls, in ever shorter strides.
        """
        best = start = self.best
        if directions is None:
            directions = np.eye(len(start.position), dtype=start.position.dtype)[self._space.axes()]
        for stride, direction in itertools.product(_STRIDES, directions):
            origin, is_first = best, stride == _STRIDES[0]
            for sign in (1, -1):
                last, misses = origin, 0
                # The first pass continues past one rise and over any plateau, since it is the only one that goes far.
                for _ in range(int(REACH / stride)):
                    before, last = last, (yield from self.profile(last.position + sign * stride * direction)).trial
                    if last.cost + _GAIN * abs(last.cost) < best.cost:
                        best, misses = last, 0
                    elif not (is_first and abs(last.cost - before.cost) <= _GAIN * abs(start.cost) < np.inf):
                        misses += 1
                    if misses == 1 + is_first:
                        break

    def profile(self, position: np.ndarray) -> Asking[CheckedTrial]:
        """Check and record a position, with the overall strength tuned anew if the search may change that."""
        kind = StrengthRequest if self._space.scaling().any() else CheckRequest
        self._record(found := (yield kind(position, absent=self._absent)))
        return found

    def strengthen(self) -> Asking[None]:
        """Move the choice to the greatest overall strength that is within one standard error of it."""
        found = yield StrengthRequest(self.best.position, "1se")
        self.chosen = yield CheckRequest(found.trial.position)
        self.trials.append(self.best)

    def confirm(self, trials: list[Trial], end: np.ndarray | None = None) -> Asking[None]:
        """Record the trials of a descent, and check its best by refits, or its ``end`` if that is given.

        If ALO needed a repair there, earlier trials are checked too, halving the way back while the checked cost falls.
        """
        self.trials += trials[np.array_equal(trials[0].position, self.best.position) :]
        trials = trials if end is None else [trial for trial in trials if trial.position is end]
        lows = np.minimum.accumulate([trial.cost for trial in trials])
        records, last = [trials[index] for index in np.unique(-lows, return_index=True)[1]], math.inf
        while records:
            found = yield CheckRequest(records[-1].position)
            self._record(found, listed=found.repaired)
            if not found.repaired or last < found.trial.cost < math.inf:
                return
            records, last = records[: len(records) // 2], found.trial.cost

    def history(self, sign: float) -> dict[str, np.ndarray]:
        """The table `Tuned.history`. ``sign`` is −1 if the metric is one to maximize, and otherwise 1."""
        positions, costs, df, refitted = map(np.array, zip(*self.trials, strict=True))
        risks = np.where(costs < np.inf, sign * costs, np.nan)
        return {
            "values": np.array([self._space.values(each) for each in positions]),
            "risk": risks,
            "df": df,
            "refitted": refitted,
        }

    def _record(self, found: CheckedTrial, listed: bool = True) -> None:
        if not self.trials or found.trial.cost < self.best.cost:
            self.chosen, self.interior = found, found.interior
        self.trials += [found.trial] * listed


def along_strength(
    space: Space, position: np.ndarray, given: float, best: float, curve: np.ndarray, at_limit: bool
) -> np.ndarray:
    """The position and the ``interior`` of a `CheckedTrial`, if the overall strength goes from ``given`` to ``best``.

    ``curve`` has the strengths that were tried, and their risks. On the plateau those are within 1% of the best's.
    """
    (strengths, risks), inner = curve, best
    if at_limit and np.isfinite(best):
        least = risks[np.nanargmin(abs(strengths - best))]
        plateau = strengths[abs(risks - least) <= 1e-2 * abs(least)]
        inner = plateau[np.argmax(abs(np.log(plateau / best)))] if plateau.size else best
    shifts = np.nan_to_num(np.log(np.array([best, inner]) / given))
    return (position + shifts[:, None] * space.scaling()).astype(position.dtype)

"""The search for one strength: walk outward from a landmark until nothing more can be gained, then refine each dip.

It uses values only. Under an ℓ1 penalty the risk jumps as columns enter, and its slope between jumps misleads.
"""

import bisect
import math
from collections.abc import Callable

import numpy as np

from .._precision import by_precision
from .scale import hides_signal, measure
from .survey import Entry, Point, Survey

_SMALL_WORK = 2e7
"""Below this many operations per fit, a thorough search costs next to nothing."""
_STILL_DF = 1e-3
_MAX_REFINEMENTS = 40


def _descending(point: Point) -> float:
    return -point.strength


class Scan:
    """The strengths tried so far, strongest first, and the best of them.

    Attributes
    ----------
    stride
        The spacing of the walk, in decades.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey, self._scale = survey, measure(survey)
        size, rows = survey.problem.design.shape
        self._rank = min(size, rows)
        self._thorough = rows * self._rank * max(self._rank, size // 8) <= _SMALL_WORK
        cheap = self._thorough or survey.sweep.batch > 1
        if not self._scale.sparse:
            self.stride, self._resolution = (1 / 4, 1e-3 if self._thorough else 1e-2) if cheap else (1.0, 2e-2)
        elif survey.sweep.batch > 1:
            self.stride, self._resolution = (1 / 50, 1 / 200) if self._thorough else (1 / 25, 1 / 25)
        else:
            self.stride, self._resolution = (1 / 20, 1 / 100) if cheap else (1 / 3, 1 / 16)
        self.points: list[Point] = []
        self._best: tuple[Point, Entry] | None = None

    @property
    def best(self) -> tuple[Point, Entry]:
        """The point of least cost; among equals, the strongest."""
        assert self._best is not None
        return self._best

    def explore(self) -> None:
        """Walk down from the start and, unless the penalty is sparse, up."""
        self._walk(self._scale.start, -self.stride, self._weak_enough)
        if not self._scale.sparse and not self._strong_enough():
            self._walk(self._scale.start * 10**self.stride, self.stride, lambda _: self._strong_enough())

    def refine(self) -> None:
        """Close in on every local minimum that could be the global one."""
        for _ in range(_MAX_REFINEMENTS):
            proposals = (self._proposal(index) for index in range(1, len(self.points) - 1))
            position = next((position for position in proposals if position is not None), None)
            if position is None:
                return
            self._record(*self._survey.visit(np.array([10**position]))[0])

    def limit(self) -> str | None:
        """Which end of the range the best point is at, or cannot be told from."""
        best, valid = self.best[0], [point for point in self.points if point.cost < math.inf]
        for name, end in (("strongest", valid[0]), ("weakest", valid[-1])) if valid else ():
            if self._level(best, end) and abs(best.df - end.df) < 10 * _STILL_DF:
                return name
        return None

    def _record(self, point: Point, entry: Entry) -> None:
        bisect.insort(self.points, point, key=_descending)
        if self._best is None or (point.cost, -point.strength) < (self._best[0].cost, -self._best[0].strength):
            self._best = (point, entry)

    def _walk(self, start: float, stride: float, finished: Callable[[Entry], bool]) -> None:
        size, last = self._survey.sweep.batch, None
        while True:
            for point, entry in self._survey.visit(start * 10 ** (stride * np.arange(size))):
                self._record(point, entry)
                if finished(entry):
                    return
            if self._scale.sparse and self._thorough:
                stride = -self.stride * (5 if self._overfitted() else 1)
            elif self._scale.sparse and size == 1 and last is not None and point.df > last.df:
                # Each step's cost grows with the support, so steps shorten where it grows fast.
                wanted = abs(stride) * (20 + point.df / 6) / (point.df - last.df)
                stride = -float(np.clip(wanted, self._resolution, self.stride))
            start, last = point.strength * 10**stride, point

    def _level(self, a: Point, b: Point) -> bool:
        return abs(a.cost - b.cost) <= by_precision(1e-6, 1e-4) * min(abs(a.cost), abs(b.cost))

    def _decade(self, weakest: bool) -> list[Point]:
        """The inner and outer points of the last decade at one end, or nothing if less has been walked."""
        outer = self.points[-1 if weakest else 0]
        index = bisect.bisect(self.points, -outer.strength * (9.9 if weakest else 1 / 9.9), key=_descending) - weakest
        return [self.points[index], outer] if 0 <= index < len(self.points) else []

    def _still(self, decade: list[Point]) -> bool:
        return bool(decade) and abs(decade[0].df - decade[-1].df) < _STILL_DF

    def _weak_enough(self, entry: Entry) -> bool:
        scale, last, best = self._scale, self.points[-1], self.best[0]
        if last.strength < scale.weak * by_precision(1e-10, 1e-4):
            return True
        if last.cost == math.inf:
            return len(self.points) > 2 and self.points[-2].cost == math.inf
        decade = self._decade(weakest=True)
        falling = len(self.points) < 2 or last.cost < self.points[-2].cost
        falling = falling and not (decade and self._level(decade[0], last))
        # Either the fit has stopped changing, or it matches the training rows and only its scale still grows.
        spent = last.strength < scale.weak and (self._still(decade) or 0 <= last.training < 1e-3 * best.cost)
        if not scale.sparse:
            return not falling and (spent or last.df > scale.full_df - (0.02 if self._thorough else 0.5))
        if last.df > scale.crowded_df or (spent and not falling):
            return True
        if decade and decade[0].df > scale.full_df - 0.02 and not falling and last.cost >= decade[0].cost:
            return True
        # Most of a sparse path's cost lies past its best point.
        return self._overfitted() and not self._thorough and not hides_signal(self._survey.problem, entry)

    def _overfitted(self) -> bool:
        """Whether many more columns have entered since the best point, without a gain."""
        last, best = self.points[-1], self.best[0]
        risen = last.cost - best.cost > 0.1 * abs(best.cost - best.training)
        return last.df > (1.15 if risen else 1.5) * best.df + 20 + 0.02 * self._rank

    def _strong_enough(self) -> bool:
        scale, first, best = self._scale, self.points[0], self.best[0]
        if first.strength > scale.strong * by_precision(1e20, 1e8):
            return True
        if first.cost == math.inf:
            return first.strength > scale.strong and self.points[1].cost == math.inf
        # The training risk bounds the held-out risk from below, and only grows with the strength.
        if first.training > best.cost and first is not best and not self._thorough:
            return True
        return first.strength > scale.strong and self._still(self._decade(weakest=False))

    def _proposal(self, index: int) -> float | None:
        """The next log-strength to try, if the point at ``index`` is a dip that is neither resolved nor hopeless."""
        above, here, below = self.points[index - 1 : index + 2]
        rise = max(above.cost, below.cost) - here.cost
        if not (here.cost < above.cost and here.cost <= below.cost and here.cost - rise / 2 < self.best[0].cost):
            return None
        high, middle, low = (math.log10(point.strength) for point in (above, here, below))
        gaps = (high - middle, middle - low)
        wider = (high + middle) / 2 if gaps[0] > gaps[1] else (middle + low) / 2
        if max(gaps) < 1.01 * self._resolution or self._level(here, above if above.cost > below.cost else below):
            return None
        if self._scale.sparse or rise == math.inf:
            return wider if here is self.best[0] else None

        valid = [(math.log10(point.strength) - middle, point.cost) for point in self.points if point.cost < math.inf]
        nearest = sorted(valid, key=lambda pair: abs(pair[0]))[:4]
        positions, costs = np.array(nearest).T
        curve = np.polynomial.Polynomial.fit(positions, costs, deg=len(nearest) - 1)
        moves = np.linspace(-0.9 * gaps[1], 0.9 * gaps[0], 2001)
        move = float(moves[np.argmin(curve(moves))])
        if abs(move) > self._resolution:
            return middle + move
        # A curve through distant points can put its minimum here by chance.
        return None if min(gaps) < self.stride / 3 else middle + math.copysign(self.stride / 8, move)

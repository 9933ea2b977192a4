"""The search for one strength: walk outward from a landmark until nothing more can be gained, then refine each dip.

It uses values only. Under an ℓ1 penalty the risk jumps as columns enter, and its slope between jumps misleads.
"""

import bisect
import math
from collections.abc import Callable

import numpy as np

from .._backend.precision import by_precision, eps
from .landmarks import hides_signal, measure
from .review import Entry
from .risk_curve import Point, RiskCurve
from .sweeps import has_knots

_SMALL_WORK = 2e7
"""Below this many operations per fit, a thorough search costs next to nothing."""
_SAME_DF = 0.01
"""Fits whose degrees of freedom differ by less are taken to be the same fit."""
_FAILED_DECADES = 2
"""Failures can be scattered along a path, so only an unbroken run of this length ends a walk."""
_MAX_REFINEMENTS = 40
_STRUCTURED_STRIDE = 1 / 6
"""In decades. Groups of noise all enter at nearly one strength, and a stride past that is the costliest of a walk."""
_KINKED_RESOLUTION = 1 / 5
"""In decades. On a finer scale, the risk of a kinked loss only jumps about as rows reach and leave the kink."""


class LineSearch:
    """The strengths tried so far, strongest first, and the best of them."""

    def __init__(self, curve: RiskCurve) -> None:
        self._curve, self.landmarks = curve, measure(curve)
        size, rows = curve.problem.design.size, curve.problem.design.rows
        self._rank = min(size, rows)
        self.thorough = curve.by_alo and rows * self._rank * max(self._rank, size // 8) <= _SMALL_WORK
        # A thorough search tries the same strengths on every platform.
        batched = has_knots(curve.problem) if self.thorough else curve.batch > 1
        self._stride, self._resolution = _spacing(self.landmarks.sparse, self.thorough, batched, self._rank)
        if self.landmarks.sparse and curve.problem.nonsmooth:
            self._stride = min(self._stride, _STRUCTURED_STRIDE)
        self._kinked = curve.problem.loss.kinked
        if self._kinked and not self.thorough:
            self._resolution = max(self._resolution, _KINKED_RESOLUTION)
        self.points: list[Point] = []
        self._best: tuple[Point, Entry] | None = None
        self._least = Point(math.inf, math.inf, math.inf, 0, 0, 0)  # the point of least held-out loss

    @property
    def best(self) -> tuple[Point, Entry]:
        """The point of least cost; among equals, the strongest."""
        assert self._best is not None
        return self._best

    def explore(self) -> None:
        """Walk down from the start and, unless the penalty is sparse, up."""
        self._walk(self.landmarks.start, -self._stride, self._weak_enough)
        if not self.landmarks.sparse and not self._strong_enough():
            self._walk(self.landmarks.start * 10**self._stride, self._stride, lambda _: self._strong_enough())

    def refine(self) -> None:
        """Close in on every local minimum that could be the global one."""
        for _ in range(_MAX_REFINEMENTS):
            lowest_first = sorted(range(1, len(self.points) - 1), key=lambda index: self.points[index].cost)
            position = next((found for found in map(self._proposal, lowest_first) if found is not None), None)
            if position is None:
                return
            self._record(*self._curve.visit(np.array([10**position]))[0])

    def amend(self, point: Point) -> None:
        """Put a checked point on record, in place of any at its strength."""
        self.points = [other for other in self.points if other.strength != point.strength]
        bisect.insort(self.points, point, key=_descending)

    def limit(self, best: Point) -> str | None:
        """Which end of the range a point is at, or cannot be told from."""
        valid = [point for point in self.points if point.cost < math.inf]
        for name, end in (("strongest", valid[0]), ("weakest", valid[-1])) if valid else ():
            # Noise-free data leave only rounding, which has no relative accuracy.
            tied = _level(best.cost, end.cost) or abs(end.cost - best.cost) <= eps() * abs(valid[0].cost)
            if self._curve.by_alo and (best.refitted or end.refitted):
                tied = abs(best.training_loss - end.training_loss) <= 1e-4 * abs(end.training_loss)
            if tied and abs(best.df - end.df) < _SAME_DF:
                return name
        return None

    def _record(self, point: Point, entry: Entry) -> None:
        bisect.insort(self.points, point, key=_descending)
        self._least = point if point.loss < self._least.loss else self._least
        if self._best is None or (point.cost, -point.strength) < (self._best[0].cost, -self._best[0].strength):
            self._best = (point, entry)

    def _walk(self, start: float, stride: float, finished: Callable[[Entry], bool]) -> None:
        while True:
            for point, entry in self._curve.visit(start * 10 ** (stride * np.arange(self._curve.batch))):
                self._record(point, entry)
                if finished(entry):
                    return
            stride = -self._sparse_stride() if self.landmarks.sparse else stride
            start = point.strength * 10**stride

    def _sparse_stride(self) -> float:
        """Longer where the best is unlikely to be, and shorter where a costly support grows fast."""
        last = self.points[-1]
        if math.isnan(last.df) or (self.thorough and self._overfitted()):
            return max(self._stride, min(5 * self._stride, 1 / 4))
        if self.thorough or len(self.points) < 2 or not last.df > self.points[-2].df:
            return self._stride
        before = self.points[-2]
        per_column = math.log10(before.strength / last.strength) / (last.df - before.df)
        return float(np.clip(per_column * (20 + last.df / 6), self._resolution, self._stride))

    def _inward(self, decades: float, weakest: bool) -> list[Point]:
        """The points over so many decades from one end, outermost first, or none if fewer have been walked."""
        reach = 0.99 * 10**decades
        if weakest:
            index = bisect.bisect(self.points, -self.points[-1].strength * reach, key=_descending) - 1
            return self.points[index:][::-1] if index >= 0 else []
        index = bisect.bisect(self.points, -self.points[0].strength / reach, key=_descending)
        return self.points[: index + 1] if index < len(self.points) else []

    def _unfittable(self, weakest: bool) -> bool:
        stretch = self._inward(_FAILED_DECADES, weakest)
        return bool(stretch) and all(math.isnan(point.df) for point in stretch)

    def _weak_enough(self, entry: Entry) -> bool:
        landmarks, last, best = self.landmarks, self.points[-1], self.best[0]
        if last.strength < landmarks.weak * by_precision(1e-10, 1e-4) or last.df > landmarks.crowded_df:
            return True
        if math.isnan(last.df):
            return self._unfittable(weakest=True) and (best.cost < math.inf or last.strength < landmarks.weak)
        # Most of a sparse path's cost lies past its best point.
        if landmarks.sparse and not self.thorough and self._overfitted():
            problem = self._curve.problem
            if not hides_signal(problem, last.strength, entry.pick(entry.solved.batch.rows.fitted)):
                return True

        decade = self._inward(1, weakest=True)
        # Once a kinked loss is 0 on every row, as under a hard margin, no weaker penalty moves the fit.
        if self._kinked and decade and abs(decade[-1].training_loss) < 1e3 * eps() * self._least.loss < math.inf:
            return True
        if len(self.points) < 2 or _falling(last, self.points[-2], decade[-1] if decade else None):
            return False
        if not landmarks.sparse and last.df > landmarks.full_df - (2 * _SAME_DF if self.thorough else 0.5):
            return True
        matched = 0 <= last.training_loss < 1e-3 * self._least.loss
        # The last steps to interpolation are the costliest, and have next to nothing left to fit.
        if matched and not landmarks.sparse and not self.thorough and last.df > 0.97 * landmarks.full_df:
            return True
        if (
            landmarks.sparse
            and decade
            and decade[-1].df > landmarks.full_df - 2 * _SAME_DF
            and last.loss >= decade[-1].loss
        ):
            return True
        # Either a fit that once moved has stopped, or it matches the training rows and only its scale still grows.
        stopped = _still(decade) and not abs(last.df - self.points[0].df) < _SAME_DF
        return last.strength < landmarks.weak and (stopped or matched)

    def _overfitted(self) -> bool:
        """Whether many more columns have entered without a gain in the metric or, since that can be flat, the loss."""
        last, least = self.points[-1], self._least
        risen = last.loss - least.loss > 0.1 * abs(least.loss - least.training_loss)
        if not last.df > (1.15 if risen else 1.5) * max(least.df, self.best[0].df) + 20 + 0.02 * self._rank:
            return False
        crest = max(point.loss for point in self.points if point.strength <= least.strength)
        return not last.loss < (least.loss + crest) / 2 < math.inf  # unless it is well on its way down again

    def _strong_enough(self) -> bool:
        landmarks, first, best = self.landmarks, self.points[0], self.best[0]
        if first.strength > landmarks.strong * by_precision(1e20, 1e8):
            return True
        # The training risk bounds the held-out risk from below, and only grows with the strength.
        if not self.thorough and first is not best and first.training_cost > best.cost:
            return True
        return first.strength > landmarks.strong and (_still(self._inward(1, False)) or self._unfittable(False))

    def _proposal(self, index: int) -> float | None:
        """The next log-strength to try, if the point at ``index`` is a dip that is neither resolved nor hopeless."""
        above, here, below = self.points[index - 1 : index + 2]
        rim = max(above.cost, below.cost)
        if not (above.cost > here.cost <= below.cost and here.cost - (rim - here.cost) / 2 < self.best[0].cost):
            return None
        high, middle, low = (math.log10(point.strength) for point in (above, here, below))
        gaps = (high - middle, middle - low)
        if max(gaps) < 1.01 * self._resolution or _level(here.cost, rim):
            return None
        if self.landmarks.sparse or rim == math.inf:
            wider = (high + middle) / 2 if gaps[0] > gaps[1] else (middle + low) / 2
            return wider if self.thorough or here is self.best[0] else None

        valid = [(math.log10(point.strength) - middle, point.cost) for point in self.points if point.cost < math.inf]
        positions, costs = np.array(sorted(valid, key=lambda pair: abs(pair[0]))[:4]).T
        curve = np.polynomial.Polynomial.fit(positions, costs, deg=len(costs) - 1)
        moves = np.linspace(-0.9 * gaps[1], 0.9 * gaps[0], 2001)
        move = float(moves[np.argmin(curve(moves))])
        if abs(move) > self._resolution:
            return middle + move
        # A curve through distant points can put its minimum here by chance.
        return None if min(gaps) < self._stride / 3 else middle + math.copysign(self._stride / 8, move)


def _spacing(sparse: bool, thorough: bool, batched: bool, rank: int) -> tuple[float, float]:
    """The stride of the walk and the resolution of the answer, in decades: finer where a strength costs less."""
    if not sparse:
        return (1 / 4, 1e-3) if thorough else (1 / 4, 1e-2) if batched else (1, 2e-2)
    if batched:
        return (1 / 50, 1 / 200) if thorough else (1 / 25, 1 / 25)
    return (1 / 20, 1 / 100) if thorough else (1 / 8, 1 / 32) if rank <= 100 else (1 / 3, 1 / 16)


def _descending(point: Point) -> float:
    return -point.strength


def _level(a: float, b: float) -> bool:
    return abs(a - b) <= by_precision(1e-6, 1e-4) * min(abs(a), abs(b)) < math.inf


def _still(stretch: list[Point]) -> bool:
    return bool(stretch) and abs(stretch[0].df - stretch[-1].df) < _SAME_DF / 10


def _falling(last: Point, before: Point, decade_ago: Point | None) -> bool:
    """Whether the metric or the loss fell at the last step, and has moved at all over the last decade."""
    now, then = (last.cost, last.loss), (before.cost, before.loss)
    earlier = (math.inf, math.inf) if decade_ago is None else (decade_ago.cost, decade_ago.loss)
    return any(a < b and not _level(a, c) for a, b, c in zip(now, then, earlier, strict=True))

"""The search for one strength: walk outward from a landmark until nothing more can be gained, then refine each dip.

It uses values only. Under an ℓ1 penalty the risk jumps as columns enter, and its slope between jumps misleads.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

from .._backend.precision import as_floats, by_precision, eps
from .._risk.check import is_exact
from .._solvers.diagnosis.separation import has_one_outcome
from .landmarks import measure
from .review import Entry, is_small
from .risk_curve import Point, RiskCurve
from .score_test import hides_signal
from .sweeps import has_knots

_SAME_DF = 0.01
"""Fits whose degrees of freedom differ by less are taken to be the same fit."""
_SAME_LOSS = 1e-3
"""A training loss below this share of the held-out loss has nothing left to fit."""
_FAILED_DECADES = 2
"""Failures can be scattered along a path, so only an unbroken run of this length ends a walk."""
_MAX_REFINEMENTS, _FEW_COLUMNS = 40, 10
_CROWDED, _FEW_ROWS = 0.25, 200
"""If the best fit has so many degrees of freedom per row, a rise in ALO at twice as many proves little. With few rows a
walk goes on regardless. With more, it does once a check has moved the best that way."""


class Spacing(NamedTuple):
    """In decades: the stride of the walk, and the least distance between strengths."""

    stride: float
    resolution: float


class LineSearch:
    """The strengths tried so far, strongest first.

    Parameters
    ----------
    whole
        Whether to walk up to the strongest useful penalty even where the best cannot be.
    """

    def __init__(self, curve: RiskCurve, whole: bool = False) -> None:
        self._curve, self.landmarks, problem = curve, measure(curve), curve.problem
        self.small = curve.by_alo and is_small(problem) and curve.refits_in_batches
        self._whole, self._spacing = (
            whole or self.small,
            _spacing(curve, self.landmarks.sparse, self.small, curve.batch > 1),
        )
        closely = is_small(problem) or (is_exact(problem) and curve.by_alo and curve.batch > 1)
        self._precision = by_precision(1e-7, 1e-5) if closely else (curve.tolerance or 0.01) / 20
        self.points: list[Point] = []
        self._singles = 0
        self._lowest: tuple[Point, Entry] | None = None
        self._weakest: Entry | None = None
        self._hides_signal: dict[float, bool] = {}

    @property
    def best(self) -> Point:
        """The point of least cost; among equals, the strongest."""
        return min(self.points, key=lambda point: point.cost)

    def visit(self, strength: float) -> tuple[Point, Entry]:
        """Evaluate a strength, and put it on record. Only the lowest point so far need not be solved again."""
        if self._lowest is not None and self._lowest[0].strength == strength:
            return self._lowest
        self._record(*(found := self._curve.visit(np.array([strength]))[0]))
        return found

    def explore(self) -> bool:
        """Walk down from the start and, unless the penalty is sparse, up. Returns whether there was further to go."""
        count = len(self.points)
        while not self.points or not (self._is_hopeless() or self._is_weak_enough()):
            stride = self._stride_down()
            self._walk(self.points[-1].strength / 10**stride if self.points else self.landmarks.start, -stride)
        while not (self.landmarks.sparse or self._is_hopeless() or self._is_strong_enough()):
            self._walk(self.points[0].strength * 10**self._spacing.stride, self._spacing.stride)
        return len(self.points) > count

    def explore_to_the_strongest(self) -> None:
        """Walk on up to the strongest useful penalty, even where the best cannot be."""
        self._whole = True
        self.explore()

    def refine(self) -> None:
        """Close in on every local minimum that could be the global one."""
        for _ in range(_MAX_REFINEMENTS):
            lowest_first = sorted(range(1, len(self.points) - 1), key=lambda index: self.points[index].cost)
            position = next((found for found in map(self._proposal, lowest_first) if found is not None), None)
            if (position := self._below_null() if position is None else position) is None:
                return
            self.visit(10**position)

    def _below_null(self) -> float | None:
        """If the null model is best, a stride that let in many columns or failed may have passed over a gain."""
        if not self.landmarks.exact_start or len(self.points) < 2 or self.best is not self.points[0]:
            return None
        high, low = (math.log10(point.strength) for point in self.points[:2])
        few = self.points[1].df - self.points[0].df <= _FEW_COLUMNS  # which a fit that failed is not
        leapt = not few and high - low > 1.01 * self._spacing.resolution
        return (high + low) / 2 if leapt else None

    def limit(self, best: Point) -> str | None:
        """Which end of the range a point is at, or cannot be told from."""
        valid = [point for point in self.points if point.cost < math.inf]
        for name, end in (("strongest", valid[0]), ("weakest", valid[-1])) if valid else ():
            # Noise-free data leave only rounding, which has no relative accuracy.
            tied = self._is_level(best.cost, end.cost) or abs(end.cost - best.cost) <= eps() * abs(valid[0].cost)
            if self._curve.by_alo and (best.refitted or end.refitted):
                tied = tied or abs(best.training_loss - end.training_loss) <= 1e-4 * abs(end.training_loss)
            if tied and abs(best.df - end.df) < _SAME_DF:
                return name
        return None

    def _record(self, point: Point, entry: Entry) -> None:
        amend(self.points, point)
        if self._lowest is None or (point.cost, -point.strength) < (self._lowest[0].cost, -self._lowest[0].strength):
            self._lowest = (point, entry)
        if point is self.points[-1]:
            self._weakest = entry

    def _walk(self, start: float, stride: float) -> None:
        visited = self._curve.visit(start * 10 ** (stride * np.arange(self._curve.batch)))
        self._singles = (self._singles + 1) * (len(visited) == 1)
        if self._singles > 2 and self._curve.batch > 1 and not self.small:
            # The sweep has given way to the general solver, whose strengths cost far more.
            self._spacing = _spacing(self._curve, self.landmarks.sparse, self.small, batched=False)
        for found in visited:
            self._record(*found)
            if self._curve.batch > 1 and (self._is_weak_enough() if stride < 0 else self._is_strong_enough()):
                return

    def _stride_down(self) -> float:
        """Shorter where a costly support grows fast."""
        stride, resolution = self._spacing
        if not self.landmarks.sparse or len(self.points) < 2 or not self.points[-1].df > self.points[-2].df:
            return stride
        before, last = self.points[-2:]
        per_column = math.log10(before.strength / last.strength) / (last.df - before.df)
        return float(np.clip(per_column * (20 + last.df / 6), resolution, stride))

    def _is_hopeless(self) -> bool:
        """Whether every fit has failed, for a cause that no strength removes. A failing fit is the slowest of all."""
        return all(math.isnan(point.df) for point in self.points) and has_one_outcome(self._curve.problem)

    def _is_weak_enough(self) -> bool:
        """Whether fits fail, or the risk has stopped falling and a weaker penalty has nothing to add."""
        last = self.points[-1]
        if last.strength < self.landmarks.weak * by_precision(1e-10, 1e-4):
            return True
        if math.isnan(last.df):
            return self._is_unfittable(weakest=True) and (
                self.best.cost < math.inf or last.strength < self.landmarks.weak
            )
        decade = self._inward(1, weakest=True)
        if len(self.points) < 2 or self._is_falling(decade):
            return False
        if self._curve.is_matrix_free and not self.landmarks.sparse and self._weakest_hides_signal():
            return False  # randomized degrees of freedom are too noisy to show that a few columns are still held back
        return self._is_at_limit(decade) or self._is_overfitted()

    def _is_falling(self, decade: list[Point]) -> bool:
        """Whether the loss or the metric fell at the last step, and has moved at all over the last decade.

        Once the training rows are matched only the loss counts, since a ranking can go on improving for ever.
        """
        (before, last), ago = self.points[-2:], decade[-1] if decade else None
        by_loss = last.loss < before.loss and not (ago and self._is_level(last.loss, ago.loss))
        by_metric = last.cost < before.cost and not (ago and self._is_level(last.cost, ago.cost))
        return by_loss or (by_metric and not self._is_matched())

    def _is_level(self, a: float, b: float) -> bool:
        """A loss of arbitrary level is measured by how far it has moved, if that is less."""
        size = min(abs(a), abs(b))
        if self._curve.problem.loss.arbitrary_level and size < math.inf:
            first, last = self.points[0], self.points[-1]
            size = float(np.fmin(size, abs(first.training_loss - last.training_loss) + eps() ** 0.5 * size))
        return abs(a - b) <= by_precision(1e-6, 1e-4) * size < math.inf

    def _is_matched(self) -> bool:
        """Whether the weakest fit has next to nothing left to gain on the training rows."""
        last, natural = self.points[-1], not self._curve.problem.loss.arbitrary_level
        reference = min(self.points[0].training_loss, *(point.loss for point in self.points))
        return (natural or last.strength < self.landmarks.weak) and 0 <= last.training_loss < _SAME_LOSS * reference

    def _is_at_limit(self, decade: list[Point]) -> bool:
        """Whether the fit matches the training rows, has all its degrees of freedom, or has stopped changing."""
        (before, last), full = self.points[-2:], self.landmarks.full_df
        if self._is_matched():
            return True
        # A kinked loss can hold as many rows at a kink as it has coordinates at any strength.
        df = min(before.df, last.df) if self.landmarks.sparse else last.df
        if not self._curve.problem.loss.kinked and df > full - np.clip(full / 100, 0.05, 0.5):
            return df < self._curve.problem.design.rows - 1 or not self.landmarks.sparse or _is_still(decade)
        moved = abs(last.training_loss - self.points[0].training_loss)
        settled = bool(decade) and abs(last.training_loss - decade[-1].training_loss) < _SAME_LOSS * moved
        return settled and (last.strength < self.landmarks.weak or df > full - 0.5)

    def _is_overfitted(self) -> bool:
        """Whether many more columns have entered without a gain, and the others hide no signal.

        Most of a sparse path's cost lies past its best point, as does that of conjugate gradients under ridge. The loss
        counts too, since a metric can be flat.
        """
        last, problem = self.points[-1], self._curve.problem
        rows = problem.design.rows
        crowded = rows <= _FEW_ROWS and min(last.df / 2, self.best.df) > _CROWDED * problem.offset.size
        # A partial likelihood that has come out worse than the null model's only rises on, as the rows get separated.
        crowded = crowded and not (problem.loss.tie_rule and last.loss > self.points[0].loss)
        if not (self.landmarks.sparse or self._curve.is_matrix_free) or self.small or crowded:
            return False
        least = min(self.points, key=lambda point: point.loss)
        risen = last.loss - least.loss > 0.1 * abs(least.loss - least.training_loss)
        margin = 20 + (0.02 if self.landmarks.sparse else 0.05) * self.landmarks.full_df
        if not last.df > (1.15 if risen else 1.5) * max(least.df, self.best.df) + margin:
            return False
        if not self.landmarks.sparse:
            return True  # its score test has been made
        # The test is made again only once the support has grown by half.
        if all(last.df > 1.5 * df or (last.df > df and not hides) for df, hides in self._hides_signal.items()):
            self._hides_signal = {last.df: self._weakest_hides_signal()}
        return not any(self._hides_signal.values())

    def _weakest_hides_signal(self) -> bool:
        assert self._weakest is not None
        batch, at = self._weakest.solved.batch, self._curve.problem.replace(strength=as_floats(self._weakest.strength))
        return hides_signal(at, *self._weakest.pick((batch.theta, batch.rows.fitted)))

    def _is_strong_enough(self) -> bool:
        landmarks, first = self.landmarks, self.points[0]
        if first.strength > landmarks.strong * by_precision(1e20, 1e8):
            return True
        # The training risk bounds the held-out risk from below, and only grows with the strength.
        if not self._whole and first is not self.best and first.training_cost > self.best.cost:
            return True
        still = _is_still(self._inward(1, weakest=False))
        return first.strength > landmarks.strong and (still or self._is_unfittable(weakest=False))

    def _inward(self, decades: float, weakest: bool) -> list[Point]:
        """The points over so many decades from one end, outermost first, or none if fewer have been walked."""
        reach = 0.99 * 10**decades
        if weakest:
            index = bisect.bisect(self.points, -self.points[-1].strength * reach, key=_descending) - 1
            return self.points[index:][::-1] if index >= 0 else []
        index = bisect.bisect(self.points, -self.points[0].strength / reach, key=_descending)
        return self.points[: index + 1] if index < len(self.points) else []

    def _is_unfittable(self, weakest: bool) -> bool:
        # Once a shared scale has shrunk to 0, it does so under every weaker penalty.
        collapses = weakest and self._curve.problem.loss.shared_count and self.best.cost < math.inf
        stretch = self._inward(_FAILED_DECADES / (20 if collapses else 1), weakest)
        return bool(stretch) and all(math.isnan(point.df) for point in stretch)

    def _proposal(self, index: int) -> float | None:
        """The next log-strength to try, if the point at ``index`` is a dip that is neither resolved nor hopeless."""
        (above, here, below), (stride, resolution) = self.points[index - 1 : index + 2], self._spacing
        rim = max(above.cost, below.cost)
        if not (above.cost > here.cost <= below.cost and here.cost - (rim - here.cost) / 2 < self.best.cost):
            return None
        high, middle, low = (math.log10(point.strength) for point in (above, here, below))
        gaps, precision = (high - middle, middle - low), self._precision * abs(here.cost - here.training_cost)
        if max(gaps) < 1.01 * resolution or rim - here.cost <= precision or self._is_level(here.cost, rim):
            return None
        if self.landmarks.sparse or rim == math.inf:
            wider = (high + middle) / 2 if gaps[0] > gaps[1] else (middle + low) / 2
            return wider if here is self.best else None

        valid = [(math.log10(point.strength) - middle, point.cost) for point in self.points if point.cost < math.inf]
        positions, costs = np.array(sorted(valid, key=lambda pair: abs(pair[0]))[:4]).T
        curve = np.polynomial.Polynomial.fit(positions, costs, deg=len(costs) - 1)
        moves = np.linspace(-0.9 * gaps[1], 0.9 * gaps[0], 2001)
        move = float(moves[np.argmin(curve(moves))])
        if abs(move) > resolution and here.cost - curve(move) > precision:
            return middle + move
        # A curve through distant points can put its minimum here by chance.
        return None if min(gaps) < max(stride / 3, 2 * resolution) else middle + math.copysign(stride / 8, move)


def amend(points: list[Point], point: Point) -> None:
    """Put a point among those of descending strengths, in place of any at its own."""
    index = bisect.bisect_left(points, -point.strength, key=_descending)
    known = index < len(points) and points[index].strength == point.strength
    points[index : index + known] = [point]


def _spacing(curve: RiskCurve, sparse: bool, small: bool, batched: bool) -> Spacing:
    """Finer where a strength costs less. A small problem gets the same strengths on every platform."""
    problem = curve.problem
    batched = batched and (not small or has_knots(problem) or is_exact(problem))
    if problem.loss.kinked:
        # On a finer scale, the risk only jumps about as rows reach and leave the kink.
        return Spacing(1 / 4, 1 / 10) if small else Spacing(1 / 3 if sparse else 1 / 2, 1 / 4)
    if not sparse:
        return Spacing(1 / 4, 1e-3) if batched else Spacing(1 / 2, 1e-3) if small else Spacing(1.0, 1 / 50)
    if batched:
        return Spacing(1 / 25, 1 / 25)
    # Groups of noise all enter at nearly one strength, and a stride past that is the costliest of a walk.
    return Spacing(1 / 6 if small or problem.nonsmooth else 1 / 3, 1 / 32 if small else 1 / 16)


def _descending(point: Point) -> float:
    return -point.strength


def _is_still(stretch: list[Point]) -> bool:
    """Whether neither the degrees of freedom nor the training loss change over it."""
    if not stretch:
        return False
    outer, inner = stretch[0], stretch[-1]
    close = abs(outer.training_loss - inner.training_loss) <= _SAME_LOSS * abs(outer.training_loss)
    return close and abs(outer.df - inner.df) < _SAME_DF / 10

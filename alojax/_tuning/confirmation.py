"""Check the strength that ALO chose by refits, and every other at which it could be hiding a lower risk."""

import math

import numpy as np

from .._risk.covariance import Detail
from .line_search import LineSearch
from .review import Review
from .risk_curve import Point, RiskCurve

_MOST_CREDIT = 0.1
"""Checks on both sides of a strength raise its floor by what they both found, up to this share of the risk."""


class Confirmation:
    """The checked strengths, and the best of them. Only a checked strength can win.

    Attributes
    ----------
    review
        Gives the best one's full result.
    """

    review: Review

    def __init__(self, curve: RiskCurve, search: LineSearch, tolerance: float) -> None:
        self._curve, self._search, self._tolerance = curve, search, tolerance
        jagged = search.landmarks.sparse or curve.problem.loss.kinked
        # In decades: how far apart checks are, and how near they come around the best.
        self._spacing, self._finest = (1 / 8, 1 / 32) if search.small else (1 / 4, 1 / 8) if jagged else (1 / 3, 1 / 3)
        self._checked: list[tuple[Point, float]] = []
        self.best, self._scale, by_folds = search.best, 0.0, bool(search.best.refitted)
        self._check(search.best.strength)
        # Where folds had to stand in for ALO, leave-one-out is the noisier guide: the lowest would be the luckiest.
        if by_folds and not search.small and self.best.cost < math.inf:
            return
        while (strength := self._rival() or self._neighbour()) or search.explore():
            if strength:
                self._check(strength)

    def _check(self, strength: float) -> None:
        point, entry = self._search.visit(strength)
        review, sign, first = self._curve.review(entry), self._curve.sign, not self._checked
        review.check(self._tolerance, None if first else lambda value, error: sign * value - error > self.best.cost)
        risk = review.risk(Detail.NONE)
        checked = self._curve.rescored(point, risk)
        self._checked.append((checked, float(np.nan_to_num(checked.cost - point.cost, posinf=0, neginf=0))))
        self._search.amend(checked._replace(floor=checked.cost))
        if first or checked.cost < self.best.cost - 1e-6 * abs(checked.cost):
            self.best, self.review, self._scale = checked, review, self._curve.scale(risk)

    def _rival(self) -> float | None:
        """The most promising strength whose floor is materially below the best, and that no check speaks for."""
        bar = self.best.cost - self._tolerance * self._scale
        rivals = [point for point in self._search.points if point.floor < math.inf and self._floor(point) < bar]
        rivals = [point for point in rivals if not self._is_covered(point.strength)]
        return min(rivals, key=lambda point: (point.cost, point.floor)).strength if rivals else None

    def _floor(self, point: Point) -> float:
        """Allowing for what the nearest checks on both sides found."""
        corrections = [0.0 if found is None else found[1] for found in self._around(point.strength)]
        if min(corrections) > 0:
            return point.floor + min(*corrections, _MOST_CREDIT * self._scale)
        return min(point.floor, point.cost + min(corrections))

    def _is_covered(self, strength: float) -> bool:
        """A check speaks for the strengths within the spacing, and up to four times as far if it lost by much."""

        def reach(point: Point) -> float:
            behind = (point.cost - self.best.cost) / self._scale if self._scale else 0
            return self._spacing * (1 + min(8 * behind, 3))

        return any(abs(math.log10(strength / point.strength)) < 0.99 * reach(point) for point, _ in self._checked)

    def _neighbour(self) -> float | None:
        """If ALO was materially off at the best, so may its slope be: a strength beside it, until both sides rise."""
        points, best, material = self._search.points, self.best, self._tolerance * self._scale
        correction = next(correction for point, correction in self._checked if point is best)
        if not best.refitted or not (abs(correction) > material or self._search.small) or best.cost == math.inf:
            return None
        for side, found in zip((1, -1), self._around(best.strength), strict=True):
            distance = math.inf if found is None else abs(math.log10(found[0].strength / best.strength))
            if distance > 2.01 * self._spacing:
                strength = best.strength * 10 ** (side * self._spacing)
                if points[-1].strength <= strength <= points[0].strength:
                    return strength
            elif found is not None and distance > 1.99 * self._finest and found[0].cost - best.cost > material / 2:
                return best.strength * 10 ** (side * distance / 2)
        return None

    def _around(self, strength: float) -> list[tuple[Point, float] | None]:
        """The nearest check at a greater strength and at a lesser one, each with what it added to ALO."""
        above = [found for found in self._checked if found[0].strength > strength]
        below = [found for found in self._checked if found[0].strength < strength]
        return [extreme(side, key=_strength_of, default=None) for extreme, side in ((min, above), (max, below))]


def _strength_of(found: tuple[Point, float]) -> float:
    return found[0].strength

"""Check the strength that ALO chose by refits, and every other at which it could be hiding a lower risk."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._solvers.problem import Problem
from .line_search import LineSearch, amend
from .review import Review
from .risk_curve import Point, RiskCurve

_MOST_CREDIT = 0.1
"""Checks on both sides of a strength raise its floor by what they both found, up to this share of the risk."""
_UNDERSTATED, _STEADY_ROWS = 0.75, 400
"""ALO's error changes steadily with the strength under a smooth loss, if the penalty is smooth too or the rows are so
many. Beside checks that did not lower ALO, a floor then rises this share of the way to it."""
_FAR_BEHIND, _SMALL_PATIENCE = 0.15, 4
"""Nothing is checked beyond a check that lost by this share of the risk or, on a small problem, beyond so many."""


class Check(NamedTuple):
    """A strength's point before its check, and after."""

    plain: Point
    checked: Point

    @property
    def strength(self) -> float:
        return self.plain.strength

    @property
    def correction(self) -> float:
        """What the check added to ALO, if both are known."""
        return float(np.nan_to_num(self.checked.cost - self.plain.cost, posinf=0, neginf=0))


def confirm(curve: RiskCurve, search: LineSearch, tolerance: float) -> tuple[Point, Review]:
    """The best of the strengths once they are checked, and what gives its full result."""
    confirmation = Confirmation(curve.problem, search.points, tolerance, search.landmarks.sparse, search.small)
    reviews: list[Review] = []

    def check(strength: float) -> None:
        point, entry = search.visit(strength)
        (review := curve.review(entry)).check(tolerance, confirmation.test_for_losing(curve.sign))
        risk = review.for_comparison()
        if confirmation.record(point, curve.rescored(point, risk), lambda: curve.scale(risk)):
            reviews[:] = [review]

    by_refits = bool(search.best.refitted)
    check(search.best.strength)
    # Where refits had to stand in for ALO, every strength has had them already.
    if not by_refits or search.small or confirmation.best.cost == math.inf:
        while (strength := confirmation.wanted()) or search.explore():
            if strength:
                check(strength)
    return confirmation.best, reviews[0]


class Confirmation:
    """Decides which strengths to check. Only a checked strength can win.

    Parameters
    ----------
    points
        Those of a search, strongest first. Checked ones take their places in this list.
    sparse, small
        As in `Landmarks` and `is_small`.
    """

    def __init__(self, problem: Problem, points: list[Point], tolerance: float, sparse: bool, small: bool) -> None:
        self._problem, self._points, self._tolerance, self._small = problem, points, tolerance, small
        self._jagged = jagged = sparse or problem.loss.kinked
        # In decades: how far apart checks are, and how near they come around the best.
        self._spacing, self._finest = (1 / 8, 1 / 32) if small else (1 / 4, 1 / 8) if jagged else (1 / 3, 1 / 3)
        self._checks: list[Check] = []
        self.best, self._scale = min(points, key=lambda point: point.cost), 0.0

    def wanted(self) -> float | None:
        """The next strength to check, if there is one."""
        return self._rival() or self._neighbour() or self._runner_up() if self._checks else self.best.strength

    def test_for_losing(self, sign: float) -> Callable[[float, float], bool] | None:
        """For `Review.check`, once there is a checked risk to beat."""
        return (lambda value, error: sign * value - error > self.best.cost) if self._checks else None

    def record(self, plain: Point, checked: Point, scale: Callable[[], float]) -> bool:
        """Returns whether it is the new best. Errors are then relative to its ``scale``."""
        wins = not self._checks or checked.cost < self.best.cost - 1e-6 * self._scale
        self._checks.append(Check(plain, checked))
        amend(self._points, checked._replace(floor=checked.cost))
        if wins:
            self.best, self._scale = checked, scale()
        return wins

    def _rival(self) -> float | None:
        """The most promising strength whose floor is materially below the best, and that no check speaks for."""
        bar = self.best.cost - self._tolerance * self._scale
        others = [point for point in self._points if point.floor < math.inf and not self._is_covered(point)]
        rivals = [point for point in others if self._floor(point) < bar and not self._is_cut_off(point)]
        return min(rivals, key=lambda point: (point.cost, point.floor)).strength if rivals else None

    def _floor(self, point: Point) -> float:
        """Allowing for what the nearest checks on both sides found."""
        corrections = [found.correction for found in self._around(point.strength) if found is not None]
        floor, least = point.floor, min(corrections, default=0)
        problem = self._problem
        steady = (problem.design.rows > _STEADY_ROWS and not problem.loss.kinked) or not (self._jagged or self._small)
        if steady and least > -self._tolerance * self._scale and point.cost < math.inf:
            floor += _UNDERSTATED * (point.cost - floor)
        if least <= 0:
            return min(floor, point.cost + least)
        return floor + min(*corrections, _MOST_CREDIT * self._scale) * (len(corrections) > 1)

    def _behind(self, check: Check) -> float:
        """By what share of the risk a check lost."""
        return (check.checked.cost - self.best.cost) / self._scale if self._scale else 0

    def _is_covered(self, point: Point) -> bool:
        """A check speaks for the strengths within the spacing, and up to four times as far if it lost by much."""
        return any(
            _decades(point.strength, check.strength) < 0.99 * self._spacing * (1 + min(8 * self._behind(check), 3))
            for check in self._checks
        )

    def _is_cut_off(self, point: Point) -> bool:
        """Whether checks between it and the best lost by far, and ALO has only risen from them."""
        low, high = sorted((point.strength, self.best.strength))
        between = [check for check in self._checks if low < check.strength < high and check.plain.cost <= point.cost]
        losers = sum(self._behind(check) > _FAR_BEHIND for check in between)
        if self._small:
            return losers >= _SMALL_PATIENCE
        # Where ALO failed there is no floor to speak of, so those of the strengths on the way stand for it.
        on_the_way = [other for other in self._points if low < other.strength < high and other.cost < math.inf]
        bar = self.best.cost + _FAR_BEHIND * self._scale
        return losers > 0 or (point.cost == math.inf and any(self._floor(other) > bar for other in on_the_way))

    def _neighbour(self) -> float | None:
        """If ALO was materially off at the best, so may its slope be: a strength beside it, until both sides rise."""
        points, best, material = self._points, self.best, self._tolerance * self._scale
        correction = next(check.correction for check in self._checks if check.checked is best)
        if (
            not best.refitted
            or not (abs(correction) > (1 if self._jagged else 3) * material or self._small)
            or best.cost == math.inf
        ):
            return None
        finest = self._finest if points[-1].strength < best.strength < points[0].strength else self._spacing
        for side, found in zip((1, -1), self._around(best.strength), strict=True):
            distance = math.inf if found is None else _decades(found.strength, best.strength)
            if distance > 2.01 * self._spacing:
                strength = best.strength * 10 ** (side * self._spacing)
                if points[-1].strength <= strength <= points[0].strength:
                    return strength
            elif found is not None and distance > 1.99 * finest and found.checked.cost - best.cost > material / 2:
                return best.strength * 10 ** (side * distance / 2)
        return None

    def _runner_up(self) -> float | None:
        """The check of a null model says nothing of ALO below it, where wide survival data have their small gain."""
        null, *others = self._points
        if not (
            self._jagged and self._problem.coupling and len(self._checks) == 1 and self.best.strength == null.strength
        ):
            return None
        close = [point for point in others if point.df > null.df and point.cost < null.cost + _FAR_BEHIND * self._scale]
        return min(close, key=lambda point: point.cost).strength if close else None

    def _around(self, strength: float) -> tuple[Check | None, Check | None]:
        """The nearest check at a greater strength, and at a lesser one."""
        nearest_first = sorted(self._checks, key=lambda check: _decades(check.strength, strength))
        above = next((check for check in nearest_first if check.strength > strength), None)
        return above, next((check for check in nearest_first if check.strength < strength), None)


def _decades(a: float, b: float) -> float:
    return abs(math.log10(a / b))

"""Check the strength that ALO chose against refits, and move it if its neighbours prove better."""

import math
from collections.abc import Callable

import numpy as np

from .._risk.covariance import Detail
from .._risk.result import Risk
from .line_search import LineSearch
from .review import Entry, Tolerance
from .risk_curve import Point, RiskCurve

_SMALL, LARGE = Tolerance(0.005, 0.005), Tolerance(0.035, 0.01)
"""For problems on which refits cost next to nothing, and for the others."""
_COSTLY = Tolerance(0.035, 0.03)
"""For a large problem that is solved through a prox, where a refit costs nearly a fit."""
_OTHER_DIPS = 3


class Confirmation:
    """The checked strengths, and the best of them.

    Attributes
    ----------
    risk
        Gives the best one's full result.
    """

    def __init__(self, curve: RiskCurve, search: LineSearch) -> None:
        self._curve, self._search = curve, search
        large = _COSTLY if curve.problem.nonsmooth else LARGE
        self._tolerance = (_SMALL if search.thorough else large) if curve.approximate else None
        self._stride = 1 / 10 if search.landmarks.sparse else 1 / 4
        # With kinks, ALO gives up before leave-one-out need be at its best.
        beyond = 100 if search.landmarks.sparse or curve.problem.loss.kinked else 1
        self._range = (search.points[-1].strength / beyond, search.points[0].strength)
        self._checked: list[float] = []
        # Where folds had to stand in for ALO, leave-one-out is the noisier guide: the lowest would be the luckiest.
        self._settled = bool(search.best[0].refitted) and not search.thorough
        self.best, self.risk = self._check(*search.best)

    def widen(self) -> None:
        """Walk both ways from the choice while that pays, and then from any point that ALO still puts lower."""
        if self._tolerance is None or not (self.best.refitted or (self._search.thorough and self.best.cost < math.inf)):
            return
        if self._settled and self.best.cost < math.inf:
            return
        self._walk(self.best.strength)
        for _ in range(_OTHER_DIPS):
            rivals = [point for point in self._search.points if point.cost < self.best.cost and self._is_new(point)]
            if not rivals:
                return
            strength = min(rivals, key=lambda point: point.cost).strength
            if self._try(strength) is self.best:
                self._walk(strength)

    def _is_new(self, point: Point) -> bool:
        return all(abs(math.log10(point.strength / known)) > self._stride for known in self._checked)

    def _walk(self, origin: float) -> None:
        assert self._tolerance is not None
        for stride in (self._stride, -self._stride):
            strength, patience = origin * 10**stride, 3.0 if self._search.thorough else 1.0
            misses = 0.0
            while misses < patience and self._range[0] <= strength <= self._range[1]:
                point = self._try(strength)
                # A rise that may be the repair's own error counts for less.
                slight = point.cost - self.best.cost < self._tolerance.repaired * abs(self.best.cost)
                misses = 0 if point is self.best else misses + (0.5 if slight else 1)
                strength *= 10**stride

    def _try(self, strength: float) -> Point:
        point, risk = self._check(*self._curve.visit(np.array([strength]))[0])
        if point.cost < self.best.cost - 1e-6 * abs(point.cost):
            self.best, self.risk = point, risk
        return point

    def _check(self, point: Point, entry: Entry) -> tuple[Point, Callable[[Detail], Risk]]:
        refitted, risk = self._curve.risk(entry, self._tolerance)
        point = self._curve.rescored(point, risk(Detail.NONE)) if refitted else point
        if refitted and self._tolerance is not None:
            # A strength must not win because its own error went unnoticed.
            self._tolerance = self._tolerance._replace(trusted=0)
        self._checked.append(point.strength)
        self._search.amend(point)
        return point, risk

"""The risk at each strength of a `path`, corrected by refits as far as the choice among them needs."""

import math
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array
from ..._risk.covariance import Detail
from ..._risk.results.risk import Risk
from ..._risk.results.variance import standard_error
from .confirmation import check_contenders
from .review import Entry, Review, is_small, relative_error
from .risk_curve import Point, RiskCurve

_FEW_ROWS = 200
"""On up to so many rows, every strength whose refits are cheap is checked."""
_FAR_BEHIND = 3
"""Under a loss that couples the rows, refits are very slow near interpolation. So once a strength's cost exceeds the
best by so many times its scale, a weaker one whose floor is above the best is flagged and not refitted."""


class PathEntry(NamedTuple):
    """What is kept of one strength. ``cost`` is as in `Point`, and ``error`` is a bound on its relative error."""

    strength: float
    cost: float
    error: float
    df: float
    se: float
    coef: Array
    intercept: Array
    shared: Array | None
    risk: Array
    status: Array
    reliable: Array
    by_folds: bool


class PathRisks:
    """Evaluates descending strengths, each with this ``detail`` of its standard error, and chooses among them.

    Attributes
    ----------
    found, best
        An entry per strength, and the index of the best.
    """

    def __init__(self, curve: RiskCurve, strengths: np.ndarray, detail: Detail) -> None:
        self._curve, self._strengths, self._detail, tolerance = curve, strengths, detail, curve.tolerance
        few_rows = curve.problem.design.rows <= _FEW_ROWS
        self._everywhere = tolerance is not None and few_rows and (curve.refits_in_batches or is_small(curve.problem))
        self._lowest: tuple[int, Review] | None = None
        self._checked: set[int] = set()
        self._scale = 0.0
        self.found: list[PathEntry] = []
        while len(self.found) < len(strengths):
            for point, entry in curve.visit(strengths[len(self.found) :]):
                review = self._unchecked(entry) if self._has_lost(point) else self._reviewed(entry)
                self._record(len(self.found), point, review)

        costs, errors = np.array([(each.cost, each.error) for each in self.found]).T
        if tolerance is None or self._everywhere:
            self.best = int(np.argmin(costs))
        else:
            self.best = check_contenders(costs, errors, curve.sign, tolerance, self._check)

    def best_risk(self, detail: Detail) -> Risk:
        """The best strength's whole `Risk`.

        It is solved again unless its review, which holds a factor, was the one kept.
        """
        if self._lowest is not None and self._lowest[0] == self.best:
            return self._lowest[1].risk(detail)
        entry = self._curve.visit(self._strengths[self.best : self.best + 1])[0][1]
        return self._reviewed(entry, math.inf if self.best in self._checked else None).risk(detail)

    def _has_lost(self, point: Point) -> bool:
        """Whether the next strength is so far past the best that no refit is spent on it."""
        if self._lowest is None or not self._scale or point.cost == math.inf:
            return False
        least = self.found[self._lowest[0]].cost
        return point.floor > least and self.found[-1].cost - least > _FAR_BEHIND * self._scale

    def _unchecked(self, entry: Entry) -> Review:
        """A review that makes no refits. Under an infinite tolerance, not even the estimate of ALO's error does."""
        (review := self._curve.review(entry, as_visited=True)).check(math.inf)
        return review

    def _check(self, index: int, least: float) -> tuple[float, float]:
        """Check one strength against the ``least`` cost so far, for `check_contenders`."""
        point, entry = self._curve.visit(self._strengths[index : index + 1])[0]
        self._record(index, point, self._reviewed(entry, least))
        self._checked.add(index)
        return self.found[index].cost, self.found[index].error

    def _reviewed(self, entry: Entry, to_beat: float | None = None) -> Review:
        """A strength's review, checked until it is within the tolerance or is sure to exceed the cost ``to_beat``.

        With no such cost, it is repaired only if it is unreliable and refits are cheap.
        """
        curve, to_beat = self._curve, math.inf if self._everywhere else to_beat
        review = curve.review(entry, as_visited=to_beat is None)
        if curve.tolerance is not None and to_beat is not None:
            review.check(curve.tolerance, lambda value, error: curve.sign * value - error > to_beat)
        elif curve.tolerance is not None:
            review.repair_if_cheap()
        return review

    def _record(self, index: int, point: Point, review: Review) -> None:
        self.found[index : index + 1] = [self._summary(point, risk := review.risk(self._detail))]
        if index == np.argmin([each.cost for each in self.found]):
            self._lowest = (index, review)
            if self._curve.problem.coupling is not None and self._curve.tolerance is not None:
                self._scale = self._curve.scale(risk)

    def _summary(self, point: Point, risk: Risk) -> PathEntry:
        fit, cost, se = risk.fit, self._curve.sign * float(risk.value), standard_error_of(risk)
        assert fit is not None
        cost = math.inf if math.isnan(cost) else cost
        error = relative_error(risk) if self._curve.by_alo and point.floor < math.inf else 0.0
        numbers = (point.strength, cost, error, point.df, math.nan if se is None else se)
        outcome = (risk.value, risk.status, risk.reliable, bool(risk._folds))
        return PathEntry(*numbers, fit.coef, fit.intercept, fit.shared, *outcome)


def standard_error_of(risk: Risk) -> float | None:
    return None if risk._variance is None else float(standard_error(risk._variance, risk.value, False))

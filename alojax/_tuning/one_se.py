"""The one-standard-error rule of Breiman, Friedman, Olshen and Stone (1984)."""

import math
from typing import Literal, TypeAlias

from .._data.status import quiet
from .._model.metric import HeldMetric, unbound
from .._risk.covariance import Detail
from .._risk.risk import Risk
from .line_search import LineSearch, amend
from .review import Review
from .risk_curve import Point, RiskCurve

Rule: TypeAlias = Literal["min", "1se"]

_RESOLUTION = 10 ** (1 / 32)
"""The choice is within this factor of a strength that is too great."""


def require_rule(rule: object) -> None:
    if not isinstance(rule, str) or rule not in ("min", "1se"):
        raise ValueError(
            f"rule is {rule!r}, and must be 'min' for the least risk, or '1se' for the strongest penalty whose risk is "
            "within one standard error of that."
        )


def required_error(risk: Risk, metric: HeldMetric) -> float:
    """The standard error of the least risk, also if its metric is pooled."""
    with quiet():
        se = (risk if metric is None or risk.se is not None else risk.rescore(unbound(metric))).se
    if se is None or math.isnan(se):
        raise ValueError("rule='1se' needs a standard error, and this risk has none. Test on more rows or groups.")
    return float(se)


def within_one_se(
    curve: RiskCurve, search: LineSearch, best: Point, review: Review, metric: HeldMetric
) -> tuple[Point, Review]:
    """The greatest strength whose checked risk is within the best one's standard error of it, and its review."""
    bound = best.cost + required_error(review.risk(Detail.TOTALS), metric)
    inside, checked = (best, review), set[float]()

    def is_inside(strength: float) -> bool:
        """Checks a strength, and keeps it if so."""
        nonlocal inside
        point, entry = search.visit(strength)
        review = curve.review(entry)
        if curve.tolerance is not None:
            review.check(curve.tolerance, lambda value, error: curve.sign * value - error > bound)
            point = curve.rescored(point, review.for_comparison())
            amend(search.points, point)
        checked.add(strength)
        inside = (point, review) if point.cost <= bound else inside
        return point.cost <= bound

    def stronger() -> list[Point]:
        return [point for point in search.points if point.strength > inside[0].strength]

    search.explore_to_the_strongest()
    for point in stronger():
        if point.cost <= bound and is_inside(point.strength):
            break
    # ALO may overstate the next ones.
    while (rest := stronger()) and rest[-1].strength not in checked and rest[-1].floor <= bound:
        is_inside(rest[-1].strength)
    while (rest := stronger()) and rest[-1].strength > _RESOLUTION * inside[0].strength:
        is_inside(math.sqrt(rest[-1].strength * inside[0].strength))
    return inside

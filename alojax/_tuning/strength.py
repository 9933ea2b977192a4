"""Find the strength with the least risk."""

from typing import Any

import numpy as np

from .._backend.progress import progress
from .._cv.estimator import Estimator
from .._data.status import ReliabilityWarning, warn
from .._model.model import Model, with_strength
from .._risk.covariance import Detail
from .confirmation import confirm
from .line_search import LineSearch
from .one_se import Rule, within_one_se
from .own_scales import at_own_scales
from .risk_curve import Posed, RiskCurve
from .tuned import Tuned, describe_limit


def tune_strength(
    model: Model,
    X: Any,
    y: Any,
    estimator: Estimator,
    detail: Detail,
    mesh: Any = None,
    rule: Rule = "min",
    posed: Posed | None = None,
) -> Tuned:
    """Search the strengths, and confirm the best."""
    with progress("tune") as bar:
        curve = RiskCurve("tune", (model, X, y), estimator, bar, mesh, posed)
        search = LineSearch(curve)
        search.explore()
        search.refine()
        if curve.tolerance is None:
            best, review = search.best, curve.review(search.visit(search.best.strength)[1])
        else:
            best, review = confirm(curve, search, curve.tolerance)
        if rule == "1se" and best.cost < np.inf:
            best, review = within_one_se(curve, search, best, review, estimator.metric)
        risk = at_own_scales(review.risk(detail), estimator, (with_strength(model, best.strength), X, y), detail)

    limit = search.limit(best)
    curve.warn_if_unreliable(risk, best.strength)
    if limit is not None:
        message = f"The best strength, {best.strength:.3g}, is at the {limit} limit: {describe_limit(limit, rule)}."
        if failed := [point.strength for point in search.points if point.cost == np.inf]:
            message += f" The risk failed at {len(failed)} others; call alo at {failed[0]:.3g} for the cause."
        warn(message, ReliabilityWarning)
    elif beside := [
        point for point in search.points if np.isnan(point.df) and 1 / 3 < point.strength / best.strength < 3
    ]:
        warn(
            f"The fit failed at the strength {beside[0].strength:.3g}, so near the chosen {best.strength:.3g} that a "
            "better one may be hidden. Call fit there for the cause.",
            ReliabilityWarning,
        )
    strengths, costs, df, refitted = np.array([(p.strength, p.cost, p.df, p.refitted) for p in search.points]).T
    risks = np.where((costs < np.inf) & [not point.partial for point in search.points], curve.sign * costs, np.nan)
    history = {"strength": strengths, "risk": risks, "df": df, "refitted": refitted.astype(int)}
    chosen = with_strength(model, best.strength if best.cost < np.inf else np.nan)
    return Tuned(chosen, risk, history, limit, rule=rule)

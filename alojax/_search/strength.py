"""Find the strength with the least risk."""

import functools
from typing import Any

import numpy as np

from .._batch import progress
from .._model import Model, with_strength
from .._risk.coupling import Detail
from .._risk.doubts import warn_if_unreliable
from .._status import ReliabilityWarning, warn
from .confirm import Confirmation
from .matrix_free import survey_for
from .scan import Scan
from .tuned import LIMITS, Tuned


def tune_strength(
    model: Model, X: Any, y: Any, estimate: functools.partial[Any], detail: Detail, mesh: Any = None
) -> Tuned:
    """Scan the strengths, and confirm the best."""
    with progress("tune") as bar:
        survey = survey_for("tune", model, X, y, estimate, bar, mesh)
        scan = Scan(survey)
        scan.explore()
        scan.refine()
        confirmation = Confirmation(survey, scan)
        confirmation.widen()
        best, risk = confirmation.best, confirmation.risk(detail)

    limit = scan.limit(best)
    warn_if_unreliable(risk)
    if limit is not None:
        message = f"The best strength, {best.strength:.3g}, is at the {limit} limit: {LIMITS[limit]}."
        if failed := [point.strength for point in scan.points if point.cost == np.inf]:
            message += f" The risk failed at {len(failed)} others; call alo at {failed[0]:.3g} for the cause."
        warn(message, ReliabilityWarning)
    elif beside := [
        point for point in scan.points if np.isnan(point.df) and 1 / 3 < point.strength / best.strength < 3
    ]:
        warn(
            f"The fit failed at the strength {beside[0].strength:.3g}, so near the chosen {best.strength:.3g} that a "
            "better one may be hidden. Call fit there for the cause.",
            ReliabilityWarning,
        )
    strengths, costs, *_, df, refitted = np.array(scan.points).T
    risks = np.where(costs < np.inf, survey.sign * costs, np.nan)
    history = {"strength": strengths, "risk": risks, "df": df, "refitted": refitted.astype(int)}
    chosen = with_strength(model, best.strength if best.cost < np.inf else np.nan)
    return Tuned(chosen, risk, history, limit)

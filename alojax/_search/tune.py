"""Find the strength with the least risk."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from .._batch import progress
from .._model import Model, with_strength
from .._risk.alo import alo
from .._risk.coupling import detail_of
from .._risk.doubts import warn_if_unreliable
from .._risk.estimators import bind
from .._risk.result import Risk
from .._solve.fit import Fit
from .._status import ReliabilityWarning, warn
from .confirm import Confirmation
from .scan import Scan
from .survey import Survey

_LIMITS = {
    "strongest": "none of the strengths tried predicts better than leaving the penalized columns out",
    "weakest": "none of the strengths tried predicts better than the weakest whose risk could be computed",
}


class Tuned(eqx.Module):
    """The outcome of a search.

    Attributes
    ----------
    model
        The model at the best strength.
    risk
        Its risk. As the least of many estimates it is slightly optimistic.
    history
        Arrays ``"strength"``, ``"risk"``, ``"df"`` and ``"refitted"`` (a count of rows) with an entry for each strength
        tried, strongest first. A risk lower than the chosen one is a value of ALO that refits did not bear out.
    limit
        ``"strongest"`` or ``"weakest"`` if the best strength is at that end of the range, and otherwise None.
    """

    model: Model
    risk: Risk
    history: dict[str, np.ndarray]
    limit: str | None = eqx.field(static=True)

    @property
    def fit(self) -> Fit:
        """The fit of ``model`` on all rows."""
        assert self.risk.fit is not None
        return self.risk.fit

    def __repr__(self) -> str:
        lines = [f"Tuned over {len(self.history['risk'])} strengths: {self.model}", repr(self.risk), repr(self.fit)]
        if self.limit is not None:
            lines.append(f"At the {self.limit} limit: {_LIMITS[self.limit]}.")
        return "\n  ".join(lines)


def tune(
    model: Model,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    groups: Any = None,
    estimator: Callable[..., Any] = alo,
    uncertainty: bool = True,
) -> Tuned:
    """Find the penalty's strength with the best leave-one-out risk, at any scale of X and y.

    It searches by ALO and then checks its choice. Where ALO may be off, it refits the rows that matter, there and at
    the neighbouring strengths, moves to the best, and reports that checked risk. The model's own strength plays no
    part. The search runs from the host, and cannot be transformed by JAX. Other arguments are those of `alo`.

    Parameters
    ----------
    estimator
        What to search by in place of `alo`: `loo`, `kfold` or `holdout`, configured by ``functools.partial``.

    Warns
    -----
    ReliabilityWarning
        If the best strength is at a limit, or its risk is not ``reliable``.
    ConvergenceWarning
        If no strength could be fitted.
    """
    estimate = bind(estimator, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups)
    with progress("tune") as bar:
        survey = Survey("tune", model, X, y, estimate, bar)
        scan = Scan(survey)
        scan.explore()
        scan.refine()
        confirmation = Confirmation(survey, scan)
        confirmation.widen()
        best, risk = confirmation.best, confirmation.risk(detail_of(uncertainty))

    limit = scan.limit(best)
    warn_if_unreliable(risk)
    if limit is not None:
        message = f"The best strength, {best.strength:.3g}, is at the {limit} limit: {_LIMITS[limit]}."
        if failed := [point.strength for point in scan.points if point.cost == np.inf]:
            message += f" The risk failed at {len(failed)} others; call alo at {failed[0]:.3g} for the cause."
        warn(message, ReliabilityWarning)
    strengths, costs, *_, df, refitted = np.array(scan.points).T
    risks = np.where(costs < np.inf, survey.sign * costs, np.nan)
    history = {"strength": strengths, "risk": risks, "df": df, "refitted": refitted.astype(int)}
    chosen = with_strength(model, best.strength if best.cost < np.inf else np.nan)
    return Tuned(chosen, risk, history, limit)

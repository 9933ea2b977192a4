"""Find the strength with the least risk."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._batch import progress
from .._model import Model, with_strength
from .._risk.result import Risk, warn_if_unreliable
from .._solve.fit import Fit
from .._status import ReliabilityWarning, warn
from .scan import Scan
from .survey import Survey, checked_for_search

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
        Arrays ``"strength"``, ``"risk"`` and ``"df"`` with an entry for each strength tried, strongest first.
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
) -> Tuned:
    """Find the penalty's strength with the best ALO risk, at any scale of X and y.

    The model's own strength plays no part. The search runs from the host, and cannot be transformed by JAX.
    The arguments are those of `alo`.

    Warns
    -----
    ReliabilityWarning
        If the best strength is at a limit, or its risk is not ``reliable``.
    ConvergenceWarning
        If no strength could be fitted.
    """
    data = checked_for_search("tune", model, X, y, weights, offset, metric)
    with progress("tune") as bar:
        survey = Survey(model, data, metric, frequency, bar)
        scan = Scan(survey)
        scan.explore()
        scan.refine()

    (best, entry), limit = scan.best, scan.limit()
    risk = entry.risk()
    warn_if_unreliable(risk)
    if limit is not None:
        message = f"The best strength, {best.strength:.3g}, is at the {limit} limit: {_LIMITS[limit]}."
        if failed := [point.strength for point in scan.points if point.cost == np.inf]:
            message += f" The risk failed at {len(failed)} others; call alo at {failed[0]:.3g} for the cause."
        warn(message, ReliabilityWarning)
    strengths, costs, *_, df = np.array(scan.points).T
    history = {"strength": strengths, "risk": np.where(costs < np.inf, survey.sign * costs, np.nan), "df": df}
    chosen = with_strength(model, best.strength if best.cost < np.inf else np.nan)
    return Tuned(chosen, jax.device_put(risk), history, limit)

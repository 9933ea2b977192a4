"""The one-standard-error rule of Breiman, Friedman, Olshen and Stone (1984)."""

import math
from typing import Literal, TypeAlias

import numpy as np

from .._data.status import quiet
from .._model.metric import HeldMetric, unbound
from .._risk.risk import Risk
from .confirmation import Choice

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


def within_one_se(choice: Choice, index: np.ndarray, errors: np.ndarray) -> None:
    """Move some problems' choices to the greatest strengths whose checked costs are within these errors of theirs.

    Each round checks the strongest trial whose cost is within the bound. Failing that, it checks the next stronger
    trial if its floor is, or else halves the gap to that trial.
    """
    search, bounds = choice.search, np.nextafter(choice.cost[index] + errors, np.inf)
    search.whole = True
    search.explore(index)
    while index.size:
        trials, chosen = search.trials.take(index), choice.strength[index]
        inside = (trials.strength > chosen[:, None]) & (trials.cost < bounds[:, None])
        above = trials.at(trials.place_of(chosen) - 1)
        has_gap = (above.strength > _RESOLUTION * chosen) & (not search.given)
        strengths = np.select(
            [inside.any(axis=1), above.floor < bounds, has_gap],
            [trials.at(inside.argmax(axis=1)).strength, above.strength, np.sqrt(above.strength * chosen)],
            np.nan,
        )
        index, strengths, bounds = (each[~np.isnan(strengths)] for each in (index, strengths, bounds))
        if index.size:
            choice.check(index, strengths, bounds)

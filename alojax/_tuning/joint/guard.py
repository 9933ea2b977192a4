"""Early stopping for a search over many hyperparameters, by cross-validation of the whole search.

A search yields a sequence of ever freer models, its *stages*, from the best single strength onwards. Its own risk falls
at every stage, even where it only fits noise. So the search is repeated without each of five folds, and those folds'
rows choose the stage. With ``F₀`` and ``F`` their risks at the start and at that stage, and ``R₀`` the start's
leave-one-out risk, ``R₀ · F / F₀`` estimates the true risk of the stage.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, to_numpy
from ..._cv.estimator import Estimator
from ..._data.rows import on_rows, row_sums
from ..._data.stored import replaced
from ..._inputs.sets import Sets, in_time_blocks
from ..._inputs.splits import as_folds, as_groups
from ..._model.metric import orientation
from ..._risk.results.variance import variance_components
from ..._risk.scoring import Scorer
from .objective import Objective
from .requests import Asking, FitRequest

ROWS_EACH = 20
"""With so many rows for each hyperparameter, a search overfits too little to need the guard."""
_FOLDS, _PATIENCE = 5, 2
_START_MARGIN, _MARGIN = 1.0, 0.5
"""The start, or else the earliest stage, is chosen if its cost is within so many standard errors of the best."""

Stages = Callable[[], Asking[np.ndarray | None]]
"""A fold's search. Each call takes it a stage further, and returns its predictions of all rows, or None at its end."""


class Stop(NamedTuple):
    """The chosen stage, and the folds' costs at the start and there. Lower costs are better under any metric."""

    stage: int
    at_start: float = math.nan
    at_stage: float = math.nan

    def true_cost(self, start: float, size: float) -> float:
        """The estimate ``R₀·F / F₀`` of the true cost.

        The start's cost is ``size`` above the least that the metric allows.
        """
        least = start - size
        if not self.at_start > least:
            return start + self.at_stage - self.at_start
        return least + size * max(self.at_stage - least, 0) / (self.at_start - least)


def can_overfit(hyperparameters: int, scorer: Scorer) -> bool:
    """Whether a risk tests too few rows for so many hyperparameters."""
    return bool(np.sum((scorer.tested > 0) / scorer.fraction) < ROWS_EACH * hyperparameters)


def choose_stage(
    objective: Objective,
    estimator: Estimator,
    scorer: Scorer,
    start: np.ndarray,
    without: Callable[[np.ndarray], Stages],
) -> Asking[Stop]:
    """The stage to stop at. ``without(rows)`` gives the search that leaves those rows out.

    The searches of all folds advance together, until `_PATIENCE` stages in a row have gained nothing.
    """
    z: Array = np.full_like(objective.no_tilt(), np.nan)
    searches = []
    for own, absent in _folds(objective, estimator, scorer):
        # A fold is of no use if the other rows cannot be fitted or scored, as when it holds all of a rare class.
        if not (own.any() and np.any(scorer.tested * ~absent)):
            continue
        if np.isfinite(first := (yield FitRequest(start, None, absent)))[own].all():
            searches.append((own, without(absent)))
            z = on_rows(own, first, z)
    if not searches:
        return Stop(0)

    scorer = replaced(scorer, tested=scorer.tested * ~np.isnan(row_sums(z)))
    sign = 1.0 if scorer.pooled else orientation(scorer.metric)  # the loss stands in for a pooled metric
    held_out, costs = [z], [sign * scorer.values(z)]
    best = 0
    while len(costs) <= best + _PATIENCE:
        for own, next_stage in searches:
            if (fitted := (yield from next_stage())) is not None:
                z = on_rows(own, fitted, z)
        if z is held_out[-1]:
            break
        held_out.append(z)
        costs.append(sign * scorer.values(z))
        best = len(costs) - 1 if costs[-1].sum() < costs[best].sum() else best

    def is_worse(stage: int, margin: float) -> bool:
        excess = costs[stage] - costs[best]
        error = np.linalg.norm(variance_components(scorer, z, None, excess).own)
        return bool(np.isnan(excess).any() or excess.sum() / scorer.tested.sum() > margin * error)

    if not is_worse(0, _START_MARGIN):
        return Stop(0)
    # With about as many hyperparameters as rows, a stage too far can fit the noise exactly.
    margin = _START_MARGIN if 2 * len(start) > np.count_nonzero(scorer.tested) else _MARGIN
    chosen = next(stage for stage in range(1, best + 1) if not is_worse(stage, margin))
    return Stop(chosen, *(orientation(scorer.metric) * scorer.risk(held_out[stage]) for stage in (0, chosen)))


def _folds(objective: Objective, estimator: Estimator, scorer: Scorer) -> list[tuple[Array, Any]]:
    """For each fold, the rows that it tests, and the rows that its search may not see.

    They keep together what the estimator does: groups, neighbors, given folds, and runs of rows in time order.
    """
    tested, given = scorer.tested > 0, objective.folds
    if given is not None and given.count > 2 and estimator.has_given_folds:
        return _merged(given, tested)
    if scorer.blocks:
        labels = in_time_blocks(_FOLDS, scorer.weights, scorer.tested, scorer.groups)
        return [(own := tested & (labels == fold), own) for fold in range(_FOLDS)]
    groups = as_groups(estimator.groups, len(tested))
    count = min(_FOLDS, len(tested) if groups is None else groups.sets.count)
    loss = objective.outline.loss
    dealt = as_folds(count, loss.outcomes(scorer.y), scorer.tested, groups, 0, loss.categorical)
    return [(own, absent & tested) for own, absent in _merged(to_numpy(dealt.sets), tested)]


def _merged(sets: Sets, tested: Array) -> list[tuple[Array, Any]]:
    """The result of `_folds` from given sets, of which consecutive ones are merged into at most five folds."""
    runs = np.array_split(np.arange(sets.count), min(_FOLDS, sets.count))
    return [(tested & np.isin(sets.labels, run), np.asarray(sets.absent(run).any(axis=0))) for run in runs]

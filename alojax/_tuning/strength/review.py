"""From one trial of a search to its `Risk`. A *review* estimates ALO's error, refits, and gives the standard error.

The reviews here call a public estimator. Those in `sweep_review.py` reuse a sweep's solution.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ..._backend.arrays import total
from ..._cv.estimator import Estimator
from ..._data.status import Status
from ..._data.stored import replaced
from ..._inputs.splits import as_groups, by_row_or_group
from ..._model.model import Model
from ..._risk.covariance import Detail
from ..._risk.results.diagnostics import TOLERATED_ERROR
from ..._risk.results.risk import Risk
from ..._risk.second_step import CROWDED
from ..._solvers.fit import Fit
from ..._solvers.kinked.margin import has_margin
from ..._solvers.problem import Problem
from .sweeps import SolvedStrengths

_SMALL_ROWS, _SMALL_ENTRIES = 150, 30_000
_ERROR_OVERESTIMATE = 3.5
"""An estimate of ALO's error that makes no refits is usually this many times too large."""

Loses = Callable[[float, float], bool]
"""Takes a risk and a bound on its error, and says whether it is certainly worse than the best."""
_FOLDS = 10
_MOST_PATHS = 1000
"""On up to so many rows, the exact refit of each row of an SVM costs less than the folds do."""


class Entry(NamedTuple):
    """Where one strength's results are.

    Attributes
    ----------
    solved, slot
        The sweep's `SolvedStrengths`, or a `ThinFoldTrial`, and the strength's place in it.
    fits
        Returns the fit, in the units of X.
    risk
        The result of the estimator, if that was called.
    folds
        The k-fold risk, if that took the place of ALO.
    """

    strength: float
    solved: "SolvedStrengths | Review"
    fits: Callable[[], Fit]
    slot: int
    risk: Risk | None = None
    folds: Risk | None = None

    @property
    def swept(self) -> SolvedStrengths:
        assert isinstance(self.solved, SolvedStrengths)
        return self.solved

    def pick(self, batch: Any) -> Any:
        """This strength's part of a batch, as NumPy arrays."""
        return jax.tree.map(lambda array: np.asarray(array)[self.slot, ...], batch)


class Review(Protocol):
    """One model's risk, which refits can bring nearer to exact leave-one-out."""

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        """Refit until the risk is within a relative tolerance, or until it ``loses``."""
        ...

    def repair_if_cheap(self) -> None:
        """Refit rows if the risk is not reliable, and cheap refits can make it so."""
        ...

    def for_comparison(self) -> Risk:
        """The risk with no standard error, and only as accurate as a comparison with other strengths needs."""
        ...

    def risk(self, detail: Detail) -> Risk: ...


def is_small(problem: Problem) -> bool:
    """Whether refitting every row costs next to nothing."""
    return problem.design.rows <= _SMALL_ROWS and problem.design.rows * problem.coordinates <= _SMALL_ENTRIES


class EstimatorReview:
    """A review by calls of the estimator on a model, X and y. Its check replaces the estimator by `loo`."""

    def __init__(self, estimator: Estimator, arguments: tuple[Model, Any, Any], known: Risk | None = None) -> None:
        self._estimator, self._arguments, self._known = estimator, arguments, known

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        risk = self.risk(Detail.NONE)
        if risk.fit is not None and risk.fit.status == Status.OK and not relative_error(risk) <= tolerance:
            self._estimator, self._known = self._estimator.by_refits(tolerance), None

    def repair_if_cheap(self) -> None:
        if not relative_error(self.risk(Detail.NONE)) < TOLERATED_ERROR:
            self.check(TOLERATED_ERROR / 4)

    def for_comparison(self) -> Risk:
        return self.risk(Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        if detail:
            return self._estimator.quietly(*self._arguments, detail)
        self._known = self._known or self._estimator.quietly(*self._arguments, detail)
        return self._known


class FoldsReview(EstimatorReview):
    """The review of folds that took the place of ALO. Its risk records their number, and the sweep's leverages."""

    def __init__(self, folds: Estimator, arguments: tuple[Model, Any, Any], entry: Entry) -> None:
        super().__init__(folds, arguments, entry.folds)
        self._leverage = entry.pick(entry.swept.batch.rows.leverage)

    def risk(self, detail: Detail) -> Risk:
        count = np.array(self._estimator.options["folds"], np.int32)
        return replaced(super().risk(detail), leverage=self._leverage, df=total(self._leverage), _folds=count)


def relative_error(risk: Risk) -> float:
    """A bound on the risk's relative distance from leave-one-out, which is infinite if it failed."""
    return float(np.nan_to_num(risk._diagnostics.error, nan=np.inf)) if risk.status == Status.OK else np.inf


def tolerated_estimate(tolerance: float) -> float:
    """The greatest estimated error at which no refit is made, where each would cost nearly as much as the fit."""
    return max(min(_ERROR_OVERESTIMATE * tolerance, TOLERATED_ERROR), tolerance)


def folds_like(estimator: Estimator, rows: int) -> Estimator:
    """`kfold` with the estimator's weights, metric and groups."""
    split = by_row_or_group(as_groups(estimator.groups, rows), rows)
    return estimator.by_folds(min(_FOLDS, split.sets.count))


def folds_in_place_of_alo(estimator: Estimator, problem: Problem) -> Estimator | None:
    """The k-fold estimator by which a search ranks the strengths at which ALO `needs_folds`, or None for none.

    That happens under a kinked loss, once the rows at a kink nearly determine the fit. The choice is still checked by
    leave-one-out, so a search with no tolerance gets None.
    """
    by_paths = has_margin(problem) and estimator.groups is None and len(problem.y) <= _MOST_PATHS
    if not problem.loss.kinked or estimator.tolerance is None or by_paths:
        return None
    return folds_like(estimator, len(problem.y))


def needs_folds(problem: Problem, cost: float, df: float) -> bool:
    """Whether a fit succeeded, but its ALO failed or it has nearly as many rows at a kink as coefficients."""
    crowded = df >= CROWDED * problem.coordinates and not problem.interpolates
    return not math.isnan(df) and (cost == math.inf or crowded)

"""The risks of one model at several strengths, as `grid` needs them: side by side where that applies, else in turn."""

from collections.abc import Callable

import numpy as np

from .._backend.precision import as_floats, eps
from .._cv.estimator import Estimator
from .._data.status import Status
from .._data.types import ArrayLike, MatrixLike
from .._inputs.checks import Inputs
from .._model.metric import orientation
from .._model.model import Model, with_strength
from .._risk.alo import alo_checked
from .._risk.batch_alo import Pool, Scoring, SolvedMembers, cold_starts, is_worth_a_pool, rounding_errors
from .._risk.covariance import Detail
from .._risk.diagnostics import TOLERATED_ERROR
from .._risk.result import completed
from .._risk.risk import Risk
from .._solvers.batched.batch import as_batch, members_at_once
from .._solvers.options import FAST, Options, uses_float32
from .._solvers.prepared import prepare
from .._solvers.problem import Coordinates

FAILED = (np.nan, np.nan, Status.NOT_FINITE, False, 0)
"""The `summary_of` a model that is not valid."""
_FEWEST = 4
"""Fewer strengths go in turn."""


class Family:
    """A model at several ``strengths`` or, if those are None, as it is. Methods give a `summary_of` each risk."""

    def __init__(
        self, arguments: tuple[Model, MatrixLike, ArrayLike], strengths: np.ndarray | None, estimator: Estimator
    ) -> None:
        self._arguments, self._strengths, self._estimator = arguments, strengths, estimator
        self._by_rows = estimator.abilities.one_step and estimator.groups is None
        self._options = Options(probing=estimator.probing)
        self._in_pool = np.zeros(1 if strengths is None else len(strengths), bool)

    def summaries(self, inputs: Inputs, count_done: Callable[[int], object]) -> np.ndarray:
        """By the estimator, from the model's checked ``inputs``."""
        found, strengths = np.full((len(self._in_pool), len(FAILED)), np.nan), self._strengths
        if strengths is not None and (pooled := self._pool(inputs)) is not None:
            # Each member of the pool takes a run of neighbouring strengths in turn.
            (pool, _), descending = pooled, np.argsort(-strengths)
            theta, runs = np.array(pool.cold_starts), -(-len(strengths) // pool.size)
            for places in (descending[step::runs] for step in range(runs)):
                solved = pool.solve(np.arange(len(places)), as_floats(strengths[places]), theta[: len(places)])
                theta[: len(places)][solved.usable] = solved.theta[solved.usable]
                found[places] = _of_members(*pooled, solved, solved.scores[:, 0], pool.measure(solved))
                count_done(int(np.sum(~np.isnan(found[places, 0]))))
        self._in_pool = ~np.isnan(found[:, 0])
        for place in np.flatnonzero(~self._in_pool).tolist():
            found[place] = summary_of(self._alone(place, inputs))
            count_done(1)
        return found

    def checked(self, place: int) -> np.ndarray:
        """By refits, to within the estimator's tolerance."""
        (model, X, y), tolerance, strengths = self._arguments, self._estimator.tolerance, self._strengths
        assert tolerance is not None
        if (
            self._in_pool[place]
            and strengths is not None
            and (pooled := self._pool(self._estimator.checked(model, X, y)))
        ):
            pool = pooled[0]
            solved = pool.solve(np.zeros(1, int), as_floats(strengths[place : place + 1]), pool.cold_starts[:1])
            repaired = pool.repair(solved, tolerance, lambda _: False)
            if not np.isnan((summary := _of_members(*pooled, solved, repaired.cost, repaired.error)[0])[0]):
                return summary
        return summary_of(self._estimator.by_refits(tolerance).quietly(self._at(place, model), X, y, Detail.NONE))

    def _at(self, place: int, model: Model) -> Model:
        return model if self._strengths is None else with_strength(model, self._strengths[place])

    def _alone(self, place: int, inputs: Inputs) -> Risk:
        (model, X, y), estimator = self._arguments, self._estimator
        if not self._by_rows:
            return estimator.quietly(self._at(place, model), X, y, Detail.NONE)
        own, data, metric = self._at(place, inputs.model), inputs.data, inputs.metric
        return completed(alo_checked(own, data, metric, estimator.frequency, None, Detail.NONE, self._options), metric)

    def _pool(self, inputs: Inputs) -> tuple[Pool, Coordinates] | None:
        """If the strengths can go side by side. It is made anew for a check, since it holds a copy of X."""
        if not self._by_rows or len(self._in_pool) < _FEWEST or inputs.model.standardize:
            return None
        prepared = prepare(inputs.model, inputs.data, self._options)
        problem, (_, coordinates, space) = prepared.problem, prepared
        if not is_worth_a_pool(problem, inputs.metric, self._options) or not (space is None or space.accurate):
            return None
        size = members_at_once(len(self._in_pool), problem, factored=True)
        scoring = Scoring(inputs.metric, problem.loss, self._estimator.frequency)
        batch = as_batch(problem, uses_float32(problem, FAST))
        return Pool(batch, cold_starts(batch, size), scoring, problem.design), coordinates


def summary_of(risk: Risk) -> np.ndarray:
    """Its value, df, status, reliability and relative error, which is infinite if only the fit succeeded."""
    fitted, error = risk.fit is not None and risk.fit.status == Status.OK, risk._diagnostics.error
    error = np.where(fitted, np.where((risk.status == Status.OK) & ~np.isnan(error), error, np.inf), 0)
    return np.array([risk.value, np.nan if risk.df is None else risk.df, risk.status, risk.reliable, error], float)


def _of_members(
    pool: Pool, coordinates: Coordinates, solved: SolvedMembers, cost: np.ndarray, error: np.ndarray
) -> np.ndarray:
    """Their summaries, or NaN for those that the general solver must take up."""
    error = error + rounding_errors(pool.batch.y, pool.batch.weights, solved)
    # Where the loss is not convex, `fit` may reach another local minimum than the batch did.
    convex = solved.curvature[:, 2] > -(eps() ** 0.5) * solved.curvature[:, 1]
    sound = solved.accurate & convex & np.isfinite(cost + error)
    if coordinates.features is not None:
        sound &= coordinates.features.resolves(solved.strengths, solved.curvature[:, 1])
    value, df = orientation(pool.scoring.metric) * cost, solved.scores[:, 5]
    return np.where(sound, [value, df, np.full(len(df), Status.OK), error < TOLERATED_ERROR, error], np.nan).T

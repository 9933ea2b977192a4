"""The risks of one model at several strengths, as `grid` needs them: side by side where that applies, else in turn."""

from collections.abc import Callable

import numpy as np

from .._backend.compilation import fetch
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.status import Status
from .._data.types import ArrayLike, MatrixLike
from .._inputs.checks import Inputs
from .._model.model import Model, with_strength
from .._risk.alo import alo_checked
from .._risk.batch_alo import Pool, Scoring, is_worth_a_pool
from .._risk.covariance import Detail
from .._risk.result import completed
from .._risk.risk import Risk
from .._solvers.batch import as_batch, members_at_once
from .._solvers.options import FAST, Options, uses_float32
from .._solvers.prepared import prepare

FAILED = (np.nan, np.nan, Status.NOT_FINITE, False, 0)
"""The `summary_of` a model that is not valid."""
_FEWEST = 4
"""Fewer strengths go in turn."""


def summaries_at(
    strengths: np.ndarray | None,
    estimator: Estimator,
    arguments: tuple[Model, MatrixLike, ArrayLike],
    inputs: Inputs,
    count_done: Callable[[int], object],
) -> np.ndarray:
    """The `summary_of` a model at each strength, or of the model as it is if there are none."""
    (model, X, y), by_rows = arguments, estimator.abilities.one_step and estimator.groups is None
    options = Options(probing=estimator.probing)

    def alone(place: int) -> np.ndarray:
        own = inputs.model if by_rows else model
        own = own if strengths is None else with_strength(own, strengths[place])
        if not by_rows:
            return summary_of(estimator.quietly(own, X, y, Detail.NONE))
        risk = alo_checked(own, inputs.data, inputs.metric, estimator.frequency, None, Detail.NONE, options)
        return summary_of(completed(risk, inputs.metric))

    found = np.full((1 if strengths is None else len(strengths), len(FAILED)), np.nan)
    if by_rows and strengths is not None and len(strengths) >= _FEWEST:
        _side_by_side(found, strengths, inputs, estimator.frequency, options, count_done)
    for place in np.flatnonzero(np.isnan(found[:, 0])).tolist():
        found[place] = alone(place)
        count_done(1)
    return found


def summary_of(risk: Risk) -> np.ndarray:
    """Its value, df, status, reliability and relative error, on a last axis. The risk may be stacked.

    Where the fit succeeded and the risk did not, the error is infinite.
    """
    value, df, status, reliable, error = fetch(
        (risk.value, risk.df, risk.status, risk.reliable, risk._diagnostics.error)
    )
    fitted = risk.fit is None or risk.fit.status == Status.OK
    error = np.where(fitted, np.where((status == Status.OK) & ~np.isnan(error), error, np.inf), 0)
    return np.stack([value, np.nan * value if df is None else df, status, reliable, error], axis=-1)


def _side_by_side(
    found: np.ndarray,
    strengths: np.ndarray,
    inputs: Inputs,
    frequency: bool,
    options: Options,
    count_done: Callable[[int], object],
) -> None:
    """Fill in the summaries that a batch gets right. Each member takes a run of neighbouring strengths in turn."""
    prepared = prepare(inputs.model, inputs.data, options)
    problem, (_, coordinates, space) = prepared.problem, prepared
    if not is_worth_a_pool(problem, inputs.metric, options) or not (space is None or space.accurate):
        return
    size, descending = members_at_once(len(strengths), problem, factored=True), np.argsort(-strengths)
    scoring, runs = Scoring(inputs.metric, problem.loss, frequency), -(-len(strengths) // size)
    pool = Pool(as_batch(problem, uses_float32(problem, FAST)), scoring, size, problem.design)
    theta = np.array(pool.cold_starts)
    for step in range(runs):
        places = descending[step::runs]
        solved = pool.solve(np.arange(len(places)), as_floats(strengths[places]), theta[: len(places)])
        theta[: len(places)][solved.usable] = solved.theta[solved.usable]
        summaries = summary_of(pool.risks(solved, pool.measure(solved)))[: len(places)]
        sound = solved.accurate & np.isfinite(summaries[:, -1])
        if coordinates.features is not None:
            sound &= coordinates.features.resolves(solved.strengths, solved.curvature[:, 1])
        found[places[sound]] = summaries[sound]
        count_done(int(sound.sum()))

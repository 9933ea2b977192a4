"""What a batch does for each of its problems. JAX maps these functions over a chunk, and the host loops."""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, total, xp
from .._backend.choice import on_host
from .._backend.control import opaque
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.sets import single_rows
from .._model.metric import orientation
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._risk.leave_out import from_path_solutions, is_accurate, leave_out
from .._risk.priority import likelihood_scale
from .._risk.refit import Refits
from .._risk.result import HeldOut, as_risk
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers import spectral
from .._solvers.hessian import factorize
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, from_scratch, revisit, solve
from .._solvers.options import Options
from .._solvers.prepared import Prepared
from .._solvers.problem import Problem
from .._solvers.warm_start import warm_start
from ..penalties._forms import Nonsmooth
from .landmarks import rough_landmarks
from .problems import Own, Shared, take
from .review import covariance_at, error_at, mean_curvature
from .risk_curve import fit_at, shortened

ROUGH = 1e3
"""A trial may guide a search with so many times the rounding error that is tolerated in a result's coefficients.

So may a result's held-out prediction have, where a leverage near 1 magnifies it. That is still below `LOST_DIGITS`.
"""


class Element(NamedTuple):
    """One of the problems, posed."""

    prepared: Prepared
    scorer: Scorer
    spectrum: spectral.Spectrum | None

    @classmethod
    def of(cls, shared: Shared, own: Own) -> "Element":
        return cls(shared.pose(own).prepared, shared.scorer_of(own), shared.spectrum)

    def at(self, strength: Array) -> Problem:
        return self.prepared.problem.replace(strength=strength)


class Solved(NamedTuple):
    """A solution at a strength, as a start, and its held-out predictions.

    Attributes
    ----------
    usable, accurate
        Whether it can guide a search, and whether it can be its result.
    refitted, error
        What a check has done, and the bound on the relative error that it has left. Before one, that is 0.
    """

    strength: Array
    start: Start
    rows: Rows
    usable: Array
    accurate: Array
    refitted: Array
    error: Array


def begin(element: Element) -> tuple[Array, Start]:
    """Its `rough_landmarks`, and a cold start."""
    problem = element.prepared.problem
    return rough_landmarks(problem), from_scratch(problem)._replace(factor=None)


def visit(element: Element, strength: Array, start: Start) -> tuple[Array, Solved]:
    """The `scores` at a strength, and its solution. There is no fallback, for which a whole batch would wait."""
    problem, fraction = element.at(strength), element.scorer.fraction

    def read(local: LocalModel) -> tuple[Rows, Array]:
        rows = leave_out(local, fraction)
        return rows, is_accurate(local, rows, fraction)

    if element.spectrum is not None:
        path = spectral.evaluate(problem, spectral.for_labels(element.spectrum, problem), strength[None])
        rows, usable = take(from_path_solutions(path._replace(error=path.error / ROUGH), fraction), 0)
        start, accurate = Start(path.theta[0], xp.array(False)), path.error[0] < 1
    else:
        start = warm_start(problem, start.theta) if problem.regular and not on_host() else start
        found = solve(problem, read, start, Options(fast=problem.regular))
        start, (rows, accurate), usable = (
            found.as_start()._replace(factor=None),
            found.reading,
            found.status == Status.OK,
        )
    space, unchecked = element.prepared.space, xp.zeros(len(rows.fitted), bool)
    usable &= space is None or space.accurate
    return scores(element, rows, usable), Solved(
        strength, start, rows, usable, usable & accurate, unchecked, xp.zeros(())
    )


def scores(element: Element, rows: Rows, usable: Array) -> Array:
    """The fields of a `Point` from its cost to its degrees of freedom. NaN unless they are ``usable``."""
    problem, scorer = element.prepared.problem, element.scorer
    floor = rows.predictions if is_exact(problem) else shortened(problem, rows, scorer.fraction)
    predictions = xp.stack([rows.predictions, floor, rows.fitted])
    by_metric = scorer.risks(predictions)
    loss, _, training_loss = by_metric if scorer.metric is None else scorer.by_default().risks(predictions)
    cost, least, training_cost = orientation(scorer.metric) * by_metric
    fields = [cost, loss, xp.minimum(cost, least), training_cost, training_loss, total(rows.leverage)]
    return xp.where(usable, xp.stack(fields), np.nan)


def refits_of(element: Element, strength: Array, start: Start) -> Refits:
    """Without single rows, from the solution ``start``."""
    problem = element.at(strength)
    if not isinstance(problem.form, Nonsmooth):
        start = start._replace(
            factor=opaque(factorize, problem, start.theta, problem.terms(problem.predict(start.theta)).d)
        )
    return Refits(problem, start, single_rows(problem.design.rows), element.scorer.fraction)


def finish(
    element: Element, strength: Array, start: Start, held: tuple[Rows, Array, Array], detail: Detail, checked: bool
) -> Risk:
    """From the ``rows``, ``refitted`` and ``error`` of `Solved`. Unless it was ``checked``, its error is estimated."""
    (prepared, scorer, _), problem, (rows, refitted, error) = element, element.at(strength), held
    solution = Solution(start.theta, xp.array(Status.OK, np.int32), None, None, start.multipliers)
    if not (checked or is_exact(problem)):
        error = revisit(problem, solution, lambda local: error_at(local, problem, rows, scorer))
    covariance = None
    if detail and not scorer.pooled:
        covariance = revisit(problem, solution, lambda local: covariance_at(local, rows, scorer, detail))
    found = HeldOut(
        rows.predictions,
        rows.fitted,
        rows.leverage,
        refitted,
        error=error,
        covariance=covariance,
        curvature=mean_curvature(problem, rows.fitted),
        scale=likelihood_scale(problem, scorer, rows.predictions),
    )
    fit = fit_at(prepared, (solution.theta, solution.status, strength))
    return replaced(as_risk(scorer, fit, found, detail), _link=None)

"""Leave-one-out for a `HessianFree` problem: the steps of `cavity`, corrected by `thin_folds`."""

import functools
from typing import Self

import numpy as np

from .._backend.arrays import Array, Numeric, stop_gradient, xp
from .._backend.choice import on_host
from .._backend.compilation import fetch, program
from .._backend.control import opaque
from .._backend.tree import Tree
from .._data.rows import on_rows
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Inputs
from .._inputs.sets import Sets, single_rows
from .._solvers.fit import Fit
from .._solvers.optimum import solve_from
from .._solvers.prepared import prepare
from .._solvers.problem import Weighting
from .._solvers.smooth.hessian_free import HessianFree
from .._solvers.smooth.truncated_newton import IterativeFactor, at_once, solve_each
from .cavity import Cavity, cavity_of, probed_covariance
from .covariance import CovarianceTerms, Detail
from .rescaling import Rescaling
from .result import HeldOut, as_risk, completed
from .risk import Risk
from .rows import Rows
from .scoring import Scorer
from .thin_folds import Estimate, Steps, ThinFolds, dealt, metrics_of, sizes_of, thickness_for
from .variance import variance_components

ALO_TOLERANCE = 0.04
"""The relative error to which `alo` refits."""
_FOR_STEPS = 0.01
"""Folds are as thin as for this tolerance if the metric has steps, which the rows of a fold push each other across."""
_ACCURACY = 0.06
"""A refit stops after a step that is this share of its whole move. The remainder lowers the risk by about 0.1%."""


class HessianFreeLoo(Tree):
    """A `ready` problem, its solution and the steps from there."""

    problem: HessianFree
    theta: Array
    converged: Array
    cavity: Cavity
    steps: Steps
    scorer: Scorer
    sets: Sets

    @classmethod
    def of(cls, problem: HessianFree, theta: Array, status: Array, scorer: Scorer) -> Self:
        cavity, sets = cavity_of(problem, theta, scorer.fraction), scorer.groups or single_rows(len(scorer.y))
        rows = cavity.rows._replace(leverage=fetch(cavity.rows.leverage))
        null = xp.broadcast_to(problem.offset, rows.fitted.shape) if problem.loss.arbitrary_level else None
        penalty = problem.loss.metric_scale * problem.strength * problem.form.value(theta)
        steps = Steps.of(rows, scorer, fetch(cavity.unusual), penalty, null)
        return cls(problem, theta, status == Status.OK, cavity, steps, scorer, sets)

    def covariance(self, predictions: Array) -> CovarianceTerms:
        return probed_covariance(*stop_gradient((self.problem, self.theta, self.cavity, predictions, self.scorer)))

    def sizes(self) -> Array:
        return sizes_of(self.steps, self.scorer, self.sets)

    def folds(self, sizes: Array, thickness: Numeric, seed: tuple[int, ...], exact: bool = False) -> ThinFolds:
        problem, scorer = self.problem, self.scorer
        deal = dealt(sizes, thickness, scorer, self.sets, problem.outputs if problem.loss.categorical else None, seed)
        refit = functools.partial(_refit, problem, self.theta, scorer, 0.0 if exact else _ACCURACY)
        return ThinFolds(self.steps, scorer, self.sets, deal, refit, at_once(problem))

    def folds_for(self, tolerance: float, seed: tuple[int, ...]) -> ThinFolds:
        thickness = thickness_for(tolerance, self.steps, self.scorer, self.sets)
        if self.scorer.metric is not None and tolerance > _FOR_STEPS:
            has_slope = self.scorer.terms(self.steps.rows.predictions)[1].any()
            thickness = xp.where(has_slope, thickness, thickness_for(_FOR_STEPS, self.steps, self.scorer, self.sets))
        return self.folds(self.sizes(), thickness, seed, exact=tolerance < _ACCURACY / 10)

    def within(self, tolerance: float, seed: tuple[int, ...]) -> Estimate:
        def refitted(own: HessianFreeLoo) -> Estimate:
            return own.folds_for(tolerance, seed).until(lambda last: ~own.converged | (last.error <= tolerance))

        return opaque(refitted, self)

    def risk(self, estimate: Estimate, fit: Fit, detail: Detail) -> Risk:
        scorer = self.scorer
        # A derivative needs the metric anew, and so does a row of no weight.
        is_known = on_host() and not scorer.pooled and scorer.tested.all()
        pointwise = estimate.values[-1] / scorer.tested if is_known else None
        risk, predictions = _as_risk(scorer, fit, self.steps.rows, estimate, pointwise)
        risk = fetch(risk)
        scatter = xp.where(risk.status == Status.OK, estimate.scatter, np.nan)
        risk = replaced(risk, monte_carlo_error=None if scorer.pooled else scatter, fit=fit)
        if detail and not scorer.pooled:
            covariance = self.covariance(predictions)
            values = scorer.tested * xp.where(scorer.tested > 0, risk.pointwise, 0)
            risk = replaced(risk, _variance=variance_components(scorer, risk.predictions, covariance, values))
        return completed(risk, scorer.metric)


def hessian_free_risk(
    inputs: Inputs, frequency: bool, groups: Sets | None, detail: Detail, tolerance: float | None, seed: tuple[int, ...]
) -> Risk:
    """For a model that `is_hessian_free`: leave-one-out within a tolerance or, if that is None, as `alo` gives it."""
    (model, data, metric), prepared = inputs, prepare(inputs.model, inputs.data)
    solution, problem = solve_from(prepared.problem, prepared.start), prepared.problem
    assert isinstance(solution.factor, IterativeFactor) and isinstance(problem, HessianFree)
    fit, scorer = prepared.fit(solution), Scorer(metric, problem.loss, data.y, data.weights, frequency, groups)
    # Only the preconditioner's arrays are constants, so that derivatives pass through all else.
    held = solution.factor.problem if on_host() else problem.replace(axes=solution.factor.problem.axes)
    loo = HessianFreeLoo.of(held, solution.theta, solution.status, scorer)
    estimate = loo.within(ALO_TOLERANCE if tolerance is None else tolerance, seed)
    if tolerance and model.standardize and fit.status == Status.OK and estimate.succeeded:
        estimate = fetch(estimate)
        loop = Rescaling(model, data, scorer, loo.sets, fit.coef, estimate.predictions(fetch(loo.steps.rows)))
        loop.until(tolerance / 2)
        estimate = estimate._replace(
            succeeded=np.array(not loop.failed),
            known=loop.predictions,
            refitted=estimate.refitted | loo.sets.to_rows(loop.refitter.done),
            values=np.stack([each.values(loop.predictions) for each in metrics_of(scorer)]),
            error=estimate.error + loop.error,
        )
    risk = loo.risk(estimate, fit, detail)
    return replaced(risk, monte_carlo_error=None) if tolerance == 0 else risk


@program
def _as_risk(scorer: Scorer, fit: Fit, rows: Rows, estimate: Estimate, pointwise: Array | None) -> tuple[Risk, Array]:
    predictions, status = estimate.predictions(rows), estimate.status
    held = HeldOut(
        predictions, rows.fitted, rows.leverage, estimate.refitted, status, estimate.error, pointwise=pointwise
    )
    return as_risk(scorer, fit, held, Detail.NONE), predictions


def _refit(
    problem: HessianFree, theta: Array, scorer: Scorer, accuracy: float, absent: Array, own: Array, known: Array
) -> tuple[Array, Array]:
    weights = scorer.weights * (1 - absent * scorer.fraction)
    strengths = xp.full(len(weights), problem.strength)
    found = solve_each(problem, Weighting(weights, weights == 0, strengths), theta, accuracy)
    return _merged(known, found.z, own, found.converged), xp.all(found.converged)


@program
def _merged(known: Array, z: Array, own: Array, converged: Array) -> Array:
    """With each fold's predictions on its ``own`` rows, or NaN if its refit failed."""
    fold, rows = xp.argmax(own, axis=0), xp.arange(own.shape[1])
    return on_rows(xp.any(own, axis=0), on_rows(converged[fold], z[0] if len(z) == 1 else z[fold, rows], np.nan), known)

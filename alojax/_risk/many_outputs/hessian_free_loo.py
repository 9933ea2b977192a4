"""Leave-one-out for a `HessianFree` problem: the steps of `cavity`, corrected by `thin_folds`."""

import functools
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np

from ..._backend.arrays import Array, put, stop_gradient, where_true, xp
from ..._backend.choice import on_host
from ..._backend.compilation import fetch, program
from ..._backend.control import opaque, scan
from ..._backend.derivatives import implicit
from ..._backend.tree import Tree
from ..._data.rows import on_rows
from ..._data.status import Status
from ..._data.stored import replaced
from ..._inputs.checks import Inputs
from ..._inputs.sets import Sets, single_rows
from ..._solvers.fit import Fit
from ..._solvers.optimum import solve_from
from ..._solvers.prepared import prepare
from ..._solvers.smooth.hessian_free import HessianFree
from ..._solvers.smooth.truncated_newton import (
    IterativeFactor,
    active_in,
    at_once,
    inverse_times,
    optimality,
    refit_each,
)
from ..covariance import CovarianceTerms, Detail
from ..refits.priority_sample import Line, metrics_of
from ..refits.rescaling import Rescaling
from ..results.result import HeldOut, as_risk, completed
from ..results.risk import Risk
from ..results.variance import variance_components
from ..scoring import Rows, Scorer
from .cavity import Cavity, cavity_of, probed_covariance
from .fold_plan import FoldPlan, Interference, random_plan, random_rounds, rounds_by_overlap
from .thin_folds import Estimate, Loses, Steps, ThinFolds

ALO_TOLERANCE = 0.04
"""The relative error to which `alo` refits."""
_EXACT, _ROUGHEST, _FINEST = 0.003, 0.06, 0.001
"""For a tolerance below the first, refits are exact. Otherwise their residual shrinks to between the other two."""
_OPEN_FOLDS = 12
"""How many folds make a round."""
_SINGLE_ROWS, _MOST_SINGLE = (100, 300), 16
"""A single round predicts between so many rows, the more if folds are cheap, in at most so many folds."""
_FEWEST_TRACED, _MOST_TRACED, _TRACED_WORK = 8, 48, 40_000
"""A traced call refits ``_TRACED_WORK / sets`` folds, within these limits. Fewer sets need thinner folds."""
_TRACED_TOLERANCE, _SLOPE_FORCING = 0.01, 1e-3
"""A traced call's refits are as accurate as for this tolerance, since their derivatives assume an optimum."""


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
        return self.steps.sizes(self.scorer, self.sets)

    def folds(self, tolerance: float) -> ThinFolds:
        """With refits whose inaccuracy changes the risk by at most about a fifth of the tolerance."""
        # The closer the fit is to its rows, the more a held-out prediction depends on the end of the refit.
        slack = xp.maximum(3.5 * xp.sqrt(1 - stop_gradient(self.steps.optimism(self.scorer))), 0.1)
        accuracy = slack * (tolerance if on_host() else _TRACED_TOLERANCE)
        roughest = 1 / xp.clip(stop_gradient(self.steps.fragility(tolerance, self.sets)), 1 / _ROUGHEST, 1 / _FINEST)
        refit = functools.partial(_refit, self, None if tolerance < _EXACT else xp.minimum(accuracy, roughest))
        return ThinFolds(self.steps, self.scorer, self.sets, refit, tolerance)

    def rounds(self, tolerance: float, seed: tuple[int, ...], single: bool = False) -> Iterator[FoldPlan]:
        """On the host: ever larger plans. If a ``single`` one will be used, it has the folds for `_SINGLE_ROWS`."""
        errors, allowed = self._sharing(tolerance)
        plan, batch = self._random_plan(errors.thickness_for(allowed), seed), at_once(self.problem)
        width = min(batch, _OPEN_FOLDS)
        if single:
            least, most = (plan.folds_for(rows, self.sets) for rows in _SINGLE_ROWS)
            width = min(max(batch // 2, least), most, _MOST_SINGLE)
        if tolerance and self.problem.loss.softmax and self.sets.single and errors.is_noise_limited(allowed):
            slopes = fetch(Line(self.scorer.by_default(), *self.steps.rows[:2]).slopes())
            return rounds_by_overlap(
                plan, slopes, self.scorer, errors, float(allowed), width if single else _OPEN_FOLDS
            )
        return random_rounds(plan, self.sets, width)

    def within(self, tolerance: float, seed: tuple[int, ...], loses: Loses | None = None) -> Estimate:
        """Under a transformation the number of folds is fixed, and the estimate's error may exceed the tolerance."""
        if on_host():
            return self.folds(tolerance).within(
                self.rounds(tolerance, seed) if self.converged else (), tolerance, loses
            )
        count = min(int(np.clip(_TRACED_WORK // self.sets.count, _FEWEST_TRACED, _MOST_TRACED)), self.sets.count)
        constant, folds = stop_gradient(self), self.folds(tolerance)
        errors, allowed = constant._sharing(tolerance)
        plan = constant._random_plan(xp.minimum(errors.thickness_for(allowed), 1 / count), seed)
        return folds.advance(folds.start(), plan._replace(end=count))

    def _sharing(self, tolerance: float) -> tuple[Interference, Array]:
        """What sharing folds costs, and how much of the tolerance it may take."""
        steps, scorer = self.steps, self.scorer
        return steps.interference(tolerance, scorer, self.sets), steps.allowed_for_sharing(tolerance, scorer, self.sets)

    def _random_plan(self, thickness: Array, seed: tuple[int, ...]) -> FoldPlan:
        classes = self.problem.outputs if self.problem.loss.categorical else None
        return random_plan(self.sizes(), thickness, self.scorer, self.sets, classes, seed)

    def risk(self, estimate: Estimate, fit: Fit, detail: Detail) -> Risk:
        scorer = self.scorer
        # A derivative needs the metric anew, and so does a row of no weight.
        is_known = on_host() and not scorer.pooled and scorer.tested.all()
        pointwise = estimate.values[-1] / scorer.tested if is_known else None
        risk = _as_risk(scorer, fit, self.steps.rows, estimate._replace(folds=0), pointwise)
        risk, predictions = fetch(risk), risk.predictions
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
def _as_risk(scorer: Scorer, fit: Fit, rows: Rows, estimate: Estimate, pointwise: Array | None) -> Risk:
    predictions, status = estimate.predictions(rows), estimate.status
    held = HeldOut(
        predictions, rows.fitted, rows.leverage, estimate.refitted, status, estimate.error, pointwise=pointwise
    )
    return as_risk(scorer, fit, held, Detail.NONE)


def _refit(loo: HessianFreeLoo, accuracy: Array | None, absent: Array, own: Array, known: Array) -> tuple[Array, Array]:
    """A `RefitFolds`, once the first two arguments are bound."""
    problem, scorer = loo.problem, loo.scorer

    def of_batch(known: Array, masks: tuple[Array, Array]) -> tuple[Array, Array]:
        weights = scorer.weights * (1 - masks[0] * scorer.fraction)
        found = opaque(refit_each, problem, weights, loo.theta, loo.steps.rows.fitted, accuracy)
        parts = (found.z,) if found.shift is None else (found.z, found.shift)
        if not on_host():
            fewer = problem.replace(weights=weights[0])
            parts = (jax.checkpoint(_differentiable_predictions)(fewer, found.theta[0])[None],)
        return _merged(known, parts, masks[1], found.converged), xp.all(found.converged)

    if not on_host():
        known, succeeded = scan(of_batch, known, (absent[:, None], own[:, None]))
        return known, xp.all(succeeded)
    for batch in np.array_split(np.arange(len(own)), -(-len(own) // at_once(problem))):
        known, succeeded = of_batch(known, (absent[batch], own[batch]))
        if not succeeded:
            break
    return known, succeeded


def _differentiable_predictions(problem: HessianFree, theta: Array) -> Array:
    """Those of a refit's solution, which follows the problem by the implicit function theorem."""
    constant = stop_gradient(problem)
    stationarity = functools.partial(optimality, problem, active_in(constant, theta), xp.sign(theta))
    solve = functools.partial(inverse_times, constant, theta, forcing=_SLOPE_FORCING)
    return problem.predict(implicit(stationarity, theta, solve))


@program
def _merged(known: Array, parts: tuple[Array, ...], own: Array, converged: Array) -> Array:
    """With each fold's predictions, the sum of the ``parts``, on its ``own`` rows, or NaN if its refit failed."""
    rows = where_true(is_own := xp.any(own, axis=0))
    fold, index = xp.argmax(own[:, rows], axis=0), xp.arange(own.shape[1])[rows]
    z = functools.reduce(xp.add, (part[0, rows] if len(part) == 1 else part[fold, index] for part in parts))
    return put(known, rows, on_rows(is_own[rows], on_rows(converged[fold], z, np.nan), known[rows]))

"""The risk of a `Model` from refits without each of some sets of rows."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from .._backend.arrays import Array, xp
from .._backend.choice import on_host
from .._backend.compilation import compiled
from .._backend.control import accumulate
from .._backend.memory import batch_size_for_fits
from .._backend.precision import as_floats
from .._data.rows import on_rows, row_sums
from .._data.status import Status
from .._inputs.checks import Data, Inputs
from .._inputs.sets import Sets
from .._inputs.sizes import is_hessian_free, is_worth_factoring
from .._linalg.matrix_free import Probing
from .._model.metric import bound
from .._model.model import Model, loss_of, refits_share_scales
from .._risk.blocks import leave_sets_out
from .._risk.covariance import (
    CovarianceTerms,
    Detail,
    across_folds,
    at_full_fit,
    effect_on_risk,
    pair_term,
    panel_of,
    within_fold,
)
from .._risk.leave_out import from_specialized, is_exact, leave_out
from .._risk.many_outputs.hessian_free_loo import HessianFreeLoo, hessian_free_risk
from .._risk.refits.priority import likelihood_scale
from .._risk.refits.refit import Refits, Unscaled, refit_one
from .._risk.refits.refitter import Refitter, refit_all
from .._risk.refits.repair import Repair
from .._risk.refits.rescaling import Rescaling
from .._risk.results.result import HeldOut, as_risk
from .._risk.results.risk import Risk
from .._risk.scoring import Rows, Scorer
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, examine, from_scratch, revisit, solve_from
from .._solvers.options import FAST, tolerated_error, uses_float32
from .._solvers.prepared import Prepared, prepare
from .._solvers.smooth.truncated_newton import IterativeFactor
from .._solvers.specialized import specialized_for
from .plan import Plan


class _FullFit(NamedTuple):
    """The fit on all rows. ``solution.reading`` holds ALO's predictions, or NaN if the refits have no use for them."""

    prepared: Prepared
    solution: Solution[Rows]
    scorer: Scorer

    def refits(self, sets: Sets) -> Refits:
        return Refits(self.prepared.problem, self.solution.as_start(), sets, self.scorer.fraction)

    def coef(self) -> Array:
        return self.prepared.fit(self.solution, differentiable=False, ties=False).coef


def refitted_risk(model: Model, data: Data, plan: Plan, tolerance: float = 0.0) -> Risk:
    """The risk by refits without each of the plan's sets.

    With a ``tolerance``, it starts from ALO and refits only until it is within that relative error. That cannot be
    traced.
    """
    rows, columns = data.X.shape
    tall = (rows >= 8 * columns and rows * columns**2 > 1e8) or not is_worth_factoring(rows, columns, data.X.size)
    plan = plan._replace(tall=tall, vector=data.offset.ndim == 2 or loss_of(model).couples_rows)
    if plan.needs_fold_hessians:
        return _with_fold_hessians(model, data, plan)
    if (refits_share_scales(model) if on_host() else model.standardize) and not tolerance:
        return _at_own_scales(model, data, plan)
    if on_host() and not plan.folds and is_hessian_free(model, data.X.shape, data.outputs):
        inputs = Inputs(model, data, None if plan.metric is None else bound(plan.metric, loss_of(model).link))
        return hessian_free_risk(inputs, plan.frequency, plan.groups, plan.detail, tolerance, Probing().seed)
    base = _fit_all(model, data, plan)
    if not on_host():
        if tolerance:
            raise ValueError("loo adapts as it goes if tol is above 0, so it cannot run under jit, vmap or grad.")
        return _traced(base, plan)

    refits, found = base.refits(plan.sets), base.solution.reading
    refitter, labels = Refitter(refits, found.predictions), np.asarray(plan.sets.labels)
    error = 0.0
    if base.solution.status != Status.OK:
        pass  # The result is NaN, with the fit's status.
    elif refits.closed_form:  # ALO is exact, so only the sets for which it gave NaN are refitted.
        refitter.refit(np.setdiff1d(labels[np.isnan(row_sums(found.predictions))], plan.sets.count))
    elif tolerance:
        (repair := Repair(refitter, base.scorer, found)).until(tolerance)
        error = 0.0 if repair.failed else repair.error
    else:
        # A batch takes as long as its slowest refit, so sets whose ALO steps are of similar length go together.
        moves = np.bincount(labels, row_sums(xp.abs(found.predictions - found.fitted)), plan.sets.count + 1)
        refitter.refit(np.argsort(moves[:-1], kind="stable"))
    done = refitter.done if tolerance else np.ones_like(refitter.done)
    predictions, statuses = refitter.predictions, refitter.statuses
    if refits_share_scales(model) and base.solution.status == Status.OK and not statuses.any():
        (rescaling := Rescaling(model, data, base.scorer, plan.sets, base.coef(), predictions)).until(tolerance / 2)
        predictions, statuses, done = rescaling.predictions, rescaling.refitter.statuses, done | rescaling.refitter.done
        error += 0.0 if statuses.any() else rescaling.error
    scale = likelihood_scale(base.prepared.problem, base.scorer, predictions) if error else None
    return _finish(base, plan, predictions, statuses, done, error=as_floats(error), scale=scale)


@compiled
def _fit_all(model: Model, data: Data, plan: Plan) -> _FullFit:
    """The fit on all rows, by the quickest solver that succeeds."""
    prepared, sets = prepare(model, data), plan.sets
    problem = prepared.problem
    scorer = Scorer(plan.metric, problem.loss, data.y, data.weights, plan.frequency, plan.groups, sets)
    closed_form = is_exact(problem) and sets.plain and not plan.needs_fold_hessians

    def read(local: LocalModel) -> Rows:
        if sets.single and not problem.hessian_free:
            return leave_out(local, scorer.fraction)
        if (closed_form or not plan.folds) and local.factor.is_explicit:
            return leave_sets_out(local, sets, tolerated_error())
        fitted = problem.joined(local.z, local.d)
        return Rows(fitted, xp.full_like(fitted, np.nan), xp.full(len(fitted), np.nan))

    specialized = specialized_for(problem) if prepared.start is None or problem.loss.kinked else None
    if specialized and (found := specialized(problem, from_scratch(problem))):
        rows = from_specialized(found, scorer.fraction) if sets.single else None
        solution = examine(problem, found.solution, read) if rows is None else found.solution._replace(reading=rows)
        if solution.status == Status.OK:
            return _FullFit(prepared, solution, scorer)
    # A float32 factor is enough for folds, which use it only as a preconditioner and for the standard error.
    if plan.folds and not is_exact(problem) and uses_float32(problem, FAST):
        solution = solve_from(problem, prepared.start, read, FAST)
        if solution.status == Status.OK:
            return _FullFit(prepared, solution, scorer)
    return _FullFit(prepared, solve_from(problem, prepared.start, read), scorer)


@compiled
def _traced(base: _FullFit, plan: Plan) -> Risk:
    """The exact risk under a transformation."""
    refits, solution = base.refits(plan.sets), base.solution
    known = solution.reading.predictions if refits.closed_form else xp.full_like(solution.reading.fitted, np.nan)
    return _finish(base, plan, *refit_all(refits, known, solution.status), xp.ones(plan.sets.count, bool))


@compiled
def _at_own_scales(model: Model, data: Data, plan: Plan) -> Risk:
    """The exact risk of a standardized model. Each refit scales the columns anew, so they share no work."""
    base, sets = _fit_all(model, data, plan), plan.sets
    refits, problem = _refits_of(model, data, base, sets), base.prepared.problem

    def one(index: Array) -> tuple[Array, Array]:
        found = refit_one(refits, index)
        return on_rows(sets.labels == index, found.z), found.status

    batch = batch_size_for_fits(sets.count, *data.X.shape)
    predictions, statuses = accumulate(one, problem.padded(xp.zeros_like(problem.offset)), sets.count, batch)
    return _finish(base, plan, predictions, statuses, xp.ones(sets.count, bool))


def _refits_of(model: Model, data: Data, base: _FullFit, sets: Sets) -> Refits:
    """The refits without each set. Those of a standardized model each scale the columns by their own rows."""
    refits = base.refits(sets)
    return refits.replace(unscaled=Unscaled(model, data, base.coef())) if model.standardize else refits


def _finish(
    base: _FullFit,
    plan: Plan,
    predictions: Array,
    statuses: Array,
    done: Array,
    terms: CovarianceTerms | None = None,
    error: ArrayLike = 0.0,
    scale: Array | None = None,
) -> Risk:
    """The `Risk` of held-out ``predictions``.

    ``statuses`` and ``done`` have an entry per set, and say how its refit ended and whether it had one. The covariance
    ``terms`` come from the full fit's Hessian unless they are given. ``error`` and ``scale`` are as in `HeldOut`.
    """
    (prepared, solution, scorer), sets = base, plan.sets
    predictions, problem = on_rows(sets.labels < sets.count, predictions, np.nan), prepared.problem
    fitted, _, leverage, _ = solution.reading

    def read(local: LocalModel) -> CovarianceTerms | None:
        if scorer.groups is not None and not local.factor.is_explicit:
            return None  # A group's term would take a solve for each of its rows.
        return at_full_fit(local, predictions, scorer, scorer.sensitivity(fitted, predictions), plan.detail)

    if terms is None and plan.detail and not scorer.pooled:
        if isinstance(solution.factor, IterativeFactor):
            terms = HessianFreeLoo.of(solution.factor.problem, solution.theta, solution.status, scorer).covariance(
                predictions
            )
        else:
            terms = revisit(problem, solution, read)
    if terms is not None and plan.few_folds and not plan.needs_fold_hessians:
        # With k folds each Dᵢⱼ grows by k/(k−1), and (k−1)/k of the pairs lie in different folds.
        gain = sets.count / (sets.count - 1)
        terms = terms._replace(pair=terms.pair * gain, pairs=None if terms.pairs is None else terms.pairs * gain**0.5)
    failures = xp.where(sets.sum(scorer.tested) > 0, statuses, np.int32(Status.OK))
    held = HeldOut(
        predictions,
        fitted,
        None if plan.folds or problem.hessian_free else leverage,
        sets.to_rows(done),
        failures[xp.argmax(failures != Status.OK)],
        error,
        covariance=terms,
        sets=sets,
        curvature=problem.mean_curvature(problem.terms(problem.linear(fitted)).d),
        scale=scale,
    )
    return as_risk(scorer, prepared.fit(solution), held, plan.detail)


@compiled
def _with_fold_hessians(model: Model, data: Data, plan: Plan) -> Risk:
    """The exact risk of a few folds or a test set, with the terms of its standard error from each fold's Hessian.

    `covariance.py` defines those terms: the pair term's ``D``, and ``φ``, which is ``through`` here.
    """
    base, sets = _fit_all(model, data, plan), plan.sets
    refits, scorer, fitted = _refits_of(model, data, base, sets), base.scorer, base.solution.reading.fitted
    panel = panel_of(sets) if plan.pair_term_by_folds else None

    def one(index: Array) -> tuple[tuple[Array, ...], tuple[Array, Array | None]]:
        own = sets.labels == index

        def read(local: LocalModel) -> tuple[Array, Array | None]:
            moves = None if panel is None else within_fold(local, panel, index, scorer.fraction)
            if sets.complete:
                return xp.zeros_like(scorer.weights), moves
            return effect_on_risk(local, on_rows(own, scorer.terms(local.problem.joined(local.z, local.d))[1])), moves

        z, status, (through, moves), _ = refit_one(refits, index, read)
        return (on_rows(own, z), through, refits.without(index).weights), (status, moves)

    zeros = (xp.zeros_like(fitted), xp.zeros_like(scorer.weights), xp.zeros_like(scorer.weights))
    batch = batch_size_for_fits(sets.count, refits.problem.design.rows, refits.problem.design.size)
    (predictions, through, trained), (statuses, moves) = accumulate(one, zeros, sets.count, batch)
    sensitivity = scorer.sensitivity(fitted, predictions)
    if sets.complete:
        trained = scorer.weights
        through = revisit(refits.problem, base.solution, lambda local: effect_on_risk(local, sensitivity.fitted_slopes))
    pairs = xp.zeros((1, 1)) if moves is None else across_folds(moves, sets, scorer, sensitivity.slopes)
    kept = pairs if plan.detail == Detail.PAIRS else None
    terms = CovarianceTerms(through, trained, pair_term(pairs), kept, sensitivity.stepped)
    return _finish(base, plan, predictions, statuses, xp.ones(sets.count, bool), terms)

"""The risk of a `Model` from refits without each of some sets of rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._batch import accumulate, is_traced, lanes_for_fits
from .._inputs import Data
from .._model import Model
from .._precision import compiled
from .._sets import on_rows, row_sums
from .._solve.optimum import Optimum, revisit
from .._status import Status
from .coupling import Coupling, Detail, across_folds, at_full_fit, effect_on_risk, panel_of, within_fold
from .full_fit import FullFit, Plan, fit_all, fit_lean
from .host import Inspection, can_inspect
from .leave_out import Rows
from .local import localize
from .outputs import variances
from .refit import Refitter, refit_all, refit_one
from .repair import repair
from .result import HeldOut, Risk, as_risk


def refitted_risk(model: Model, data: Data, plan: Plan, tolerance: float = 0.0) -> Risk:
    """Exact or, from the host only, within a relative ``tolerance``."""
    rows, columns = data.X.shape
    plan = plan._replace(tall=rows >= 8 * columns and rows * columns**2 > 1e8, vector=data.offset.ndim == 2)
    if plan.reads_folds:
        return _with_fold_hessians(model, data, plan)
    lean = fit_lean(model, data, plan)
    base = lean or fit_all(model, data, plan)
    if is_traced(base):
        if tolerance:
            raise ValueError("loo adapts as it goes if tol is above 0, so it cannot run under jit, vmap or grad.")
        return _traced(base, plan)

    refits, found = base.refits(plan.sets), base.solution.reading
    refitter, labels = Refitter(refits, found.predictions), np.asarray(plan.sets.labels)
    if base.solution.status != Status.OK:
        pass
    elif refits.closed_form:
        refitter.refit(np.setdiff1d(labels[np.isnan(row_sums(found.predictions))], plan.sets.count))
    elif tolerance:
        repair(refitter, base.scorer, plan.sets, found.fitted, tolerance, found.leverage)
    else:
        # Rows that move alike take alike many steps, and the slowest of a batch sets its pace.
        moves = np.bincount(labels, row_sums(abs(np.subtract(found.predictions, found.fitted))), plan.sets.count + 1)
        refitter.refit(np.argsort(moves[:-1], kind="stable"))
    done = refitter.done if tolerance else np.ones_like(refitter.done)
    coupling = None
    on_host = lean and refits.problem.regular and can_inspect(refits.problem, refits.theta)
    if on_host and plan.detail == Detail.TOTALS and not base.scorer.pooled:
        found = found._replace(predictions=refitter.predictions)
        inspection = Inspection(refits.problem, base.scorer, refits.theta, found, lambda: refits.root)
        coupling = inspection.coupling(plan.detail)
    return _finish(base, plan, refitter.predictions, refitter.statuses, done, coupling)


@compiled
def _traced(base: FullFit, plan: Plan) -> Risk:
    refits, solution = base.refits(plan.sets), base.solution
    known = solution.reading.predictions if refits.closed_form else jnp.full_like(solution.reading.fitted, jnp.nan)
    return _finish(base, plan, *refit_all(refits, known, solution.status), jnp.ones(plan.sets.count, bool))


@compiled
def _finish(
    base: FullFit, plan: Plan, predictions: Array, statuses: Array, done: Array, coupling: Coupling | None = None
) -> Risk:
    (posed, solution, scorer), sets = base, plan.sets
    predictions = on_rows(sets.labels < sets.count, predictions, jnp.nan)
    fitted, _, leverage = solution.reading

    def read(optimum: Optimum) -> Coupling:
        local = localize(optimum)
        rows = Rows(fitted, predictions, None if plan.vector else local.d * variances(local))
        return at_full_fit(local, rows, scorer, scorer.sensitivity(fitted, predictions), plan.detail)

    if coupling is None and plan.detail and not scorer.pooled:
        coupling = revisit(posed.problem, solution, read)
    if coupling is not None and plan.few_folds and not plan.reads_folds:
        # A fold's fit has a share of the rows, which raises each pair's term twice by that and thins the pairs once.
        gain = sets.count / (sets.count - 1)
        pairs = None if coupling.pairs is None else coupling.pairs * gain**0.5
        coupling = coupling._replace(pair=coupling.pair * gain, pairs=pairs)
    failures = jnp.where(sets.sum(scorer.tested) > 0, statuses, Status.OK)
    held = HeldOut(
        predictions,
        fitted,
        None if plan.folds else leverage,
        sets.to_rows(done),
        failures[jnp.argmax(failures != Status.OK)],
        coupling=coupling,
        sets=sets,
        curvature=posed.problem.mean_curvature(fitted),
    )
    return as_risk(scorer, posed.fit(solution), held, plan.detail)


@compiled
def _with_fold_hessians(model: Model, data: Data, plan: Plan) -> Risk:
    base, sets = fit_all(model, data, plan), plan.sets
    refits, scorer, fitted = base.refits(sets), base.scorer, base.solution.reading.fitted

    @jax.checkpoint
    def one(index: Array) -> tuple[Array, Array, Array, Array | None]:
        own = sets.labels == index

        def read(optimum: Optimum) -> tuple[Array, Array | None]:
            local = localize(optimum)
            moves = within_fold(local, panel_of(sets), index, scorer.fraction) if plan.pairs_folds else None
            if sets.complete:
                return jnp.zeros_like(scorer.weights), moves
            return effect_on_risk(local, jax.grad(lambda z: jnp.where(own, scorer.values(z), 0).sum())(local.z)), moves

        z, status, (through, moves) = refit_one(refits, index, read)
        return on_rows(own, z), through, status, moves

    def terms(index: Array) -> tuple[tuple[Array, ...], tuple[Array, Array | None]]:
        z, through, status, moves = one(index)
        return (z, through, refits.without(index).weights), (status, moves)

    zeros: tuple[Array, ...] = (jnp.zeros_like(fitted), *(jnp.zeros_like(scorer.weights),) * 2)
    lanes = lanes_for_fits(sets.count, *refits.problem.design.shape)
    (predictions, through, trained), (statuses, moves) = accumulate(terms, zeros, sets.count, lanes)
    sensitivity = scorer.sensitivity(fitted, predictions)
    if sets.complete:
        trained = scorer.weights
        through = revisit(
            refits.problem, base.solution, lambda optimum: effect_on_risk(localize(optimum), sensitivity.fitted_slopes)
        )
    pairs = jnp.zeros((1, 1)) if moves is None else across_folds(moves, sets, scorer, sensitivity.slopes)
    kept = pairs if plan.detail == Detail.PAIRS else None
    coupling = Coupling(through, trained, jnp.sum(pairs * pairs.T), kept, sensitivity.stepped)
    return _finish(base, plan, predictions, statuses, jnp.ones(sets.count, bool), coupling)

"""The risk of a `Model` from refits without each of some sets of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import is_traced
from .._inputs import Data
from .._model import Model
from .._precision import compiled
from .._sets import Sets
from .._solve.optimum import Optimum, Solution, revisit, solve
from .._solve.posed import Posed, prepare
from .._solve.stops import tolerated_error
from .._status import Status
from .blocks import leave_sets_out
from .check import is_exact
from .coupling import Coupling, Detail, across_folds, at_full_fit, effect_on_risk, panel_of, within_fold
from .leave_out import Rows, leave_out
from .local import localize
from .refit import Refits, Refitter, refit_all, refit_one
from .repair import repair
from .result import HeldOut, Risk, as_risk
from .scoring import Scorer

_FEW_FOLDS = 32
"""Up to this many folds, the pair term comes from each fold's own Hessian. With more, the full fit's is as good."""


class Plan(NamedTuple):
    """What to compute. Without ``folds``, single rows or the groups leave one at a time."""

    metric: Any
    frequency: bool
    groups: Sets | None
    sets: Sets
    folds: bool
    detail: Detail

    @property
    def reads_folds(self) -> bool:
        """Whether the standard error needs each fold's Hessian."""
        pooled = getattr(self.metric, "pooled", False)
        return bool(self.detail) and self.folds and not pooled and (self.pairs_folds or not self.sets.complete)

    @property
    def pairs_folds(self) -> bool:
        return self.folds and self.groups is None and 1 < self.sets.count <= _FEW_FOLDS


class _Base(NamedTuple):
    """The fit on all rows. Its reading has the Newton step's predictions, or NaN where they would be of no use."""

    posed: Posed
    solution: Solution[Rows]
    scorer: Scorer

    def refits(self, sets: Sets) -> Refits:
        theta, factor, *_ = self.solution
        return Refits(self.posed.problem, theta, None if factor is None else factor.root, sets, self.scorer.fraction)


def refitted_risk(model: Model, data: Data, plan: Plan, tolerance: float = 0.0) -> Risk:
    """Exact or, from the host only, within a relative ``tolerance``."""
    if plan.reads_folds:
        return _with_fold_hessians(model, data, plan)
    base = _fit_all(model, data, plan)
    if is_traced(base):
        if tolerance:
            raise ValueError("loo adapts as it goes if tol is above 0, so it cannot run under jit, vmap or grad.")
        return _traced(base, plan)

    refits, rows = base.refits(plan.sets), base.solution.reading
    refitter, labels = Refitter(refits, rows.predictions), np.asarray(plan.sets.labels)
    if base.solution.status != Status.OK:
        pass
    elif refits.closed_form:
        refitter.refit(np.setdiff1d(labels[np.isnan(rows.predictions)], plan.sets.count))
    elif tolerance:
        repair(refitter, base.scorer, plan.sets, rows.fitted, tolerance)
    else:
        # Rows that move alike take alike many steps, and the slowest of a batch sets its pace.
        moves = np.bincount(labels, abs(np.asarray(rows.predictions) - np.asarray(rows.fitted)), plan.sets.count + 1)
        refitter.refit(np.argsort(moves[:-1], kind="stable"))
    done = refitter.done if tolerance else np.ones_like(refitter.done)
    return _finish(base, plan, refitter.predictions, refitter.statuses, done)


@compiled
def _fit_all(model: Model, data: Data, plan: Plan) -> _Base:
    posed, sets = prepare(model, data), plan.sets
    problem = posed.problem
    scorer = Scorer(plan.metric, problem.loss.metric, problem.y, problem.weights, plan.frequency, plan.groups, sets)

    def read(optimum: Optimum) -> Rows:
        local = localize(optimum)
        if sets.single:
            return leave_out(optimum, local, scorer.fraction)
        if not plan.folds or (is_exact(problem) and sets.plain and not plan.reads_folds):
            return leave_sets_out(optimum, local, sets, tolerated_error())
        return Rows(local.z, jnp.full_like(local.z, jnp.nan), jnp.zeros_like(local.z))

    return _Base(posed, solve(problem, read), scorer)


@compiled
def _traced(base: _Base, plan: Plan) -> Risk:
    refits, solution = base.refits(plan.sets), base.solution
    known = solution.reading.predictions if refits.closed_form else jnp.full_like(solution.reading.fitted, jnp.nan)
    return _finish(base, plan, *refit_all(refits, known, solution.status), jnp.ones(plan.sets.count, bool))


@compiled
def _finish(
    base: _Base, plan: Plan, predictions: Array, statuses: Array, done: Array, coupling: Coupling | None = None
) -> Risk:
    (posed, solution, scorer), sets = base, plan.sets
    predictions = jnp.where(sets.labels < sets.count, predictions, jnp.nan)
    fitted, _, leverage = solution.reading

    def read(optimum: Optimum) -> Coupling:
        local = localize(optimum)
        white = local.whiten(slice(None))
        rows = Rows(fitted, predictions, local.d * jnp.sum(white * local.solve(white.T).T, axis=1))
        return at_full_fit(local, rows, scorer, scorer.sensitivity(fitted, predictions), plan.detail)

    if coupling is None and plan.detail and not scorer.pooled:
        coupling = revisit(posed.problem, solution, read)
    failures = jnp.where(sets.sum(scorer.tested) > 0, statuses, Status.OK)
    held = HeldOut(
        predictions,
        fitted,
        None if plan.folds else leverage,
        sets.to_rows(done),
        failures[jnp.argmax(failures != Status.OK)],
        coupling=coupling,
        sets=sets,
        curvature=posed.problem.derivatives(fitted)[1].sum() / scorer.weights.sum(),
    )
    return as_risk(scorer, posed.fit(solution), held, plan.detail)


@compiled
def _with_fold_hessians(model: Model, data: Data, plan: Plan) -> Risk:
    base, sets = _fit_all(model, data, plan), plan.sets
    refits, scorer, fitted = base.refits(sets), base.scorer, base.solution.reading.fitted

    @jax.checkpoint
    def one(index: Array) -> tuple[Array, Array, Array, Array | None]:
        own = sets.labels == index

        def read(optimum: Optimum) -> tuple[Array, Array | None]:
            local = localize(optimum)
            moves = within_fold(local, panel_of(sets), index, scorer.fraction) if plan.pairs_folds else None
            if sets.complete:
                return jnp.zeros_like(fitted), moves
            return effect_on_risk(local, jax.grad(lambda z: jnp.where(own, scorer.values(z), 0).sum())(local.z)), moves

        z, status, (through, moves) = refit_one(refits, index, read)
        return jnp.where(own, z, 0), through, status, moves

    def add(sums: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], tuple[Array, Array | None]]:
        z, through, status, moves = one(index)
        return (sums[0] + z, sums[1] + through, sums[2] + refits.without(index).weights), (status, moves)

    zeros: tuple[Array, ...] = (jnp.zeros_like(fitted),) * 3
    (predictions, through, trained), (statuses, moves) = lax.scan(add, zeros, jnp.arange(sets.count))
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

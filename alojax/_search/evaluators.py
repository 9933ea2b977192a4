"""Ways to estimate the risks of models that differ only in their hyperparameters. `evaluator_for` picks one."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from .._abreast import Abreast, width_of
from .._batch import batches_models, lanes_for, rounded_up
from .._inputs import Data
from .._metric import runs_on_host
from .._model import Model
from .._precision import compiled
from .._problem import pose
from .._risk.alo import alo
from .._risk.coupling import Detail
from .._risk.estimators import Traceable, adapts
from .._risk.lane import alo_in_lane, lane_numbers
from .._risk.result import HeldOut, Risk, as_risk, completed
from .._risk.scoring import Scorer
from .._risk.validate import holdout, kfold, loo
from .._solve.approach import approach
from .._solve.newton import cold_start
from .._solve.optimum import Solution
from .._solve.posed import prepare
from .._status import Status
from ..penalties._base import LeastL1
from .leaves import leaves_of, with_leaves
from .review import quietly

Evaluate = Callable[[list[Model]], Any]
"""From some models to the risk, df, status and reliability of each."""


def is_ours(estimate: functools.partial[Any]) -> bool:
    return estimate.func in (alo, loo, kfold, holdout)


def evaluator_for(
    estimate: functools.partial[Any], data: Data, models: list[Model], mesh: Mesh | None
) -> tuple[Evaluate, int]:
    """What evaluates some of these models, and how many it takes at once."""

    def alone(models: list[Model]) -> Array:
        return _summary(quietly(estimate, (models[0], data.X, data.y), Detail.NONE))

    traceable = is_ours(estimate) and not adapts(estimate)
    if mesh is not None and not traceable:
        raise ValueError(
            "With a mesh, the estimator must be alo, kfold, holdout or loo with tol=0, and not one that runs from the "
            "host. Leave mesh out, or use one of those."
        )
    if mesh is None and runs_on_host(estimate.keywords.get("metric")):
        return alone, 1
    rows, columns = data.X.shape
    size = columns + 1 if models[0].kernel is None else rows
    if traceable and (mesh is not None or batches_models()):
        return _abreast(Traceable(estimate, data), models, size, mesh, alone)
    # On a CPU, refits are quickest when the host picks their shortcuts.
    if estimate.func is not alo:
        return alone, 1
    # A running chunk cannot be stopped, so costly models go in short ones.
    return _in_turn(Traceable(estimate, data), lanes_for(2**20, rows * size * (1 + min(rows, size) // 32)))


def _in_turn(estimator: Traceable, size: int) -> tuple[Evaluate, int]:
    def evaluate(models: list[Model]) -> np.ndarray:
        padded = models + models[-1:] * (size - len(models))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves) if eqx.is_array(leaves[0]) else leaves[0], *padded)
        return np.asarray(_first(estimator, stacked, np.array(len(models)), size))[: len(models)]

    return evaluate, size


@compiled
def _first(estimator: Traceable, models: Model, count: Array, size: int) -> Array:
    """(size, 4). The summaries of the first ``count`` models."""
    arrays, static = eqx.partition(models, eqx.is_array)

    def one(index: Array) -> Array:
        return _summary(estimator(eqx.combine(jax.tree.map(lambda array: array[index], arrays), static)))

    return lax.fori_loop(0, count, lambda index, found: found.at[index].set(one(index)), jnp.zeros((size, 4)))


def _abreast(
    estimator: Traceable, models: list[Model], size: int, mesh: Mesh | None, alone: Evaluate
) -> tuple[Evaluate, int]:
    """Only the leaves that vary get a lane's axis, so that whatever depends on the others is computed once."""
    flat, first = [jax.tree.leaves(model) for model in models], models[0]
    positions = [leaf.position for leaf in leaves_of(first)]
    varying = [at for at in positions if not all(np.array_equal(each[at], flat[0][at]) for each in flat)]
    offset = estimator.data.offset
    bets = batches_models() and _has_lean_solver(estimator, first)
    numbers = lane_numbers(size * offset[0].size, offset.size) * (1 if bets and first.kernel is None else 3)
    # An estimator's refits are side by side too.
    numbers *= len(estimator.data.y) if estimator.function is loo else 32 if estimator.function is kfold else 1
    wanted = rounded_up(-(-len(models) // width_of(mesh)))
    lanes = Abreast(_lean_lane if bets else _general_lane, (estimator, first), lanes_for(wanted, numbers), mesh)

    def evaluate(models: list[Model]) -> np.ndarray:
        flat = [jax.tree.leaves(model) for model in models]
        values = {at: np.stack([each[at] for each in flat]) for at in varying}
        found, trusted = jax.tree.map(
            lambda array: np.array(array)[: len(models)], lanes((values, np.arange(len(flat))))
        )
        for index in np.flatnonzero(~trusted):
            found[index] = alone([models[index]])
        return found

    return evaluate, lanes.size


def _has_lean_solver(estimator: Traceable, model: Model) -> bool:
    if estimator.function is not alo or estimator.shaping.keywords:
        return False
    problem, _ = eqx.filter_eval_shape(pose, model, estimator.data)
    return problem.regular and not isinstance(problem.form, LeastL1)


def _general_lane(shared: tuple[Traceable, Model], _: Any, lane: tuple[dict[int, Array], Array]) -> tuple[Array, Any]:
    estimator, model = shared
    return _summary(estimator(with_leaves(model, lane[0]))), True


def _lean_lane(shared: tuple[Traceable, Model], _: Any, lane: tuple[dict[int, Array], Array]) -> tuple[Array, Array]:
    estimator, model = shared
    posed, (_, y, weights, _) = prepare(with_leaves(model, lane[0]), estimator.data), estimator.data
    problem = posed.problem
    scorer = Scorer(estimator.metric, problem.loss, y, weights, bool(estimator.options.get("frequency")), None)
    theta, *_, rows, error, curvature, trusted = alo_in_lane(problem, scorer, approach(problem, cold_start(problem)))
    fit = posed.fit(Solution(theta, None, jnp.int32(Status.OK), None), differentiable=False)
    held = HeldOut(rows.predictions, rows.fitted, rows.leverage, error=error, curvature=curvature)
    return _summary(completed(as_risk(scorer, fit, held, Detail.NONE), scorer.metric)), trusted


@compiled
def _summary(risk: Risk) -> Array:
    return jnp.array([risk.value, jnp.nan if risk.df is None else risk.df, risk.status, risk.reliable], float)

"""Tune any leaves together: start from the best single strength, pick a way to search, and check where it ends."""

import functools
import math
from typing import Any

import equinox as eqx
import numpy as np

from .._batch import is_traced
from .._metric import unbound
from .._model import Model
from .._pooled import Pooled, is_traceable, takes_weights
from .._problem import pose
from .._risk.coupling import Detail
from .._risk.doubts import warn_if_unreliable
from .._risk.estimators import Traceable, adapts, checked_with
from .._status import ReliabilityWarning, warn
from ..penalties._base import Sparse
from .compass import walk
from .descent import descend
from .log import Log
from .objective import Objective
from .space import REACH, Space, as_space
from .starts import suggestions
from .strength import tune_strength
from .tuned import Tuned
from .validated import validated_step

_FEW = 4
"""So many hyperparameters can be searched by values alone."""
_ROUNDS, _STILL = 3, 0.02


def tune_jointly(
    model: Model,
    X: Any,
    y: Any,
    estimate: functools.partial[Any],
    over: Any,
    optimizer: Any,
    steps: int,
    detail: Detail,
) -> Tuned:
    given = estimate.keywords
    data = checked_with(estimate, model, X, y)
    if is_traced((model, data)):
        raise ValueError("tune adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
    space = as_space(model, over, data.X.shape[1])
    if space.names == ("penalty.strength",) and optimizer is None:
        return tune_strength(model, X, y, estimate, detail)
    _require_tunable(space, given.get("metric"))

    log, objective = Log(space, (X, y), estimate), Objective(space, Traceable(estimate, data))
    axes, converged = np.flatnonzero(space.mask("penalty.strength") == 0), True
    few = len(axes) <= _FEW and optimizer is None
    problem = eqx.filter_eval_shape(pose, space.origin, data)[0]
    sparse = isinstance(problem.form, Sparse)
    log.profiled(space.zero())
    obstacle = _without_gradient(estimate, log, by_folds=sparse and optimizer is None)
    if obstacle and not few:
        raise ValueError(f"An optimizer, or a search of more than {_FEW} hyperparameters, needs a gradient. {obstacle}")
    for name, position in suggestions(space, data):
        log.profiled(np.where(space.mask(name), position, log.best.position))

    if sparse and optimizer is None and not few:
        log.check(validated_step(objective, log.best.position, given.get("groups")))
    elif few and (sparse or problem.nonsmooth or obstacle or log.best.cost == math.inf):
        _walk_axes(log, axes)
    else:
        converged = _descend_in_rounds(log, objective, axes, optimizer, steps)

    result = Tuned(space.model(log.best.position), log.risk(detail), log.history(), converged=converged)
    warn_if_unreliable(result.risk)
    return result


def _without_gradient(estimate: functools.partial[Any], log: Log, by_folds: bool) -> str | None:
    """Why the risk has no gradient, if that is so. A search ``by_folds`` gives some rows the weight 0."""
    if adapts(estimate):
        return "loo with a tol has no gradient. Leave the estimator out: tune checks ALO by refits as it is."
    if isinstance(metric := unbound(estimate.keywords.get("metric")), Pooled):
        risk = log.risk(Detail.NONE)
        unequal = by_folds or np.ptp(np.asarray(risk._tested)) > 0
        if not is_traceable(metric, risk._y, risk.predictions) or (unequal and not takes_weights(metric)):
            return f"{metric} has no gradient. Write it in jax.numpy, as fn(y, z, weights)."
    return None


def _descend_in_rounds(log: Log, objective: Objective, axes: np.ndarray, optimizer: Any, steps: int) -> bool:
    """Descend, search by values where that saw no slope or ran out of reach, and go on if that gains."""
    space = objective.space
    for _ in range(_ROUNDS):
        at_limit = not np.array_equal(log.inland, log.best.position)
        trials, converged = descend(objective, log.inland, optimizer, steps)
        log.confirm(trials)
        if all(trial.cost == trials[0].cost for trial in trials) and len(axes) <= _FEW:
            _walk_axes(log, axes)
            break
        before, travel = log.best, abs(min(trials, key=lambda trial: trial.cost).position - trials[0].position)
        leaves = [space.mask(name) for name in space.names if name not in ("penalty.strength", "penalty.factors")]
        if still := [mask for mask in leaves if (mask * travel).max() < _STILL]:
            walk(log.profiled, before, np.array(still))
        if converged and (at_limit or travel.max() > 0.99 * REACH):
            log.profiled(log.best.position)
        if not log.best.cost + 1e-3 * abs(log.best.cost) < before.cost:
            if len(trials) == 1 and before.cost < math.inf:
                warn(
                    "The search could not leave its start, where the risk has no slope. Use a metric without steps, "
                    "such as log_loss, and start the hyperparameters where they affect the fit.",
                    ReliabilityWarning,
                )
            break
    else:
        return False
    return converged


def _walk_axes(log: Log, axes: np.ndarray) -> None:
    position = log.best.position
    walk(log.profiled, log.best, (axes[:, None] == np.arange(len(position))).astype(position.dtype))


def _require_tunable(space: Space, metric: Any) -> None:
    if metric is None and (own := [name for name in space.names if name.split(".")[0] == "loss"]):
        raise ValueError(
            f"over picks {own[0]}, but the default metric is the loss itself, so the search would only drive it to 0. "
            "Give a fixed metric, such as metric=metrics.squared_error."
        )
    penalty = space.origin.penalty
    if penalty is not None and penalty.strength == 0 and any(name.startswith("penalty.") for name in space.names):
        raise ValueError("over picks from a penalty whose strength is 0. Pick the strength too, or make it positive.")

"""Tune any leaves together: start from the best single strength, pick a way to search, and check where it ends.

Where the rows are few for so many hyperparameters, `guard.py` stops the search early.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backend.arrays import to_numpy
from .._backend.choice import is_transforming
from .._backend.precision import as_floats
from .._backend.sharding import whole
from .._cv.estimator import Estimator
from .._data.status import ReliabilityWarning, warn
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike
from .._inputs.checks import Inputs
from .._inputs.sizes import is_hessian_free, require_memory
from .._inputs.splits import as_groups
from .._model.metric import HeldMetric, orientation, unbound
from .._model.model import Model, Over, loss_of
from .._model.pooled import Pooled, is_traceable, takes_weights
from .._risk.covariance import Detail
from .._risk.result import warn_if_unreliable
from .._risk.risk import Risk, after_search, size_of
from .._risk.scoring import Scorer
from .._risk.separation import is_misled
from ..penalties._forms import L1
from .descent import Descent, descend
from .guard import can_overfit, choose_stage
from .log import SearchLog
from .objective import Objective, Trial, as_objective
from .one_se import Rule
from .optimism import search_optimism
from .optimizers import FromOptax, Optimizer
from .space import REACH, Space, as_space
from .starts import suggestions, with_short_lengths
from .strength import tune_strength
from .tuned import Tuned

STEPS = 200
"""The default of ``tune(steps=)``."""
_FEW = 4
"""So many hyperparameters can be searched by values alone."""
_ROUNDS, _STILL = 3, 0.02
_NEEDS_GRADIENT = f"An optimizer, or a search of more than {_FEW} hyperparameters, needs a gradient."
_NO_HESSIAN = (
    "With this many outputs, the Hessian that it takes is too large. Tune fewer hyperparameters, or differentiate "
    "kfold or holdout yourself."
)


def tune_jointly(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    estimator: Estimator,
    over: Over,
    optimizer: Any,
    steps: int,
    detail: Detail,
    rule: Rule,
    guarded: bool = True,
) -> Tuned:
    """Unless ``guarded``, the search goes on to the least risk however few the rows are."""
    if is_transforming():
        raise ValueError("tune adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
    data = estimator.checked(model, X, y).data
    space = as_space(model, over, data.X.shape[1])
    if space.names == ("penalty.strength",) and optimizer is None:
        return tune_strength(model, X, y, estimator, detail, rule=rule)
    _require_tunable(space, estimator.metric, rule)

    log, objective = SearchLog(space, (X, y), estimator), as_objective(space, estimator, data)
    few = len(space.axes()) <= _FEW and optimizer is None
    too_large = is_hessian_free(model, data.X.shape, data.outputs, differentiated=True)
    if too_large and not few:
        raise ValueError(f"{_NEEDS_GRADIENT} {_NO_HESSIAN}")
    log.profiled(space.zero())
    scorer = _host_scorer(estimator, estimator.checked(space.origin, X, y), log.risk(Detail.NONE))
    # A kernel's risk has many local minima, so each of its hyperparameters overfits as much as two others.
    overfits = len(space.axes()) > 0 and can_overfit(len(space.zero()) * (1 if model.kernel is None else 2), scorer)
    guarded = guarded and overfits and optimizer is None
    obstacle = _NO_HESSIAN if too_large else _without_gradient(estimator, objective, log)
    if obstacle and not few:
        raise ValueError(f"{_NEEDS_GRADIENT} {obstacle}")
    if is_hessian_free(model, data.X.shape, data.outputs) and (guarded or not obstacle):
        require_memory(model, data.X, data.outputs, exact=True)
    for name, position in suggestions(space, data):
        log.profiled(np.where(space.mask(name), position, log.best.position))
    if (short := with_short_lengths(space, data, log.best.position)) is not None:
        log.descend_from(short)

    has_jumps = isinstance(objective.outline.form, L1) or objective.outline.nonsmooth
    by_values = few and bool(has_jumps or obstacle or log.best.cost == math.inf)
    excess: float | None = None
    converged = True
    if guarded and log.best.cost < math.inf:
        excess, converged = _search_guarded(log, objective, scorer, by_values, steps)
    elif by_values:
        log.search_axes()
    else:
        method = None if optimizer is None else FromOptax(optimizer, objective, abs(log.best.cost) or 1)
        descent, converged = _descend_in_rounds(log, objective, method, steps)
        if descent and detail and rule == "min":
            excess = search_optimism(objective, scorer, descent[0], log.best)

    if rule == "1se" and log.best.cost < math.inf:
        log.strengthen()
    optimism = None if excess is None else as_floats(orientation(estimator.metric) * excess or 0.0)
    risk = after_search(log.risk(detail), optimism, unguarded=overfits and optimizer is not None)
    risk = replaced(risk, reliable=risk.reliable & (not is_misled(risk, estimator.metric)))
    warn_if_unreliable(risk)
    chosen = space.model(log.best.position)
    return Tuned(chosen, risk, log.history(), converged=converged, optimism=optimism if detail else None, rule=rule)


def _search_guarded(
    log: SearchLog, objective: Objective, scorer: Scorer, by_values: bool, steps: int
) -> tuple[float, bool]:
    """Search as far as `choose_stage` allows. Returns the optimism of the cost, and whether the steps were enough."""
    first, start, size = log.best, log.interior, float(size_of(log.risk(Detail.NONE)))
    whole = None if by_values else Descent(objective, start)
    whole = whole if whole is not None and whole.has_slope else None
    if whole is None and len(objective.space.axes()) > _FEW:
        _warn_of_no_slope(objective)
        return 0.0, True

    def by_gradient(fold: Objective) -> Iterator[np.ndarray]:
        for found in Descent(fold, start).stages(steps):
            yield fold.predictions(found.trial.position, found.solution)

    def along_axes(fold: Objective) -> Iterator[np.ndarray]:
        own = log.with_weights(fold.data.weights)
        own.profiled(first.position)
        own.search_axes()
        yield fold.predictions(own.best.position)

    stages, searched = (along_axes, objective) if whole is None else (by_gradient, _for_folds(objective, log.estimator))
    stop = choose_stage(searched, log.estimator, scorer, first.position, stages)
    if stop.stage and whole is not None:
        *_, last = itertools.islice(whole.stages(steps), stop.stage)
        log.confirm(whole.trials, last.trial.position)
    elif stop.stage:
        log.search_axes()
    optimism = 0.0 if log.best is first else max(stop.true_cost(first.cost, size) - log.best.cost, 0.0)
    return optimism, whole is None or whole.converged


def _for_folds(objective: Objective, estimator: Estimator) -> Objective:
    """What the guard's folds search by. ALO stands in for random folds if its gradient costs only one fit."""
    if objective.folds is None or not objective.folds.complete or estimator.has_given_folds:
        return objective
    by_alo = as_objective(objective.space, estimator.by_alo(), objective.data)
    return by_alo if by_alo.has_adjoint else objective


def _host_scorer(estimator: Estimator, inputs: Inputs, risk: Risk) -> Scorer:
    """One in NumPy's arrays, for the rows that a risk tested and the observations that they make."""
    y, tested = (np.asarray(whole(array), np.float64) for array in (risk._y, risk._tested))
    metric, loss = to_numpy((inputs.metric, loss_of(inputs.model)))
    groups = as_groups(estimator.groups, len(y))
    scorer = Scorer(metric, loss, y, tested, estimator.frequency, groups and groups.sets)
    return replaced(scorer, blocks=0 if risk._variance is None else risk._variance.blocks)


def _without_gradient(estimator: Estimator, objective: Objective, log: SearchLog) -> str | None:
    """Why the risk has no gradient, if that is so."""
    if estimator.abilities.adapts:
        return "loo with a tol has no gradient. Leave the estimator out: tune checks ALO by refits as it is."
    if objective.needs_dense_matrix:
        return "A large sparse X has one only for exact ALO by rows, with a smooth loss and Ridge. Pass X.toarray()."
    if isinstance(metric := unbound(estimator.metric), Pooled):
        risk = log.risk(Detail.NONE)
        unequal = np.ptp(np.asarray(risk._tested)) > 0
        if not is_traceable(metric, risk._y, risk.predictions) or (unequal and not takes_weights(metric)):
            return f"{metric} has no gradient. Write it in jax.numpy, as fn(y, z, weights)."
    return None


def _descend_in_rounds(
    log: SearchLog, objective: Objective, optimizer: Optimizer | None, steps: int
) -> tuple[list[Trial], bool]:
    """Descend, search by values where that saw no slope or ran out of reach, and go on if that gains.

    Returns the trials of all descents, and whether they stopped gaining.
    """
    space, descent = objective.space, list[Trial]()
    for _ in range(_ROUNDS):
        at_limit = not np.array_equal(log.interior, log.best.position)
        trials, converged = descend(objective, log.interior, optimizer, steps)
        log.confirm(trials)
        if all(trial.cost == trials[0].cost for trial in trials) and len(space.axes()) <= _FEW:
            log.search_axes()
            break
        descent += trials
        before, travel = log.best, abs(min(trials, key=lambda trial: trial.cost).position - trials[0].position)
        leaves = [space.mask(name) for name in space.names if name not in ("penalty.strength", "penalty.factors")]
        if still := [mask for mask in leaves if (mask * travel).max() < _STILL]:
            log.search_axes(np.array(still))
        if converged and (at_limit or travel.max() > 0.99 * REACH):
            log.profiled(log.best.position)
        if not log.best.cost + 1e-3 * abs(log.best.cost) < before.cost:
            if len(trials) == 1 and before.cost < math.inf:
                _warn_of_no_slope(objective)
            break
    else:
        return descent, False
    return descent, converged


def _warn_of_no_slope(objective: Objective) -> None:
    remedy = "Use a metric without steps, such as log_loss, and start the hyperparameters where they affect the fit."
    if objective.outline.nonconvex:
        remedy = "A concave penalty gives none at a coefficient that is 0 or unshrunk. Tune only its strength."
    warn(f"The search could not leave its start, where the risk has no slope. {remedy}", ReliabilityWarning)


def _require_tunable(space: Space, metric: HeldMetric, rule: Rule) -> None:
    if rule == "1se" and not space.scaling().any():
        raise ValueError("rule='1se' raises the penalty's strength, but over does not pick it. Pick the strength too.")
    if metric is None and (own := [name for name in space.names if name.split(".")[0] == "loss"]):
        raise ValueError(
            f"over picks {own[0]}, but the default metric is the loss itself, so the search would only drive it to 0. "
            "Give a fixed metric, such as metric=metrics.squared_error. To estimate a parameter of a likelihood, fit "
            "it with the coefficients: as NegativeBinomial(None) does, or by Custom(fn, shared=start)."
        )
    penalty = space.origin.penalty
    if penalty is not None and penalty.strength == 0 and any(name.startswith("penalty.") for name in space.names):
        raise ValueError("over picks from a penalty whose strength is 0. Pick the strength too, or make it positive.")

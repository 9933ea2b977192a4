"""`tune` with ``over``, for one problem: evaluate what its `JointSearch` requests, and build the result."""

import functools
import math
from typing import Any

import numpy as np

from ..._backend.arrays import to_numpy
from ..._backend.choice import is_transforming
from ..._backend.progress import progress
from ..._backend.sharding import whole
from ..._cv.estimator import Estimator
from ..._data.status import quiet
from ..._data.stored import replaced
from ..._data.types import ArrayLike, MatrixLike
from ..._inputs.checks import Inputs
from ..._inputs.splits import as_groups
from ..._model.metric import HeldMetric, orientation, size_of
from ..._model.model import Model, Over, loss_of
from ..._risk.covariance import Detail
from ..._risk.results.explanation import is_misled
from ..._risk.results.result import warn_if_unreliable
from ..._risk.results.risk import Risk, after_search
from ..._risk.scoring import Scorer
from ..strength.one_se import Rule
from ..strength.review import EstimatorReview
from ..strength.tune_strength import tune_strength
from ..tuned import Tuned
from .joint_search import JointSearch, require_gradient
from .log import SearchLog, along_strength
from .objective import Objective, Trial, as_objective
from .requests import CheckedTrial, CheckRequest, FitRequest, Request, SlopeRequest, StrengthRequest, run_alone
from .space import Space, as_space, suggestions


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
    may_stop_early: bool = True,
) -> Tuned:
    """Tune the leaves that ``over`` picks. Unless it ``may_stop_early``, it goes to the least risk on any rows."""
    if is_transforming():
        raise ValueError("tune adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
    data = estimator.checked(model, X, y).data
    space = as_space(model, over, data.X.shape[1])
    if space.names == ("penalty.strength",) and optimizer is None:
        return tune_strength(model, X, y, estimator, detail, rule=rule)
    require_tunable(space, estimator.metric, rule)
    log, objective = SearchLog(space), as_objective(space, estimator, data)
    require_gradient(objective, optimizer)

    evaluator = _Evaluator(objective, estimator, (X, y))
    with progress("tune", unit="trials") as bar:

        def answer(request: Request) -> object:
            bar.update()
            return evaluator.answer(request)

        run_alone(log.profile(space.zero()), answer)
        scorer = _host_scorer(estimator, estimator.checked(space.origin, X, y), _risk_of(log, Detail.NONE))
        starts = list(suggestions(space, data))
        search = JointSearch(objective, estimator, scorer, starts, rule, may_stop_early, optimizer, steps)
        ending = run_alone(search.run(log), answer)

    optimism = search.optimism(ending, log.best, objective if detail else None)
    risk = after_search(_risk_of(log, detail), optimism, unguarded=search.overfits and optimizer is not None)
    risk = replaced(risk, reliable=risk.reliable & (not is_misled(risk, estimator.metric)))
    warn_if_unreliable(risk)
    chosen, history = space.model(log.best.position), log.history(orientation(estimator.metric))
    return Tuned(chosen, risk, history, converged=ending.converged, optimism=optimism if detail else None, rule=rule)


class _Evaluator:
    """Answers requests for one problem of any kind. ``arguments`` are its X and y."""

    def __init__(self, objective: Objective, estimator: Estimator, arguments: tuple[MatrixLike, ArrayLike]) -> None:
        self._objective, self._space = objective, objective.space
        self._estimator, self._arguments = estimator, arguments

    def answer(self, request: Request) -> object:
        objective, estimator = self._objective, self._estimator
        if request.absent is not None:
            weights = objective.data.weights * ~request.absent
            objective = (self._for_folds if isinstance(request, SlopeRequest) else objective).with_weights(weights)
            estimator = estimator.replace(weights=weights, tolerance=None)
        match request:
            case SlopeRequest(position, near):
                return objective.at(position, near)
            case FitRequest(position, near):
                return objective.predictions(position, near)
            case StrengthRequest(position, rule):
                return self._at_best_strength(estimator, position, rule)
            case CheckRequest(position):
                return self._checked(estimator, position)

    @functools.cached_property
    def _for_folds(self) -> Objective:
        """The objective for the descents within the guard's folds. ALO replaces random folds if it has the adjoint."""
        objective = self._objective
        if objective.folds is None or not objective.folds.complete or self._estimator.has_given_folds:
            return objective
        by_alo = as_objective(objective.space, self._estimator.by_alo(), objective.data)
        return by_alo if by_alo.has_adjoint else objective

    def _at_best_strength(self, estimator: Estimator, position: np.ndarray, rule: Rule) -> CheckedTrial:
        model = self._space.model(position)
        with quiet():
            tuned = tune_strength(model, *self._arguments, estimator, Detail.NONE, rule)
        assert model.penalty is not None and tuned.model.penalty is not None
        strengths = float(model.penalty.strength), float(tuned.model.penalty.strength)
        curve = np.array([tuned.history["strength"], tuned.history["risk"]])
        best, interior = along_strength(self._space, position, *strengths, curve, tuned.limit is not None)
        found = self._as_trial(best, tuned.risk)
        return found._replace(interior=interior, risk=lambda detail: self._review(estimator, best)[0].risk(detail))

    def _checked(self, estimator: Estimator, position: np.ndarray) -> CheckedTrial:
        review, repaired = self._review(estimator, position)
        return self._as_trial(position, review.risk(Detail.NONE))._replace(repaired=repaired, risk=review.risk)

    def _review(self, estimator: Estimator, position: np.ndarray) -> tuple[EstimatorReview, bool]:
        """The checked review of a position, and whether ALO had to be repaired."""
        review = EstimatorReview(estimator, (self._space.model(position), *self._arguments))
        if estimator.tolerance is None:
            return review, False
        plain = review.risk(Detail.NONE)
        review.check(estimator.tolerance)
        return review, review.risk(Detail.NONE) is not plain

    def _as_trial(self, position: np.ndarray, risk: Risk) -> CheckedTrial:
        sign, scale = orientation(self._estimator.metric), risk._diagnostics.scale
        cost = sign * float(risk.value)
        df, refitted = math.nan if risk.df is None else float(risk.df), int(np.count_nonzero(risk.refitted))
        trial = Trial(position, math.inf if math.isnan(cost) else cost, df, refitted)
        return CheckedTrial(trial, float(size_of(cost, sign) if scale is None else scale), position)


def _risk_of(log: SearchLog, detail: Detail) -> Risk:
    assert log.chosen.risk is not None
    return log.chosen.risk(detail)


def _host_scorer(estimator: Estimator, inputs: Inputs, risk: Risk) -> Scorer:
    """A scorer in NumPy, of the rows that a risk tested, with its groups and time blocks."""
    y, tested = (np.asarray(whole(array), np.float64) for array in (risk._y, risk._tested))
    metric, loss = to_numpy((inputs.metric, loss_of(inputs.model)))
    groups = as_groups(estimator.groups, len(y))
    scorer = Scorer(metric, loss, y, tested, estimator.frequency, groups and groups.sets)
    return replaced(scorer, blocks=0 if risk._observations is None else risk._observations.blocks)


def require_tunable(space: Space, metric: HeldMetric, rule: Rule) -> None:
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

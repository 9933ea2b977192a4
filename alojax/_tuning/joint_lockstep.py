"""Searches over the leaves of a penalty, for many problems in lockstep.

Each problem has the `JointSearch` of `tune`. Their requests are answered together, by a `Batch` whose members have
their own penalties. A problem whose request fails there is left for `tune` to take up.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._backend.compilation import fetch
from .._data.stored import replaced
from .._model.metric import orientation, size_of, unbound
from .._model.model import Model
from .._model.pooled import Pooled, takes_weights
from .._risk.covariance import Detail
from .._risk.risk import after_search
from .._solvers.prepared import Prepared
from .._solvers.problem import pose
from ..penalties._forms import L1
from .adjoint import by_penalty
from .gathering import Gathering, Outcomes, history_table
from .joint_search import FEW, Ending, JointSearch
from .lockstep import Lockstep, Settings
from .log import SearchLog, along_strength
from .newton_chunk import NewtonChunk
from .objective import Objective, Trial, TrialWithSlope, as_objective
from .problems import CommonData, Problems
from .requests import Asking, CheckedTrial, CheckRequest, FitRequest, SlopeRequest, StrengthRequest, run_in_lockstep
from .space import Space
from .starts import suggestions


class JointLockstep:
    """Tunes a ``space`` for many problems, if this `applies`. ``may_stop_early`` is as in `JointSearch`."""

    def __init__(
        self, problems: Problems, shared: CommonData, settings: Settings, space: Space, may_stop_early: bool
    ) -> None:
        self._problems, self._shared, self._settings, self._space = problems, shared, settings, space
        self._may_stop_early, self._sign = may_stop_early, orientation(shared.metric)

    @property
    def applies(self) -> bool:
        """A batch shares its loss and its design, and has no slope under an ℓ1 penalty."""
        space = self._space
        if space.origin.kernel is not None or not all(name.startswith("penalty.") for name in space.names):
            return False
        has_jumps = isinstance(self._lockstep.problem.form, L1)
        return self._lockstep.applies and not (has_jumps and len(space.axes()) > FEW)

    def run(self, gathering: Gathering, pending: np.ndarray) -> Iterator[np.ndarray]:
        """As `Lockstep.run`."""
        for numbers in self._lockstep.in_parts(pending):
            chunk = self._lockstep.newton_chunk(numbers)
            searches, logs = self._searches(chunk, numbers), {number: SearchLog(self._space) for number in numbers}
            running = {number: _from_start(search, logs[number]) for number, search in searches.items()}
            if not (endings := run_in_lockstep(running, functools.partial(self._answer, chunk, numbers))):
                continue
            ended = np.array(sorted(endings))
            optimism = {k: self._optimism(k, searches[k], endings[k], logs[k].best) for k in ended}
            models = {number: self._space.model(logs[number].best.position) for number in ended}
            add = functools.partial(self._add, gathering, logs, optimism)
            yield self._lockstep.with_own_models(models, None, self._settings).solve(add, ended, _strengths(models))

    @functools.cached_property
    def _lockstep(self) -> Lockstep:
        shared, own = self._shared, self._problems.own
        if own.X is None and own.weights is None:
            shared = shared.replace(prepared=Prepared(*pose(shared.model, shared.data), None))
        return Lockstep(self._problems, shared, self._settings, own_penalties=True)

    @functools.cached_property
    def _objective(self) -> Objective:
        """That of one problem, which is of the same kind as the others'."""
        data = self._shared.data
        return as_objective(
            self._space, self._problems.estimator.replace(weights=data.weights, offset=data.offset), data
        )

    def _searches(self, chunk: NewtonChunk, numbers: np.ndarray) -> dict[int, JointSearch]:
        """Those that a batch can answer. For the guard's folds it has no scales of their own, and no other metric."""
        problems, shared, (*_, rule, plan), searches = self._problems, self._shared, self._settings, {}
        metric = unbound(shared.metric)
        serves_folds = not (shared.model.standardize or (isinstance(metric, Pooled) and not takes_weights(metric)))
        y, tested = np.broadcast_arrays(*fetch(chunk.labels()))
        starts = list(suggestions(self._space, shared.data))
        for place, number in enumerate(numbers):
            if problems.own.X is not None or problems.own.weights is not None:
                starts = list(suggestions(self._space, shared.inputs_of(problems.one(number)).data))
            scorer = chunk.scorer(self._lockstep.problem.replace(y=y[place], weights=tested[place]), place)
            objective = dataclasses.replace(self._objective, folds=chunk.sets_of(place) if plan.folds else None)
            search = JointSearch(objective, problems.estimator, scorer, starts, rule, self._may_stop_early)
            if serves_folds or not search.is_guarded:
                searches[number] = search
        return searches

    def _answer(self, chunk: NewtonChunk, numbers: np.ndarray, requests: dict[int, Any]) -> dict[int, Any]:
        """Requests of one kind, from some of the chunk's problems. Those that fail are left out."""
        first, some = next(iter(requests.values())), np.array(list(requests))
        models = {number: self._space.model(request.position) for number, request in requests.items()}
        absent = None if first.absent is None else {number: request.absent for number, request in requests.items()}
        settings = self._settings._replace(
            tolerance=self._settings.tolerance if absent is None else None,
            rule=first.rule if isinstance(first, StrengthRequest) else "min",
            plan=self._settings.plan._replace(detail=Detail.NONE),
        )
        lockstep = self._lockstep.with_own_models(models, absent, settings)
        if isinstance(first, StrengthRequest):
            return self._at_best_strengths(lockstep, requests, models)
        if isinstance(first, CheckRequest):
            return self._checked(lockstep, requests, models)
        chunk.vary(index := np.searchsorted(numbers, some), lockstep.variants(some))
        solved = chunk.solve_again(index, _strengths(models))
        if isinstance(first, FitRequest):
            return {
                k: z for k, z, usable in zip(requests, fetch(solved.rows.fitted), solved.usable, strict=False) if usable
            }
        scores, by_matrix = chunk.by_matrix(solved)
        return {
            number: self._with_slope(request, models[number], own, matrix)
            for (number, request), own, matrix in zip(requests.items(), scores, by_matrix, strict=True)
            if np.isfinite(own[0] + matrix.sum())
        }

    def _with_slope(
        self, request: SlopeRequest, model: Model, scores: np.ndarray, by_matrix: np.ndarray
    ) -> TrialWithSlope:
        assert model.penalty is not None
        gradient = by_penalty(model.penalty.with_finite_factors(), by_matrix, model.intercept)
        leaves = jax.tree.leaves(replaced(model, penalty=gradient))
        slope = self._space.gradient(request.position, [leaves[position] for position in self._space.positions])
        df = np.nan if self._settings.plan.folds else float(scores[5])
        return TrialWithSlope(Trial(request.position, float(scores[0]), df), self._sign * slope, None)

    def _at_best_strengths(
        self, lockstep: Lockstep, requests: dict[int, StrengthRequest], models: dict[int, Model]
    ) -> dict[int, CheckedTrial]:
        answers, given = {}, dict(zip(models, _strengths(models), strict=True))

        def add(index: np.ndarray, found: Outcomes) -> None:
            for place, number in enumerate(index):
                history, strength, at_limit = found.history[:, place], found.strengths[place], found.limits[place] > 0
                best, interior = along_strength(
                    self._space, requests[number].position, given[number], float(strength), history[:2], at_limit
                )
                _, risk, df, refitted = history[:, np.nanargmin(abs(history[0] - strength))]
                answers[number] = self._as_trial(best, self._sign * risk, df, refitted)._replace(interior=interior)

        list(lockstep.run(add, np.array(list(requests))))
        return answers

    def _checked(
        self, lockstep: Lockstep, requests: dict[int, CheckRequest], models: dict[int, Model]
    ) -> dict[int, CheckedTrial]:
        chunk, tolerance, count = lockstep.newton_chunk(np.array(list(requests))), lockstep.tolerance, len(requests)
        found, answers = chunk.check(np.arange(count), _strengths(models), tolerance, np.full(count, np.inf)), {}
        for (number, request), plain, cost, refitted in zip(
            requests.items(), found.plain, found.cost, found.refitted, strict=True
        ):
            if np.isfinite(cost):
                trial = self._as_trial(request.position, cost, plain[5], refitted)
                answers[number] = trial._replace(
                    repaired=bool(abs(cost - plain[0]) > (tolerance or np.inf) * trial.size)
                )
        return answers

    def _as_trial(self, position: np.ndarray, cost: float, df: float, refitted: float) -> CheckedTrial:
        trial = Trial(position, float(cost), np.nan if self._settings.plan.folds else float(df), int(refitted))
        return CheckedTrial(trial, float(size_of(cost, self._sign)), position)

    def _optimism(self, number: int, search: JointSearch, ending: Ending, end: Trial) -> Any:
        """Takeuchi's correction takes gradients of one problem at a time."""
        objective = None
        if self._settings.plan.detail and ending.first is not None:
            X, y, estimator = self._problems.alone(number)
            objective = as_objective(self._space, estimator, estimator.checked(self._problems.model, X, y).data)
        return search.optimism(ending, end, objective)

    def _add(
        self,
        gathering: Gathering,
        logs: dict[int, SearchLog],
        optimism: dict[int, Any],
        index: np.ndarray,
        found: Outcomes,
    ) -> None:
        values = np.array([self._space.values(logs[number].best.position) for number in index])
        history = history_table([logs[number].history(self._sign) for number in index])
        if any(optimism[number] is not None for number in index):
            own = np.array([optimism[number] or 0.0 for number in index], found.risks.value.dtype)
            found = found._replace(risks=after_search(found.risks, own, unguarded=False))
        gathering.add(index, found._replace(history=history, values=values))


def _from_start(search: JointSearch, log: SearchLog) -> Asking[Ending]:
    yield from log.profile(search.space.zero())
    return (yield from search.run(log))


def _strengths(models: dict[int, Any]) -> np.ndarray:
    return np.array([model.penalty.strength for model in models.values()])

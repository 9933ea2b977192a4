"""Searches over the leaves of a penalty, for many problems in lockstep.

Each problem has the `JointSearch` of `tune`. Their requests are answered together, by a `Batch` whose members have
their own penalties. A problem whose request fails there is left for `tune` to take up.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.compilation import fetch
from ..._backend.lapack import diagonal_of
from ..._backend.precision import as_floats
from ..._data.stored import replaced
from ..._model.metric import orientation, size_of, unbound
from ..._model.model import Model
from ..._model.pooled import Pooled, takes_weights
from ..._risk.covariance import Detail
from ..._risk.results.risk import after_search
from ..._solvers.prepared import Prepared
from ..._solvers.problem import Problem, pose
from ...penalties._base import Penalty
from ...penalties._forms import L1, Dense, Diagonal, Form
from ...penalties._separable import ElasticNet, Lasso, Separable
from ..joint.adjoint import by_penalty
from ..joint.joint_search import FEW, Ending, JointSearch
from ..joint.log import SearchLog, along_strength
from ..joint.objective import Objective, Trial, TrialWithSlope, as_objective
from ..joint.requests import Asking, CheckedTrial, CheckRequest, FitRequest, StrengthRequest, run_in_lockstep
from ..joint.space import Space, suggestions
from .gathering import Gathering, Outcomes, history_table
from .lockstep import Lockstep, Settings
from .newton_chunk import NewtonChunk, Variants
from .problems import CommonData, Problems

_WEIGHTS = (".strength", ".factors", ".l1_ratio")


class _Round(NamedTuple):
    """The problems that make one kind of request, in ascending order, and the penalty that each asks for."""

    numbers: np.ndarray
    positions: list[np.ndarray]
    strengths: np.ndarray
    variants: Variants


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
        space, model = self._space, self._space.origin
        picks_weights = all(name.startswith("penalty.") and name.endswith(_WEIGHTS) for name in space.names)
        if not picks_weights or model.kernel is not None or model.penalty is None or np.any(model.penalty.left_out()):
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
            optimism = {k: self._optimism(k, searches[k], ending, logs[k].best) for k, ending in endings.items()}
            chosen = self._round({number: CheckRequest(logs[number].best.position) for number in sorted(endings)})
            add = functools.partial(self._add, gathering, logs, optimism)
            yield self._lockstep_for(chosen, self._settings).solve(add, chosen.numbers, chosen.strengths)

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

    def _round(self, requests: dict[int, Any]) -> _Round:
        positions, absent = [each.position for each in requests.values()], [each.absent for each in requests.values()]
        penalty = self._space.model(np.array(positions)).penalty
        assert penalty is not None
        forms = _stacked_form(penalty, self._lockstep.problem, len(positions))
        variants = Variants(forms, None if absent[0] is None else np.array(absent))
        strengths = as_floats(np.broadcast_to(penalty.strength, len(positions)))
        return _Round(np.array(list(requests)), positions, strengths, variants)

    def _lockstep_for(self, asked: _Round, settings: Settings) -> Lockstep:
        def model_of(number: int) -> Model:
            return self._space.model(asked.positions[np.searchsorted(asked.numbers, number)])

        return self._lockstep.with_variants(asked.numbers, asked.variants, model_of, settings)

    def _answer(self, chunk: NewtonChunk, numbers: np.ndarray, requests: dict[int, Any]) -> dict[int, Any]:
        """Requests of one kind, from some of the problems of a chunk. Those that fail are left out."""
        first, asked = next(iter(requests.values())), self._round(requests)
        if isinstance(first, StrengthRequest | CheckRequest):
            settings = self._settings._replace(
                tolerance=self._settings.tolerance if first.absent is None else None,
                rule=first.rule if isinstance(first, StrengthRequest) else "min",
                plan=self._settings.plan._replace(detail=Detail.NONE),
            )
            answer = self._at_best_strengths if isinstance(first, StrengthRequest) else self._checked
            return answer(self._lockstep_for(asked, settings), asked)
        chunk.vary(index := np.searchsorted(numbers, asked.numbers), asked.variants)
        solved = chunk.solve_again(index, asked.strengths)
        if isinstance(first, FitRequest):
            fitted = fetch(solved.rows.fitted)
            return {asked.numbers[place]: fitted[place] for place in np.flatnonzero(solved.usable)}
        return self._with_slopes(asked, *chunk.by_matrix(solved))

    def _with_slopes(self, asked: _Round, scores: np.ndarray, by_matrix: np.ndarray) -> dict[int, TrialWithSlope]:
        space, positions = self._space, np.array(asked.positions)
        diagonal, matrix = (by_matrix, None) if by_matrix.ndim == 2 else (diagonal_of(by_matrix), by_matrix)
        model = space.model(positions)
        assert model.penalty is not None
        gradient = by_penalty(model.penalty, diagonal, matrix, diagonal.shape[1] - model.intercept)
        leaves = jax.tree.leaves(replaced(model, penalty=gradient))
        slopes = self._sign * space.gradient(positions, [leaves[position] for position in space.positions])
        return {
            number: TrialWithSlope(self._as_trial(position, own[0], own[5], 0), slope, None)
            for number, position, own, slope in zip(asked.numbers, asked.positions, scores, slopes, strict=True)
            if np.isfinite(own[0] + slope.sum())
        }

    def _at_best_strengths(self, lockstep: Lockstep, asked: _Round) -> dict[int, CheckedTrial]:
        answers = {}

        def add(index: np.ndarray, found: Outcomes) -> None:
            for slot, place in enumerate(np.searchsorted(asked.numbers, index)):
                history, strengths = found.history[:, slot], (asked.strengths[place], float(found.strengths[slot]))
                at_limit = found.limits[slot] > 0
                best, interior = along_strength(self._space, asked.positions[place], *strengths, history[:2], at_limit)
                _, risk, df, refitted = history[:, np.nanargmin(abs(history[0] - strengths[1]))]
                trial = self._as_trial(best, self._sign * risk, df, refitted)
                answers[index[slot]] = CheckedTrial(trial, float(size_of(trial.cost, self._sign)), interior)

        list(lockstep.run(add, asked.numbers))
        return answers

    def _checked(self, lockstep: Lockstep, asked: _Round) -> dict[int, CheckedTrial]:
        chunk, count, answers = lockstep.newton_chunk(asked.numbers), len(asked.numbers), {}
        found = chunk.check(np.arange(count), asked.strengths, lockstep.tolerance, np.full(count, np.inf))
        sizes = size_of(found.cost, self._sign)
        repaired = abs(found.cost - found.plain[:, 0]) > (lockstep.tolerance or np.inf) * sizes
        for place in np.flatnonzero(np.isfinite(found.cost)):
            position, df = asked.positions[place], found.plain[place, 5]
            trial = self._as_trial(position, found.cost[place], df, found.refitted[place])
            answers[asked.numbers[place]] = CheckedTrial(trial, sizes[place], position, bool(repaired[place]))
        return answers

    def _as_trial(self, position: np.ndarray, cost: float, df: float, refitted: float) -> Trial:
        return Trial(position, float(cost), np.nan if self._settings.plan.folds else float(df), int(refitted))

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
        values = self._space.values(np.array([logs[number].best.position for number in index]))
        history = history_table([logs[number].history(self._sign) for number in index])
        if any(optimism[number] is not None for number in index):
            own = np.array([optimism[number] or 0.0 for number in index], found.risks.value.dtype)
            found = found._replace(risks=after_search(found.risks, own, unguarded=False))
        gathering.add(index, found._replace(history=history, values=values))


def _from_start(search: JointSearch, log: SearchLog) -> Asking[Ending]:
    yield from log.profile(search.space.zero())
    return (yield from search.run(log))


def _stacked_form(penalty: Penalty, like: Problem, count: int) -> Form:
    """The forms of ``count`` penalties, from one whose picked leaves have a leading axis. All arrays have that too."""
    size = like.design.size
    columns, l1, l2 = size - like.intercept, *as_floats(np.zeros((2, count, size)))
    matrices: Any = 0
    for part in penalty.summands:
        weight = np.reshape(1 if part is penalty else part.strength, (-1, 1))
        if not isinstance(part, Separable):
            matrices = matrices + weight[..., None] * part.form(columns, like.intercept).hessian(l2[0])
            continue
        factors = np.ones(columns) if part.factors is None else part.factors
        by_column = weight * (factors if part.groups is None else factors[..., part.groups])
        ratio = np.reshape(part.l1_ratio if isinstance(part, ElasticNet) else isinstance(part, Lasso), (-1, 1))
        l1[:, :columns] += ratio * by_column
        l2[:, :columns] += (1 - ratio) * by_column
    if isinstance(like.form, L1):
        return like.form.replace(rest=like.form.rest.replace(l2=l2), l1=l1)
    if isinstance(like.form, Diagonal):
        return like.form.replace(l2=l2)
    return Dense(as_floats(matrices + l2[:, None] * np.eye(size)))

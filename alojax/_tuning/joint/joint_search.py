"""The search over many hyperparameters. It starts at the best single strength, and checks its result by refits.

It follows the gradient or, *by values*, uses a pattern search. If there are few rows per hyperparameter, the *guard*
of `guard.py` stops it early. It yields `requests` for the evaluations that it needs.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array
from ..._backend.precision import as_floats
from ..._cv.estimator import Estimator
from ..._data.status import ReliabilityWarning, warn
from ..._inputs.sizes import is_hessian_free, require_memory
from ..._model.metric import orientation, unbound
from ..._model.pooled import Pooled, is_traceable, takes_weights
from ..._risk.scoring import Scorer
from ...penalties._forms import L1
from ..strength.one_se import Rule
from .descent import Descent, descend
from .guard import Stages, can_overfit, choose_stage
from .log import SearchLog
from .objective import Objective, Trial
from .optimism import search_optimism
from .optimizers import FromOptax
from .requests import Asking, FitRequest, SlopeRequest
from .space import REACH, Space, with_short_lengths

STEPS = 200
"""The default of ``tune(steps=)``."""
FEW = 4
"""The most hyperparameters that are searched without a gradient."""
_ROUNDS, _STILL = 3, 0.02
_NEEDS_GRADIENT = f"An optimizer, or a search of more than {FEW} hyperparameters, needs a gradient."
_NO_HESSIAN = (
    "With this many outputs, the Hessian that it takes is too large. Tune fewer hyperparameters, or differentiate "
    "kfold or holdout yourself."
)


class Ending(NamedTuple):
    """How a search ended.

    Attributes
    ----------
    converged
        Whether it ended within its limit of steps.
    excess
        The optimism of its cost, if the guard has estimated that.
    first
        The first trial of a descent that no guard stopped.
    """

    converged: bool = True
    excess: float | None = None
    first: Trial | None = None


@dataclasses.dataclass(frozen=True)
class JointSearch:
    """The search for one problem. It evaluates the ``objective`` itself only for an optax optimizer and `optimism`.

    Attributes
    ----------
    scorer
        In NumPy's arrays, for the rows that the estimator tests.
    starts
        Further starting positions to try, from `suggestions`.
    may_stop_early
        If False, the search goes on to the least risk however few the rows are.
    """

    objective: Objective
    estimator: Estimator
    scorer: Scorer
    starts: list[tuple[str, np.ndarray]]
    rule: Rule
    may_stop_early: bool
    optimizer: Any = None
    steps: int = STEPS

    @property
    def space(self) -> Space:
        return self.objective.space

    @functools.cached_property
    def overfits(self) -> bool:
        """Whether rows are too few. Under a kernel the risk has many local minima, so a hyperparameter counts twice."""
        count = len(self.space.zero()) * (1 if self.space.origin.kernel is None else 2)
        return len(self.space.axes()) > 0 and can_overfit(count, self.scorer)

    @property
    def is_guarded(self) -> bool:
        return self.may_stop_early and self.overfits and self.optimizer is None

    def run(self, log: SearchLog) -> Asking[Ending]:
        """Run the search. The ``log`` must already hold the `SearchLog.profile` of the model as given."""
        space, objective, data = self.space, self.objective, self.objective.data
        obstacle = require_gradient(objective, self.optimizer) or self._without_gradient()
        if obstacle and not _are_few(space, self.optimizer):
            raise ValueError(f"{_NEEDS_GRADIENT} {obstacle}")
        if is_hessian_free(space.origin, data.X.shape, data.outputs) and (self.is_guarded or not obstacle):
            require_memory(space.origin, data.X, data.outputs, exact=True)
        if log.best.cost == math.inf and _is_constant(self.scorer.y[self.scorer.tested > 0]):
            return Ending()  # No hyperparameter can give a single class a fit.
        for name, position in self.starts:
            yield from log.profile(np.where(space.mask(name), position, log.best.position))
        if (short := with_short_lengths(space, data, log.best.position)) is not None:
            log.interior = (yield from log.profile(short)).interior

        has_jumps = isinstance(objective.outline.form, L1) or objective.outline.nonsmooth
        by_values = _are_few(space, self.optimizer) and bool(has_jumps or obstacle or log.best.cost == math.inf)
        ending = Ending()
        if self.is_guarded and log.best.cost < math.inf:
            ending = yield from self._search_guarded(log, by_values)
        elif by_values:
            yield from log.search_axes()
        else:
            ending = yield from self._descend_in_rounds(log)
        if self.rule == "1se" and log.best.cost < math.inf:
            yield from log.strengthen()
        return ending

    def optimism(self, ending: Ending, end: Trial, objective: Objective | None) -> Array | None:
        """What to add to the risk at the ``end``. Without a guard it takes gradients of an ``objective``, if given."""
        excess = ending.excess
        if ending.first is not None and objective is not None and self.rule == "min":
            excess = search_optimism(objective, self.scorer, ending.first, end)
        return None if excess is None else as_floats(orientation(self.estimator.metric) * excess or 0.0)

    def _search_guarded(self, log: SearchLog, by_values: bool) -> Asking[Ending]:
        """Search as far as `choose_stage` allows."""
        first, start = log.chosen, log.interior
        whole = None if by_values else Descent(self.space, (yield SlopeRequest(start)))
        whole = whole if whole is not None and whole.has_slope else None
        if whole is None and len(self.space.axes()) > FEW:
            self._warn_of_no_slope()
            return Ending(excess=0.0)

        search, origin = (self._along_axes, first.trial.position) if whole is None else (self._by_gradient, start)
        without = functools.partial(search, origin)
        stop = yield from choose_stage(self.objective, self.estimator, self.scorer, first.trial.position, without)
        if stop.stage and whole is not None:
            for _ in range(stop.stage):
                yield from whole.next_stage(self.steps)
            yield from log.confirm(whole.trials, whole.here.trial.position)
        elif stop.stage:
            yield from log.search_axes()
        excess = 0.0 if log.chosen is first else max(stop.true_cost(first.trial.cost, first.size) - log.best.cost, 0.0)
        return Ending(whole is None or whole.converged, excess)

    def _by_gradient(self, start: np.ndarray, absent: np.ndarray) -> Stages:
        descent = None

        def next_stage() -> Asking[np.ndarray | None]:
            nonlocal descent
            descent = descent or Descent(self.space, (yield SlopeRequest(start, None, absent)), absent)
            if not (yield from descent.next_stage(self.steps)):
                return None
            return (yield FitRequest(descent.here.trial.position, descent.here.solution, absent))

        return next_stage

    def _along_axes(self, start: np.ndarray, absent: np.ndarray) -> Stages:
        log = SearchLog(self.space, absent)

        def only_stage() -> Asking[np.ndarray | None]:
            if log.trials:
                return None
            yield from log.profile(start)
            yield from log.search_axes()
            return (yield FitRequest(log.best.position, None, absent))

        return only_stage

    def _descend_in_rounds(self, log: SearchLog) -> Asking[Ending]:
        """Alternate descents with pattern searches in the leaves that did not move, while the cost falls."""
        space, first = self.space, None
        method = None if self.optimizer is None else FromOptax(self.optimizer, self.objective, abs(log.best.cost) or 1)
        for _ in range(_ROUNDS):
            at_limit = not np.array_equal(log.interior, log.best.position)
            trials, converged = yield from descend(space, log.interior, method, self.steps)
            yield from log.confirm(trials)
            if all(trial.cost == trials[0].cost for trial in trials) and len(space.axes()) <= FEW:
                yield from log.search_axes()
                return Ending(converged, first=first)
            first, before = first or trials[0], log.best
            travel = abs(min(trials, key=lambda trial: trial.cost).position - trials[0].position)
            leaves = [space.mask(name) for name in space.names if name not in ("penalty.strength", "penalty.factors")]
            if still := [mask for mask in leaves if (mask * travel).max() < _STILL]:
                yield from log.search_axes(np.array(still))
            if converged and (at_limit or travel.max() > 0.99 * REACH):
                yield from log.profile(log.best.position)
            if not log.best.cost + 1e-3 * abs(log.best.cost) < before.cost:
                if len(trials) == 1 and before.cost < math.inf:
                    self._warn_of_no_slope()
                return Ending(converged, first=first)
        return Ending(False, first=first)

    def _without_gradient(self) -> str | None:
        """Why the risk has no gradient, if that is so."""
        if self.estimator.adapts:
            return "loo with a tol has no gradient. Leave the estimator out: tune checks ALO by refits as it is."
        if self.objective.needs_dense_matrix:
            return (
                "A large sparse X has one only for exact ALO by rows, with a smooth loss and Ridge. Pass X.toarray()."
            )
        if isinstance(metric := unbound(self.estimator.metric), Pooled):
            unequal, z = np.ptp(self.scorer.tested) > 0, np.zeros(self.objective.data.offset.shape)
            if not is_traceable(metric, self.scorer.y, z) or (unequal and not takes_weights(metric)):
                return f"{metric} has no gradient. Write it in jax.numpy, as fn(y, z, weights)."
        return None

    def _warn_of_no_slope(self) -> None:
        remedy = (
            "Use a metric without steps, such as log_loss, and start the hyperparameters where they affect the fit."
        )
        if self.objective.outline.nonconvex:
            remedy = "A concave penalty gives none at a coefficient that is 0 or unshrunk. Tune only its strength."
        warn(f"The search could not leave its start, where the risk has no slope. {remedy}", ReliabilityWarning)


def require_gradient(objective: Objective, optimizer: Any) -> str | None:
    """Raise if the search needs a gradient whose Hessian is too large. If it can do without, return that reason."""
    data = objective.data
    if not is_hessian_free(objective.space.origin, data.X.shape, data.outputs, differentiated=True):
        return None
    if not _are_few(objective.space, optimizer):
        raise ValueError(f"{_NEEDS_GRADIENT} {_NO_HESSIAN}")
    return _NO_HESSIAN


def _is_constant(y: Array) -> bool:
    return bool(np.all(y == y[:1]))


def _are_few(space: Space, optimizer: Any) -> bool:
    return len(space.axes()) <= FEW and optimizer is None

"""Tune any leaves together: start from the best single strength, pick a way to search, and check where it ends."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from .._batch import is_traced
from .._inputs import checked
from .._metric import orientation
from .._model import Model
from .._problem import pose
from .._risk.coupling import Detail
from .._risk.doubts import warn_if_unreliable
from .._risk.estimators import Traceable, adapts
from .._risk.result import Risk
from .._status import ReliabilityWarning, quiet, warn
from ..penalties._base import Sparse
from .compass import walk
from .confirm import LARGE
from .descent import descend
from .objective import Objective, Trial
from .review import checked_risk
from .space import Space, as_space
from .strength import tune_strength
from .tuned import Tuned
from .validated import validated_step

_FEW = 4
"""So many hyperparameters can be searched by values alone."""
_TOLERANCE = LARGE._replace(trusted=0.02)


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
    data = checked(model, X, y, given.get("weights"), given.get("offset"), given.get("metric"))
    if is_traced((model, data)):
        raise ValueError("tune adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
    space = as_space(model, over, data.X.shape[1])
    if space.names == ("penalty.strength",) and optimizer is None:
        return tune_strength(model, X, y, estimate, detail)
    _require_tunable(space, given.get("metric"))

    log, objective = _Log(space, (X, y), estimate), Objective(space, Traceable(estimate, data))
    start, converged = log.profiled(space.zero()), True
    axes = np.flatnonzero(space.mask("penalty.strength") == 0)
    sparse = isinstance(eqx.filter_eval_shape(pose, space.origin, data)[0].form, Sparse)
    by_values = len(axes) <= _FEW and optimizer is None and (sparse or adapts(estimate) or start.cost == math.inf)
    if sparse and optimizer is None and not by_values:
        log.check(validated_step(objective, start.position, given.get("groups")))
    elif not by_values:
        trials, converged = descend(objective, log.inland, optimizer, steps)
        log.confirm(trials)
        flat = all(not abs(trial.cost - trials[0].cost) > 1e-9 * abs(trials[0].cost) for trial in trials)
        by_values = flat and len(axes) <= _FEW
        if flat and not by_values and start.cost < math.inf:
            warn(
                "The search could not leave its start, where the risk has no slope. Use a metric without steps, such "
                "as log_loss, and start the hyperparameters where they affect the fit.",
                ReliabilityWarning,
            )
    if by_values:
        walk(log.profiled, start, np.eye(len(start.position), dtype=start.position.dtype)[axes])

    best, risk = log.best()
    result = Tuned(space.model(best.position), risk(detail), log.history(), converged=converged)
    warn_if_unreliable(result.risk)
    return result


def _require_tunable(space: Space, metric: Any) -> None:
    if metric is None and (own := [name for name in space.names if name.split(".")[0] == "loss"]):
        raise ValueError(
            f"over picks {own[0]}, but the default metric is the loss itself, so the search would only drive it to 0. "
            "Give a fixed metric, such as metric=metrics.squared_error."
        )
    penalty = space.origin.penalty
    if penalty is not None and penalty.strength == 0 and any(name.startswith("penalty.") for name in space.names):
        raise ValueError("over picks from a penalty whose strength is 0. Pick the strength too, or make it positive.")


class _Log:
    """Every trial in order, and the result of each whose risk has been checked.

    Attributes
    ----------
    inland
        The position that was last profiled, but off any plateau at the limit of the strengths, where nothing has slope.
    """

    def __init__(self, space: Space, arguments: tuple[Any, Any], estimate: functools.partial[Any]) -> None:
        self._space, self._arguments, self._estimate = space, arguments, estimate
        self._sign, self._trials = orientation(estimate.keywords.get("metric")), list[Trial]()
        self._checked: list[tuple[Trial, Callable[[Detail], Risk]]] = []
        self.inland = space.zero()

    def profiled(self, position: np.ndarray) -> Trial:
        """A checked trial, at the best overall strength if that may change."""
        model, scaling = self._space.model(position), self._space.scaling()
        if not scaling.any():
            return self.check(position)
        assert model.penalty is not None
        with quiet():
            tuned = tune_strength(model, *self._arguments, self._estimate, Detail.NONE)
        assert tuned.model.penalty is not None
        strengths, risks, best = tuned.history["strength"], tuned.history["risk"], float(tuned.model.penalty.strength)
        level = strengths[abs(risks - tuned.risk.value) <= 1e-2 * abs(tuned.risk.value)]
        inner = best if tuned.limit is None or not level.size else level[np.argmax(abs(np.log(level / best)))]
        shifts = np.nan_to_num(np.log(np.array([best, inner]) / float(model.penalty.strength)))
        position, self.inland = (position + shifts[:, None] * scaling).astype(position.dtype)
        return self._record(position, tuned.risk, lambda detail: self._risk(position)[1](detail))

    def check(self, position: np.ndarray) -> Trial:
        risk = self._risk(position)[1]
        return self._record(position, risk(Detail.NONE), risk)

    def confirm(self, trials: list[Trial]) -> None:
        """Check the best of a descent. It may have followed ALO's error, so if that is large, look back along it."""
        self._trials += trials[np.array_equal(trials[0].position, self._trials[-1].position) :]
        lows = np.minimum.accumulate([trial.cost for trial in trials])
        records, last = [trials[index] for index in np.unique(-lows, return_index=True)[1]], math.inf
        while records:
            doubted, risk = self._risk(records[-1].position)
            cost = self._record(records[-1].position, risk(Detail.NONE), risk, listed=doubted).cost
            if not doubted or last < cost < math.inf:
                return
            records, last = records[: len(records) // 2], cost

    def best(self) -> tuple[Trial, Callable[[Detail], Risk]]:
        return min(self._checked, key=lambda found: found[0].cost)

    def history(self) -> dict[str, np.ndarray]:
        positions, costs, df, refitted = map(np.array, zip(*self._trials, strict=True))
        risks, values = np.where(costs < np.inf, self._sign * costs, np.nan), map(self._space.values, positions)
        return {"values": np.array(list(values)), "risk": risks, "df": df, "refitted": refitted}

    def _risk(self, position: np.ndarray) -> tuple[bool, Callable[[Detail], Risk]]:
        return checked_risk(self._estimate, (self._space.model(position), *self._arguments), _TOLERANCE)

    def _record(self, position: np.ndarray, risk: Risk, full: Callable[[Detail], Risk], listed: bool = True) -> Trial:
        cost, df = self._sign * float(risk.value), math.nan if risk.df is None else float(risk.df)
        trial = Trial(position, math.inf if math.isnan(cost) else cost, df, int(np.count_nonzero(risk.refitted)))
        self._trials += [trial] * listed
        self._checked.append((trial, full))
        return trial

"""What a joint search has tried, and the best of what it has checked."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._metric import orientation
from .._risk.coupling import Detail
from .._risk.result import Risk
from .._status import quiet
from .confirm import LARGE
from .objective import Trial
from .review import checked_risk
from .space import Space
from .strength import tune_strength

_TOLERANCE = LARGE._replace(trusted=0.02)


class Log:
    """Every trial in order.

    Attributes
    ----------
    best, risk
        The best trial whose risk has been checked, and what gives its full result.
    inland
        Its position, but off any plateau at a limit of the strengths, where nothing has a slope.
    """

    best: Trial
    risk: Callable[[Detail], Risk]
    inland: np.ndarray

    def __init__(self, space: Space, arguments: tuple[Any, Any], estimate: functools.partial[Any]) -> None:
        self._space, self._arguments, self._estimate = space, arguments, estimate
        self._sign, self._trials = orientation(estimate.keywords.get("metric")), list[Trial]()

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
        position, inland = (position + shifts[:, None] * scaling).astype(position.dtype)
        trial = self._record(position, tuned.risk, lambda detail: self._risk(position)[1](detail))
        self.inland = inland if trial is self.best else self.inland
        return trial

    def check(self, position: np.ndarray) -> Trial:
        risk = self._risk(position)[1]
        return self._record(position, risk(Detail.NONE), risk)

    def confirm(self, trials: list[Trial]) -> None:
        """Check the best of a descent. It may have followed ALO's error, so if that is large, look back along it."""
        self._trials += trials[np.array_equal(trials[0].position, self.best.position) :]
        lows = np.minimum.accumulate([trial.cost for trial in trials])
        records, last = [trials[index] for index in np.unique(-lows, return_index=True)[1]], math.inf
        while records:
            doubted, risk = self._risk(records[-1].position)
            cost = self._record(records[-1].position, risk(Detail.NONE), risk, listed=doubted).cost
            if not doubted or last < cost < math.inf:
                return
            records, last = records[: len(records) // 2], cost

    def history(self) -> dict[str, np.ndarray]:
        positions, costs, df, refitted = map(np.array, zip(*self._trials, strict=True))
        risks, values = np.where(costs < np.inf, self._sign * costs, np.nan), map(self._space.values, positions)
        return {"values": np.array(list(values)), "risk": risks, "df": df, "refitted": refitted}

    def _risk(self, position: np.ndarray) -> tuple[bool, Callable[[Detail], Risk]]:
        return checked_risk(self._estimate, (self._space.model(position), *self._arguments), _TOLERANCE)

    def _record(self, position: np.ndarray, risk: Risk, full: Callable[[Detail], Risk], listed: bool = True) -> Trial:
        cost, df = self._sign * float(risk.value), math.nan if risk.df is None else float(risk.df)
        trial = Trial(position, math.inf if math.isnan(cost) else cost, df, int(np.count_nonzero(risk.refitted)))
        if not self._trials or trial.cost < self.best.cost:
            self.best, self.risk, self.inland = trial, full, position
        self._trials += [trial] * listed
        return trial

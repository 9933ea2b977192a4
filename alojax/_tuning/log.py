"""What a joint search has tried, the best of what it has checked, and the search by values alone."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from .._cv.estimator import Estimator
from .._data.status import quiet
from .._data.types import ArrayLike, MatrixLike
from .._model.metric import orientation
from .._risk.covariance import Detail
from .._risk.risk import Risk
from .objective import Trial
from .review import EstimatorReview
from .space import REACH, Space
from .strength import tune_strength

_STRIDES, _GAIN = (2.0, 1.0, 0.5), 1e-4


class SearchLog:
    """Every trial in order.

    Attributes
    ----------
    best, risk
        The best trial whose risk has been checked, and what gives its full result.
    interior
        Where a descent begins: at the best, but off any plateau at a limit of the strengths, where nothing has a slope.
    """

    best: Trial
    risk: Callable[[Detail], Risk]
    interior: np.ndarray

    def __init__(self, space: Space, arguments: tuple[MatrixLike, ArrayLike], estimator: Estimator) -> None:
        self._space, self._arguments, self.estimator = space, arguments, estimator
        self._sign, self._trials = orientation(estimator.metric), list[Trial]()

    def with_weights(self, weights: ArrayLike) -> "SearchLog":
        """An empty log, for a search of other rows whose choices no refits check."""
        return SearchLog(self._space, self._arguments, self.estimator.replace(weights=weights, tolerance=None))

    def search_axes(self, directions: np.ndarray | None = None) -> None:
        """Search by values alone, for a risk that jumps or has no slope. By default, along each coordinate.

        It goes both ways along each direction while the risk falls, in ever shorter strides.
        """
        best = start = self.best
        if directions is None:
            directions = np.eye(len(start.position), dtype=start.position.dtype)[self._space.axes()]
        for stride, direction in itertools.product(_STRIDES, directions):
            origin, is_first = best, stride == _STRIDES[0]
            for sign in (1, -1):
                last, misses = origin, 0
                # The first pass looks past one rise and over any plateau, since it is the only one that goes far.
                for _ in range(int(REACH / stride)):
                    before, last = last, self.profiled(last.position + sign * stride * direction)
                    if last.cost + _GAIN * abs(last.cost) < best.cost:
                        best, misses = last, 0
                    elif not (is_first and abs(last.cost - before.cost) <= _GAIN * abs(start.cost) < np.inf):
                        misses += 1
                    if misses == 1 + is_first:
                        break

    def profiled(self, position: np.ndarray) -> Trial:
        """A checked trial, at the best overall strength if that may change."""
        trial, interior = self._profiled(position)
        self.interior = interior if trial is self.best else self.interior
        return trial

    def descend_from(self, position: np.ndarray) -> None:
        """As `profiled`, and let the next descent begin there even if it is not the best."""
        self.interior = self._profiled(position)[1]

    def _profiled(self, position: np.ndarray) -> tuple[Trial, np.ndarray]:
        model, scaling = self._space.model(position), self._space.scaling()
        if not scaling.any():
            return self.check(position), position
        assert model.penalty is not None
        with quiet():
            tuned = tune_strength(model, *self._arguments, self.estimator, Detail.NONE)
        assert tuned.model.penalty is not None
        strengths, risks, best = tuned.history["strength"], tuned.history["risk"], float(tuned.model.penalty.strength)
        level = strengths[abs(risks - tuned.risk.value) <= 1e-2 * abs(float(tuned.risk.value))]
        inner = best if tuned.limit is None or not level.size else level[np.argmax(abs(np.log(level / best)))]
        shifts = np.nan_to_num(np.log(np.array([best, inner]) / float(model.penalty.strength)))
        position, interior = (position + shifts[:, None] * scaling).astype(position.dtype)
        return self._record(position, tuned.risk, lambda detail: self._risk(position)[1](detail)), interior

    def strengthen(self) -> None:
        """Move the best to the greatest overall strength that is within one standard error of it."""
        model = self._space.model(self.best.position)
        with quiet():
            tuned = tune_strength(model, *self._arguments, self.estimator, Detail.NONE, rule="1se")
        assert model.penalty is not None and tuned.model.penalty is not None
        shift = math.log(tuned.model.penalty.strength / model.penalty.strength)
        position = self.best.position + shift * self._space.scaling()
        self.risk = self._risk(position)[1]
        self.best = self._record(position, self.risk(Detail.NONE), self.risk)

    def check(self, position: np.ndarray) -> Trial:
        risk = self._risk(position)[1]
        return self._record(position, risk(Detail.NONE), risk)

    def confirm(self, trials: list[Trial], end: np.ndarray | None = None) -> None:
        """Check the best of a descent, or its ``end``. If ALO's error is large there, check earlier trials too."""
        self._trials += trials[np.array_equal(trials[0].position, self.best.position) :]
        trials = trials if end is None else [trial for trial in trials if trial.position is end]
        lows = np.minimum.accumulate([trial.cost for trial in trials])
        records, last = [trials[index] for index in np.unique(-lows, return_index=True)[1]], math.inf
        while records:
            repaired, risk = self._risk(records[-1].position)
            cost = self._record(records[-1].position, risk(Detail.NONE), risk, listed=repaired).cost
            if not repaired or last < cost < math.inf:
                return
            records, last = records[: len(records) // 2], cost

    def history(self) -> dict[str, np.ndarray]:
        positions, costs, df, refitted = map(np.array, zip(*self._trials, strict=True))
        risks, values = np.where(costs < np.inf, self._sign * costs, np.nan), map(self._space.values, positions)
        return {"values": np.array(list(values)), "risk": risks, "df": df, "refitted": refitted}

    def _risk(self, position: np.ndarray) -> tuple[bool, Callable[[Detail], Risk]]:
        """Whether ALO had to be repaired, and what gives the result."""
        review = EstimatorReview(self.estimator, (self._space.model(position), *self._arguments))
        if (tolerance := self.estimator.tolerance) is None:
            return False, review.risk
        plain = review.risk(Detail.NONE)
        review.check(tolerance)
        return review.risk(Detail.NONE) is not plain, review.risk

    def _record(self, position: np.ndarray, risk: Risk, full: Callable[[Detail], Risk], listed: bool = True) -> Trial:
        cost, df = self._sign * float(risk.value), math.nan if risk.df is None else float(risk.df)
        trial = Trial(position, math.inf if math.isnan(cost) else cost, df, int(np.count_nonzero(risk.refitted)))
        if not self._trials or trial.cost < self.best.cost:
            self.best, self.risk, self.interior = trial, full, position
        self._trials += [trial] * listed
        return trial

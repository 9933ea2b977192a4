"""Gradient descent on the risk.

Python runs the loop, so each fit starts from the last and a failed step is shortened.
"""

import math

import numpy as np

from .objective import Trial, TrialWithSlope
from .optimizers import Lbfgs, Optimizer
from .requests import Asking, SlopeRequest
from .space import REACH, Space

_LONGEST_STEP, _SHORTEST_STEP = 1.5, 1e-3
_GAIN = 1e-5
"""A search ends if a few steps lower the cost by less than this share, times √(number of hyperparameters)."""
_SURE_GAIN = 1e-4
"""A search with the user's optimizer goes on if one plain gradient step would lower the cost by this share."""
_STAGES, _FIRST_SHRINKAGE, _RELAXATION = 12, 0.6, 3.0
"""The shrinkage starts at this share of the steepest slope, and each stage divides it by `_RELAXATION`."""
_STAGE_GAIN, _STAGE_STEP = 0.05, 0.03
"""A stage ends once two steps have added only this share to its gain. None of its steps is shorter than this."""
_LAST_GAIN = 1e-4
"""The last stage is the one that adds only this share to the gain of those before it."""
_SMOOTHING = 0.3


def descend(
    space: Space, start: np.ndarray, optimizer: Optimizer | None, steps: int
) -> Asking[tuple[list[Trial], bool]]:
    """Minimize the cost from a start. Returns all trials, and whether it stopped falling within the ``steps``.

    With no optimizer it uses L-BFGS, and takes only steps that lower the cost.
    """
    strict, window = optimizer is None, 3 if optimizer is None else 25
    run, method = Descent(space, (yield SlopeRequest(start))), optimizer or Lbfgs()
    if not run.has_slope:
        return run.trials, True

    lows, gain, forgets = [run.here.trial.cost], _GAIN * len(start) ** 0.5, True
    for _ in range(steps):
        if fresh := forgets:
            method.reset()
        slope, step = run.here.slope, method.step(run.here)
        longest = float(abs(step).max())
        if longest > _LONGEST_STEP or (strict and fresh and longest > 0):
            step = step / longest * _LONGEST_STEP
        moved = yield from run.advance(step, strict)
        # L-BFGS keeps only steps over which the risk curved upward. After any other, its memory is out of date.
        stalls = (strict or longest < _SHORTEST_STEP) and (run.here.slope - slope) @ step <= 0
        forgets = not moved or (stalls and method.is_quasi_newton)
        lows.append(least := min(lows[-1], run.here.trial.cost))
        if (fresh and not moved) or (len(lows) > window and lows[-window - 1] - least <= gain * abs(least)):
            if (yield from run.retreat(least - gain * abs(least))):
                forgets = True
            # An optimizer may be warming up or accumulating gradients, so short steps do not show a minimum.
            elif strict or not moved or not (yield from run.can_descend(least - _SURE_GAIN * abs(least))):
                return run.trials, True
            lows = [run.here.trial.cost]
    return run.trials, False


class Descent:
    """Minimizes ``risk(t) + shrinkage · distance(t − start)`` over the position ``t``, with `_distance`.

    The shrinkage is 0 except in `next_stage`. The risk is that without the ``absent`` rows.

    Attributes
    ----------
    here
        The current point. Its cost and slope include the shrinkage.
    trials
        All that were tried, with the risk alone.
    converged
        False if a stage ran out of steps.
    """

    def __init__(self, space: Space, start: TrialWithSlope, absent: np.ndarray | None = None) -> None:
        self._start, self._absent, self._levels = start.trial.position, absent, space.levels()
        self.here, self.trials, self.converged = start, [start.trial], True
        self._method, self._shrinkage = Lbfgs(), 0.0
        strongest = _FIRST_SHRINKAGE * float(abs(start.slope).max())
        self._stages = [strongest / _RELAXATION**stage for stage in range(_STAGES * self.has_slope)]

    @property
    def has_slope(self) -> bool:
        return bool(self.here.trial.cost < math.inf and self.here.slope.any())

    def next_stage(self, steps: int) -> Asking[bool]:
        """Go to the minimum under less shrinkage, in at most this many steps. Returns False if no stage was left."""
        if not self._stages:
            return False
        shrinkage = self._stages.pop(0)
        self.here, self._shrinkage = self._shrunk(self.here, shrinkage - self._shrinkage), shrinkage
        first = self.here.trial.cost
        self._method.restart(_SMOOTHING / shrinkage)
        self.converged &= yield from self._minimize(steps)
        if first - self.here.trial.cost < _LAST_GAIN * (self.trials[0].cost - first):
            self._stages.clear()
        return True

    def advance(self, step: np.ndarray, downhill: bool, shortest: float = _SHORTEST_STEP) -> Asking[bool]:
        """Backtrack along a step until the fit succeeds and, if that is required, the objective falls."""
        trial, slope = self.here.trial, self.here.slope
        while not (yield from self._move(step, trial.cost + 1e-4 * min(slope @ step, 0) if downhill else np.inf)):
            if not abs(step).max() > shortest:
                return False
            step = step / 3
        return True

    def retreat(self, bound: float) -> Asking[bool]:
        """Move back the coordinates that went far and whose slope points back. Returns whether that beat ``bound``.

        On a logarithmic scale their slope is too small for a gradient step to do that.
        """
        back = self._start - self.here.trial.position
        back = back * ((back * self.here.slope < 0) & (abs(back) > _LONGEST_STEP))
        if not back.any():
            return False
        return (yield from self._move(0.75 * back, bound)) or (yield from self._move(0.5 * back, bound))

    def can_descend(self, bound: float) -> Asking[bool]:
        """Whether a plain gradient step, long or short, would end below ``bound``. The step is not taken."""
        trial, slope, solution, _ = self.here
        heading = -slope / (abs(slope).max() or 1)
        for length in (1, 0.1):
            if (yield SlopeRequest(trial.position + length * heading, solution, self._absent)).trial.cost < bound:
                return True
        return False

    def _minimize(self, steps: int) -> Asking[bool]:
        """Minimize roughly, by L-BFGS. Returns whether this many steps were enough."""
        costs, fresh = [self.here.trial.cost], False
        for _ in range(steps):
            slope, step = self.here.slope, self._method.step(self.here)
            step = step * (_LONGEST_STEP / max(float(abs(step).max()), _LONGEST_STEP))
            moved = yield from self.advance(step, True, _STAGE_STEP)
            if fresh and not moved:
                return True
            if fresh := not moved or (self.here.slope - slope) @ step <= 0:
                self._method.reset()
            costs.append(self.here.trial.cost)
            if len(costs) > 2 and costs[-3] - costs[-1] <= _STAGE_GAIN * (costs[0] - costs[-1]):
                return True
        return False

    def _move(self, step: np.ndarray, bound: float) -> Asking[bool]:
        """Try a step, clipped to the `REACH` of the start. Take it, and return True, if its cost is below ``bound``."""
        position = np.clip(self.here.trial.position + step, self._start - REACH, self._start + REACH)
        there = yield SlopeRequest(position, self.here.solution, self._absent)
        self.trials.append(there.trial)
        there = self._shrunk(there, self._shrinkage) if self._shrinkage else there
        self.here = there if there.trial.cost < bound else self.here
        return there is self.here

    def _shrunk(self, found: TrialWithSlope, shrinkage: float) -> TrialWithSlope:
        """The trial with the term ``shrinkage · distance`` added to its cost and its slope."""
        distance, slope = _distance(found.trial.position - self._start, self._levels)
        trial = found.trial._replace(cost=found.trial.cost + shrinkage * distance)
        return found._replace(trial=trial, slope=found.slope + shrinkage * slope)


def _distance(move: np.ndarray, levels: list[np.ndarray]) -> tuple[float, np.ndarray]:
    """``Σ √(c² + (moveⱼ − m)²) − c`` with ``c = _SMOOTHING``, and its gradient.

    It is an ℓ1 norm with a rounded kink, so a few coordinates can go far while the others stay together. Each of the
    ``levels`` marks coordinates that share an ``m``, which is the one of at least 0 that minimizes the sum. So it costs
    nothing to make the whole fit smoother. For other coordinates ``m`` is 0.
    """
    apart = np.array(move)
    for mask in levels:
        level = np.median(move[mask])
        for _ in range(15):  # iteratively reweighted least squares
            weights = 1 / np.hypot(_SMOOTHING, move[mask] - level)
            level = weights @ move[mask] / weights.sum()
        apart[mask] -= max(level, 0)
    roots = np.hypot(_SMOOTHING, apart)
    return float(np.sum(roots - _SMOOTHING)), apart / roots

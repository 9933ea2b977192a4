"""Gradient descent on the risk from the host, so that each fit starts from the last and a failed step is shortened."""

import math
from collections.abc import Iterator

import numpy as np

from .._backend.progress import progress
from .objective import Objective, Trial, TrialWithSlope
from .optimizers import Lbfgs, Optimizer
from .space import REACH

_LONGEST_STEP, _SHORTEST_STEP = 1.5, 1e-3
_GAIN = 1e-5
"""Times the root of the number of hyperparameters: the relative gain over a few steps below which a search is over."""
_SURE_GAIN = 1e-4
"""A relative gain, from one step down the slope, that shows a search not to be over."""
_STAGES, _FIRST_SHRINKAGE, _RELAXATION = 12, 0.6, 3.0
"""The shrinkage starts at this share of the steepest slope, and each stage divides it by `_RELAXATION`."""
_STAGE_GAIN, _STAGE_STEP = 0.05, 0.03
"""A stage ends once two steps have added only this share to its gain. None of its steps is shorter than this."""
_LAST_GAIN = 1e-4
"""The last stage is the one that adds only this share to the gain of those before it."""
_SMOOTHING = 0.3


def descend(
    objective: Objective, start: np.ndarray, optimizer: Optimizer | None, steps: int
) -> tuple[list[Trial], bool]:
    """The trials, and whether they stopped gaining. With no optimizer, L-BFGS takes only descent steps."""
    strict, window = optimizer is None, 3 if optimizer is None else 25
    run, method = Descent(objective, start), optimizer or Lbfgs()
    if not run.has_slope:
        return run.trials, True

    lows, gain, forgets = [run.here.trial.cost], _GAIN * len(start) ** 0.5, True
    with progress("tune", steps, "steps") as bar:
        for _ in range(steps):
            if fresh := forgets:
                method.reset()
            slope, step = run.here.slope, method.step(run.here)
            longest = float(abs(step).max())
            if longest > _LONGEST_STEP or (strict and fresh and longest > 0):
                step = step / longest * _LONGEST_STEP
            moved = run.advance(step, strict)
            # L-BFGS keeps only steps over which the risk curved upward. After any other, its memory is out of date.
            stalls = (strict or longest < _SHORTEST_STEP) and (run.here.slope - slope) @ step <= 0
            forgets = not moved or (stalls and method.is_quasi_newton)
            lows.append(min(lows[-1], run.here.trial.cost))
            if (fresh and not moved) or (len(lows) > window and lows[-window - 1] - lows[-1] <= gain * abs(lows[-1])):
                if run.retreat(lows[-1] - gain * abs(lows[-1])):
                    forgets = True
                # An optimizer may be warming up or accumulating gradients, so short steps do not show a minimum.
                elif strict or not moved or not run.can_descend(lows[-1] - _SURE_GAIN * abs(lows[-1])):
                    return run.trials, True
                lows = [run.here.trial.cost]
            bar.update()
    return run.trials, False


class Descent:
    """Minimizes ``risk(t) + shrinkage · distance(t − start)`` over the position ``t``, with `_distance`.

    The shrinkage is 0 except in `stages`.

    Attributes
    ----------
    here
        The current point. Its cost and slope include the shrinkage.
    trials
        All that were tried, with the risk alone.
    converged
        False if a stage ran out of steps.
    """

    def __init__(self, objective: Objective, start: np.ndarray) -> None:
        self._objective, self._start, self._shrinkage = objective, start, 0.0
        self._levels = objective.space.levels()
        self.here = objective.at(start)
        self.trials, self.converged = [self.here.trial], True

    @property
    def has_slope(self) -> bool:
        return bool(self.here.trial.cost < math.inf and self.here.slope.any())

    def stages(self, steps: int) -> Iterator[TrialWithSlope]:
        """The minima under ever less shrinkage, each found from the one before in at most this many steps."""
        method, steepest = Lbfgs(), float(abs(self.here.slope).max())
        if not self.has_slope:
            return
        for shrinkage in _FIRST_SHRINKAGE * steepest / _RELAXATION ** np.arange(_STAGES):
            self.here, self._shrinkage = self._shrunk(self.here, shrinkage - self._shrinkage), shrinkage
            first = self.here.trial.cost
            method.restart(_SMOOTHING / shrinkage)
            self.converged &= self._minimize(method, steps)
            yield self.here
            if first - self.here.trial.cost < _LAST_GAIN * (self.trials[0].cost - first):
                return

    def advance(self, step: np.ndarray, downhill: bool, shortest: float = _SHORTEST_STEP) -> bool:
        """Backtrack along a step until the fit succeeds and, if that is required, the objective falls."""
        trial, slope = self.here.trial, self.here.slope
        while not self._move(step, trial.cost + 1e-4 * min(slope @ step, 0) if downhill else np.inf):
            if not abs(step).max() > shortest:
                return False
            step = step / 3
        return True

    def retreat(self, bound: float) -> bool:
        """Move back the coordinates that overshot. On a logarithmic scale their slope is too small to do that."""
        back = self._start - self.here.trial.position
        back = back * ((back * self.here.slope < 0) & (abs(back) > _LONGEST_STEP))
        return bool(back.any()) and any(self._move(share * back, bound) for share in (0.75, 0.5))

    def can_descend(self, bound: float) -> bool:
        """Whether a plain step down the slope, long or short, would end below ``bound``. It is not taken."""
        trial, slope, solution, _ = self.here
        heading = -slope / (abs(slope).max() or 1)
        return any(
            self._objective.at(trial.position + length * heading, solution).trial.cost < bound for length in (1, 0.1)
        )

    def _minimize(self, method: Lbfgs, steps: int) -> bool:
        """Roughly, by L-BFGS. Returns whether this many steps were enough."""
        costs, fresh = [self.here.trial.cost], False
        for _ in range(steps):
            slope, step = self.here.slope, method.step(self.here)
            step = step * (_LONGEST_STEP / max(float(abs(step).max()), _LONGEST_STEP))
            moved = self.advance(step, True, _STAGE_STEP)
            if fresh and not moved:
                return True
            if fresh := not moved or (self.here.slope - slope) @ step <= 0:
                method.reset()
            costs.append(self.here.trial.cost)
            if len(costs) > 2 and costs[-3] - costs[-1] <= _STAGE_GAIN * (costs[0] - costs[-1]):
                return True
        return False

    def _move(self, step: np.ndarray, bound: float) -> bool:
        position = np.clip(self.here.trial.position + step, self._start - REACH, self._start + REACH)
        there = self._objective.at(position, self.here.solution)
        self.trials.append(there.trial)
        there = self._shrunk(there, self._shrinkage)
        self.here = there if there.trial.cost < bound else self.here
        return there is self.here

    def _shrunk(self, found: TrialWithSlope, shrinkage: float) -> TrialWithSlope:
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

"""Gradient descent on the risk from the host, so that each fit starts from the last and a failure is stepped back."""

from typing import Any

import numpy as np

from .._backend.progress import progress
from .objective import Objective, Trial
from .optimizers import FromOptax, Lbfgs, Optimizer
from .space import REACH

_LONGEST_STEP, _SHORTEST_STEP = 1.5, 1e-3
_GAIN = 1e-5
"""Times the root of the number of hyperparameters: the relative gain over a few steps below which a search is over."""
_SURE_GAIN = 1e-4
"""A relative gain, from one step down the slope, that shows a search not to be over."""


def descend(objective: Objective, start: np.ndarray, optimizer: Any, steps: int) -> tuple[list[Trial], bool]:
    """The trials, and whether they stopped gaining. With no optimizer, L-BFGS takes only steps that go down."""
    strict, window = optimizer is None, 3 if optimizer is None else 25
    if not strict and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer is {optimizer!r}, and must be one from optax, such as optax.adam(0.1).")
    run = _Run(objective, start)
    lows = [run.here.trial.cost]
    if lows[0] == np.inf or not run.here.slope.any():
        return run.trials, True

    method: Optimizer = Lbfgs() if strict else FromOptax(optimizer, objective, abs(lows[0]) or 1)
    gain, forgets = _GAIN * len(start) ** 0.5, True
    with progress("tune", steps, "steps") as bar:
        for _ in range(steps):
            if fresh := forgets:
                method.reset()
            slope, step = run.here.slope, method.step(run.here)
            longest = float(abs(step).max())
            if longest > _LONGEST_STEP or (strict and fresh and longest > 0):
                step = step / longest * _LONGEST_STEP
            moved = run.advance(step, strict)
            # L-BFGS can only remember a step over which the risk curved upward. After another it stalls or climbs.
            stalls = (strict or longest < _SHORTEST_STEP) and (run.here.slope - slope) @ step <= 0
            forgets = not moved or (stalls and method.is_quasi_newton)
            lows.append(min(lows[-1], run.here.trial.cost))
            if (fresh and not moved) or (len(lows) > window and lows[-window - 1] - lows[-1] <= gain * abs(lows[-1])):
                if run.retreat(lows[-1] - gain * abs(lows[-1])):
                    forgets = True
                # An optimizer may be warming up or gathering gradients, so its own pace says nothing of a minimum.
                elif strict or not moved or not run.can_descend(lows[-1] - _SURE_GAIN * abs(lows[-1])):
                    return run.trials, True
                lows = [run.here.trial.cost]
            bar.update()
    return run.trials, False


class _Run:
    """Where a descent is, and all that it has tried."""

    def __init__(self, objective: Objective, start: np.ndarray) -> None:
        self._objective, self._start = objective, start
        self.here = objective.at(start)
        self.trials = [self.here.trial]

    def advance(self, step: np.ndarray, downhill: bool) -> bool:
        """Take as much of a step as can be fitted and, if so asked, goes down."""
        trial, slope = self.here.trial, self.here.slope
        while not self._move(step, trial.cost + 1e-4 * min(slope @ step, 0) if downhill else np.inf):
            if not abs(step).max() > _SHORTEST_STEP:
                return False
            step = step / 3
        return True

    def retreat(self, bound: float) -> bool:
        """Bring back the coordinates that overshot, since on a logarithmic scale their slope is too slight to."""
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

    def _move(self, step: np.ndarray, bound: float) -> bool:
        position = np.clip(self.here.trial.position + step, self._start - REACH, self._start + REACH)
        there = self._objective.at(position, self.here.solution)
        self.trials.append(there.trial)
        self.here = there if there.trial.cost < bound else self.here
        return there is self.here

"""Gradient descent on the risk from the host, so that each fit starts from the last and a failure is stepped back."""

import functools
from typing import Any

import numpy as np
from jax import Array

from .._batch import progress
from .._precision import compiled
from .._solve.fit import Fit
from .objective import Objective, Trial
from .space import REACH

_LONGEST_STEP, _SHORTEST_STEP = 1.5, 1e-3
_GAIN = 1e-5
"""Times the root of the number of hyperparameters: the relative gain over a few steps below which a search is over."""


def descend(objective: Objective, start: np.ndarray, optimizer: Any, steps: int) -> tuple[list[Trial], bool]:
    """The trials, and whether they stopped gaining. With no optimizer, L-BFGS takes only steps that go down."""
    import optax  # slow to import

    strict, window = optimizer is None, 3 if optimizer is None else 25
    if not strict and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer is {optimizer!r}, and must be one from optax, such as optax.adam(0.1).")
    optimizer = _lbfgs() if strict else optax.with_extra_args_support(optimizer)

    here, slope, fit = objective.at(start, objective.no_fit())
    trials, lows, state = [here], [here.cost], None
    if here.cost == np.inf or not slope.any():
        return trials, True
    unit = np.asarray(abs(here.cost) or 1, start.dtype)
    with progress("tune", steps, "steps") as bar:
        for _ in range(steps):
            bar.update()
            fresh, cost = state is None, np.asarray(here.cost, start.dtype)
            state = _init(optimizer, here.position) if fresh else state
            step, state = _update(optimizer, state, objective, here.position, cost, slope, unit, fit)
            step = np.asarray(step)
            longest = abs(step).max()
            if longest > _LONGEST_STEP or (strict and fresh and longest > 0):
                step = step * (_LONGEST_STEP / longest)

            while True:
                position = np.clip(here.position + step, start - REACH, start + REACH)
                trial, new_slope, new_fit = objective.at(position, fit)
                trials.append(trial)
                accepted = trial.cost < (here.cost + 1e-4 * min(slope @ step, 0) if strict else np.inf)
                if accepted or not abs(step).max() > _SHORTEST_STEP:
                    break
                step = step / 3

            if not accepted and (fresh or not strict):
                return trials, True
            # L-BFGS can only remember a step over which the risk curved upward.
            state = None if strict and not (accepted and (new_slope - slope) @ step > 0) else state
            if accepted:
                here, slope, fit = trial, new_slope, new_fit
            lows.append(min(lows[-1], here.cost))
            if len(lows) > window and lows[-window - 1] - lows[-1] <= _GAIN * len(start) ** 0.5 * abs(lows[-1]):
                return trials, True
    return trials, False


@functools.cache
def _lbfgs() -> Any:
    import optax

    return optax.lbfgs(linesearch=None)


@compiled
def _init(optimizer: Any, position: Array) -> Any:
    return optimizer.init(position)


@compiled
def _update(
    optimizer: Any, state: Any, objective: Objective, position: Array, cost: Array, slope: Array, unit: Array, near: Fit
) -> tuple[Array, Any]:
    def value(position: Array) -> Array:
        return objective.cost(position, near)[0] / unit

    return optimizer.update(slope / unit, state, position, value=cost / unit, grad=slope / unit, value_fn=value)

"""A search of a few hyperparameters by values alone, for a risk that jumps or has no slope."""

from collections.abc import Callable

import numpy as np

from .objective import Trial
from .space import REACH

_STRIDES = (2.0, 1.0, 0.5)
_GAIN = 1e-4


def coordinate_search(evaluate: Callable[[np.ndarray], Trial], start: Trial, directions: np.ndarray) -> None:
    """Go both ways along each direction while that pays, in ever shorter strides. ``evaluate`` keeps the record."""
    best = start
    for stride in _STRIDES:
        for direction in directions:
            origin = best
            for sign in (1, -1):
                last, misses = origin, 0
                # The first pass looks past one rise and over any plateau, since it is the only one that goes far.
                for _ in range(int(REACH / stride)):
                    before, last = last, evaluate(last.position + sign * stride * direction)
                    if last.cost + _GAIN * abs(last.cost) < best.cost:
                        best, misses = last, 0
                    elif stride < _STRIDES[0] or not abs(last.cost - before.cost) <= _GAIN * abs(start.cost) < np.inf:
                        misses += 1
                    if misses == (2 if stride == _STRIDES[0] else 1):
                        break

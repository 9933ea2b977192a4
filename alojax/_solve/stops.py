"""What every fast path returns, and how much rounding it may keep."""

from typing import Any, NamedTuple

import numpy as np

from .._precision import by_precision, working_dtype

COARSE_ERROR = 3e-5
"""The rounding tolerated in leverages from a float32 Hessian. It mostly averages out of a risk."""


def tolerated_error() -> float:
    """The relative rounding error beyond which a fast path defers to the general solver."""
    return by_precision(1e-7, 3e-4)


def is_worth_coarsening(size: int, rows: int) -> bool:
    """Whether to form a Hessian in float32, at twice the speed. Gradients, and so the solution, stay in float64."""
    return working_dtype() == np.float64 and rows * size**2 > 1e8


class Stops(NamedTuple):
    """Solutions at some strengths, as JAX or NumPy arrays with a leading axis over the strengths.

    Attributes
    ----------
    theta, z
        The coordinates and the predictions.
    g, d, q
        Each row's weighted first and second derivatives of the loss, and ``xᵢᵀGxᵢ``.
    error
        The estimated rounding error over what is tolerated, and infinite if the solution is not optimal.
    """

    theta: Any
    z: Any
    g: Any
    d: Any
    q: Any
    error: Any

"""What a solver returns that has leverages of its own."""

from typing import NamedTuple

from .._backend.arrays import Array, greatest_of_each


class PathSolutions(NamedTuple):
    """Solutions at some strengths, with a leading axis over those.

    Attributes
    ----------
    theta, z
        The coordinates and the predictions.
    g, d, q
        Each row's weighted first and second derivatives of the loss, and ``xᵢᵀGxᵢ``.
    error
        The estimated rounding error over what is tolerated, and infinite if the solution is not optimal.
    reach
        The share of that error which can reach each row's leverage and prediction.
    """

    theta: Array
    z: Array
    g: Array
    d: Array
    q: Array
    error: Array
    reach: Array | float = 1.0


def is_tolerated(error: Array, slacks: Array, reach: Array | float) -> Array:
    """For each strength, whether its ``error`` is tolerated, also where the rows' ``slacks`` magnify it.

    A slack is what the leverage that leaves with a row lacks of 1.
    """
    return error < -greatest_of_each(-slacks / reach, -1)

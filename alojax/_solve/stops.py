"""What every fast path returns."""

from typing import Any, NamedTuple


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

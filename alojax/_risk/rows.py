"""The result of ALO for each row."""

from typing import NamedTuple

from .._backend.arrays import Array


class Replicates(NamedTuple):
    """Held-out predictions from randomized leverages, stacked as `Probed.row_variances` stacks those.

    Also the probes' count.
    """

    predictions: Array
    probes: Array


class Rows(NamedTuple):
    """Each row's prediction from the full fit, its held-out prediction (NaN if undetermined), and its leverage."""

    fitted: Array
    predictions: Array
    leverage: Array
    replicates: Replicates | None = None

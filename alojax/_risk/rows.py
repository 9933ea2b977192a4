"""What leaving out gives for each row."""

from typing import NamedTuple

from .._backend.arrays import Array


class Replicates(NamedTuple):
    """Held-out predictions from randomized leverages, as `Probes.row_variances` lists them, and how many probes."""

    predictions: Array
    probes: Array


class Rows(NamedTuple):
    """Each row's prediction from the full fit, its held-out prediction (NaN if undetermined), and its leverage."""

    fitted: Array
    predictions: Array
    leverage: Array
    replicates: Replicates | None = None

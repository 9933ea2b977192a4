"""Which rows of a `Risk` are dependent. It is stored with the risk, so that `rescore` can compute a standard error."""

import numbers
from typing import NamedTuple

import numpy as np

from ..._data.types import ArrayLike
from ..._inputs.neighbors import Neighbors, matrix_of, neighborhoods, pairs_of
from ..._inputs.sets import Sets
from ..._inputs.splits import as_groups


class Observations(NamedTuple):
    """The groups or neighbors of a risk's rows, as a static field. Indices are stored as the bytes of int32 arrays.

    Attributes
    ----------
    frequency, blocks
        As in `Scorer`.
    dependent
        Whether there were groups or neighbors. One of the three fields below then describes them.
    labels
        Each row's group.
    window, neighborhoods
        The number of neighbors on each side, or else the rows and the columns of their matrix.
    """

    frequency: bool
    blocks: int
    dependent: bool
    labels: bytes | None = None
    window: int | None = None
    neighborhoods: tuple[bytes, bytes] | None = None

    def with_groups(self, groups: ArrayLike | Neighbors | None, rows: int) -> "Observations":
        """Fill in the groups or neighbors from the public call's argument, which compiled code does not see."""
        if not (self.dependent and self.lacks_groups) or groups is None:
            return self
        if not isinstance(groups, Neighbors):
            split = as_groups(groups, rows)
            return self._replace(labels=split and _as_bytes(split.sets.labels))
        if isinstance(groups.given, numbers.Integral):
            return self._replace(window=int(groups.given))
        owners, members = pairs_of(neighborhoods(groups, rows)[0])
        return self._replace(neighborhoods=(_as_bytes(owners), _as_bytes(members)))

    def groups(self, rows: int) -> Sets | None:
        """The sets of rows that left together, or None for single rows."""
        given: ArrayLike | Neighbors | None = None
        if self.labels is not None:
            given = np.frombuffer(self.labels, np.int32)
        elif self.window is not None:
            given = Neighbors(self.window)
        elif self.neighborhoods is not None:
            owners, members = (np.frombuffer(each, np.int32) for each in self.neighborhoods)
            given = Neighbors(matrix_of(owners, members, rows))
        split = as_groups(given, rows)
        return split and split.sets

    @property
    def lacks_groups(self) -> bool:
        return self.labels is None and self.window is None and self.neighborhoods is None

    def __repr__(self) -> str:
        return "Observations(...)"


def recorded(observations: Observations | None) -> Observations:
    """Return the observations, or raise if the risk did not record them."""
    if observations is None or (observations.dependent and observations.lacks_groups):
        raise ValueError(
            "This risk does not record which of its rows are dependent, as none that alojax 0.2 stored does. Estimate "
            "it again, or call score for the value alone."
        )
    return observations


def _as_bytes(indices: ArrayLike) -> bytes:
    return np.asarray(indices, np.int32).tobytes()

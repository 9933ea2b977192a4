"""A model and its data as a diagnosis sees them, and the words for their rows and columns."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array
from ..._backend.choice import backend_for, running_on
from ..._backend.precision import in_float64
from ..._backend.sharding import is_sharded
from ..._data.names import Columns
from ..._data.status import is_quiet
from ..._inputs.checks import Data
from ..._inputs.sizes import is_sparse
from ..._model.model import Model
from ...penalties._forms import Nonsmooth, Structured, as_structured
from ..optimum import solve
from ..problem import Problem, pose

MOST_ENTRIES = 4 * 10**6
"""No larger part of X is written out or factored for the sake of a message."""
_LISTED = 5


class Case(NamedTuple):
    """The checked arguments of a call, and the labels of X's columns if it had any. No result keeps one."""

    model: Model
    data: Data
    columns: Columns | None = None


class Evidence:
    """A case in float64, on the rows that have weight.

    Attributes
    ----------
    rows
        Their numbers in the data.
    """

    def __init__(self, case: Case) -> None:
        model, data = in_float64((case.model, case.data))
        self.model, self.rows, self._columns = model, np.flatnonzero(data.weights > 0), case.columns
        self.data = data if len(self.rows) == len(data.y) else Data(*(array[self.rows] for array in data))
        self.problem: Problem = pose(model, self.data)[0]

    @property
    def has_columns(self) -> bool:
        """Whether the coordinates are X's columns, and not a kernel's features."""
        return self.model.kernel is None

    @functools.cached_property
    def unpenalized(self) -> np.ndarray:
        """The columns whose coefficients can grow at no cost."""
        problem, count = self.problem, self.problem.design.size - self.problem.intercept
        form = as_structured(problem.form, count)
        if not self.has_columns or problem.strength == 0:
            return np.arange(count * self.has_columns)
        smooth = form.rest if isinstance(form, Nonsmooth) else form
        held = np.asarray(smooth.diagonal(np.zeros(problem.coordinates)))[:count] != 0
        if isinstance(form, Structured) and form.matrix is not None:
            held |= np.asarray(form.matrix).any(axis=0)
        elif isinstance(form, Structured):
            held |= np.asarray(form.term.excess(np.full((count, form.outputs or 1), 1e6), np.ones(()))).any(axis=1)
        return np.flatnonzero(~held)

    @functools.cached_property
    def last_point(self) -> np.ndarray:
        """Where the general solver stops."""
        return np.asarray(solve(self.problem).theta)

    def values(self, columns: np.ndarray) -> np.ndarray | None:
        """(rows, columns). Some of X's columns, unless that would be too large."""
        if len(columns) * len(self.rows) > MOST_ENTRIES:
            return None
        part = self.data.X[:, columns]
        return part.toarray() if is_sparse(part) else part

    def named(self, columns: int | np.integer | Sequence[int] | Array) -> str:
        """Such as ``columns 'age', 'dose'``, or their numbers if they have no names."""
        index = np.atleast_1d(columns).tolist()
        return listed("column", index if self._columns is None else [repr(self._columns[at]) for at in index])

    def numbered(self, mask: Array) -> str:
        """Such as ``rows 3, 8``, for a mask over the rows that have weight."""
        return listed("row", self.rows[np.asarray(mask)].tolist())


def diagnose(case: Case | None, find: Callable[[Evidence], str | None]) -> str | None:
    """What ``find`` makes of a case, if that can be had and anyone will read it."""
    if case is None or is_quiet() or is_sharded(case.data.X):
        return None
    with running_on(backend_for(needs_host=True)):
        return find(Evidence(case))


def listed(noun: str, items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{noun}{'s' * (len(items) > 1)} {', '.join(map(str, items[:_LISTED]))}{more}"


def leading(sizes: np.ndarray, share: float) -> np.ndarray:
    """The places of the entries above a share of the largest, the largest first but equal ones in order."""
    relative = np.round(abs(sizes) / abs(sizes).max(), 3)
    return np.argsort(-relative, kind="stable")[: np.count_nonzero(relative > share)]

"""The inputs of a diagnosis, and the naming of rows and columns in its message."""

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
"""The most entries of X that a diagnosis may copy or factor."""
_LISTED = 5


class Case(NamedTuple):
    """The checked arguments of a call, and the labels of X's columns if it had any."""

    model: Model
    data: Data
    columns: Columns | None = None


class Evidence:
    """A case in float64, restricted to the rows of positive weight.

    Attributes
    ----------
    rows
        The indices of those rows in the original data.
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

    @property
    def lengths(self) -> np.ndarray:
        """The norm of each centred column."""
        return np.asarray(self.problem.design.lengths())[: self.problem.design.size - self.problem.intercept]

    @functools.cached_property
    def unpenalized(self) -> np.ndarray:
        """The columns whose coefficients can grow without bound at no cost in the penalty."""
        problem, count = self.problem, self.problem.design.size - self.problem.intercept
        form = as_structured(problem.form, count)
        if not self.has_columns or problem.strength == 0:
            return np.arange(count * self.has_columns)
        smooth = form.rest if isinstance(form, Nonsmooth) else form
        penalized = np.asarray(smooth.diagonal(np.zeros(problem.coordinates)))[:count] != 0
        if isinstance(form, Structured) and form.matrix is not None:
            penalized |= np.asarray(form.matrix).any(axis=0)
        elif isinstance(form, Structured):
            penalized |= np.asarray(form.term.excess(np.full((count, form.outputs or 1), 1e6), np.ones(()))).any(axis=1)
        return np.flatnonzero(~penalized)

    @functools.cached_property
    def last_point(self) -> np.ndarray:
        """The coordinates at which the general solver stops."""
        return np.asarray(solve(self.problem).theta)

    def values(self, columns: np.ndarray) -> np.ndarray | None:
        """``X[:, columns]`` as a dense array, or None if that would be too large."""
        if len(columns) * len(self.rows) > MOST_ENTRIES:
            return None
        part = self.data.X[:, columns]
        return part.toarray() if is_sparse(part) else part

    def named(self, columns: int | np.integer | Sequence[int] | Array) -> str:
        """Text such as ``columns 'age', 'dose'``, with numbers if the columns have no names."""
        index = np.atleast_1d(columns).tolist()
        return listed("column", index if self._columns is None else [repr(self._columns[at]) for at in index])

    def numbered(self, mask: Array) -> str:
        """Text such as ``rows 3, 8``, for a mask over the rows of positive weight."""
        return listed("row", self.rows[np.asarray(mask)].tolist())


def diagnose(case: Case | None, find: Callable[[Evidence], str | None]) -> str | None:
    """``find(Evidence(case))``, or None if there is no case, X is sharded, or warnings are silenced."""
    if case is None or is_quiet() or is_sharded(case.data.X):
        return None
    with running_on(backend_for(needs_host=True)):
        return find(Evidence(case))


def listed(noun: str, items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{noun}{'s' * (len(items) > 1)} {', '.join(map(str, items[:_LISTED]))}{more}"


def leading(sizes: np.ndarray, share: float) -> np.ndarray:
    """The indices of the entries whose size exceeds ``share`` times the largest, in descending order of size."""
    relative = np.round(abs(sizes) / abs(sizes).max(), 3)
    return np.argsort(-relative, kind="stable")[: np.count_nonzero(relative > share)]

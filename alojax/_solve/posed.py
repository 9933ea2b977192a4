"""A problem made ready to be solved many times."""

from typing import Any, NamedTuple

from .._curvature.rowspace import RowSpace, is_wide, row_space
from .._inputs import Data
from .._model import Model
from .._problem import Frame, Problem, pose
from .fit import Fit, as_fit
from .optimum import Solution, lifted


class Posed(NamedTuple):
    """The problem as given and, for wide data under a ridge penalty, its row space. That holds every refit too."""

    given: Problem
    frame: Frame
    space: RowSpace | None

    @property
    def problem(self) -> Problem:
        """The problem to solve."""
        return self.given if self.space is None else self.space.narrow

    def fit(self, solution: Solution[Any], differentiable: bool = True) -> Fit:
        """A solution of `problem` in the user's terms."""
        whole = solution if self.space is None else lifted(self.given, self.space, solution, differentiable)
        return as_fit(self.given, self.frame, whole.theta, whole.status)


def prepare(model: Model, data: Data) -> Posed:
    """Join a model to its data."""
    problem, frame = pose(model, data)
    return Posed(problem, frame, row_space(problem) if is_wide(problem) else None)

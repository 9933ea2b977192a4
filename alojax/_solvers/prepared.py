"""A problem made ready to be solved many times."""

from typing import Any, NamedTuple

from .._backend.arrays import Array
from .._inputs.checks import Data
from .._model.model import Model
from .fit import Fit, as_fit
from .optimum import Solution, lifted
from .options import GENERAL, Options
from .problem import Coordinates, Problem, pose
from .smooth.hessian_free import by_cost
from .smooth.row_space import RowSpace, is_wide, row_space


class Prepared(NamedTuple):
    """The problem as given and, for wide data under a ridge penalty, its row space. That holds every refit too."""

    given: Problem
    coordinates: Coordinates
    space: RowSpace | None

    @property
    def problem(self) -> Problem:
        """The problem to solve."""
        return self.given if self.space is None else self.space.narrow

    @property
    def start(self) -> Array | None:
        """The user's start in the coordinates of `problem`, if there is one."""
        start = self.coordinates.start
        return start if start is None or self.space is None else self.space.project(start)

    def fit(self, solution: Solution[Any], differentiable: bool = True, ties: bool = True) -> Fit:
        """A solution of `problem` in the user's terms."""
        whole = solution if self.space is None else lifted(self.given, self.space, solution, differentiable)
        return as_fit(self.given, self.coordinates, whole.theta, whole.status, ties)


def prepare(model: Model, data: Data, options: Options = GENERAL) -> Prepared:
    """Join a checked model to its data."""
    problem, coordinates = pose(model, data)
    problem = problem if options.exact else by_cost(problem, model, data)
    return Prepared(problem, coordinates, row_space(problem) if is_wide(problem, options) else None)

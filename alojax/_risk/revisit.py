"""The self-check and the terms of the standard error for a solution that a search has found, in compiled code."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._curvature.factor import Factor
from .._precision import compiled
from .._problem import Problem
from .._solve.optimum import Optimum, Solution, revisit
from .._solve.working_set import fitted_to
from .._status import Status
from .check import estimated_error
from .coupling import Coupling, Detail, at_full_fit
from .leave_out import Rows
from .local import localize
from .outputs import variances
from .scoring import Scorer


class Revisit:
    """As `Inspection`, for any problem that is not wide.

    Without a root each reading costs a factorization, so the terms that will be wanted ``ahead`` come with the check.
    """

    def __init__(
        self,
        problem: Problem,
        scorer: Scorer,
        theta: Any,
        rows: Rows,
        root: Callable[[], Any],
        duals: Any,
        ahead: Detail,
    ) -> None:
        factor = None if root() is None else Factor(root(), jnp.zeros(()), jnp.array(True))
        solution = Solution(theta, factor, jnp.int32(Status.OK), None, duals)
        self._arguments = (fitted_to(problem, theta), solution, scorer)
        self._ahead = ahead if factor is None and not scorer.pooled else Detail.NONE
        self.update(rows)

    def update(self, rows: Rows) -> None:
        """Take other held-out predictions."""
        self.rows = Rows(*map(np.asarray, rows))
        self._read = functools.cache(functools.partial(_read, *self._arguments, self.rows))

    @property
    def curvature(self) -> Array:
        """The loss's mean second derivative."""
        return _curvature(self._arguments[0].replace(design=None, form=None), self.rows.fitted)

    def error(self) -> float:
        """ALO's estimated relative error."""
        return float(np.nan_to_num(self._read(True, self._ahead)[0], nan=np.inf))

    def coupling(self, detail: Detail) -> Coupling:
        return self._read(detail == self._ahead, detail)[1]


_curvature = compiled(Problem.mean_curvature)


@compiled
def _read(problem: Problem, solution: Solution[None], scorer: Scorer, rows: Rows, checks: bool, detail: Detail) -> Any:
    def read(optimum: Optimum) -> Any:
        local, sensitivity = localize(optimum), scorer.sensitivity(rows.fitted, rows.predictions)
        # What a leverage at a kink lacks of 1 must be that of these springs, whichever solver gave the rows.
        own = rows._replace(leverage=local.d * variances(local)) if problem.loss.kinked else rows
        return (
            estimated_error(local, own, sensitivity, scorer.fraction, None) if checks else None,
            at_full_fit(local, own, scorer, sensitivity, detail) if detail else None,
        )

    return revisit(problem, solution, read)

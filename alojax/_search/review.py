"""From a sweep's solution at one strength to its `Risk`: the self-check, repair and the standard error.

This runs on the host, at the exact size of the support, so it adds little to a search's time or its compilation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy  # its linalg, which is slow to import, loads on first use
from jax import Array

from .._batch import serial_blas
from .._precision import compiled, eps
from .._problem import Problem
from .._risk.check import estimated_error, is_exact
from .._risk.coupling import Detail, at_full_fit
from .._risk.leave_out import Rows
from .._risk.local import Local
from .._risk.refit import Refits, Refitter
from .._risk.repair import repair
from .._risk.result import HeldOut, Risk, as_risk
from .._risk.scoring import Scorer, Sensitivity
from .._sets import single_rows
from .._solve.fit import Fit
from .._solve.optimum import Support
from .._status import Status
from ..penalties._base import Sparse
from .sweeps import Batch


class Tolerance(NamedTuple):
    """ALO stands if its estimated error is below ``trusted``, and is otherwise brought within ``repaired``."""

    trusted: float
    repaired: float


def can_review(problem: Problem, theta: np.ndarray) -> bool:
    """False for a support so much larger than the number of rows that it needs the n×n form."""
    return not isinstance(problem.form, Sparse) or int(np.count_nonzero(theta)) <= max(3 * len(problem.y), 1000)


class Review:
    """One solution, without the batch's leading axis. ``root`` gives that of a smooth problem's factor."""

    def __init__(
        self, problem: Problem, scorer: Scorer, strength: float, batch: Batch, fit: Fit, root: Callable[[float], Any]
    ) -> None:
        self._problem = problem.replace(strength=np.asarray(strength, batch.theta.dtype))
        self._scorer, self._theta, self._rows, self._fit = scorer, batch.theta, batch.rows, fit
        self._root = functools.cache(lambda: root(strength))
        self._refitted, self._status = np.zeros(len(problem.y), bool), np.int32(Status.OK)
        self._sound = bool(fit.status == Status.OK)
        self._measure()
        self.error = 0.0
        if self._sound and not is_exact(problem):
            with serial_blas(min(problem.design.shape)), np.errstate(all="ignore"):
                error = estimated_error(self._local, self._rows, self._sensitivity, np.asarray(scorer.fraction), None)
            self.error = float(np.nan_to_num(error, nan=np.inf))

    def repair(self, tolerance: float) -> None:
        """Replace ALO's predictions by refits until the risk is within ``tolerance``."""
        sets = single_rows(len(self._refitted))
        refits = Refits(self._problem, self._theta, self._root(), sets, self._scorer.fraction)
        refitter = Refitter(refits, self._rows.predictions)
        repair(refitter, self._scorer, sets, self._rows.fitted, tolerance)
        self._rows = self._rows._replace(predictions=refitter.predictions)
        self._refitted, self._status, self.error = refitter.done, refitter.statuses.max(), 0.0
        self._measure()

    def risk(self, detail: Detail) -> Risk:
        (fitted, predictions, leverage), coupling = self._rows, None
        if detail and self._sound and not self._scorer.pooled:
            with serial_blas(min(self._problem.design.shape)), np.errstate(all="ignore"):
                scorer = jax.tree.map(np.asarray, self._scorer)
                coupling = at_full_fit(self._local, self._rows, scorer, self._sensitivity, detail)
        error, curvature = (np.asarray(number, fitted.dtype) for number in (self.error, self._d.sum() / self._weight))
        held = HeldOut(predictions, fitted, leverage, self._refitted, self._status, error, coupling, None, curvature)
        return _as_risk(self._scorer, self._fit, held, detail)

    def _measure(self) -> None:
        bare = self._problem.replace(design=None, form=None)
        self._g, self._d, self._weight, self._sensitivity = jax.device_get(_measure(bare, self._scorer, self._rows))

    @functools.cached_property
    def _local(self) -> Local:
        problem, theta, support = jax.tree.map(np.asarray, self._problem), self._theta, None
        if isinstance(problem.form, Sparse):
            index = np.flatnonzero((theta != 0) | (problem.strength * problem.form.l1 == 0))
            columns = problem.design[index]
            hessian = (columns * self._d) @ columns.T + np.diag(problem.strength * problem.form.ridge.l2[index])
            support, root = Support(problem, theta, index), _inverse_root(hessian)
            problem, theta = problem.replace(design=columns), theta[index]
        else:
            root = np.asarray(self._root())
        return Local(problem, theta, root, self._rows.fitted, self._g, self._d, lambda columns: columns, support)


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    """By a Cholesky factorization whose pivoting sets aside copies of a column."""
    root, diagonal = np.zeros_like(hessian), hessian.diagonal()
    if (diagonal > 0).any():
        scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
        factorize, invert = scipy.linalg.get_lapack_funcs(("pstrf", "trtri"), [hessian])
        factor, pivots, rank, _ = factorize(hessian * scale * scale[:, None], tol=4 * len(scale) * eps())
        kept = pivots[:rank] - 1
        root[:rank, kept] = invert(np.triu(factor[:rank, :rank]))[0].T * scale[kept]
    return root


_as_risk = compiled(as_risk)


@compiled
def _measure(problem: Problem, scorer: Scorer, rows: Rows) -> tuple[Array, Array, Array, Sensitivity]:
    return *problem.derivatives(rows.fitted), problem.weights.sum(), scorer.sensitivity(rows.fitted, rows.predictions)

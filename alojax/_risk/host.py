"""The self-check and the terms of the standard error for a solution that is on the host already.

In NumPy they run at the exact size of the support, and add nothing to compile.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy  # its linalg, which is slow to import, loads on first use
from jax import Array

from .._batch import on_host
from .._blas import serial_blas
from .._precision import compiled, eps
from .._problem import Problem
from .._solve.optimum import Support
from ..penalties._base import Sparse
from .check import estimated_error
from .coupling import Coupling, Detail, at_full_fit
from .leave_out import Rows
from .local import Local
from .scoring import Scorer, Sensitivity


def can_inspect(problem: Problem, theta: Any) -> bool:
    """False for a support so much larger than the number of rows that it needs the n×n form."""
    return not isinstance(problem.form, Sparse) or int(np.count_nonzero(theta)) <= max(3 * len(problem.y), 1000)


class Inspection:
    """One solution and its held-out predictions. ``root`` gives that of a smooth problem's factor.

    Attributes
    ----------
    curvature
        The loss's mean second derivative.
    """

    def __init__(self, problem: Problem, scorer: Scorer, theta: Any, rows: Rows, root: Callable[[], Any]) -> None:
        self._problem, self._scorer, self._theta, self._root = problem, scorer, np.asarray(theta), root
        self.update(rows)

    def update(self, rows: Rows) -> None:
        """Take other held-out predictions."""
        self.rows, bare = Rows(*map(np.asarray, rows)), self._problem.replace(design=None, coarse=None, form=None)
        self._g, self._d, self.curvature, self._sensitivity = jax.device_get(_measure(bare, self._scorer, self.rows))

    def error(self) -> float:
        """ALO's estimated relative error."""
        with serial_blas(min(self._problem.design.shape)), np.errstate(all="ignore"):
            error = estimated_error(self._local, self.rows, self._sensitivity, np.asarray(self._scorer.fraction), None)
        return float(np.nan_to_num(error, nan=np.inf))

    def coupling(self, detail: Detail) -> Coupling:
        with serial_blas(min(self._problem.design.shape)), np.errstate(all="ignore"):
            scorer = on_host(self._scorer)
            return at_full_fit(self._local, self.rows, scorer, self._sensitivity, detail)

    @functools.cached_property
    def _local(self) -> Local:
        problem, theta, support = on_host(self._problem), self._theta, None
        if isinstance(problem.form, Sparse):
            index = np.flatnonzero((theta != 0) | (problem.strength * problem.form.l1 == 0))
            columns = problem.design[index]
            hessian = (columns * self._d) @ columns.T + np.diag(problem.strength * problem.form.ridge.l2[index])
            support, root = Support(problem, theta, index), _inverse_root(hessian)
            problem, theta = problem.replace(design=columns), theta[index]
        else:
            root = np.asarray(self._root())
        return Local(problem, theta, root, self.rows.fitted, self._g, self._d, lambda columns: columns, support)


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


@compiled
def _measure(problem: Problem, scorer: Scorer, rows: Rows) -> tuple[Array, Array, Array, Sensitivity]:
    g, d = problem.derivatives(rows.fitted)
    return g, d, d.sum() / problem.weights.sum(), scorer.sensitivity(rows.fitted, rows.predictions)

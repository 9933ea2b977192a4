"""From one trial of a search to its `Risk`: the self-check, repair and the standard error."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import Array
from .._backend.choice import on_host
from .._backend.compilation import compiled
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._cv.refit import Refits
from .._cv.refitter import Refitter
from .._cv.repair import repair
from .._data.status import Status
from .._inputs.sets import single_rows
from .._inputs.sizes import ALWAYS_FACTORED
from .._linalg.factor import RootFactor
from .._model.model import Model
from .._risk.check import estimated_error, is_exact
from .._risk.covariance import CovarianceTerms, Detail, at_full_fit
from .._risk.leave_out import leave_out
from .._risk.result import HeldOut, Risk, finished_risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, revisit
from .._solvers.options import Options, is_matrix_free
from .._solvers.problem import Problem
from .sweeps import NewtonSweep, Solved


class Entry(NamedTuple):
    """Where a strength's results are: at ``slot`` in a sweep's batch, and in ``risk`` if an estimator was called.

    ``fits`` gives those of the whole batch in the user's terms.
    """

    strength: float
    solved: Solved
    fits: Callable[[], Fit]
    slot: int
    risk: Risk | None = None

    def pick(self, batch: Any) -> Any:
        """This strength's part of a batch, as NumPy arrays."""
        return jax.tree.map(lambda array: np.asarray(array)[self.slot, ...], batch)


class Tolerance(NamedTuple):
    """ALO stands if its estimated error is below ``trusted``, and is otherwise brought within ``repaired``."""

    trusted: float
    repaired: float


def checked_risk(
    estimator: Estimator, arguments: tuple[Model, Any, Any], tolerance: Tolerance, known: Risk | None = None
) -> tuple[bool, Callable[[Detail], Risk]]:
    """For a model, X and y: whether the estimate was repaired to meet the tolerance, and what gives its result."""
    risk = known or estimator.quietly(*arguments, Detail.NONE)
    if doubted := bool(np.nan_to_num(risk._diagnostics.error, nan=np.inf) > tolerance.trusted):
        estimator = estimator.by_refits(tolerance.repaired)
        risk = estimator.quietly(*arguments, Detail.NONE)
    return doubted, lambda detail: estimator.quietly(*arguments, detail) if detail else risk


class Review:
    """One solution of a sweep."""

    def __init__(self, sweep: NewtonSweep, scorer: Scorer, entry: Entry, fit: Fit) -> None:
        (batch, error), self._fit = entry.pick((entry.solved.batch, entry.solved.errors)), fit
        self._problem, self._sweep = sweep.problem.replace(strength=as_floats(entry.strength)), sweep
        self._scorer, self._entry, self._batch, self._rows = scorer, entry, batch, batch.rows
        self._refitted, self._status = np.zeros(len(scorer.y), bool), np.int32(Status.OK)
        self._sound = bool(self._fit.status == Status.OK)
        self._error = None if self._sound and not is_exact(self._problem) else 0.0
        if self._error is None and error is not None:
            self._error = float(np.nan_to_num(error, nan=np.inf))
        if self._sound and self._rows.replicates is not None:
            # A few probes are enough to compare strengths. A risk that is reported gets as many as `alo` would use.
            self._rows = self._read(leave_out, scorer.fraction)

    @property
    def error(self) -> float:
        """ALO's estimated relative error."""
        if self._error is None:
            self._error = float(np.nan_to_num(self._read(_estimated_error, self._rows, self._scorer), nan=np.inf))
        return self._error

    def exceeds(self, trusted: float) -> bool:
        """Whether that is above ``trusted``, and refits could mend it. If none is trusted, it need not be estimated."""
        # Without a factor each refit passes over all of X many times, and the rows that matter grow with it too.
        if is_matrix_free(self._problem, self._sweep.options) and len(self._refitted) > ALWAYS_FACTORED:
            return False
        return (trusted == 0 and self._error is None) or self.error > trusted

    def repair(self, tolerance: float) -> None:
        """Replace ALO's predictions by refits until the risk is within ``tolerance``."""
        sets, rows, solution = single_rows(len(self._refitted)), self._rows, self._solution
        start = Start(solution.theta, np.array(False), solution.factor, solution.multipliers)
        refits = Refits(self._problem, start, sets, self._scorer.fraction)
        refitter = Refitter(refits, rows.predictions, self._sweep.specialized)
        repair(refitter, self._scorer, sets, rows.fitted, tolerance, rows.leverage)
        self._rows = rows._replace(predictions=refitter.predictions, replicates=None)
        self._refitted, self._status, self._error = refitter.done, refitter.statuses.max(), 0.0

    def risk(self, detail: Detail) -> Risk:
        rows, wanted = self._rows, detail and self._sound and not self._scorer.pooled
        held = HeldOut(
            rows.predictions,
            rows.fitted,
            rows.leverage,
            self._refitted,
            self._status,
            as_floats(self.error),
            self._read(_covariance, rows, self._scorer, detail) if wanted else None,
            curvature=mean_curvature(self._problem, rows.fitted),
            replicates=rows.replicates,
        )
        return finished_risk(self._scorer, self._fit, held, detail)

    @functools.cached_property
    def _solution(self) -> Solution[None]:
        factor = self._entry.solved.factor(self._entry.strength)
        factor = factor if isinstance(factor, RootFactor) else None
        return Solution(self._batch.theta, np.array(Status.OK, np.int32), None, factor, self._batch.multipliers)

    @functools.cached_property
    def _local(self) -> LocalModel:
        options = Options(probing=self._sweep.options.probing._replace(rough=False))
        return revisit(self._problem, self._solution, lambda local: local, options)

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """The host keeps the local model. JAX cannot, since its size is not known outside compiled code."""
        if on_host():
            return read(self._local, *arguments)
        return _revisit(self._problem, self._solution, read, arguments)


@compiled
def mean_curvature(problem: Problem, z: Array) -> Array:
    return problem.mean_curvature(problem.terms(z).d)


@compiled
def _revisit(problem: Problem, solution: Solution[None], read: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return revisit(problem, solution, lambda local: read(local, *arguments))


def _estimated_error(local: LocalModel, rows: Rows, scorer: Scorer) -> Array:
    if local.problem.loss.kinked:
        # What a leverage at a kink lacks of 1 must be that of this envelope, whichever solver gave the rows.
        rows = rows._replace(leverage=local.d * local.row_variances())
    return estimated_error(local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))


def _covariance(local: LocalModel, rows: Rows, scorer: Scorer, detail: Detail) -> CovarianceTerms:
    sensitivity = scorer.sensitivity(rows.fitted, rows.predictions)
    return at_full_fit(local, rows.predictions, scorer, sensitivity, detail, sampled=True)

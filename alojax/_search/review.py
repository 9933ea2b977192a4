"""From one trial of a search to its `Risk`: the self-check, repair and the standard error."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._batch import batches_models
from .._problem import Problem
from .._risk.check import is_exact
from .._risk.coupling import Detail
from .._risk.host import Inspection
from .._risk.refit import Refits, Refitter
from .._risk.repair import repair
from .._risk.result import HeldOut, Risk, risk_from_host
from .._risk.revisit import Revisit
from .._risk.scoring import Scorer
from .._risk.validate import loo
from .._sets import single_rows
from .._shards import is_spread
from .._solve.fit import Fit
from .._status import Status, quiet
from ..penalties._base import Sparse
from .sweeps import Solved


class Entry(NamedTuple):
    """Where a strength's results are: at ``slot`` in a sweep's batch, and in ``risk`` if an estimator was called."""

    strength: float
    solved: Solved
    fits: Fit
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
    estimate: functools.partial[Any], arguments: tuple[Any, ...], tolerance: Tolerance, known: Risk | None = None
) -> tuple[bool, Callable[[Detail], Risk]]:
    """For a model, X and y: whether the estimate was repaired to meet the tolerance, and what gives its result."""
    risk = known or quietly(estimate, arguments, Detail.NONE)
    if doubted := bool(np.nan_to_num(risk._doubts.error, nan=np.inf) > tolerance.trusted):
        estimate = functools.partial(loo, tol=tolerance.repaired, **estimate.keywords)
        risk = quietly(estimate, arguments, Detail.NONE)
    return doubted, lambda detail: quietly(estimate, arguments, detail) if detail else risk


def quietly(estimate: Callable[..., Risk], arguments: tuple[Any, ...], detail: Detail) -> Risk:
    with quiet():
        return estimate(*arguments, uncertainty=bool(detail))


class Review:
    """One solution of a sweep, whose risk is likely to be asked for with the detail ``ahead``."""

    def __init__(self, problem: Problem, scorer: Scorer, entry: Entry, ahead: Detail) -> None:
        solved = entry.solved
        batch, fit, error, self._duals = entry.pick((solved.batch, entry.fits, solved.errors, solved.duals))
        self._problem = problem.replace(strength=np.asarray(entry.strength, batch.theta.dtype))
        self._scorer, self._theta, self._fit = scorer, batch.theta, fit
        self._root = functools.cache(lambda: solved.root(entry.strength))
        found = (self._problem, scorer, batch.theta, batch.rows, self._root)
        # NumPy works at the exact size of a support. For a smooth fit, an accelerator is far quicker.
        on_host = problem.regular and (isinstance(problem.form, Sparse) or not batches_models())
        on_host = on_host and not is_spread(problem.design)
        self._inspection = Inspection(*found) if on_host else Revisit(*found, self._duals, ahead)
        self._refitted, self._status = np.zeros(len(problem.y), bool), np.int32(Status.OK)
        self._sound = bool(fit.status == Status.OK)
        self._error = None if self._sound and not is_exact(problem) else 0.0
        if self._error is None and error is not None:
            self._error = float(np.nan_to_num(error, nan=np.inf))

    @property
    def error(self) -> float:
        """ALO's estimated relative error."""
        if self._error is None:
            self._error = self._inspection.error()
        return self._error

    def exceeds(self, trusted: float) -> bool:
        """Whether that is above ``trusted``. If none is trusted, it need not be estimated."""
        return (trusted == 0 and self._error is None) or self.error > trusted

    def repair(self, tolerance: float) -> None:
        """Replace ALO's predictions by refits until the risk is within ``tolerance``."""
        sets, rows = single_rows(len(self._refitted)), self._inspection.rows
        refits = Refits(self._problem, self._theta, self._root(), sets, self._scorer.fraction, self._duals)
        refitter = Refitter(refits, rows.predictions)
        repair(refitter, self._scorer, sets, rows.fitted, tolerance, rows.leverage)
        self._inspection.update(rows._replace(predictions=refitter.predictions))
        self._refitted, self._status, self._error = refitter.done, refitter.statuses.max(), 0.0

    def risk(self, detail: Detail) -> Risk:
        (fitted, predictions, leverage), curvature = self._inspection.rows, self._inspection.curvature
        coupling = self._inspection.coupling(detail) if detail and self._sound and not self._scorer.pooled else None
        error = np.asarray(self.error, fitted.dtype)
        held = HeldOut(predictions, fitted, leverage, self._refitted, self._status, error, coupling, None, curvature)
        return risk_from_host(self._scorer, self._fit, held, detail)

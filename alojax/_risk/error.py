"""How far ALO is from leave-one-out: measured by refits where those are cheap, and otherwise estimated."""

import contextlib

import numpy as np

from .._backend.arrays import Array
from .._backend.choice import on_host
from .._inputs.sets import single_rows
from .._linalg.matrix_free import MatrixFreeFactor
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Start
from .._solvers.problem import Problem
from .check import estimated_error, is_exact
from .diagnostics import TOLERATED_ERROR
from .priority import entering_shifts, error_scale
from .refit import Refits
from .refitter import Refitter, TooCostly
from .repair import Repair
from .rows import Rows
from .scoring import Scorer, Sensitivity

_ACCURACY, _MOST_SETS = 0.02, 128
"""To decide a flag, the error is measured this closely, or on so many sets."""


def error_of(problem: Problem, local: LocalModel, rows: Rows, scorer: Scorer, sensitivity: Sensitivity) -> Array:
    """A bound on ALO's error at a problem's solution, relative to the `error_scale`."""
    if on_host() and not is_exact(problem) and not isinstance(local.factor, MatrixFreeFactor):
        start = Start((local.support or local).theta, np.array(False), None if local.support else local.factor)
        refits = Refits(problem, start, scorer.groups or single_rows(len(local.z)), scorer.fraction)
        if not problem.nonsmooth and refits.are_cheap:
            with contextlib.suppress(TooCostly):
                return np.array(_measured(refits, scorer, rows) if local.factor.definite else np.inf)
    scale = error_scale(problem, scorer, sensitivity.values)
    error = estimated_error(local, rows, scorer, sensitivity, scale)
    if on_host() and local.support is not None:
        # A sample of the rows would miss the few that an inactive column throws far.
        shifts = entering_shifts(local.support.problem, local.support.theta, rows, scorer.fraction)
        if shifts is not None:
            error += np.abs(scorer.values(rows.predictions + shifts) - sensitivity.values).sum() / scale
    return error


def _measured(refits: Refits, scorer: Scorer, rows: Rows) -> float:
    """From as few refits as will decide whether the error is material."""
    if np.isnan(rows.predictions).any():
        return np.inf
    repair = Repair(Refitter(refits, rows.predictions, thrifty=True), scorer, rows, by_loss_too=False)

    def is_decided() -> bool:
        return np.abs(repair.change) - repair.error > TOLERATED_ERROR or repair.refitter.done.sum() >= _MOST_SETS

    repair.until(_ACCURACY, is_decided)
    return np.inf if repair.failed else np.abs(repair.change) + repair.error

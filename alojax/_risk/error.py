"""How far ALO is from leave-one-out: measured by refits where those are cheap, and otherwise estimated."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Boolean, Numeric, total, xp
from .._backend.choice import on_host
from .._backend.control import opaque
from .._data.rows import on_rows
from .._inputs.sets import Sets, single_rows
from .._solvers.batched.own_scales import traced_scale_ratios
from .._solvers.batched.rough_refits import Near, solve_roughly
from .._solvers.local_model import LocalModel
from .._solvers.newton import cold_start
from .._solvers.nonconvex.continuation import refit_by_paths
from .._solvers.optimum import Start
from .._solvers.problem import Problem
from ..penalties._forms import LeastL1
from .check import estimated_error, is_exact
from .diagnostics import TOLERATED_ERROR
from .leaks import gains_of, leaked_changes
from .priority import entering_shifts, error_scale
from .refit import Refits
from .refit_methods import are_cheap
from .refit_order import Assessment, RefitOrder, order_of
from .refitter import Refitter, TooCostly
from .remainder import FIRST_BATCH, next_count
from .repair import ALL_SETS, OrderedLoop, Repair, refit_until
from .rows import Rows
from .scoring import Scorer, Sensitivity

FLAG_ACCURACY, MOST_SETS = 0.02, 128
"""To decide `reliable`, refits stop at this accuracy or at this many sets."""


def error_of(problem: Problem, local: LocalModel, rows: Rows, scorer: Scorer, sensitivity: Sensitivity) -> Array:
    """A bound on ALO's error at a problem's solution, relative to the `error_scale`."""
    if problem.nonconvex:
        return _by_own_paths(problem, local, rows, scorer)
    if not (is_exact(problem) or problem.nonsmooth or not local.factor.is_explicit):
        with contextlib.suppress(TooCostly):
            return _by_refits(problem, local, rows, scorer)
    scale = error_scale(problem, scorer, sensitivity.values)
    error = estimated_error(local, rows, scorer, sensitivity, scale)
    if local.support is not None:
        # A sample of the rows would miss the few that an entering column moves far.
        shifts = entering_shifts(local.support.problem, local.support.theta, rows, scorer.fraction)
        if shifts is not None:
            error += total(xp.abs(scorer.values(rows.predictions + shifts) - sensitivity.values)) / scale
    return error


def _by_own_paths(problem: Problem, local: LocalModel, rows: Rows, scorer: Scorer) -> Array:
    """Only refits from scratch can show that leaving a row out leads to another local minimum."""
    if not on_host():
        return xp.where(local.factor.definite, opaque(_by_traced_paths, problem, rows, scorer), np.inf)
    if not local.factor.definite or np.isnan(rows.predictions).any():
        return np.array(np.inf)
    refitter = Refitter(_refits_at(problem, local, scorer), rows.predictions)
    return np.array(measured(Repair(refitter, scorer, rows, by_loss_too=False), MOST_SETS))


def _by_traced_paths(problem: Problem, rows: Rows, scorer: Scorer) -> Array:
    start = Start(cold_start(problem), xp.array(True))
    refits = Refits(problem, start, scorer.groups or single_rows(len(rows.fitted)), scorer.fraction)

    def refit(indices: Array) -> tuple[Array, Array]:
        theta, converged = refit_by_paths(batch := refits.without(indices), start.theta)[:2]
        return xp.where(converged[0], batch.joined(batch.predict(theta)), np.nan), xp.zeros(1)

    order = order_of(refits, [scorer], rows)
    return measured_in_trace(order, scorer, refits.sets, rows.predictions, refit, 1, MOST_SETS)


def _by_refits(problem: Problem, local: LocalModel, rows: Rows, scorer: Scorer) -> Array:
    """Raises `TooCostly` unless a batch of refits is cheap."""
    if not on_host():
        if isinstance(problem.form, LeastL1) or (local.support is not None and local.support.index is None):
            raise TooCostly  # no factor of the active columns is at hand
        return traced_error(problem, local, rows, scorer)
    if not are_cheap(refits := _refits_at(problem, local, scorer)):
        raise TooCostly
    if not local.factor.definite or np.isnan(rows.predictions).any():
        return np.array(np.inf)
    repair = Repair(Refitter(refits, rows.predictions, budgeted=True), scorer, rows, by_loss_too=False)
    return np.array(measured(repair, MOST_SETS))


def _refits_at(problem: Problem, local: LocalModel, scorer: Scorer) -> Refits:
    start = Start((local.support or local).theta, np.array(False), None if local.support else local.factor)
    return Refits(problem, start, scorer.groups or single_rows(len(local.z)), scorer.fraction)


def is_decided(change: Numeric, error: Numeric, done: Array | int, most: int) -> Boolean:
    return (xp.abs(change) - error > TOLERATED_ERROR) | (done >= most)


def measured(loop: OrderedLoop, most: int) -> float:
    """A bound on the whole error, from just enough refits to decide `reliable`, and at most about ``most``."""
    loop.until(FLAG_ACCURACY, lambda: bool(is_decided(loop.change, loop.error, loop.count, most)))
    return np.inf if loop.failed else abs(loop.change) + loop.error


class _Progress(NamedTuple):
    """``doubt`` is the exposure that the refits so far have left unresolved."""

    predictions: Array
    doubt: Array
    assessment: Assessment


def measured_in_trace(
    order: RefitOrder,
    scorer: Scorer,
    sets: Sets,
    predictions: Array,
    refit: Callable[[Array], tuple[Array, Array]],
    size: int,
    most: int,
) -> Array:
    """`measured` under a transformation, in batches of one fixed ``size``.

    ``refit`` takes the numbers of some sets. It returns their refits' predictions of all rows, and for each the share
    of its set's exposure that it leaves unresolved. No more than the set's whole metric counts as unresolved.
    """
    queue = order.queue

    def advance(last: _Progress, done: Array, goal: Array) -> tuple[_Progress, Array]:
        places = xp.minimum(done + xp.arange(size), sets.count - 1)
        indices, done = xp.asarray(queue.order)[places], xp.minimum(done + size, queue.length)
        z, unresolved = refit(indices)
        own = (sets.labels == indices[:, None]).any(axis=0)
        predictions = on_rows(own, sets.on_own_rows(indices, z), last.predictions)
        at_stake = xp.where(places < queue.forced, np.inf, order.exposures[0, indices])
        at_stake = xp.minimum(at_stake, xp.abs(order.before[0, indices]))
        doubt = last.doubt + total(xp.where(unresolved > 0, unresolved * at_stake, 0))
        return _Progress(predictions, doubt, order.assess([scorer], sets, predictions, done)), done

    def is_open(now: _Progress, done: Array) -> Array:
        change, error, _, _ = now.assessment
        # The host refits all of so few sets. Here that is done only while the flag depends on the rest.
        undecided = (sets.count <= ALL_SETS) & (xp.abs(change) + error >= TOLERATED_ERROR)
        return ((error > FLAG_ACCURACY) | undecided) & ~xp.asarray(is_decided(change, error, done, most))

    at_first, none = order.at_first([scorer], predictions), xp.zeros_like(queue.length)
    start = _Progress(predictions, xp.zeros_like(at_first.error), at_first)
    end, _ = refit_until(queue, start, none, advance, is_open, lambda done: next_count(queue, done, order.first_batch))
    change, error, scale, _ = end.assessment
    return xp.abs(change) + error + end.doubt / (scale * total(scorer.tested))


def traced_error(problem: Problem, local: LocalModel, rows: Rows, scorer: Scorer, scale: Array | None = None) -> Array:
    """By rough refits. Given the ``scale`` of a standardized model's columns, each refit has its own scales too."""
    refits = _refits_at(problem, local, scorer)
    near = Near(refits.start.theta, rows.fitted, local.d, local.factor, len(local.theta))
    return xp.where(local.factor.definite, opaque(_by_rough_refits, refits, near, scorer, rows, scale), np.inf)


def _by_rough_refits(refits: Refits, near: Near, scorer: Scorer, rows: Rows, scale: Array | None) -> Array:
    problem, sets, leaked = refits.problem, refits.sets, None
    if scale is not None:
        gains = gains_of(problem.design.written_out()[: len(scale)].T, problem.weights, sets, scorer.fraction)
        leaked = sets.sum(leaked_changes(problem, scorer, gains, near.theta[: len(scale)], rows.predictions)[1])

    def refit(indices: Array) -> tuple[Array, Array]:
        batch = refits.without(indices)
        return solve_roughly(problem, batch, near, None if scale is None else traced_scale_ratios(batch, scale))

    order, size = order_of(refits, [scorer], rows, leaked=leaked), min(FIRST_BATCH, sets.count)
    return measured_in_trace(order, scorer, sets, rows.predictions, refit, size, MOST_SETS)

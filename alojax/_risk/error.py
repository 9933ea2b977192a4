"""The check of ALO: a bound on its distance from leave-one-out, which decides ``reliable``.

Sets are refitted in a `RefitOrder` until the flag is decided. `measured` is that loop, for ordinary and traced calls
alike, and only the `Refitting` differs. Where refits cost too much, a second Newton step estimates the error instead.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Boolean, Numeric, total, xp
from .._backend.choice import on_host
from .._backend.control import if_needed, opaque
from .._data.rows import on_rows
from .._data.status import Status
from .._inputs.sets import Sets, single_rows
from .._solvers.batched.own_scales import traced_scale_ratios
from .._solvers.batched.rough_refits import Near, solve_roughly
from .._solvers.local_model import LocalModel
from .._solvers.newton import cold_start
from .._solvers.optimum import Start
from .._solvers.problem import Problem
from ..penalties._forms import LeastL1
from .leave_out import is_exact
from .refits.leaks import gains_of, leaked_changes
from .refits.priority import entering_shifts, error_scale
from .refits.refit import Refits, refit_one
from .refits.refit_methods import are_cheap, shortcut_for
from .refits.refit_order import Assessment, RefitOrder, order_of
from .refits.refitter import Refitter, TooCostly
from .refits.remainder import ALL_SETS, FIRST_BATCH, next_count
from .refits.repair import ROUGHEST, needs_exact_refit, refit_until
from .results.diagnostics import TOLERATED_ERROR
from .scoring import Rows, Scorer, Sensitivity
from .second_step import estimated_error

FLAG_ACCURACY, MOST_SETS = 0.02, 128
"""To decide `reliable`, refits stop at this accuracy or at this many sets."""


def error_of(
    problem: Problem,
    local: LocalModel,
    rows: Rows,
    scorer: Scorer,
    sensitivity: Sensitivity,
    scale: Array | None = None,
) -> Array:
    """A bound on ALO's error at a problem's solution, relative to the `error_scale`.

    A traced call may give the ``scale`` of a standardized model's columns. Each refit then has its own scales.
    """
    theta = (local.support or local).theta
    theta = theta if len(theta) == problem.coordinates else cold_start(problem)  # in place of a working set's
    start = Start(theta, np.array(False), None if local.support else local.factor)
    refits = Refits(problem, start, scorer.groups or single_rows(len(local.z)), scorer.fraction)
    if scale is not None or _can_afford(refits, local):
        near = Near(start.theta, rows.fitted, local.d, local.factor, len(local.theta))
        is_known = local.factor.definite & ~xp.isnan(total(rows.predictions.ravel()))
        with contextlib.suppress(TooCostly):
            error = if_needed(is_known, lambda: opaque(_by_refits, refits, near, scorer, rows, scale), lambda: np.inf)
            return xp.where(is_known, error, np.inf)
    size = error_scale(problem, scorer, sensitivity.values)
    error = estimated_error(local, rows, scorer, sensitivity, size)
    if local.support is not None:
        # A sample of the rows would miss the few that an entering column moves far.
        shifts = entering_shifts(local.support.problem, local.support.theta, rows, scorer.fraction)
        if shifts is not None:
            error += total(xp.abs(scorer.values(rows.predictions + shifts) - sensitivity.values)) / size
    return error


def _can_afford(refits: Refits, local: LocalModel) -> bool:
    """Whether the check is by refits. Only those can show that a nonconvex problem reaches another local minimum."""
    problem = refits.problem
    if problem.nonconvex:
        return True
    if is_exact(problem) or problem.nonsmooth or not local.factor.is_explicit:
        return False
    if on_host():
        return are_cheap(refits)
    # Rough refits need the factor of the active columns.
    return not isinstance(problem.form, LeastL1) and (local.support is None or local.support.index is not None)


class Refitting(NamedTuple):
    """A way to refit, for `measured`.

    Attributes
    ----------
    run
        ``(set indices, predictions) -> (predictions after those refits, unresolved)``. An approximate refit may be
        off by ``unresolved`` times its set's exposure.
    size
        The number of sets in every batch, if that is fixed.
    takes_all
        Whether one batch of all the sets costs about as much as a small one.
    """

    run: Callable[[Array, Array], tuple[Array, Numeric]]
    size: int | None = None
    takes_all: bool = False


def refitting_for(
    refits: Refits,
    order: RefitOrder,
    predictions: Array,
    accuracy: Numeric = 0.0,
    near: Near | None = None,
    scale: Array | None = None,
) -> Refitting:
    """A `Refitter` on the host. Traced: batches of approximate refits if ``near`` is given, or else exact ones."""
    if on_host():
        return by_refitter(Refitter(refits, predictions, budgeted=near is not None), order, accuracy)
    return _one_by_one(refits) if near is None else _roughly(refits, near, scale)


def by_refitter(refitter: Refitter, order: RefitOrder, accuracy: Numeric = 0.0) -> Refitting:
    """The ``accuracy`` is as in `batched_refits`, and may be given by set."""
    accuracies = np.broadcast_to(accuracy, refitter.done.shape)

    def run(indices: Array, _: Array) -> tuple[Array, Numeric]:
        refitter.refit(np.asarray(indices), accuracies[indices])
        return refitter.predictions, np.inf if refitter.statuses.any() else 0.0

    return Refitting(run, takes_all=refitter.takes_all(order.queue))


def _one_by_one(refits: Refits) -> Refitting:
    def run(indices: Array, predictions: Array) -> tuple[Array, Numeric]:
        if refits.unscaled is None and (shortcut := shortcut_for(refits)) is not None:
            return _merged(refits.sets, indices, shortcut.run(indices, 0.0).z, predictions), 0.0
        found = refit_one(refits, indices[0])
        return _merged(refits.sets, indices, found.z, predictions), 1.0 * (found.status != Status.OK)

    return Refitting(run, 1)


def _roughly(refits: Refits, near: Near, scale: Array | None) -> Refitting:
    def run(indices: Array, predictions: Array) -> tuple[Array, Numeric]:
        batch = refits.without(indices)
        ratios = None if scale is None else traced_scale_ratios(batch, scale)
        z, unresolved = solve_roughly(refits.problem, batch, near, ratios)
        return _merged(refits.sets, indices, refits.sets.on_own_rows(indices, z), predictions), unresolved

    return Refitting(run, min(FIRST_BATCH, refits.sets.count))


def _merged(sets: Sets, indices: Array, z: Array, predictions: Array) -> Array:
    return on_rows((sets.labels == indices[:, None]).any(axis=0), z, predictions)


def _by_refits(refits: Refits, near: Near, scorer: Scorer, rows: Rows, scale: Array | None) -> Array:
    problem, sets, leaked = refits.problem, refits.sets, None
    if scale is not None:
        gains = gains_of(problem.design.written_out()[: len(scale)].T, problem.weights, sets, scorer.fraction)
        leaked = sets.sum(leaked_changes(problem, scorer, gains, near.theta[: len(scale)], rows.predictions)[1])
    order = order_of(refits, [scorer], rows, leaked=leaked)
    accuracy = xp.where(needs_exact_refit(refits, rows), 0, ROUGHEST)
    refitting = refitting_for(refits, order, rows.predictions, accuracy, None if problem.nonconvex else near, scale)
    return measured(order, scorer, sets, rows.predictions, refitting, MOST_SETS)


def is_decided(change: Numeric, error: Numeric, done: Array | int, most: int) -> Boolean:
    """Whether the risk is unreliable whatever the other sets do, or the ``most`` sets are done."""
    return (xp.abs(change) - error > TOLERATED_ERROR) | (done >= most)


class _Progress(NamedTuple):
    """``doubt`` is the exposure that the refits so far have left unresolved."""

    predictions: Array
    doubt: Array
    assessment: Assessment


def measured(
    order: RefitOrder, scorer: Scorer, sets: Sets, predictions: Array, refitting: Refitting, most: int
) -> Array:
    """A bound on the whole relative error, from just enough refits to decide `reliable`, and at most about ``most``.

    It is ``|change| + error + doubt``: what the refits changed, the bound for the other sets, and what the refits left
    unresolved, which is at most those sets' whole metric.
    """
    queue = order.queue

    def advance(last: _Progress, done: Array, goal: Array) -> tuple[_Progress, Array]:
        size = refitting.size or int(goal - done)
        places = xp.minimum(done + xp.arange(size), sets.count - 1)
        indices, done = xp.asarray(queue.order)[places], xp.minimum(done + size, queue.length)
        predictions, unresolved = refitting.run(indices, last.predictions)
        at_stake = xp.where(places < queue.forced, np.inf, order.exposures[0, indices])
        at_stake = xp.minimum(at_stake, xp.abs(order.before[0, indices]))
        doubt = last.doubt + total(xp.where(unresolved > 0, unresolved * at_stake, 0))
        return _Progress(predictions, doubt, order.assess([scorer], sets, predictions, done)), done

    def is_open(now: _Progress, done: Array) -> Array:
        change, error, _, _ = now.assessment
        # Of few sets, all are refitted on which the flag depends.
        undecided = (sets.count <= ALL_SETS) & (xp.abs(change) + error >= TOLERATED_ERROR)
        is_over = ~xp.isfinite(change + now.doubt) | is_decided(change, error, done, most)
        return ((error > FLAG_ACCURACY) | undecided) & ~is_over

    def goal_after(done: Array) -> Array:
        return queue.length if refitting.takes_all else next_count(queue, done, order.first_batch)

    at_first = order.at_first([scorer], predictions)
    start = _Progress(predictions, xp.zeros_like(at_first.error), at_first)
    end, _ = refit_until(queue, start, xp.zeros_like(queue.length), advance, is_open, goal_after)
    change, error, scale, _ = end.assessment
    bound = xp.abs(change) + error + end.doubt / (scale * total(scorer.tested))
    return xp.where(xp.isnan(bound), np.inf, bound)

"""ALO and its repair for the members of a `Batch`, all at once. Arrays with an entry per row stay where the batch is.

The formulas are those of one problem, applied to the rows of all members joined end to end.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, Boolean, greatests, overwrite, total, totals, xp
from .._backend.choice import accelerator
from .._backend.compilation import fetch, placed, program
from .._backend.control import map_together
from .._backend.memory import padded_batch
from .._backend.precision import as_floats, working_dtype
from .._backend.tree import Tree, static
from .._inputs.sets import single_rows
from .._linalg.design import Design
from .._model.loss import Loss
from .._model.metric import BoundMetric, is_pooled, orientation, ranks, runs_on_host, score_each, size_of
from .._solvers.batched.batch import Batch, can_be_batched, of_members
from .._solvers.batched.batch_newton import Examined, newton, solve_batch
from .._solvers.newton import cold_start
from .._solvers.newton import tolerance as optimality_tolerance
from .._solvers.options import FLOAT32_ERROR, Options, is_matrix_free, tolerated_error
from .._solvers.problem import Problem
from ..penalties._forms import L1
from .error import FLAG_ACCURACY, MOST_SETS, is_decided
from .leave_out import is_exact, one_step
from .refits.priority import shortened
from .refits.refit_order import Exposed, RefitOrder, scorers_for
from .refits.remainder import ALL_SETS, Queue, next_count
from .refits.repair import refit_until
from .results.diagnostics import rounding_error
from .scoring import Rows, Scorer

ROUGH = 1e3
"""A trial may guide a search with so many times the rounding error that is tolerated in a result's coefficients.

So may a result's held-out prediction have, where a leverage near 1 magnifies it. That is still below `LOST_DIGITS`.
"""
_SMALL_HESSIAN = 2e7
"""In operations."""


class Scoring(Tree):
    """What makes a `Scorer` of labels and weights. The metric is None for the loss's own."""

    metric: BoundMetric | None
    loss: Loss
    frequency: bool = static()

    @property
    def pooled(self) -> bool:
        return is_pooled(self.metric)

    def of(self, y: Array, weights: Array) -> Scorer:
        """For one member, or for the rows of several."""
        return Scorer(self.metric, self.loss, y.ravel(), weights.ravel(), self.frequency, None)


class SolvedMembers(NamedTuple):
    """Some members at a strength each. On an accelerator ``rows`` has further members, which are padding.

    Attributes
    ----------
    places, strengths, theta
        Their places in the pool, and their solutions.
    rows
        Each array is (members, rows).
    scores
        As from `scores_of`.
    usable, accurate
        Whether a solution can guide a search, and whether it can be its result.
    curvature
        The mean second derivative of the loss, and the greatest and the least weighted one: (members, 3).
    """

    places: np.ndarray
    strengths: np.ndarray
    theta: np.ndarray
    rows: Rows
    scores: np.ndarray
    usable: np.ndarray
    accurate: np.ndarray
    curvature: np.ndarray


class Repaired(NamedTuple):
    """What refits made of a `SolvedMembers`.

    Attributes
    ----------
    predictions, refitted
        (members, rows), and padded as its ``rows`` are.
    cost, loss, done, scale
        The signed risk and the loss's own, how many rows were refitted, and what errors are relative to.
    change, error
        As in `Repair`. The error is infinite if a refit failed.
    """

    predictions: Array
    refitted: Array
    cost: np.ndarray
    loss: np.ndarray
    done: np.ndarray
    scale: np.ndarray
    change: np.ndarray
    error: np.ndarray


class ColdStarts(NamedTuple):
    """The members' starts, and room for the inverse Hessians."""

    theta: Array
    inverse: Array | None


class Pool:
    """Problems that are solved again and again, up to ``size`` at a time.

    Parameters
    ----------
    batch
        All of them. On an accelerator there must be ``size``, or one that stands for all.
    cold
        The `cold_starts` of ``size`` members.
    design
        That of them all, whose outliers an ℓ1 penalty needs.

    Attributes
    ----------
    cold_starts
        (size, coordinates).
    """

    def __init__(self, batch: Batch, cold: ColdStarts, scoring: Scoring, design: Design) -> None:
        self.batch, self.scoring = batch.replace(inverse=cold.inverse), scoring
        self.size, self.cold_starts = len(cold.theta), fetch(cold.theta)
        self._design, self._cold = design, True

    def members(self, index: np.ndarray, strengths: np.ndarray, without: np.ndarray | None = None) -> Batch:
        """Some of the problems, each perhaps ``without`` one row, and padded to the size that programs take."""
        without = np.full(len(index), -1) if without is None else without
        given = (padded_batch(each, self.size) for each in (index, as_floats(strengths), without))
        return _members(self.batch, self.scoring, *placed(tuple(given), split=True))

    def solve(self, index: np.ndarray, strengths: np.ndarray, theta: np.ndarray) -> SolvedMembers:
        """From nearby solutions. If float32 turns out to be too coarse for the Hessians, it is given up."""
        members, count = self.members(index, strengths), len(index)
        found = solve_batch(members, padded_batch(theta, self.size), self._cold, count)
        rows, numbers, inverse = _read(members, self.scoring, found, self.batch.inverse, padded_batch(index, self.size))
        solution, tied, error, (scores, (curved, weight), (leverage, greatest, concave)) = fetch(
            (found.theta, found.tied, found.error, numbers)
        )
        rounding = error / np.maximum(1 - leverage, 0)
        curvature = np.column_stack([curved / weight, greatest, -concave])
        tied = np.zeros(len(error), bool) if tied is None else tied
        allowed = tolerated_error() if members.rough is None else FLOAT32_ERROR
        usable, accurate = found.optimal & (rounding < ROUGH * allowed), found.optimal & (rounding < allowed) & ~tied
        if members.rough is not None and not (accurate | tied).all():
            self.batch = self.batch.replace(rough=None)
            return self.solve(index, strengths, theta)
        self.batch, self._cold = self.batch.replace(inverse=inverse), False
        scores = np.where(usable[:, None], scores, np.nan)
        own = (array[:count] for array in (scores, usable, accurate, curvature))
        return SolvedMembers(index, strengths, solution[:count], rows, *own)

    def repair(
        self, solved: SolvedMembers, tolerance: float, enough: Callable[[Repaired], Boolean], by_loss_too: bool = True
    ) -> Repaired:
        """`Repair.until` for the usable members. Each stops once it is within the tolerance, or has had ``enough``."""
        members, count = self.members(solved.places, solved.strengths), len(solved.places)
        by_loss_too &= self.scoring.metric is not None  # Otherwise it changes nothing, and one program serves.
        order, predictions = _order(members, self.scoring, solved.rows, self._outliers, by_loss_too)
        queue = Queue(*(each[:count] for each in fetch(order.queue)))
        refitted, failed = np.zeros(predictions.shape, bool), np.zeros(count, bool)

        def assessed(predictions: Array, done: Array) -> Repaired:
            numbers = _assess(members, self.scoring, order, predictions, padded_batch(np.asarray(done), self.size))
            cost, loss, scale, change, error = fetch(numbers)[:, :count]
            error = np.where(failed, np.inf, error)
            return Repaired(predictions, refitted, cost, loss, np.asarray(done), scale, change, error)

        def refit(last: Repaired, done: Array, goal: Array) -> tuple[Repaired, Array]:
            predictions, slots = last.predictions, np.repeat(np.arange(count), goal - done)
            places = np.arange(len(slots)) - np.searchsorted(slots, slots) + done[slots]
            for start in range(0, len(slots), self.size):
                some = slots[start : start + self.size]
                rows = np.asarray(queue.order)[some, places[start : start + self.size]]
                predictions, converged = self._refit(solved, some, rows, predictions)
                refitted[some, rows], failed[some[~converged]] = True, True
            return assessed(predictions, goal), goal

        def is_open(now: Repaired, done: Array) -> Boolean:
            return solved.usable & ~failed & (now.error > tolerance) & ~((done > 0) & enough(now))

        start = assessed(predictions, np.zeros(count, int))
        goal_after = functools.partial(next_count, queue, first_batch=order.first_batch)
        return refit_until(queue, start, start.done, refit, is_open, goal_after)[0]

    def measure(self, solved: SolvedMembers) -> np.ndarray:
        """A bound on each member's relative error in ALO, from as few refits as will decide whether it is material."""
        if is_exact(self.batch):
            return np.zeros(len(solved.places))
        found = self.repair(
            solved, FLAG_ACCURACY, lambda now: is_decided(now.change, now.error, now.done, MOST_SETS), False
        )
        return np.abs(found.change) + found.error

    @functools.cached_property
    def _outliers(self) -> np.ndarray:
        """The rows that are refitted whatever their exposure, since an inactive column might enter without them."""
        outliers = np.zeros(self._design.rows, bool)
        if isinstance(self.batch.form, L1):
            outliers[self._design.outliers()[0]] = True
        return outliers

    def _refit(
        self, solved: SolvedMembers, slots: np.ndarray, rows: np.ndarray, predictions: Array
    ) -> tuple[Array, Array]:
        """Record the prediction of each row by its problem's fit without it. Also returns which fits converged."""
        fewer, count = self.members(solved.places[slots], solved.strengths[slots], rows), len(slots)
        slots, rows, width = padded_batch(slots, self.size), padded_batch(rows, self.size), predictions.shape[1]
        _, z, converged = newton(fewer, solved.theta[slots], as_floats(optimality_tolerance()))
        return _copied(predictions, slots * width + rows, z, np.arange(len(rows)) * width + rows), converged[:count]


def is_worth_a_pool(problem: Problem, metric: BoundMetric | None, options: Options, at_any_size: bool = False) -> bool:
    """Whether problems like this one, scored by a metric, can be solved side by side and are quicker so.

    The host gains only where Python takes most of a fit's time, and has quicker ways for an ℓ1 penalty.
    """
    if not can_be_batched(problem) or is_matrix_free(problem, options) or ranks(metric) or runs_on_host(metric):
        return False
    is_small = at_any_size or problem.design.rows * problem.design.size**2 <= _SMALL_HESSIAN
    return accelerator() is not None or (is_small and not isinstance(problem.form, L1))


def rounding_errors(y: Array, weights: Array, solved: SolvedMembers) -> np.ndarray:
    """Each member's `rounding_error`. ``y`` and ``weights`` are those of all the problems, as for `of_members`."""
    if working_dtype() != np.float32:
        return np.zeros(len(solved.places))
    which = padded_batch(solved.places, len(solved.rows.predictions))
    return fetch(_rounding_errors(y, weights, which, solved.rows.predictions))[: len(solved.places)]


@program
def _rounding_errors(y: Array, weights: Array, which: Array, predictions: Array) -> Array:
    each = (of_members(y, which), predictions.astype(np.float32), of_members(weights, which))
    return map_together(lambda own: xp.asarray(rounding_error(*own)), each)


def scores_of(scoring: Scoring, y: Array, weights: Array, rows: Rows, floor: Array) -> Array:
    """(members, 6). Each one's cost, loss, floor, training cost, training loss and degrees of freedom.

    A cost is the risk, signed so that lower is better, and a loss is the risk by the default metric. ``floor`` holds
    the predictions whose cost is the least that leave-one-out could have.
    """
    predictions = xp.stack([rows.predictions, floor, rows.fitted])
    by_metric = risks_of(scoring, y, weights, predictions)
    by_loss = by_metric if scoring.metric is None else risks_of(scoring.replace(metric=None), y, weights, predictions)
    cost, least, training_cost = orientation(scoring.metric) * by_metric
    df = total(rows.leverage)
    return xp.stack([cost, by_loss[0], xp.minimum(cost, least), training_cost, by_loss[2], df], axis=1)


def loses_to(to_beat: np.ndarray, scoring: Scoring) -> Callable[[Repaired], Boolean]:
    """For `Pool.repair`: whether each cost is sure to exceed the one to beat."""
    sign = orientation(scoring.metric)
    return lambda found: (
        found.cost - found.error * (size_of(found.cost, sign) if scoring.pooled else found.scale) > to_beat
    )


def risks_of(scoring: Scoring, y: Array, weights: Array, predictions: Array) -> Array:
    """(sets, members), from several sets of predictions. The weights may be one row for all members."""
    metric = scoring.metric
    if metric is not None and weights.ndim == 1 and (by_target := metric.by_target) is not None:
        return xp.stack([by_target(y.T, xp.where(weights > 0, z, 0).T, weights) for z in predictions])
    weights = xp.broadcast_to(weights, y.shape)
    if metric is not None and scoring.pooled:
        each = (y, predictions.swapaxes(0, 1), weights)
        return map_together(lambda own: score_each(metric, *own), each).T
    return total(_values(scoring.of(y, weights), predictions)) / total(weights)


def _values(scorer: Scorer, predictions: Array) -> Array:
    """Each row's weighted metric, for predictions of shape (sets, members, rows)."""
    return scorer.terms(predictions.reshape(len(predictions), -1), slopes=False, stacked=True)[0].reshape(
        predictions.shape
    )


def _joined(rows: Rows) -> Rows:
    return Rows(rows.fitted.ravel(), rows.predictions.ravel(), rows.leverage.ravel())


@program
def cold_starts(pool: Batch, count: int, common: Array | None = None) -> ColdStarts:
    """Members that differ only in their penalties may be given a ``common`` start."""
    members = pool.take(xp.arange(count)).with_room_for_inverses()
    return ColdStarts(cold_start(members) if common is None else xp.tile(common, (count, 1)), members.inverse)


@program
def _members(pool: Batch, scoring: Scoring, which: Array, strengths: Array, without: Array) -> Batch:
    members = pool.take(which)
    fraction = scoring.of(members.y, members.weights).fraction.reshape(members.y.shape)
    weights = members.weights * (1 - fraction * (without[:, None] == xp.arange(members.design.rows)))
    return members.replace(weights=weights, ignored=weights == 0, strength=strengths)


@program
def _read(
    members: Batch, scoring: Scoring, found: Examined, inverses: Array | None, which: Array
) -> tuple[Rows, Any, Array | None]:
    """ALO, some numbers for each member, and the pool's ``inverses``, updated.

    The numbers are its scores; its total curvature and weight; and the greatest leverage that leaves, d and −d.
    """
    fraction = scoring.of(members.y, members.weights).fraction
    by_rows, leverage = fraction.reshape(members.y.shape), found.d * found.q
    rows = Rows(found.z, found.z + one_step(found.g, found.d, found.q, by_rows), leverage)
    floor = shortened(members, _joined(rows), fraction).reshape(members.y.shape)
    extremes = greatests(by_rows * leverage, found.d, -found.d)
    numbers = (scores_of(scoring, members.y, members.weights, rows, floor), totals(found.d, members.weights), extremes)
    return (
        rows,
        numbers,
        None if inverses is None or found.inverse is None else overwrite(inverses, which, found.inverse),
    )


@program
def _order(
    members: Batch, scoring: Scoring, rows: Rows, outliers: Array, by_loss_too: bool
) -> tuple[RefitOrder, Array]:
    """Also the predictions that refits will replace."""
    scorers, sets = scorers_for(scoring.of(members.y, members.weights), by_loss_too), single_rows(members.design.rows)
    exposed = Exposed.of(members, scorers, sets, _joined(rows))
    forced = exposed.forced | ((members.weights > 0) & (outliers | (sets.count <= ALL_SETS)))
    return exposed._replace(forced=forced).in_order(members, scorers, sets), xp.array(rows.predictions)


@program
def _copied(target: Array, places: Array, source: Array, origins: Array) -> Array:
    """With some entries from another array. Both are indexed as if they were flat."""
    return overwrite(target.ravel(), places, source.ravel()[origins]).reshape(target.shape)


@program
def _assess(members: Batch, scoring: Scoring, order: RefitOrder, predictions: Array, done: Array) -> Array:
    """The fields of `Repaired` from ``cost`` to ``error``, but for ``done``."""
    scorers = scorers_for(scoring.of(members.y, members.weights), len(order.before) > 1)
    found = order.assess(scorers, single_rows(members.design.rows), predictions.ravel(), done)
    risk = risks_of(scoring, members.y, members.weights, predictions[None])[0] if scoring.pooled else found.means[0]
    return xp.stack([orientation(scoring.metric) * risk, found.means[-1], found.scale, found.change, found.error])

"""The order in which sets are refitted, and a bound on the error that is left once the first few are.

It serves one problem, traced or not, and the members of a `Batch`. A batch's scorer concatenates its members' rows,
and the arrays here are then (..., members, sets). `remainder.py` has the formulas, and defines a set's *exposure*.
"""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Boolean, overwrite, ratio, total, totals, xp
from ..._inputs.sets import Sets
from ..._solvers.problem import Problem
from ...penalties._forms import Nonsmooth
from ..leave_out import is_exact
from ..scoring import Rows, Scorer
from .priority import entering_shifts, exposure, leaving_leverage, null_values, relative_to
from .refit import Refits
from .remainder import ALL_SETS, FIRST_BATCH, FIRST_SAMPLE, Queue, is_forced, queue_of, remaining_change


class Assessment(NamedTuple):
    """The ``change`` that refits have made in the risk by the first metric, and a bound on the ``error`` that is left.

    Both are relative to ``scale``, the `error_scale` per unit of weight. ``means`` has the risk by each metric.
    """

    change: Array
    error: Array
    scale: Array
    means: Array


class RefitOrder(NamedTuple):
    """The queue of sets, and what is needed to assess the risk by one or more metrics as they are refitted.

    Attributes
    ----------
    places
        Each set's place in the queue. Arrays keep the sets' own order, so that sharded ones stay where they are.
    before, exposures
        (scorers, ..., sets): each set's weighted metric before any refit, and its exposure.
    nulls
        Each scorer's `null_values`.
    first_batch, rare
        As in `remaining_change`.
    unbounded
        Whether a change may exceed its exposure by any factor, so that nothing is known before the first refits.
    """

    queue: Queue
    places: Array
    before: Array
    exposures: Array
    nulls: list[Array | None]
    first_batch: int
    rare: bool = False
    unbounded: bool = False

    @classmethod
    def of(
        cls, problem: Problem, scorers: list[Scorer], sets: Sets, queue: Queue, values: list[Array], exposures: Array
    ) -> "RefitOrder":
        """From each scorer's weighted metric by row, and its exposures by set."""
        order, nulls = queue.order, [null_values(problem, scorer) for scorer in scorers]
        has_kinks = problem.loss.kinked or problem.loss.partly_linear or isinstance(problem.form, Nonsmooth)
        first_batch = FIRST_SAMPLE if has_kinks else FIRST_BATCH
        before = _by_set(sets, order, values)
        *problems, ranks = xp.indices(order.shape, order.dtype, sparse=True)
        places = overwrite(xp.zeros_like(order), (*problems, order), ranks)  # a sort would take long to compile
        return cls(queue, places, before, exposures, nulls, first_batch, problem.nonconvex, problem.nonconvex)

    def at_first(self, scorers: list[Scorer], predictions: Array) -> Assessment:
        """`assess` before any refit, when the bound is the sum of the exposures. It is far quicker to compile."""
        order, values = self.queue.order, [scorer.values(predictions) for scorer in scorers]
        scales, weight = _scales(scorers, order, values, self.nulls), total(_by_member(order, scorers[0].tested))
        sums, exposed = totals(self.before, self.exposures)
        error = _bound(self.queue, 0, xp.where((self.queue.forced > 0) | self.unbounded, np.inf, exposed / scales))
        return Assessment(xp.zeros_like(error), error, scales[0] / weight, sums / weight)

    def assess(self, scorers: list[Scorer], sets: Sets, predictions: Array, done: Array | int) -> Assessment:
        """The assessment of the ``predictions`` once the first ``done`` sets of the queue are refitted."""
        order, values = self.queue.order, [scorer.values(predictions) for scorer in scorers]
        after, scales = _by_set(sets, order, values), _scales(scorers, order, values, self.nulls)
        changes, weight = after - self.before, total(_by_member(order, scorers[0].tested))
        bounds = remaining_change(changes, self.exposures, self.queue, self.places, done, self.first_batch, self.rare)
        change, error = total(changes[0]) / scales[0], _bound(self.queue, done, bounds / scales)
        return Assessment(xp.where(xp.isnan(change), np.inf, change), error, scales[0] / weight, total(after) / weight)


def _bound(queue: Queue, done: Array | int, by_metric: Array) -> Array:
    """The greatest of the metrics' bounds, where NaN counts as infinite. It is 0 once the queue is done."""
    worst = by_metric.max(axis=0)
    return xp.where(done >= queue.length, 0, xp.where(xp.isnan(worst), np.inf, worst))


def _by_member(like: Array, by_row: Array) -> Array:
    """Split an array over all members' rows into the leading axes of ``like``, and an axis of rows."""
    return by_row.reshape(*like.shape[:-1], -1)


def _by_set(sets: Sets, like: Array, values: list[Array]) -> Array:
    return xp.stack([sets.sum(_by_member(like, each).T).T for each in values])


def _scales(scorers: list[Scorer], like: Array, values: list[Array], nulls: list[Array | None]) -> Array:
    weights = _by_member(like, scorers[0].tested)
    pairs = zip(values, nulls, strict=True)
    return xp.stack([relative_to(_by_member(like, own), weights, null) for own, null in pairs])


def scorers_for(scorer: Scorer, by_loss_too: bool) -> list[Scorer]:
    """``[scorer]``, plus one by the loss's own metric if ``by_loss_too`` and the scorer has another per-row metric."""
    return (
        [scorer, scorer.by_default()] if by_loss_too and scorer.metric is not None and not scorer.pooled else [scorer]
    )


class Exposed(NamedTuple):
    """Each scorer's weighted metric by row, its exposures by set, and the sets that are refitted in any case."""

    values: list[Array]
    exposures: Array
    forced: Array

    @classmethod
    def of(
        cls, problem: Problem, scorers: list[Scorer], sets: Sets, rows: Rows, entering: Array | None = None
    ) -> "Exposed":
        """The exposures to ALO's error. ``entering`` is as from `entering_shifts`."""
        found, like = [exposure(problem, scorer, rows, entering) for scorer in scorers], problem.weights
        values, exposures = [each[0] for each in found], _by_set(sets, like, [each[1] for each in found])
        high = leaving_leverage(problem, rows.leverage, scorers[0].fraction) > 0.5
        influential = sets.sum_absent(1.0 * _by_member(like, high).T).T > 0
        forced = is_forced(_by_set(sets, like, values), exposures, influential, is_exact(problem))
        return cls(values, exposures, xp.any(forced, axis=0))

    def in_order(self, problem: Problem, scorers: list[Scorer], sets: Sets, wanted: Boolean = True) -> RefitOrder:
        """The refit order: the forced sets and then, if they are ``wanted``, the others by falling exposure."""
        exposures = xp.where(self.forced, 0, self.exposures)
        urgency = exposures[0] if len(scorers) == 1 else ratio(exposures, total(exposures)[..., None]).sum(axis=0)
        return RefitOrder.of(problem, scorers, sets, queue_of(self.forced, urgency * wanted), self.values, exposures)


def order_of(
    refits: Refits,
    scorers: list[Scorer],
    rows: Rows,
    kinked_slopes: np.ndarray | None = None,
    leaked: Array | None = None,
) -> RefitOrder:
    """The order of one problem's refits.

    ``leaked`` is each set's further exposure under standardization, from `leaks.py`. ``kinked_slopes`` is as in
    `Refitter`.
    """
    problem, sets = refits.problem, refits.sets
    entering = entering_shifts(problem, refits.start.theta, rows, refits.fraction)
    values, exposures, forced = Exposed.of(problem, scorers, sets, rows, entering)
    if problem.nonconvex:
        # A refit may reach another minimum, even if ALO's step is 0.
        exposures = exposures + xp.abs(_by_set(sets, problem.weights, values)) / sets.count
    if leaked is not None:
        exposures = leaked[None] if refits.closed_form else exposures + leaked
    if kinked_slopes is not None:
        at_kink = sets.sum_absent(1.0 * (rows.leverage > 0.5)) > 0
        squared_slopes = sets.sum_absent(kinked_slopes**2)
        forced, exposures = _for_kinks(forced | at_kink, np.where(forced, 0, exposures), squared_slopes)
    # Where ALO is exact, only the forced sets are refitted.
    wanted = leaked is not None or not refits.closed_form
    order = Exposed(values, exposures, forced).in_order(problem, scorers, sets, wanted)
    # The total exposure may be within tolerance before any refit. That is not accepted if there are few sets, or under
    # a kinked loss, whose exposures only order the sample.
    return order._replace(unbounded=order.unbounded or kinked_slopes is not None or sets.count <= ALL_SETS)


def _for_kinks(forced: Array, exposures: Array, squared_slopes: Array) -> tuple[Array, Array]:
    """The forced sets and the exposures under a kinked loss, where ALO's steps are a poor guide to the refits' changes.

    Sets with over 5 times the typical exposure are forced. The others are ordered by their squared slopes, times 10%
    noise.
    """
    typical = exposures.sum(axis=1, keepdims=True) / max(int(np.count_nonzero(squared_slopes)), 1)
    forced = forced | (exposures > 5 * typical).any(axis=0)
    sampled = np.where(forced, 0, squared_slopes) * np.random.default_rng(0).uniform(0.9, 1.1, len(forced))
    return forced, np.broadcast_to(sampled, exposures.shape)

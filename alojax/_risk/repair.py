"""From ALO towards exact leave-one-out, by refitting the sets that matter until the others cannot.

This both measures ALO's error and removes it. `RefitLoop` is the loop, and `remainder` has its arithmetic.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, put, total, xp
from .._data.rows import row_sums
from .._inputs.sets import Sets
from .._model.metric import orientation, size_of
from .._solvers.problem import Problem
from ..penalties._forms import Nonsmooth
from .check import is_exact
from .priority import entering_shifts, error_scale, exposure, leaving_leverage
from .refit import Refits
from .refitter import Refitter
from .remainder import FIRST_BATCH, FIRST_SAMPLE, Queue, is_forced, next_count, queue_of, remaining_change
from .rows import Rows
from .scoring import Scorer

ALL_SETS = 100
"""Up to so many sets are all refitted, unless each takes the general solver for kinks."""
_TINY = 10_000
"""If X also has at most so many entries, exact refits cost little more than rough ones."""
_ALONE = 0.999
"""A row of this leverage may leave a direction undetermined, or nearly so, which only an exact refit notices."""
ROUGHEST = 0.02
"""A refit that stops at a step of this share of its move is off by about a thousandth of the move."""


class Assessment(NamedTuple):
    """How far refits have moved the risk, and a bound on what the other sets would still change.

    Both are relative to the ``scale``, which is per unit of weight.
    """

    change: Array
    error: Array
    scale: Array


class Ranking(NamedTuple):
    """The order in which to refit sets, for the risk by one or more metrics. It may be traced.

    Attributes
    ----------
    places
        Each set's place in the queue. Arrays keep the sets' own order, so that sharded ones stay where they are.
    before, exposures
        (scorers, sets): each set's weighted metric before any refit, and its exposure.
    at_first
        Before any refit, when the bound is the whole exposure.
    first_batch, rare
        As in `remaining_change`.
    """

    problem: Problem
    scorers: list[Scorer]
    sets: Sets
    queue: Queue
    places: Array
    before: Array
    exposures: Array
    at_first: Assessment
    first_batch: int
    rare: bool = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        scorers: list[Scorer],
        sets: Sets,
        queue: Queue,
        values: list[Array],
        exposures: Array,
        first_batch: int,
    ) -> "Ranking":
        """From each scorer's weighted metric by row, and its exposures by set."""
        scales = _scales(problem, scorers, values)
        error = xp.where(queue.forced > 0, np.inf, (total(exposures) / scales).max())
        at_first = Assessment(xp.zeros_like(error), error, scales[0] / total(scorers[0].tested))
        places = put(xp.zeros_like(queue.order), queue.order, xp.arange(sets.count, dtype=queue.order.dtype))
        return cls(problem, scorers, sets, queue, places, _by_set(sets, values), exposures, at_first, first_batch)

    def assess(self, predictions: Array, done: Array | int) -> Assessment:
        """Once the first ``done`` sets of the queue are refitted. The change is by the first metric."""
        values = [scorer.values(predictions) for scorer in self.scorers]
        scales = _scales(self.problem, self.scorers, values)
        changes = _by_set(self.sets, values) - self.before
        bounds = remaining_change(changes, self.exposures, self.queue, done, self.first_batch, self.rare, self.places)
        change, error = total(changes[0]) / scales[0], (bounds / scales).max()
        return Assessment(
            change=xp.where(xp.isnan(change), np.inf, change),
            error=xp.where(done >= self.queue.length, 0, xp.where(xp.isnan(error), np.inf, error)),
            scale=scales[0] / total(self.scorers[0].tested),
        )


def ranking_of(
    refits: Refits,
    scorers: list[Scorer],
    rows: Rows,
    kinked_slopes: np.ndarray | None = None,
    leaked: Array | None = None,
) -> Ranking:
    """By the exposure to ALO's error, plus any ``leaked`` by scales. ``kinked_slopes`` is as in `Refitter`."""
    problem, sets, fraction = refits.problem, refits.sets, refits.fraction
    entering = entering_shifts(problem, refits.start.theta, rows, fraction)
    found = [exposure(problem, scorer, rows, entering) for scorer in scorers]
    values, exposures = [each[0] for each in found], _by_set(sets, [each[1] for each in found])
    influential = sets.sum_absent(1.0 * (leaving_leverage(problem, rows.leverage, fraction) > 0.5)) > 0
    forced = xp.any(is_forced(_by_set(sets, values), exposures, influential, is_exact(problem)), axis=0)
    exposures = xp.where(forced, 0, exposures)
    if leaked is not None:
        exposures = leaked[None] if refits.closed_form else exposures + leaked
    if kinked_slopes is not None:
        at_kink = sets.sum_absent(1.0 * (rows.leverage > 0.5)) > 0
        forced, exposures = _for_kinks(forced | at_kink, exposures, sets.sum_absent(kinked_slopes**2))
    urgency = exposures[0] if len(scorers) == 1 else xp.nan_to_num(exposures / total(exposures)[:, None]).sum(axis=0)
    # The closed form is right wherever it is known.
    queue = queue_of(forced, urgency * (leaked is not None or not refits.closed_form))
    has_kinks = problem.loss.kinked or problem.loss.partly_linear or isinstance(problem.form, Nonsmooth)
    return Ranking.of(problem, scorers, sets, queue, values, exposures, FIRST_SAMPLE if has_kinks else FIRST_BATCH)


def _scales(problem: Problem, scorers: list[Scorer], values: list[Array]) -> Array:
    return xp.stack([error_scale(problem, scorer, own) for scorer, own in zip(scorers, values, strict=True)])


def _by_set(sets: Sets, values: list[Array]) -> Array:
    return xp.stack([sets.sum(each) for each in values])


def _for_kinks(forced: Array, exposures: Array, squared_slopes: Array) -> tuple[Array, Array]:
    """Under a kinked loss, ALO can give a few rows all the exposure, and leave others unmoved that refits would move.

    So sets of an outlying exposure are forced too. The others are sampled nearly at random, by their squared slopes.
    """
    typical = exposures.sum(axis=1, keepdims=True) / max(int(np.count_nonzero(squared_slopes)), 1)
    forced = forced | (exposures > 5 * typical).any(axis=0)
    sampled = np.where(forced, 0, squared_slopes) * np.random.default_rng(0).uniform(0.9, 1.1, len(forced))
    return forced, np.broadcast_to(sampled, exposures.shape)


class RefitLoop(abc.ABC):
    """Refits the sets of a queue in growing batches, until the ``error`` that is left is small.

    Attributes
    ----------
    count
        How many sets of the queue are done.
    """

    def __init__(self, refitter: Refitter, queue: Queue) -> None:
        self.refitter, self.queue, self.count, self.error = refitter, queue, 0, np.inf

    @property
    def failed(self) -> bool:
        return bool(self.refitter.statuses.any())

    def until(self, tolerance: float, enough: Callable[[], bool] = lambda: False) -> None:
        """Refit until the error is within a tolerance, a refit fails, or ``enough()`` holds after a batch."""
        while self.error > tolerance and not self.failed and not (self.count and enough()):
            start, self.count = self.count, self._next_count()
            batch = np.asarray(self.queue.order[start : self.count])
            accuracies = self._accuracies(batch, tolerance)
            for accuracy in np.unique(accuracies).tolist():
                if not self.failed:
                    self.refitter.refit(batch[accuracies == accuracy], accuracy)
            self._assess()
            if self.count >= self.queue.length:
                return

    @abc.abstractmethod
    def _next_count(self) -> int:
        """The ``count`` after one more batch."""

    @abc.abstractmethod
    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        """For each set of a batch, as in `batched_refits`. Exact refits, of accuracy 0, go first."""

    @abc.abstractmethod
    def _assess(self) -> None:
        """Update the ``error``."""


class RankedLoop(RefitLoop):
    """Takes the sets in the order of a `Ranking`. ``change``, ``error`` and ``scale`` are those of its `Assessment`."""

    def __init__(self, refitter: Refitter, ranking: Ranking) -> None:
        super().__init__(refitter, ranking.queue)
        self.ranking = ranking
        self.change, self.error, self.scale = map(float, ranking.at_first)

    def estimate(self) -> tuple[float, float]:
        """The risk so far, and how far that may be off."""
        scorer = self.ranking.scorers[0]
        value, sign = scorer.risk(self.refitter.predictions), orientation(scorer.metric)
        return value, self.error * float(size_of(sign * value, sign) if scorer.pooled else self.scale)

    def _next_count(self) -> int:
        return int(next_count(self.queue, self.count, self.ranking.first_batch))

    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        return np.zeros(len(batch))

    def _assess(self) -> None:
        self.change, self.error, self.scale = map(float, self.ranking.assess(self.refitter.predictions, self.count))


class Repair(RankedLoop):
    """The loop for ALO's error, in the risk by the scorer's metric and, if ``by_loss_too``, by the loss's own."""

    def __init__(self, refitter: Refitter, scorer: Scorer, rows: Rows, by_loss_too: bool = True) -> None:
        refits, slopes = refitter.refits, refitter.kinked_slopes
        both = by_loss_too and scorer.metric is not None and not scorer.pooled
        super().__init__(
            refitter, ranking_of(refits, [scorer, scorer.by_default()] if both else [scorer], rows, slopes)
        )
        alone = np.isnan(row_sums(rows.predictions))
        if slopes is None:
            alone |= leaving_leverage(refits.problem, rows.leverage, refits.fraction) > _ALONE
        self._exactly = refits.sets.sum(1.0 * alone) > 0
        # With very many rows per coefficient, the whole exposure can be within a tolerance. Few sets are refitted in
        # any case, and under a kinked loss the exposures are only a sampling order.
        if slopes is not None or refits.sets.count <= ALL_SETS or not self.queue.length or np.isnan(self.error):
            self.error = np.inf

    def _next_count(self) -> int:
        problem = self.ranking.problem
        if self.ranking.sets.count <= ALL_SETS and (not problem.nonsmooth or self.refitter.has_shortcut):
            return int(self.queue.length)
        if problem.loss.kinked or self.refitter.has_shortcut:
            return super()._next_count()
        return int(next_count(self.queue, self.count, FIRST_BATCH))

    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        problem = self.ranking.problem
        tiny = self.ranking.sets.count <= ALL_SETS and problem.design.rows * problem.coordinates <= _TINY
        accuracy = 0.0 if tiny and tolerance < ROUGHEST else min(2 * tolerance, ROUGHEST)
        return np.where(self._exactly[batch], 0, accuracy)

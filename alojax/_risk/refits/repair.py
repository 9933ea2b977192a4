"""From ALO towards exact leave-one-out, by refitting sets until the remaining error is within a tolerance.

This both measures ALO's error and removes it. `refit_until` is the loop, `refit_order` gives its order, and `remainder`
has its arithmetic.
"""

import abc
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..._backend.arrays import Array, Boolean, anywhere, xp
from ..._backend.control import if_needed, while_loop
from ..._data.rows import row_sums
from ..._model.metric import orientation, size_of
from ..scoring import Rows, Scorer
from .priority import leaving_leverage
from .refit import Refits
from .refit_order import RefitOrder, order_of, scorers_for
from .refitter import Refitter
from .remainder import ALL_SETS, FIRST_BATCH, Queue, next_count

S = TypeVar("S")

_TINY = 10_000
"""If the sets are few and X has at most so many entries, exact refits cost little more than rough ones."""
_ALONE = 0.999
"""A row of this leverage may leave a direction undetermined, or nearly so, which only an exact refit detects."""
ROUGHEST = 0.02
"""A refit that stops at a step of this share of its move is off by about a thousandth of the move."""


def refit_until(
    queue: Queue,
    state: S,
    done: Array,
    refit: Callable[[S, Array, Array], tuple[S, Array]],
    is_open: Callable[[S, Array], Boolean],
    goal_after: Callable[[Array], Array],
) -> tuple[S, Array]:
    """The repair loop: refit the sets of a queue in growing batches. Returns the last state, and the count ``done``.

    Counts have any leading axes of the queue, and each problem stops on its own. The loop can be traced.

    Parameters
    ----------
    refit
        From the state, the count done and a goal for it, to the next state and count. It may stop short of the goal,
        as a batch of a fixed size does, and is then called again.
    is_open
        From the state and the count at a goal: whether more refits are needed.
    goal_after
        From that count to the next goal.
    """

    def with_goal(state: S, done: Array, goal: Array) -> tuple[S, Array, Array]:
        more = (done >= goal) & (done < queue.length) & is_open(state, done)
        return state, done, if_needed(more, lambda: xp.where(more, goal_after(done), goal), lambda: goal)

    def advance(last: tuple[S, Array, Array]) -> tuple[S, Array, Array]:
        return with_goal(*refit(*last), last[2])

    return while_loop(lambda now: anywhere(now[1] < now[2]), advance, with_goal(state, done, done))[:2]


class RefitLoop(abc.ABC):
    """`refit_until` for one problem outside a transformation, with a bound on the ``error`` that is left.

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

        def refit(state: None, done: Array, goal: Array) -> tuple[None, Array]:
            self.count, batch = int(goal), np.asarray(self.queue.order[int(done) : int(goal)])
            self.refitter.refit(batch, self._accuracies(batch, tolerance))
            self._assess()
            return None, goal

        def is_open(state: None, done: Array) -> bool:
            return self.error > tolerance and not self.failed and not (done and enough())

        refit_until(self.queue, None, np.array(self.count), refit, is_open, lambda _: np.array(self._next_count()))

    @abc.abstractmethod
    def _next_count(self) -> int:
        """The ``count`` after one more batch."""

    @abc.abstractmethod
    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        """For each set of a batch, as in `batched_refits`."""

    @abc.abstractmethod
    def _assess(self) -> None:
        """Update the ``error``."""


class OrderedLoop(RefitLoop):
    """Takes the sets in a `RefitOrder`. ``change``, ``error`` and ``scale`` are those of its `Assessment`."""

    def __init__(self, refitter: Refitter, scorers: list[Scorer], order: RefitOrder) -> None:
        super().__init__(refitter, order.queue)
        self._scorers, self._order = scorers, order
        self._problem, self._sets = refitter.refits.problem, refitter.refits.sets
        self.change, self.error, self.scale = map(float, order.at_first(scorers, refitter.predictions)[:3])

    def estimate(self) -> tuple[float, float]:
        """The risk so far, and how far that may be off."""
        scorer = self._scorers[0]
        value, sign = scorer.risk(self.refitter.predictions), orientation(scorer.metric)
        return value, self.error * float(size_of(sign * value, sign) if scorer.pooled else self.scale)

    def _next_count(self) -> int:
        if self.refitter.takes_all(self.queue):
            return int(self.queue.length)
        return int(next_count(self.queue, self.count, self._order.first_batch))

    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        return np.zeros(len(batch))

    def _assess(self) -> None:
        found = self._order.assess(self._scorers, self._sets, self.refitter.predictions, self.count)
        self.change, self.error, self.scale = map(float, found[:3])


def needs_exact_refit(refits: Refits, rows: Rows, by_leverage: bool = True) -> Array:
    """The sets that may leave a direction undetermined: those with no ALO, or with a leverage near 1."""
    alone = xp.isnan(row_sums(rows.predictions))
    if by_leverage:
        alone |= leaving_leverage(refits.problem, rows.leverage, refits.fraction) > _ALONE
    return refits.sets.sum(1.0 * alone) > 0


class Repair(OrderedLoop):
    """The loop for ALO's error, in the risk by the scorer's metric and, if ``by_loss_too``, by the loss's own."""

    def __init__(self, refitter: Refitter, scorer: Scorer, rows: Rows, by_loss_too: bool = True) -> None:
        refits, slopes, scorers = refitter.refits, refitter.kinked_slopes, scorers_for(scorer, by_loss_too)
        super().__init__(refitter, scorers, order_of(refits, scorers, rows, slopes))
        self._exactly = needs_exact_refit(refits, rows, by_leverage=slopes is None)

    def _next_count(self) -> int:
        """Refits that go one by one come in small batches, unless they only sample a kinked loss."""
        if self._problem.loss.kinked or self.refitter.has_shortcut or self.refitter.takes_all(self.queue):
            return super()._next_count()
        return int(next_count(self.queue, self.count, FIRST_BATCH))

    def _accuracies(self, batch: np.ndarray, tolerance: float) -> np.ndarray:
        problem = self._problem
        tiny = self._sets.count <= ALL_SETS and problem.design.rows * problem.coordinates <= _TINY
        accuracy = 0.0 if tiny and tolerance < ROUGHEST else min(2 * tolerance, ROUGHEST)
        return np.where(self._exactly[batch], 0, accuracy)

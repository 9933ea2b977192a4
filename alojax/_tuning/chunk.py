"""A chunk of problems that are solved side by side, each at a strength of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._backend.control import map_in_turn
from .._backend.precision import as_floats
from .._model.metric import orientation
from .._risk.covariance import Detail
from .._risk.refitter import Refitter
from .._risk.repair import Repair
from .._risk.risk import Risk
from .._solvers.optimum import Start
from . import one_problem
from .curves import Checked, Spacing, Traits
from .one_problem import Element, Solved
from .problems import Own, Shared, take
from .risk_curve import scale_of

STRONGEST, WEAKEST, BEST = range(3)


class Chunk:
    """The `Curves` of smooth problems. A subclass shares the work of a search, and checks go one problem at a time.

    Three solutions are kept for each problem, to start from: at its strongest, its weakest and its best strength.

    Attributes
    ----------
    kept
        The solutions that a check has chosen.
    """

    kept: Solved

    def __init__(self, shared: Shared, own: Own) -> None:
        self.shared, self.own, self.count, self.sign = shared, own, len(own.y), orientation(shared.metric)
        self.element = functools.cache(lambda number: Element.of(shared, take(own, number)))
        self.traits = Traits.of(self.element(0).prepared.problem, sparse=False)
        self.spacing = Spacing.in_lockstep(self.traits)
        self._last: tuple[np.ndarray, Solved] | None = None

    def each(
        self, fn: Callable[..., Any], index: np.ndarray, *arguments: object, fixed: tuple[object, ...] = ()
    ) -> Any:
        """``fn(element, strength, start, *more, *fixed)`` of `one_problem`, stacked."""
        return map_in_turn(lambda each: fn(self.element(each[0]), *each[1:], *fixed), (index, *arguments))

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return np.pad(self.scores_at(index, strengths[:, 0]), ((0, 0), (0, 1)))[:, None]

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return np.ones(len(index), bool)

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        scores, solved = self.solve(index, strengths)
        cost, loss = np.where(solved.accurate, scores[:, :2].T, np.nan)
        scale = np.zeros(len(index))
        if tolerance is not None:
            solved = jax.tree.map(np.array, solved)
            for slot in np.flatnonzero(solved.accurate).tolist():
                cost[slot], loss[slot], scale[slot] = self._repair(index[slot], solved, slot, tolerance, to_beat[slot])
        if self._last is None:
            whole = len(index) == self.count
            self.kept = (
                solved if whole else jax.tree.map(lambda a: np.zeros((self.count, *a.shape[1:]), a.dtype), solved)
            )
        self._last = (index, solved)
        return Checked(np.pad(scores, ((0, 0), (0, 1))), cost, loss, np.sum(np.asarray(solved.refitted), axis=1), scale)

    def keep(self, index: np.ndarray) -> None:
        assert self._last is not None
        checked, solved = self._last
        if solved is not self.kept:
            for whole, part in zip(jax.tree.leaves(self.kept), jax.tree.leaves(solved), strict=True):
                whole[index] = part[np.searchsorted(checked, index)]

    def _repair(
        self, number: int, solved: Solved, slot: int, tolerance: float, to_beat: float
    ) -> tuple[float, float, float]:
        """Repair one slot of ``solved`` in place. Returns its cost, its loss and the scale of its errors."""
        element, own = self.element(number), take(solved, slot)
        refitter = Refitter(one_problem.refits_of(element, own.strength, own.start), own.rows.predictions)
        repair, scorer = Repair(refitter, element.scorer, own.rows), element.scorer

        def has_lost() -> bool:
            value, error = repair.estimate()
            return self.sign * value - error > to_beat

        repair.until(tolerance, has_lost)
        if repair.failed:
            return np.nan, np.nan, 0.0
        solved.rows.predictions[slot], solved.refitted[slot] = refitter.predictions, refitter.done
        solved.error[slot], value = repair.error, scorer.risk(refitter.predictions)
        scale = scale_of(element.prepared.problem, scorer, refitter.predictions, value)
        return self.sign * value, scorer.by_default().risk(refitter.predictions), scale

    def landmarks(self) -> np.ndarray:
        """(problems, 4), as from `rough_landmarks`. It is called first."""
        marks, cold = self.each(one_problem.begin, np.arange(self.count))
        self._starts = jax.tree.map(lambda array: np.stack([array] * 3), cold)
        self._strengths, self._least = np.tile(marks[:, 0], (3, 1)), np.full(self.count, np.inf)
        return marks

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """(problems, 6), as from `one_problem.scores`."""
        scores, starts = self._scores(index, as_floats(strengths), self._nearest(index, strengths))
        costs, kept = scores[:, 0], self._strengths[:, index]
        takes_over = np.array([strengths >= kept[STRONGEST], strengths <= kept[WEAKEST], costs < self._least[index]])
        slots, places = np.nonzero(takes_over & np.isfinite(costs))
        self._strengths[slots, index[places]], self._least[index] = (
            strengths[places],
            np.fmin(self._least[index], costs),
        )
        for whole, part in zip(jax.tree.leaves(self._starts), jax.tree.leaves(starts), strict=True):
            whole[slots, index[places]] = part[places]
        return scores

    def solve(self, index: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, Solved]:
        """The scores and the solutions."""
        return self.each(one_problem.visit, index, as_floats(strengths), self._nearest(index, strengths))

    def risks(self, index: np.ndarray, solved: Solved, detail: Detail, checked: bool) -> Risk:
        """The results, stacked."""
        held = (solved.rows, solved.refitted, solved.error)
        return self.each(one_problem.finish, index, solved.strength, solved.start, held, fixed=(detail, checked))

    def _scores(self, index: np.ndarray, strengths: np.ndarray, starts: Start) -> tuple[np.ndarray, Start]:
        """The scores, and the solutions as starts."""
        scores, solved = self.each(one_problem.visit, index, strengths, starts)
        return scores, solved.start

    def _nearest(self, index: np.ndarray, strengths: np.ndarray) -> Start:
        slots = np.argmin(np.abs(np.log((self._strengths[:, index] + 1e-300) / (strengths + 1e-150))), axis=0)
        return jax.tree.map(lambda array: array[slots, index], self._starts)

"""A chunk of problems that are solved side by side, each at a strength of its own."""

import abc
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
from .._risk.scoring import Scorer
from .._solvers.optimum import Start
from .._solvers.problem import Problem
from . import one_problem
from .one_problem import Element, Solved
from .problems import Own, Shared, take

STRONGEST, WEAKEST, BEST = range(3)


class Chunk(abc.ABC):
    """``index`` lists some of the problems, and other arguments and results have an entry for each of those.

    Three solutions are kept for each problem, to start from: at its strongest, its weakest and its best strength.
    """

    def __init__(self, shared: Shared, own: Own) -> None:
        self.shared, self.own, self.count, self.sign = shared, own, len(own.y), orientation(shared.metric)

    @abc.abstractmethod
    def each(
        self, fn: Callable[..., Any], index: np.ndarray, *arguments: object, fixed: tuple[object, ...] = ()
    ) -> Any:
        """``fn(element, strength, start, *more, *fixed)`` of `one_problem`, as NumPy arrays."""

    @abc.abstractmethod
    def on_host(self, number: int) -> tuple[Problem, Scorer]:
        """One problem, as the host needs it to decide what to check."""

    @abc.abstractmethod
    def refitter(self, number: int, solved: Solved) -> Refitter:
        """For one problem."""

    @abc.abstractmethod
    def repair(
        self,
        index: np.ndarray,
        solved: Solved,
        repairs: list[Repair],
        tolerance: float,
        enough: list[Callable[[], bool]],
    ) -> np.ndarray:
        """`Repair.until` for each. Returns which succeeded."""

    def landmarks(self) -> np.ndarray:
        """(problems, 4), as from `rough_landmarks`. It is called first."""
        marks, cold = self.each(one_problem.begin, np.arange(self.count))
        self._starts = jax.tree.map(lambda array: np.stack([array] * 3), cold)
        self._strengths, self._least = np.tile(marks[:, 0], (3, 1)), np.full(self.count, np.inf)
        return marks

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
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

    def solutions(self, index: np.ndarray, strengths: np.ndarray) -> Solved:
        return self.solve(index, strengths)[1]

    def risks(self, index: np.ndarray, solved: Solved, detail: Detail, checked: bool) -> Risk:
        """The results, stacked."""
        held = (solved.rows, solved.refitted, solved.error)
        return self.each(one_problem.finish, index, solved.strength, solved.start, held, fixed=(detail, checked))

    def _scores(self, index: np.ndarray, strengths: np.ndarray, starts: Start) -> tuple[np.ndarray, Start]:
        """The scores, and the solutions as starts."""
        scores, solved = self.each(one_problem.visit, index, strengths, starts)
        return scores, solved.start

    def _nearest(self, index: np.ndarray, strengths: np.ndarray) -> Start:
        slots = np.argmin(np.abs(np.log(self._strengths[:, index] / strengths)), axis=0)
        return jax.tree.map(lambda array: array[slots, index], self._starts)


class HostChunk(Chunk):
    """The host shares the work of a search, in a way that a subclass knows. It checks one problem after another."""

    def __init__(self, shared: Shared, own: Own) -> None:
        super().__init__(shared, own)
        self.element = functools.cache(lambda number: Element.of(shared, take(own, number)))

    def each(
        self, fn: Callable[..., Any], index: np.ndarray, *arguments: object, fixed: tuple[object, ...] = ()
    ) -> Any:
        return map_in_turn(lambda each: fn(self.element(each[0]), *each[1:], *fixed), (index, *arguments))

    def on_host(self, number: int) -> tuple[Problem, Scorer]:
        return self.element(number).prepared.problem, self.element(number).scorer

    def refitter(self, number: int, solved: Solved) -> Refitter:
        refits = one_problem.refits_of(self.element(number), solved.strength, solved.start)
        return Refitter(refits, solved.rows.predictions)

    def repair(
        self,
        index: np.ndarray,
        solved: Solved,
        repairs: list[Repair],
        tolerance: float,
        enough: list[Callable[[], bool]],
    ) -> np.ndarray:
        for repair, is_enough in zip(repairs, enough, strict=True):
            repair.until(tolerance, is_enough)
        return np.array([not repair.failed for repair in repairs], bool)

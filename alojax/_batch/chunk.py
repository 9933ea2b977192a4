"""A chunk of problems that are solved side by side, each at a strength of its own."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._backend.arrays import to_numpy
from .._backend.choice import backend_for, running_on
from .._backend.control import map_in_turn
from .._backend.mesh import Batched
from .._backend.precision import as_floats, in_float64
from .._inputs.sets import single_rows
from .._model.metric import orientation
from .._risk.covariance import Detail
from .._risk.refit import Refits
from .._risk.refitter import Refitter
from .._risk.repair import Repair
from .._risk.result import Risk
from .._risk.scoring import Scorer
from .._solvers.optimum import Start
from .._solvers.problem import Problem, pose
from . import one_problem
from .one_problem import Element, Solved
from .problems import Own, Shared, take

REFITS_AT_ONCE = 16
"""In JAX, how many rows of each problem one call refits."""
_STRONGEST, _WEAKEST, _BEST = range(3)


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
        takes_over = np.array([strengths >= kept[_STRONGEST], strengths <= kept[_WEAKEST], costs < self._least[index]])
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
        self.element = functools.cache(lambda number: _element(shared, take(own, number)))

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


class JaxChunk(Chunk):
    """Each step is one call for all the problems, whose data stay on the devices. Those that have finished idle."""

    def __init__(self, shared: Shared, own: Own, batched: Batched, on_host: Shared) -> None:
        super().__init__(shared, own)
        self._batched, self._on_host, self._backend = batched.holding(own), on_host, backend_for(needs_jax=True)
        self.on_host = functools.cache(self.on_host)  # type: ignore[method-assign]

    def each(
        self, fn: Callable[..., Any], index: np.ndarray, *arguments: object, fixed: tuple[object, ...] = ()
    ) -> Any:
        return take(to_numpy(self._call(fn, index, arguments, fixed)), index)

    def on_host(self, number: int) -> tuple[Problem, Scorer]:
        shared, own = self._on_host, in_float64(take(self.own, number))
        problem = shared.pose(own).prepared.given if shared.prepared else pose(*shared.inputs_of(own)[:2])[0]
        return problem, shared.scorer_of(own)

    def refitter(self, number: int, solved: Solved) -> Refitter:
        problem, scorer = self.on_host(number)
        refits = Refits(
            problem.replace(strength=solved.strength), solved.start, single_rows(len(scorer.y)), scorer.fraction
        )
        return _Record(refits, solved.rows.predictions)

    def repair(
        self,
        index: np.ndarray,
        solved: Solved,
        repairs: list[Repair],
        tolerance: float,
        enough: list[Callable[[], bool]],
    ) -> np.ndarray:
        wanted = [_in_pieces(each.batches(tolerance, stop)) for each, stop in zip(repairs, enough, strict=True)]
        sound = np.ones(len(index), bool)
        while pieces := {
            at: rows for at, each in enumerate(wanted) if sound[at] and (rows := next(each, None)) is not None
        }:
            places = np.array(list(pieces))
            rows = np.array([np.resize(each, REFITS_AT_ONCE) for each in pieces.values()], np.int32)
            with running_on(self._backend):
                found, sound[places] = self.each(
                    one_problem.refit, index[places], *take((solved.strength, solved.start), places), rows
                )
            for place, own, z in zip(places, rows, found, strict=True):
                refitter = repairs[place].refitter
                refitter.predictions[own], refitter.done[own] = z, True
        return sound

    def _scores(self, index: np.ndarray, strengths: np.ndarray, starts: Start) -> tuple[np.ndarray, Start]:
        scores, solved = self._call(one_problem.visit, index, (strengths, starts))
        return take(to_numpy((scores, solved.start)), index)

    def _call(
        self, fn: Callable[..., Any], index: np.ndarray, arguments: tuple[object, ...], fixed: tuple[object, ...] = ()
    ) -> Any:
        """A problem that is not listed is at its best solution, where it has nothing to do."""

        def among(idle: np.ndarray, part: np.ndarray) -> np.ndarray:
            whole = np.array(np.broadcast_to(idle, (self.count, *part.shape[1:])), part.dtype)
            whole[index] = part
            return whole

        if arguments:
            idle = (
                self._strengths[_BEST],
                take(self._starts, _BEST),
                *jax.tree.map(lambda array: array[0], arguments[2:]),
            )
            arguments = jax.tree.map(among, idle, arguments)
        return self._batched(arguments, (fn, fixed))


class _Record(Refitter):
    """Of refits that are made elsewhere, in batches."""

    @property
    def has_shortcut(self) -> bool:
        return True


def _in_pieces(batches: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for rows in batches:
        yield from (rows[start : start + REFITS_AT_ONCE] for start in range(0, len(rows), REFITS_AT_ONCE))


def _element(shared: Shared, own: Own) -> Element:
    return Element(shared.pose(own).prepared, shared.scorer_of(own), shared.spectrum)


def for_element(
    shared: Shared, call: tuple[Callable[..., Any], tuple[object, ...]], element: tuple[Own, tuple[object, ...]]
) -> Any:
    """What `Batched` maps."""
    (fn, fixed), (own, arguments) = call, element
    return fn(_element(shared, own), *arguments, *fixed)

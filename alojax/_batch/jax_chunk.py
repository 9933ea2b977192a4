"""A chunk of problems on an accelerator or a mesh."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._backend.arrays import to_numpy
from .._backend.choice import backend_for, running_on
from .._backend.mesh import Batched
from .._backend.precision import in_float64
from .._inputs.sets import single_rows
from .._risk.refit import Refits
from .._risk.refitter import Refitter
from .._risk.repair import Repair
from .._risk.scoring import Scorer
from .._solvers.optimum import Start
from .._solvers.problem import Problem, pose
from . import one_problem
from .chunk import BEST, Chunk
from .one_problem import Element, Solved
from .problems import Own, Shared, take

REFITS_AT_ONCE = 16
"""How many rows of each problem one call refits."""


class JaxChunk(Chunk):
    """Each step is one call for all the problems, whose data stay on the devices. Those that have finished idle."""

    def __init__(self, shared: Shared, own: Own, batched: Batched, on_host: Shared) -> None:
        super().__init__(shared, own)
        self._batched, self._on_host = batched.holding(own), on_host
        self._posed: dict[int, tuple[Problem, Scorer]] = {}

    def each(
        self, fn: Callable[..., Any], index: np.ndarray, *arguments: object, fixed: tuple[object, ...] = ()
    ) -> Any:
        return take(to_numpy(self._call(fn, index, arguments, fixed)), index)

    def on_host(self, number: int) -> tuple[Problem, Scorer]:
        if number not in self._posed:
            shared, own = self._on_host, in_float64(take(self.own, number))
            problem = shared.pose(own).prepared.given if shared.prepared else pose(*shared.inputs_of(own)[:2])[0]
            self._posed[number] = (problem, shared.scorer_of(own))
        return self._posed[number]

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
        while True:
            with running_on(backend_for(needs_host=True)):
                pieces = [next(each, None) if going else None for each, going in zip(wanted, sound, strict=True)]
            if not (places := np.flatnonzero([piece is not None for piece in pieces])).size:
                return sound
            rows, at = np.array([pieces[place] for place in places]), take((solved.strength, solved.start), places)
            found, sound[places] = self.each(one_problem.refit, index[places], *at, rows)
            for place, own, z in zip(places, rows, found, strict=True):
                refitter = repairs[place].refitter
                refitter.predictions[own], refitter.done[own] = z, True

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
                self._strengths[BEST],
                take(self._starts, BEST),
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
    """Of one length, to which the last of a batch is filled by repeats."""
    for rows in batches:
        for start in range(0, len(rows), REFITS_AT_ONCE):
            yield np.resize(rows[start : start + REFITS_AT_ONCE], REFITS_AT_ONCE).astype(np.int32)


def for_element(
    shared: Shared, call: tuple[Callable[..., Any], tuple[object, ...]], element: tuple[Own, tuple[object, ...]]
) -> Any:
    """What `Batched` maps."""
    (fn, fixed), (own, arguments) = call, element
    return fn(Element.of(shared, own), *arguments, *fixed)

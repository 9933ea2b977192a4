"""The check of many problems' choices in lockstep. The host decides by the rules of `tune`, and a chunk refits."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from .._backend.choice import backend_for, running_on
from .._backend.precision import in_float64
from .._risk.repair import Repair
from .chunk import Chunk
from .confirmation import Confirmation
from .one_problem import Solved
from .problems import take
from .review import is_small
from .risk_curve import Point, scale_of
from .search import Trials


class Choices(NamedTuple):
    """For some problems: their best solutions, which are sound only if ``accurate``, and their trials as amended."""

    solved: Solved
    points: list[list[Point]]


def confirm_each(chunk: Chunk, trials: Trials, index: np.ndarray, tolerance: float, sparse: bool) -> Choices:
    """In each round, every problem that has a strength left to check has it checked."""
    host, points = backend_for(needs_host=True), [trials.points(number) for number in index]
    with running_on(host):
        problems = [chunk.on_host(number)[0] for number in index]
    pairs = zip(problems, points, strict=True)
    confirmations = [Confirmation(problem, own, tolerance, sparse, is_small(problem)) for problem, own in pairs]

    best, sound = None, np.ones(len(index), bool)
    while wanted := {at: found for at, each in enumerate(confirmations) if sound[at] and (found := each.wanted())}:
        places, strengths = np.array(list(wanted)), np.array(list(wanted.values()))
        scores, solved = chunk.solve(index[places], strengths)
        best = best or jax.tree.map(np.array, solved)
        sound[places] = solved.accurate
        places, strengths, scores, solved = take((places, strengths, scores, solved), np.flatnonzero(solved.accurate))

        with running_on(host):
            checks = [
                _Check(chunk, index[place], confirmations[place], take(solved, slot))
                for slot, place in enumerate(places)
            ]
        repairs, enough = [check.repair for check in checks], [check.has_lost for check in checks]
        sound[places] = chunk.repair(index[places], solved, repairs, tolerance, enough)
        with running_on(host):
            for place, check, strength, own in zip(places, checks, strengths.tolist(), scores.tolist(), strict=True):
                if sound[place] and (winner := check.record(Point(strength, *own))) is not None:
                    for whole, part in zip(jax.tree.leaves(best), jax.tree.leaves(winner), strict=True):
                        whole[place] = part
    assert best is not None
    return Choices(best._replace(accurate=sound), points)


class _Check:
    """Of one problem at one strength."""

    def __init__(self, chunk: Chunk, number: int, confirmation: Confirmation, solved: Solved) -> None:
        self._problem, self._scorer = chunk.on_host(number)
        self._solved = in_float64(solved)
        self._confirmation, self._sign = confirmation, chunk.sign
        self.repair = Repair(chunk.refitter(number, self._solved), self._scorer, self._solved.rows)

    def has_lost(self) -> bool:
        loses = self._confirmation.test_for_losing(self._sign)
        return loses is not None and loses(*self.repair.estimate())

    def record(self, plain: Point) -> Solved | None:
        """The repaired solution, if it is the best so far."""
        predictions, refitted = self.repair.refitter.predictions, self.repair.refitter.done
        value = self._scorer.risk(predictions)
        checked = plain._replace(
            cost=float(np.nan_to_num(self._sign * value, nan=np.inf)), refitted=int(refitted.sum())
        )
        scale = functools.partial(scale_of, self._problem, self._scorer, predictions, value)
        if not self._confirmation.record(plain, checked, scale):
            return None
        rows = self._solved.rows._replace(predictions=predictions)
        return self._solved._replace(rows=rows, refitted=refitted, error=np.array(self.repair.error))

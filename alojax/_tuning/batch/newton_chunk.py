"""A chunk of problems with any smooth loss and a quadratic or ℓ1 penalty, solved as a `Batch`."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, xp
from ..._backend.compilation import fetch, placed, program
from ..._backend.control import map_together
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats, working_dtype
from ..._cv.plan import Plan
from ..._linalg.design import centred
from ..._risk.batch_alo import ColdStarts, Pool, Scoring, SolvedMembers, cold_starts, loses_to
from ..._solvers.batched.batch import Batch, StackedDesign, as_batch
from ..._solvers.options import FAST, uses_float32
from ..._solvers.prepared import Prepared
from ..._solvers.problem import Coordinates, Problem
from ...penalties._forms import Form
from ..strength.curves import Checked
from ..strength.landmarks import batch_landmarks, by_column
from ..strength.score_test import BatchScoreTest
from .batch_adjoint import alo_by_matrix, risk_slopes
from .chunk import CheckedFits, Chunk, pointwise_of, with_none_refitted
from .held_rows import ByRow, Distinct
from .problems import Own, take

STRONGEST, WEAKEST, BEST = range(3)


class Variants(NamedTuple):
    """Each of some problems' own penalty at strength 1, and any rows that it leaves out. Arrays have a leading axis."""

    forms: Form
    absent: np.ndarray | None


class NewtonChunk(Chunk):
    """Three solutions are kept for each problem, to start from: at its strongest, its weakest and its best strength."""

    def __init__(
        self,
        prepared: Prepared,
        scoring: Scoring,
        plan: Plan,
        own: Own,
        count: int,
        size: int,
        variants: Variants | None,
    ) -> None:
        problem = prepared.problem
        one = as_batch(problem, own.X is None and uses_float32(problem, FAST))
        batch, centres, cold, measured = _begin(one, own)
        if centres is not None:
            prepared = prepared._replace(coordinates=prepared.coordinates.replace(centre=fetch(centres)[:count]))
        super().__init__(prepared, scoring, plan, count, size)
        self._pool = Pool(batch, cold, scoring, problem.design)
        self._weights = batch.weights
        if variants is not None:
            self.vary(np.arange(count), variants)
        self._marks = batch_landmarks(self._pool.batch, self._pool.cold_starts, measured)[:count]
        self._starts = np.tile(self._pool.cold_starts[:count], (3, 1, 1))
        self._strengths, self._least = np.tile(self._marks[:, 0], (3, 1)), np.full(count, np.inf)

    def vary(self, index: np.ndarray, variants: Variants) -> None:
        """Give some of the problems these variants. The others must get theirs before they are solved again."""
        slots = np.minimum(np.searchsorted(index, np.arange(self._pool.size)), len(index) - 1)
        forms, absent = take(variants, slots)
        weights = self._weights if absent is None else placed(fetch(self._weights) * ~absent, split=True)
        self._pool.batch = self._pool.batch.replace(form=placed(forms, split=True), weights=weights)

    def solve_again(self, index: np.ndarray, strengths: np.ndarray) -> SolvedMembers:
        """From each problem's last solution, for a descent."""
        solved = self._pool.solve(index, as_floats(strengths), self._starts[BEST, index])
        self._starts[BEST, index[solved.usable]] = solved.theta[solved.usable]
        return solved

    def by_matrix(self, solved: SolvedMembers) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the latest solutions, and their risks' derivatives as in `batch_adjoint`."""
        members, theta = self._pool.members(solved.places, solved.strengths), padded_batch(solved.theta, self.size)
        slopes = risk_slopes(self.scoring, members.y, members.weights, solved.rows.predictions)
        found = alo_by_matrix(members, self.scoring, theta, solved.rows, slopes)
        return solved.scores, fetch(found)[: len(solved.places)]

    def landmarks(self) -> np.ndarray:
        return self._marks

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return self._solve(index, strengths).scores

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        solved = self._latest
        slots = np.minimum(np.searchsorted(solved.places, index), len(solved.places) - 1)
        if not (np.array_equal(solved.places[slots], index) and np.array_equal(solved.strengths[slots], strengths)):
            solved, slots = self._solve(index, strengths), np.arange(len(index))
        members, is_zero = (
            self._pool.members(solved.places, solved.strengths),
            padded_batch(solved.theta == 0, self.size),
        )
        return self._score_test.hides_signal(members, is_zero, solved.rows.fitted)[slots] | ~solved.usable[slots]

    def checked(
        self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray
    ) -> tuple[CheckedFits, Checked]:
        solved = self._solve(index, strengths)
        plain, none = with_none_refitted(solved.scores), np.zeros(len(index))
        if tolerance is None:
            return CheckedFits(solved, None, self._pool.measure(solved)), Checked(
                plain, plain[:, 0], plain[:, 1], none, none
            )
        found = self._pool.repair(solved, tolerance, loses_to(to_beat, self.scoring))
        rows, scores = solved.rows._replace(predictions=found.predictions), np.c_[found.cost, solved.scores[:, 1:]]
        result = CheckedFits(solved._replace(rows=rows, scores=scores), found.refitted, found.error)
        return result, Checked(plain, found.cost, found.loss, found.done, found.scale)

    def labels(self) -> tuple[Array, Array]:
        return self._pool.batch.y, self._pool.batch.weights

    def by_row(self, result: CheckedFits) -> ByRow:
        solved, refitted, _ = result
        members, rows = self._pool.members(solved.places, solved.strengths), solved.rows
        block = {"_y": members.y, "curvature": solved.curvature[:, 0], **rows._asdict(), "refitted": refitted}
        block = {name: array for name, array in block.items() if array is not None}
        block |= pointwise_of(self.scoring, members.y, rows.predictions)
        if len(weights := self._pool.batch.weights) > 1:
            return ByRow(block | {"_tested": members.weights}, {})
        return ByRow(block, {"_tested": Distinct(fetch(weights), np.zeros(len(solved.places), int))})

    def problem(self, number: int) -> Problem:
        own = self._on_host.member(number)
        return (
            own if isinstance(self._on_host.design, StackedDesign) else own.replace(design=self.prepared.problem.design)
        )

    def coordinates_of(self, index: np.ndarray) -> Coordinates:
        coordinates = self.prepared.coordinates
        centre = coordinates.centre
        return coordinates if centre is None or centre.ndim == 1 else coordinates.replace(centre=centre[index])

    @functools.cached_property
    def _on_host(self) -> Batch:
        batch = self._pool.batch.replace(inverse=None, rough=None)
        return batch.weighted(fetch(batch.weighting))

    @functools.cached_property
    def _score_test(self) -> BatchScoreTest:
        return BatchScoreTest(self.prepared.problem)

    def _solve(self, index: np.ndarray, strengths: np.ndarray) -> SolvedMembers:
        """From the nearest solutions that are kept, which the new ones may then replace."""
        kept = self._strengths[:, index]
        nearest = np.argmin(np.abs(np.log((kept + 1e-300) / (strengths + 1e-150))), axis=0)
        solved = self._latest = self._pool.solve(index, strengths, self._starts[nearest, index])
        costs = solved.scores[:, 0]
        replaces = np.array([strengths >= kept[STRONGEST], strengths <= kept[WEAKEST], costs < self._least[index]])
        slots, places = np.nonzero(replaces & np.isfinite(costs))
        self._strengths[slots, index[places]] = strengths[places]
        self._starts[slots, index[places]] = solved.theta[places]
        self._least[index] = np.fmin(self._least[index], costs)
        return solved


@program
def _begin(one: Batch, own: Own) -> tuple[Batch, Array | None, ColdStarts, tuple[Array, ...]]:
    """All that a chunk needs before its first solve, in one program."""
    batch, centres = _with_own(one, own)
    cold = cold_starts(batch, len(own.y))
    return batch, centres, cold, by_column(batch, cold.theta)


def _with_own(one: Batch, own: Own) -> tuple[Batch, Array | None]:
    """The batch of problems that have these data of their own. If X is among them, also its columns' means."""
    X, *by_rows = jax.tree.map(lambda array: array.astype(working_dtype(), copy=False), own)
    fields = {name: array for name, array in zip(Own._fields[1:], by_rows, strict=True) if array is not None}
    batch = one.replace(**fields)
    batch = batch.replace(ignored=batch.weights == 0)
    if X is None or not one.intercept:
        return batch if X is None else batch.replace(design=StackedDesign(X.mT)), None
    designs, centres = map_together(lambda each: centred(*each), (X, xp.broadcast_to(batch.weights, batch.y.shape)))
    return batch.replace(design=StackedDesign(designs.values)), centres

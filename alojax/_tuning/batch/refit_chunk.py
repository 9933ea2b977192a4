"""A chunk of problems whose rows leave in a few sets, under any model that a `Batch` can solve.

Each set is refitted at each strength, for all the problems side by side, from their fits on all rows. So the risks are
exact. Problems may have folds of their own, and under ``standardize`` each refit has its own scales.
"""

from typing import Any

import numpy as np

from ..._backend.arrays import Array, total, xp
from ..._backend.compilation import fetch, placed, program, shared_out
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats
from ..._cv.plan import Plan
from ..._inputs.sets import Sets
from ..._risk.batch_alo import Scoring, SolvedMembers, scores_of
from ..._risk.scoring import Rows
from ..._solvers.batched.batch import Batch, of_members
from ..._solvers.batched.batch_newton import newton, solve_batch
from ..._solvers.batched.own_scales import rescaled_form, scale_ratios
from ..._solvers.newton import tolerance as optimality_tolerance
from ..._solvers.options import FLOAT32_ERROR, tolerated_error
from ..._solvers.prepared import Prepared
from ..strength.curves import Checked
from .batch_adjoint import fit_by_matrix, risk_slopes
from .chunk import CheckedFits, with_none_refitted
from .held_rows import ByRow
from .newton_chunk import NewtonChunk, Variants
from .problems import Problems

_RESOLUTION, _PRECISION = 1 / 16, 5e-4
"""As in `Spacing`. A strength costs a fit for each set, so fewer are tried than when rows leave alone."""


class RefitChunk(NewtonChunk):
    """The problems of these ``numbers``. ``X`` is as it was before any scaling."""

    def __init__(
        self,
        prepared: Prepared,
        scoring: Scoring,
        plan: Plan,
        problems: Problems,
        numbers: np.ndarray,
        size: int,
        X: Any,
        variants: Variants | None,
    ) -> None:
        super().__init__(prepared, scoring, plan, problems.batch(numbers, size), len(numbers), size, variants)
        self.spacing = self.spacing._replace(resolution=_RESOLUTION, precision=_PRECISION)
        own = [problems.sets_of(number, plan) for number in numbers.tolist()]
        self._sets, self._has_sets = [each or plan.sets for each in own], np.array([each is not None for each in own])
        is_alike = all(each is plan.sets for each in self._sets)
        labels = np.array([each.labels for each in self._sets[: 1 if is_alike else None]])
        self._labels = placed(labels if is_alike else padded_batch(labels, size), split=not is_alike)
        self._ratios: list[Array | None] = [None] * plan.sets.count
        if (scale := prepared.coordinates.scale) is not None:
            for index in range(plan.sets.count):
                absent = (labels == index) | self._unused(index)
                ratios, accurate = scale_ratios(
                    prepared.problem.reweighted(prepared.problem.weights * ~absent, False), X, scale
                )
                self._ratios[index] = placed(
                    ratios if is_alike else padded_batch(np.asarray(ratios), size), split=not is_alike
                )
                self._has_sets &= accurate

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return self._refitted(self._solve(index, strengths), tested=False)[0].scores

    def checked(
        self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray
    ) -> tuple[CheckedFits, Checked]:
        solved, none = self._refitted(self._solve(index, strengths), tested=True)[0], np.zeros(len(index))
        plain = with_none_refitted(solved.scores)
        return CheckedFits(solved, None, none), Checked(plain, plain[:, 0], plain[:, 1], none, none)

    def by_matrix(self, solved: SolvedMembers) -> tuple[np.ndarray, np.ndarray]:
        solved, thetas = self._refitted(solved, tested=False)
        members = self._pool.members(solved.places, solved.strengths)
        which = shared_out(padded_batch(solved.places, self.size))
        tested = _tested(members, self._labels, which, len(thetas))
        slopes, found = risk_slopes(self.scoring, members.y, tested, solved.rows.predictions), 0
        for index, (theta, ratios) in enumerate(zip(thetas, self._ratios, strict=True)):
            given = (self._labels, which, np.array(index))
            fewer = _without(members, *given, self._unused(index), ratios, self.plan.sets.rescale)
            found += fetch(_by_matrix_of_set(members, fewer, theta, slopes, *given, ratios))
        return solved.scores, np.asarray(found)[: len(solved.places)]

    def labels(self) -> tuple[Array, Array]:
        y, weights = super().labels()
        return y, fetch(weights) * (fetch(self._labels) < self.plan.sets.count)

    def sets_of(self, number: int) -> Sets:
        return self._sets[number]

    def has_own_bias(self) -> bool:
        return True

    def by_row(self, result: CheckedFits) -> ByRow:
        """A curvature of NaN keeps the bias that the risks have."""
        (block, _), places = super().by_row(result), result.solved.places
        held_out = fetch(self._labels) < self.plan.sets.count
        block |= {"_tested": of_members(self.labels()[1], places), "refitted": of_members(held_out, places)}
        block["curvature"] = np.full(len(places), np.nan)
        return ByRow({name: array for name, array in block.items() if name != "leverage" or not self.plan.folds}, {})

    def _unused(self, index: int) -> np.ndarray:
        sets = self.plan.sets
        return np.zeros(len(sets.labels), bool) if sets.unused is None else np.asarray(sets.unused[index])

    def _refitted(self, solved: SolvedMembers, tested: bool) -> tuple[SolvedMembers, list[Array]]:
        """With the refits' predictions and scores, and each set's solutions. Those are ``tested`` only for a result."""
        members, count = self._pool.members(solved.places, solved.strengths), len(solved.places)
        which, theta = shared_out(padded_batch(solved.places, self.size)), padded_batch(solved.theta, self.size)
        usable, accurate = solved.usable & self._has_sets[solved.places], solved.accurate
        predictions, thetas = solved.rows.predictions, []
        for index, ratios in enumerate(self._ratios):
            given = (self._labels, which, np.array(index))
            fewer = _without(members, *given, self._unused(index), ratios, self.plan.sets.rescale)
            if tested:
                found = solve_batch(fewer, theta, cold=False)
                own, z, converged, (error, tied) = found.theta, found.z, found.optimal, fetch((found.error, found.tied))
                allowed = tolerated_error() if members.rough is None else FLOAT32_ERROR
                accurate = accurate & ((error < allowed) & (True if tied is None else ~tied))[:count]
            else:
                own, z, converged = newton(fewer, theta, as_floats(optimality_tolerance()))
            usable, predictions = usable & converged[:count], _recorded(predictions, z, *given)
            thetas.append(own)
        rows, scores = _scored(members, self.scoring, solved.rows, predictions, self._labels, which, len(self._ratios))
        scores = np.where(usable[:, None], fetch(scores)[:count], np.nan)
        return solved._replace(rows=rows, scores=scores, usable=usable, accurate=usable & accurate), thetas


@program
def _without(
    members: Batch, labels: Array, which: Array, index: Array, unused: Array, ratios: Array | None, rescale: bool
) -> Batch:
    """The members without the set of this number. ``ratios`` are as from `scale_ratios`."""
    weights = members.weights * ~((of_members(labels, which) == index) | unused)
    strength = members.strength * (total(weights) / total(members.weights) if rescale else 1)
    form = members.form if ratios is None else rescaled_form(members.form, of_members(ratios, which))
    return members.replace(weights=weights, ignored=weights == 0, strength=strength, form=form)


@program
def _tested(members: Batch, labels: Array, which: Array, sets: int) -> Array:
    return members.weights * (of_members(labels, which) < sets)


@program
def _by_matrix_of_set(
    members: Batch,
    fewer: Batch,
    theta: Array,
    slopes: Array,
    labels: Array,
    which: Array,
    index: Array,
    ratios: Array | None,
) -> Array:
    """One set's part of the derivative. Its refits' penalties are the members' times a share and the squared ratios."""
    found = fit_by_matrix(fewer, theta, slopes * (of_members(labels, which) == index))
    found = (found.T * (fewer.strength / members.strength)).T
    return found if ratios is None else found * of_members(ratios, which) ** 2


@program
def _recorded(predictions: Array, z: Array, labels: Array, which: Array, index: Array) -> Array:
    return xp.where(of_members(labels, which) == index, z, predictions)


@program
def _scored(
    members: Batch, scoring: Scoring, rows: Rows, predictions: Array, labels: Array, which: Array, sets: int
) -> tuple[Rows, Array]:
    held_out = of_members(labels, which) < sets
    rows = rows._replace(predictions=xp.where(held_out, predictions, np.nan))
    return rows, scores_of(scoring, members.y, members.weights * held_out, rows, rows.predictions)

"""Many targets under the squared loss, whose rows leave in sets: groups, neighborhoods, folds or a test set."""

from typing import Any

import numpy as np

from .._backend.arrays import Array, total, xp
from .._backend.compilation import fetch, placed, program
from .._backend.memory import padded_batch
from .._cv.plan import Plan
from .._data.stored import replaced
from .._risk.batch_alo import Scoring, Solved, scores_of
from .._risk.covariance import Detail
from .._risk.observations import Observations
from .._risk.risk import Risk
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers import spectral
from .._solvers.prepared import Prepared
from .._solvers.problem import Problem
from .block_residuals import Accuracy, BlockResiduals
from .least_squares import Basis, LeastSquares, Targets, coordinates_of, is_resolved, scores_by_squares
from .problems import Own

_RESOLUTION = 1 / 8
"""In decades. Each distinct strength costs an inverse for every set, so fewer are tried than when rows leave alone."""


class LeastSquaresBySets(LeastSquares):
    """The risks are exact here too, and one spectrum serves all the sets."""

    def __init__(
        self,
        prepared: Prepared,
        scoring: Scoring,
        basis: Basis,
        own: Own,
        count: int,
        size: int,
        plan: Plan,
        blocks: BlockResiduals,
    ) -> None:
        super().__init__(prepared, scoring, basis, own, count, size)
        self._plan, self._blocks, self._tested = plan, blocks, blocks.layout.tested
        self._held_out = np.asarray(plan.sets.labels) < plan.sets.count
        self.spacing = self.spacing._replace(resolution=_RESOLUTION)

    def labels(self) -> tuple[Array, Array]:
        return self._targets.y, fetch(self._tested)[None]

    def scorer(self, problem: Problem) -> Scorer:
        scoring, plan = self.scoring, self._plan
        return Scorer(scoring.metric, scoring.loss, problem.y, problem.weights, plan.frequency, plan.groups, plan.sets)

    def by_row(self, solved: Solved) -> dict[str, Array]:
        found = super().by_row(solved)
        return found | {"fitted": solved.rows.fitted, "_tested": np.broadcast_to(self.labels()[1], found["_y"].shape)}

    def results(self, detail: Detail) -> tuple[np.ndarray, Risk, dict[str, Array]]:
        (places, risks, block), plan = super().results(detail), self._plan
        observations = Observations(plan.frequency and plan.groups is None, plan.sets.blocks, plan.groups is not None)
        if plan.folds:  # as `kfold` and `holdout` report them
            block["refitted"] = np.broadcast_to(self._held_out, block.pop("leverage").shape)
        return places, replaced(risks, df=None if plan.folds else risks.df, _observations=observations), block

    def _mean_squares(self, index: np.ndarray, strengths: np.ndarray, float32: bool) -> tuple[Any, Any]:
        residuals = _residuals(self._basis, self._targets, *self._padded(index, strengths), float32)
        _, scores, accuracy = self._left_out(residuals, strengths)
        variances = fetch(self._targets.variances)[index]
        return scores, is_resolved(variances, accuracy.amplification**2, scores[:, 0]) | ~accuracy.usable

    def _solve(self, index: np.ndarray, strengths: np.ndarray) -> Solved:
        padded = self._padded(index, strengths)
        residuals = _residuals(self._basis, self._targets, *padded, False)
        distinct, which = (padded_batch(each, self.size) for each in np.unique(strengths, return_inverse=True))
        theta, y, fitted, leverages = _fits(self._basis, self._targets, *padded, residuals, distinct, which)
        residuals, scores, (_, _, usable, accurate) = self._left_out(residuals, strengths)
        rows = Rows(fitted, _predictions(y, residuals, self._held_out), leverages)
        if not self._by_squares:
            by_metric = fetch(_scores(self.scoring, y, self._tested, rows))[: len(index)]
            scores = np.where(usable[:, None], by_metric, np.nan)
        return self._as_solved(index, strengths, fetch(theta)[: len(index)], rows, scores, usable, accurate)

    def _left_out(self, residuals: Array, strengths: np.ndarray) -> tuple[Array, Array, Accuracy]:
        """The held-out residuals, which may overwrite the fit's, and the scores by their mean squares."""
        training = _mean_square(residuals, self._tested)
        residuals, accuracy = self._blocks.held_out(residuals, strengths)
        risk, training = (each[: len(strengths)] for each in fetch((_mean_square(residuals, self._tested), training)))
        return residuals, scores_by_squares(risk, training, accuracy.df, accuracy.usable), accuracy

    def _padded(self, index: np.ndarray, strengths: np.ndarray) -> tuple[Array, Array]:
        return placed((padded_batch(index, self.size), padded_batch(strengths, self.size)), split=True)


@program
def _residuals(basis: Basis, targets: Targets, index: Array, strengths: Array, float32: bool) -> Array:
    labels, images = (targets.rough, basis.rough) if float32 else (targets.labels, basis.images)
    steps = spectral.gains_of(basis.spectrum, strengths) * targets.products[index]
    residuals = -steps.astype(images.dtype) @ images
    residuals += labels[index]
    return residuals


@program
def _mean_square(residuals: Array, weights: Array) -> Array:
    return (residuals**2 @ (weights / total(weights)).astype(residuals.dtype)).astype(weights.dtype)


@program
def _fits(
    basis: Basis, targets: Targets, index: Array, strengths: Array, residuals: Array, distinct: Array, which: Array
) -> tuple[Array, Array, Array, Array]:
    """The solutions, the labels, the fitted values and the leverages. The ``strengths`` are ``distinct[which]``."""
    steps, y = spectral.gains_of(basis.spectrum, strengths) * targets.products[index], targets.y[index]
    leverages = basis.weights * basis.spectrum.squares.times(spectral.gains_of(basis.spectrum, distinct))
    return coordinates_of(basis, steps, targets.means[index]), y, y - residuals, leverages[which]


@program
def _predictions(y: Array, residuals: Array, is_held_out: Array) -> Array:
    return xp.where(is_held_out, y - residuals, np.nan)


@program
def _scores(scoring: Scoring, y: Array, tested: Array, rows: Rows) -> Array:
    return scores_of(scoring, y, xp.broadcast_to(tested, y.shape), rows, rows.predictions)

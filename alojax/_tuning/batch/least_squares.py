"""Many targets on one design under a quadratic penalty, by matrix products with one `Smoother`.

The risks are exact, whether rows leave alone or in sets: groups, neighborhoods, folds or a test set.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from ... import metrics
from ..._backend.arrays import Array, Index, xp
from ..._backend.choice import accelerator
from ..._backend.compilation import fetch, fetch_leading, in_pieces, placed, program, shared_out
from ..._backend.control import in_cached_chunks
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats, eps, working_dtype
from ..._cv.plan import Plan
from ..._model.builtin_metric import Metric
from ..._model.metric import orientation, unbound
from ..._risk.batch_alo import Scoring, SolvedMembers, risks_of
from ..._risk.scoring import Rows
from ..._solvers.prepared import Prepared
from ..._solvers.problem import Problem
from ..strength.curves import Checked
from ..strength.landmarks import smooth_landmarks
from .chunk import CheckedFits, Chunk, pointwise_of, with_none_refitted
from .held_rows import ByRow, Distinct
from .problems import Problems
from .smoother import Basis, CommonRows, Smoother, StrengthTable, Summaries, left_out

_CACHED_NUMBERS, _FEWEST = 2**19, 64
"""The host forms so many residuals at a time, which stay in the cache, but those of at least so many problems."""
_RESOLUTION_WITH_SETS = 1 / 8
"""In decades. Each distinct strength costs an inverse for every set, so fewer are tried than when rows leave alone."""
_FLOAT32_LOSS = 1e4
"""A search forms residuals in float32, unless that magnifies the variance of its rounding by more than this."""
_ROUNDINGS = 8
"""A mean is off by at most about so many units of rounding."""


class Targets(NamedTuple):
    """Each problem's y; its labels less the offset and their mean, also in float32; ``U·W`` times those; and more."""

    y: Array
    labels: Array
    rough: Array
    products: Array
    means: Array
    variances: Array


class LeastSquares(Chunk):
    """The problems of these ``numbers``. A check only solves, and `scores_at` may be given a problem several times."""

    def __init__(
        self,
        prepared: Prepared,
        scoring: Scoring,
        plan: Plan,
        smoother: Smoother,
        problems: Problems,
        numbers: np.ndarray,
        size: int,
    ) -> None:
        super().__init__(prepared, scoring, plan, len(numbers), size)
        own = problems.batch(numbers, size)
        self._smoother, self._problems, self._offsets = smoother, problems, own.offset
        self._targets = _as_targets(smoother.common, smoother.basis.images, own.y, own.offset)
        if not plan.sets.single:
            self.spacing = self.spacing._replace(resolution=_RESOLUTION_WITH_SETS)

    def landmarks(self) -> np.ndarray:
        return np.tile(smooth_landmarks(self.prepared.problem), (self.count, 1))

    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        scores, resolved = self._scores(index, strengths, float32 := is_by_squares(self.scoring))
        if float32 and not resolved.all():
            scores[~resolved] = self._scores(index[~resolved], strengths[~resolved], float32=False)[0]
        return scores

    def checked(
        self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray
    ) -> tuple[CheckedFits, Checked]:
        solved, none = self._solve(index, strengths), np.zeros(len(index))
        plain = with_none_refitted(solved.scores)
        return CheckedFits(solved, None, none), Checked(plain, plain[:, 0], plain[:, 1], none, none)

    def labels(self) -> tuple[Array, Array]:
        return self._targets.y, fetch(self._smoother.common.layout.tested)[None]

    def problem(self, number: int) -> Problem:
        problem = self.prepared.problem
        offset = problem.offset if self._offsets is None else as_floats(fetch(self._offsets)[number])
        return problem.replace(y=fetch(self._targets.y)[number], offset=offset)

    def by_row(self, result: CheckedFits) -> ByRow:
        """The block has y and the held-out residuals, and perhaps what `with_rows` could not derive."""
        solved, problems, count = result.solved, self._problems, len(result.solved.places)
        held_out, tested = fetch(self._smoother.common.layout[2:])
        repeated = {"_tested": tested, "curvature": np.ones(())}
        repeated |= {"alone": np.array(True)} if self.plan.sets.single else {}
        repeated |= {"refitted": held_out} if self.plan.folds else {}
        is_built_in = isinstance(unbound(self.scoring.metric), Metric | None)
        repeated |= {"squared": np.array(True)} if is_built_in and not self.scoring.pooled else {}
        found = {name: Distinct(array[None], np.zeros(count, int)) for name, array in repeated.items()}
        with_fitted = not self.plan.sets.single and problems.keeps_influence(self.plan.detail)
        _, first, which = np.unique(solved.strengths, return_index=True, return_inverse=True)
        places, scoring = padded_batch(solved.places, self.size), None if is_built_in else self.scoring
        distinct, precision = padded_batch(first, self.size), problems.precision.name
        block, leverages = _block(self._targets.y, places, solved.rows, distinct, with_fitted, scoring, precision)
        if not self.plan.folds:
            found["leverage"] = Distinct(fetch_leading(leverages, len(first)), which)
        return ByRow(block, found)

    def _arguments(self, index: np.ndarray, slots: np.ndarray) -> tuple[Any, ...]:
        """For a program, once the table holds these slots."""
        smoother, scoring = self._smoother, None if is_by_squares(self.scoring) else self.scoring
        given = shared_out((padded_batch(index, self.size), padded_batch(slots, self.size)))
        return smoother.common, smoother.basis, smoother.table, self._targets, scoring, *given

    def _scores(self, index: np.ndarray, strengths: np.ndarray, float32: bool) -> tuple[np.ndarray, np.ndarray]:
        """Also whether float32 resolves them."""
        scores, inflation = np.empty((len(index), 6)), np.empty(len(index))
        for some, slots in self._smoother.batches(strengths, self.size):
            arguments, summaries = self._arguments(index[some], slots), self._smoother.summaries(slots)
            # On an accelerator, the program that a result needs serves for float64 too.
            costs = _costs(float32, *arguments) if float32 or accelerator() is None else _solutions(*arguments)[2]
            scores[some], inflation[some] = (
                _as_scores(fetch(costs), summaries),
                np.where(summaries.usable, summaries.inflation, 0),
            )
        risks, variances = scores[:, 0], fetch(self._targets.variances)[index]
        in_range = np.isfinite(risks) & (np.abs(np.log10(variances)) < 20)
        return scores, (in_range & (variances * inflation < _FLOAT32_LOSS * risks)) | (inflation == 0)

    def _solve(self, index: np.ndarray, strengths: np.ndarray) -> SolvedMembers:
        parts, places = [], []
        for some, slots in self._smoother.batches(strengths, self.size):
            some, slots = np.sort(some), slots[np.argsort(some)]
            rows, pieces, costs = _solutions(*self._arguments(index[some], slots))
            theta, summaries = fetch_leading(pieces, len(some)), self._smoother.summaries(slots)
            parts.append((rows, theta, _as_scores(fetch(costs), summaries), summaries.usable, summaries.accurate))
            places.append(some)
        rows, theta, scores, usable, accurate = parts[0] if len(parts) == 1 else _merged(parts, places, self.size)
        curvature = np.tile([1, self.prepared.problem.weights.max(), 0], (len(index), 1))
        return SolvedMembers(index, strengths, theta, rows, scores, usable, accurate, curvature)


def is_by_squares(scoring: Scoring) -> bool:
    """Whether the risk of the squared loss is the mean square of the residuals."""
    return unbound(scoring.metric) in (None, metrics.squared_error)


def mean_squares(residuals: Array, common: CommonRows) -> Array:
    return (residuals**2 @ common.test_shares.astype(residuals.dtype)).astype(common.weights.dtype)


def _as_scores(costs: np.ndarray, summaries: Summaries) -> np.ndarray:
    """As from `scores_of`, and NaN where a strength is not usable. An exact cost is its own floor."""
    cost, loss, training_cost, training_loss = costs[: len(summaries.df)].T
    scores = np.array([cost, loss, cost, training_cost, training_loss, summaries.df]).T
    return np.where(summaries.usable[:, None], scores, np.nan)


def _merged(parts: list[Any], places: list[np.ndarray], size: int) -> tuple[Any, ...]:
    """The parts of a solve in the order of the problems, if a table could not hold all their strengths at once."""
    order = np.argsort(np.concatenate(places))

    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate([array[: len(some)] for array, some in zip(arrays, places, strict=True)])[order]

    rows, *numbers = jax.tree.map(joined, *fetch(parts))
    return placed(jax.tree.map(lambda array: padded_batch(array, size), rows), split=True), *numbers


@program
def _as_targets(common: CommonRows, images: Array, y: Array, offset: Array | None) -> Targets:
    y, shares = y.astype(working_dtype(), copy=False), common.shares
    labels = y - (common.offset if offset is None else offset)
    means = labels @ shares * common.intercept
    labels -= means[:, None]
    variances = labels**2 @ shares
    # All that centring leaves of a constant target is the rounding of its mean, which a search would chase.
    labels *= ~(xp.sqrt(variances) < _ROUNDINGS * eps() * xp.abs(means))[:, None]
    return Targets(y, labels, labels.astype(np.float32), labels @ (images * common.weights).T, means, variances)


class _Evaluated(NamedTuple):
    """``steps`` is ``γ ⊙ U·W·y``. ``costs`` are each problem's held-out cost and loss, and then its training ones."""

    steps: Array
    rows: Rows | None
    costs: Array


def _evaluated(
    common: CommonRows,
    basis: Basis,
    table: StrengthTable,
    targets: Targets,
    scoring: Scoring | None,
    index: Array,
    slots: Array,
    float32: bool,
    with_rows: bool,
) -> _Evaluated:
    """The problems ``index``, each at the strength in its slot. No scoring means mean squares."""
    labels, images = (targets.rough, basis.rough) if float32 else (targets.labels, basis.images)
    steps, tested, rows = table.gains[slots] * targets.products[index], common.layout.tested, None
    errors = steps.astype(images.dtype, copy=False) @ images
    errors -= labels[index]
    training = mean_squares(errors, common)
    y = targets.y[index] if with_rows or scoring else None
    fitted = None if y is None else y + errors
    errors = left_out(common, table, errors, slots)
    risk = mean_squares(errors, common)
    if y is not None and fitted is not None:
        errors += y
        rows = Rows(fitted, xp.where(common.layout.held_out, errors, np.nan), table.leverages[slots])
    cost, training_cost = risk, training
    if scoring is not None and rows is not None and y is not None:
        predictions = xp.stack([rows.predictions, rows.fitted])
        cost, training_cost = orientation(scoring.metric) * risks_of(scoring, y, tested, predictions)
    return _Evaluated(steps, rows, xp.stack([cost, risk, training_cost, training], axis=1))


@program
def _costs(
    float32: bool,
    common: CommonRows,
    basis: Basis,
    table: StrengthTable,
    targets: Targets,
    scoring: Scoring | None,
    index: Array,
    slots: Array,
) -> Array:
    def of_some(some: Index) -> Array:
        return _evaluated(common, basis, table, targets, scoring, index[some], slots[some], float32, False).costs

    return in_cached_chunks(of_some, len(index), max(_CACHED_NUMBERS // len(common.weights), _FEWEST))


@program
def _solutions(
    common: CommonRows,
    basis: Basis,
    table: StrengthTable,
    targets: Targets,
    scoring: Scoring | None,
    index: Array,
    slots: Array,
) -> tuple[Rows, list[Array], Array]:
    """The rows, the solutions `in_pieces`, and the costs."""
    steps, rows, costs = _evaluated(common, basis, table, targets, scoring, index, slots, False, True)
    assert rows is not None
    theta = steps @ basis.spectrum.basis
    theta += targets.means[index][:, None] * (xp.arange(theta.shape[1]) == theta.shape[1] - 1)
    return rows, in_pieces(theta), costs


@program
def _block(
    y: Array, places: Array, rows: Rows, distinct: Array, with_fitted: bool, scoring: Scoring | None, precision: str
) -> tuple[dict[str, Array], list[Array]]:
    """The block of a `ByRow`, and the leverages of the problems that have ``distinct`` strengths, `in_pieces`.

    Residuals keep their digits in the ``precision`` of y, where predictions far from 0 would not.
    """
    y, predictions = y[places], rows.predictions
    found = {"_y": y, "residuals": y - predictions} | ({"fitted_residuals": y - rows.fitted} if with_fitted else {})
    found |= {} if scoring is None else pointwise_of(scoring, y, predictions)
    block = {name: array.astype(precision, copy=False) for name, array in found.items()}
    return block, in_pieces(rows.leverage[distinct].astype(precision))

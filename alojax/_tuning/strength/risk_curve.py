"""A model's risk as a function of its strength, evaluated on demand."""

import functools
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..._backend.arrays import Array
from ..._backend.choice import is_transforming
from ..._backend.precision import as_floats, by_precision
from ..._cv.estimator import Estimator
from ..._data.frames import columns_of
from ..._data.status import Status
from ..._data.stored import replaced
from ..._inputs.checks import Inputs
from ..._inputs.splits import as_groups, by_row_or_group
from ..._model.function import name_of
from ..._model.metric import default_of, orientation, size_of
from ..._model.model import Model, loss_of, with_strength
from ..._risk.covariance import Detail
from ..._risk.leave_out import is_exact
from ..._risk.refits.priority import error_scale
from ..._risk.results.result import warn_if_unreliable
from ..._risk.results.risk import Risk, joined_predictions, rescored
from ..._risk.scoring import Scorer
from ..._solvers.diagnosis.case import Case
from ..._solvers.diagnosis.separation import has_one_outcome
from ..._solvers.fit import Fit
from ..._solvers.kinked.margin import has_margin
from ..._solvers.kinked.simplex import is_linear_program
from ..._solvers.l1.stacked import can_be_stacked
from ..._solvers.optimum import Solution
from ..._solvers.options import Options, is_matrix_free
from ..._solvers.prepared import Prepared, prepare
from ...penalties._forms import L1
from .curves import SCORES, Checked, Spacing, Traits
from .landmarks import has_top_strength, measure, warn_if_out_of_reach
from .one_se import error_of_deviance
from .review import (
    Entry,
    EstimatorReview,
    FoldsReview,
    Loses,
    Review,
    folds_in_place_of_alo,
    is_small,
    needs_folds,
    relative_error,
)
from .score_test import hides_signal
from .sweep_review import MatrixFreeReview, Scales, SweepReview
from .sweeps import NewtonSweep, SolvedStrengths, SweepScores, has_knots, sweep_for

_FAILED_DECADES = 2.0
"""Failures can be scattered along a path, so a search gives up only after so many consecutive decades of them."""


class Point(NamedTuple):
    """One strength and its `SCORES`. ``cost``, ``loss`` and ``floor`` are infinite where the risk failed.

    It is ``partial`` if a few rows have no held-out prediction, so that their predictions under a stronger penalty were
    scored instead. Such a cost only guides a search.
    """

    strength: float
    cost: float
    loss: float
    floor: float
    training_cost: float
    training_loss: float
    df: float
    refitted: int = 0
    partial: bool = False

    @property
    def scores(self) -> np.ndarray:
        return np.array(self[1 : 1 + len(SCORES)])


class Posed(NamedTuple):
    """Checked inputs, and the problem that is prepared from them."""

    inputs: Inputs
    prepared: Prepared


def require_searchable(name: str, model: Model) -> None:
    """Raise unless the public call of this name can vary the model's strength."""
    if model.penalty is None or not model.penalty.has_strength:
        lack = "the model has no penalty" if model.penalty is None else f"{name_of(model.penalty)} has no strength"
        raise ValueError(f"{name} varies the penalty's strength, but {lack}. Use Ridge or Lasso, or call loo.")
    if is_transforming():
        raise ValueError(f"{name} adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")


class RiskCurve:
    """The `Curves` of one problem. A `Sweep` gives its fits and their ALO. Any other estimator is called per strength.

    Attributes
    ----------
    problem
        The problem that is solved; for wide data under a ridge penalty, its restriction to the row space of X.
    by_alo, tolerance
        Whether the estimator is ALO, and the relative error allowed in the chosen risk, or None for no check.
    kept
        The review of the strength that a search has chosen, which gives its `Risk`.
    partial
        The strengths whose last `Point` was partial.
    """

    count = 1
    kept: Review

    def __init__(
        self,
        arguments: tuple[Model, Any, Any],
        estimator: Estimator,
        bar: "tqdm[Any]",
        posed: Posed,
    ) -> None:
        (inputs, self._prepared), options = posed, Options(probing=estimator.probing)
        labels = (inputs.data.y, inputs.data.weights)
        self._scorer = Scorer(inputs.metric, loss_of(inputs.model), *labels, estimator.frequency, None)
        self._arguments, self._inputs, self._estimator, self._bar = arguments, inputs, estimator, bar
        self.problem, self.sign = self._prepared.problem, orientation(estimator.metric)
        self.by_alo, self.tolerance = estimator.is_alo, estimator.tolerance
        self._is_linear_program = is_linear_program(self.problem)
        self._swept = self.by_alo and estimator.groups is None
        self._scales = Scales.of(inputs, self._scorer) if self._swept else None
        self._by_folds = folds_in_place_of_alo(estimator, self.problem)
        self._general = NewtonSweep(self.problem, self._scorer.fraction, options.probing)
        self.is_matrix_free = is_matrix_free(self.problem, options)
        self._sweep = sweep_for(self._general)
        # In a large sparse X, too many rows affect a column's scale to refit all. `support_changes` estimates that.
        self._own_scales = bool(
            self._scales and self.tolerance and self.is_matrix_free and self.problem.design.is_sparse
        )
        self._sweep_scores = SweepScores(
            self.problem, self._scorer, self.tolerance is not None, self.is_matrix_free, self._own_scales
        )
        self._batch = self._sweep.batch if self._swept else 1
        self.partial: set[float] = set()
        self._singles, self._searched_df = 0, list[float]()
        self._latest: list[tuple[Point, Entry]] = []
        self._lowest: list[tuple[Point, Entry]] = []

    @functools.cached_property
    def traits(self) -> Traits:
        problem = self.problem
        traits = Traits.of(problem, has_top_strength(problem))
        # If a shared scale shrinks to 0 at one strength, it does at every weaker one.
        patience = _FAILED_DECADES / (20 if problem.loss.shared_count else 1)
        return traits._replace(
            small=traits.small and self.by_alo and self.refits_in_batches,
            exact_start=traits.sparse and isinstance(problem.form, L1),
            iterative=self.is_matrix_free,
            patience=0.0 if has_one_outcome(problem) else patience,
        )

    @functools.cached_property
    def spacing(self) -> Spacing:
        return self._spacing(batched=self._batch > 1)

    def landmarks(self) -> np.ndarray:
        return np.asarray(measure(self.problem, self._sweep))[None]

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        self._latest = self.visit(strengths[0])
        self._lowest = [min(self._lowest + self._latest, key=lambda found: (found[0].cost, -found[0].strength))]
        self._searched_df += [point.df for point, _ in self._latest]
        self.partial.update(point.strength for point, _ in self._latest if point.partial)
        self._singles = self._singles + 1 if len(self._latest) == 1 < strengths.size else 0
        if self._singles > 2 and not self.traits.small:
            # The sweep has fallen back on the general solver, whose strengths cost far more.
            self.spacing = self._spacing(batched=False)
        return np.array([[point.scores for point, _ in self._latest]])

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        point, entry = self._recall(strengths[0])
        batch, problem = entry.swept.batch, self.problem.replace(strength=as_floats(entry.strength))
        theta, fitted = entry.pick((batch.theta, batch.rows.fitted))
        return np.array([hides_signal(problem, theta, fitted, self._least_gain(point))])

    def _least_gain(self, point: Point) -> float:
        """The least decrease in the mean loss that the score test must predict, for a search to go past this point."""
        return 0.0

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        plain, entry = self._recall(strengths[0])
        review, point, scale, bar = self.review(entry), plain, 0.0, float(to_beat[0])
        if tolerance is not None:
            loses = None if bar == np.inf else lambda value, error: self.sign * value - error > bar
            review = self._checked(review, entry, tolerance, loses)
            point = self.rescored(plain, risk := review.for_comparison())
            scale = self.scale(risk) if point.cost < bar else 0.0
        self._reviewed = review
        self.partial.discard(point.strength)
        return Checked(plain.scores[None], *np.array([[point.cost], [point.loss], [point.refitted], [scale]]))

    def _checked(self, review: Review, entry: Entry, tolerance: float, loses: Loses | None) -> Review:
        """Check a review, and return the one that gives the strength's result. A subclass may return another."""
        review.check(tolerance, loses)
        return review

    def keep(self, index: np.ndarray) -> None:
        self.kept = self._reviewed

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        """Evaluate the first of the strengths, and as many of the next as come cheaply with it."""
        solved = self._sweep.at(strengths[: self._batch])
        table, partial = self._sweep_scores.of(solved, strengths, self._failed(solved, strengths))
        points = self._points(strengths[: solved.size].tolist(), table)
        visited = []
        for slot, point in enumerate(points):
            fit = functools.partial(self._fit, solved, slot, point.strength)
            visited.append(
                self._estimated(point._replace(partial=partial[slot]), Entry(point.strength, solved, fit, slot))
            )
        return visited

    def _points(self, strengths: list[float], table: np.ndarray) -> list[Point]:
        """Points from the table of `SweepScores.of`, whose risks are not yet signed so that lower is better."""
        table = table * (self.sign, 1, self.sign, self.sign, 1, 1)
        table[:, :3] = np.where(np.isfinite(table[:, :3]), table[:, :3], np.inf)
        table[:, 2] = table[:, [0, 2]].min(axis=1)
        self._bar.update(len(strengths))
        return [Point(strength, *scores) for strength, scores in zip(strengths, table.tolist(), strict=True)]

    def _recall(self, strength: float) -> tuple[Point, Entry]:
        """A strength's results. Only the latest and the best are cached, since each holds a Hessian's factor."""
        known = (found for found in self._lowest + self._latest if found[0].strength == strength)
        return next(known, None) or self.visit(np.array([strength]))[0]

    def _spacing(self, batched: bool) -> Spacing:
        """How closely to search. It is finer where a strength costs less, as it does if the sweep is ``batched``."""
        problem, sparse, small = self.problem, self.traits.sparse, self.traits.small
        closely = is_small(problem) or (is_exact(problem) and self.by_alo and batched)
        precision = by_precision(1e-7, 1e-5) if closely else (self.tolerance or 0.01) / 20
        batched = batched and (not small or has_knots(problem) or is_exact(problem))
        if problem.loss.kinked:
            # On a finer scale, the risk only jumps about as rows reach and leave the kink.
            steps = (1 / 4, 1 / 10) if small else (1 / 3 if sparse else 1 / 2, 1 / 4)
        elif batched:
            steps = (1 / 25, 1 / 25) if sparse else (1 / 4, 1e-3)
        elif small:
            steps = (1 / 6, 1 / 32) if sparse else (1 / 2, 1e-3)
        elif sparse:
            # Many groups of noise enter at nearly one strength, and a long stride past that is very slow to solve.
            steps = (1 / 6 if problem.nonsmooth else 1 / 3, 1 / 16)
        else:
            steps = (1.0, 1 / 50)
        return Spacing(*steps, precision, self._batch)

    def _estimated(self, point: Point, entry: Entry) -> tuple[Point, Entry]:
        """The point by the estimator, if the sweep did not compute that. Where ALO fails, it is by refits or folds."""
        if not self._swept:
            entry = entry._replace(risk=(risk := self._estimator.quietly(*self._at(point.strength), Detail.NONE)))
            point = self.rescored(point, risk)
        if self._by_folds is None or not needs_folds(self.problem, point.cost, point.df):
            return point, entry
        if self._swept and self._is_linear_program:
            (review := self.review(entry)).repair_if_cheap()
            if (risk := review.risk(Detail.NONE)).refitted.any():
                return self.rescored(point, risk), entry
        return self._on_folds(self._by_folds, point, entry)

    def _on_folds(self, folds: Estimator, point: Point, entry: Entry) -> tuple[Point, Entry]:
        risk = folds.quietly(*self._at(point.strength), Detail.NONE)
        return self.rescored(point, risk), entry._replace(folds=risk)

    def _fit(self, solved: SolvedStrengths, slot: int, strength: float) -> Fit:
        return self._fit_of(strength, solved.batch.theta[slot], solved.batch.status[slot, ...])

    def _fit_of(self, strength: float, theta: Array, status: Array) -> Fit:
        """The fit of one solution, in the units of X."""
        here = self._prepared._replace(given=self._prepared.given.replace(strength=as_floats(strength)))
        fit = replaced(here.fit(Solution(theta, status, None), differentiable=False), _kernel=None, _rows=None)
        features = here.coordinates.features
        return fit if features is None else replaced(fit, _kernel=features.kernel, _rows=np.array(features.rows))

    def rescored(self, point: Point, risk: Risk) -> Point:
        """The point with its cost, loss and floor taken from another estimate of its risk."""
        cost = self.sign * float(risk.value)
        loss = cost if self._scorer.metric is None else float(rescored(risk, default_of(self.problem.loss)))
        cost, loss = (value if np.isfinite(value + cost) else np.inf for value in (cost, loss))
        floor = cost
        if self.by_alo and (error := relative_error(risk)) > 0 and not risk.refitted.any():
            floor = min(
                cost,
                max(point.training_cost, cost - error * float(size_of(cost, self.sign)) if cost < np.inf else -np.inf),
            )
        return point._replace(
            cost=cost, loss=loss, floor=floor, partial=False, refitted=int(np.count_nonzero(risk.refitted))
        )

    @property
    def refits_in_batches(self) -> bool:
        """Whether this kind of problem is refitted in batches, so that a check costs little more than a flag."""
        problem = self.problem
        return not problem.nonsmooth or has_margin(problem) or can_be_stacked(problem) or self._is_linear_program

    def review(self, entry: Entry, as_visited: bool = False) -> Review:
        """A strength's `Review`. With ``as_visited``, that of k-fold wherever `visit` used it in place of ALO."""
        if as_visited and self._by_folds is not None and entry.folds is not None:
            return FoldsReview(self._by_folds, self._at(entry.strength), entry)
        if not self._swept:
            return EstimatorReview(self._estimator, self._at(entry.strength), entry.risk)
        fit = entry.fits()
        if self.is_matrix_free and fit.status == Status.OK:
            return MatrixFreeReview(
                self._general, self._scorer, entry, fit, self.tolerance is not None, self._scales, self._own_scales
            )
        return SweepReview(self._general, self._scorer, entry, fit, self._scales, self._most_refits(entry))

    def _most_refits(self, entry: Entry) -> float:
        """About how many refits a check may make, even if it has not reached its tolerance."""
        return np.inf

    def error_of_deviance(self, risk: Risk) -> float | None:
        """The standard error for ``rule="1se"``, or None if that is the risk's own."""
        return error_of_deviance(risk, self._scorer)

    def scale(self, risk: Risk) -> float:
        """What errors in a risk of this problem are relative to."""
        if risk.status != Status.OK:
            return 0.0
        if risk.pointwise is not None and not self.problem.loss.arbitrary_level:
            return float(np.average(np.abs(np.nan_to_num(risk.pointwise)), weights=risk._tested))
        if self._scorer.pooled:
            return float(np.nan_to_num(size_of(self.sign * risk.value, self.sign)))
        scale = error_scale(self.problem, self._scorer, self._scorer.values(joined_predictions(risk)))
        return float(np.nan_to_num(scale) / np.sum(np.asarray(self._scorer.tested)))

    def warn_if_unreliable(self, risk: Risk, strength: float) -> None:
        if self._searched_df:
            warn_if_out_of_reach(self.problem, np.array(self._searched_df))
        if not risk.reliable:
            (model, data, _), groups = self._inputs, self._estimator.groups
            split = by_row_or_group(as_groups(groups, len(data.y)), len(data.y)) if self.by_alo else None
            warn_if_unreliable(risk, split, Case(with_strength(model, strength), data, columns_of(self._arguments[1])))

    def _at(self, strength: float) -> tuple[Model, Any, Any]:
        model, X, y = self._arguments
        return with_strength(model, strength), X, y

    def _failed(self, solved: SolvedStrengths, strengths: np.ndarray) -> np.ndarray:
        """Which of a sweep's fits cannot be used."""
        prepared, statuses = self._prepared, solved.batch.status[: solved.size]
        if prepared.coordinates.features is not None:
            statuses = np.array([self._fit(solved, slot, strengths[slot]).status for slot in range(solved.size)])
        return np.asarray(statuses != Status.OK) | (prepared.space is not None and not prepared.space.accurate)


def prepare_checked(inputs: Inputs, options: Options) -> Prepared:
    """`prepare` for inputs that were checked with concrete values, and so are known to be valid."""
    prepared = prepare(inputs.model, inputs.data, options)
    return prepared._replace(coordinates=prepared.coordinates.replace(valid=np.array(True)))

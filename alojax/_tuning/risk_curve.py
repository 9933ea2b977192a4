"""A model's risk as a function of its strength, evaluated on demand."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .._backend.arrays import Array, Numeric, to_numpy, xp
from .._backend.choice import is_transforming, on_host
from .._backend.compilation import compiled
from .._backend.control import map_together
from .._backend.mesh import as_mesh
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.frames import columns_of
from .._data.rows import row_sums
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Inputs
from .._inputs.splits import as_groups, by_row_or_group
from .._linalg.matrix_free import without_noise
from .._model.function import name_of
from .._model.metric import default_of, orientation, runs_on_host, size_of
from .._model.model import Model, loss_of, with_strength
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._risk.priority import error_scale, leaving_leverage
from .._risk.result import HeldOut, as_risk, warn_if_unreliable
from .._risk.risk import Risk, joined_predictions, rescored
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._risk.support_changes import support_changes
from .._solvers.diagnosis.case import Case
from .._solvers.fit import Fit
from .._solvers.margin import has_margin
from .._solvers.optimum import Solution
from .._solvers.options import Options, is_matrix_free
from .._solvers.prepared import Prepared, prepare
from .._solvers.problem import Problem
from .._solvers.simplex import is_linear_program
from .._solvers.stacked import can_be_stacked
from .by_folds import needs_folds, stand_in
from .evaluators import AtStrengths
from .matrix_free_review import MatrixFreeReview
from .review import Entry, EstimatorReview, Review, SweepReview, mean_curvature, relative_error
from .sweeps import Batch, NewtonSweep, Solved, sweep_for

_SIDE_BY_SIDE = 16
"""An accelerator takes up to so many strengths at once by an estimator."""
_FEW_UNDETERMINED = 0.05
"""A share of the rows."""
_MOST_UNDETERMINED = 200
"""A fit with a leverage of 1 at more rows than this interpolates. Its neighbours tell its risk far more cheaply."""


class Point(NamedTuple):
    """One strength.

    Attributes
    ----------
    cost, loss
        The metric's risk, signed so that lower is better, and the default metric's. Infinite where the risk failed.
    floor
        How low the cost could be, if ALO overstates it.
    df
        NaN where the fit failed.
    partial
        Whether a few rows have no held-out prediction, and count with a stronger penalty's. That only guides a search.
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


class Verdict(NamedTuple):
    """The part of a `Risk` that a path keeps."""

    value: Array
    status: Array
    reliable: Array
    error: Array


class Posed(NamedTuple):
    """Checked inputs, and their problem."""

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
    """Evaluates strengths by the fastest sweep, which gives ALO by rows, or with that as a guide by another estimator.

    Parameters
    ----------
    name
        The public call, for messages.
    posed
        The arguments, if they have been checked and posed already.

    Attributes
    ----------
    problem
        The problem that is solved; for wide data under a ridge penalty, the narrow one.
    batch
        How many strengths one visit can take.
    by_alo, tolerance
        Whether the estimator is ALO, and the relative error that a choice may rest on, if it is to be checked.
    """

    def __init__(
        self,
        name: str,
        arguments: tuple[Model, Any, Any],
        estimator: Estimator,
        bar: "tqdm[Any]",
        mesh: Any = None,
        posed: Posed | None = None,
    ) -> None:
        inputs, options = posed.inputs if posed else estimator.checked(*arguments), Options(probing=estimator.probing)
        require_searchable(name, arguments[0])
        self._prepared = posed.prepared if posed else prepare_checked(inputs, options)
        self._scorer = _scorer_of(inputs, estimator.frequency)
        self._arguments, self._inputs, self._estimator, self._bar = arguments, inputs, estimator, bar
        self.problem, self.sign = self._prepared.problem, orientation(estimator.metric)
        self.by_alo, self.tolerance = estimator.abilities.one_step, estimator.tolerance
        self._is_linear_program = on_host() and is_linear_program(self.problem)
        self._carried: tuple[float, np.ndarray] | None = None
        self._swept = self.by_alo and estimator.groups is None
        self._by_folds = stand_in(estimator, self.problem)
        self._general = NewtonSweep(self.problem, self._scorer.fraction, options.probing)
        self.is_matrix_free = is_matrix_free(self.problem, options)
        self._by_estimator = None if self._swept else AtStrengths(estimator, arguments, _SIDE_BY_SIDE, as_mesh(mesh))
        most = math.inf if self._by_estimator is None else self._by_estimator.size
        self.sweep = sweep_for(self._general, self._scorer if most > 1 else None, as_mesh(mesh))
        self.batch, self._mesh = int(min(self.sweep.batch, most)), mesh

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        """Evaluate the first of the strengths, and as many of the next as come cheaply with it."""
        solved = self.sweep.at(strengths[: self.batch])
        full = as_floats(np.resize(strengths, len(solved.batch.status)))
        fits = functools.cache(lambda: to_numpy(_fits(self._prepared, solved.batch, full)))
        rows, partial = self._filled(solved, strengths)
        table = self._scores(solved, rows, fits) * (self.sign, 1, self.sign, self.sign, 1, 1)
        table[:, :3] = np.where(np.isfinite(table[:, :3]), table[:, :3], np.inf)
        table[:, 2] = table[:, [0, 2]].min(axis=1)
        self._bar.update(solved.size)
        visited = [
            (
                Point(strength, *table[slot].tolist())._replace(partial=partial[slot]),
                Entry(strength, solved, fits, slot),
            )
            for slot, strength in enumerate(map(float, strengths[: solved.size]))
        ]
        if self._by_estimator is not None:
            pairs = zip(visited, self._by_estimator(strengths[: solved.size]), strict=True)
            visited = [(self.rescored(point, risk), entry._replace(risk=risk)) for (point, entry), risk in pairs]
        return visited if self._by_folds is None else self._by_refits(visited)

    def _by_refits(self, visited: list[tuple[Point, Entry]]) -> list[tuple[Point, Entry]]:
        """Where ALO says nothing: by refits of rows if those are cheap, and otherwise of folds."""
        by_folds = []
        for slot, (point, entry) in enumerate(visited):
            if not needs_folds(self.problem, point.cost, point.df):
                continue
            if self._swept and on_host() and self._is_linear_program:
                (review := self.review(entry)).mend()
                if (risk := review.risk(Detail.NONE)).refitted.any():
                    visited[slot] = (self.rescored(point, risk), entry)
                    continue
            by_folds.append(slot)
        risks = self._folds_at(np.array([visited[slot][0].strength for slot in by_folds])) if by_folds else []
        for slot, risk in zip(by_folds, risks, strict=True):
            visited[slot] = (self.rescored(visited[slot][0], risk), visited[slot][1]._replace(folds=risk))
        return visited

    @functools.cached_property
    def _folds_at(self) -> AtStrengths:
        assert self._by_folds is not None
        return AtStrengths(self._by_folds, self._arguments, self.batch, self._mesh)

    def rescored(self, point: Point, risk: Risk) -> Point:
        """A point with another estimate of its risk."""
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

    def risks(self, entry: Entry) -> Verdict | None:
        """The risks of all of an entry's batch in one transfer, if its sweep has estimated ALO's errors."""
        if (
            entry.risk is not None
            or self._by_folds is not None
            or entry.solved.errors is None
            or runs_on_host(self._scorer.metric)
        ):
            return None
        return to_numpy(
            _verdicts(self.problem, self._scorer, entry.fits(), entry.solved.batch.rows, entry.solved.errors)
        )

    @property
    def refits_in_batches(self) -> bool:
        """Whether the host does so for this kind of problem, so that a check costs little more than a flag."""
        problem = self.problem
        return not problem.nonsmooth or has_margin(problem) or can_be_stacked(problem) or self._is_linear_program

    def review(self, entry: Entry, as_visited: bool = False) -> Review:
        """What checks a strength, and gives its full result. ``as_visited``, that is by folds if they stood in."""
        if as_visited and self._by_folds is not None and entry.folds is not None:
            return EstimatorReview(self._by_folds, self._at(entry.strength), entry.folds)
        if not self._swept:
            return EstimatorReview(self._estimator, self._at(entry.strength), entry.risk)
        # JAX has compiled for the whole batch. The host would pay for each fit in it.
        batch, features = entry.solved.batch, self._prepared.coordinates.features
        theta, status = entry.pick((batch.theta, batch.status))
        fit = (
            fit_at(self._prepared, (theta, status, as_floats(entry.strength)))
            if on_host()
            else entry.pick(entry.fits())
        )
        fit = fit if features is None else replaced(fit, _kernel=features.kernel, _rows=xp.array(features.rows))
        if self.is_matrix_free and fit.status == Status.OK:
            return MatrixFreeReview(self._general, self._scorer, entry, fit, corrects=self.tolerance is not None)
        return SweepReview(self._general, self._scorer, entry, fit)

    def scale(self, risk: Risk) -> float:
        """What errors in a risk of this problem are relative to."""
        if risk.status != Status.OK:
            return 0.0
        return scale_of(self.problem, self._scorer, joined_predictions(risk), risk.value)

    def warn_if_unreliable(self, risk: Risk, strength: float) -> None:
        if not risk.reliable:
            (model, data, _), groups = self._inputs, self._estimator.groups
            split = by_row_or_group(as_groups(groups, len(data.y)), len(data.y)) if self.by_alo else None
            warn_if_unreliable(risk, split, Case(with_strength(model, strength), data, columns_of(self._arguments[1])))

    def _at(self, strength: float) -> tuple[Model, Any, Any]:
        model, X, y = self._arguments
        return with_strength(model, strength), X, y

    def _filled(self, solved: Solved, strengths: np.ndarray) -> tuple[Rows, list[bool]]:
        """If a check will follow, a few rows that alone hold a column, as rare levels do, need not blind a search.

        Each keeps its held-out prediction from the weakest strength at which it had one. On a large sparse X,
        the `support_changes` are allowed for first.
        """
        rows, partial = solved.batch.rows, [False] * solved.size
        if self.tolerance is None or self.problem.loss.kinked:
            return rows, partial
        if self.is_matrix_free and solved.batch.status[0] == Status.OK:
            problem = self.problem.replace(strength=as_floats(strengths[0]))
            rows = support_changes(problem, solved.batch.theta[0], self._scorer.fraction).applied(rows)
        predictions, leverage = np.array(rows.predictions), np.array(rows.leverage)
        for slot, own in enumerate(predictions[: solved.size]):
            unknown = np.isnan(row_sums(own))
            if self._carried is not None and 0 < unknown.mean() <= _FEW_UNDETERMINED:
                own[unknown], leverage[slot, unknown], partial[slot] = self._carried[1][unknown], 0, True
            if not np.isnan(own).any() and (self._carried is None or strengths[slot] < self._carried[0]):
                self._carried = (strengths[slot], own)
        return rows._replace(predictions=predictions, leverage=leverage) if any(partial) else rows, partial

    def _scores(self, solved: Solved, rows: Rows, fits: Callable[[], Fit]) -> np.ndarray:
        """For each strength: the columns of `Point`, with no sign."""
        prepared, scorers = self._prepared, (self._scorer, self._scorer.by_default())
        failed = (
            np.asarray(solved.batch.status if prepared.coordinates.features is None else fits().status) != Status.OK
        )
        failed |= prepared.space is not None and not prepared.space.accurate
        if failed.all():
            return np.full((solved.size, 6), np.nan)
        by_metric, *others = (_scores_by(scorer, rows) for scorer in scorers[: 1 + (self._scorer.metric is not None)])
        (cost, training_cost), (loss, training_loss) = by_metric, others[0] if others else by_metric
        floor = cost if is_exact(self.problem) and np.isfinite(cost).all() else self._floors(rows)
        table = np.column_stack(
            [cost, loss, floor, training_cost, training_loss, np.asarray(solved.batch.rows.leverage).sum(axis=1)]
        )
        return np.where(failed[:, None], np.nan, table.astype(np.float64))[: solved.size]

    @np.errstate(all="ignore")
    def _floors(self, rows: Rows) -> np.ndarray:
        """The risk of the `shortened` steps, unless too many rows have none."""
        rows = to_numpy(rows)
        too_many = (
            np.isnan(rows.predictions).reshape(*rows.leverage.shape, -1).any(axis=2).sum(axis=1) > _MOST_UNDETERMINED
        )
        return np.where(
            too_many, np.nan, np.asarray(self._scorer.risks(shortened(self.problem, rows, self._scorer.fraction)))
        )


def scale_of(problem: Problem, scorer: Scorer, predictions: Array, value: Numeric) -> float:
    """What errors in the risk of these held-out predictions are relative to."""
    if scorer.pooled:
        sign = orientation(scorer.metric)
        return float(np.nan_to_num(size_of(sign * value, sign)))
    scale = error_scale(problem, scorer, _values(scorer, predictions))
    return float(np.nan_to_num(scale) / np.sum(np.asarray(scorer.tested)))


@compiled
def shortened(problem: Problem, rows: Rows, fraction: Array) -> Array:
    """The predictions if each step is too long by the square of its row's leverage. A row with none keeps its fit."""
    shares = 1 - leaving_leverage(problem, rows.leverage, fraction) ** 2
    shares = shares if shares.ndim == rows.fitted.ndim else shares[..., None]
    return xp.where(xp.isnan(rows.predictions), rows.fitted, rows.fitted + shares * (rows.predictions - rows.fitted))


_values = compiled(Scorer.values)


def _scores_by(scorer: Scorer, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    held_out, training = (np.array(scorer.risks(z)) for z in (rows.predictions, rows.fitted))
    if rows.replicates is not None:
        held_out[0], _ = without_noise(scorer.risks(rows.replicates.predictions[0]), int(rows.replicates.probes[0]))
    return held_out, training


@compiled
def prepare_checked(inputs: Inputs, options: Options) -> Prepared:
    """Nothing was traced, so everything is known to be valid."""
    prepared = prepare(inputs.model, inputs.data, options)
    return prepared._replace(coordinates=prepared.coordinates.replace(valid=xp.array(True)))


@compiled
def _scorer_of(inputs: Inputs, frequency: bool) -> Scorer:
    return Scorer(inputs.metric, loss_of(inputs.model), inputs.data.y, inputs.data.weights, frequency, None)


@compiled
def _fits(prepared: Prepared, batch: Batch, strengths: Array) -> Fit:
    return map_together(functools.partial(fit_at, prepared), (batch.theta, batch.status, strengths))


def fit_at(prepared: Prepared, solved: tuple[Array, Array, Array]) -> Fit:
    """From a solution, its status and its strength. It lacks its kernel."""
    theta, status, strength = solved
    here = prepared._replace(given=prepared.given.replace(strength=strength))
    return replaced(here.fit(Solution(theta, status, None), differentiable=False), _kernel=None, _rows=None)


@compiled
def _verdicts(problem: Problem, scorer: Scorer, fits: Fit, rows: Rows, errors: Array) -> Verdict:
    def one(found: tuple[Fit, Rows, Array]) -> Verdict:
        fit, rows, error = found
        curvature = mean_curvature(problem, rows.fitted)
        held = HeldOut(rows.predictions, rows.fitted, rows.leverage, error=error, curvature=curvature)
        risk = as_risk(scorer, fit, held, Detail.NONE)
        return Verdict(risk.value, risk.status, risk.reliable, error)

    return map_together(one, (fits, rows, errors))

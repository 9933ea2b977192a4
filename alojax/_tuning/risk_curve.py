"""A model's risk as a function of its strength, evaluated on demand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .._backend.arrays import Array, to_numpy, xp
from .._backend.choice import is_transforming
from .._backend.compilation import compiled
from .._backend.control import map_together
from .._backend.mesh import as_mesh
from .._backend.precision import as_floats
from .._cv.estimator import Estimator
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Inputs
from .._linalg.matrix_free import without_noise
from .._model.function import name_of
from .._model.metric import default_of, orientation, runs_on_host
from .._model.model import Model, with_strength
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._risk.result import HeldOut, Risk, as_risk, rescored
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .._solvers.optimum import Solution
from .._solvers.options import Options
from .._solvers.prepared import Prepared, prepare
from .._solvers.problem import Problem
from .by_folds import needs_folds, stand_in
from .review import Entry, Review, Tolerance, checked_risk, mean_curvature
from .sweeps import Batch, NewtonSweep, Solved, sweep_for


class Point(NamedTuple):
    """One strength. ``cost`` is the metric's risk, signed so that lower is better, and ``loss`` the default metric's.

    Both are infinite where the risk failed. ``df`` is NaN where the fit did.
    """

    strength: float
    cost: float
    loss: float
    training_cost: float
    training_loss: float
    df: float
    refitted: int = 0


class Verdict(NamedTuple):
    """The part of a `Risk` that a path keeps."""

    value: Array
    status: Array
    reliable: Array


class RiskCurve:
    """Evaluates strengths by the fastest sweep, which gives ALO by rows, or with that as a guide by another estimator.

    Parameters
    ----------
    name
        The public call, for messages.
    by_folds
        Whether k-fold may stand in where ALO says nothing about a kinked loss.

    Attributes
    ----------
    problem
        The problem that is solved; for wide data under a ridge penalty, the narrow one.
    batch
        How many strengths one visit can take.
    by_alo, approximate
        Whether the estimator is ALO, and whether that may differ from leave-one-out.
    """

    def __init__(
        self,
        name: str,
        arguments: tuple[Model, Any, Any],
        estimator: Estimator,
        bar: "tqdm[Any]",
        mesh: Any = None,
        by_folds: bool = False,
    ) -> None:
        model, inputs, options = arguments[0], estimator.checked(*arguments), Options(probing=estimator.probing)
        if model.penalty is None or not model.penalty.has_strength:
            lack = "the model has no penalty" if model.penalty is None else f"{name_of(model.penalty)} has no strength"
            raise ValueError(f"{name} varies the penalty's strength, but {lack}. Use Ridge or Lasso, or call loo.")
        if is_transforming():
            raise ValueError(f"{name} adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
        self._prepared, self._scorer = _prepare(inputs, estimator.frequency, options)
        self._arguments, self._estimator, self._bar = arguments, estimator, bar
        self.problem, self.sign = self._prepared.problem, orientation(estimator.metric)
        self.by_alo = estimator.abilities.one_step
        self.approximate = self.by_alo and not is_exact(self.problem)
        self._swept = self.by_alo and estimator.groups is None
        self._by_folds = stand_in(estimator, self.problem) if by_folds and self.by_alo else None
        if as_mesh(mesh) is not None and not (self._swept and self._by_folds is None):
            raise ValueError(
                f"{name} spreads strengths over a mesh only for alo without groups, and tune not for a kinked loss. "
                "Otherwise give the mesh to grid(product(model, strength=[...]), X, y)."
            )
        self._general = NewtonSweep(self.problem, self._scorer.fraction, options.probing)
        self.sweep = sweep_for(self._general, self._scorer if self._swept else None, mesh)
        self.batch = self.sweep.batch if self._swept else 1

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        """Evaluate the first of the strengths, and as many of the next as come cheaply with it."""
        solved = self.sweep.at(strengths[: self.batch])
        full = as_floats(np.resize(strengths, len(solved.batch.status)))
        fits = functools.cache(lambda: to_numpy(_fits(self._prepared, solved.batch, full)))
        table = self._scores(solved, fits) * (self.sign, 1, self.sign, 1, 1)
        table[:, :2] = np.where(np.isfinite(table[:, :2]), table[:, :2], np.inf)
        found = [
            (Point(float(strengths[slot]), *values), Entry(float(strengths[slot]), solved, fits, slot))
            for slot, values in enumerate(table.tolist())
        ]
        point, entry = found[0]
        if not self._swept:
            risk = self._estimator.quietly(*self._at(entry.strength), Detail.NONE)
            found = [(point := self.rescored(point, risk), entry := entry._replace(risk=risk))]
        if self._by_folds is not None and needs_folds(self.problem, point.cost, point.df):
            found = [(self.rescored(point, self._by_folds.quietly(*self._at(entry.strength), Detail.NONE)), entry)]
        self._bar.update(solved.size)
        return found

    def rescored(self, point: Point, risk: Risk) -> Point:
        """A point with another estimate of its risk."""
        cost = self.sign * float(risk.value)
        loss = cost if self._scorer.metric is None else float(rescored(risk, default_of(self.problem.loss)))
        cost, loss = (value if np.isfinite(value + cost) else np.inf for value in (cost, loss))
        return point._replace(cost=cost, loss=loss, refitted=int(np.count_nonzero(risk.refitted)))

    def risks(self, entry: Entry) -> Verdict | None:
        """The risks of all of an entry's batch in one transfer, if its sweep has made the self-check."""
        if entry.risk is not None or entry.solved.errors is None or runs_on_host(self._scorer.metric):
            return None
        return to_numpy(
            _verdicts(self.problem, self._scorer, entry.fits(), entry.solved.batch.rows, entry.solved.errors)
        )

    def risk(self, entry: Entry, tolerance: Tolerance | None = None) -> tuple[bool, Callable[[Detail], Risk]]:
        """Whether ALO was repaired to meet a ``tolerance``, and what gives the strength's full result."""
        tolerance = tolerance or Tolerance(np.inf, 0)
        if not self._swept:
            return checked_risk(self._estimator, self._at(entry.strength), tolerance, entry.risk)
        fit, features = entry.pick(entry.fits()), self._prepared.coordinates.features
        fit = fit if features is None else replaced(fit, _kernel=features.kernel, _rows=xp.array(features.rows))
        review = Review(self._general, self._scorer, entry, fit)
        if doubted := review.exceeds(tolerance.trusted):
            review.repair(tolerance.repaired)
        return doubted, review.risk

    def _at(self, strength: float) -> tuple[Model, Any, Any]:
        model, X, y = self._arguments
        return with_strength(model, strength), X, y

    def _scores(self, solved: Solved, fits: Callable[[], Fit]) -> np.ndarray:
        """For each strength: the held-out risk by the metric and by the loss, the training risk by both, and df."""
        rows, prepared, scorers = solved.batch.rows, self._prepared, (self._scorer, self._scorer.by_default())
        failed = (
            np.asarray(solved.batch.status if prepared.coordinates.features is None else fits().status) != Status.OK
        )
        failed |= prepared.space is not None and not prepared.space.accurate
        if failed.all():
            return np.full((solved.size, 5), np.nan)
        by_metric, *others = (_scores_by(scorer, rows) for scorer in scorers[: 1 + (self._scorer.metric is not None)])
        (cost, training_cost), (loss, training_loss) = by_metric, others[0] if others else by_metric
        table = np.column_stack([cost, loss, training_cost, training_loss, np.asarray(rows.leverage).sum(axis=1)])
        return np.where(failed[:, None], np.nan, table.astype(np.float64))[: solved.size]


def _scores_by(scorer: Scorer, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    held_out, training = (np.array(scorer.risks(z)) for z in (rows.predictions, rows.fitted))
    if rows.replicates is not None:
        held_out[0], _ = without_noise(scorer.risks(rows.replicates.predictions[0]), int(rows.replicates.probes[0]))
    return held_out, training


@compiled
def _prepare(inputs: Inputs, frequency: bool, options: Options) -> tuple[Prepared, Scorer]:
    prepared, (_, y, weights, _) = prepare(inputs.model, inputs.data, options), inputs.data
    scorer = Scorer(inputs.metric, prepared.given.loss, y, weights, frequency, None)
    # Nothing was traced, so everything has been checked.
    return prepared._replace(coordinates=prepared.coordinates.replace(valid=xp.array(True))), scorer


@compiled
def _fits(prepared: Prepared, batch: Batch, strengths: Array) -> Fit:
    def one(solved: tuple[Array, Array, Array]) -> Fit:
        theta, status, strength = solved
        here = prepared._replace(given=prepared.given.replace(strength=strength))
        return replaced(here.fit(Solution(theta, status, None), differentiable=False), _kernel=None, _rows=None)

    return map_together(one, (batch.theta, batch.status, strengths))


@compiled
def _verdicts(problem: Problem, scorer: Scorer, fits: Fit, rows: Rows, errors: Array) -> Verdict:
    def one(found: tuple[Fit, Rows, Array]) -> Verdict:
        fit, rows, error = found
        curvature = mean_curvature(problem, rows.fitted)
        held = HeldOut(rows.predictions, rows.fitted, rows.leverage, error=error, curvature=curvature)
        risk = as_risk(scorer, fit, held, Detail.NONE)
        return Verdict(risk.value, risk.status, risk.reliable)

    return map_together(one, (fits, rows, errors))

"""A model's risk as a function of its strength, evaluated on demand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from .._abreast import as_mesh
from .._batch import is_traced
from .._function import name_of
from .._inputs import Data
from .._metric import as_metric, default_of, orientation, runs_on_host
from .._model import Model, with_strength
from .._precision import compiled, working_dtype
from .._problem import Problem
from .._risk.alo import alo
from .._risk.check import is_exact
from .._risk.coupling import Detail
from .._risk.estimators import checked_with
from .._risk.host import can_inspect
from .._risk.leave_out import Rows
from .._risk.result import HeldOut, Risk, as_risk, rescored
from .._risk.scoring import Scorer
from .._solve.fit import Fit
from .._solve.optimum import Solution
from .._solve.posed import Posed, prepare
from .._status import void_unless_ok
from .review import Entry, Review, Tolerance, checked_risk, quietly
from .stand_in import needs_folds, stand_in
from .sweeps import Batch, sweep_for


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

    value: Any
    status: Any
    reliable: Any
    se: None = None


class Survey:
    """Evaluates strengths by the fastest sweep, which gives ALO by rows, or with that as a guide by another estimator.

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
        model: Model,
        X: Any,
        y: Any,
        estimate: functools.partial[Any],
        bar: "tqdm[Any]",
        mesh: Any = None,
    ):
        given = estimate.keywords
        data = checked_with(estimate, model, X, y)
        if model.penalty is None or not model.penalty.has_strength:
            lack = "the model has no penalty" if model.penalty is None else f"{name_of(model.penalty)} has no strength"
            raise ValueError(f"{name} varies the penalty's strength, but {lack}. Use Ridge or Lasso, or call loo.")
        self._posed, self._scorer = _prepare(model, data, as_metric(given.get("metric")), bool(given.get("frequency")))
        if is_traced(self._posed):
            raise ValueError(f"{name} adapts as it goes, so it cannot run under jit, vmap or grad. Use alo there.")
        self._model, self._arguments, self._estimate, self._bar = model, (X, y), estimate, bar
        self.problem, self.sign = self._posed.problem, orientation(given.get("metric"))
        self.by_alo = estimate.func is alo
        self.approximate = self.by_alo and not is_exact(self.problem)
        self._swept = self.by_alo and given.get("groups") is None
        self._by_folds = stand_in(estimate, self.problem) if name == "tune" and self.by_alo else None
        if as_mesh(mesh) is not None and not (self._swept and self._by_folds is None):
            raise ValueError(
                f"{name} spreads strengths over a mesh only for alo without groups, and tune not for a kinked loss. "
                "Otherwise give the mesh to grid(product(model, strength=[...]), X, y)."
            )
        self.sweep = sweep_for(self.problem, bool(given.get("frequency")), self._scorer if self._swept else None, mesh)
        self.batch = self.sweep.batch if self._swept else 1

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        """Evaluate the first of the strengths, and as many of the next as come cheaply with it."""
        solved = self.sweep.at(strengths[: self.batch])
        padded = np.resize(strengths, len(solved.batch.status)).astype(working_dtype())
        fits, scores = _assess(self._posed, self._scorer, solved.batch, padded)
        table = np.array(scores, np.float64)[: solved.size]
        if runs_on_host(self._scorer.metric):
            fitted, predictions, _ = jax.device_get(solved.batch.rows)
            for slot in np.flatnonzero(~np.isnan(table[:, 0])):
                table[slot, [0, 2]] = self._scorer.risk(predictions[slot]), self._scorer.risk(fitted[slot])
        table *= (self.sign, 1, self.sign, 1, 1)
        table[:, :2] = np.where(np.isfinite(table[:, :2]), table[:, :2], np.inf)
        found = [
            (Point(float(strengths[slot]), *values), Entry(float(strengths[slot]), solved, fits, slot))
            for slot, values in enumerate(table.tolist())
        ]
        point, entry = found[0]
        if not self._swept:
            risk = quietly(self._estimate, (with_strength(self._model, entry.strength), *self._arguments), Detail.NONE)
            found = [(point := self.rescored(point, risk), entry := entry._replace(risk=risk))]
        if self._by_folds is not None and needs_folds(self.problem, point.cost, point.df):
            risk = quietly(self._by_folds, (with_strength(self._model, entry.strength), *self._arguments), Detail.NONE)
            found = [(self.rescored(point, risk), entry)]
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
        bare = self.problem.replace(design=None, form=None)
        return jax.device_get(_as_risks(bare, self._scorer, entry.fits, entry.solved.batch.rows, entry.solved.errors))

    def risk(self, entry: Entry, tolerance: Tolerance | None = None) -> tuple[bool, Callable[[Detail], Risk]]:
        """Whether ALO was repaired to meet a ``tolerance``, and what gives the strength's full result."""
        trusted, repaired = tolerance or Tolerance(np.inf, 0)
        if self._swept and can_inspect(self.problem, entry.pick(entry.solved.batch.theta)):
            review = Review(self.problem, self._scorer, entry, Detail(tolerance is not None))
            if doubted := review.exceeds(trusted):
                review.repair(repaired)
            return doubted, review.risk

        model = with_strength(self._model, entry.strength)
        return checked_risk(self._estimate, (model, *self._arguments), Tolerance(trusted, repaired), entry.risk)


@compiled
def _prepare(model: Model, data: Data, metric: Any, frequency: bool) -> tuple[Posed, Scorer]:
    posed = prepare(model, data)
    scorer = Scorer(metric, posed.given.loss, data.y, data.weights, frequency, None)
    # Nothing was traced, so everything has been checked.
    return posed._replace(frame=dataclasses.replace(posed.frame, valid=jnp.array(True))), scorer


@compiled
def _assess(posed: Posed, scorer: Scorer, batch: Batch, strengths: Array) -> tuple[Fit, Array]:
    def assess(one: Batch, strength: Array) -> tuple[Fit, Array]:
        here = posed._replace(given=posed.given.replace(strength=strength))
        fit = here.fit(Solution(one.theta, None, one.status, None), differentiable=False)
        fitted, predictions, leverage = one.rows
        scores = [each.score(z)[0] for z in (predictions, fitted) for each in (scorer, scorer.by_default())]
        return fit, void_unless_ok(fit.status, jnp.stack([*scores, leverage.sum()]))

    return jax.vmap(assess)(batch, strengths)


@compiled
def _as_risks(problem: Problem, scorer: Scorer, fits: Fit, rows: Rows, errors: Array) -> Verdict:
    def one(fit: Fit, rows: Rows, error: Array) -> Verdict:
        curvature = problem.mean_curvature(rows.fitted)
        held = HeldOut(rows.predictions, rows.fitted, rows.leverage, error=error, curvature=curvature)
        risk = as_risk(scorer, fit, held, Detail.NONE)
        return Verdict(risk.value, risk.status, risk.reliable)

    return jax.vmap(one)(fits, rows, errors)

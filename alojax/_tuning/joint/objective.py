"""The risk as a function of a position in a `Space`, and its gradient, the *slope* that a search follows.

For ALO and for folds, each problem is solved first and the slope is taken at the solution, so no solver is
differentiated. That is done by `adjoint.py` where it applies, and otherwise by JAX. Any other estimator is
differentiated whole.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, to_numpy, xp
from ..._backend.choice import in_jax
from ..._backend.compilation import compiled
from ..._backend.precision import LOST_DIGITS, as_floats
from ..._cv.estimator import Estimator
from ..._data.rows import on_rows
from ..._data.status import Status, void_unless_ok
from ..._inputs.checks import Data
from ..._inputs.sets import Sets
from ..._inputs.sizes import is_sparse
from ..._model.metric import orientation, unbound
from ..._model.pooled import Pooled, takes_weights
from ..._risk.blocks import leave_sets_out
from ..._risk.jumps import with_expected_jumps
from ..._risk.leave_out import leave_out
from ..._risk.results.risk import joined_predictions
from ..._risk.scoring import Rows
from ..._solvers.local_model import LocalModel
from ..._solvers.optimum import Read, Solution, Start, examine, solve
from ..._solvers.options import GENERAL, Options, is_matrix_free
from ..._solvers.prepared import Prepared, prepare
from ..._solvers.problem import Problem, pose
from ...penalties._forms import Dense, Diagonal
from .adjoint import Gradient, alo_gradient, fit_gradient, risk_and_slopes, risk_of_predictions
from .space import Space
from .template import Template, as_template

_EXACT = Options(exact=True)
"""Exact leverages, since randomized ones have no gradient."""


class Trial(NamedTuple):
    """A position and its cost: its risk, signed so that lower is better, and infinite if it failed."""

    position: np.ndarray
    cost: float
    df: float
    refitted: int = 0


class TrialWithSlope(NamedTuple):
    """A trial, its slope, the solution from which the fit of a nearby model may start, and the held-out predictions."""

    trial: Trial
    slope: np.ndarray
    solution: Start | None
    held_out: Array | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a descent minimizes.

    Attributes
    ----------
    outline
        The problem at the origin, for its kind and its sizes.
    folds
        Those of `kfold`, or the test set of `holdout`.
    """

    space: Space
    estimator: Template
    outline: Problem
    folds: Sets | None

    @property
    def data(self) -> Data:
        return self.estimator.data

    @property
    def has_adjoint(self) -> bool:
        """Whether `alo_gradient` or `fit_gradient` applies."""
        by_rows = self.estimator.is_alo and self.estimator.groups is None
        quadratic_penalty = isinstance(self.outline.form, Diagonal | Dense)
        independent = self.outline.regular and self.outline.coupling is None
        return (by_rows or self.folds is not None) and independent and quadratic_penalty and self._has_fixed_metric

    @property
    def needs_dense_matrix(self) -> bool:
        """Whether X is sparse, which JAX cannot take, and the adjoint does not apply or needs too large a factor."""
        return is_sparse(self.data.X) and (not self.has_adjoint or is_matrix_free(self.outline, GENERAL))

    @property
    def _has_fixed_metric(self) -> bool:
        """Whether no leaf that varies is part of the metric."""
        estimator = self.estimator
        return all(place < len(jax.tree.leaves(estimator.model)) for each in estimator.places for place in each)

    def no_tilt(self) -> np.ndarray:
        """The ``tilt`` that changes nothing: zeros in the shape of the predictions."""
        shared = self.outline.loss.shared_count
        return as_floats(np.zeros(self.data.offset.shape + (1 + shared,) * bool(shared)))

    def at(self, position: np.ndarray, near: Start | None = None, tilt: np.ndarray | None = None) -> TrialWithSlope:
        """The cost and its slope at a position. The fit starts from the solution ``near``, if one is given.

        With a ``tilt``, the slope is that of ``risk + Σ tiltᵢ·z̃ᵢ`` for the held-out predictions z̃. `optimism.py` uses
        that.
        """
        leaves, tilt = self.space.leaves(position), self.no_tilt() if tilt is None else as_floats(tilt)
        if self.space.overflows(leaves):
            found, solution = None, near
        elif self.estimator.is_alo:
            found, solution = self._of_alo(leaves, near, tilt)
        elif self.folds is not None and self._has_fixed_metric:
            found, solution = self._of_folds(self.folds, leaves, near, tilt)
        else:
            with in_jax():
                found, solution = to_numpy(_whole_gradient(leaves, self.estimator, tilt)), None
        if found is None:
            return TrialWithSlope(Trial(position, np.inf, np.nan), np.full_like(position, np.nan), near)
        sign = orientation(self.estimator.metric)
        cost, slope = sign * float(found.risk), sign * self.space.gradient(position, found.by_leaf)
        trial = Trial(position, cost if np.isfinite(cost + slope.sum()) else np.inf, float(found.df))
        return TrialWithSlope(trial, slope, solution, found.predictions)

    def predictions(self, position: np.ndarray, near: Start | None = None) -> np.ndarray:
        """The predictions of all rows by the fit at a position. They are NaN if it failed."""
        estimator = self.estimator.filled(self.space.leaves(position))
        return np.asarray(_solve(prepare(estimator.model, estimator.data, _EXACT), near).fitted)

    def with_weights(self, weights: Array) -> "Objective":
        """The objective under other row weights. A pooled metric that takes none is replaced by the loss's own."""
        estimator = self.estimator.replace(data=self.data._replace(weights=weights))
        metric = unbound(self.estimator.metric)
        if isinstance(metric, Pooled) and not takes_weights(metric):
            estimator = estimator.replace(metric=None)
        return dataclasses.replace(self, estimator=estimator)

    def _of_alo(self, leaves: list[np.ndarray], near: Start | None, tilt: Array) -> tuple[Gradient | None, Start]:
        """ALO's gradient in the leaves, or None if it failed, and the solution."""
        estimator = self.estimator.filled(leaves)
        solved = _solve(prepare(estimator.model, estimator.data, _EXACT), near)
        if int(solved.status) != Status.OK:
            return None, solved.start
        found = alo_gradient(estimator, solved.prepared, solved.local, tilt) if self.has_adjoint else None
        if found is None and not is_sparse(self.data.X):
            with in_jax():
                found = to_numpy(_gradient_at(leaves, self.estimator, solved.start, tilt))
        return found, solved.start

    def _of_folds(
        self, folds: Sets, leaves: list[np.ndarray], near: Start | None, tilt: Array
    ) -> tuple[Gradient | None, Start | None]:
        """The gradient of the folds' risk in the leaves, or None if it failed, and the last fold's solution."""
        estimator = self.estimator.filled(leaves)
        scorer, fits = estimator.scorer(folds), []
        z: Array = np.full_like(tilt, np.nan)
        prepare_fold = _fold_problems(estimator)
        for index in np.flatnonzero(folds.sum(scorer.tested)).tolist():
            weights, own = self.data.weights * ~folds.absent(index), folds.labels == index
            if folds.rescale:  # Larger weights are the same as a smaller strength.
                weights = weights * (self.data.weights.sum() / weights.sum())
            solved = _solve(prepare_fold(weights), near)
            if int(solved.status) != Status.OK:
                return None, near
            fits.append((own, weights, solved))
            z, near = on_rows(own, solved.fitted, z), solved.start

        risk, slopes = risk_and_slopes(scorer, on_rows(scorer.tested > 0, z))
        by_leaf = [np.zeros_like(leaf) for leaf in leaves]
        for own, weights, solved in fits:
            of_fold = on_rows(own, slopes + tilt)
            found = fit_gradient(estimator, solved.prepared, solved.local, of_fold) if self.has_adjoint else None
            if found is None and is_sparse(self.data.X):
                return None, near
            if found is None:
                with in_jax():
                    found = to_numpy(_fit_gradient_at(leaves, self.estimator, weights, solved.start, of_fold))
            by_leaf = [total + part for total, part in zip(by_leaf, found, strict=True)]
        return Gradient(risk, np.array(np.nan), z, by_leaf), near


def as_objective(space: Space, estimator: Estimator, data: Data) -> Objective:
    template = as_template(estimator, space.origin, space.positions, data.X, data.y)
    model = template.model if estimator.is_traceable else estimator.checked(space.origin, data.X, data.y).model
    outline, _ = pose(model, data)
    split = estimator.folds(data.y, data.weights, outline.loss.categorical)
    return Objective(space, template, outline, split and to_numpy(split.sets))


class _SolvedModel(NamedTuple):
    """A fit, with its predictions for all rows, its problem and the local model of its solution.

    Attributes
    ----------
    start
        The solution, in the `_portable` coordinates.
    """

    start: Start
    status: Array
    fitted: Array
    prepared: Prepared
    local: LocalModel


def _solve(prepared: Prepared, near: Start | None) -> _SolvedModel:
    solution = solve(prepared.problem, lambda local: local, near and _localized(prepared, near), _EXACT)
    status = prepared.fit(solution, differentiable=False, ties=False).status
    fitted = void_unless_ok(status, prepared.problem.joined(prepared.problem.predict(solution.theta)))
    return _SolvedModel(_portable(prepared, solution.as_start()), status, fitted, prepared, solution.reading)


def _fold_problems(estimator: Template) -> Callable[[Array], Prepared]:
    """From a fold's training weights to its problem. Unless standardized, all share their columns and row space."""
    if estimator.model.standardize:
        return lambda weights: prepare(estimator.model, estimator.data._replace(weights=weights), _EXACT)
    given, coordinates, space = prepare(estimator.model, estimator.data, _EXACT)

    def reweighted(weights: Array) -> Prepared:
        own = space and space.replace(narrow=space.narrow.reweighted(weights, rescale=False))
        return Prepared(given.reweighted(weights, rescale=False), coordinates, own)

    return reweighted


def _portable(prepared: Prepared, start: Start) -> Start:
    """A solution with a coefficient per column of X, or per row under a kernel, which any hyperparameters can use.

    The solver's own coordinates are in a basis of the row space or of a kernel's features, which changes with them.
    """
    theta, features = start.theta, prepared.coordinates.features
    if prepared.space is not None:
        theta = prepared.space.lift(theta)
    if features is not None:
        theta = _with_features_mixed(prepared.given, theta, features.mixing)
    keeps_factor = prepared.space is None and features is None
    return start._replace(theta=theta, factor=start.factor if keeps_factor else None)


def _localized(prepared: Prepared, start: Start) -> Start:
    """A `_portable` solution in the solver's coordinates of a prepared problem."""
    theta, features = start.theta, prepared.coordinates.features
    if features is not None:
        theta = _with_features_mixed(prepared.given, theta, features.mixing.T * features.values)
    if prepared.space is not None:
        theta = prepared.space.project(theta)
    return start._replace(theta=theta, cold=start.cold | (prepared.space is not None or features is not None))


def _with_features_mixed(problem: Problem, theta: Array, mixing: Array) -> Array:
    """``theta`` with the coefficients of a kernel's features, but not the intercepts, multiplied by ``mixing``."""
    each, count = theta.reshape(-1, problem.design.size), len(mixing)
    return xp.hstack([each[:, :count] @ mixing, each[:, count:]]).ravel()


@compiled
def _gradient_at(leaves: list[np.ndarray], template: Template, solution: Start, tilt: Array) -> Gradient:
    """ALO's gradient by JAX, given the solution."""

    def risk_of(leaves: list[Array]) -> tuple[tuple[Array, Array], Array]:
        estimator = template.filled(leaves)
        prepared, scorer = prepare(estimator.model, estimator.data, _EXACT), estimator.scorer()

        def read(local: LocalModel) -> Rows:
            if estimator.groups is None:
                return leave_out(local, scorer.fraction)
            return leave_sets_out(local, estimator.groups, LOST_DIGITS)

        found = _examined(prepared, solution, read)
        risk = void_unless_ok(found.status, risk_of_predictions(scorer, found.reading.predictions))
        risk = with_expected_jumps(risk, prepared.problem, scorer, found.theta, found.reading)
        return (risk, found.reading.predictions), found.reading.leverage.sum()

    return _tilted_gradient(risk_of, leaves, tilt)


@compiled
def _fit_gradient_at(
    leaves: list[np.ndarray], template: Template, weights: Array, solution: Start, slopes: Array
) -> list[np.ndarray]:
    """`fit_gradient` by JAX, given a fold's training weights and its solution."""

    def tilted(leaves: list[Array]) -> Array:
        prepared = _fold_problems(template.filled(leaves))(weights)
        theta = _examined(prepared, solution, None).theta
        return xp.vdot(slopes, prepared.problem.joined(prepared.problem.predict(theta)))

    return jax.grad(tilted)(leaves)


def _examined(prepared: Prepared, solution: Start, read: Read[Any]) -> Solution[Any]:
    """A solution that was found beforehand, with the implicit derivative that it has as a function of the problem."""
    theta, _, factor, multipliers = _localized(prepared, solution)
    return examine(prepared.problem, Solution(theta, xp.int32(Status.OK), None, factor, multipliers), read)


@compiled
def _whole_gradient(leaves: list[np.ndarray], template: Template, tilt: Array) -> Gradient:
    """The gradient by JAX through a whole call of the estimator."""

    def risk_of(leaves: list[Array]) -> tuple[tuple[Array, Array], Array]:
        risk = template.filled(leaves).risk()
        return (risk.value, joined_predictions(risk)), xp.asarray(np.nan if risk.df is None else risk.df)

    return _tilted_gradient(risk_of, leaves, tilt)


def _tilted_gradient(risk_of: Callable[[Any], Any], leaves: list[np.ndarray], tilt: Array) -> Gradient:
    """The gradient of ``risk + Σ tilt·z``, where ``risk_of(leaves)`` is ``((risk, z), df)``."""
    (risk, predictions), pull_back, df = jax.vjp(risk_of, leaves, has_aux=True)
    (by_leaf,) = pull_back((xp.ones_like(risk), tilt.astype(predictions.dtype)))
    return Gradient(risk, df, predictions, by_leaf)

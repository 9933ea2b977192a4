"""The risk as a function of a position in a `Space`, and the slope that a search should follow.

The slope of ALO is taken at a solution that was found beforehand, so no solver is differentiated: by the adjoint
where that applies, and otherwise by JAX. Any other estimator is differentiated whole.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import Array, to_numpy, xp
from .._backend.choice import in_jax
from .._backend.compilation import compiled
from .._backend.precision import LOST_DIGITS, as_floats
from .._cv.estimator import Estimator
from .._data.status import Status, void_unless_ok
from .._inputs.checks import Data
from .._inputs.sizes import is_sparse
from .._model.metric import orientation
from .._risk.blocks import leave_sets_out
from .._risk.jumps import with_expected_jumps
from .._risk.leave_out import leave_out
from .._risk.risk import joined_predictions
from .._risk.rows import Rows
from .._solvers.local_model import LocalModel
from .._solvers.optimum import Solution, Start, examine, solve
from .._solvers.options import GENERAL, Options, is_matrix_free
from .._solvers.prepared import Prepared, prepare
from .._solvers.problem import Problem, pose
from ..penalties._forms import Dense, Diagonal
from .adjoint import Gradient, alo_gradient, risk_of_predictions
from .space import Space
from .template import Template, as_template

_EXACT = Options(exact=True)
"""Randomized leverages have no gradient."""


class Trial(NamedTuple):
    """A position, and its risk signed so that lower is better, which is infinite if it failed."""

    position: np.ndarray
    cost: float
    df: float
    refitted: int = 0


class Evaluation(NamedTuple):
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
    """

    space: Space
    estimator: Template
    outline: Problem

    @property
    def data(self) -> Data:
        return self.estimator.data

    @property
    def has_adjoint(self) -> bool:
        """Whether `alo_gradient` applies."""
        estimator = self.estimator
        by_rows = estimator.abilities.one_step and estimator.groups is None
        quadratic_penalty = isinstance(self.outline.form, Diagonal | Dense)
        independent = self.outline.regular and self.outline.coupling is None
        in_metric = any(place >= len(jax.tree.leaves(estimator.model)) for each in estimator.places for place in each)
        return by_rows and independent and quadratic_penalty and not in_metric

    @property
    def needs_dense_matrix(self) -> bool:
        """Whether X is sparse, which JAX cannot take, and the adjoint does not apply or needs too large a factor."""
        return is_sparse(self.data.X) and (not self.has_adjoint or is_matrix_free(self.outline, GENERAL))

    def at(self, position: np.ndarray, near: Start | None = None, tilt: np.ndarray | None = None) -> Evaluation:
        """The fit may start from a solution that is ``near``.

        With a ``tilt``, which has an entry for each held-out prediction, the slope is that of the risk plus their
        inner product.
        """
        leaves = self.space.leaves(position)
        shared = self.outline.loss.shared_count
        tilt = as_floats(np.zeros(self.data.offset.shape + (1 + shared,) * bool(shared)) if tilt is None else tilt)
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            found, solution = None, near
        elif not self.estimator.abilities.one_step:
            with in_jax():
                found, solution = to_numpy(_whole_gradient(leaves, self.estimator, tilt)), None
        else:
            found, solution = self._of_alo(leaves, near, tilt)
        if found is None:
            return Evaluation(Trial(position, np.inf, np.nan), np.full_like(position, np.nan), near)
        sign = orientation(self.estimator.metric)
        cost, slope = sign * float(found.risk), sign * self.space.gradient(position, found.by_leaf)
        trial = Trial(position, cost if np.isfinite(cost + slope.sum()) else np.inf, float(found.df))
        return Evaluation(trial, slope, solution, found.predictions)

    def predictions(self, position: np.ndarray, near: Start | None) -> np.ndarray:
        """Those of the fit at a position, for all rows. They are NaN if it failed."""
        return np.asarray(_solve(self.estimator.filled(self.space.leaves(position)), near).fitted)

    def with_weights(self, weights: Array) -> "Objective":
        return dataclasses.replace(self, estimator=self.estimator.replace(data=self.data._replace(weights=weights)))

    def _of_alo(self, leaves: list[np.ndarray], near: Start | None, tilt: Array) -> tuple[Gradient | None, Start]:
        estimator = self.estimator.filled(leaves)
        solved = _solve(estimator, near)
        if int(solved.status) != Status.OK:
            return None, solved.start
        found = alo_gradient(estimator, *solved.local, tilt) if self.has_adjoint else None
        if found is None and not is_sparse(self.data.X):
            with in_jax():
                found = to_numpy(_gradient_at(leaves, self.estimator, solved.start, tilt))
        return found, solved.start


def as_objective(space: Space, estimator: Estimator, data: Data) -> Objective:
    template = as_template(estimator, space.origin, space.positions, data.X, data.y)
    model = template.model if estimator.abilities.traceable else estimator.checked(space.origin, data.X, data.y).model
    outline, _ = pose(model, data)
    return Objective(space, template, outline)


class _Solved(NamedTuple):
    """A fit, with its predictions for all rows.

    Attributes
    ----------
    start
        The solution, in terms that depend on no choice of a basis: see `_portable`.
    local
        The problem, and the local model of its solution.
    """

    start: Start
    status: Array
    fitted: Array
    local: tuple[Prepared, LocalModel]


def _solve(estimator: Template, near: Start | None) -> _Solved:
    prepared = prepare(estimator.model, estimator.data, _EXACT)
    solution = solve(prepared.problem, lambda local: local, near and _localized(prepared, near), _EXACT)
    status = prepared.fit(solution, differentiable=False).status
    fitted = void_unless_ok(status, prepared.problem.joined(prepared.problem.predict(solution.theta)))
    return _Solved(_portable(prepared, solution.as_start()), status, fitted, (prepared, solution.reading))


def _portable(prepared: Prepared, start: Start) -> Start:
    """In the coordinates of the wide problem, or with a kernel's coefficient per row.

    The bases of a row space and of a kernel's features change with the hyperparameters, and with the backend.
    """
    theta, features = start.theta, prepared.coordinates.features
    if prepared.space is not None:
        theta = prepared.space.lift(theta)
    if features is not None:
        theta = _with_features_mixed(prepared.given, theta, features.mixing)
    keeps_factor = prepared.space is None and features is None
    return start._replace(theta=theta, factor=start.factor if keeps_factor else None)


def _localized(prepared: Prepared, start: Start) -> Start:
    """The inverse of `_portable`."""
    theta, features = start.theta, prepared.coordinates.features
    if features is not None:
        theta = _with_features_mixed(prepared.given, theta, features.mixing.T * features.values)
    if prepared.space is not None:
        theta = prepared.space.project(theta)
    return start._replace(theta=theta, cold=start.cold | (prepared.space is not None or features is not None))


def _with_features_mixed(problem: Problem, theta: Array, mixing: Array) -> Array:
    each, count = theta.reshape(-1, problem.design.size), len(mixing)
    return xp.hstack([each[:, :count] @ mixing, each[:, count:]]).ravel()


@compiled
def _gradient_at(leaves: list[np.ndarray], template: Template, solution: Start, tilt: Array) -> Gradient:
    """ALO's, by JAX, given the solution."""

    def risk_of(leaves: list[Array]) -> tuple[tuple[Array, Array], Array]:
        estimator = template.filled(leaves)
        prepared, scorer = prepare(estimator.model, estimator.data, _EXACT), estimator.scorer()

        def read(local: LocalModel) -> Rows:
            if estimator.groups is None:
                return leave_out(local, scorer.fraction)
            return leave_sets_out(local, estimator.groups, LOST_DIGITS)

        theta, _, factor, multipliers = _localized(prepared, solution)
        found = examine(prepared.problem, Solution(theta, xp.int32(Status.OK), None, factor, multipliers), read)
        risk = void_unless_ok(found.status, risk_of_predictions(scorer, found.reading.predictions))
        risk = with_expected_jumps(risk, prepared.problem, scorer, found.theta, found.reading)
        return (risk, found.reading.predictions), found.reading.leverage.sum()

    return _tilted_gradient(risk_of, leaves, tilt)


@compiled
def _whole_gradient(leaves: list[np.ndarray], template: Template, tilt: Array) -> Gradient:
    def risk_of(leaves: list[Array]) -> tuple[tuple[Array, Array], Array]:
        risk = template.filled(leaves).risk()
        return (risk.value, joined_predictions(risk)), xp.asarray(np.nan if risk.df is None else risk.df)

    return _tilted_gradient(risk_of, leaves, tilt)


def _tilted_gradient(risk_of: Callable[[Any], Any], leaves: list[np.ndarray], tilt: Array) -> Gradient:
    """``risk_of`` gives the risk with its predictions, and the degrees of freedom."""
    (risk, predictions), pull_back, df = jax.vjp(risk_of, leaves, has_aux=True)
    (by_leaf,) = pull_back((xp.ones_like(risk), tilt.astype(predictions.dtype)))
    return Gradient(risk, df, predictions, by_leaf)

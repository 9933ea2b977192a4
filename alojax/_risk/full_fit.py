"""The plan for a set of refits, and the fit on all rows from which they start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._batch import batches_models, is_traced
from .._blas import serial_blas
from .._curvature.factor import Factor
from .._inputs import Data
from .._metric import is_pooled
from .._model import Model
from .._precision import compiled
from .._sets import Sets
from .._shards import is_spread
from .._solve.lean_smooth import solve_lean
from .._solve.lean_sparse import LeanSparse
from .._solve.margin import Margins, has_margin
from .._solve.optimum import Optimum, Solution, Start, from_scratch, solve
from .._solve.posed import Posed, prepare
from .._solve.stops import is_worth_coarsening, tolerated_error
from .._status import Status
from ..penalties._base import Sparse
from .blocks import leave_sets_out
from .check import is_exact
from .coupling import Detail
from .leave_out import Rows, from_margin, from_stops, leave_out
from .local import localize
from .refit import Refits
from .scoring import Scorer

_FEW_FOLDS = 32
"""Up to this many folds, the pair term comes from each fold's own Hessian. With more, the full fit's is as good."""


class Plan(NamedTuple):
    """What to compute. Without ``folds``, single rows or the groups leave one at a time.

    Data is ``tall`` if it is large, and has so many rows per column that a fold only scales the Hessian. It is taken
    to be so if the predictions are ``vector``s, too.
    """

    metric: Any
    frequency: bool
    groups: Sets | None
    sets: Sets
    folds: bool
    detail: Detail
    tall: bool = False
    vector: bool = False

    @property
    def reads_folds(self) -> bool:
        """Whether the standard error needs each fold's Hessian."""
        pooled = is_pooled(self.metric)
        return bool(self.detail) and self.folds and not pooled and (self.pairs_folds or not self.sets.complete)

    @property
    def few_folds(self) -> bool:
        return self.folds and self.groups is None and 1 < self.sets.count <= _FEW_FOLDS

    @property
    def pairs_folds(self) -> bool:
        return self.few_folds and not self.vector and not (self.tall and self.sets.count >= 5)


class FullFit(NamedTuple):
    """The fit on all rows. Its reading has the Newton step's predictions, or NaN where they would be of no use."""

    posed: Posed
    solution: Solution[Rows]
    scorer: Scorer

    def refits(self, sets: Sets) -> Refits:
        theta, root, _, duals = self.solution.as_start()
        return Refits(self.posed.problem, theta, root, sets, self.scorer.fraction, duals)


def fit_lean(model: Model, data: Data, plan: Plan) -> FullFit | None:
    """From the host, by a search's quick solvers, where the fit on all rows would be much of the work."""
    prepared = _prepare_lean(model, data, plan)
    if prepared is None or is_traced(prepared):
        return None
    (posed, scorer, start), factor = prepared, None
    with serial_blas(min(posed.problem.design.shape)), np.errstate(all="ignore"):
        if has_margin(posed.problem):
            if (margin := Margins(posed.problem).solve(float(posed.problem.strength))) is None:
                return None
            theta, rows, duals = from_margin(margin, np.asarray(scorer.fraction))
            return FullFit(posed, Solution(theta, None, jnp.int32(Status.OK), rows, duals), scorer)
        if start.root is None:
            stops = LeanSparse(posed.problem).solve(float(posed.problem.strength), np.asarray(start.theta))
        else:
            posed = posed._replace(given=posed.given.replace(coarse=posed.given.design.astype(np.float32)))
            stops, end = _solve_lean(posed.problem.replace(lean=True), start)
            assert end.root is not None
            factor = Factor(end.root, jnp.zeros(()), jnp.array(True))
        if stops is None:
            return None
        rows, trusted = from_stops(jax.device_get(stops), np.asarray(scorer.fraction))
    theta, rows = jax.tree.map(lambda array: np.asarray(array, data.y.dtype)[0], (stops.theta, rows))
    return FullFit(posed, Solution(theta, factor, jnp.int32(Status.OK), rows), scorer) if trusted[0] else None


_solve_lean = compiled(solve_lean)


@compiled
def _prepare_lean(model: Model, data: Data, plan: Plan) -> tuple[Posed, Scorer, Start] | None:
    posed, scorer = _prepare(model, data, plan)
    problem = posed.problem
    if is_spread(data.X) or plan.groups is not None:
        return None
    if has_margin(problem):
        return posed, scorer, from_scratch(problem)
    if batches_models() or posed.space is not None or not problem.regular:
        return None
    coarsens = plan.folds and not problem.quadratic and is_worth_coarsening(*problem.design.shape)
    return (posed, scorer, from_scratch(problem)) if coarsens or isinstance(problem.form, Sparse) else None


def _prepare(model: Model, data: Data, plan: Plan) -> tuple[Posed, Scorer]:
    posed = prepare(model, data)
    loss = posed.problem.loss
    return posed, Scorer(plan.metric, loss, data.y, data.weights, plan.frequency, plan.groups, plan.sets)


@compiled
def fit_all(model: Model, data: Data, plan: Plan) -> FullFit:
    (posed, scorer), sets = _prepare(model, data, plan), plan.sets
    problem = posed.problem

    def read(optimum: Optimum) -> Rows:
        local = localize(optimum)
        if sets.single:
            return leave_out(optimum, local, scorer.fraction)
        if not plan.folds or (is_exact(problem) and sets.plain and not plan.reads_folds):
            return leave_sets_out(optimum, local, sets, tolerated_error())
        return Rows(local.z, jnp.full_like(local.z, jnp.nan), jnp.zeros(len(local.z)))

    return FullFit(posed, solve(problem, read), scorer)

"""Held-out fits of a standardized model, whose columns are scaled by the rows that remain.

ALO and the batched refits keep the scales of all rows. That is optimistic for a row that holds much of a column's
variance: it has shrunk the very column in which it is extreme, as no new row can. Such rows are refitted by the repair
loop, each at its own scales.
"""

from typing import Any

import numpy as np

from ..._backend.arrays import Array, median_where, overwrite, xp
from ..._backend.control import if_needed, opaque
from ..._backend.tree import Tree, memoized
from ..._data.status import Status
from ..._data.stored import replaced
from ..._inputs.checks import Data, Inputs
from ..._inputs.sets import Sets, single_rows
from ..._inputs.sizes import is_sparse
from ..._model.model import Model, loss_of
from ..._solvers.batched.own_scales import can_be_rescaled
from ..._solvers.optimum import Start
from ..._solvers.problem import Coordinates, Problem, pose
from ..._solvers.smooth.hessian_free import by_cost
from ..._solvers.standardization import scales_of
from ...penalties._forms import Nonsmooth
from ..error import by_refitter, measured, refitting_for
from ..results.diagnostics import TOLERATED_ERROR
from ..results.risk import Risk, joined_predictions
from ..scoring import Scorer
from .leaks import gains_of, leaked_changes
from .refit import Refits, Unscaled
from .refit_order import RefitOrder
from .refitter import Refitter
from .remainder import queue_of
from .repair import OrderedLoop

_BATCH, _SPARSE_BATCH = 8, 32
"""Sets in the first batch. Under a penalty with kinks most refits change little, and a few change much."""
_MOST_TO_MEASURE = 32


class Leak(Tree):
    """How the scales of all rows depend on each set. It holds at every strength.

    Attributes
    ----------
    model, data, scale
        The standardized model, its data as they were given, and the columns' scales.
    gains
        As from `gains_of`.
    """

    model: Model
    data: Data
    scale: Array
    gains: Any

    @classmethod
    def of(cls, model: Model, data: Data, sets: Sets, fraction: Array) -> "Leak":
        scale = scales_of(data)
        return cls(model, data, scale, gains_of(data.X, data.weights, sets, fraction, scale))

    @property
    def is_material(self) -> bool:
        """Whether any set may count. Under a transformation the gains are dense, and that is not known."""
        return not is_sparse(self.gains) or bool(self.gains.count_nonzero())

    @memoized
    def posed(self) -> tuple[Problem, Coordinates]:
        problem, coordinates = pose(self.model, self.data)
        return by_cost(problem, self.model, self.data), coordinates

    def order(self, scorer: Scorer, sets: Sets, coef: Array, predictions: Array) -> RefitOrder:
        problem, before = self.posed()[0], scorer.values(predictions)
        changes, exposures = map(
            sets.sum, leaked_changes(problem, scorer, self.gains, (coef.T * self.scale).T, predictions)
        )
        queue = queue_of(xp.zeros(sets.count, bool), changes)
        rare = isinstance(problem.form, Nonsmooth)
        order = RefitOrder.of(problem, [scorer], sets, queue, [before], exposures[None])
        return order._replace(first_batch=_SPARSE_BATCH if rare else _BATCH, rare=rare)

    def refits(self, unscaled: Unscaled, sets: Sets, fraction: Array, predictions: Array) -> Refits:
        """At the strength of the ``unscaled`` model. Its median held-out prediction stands in for its intercept."""
        (problem, coordinates), penalty = self.posed(), unscaled.model.penalty
        problem = problem if penalty is None else problem.replace(strength=xp.asarray(penalty.strength))
        theta = xp.zeros(problem.coordinates)
        if can_be_rescaled(problem):
            theta = overwrite(theta, slice(len(self.scale)), xp.nan_to_num(unscaled.coef) * self.scale)
            rest = problem.linear(predictions) - problem.predict(theta)
            level = median_where(xp.isfinite(rest) & (problem.weights > 0), rest, 0)
            theta = overwrite(theta, slice(len(self.scale), None), level)
        unscaled = unscaled._replace(coordinates=coordinates)
        return Refits(problem, Start(theta, xp.array(True)), sets, fraction, unscaled)


class Rescaling(OrderedLoop):
    """The loop that corrects held-out predictions for the scales. ``coef`` is that of the fit on all rows."""

    def __init__(
        self,
        model: Model,
        data: Data,
        scorer: Scorer,
        sets: Sets,
        coef: Array,
        predictions: Array,
        leak: Leak | None = None,
    ) -> None:
        leak = leak or Leak.of(model, data, sets, scorer.fraction)
        refitter = Refitter(leak.refits(Unscaled(model, data, coef), sets, scorer.fraction, predictions), predictions)
        super().__init__(refitter, [scorer], leak.order(scorer, sets, coef, predictions))
        self.predictions = refitter.predictions

    def measure(self) -> float:
        """The relative error from using the scales of all rows, from just enough refits to decide `reliable`."""
        refitting = by_refitter(self.refitter, self._order)
        return float(measured(self._order, self._scorers[0], self._sets, self.predictions, refitting, _MOST_TO_MEASURE))


def with_rescaling_error(risk: Risk, inputs: Inputs, frequency: bool, groups: Sets | None) -> Risk:
    """A standardized model's ALO risk, with an error that includes what its refits' own scales would change."""
    if not risk.fit:
        return risk
    (model, data, metric), sets = inputs, groups or single_rows(len(inputs.data.y))
    scorer = Scorer(metric, loss_of(model), data.y, data.weights, frequency, groups)
    given = (Unscaled(model, data, risk.fit.coef), scorer, sets, joined_predictions(risk))
    added = if_needed(risk.status == Status.OK, lambda: opaque(_error_of_scales, *given), lambda: np.zeros(()))
    diagnostics = risk._diagnostics._replace(error=risk._diagnostics.error + added)
    reliable = risk.reliable & (diagnostics.error < TOLERATED_ERROR)
    return replaced(risk, _diagnostics=diagnostics, reliable=reliable)


def _error_of_scales(unscaled: Unscaled, scorer: Scorer, sets: Sets, predictions: Array) -> Array:
    leak = Leak.of(unscaled.model, unscaled.data, sets, scorer.fraction)
    if not leak.is_material:
        return np.zeros(())
    refits = leak.refits(unscaled, sets, scorer.fraction, predictions)
    order = leak.order(scorer, sets, unscaled.coef, predictions)
    refitting = refitting_for(refits, order, predictions)
    return measured(order, scorer, sets, predictions, refitting, _MOST_TO_MEASURE)

"""Held-out fits of a standardized model, whose columns are scaled by the rows that remain.

ALO and the batched refits keep the scales of all rows. That is optimistic for a row that holds much of a column's
variance: it has shrunk the very column in which it is extreme, as no new row can. Such rows are refitted by the repair
loop, each at its own scales.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend.arrays import Array, median_where, overwrite, xp
from .._backend.choice import on_host
from .._backend.control import opaque
from .._backend.tree import Tree, memoized
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Data, Inputs
from .._inputs.sets import Sets, single_rows
from .._model.model import Model, loss_of
from .._solvers.batched.own_scales import can_be_rescaled
from .._solvers.optimum import Start
from .._solvers.problem import Coordinates, Problem, pose
from .._solvers.smooth.hessian_free import by_cost
from .._solvers.standardization import scales_of
from ..penalties._forms import Nonsmooth
from .diagnostics import TOLERATED_ERROR
from .error import measured, measured_in_trace
from .leaks import gains_of, leaked_changes
from .refit import Refits, Unscaled, refit_one
from .refit_order import RefitOrder
from .refitter import Refitter
from .remainder import queue_of
from .repair import OrderedLoop
from .risk import Risk, joined_predictions
from .scoring import Scorer

_BATCH, _SPARSE_BATCH = 8, 32
"""Sets in the first batch. Under a penalty with kinks most refits change little, and a few change much."""
_MOST_TO_MEASURE = 32
_AT_ONCE = 6e5
"""All the sets that count are refitted in one batch if X has at most so many entries, summed over them."""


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
        """Outside a transformation, whether any set counts."""
        return bool(self.gains.count_nonzero())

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
    """The loop that corrects held-out predictions for the scales. ``coef`` is that of the fit on all rows.

    It can also stand in for its `Refitter`, whose ``predictions``, ``statuses``, ``keep`` and ``refit`` it exposes.
    """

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
        self.predictions, self.statuses, self.refit = refitter.predictions, refitter.statuses, refitter.refit

    @property
    def keep(self) -> Callable[[np.ndarray, Array], None] | None:
        return self.refitter.keep

    @keep.setter
    def keep(self, keep: Callable[[np.ndarray, Array], None] | None) -> None:
        self.refitter.keep = keep

    def measure(self) -> float:
        """The relative error from using the scales of all rows, from just enough refits to decide `reliable`."""
        return measured(self, _MOST_TO_MEASURE)

    def _next_count(self) -> int:
        """On a small problem, a batch costs about the same whatever its size."""
        is_small = self._problem.design.entries * self.queue.length <= _AT_ONCE
        return int(self.queue.length) if is_small and self.refitter.has_shortcut else super()._next_count()


def with_rescaling_error(risk: Risk, inputs: Inputs, frequency: bool, groups: Sets | None) -> Risk:
    """A standardized model's ALO risk, with an error that includes what its refits' own scales would change."""
    if not risk.fit or (on_host() and risk.status):
        return risk
    added = _error_of_scales(inputs, frequency, groups, risk.fit.coef, joined_predictions(risk))
    diagnostics = risk._diagnostics._replace(error=risk._diagnostics.error + added)
    reliable = risk.reliable & (diagnostics.error < TOLERATED_ERROR)
    return replaced(risk, _diagnostics=diagnostics, reliable=reliable)


def _error_of_scales(inputs: Inputs, frequency: bool, groups: Sets | None, coef: Array, predictions: Array) -> Array:
    (model, data, metric), sets = inputs, groups or single_rows(len(inputs.data.y))
    scorer = Scorer(metric, loss_of(model), data.y, data.weights, frequency, groups)
    if not on_host():
        return opaque(_measured_in_trace, Unscaled(model, data, coef), scorer, sets, predictions)
    if not (leak := Leak.of(model, data, sets, scorer.fraction)).is_material:
        return np.zeros(())
    return np.array(Rescaling(model, data, scorer, sets, coef, predictions, leak).measure())


def _measured_in_trace(unscaled: Unscaled, scorer: Scorer, sets: Sets, predictions: Array) -> Array:
    leak = Leak.of(unscaled.model, unscaled.data, sets, scorer.fraction)
    refits = leak.refits(unscaled, sets, scorer.fraction, predictions)

    def refit(indices: Array) -> tuple[Array, Array]:
        found = refit_one(refits, indices[0])
        return found.z[None], 1.0 * (found.status != Status.OK)[None]

    order = leak.order(scorer, sets, unscaled.coef, predictions)
    return measured_in_trace(order, scorer, sets, predictions, refit, 1, _MOST_TO_MEASURE)

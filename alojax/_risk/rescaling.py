"""Held-out fits of a standardized model, whose columns are scaled by the rows that remain.

ALO and the batched refits keep the scales of all rows. That is optimistic for a row that holds much of a column's
variance: it has shrunk the very column in which it is extreme, as no new row can. Such rows are refitted by the repair
loop, each at its own scales.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from .._backend.arrays import Array, median_where, ratio, xp
from .._backend.choice import on_host
from .._backend.compilation import compiled
from .._backend.control import opaque
from .._backend.sharding import is_sharded
from .._backend.tree import Tree, remembered
from .._data.status import Status
from .._data.stored import replaced
from .._inputs.checks import Data, Inputs
from .._inputs.sets import Sets, single_rows
from .._inputs.sizes import is_sparse
from .._model.model import Model, loss_of
from .._solvers.optimum import Start
from .._solvers.problem import Problem, pose
from .._solvers.standardization import standardized
from ..penalties._forms import Nonsmooth
from .diagnostics import TOLERATED_ERROR
from .error import measured, measured_in_trace
from .priority import error_scale
from .refit import Refits, Unscaled, refit_one
from .refitter import Refitter
from .remainder import queue_of
from .repair import RankedLoop, Ranking
from .risk import Risk, joined_predictions
from .scoring import Scorer

_MATERIAL, _LEAST = 0.8, 1 / 50
"""A set counts if it leaves a share v of a column's variance below the first. `_growth` floors v at the second."""
_CONSTANT = 1e-9
"""With less than this share, the column is constant without the set, and has no coefficient at any scale."""
_BATCH, _SPARSE_BATCH = 8, 32
"""Sets in the first batch. Under a penalty with kinks most refits change little, and a few change much."""
_MOST_TO_MEASURE = 32


class Leak(Tree):
    """How the scales of all rows depend on each set. It holds at every strength.

    Attributes
    ----------
    model, data, scale
        The plain model on the scaled columns, and what those were divided by.
    gains
        With X's shape, and sparse unless traced: each centred entry times the `_growth` of its set in its column.
    """

    model: Model
    data: Data
    scale: Array
    gains: Any

    @classmethod
    def of(cls, model: Model, data: Data, sets: Sets, fraction: Array) -> "Leak":
        plain, scaled, scale = standardized(model, data, data.weights)
        shares = data.weights / data.weights.sum()
        leaving = shares * (fraction if sets.single else 1)
        gains = (_sparse_gains if on_host() else _dense_gains)(scaled.X, shares, leaving, sets)
        return cls(plain, scaled, scale, gains)

    @property
    def is_material(self) -> bool:
        """Outside a transformation, whether any set counts."""
        return bool(self.gains.count_nonzero())

    @remembered
    def problem(self) -> Problem:
        return pose(self.model, self.data)[0]

    def ranking(self, scorer: Scorer, sets: Sets, coef: Array, predictions: Array) -> Ranking:
        """By the change in a set's metric if its predictions move by their `_shifts`, either way.

        That change is the exposure, up to the `error_scale` for each row.
        """
        problem, before = self.problem(), scorer.values(predictions)
        _, g, d = problem.terms(problem.linear(xp.nan_to_num(predictions)))
        gradient = problem.transposed_times(g).reshape(-1, problem.design.size)[:, : len(self.scale)].T
        noise = ratio(xp.sqrt(xp.sum(g**2)), xp.sum(xp.abs(problem.diagonals(d))))
        shifts = problem.padded(_shifts(self.gains, (coef.T * self.scale).T, gradient, noise))
        ends = scorer.terms(xp.stack([predictions + shifts, predictions - shifts]), slopes=False, stacked=True)[0]
        changes = xp.nan_to_num(xp.abs(ends - before).max(axis=0), nan=np.inf)
        exposures = sets.sum(xp.minimum(changes, error_scale(problem, scorer, before)))
        queue = queue_of(xp.zeros(sets.count, bool), sets.sum(changes))
        rare = isinstance(problem.form, Nonsmooth)
        batch = _SPARSE_BATCH if rare else _BATCH
        return Ranking.of(problem, [scorer], sets, queue, [before], exposures[None], batch)._replace(rare=rare)

    def refits(self, unscaled: Unscaled, sets: Sets, fraction: Array) -> Refits:
        start = Start(xp.zeros(self.problem().coordinates), xp.array(True))
        return Refits(self.problem(), start, sets, fraction, unscaled)


class Rescaling(RankedLoop):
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
        refitter = Refitter(leak.refits(Unscaled(model, data, coef), sets, scorer.fraction), predictions)
        super().__init__(refitter, leak.ranking(scorer, sets, coef, predictions))
        self.predictions, self.statuses, self.refit = refitter.predictions, refitter.statuses, refitter.refit

    @property
    def keep(self) -> Callable[[np.ndarray, Array], None] | None:
        return self.refitter.keep

    @keep.setter
    def keep(self, keep: Callable[[np.ndarray, Array], None] | None) -> None:
        self.refitter.keep = keep

    def measure(self) -> float:
        """How far the predictions were off, from as few refits as decide whether that is material."""
        return measured(self, _MOST_TO_MEASURE)


def with_rescaling_error(risk: Risk, inputs: Inputs, frequency: bool, groups: Sets | None) -> tuple[Risk, Array]:
    """An ALO risk whose error includes what the scales of a standardized model would change, and that part."""
    if not inputs.model.standardize or not risk.fit or (on_host() and (risk.status or is_sharded(inputs.data.X))):
        return risk, xp.zeros(())
    added = _error_of_scales(inputs, frequency, groups, risk.fit.coef, joined_predictions(risk))
    diagnostics = risk._diagnostics._replace(error=risk._diagnostics.error + added)
    reliable = risk.reliable & (diagnostics.error < TOLERATED_ERROR)
    return replaced(risk, _diagnostics=diagnostics, reliable=reliable), added


@compiled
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
    refits = leak.refits(unscaled, sets, scorer.fraction)

    def refit(indices: Array) -> tuple[Array, Array]:
        found = refit_one(refits, indices[0])
        return found.z[None], 1.0 * (found.status != Status.OK)[None]

    return measured_in_trace(
        leak.ranking(scorer, sets, unscaled.coef, predictions), predictions, refit, 1, _MOST_TO_MEASURE
    )


def _growth(squares: Array, sums: Array, remaining: Array) -> Array:
    """By what share of itself a coefficient may grow without a set, which leaves a variance v of its column's 1.

    It grows by the factor 1/v if the penalty alone sets it, and by 1/√v if it keeps its standardized size. The set
    holds these weighted ``squares`` and ``sums`` of the centred column, and leaves this share of the weight.
    """
    variance = (1 - squares) / remaining - (sums / remaining) ** 2
    factor = xp.maximum(1 / xp.maximum(variance, _LEAST), xp.maximum(variance, _CONSTANT) ** -0.5)
    return xp.where((variance > _CONSTANT) & (variance < _MATERIAL), factor - 1, 0)


def _dense_gains(X: Array, shares: Array, leaving: Array, sets: Sets) -> Array:
    centred = X - shares @ X
    squares, sums = (sets.sum_absent(leaving[:, None] * each) for each in (centred**2, centred))
    return sets.to_rows(_growth(squares, sums, 1 - sets.sum_absent(leaving)[:, None])) * centred


def _sparse_gains(X: Any, shares: Array, leaving: Array, sets: Sets) -> Any:
    """Of a sparse X, only the stored entries are looked at."""
    if is_sparse(X):
        X = scipy.sparse.csr_array(X)
        centred = scipy.sparse.csr_array((X.data - (shares @ X)[X.indices], X.indices, X.indptr), X.shape)
    else:
        centred = X - shares @ X
    by_set = _membership(sets) * leaving
    remaining, squares = 1 - by_set.sum(axis=1), by_set @ (centred * centred)
    # Cauchy's inequality bounds what the move of the mean takes off the variance.
    index, columns = (squares * (1 / remaining / (1 - _MATERIAL * remaining))[:, None] > 1).nonzero()
    if not len(index):
        return scipy.sparse.csr_array(X.shape)
    growth = _growth(squares[index, columns], (by_set @ centred)[index, columns], remaining[index])
    growth = scipy.sparse.csr_array((growth, (index, columns)), (sets.count, X.shape[1]))
    return scipy.sparse.csr_array(growth[np.asarray(sets.labels)] * centred)


def _membership(sets: Sets) -> Any:
    """Sparse, (sets, rows). Which rows leave with each set."""
    rows = len(sets.labels)
    buckets = [np.asarray(bucket) for bucket in sets.members] or [np.arange(rows)[:, None]]
    listed = np.concatenate([bucket.ravel() for bucket in buckets])
    starts = np.cumsum([0, *(bucket.shape[1] for bucket in buckets for _ in bucket)])
    return scipy.sparse.csr_array((np.ones(len(listed)), listed, starts), (sets.count, rows + 1))[:, :rows]


def _shifts(gains: Any, coef: Array, gradient: Array, noise: Array) -> Array:
    """How far each prediction may move. ``noise`` is about the standard error of a coefficient.

    Any inactive column may enter once it is scaled anew. It counts as a typical active one, or else as the noise.
    """
    each = coef.reshape(len(coef), -1)
    each = xp.where(each != 0, each, -xp.sign(gradient) * median_where(each != 0, xp.abs(each), noise))
    # Columns are not let to cancel, but outputs keep their signs: a softmax ignores what is common to all.
    return xp.copysign(abs(gains) @ xp.abs(each), gains @ each).reshape(-1, *coef.shape[1:])

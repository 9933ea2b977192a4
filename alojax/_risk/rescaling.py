"""Held-out fits of a standardized model, whose columns are scaled by the rows that remain.

ALO and the batched refits keep the scales of all rows. That is optimistic for a row that holds much of a column's
variance: it has helped to tame the very column in which it is extreme, as no new row can. Such rows are refitted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from .._backend.arrays import Array, stop_gradient, xp
from .._backend.choice import backend_for, is_traced, running_on
from .._backend.precision import in_float64
from .._backend.sharding import is_sharded
from .._data.stored import replaced
from .._inputs.checks import Data, Inputs
from .._inputs.sets import Sets, single_rows, training_weights
from .._inputs.sizes import is_sparse
from .._model.model import Model, loss_of
from .._solvers.optimum import Read, from_scratch
from .._solvers.prepared import prepare
from .._solvers.problem import pose
from .._solvers.specialized import specialized_for
from .._solvers.standardization import standardized
from .diagnostics import TOLERATED_ERROR
from .priority import error_scale
from .refit import Refit, Refits, refit_one
from .remainder import Queue, remaining_change
from .risk import Risk, joined_predictions
from .scoring import Scorer

_MATERIAL, _LEAST = 0.8, 1 / 50
"""A set counts if it leaves less than this share of a column's variance. A share is taken to be at least the second."""
_CONSTANT = 1e-9
"""With less than this share, the column is constant without the set, and has no coefficient at any scale."""
_BATCH, _MOST_TO_MEASURE, _ACCURACY = 8, 32, 0.02


def refit_at_own_scales(
    model: Model, data: Data, sets: Sets, fraction: Array, coef: Array, index: Array, read: Read[Any] = None
) -> Refit:
    """The fit without a set. ``coef`` is that of the fit on all rows, from which it may start.

    The result's ``theta`` has a row for each output: its coefficients in the units of X, and then its intercept.
    """
    model, data, scale = standardized(model, data, training_weights(sets, data.weights, fraction, index))
    prepared = prepare(model, data)
    problem = prepared.problem
    start = from_scratch(problem)
    if problem.regular and prepared.space is None:
        theta = xp.concatenate([stop_gradient(xp.nan_to_num(coef) * scale), start.theta[len(coef) :]])
        start = start._replace(theta=theta, cold=xp.array(False))
    found = refit_one(Refits(problem, start, sets, fraction), index, read, specialized_for(problem))
    theta = found.theta if prepared.space is None else prepared.space.lift(found.theta)
    coef, intercept = prepared.coordinates.coefficients(theta.reshape(-1, prepared.given.design.size))
    return found._replace(theta=xp.column_stack([coef / scale, intercept]))


class Rescaling:
    """On the host: corrects held-out predictions for the scales, a batch of sets at a time, as `Repair` does for ALO.

    Attributes
    ----------
    predictions, done, statuses, keep
        As in `Refitter`.
    change, error
        As in `Repair`.
    """

    def __init__(self, model: Model, data: Data, scorer: Scorer, sets: Sets, coef: Array, predictions: Array) -> None:
        self._arguments, self._scorer, self._sets = (model, data, sets, scorer.fraction, coef), scorer, sets
        self.predictions, self.change, self.error = np.array(predictions), 0.0, 0.0
        self.done, self.statuses = np.zeros(sets.count, bool), np.zeros(sets.count, np.int32)
        self.keep: Callable[[np.ndarray, Array], None] | None = None
        self._before, self._order = scorer.values(predictions), np.zeros(0, int)

        plain, scaled, scale = standardized(model, data, data.weights)
        gains = _gains(scaled.X, data.weights, scorer.fraction, sets)
        if gains.nnz:
            problem = pose(plain, scaled)[0]
            self._scale = float(error_scale(problem, scorer, self._before))
            gradient = problem.transposed_times(problem.slopes(problem.linear(np.nan_to_num(predictions))))
            shifts = _shifts(gains, (coef.T * scale).T, gradient.reshape(-1, problem.design.size)[:, : len(scale)].T)
            ends = predictions + np.multiply.outer([1, -1], problem.padded(shifts))
            changes = np.abs(scorer.terms(ends, slopes=False, stacked=True)[0] - self._before).max(axis=0)
            self._exposures = np.asarray(sets.sum(np.minimum(np.nan_to_num(changes, nan=np.inf), self._scale)))
            self._order = np.argsort(-self._exposures, kind="stable")[: np.count_nonzero(self._exposures)]
            self.error = float(self._exposures.sum() / self._scale)

    def refit(self, indices: np.ndarray) -> None:
        for index in indices:
            found, own = refit_at_own_scales(*self._arguments, np.array(index)), self._sets.labels == index
            self.predictions[own], self.statuses[index], self.done[index] = found.z[own], found.status, True
            if self.keep:
                self.keep(index[None], found.theta[None])

    def measure(self) -> float:
        """How far the predictions were off, from as few refits as will decide whether that is material."""
        self.until(_ACCURACY, _MOST_TO_MEASURE)
        return float(abs(self.change) + self.error)

    def until(self, tolerance: float, most: float = np.inf) -> None:
        """Refit until the ``error`` is within a tolerance, so many sets are done, or one fails."""
        while self.error > tolerance and (done := int(self.done.sum())) < most and not self.statuses.any():
            self.refit(self._order[done : done + max(_BATCH, done // 2)])
            changes = np.asarray(self._sets.sum(self._scorer.values(self.predictions) - self._before))
            order, queue = self._order, Queue(self._order, np.array(0), np.array(len(self._order)))
            left = remaining_change(changes[order], self._exposures[order], queue, self.done.sum(), _BATCH)
            self.change, self.error = np.nan_to_num(np.array([changes.sum(), left]) / self._scale, nan=np.inf)


def with_rescaling_error(risk: Risk, inputs: Inputs, frequency: bool, groups: Sets | None) -> tuple[Risk, float]:
    """A concrete ALO risk whose error includes what the scales of a standardized model would change, and that part."""
    if not inputs.model.standardize or is_traced(risk) or is_sharded(inputs.data.X) or risk.status or not risk.fit:
        return risk, 0.0
    with running_on(backend_for(needs_host=True)):
        (model, data, metric), groups, coef, found = in_float64((inputs, groups, risk.fit.coef, risk))
        predictions = joined_predictions(found)
        scorer = Scorer(metric, loss_of(model), data.y, data.weights, frequency, groups)
        rescaling = Rescaling(model, data, scorer, groups or single_rows(len(data.y)), coef, predictions)
        added = rescaling.measure()
    diagnostics = risk._diagnostics._replace(error=risk._diagnostics.error + added)
    return replaced(
        risk, _diagnostics=diagnostics, reliable=risk.reliable & (diagnostics.error < TOLERATED_ERROR)
    ), added


def _gains(X: Any, weights: Array, fraction: Array, sets: Sets) -> Any:
    """Sparse, with X's shape: each centred entry times the factor by which its set's going could grow its coefficient.

    That is the growth if the penalty alone set the coefficient. Of a sparse X, only the stored entries are looked at.
    """
    shares = weights / weights.sum()
    if is_sparse(X):
        X = scipy.sparse.csr_array(X)
        centred = scipy.sparse.csr_array((X.data - (shares @ X)[X.indices], X.indices, X.indptr), X.shape)
    else:
        centred = X - shares @ X
    leaving = _membership(sets) * (shares * (fraction if sets.single else 1))
    remaining, squares = 1 - leaving.sum(axis=1), leaving @ (centred * centred)
    # Cauchy's inequality bounds what the move of the mean takes off the variance.
    index, columns = (squares * (1 / remaining / (1 - _MATERIAL * remaining))[:, None] > 1).nonzero()
    if not len(index):
        return scipy.sparse.csr_array(X.shape)
    moved = (leaving @ centred)[index, columns] / remaining[index]
    kept = (1 - squares[index, columns]) / remaining[index] - moved**2
    growth = np.where((kept > _CONSTANT) & (kept < _MATERIAL), 1 / np.maximum(kept, _LEAST) - 1, 0)
    by_set = scipy.sparse.csr_array((growth, (index, columns)), (sets.count, X.shape[1]))
    return scipy.sparse.csr_array(by_set[np.asarray(sets.labels)] * centred)


def _membership(sets: Sets) -> Any:
    """Sparse, (sets, rows). Which rows leave with each set."""
    rows = len(sets.labels)
    buckets = [np.asarray(bucket) for bucket in sets.members] or [np.arange(rows)[:, None]]
    listed = np.concatenate([bucket.ravel() for bucket in buckets])
    starts = np.cumsum([0, *(bucket.shape[1] for bucket in buckets for _ in bucket)])
    return scipy.sparse.csr_array((np.ones(len(listed)), listed, starts), (sets.count, rows + 1))[:, :rows]


def _shifts(gains: Any, coef: Array, gradient: Array) -> np.ndarray:
    """How far each row may be thrown. A column that is inactive, but not far from entering, counts as a typical one."""
    each, active = coef.reshape(len(coef), -1), coef[coef != 0]
    nearness = gradient / (np.abs(gradient).max() or 1)
    each = np.where(each != 0, each, -np.median(np.abs(active) if active.size else 0) * nearness * np.abs(nearness))
    # Columns are not let to cancel, but outputs keep their signs: a softmax ignores what is common to all.
    return np.copysign(abs(gains) @ np.abs(each), gains @ each).reshape(-1, *coef.shape[1:])

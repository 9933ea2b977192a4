"""The *base procedure* that `learning_curve` and `monotonize` train on subsets of the rows.

A *bag* is an ensemble of its fits, the *members*. Each member has an *order*, a random permutation of the training
rows, and its subset of size k is the first k rows of that. So a member's subsets are nested.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, segment_sum, to_backend, xp
from .._backend.compilation import compiled
from .._backend.memory import batch_size_for_fits
from .._data.status import Status
from .._data.types import MatrixLike
from .._inputs.checks import Data
from .._inputs.sets import Sets
from .._inputs.splits import Split
from .._model.builtin_metric import Metric
from .._model.metric import BoundMetric, orientation, score_each
from .._solvers.fit import Fit
from .sizes import at_rounded

Predict = Callable[[MatrixLike], Array]


class Member(NamedTuple):
    """One trained member of a bag. It predicts ``linear.predict(X) + other(X)``, where either part may be None.

    ``summary`` holds the coefficients of ``other``, if that is a linear scikit-learn estimator.
    """

    linear: Fit | None = None
    other: Predict | None = None
    summary: Fit | None = None


class Base(abc.ABC):
    """A base procedure with its data. An ``order`` is an array of row numbers, as long as the largest size.

    Attributes
    ----------
    metric
        The user's, or the loss's own.
    classes
        The labels, if predictions are labels. A bag then votes, where it would otherwise average.
    outputs
        The number of classes, if a prediction has an entry for each.
    clusters
        The groups of rows that are trained on together or not at all, if any.
    metric_name
        For printing the results.
    """

    outputs: int | None = None
    clusters: Split | None = None
    metric_name: Metric | str | None = None

    def __init__(self, data: Data, metric: BoundMetric, classes: Array | None = None) -> None:
        self.data, self.metric, self.classes = data, metric, classes

    @property
    def groups(self) -> Sets | None:
        return self.clusters and self.clusters.sets

    @abc.abstractmethod
    def predictions(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        """(members, sizes, rows), and NaN where a fit failed. ``sizes`` are distinct and ascending."""

    def on_subsets(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        """`predictions` for orders of all training rows. With groups, each member's sizes are `rounded`."""
        if self.groups is None:
            return self.predictions(orders[:, : sizes[-1]], sizes, rows)

        def of_member(order: Array) -> Array:
            return at_rounded(self.groups, order, sizes, lambda own: self.predictions(order[None], own, rows)[0])

        return xp.stack([of_member(order) for order in orders])

    def members_at_once(self, members: int, sizes: int) -> int:
        """How many of a bag's members to train side by side, each at so many sizes."""
        return batch_size_for_fits(members * sizes, *self.data.X.shape) // sizes or 1

    @abc.abstractmethod
    def member(self, order: Array, size: int) -> Member:
        """The procedure trained at one size."""

    @abc.abstractmethod
    def why_no_residuals(self) -> str | None:
        """Why the residual y − prediction is meaningless for this procedure, or None if it has a meaning."""

    def constant(self, pool: Array) -> Array:
        """The null predictor: the constant with the best risk on the rows ``pool``, among a few candidates."""
        y, weights = self.data.y[pool], self.data.weights[pool]
        if self.outputs is not None:
            shares = segment_sum(weights, y.astype(int), self.outputs) / weights.sum()
            return self.metric.link.of_mean(shares[None])[0]
        candidates = _usual_constants(y, weights) if self.classes is None else xp.asarray(self.classes)
        constants = np.broadcast_to(np.asarray(candidates)[:, None], (len(candidates), len(y)))
        costs = orientation(self.metric) * np.asarray(score_each(self.metric, y, constants, weights))
        return candidates[np.argmin(np.where(np.isfinite(costs + constants[:, 0]), costs, np.inf))]

    def null(self, level: Array, order: Array) -> Member:
        """The member that predicts a constant."""
        return Member(other=functools.partial(_constant, level))

    def everywhere(self, member: Member) -> Array:
        """A member's predictions of all rows."""
        if member.other is not None:
            return xp.asarray(member.other(self._all_rows()), float)
        assert member.linear is not None
        return to_backend(member.linear.predict(self.data.X, self.data.offset))

    def _all_rows(self) -> Any:
        return self.data.X

    def is_nested(self, order: Array) -> bool:
        """Whether one pass over the rows gives the fits at all sizes, so that a further size is nearly free."""
        return False


def prefix_weights(weights: Array, size: Array | int) -> Array:
    """The weights of the first ``size`` rows, and 0 for the others."""
    return weights * (xp.arange(len(weights)) < size)


def level_fit(level: Array, columns: int) -> Fit:
    """The `Fit` that predicts a constant."""
    return Fit(xp.zeros(columns), level, xp.asarray(Status.OK, np.int32))


def _constant(level: Array, X: MatrixLike) -> Array:
    return xp.full((np.shape(X)[0], *level.shape), level)


def ballots(predictions: Array, classes: Array | None) -> Array:
    """What a bag averages: the predictions or, if they are labels, a one-hot vote. ``0 · x`` keeps a NaN."""
    return predictions if classes is None else (predictions[..., None] == classes) + 0 * predictions[..., None]


def elected(mean: Array, classes: Array | None) -> Array:
    """A bag's predictions, from the mean of its `ballots`."""
    return mean if classes is None else xp.asarray(classes)[mean.argmax(axis=-1)] + 0 * mean[..., 0]


@compiled
def _usual_constants(y: Array, weights: Array) -> Array:
    """The mean of y, its logit and its logarithm, and 21 quantiles. One is nearly best under most metrics."""
    mean, quantiles = xp.average(y, weights=weights), xp.quantile(y, np.linspace(0, 1, 21))
    return xp.concatenate([xp.stack([mean, xp.log(mean / (1 - mean)), xp.log(mean)]), quantiles])

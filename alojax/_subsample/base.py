"""A procedure that can be trained on the first rows of an order. Subsets of different sizes are nested."""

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
from .._model.builtin_metric import Metric
from .._model.metric import BoundMetric, orientation, score_each
from .._solvers.fit import Fit
from .sizes import at_rounded

Predict = Callable[[MatrixLike], Array]


class Member(NamedTuple):
    """A trained procedure, whose prediction is the sum of the parts that it has. ``other`` may equal a ``summary``."""

    linear: Fit | None = None
    other: Predict | None = None
    summary: Fit | None = None


class Base(abc.ABC):
    """Rows are given by their numbers. An ``order`` is as long as the largest size, so that shapes stay the same.

    Attributes
    ----------
    metric
        The user's, or the loss's own.
    classes
        The labels, if predictions are labels. A bag then votes, where it would otherwise average.
    outputs
        The number of classes, if a prediction has an entry for each.
    groups
        The rows that are trained on together or not at all, if any.
    """

    outputs: int | None = None
    groups: Sets | None = None
    metric_name: Metric | str | None = None

    def __init__(self, data: Data, metric: BoundMetric, classes: Array | None = None) -> None:
        self.data, self.metric, self.classes = data, metric, classes

    @abc.abstractmethod
    def predictions(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        """(members, sizes, rows). NaN where a fit failed. ``sizes`` are distinct and ascending."""

    def on_subsets(self, orders: Array, sizes: np.ndarray, rows: Array) -> Array:
        """`predictions` for whole orders. With groups, each member has its own `rounded` sizes."""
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
        """Why y minus a prediction means nothing, if that is so."""

    def constant(self, pool: Array) -> Array:
        """The null predictor: of a few constants that suit the usual metrics, the best on these rows."""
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
        """Whether a further size costs next to nothing."""
        return False


def prefix_weights(weights: Array, size: Array | int) -> Array:
    """With 0 beyond the first rows."""
    return weights * (xp.arange(len(weights)) < size)


def level_fit(level: Array, columns: int) -> Fit:
    """A constant, as a linear fit."""
    return Fit(xp.zeros(columns), level, xp.asarray(Status.OK, np.int32))


def _constant(level: Array, X: MatrixLike) -> Array:
    return xp.full((np.shape(X)[0], *level.shape), level)


def ballots(predictions: Array, classes: Array | None) -> Array:
    """What a bag averages."""
    return predictions if classes is None else (predictions[..., None] == classes) + 0 * predictions[..., None]


def elected(mean: Array, classes: Array | None) -> Array:
    """A bag's predictions, from the mean of its `ballots`."""
    return mean if classes is None else xp.asarray(classes)[mean.argmax(axis=-1)] + 0 * mean[..., 0]


@compiled
def _usual_constants(y: Array, weights: Array) -> Array:
    mean, quantiles = xp.average(y, weights=weights), xp.quantile(y, np.linspace(0, 1, 21))
    return xp.concatenate([xp.stack([mean, xp.log(mean / (1 - mean)), xp.log(mean)]), quantiles])

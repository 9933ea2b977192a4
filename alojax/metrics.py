"""Metrics: how held-out predictions are scored against their labels ``y``.

The built-in ones get predictions on the scale that they need, whatever the model's. Those for regression compare ``y``
with the predicted mean, and with a column of ``y`` per target are their mean over the targets. Those for classes take
``y`` in {0, 1} or, but for `auc`, a class number; their ``z`` is the log-odds, or one score per class.

Any JAX function ``(y, z)`` of one row is a metric too, lower being better. It sees a `Model`'s linear prediction, and a
black box's ``predict``. `Pooled` makes a metric of whole vectors.
"""

import functools

import jax

from . import losses
from ._backend.arrays import Array, xp
from ._data import domain as _domain
from ._model import builtin_metric as _metric
from ._model import links as _links
from ._model.concordance import concordance_of
from ._model.pooled import Pooled
from ._model.survival_labels import ANY_SURVIVAL, Spells

__all__ = [
    "Pooled",
    "absolute_error",
    "auc",
    "brier",
    "concordance",
    "correlation",
    "deviance",
    "error_rate",
    "log_loss",
    "r2",
    "squared_error",
]

_for_classes = functools.partial(_metric.Metric, reads=_links.Logit(), labels=_domain.BINARY)

deviance = _metric.Deviance()
"""The default metric of the model's loss, by name: a likelihood's deviance, and otherwise the loss itself."""


def _cross_entropy(y: Array, z: Array) -> Array:
    return losses.Multinomial(len(z))(y, z)


def _probability_error(y: Array, z: Array) -> Array:
    return xp.sum((jax.nn.softmax(z) - (xp.arange(len(z)) == y)) ** 2)


def _wrong_class(y: Array, z: Array) -> Array:
    return xp.where(xp.isnan(z).any(), xp.nan, z.argmax() != y)


@_metric.Metric
def squared_error(y: Array, z: Array) -> Array:
    """``(y − z)²``."""
    return (y - z) ** 2


@_metric.Metric
def absolute_error(y: Array, z: Array) -> Array:
    """``|y − z|``."""
    return xp.abs(y - z)


@functools.partial(_for_classes, multiclass=_cross_entropy)
def log_loss(y: Array, z: Array) -> Array:
    """Minus the log of the probability given to the true class."""
    return losses.Logistic()(y, z)


@functools.partial(_for_classes, multiclass=_probability_error, greatest=(1.0, 2.0))
def brier(y: Array, z: Array) -> Array:
    """The squared error of the predicted probability, summed over the classes if there is a ``z`` for each."""
    return (y - jax.nn.sigmoid(z)) ** 2


@functools.partial(_for_classes, reads=_links.Decision(), multiclass=_wrong_class, greatest=(1.0, 1.0))
def error_rate(y: Array, z: Array) -> Array:
    """1 for a wrong class and 0 for the right one, predicting class 1 where ``z > 0``, or that of the greatest."""
    return xp.where(xp.isnan(z), z, (z > 0) != (y == 1))


@functools.partial(_for_classes, reads=_links.Ranking(), pooled=True, greater_is_better=True, ranks=True)
def auc(y: Array, z: Array, weights: Array) -> Array:
    """The area under the ROC curve of all rows together, ties counting half. Greater is better."""
    order = xp.argsort(z)
    negatives = xp.concatenate([xp.zeros(1), xp.cumsum((weights * (1 - y))[order])])
    below, not_above = (negatives[xp.searchsorted(z[order], z, side=side)] for side in ("left", "right"))
    positives = weights * y
    area = positives @ (below + not_above) / (2 * positives.sum() * negatives[-1])
    return xp.where(xp.isnan(z).any(), xp.nan, area)


@functools.partial(
    _metric.Metric,
    reads=_links.HazardRanking(),
    pooled=True,
    greater_is_better=True,
    ranks=True,
    label_columns=ANY_SURVIVAL,
)
def concordance(y: Array, z: Array, weights: Array) -> Array:
    """Harrell's C of all rows together, for a ``y`` of (time, event), in O(n log n). Greater is better.

    It is the share of the pairs, of an event and a row known to outlast it, in which the event has the higher hazard.
    Ties count half, and a pair has the product of its weights. ``z`` rises with the hazard, as `Cox`'s does. For a loss
    that has a mean, such as `Weibull`, a longer predicted time is a lower hazard.

    With (start, stop, event), an event is paired with the rows at risk at its time. Under ``Cox(strata=True)`` pairs
    are within strata. A direct call takes strata from a fourth column, or from one that is called "stratum".
    """
    return concordance_of(Spells.of(y), z, weights)


def _r2_by_target(y: Array, z: Array, weights: Array) -> Array:
    factors = _metric.r2_factors(y, weights)
    return xp.where(factors > 0, 1 - weights @ (y - z) ** 2 / weights.sum() * factors * xp.sum(factors > 0), xp.nan)


def _correlation_by_target(y: Array, z: Array, weights: Array) -> Array:
    shares, varies = weights / weights.sum(), _metric.r2_factors(y, weights) > 0
    y, z = y - shares @ y, z - shares @ z
    by_y, by_z = (xp.sqrt(xp.where(squares > 0, squares, 1)) for squares in (shares @ y**2, shares @ z**2))
    return xp.where(varies, shares @ (y * z) / by_y / by_z, xp.nan)


@functools.partial(_metric.Metric, pooled=True, greater_is_better=True, by_target=_r2_by_target)
def r2(y: Array, z: Array, weights: Array) -> Array:
    """One minus the mean squared error over the variance of ``y``. Greater is better.

    A constant target has no R². It is left out of the mean over targets, and if none varies the result is NaN.
    """
    errors = weights @ (y - z) ** 2 / weights.sum()
    return 1 - xp.sum(errors * _metric.r2_factors(y, weights))


@functools.partial(_metric.Metric, pooled=True, greater_is_better=True, by_target=_correlation_by_target)
def correlation(y: Array, z: Array, weights: Array) -> Array:
    """Pearson's, of ``y`` and the predicted mean. Greater is better.

    A constant prediction has 0. Constant targets are left out, as for `r2`.
    """
    varies = _metric.r2_factors(y, weights) > 0
    return xp.sum(xp.where(varies, _correlation_by_target(y, z, weights), 0)) / xp.sum(varies)

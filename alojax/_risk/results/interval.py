"""Confidence intervals for a risk.

Held-out metrics are skewed, so a sample that lacks the rare large ones has both a low mean and a low standard error,
and a symmetric interval lies too low. Hall's (1992) cubic transformation of the studentized mean removes that skewness.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy  # its special functions, which are slow to import, load on first use

from ..._backend.arrays import Array, ratio, xp
from ..._backend.choice import is_traced
from ..._backend.compilation import compiled
from ..._data.status import ReliabilityWarning, warn
from ..._inputs.sets import removed_fraction
from .variance import VarianceComponents, standard_error

_IMMATERIAL = 0.25
"""A bias of so many standard errors costs a 95% interval less than one point of its coverage."""
_ROUNDING = 1e-4
"""A row's deviance may be rounded to below 0, by no more than this share of the risk."""
_FREEDOMS = np.append(np.inf, np.arange(256.0, 0, -1))
"""Student's quantiles are tabulated for these, since the number of observations may be traced."""


class MetricSample(NamedTuple):
    """Each row's metric, unless that is pooled, its weight as a test row, and the risk's distance from exact refits."""

    pointwise: Array | None
    tested: Array
    error: Array


def risk_interval(
    variance: VarianceComponents, value: Array, sample: MetricSample, level: float, target: str
) -> tuple[Array, Array]:
    """Hall's interval, widened by ALO's error and kept within the metric's range."""
    _check(variance, level, target)
    tail = (1 - level) / 2
    return _risk_ends(variance, value, sample, np.asarray(tail), _student_table(tail), target == "average")


def difference_interval(variance: VarianceComponents, value: Array, level: float, target: str) -> tuple[Array, Array]:
    """The union of Hall's interval and the symmetric one.

    Paired differences often have long tails on both sides. Their skewness is then noise, and Hall's alone covers less.
    """
    _check(variance, level, target)
    return _difference_ends(variance, value, _student_table((1 - level) / 2), target == "average")


def material_part(bias: Array, se: Array) -> Array:
    """The part of a bias that exceeds `_IMMATERIAL` standard errors."""
    return xp.maximum(bias - _IMMATERIAL * se, 0)


def _check(variance: VarianceComponents, level: float, target: str) -> None:
    if target not in ("fitted", "average"):
        raise ValueError(f"target is {target!r}, and must be 'fitted' or 'average'.")
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}, and must be between 0 and 1, such as 0.95.")
    stepped = not is_traced(variance.stepped) and bool(variance.stepped.any())
    if target == "average" and (variance.through is None or stepped):
        warn(
            "The interval for the average target leaves out how the fit varies with the training rows, which "
            "needs a Model and a metric with a slope. It may be too narrow or too wide. Use target='fitted'.",
            ReliabilityWarning,
        )


@compiled
def _risk_ends(
    variance: VarianceComponents, value: Array, sample: MetricSample, tail: Array, table: Array, average: bool
) -> tuple[Array, Array]:
    fraction = removed_fraction(sample.tested, variance.frequency)
    count = xp.minimum(_clusters(variance), xp.sum((sample.tested > 0) / fraction, axis=-1))
    se, quantile = standard_error(variance, value, average), _student(table, count - 1)

    skewness = _skewness(variance.own, se, fraction if variance.frequency else variance.overlap or 1.0)
    margin = material_part(sample.error, se)
    low = value - se * _inverse_of_hall(quantile, skewness) - margin
    high = value - se * _inverse_of_hall(-quantile, skewness) + margin

    if variance.greatest < np.inf and not variance.least:
        # If the sample's error rate is 0 or 1 it shows no spread. Clopper and Pearson's bound then applies: up to this
        # share of the population may be unlike every row of the sample.
        unseen = 1 - tail ** (1 / count)
        low, high = xp.minimum(low, (1 - unseen) * variance.greatest), xp.maximum(high, unseen * variance.greatest)
    least, greatest = _range(variance, value, sample)
    return xp.clip(low, least, greatest).astype(value.dtype), xp.clip(high, least, greatest).astype(value.dtype)


@compiled
def _difference_ends(variance: VarianceComponents, value: Array, table: Array, average: bool) -> tuple[Array, Array]:
    se, quantile = standard_error(variance, value, average), _student(table, _clusters(variance) - 1)
    # A difference does not keep the weights, without which the skewness of repeated rows is unknown.
    skewness = xp.zeros_like(se) if variance.frequency else _skewness(variance.own, se, variance.overlap or 1.0)
    low = value - se * xp.maximum(_inverse_of_hall(quantile, skewness), quantile)
    high = value - se * xp.minimum(_inverse_of_hall(-quantile, skewness), -quantile)
    return low.astype(value.dtype), high.astype(value.dtype)


def _skewness(terms: Array, se: Array, fraction: Array | float) -> Array:
    """The skewness of the mean.

    The term of a row with r repeats is √r times that of one, so its cube is √r times too large. The cubes of
    overlapping sums of m rows are √m times too small. ``fraction`` is 1/r or m, and corrects both.
    """
    return xp.sum(ratio(terms, se[..., None]) ** 3 * xp.sqrt(fraction), axis=-1)


def _inverse_of_hall(quantile: Array, skewness: Array) -> Array:
    """The ``t`` for which ``t + a·t² + a²·t³/3 + a/2`` is the quantile, where ``a`` is a third of the skewness."""
    shifted = quantile - skewness / 6
    root = xp.cbrt(1 + skewness * shifted)
    return 3 * shifted / (root**2 + root + 1)  # which is (root − 1) / a, but also holds where a is 0


def _range(variance: VarianceComponents, value: Array, sample: MetricSample) -> tuple[Array, Array]:
    """The metric's least and greatest values. If it has one sign on every test row, it is assumed always to have it."""
    if sample.pointwise is None:
        return xp.asarray(variance.least), xp.asarray(variance.greatest)
    values, rounding = xp.where(sample.tested > 0, sample.pointwise, 0), _ROUNDING * xp.abs(value)
    never_negative, never_positive = values.min(axis=-1) >= -rounding, values.max(axis=-1) <= rounding
    return xp.where(never_negative, 0, -np.inf), xp.where(never_positive & (value < 0), 0, variance.greatest)


def _clusters(variance: VarianceComponents) -> Array:
    """The number of groups or blocks, which is infinite if each row is an observation."""
    return xp.asarray((variance.blocks or np.inf) if variance.clusters is None else variance.clusters, float)


@functools.lru_cache(maxsize=8)
def _student_table(tail: float) -> np.ndarray:
    return -np.append(scipy.special.ndtri(tail), scipy.special.stdtrit(_FREEDOMS[1:], tail))


def _student(table: Array, freedom: Array) -> Array:
    """Student's quantile, interpolated in ``1 / freedom``, in which it is nearly linear."""
    return xp.interp(1 / freedom, 1 / _FREEDOMS, table)

"""The variance of a risk, as terms that can be subtracted from another's, and intervals from it."""

from typing import Any

import numpy as np
import scipy  # its special functions, which are slow to import, load on first use

from .._backend.arrays import Array, to_numpy, total, xp
from .._backend.choice import backend_for, is_traced, running_on
from .._backend.compilation import compiled
from .._data.status import ReliabilityWarning, warn
from .._data.stored import Stored
from .covariance import CovarianceTerms, pair_term
from .scoring import Scorer


class VarianceComponents(Stored):
    """The variance is ``Σ own² + pair`` for the fitted target, and ``Σ (own + through)² + pair`` for the average.

    Attributes
    ----------
    own, through
        What each row, or each group, adds as a test row and as a training row.
    pair, pairs, stepped
        As in `CovarianceTerms`. With no Hessian there is no covariance, and ``through`` and ``pair`` are None.
    clusters
        The number of groups, if there are any.
    """

    own: Array
    through: Array | None
    pair: Array | None
    pairs: Array | None
    stepped: Array
    clusters: Array | None

    def minus(self, other: "VarianceComponents") -> "VarianceComponents":
        """Those of a paired difference."""
        own, stepped = self.own - other.own, self.stepped | other.stepped
        if self.pairs is None or other.pairs is None or self.through is None or other.through is None:
            return VarianceComponents(own, None, None, None, stepped, self.clusters)
        pairs = self.pairs - other.pairs
        return VarianceComponents(own, self.through - other.through, pair_term(pairs), None, stepped, self.clusters)

    def interval(self, value: Array, level: float, target: str) -> tuple[Array, Array]:
        """Around ``value``, by the normal distribution, or by Student's for groups, which may be few."""
        if target not in ("fitted", "average"):
            raise ValueError(f"target is {target!r}, and must be 'fitted' or 'average'.")
        if not 0 < level < 1:
            raise ValueError(f"level is {level!r}, and must be between 0 and 1, such as 0.95.")
        if target == "average" and (self.through is None or _certainly(self.stepped)):
            warn(
                "The interval for the average target leaves out how the fit varies with the training rows, which "
                "needs a Model and a metric with a slope. It may be too narrow or too wide. Use target='fitted'.",
                ReliabilityWarning,
            )
        tail = (1 + level) / 2
        quantile = (
            scipy.special.ndtri(tail) if self.clusters is None else _student(self.clusters - 1, tail, len(self.own.T))
        )
        half = standard_error(self, value, target == "average") * xp.asarray(quantile, value.dtype)
        return value - half, value + half

    def describe(self, value: Array) -> str:
        """The standard error, for a summary."""
        plain = " (se without the pair term, which needs one fixed Model)" * (self.pair is None)
        with running_on(backend_for(needs_host=True)):
            return f" ± {float(standard_error(to_numpy(self), np.asarray(value), False)):.2g}{plain}"


@compiled
def standard_error(variance: VarianceComponents, value: Array, average: bool) -> Array:
    """NaN where ``value`` is."""
    terms = variance.own + variance.through if average and variance.through is not None else variance.own
    squares = xp.sum(terms**2, axis=-1) + (0 if variance.pair is None else xp.maximum(variance.pair, 0))
    return xp.where(xp.isnan(value), xp.nan, xp.sqrt(squares))


def variance_components(scorer: Scorer, predictions: Array, covariance: CovarianceTerms | None) -> VarianceComponents:
    """Centre and scale the terms of a risk's variance."""
    weight, groups = total(scorer.tested), scorer.groups
    own, count = centred_terms(scorer.values(predictions), scorer.tested, scorer.fraction, groups)
    clusters = None if groups is None else count.round().astype(xp.int32)
    if covariance is None:
        return VarianceComponents(own / weight, None, None, None, xp.array(False), clusters)
    through, _ = centred_terms(covariance.through, covariance.trained, scorer.fraction, groups)
    pairs = None if covariance.pairs is None else covariance.pairs / weight
    return VarianceComponents(
        own / weight, through / weight, covariance.pair / weight**2, pairs, covariance.stepped, clusters
    )


def centred_terms(values: Array, weights: Array, fraction: Array, groups: Any) -> tuple[Array, Array]:
    """Terms whose squares sum to the variance of ``Σ values`` given the weights, and the number of observations."""
    terms = values - weights * (total(values) / total(weights))
    if groups is not None:
        terms, weights, fraction = groups.sum(terms), groups.sum(weights), xp.ones(())
    count = total((weights > 0) / fraction)
    return terms * xp.sqrt(fraction * count / (count - 1)), count


def _student(freedom: Array, tail: float, most: int) -> Array:
    """A table, since the number of groups that have weight may be traced."""
    return xp.asarray(scipy.special.stdtrit(range(most), tail))[freedom]


def _certainly(flag: Array) -> bool:
    return not is_traced(flag) and bool(flag.any())

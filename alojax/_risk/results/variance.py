"""The variance of a risk. It is kept as a term per row, so that two give the variance of a paired difference."""

import math

import equinox as eqx
import numpy as np

from ..._backend.arrays import Array, segment_sum, to_numpy, total, xp
from ..._backend.choice import backend_for, running_on
from ..._backend.compilation import compiled
from ..._data.stored import Stored, replaced
from ..._inputs.sets import Sets, in_time_blocks
from ..._model.metric import greatest_value
from ..covariance import CovarianceTerms, pair_term
from ..scoring import Scorer


class VarianceComponents(Stored):
    """The variance is ``Σ own² + pair`` for the fitted target, and ``Σ (own + through)² + pair`` for the average.

    Equinox files list these arrays in order and by shape, so whatever else an interval needs is static.

    Attributes
    ----------
    own, through
        Each row's or group's centred metric, and its effect ``φ`` on the risk as a training row, both over the total
        weight. In time order, the first entries are those of the blocks, and the rest are 0. With neighbors they are
        sums over each neighborhood, as in the method of overlapping batch means.
    pair, pairs, stepped
        As in `CovarianceTerms`. With no Hessian there is no covariance, and ``through`` and ``pair`` are None.
    clusters
        If there are groups, their number, or in time order that of their blocks. Neighborhoods count for as many
        disjoint ones as would fill the rows.
    blocks, overlap
        As in `Sets`.
    frequency
        Whether a row's term stands for as many observations as its weight.
    least, greatest
        The range that the metric is known to have. Without a ``least``, it is inferred from the test rows' signs.
    """

    own: Array
    through: Array | None
    pair: Array | None
    pairs: Array | None
    stepped: Array
    clusters: Array | None
    blocks: int = eqx.field(static=True, default=0)
    frequency: bool = eqx.field(static=True, default=False)
    greatest: float = eqx.field(static=True, default=math.inf)
    overlap: float = eqx.field(static=True, default=0.0)
    least: float | None = eqx.field(static=True, default=None)

    def minus(self, other: "VarianceComponents") -> "VarianceComponents":
        """The variance of this risk minus another of the same rows.

        Unless both have their matrices ``pairs``, the pair term is the bound ``min(pair_a + pair_b, Σ own²)``.
        """
        own, stepped, pair = self.own - other.own, self.stepped | other.stepped, None
        through = None if self.through is None or other.through is None else self.through - other.through
        if self.pairs is not None and other.pairs is not None:
            pair = pair_term(self.pairs - other.pairs)
        elif self.pair is not None and other.pair is not None:
            pair = xp.minimum(xp.maximum(self.pair, 0) + xp.maximum(other.pair, 0), xp.sum(own**2, axis=-1))
        return replaced(self, own=own, through=through, pair=pair, pairs=None, stepped=stepped, greatest=math.inf)

    def describe(self, value: Array) -> str:
        """The text `` ± se`` for a printed result, with any caveat."""
        if self.blocks:
            remark = f" (se from {self.blocks if self.clusters is None else int(self.clusters)} blocks in time order)"
        else:
            remark = " (se without the pair term, which needs one fixed Model)" * (self.pair is None)
        with running_on(backend_for(needs_host=True)):
            digits = f"{float(standard_error(to_numpy(self), np.asarray(value), False)):.2g}"
        return f" ± {float(digits):g}{remark}"  # 200, and not 2e+02


@compiled
def standard_error(variance: VarianceComponents, value: Array, average: bool) -> Array:
    """For the ``average`` target, or else the fitted one. It is NaN where ``value`` is."""
    terms = variance.own + variance.through if average and variance.through is not None else variance.own
    squares = xp.sum(terms**2, axis=-1) + (0 if variance.pair is None else xp.maximum(variance.pair, 0))
    return xp.where(xp.isnan(value), xp.nan, xp.sqrt(squares))


def variance_components(
    scorer: Scorer, predictions: Array, covariance: CovarianceTerms | None, influence: Array | None = None
) -> VarianceComponents:
    """The variance of the risk of these held-out predictions.

    For a pooled metric, the caller gives each row's weighted ``influence`` function in place of its metric.
    """
    weight, groups, blocks = total(scorer.tested), scorer.groups, scorer.blocks
    labels = in_time_blocks(blocks, scorer.weights, scorer.tested, groups) if blocks else None

    def terms_of(values: Array, weights: Array) -> tuple[Array, Array]:
        if labels is None:
            return centred_terms(values, weights, scorer.fraction, groups)
        length = len(labels) if groups is None else groups.count
        return centred_terms(segment_sum(values, labels, length), segment_sum(weights, labels, length), xp.ones(()))

    own, count = terms_of(scorer.values(predictions) if influence is None else influence, scorer.tested)
    clusters = None if groups is None else xp.maximum(count, 2 * bool(groups.overlap)).round().astype(xp.int32)
    frequency, greatest = scorer.frequency and not blocks, greatest_value(scorer.metric, scorer.y, predictions)
    found = VarianceComponents(own / weight, None, None, None, xp.array(False), clusters, blocks, frequency, greatest)
    found = replaced(found, overlap=0.0 if groups is None or blocks else groups.overlap)
    if covariance is None:
        return found
    through, _ = terms_of(covariance.through, covariance.trained)
    # In time order Dᵢⱼ·Dⱼᵢ = 0, since a later row never trains an earlier one's fit.
    scale = (0 if blocks else 1) / weight
    pair, pairs = covariance.pair * scale**2, None if covariance.pairs is None else covariance.pairs * scale
    return replaced(found, through=through / weight, pair=pair, pairs=pairs, stepped=covariance.stepped)


def centred_terms(values: Array, weights: Array, fraction: Array, groups: Sets | None = None) -> tuple[Array, Array]:
    """A term per row or group, whose squares sum to the variance of ``Σ values``. Also the number n of observations.

    ``values`` are weighted already. A term is ``(valueᵢ − weightᵢ·mean)·√(fractionᵢ·n/(n − 1))``, where ``1 /
    fractionᵢ`` is the row's number of repeats.
    """
    terms = values - weights * (total(values) / total(weights))
    if groups is not None and groups.overlap:
        shares = groups.shares()
        count = total(weights) ** 2 / total(groups.sum_absent(shares * weights) ** 2)
        return groups.sum_absent(shares * terms) * xp.sqrt(count / (count - 1)), count
    if groups is not None:
        terms, weights, fraction = groups.sum(terms), groups.sum(weights), xp.ones(())
    count = total((weights > 0) / fraction)
    return terms * xp.sqrt(fraction * count / (count - 1)), count

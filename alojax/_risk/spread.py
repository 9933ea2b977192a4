"""The variance of a risk, as terms that can be subtracted from another's, and intervals from it."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import scipy  # its special functions, which are slow to import, load on first use
from jax import Array

from .._batch import is_traced
from .._precision import compiled
from .._status import ReliabilityWarning, warn
from .coupling import Coupling
from .scoring import Scorer


class Spread(eqx.Module):
    """The variance is ``Σ own² + pair`` for the fitted target, and ``Σ (own + through)² + pair`` for the average.

    Attributes
    ----------
    own, through
        What each row, or each group, adds as a test row and as a training row.
    pair, pairs, stepped
        As in `Coupling`. With no Hessian there is no coupling, and ``through`` and ``pair`` are None.
    clusters
        The number of groups, if there are any.
    """

    own: Array
    through: Array | None
    pair: Array | None
    pairs: Array | None
    stepped: Array
    clusters: Array | None

    def minus(self, other: "Spread") -> "Spread":
        """The spread of a paired difference."""
        own, stepped = self.own - other.own, self.stepped | other.stepped
        if self.pairs is None or other.pairs is None or self.through is None or other.through is None:
            return Spread(own, None, None, None, stepped, self.clusters)
        pairs = self.pairs - other.pairs
        return Spread(own, self.through - other.through, jnp.sum(pairs * pairs.T), None, stepped, self.clusters)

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
        half = standard_error(self, value, target == "average") * jnp.asarray(quantile, value.dtype)
        return value - half, value + half

    def describe(self, value: Array) -> str:
        """The standard error, for a summary."""
        plain = " (se without the pair term, which needs one fixed Model)" * (self.pair is None)
        return f" ± {float(standard_error(self, value, False)):.2g}{plain}"


@compiled
def standard_error(spread: Spread, value: Array, average: bool) -> Array:
    """NaN where ``value`` is."""
    terms = spread.own + spread.through if average and spread.through is not None else spread.own
    variance = jnp.sum(terms**2, axis=-1) + (0 if spread.pair is None else jnp.maximum(spread.pair, 0))
    return jnp.where(jnp.isnan(value), jnp.nan, jnp.sqrt(variance))


def as_spread(scorer: Scorer, predictions: Array, coupling: Coupling | None) -> Spread:
    """Centre and scale the terms of a risk's variance."""
    total, groups = scorer.tested.sum(), scorer.groups
    own, count = centred_terms(scorer.values(predictions), scorer.tested, scorer.fraction, groups)
    clusters = None if groups is None else count.round().astype(jnp.int32)
    if coupling is None:
        return Spread(own / total, None, None, None, jnp.array(False), clusters)
    through, _ = centred_terms(coupling.through, coupling.trained, scorer.fraction, groups)
    pairs = None if coupling.pairs is None else coupling.pairs / total
    return Spread(own / total, through / total, coupling.pair / total**2, pairs, coupling.stepped, clusters)


def centred_terms(values: Array, weights: Array, fraction: Array, groups: Any) -> tuple[Array, Array]:
    """Terms whose squares sum to the variance of ``Σ values`` given the weights, and the number of observations."""
    terms = values - weights * (values.sum() / weights.sum())
    if groups is not None:
        terms, weights, fraction = groups.sum(terms), groups.sum(weights), jnp.ones(())
    count = jnp.sum((weights > 0) / fraction)
    return terms * jnp.sqrt(fraction * count / (count - 1)), count


def _student(freedom: Array, tail: float, most: int) -> Array:
    """A table, since the number of groups that have weight may be traced."""
    return jnp.asarray(scipy.special.stdtrit(range(most), tail))[freedom]


def _certainly(flag: Array) -> bool:
    return not is_traced(flag) and bool(flag.any())

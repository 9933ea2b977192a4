"""A metric joined to the labels and weights that it scores."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._links import Link
from .._loss import Loss
from .._metric import BoundMetric, bound, default_of, is_pooled, runs_on_host, score
from .._precision import as_floats, compiled
from .._sets import Sets, on_rows, removed_fraction, row_sums


class Sensitivity(NamedTuple):
    """How a risk depends on each row's prediction. All are weighted, and 0 for a row that is not tested.

    Attributes
    ----------
    values
        The metric of the held-out prediction.
    slopes, fitted_slopes
        Its derivative there, and at the full fit's prediction.
    gaps
        How much of the value rests on leaving the row out, and so how much an approximation could get wrong.
    stepped
        Whether the metric has no slope anywhere, so that ``slopes`` are secants.
    """

    values: Any
    slopes: Any
    fitted_slopes: Any
    gaps: Any
    stepped: Any


class Scorer(eqx.Module):
    """What turns held-out predictions into a risk.

    Attributes
    ----------
    metric, default
        The user's metric and the loss's own. Either may be None.
    link
        The scale of the predictions. Without a loss, the metric must be bound to it already.
    weights, tested
        Each row's weight, and that again if it is ever held out, or else 0.
    fraction
        How much of each row's weight is one observation.
    groups
        The clusters of dependent rows, if any.
    """

    metric: BoundMetric | None
    default: BoundMetric | None
    link: Link
    y: Array
    weights: Array
    tested: Array
    fraction: Array
    groups: Sets | None

    def __init__(
        self, metric: Any, loss: Loss | None, y: Array, weights: Array, frequency: bool, groups: Any, sets: Any = None
    ) -> None:
        self.link, self.default = (metric.link, None) if loss is None else (loss.link, default_of(loss))
        self.metric = None if metric is None else bound(metric, self.link)
        self.y, self.weights, self.groups = y, weights, groups
        self.tested = weights if sets is None or sets.complete else weights * (sets.labels < sets.count)
        self.fraction = removed_fraction(weights, frequency and groups is None)

    @property
    def pooled(self) -> bool:
        """Whether the metric has no value per row, and so no standard error."""
        return is_pooled(self.metric)

    def score(self, z: Array) -> tuple[Array, Array | None]:
        """The risk, and each row's metric. For one that `runs_on_host` the risk is 0, until the host supplies it."""
        metric = self.metric or self.default
        assert metric is not None
        return (jnp.zeros(()), None) if runs_on_host(metric) else score(metric, self.y, z, self.tested)

    def risk(self, z: Any) -> float:
        """The risk of concrete predictions, by any metric."""
        z = as_floats(z)
        if self.metric is not None and runs_on_host(self.metric):
            return float(score(self.metric, self.y, z, self.tested)[0])
        return float(_risk(self, z))

    def by_default(self) -> "Scorer":
        """The same with the loss's own metric."""
        return self if self.metric is None else eqx.tree_at(lambda scorer: scorer.metric, self, replace=None)

    def values(self, z: Array) -> Array:
        """Each row's weighted metric. The loss's own stands in for a pooled one."""
        counted, metric = self.tested > 0, self.default if self.pooled else self.metric or self.default
        assert metric is not None
        _, pointwise = score(metric, self.y, on_rows(counted, z), self.tested)
        assert pointwise is not None
        return jnp.where(counted, self.tested * pointwise, 0)

    def sensitivity(self, fitted: Array, predictions: Array) -> Sensitivity:
        both = jnp.stack([predictions, fitted])
        if fitted.ndim == 1:
            (values, before), (slopes, fitted_slopes) = jax.jvp(jax.vmap(self.values), (both,), (jnp.ones_like(both),))
        else:
            values, before = jax.vmap(self.values)(both)
            slopes, fitted_slopes = jax.vmap(jax.grad(lambda z: self.values(z).sum()))(both)
        shift, stepped = on_rows(self.tested > 0, predictions - fitted), jnp.array(False)
        if self.metric is not None and not self.pooled and self.y.ndim == 1:
            secants = self._secants(on_rows(self.tested > 0, predictions))
            stepped = ~slopes.any() & secants.any()
            slopes = jnp.where(stepped, secants, slopes)
        gaps = jnp.maximum(abs(values - before), abs(row_sums(slopes * shift)))
        return Sensitivity(values, slopes, fitted_slopes, gaps, stepped)

    def _secants(self, z: Array) -> Array:
        """Across a step such as the error rate's, a secant of the usual bandwidth gives the expected change."""
        share = self.tested / self.tested.sum()
        width = jax.lax.stop_gradient(jnp.sqrt(share @ (z - share @ z) ** 2) * (share @ share) ** 0.2)

        def rise(step: Array) -> Array:
            return self.values(z + step) - self.values(z - step)

        rises = rise(width) if z.ndim == 1 else jax.vmap(rise, out_axes=1)(jnp.diag(width))
        return rises / jnp.where(width > 0, 2 * width, 1)


_risk = compiled(lambda scorer, z: scorer.score(z)[0])

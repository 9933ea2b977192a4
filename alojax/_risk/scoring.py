"""`Rows`, each row's held-out prediction, and `Scorer`, a metric with the labels and weights that it scores."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, Index, put, stop_gradient, xp
from .._backend.control import if_needed, map_in_turn
from .._backend.precision import as_floats
from .._backend.tree import PlainMethods
from .._data.rows import on_rows, row_sums
from .._data.stored import replaced
from .._inputs.sets import Sets, removed_fraction
from .._model.links import Link
from .._model.loss import Loss
from .._model.metric import BoundMetric, bound, default_of, is_pooled, runs_on_host, score, score_each

_MOST_SECANTS = 16


class Replicates(NamedTuple):
    """Held-out predictions for each randomized estimate in `Probed.row_variances`, and the number of probes."""

    predictions: Array
    probes: Array


class Rows(NamedTuple):
    """Each row's prediction from the full fit, its held-out prediction (NaN if undetermined), and its leverage."""

    fitted: Array
    predictions: Array
    leverage: Array
    replicates: Replicates | None = None


class Sensitivity(NamedTuple):
    """How a risk depends on each row's prediction. All are weighted, and 0 for a row that is not tested.

    Attributes
    ----------
    values
        The metric of the held-out prediction.
    slopes, fitted_slopes
        Its derivative there, and at the full fit's prediction.
    gaps
        ``max(|m(z̃) − m(z)|, |m′(z̃)·(z̃ − z)|)`` for the metric m, the held-out z̃ and the fitted z.
    stepped
        Whether the metric has no slope anywhere, so that ``slopes`` are secants.
    """

    values: Array
    slopes: Array
    fitted_slopes: Array
    gaps: Array
    stepped: Array


class Scorer(PlainMethods):
    """What turns held-out predictions into a risk.

    Attributes
    ----------
    metric, default
        The user's metric and the loss's own. Either may be None.
    link
        The scale of the predictions. Without a loss, the metric must be bound to it already.
    weights, tested
        Each row's weight. ``tested`` is the same, but 0 for a row that is never held out.
    fraction
        The share of each row's weight that is left out at a time: 1, or less if weights count repeated rows.
    groups
        The clusters of dependent rows, if any.
    frequency
        Whether a row's repeats are observations of their own.
    blocks
        As in `Sets`.
    """

    metric: BoundMetric | None
    default: BoundMetric | None
    link: Link
    y: Array
    weights: Array
    tested: Array
    fraction: Array
    groups: Sets | None
    frequency: bool = eqx.field(static=True)
    blocks: int = eqx.field(static=True)

    def __init__(
        self,
        metric: Any,
        loss: Loss | None,
        y: Array,
        weights: Array,
        frequency: bool,
        groups: Sets | None,
        sets: Sets | None = None,
    ) -> None:
        self.link, self.default = (metric.link, None) if loss is None else (loss.link, default_of(loss))
        self.metric = None if metric is None else bound(metric, self.link)
        self.y, self.weights, self.groups = y, weights, groups
        self.tested = weights if sets is None or sets.complete else weights * (sets.labels < sets.count)
        self.frequency, self.blocks = frequency and groups is None, 0 if sets is None else sets.blocks
        self.fraction = removed_fraction(weights, self.frequency)

    @property
    def pooled(self) -> bool:
        """Whether the metric has no value per row, and so no standard error."""
        return is_pooled(self.metric)

    @property
    def records_scale(self) -> bool:
        """Whether the `Risk` stores its `error_scale`, which it needs if the loss includes an arbitrary constant.

        A user's plain function is the exception, since a further array would break saved Equinox files. Its errors are
        relative to the risk itself.
        """
        if self.metric is not None or self.default is None:
            return False
        loss = self.default.metric.loss
        return loss.arbitrary_level and (loss.couples_rows or (self.y.ndim > 1 and loss.outputs is None))

    def score(self, z: Array) -> tuple[Array, Array | None]:
        """The risk, and each row's metric. A user's pooled metric gives 0 here, and `completed` fills it in."""
        metric = self.metric or self.default
        assert metric is not None
        return (xp.zeros(()), None) if runs_on_host(metric) else score(metric, self.y, z, self.tested)

    def risks(self, predictions: Array) -> Array:
        """The risk of each of several sets of concrete predictions, by any metric."""
        metric = self.metric or self.default
        assert metric is not None
        return score_each(metric, self.y, predictions, self.tested)

    def risk(self, z: Array) -> float:
        """The risk of one set of concrete predictions."""
        return float(np.asarray(self.risks(as_floats(z)[None]))[0])

    def by_default(self) -> "Scorer":
        """A scorer of the same rows by the loss's own metric."""
        return self if self.metric is None else replaced(self, metric=None)

    def of_rows(self, index: Index) -> "Scorer":
        """A scorer of some rows, of which only `terms` and `values` may be used."""
        return replaced(self, y=self.y[index], tested=self.tested[index])

    def terms(self, z: Array, slopes: bool = True, stacked: bool = False) -> tuple[Array, Array]:
        """Each row's weighted metric, and its derivative in ``z``. A pooled metric is replaced by the loss's own.

        If ``stacked``, ``z`` has a leading axis. Without ``slopes``, the second result means nothing.
        """
        metric, vector = self.default if self.pooled else self.metric or self.default, z.ndim - stacked == 2
        assert metric is not None
        tested = self.tested[:, None] if vector else self.tested

        def where_tested(array: Array, tested: Array) -> Array:
            return if_needed(tested == 0, lambda: xp.where(tested > 0, array, 0), lambda: array)

        values, found = metric.terms(self.y, where_tested(z, tested), vector, slopes, self.tested)
        return self.tested * where_tested(values, self.tested), tested * where_tested(found, tested)

    def values(self, z: Array) -> Array:
        """Each row's weighted metric."""
        return self.terms(z, slopes=False)[0]

    def sensitivity(self, fitted: Array, predictions: Array) -> Sensitivity:
        (values, before), (slopes, fitted_slopes) = self.terms(xp.stack([predictions, fitted]), stacked=True)
        shift, stepped = on_rows(self.tested > 0, predictions - fitted), xp.array(False)
        if self.metric is not None and not self.pooled and self.y.ndim == 1:
            secants = if_needed(
                ~slopes.any(), lambda: self._secants(on_rows(self.tested > 0, predictions)), lambda: slopes
            )
            stepped = ~slopes.any() & secants.any()
            slopes = xp.where(stepped, secants, slopes)
        gaps = xp.maximum(xp.abs(values - before), xp.abs(row_sums(slopes * shift)))
        return Sensitivity(values, slopes, fitted_slopes, gaps, stepped)

    def _secants(self, z: Array) -> Array:
        """Slopes for a metric with steps, such as the error rate: ``(m(z + w) − m(z − w)) / 2w``.

        The bandwidth is ``w = std(z)·n^(−1/5)``, as in kernel density estimation. Of many outputs, only each row's own
        class and its greatest few get a secant, so that the cost is linear in the outputs.
        """
        share = self.tested / self.tested.sum()
        width = stop_gradient(xp.sqrt(share @ (z - share @ z) ** 2) * (share @ share) ** 0.2)

        def rise(step: Array) -> Array:
            return self.values(z + step) - self.values(z - step)

        if z.ndim == 1:
            return rise(width) / xp.where(width > 0, 2 * width, 1)
        outputs = xp.arange(z.shape[1])
        chosen = xp.argsort(xp.where(outputs == self.y[:, None], -xp.inf, -stop_gradient(z)))[:, :_MOST_SECANTS]
        rises = map_in_turn(lambda output: rise(width * (outputs == output[:, None])), chosen.T).T
        return put(xp.zeros_like(z), (xp.arange(len(z))[:, None], chosen), rises) / xp.where(width > 0, 2 * width, 1)

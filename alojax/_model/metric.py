"""The interface of a metric, and `score`, which turns predictions into a risk."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, total, xp
from .._backend.choice import in_jax, is_traced, on_host
from .._backend.compilation import compiled
from .._backend.control import if_needed, map_together
from .._backend.precision import working_dtype
from .._backend.rows import over_rows
from .._backend.snapshot import Snapshot
from .._backend.tree import PlainMethods
from .._data.rows import on_rows
from .._data.types import JaxFunction
from .builtin_metric import Deviance, Metric, require_one_label
from .function import as_pytree, call_on_row, name_of, snapshot_in_range
from .links import (
    Decision,
    Identity,
    Labels,
    Link,
    Logit,
    Returned,
    Shared,
    Supplied,
    Undeclared,
    converted,
    has_strata,
)
from .loss import Loss
from .pooled import Pooled, pooled_value, require_of_one_row
from .risk_sets import has_pairs, partial_likelihood
from .survival_labels import ANY_SURVIVAL, Spells

_UNDECLARED = Undeclared()


class OwnMetric(eqx.Module):
    """A loss's default metric: the loss times its ``metric_scale``, averaged over any targets."""

    loss: Loss


class BoundMetric(PlainMethods):
    """A metric together with the link of the predictions that it scores.

    Attributes
    ----------
    metric
        A `Metric`, a `Loss`, an `OwnMetric`, a `Pooled`, or a user's function of one row.
    """

    metric: Any
    link: Link

    def terms(
        self, y: Array, z: Array, vector: bool, slopes: bool = True, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Each row's value and its derivative in ``z``. Without ``slopes``, ignore the derivative.

        ``z`` may have leading axes and, if ``vector``, a last axis of outputs. Only a partial likelihood needs
        ``weights``.
        """
        metric, targets = self.metric, y.shape[1] if vector and y.ndim == 2 else 1
        loss = metric.loss if isinstance(metric, OwnMetric) else metric
        if isinstance(loss, Loss) and loss.tie_rule is not None:
            assert weights is not None
            return partial_likelihood(loss.spells(y), self.read(z), weights, loss.tie_rule)
        if isinstance(metric, OwnMetric):
            values, g, _ = metric.loss.terms(y, z, z.shape[-1] if vector else None, curvature=False)
            scale = metric.loss.metric_scale / (targets if metric.loss.quadratic else 1)
            return scale * values, scale * g
        # On the host slopes are always computed, and targets are scored one by one, so that one function is compiled.
        of_row = _value_and_slope if slopes or on_host() else _value_alone
        if vector and y.ndim == 2 and self._takes_one_target():
            values, g = over_rows(of_row, self, y, z)
            return values.mean(axis=-1), g / targets
        return over_rows(of_row, self, y, z, axes=(y.ndim - 1, int(vector)))

    def of_row(self, y: Array, z: Array) -> Array:
        metric, z = self.metric, self.read(z[None])[0]
        if isinstance(self.link, Labels) and isinstance(scale_read_by(metric), Decision):
            return jnp.where(jnp.isnan(z), z, y != z)
        if isinstance(metric, Metric):
            return metric.of_row(y, z)
        return metric.of_row(y, z).mean() if isinstance(metric, Loss) else _metric_of_row(metric, y, z)

    def snapshot(self, labels: tuple[int, ...], predictions: tuple[int, ...]) -> "BoundMetric":
        """A copy with a `snapshot` of each user function, for a row's ``y`` and ``z`` of these shapes."""
        metric = self.metric
        if isinstance(metric, OwnMetric):
            metric = OwnMetric(metric.loss.snapshot(labels, predictions))
        elif isinstance(metric, Loss):
            metric = metric.snapshot(labels, predictions)
        elif not isinstance(metric, Metric | Pooled):
            metric = snapshot_in_range(metric, _metric_of_row, "metric", {"y": labels, "z": predictions}, order=1)
        return BoundMetric(metric, self.link.snapshot(predictions))

    @property
    def by_target(self) -> Callable[..., Array] | None:
        """`Metric.by_target`, or None if the predictions would need converting first."""
        return self.metric.by_target if isinstance(self.metric, Metric) and self._takes_one_target() else None

    def _takes_one_target(self) -> bool:
        built_in = scale_read_by(self.metric) is not None and getattr(self.metric, "outputs", None) is None
        return built_in and type(self.link) is type(scale_read_by(self.metric)) is Identity

    def labels(self, y: Array) -> Array:
        """``y`` as a built-in metric expects it. The concordance needs any strata in a fourth column."""
        return Spells.of(y, True).completed() if has_strata(self.link) and needs_pairs(self.metric) else y

    def read(self, z: Array) -> Array:
        """The predictions, converted to the metric's scale."""
        target = scale_read_by(self.metric)
        if target is None:
            return z[..., 0] if isinstance(self.link, Shared) else z
        return z if isinstance(self.link, Labels) else converted(z, self.link, target)

    def check(self, y: Array, outputs: int | None) -> None:
        """Raise unless the metric can score these labels against predictions of so many outputs."""
        metric, link, target = self.metric, self.link, scale_read_by(self.metric)
        misread = isinstance(link, Labels) != reads_labels(metric) and not isinstance(target, Decision)
        gives_mean = isinstance(link, Logit) and outputs is None and reads_mean(metric)
        if link.of_classifier and misread and not gives_mean:
            raise ValueError(
                f"These predictions are a classifier's {link.holds}, which {name_of(metric)} would misread. Estimate "
                "the risk again, with it as the metric."
            )
        if isinstance(link, Labels) and isinstance(target, Decision):
            return
        if isinstance(target, Shared) and not target.takes_as_is(link):
            raise ValueError(
                f"The metric {name_of(metric)} needs its shared parameters, which only a model with that loss fits. "
                "Give another metric."
            )
        outputs = None if isinstance(target, Shared) else self._outputs_read(outputs)
        if isinstance(metric, Metric):
            metric.check(self.labels(y), outputs)
        elif isinstance(metric, Loss):
            if metric.outputs != outputs and y.shape[1:] != (outputs,):
                raise ValueError(
                    f"The metric {name_of(metric)} takes {metric.outputs or 1} predictions per row, but there are "
                    f"{outputs or 1}."
                )
            if outputs is None and metric.label_columns is None and (metric.quadratic or not metric.takes_any_labels):
                require_one_label(metric, y)
            metric.require_labels(y, f" for the metric {name_of(metric)}")
        elif not isinstance(metric, Pooled | OwnMetric | Snapshot):
            require_of_one_row(metric, y, outputs)

    def check_predictions(self, z: Array) -> None:
        """Raise if a JAX black box returned other numbers where probabilities are needed."""
        needed = isinstance(self.link, Returned) and isinstance(scale_read_by(self.metric), Logit)
        if needed and not is_traced(z) and not np.all(Returned().are_probabilities(np.asarray(z))):
            raise ValueError(
                f"The black box predicts from {np.nanmin(z):.3g} to {np.nanmax(z):.3g}, but {name_of(self.metric)} "
                "needs probabilities, from 0 to 1. If those are log-odds, return jax.nn.sigmoid or softmax of them."
            )

    def _outputs_read(self, outputs: int | None) -> int | None:
        """How many numbers per row the metric gets. A supplied mean may have fewer than there are outputs."""
        outputs = 1 + self.link.count if isinstance(self.link, Shared) else outputs
        z = jax.ShapeDtypeStruct((1,) if outputs is None else (1, outputs), working_dtype())
        try:
            with in_jax():
                shape = eqx.filter_eval_shape(lambda z: self.read(z), z).shape
        except ValueError as error:
            raise ValueError(f"The metric {name_of(self.metric)} cannot score {self.link.holds}. {error}") from error
        return shape[1] if shape[1:] else None


MetricLike: TypeAlias = JaxFunction | Deviance
"""What a user may pass as a metric: one of `alojax.metrics`, a loss, or a function ``(y, z)`` of one row."""

HeldMetric: TypeAlias = MetricLike | OwnMetric | BoundMetric | None
"""A metric at any stage between the user's argument and a `BoundMetric`. None stands for the loss's own."""


def _metric_of_row(fn: JaxFunction, y: Array, z: Array) -> Array:
    return call_on_row(fn, "metric", y, z)


def _value_alone(metric: BoundMetric, y: Array, z: Array) -> tuple[Array, Array]:
    return metric.of_row(y, z), z


def _value_and_slope(metric: BoundMetric, y: Array, z: Array) -> tuple[Array, Array]:
    if z.ndim:
        return jax.value_and_grad(lambda z: metric.of_row(y, z))(z)
    return jax.jvp(lambda z: metric.of_row(y, z), (z,), (jnp.ones_like(z),))


def as_metric(metric: HeldMetric) -> JaxFunction | BoundMetric | None:
    """``metric`` in a form that can be passed to compiled code, and None for the loss's own."""
    if metric is None or isinstance(metric, Deviance):
        return None
    return metric if isinstance(metric, Metric | BoundMetric) else as_pytree(metric)


def bound(metric: HeldMetric, link: Link) -> BoundMetric:
    """The metric as a `BoundMetric` with this link, unless it is one already."""
    return metric if isinstance(metric, BoundMetric) else BoundMetric(metric, link)


def default_of(loss: Loss) -> BoundMetric:
    """The loss's default metric."""
    return BoundMetric(OwnMetric(loss), _UNDECLARED)


def unbound(metric: HeldMetric) -> Any:
    return metric.metric if isinstance(metric, BoundMetric) else metric


def scale_read_by(metric: HeldMetric) -> Link | None:
    """The scale on which the metric expects predictions. None for a user's metric, which gets them unconverted."""
    metric = unbound(metric)
    if isinstance(metric, Loss):
        return None if isinstance(metric.link, Undeclared | Supplied) else metric.link
    # A scorer's pooled metric has a scale too if it needs the shared parameters.
    return getattr(metric, "reads", None) if isinstance(metric, Metric | Pooled) else None


def reads_labels(metric: HeldMetric) -> bool:
    """Whether the metric should be given a classifier's ``predict``, and not its scores."""
    target = scale_read_by(metric)
    return target is None or type(target) in (Identity, Decision)


def reads_mean(metric: HeldMetric) -> bool:
    """Whether it is a built-in metric or loss for regression."""
    return type(scale_read_by(metric)) is Identity


def is_pooled(metric: HeldMetric) -> bool:
    """Whether the metric is a function of all rows together, with no value per row."""
    metric = unbound(metric)
    return isinstance(metric, Pooled) or (isinstance(metric, Metric) and metric.pooled)


def ranks(metric: HeldMetric) -> bool:
    """Whether the metric compares the predictions of different rows."""
    metric = unbound(metric)
    return isinstance(metric, Metric) and metric.ranks


def runs_on_host(metric: HeldMetric) -> bool:
    """Whether it is a user's pooled metric, which may be in NumPy and so is kept out of the engine's compiled code."""
    return isinstance(unbound(metric), Pooled)


def orientation(metric: HeldMetric) -> float:
    """The sign that makes lower better."""
    return -1.0 if getattr(unbound(metric), "greater_is_better", False) else 1.0


def greatest_value(metric: HeldMetric, y: Array, z: Array) -> float:
    """An upper bound on the metric of one row, or infinity if none is known."""
    metric = unbound(metric)
    return metric.greatest[z.ndim > y.ndim] if isinstance(metric, Metric) else math.inf


def score(metric: BoundMetric, y: Array, z: Array, weights: Array) -> tuple[Array, Array | None]:
    """The risk of the predictions ``z``, and each row's value unless the metric is pooled."""
    if runs_on_host(metric):
        return pooled_value(metric.metric, y, metric.read(z), weights), None
    if is_pooled(metric):
        return metric.metric.fn(metric.labels(y), metric.read(on_rows(weights > 0, z)), weights), None

    pointwise, _ = metric.terms(y, z, z.ndim == 2, False, weights)
    # The metric may overflow at a row of weight 0, which must not affect the mean or its derivative.
    ignored = (weights == 0) & ~xp.isfinite(pointwise)

    def without_overflow() -> Array:
        return metric.terms(y, on_rows(~ignored, z), z.ndim == 2, False, weights)[0]

    counted = if_needed(ignored, without_overflow, lambda: pointwise)
    risk = total(weights * xp.where(ignored, 0, counted)) / total(weights)
    if needs_pairs(metric):
        loss = metric.metric.loss if isinstance(metric.metric, OwnMetric) else metric.metric
        risk = xp.where(has_pairs(loss.spells(y), weights), risk, np.nan)
    return risk, pointwise


def needs_pairs(metric: HeldMetric) -> bool:
    """Whether it is Cox's loss or the concordance, which compare each event with the rows at risk at its time."""
    metric = unbound(metric)
    metric = metric.loss if isinstance(metric, OwnMetric) else metric
    if isinstance(metric, Loss):
        return metric.tie_rule is not None
    return isinstance(metric, Metric) and metric.label_columns is ANY_SURVIVAL


def score_each(metric: BoundMetric, y: Array, predictions: Array, weights: Array) -> Array:
    """The risk of each of several sets of predictions of the same rows."""
    if runs_on_host(metric) and not is_traced((y, predictions, weights)):
        return xp.stack([score(metric, y, z, weights)[0] for z in np.asarray(predictions)])
    return _score_each(metric, y, predictions, weights)


@compiled
def _score_each(metric: BoundMetric, y: Array, predictions: Array, weights: Array) -> Array:
    if is_pooled(metric) or not on_host():
        return map_together(lambda z: score(metric, y, z, weights)[0], predictions)
    pointwise, _ = metric.terms(y, predictions, predictions.ndim == 3, False, weights)
    return np.where(weights > 0, pointwise, 0) @ weights / weights.sum()


def size_of(cost: Any, sign: float) -> Any:
    """The scale for relative errors in ``cost = sign · risk``: ``1 − risk`` for a score such as R², else ``|risk|``."""
    return np.where((sign < 0) & (cost >= -1), 1 + cost, np.abs(cost))

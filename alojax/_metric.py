"""What the engine asks of a metric, and the one place where predictions become a risk."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._arrays import as_array, as_rows, require
from ._domain import REAL, Domain, classes
from ._function import as_pytree, call_on_row
from ._sets import on_rows


@dataclasses.dataclass(frozen=True, repr=False)
class Metric:
    """A built-in metric: of one row or, if ``pooled``, of the labels, predictions and weights of all rows."""

    fn: Callable[..., Array]
    labels: Domain = REAL
    pooled: bool = False
    greater_is_better: bool = False
    ranks: bool = False
    """Whether it compares the predictions of different rows, which different fits have made."""
    multiclass: Callable[..., Array] | None = None
    """What it is for one row that has a ``z`` per class."""

    def check(self, y: Any, outputs: int | None) -> None:
        """Raise unless this can score these labels against predictions of so many outputs."""
        by_class = outputs is not None and y.ndim == 1 and self.multiclass is not None
        if outputs is not None and not by_class and (self.ranks or y.shape[1:] != (outputs,)):
            raise ValueError(
                f"The metric {self} cannot score {outputs} outputs per row against y of shape {y.shape}. "
                "Give a function (y, z) of one row, in which z is a vector."
            )
        require("y", y, classes(outputs) if outputs and by_class else self.labels, f" for the metric {self}")

    def __call__(self, y: Any, z: Any, weights: Any = None) -> Array:
        y, z = as_array("y", y), as_array("z", z)
        outputs = z.shape[1] if y.ndim and z.ndim == 2 and z.shape[1] > 1 else None
        if y.ndim and z.ndim and y.shape[1:] != (outputs,):
            y, z = as_rows("y", y, len(z), "z"), z if outputs else as_rows("z", z, len(z), "z")
        self.check(y, outputs)
        y, z = jnp.asarray(y, dtype=float), jnp.asarray(z, dtype=float)
        if not self.pooled:
            return jax.vmap(self.of_row)(y, z) if outputs else self.fn(y, z)
        return self.fn(y, z, jnp.ones(len(y)) if weights is None else jnp.asarray(weights, dtype=float))

    def of_row(self, y: Array, z: Array) -> Array:
        """With several targets, the mean over them."""
        return self.multiclass(y, z) if self.multiclass and z.ndim > y.ndim else self.fn(y, z).mean()

    def __repr__(self) -> str:
        return self.fn.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.fn.__module__}:{self}",)


def as_metric(metric: Any) -> Callable[..., Any] | None:
    """``metric`` in a form that can be passed to compiled code."""
    return metric if metric is None or isinstance(metric, Metric) else as_pytree(metric)


def is_pooled(metric: Any) -> bool:
    """Whether the metric is one of all rows together, with no value per row."""
    return isinstance(metric, Metric) and metric.pooled


def orientation(metric: Any) -> float:
    """The sign that makes lower better."""
    return -1.0 if getattr(metric, "greater_is_better", False) else 1.0


def score(metric: Callable[..., Any], y: Array, z: Array, weights: Array) -> tuple[Array, Array | None]:
    """The risk of the predictions ``z``, and each row's value unless the metric is pooled."""
    if isinstance(metric, Metric) and metric.pooled:
        return metric.fn(y, on_rows(weights > 0, z), weights), None

    @jax.vmap
    def rows(y: Array, z: Array) -> Array:
        return metric.of_row(y, z) if isinstance(metric, Metric) else call_on_row(metric, "metric", y, z)

    pointwise = rows(y, z)
    # A row of no weight may overflow, and must spoil neither the mean nor its derivative.
    ignored = (weights == 0) & ~jnp.isfinite(pointwise)
    counted = jnp.where(ignored, 0, rows(y, on_rows(~ignored, z)))
    return weights @ counted / weights.sum(), pointwise

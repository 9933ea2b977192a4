"""The types of the objects in `alojax.metrics`, with their checks of the labels."""

import dataclasses
import math
import pkgutil
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import Array, as_jax, xp
from .._backend.choice import backend_for, in_jax, running_on
from .._backend.precision import eps
from .._data.arrays import as_array, as_labels, as_rows, require
from .._data.domain import REAL, Domain, classes
from .._data.frames import require_same_order
from .._data.rows import on_rows
from .._data.types import ArrayLike, Numbers
from .function import name_of
from .labels import LabelColumns
from .links import (
    Identity,
    Link,
)


@dataclasses.dataclass(frozen=True, repr=False)
class Metric:
    """A built-in metric. ``fn`` takes one row's ``(y, z)`` or, if ``pooled``, all rows' ``(y, z, weights)``."""

    fn: Callable[..., Array]
    reads: Link = dataclasses.field(default_factory=Identity)
    """The scale on which ``fn`` takes predictions."""
    labels: Domain = REAL
    pooled: bool = False
    greater_is_better: bool = False
    ranks: bool = False
    """Whether it compares the predictions of different rows, which come from different held-out fits."""
    multiclass: Callable[..., Array] | None = None
    """The function that replaces ``fn`` if a row has one ``z`` per class."""
    greatest: tuple[float, float] = (math.inf, math.inf)
    """Upper bounds on ``fn`` and on ``multiclass`` for one row."""
    label_columns: LabelColumns | None = None
    """What the columns of ``y`` are, if it must have several."""
    by_target: Callable[..., Array] | None = None
    """For a pooled metric that is a mean over the columns of ``y``: the value for each column, or NaN if undefined."""

    def check(self, y: Array, outputs: int | None) -> None:
        """Raise unless this can score these labels against predictions of so many outputs."""
        if self.label_columns is not None and outputs is None:
            return self.label_columns.require(y, f" for the metric {self}")
        if outputs is None:
            require_one_label(self, y)
        by_class = outputs is not None and y.ndim == 1 and self.multiclass is not None
        if outputs is not None and not by_class and (self.ranks or y.shape[1:] != (outputs,)):
            raise ValueError(
                f"The metric {self} cannot score {outputs} outputs per row against y of shape {y.shape}. "
                "Give a function (y, z) of one row, in which z is a vector."
            )
        require("y", y, classes(outputs) if outputs and by_class else self.labels, f" for the metric {self}")

    def __call__(self, y: Numbers, z: Numbers, weights: ArrayLike | None = None) -> Array:
        require_same_order(y=y, z=z, weights=weights)
        y = y if self.label_columns is None else self.label_columns.ordered(y)
        y, z = as_labels(y, classes=self.labels is not REAL), as_array("z", z)
        outputs = z.shape[1] if y.ndim and z.ndim == 2 and z.shape[1] > 1 else None
        if self.label_columns is not None:
            self.check(y, outputs)
            return self._of_table(y, z, weights)
        if y.ndim and z.ndim and y.shape[1:] != (outputs,):
            y, z = as_rows("y", y, len(z), "z"), z if outputs else as_rows("z", z, len(z), "z")
        self.check(y if outputs else y.reshape(-1), outputs)
        y, z = jnp.asarray(y, dtype=float), jnp.asarray(z, dtype=float)
        with in_jax():
            if not self.pooled:
                return jax.vmap(self.of_row)(y, z) if outputs else self.fn(y, z)
            return self.fn(y, z, jnp.ones(len(y)) if weights is None else jnp.asarray(weights, dtype=float))

    def _of_table(self, y: Array, z: Array, weights: ArrayLike | None) -> Array:
        """The value for a y of several columns, computed on the host in float64 so that no times round to ties."""
        with running_on(backend_for(needs_host=True)):
            by_row = {"z": z, "weights": np.ones(len(y)) if weights is None else weights}
            arrays = [y, *(as_rows(name, each, len(y), "y") for name, each in by_row.items())]
            value = self.fn(*(xp.asarray(each, float) for each in arrays))
        return as_jax(value)

    def of_row(self, y: Array, z: Array) -> Array:
        """The value for one row. With several targets it is their mean."""
        return self.multiclass(y, z) if self.multiclass and z.ndim > y.ndim else self.fn(y, z).mean()

    @property
    def __name__(self) -> str:
        return self.fn.__name__

    def __repr__(self) -> str:
        return self.__name__

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (f"{self.fn.__module__}:{self}",)


class Deviance:
    """The type of `metrics.deviance`, which `as_metric` turns into None."""

    def __repr__(self) -> str:
        return "deviance"

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, ("alojax.metrics:deviance",)


def require_one_label(metric: object, y: Array) -> None:
    if y.ndim > 1:
        raise ValueError(
            f"The metric {name_of(metric)} takes one label per row, but y has {y.shape[1]} columns. Give a function "
            "(y, z) of one row, in which y is a vector."
        )


def r2_factors(y: Array, weights: Array) -> Array:
    """The ``c`` in ``R² = 1 − Σₖ cₖ · MSEₖ``: ``1 / (K · var(yₖ))`` for the K targets that vary, and 0 for the others.

    Whether a target varies is judged by its range, because the computed variance of a constant is rounding noise.
    """
    counted = weights > 0
    low, high = on_rows(counted, y, np.inf).min(axis=0), on_rows(counted, y, -np.inf).max(axis=0)
    varies = high - low > 2 * eps() * xp.abs(high)
    variances = weights @ (y - weights @ y / weights.sum()) ** 2 / weights.sum()
    return varies / (xp.sum(varies) * xp.where(varies, variances, 1))

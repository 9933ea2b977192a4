"""The difference between two risks on the same rows."""

from collections.abc import Callable

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, to_numpy, xp
from .._backend.compilation import compiled
from .._data.stored import Stored, replaced
from .._data.types import ArrayLike, BlackBox, MatrixLike, Numbers
from .._inputs.entry import entry_point, result_method
from .._model.metric import MetricLike
from .._model.model import Model, loss_of
from .._risk.alo import alo
from .._risk.covariance import Detail
from .._risk.interval import absolute_error_of, difference_interval, material_part
from .._risk.result import Risk, required
from .._risk.variance import VarianceComponents, standard_error
from .estimator import as_estimator


class Difference(Stored):
    """The risk of one model minus that of another.

    Attributes
    ----------
    value
        Below 0 if the first model is better, for a metric where lower is.
    reliable
        Whether both risks are.
    """

    value: Array
    reliable: Array
    _variance: VarianceComponents | None

    @property
    @result_method
    def se(self) -> Array | None:
        """The standard error for the fitted target, with any material error of ALO. None for a pooled metric."""
        return None if self._variance is None else standard_error(self._variance, self.value, False)

    @result_method
    def interval(self, level: float = 0.95, target: str = "fitted") -> tuple[Array, Array]:
        """As for `Risk`, but skewness only ever widens it."""
        return difference_interval(required(self._variance), self.value, level, target)

    def __repr__(self) -> str:
        summary = f"Difference a − b: {float(self.value):.6g}"
        if self._variance is not None:
            low, high = self.interval()
            summary += f"{self._variance.describe(self.value)}, 95% interval {float(low):.3g} to {float(high):.3g}"
        return summary if self.reliable else f"{summary}\n  unreliable, since one of the risks is"


@entry_point
def compare(
    model_a: Model | BlackBox,
    model_b: Model | BlackBox,
    X: MatrixLike,
    y: ArrayLike,
    X_b: MatrixLike | None = None,
    *,
    estimator: Callable[..., Risk] = alo,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
) -> Difference:
    """The risk of ``model_a`` minus that of ``model_b``, paired row by row, which makes its error far smaller.

    Other arguments are those of `alo`.

    Parameters
    ----------
    X_b
        Other columns for ``model_b``, for the same rows.
    estimator
        `alo`, `loo`, `kfold` or `holdout`, configured by ``functools.partial``. Both models see the same folds.
    metric
        Needed if the two losses differ.
    """
    estimate = as_estimator(
        estimator, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    if (
        isinstance(model_a, Model)
        and isinstance(model_b, Model)
        and estimate.metric is None
        and not eqx.tree_equal(to_numpy(loss_of(model_a)), to_numpy(loss_of(model_b)))
    ):
        raise ValueError("The two models have different losses, and so different default metrics. Give one metric.")
    if X_b is not None and np.shape(X_b)[:1] != np.shape(X)[:1]:
        raise ValueError(f"X_b has shape {np.shape(X_b)}, but X has {np.shape(X)}. Give columns for the same rows.")
    a = estimate(model_a, X, y, Detail.PAIRS)
    b = estimate(model_b, X if X_b is None else X_b, y, Detail.PAIRS)
    if not np.array_equal(a._tested, b._tested):
        raise ValueError("The estimator held out different rows for the two models. Give it a fixed test set.")
    variance = (
        None if a._variance is None or b._variance is None else _of_difference(a._variance, b._variance, _bias(a, b))
    )
    return Difference(a.value - b.value, a.reliable & b.reliable, variance)


def _bias(a: Risk, b: Risk) -> Array:
    """ALO errs in the same direction for like models, so only the difference of its errors is left."""
    first, second = (absolute_error_of(risk.value, risk._diagnostics.error) for risk in (a, b))
    return xp.where(xp.isinf(first), first, xp.abs(first - second))


@compiled
def _of_difference(a: VarianceComponents, b: VarianceComponents, bias: Array) -> VarianceComponents:
    variance = a.minus(b)
    if variance.pair is None:
        return variance
    excess = material_part(bias, standard_error(variance, bias, False))
    return replaced(variance, pair=xp.maximum(variance.pair, 0) + excess**2)

"""The difference between two risks on the same rows."""

from collections.abc import Callable

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, ratio, to_backend, xp
from .._backend.choice import is_traced
from .._backend.compilation import compiled
from .._data.status import quiet
from .._data.stored import Stored, replaced
from .._data.types import ArrayLike, BlackBox, MatrixLike, Numbers
from .._inputs.entry import entry_point, result_method, unrounded
from .._model.builtin_metric import Metric
from .._model.metric import MetricLike
from .._model.model import Model
from .._risk.alo import alo
from .._risk.covariance import Detail
from .._risk.results.interval import difference_interval, material_part
from .._risk.results.metric_identity import are_alike, are_distinct, by_metric
from .._risk.results.observations import recorded
from .._risk.results.risk import Risk, absolute_error_of, required, with_error_bars
from .._risk.results.variance import VarianceComponents, standard_error
from .estimator import as_estimator

_OPTIMISM_ERROR = 0.5
"""The relative standard error assumed for a search's optimism. bench/search.py counts the wrong verdicts."""


class Difference(Stored):
    """The risk of one model minus that of another.

    Attributes
    ----------
    value
        Below 0 if the first model is better, for a metric where lower is. It includes the ``optimism`` of a risk
        that `tune` found with many hyperparameters.
    reliable
        Whether both risks are.
    """

    value: Array
    reliable: Array
    _variance: VarianceComponents | None
    _metric: Metric | str | None = eqx.field(static=True, default=None)

    @property
    @result_method
    def se(self) -> Array | None:
        """The standard error for the fitted target, with any material error of ALO. None if the risks have none."""
        return None if self._variance is None else standard_error(self._variance, self.value, False)

    @result_method
    def interval(self, level: float = 0.95, target: str = "fitted") -> tuple[Array, Array]:
        """The ends of a confidence interval, with the arguments of `Risk.interval`. Skewness only ever widens it."""
        return difference_interval(required(self._variance), self.value, level, target)

    def __repr__(self) -> str:
        error_bar = "" if self._variance is None else self._variance.describe(self.value)
        summary = f"Difference a - b: {float(self.value):.6g}{error_bar}{by_metric(self._metric)}"
        if self._variance is not None:
            low, high = self.interval()
            summary += f", 95% interval {float(low):.3g} to {float(high):.3g}"
        return summary if self.reliable else f"{summary}\n  unreliable, since one of the risks is"


@entry_point
def compare(
    model_a: Model | BlackBox | Risk,
    model_b: Model | BlackBox | Risk,
    X: MatrixLike | None = None,
    y: ArrayLike | None = None,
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

    It also takes two finished `Risk`s of the same rows, and then no other argument but a ``metric`` to `Risk.rescore`
    both by. Without that their metrics must be the same; your own functions must have one name and code.
    Finished risks get error bars for a pooled metric too. Their pair term needs X, and is estimated without it, so
    ``se`` is only near that from the models. Other arguments are those of `alo`.

    After a search over many hyperparameters, give it ``tuned.risk``. That includes the search's ``optimism``, which the
    model alone does not show.

    Parameters
    ----------
    X_b
        Other columns for ``model_b``, for the same rows.
    estimator
        `alo`, `loo`, `kfold` or `holdout`, configured by ``functools.partial``. Both models see the same folds.
    metric
        Needed if the two losses differ.
    """
    if isinstance(model_a, Risk) or isinstance(model_b, Risk):
        if frequency or estimator is not alo or any(each is not None for each in (X, y, X_b, weights, offset, groups)):
            raise ValueError("Finished risks have their rows and weights already. Give compare no more than a metric.")
        return _difference(*_finished(model_a, model_b, metric))
    if X is None or y is None:
        raise ValueError("compare needs X and y with two models. Or give it two finished Risks, such as tuned.risk.")
    estimate = as_estimator(
        estimator, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    if isinstance(model_a, Model) and isinstance(model_b, Model):
        estimate.require_one_metric([model_a, model_b])
    if X_b is not None and np.shape(X_b)[:1] != np.shape(X)[:1]:
        raise ValueError(f"X_b has shape {np.shape(X_b)}, but X has {np.shape(X)}. Give columns for the same rows.")
    a = estimate(model_a, X, y, Detail.PAIRS)
    b = estimate(model_b, X if X_b is None else X_b, y, Detail.PAIRS)
    if not np.array_equal(a._tested, b._tested):
        raise ValueError("The estimator held out different rows for the two models. Give it a fixed test set.")
    return _difference(a, b)


def _finished(a: object, b: object, metric: MetricLike | None) -> tuple[Risk, Risk]:
    """Check that two finished risks are of the same rows and metric, and give each its variance if it can have one."""
    if not (isinstance(a, Risk) and isinstance(b, Risk)):
        raise ValueError(f"compare got a {type(a).__name__} and a {type(b).__name__}. Give two Risks, or two models.")
    a, b = unrounded(a), unrounded(b)
    if a.status.ndim or b.status.ndim:
        raise ValueError("These are several risks. Call jax.vmap(compare) on them.")
    if not (_are_equal(a._y, b._y) and _are_equal(a._tested, b._tested)):
        raise ValueError("The two risks differ in their y, weights or test rows. Estimate both on the same rows.")
    if recorded(a._observations) != recorded(b._observations):
        raise ValueError(
            "The two risks differ in their groups, neighbors, frequency or time order. Give both the same."
        )
    if metric is not None:
        a, b = to_backend(a.rescore(metric)), to_backend(b.rescore(metric))
    if not are_alike(a._metric, b._metric):
        raise ValueError(f"One risk is by {a._metric}, and the other by {b._metric}. Give compare one metric.")
    if are_distinct(a._fingerprint, b._fingerprint):
        raise ValueError(f"The risks are by two different functions, both named {a._metric}. Give compare one metric.")
    return _with_variance(a), _with_variance(b)


def _are_equal(a: Array, b: Array) -> bool:
    """Whether two arrays agree in float32, to which either may have been rounded. Traced ones need only one shape."""
    return a.shape == b.shape and (is_traced((a, b)) or np.array_equal(*np.array([a, b], np.float32)))


def _with_variance(risk: Risk) -> Risk:
    """The risk with its variance, if it was made without one or its metric is a pooled built-in."""
    if risk._variance is None and risk.pointwise is None and isinstance(risk._metric, Metric):
        with quiet():  # Its estimator has warned already.
            return to_backend(risk.rescore(risk._metric))
    return with_error_bars(risk)


def _difference(a: Risk, b: Risk) -> Difference:
    """``a − b``, with the optimism of any search added to each."""
    share = _unshared(a.leverage, b.leverage, a._tested)
    variance = (
        None
        if a._variance is None or b._variance is None
        else _of_difference(a._variance, b._variance, _bias(a, b), share)
    )
    value = a.value - b.value
    if a._optimism is not None or b._optimism is not None:
        optimism = (0 if a._optimism is None else a._optimism) - (0 if b._optimism is None else b._optimism)
        value = value + optimism
        if variance is not None and variance.pair is not None:
            variance = replaced(variance, pair=xp.maximum(variance.pair, 0) + (_OPTIMISM_ERROR * optimism) ** 2)
    return Difference(value, a.reliable & b.reliable, variance, a._metric)


def _bias(a: Risk, b: Risk) -> Array:
    """ALO's error in ``a − b``. It has the same sign in the two risks of similar models, so their errors subtract."""
    first, second = absolute_error_of(a), absolute_error_of(b)
    return xp.where(xp.isinf(first), first, xp.abs(first - second))


@compiled
def _unshared(a: Array | None, b: Array | None, tested: Array) -> Array:
    """The share of two risks' pair terms that does not cancel in their difference: ``var(a − b) / (var a + var b)``.

    ``a`` and ``b`` are the fits' leverages. A pair term is proportional to the squared norm of the hat matrix, and for
    Gaussian rows so is the variance of that matrix's diagonal.
    """
    if a is None or b is None:
        return xp.zeros(())
    leverages, counted = xp.where(tested > 0, xp.stack([a, b, a - b]), 0), 1.0 * (tested > 0)
    first, second, difference = (leverages - (leverages @ counted / counted.sum())[:, None]) ** 2 @ counted
    return xp.minimum(ratio(difference, first + second), 1)


@compiled
def _of_difference(a: VarianceComponents, b: VarianceComponents, bias: Array, unshared: Array) -> VarianceComponents:
    """The variance of ``a − b``, with the square of any material part of ALO's ``bias`` added to its pair term."""
    variance = a.minus(b)
    if variance.pair is None or a.pair is None or b.pair is None:
        return variance
    if a.pairs is None or b.pairs is None:
        # Between nested models the rows' differences can all be small by chance, so the leverages give a floor.
        variance = replaced(variance, pair=xp.maximum(variance.pair, unshared * (a.pair + b.pair)))
    excess = material_part(bias, standard_error(variance, bias, False))
    return replaced(variance, pair=xp.maximum(variance.pair, 0) + excess**2)

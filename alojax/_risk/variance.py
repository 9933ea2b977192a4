"""Why k-fold beats one split: the central limit theorem of Austern and Zhou (2020), with plug-in estimates."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy  # its optimizers, which are slow to import, load on first use
from jax import Array
from jax.flatten_util import ravel_pytree

from .._arrays import as_array
from .._domain import as_leaf
from .._entry import entry_point
from .._function import as_pytree, call_for_scalar
from .._inputs import checked_data
from .._precision import by_precision, compiled, working_dtype
from .._sets import removed_fraction
from .._status import ConvergenceWarning, warn
from .alo import alo
from .spread import centred_terms


class MEstimator(eqx.Module):
    """Parameters that minimize the mean of ``train_loss(row, parameters)``, scored by ``test_loss(row, parameters)``.

    A row is the pair ``(x, y)``, or ``x`` alone if there is no y. Both losses are smooth JAX functions, and any penalty
    is part of the first. ``start`` is a first guess: a number, an array or a pytree of them.
    """

    train_loss: Callable[..., Any] = eqx.field(converter=as_pytree)
    test_loss: Callable[..., Any] = eqx.field(converter=as_pytree)
    start: Any = eqx.field(converter=lambda start: _as_parameters(start))


class Variances(eqx.Module):
    """The variance of cross-validation around the average risk, to first order.

    Attributes
    ----------
    sigma1_squared, sigma2_squared, rho
        The variance of a row's metric, that of its effect on the risk as a training row, and their covariance.
    split_variance, kfold_variance
        ``(k·σ₁² + k/(k − 1)·σ₂²) / n`` for testing on one fold, and ``(σ₁² + σ₂² + 2ρ) / n`` for all k.
    ratio
        The first over the second. It is k if the metric is what training minimizes.
    """

    sigma1_squared: Array
    sigma2_squared: Array
    rho: Array
    split_variance: Array
    kfold_variance: Array
    ratio: Array

    def __repr__(self) -> str:
        return (
            f"Variances: σ₁² {self.sigma1_squared:.4g}, σ₂² {self.sigma2_squared:.4g}, ρ {self.rho:.4g}\n  one split "
            f"{self.split_variance:.4g}, k-fold {self.kfold_variance:.4g}, which is {self.ratio:.3g} times less"
        )


@entry_point
def cv_variance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    folds: int = 10,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
) -> Variances:
    """Estimate, from one fit, how much less k-fold varies than testing on one of its folds.

    The theorem is for many more rows than parameters, with the penalty per row held fixed, as by ``rescale=True``.
    Other arguments are those of `alo`.

    Parameters
    ----------
    model
        A `Model`, or an `MEstimator`, which needs no y and takes no ``offset`` or ``metric``.
    folds
        The number of folds, k.
    """
    if not isinstance(folds, numbers.Integral) or folds < 2:
        raise ValueError(f"folds is {folds!r}, and must be a whole number of at least 2.")
    if isinstance(model, MEstimator):
        if offset is not None or metric is not None:
            raise ValueError("An MEstimator takes no offset or metric. Write them into its two losses.")
        own, through, count = _m_estimator_terms(model, X, y, weights, bool(frequency))
    else:
        risk = alo(model, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency)
        if risk._spread is None or risk._spread.through is None or risk._spread.stepped:
            raise ValueError("cv_variance needs a metric of one row that has a slope, such as the loss's own.")
        own, through = risk._spread.own, risk._spread.through
        count = jnp.sum((risk._tested > 0) / removed_fraction(risk._tested, frequency))
    first, second, cross = (jnp.sum(a * b) for a, b in ((own, own), (through, through), (own, through)))
    split, kfold = folds * first + folds / (folds - 1) * second, first + second + 2 * cross
    return Variances(count * first, count * second, count * cross, split, kfold, split / kfold)


def _as_parameters(start: Any) -> Any:
    def is_array(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(entry, numbers.Number) for entry in node)

    return jax.tree.map(as_leaf, start, is_leaf=is_array)


def _m_estimator_terms(model: MEstimator, X: Any, y: Any, weights: Any, frequency: bool) -> tuple[Array, ...]:
    X = as_array("X", X)
    flat, labels = X.reshape(len(X), -1), np.zeros(len(X), working_dtype()) if y is None else y
    data = checked_data(flat, labels, weights, None)
    rows = data.X.reshape(X.shape) if y is None else (data.X.reshape(X.shape), data.y)

    def derivative(order: int) -> Callable[[Any], Any]:
        return lambda theta: np.float64(_objective(model, rows, data.weights, theta.astype(working_dtype()), order))

    start = np.float64(ravel_pytree(model.start)[0])
    if not np.isfinite(derivative(0)(start)):
        raise ValueError("train_loss is NaN or infinite at start. Give a start at which it is finite for every row.")
    unbounded = {"gtol": 0, "max_trust_radius": np.inf}
    found = scipy.optimize.minimize(
        derivative(0), start, jac=derivative(1), hess=derivative(2), method="trust-exact", options=unbounded
    )
    theta = found.x.astype(working_dtype())
    own, through, count, converged, sloped = _influences(model, rows, data.weights, theta, frequency)
    if not sloped:
        raise ValueError("test_loss has no slope in the parameters on any row. Give a smooth one, and not a step.")
    if not converged:
        warn("The MEstimator did not reach a strict minimum. Try another start, or add a penalty.", ConvergenceWarning)
    return jnp.where(converged, own, jnp.nan), jnp.where(converged, through, jnp.nan), count


def _of_row(model: MEstimator, role: str) -> Callable[[Array, Any], Array]:
    """One of the losses, as a function of the flattened parameters and a row."""
    unravel, remedy = ravel_pytree(model.start)[1], "Write it for one row: it takes (row, parameters)."
    return lambda theta, row: call_for_scalar(getattr(model, role), role, remedy, row, unravel(theta))


def _mean(model: MEstimator, role: str, rows: Any, weights: Array) -> Callable[[Array], Array]:
    return lambda theta: jnp.average(jax.vmap(_of_row(model, role), (None, 0))(theta, rows), weights=weights)


@compiled
def _objective(model: MEstimator, rows: Any, weights: Array, theta: Array, order: int) -> Array:
    mean = _mean(model, "train_loss", rows, weights)
    found = (mean, jax.grad(mean), jax.hessian(mean))[order](theta)
    return jnp.where(jnp.isfinite(found), found, 0 if order else jnp.inf)


@compiled
def _influences(model: MEstimator, rows: Any, weights: Array, theta: Array, frequency: bool) -> tuple[Array, ...]:
    """The terms of `Spread`, the number of observations, and whether ``theta`` is a minimum and has any effect."""
    share, fraction = weights / weights.sum(), removed_fraction(weights, frequency)
    gradients = jax.vmap(jax.grad(_of_row(model, "train_loss")), (None, 0))(theta, rows)
    factor = jax.scipy.linalg.cho_factor(jax.hessian(_mean(model, "train_loss", rows, weights))(theta))
    steps = jax.scipy.linalg.cho_solve(factor, gradients.T).T
    values = jax.vmap(_of_row(model, "test_loss"))(theta + (share * fraction)[:, None] * steps, rows)
    slopes = jax.vmap(jax.grad(_of_row(model, "test_loss")), (None, 0))(theta, rows)
    effects = -steps @ (share @ slopes)
    (own, count), (through, _) = (centred_terms(share * term, weights, fraction, None) for term in (values, effects))
    # The Newton step that remains is negligible beside the step of a typical row.
    remaining, typical = (share @ steps) @ (share @ gradients), share @ jnp.sum(steps * gradients, axis=1)
    return own, through, count, remaining <= by_precision(1e-10, 1e-6) * typical, slopes.any()

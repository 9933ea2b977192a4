"""Why k-fold beats one split: the central limit theorem of Austern and Zhou (2020), with plug-in estimates."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy  # its optimizers, which are slow to import, load on first use
from jax.flatten_util import ravel_pytree

from .._backend.arrays import Array, to_backend, xp
from .._backend.choice import backend_for, running_on
from .._backend.lapack import cholesky, cholesky_solve
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import as_floats, by_precision, working_dtype
from .._backend.rows import over_rows
from .._backend.snapshot import Snapshot, snapshot
from .._data.arrays import as_array
from .._data.domain import as_leaf
from .._data.status import ConvergenceWarning, warn
from .._data.stored import Stored
from .._data.types import ArrayLike, JaxFunction, MatrixLike, Numbers
from .._inputs.checks import checked_data
from .._inputs.entry import entry_point
from .._inputs.sets import removed_fraction
from .._model.function import as_pytree, call_for_scalar
from .._model.metric import MetricLike
from .._model.model import Model
from .._risk.alo import alo
from .._risk.results.variance import centred_terms


class MEstimator(Stored):
    """Parameters that minimize the mean of ``train_loss(row, parameters)``, scored by ``test_loss(row, parameters)``.

    A row is the pair ``(x, y)``, or ``x`` alone if there is no y. Both losses are smooth JAX functions, and any penalty
    is part of the first. ``start`` is a first guess: a number, an array or a pytree of them.
    """

    train_loss: JaxFunction = eqx.field(converter=as_pytree)
    test_loss: JaxFunction = eqx.field(converter=as_pytree)
    start: Any = eqx.field(converter=lambda start: _as_parameters(start))


class Variances(Stored):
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
            f"Variances: sigma1² {self.sigma1_squared:.4g}, sigma2² {self.sigma2_squared:.4g}, rho {self.rho:.4g}\n"
            f"  one split {self.split_variance:.4g}, k-fold {self.kfold_variance:.4g}, which is {self.ratio:.3g} "
            "times less"
        )


@entry_point
def cv_variance(
    model: Model | MEstimator,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    folds: int = 10,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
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
        # SciPy finds the minimum, so an accelerator has nothing to gain.
        with running_on(backend_for(needs_host=True)):
            return _variances(*_m_estimator_terms(model, X, y, weights, bool(frequency)), folds=folds)
    risk = to_backend(alo(model, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency))
    if risk._variance is None or risk._variance.through is None or risk._variance.stepped:
        raise ValueError("cv_variance needs a metric of one row that has a slope, such as the loss's own.")
    count = xp.sum((risk._tested > 0) / removed_fraction(risk._tested, frequency))
    return _variances(risk._variance.own, risk._variance.through, count, folds)


def _variances(own: Array, through: Array, count: Array, folds: int) -> Variances:
    """From each row's term as a test row and as a training row, as in `VarianceComponents`, and the number of rows."""
    first, second, cross = (xp.sum(a * b) for a, b in ((own, own), (through, through), (own, through)))
    split, kfold = folds * first + folds / (folds - 1) * second, first + second + 2 * cross
    return Variances(count * first, count * second, count * cross, split, kfold, split / kfold)


def _as_parameters(start: Any) -> Any:
    """A pytree of arrays, in which a list of numbers counts as one array."""

    def is_array(node: object) -> bool:
        return isinstance(node, list) and all(isinstance(entry, numbers.Number) for entry in node)

    return jax.tree.map(as_leaf, start, is_leaf=is_array)


class _RowLoss:
    """One of an `MEstimator`'s losses on all rows, as a function of the flattened parameters."""

    def __init__(self, call: Callable[..., Array], model: MEstimator, rows: tuple[Array, ...], share: Array) -> None:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(model.start))
        self._loss = snapshot(to_backend(model), call, (size,), *(array.shape[1:] for array in rows))
        self._rows, self._share, self._axes = rows, share, (1, *(array.ndim - 1 for array in rows))

    def terms(self, theta: Array) -> tuple[Array, Array]:
        """Each row's value and gradient. ``theta`` may have a row for each."""
        return over_rows(_value_and_gradient, self._loss, theta, *self._rows, axes=self._axes)

    def mean(self, theta: Array) -> tuple[float, Array]:
        """The weighted mean and its gradient. An overflow gives infinity, so that the optimizer shortens its step."""
        value, gradient = (self._share @ array for array in self.terms(theta))
        return float(value) if np.isfinite(value) else np.inf, _finite(gradient)

    def hessian(self, theta: Array) -> Array:
        """The Hessian of the weighted mean."""
        total, width = np.zeros((len(theta),) * 2), max(CHUNK_NUMBERS // len(theta) ** 2, 1)
        for start in range(0, len(self._share), width):
            share, *rows = (array[start : start + width] for array in (self._share, *self._rows))
            total += np.tensordot(share, over_rows(_hessian, self._loss, theta, *rows, axes=self._axes), 1)
        return total


def _m_estimator_terms(
    model: MEstimator, X: MatrixLike, y: ArrayLike | None, weights: ArrayLike | None, frequency: bool
) -> tuple[Array, Array, Array]:
    """The terms ``own`` and ``through`` of `VarianceComponents`, and the number of observations.

    With gᵢ the gradient of row i's training loss and H the Hessian of the mean, leaving the row out moves the
    parameters by its share of ``H⁻¹gᵢ``. Its effect on the risk is ``−H⁻¹gᵢ`` times the mean gradient of the test loss.
    """
    X = as_array("X", X)
    flat, labels = X.reshape(len(X), -1), np.zeros(len(X), working_dtype()) if y is None else y
    data = checked_data(flat, labels, weights, None)
    rows = (data.X.reshape(X.shape),) if y is None else (data.X.reshape(X.shape), data.y)
    share, fraction = data.weights / data.weights.sum(), removed_fraction(data.weights, frequency)
    train, test = (_RowLoss(call, model, rows, share) for call in (_train_loss, _test_loss))

    theta = _minimum(train, np.concatenate([as_floats(leaf).ravel() for leaf in jax.tree.leaves(model.start)]))
    (_, gradients), (_, slopes) = train.terms(theta), test.terms(theta)
    if not slopes.any():
        raise ValueError("test_loss has no slope in the parameters on any row. Give a smooth one, and not a step.")
    steps = cholesky_solve(cholesky(train.hessian(theta)), gradients.T).T
    values, _ = test.terms(theta + (share * fraction)[:, None] * steps)
    effects = -steps @ (share @ slopes)
    own, count = centred_terms(share * values, data.weights, fraction, None)
    through, _ = centred_terms(share * effects, data.weights, fraction, None)

    # At a minimum, the Newton decrement of the mean gradient is negligible beside that of a typical row.
    remaining, typical = (share @ steps) @ (share @ gradients), share @ xp.sum(steps * gradients, axis=1)
    if remaining <= by_precision(1e-10, 1e-6) * typical:
        return own, through, count
    warn("The MEstimator did not reach a strict minimum. Try another start, or add a penalty.", ConvergenceWarning)
    return own * np.nan, through * np.nan, count


def _minimum(loss: _RowLoss, start: Array) -> Array:
    if np.isinf(loss.mean(start)[0]):
        raise ValueError("train_loss is NaN or infinite at start. Give a start at which it is finite for every row.")

    def hessian(theta: Array) -> Array:
        return _finite(loss.hessian(theta))

    unbounded = {"gtol": 0, "max_trust_radius": np.inf}
    return scipy.optimize.minimize(loss.mean, start, jac=True, hess=hessian, method="trust-exact", options=unbounded).x


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _train_loss(model: MEstimator, theta: Array, *row: Array) -> Array:
    return _of_row(model.train_loss, "train_loss", model.start, theta, row)


def _test_loss(model: MEstimator, theta: Array, *row: Array) -> Array:
    return _of_row(model.test_loss, "test_loss", model.start, theta, row)


def _of_row(loss: JaxFunction, role: str, start: object, theta: Array, row: tuple[Array, ...]) -> Array:
    argument: Any = row if len(row) > 1 else row[0]
    parameters, remedy = ravel_pytree(start)[1](xp.asarray(theta)), "Write it for one row: it takes (row, parameters)."
    return call_for_scalar(loss, role, remedy, argument, parameters)


def _value_and_gradient(loss: Snapshot, theta: Array, *row: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(theta, *row)


def _hessian(loss: Snapshot, theta: Array, *row: Array) -> Array:
    return jax.hessian(loss)(theta, *row)

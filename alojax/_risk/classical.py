"""The classical estimates from one fit: generalized cross-validation, the infinitesimal jackknife and SURE."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from .. import metrics
from .._arrays import as_array, require
from .._domain import NONNEGATIVE, as_leaf
from .._entry import entry_point
from .._function import name_of
from .._inputs import Data, checked
from .._metric import as_metric
from .._model import Model, loss_of
from .._precision import compiled
from .._problem import pose
from .._sets import by_row
from .._solve.fit import as_fit
from .._solve.optimum import Optimum, solve
from .coupling import Detail, at_full_fit, detail_of
from .doubts import warn_if_unreliable
from .leave_out import Rows, leave_out
from .local import Local, localize
from .outputs import variances
from .result import HeldOut, Risk, as_risk, completed
from .scoring import Scorer


@entry_point
def gcv(
    model: Model,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """Generalized cross-validation (Craven and Wahba 1979): ALO with every row's leverage replaced by the mean.

    For the squared loss it is ``MSE / (1 − df/n)²``. It is too low where some rows have far more leverage than others.
    Arguments are those of `alo`. It is not ``reliable`` if it is more than 25% from ALO, which costs no more.
    """
    data = checked(model, X, y, weights, offset, metric)
    return _estimate(_by_mean_leverage, model, data, metric, frequency, uncertainty)


@entry_point
def jackknife(
    model: Model,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """The infinitesimal jackknife (Jaeckel 1972): each prediction moves by its derivative in the row's weight.

    It is ALO without the division by one minus the leverage, and so is too low unless rows far outnumber degrees of
    freedom. Arguments are those of `alo`, and ``reliable`` is as for `gcv`.
    """
    data = checked(model, X, y, weights, offset, metric)
    return _estimate(_by_derivative, model, data, metric, frequency, uncertainty)


@entry_point
def sure(
    model: Model,
    X: Any,
    y: Any,
    *,
    noise_variance: Any,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """Stein's unbiased risk estimate (1981) for the squared loss, ``MSE + 2 · noise_variance · df/n``.

    It estimates the squared error on new labels at the *same* rows of X, given Gaussian noise of this variance. Its
    ``predictions`` are the fitted ones, moved away from y until each has its row's share of that error. Other arguments
    are those of `alo`.
    """
    data, variance = checked(model, X, y, weights, offset, metric), as_array("noise_variance", noise_variance)
    if not loss_of(model).quadratic or as_metric(metric) not in (None, metrics.squared_error):
        raise ValueError(
            f"sure holds for the squared loss and metric alone, but got {name_of(model.loss)} and the metric {metric}. "
            "Use alo."
        )
    if variance.ndim:
        raise ValueError(f"noise_variance has shape {variance.shape}, and must be one number.")
    require("noise_variance", variance, NONNEGATIVE)
    return _estimate(_by_stein, model, data, None, frequency, uncertainty, as_leaf(variance))


def _estimate(
    predict: Callable[..., Array], model: Model, data: Data, metric: Any, frequency: Any, uncertainty: Any, *more: Any
) -> Risk:
    risk = _classical(predict, model, data, as_metric(metric), bool(frequency), detail_of(uncertainty), *more)
    risk = completed(risk, metric)
    warn_if_unreliable(risk)
    return risk


@compiled
def _classical(
    predict: Callable[..., Array], model: Model, data: Data, metric: Any, frequency: bool, detail: Detail, *more: Any
) -> Risk:
    problem, frame = pose(model, data)
    scorer = Scorer(metric, problem.loss, problem.y, problem.weights, frequency, None)

    def read(optimum: Optimum) -> tuple[HeldOut, Array]:
        local = localize(optimum)
        rows = leave_out(optimum, local, scorer.fraction)
        z, coupling = predict(local, rows, scorer, *more), None
        if detail and not scorer.pooled:
            coupling = at_full_fit(local, rows._replace(predictions=z), scorer, scorer.sensitivity(local.z, z), detail)
        gap = abs(scorer.values(z).sum() / scorer.values(rows.predictions).sum() - 1)
        curvature = local.d.sum() / problem.weights.sum()
        return HeldOut(z, local.z, rows.leverage, coupling=coupling, curvature=curvature), stop_gradient(gap)

    theta, _, status, (held, gap), _ = solve(problem, read)
    risk = as_risk(scorer, as_fit(problem, frame, theta, status), held, detail)
    doubts = risk._doubts if predict is _by_stein else risk._doubts._replace(gap=gap)
    return dataclasses.replace(risk, reliable=risk.reliable & doubts.dismissed(ranks=False), _doubts=doubts)


def _times(q: Array, g: Array) -> Array:
    return jnp.sum(q * g[:, None], axis=2) if q.ndim == 3 else by_row(q, g) * g


def _by_derivative(local: Local, rows: Rows, scorer: Scorer) -> Array:
    return local.z + _times(variances(local), by_row(scorer.fraction, local.g) * local.g)


def _by_mean_leverage(local: Local, rows: Rows, scorer: Scorer) -> Array:
    counts, q = (scorer.weights > 0) / scorer.fraction, variances(local)
    mean, forces = jnp.tensordot(counts, q, 1) / counts.sum(), by_row(scorer.fraction, local.g) * local.g
    if q.ndim == 1:
        slack = 1 - rows.leverage.sum() / counts.sum()
        return local.z + forces * mean / jnp.where(slack > 1e3 * jnp.finfo(q.dtype).eps ** 0.8, slack, jnp.nan)
    leaving = jnp.sum(q @ local.d if local.d.ndim == 3 else q * local.d[:, None, None], axis=0) / counts.sum()
    return local.z + forces @ jnp.linalg.solve(jnp.eye(len(mean)) - leaving, mean).T


def _by_stein(local: Local, rows: Rows, scorer: Scorer, variance: Array) -> Array:
    residuals, q = scorer.y - local.z, variances(local)
    own = by_row(scorer.fraction * local.d, residuals) * (
        by_row(q, residuals) if q.ndim == 1 else jnp.diagonal(q, 0, 1, 2)
    )
    squares = residuals**2 + 2 * jnp.where(variance >= 0, variance, jnp.nan) * own
    return scorer.y - jnp.where(residuals < 0, -1, 1) * jnp.where(
        squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))
    )

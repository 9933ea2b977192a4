"""The classical estimates from one fit: generalized cross-validation, the infinitesimal jackknife and SURE."""

import functools
from collections.abc import Callable

from .. import metrics
from .._backend.arrays import Array, Numeric, square_root, stop_gradient, xp
from .._backend.compilation import compiled
from .._backend.lapack import inverses
from .._backend.precision import working_dtype
from .._data.arrays import as_array, require
from .._data.domain import NONNEGATIVE
from .._data.rows import by_row
from .._data.stored import replaced
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.checks import Inputs, checked
from .._inputs.entry import entry_point
from .._inputs.sizes import require_memory
from .._model.function import name_of
from .._model.metric import MetricLike, as_metric
from .._model.model import Model, loss_of
from .._solvers.coupled.block_model import BlockModel, block_model
from .._solvers.diagnosis.case import Case
from .._solvers.fit import as_fit
from .._solvers.local_model import LocalModel
from .._solvers.optimum import solve
from .._solvers.options import Options
from .._solvers.problem import pose
from .blocks import as_coupled_rows, leaving_in
from .covariance import Detail, at_full_fit, detail_of
from .error import error_of
from .leave_out import leave_out
from .results.result import HeldOut, as_risk, completed, warn_if_unreliable
from .results.risk import Risk
from .scoring import Rows, Scorer


@entry_point
def gcv(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """Generalized cross-validation (Craven and Wahba 1979): ALO with every row's leverage replaced by the mean.

    For the squared loss it is ``MSE / (1 − df/n)²``. It is too low where some rows have far more leverage than others.
    Arguments are those of `alo`. It is not ``reliable`` if it is more than 25% from ALO, which costs no more.
    """
    return _estimate(_by_mean_leverage, checked(model, X, y, weights, offset, metric), frequency, uncertainty)


@entry_point
def jackknife(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """The infinitesimal jackknife (Jaeckel 1972): each prediction moves by its derivative in the row's weight.

    It is ALO without the division by one minus the leverage, and so is too low unless rows far outnumber degrees of
    freedom. Arguments are those of `alo`, and ``reliable`` is as for `gcv`.
    """
    return _estimate(_by_derivative, checked(model, X, y, weights, offset, metric), frequency, uncertainty)


@entry_point
def sure(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    noise_variance: Numeric,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    uncertainty: bool = True,
) -> Risk:
    """Stein's unbiased risk estimate (1981) for the squared loss, ``MSE + 2 · noise_variance · df/n``.

    It estimates the squared error on new labels at the *same* rows of X, given Gaussian noise of this variance. Its
    ``predictions`` are the fitted ones, moved away from y until each has its row's share of that error. Other arguments
    are those of `alo`.
    """
    inputs, variance = checked(model, X, y, weights, offset, metric), as_array("noise_variance", noise_variance)
    if not loss_of(model).quadratic or as_metric(metric) not in (None, metrics.squared_error):
        raise ValueError(
            f"sure holds for the squared loss and metric alone, but got {name_of(model.loss)} and the metric {metric}. "
            "Use alo."
        )
    if variance.ndim:
        raise ValueError(f"noise_variance has shape {variance.shape}, and must be one number.")
    require("noise_variance", variance, NONNEGATIVE)
    return _estimate(_by_stein, inputs._replace(metric=None), frequency, uncertainty, variance.astype(working_dtype()))


def _estimate(
    predict: Callable[..., Array],
    inputs: Inputs,
    frequency: bool,
    uncertainty: bool | Detail,
    variance: Array | None = None,
) -> Risk:
    """A classical estimate, whose ``predict(local, rows, scorer)`` gives its stand-in for the held-out predictions."""
    require_memory(inputs.model, inputs.data.X, inputs.data.outputs, exact=True)
    risk = completed(_classical(predict, inputs, bool(frequency), detail_of(uncertainty), variance), inputs.metric)
    warn_if_unreliable(risk, case=Case(inputs.model, inputs.data))
    return risk


@compiled
def _classical(
    predict: Callable[..., Array], inputs: Inputs, frequency: bool, detail: Detail, variance: Array | None
) -> Risk:
    """`_estimate` without its checks.

    SURE, which has a noise ``variance``, has another target and is not compared with ALO.
    """
    problem, coordinates = pose(inputs.model, inputs.data)
    scorer = Scorer(inputs.metric, problem.loss, problem.y, problem.weights, frequency, None)

    def read(local: LocalModel) -> tuple[HeldOut, Array]:
        rows, terms = leave_out(local, scorer.fraction), None
        if problem.coupling is None:
            z = predict(local, rows, scorer, *([] if variance is None else [variance]))
        else:
            model = block_model(local)
            found = Rows(model.z, predict(model, rows, scorer), rows.leverage)
            steps = functools.partial(_steps_behind, model, found.predictions - model.z)
            z = as_coupled_rows(local, model, found, leaving_in(None, scorer.fraction), steps).predictions
        if detail and not scorer.pooled:
            terms = at_full_fit(local, z, scorer, scorer.sensitivity(rows.fitted, z), detail)
        gap = xp.abs(scorer.values(z).sum() / scorer.values(rows.predictions).sum() - 1)
        held = HeldOut(z, rows.fitted, rows.leverage, covariance=terms, curvature=problem.mean_curvature(local.d))
        if problem.nonconvex:  # Like ALO, these estimates miss a refit's move to another local minimum.
            error = error_of(problem, local, rows, scorer, scorer.sensitivity(rows.fitted, rows.predictions))
            held = held._replace(error=stop_gradient(error))
        return held, stop_gradient(gap)

    found = solve(problem, read, options=Options(exact=True))
    (held, gap), fit = found.reading, as_fit(problem, coordinates, found.theta, found.status)
    risk = as_risk(scorer, fit, held, detail)
    diagnostics = risk._diagnostics._replace(gap=gap if variance is None else None)
    return replaced(risk, reliable=risk.reliable & diagnostics.is_reliable(ranks=False), _diagnostics=diagnostics)


def _steps_behind(model: BlockModel, shift: Array) -> Array:
    """For each row of a coupled loss, the shortest step in the coefficients that shifts its outputs by ``shift``."""
    q = model.output_variances()
    is_fixed = xp.diagonal(q, axis1=1, axis2=2) == 0
    return model.steps_for(_times(inverses(q + is_fixed[..., None] * xp.eye(q.shape[1])), shift))


def _times(q: Array, g: Array) -> Array:
    """Each row's ``q·g``, where q is a number or a matrix per row."""
    return xp.sum(q * g[:, None], axis=2) if q.ndim == 3 else by_row(q, g) * g


def _by_derivative(local: LocalModel, rows: Rows, scorer: Scorer) -> Array:
    """The infinitesimal jackknife's predictions, ``z + q·g``."""
    return local.z + _times(local.output_variances(), by_row(scorer.fraction, local.g) * local.g)


def _by_mean_leverage(local: LocalModel, rows: Rows, scorer: Scorer) -> Array:
    """GCV's predictions, ``z + q̄·g / (1 − h̄)``, where q̄ and the leverage h̄ are means over the rows."""
    counts, q = (scorer.weights > 0) / scorer.fraction, local.output_variances()
    mean, slopes = xp.tensordot(counts, q, 1) / counts.sum(), by_row(scorer.fraction, local.g) * local.g
    if q.ndim == 1:
        slack = 1 - rows.leverage.sum() / counts.sum()
        return local.z + slopes * mean / xp.where(slack > 1e3 * xp.finfo(q.dtype).eps ** 0.8, slack, xp.nan)
    leaving = xp.sum(q @ local.d if local.d.ndim == 3 else q * local.d[:, None, None], axis=0) / counts.sum()
    return local.z + slopes @ (inverses((xp.eye(len(mean)) - leaving)[None])[0] @ mean).T


def _by_stein(local: LocalModel, rows: Rows, scorer: Scorer, variance: Array) -> Array:
    """Predictions whose squared errors are SURE's terms, ``(y − z)² + 2·variance·leverage``."""
    residuals, q = scorer.y - local.z, local.output_variances()
    own = by_row(scorer.fraction * local.d, residuals) * (
        by_row(q, residuals) if q.ndim == 1 else xp.diagonal(q, 0, 1, 2)
    )
    squares = residuals**2 + 2 * xp.where(variance >= 0, variance, xp.nan) * own
    return scorer.y - xp.where(residuals < 0, -1, 1) * square_root(squares)

"""Prediction intervals by the jackknife+ of Barber, Candès, Ramdas and Tibshirani (2021)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ..._backend.arrays import Array, Index, anywhere, stop_gradient, total, xp
from ..._backend.choice import is_transforming
from ..._backend.compilation import compiled
from ..._backend.precision import working_dtype
from ..._backend.rows import over_rows
from ..._data.arrays import as_array, as_rows, require, to_working_precision
from ..._data.domain import POSITIVE
from ..._data.frames import columns_of, require_same_order
from ..._data.rows import by_row, on_rows
from ..._data.types import ArrayLike, MatrixLike, Numbers
from ..._inputs.checks import Inputs, checked
from ..._inputs.entry import NewRows, checked_new_rows, entry_point
from ..._inputs.sizes import require_memory
from ..._inputs.splits import as_groups
from ..._model.function import name_of
from ..._model.links import Identity, Inferred, Supplied, beside
from ..._model.loss import Loss
from ..._model.model import Model, loss_of
from ..._model.shared import OwnShared
from ..._solvers.diagnosis.case import Case
from ..._solvers.options import Options
from .conformal import as_level, conformal_rank, quantile, require_enough
from .held_out_fits import HeldOutFits, Outcome, Request, as_tolerance, backend_to_refit, warn_if_fits_unreliable

_PRECISIONS = dataclasses.replace(POSITIVE, remedy="A new row's precision is the inverse of its relative variance.")


@entry_point
def prediction_interval(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    X_new: MatrixLike,
    level: float = 0.9,
    *,
    weights: ArrayLike | None = None,
    weights_new: Numbers | None = None,
    offset: Numbers | None = None,
    offset_new: Numbers | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    tol: float | None = 0.01,
) -> tuple[Array, Array]:
    """Intervals that hold the y of new rows, by the jackknife+, at about the cost of one fit.

    Let ``mᵢ(x)`` be the mean that the fit without row i predicts, ``sᵢ(x)`` the standard deviation that the loss
    implies there, such as ``√mᵢ(x)`` for ``Poisson``, and ``rᵢ = |yᵢ − mᵢ(xᵢ)| / sᵢ(xᵢ)``. Of n rows, the upper end is
    the ``⌈level · (n + 1)⌉``-th least of ``mᵢ(x) + rᵢ·sᵢ(x)``, and the lower end that greatest of ``mᵢ(x) − rᵢ·sᵢ(x)``.
    With exact refits, and new rows that are like the old, coverage is at least ``2 · level − 1``, and in practice is
    near ``level`` (Barber, Candès, Ramdas and Tibshirani 2021). That is an average over new rows.

    Where many y are 0, as with rare counts, an interval includes 0 if its mean is within one standard deviation of it.

    It is for a y of amounts or counts, and not of classes. With ``tol=None`` it works under ``jit``, ``vmap`` and
    ``grad``. Other arguments are those of `alo`.

    Parameters
    ----------
    X_new
        The rows to predict, with the columns of X.
    level
        The share of new rows to cover.
    weights
        They weigh the fit and, without ``weights_new``, the share that is covered.
    weights_new
        The weights of the new rows, or one for all. It marks the weights as precisions: a row's standard deviation is
        proportional to ``1 / √weight``, and each row counts once in the share that is covered.
    offset_new
        The offset of the new rows, which is needed if there is an ``offset``.
    groups
        A label per row. The rows of a group leave together, and the intervals are for the rows of new groups.
    tol
        ALO is corrected by refits of the rows that matter, as `loo` does for this tolerance. 0 refits every row, and
        None gives plain ALO.

    Returns
    -------
    tuple[Array, Array]
        The lower and the upper ends, on the scale of y and within its range. With several targets, a column for each.

    Raises
    ------
    ValueError
        If there are too few rows or groups for the level. It takes ``level / (1 − level)``.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If a fit failed, or the held-out fits may be far from exact ones, unless the call is traced.
    """
    level, tolerance, concrete = as_level(level), as_tolerance(tol), not is_transforming()
    with backend_to_refit("prediction_interval", tolerance):
        inputs = checked(model, X, y, weights, offset)
        _require_amounts(inputs, model)
        data = inputs.data
        new, split = checked_new_rows(X_new, offset_new, X, offset, data), as_groups(groups, len(data.y))
        sets = split and split.sets
        if sets is not None:
            require_memory(inputs.model, data.X, data.outputs, exact=True)
        precisions = _as_precisions(weights_new, X_new, len(new.offset), bool(frequency))
        shares = data.weights if precisions is None else (data.weights > 0).astype(data.weights.dtype)
        require_enough(level, shares, bool(frequency), sets)
        request = Request(bool(frequency), sets, tolerance, concrete, Options(exact=sets is not None, ties=concrete))
        ends, outcome = _interval(inputs, new, shares, precisions, np.asarray(level, data.y.dtype), request)
        warn_if_fits_unreliable(outcome, Case(inputs.model, data, columns_of(X)), tolerance)
    return ends


@compiled
def _interval(
    inputs: Inputs, new: NewRows, shares: Array, precisions: Array | None, level: Array, request: Request
) -> tuple[tuple[Array, Array], Outcome]:
    """The jackknife+ ends.

    ``shares`` are the rows' weights in the coverage, and ``precisions`` the new rows' weights.
    """
    fits, loss, (_, y, weights, _) = HeldOutFits(inputs, request), loss_of(inputs.model), inputs.data
    rank, counted = conformal_rank(level, shares, request.frequency, request.groups), weights > 0
    held_out = on_rows(counted, fits.predictions, fits.predictions[xp.argmax(weights)])
    mean, deviation = _moments(loss, held_out)
    residuals = on_rows(counted, xp.abs(y - mean) / deviation)
    if precisions is not None:
        residuals *= by_row(xp.sqrt(xp.where(counted, weights, 1)), residuals)
    least, greatest = _range_of(loss, y, counted)
    # If most y are 0, the quantile would miss exactly the zeros whose means are greatest. So an interval is extended to
    # 0 if its centre is within ``reach`` of it: one standard deviation, or the largest residual of a 0.
    root_dispersion = xp.sqrt(shares @ residuals**2 / total(shares))
    reach = stop_gradient(xp.minimum(root_dispersion, xp.where(y == least, residuals, 0).max(axis=0)))

    def moments(z: Array, rows: slice, index: Index) -> tuple[Array, Array | float]:
        """Means and standard deviations for (new rows, ``rows``) predictions, by each row's shared parameters."""
        joined = beside(z, held_out[rows, 1:]) if loss.shared_count else z
        mean, deviation = _moments(loss, joined.reshape(-1, *held_out.shape[1:]))
        deviation = deviation.reshape(z.shape) if np.ndim(deviation) else deviation
        if precisions is not None:
            deviation = deviation / xp.sqrt(xp.asarray(precisions)[index]).reshape(-1, *[1] * (z.ndim - 1))
        return mean.reshape(z.shape), deviation

    def ends(index: Index, predictions: Array, changes: Array) -> tuple[Array, Array]:
        centre, typical = moments(predictions[:, None], slice(1), index)
        means, deviations = moments(predictions[:, None] + changes, slice(None), index)
        # Scaled distances from the centre vary little between new rows, so `quantile` can skip most of its sort.
        shifts, widths = (means - centre) / typical, residuals * (deviations / typical)
        low = centre - typical * quantile(widths - shifts, rank)[:, None]
        high = centre + typical * quantile(widths + shifts, rank)[:, None]
        return xp.where(centre - reach * typical < least, least, low)[:, 0], high[:, 0]

    unknown = xp.where(anywhere(fits.outcome.undetermined) | (rank.needed > total(rank.masses)), np.nan, 1)
    low, high = (xp.clip(unknown * end, least, greatest) for end in fits.over(new, ends))
    return (low, high), fits.outcome


def _moments(loss: Loss, z: Array) -> tuple[Array, Array]:
    """For each row's prediction, the mean of y and its standard deviation, up to a factor that all rows share."""
    if type(loss.link) is Identity:  # The built-in losses of this link depend only on y − z.
        return z, xp.ones(())
    return loss.link.mean(z), over_rows(_deviation_of_row, loss, z, axes=(z.ndim - 1,))


def _deviation_of_row(loss: Loss, z: Array) -> Array:
    """``|dμ/dz| / √(∂²loss/∂z²)`` at ``y = μ``, which for a GLM is the root of its variance function.

    A loss that has no curvature there, as at a kink, is taken to have the same noise in ``z`` everywhere.
    """

    def mean_at(z: Array) -> Array:
        return loss.link.mean(z[None])[0]

    mean = mean_at(z)
    slope, curvature = jax.jacfwd(mean_at)(z), jax.hessian(loss.of_row, 1)(mean, z)
    if loss.shared_count:
        slope, curvature = slope[0], curvature[0, 0]
    elif z.ndim:
        slope, curvature = jnp.diag(slope), jnp.diag(curvature)
    curvature = jnp.where((curvature > 0) & (curvature < jnp.inf) & (not loss.kinked), curvature, 1)
    return jnp.maximum(jnp.abs(slope) / jnp.sqrt(curvature), jnp.finfo(z.dtype).tiny)


def _range_of(loss: Loss, y: Array, counted: Array) -> tuple[Array, Array]:
    """The least and the greatest possible y.

    A user's loss declares no range, so that of its mean is used, if every y lies within it.
    """
    domain, link = loss.label_domain(), loss.link
    link = link.link if isinstance(link, OwnShared) and not link.whole else link
    if not (isinstance(link, Inferred) or (isinstance(link, Supplied) and y.ndim == 1)):
        return xp.asarray(domain.low, y.dtype), xp.asarray(domain.high, y.dtype)
    limits = stop_gradient(link.mean(xp.asarray([-np.inf, np.inf], y.dtype)))
    low, high = limits.min(), limits.max()
    holds_low, holds_high = (xp.all(inside | ~by_row(counted, y)) for inside in (y >= low, y <= high))
    return xp.where(holds_low, low, -np.inf), xp.where(holds_high, high, np.inf)


def _as_precisions(weights_new: Numbers | None, X_new: MatrixLike, rows: int, frequency: bool) -> Array | None:
    if weights_new is None:
        return None
    if frequency:
        raise ValueError("weights_new marks the weights as precisions, and frequency as repeats. Leave one out.")
    require_same_order(X_new=X_new, weights_new=weights_new)
    given = as_array("weights_new", weights_new)
    given = as_rows("weights_new", given, rows, "X_new") if given.ndim else xp.full(rows, given, working_dtype())
    (precisions,) = to_working_precision(weights_new=given)
    require("weights_new", precisions, _PRECISIONS)
    return precisions


def _require_amounts(inputs: Inputs, model: Model) -> None:
    loss, data = loss_of(inputs.model), inputs.data
    if loss.categorical:
        raise ValueError(f"{name_of(model.loss)} predicts classes, which have no interval. Call prediction_set.")
    if loss.censored:
        raise ValueError(
            f"The times of {name_of(model.loss)} are censored, so its held-out errors are not known. For a range of "
            "times, call the fit's survival."
        )
    if data.y.shape != data.offset.shape:
        raise ValueError(
            f"An interval is for a y that is compared with its mean, but {name_of(model.loss)} has y of shape "
            f"{data.y.shape} and predictions of shape {data.offset.shape}. Use a loss with one output for each target."
        )

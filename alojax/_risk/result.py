"""From held-out predictions to a `Risk`, and what to say about one."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from .._batch import totals
from .._metric import score
from .._problem import Frame, Problem
from .._solve.fit import Fit, as_fit, is_single, warn_if_failed
from .._status import ReliabilityWarning, Status, first_failure, flag, void_unless_ok, warn
from ..penalties._base import Sparse
from .leave_out import Rows, removed_fraction

_CROWDED_SUPPORT, _CROWDED_CURVATURE = 0.4, 0.6
"""From this many degrees of freedom per row that bears on the fit, leaving a row out changes too much for ALO: which
columns are in a sparse fit, or which rows are in the curved part of a loss."""


class Risk(eqx.Module):
    """An estimate of how well a model predicts new rows.

    Attributes
    ----------
    value
        The weighted mean of the metric over the held-out predictions; NaN unless ``status`` is ``OK``.
    predictions
        Each row's held-out linear prediction, offset included; NaN where it is undetermined.
    pointwise
        Each row's metric, or None for a pooled metric.
    leverage, df
        Each row's leverage, and their sum: the effective degrees of freedom.
    fit
        The fit on all rows.
    status
        A `Status`, as an integer array.
    reliable
        False if ``value`` may be far from exact leave-one-out.
    """

    value: Array
    predictions: Array
    pointwise: Array | None
    leverage: Array
    df: Array
    fit: Fit
    status: Array
    reliable: Array

    def __repr__(self) -> str:
        if not is_single(self):
            return eqx.tree_pformat(self)
        if self.status != Status.OK:
            return f"Risk: failed ({Status(int(self.status)).name})"
        summary = f"Risk: {float(self.value):.6g} on {len(self.predictions)} rows, df {float(self.df):.4g}"
        return summary if self.reliable else f"{summary}\n  unreliable: {doubt(self)}"


def as_risk(
    problem: Problem,
    frame: Frame,
    metric: Callable[..., Any] | None,
    theta: Array,
    status: Array,
    rows: Rows,
    frequency: bool,
) -> Risk:
    """Score the held-out predictions of the solution ``theta``."""
    fit = as_fit(frame, theta, status)
    predictions, leverage = (void_unless_ok(fit.status, array) for array in (rows.predictions, rows.leverage))
    value, pointwise = score(metric or problem.loss.metric, problem.y, predictions, problem.weights)
    df, counted = leverage.sum(), problem.weights > 0
    repeats = stop_gradient(counted / removed_fraction(problem.weights, frequency))
    bears = counted if problem.loss.quadratic else _bears_on_fit(leverage, df)
    count, bearing, undetermined = totals(repeats, repeats * bears, 1.0 * (jnp.isnan(predictions) & counted))
    own = flag(undetermined > 0, Status.SINGULAR, flag(~jnp.isfinite(value), Status.NOT_FINITE))
    status = first_failure(fit.status, own)

    selectable = problem.form.l1 > 0 if isinstance(problem.form, Sparse) else False
    dropped, kept = totals(1 * ((theta == 0) & selectable), 1 * (theta != 0))
    crowded = ((dropped > 0) & (df > _CROWDED_SUPPORT * bearing)) | (
        (bearing < 0.9 * count) & (df > _CROWDED_CURVATURE * bearing)
    )
    # A strong ridge term, which keeps df well below the number of coefficients, softens each such change.
    reliable = (status == Status.OK) & ~(crowded & (2 * df > kept))
    return Risk(void_unless_ok(status, value), predictions, pointwise, leverage, df, fit, status, reliable)


def _bears_on_fit(leverage: Any, df: Any) -> Any:
    """Which rows have weight, and a loss that is not flat."""
    return abs(leverage) > 1e-2 * df / len(leverage)


def doubt(risk: Risk) -> str:
    """Why a concrete risk, whose fit succeeded, is not reliable."""
    if risk.status == Status.SINGULAR:
        return (
            f"no held-out prediction can be computed for {_rows(np.isnan(risk.predictions))}, whose leverage is 1 to "
            "working precision. Such a row alone determines a coefficient, as the only member of a category does. "
            "Add or strengthen a ridge penalty, or drop the row. A robust loss does this if it is linear on nearly all "
            "rows: widen its curved part (Huber's delta) to the scale of the residuals."
        )
    if risk.status == Status.NOT_FINITE:
        where = "" if risk.pointwise is None else f" at {_rows(~np.isfinite(risk.pointwise))}"
        return f"the metric is NaN or infinite{where}. Check it for overflow, and that y varies if the metric needs it."
    bearing = int(_bears_on_fit(risk.leverage, risk.df).sum())
    return (
        f"the fit has {float(risk.df):.3g} degrees of freedom, and only {bearing} "
        "rows bear on it, so leaving one out changes it by more than a Newton step can follow. ALO then tends to "
        "overestimate. Confirm the risk by cross-validation, or strengthen the penalty."
    )


def warn_if_unreliable(risk: Risk) -> None:
    """Say why a concrete risk should be doubted."""
    warn_if_failed(risk.fit)
    if is_single(risk) and int(risk.fit.status) == Status.OK and not risk.reliable:
        warn(f"The risk is unreliable: {doubt(risk)}", ReliabilityWarning)


def _rows(mask: np.ndarray) -> str:
    index = np.flatnonzero(mask)
    listed = ", ".join(map(str, index[:5])) + (f" and {len(index) - 5} more" if len(index) > 5 else "")
    return f"row{'s' * (len(index) > 1)} {listed}"

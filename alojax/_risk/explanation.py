"""A risk in words: its summary, and why it is not reliable."""

import numpy as np

from .._backend.arrays import Array, to_numpy, xp
from .._data.rows import row_sums
from .._data.status import Status
from .._solvers.diagnosis.case import Case, diagnose, listed
from .._solvers.diagnosis.leverage import NO_MINIMUM, sole_determinant
from .diagnostics import ROUNDED, explain_pooling, is_rounded
from .rescoring import by_metric
from .risk_fields import RiskFields
from .separation import SEPARATED, is_separated


def summary(risk: RiskFields) -> str:
    """The ``repr`` of one concrete risk."""
    risk = to_numpy(risk)
    if risk.status != Status.OK:
        return f"Risk: failed ({Status(int(risk.status)).name})"
    tested, error_bar = risk._tested > 0, "" if risk._variance is None else risk._variance.describe(risk.value)
    text = f"Risk: {float(risk.value):.6g}{error_bar}{by_metric(risk._metric)} on {int(tested.sum())} rows"
    if risk.df is not None:
        text += f", df {float(risk.df):.4g}"
    if risk.monte_carlo_error is not None:
        text += f", Monte Carlo error {float(risk.monte_carlo_error):.2g}"
    if risk._folds:
        text += f", by {int(risk._folds)} folds in place of leave-one-out"
    elif risk.refitted.any() and risk.df is not None:
        text += f", {int((risk.refitted & tested).sum())} rows refitted"
    return text if risk.reliable else f"{text}\n  unreliable: {explain(risk)}"


def explain(risk: RiskFields, case: Case | None = None) -> str:
    """Why a concrete risk, whose fits succeeded, is not reliable.

    With the ``case``, which has the data, the message can name a column that a single row determines.
    """
    risk = to_numpy(risk)
    tested = risk._tested > 0
    if risk.status == Status.SINGULAR:
        rows, coef = np.isnan(row_sums(risk.predictions)) & tested, np.asarray(risk.fit.coef if risk.fit else ())
        cause = diagnose(case, lambda evidence: sole_determinant(evidence, rows, coef))
        if cause == NO_MINIMUM:
            return f"no held-out prediction can be computed for {listed_rows(rows)}. {cause} Call loo, which refits."
        cause = cause or "Such a row or group alone determines a coefficient, or is at a kink (quantile regression)."
        return (
            f"no held-out prediction can be computed for {listed_rows(rows)}, whose leverage is 1 to working "
            f"precision. {cause} Or call loo, which refits."
        )
    if risk.status == Status.NOT_FINITE:
        where = "" if risk.pointwise is None else f" at {listed_rows(~np.isfinite(risk.pointwise) & tested)}"
        return f"the metric is NaN or infinite{where}. Check it for overflow, and that y varies if the metric needs it."
    if risk._unguarded:
        return (
            "an optimizer fitted many hyperparameters to these few rows, unguarded. The risk may be far too "
            "optimistic, and the model worse than with one strength. Leave optimizer out, or call nested."
        )
    if risk.pointwise is not None and risk._diagnostics.is_reliable(ranks=False) and is_separated(risk):
        return SEPARATED
    if risk.pointwise is None and risk._diagnostics.is_reliable(ranks=False):
        return explain_pooling(risk._y.ndim > 1)
    if is_rounded(risk._y, risk.predictions, risk._tested):
        return ROUNDED
    if risk._diagnostics.gap is not None:
        return (
            "it is far from ALO, or ALO fails here. The jackknife needs far more rows than degrees of freedom, and GCV "
            "needs rows of like leverage. Call alo or loo."
        )
    error = float(risk._diagnostics.error)
    if risk.monte_carlo_error is not None and 4 * risk.monte_carlo_error > error * xp.abs(risk.value):
        remedy = "Give alo more probes" if risk.predictions.ndim == 1 else "Call loo with a tol"
        return f"its Monte Carlo error is large, since a few rows carry much of it. {remedy}, or call kfold."
    # A percentage means nothing if the loss holds an arbitrary constant, so the error is then absolute.
    scale = risk._diagnostics.scale
    amount = f"{error:.0%}" if scale is None else f"{error * float(scale):.2g}"
    return (
        f"ALO may be {amount if error < 1 else 'far'} off exact leave-one-out. Leaving a row out changes the "
        "fit by more than one Newton step can follow, as it does with many degrees of freedom per row, nearly "
        "separable classes, extreme rows, or nearly as many rows on a loss's kink as there are "
        "coefficients. Call loo(model, X, y, tol=0.01), which refits the rows that matter."
    )


def listed_rows(mask: Array) -> str:
    return listed("row", np.flatnonzero(mask).tolist())

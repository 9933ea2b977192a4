"""A risk in words: its printed summary, and why it is not reliable."""

import numpy as np

from ..._backend.arrays import Array, to_numpy, xp
from ..._data.rows import row_sums
from ..._data.status import Status
from ..._model.links import Logit
from ..._model.metric import HeldMetric, greatest_value, is_pooled, scale_read_by
from ..._model.shared import CumulativeLogit
from ..._solvers.diagnosis.case import Case, diagnose, listed
from ..._solvers.diagnosis.leverage import NO_MINIMUM, sole_determinant
from .diagnostics import ROUNDED, explain_pooling, is_rounded
from .metric_identity import by_metric
from .risk_fields import RiskFields

SEPARATED = (
    "hardly any held-out row is misclassified, so the log loss favors ever weaker penalties and more extreme "
    "probabilities. A few errors on new rows could make it many times as great. Use more rows, or a stronger penalty: "
    "one whose risk is at least 4 / rows."
)
LOG_ODDS = (Logit, CumulativeLogit)
"""The links of the losses whose classes can be separated."""
LEAST_TOTAL = 2.0
"""A log loss that sums to less over the rows is that of about three rows on the boundary, at log 2 each."""
_LEAST_ROWS = 20
"""Fewer can have so low a sum with no separation."""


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


def is_separated(risk: RiskFields) -> bool:
    """Whether a concrete risk, taken to be a log loss, sums over its rows to less than `LEAST_TOTAL`.

    If every held-out row is on the right side of the boundary, or nearly, the log loss keeps falling as the penalty
    weakens and the log-odds grow. But n rows can well lack errors whose rate is about 1/n. The loss of each such error
    grows with the log-odds, so the true risk rises while its estimate falls.
    """
    if type(risk._link) not in LOG_ODDS:
        return False
    y, tested, value = to_numpy((risk._y, risk._tested, risk.value))
    rows = tested.sum() if risk._observations and risk._observations.frequency else np.count_nonzero(tested)
    return bool(rows >= _LEAST_ROWS and rows * value < LEAST_TOTAL and np.all(y[tested > 0] % 1 == 0))


def is_misled(risk: RiskFields, metric: HeldMetric) -> bool:
    """Whether a search by this metric, which chose this risk, may have been misled by separated classes."""
    unbounded = not is_pooled(metric) and greatest_value(metric, risk._y, risk.predictions) == np.inf
    return (metric is None or (type(scale_read_by(metric)) in LOG_ODDS and unbounded)) and is_separated(risk)

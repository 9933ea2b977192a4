"""The calibration plot: observed means of y against the held-out predicted means."""

import numpy as np
from matplotlib.axes import Axes

from .. import Risk
from .._data.domain import require_count
from .._model.links import Logit
from .._risk.results.table import are_class_probabilities
from ._axes import BLUE, axes_for, legend


def calibration(risk: Risk, *, ax: Axes | None = None, bins: int = 10, output: int | None = None) -> Axes:
    """The observed mean of y against the held-out mean, in bins of about equal weight. Calibrated is the diagonal.

    With several classes it draws how often the likeliest class is right, against its probability. Bars reach two
    standard errors each way, and take the rows as independent.

    Parameters
    ----------
    bins
        How many, at most. Rows with nearly the same mean share a bin.
    output
        A class to draw against the others, or which of several targets to draw.
    """
    ax, bins = axes_for("calibration", risk, {Risk: "alo, loo or kfold"}, ax), require_count("bins", bins)
    means, y, weights, (x_label, y_label) = _compared(risk, output)
    kept = (weights > 0) & np.isfinite(means)
    if not kept.any():
        raise ValueError("This risk has no held-out predictions, since its fits failed. Their warning gives the cause.")
    means, y, weights = means[kept], y[kept], weights[kept]
    repeats = risk._observations is not None and risk._observations.frequency
    variances = (weights if repeats else weights**2) * (y - means) ** 2

    typical_error = np.sqrt(bins * variances.sum()) / weights.sum()
    members = np.searchsorted(_edges(means, weights, bins, typical_error / 2), means)
    totals = np.bincount(members, weights)
    predicted, observed = (np.bincount(members, weights * each) / totals for each in (means, y))
    errors = np.sqrt(np.bincount(members, variances)) / totals

    ends = [min(predicted.min(), observed.min()), max(predicted.max(), observed.max())]
    ax.plot(ends, ends, ls="--", lw=1, color="0.5", label="calibrated")
    ax.vlines(predicted, *np.clip([observed - 2 * errors, observed + 2 * errors], y.min(), y.max()), color=BLUE, lw=1)
    ax.plot(predicted, observed, marker="o", ms=4, lw=1.3, color=BLUE, label="held out")
    ax.set(xlabel=x_label, ylabel=y_label)
    legend(ax)
    return ax


def _compared(risk: Risk, output: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[str, str]]:
    """Each row's held-out mean, the observation that it predicts and its weight, and the labels of the axes."""
    if risk.status.ndim:
        raise ValueError("These are several risks. Pick one, as jax.tree.map(lambda leaf: leaf[0], risks) does.")
    if risk._loss is not None and risk._loss.censored:
        raise ValueError("Censored times have no observed mean to draw. Score them by concordance or the deviance.")
    means, y, weights = (np.asarray(each, float) for each in (risk.means, risk._y, risk._tested))
    binary = isinstance(risk._link, Logit) and means.ndim == y.ndim == 1
    if binary:
        means, output = np.column_stack([1 - means, means]), 1 if output is None else output
    count = means.shape[1] if means.ndim == 2 else 1
    if output is not None and require_count("output", output, 0) >= count:
        raise ValueError(f"output is {output}, and must be below {count}, the number of classes or targets.")

    if are_class_probabilities(y, means):
        drawn = means.argmax(axis=1) if output is None else np.full(len(y), output)
        name = "the likeliest class" if output is None else f"class {output}"
        labels = f"held-out probability of {name}", "observed share"
        return means[np.arange(len(y)), drawn], y == drawn, weights, labels
    if isinstance(risk._link, Logit) and means.ndim == 1:  # (successes, failures)
        trials = y.sum(axis=1)
        shares = y[:, 0] / np.where(trials > 0, trials, 1)
        return means, shares, weights * trials, ("held-out probability of a success", "observed share")
    if y.shape != means.shape:
        raise ValueError(
            f"y has shape {y.shape}, and cannot be compared with means of shape {means.shape}. Give Custom a mean "
            "that has the shape of y."
        )
    if count > 1 and output is None:
        raise ValueError(f"The risk has {count} targets. Say which to draw, as in output=0.")
    means, y = (each.reshape(len(y), -1)[:, output or 0] for each in (means, y))
    return means, y, weights, ("held-out mean", "observed mean")


def _edges(means: np.ndarray, weights: np.ndarray, bins: int, reach: float) -> np.ndarray:
    """The edges of the bins. Each is the middle of the widest gap in the means that is within ``reach`` of a quantile.

    Among rows with the same X, a greater y has a slightly lower held-out mean. An edge among them would sort them by y.
    """
    quantiles = np.quantile(means, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    values = np.concatenate([[-np.inf], np.unique(means), [np.inf]])
    gaps, edges = np.nan_to_num(np.diff(values), posinf=reach), []
    for quantile in quantiles:
        first, last = np.searchsorted(values, quantile - reach) - 1, np.searchsorted(values, quantile + reach, "right")
        widest = first + np.argmax(gaps[first:last])
        edges.append((values[widest] + values[widest + 1]) / 2)
    return np.unique([edge for edge in edges if np.isfinite(edge)])

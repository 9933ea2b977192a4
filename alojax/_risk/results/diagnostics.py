"""The reasons for which a risk may be unreliable, and their messages."""

from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, to_numpy, total, totals, xp
from ..._backend.choice import backend_for, is_traced, running_on
from ..._backend.precision import eps
from ..._data.domain import BINARY
from ..._data.status import PrecisionWarning, ReliabilityWarning, warn
from ..._inputs.sets import Sets
from ..._model.links import LogHazard
from ..scoring import Scorer

TOLERATED_ERROR = 0.08
"""Set by bench/accuracy.py, so that errors above 10% are flagged and those below 2% are not."""
_TOLERATED_BIAS, _TOLERATED_GAP = 0.02, 0.25
ROUNDED = (
    "y is so far from 0 that float32 rounds away much of the errors. Subtract a constant from y, or call "
    "jax.config.update('jax_enable_x64', True) at start-up."
)
_POOLED_AUC = (
    "a pooled AUC is biased low here. Each fit leans away from the class that it did not see, which matters when "
    "predictions vary little: with only an intercept the AUC is 0. Call kfold, whose folds are stratified, or score by "
    "log_loss or brier."
)
_POOLED_CONCORDANCE = (
    "a pooled concordance is biased low here. Each fit leans away from the rows that it did not see, which matters "
    "when predictions vary little, or when many are tied, as with a few discrete columns. Call holdout, or kfold with "
    "few folds, or score by the default metric."
)


class Diagnostics(NamedTuple):
    """The estimates from which `Risk.reliable` is decided.

    Attributes
    ----------
    error
        ALO's estimated error, relative to the ``scale`` or, without one, to the size of the risk.
    bias
        The bias that a pooled AUC or concordance would have.
    gap
        For `gcv` and `jackknife`, the relative distance from ALO.
    scale
        What ``error`` is relative to, if the loss holds an arbitrary constant.
    """

    error: Array
    bias: Array
    gap: Array | None = None
    scale: Array | None = None

    def is_reliable(self, ranks: bool) -> Array:
        """Whether all are within their limits. The bias counts only for a metric that ``ranks`` the rows."""
        close = (self.error < TOLERATED_ERROR) & (self.gap is None or self.gap < _TOLERATED_GAP)
        return close & ~(self.bias > _TOLERATED_BIAS) if ranks else close


def pooling_bias(scorer: Scorer, sets: Sets | None, predictions: Array, fitted: Array | None, curvature: Any) -> Array:
    """How much a pooled AUC or concordance is lowered because it compares the predictions of different fits."""
    if predictions.ndim > 1 or (sets is not None and sets.count == 1):
        return xp.zeros((), predictions.dtype)
    if scorer.y.ndim == 1:
        return _bias_of_auc(scorer, sets, predictions, curvature)
    if isinstance(link := scorer.link, LogHazard) and fitted is not None:
        return _bias_by_ties(scorer, sets, link.ranking(predictions), link.ranking(fitted))  # Cox has no intercept
    by_level = _bias_by_level(scorer, predictions, curvature)
    return by_level if fitted is None else by_level + _bias_by_ties(scorer, sets, predictions, fitted)


def _bias_by_level(scorer: Scorer, predictions: Array, curvature: Any) -> Array:
    """A concordance's bias from the intercept, which leaving out row i moves by about ``wᵢ / (Σw·√curvature)``.

    That move is correlated with the row's own outcome. The bias is its size over the spread of the predictions.
    """
    weights, share = scorer.weights, scorer.tested / total(scorer.tested)
    z = xp.where(share > 0, predictions, 0)
    spread = total(share * (z - total(share * z)) ** 2)
    return total((weights / total(weights)) ** 2 * scorer.fraction) / xp.sqrt(xp.pi * xp.abs(curvature) * spread)


def _bias_by_ties(scorer: Scorer, sets: Sets | None, predictions: Array, fitted: Array) -> Array:
    """A concordance's bias from ties: of two tied rows, the earlier event gets the lower held-out hazard.

    If ``m`` rows leave together, a row's shift has a correlation of at most ``1 / √m`` with its own slope. Such a pair
    is then discordant with a chance of ``1/2 + arcsin(1 / √m) / π`` (Sheppard 1899), where it would have counted half.
    """
    broken = _share_of_tied_pairs(fitted, scorer.tested) - _share_of_tied_pairs(predictions, scorer.tested)
    together = 1.0 if sets is None else xp.maximum(total(1.0 * (scorer.tested > 0)) / sets.count, 1)
    return xp.maximum(broken, 0) * xp.arcsin(together**-0.5) / xp.pi


def _share_of_tied_pairs(z: Array, weights: Array) -> Array:
    """The weighted share of all pairs of rows whose ``z`` agree to within rounding."""
    z = xp.where(weights > 0, z, 0)
    order = xp.argsort(z)
    z, shares = z[order], weights[order] / total(weights)
    before, first_tied = xp.cumsum(shares) - shares, xp.searchsorted(z, z - 16 * eps() * xp.abs(z).max())
    return 2 * total(shares * (before - before[xp.minimum(first_tied, len(z) - 1)]))


def _bias_of_auc(scorer: Scorer, sets: Sets | None, predictions: Array, curvature: Any) -> Array:
    """A pooled AUC's bias, which arises because leaving out positive rows lowers all of a fit's predictions.

    Each fit's intercept moves by about ``Δ mean(y) / curvature``. The ``offset`` is that move's mean over the negative
    rows, less its mean over the positive rows.
    """
    y, weights, share = scorer.y, scorer.weights, scorer.tested / total(scorer.tested)
    gone, positives = (
        scorer.fraction * array if sets is None or sets.single else sets.to_rows(sets.sum_absent(array))
        for array in (weights, weights * y)
    )
    level = (total(weights * y) - positives) / (total(weights) - gone) / curvature
    z, of_ones, of_zeros = xp.where(share > 0, predictions, 0), share * y, share * (1 - y)
    ones, zeros, ones_level, zeros_level, mean, other_labels = totals(
        of_ones, of_zeros, of_ones * level, of_zeros * level, share * z, 1.0 * ~BINARY.contains(y)
    )
    offset = zeros_level / zeros - ones_level / ones
    # For two normal distributions, an offset lowers the AUC by at most this.
    bias = offset / xp.sqrt(4 * xp.pi * total(share * (z - mean) ** 2))
    return xp.where(other_labels == 0, bias, 0)


def explain_pooling(censored: bool) -> str:
    return _POOLED_CONCORDANCE if censored else _POOLED_AUC


def warn_if_pooling_misleads(diagnostics: Diagnostics, censored: bool) -> None:
    """Warn if an AUC or a concordance of these held-out predictions would have a material `pooling_bias`."""
    if not is_traced(diagnostics) and np.any(np.asarray(diagnostics.bias) > _TOLERATED_BIAS):
        warn(f"The score is unreliable: {explain_pooling(censored)}", ReliabilityWarning)


def rounding_error(y: Array, predictions: Array, weights: Array) -> Array | float:
    """The relative error of the residuals y − z in float32: ``eps·Σ|z| / Σ|y − z|``. Otherwise 0."""
    if predictions.dtype != np.float32 or y.shape != predictions.shape:
        return 0.0
    counted = (weights > 0).reshape(weights.shape + (1,) * (y.ndim - weights.ndim))
    sizes, errors = totals(*(xp.where(counted, xp.abs(each), 0).ravel() for each in (predictions, predictions - y)))
    return np.finfo(np.float32).eps * sizes / xp.maximum(errors, np.finfo(np.float32).tiny)


def warn_if_rounded(y: Array, predictions: Array, weights: Array) -> None:
    if not is_traced(error := rounding_error(y, predictions, weights)) and error > TOLERATED_ERROR:
        warn(f"The score is unreliable: {ROUNDED}", PrecisionWarning)


def is_rounded(y: Array, predictions: Array, weights: Array) -> bool:
    """Whether that rounding makes up at least half of the error that is tolerated."""
    with running_on(backend_for(needs_host=True)):
        return bool(rounding_error(*to_numpy((y, predictions, weights))) > TOLERATED_ERROR / 2)

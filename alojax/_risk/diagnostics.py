"""Why a risk may not be taken at face value, and what to say about it."""

from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, to_numpy, total, totals, xp
from .._backend.choice import backend_for, is_traced, running_on
from .._data.domain import BINARY
from .._data.status import PrecisionWarning, ReliabilityWarning, warn
from .._inputs.sets import Sets
from .._model.links import LogHazard
from .scoring import Scorer

TOLERATED_ERROR = 0.08
"""Set by bench/accuracy.py, so that errors above 10% are flagged and those below 2% are not."""
_TOLERATED_BIAS, _TOLERATED_GAP = 0.02, 0.25
ROUNDED = (
    "y is so far from 0 that float32 rounds away much of the errors. Subtract a constant from y, or call "
    "jax.config.update('jax_enable_x64', True) at start-up."
)
POOLING = (
    "a pooled AUC is biased low here. Each fit leans away from the class that it did not see, which matters when "
    "predictions vary little: with only an intercept the AUC is 0. Call kfold, whose folds are stratified, or score by "
    "log_loss or brier. A concordance is biased likewise, but for Cox's, whose fits are centred."
)


class Diagnostics(NamedTuple):
    """ALO's estimated relative error, the bias that a pooled AUC would have, and a classical estimate's gap to ALO."""

    error: Array
    bias: Array
    gap: Array | None = None

    def dismissed(self, ranks: bool) -> Array:
        """Whether none is material, for a metric that ``ranks`` the rows or not."""
        close = (self.error < TOLERATED_ERROR) & (self.gap is None or self.gap < _TOLERATED_GAP)
        return close & ~(self.bias > _TOLERATED_BIAS) if ranks else close


def pooling_bias(scorer: Scorer, sets: Sets | None, predictions: Array, curvature: Any) -> Array:
    """How much a pooled AUC is lowered because a fit that lacks positive rows predicts lower for all rows."""
    if predictions.ndim > 1 or isinstance(scorer.link, LogHazard) or (sets is not None and sets.count == 1):
        return xp.zeros((), predictions.dtype)
    y, weights, share = scorer.y, scorer.weights, scorer.tested / total(scorer.tested)
    if y.ndim > 1:
        # For a concordance. Under a likelihood, a row moves the intercept by about its share over √curvature.
        z = xp.where(share > 0, predictions, 0)
        spread = total(share * (z - total(share * z)) ** 2)
        return total((weights / total(weights)) ** 2 * scorer.fraction) / xp.sqrt(xp.pi * xp.abs(curvature) * spread)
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


def warn_if_pooling_misleads(diagnostics: Diagnostics) -> None:
    """For the AUC of a risk that was estimated by any metric."""
    if not is_traced(diagnostics) and np.any(np.asarray(diagnostics.bias) > _TOLERATED_BIAS):
        warn(f"The score is unreliable: {POOLING}", ReliabilityWarning)


def rounding_error(y: Array, predictions: Array, weights: Array) -> Array | float:
    """In float32, the spacing of the predictions over the size of their errors, where those are differences from y."""
    if predictions.dtype != np.float32 or y.shape != predictions.shape:
        return 0.0
    counted = (weights > 0).reshape(weights.shape + (1,) * (y.ndim - weights.ndim))
    sizes, errors = totals(*(xp.where(counted, xp.abs(each), 0).ravel() for each in (predictions, predictions - y)))
    return np.finfo(np.float32).eps * sizes / xp.maximum(errors, np.finfo(np.float32).tiny)


def warn_if_rounded(y: Array, predictions: Array, weights: Array) -> None:
    if not is_traced(error := rounding_error(y, predictions, weights)) and error > TOLERATED_ERROR:
        warn(f"The score is unreliable: {ROUNDED}", PrecisionWarning)


def is_rounded(y: Array, predictions: Array, weights: Array) -> bool:
    with running_on(backend_for(needs_host=True)):
        return bool(rounding_error(*to_numpy((y, predictions, weights))) > TOLERATED_ERROR / 2)

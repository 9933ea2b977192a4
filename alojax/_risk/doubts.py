"""Why a risk may not be taken at face value, and what to say about it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._batch import is_traced
from .._domain import BINARY
from .._sets import Sets, row_sums
from .._solve.fit import cause_of, is_single, warn_if_failed
from .._splits import Split
from .._status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .scoring import Scorer

if TYPE_CHECKING:
    from .result import Risk

_TOLERATED_ERROR = 0.08
"""Set by bench/accuracy.py, so that errors above 10% are flagged and those below 2% are not."""
_TOLERATED_BIAS, _TOLERATED_GAP = 0.02, 0.25
_POOLING = (
    "a pooled AUC is biased low here. Each fit leans away from the class that it did not see, which matters when "
    "predictions vary little: with only an intercept the AUC is 0. Call kfold, whose folds are stratified, or score by "
    "log_loss or brier."
)


class Doubts(NamedTuple):
    """ALO's estimated relative error, the bias that a pooled AUC would have, and a classical estimate's gap to ALO."""

    error: Array
    bias: Array
    gap: Array | None = None

    def dismissed(self, ranks: bool) -> Array:
        """Whether none is material, for a metric that ``ranks`` the rows or not."""
        close = (self.error < _TOLERATED_ERROR) & (self.gap is None or self.gap < _TOLERATED_GAP)
        return close & ~(self.bias > _TOLERATED_BIAS) if ranks else close


def pooling_bias(scorer: Scorer, sets: Sets | None, predictions: Array, curvature: Any) -> Array:
    """How much a pooled AUC is lowered because a fit that lacks positive rows predicts lower for all rows."""
    if predictions.ndim > 1 or (sets is not None and sets.count == 1):
        return jnp.zeros((), predictions.dtype)
    y, weights, share = scorer.y, scorer.weights, scorer.tested / scorer.tested.sum()
    gone, positives = (
        scorer.fraction * array if sets is None or sets.single else sets.to_rows(sets.sum(array))
        for array in (weights, weights * y)
    )
    level = (weights @ y - positives) / (weights.sum() - gone) / curvature
    offset = (share * (1 - y)) @ level / (share @ (1 - y)) - (share * y) @ level / (share @ y)
    z = jnp.where(share > 0, predictions, 0)
    # For two normal distributions, an offset lowers the AUC by at most this.
    bias = offset / jnp.sqrt(4 * jnp.pi * share @ (z - share @ z) ** 2)
    return jnp.where(BINARY.contains(y).all(), bias, 0)


def warn_if_pooling_misleads(doubts: Doubts) -> None:
    """For the AUC of a risk that was estimated by any metric."""
    if not is_traced(doubts) and np.any(np.asarray(doubts.bias) > _TOLERATED_BIAS):
        warn(f"The score is unreliable: {_POOLING}", ReliabilityWarning)


def explain(risk: "Risk") -> str:
    """Why a concrete risk, whose fits succeeded, is not reliable."""
    tested = np.asarray(risk._tested) > 0
    if risk.status == Status.SINGULAR:
        return (
            f"no held-out prediction can be computed for {_rows(np.isnan(row_sums(risk.predictions)) & tested)}, "
            "whose leverage is 1 to working precision. Call loo, which refits. Such a row or group alone determines a "
            "coefficient, as the only member of a category does: a ridge penalty helps. So does a row in the curved "
            "part of a robust loss that is linear on nearly all rows: widen that part (Huber's delta). So does a row "
            "at the kink of a loss with no ridge, as in quantile regression, or one so strong that few rows are there."
        )
    if risk.status == Status.NOT_FINITE:
        where = "" if risk.pointwise is None else f" at {_rows(~np.isfinite(risk.pointwise) & tested)}"
        return f"the metric is NaN or infinite{where}. Check it for overflow, and that y varies if the metric needs it."
    if risk.pointwise is None and risk._doubts.dismissed(ranks=False):
        return _POOLING
    if risk._doubts.gap is not None:
        return (
            "it is far from ALO, or ALO fails here. The jackknife needs far more rows than degrees of freedom, and GCV "
            "needs rows of like leverage. Call alo or loo."
        )
    error = float(risk._doubts.error)
    if risk.monte_carlo_error is not None and 4 * risk.monte_carlo_error > error * abs(risk.value):
        return "its Monte Carlo error is large, since a few rows carry much of it. Give alo more probes, or call kfold."
    return (
        f"ALO may be {f'{error:.0%}' if error < 1 else 'far'} off exact leave-one-out. Leaving a row out changes the "
        "fit by more than one Newton step can follow, as it does with many degrees of freedom per row, nearly "
        "separable classes, extreme rows, or nearly as many rows on a loss's kink as there are "
        "coefficients. Call loo(model, X, y, tol=0.01), which refits the rows that matter."
    )


def warn_if_unreliable(risk: "Risk", split: Split | None = None) -> None:
    """Say why a concrete risk should be doubted. ``split`` names its refits."""
    if not is_single(risk):
        return
    if risk.reliable:
        if split is not None and split.sets.count == 1 and risk.se is not None and np.isnan(risk.se):
            warn("One test row or group gives no standard error. Test on more, or call kfold.", ReliabilityWarning)
        return
    failed = np.isnan(row_sums(risk.predictions)) & np.asarray(risk.refitted) & (np.asarray(risk._tested) > 0)
    if risk.fit is not None and not risk.fit.converged:
        warn_if_failed(risk.fit)
    elif failed.any():
        where = _rows(failed) if split is None else split.describe(int(split.sets.labels[np.argmax(failed)]))
        cause = "The black box predicted NaN." if risk.fit is None else cause_of(Status(int(risk.status)))
        warn(f"The refit without {where} failed. {cause}", ConvergenceWarning)
    else:
        warn(f"The risk is unreliable: {explain(risk)}", ReliabilityWarning)


def _rows(mask: np.ndarray) -> str:
    index = np.flatnonzero(mask)
    listed = ", ".join(map(str, index[:5])) + (f" and {len(index) - 5} more" if len(index) > 5 else "")
    return f"row{'s' * (len(index) > 1)} {listed}"

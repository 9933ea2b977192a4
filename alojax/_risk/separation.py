"""Why the least log loss cannot be trusted where the classes are separated.

If every held-out row is on the right side of the boundary, or nearly, the log loss keeps falling as the penalty weakens
and the log-odds grow. A sample of n rows can well lack errors whose rate is about 1/n. The loss of each such error
grows with the log-odds, so the true risk rises while its estimate falls.
"""

import numpy as np

from .._backend.arrays import to_numpy
from .._model.links import Logit
from .._model.metric import HeldMetric, greatest_value, is_pooled, scale_read_by
from .risk_fields import RiskFields

SEPARATED = (
    "hardly any held-out row is misclassified, so the log loss favors ever weaker penalties and more extreme "
    "probabilities. A few errors on new rows could make it many times as great. Use more rows, or a stronger penalty: "
    "one whose risk in history is at least 4 / rows."
)
LEAST_TOTAL = 2.0
"""A log loss that sums to less over the rows is that of about three rows on the boundary, at log 2 each."""
_LEAST_ROWS = 20
"""Fewer can have so low a sum with no separation."""


def is_separated(risk: RiskFields) -> bool:
    """Whether a concrete risk, taken to be a log loss, sums over its rows to less than `LEAST_TOTAL`."""
    if type(risk._link) is not Logit:
        return False
    y, tested, value = to_numpy((risk._y, risk._tested, risk.value))
    rows = tested.sum() if risk._observations and risk._observations.frequency else np.count_nonzero(tested)
    return bool(rows >= _LEAST_ROWS and rows * value < LEAST_TOTAL and np.all(y[tested > 0] % 1 == 0))


def is_misled(risk: RiskFields, metric: HeldMetric) -> bool:
    """Whether a search by this metric, which chose this risk, may have been misled by separated classes."""
    unbounded = not is_pooled(metric) and greatest_value(metric, risk._y, risk.predictions) == np.inf
    return (metric is None or (type(scale_read_by(metric)) is Logit and unbounded)) and is_separated(risk)

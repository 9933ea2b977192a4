"""A sweep over strengths keeps the scales of a standardized model's columns. The risk of its choice must not."""

from .._cv.estimator import Estimator
from .._data.types import ArrayLike, MatrixLike
from .._model.model import Model
from .._risk.covariance import Detail
from .._risk.rescaling import with_rescaling_error
from .._risk.risk import Risk

_AFFORDABLE_FIT = 1e9
"""In operations per Hessian. Hundreds of such fits may be needed."""


def at_own_scales(
    risk: Risk, estimator: Estimator, arguments: tuple[Model, MatrixLike, ArrayLike], detail: Detail | None = None
) -> Risk:
    """A swept risk, flagged if the scales matter. Given a ``detail``, it is corrected instead if that is affordable."""
    if not (arguments[0].standardize and estimator.abilities.one_step and estimator.groups is None):
        return risk
    inputs, tolerance = estimator.checked(*arguments), estimator.tolerance
    (rows, columns), (risk, error) = inputs.data.X.shape, with_rescaling_error(risk, inputs, estimator.frequency, None)
    if (
        detail is None
        or tolerance is None
        or error <= tolerance
        or rows * columns * min(rows, columns) > _AFFORDABLE_FIT
    ):
        return risk
    return estimator.by_refits(tolerance).quietly(*arguments, detail)

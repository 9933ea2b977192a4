"""Checks and conversion of the argument ``start``."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx

from .._backend.arrays import Array, stop_gradient, xp
from .._backend.precision import working_dtype
from .._data.frames import columns_of
from .._data.names import Columns, Names, positions
from .._data.types import MatrixLike, Numbers
from .._model.model import Model
from .checks import Data
from .entry import unrounded


@runtime_checkable
class Fitted(Protocol):
    """The attributes of `Fit` that a start needs. `Fit` itself is defined on a higher floor."""

    coef: Array
    intercept: Array
    status: Array
    columns: Columns | None
    _rows: Array | None

    def _predictions(self, X: MatrixLike, offset: Numbers | None) -> Array: ...


class StartedModel(Model):
    """A checked model with the point at which its solver begins.

    Attributes
    ----------
    start
        The coefficients and the intercept. Under a kernel, the predictions less the intercept replace the coefficients.
    """

    start: tuple[Array, Array] = eqx.field(kw_only=True)


def with_start(model: Model, data: Data, X: MatrixLike, start: Any) -> Model:
    """A checked model that begins at a `Fit`, if one is given. ``X`` is as the user gave it."""
    if start is None:
        return model
    if not isinstance(start, Fitted):
        remedy = "Give its attribute fit." if hasattr(start, "fit") else "Call fit first."
        raise ValueError(f"start is a {type(start).__name__}, and must be a Fit. {remedy}")
    start, outputs = unrounded(start), data.offset.shape[1:]
    if start.status.ndim or start.intercept.shape != outputs:
        raise ValueError(
            f"start has intercepts of shape {start.intercept.shape}, and this model's have shape {outputs}. Give one "
            "fit with as many outputs."
        )
    values = _coefficients(start, data, X) if model.kernel is None else start._predictions(X, 0) - start.intercept
    point = tuple(xp.asarray(each, working_dtype()) for each in (values, start.intercept))
    started = object.__new__(StartedModel)
    vars(started).update(vars(model), start=stop_gradient(point))
    return started


def _coefficients(start: Fitted, data: Data, X: MatrixLike) -> Array:
    """The start's coefficients, in the order of X's columns."""
    if start._rows is not None:
        raise ValueError("start is a kernel's fit, which has no coefficient per column. Give a fit without a kernel.")
    if len(start.coef) != data.X.shape[1]:
        raise ValueError(
            f"start has {len(start.coef)} coefficients, but X has {data.X.shape[1]} columns. Give a fit on the same "
            "columns."
        )
    order = None if start.columns is None else positions(Names("start", start.columns, True), columns_of(X))
    return start.coef if order is None else start.coef[order]

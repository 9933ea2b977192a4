"""What every public call does with labels before its work, and records on its result afterwards.

The engine sees neither names nor what is recorded here, so no new name recompiles it.
"""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import equinox as eqx
import numpy as np

from ._arrays import as_array
from ._batch import is_traced
from ._frames import columns_of, require_same_order
from ._loss import Loss
from ._model import Model, loss_of
from ._names import Columns, following_columns
from ._shards import on_automatic_axes, whole
from ._stored import Stored

P = ParamSpec("P")
R = TypeVar("R")

_BY_ROW = ("X", "X_b", "y", "weights", "offset", "groups", "folds", "test")


class Call(NamedTuple):
    """What a result needs to know of the call that made it. A black box has no ``loss``."""

    columns: Columns | None = None
    loss: Loss | None = None
    metric: Any = None
    has_offset: bool = False


class Result(Stored):
    """What a public call returns."""

    @abc.abstractmethod
    def _made_by(self, call: Call) -> Self:
        """The same result, with what it keeps of the call."""


class Named(Result):
    """A result that remembers the labels of X's columns, if X was a data frame."""

    columns: Columns | None = eqx.field(static=True, default=None, kw_only=True)

    def _made_by(self, call: Call) -> Self:
        return dataclasses.replace(self, columns=call.columns)


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """For a function of ``X`` and other arguments by row, and perhaps of a ``model``."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        given = getattr(bound.arguments.get("estimator"), "keywords", {})
        given = given | {name: value for name, value in bound.arguments.items() if value is not None}
        require_same_order(**{name: given.get(name) for name in _BY_ROW})
        columns, loss = columns_of(given.get("X")), None
        if isinstance(model := given.get("model"), Model):
            bound.arguments["model"], loss = following_columns(model, columns), loss_of(model)

        result = function(*bound.args, **bound.kwargs)
        if not isinstance(result, Result):
            return result
        return result._made_by(Call(columns, loss, given.get("metric"), _shifts(given.get("offset"))))

    return on_automatic_axes(call)


def _shifts(offset: Any) -> bool:
    """Whether an offset may be other than 0."""
    return offset is not None and (is_traced(offset) or bool(np.any(np.asarray(whole(as_array("offset", offset))))))

"""Column names on results. They are put on last and taken off first, so that no new name recompiles anything."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import numpy as np

from ._frames import columns_of
from ._stored import Stored

P = ParamSpec("P")
R = TypeVar("R")

_SHOWN = 3


class Named(Stored):
    """A result that remembers the labels of X's columns, if X was a data frame."""

    columns: tuple[Hashable, ...] | None = eqx.field(static=True, default=None, kw_only=True)


def keeps_names(entry: Callable[P, R]) -> Callable[P, R]:
    """Make a function of ``(model, X, ...)`` put the labels of X's columns on its result."""

    @functools.wraps(entry)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return named(entry(*args, **kwargs), columns_of(args[1] if len(args) > 1 else kwargs["X"]))

    return call


def named(result: Any, columns: tuple[Hashable, ...] | None) -> Any:
    """The result with these labels, or none, on itself or on the fit that it holds."""
    if isinstance(result, Named):
        return result if result.columns == columns else dataclasses.replace(result, columns=columns)
    for part in ("fit", "risk") if columns is not None and result is not None else ():
        if part in vars(result):
            return dataclasses.replace(result, **{part: named(getattr(result, part), columns)})
    return result


def require_columns(result: Named, X: Any) -> None:
    """Raise if X is a frame with other columns than those fitted on. Labels 0, 1, 2, … alone say nothing."""
    fitted, given = result.columns, columns_of(X)
    if fitted is None or given is None or fitted == given:
        return
    known, present = set(fitted), set(given)
    if known != present and any(labels == tuple(range(len(labels))) for labels in (fitted, given)):
        return
    missing, unknown = [each for each in fitted if each not in present], [each for each in given if each not in known]
    found = [f"lacks {_listed(missing)}"] * bool(missing) + [f"has {_listed(unknown)} besides"] * bool(unknown)
    raise ValueError(
        f"X {' and '.join(found) or 'has its columns in another order'}: the model was fitted on {_listed(fitted)}. "
        "Select those columns in that order, as X[list(fit.columns)] does."
    )


def coefficient_table(columns: Sequence[Hashable] | None, coef: Any) -> dict[str, np.ndarray]:
    """``"column"`` and ``"coef"`` or, for several outputs, ``"coef_0"``, ``"coef_1"`` and so on."""
    coef = np.asarray(coef)
    labels = np.arange(len(coef)) if columns is None else np.array(list(map(str, columns)))
    values = {"coef": coef} if coef.ndim == 1 else {f"coef_{output}": each for output, each in enumerate(coef.T)}
    return {"column": labels} | values


def largest(columns: Sequence[Hashable] | None, coef: Any) -> str:
    """The end of a summary: the columns with the largest coefficients, if they have names."""
    if columns is None or not np.any(coef):
        return ""
    rows = np.asarray(coef).reshape(len(columns), -1)
    peaks = rows[np.arange(len(rows)), abs(rows).argmax(axis=1)]
    order = np.argsort(-abs(peaks), kind="stable")[: min(_SHOWN, np.count_nonzero(peaks))]
    return "; largest: " + ", ".join(f"{columns[index]} {peaks[index]:+.3g}" for index in order)


def _listed(labels: Sequence[Hashable]) -> str:
    more = len(labels) - _SHOWN
    return ", ".join(map(repr, labels[:_SHOWN])) + f" and {more} more" * (more > 0)

"""The labels of times to an event: (time, event) or (start, stop, event), and perhaps a last column of strata."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._data.arrays import as_labels, require
from .._data.domain import BINARY, NONNEGATIVE, POSITIVE, REAL, Domain
from .._data.frames import columns_of, is_missing, take_columns
from .labels import LabelColumns

_BEFORE_ANY_TIME = -1
_FROM_THE_START = "Measure it from the start of follow-up."
_ORDER = "Check the order of the columns, and code an event as 1 and a censored time as 0."
_ORDER_OR_STRATA = f"{_ORDER} A last column of strata needs Cox(strata=True)."
_TIME = dataclasses.replace(NONNEGATIVE, remedy=_FROM_THE_START)
_EVENT = dataclasses.replace(BINARY, remedy=_ORDER)
_LENGTH = dataclasses.replace(
    POSITIVE,
    remedy="A row is at risk in (start, stop], so drop one of no length, or move its start back a little. For (time, "
    "event, stratum), use Cox(strata=True).",
)


class Spells(NamedTuple):
    """The columns of y. A row is at risk in ``(start, stop]``, and is compared only with rows of its stratum."""

    start: Array | None
    stop: Array
    event: Array
    stratum: Array | None

    @classmethod
    def of(cls, y: Array, strata: bool = False) -> "Spells":
        """Split y into columns. ``strata`` matters only for three columns, which are otherwise (start, stop, event)."""
        columns = [y[:, column] for column in range(y.shape[1])]
        stratum = columns.pop() if strata or len(columns) == 4 else None
        return cls(columns[0] if len(columns) == 3 else None, columns[-2], columns[-1], stratum)

    def completed(self) -> Array:
        """y as (start, stop, event, stratum), which is unambiguous."""
        start = xp.full_like(self.stop, _BEFORE_ANY_TIME) if self.start is None else self.start
        stratum = xp.zeros_like(self.stop) if self.stratum is None else self.stratum
        return xp.stack([start, self.stop, self.event, stratum], axis=1)


@dataclasses.dataclass(frozen=True)
class SurvivalColumns(LabelColumns):
    """The columns that a loss or a metric reads, and ``others`` that it also accepts, each of a different width.

    Attributes
    ----------
    remedy
        The advice in the error for a y that has too many columns.
    """

    others: tuple[LabelColumns, ...] = ()
    remedy: str = ""

    @property
    def domain(self) -> Domain:
        def contains(y: Any) -> Any:
            layout = self.layout_of(y)
            inside = layout.domain.contains(y)
            return inside & (y[:, 0] < y[:, 1]) if "start" in layout.names else inside

        return Domain(f"rows of {self}", contains)

    def layout_of(self, y: Array) -> LabelColumns:
        own = LabelColumns(self.names, self.domains)
        return next((other for other in self.others if y.shape[1:] == (len(other.names),)), own)

    def ordered(self, y: Any) -> Any:
        """``y`` with its columns in order, and any text strata replaced by their indices in `stratum_names`."""
        if "stratum" in self.names and (parts := _split_off_strata(y)) is not None:
            times, strata = as_labels(SURVIVAL.ordered(parts[0])), parts[1]
            names = _names_of(strata)
            return np.column_stack([times, strata.astype(float) if names is None else stratum_numbers(names, strata)])
        for other in self.others:
            y = other.ordered(y)
        return super().ordered(y)

    def require_shape(self, y: Array, context: str) -> None:
        if y.shape[1:] == (len(self.layout_of(y).names),):
            return
        wanted = " or ".join(f"the {len(each.names)} columns {each}" for each in (self, *self.others))
        remedy = f"Give a data frame of those, or np.column_stack([{', '.join(self.names)}])."
        if y.ndim == 2 and y.shape[1] > len(self.names):
            remedy = self.remedy or remedy
        raise ValueError(f"y has shape {y.shape}, but must have {wanted}{context}. {remedy}")

    def require(self, y: Array, context: str) -> None:
        self.require_shape(y, context)
        (layout := self.layout_of(y)).require(y, context)
        if "start" in layout.names:
            require("stop − start", y[:, 1] - y[:, 0], _LENGTH, f"{context}, whose y is {layout}")


class _AnySurvival(SurvivalColumns):
    """For a metric that is called without a model. Three columns hold strata only if one is called "stratum"."""

    def ordered(self, y: Any) -> Any:
        if "stratum" not in (names := _column_names(y)) and len(names) != 4:
            return SURVIVAL.ordered(y)
        y = STRATIFIED_SURVIVAL.ordered(y)
        return np.insert(y, 0, _BEFORE_ANY_TIME, axis=1) if len(names) == 3 else y


_WITH_START = LabelColumns(
    ("start", "stop", "event"), (REAL, _TIME, dataclasses.replace(BINARY, remedy=_ORDER_OR_STRATA))
)
_WITH_STRATA = LabelColumns(("time", "event", "stratum"), (_TIME, _EVENT, REAL))
_COMPLETE = LabelColumns(("start", "stop", "event", "stratum"), (REAL, _TIME, _EVENT, REAL))

SURVIVAL = SurvivalColumns(
    ("time", "event"), (_TIME, _EVENT), (_WITH_START,), "For a last column of strata, use Cox(strata=True)."
)
STRATIFIED_SURVIVAL = SurvivalColumns(_WITH_STRATA.names, _WITH_STRATA.domains, (_COMPLETE,))
ANY_SURVIVAL = _AnySurvival(("time", "event"), (_TIME, _EVENT), (_WITH_START, _COMPLETE))
LAYOUTS = SURVIVAL, _WITH_STRATA, _COMPLETE
"""The layouts by which a numeric table's columns can be ordered from their names alone."""
POSITIVE_SURVIVAL = SurvivalColumns(
    ("time", "event"),
    (dataclasses.replace(POSITIVE, remedy=_FROM_THE_START), _EVENT),
    remedy="For delayed entry or strata, use Cox. Leaving out the times of entry would bias the fit.",
)


def stratum_names(y: Any) -> tuple[str, ...] | None:
    """The sorted names of the strata in y, or None if they are numbers."""
    parts = _split_off_strata(y)
    return None if parts is None else _names_of(parts[1])


def stratum_numbers(names: tuple[str, ...], strata: np.ndarray) -> np.ndarray:
    """The index of each stratum in the sorted ``names``, or NaN if it is not there."""
    given, known = strata.astype(str), np.array(names)
    places = np.minimum(np.searchsorted(known, given), len(known) - 1)
    return np.where(known[places] == given, places, np.nan)


def _names_of(strata: np.ndarray) -> tuple[str, ...] | None:
    """The sorted distinct strata as text, without missing ones. None if they are all numbers."""
    if strata.dtype.kind in "biuf":
        return None
    if all(isinstance(stratum, numbers.Real) for stratum in strata):
        return None
    present = np.array([not is_missing(stratum) for stratum in strata])
    return tuple(np.unique(strata[present].astype(str)).tolist()) or ("",)


def _column_names(y: Any) -> tuple[Any, ...]:
    return (y.dtype.names if isinstance(y, np.ndarray) else columns_of(y)) or ()


def _split_off_strata(y: Any) -> tuple[Any, np.ndarray] | None:
    """The other columns and the strata, if y is a table whose columns may be of different types.

    The strata are the only column whose name is none of those of times and events, or else the last.
    """
    if len(names := _column_names(y)) not in (3, 4):
        cells = np.asarray(y, object) if isinstance(y, list | tuple) and not is_traced(y) else y
        is_mixed = isinstance(cells, np.ndarray) and cells.dtype == object and cells.shape[1:] in ((3,), (4,))
        return (cells[:, :-1], cells[:, -1]) if is_mixed else None
    unknown = [place for place, name in enumerate(names) if name not in ("time", "start", "stop", "event")]
    own = names.index("stratum") if "stratum" in names else unknown[0] if len(unknown) == 1 else len(names) - 1
    others = [place for place in range(len(names)) if place != own]
    if isinstance(y, np.ndarray):
        return y[[names[place] for place in others]], y[names[own]]
    return take_columns(y, others), np.asarray(take_columns(y, [own]))[:, 0]

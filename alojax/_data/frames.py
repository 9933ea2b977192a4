"""Data frames and series, of any library that narwhals reads, as arrays."""

import itertools
import numbers
import sys
from collections.abc import Hashable, Sequence
from typing import Any, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2 import dependencies

KINDS = {"c": "complex numbers", "M": "dates", "m": "durations", "U": "text", "S": "text"}
"""NumPy's kinds of array that are not real numbers."""
_CATEGORIES = (nw.Categorical, nw.Enum)


def columns_of(value: Any) -> tuple[Hashable, ...] | None:
    """A data frame's column labels, or None for anything else."""
    if dependencies.is_pandas_like_dataframe(value):
        return tuple(value.columns)
    value = _readable(value)
    return tuple(nw.from_native(value).columns) if dependencies.is_into_dataframe(value) else None


def is_list_of_frames(value: Any) -> TypeGuard[Sequence[Any]]:
    """Whether ``value`` is a list of data frames, as X may be in `tune_each`."""
    return isinstance(value, list | tuple) and len(value) > 0 and columns_of(value[0]) is not None


def is_series(value: object) -> bool:
    """Whether this is one column of a data frame."""
    return dependencies.is_into_series(value)


def index_of(value: Any) -> Any:
    """The row labels of a pandas frame or series, or None for anything else."""
    has_index = dependencies.is_pandas_like_dataframe(value) or dependencies.is_pandas_like_series(value)
    return value.index if has_index else None


def from_frame(name: str, native: Any, classes: bool = False) -> np.ndarray:
    """A frame as real numbers, with NaN where a value is missing. Categories are refused unless they are classes."""
    labels, native = columns_of(native) or (), _readable(native)
    # Labels that repeat, which pandas allows, are an error to narwhals.
    frame = nw.from_native(native.set_axis(range(len(labels)), axis=1) if len(set(labels)) < len(labels) else native)
    if not labels or not len(frame):
        return np.zeros((len(frame), len(labels)), np.float32)
    if len(dtypes := set(frame.schema.dtypes())) == 1 and dtypes.pop().is_numeric():
        array = frame.to_numpy()
        if array.dtype != object:
            return array
    columns = zip(labels, frame.iter_columns(), strict=True)
    return np.stack([_from_column(f"{name}'s column {label!r}", column, classes) for label, column in columns], axis=1)


def from_series(name: str, native: Any, classes: bool = False) -> np.ndarray:
    """A series as real numbers, with NaN where a value is missing."""
    series = nw.from_native(native, series_only=True)
    return _from_column(name if series.name in (None, "") else f"{name}'s column {series.name!r}", series, classes)


def from_objects(name: str, cells: np.ndarray) -> np.ndarray:
    """An array of Python objects as floats, with NaN for None. NumPy alone would read "2020_1" as a number."""
    for place, cell in np.ndenumerate(cells):
        if cell is not None and (isinstance(cell, complex) or not isinstance(cell, numbers.Number | np.bool_)):
            kind = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise _not_numbers(name, kind, cell, place[0] if place else 0)
    return cells.astype(np.float64)


def is_missing(label: object) -> bool:
    """Whether a label is None, NaN or pandas' NA, whose comparison with itself is not a boolean."""
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def take_columns(frame: Any, order: Sequence[int]) -> Any:
    """The same kind of frame, with the columns at these positions."""
    return nw.from_native(_readable(frame))[:, list(order)].to_native()


def take_rows(value: Any, index: np.ndarray) -> Any:
    """Some rows of a frame, a series, an array or a sparse matrix, as the same kind of thing. None stays None."""
    if hasattr(value, "tocsr"):
        return value.tocsr()[index]
    if columns_of(value) is not None or is_series(value):
        return nw.from_native(_readable(value), allow_series=True)[index].to_native()
    return None if value is None else np.asarray(value)[index]


def require_same_order(**inputs: object) -> None:
    """Raise if two pandas inputs label the same rows in different orders. Rows are matched by position."""
    indexes = {name: index for name, value in inputs.items() if (index := index_of(value)) is not None}
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if len(a) == len(b) and not a.equals(b) and set(a) == set(b):
            raise ValueError(
                f"The index of {second} has the labels of {first}'s in another order, but rows are matched by "
                f"position. Pass {second}.loc[{first}.index] to match them by label, or {second}.to_numpy() if the "
                "positions are right."
            )


def _readable(value: Any) -> Any:
    """An Arrow record batch as a table, which narwhals can read. Anything else is returned unchanged."""
    arrow = sys.modules.get("pyarrow")
    return arrow.Table.from_batches([value]) if arrow is not None and isinstance(value, arrow.RecordBatch) else value


def _from_column(name: str, column: nw.Series, classes: bool) -> np.ndarray:
    if column.dtype in _CATEGORIES and not classes:
        raise ValueError(
            f"{name} is declared to hold categories, which are not amounts. Encode it, such as by one column of 0 and "
            "1 per category, or cast it to numbers if they are meant as such."
        )
    if not len(column):
        return np.zeros(0, np.float32)  # With no rows to infer it from, its type is arbitrary.
    values = column.to_numpy()
    if values.dtype.kind in "biuf" and values.ndim == 1:
        return values
    if values.dtype.kind in KINDS:
        raise _not_numbers(name, KINDS[values.dtype.kind], values[0], 0)
    cells = np.fromiter(values, object, len(values))
    cells[column.is_null().to_numpy()] = None
    return from_objects(name, cells)


def _not_numbers(name: str, kind: str, cell: object, row: int) -> ValueError:
    return ValueError(
        f"{name} holds {kind} ({str(cell)!r} at row {row}), and must hold real numbers. Encode it as numbers, such as "
        "one column of 0 and 1 per category; cast it if it spells amounts; or drop it."
    )

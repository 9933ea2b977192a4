"""pandas and polars data as arrays. Neither library is imported."""

import contextlib
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

KINDS = {"c": "complex numbers", "M": "dates", "m": "durations", "U": "text", "S": "text"}
"""NumPy's kinds of array that are not real numbers."""


def columns_of(value: Any) -> tuple[Hashable, ...] | None:
    """A data frame's column labels, or None for anything else."""
    is_frame = hasattr(value, "iter_columns") or (hasattr(value, "iloc") and value.ndim == 2)
    return tuple(value.columns) if is_frame else None


def is_series(value: Any) -> bool:
    """Whether this is one column of a data frame."""
    return hasattr(value, "to_frame") and len(value.shape) == 1


def from_frame(name: str, frame: Any) -> np.ndarray:
    """A frame as real numbers, with NaN where a value is missing."""
    # Mixed types go by columns. Given the whole, polars would turn dates into numbers, and pandas all into objects.
    if len(set(frame.dtypes)) <= 1:
        array = np.asarray(frame)
        if array.dtype.kind in "biuf" or not array.size:
            return array
    columns = frame.iter_columns() if hasattr(frame, "iter_columns") else (column for _, column in frame.items())
    return np.stack([from_series(name, column) for column in columns], axis=1)


def from_series(name: str, series: Any) -> np.ndarray:
    """One column as real numbers, with NaN where a value is missing."""
    values, name = np.asarray(series), name if series.name in (None, "") else f"{name}'s column {series.name!r}"
    if values.dtype.kind in "biuf" and values.ndim == 1:
        return values
    # pandas' NA is known by its class's name, since it has no truth value and is no number.
    cells = [np.nan if cell is None or type(cell).__name__ == "NAType" else cell for cell in values]
    for row, cell in enumerate(cells):
        if values.dtype.kind in "cMm" or not _is_real(cell):
            kind = "text" if isinstance(cell, str) else KINDS.get(values.dtype.kind, f"a {type(cell).__name__}")
            raise ValueError(
                f"{name} holds {kind} ({str(cell)!r} at row {row}), and must hold real numbers. Encode it as numbers, "
                "such as one column of 0 and 1 per category, or drop it."
            )
    return np.array(cells, np.float64)


def _is_real(cell: Any) -> bool:
    """Text counts if it spells a number."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            cell = float(cell)
    return isinstance(cell, numbers.Number | np.bool_) and not isinstance(cell, complex)

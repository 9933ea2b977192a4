"""Conversion of users' data to finite float arrays, with errors that name the cause."""

from typing import Any

import jax
import numpy as np
import scipy  # its sparse, which is slow to import, loads on first use
from jax.core import Tracer

from .._backend.arrays import Array, total
from .._backend.choice import accelerator, on_host
from .._backend.compilation import fetch, program
from .._backend.precision import working_dtype
from .._backend.sharding import is_sharded, partitioned, whole
from .domain import REAL, Domain
from .frames import KINDS, columns_of, from_frame, from_objects, from_series, is_series
from .status import PrecisionWarning, warn
from .types import MatrixLike, Numbers

_REORDERED = 2**20
"""An X of at most this many entries is copied to row-major order, so that an array and a data frame round alike."""


def _is_finite(array: Array) -> Array:
    return array.__array_namespace__().isfinite(array)


_MISSING = Domain(REAL.description, _is_finite, "Drop or impute the missing (NaN) and infinite values.")


def as_array(name: str, value: Any, classes: bool = False) -> Array:
    """``value`` as a real NumPy or JAX array, without a copy. Categorical columns are accepted only if ``classes``."""
    if isinstance(value, jax.Array):
        array: Any = np.asarray(whole(value)) if on_host() else value
    elif hasattr(value, "toarray"):
        raise ValueError(
            f"{name} is a sparse matrix, and must be dense here. Pass {name}.toarray(). X may be sparse for a Model."
        )
    elif columns_of(value) is not None:
        array = from_frame(name, value, classes)
    elif is_series(value):
        array = from_series(name, value, classes)
    else:
        try:
            array = np.ma.filled(value.astype(float), np.nan) if np.ma.isMaskedArray(value) else np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            array = jax.numpy.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} is not a rectangular array of numbers ({error}). "
                "Encode text as numbers, and drop or impute missing values."
            ) from None
        array = from_objects(name, array) if array.dtype == object else array
    if array.dtype.kind in KINDS:
        raise ValueError(f"{name} holds {KINDS[array.dtype.kind]}, and must hold real numbers. Encode it as numbers.")
    return array


def as_labels(y: Any, classes: bool = False) -> Array:
    return as_array("y", from_records(y), classes)


def from_records(y: Any) -> Any:
    """A record array as a matrix with boolean fields last, so scikit-survival's labels become (time, event)."""
    if not (isinstance(y, np.ndarray) and y.dtype.names):
        return y
    names = sorted(y.dtype.names, key=lambda name: y.dtype[name].kind == "b")
    return np.stack([as_array(f"y's field {name!r}", y[name]) for name in names], axis=-1)


def as_matrix(X: MatrixLike) -> Array:
    """X as an array of rows and columns."""
    X, columns = as_array("X", X), columns_of(X)
    if columns is not None:
        require("X", X, _MISSING, columns=columns)
    if X.ndim != 2:
        raise ValueError(
            f"X has shape {X.shape}, and must have shape (rows, columns). "
            "Use X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if isinstance(X, np.ndarray) and X.size <= _REORDERED:
        return np.ascontiguousarray(X)
    return partitioned(X)


def is_for_accelerator(X: object) -> bool:
    """Whether X is a real JAX matrix that can move to the call's accelerator without a copy to the host."""
    return accelerator() is not None and isinstance(X, jax.Array) and X.ndim == 2 and X.dtype.kind not in KINDS


def keeps_dtype_in_jax(array: np.ndarray) -> bool:
    """Whether JAX takes its dtype unchanged. Without float64, it would wrap an int64 to 32 bits."""
    return array.dtype.isnative and array.dtype.itemsize <= np.dtype(working_dtype()).itemsize


def on_accelerator(X: Any) -> Any:
    """A dense X on the call's accelerator, if there is one. It is sent in its own dtype, and checked there."""
    if (held := accelerator()) is None or hasattr(X, "tocsc") or not X.size:
        return X
    if isinstance(X, np.ndarray) and not keeps_dtype_in_jax(X):
        (X,) = to_working_precision(X=X)
    there = held.hold(X)
    if not (finite := fetch(_finite_rows(there))).all():
        if not is_sharded(there):
            require("X", X, _MISSING)
        raise ValueError(f"X must be {_MISSING.description}, but row {np.argmin(finite)} is not. {_MISSING.remedy}")
    return there


@program
def _finite_rows(X: Array) -> Array:
    return total(1 * ~_is_finite(X)) == 0


def as_rows(name: str, value: Numbers, rows: int, of: str = "X") -> Any:
    """One number per row, from a vector or a column."""
    array = whole(as_array(name, value))
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but {of} has {rows} rows. Give one number per row.")
    return array.reshape(rows)


def to_working_precision(**arrays: Array) -> list[Any]:
    """The arrays as finite floats of the working precision, with a warning if that rounds them."""
    dtype = working_dtype()
    narrowed = [name for name, array in arrays.items() if dtype == np.float32 and _needs_float64(array)]
    if narrowed:
        warn(
            f"{' and '.join(narrowed)} will be rounded to float32, because float64 is off in JAX. Call "
            "jax.config.update('jax_enable_x64', True) at start-up, or pass float32 arrays to accept this.",
            PrecisionWarning,
        )
    with np.errstate(over="ignore"):
        cast = {name: array if array.dtype == dtype else array.astype(dtype) for name, array in arrays.items()}
    for name, array in cast.items():
        require_finite(name, array)
    return list(cast.values())


def require_finite(name: str, array: Array) -> None:
    require(name, array, _MISSING)


def require(name: str, array: Array, domain: Domain, context: str = "", columns: Any = None) -> None:
    """Raise unless the array lies in ``domain``. Tracers are not checked here, and get a status from the solver."""
    if isinstance(array, Tracer):
        return
    if is_sharded(array) and array.ndim == 2:
        if not (inside := domain.contains(array).all(axis=1)).all():
            row = np.argmin(whole(inside))
            raise ValueError(f"{name} must be {domain.description}{context}, but row {row} is not. {domain.remedy}")
        return
    values = np.asarray(array)
    inside = np.asarray(domain.contains(values))
    if inside.all():
        return
    first = np.unravel_index(np.argmin(inside), inside.shape)
    found = f"{values[first]:g}"
    if first:
        axes = ("row", "column") if values.ndim == 2 or " " not in name else ("position",)
        others = inside.size - np.count_nonzero(inside) - 1
        place = first if columns is None else (first[0], repr(columns[first[1]]))
        found += " at " + ", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=False))
        found += f", and {others} more such" if others else ""
    raise ValueError(f"{name} must be {domain.description}{context}, but got {found}. {domain.remedy}".strip())


def _needs_float64(array: Array) -> bool:
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        return bool(array.size and max(int(array.max()), -int(array.min())) > 2**24)
    return array.dtype == np.float64


def as_sparse_matrix(X: Any) -> Any:
    """A SciPy sparse matrix in canonical CSC form, in float64 and checked to be finite."""
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}, and must have shape (rows, columns). Use X.reshape(-1, 1).")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X holds {X.dtype}, and must hold real numbers. Encode it as numbers.")
    X = scipy.sparse.csc_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    if not (finite := np.isfinite(X.data)).all():
        row, column = (axis[np.argmin(finite)] for axis in X.tocoo().coords)
        raise ValueError(
            f"X must be finite, but got {X.data[np.argmin(finite)]:g} at row {row}, column {column}. {_MISSING.remedy}"
        )
    return X

"""The rows that a call is asked to predict."""

from typing import Any, NamedTuple

from .._backend.arrays import Array
from .._data.arrays import to_working_precision
from .._data.frames import columns_of, require_same_order
from .._data.names import in_fitted_order
from .._data.types import MatrixLike, Numbers
from .checks import Data, as_design_matrix, as_offset
from .entry import has_offset
from .sizes import is_sparse


class NewRows(NamedTuple):
    """As in `Data`. A sparse ``X`` is in CSR form."""

    X: Any
    offset: Array


def checked_new_rows(
    X_new: MatrixLike, offset_new: Numbers | None, X: MatrixLike, offset: Numbers | None, data: Data
) -> NewRows:
    """With the columns of X, as it was given and as it is in ``data``."""
    if offset_new is None and has_offset(offset):
        raise ValueError("There is an offset, and the new rows need one too. Give offset_new, which may be 0.")
    require_same_order(X_new=X_new, offset_new=offset_new)
    try:
        rows = as_design_matrix(in_fitted_order(columns_of(X), X_new))
        rows = rows.tocsr() if is_sparse(rows) else to_working_precision(X=rows)[0]
        (offsets,) = to_working_precision(offset=as_offset(offset_new, rows.shape[0], data.outputs))
    except ValueError as error:
        raise ValueError(f"Among the new rows, {error}") from error
    if rows.shape[1] != data.X.shape[1]:
        raise ValueError(f"X_new has {rows.shape[1]} columns, but X has {data.X.shape[1]}. Give the same columns.")
    if not rows.shape[0]:
        raise ValueError(f"X_new has no rows (its shape is {rows.shape}). Check the filter or split that made it.")
    return NewRows(rows, offsets)

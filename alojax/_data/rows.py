"""Arrays with an entry per row, which may have an axis of outputs."""

from .._backend.arrays import Array, Numeric, xp


def by_row(values: Array, like: Array) -> Array:
    """An entry per row, shaped to broadcast against ``like``."""
    return values if like.ndim == 1 else values[:, None]


def on_rows(mask: Array, values: Array, otherwise: Numeric = 0) -> Array:
    """``values`` on the rows of ``mask``."""
    return xp.where(by_row(mask, values), values, otherwise)


def row_sums(values: Array) -> Array:
    """The sum over any axis of outputs."""
    return values if values.ndim == 1 else values.sum(axis=1)

"""Labels of several columns."""

import dataclasses
from typing import Any

import numpy as np

from .._backend.arrays import Array
from .._data.arrays import as_array, require
from .._data.domain import Domain
from .._data.names import in_order_of


@dataclasses.dataclass(frozen=True)
class LabelColumns:
    """The columns of y that a built-in loss or metric reads: what each is called, and the values that it may take."""

    names: tuple[str, ...]
    domains: tuple[Domain, ...]

    def __str__(self) -> str:
        return f"({', '.join(self.names)})"

    @property
    def domain(self) -> Domain:
        """The domain of a whole row of y."""

        def contains(y: Any) -> Any:
            inside = [domain.contains(y[:, column]) for column, domain in enumerate(self.domains)]
            return y.__array_namespace__().stack(inside, axis=1).all(axis=1)

        return Domain(f"rows of {self}", contains)

    def layout_of(self, y: Array) -> "LabelColumns":
        """The columns that ``y`` is read as."""
        return self

    def ordered(self, y: Any) -> Any:
        """``y`` with its columns in the order of ``names``, if it is a frame or record array with exactly those."""
        if isinstance(y, np.ndarray) and sorted(y.dtype.names or ()) == sorted(self.names):
            return np.stack([as_array(f"y's field {name!r}", y[name]) for name in self.names], axis=-1)
        return in_order_of(self.names, y)

    def require_shape(self, y: Array, context: str) -> None:
        if y.shape[1:] != (len(self.names),):
            raise ValueError(
                f"y has shape {y.shape}, but must have the {len(self.names)} columns {self}{context}. Give a data "
                f"frame of those, or np.column_stack([{', '.join(self.names)}])."
            )

    def require(self, y: Array, context: str) -> None:
        """Raise, naming the column, unless ``y`` has these columns in their domains. Tracers are not checked."""
        self.require_shape(y, context)
        # Check the last first, since an invalid event flag best reveals that the columns are in the wrong order.
        for column in reversed(range(len(self.names))):
            require(self.names[column], y[:, column], self.domains[column], f"{context}, whose y is {self}")

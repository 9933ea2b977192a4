"""The interface of a penalty: its strength, and the `Form` of its ``R``."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from .._backend.arrays import Array, Boolean
from .._data.domain import NONNEGATIVE, hyperparameter
from .._data.frames import is_missing
from .._data.names import values_in
from .._data.stored import Stored
from .._data.types import ArrayLike, JaxFunction
from ._forms import Form


class Penalty(Stored):
    """``strength · R(coef)``. Penalties add with ``+``."""

    strength: Array = hyperparameter(NONNEGATIVE)
    add: ClassVar[Callable[["Penalty", "Penalty | JaxFunction"], "Penalty"]]
    """Set by `_sum`, which imports this module."""

    @property
    def has_strength(self) -> bool:
        """Whether the strength changes the fit."""
        return True

    @property
    def kink(self) -> str | None:
        """The kind of its non-smooth term, if it has one, which decides what it can be added to."""
        return None

    @property
    def convex(self) -> bool:
        """False if it declares that it is only weakly convex."""
        return all(part is self or part.convex for part in self.summands)

    @property
    def selects(self) -> bool:
        """Whether it is a norm that sets coefficients to 0, with no ridge mixed in."""
        return False

    @property
    def summands(self) -> tuple["Penalty", ...]:
        """The parts of a sum, or the penalty itself."""
        return (self,)

    def __eq__(self, other: object) -> Any:
        # scikit-learn's SelectFromModel keeps every nonzero coefficient only if the estimator's penalty == "l1".
        return other == "l1" and self.selects if isinstance(other, str) else super().__eq__(other)

    __hash__ = Stored.__hash__

    def __add__(self, other: "Penalty | JaxFunction") -> "Penalty":
        return Penalty.add(self, other)

    def __radd__(self, other: Any) -> "Penalty":
        return self if isinstance(other, int) and other == 0 else self + other

    @abc.abstractmethod
    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        """``R`` for one output of a design with this many columns. Raises if it was made for another number."""

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        """A copy with a `snapshot` of each user function, for coefficients of this shape."""
        return self

    def for_scaled_columns(self, scale: Array) -> Self:
        """The penalty to use once X's columns are divided by ``scale``. Only bounds need converting."""
        return self

    def left_out(self) -> Boolean:
        """Which columns have an infinite factor, for every output."""
        return False

    def with_finite_factors(self) -> Self:
        """A copy with each infinite factor replaced by 1, for an X whose `left_out` columns have been set to 0."""
        return self

    def check(self) -> None:
        """Raise if concrete hyperparameters are invalid in a way that their domains do not cover."""

    def is_consistent(self) -> Boolean:
        """Whether `check` would pass. This works on tracers."""
        return True

    def check_shape(self, columns: int, outputs: int) -> None:
        """Raise if the penalty was made for another number of coefficients in all."""


def as_column_groups(labels: ArrayLike) -> tuple[int, ...]:
    """Each column's group, numbered in the sorted order of the labels."""
    labels = values_in(labels)
    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"groups has shape {np.shape(labels)}, and must hold one label per column.")
    if any(map(is_missing, set(np.asarray(labels, object).tolist()))):
        raise ValueError("groups has a missing label. Give every column the label of its group.")
    return tuple(np.unique(np.asarray(labels), return_inverse=True)[1].tolist())

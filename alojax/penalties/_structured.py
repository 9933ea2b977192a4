"""Penalties that give a solution structure: whole groups at 0, fused runs, clusters, low rank or bounds."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, Boolean, xp
from .._backend.choice import is_traced
from .._data.domain import NONNEGATIVE, REAL, UNIT_INTERVAL, Domain, hyperparameter
from .._data.names import PerColumn, names_in
from .._data.stored import final, replaced
from ._base import Penalty, as_column_groups
from ._forms import Form, structured
from ._terms import Bounds, Chain, GroupNorms, L1Norm, SingularValues, SortedL1

R = TypeVar("R")


_LOWER = Domain("a number or −inf", lambda x: x < np.inf)
_UPPER = Domain("a number or inf", lambda x: x > -np.inf)
_SEQUENCE = dataclasses.replace(NONNEGATIVE, remedy="Give a descending sequence.")


@final
class GroupLasso(Penalty, PerColumn):
    """``strength · ((1 − l1_ratio) · Σ √size·‖b_g‖ + l1_ratio · Σ |bⱼ|)``, which drops whole groups of columns.

    Parameters
    ----------
    groups
        A label per column. With several outputs, a group holds its columns' coefficients for all of them.
    l1_ratio
        Above 0, this is the sparse group lasso.
    """

    groups: tuple[int, ...] = eqx.field(static=True, repr=False, kw_only=True)
    l1_ratio: Array = hyperparameter(UNIT_INTERVAL, kw_only=True)
    kink = "groups"
    selects = True

    def __init__(self, strength: Any = 1.0, groups: Any = None, l1_ratio: Any = 0.0) -> None:
        self.strength, self.groups, self.l1_ratio = strength, as_column_groups(_given(self, "groups", groups)), l1_ratio
        self.names = names_in(groups=groups)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if len(self.groups) != columns:
            raise ValueError(
                f"GroupLasso has {len(self.groups)} group labels, but X has {columns} columns. Give one each."
            )
        lengths = GroupNorms(xp.sqrt(xp.asarray(np.bincount(self.groups), float)), xp.asarray(self.groups))
        term = Chain((self.l1_ratio, 1 - self.l1_ratio), (L1Norm(xp.ones(columns)), lengths))
        return structured(term, columns, intercept)


@final
class GeneralizedLasso(Penalty, PerColumn):
    """``strength · ‖matrix @ b‖₁``, for trend filtering and total variation on any graph.

    Parameters
    ----------
    matrix
        With one column per column of X. Its rows may be dependent.
    """

    matrix: Array = hyperparameter(REAL, axes=(2,), structural=True)
    kink = "matrix"

    def __init__(self, strength: Any = 1.0, matrix: Any = None) -> None:
        self.strength, self.matrix, self.names = strength, _given(self, "matrix", matrix), names_in(matrix=matrix)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if self.matrix.ndim != 2 or self.matrix.shape[1] != columns or not len(self.matrix):
            raise ValueError(
                f"GeneralizedLasso's matrix has shape {self.matrix.shape}, but X has {columns} columns. "
                f"Give a matrix of shape (terms, {columns})."
            )
        return _of_matrix(self.matrix, intercept)


@final
class FusedLasso(Penalty):
    """``strength · Σ |bⱼ₊₁ − bⱼ|``, which makes runs of neighbouring coefficients equal."""

    kink = "matrix"

    def __init__(self, strength: Any = 1.0) -> None:
        self.strength = strength

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if columns < 2:
            raise ValueError(f"FusedLasso needs neighbours to fuse, but X has {columns} columns. Give at least 2.")
        return _of_matrix(xp.diff(xp.eye(columns), axis=0), intercept)


@final
class Slope(Penalty):
    """The sorted ℓ1 norm of Bogdan and others (2015), ``strength · Σ sequenceⱼ · |b|₍ⱼ₎``, largest magnitude first.

    Parameters
    ----------
    sequence
        One weight per coefficient, none greater than the one before.
    """

    sequence: Array = hyperparameter(_SEQUENCE, axes=(1,), structural=True)
    kink = "sorted"
    selects = True

    def __init__(self, strength: Any = 1.0, sequence: Any = None) -> None:
        self.strength, self.sequence = strength, _given(self, "sequence", sequence)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        return structured(SortedL1(self.sequence), columns, intercept)

    def check_shape(self, columns: int, outputs: int) -> None:
        if self.sequence.shape != (columns * outputs,):
            raise ValueError(
                f"Slope's sequence has shape {self.sequence.shape}, but there are {columns * outputs} coefficients. "
                "Give one weight each."
            )

    def is_consistent(self) -> Boolean:
        return xp.all(self.sequence[1:] <= self.sequence[:-1])

    def check(self) -> None:
        if self.sequence.ndim == 1 and not is_traced(self.sequence) and (np.diff(np.asarray(self.sequence)) > 0).any():
            raise ValueError("Slope's sequence rises, and must not. Sort it, with the largest weight first.")


@final
class MaxNorm(Penalty):
    """``strength · max |bⱼ|``."""

    kink = "sorted"

    def __init__(self, strength: Any = 1.0) -> None:
        self.strength = strength

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        largest_only = 1.0 * (xp.arange(columns * (outputs or 1)) == 0)
        return structured(SortedL1(largest_only, sparse=False), columns, intercept)


@final
class NuclearNorm(Penalty):
    """``strength`` times the sum of the singular values of ``coef.reshape(shape)``, which lowers its rank.

    Parameters
    ----------
    shape
        Two numbers. For reduced-rank regression on several outputs, (columns, outputs).
    """

    shape: tuple[int, int] = eqx.field(static=True, kw_only=True)
    kink = "rank"

    def __init__(self, strength: Any = 1.0, shape: Sequence[int] | None = None) -> None:
        sides = np.asarray(_given(self, "shape", shape))
        if sides.shape != (2,) or sides.dtype.kind not in "iu" or (sides < 1).any():
            raise ValueError(f"NuclearNorm's shape is {shape!r}, and must be two positive whole numbers.")
        self.strength, self.shape = strength, (int(sides[0]), int(sides[1]))

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        return structured(SingularValues(self.shape), columns, intercept)

    def check_shape(self, columns: int, outputs: int) -> None:
        if self.shape[0] * self.shape[1] != columns * outputs:
            raise ValueError(
                f"NuclearNorm's shape is {self.shape}, but there are {columns * outputs} coefficients. "
                "Give two numbers with that product."
            )


@final
class Box(Penalty, PerColumn):
    """The constraint ``lower ≤ b ≤ upper``. It has no strength to tune, but can be added to a penalty that has.

    Parameters
    ----------
    lower, upper
        One bound, or one per column. None or an infinite one is no bound.
    """

    lower: Array = hyperparameter(_LOWER, axes=(0, 1), structural=True, kw_only=True)
    upper: Array = hyperparameter(_UPPER, axes=(0, 1), structural=True, kw_only=True)
    kink = "bounds"
    has_strength = False

    def __init__(self, lower: Any = None, upper: Any = None) -> None:
        self.strength, self.names = np.ones(()), names_in(lower=lower, upper=upper)
        self.lower = np.array(-np.inf) if lower is None else lower
        self.upper = np.array(np.inf) if upper is None else upper

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        return structured(Bounds(*self._by_column(columns)), columns, intercept)

    def for_scaled_columns(self, scale: Array) -> Self:
        # Leave infinite bounds unscaled, or the derivative in the scale would be NaN.
        lower, upper = (bound * xp.where(xp.isinf(bound), 1, scale) for bound in self._by_column(len(scale)))
        return replaced(self, lower=lower, upper=upper)

    def _by_column(self, columns: int) -> tuple[Array, Array]:
        if not {self.lower.shape, self.upper.shape} <= {(), (columns,)}:
            raise ValueError(
                f"Box's bounds have shapes {self.lower.shape} and {self.upper.shape}, but X has {columns} columns. "
                "Give one bound, or one per column."
            )
        return xp.broadcast_to(self.lower, columns), xp.broadcast_to(self.upper, columns)

    def is_consistent(self) -> Boolean:
        return xp.all(self.lower <= self.upper)

    def check(self) -> None:
        comparable = self.lower.shape == self.upper.shape or 0 in (self.lower.ndim, self.upper.ndim)
        if comparable and not is_traced(self) and (np.asarray(self.lower) > np.asarray(self.upper)).any():
            raise ValueError("Box's lower bound is above its upper one. Write Box(lower, upper).")


def _given(penalty: Penalty, name: str, value: R | None) -> R:
    if value is None:
        raise ValueError(f"{type(penalty).__name__} got no {name}. Write {type(penalty).__name__}(strength, {name}).")
    return value


def _of_matrix(matrix: Array, intercept: bool) -> Form:
    """The form of ``‖matrix @ b‖₁``. The rows are normalized, so that one prox step length suits them all."""
    squares = xp.sum(matrix**2, axis=1)
    lengths = xp.sqrt(xp.where(squares > 0, squares, 1))
    return structured(L1Norm(lengths), matrix.shape[1], intercept, matrix / lengths[:, None])

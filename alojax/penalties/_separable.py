"""Penalties that are a sum over the coefficients."""

from collections.abc import Hashable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, Boolean, greatest, stop_gradient, xp
from .._backend.choice import is_traced
from .._data.domain import UNIT_INTERVAL, Domain, hyperparameter
from .._data.frames import columns_of, index_of
from .._data.names import Names, PerColumn, names_in, positions, values_in
from .._data.stored import final, replaced
from .._data.types import Numbers, PerColumnLike
from ._base import Penalty, as_column_groups
from ._forms import L1, Diagonal, Form, LeastL1

_FACTORS = Domain("at least 0 (never negative)", lambda x: x >= 0, low=0)
_HUGE = 1e16
"""If a column cannot be set to 0 instead, its infinite factor becomes this multiple of the largest finite one."""


class Separable(Penalty, PerColumn):
    """A sum over the coefficients, each with a factor. Wide data needs no p×p matrix under one."""

    factors: Array | None = hyperparameter(_FACTORS, axes=(1,))
    free: tuple[int, ...] = eqx.field(static=True, repr=False, kw_only=True)
    groups: tuple[int, ...] | None = eqx.field(static=True, repr=False, kw_only=True)
    labels: tuple[Hashable, ...] | None = eqx.field(static=True, repr=False, kw_only=True, default=None)
    """The groups' labels in sorted order, or None if they are 0, 1, 2 and so on."""

    def __init__(self, strength: Any, factors: Any, groups: Any = None) -> None:
        self.groups = None if groups is None else as_column_groups(groups)
        labels = () if groups is None else tuple(np.unique(values_in(groups)).tolist())
        self.labels = None if labels == tuple(range(len(labels))) else labels
        self.names = _names_of(factors) if groups is None else names_in(groups=groups)
        factors = values_in(factors) if groups is None else _per_group(type(self).__name__, factors, groups)
        self.strength, self.factors, self.free = strength, factors, _zeros_of(factors)

    def reordered(self, setting: str, order: np.ndarray) -> dict[str, object]:
        free = self.free if self.groups else tuple(np.flatnonzero(np.isin(order, self.free)).tolist())
        if setting == "factors" and self.by_output:
            return {"factors": self.factors[order]}  # type: ignore[index]
        return super().reordered(setting, order) | {"free": free}

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        return self if self.labels is None else replaced(self, labels=None)  # new labels would cause recompilation

    @property
    def by_output(self) -> bool:
        """Whether each output has its own factors."""
        return self.factors is not None and self.factors.ndim == 2

    def left_out(self) -> Boolean:
        if self.factors is None:
            return False
        return self._infinite() if self.groups is None else self._infinite()[np.array(self.groups)]

    def with_finite_factors(self) -> Self:
        if self.factors is None:
            return self
        factors = self.factors if is_traced(self.factors) else np.asarray(self.factors)
        where = (jax.numpy if is_traced(factors) else np).where
        return replaced(self, factors=where(self._infinite(), 1, factors.T).T)

    def _infinite(self) -> Array:
        """Whether each column's or group's factor is infinite for all outputs."""
        assert self.factors is not None
        factors = self.factors if is_traced(self.factors) else np.asarray(self.factors)
        return (factors == np.inf).reshape(len(factors), -1).all(axis=1)

    def check_shape(self, columns: int, outputs: int) -> None:
        self._require_shape(columns, outputs if outputs > 1 else None)

    def _require_shape(self, columns: int, outputs: int | None) -> None:
        name, shape = type(self).__name__, (columns,) if self.factors is None else self.factors.shape
        if self.groups is not None and len(self.groups) != columns:
            raise ValueError(f"{name} has {len(self.groups)} group labels, but X has {columns} columns. Give one each.")
        count, unit = (max(self.groups) + 1, "group") if self.groups else (columns, "column")
        if shape not in ((count,), (count, outputs)):
            raise ValueError(
                f"{name}'s factors have shape {shape}, but X has {count} {unit}s. "
                f"Give one factor per {unit}, and none for the intercept."
                + f" For each output to have its own, give the shape {(count, outputs)}."
                * bool(outputs)
            )

    def _ridge(self, columns: int, intercept: bool, outputs: int | None) -> Diagonal:
        self._require_shape(columns, outputs)
        factors, free = xp.ones(columns) if self.factors is None else self.factors, self.free
        if self.factors is not None:
            huge = _HUGE * stop_gradient(greatest(xp.where(factors < np.inf, factors, 0), 1))
            factors = xp.where(factors == np.inf, huge, factors)
        if self.groups:
            factors, free = factors[np.array(self.groups)], tuple(np.flatnonzero(np.isin(self.groups, free)).tolist())
        if self.by_output:
            return Diagonal(xp.pad(factors.T, ((0, 0), (0, int(intercept)))))
        return Diagonal(xp.pad(factors, (0, int(intercept))), free=free + (columns,) * intercept)


@final
class Ridge(Separable):
    """``strength · Σ fⱼ bⱼ² / 2``.

    Parameters
    ----------
    strength
        scikit-learn's ``alpha`` for ``Ridge``, and ``1 / C`` for ``LogisticRegression``.
    factors
        One ``fⱼ ≥ 0`` per column, all 1 by default. A factor of 0 leaves its column free, and one of infinity leaves it
        out, at any strength. A dict or a pandas series is matched to a data frame's columns by name. With K outputs it
        may be (columns, K), which gives each its own.
    groups
        A label per column. ``factors`` then has one entry per distinct label, in sorted order or by name.
    """

    def __init__(
        self, strength: Numbers = 1.0, factors: PerColumnLike | None = None, *, groups: PerColumnLike | None = None
    ) -> None:
        super().__init__(strength, factors, groups)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        return self._ridge(columns, intercept, outputs)


@final
class Lasso(Separable):
    """``strength · Σ fⱼ |bⱼ|``.

    Parameters
    ----------
    strength
        The number of rows times scikit-learn's ``alpha``.
    factors, groups
        As for `Ridge`.
    """

    kink = "l1"
    selects = True

    def __init__(
        self, strength: Numbers = 1.0, factors: PerColumnLike | None = None, *, groups: PerColumnLike | None = None
    ) -> None:
        super().__init__(strength, factors, groups)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> L1:
        factors = self._ridge(columns, intercept, outputs).l2
        return L1(Diagonal(xp.zeros_like(factors)), factors, has_ridge=False)


@final
class ElasticNet(Separable):
    """``strength · Σ fⱼ (l1_ratio · |bⱼ| + (1 − l1_ratio) · bⱼ² / 2)``.

    Parameters
    ----------
    strength
        The number of rows times scikit-learn's ``alpha``.
    l1_ratio
        From 0, which is ridge, to 1, which is the lasso.
    factors, groups
        As for `Ridge`.
    """

    l1_ratio: Array = hyperparameter(UNIT_INTERVAL, kw_only=True)
    kink = "l1"

    def __init__(
        self,
        strength: Numbers = 1.0,
        l1_ratio: Any = 0.5,
        factors: PerColumnLike | None = None,
        *,
        groups: PerColumnLike | None = None,
    ) -> None:
        super().__init__(strength, factors, groups)
        self.l1_ratio = l1_ratio

    @property
    def selects(self) -> bool:
        return bool(np.all(np.asarray(self.l1_ratio) == 1))

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        whole = self._ridge(columns, intercept, outputs)
        ridge = Diagonal((1 - self.l1_ratio) * whole.l2, free=whole.free)
        return L1(ridge, self.l1_ratio * whole.l2, has_ridge=True)


@final
class MinL1(Separable):
    """Among the least-squares solutions, that of least ``Σ |bⱼ|``: basis pursuit. It has no strength to tune."""

    has_strength = False
    kink = "limit"
    selects = True

    def __init__(self) -> None:
        super().__init__(0.0, None)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        return LeastL1(Lasso().form(columns, intercept))


def _per_group(kind: str, factors: Any, groups: Any) -> Any:
    """One factor per group, in the sorted order of the groups' labels. Named factors are matched to those."""
    labels = tuple(np.unique(values_in(groups)).tolist())
    if factors is None:
        return np.ones(len(labels))
    for names in _names_of(factors):
        if (order := positions(names._replace(setting=f"{kind}'s factors"), labels, "the groups")) is not None:
            return [values_in(factors)[at] for at in order]
    return values_in(factors)


def _names_of(factors: Any) -> tuple[Names, ...]:
    """The column labels of ``factors``. A data frame has them as its index, and a column per output."""
    if columns_of(factors) is None:
        return names_in(factors=factors)
    return () if (rows := index_of(factors)) is None else (Names("factors", tuple(rows), True),)


def _zeros_of(factors: Any) -> tuple[int, ...]:
    """The columns or groups whose factor is 0. They determine array shapes, so traced factors are assumed nonzero.

    Factors by output do not use the result.
    """
    if factors is None or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(factors)):
        return ()
    return tuple(np.flatnonzero((np.atleast_2d(factors) == 0).any(axis=0)).tolist())

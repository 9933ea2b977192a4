"""Penalties that are a sum over the coefficients."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._domain import NONNEGATIVE, UNIT_INTERVAL, hyperparameter
from ._base import Diagonal, Form, Penalty, Sparse


class Ridge(Penalty):
    """``strength · Σ fⱼ bⱼ² / 2``.

    Parameters
    ----------
    strength
        scikit-learn's ``alpha`` for ``Ridge``, and ``1 / C`` for ``LogisticRegression``.
    factors
        One ``fⱼ ≥ 0`` per column, all 1 by default. A factor of 0 leaves its column free.
    """

    factors: Array | None = hyperparameter(NONNEGATIVE, per_column=True)
    free: tuple[int, ...] = eqx.field(static=True, repr=False, kw_only=True)

    def __init__(self, strength: Any = 1.0, factors: Any = None) -> None:
        self.strength, self.factors, self.free = strength, factors, _zeros_of(factors)

    def form(self, columns: int, intercept: bool) -> Form:
        return _diagonal(self, columns, intercept)


class Lasso(Penalty):
    """``strength · Σ fⱼ |bⱼ|``.

    Parameters
    ----------
    strength
        The number of rows times scikit-learn's ``alpha``.
    factors
        One ``fⱼ ≥ 0`` per column, all 1 by default. A factor of 0 leaves its column free.
    """

    factors: Array | None = hyperparameter(NONNEGATIVE, per_column=True)
    free: tuple[int, ...] = eqx.field(static=True, repr=False, kw_only=True)

    def __init__(self, strength: Any = 1.0, factors: Any = None) -> None:
        self.strength, self.factors, self.free = strength, factors, _zeros_of(factors)

    def form(self, columns: int, intercept: bool) -> Form:
        factors = _diagonal(self, columns, intercept).l2
        return Sparse(factors, Diagonal(jnp.zeros_like(factors)), has_ridge=False)


class ElasticNet(Penalty):
    """``strength · Σ fⱼ (l1_ratio · |bⱼ| + (1 − l1_ratio) · bⱼ² / 2)``.

    Parameters
    ----------
    strength
        The number of rows times scikit-learn's ``alpha``.
    l1_ratio
        From 0, which is ridge, to 1, which is the lasso.
    factors
        One ``fⱼ ≥ 0`` per column, all 1 by default. A factor of 0 leaves its column free.
    """

    l1_ratio: Array = hyperparameter(UNIT_INTERVAL)
    factors: Array | None = hyperparameter(NONNEGATIVE, per_column=True)
    free: tuple[int, ...] = eqx.field(static=True, repr=False, kw_only=True)

    def __init__(self, strength: Any = 1.0, l1_ratio: Any = 0.5, factors: Any = None) -> None:
        self.strength, self.l1_ratio, self.factors, self.free = strength, l1_ratio, factors, _zeros_of(factors)

    def form(self, columns: int, intercept: bool) -> Form:
        whole = _diagonal(self, columns, intercept)
        ridge = Diagonal((1 - self.l1_ratio) * whole.l2, free=whole.free)
        return Sparse(self.l1_ratio * whole.l2, ridge, has_ridge=True)


def _zeros_of(factors: Any) -> tuple[int, ...]:
    """The free columns. They fix shapes on wide data, so traced factors declare none."""
    if factors is None or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(factors)):
        return ()
    return tuple(np.flatnonzero(np.asarray(factors) == 0).tolist())


def _diagonal(penalty: Ridge | Lasso | ElasticNet, columns: int, intercept: bool) -> Diagonal:
    factors = jnp.ones(columns) if penalty.factors is None else penalty.factors
    if factors.shape != (columns,):
        raise ValueError(
            f"{type(penalty).__name__}'s factors have shape {factors.shape}, but X has {columns} columns. "
            "Give one factor per column, and none for the intercept."
        )
    return Diagonal(jnp.pad(factors, (0, int(intercept))), free=penalty.free + (columns,) * intercept)

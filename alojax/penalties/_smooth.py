"""Penalties from a matrix or a function that the user supplies."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, xp
from .._backend.snapshot import snapshot
from .._data.domain import SEMIDEFINITE, hyperparameter
from .._data.frames import index_of
from .._data.names import PerColumn, names_in
from .._data.stored import replaced
from .._data.types import JaxFunction
from .._model.final import final
from .._model.function import as_optional_pytree, as_pytree, call_for_scalar, traced_call
from ._base import Penalty
from ._forms import Dense, Form, General, structured
from ._terms import Supplied


@final
class Quadratic(Penalty, PerColumn):
    """``strength · bᵀMb / 2``, for splines and graphs.

    Parameters
    ----------
    matrix
        ``M``: positive semidefinite, with one row and one column per column of X. Only its symmetric part counts.
    """

    matrix: Array = hyperparameter(SEMIDEFINITE, axes=(2,), structural=True)

    def __init__(self, strength: Any = 1.0, matrix: Any = None) -> None:
        if matrix is None:
            raise ValueError("Quadratic got no matrix. Write Quadratic(strength, matrix).")
        self.names = names_in(matrix=matrix)
        if (rows := index_of(matrix)) is not None and set(rows) == set(matrix.columns) and rows.is_unique:
            matrix = matrix.loc[matrix.columns]
        self.strength, self.matrix = strength, matrix

    def reordered(self, setting: str, order: np.ndarray) -> dict[str, object]:
        square = self.matrix.shape[-2:] == (len(order),) * 2
        return {"matrix": self.matrix[..., order[:, None], order]} if square else {}

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if self.matrix.shape != (columns, columns):
            raise ValueError(
                f"Quadratic's matrix has shape {self.matrix.shape}, but X has {columns} columns. Give a "
                f"{columns}×{columns} matrix; to penalize the squares of T @ coef, give T.T @ T."
            )
        return Dense(xp.pad((self.matrix + self.matrix.T) / 2, (0, int(intercept))))

    def check(self) -> None:
        if isinstance(self.matrix, jax.core.Tracer) or self.matrix.ndim != 2 or len(set(self.matrix.shape)) != 1:
            return
        matrix = np.asarray(self.matrix, dtype=np.float64)
        # The margin lets through a matrix that was semidefinite before it was rounded to float32.
        margin = 1e-6 * np.linalg.norm(matrix, np.inf) or 1.0
        try:
            np.linalg.cholesky((matrix + matrix.T) / 2 + margin * np.eye(len(matrix)))
        except np.linalg.LinAlgError:
            raise ValueError(
                "Quadratic's matrix has a negative eigenvalue, and must be positive semidefinite. "
                "Give, for example, T.T @ T or a graph's Laplacian."
            ) from None


@final
class Custom(Penalty):
    """``strength · fn(coef)``. `Model` wraps a plain function in this, with strength 1.

    Parameters
    ----------
    fn
        A JAX function of the coefficients, or an Equinox module that is called so. Without a ``prox`` it must be twice
        differentiable.
    prox
        For a convex ``fn`` with kinks: ``prox(v, t)`` is the ``b`` that minimizes ``t · fn(b) + ‖b − v‖² / 2``. JAX
        must be able to differentiate it. For a constraint, give the projection, and an ``fn`` that returns 0.
    """

    fn: JaxFunction = eqx.field(converter=as_pytree, kw_only=True)
    prox: JaxFunction | None = eqx.field(converter=as_optional_pytree, default=None, kw_only=True)

    def __init__(self, strength: Any = 1.0, fn: Any = None, *, prox: Any = None) -> None:
        if fn is None:
            raise ValueError("Custom got no function. Write Custom(strength, fn).")
        self.strength, self.fn, self.prox = strength, fn, prox

    @property
    def kink(self) -> str | None:
        return None if self.prox is None else "supplied"

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if self.prox is None:
            return General(self.fn, columns)
        shape = (columns,) if outputs is None else (columns, outputs)
        return structured(Supplied(self.fn, self.prox, shape), columns, intercept)

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        prox = self.prox and snapshot(self.prox, _prox, shape, (), order=1)
        return replaced(self, fn=snapshot(self.fn, _value, shape, order=0 if prox else 2), prox=prox)


def _value(fn: JaxFunction, coef: Array) -> Array:
    return call_for_scalar(fn, "penalty", "Sum it over the coefficients.", coef)


def _prox(prox: Callable[..., Array], v: Array, t: Array) -> Array:
    found = traced_call(prox, "penalty's prox", "It takes the array v and the scalar t.", v, t)
    if getattr(found, "shape", None) != v.shape:
        raise ValueError(f"The penalty's prox must return an array with the shape of v, {v.shape}.")
    return found.astype(v.dtype)

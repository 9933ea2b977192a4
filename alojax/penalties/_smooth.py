"""Penalties from a matrix or a function that the user supplies."""

import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._backend.arrays import Array, put, xp
from .._backend.snapshot import snapshot
from .._data.domain import NONNEGATIVE, SEMIDEFINITE, hyperparameter
from .._data.frames import index_of
from .._data.names import Columns, Names, PerColumn, names_in
from .._data.stored import final, replaced
from .._data.types import JaxFunction
from .._model.function import as_optional_pytree, as_pytree, call_for_scalar, traced_call
from ._base import Penalty
from ._forms import Dense, Form, General, structured
from ._terms import SuppliedTerm, Term
from ._weakly_convex import Convexified, WeaklyConvex


@final
class Quadratic(Penalty, PerColumn):
    """``strength · bᵀMb / 2``, for splines and graphs.

    Parameters
    ----------
    matrix
        ``M``: positive semidefinite, with one row and one column per column of X. Only its symmetric part counts.
    columns
        The columns that ``M`` is for, in its order, if not all: their positions, a mask, or a data frame's labels.
        Whole numbers are always positions. A sum of such penalties makes an additive model.
    """

    matrix: Array = hyperparameter(SEMIDEFINITE, axes=(2,), structural=True)
    columns: tuple[int, ...] | None = eqx.field(static=True, default=None, repr=False, kw_only=True)

    def __init__(self, strength: Any = 1.0, matrix: Any = None, columns: Iterable[Hashable] | None = None) -> None:
        if matrix is None:
            raise ValueError("Quadratic got no matrix. Write Quadratic(strength, matrix).")
        self.names, self.columns = names_in(matrix=matrix), None
        if (rows := index_of(matrix)) is not None and set(rows) == set(matrix.columns) and rows.is_unique:
            matrix = matrix.loc[matrix.columns]
        if columns is not None:
            chosen = _as_selection(columns)
            if all(isinstance(each, int) for each in chosen):
                self.names, self.columns = _marked_labels(columns), chosen
            else:
                if self.names and rows is not None and set(chosen) == set(rows) == set(self.names[0].labels):
                    matrix = matrix.loc[list(chosen), list(chosen)]
                self.names = (Names("columns", chosen, False),)
        self.strength, self.matrix = strength, matrix

    def following(self, columns: Columns | None) -> Self:
        if not self.names or self.names[0].setting != "columns":
            return super().following(columns)
        if columns is None and self.columns is not None:
            return self
        if missing := [label for label in self.names[0].labels if (columns or ()).count(label) != 1]:
            raise ValueError(
                f"Quadratic's columns include {missing[0]!r}, which is not the label of exactly one column of X. Give "
                "X as a data frame that has it, or give positions."
            )
        return replaced(self, columns=tuple((columns or ()).index(label) for label in self.names[0].labels))

    @property
    def block(self) -> tuple[slice | np.ndarray, ...]:
        """The index of the matrix's block within the matrix over all coefficients."""
        return (slice(len(self.matrix)),) * 2 if self.columns is None else np.ix_(self.columns, self.columns)

    def reordered(self, setting: str, order: np.ndarray) -> dict[str, object]:
        square = self.matrix.shape[-2:] == (len(order),) * 2
        return {"matrix": self.matrix[..., order[:, None], order]} if square else {}

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        count, owner = (columns, "X has") if self.columns is None else (len(self.columns), "it is for")
        if self.matrix.shape != (count, count):
            raise ValueError(
                f"Quadratic's matrix has shape {self.matrix.shape}, but {owner} {count} columns. Give a "
                f"{count}×{count} matrix; to penalize the squares of T @ coef, give T.T @ T."
            )
        if self.columns is not None and max(self.columns) >= columns:
            raise ValueError(f"Quadratic is for column {max(self.columns)}, but X has only {columns}. Count from 0.")
        return Dense(put(xp.zeros((columns + intercept,) * 2), self.block, (self.matrix + self.matrix.T) / 2))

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
        For an ``fn`` with kinks: ``prox(v, t)`` is the ``b`` that minimizes ``t · fn(b) + ‖b − v‖² / 2``. JAX
        must be able to differentiate it. For a constraint, give the projection, and an ``fn`` that returns 0.
    concavity
        If such an ``fn`` is not convex, a number c for which ``fn(b) + c·‖b‖²/2`` is. The prox is then called only with
        ``t < 1/c``, and the fit is the local minimum that the path from the null model reaches.
    """

    fn: JaxFunction = eqx.field(converter=as_pytree, kw_only=True)
    prox: JaxFunction | None = eqx.field(converter=as_optional_pytree, default=None, kw_only=True)
    concavity: Array | None = hyperparameter(NONNEGATIVE, structural=True, default=None, kw_only=True)

    def __init__(self, strength: Any = 1.0, fn: Any = None, *, prox: Any = None, concavity: Any = None) -> None:
        if fn is None:
            raise ValueError("Custom got no function. Write Custom(strength, fn).")
        if concavity is not None and prox is None:
            raise ValueError("Custom got a concavity but no prox. Give the prox too or, if fn is smooth, neither.")
        self.strength, self.fn, self.prox = strength, fn, prox
        self.concavity = None if isinstance(concavity, numbers.Real) and concavity == 0 else concavity

    @property
    def convex(self) -> bool:
        return self.concavity is None

    @property
    def kink(self) -> str | None:
        return None if self.prox is None else "supplied"

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        if self.prox is None:
            return General(self.fn, columns)
        convex = structured(self.term((columns,) if outputs is None else (columns, outputs)), columns, intercept)
        if self.concavity is None:
            return convex
        curvature = xp.pad(xp.full(columns, self.concavity), (0, int(intercept)))
        return WeaklyConvex(convex, curvature, xp.zeros(()), xp.full((), np.inf), columns, dilates=False)

    def term(self, shape: tuple[int, ...]) -> Term:
        """The function with its prox, made convex, for coefficients of this shape."""
        assert self.prox is not None
        supplied = SuppliedTerm(self.fn, self.prox, shape)
        return supplied if self.concavity is None else Convexified(supplied, self.concavity)

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        prox = self.prox and snapshot(self.prox, _prox, shape, (), order=1)
        return replaced(self, fn=snapshot(self.fn, _value, shape, order=0 if prox else 2), prox=prox)


def _as_selection(columns: Iterable[Hashable]) -> tuple[Any, ...]:
    """The argument ``columns`` as a tuple of distinct positions or labels."""
    listed = columns if isinstance(columns, Iterable) and not isinstance(columns, str) else ()
    chosen = tuple(each.item() if getattr(each, "shape", None) == () else each for each in listed)  # type: ignore[attr-defined]
    if chosen and all(isinstance(each, bool) for each in chosen):
        chosen = tuple(position for position, is_chosen in enumerate(chosen) if is_chosen)
    is_valid = [isinstance(each, Hashable) and not (isinstance(each, int) and each < 0) for each in chosen]
    if not chosen or not all(is_valid) or len(set(chosen)) < len(chosen):
        raise ValueError(
            f"Quadratic's columns are {columns!r}, and must list distinct positions from 0, as range(5, 15) does, or "
            "distinct labels, or be a mask."
        )
    return chosen


def _marked_labels(mask: Any) -> tuple[Names, ...]:
    """The labels at which a boolean series is true, if its index does not hold integers."""
    labels = index_of(mask)
    if labels is None or mask.dtype.kind != "b" or labels.dtype.kind in "iu":
        return ()
    return (Names("columns", tuple(labels[np.asarray(mask, bool)]), False),)


def _value(fn: JaxFunction, coef: Array) -> Array:
    return call_for_scalar(fn, "penalty", "Sum it over the coefficients.", coef)


def _prox(prox: Callable[..., Array], v: Array, t: Array) -> Array:
    found = traced_call(prox, "penalty's prox", "It takes the array v and the scalar t.", v, t)
    if getattr(found, "shape", None) != v.shape:
        raise ValueError(f"The penalty's prox must return an array with the shape of v, {v.shape}.")
    return found.astype(v.dtype)

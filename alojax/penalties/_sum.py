"""Sums of penalties."""

import functools
import itertools
import operator
from typing import Any, Self

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, Boolean, xp
from .._data.stored import replaced
from .._data.types import JaxFunction
from ._base import Penalty
from ._forms import L1, Added, Dense, Diagonal, Form, Structured, as_structured
from ._separable import Separable
from ._smooth import Custom
from ._terms import Chain, L1Norm
from ._weakly_convex import WeaklyConvex

_SOLVABLE = [{"l1"}, {"l1", "groups"}, {"l1", "bounds"}, {"l1", "matrix"}, {"matrix"}]
"""The pairs of non-smooth terms whose sum still has a prox, or is one generalized lasso."""


class Sum(Penalty):
    """``strength`` times the sum of the ``parts``, each at its own strength."""

    parts: tuple[Penalty, ...] = eqx.field(kw_only=True)

    @property
    def summands(self) -> tuple[Penalty, ...]:
        return self.parts

    @property
    def selects(self) -> bool:
        return any(part.selects for part in self.parts)

    def form(self, columns: int, intercept: bool, outputs: int | None = None) -> Form:
        weights = [part.strength for part in self.parts]
        forms = [part.form(columns, intercept, outputs) for part in self.parts]
        parts = [form.rest if isinstance(form, WeaklyConvex) else form for form in forms]
        convex = _convex(weights, parts, columns, intercept, outputs)
        for weight, form in zip(weights, forms, strict=True):
            if isinstance(form, WeaklyConvex):
                return form.added_to_smooth(weight, convex)
        return convex

    def left_out(self) -> Boolean:
        return functools.reduce(operator.or_, [part.left_out() for part in self.parts])

    def with_finite_factors(self) -> Self:
        """Factors stay infinite if a part could move such a coefficient from 0, as one that couples columns can."""
        if not all(isinstance(part, Separable) or part.kink in ("groups", "sorted", "bounds") for part in self.parts):
            return self
        return replaced(self, parts=tuple(part.with_finite_factors() for part in self.parts))

    def for_scaled_columns(self, scale: Array) -> Self:
        return replaced(self, parts=tuple(part.for_scaled_columns(scale) for part in self.parts))

    def snapshot(self, shape: tuple[int, ...]) -> Self:
        return replaced(self, parts=tuple(part.snapshot(shape) for part in self.parts))


def add(left: Penalty, right: Penalty | JaxFunction) -> Sum:
    """The sum of two penalties. Raises, naming two parts, if it has no known prox."""
    if not isinstance(right, Penalty) and not callable(right):
        raise ValueError(f"Got {right!r} to add to a penalty, and expected another penalty or a function.")
    parts = _parts_of(left) + _parts_of(right if isinstance(right, Penalty) else Custom(1.0, right))
    for a, b in itertools.combinations(parts, 2):
        kinks = {a.kink, b.kink}
        if "limit" in kinks or (None not in kinks and kinks not in _SOLVABLE):
            raise ValueError(
                f"{type(a).__name__} cannot be added to {type(b).__name__}, since their sum has no known prox. Add "
                "smooth penalties to one of them, or give the sum and its prox to Custom."
            )
    return Sum(np.ones(()), parts=parts)


Penalty.add = add


def _parts_of(penalty: Penalty) -> tuple[Penalty, ...]:
    if not isinstance(penalty, Sum):
        return (penalty,)
    return tuple(eqx.tree_at(lambda x: x.strength, part, part.strength * penalty.strength) for part in penalty.parts)


def _convex(weights: list[Array], forms: list[Form], columns: int, intercept: bool, outputs: int | None) -> Form:
    """The form of ``Σ weights·forms``: separable if all are, and otherwise a smooth part plus one term with a prox."""
    if all(isinstance(form, Diagonal | L1) for form in forms):
        return _separable(weights, forms)
    forms = [as_structured(form, columns) for form in forms]
    rest = _smooth(
        weights, [form.rest if isinstance(form, Structured) else form for form in forms], columns + intercept
    )
    kinked = [(weight, form) for weight, form in zip(weights, forms, strict=True) if isinstance(form, Structured)]
    if not kinked:
        return rest
    if all(form.matrix is None for _, form in kinked):
        kinked.sort(key=lambda pair: not isinstance(pair[1].term, L1Norm))
        return Structured(
            rest, Chain(*zip(*((weight, form.term) for weight, form in kinked), strict=True)), None, columns
        )
    matrix = xp.concatenate([xp.eye(columns) if form.matrix is None else form.matrix for _, form in kinked])
    bounds = [weight * form.term.weights for weight, form in kinked if isinstance(form.term, L1Norm)]
    if any(each.ndim == 2 for each in bounds):
        bounds = [each.reshape(len(each), -1) * xp.ones(outputs) for each in bounds]
    return Structured(rest, L1Norm(xp.concatenate(bounds)), matrix, columns)


def _separable(weights: list[Array], forms: list[Any]) -> Form:
    ridges = [(w, f if isinstance(f, Diagonal) else f.rest) for w, f in zip(weights, forms, strict=True)]
    free = tuple(sorted({column for _, ridge in ridges for column in ridge.free}))
    ridge = Diagonal(_added([weight * each.l2 for weight, each in ridges]), free=free)
    l1 = [weight * form.l1 for weight, form in zip(weights, forms, strict=True) if isinstance(form, L1)]
    has_ridge = any(isinstance(form, Diagonal) or form.has_ridge for form in forms)
    return L1(ridge, _added(l1), has_ridge) if l1 else ridge


def _added(diagonals: list[Array]) -> Array:
    return xp.stack(xp.broadcast_arrays(*diagonals)).sum(axis=0)


def _smooth(weights: list[Array], forms: list[Form], size: int) -> Form:
    if all(isinstance(form, Diagonal) for form in forms):
        return _separable(weights, forms)
    by_output = any(isinstance(form, Diagonal) and form.l2.ndim == 2 for form in forms)
    if all(form.quadratic for form in forms) and not by_output:
        return Dense(xp.tensordot(xp.stack(weights), xp.stack([form.hessian(xp.zeros(size)) for form in forms]), 1))
    return Added(tuple(weights), tuple(forms))

"""Convex functions that are known by their prox. They take coefficients of shape (columns,) or (columns, outputs).

ALO reads a solution's structure off the derivative of the prox, so each is written to be differentiated.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._function import call_for_scalar, traced_call
from .._sets import by_row, row_sums


class Term(eqx.Module):
    """A convex function of an array."""

    sparse: ClassVar[bool] = False
    """Whether it sets whole columns to 0, and has a `restricted` form."""
    supplied: ClassVar[bool] = False
    """Whether the user wrote it, so that its derivative has to be checked."""

    @abc.abstractmethod
    def value(self, b: Array) -> Array: ...

    @abc.abstractmethod
    def prox(self, v: Array, t: Array) -> Array:
        """The ``b`` that minimizes ``t · value(b) + ‖b − v‖² / 2``, with its zeros and ties exact."""

    def excess(self, v: Array, t: Array) -> Array:
        """``v − prox(v, t)``, which for a tiny ``t`` is best computed without subtracting."""
        return v - self.prox(v, t)

    def restricted(self, index: Array) -> "Term":
        """The function of some columns, with the others at 0."""
        raise NotImplementedError


class Magnitudes(Term):
    """``Σ weights·|b|``."""

    weights: Array
    sparse: ClassVar[bool] = True

    def value(self, b: Array) -> Array:
        return self.weights @ row_sums(abs(b))

    def prox(self, v: Array, t: Array) -> Array:
        return v - self.excess(v, t)

    def excess(self, v: Array, t: Array) -> Array:
        bound = t * by_row(self.weights, v)
        return jnp.where(abs(v) < bound, v, jnp.sign(v) * bound)

    def restricted(self, index: Array) -> Term:
        return Magnitudes(self.weights[index])


class Lengths(Term):
    """``Σ weights·‖b_g‖`` over the groups of columns that ``labels`` numbers."""

    weights: Array
    labels: Array
    sparse: ClassVar[bool] = True

    def _lengths(self, b: Array) -> Array:
        squares = jax.ops.segment_sum(row_sums(b**2), self.labels, len(self.weights))
        # The square root has no derivative at an all-zero group.
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))

    def value(self, b: Array) -> Array:
        return self.weights @ self._lengths(b)

    def prox(self, v: Array, t: Array) -> Array:
        return v - self.excess(v, t)

    def excess(self, v: Array, t: Array) -> Array:
        lengths, bounds = self._lengths(v), t * self.weights
        shares = jnp.where(lengths < bounds, 1, bounds / jnp.where(lengths > 0, lengths, 1))
        return v * by_row(shares[self.labels], v)

    def restricted(self, index: Array) -> Term:
        return Lengths(self.weights, self.labels[index])


class Sorted(Term):
    """``Σ sequence·|b|`` with the magnitudes in descending order. ``sequence`` may be longer than ``b``."""

    sequence: Array
    sparse: ClassVar[bool] = True

    def value(self, b: Array) -> Array:
        return self.sequence[: b.size] @ -jnp.sort(-abs(b).ravel())

    def _pooled(self, v: Array, t: Array) -> tuple[Array, Array]:
        """For each entry, the mean magnitude of its cluster and the mean of what is taken off that."""
        sizes, cuts = jnp.where(v < 0, -v, v).ravel(), t * self.sequence[: v.size]
        order = jnp.argsort(-lax.stop_gradient(sizes))
        clusters = _clusters(lax.stop_gradient(sizes[order] - cuts))
        size, cut = (jnp.zeros_like(sizes).at[order].set(_means(each, clusters)) for each in (sizes[order], cuts))
        return size.reshape(v.shape), cut.reshape(v.shape)

    def prox(self, v: Array, t: Array) -> Array:
        size, cut = self._pooled(v, t)
        return jnp.where(size < cut, 0, jnp.where(v < 0, -1, 1) * (size - cut))

    def excess(self, v: Array, t: Array) -> Array:
        (size, cut), signs = self._pooled(v, t), jnp.where(v < 0, -1, 1)
        return jnp.where(size < cut, v, (v - signs * size) + signs * cut)

    def restricted(self, index: Array) -> Term:
        return self


class Largest(Term):
    """``max |b|``."""

    def _sorted(self, b: Array) -> Sorted:
        return Sorted(jnp.zeros(b.size).at[0].set(1))

    def value(self, b: Array) -> Array:
        return abs(b).max()

    def prox(self, v: Array, t: Array) -> Array:
        return self._sorted(v).prox(v, t)

    def excess(self, v: Array, t: Array) -> Array:
        return self._sorted(v).excess(v, t)


def _means(values: Array, clusters: Array) -> Array:
    totals = jax.ops.segment_sum(jnp.stack([values, jnp.ones_like(values)], axis=1), clusters, len(values), True)
    return totals[clusters, 0] / totals[clusters, 1]


def _clusters(values: Array) -> Array:
    """Pool adjacent violators of a descending order, all at once in each round. Ties alone are not pooled."""

    def pool(state: tuple[Array, Array]) -> tuple[Array, Array]:
        means = _means(values, jnp.cumsum(state[0]))
        # Below 0 the order does not matter, since all are cut to 0.
        rising = state[0] & jnp.append(False, (means[1:] > means[:-1]) & (means[1:] > 0))
        return state[0] & ~rising, rising.any()

    starts, _ = lax.while_loop(lambda state: state[1], pool, (jnp.arange(len(values)) > 0, jnp.array(True)))
    return jnp.cumsum(starts)


class SingularValues(Term):
    """Their sum, for ``b`` as a matrix of this shape."""

    shape: tuple[int, int] = eqx.field(static=True)

    def _tall(self, b: Array) -> Array:
        return b.reshape(self.shape) if self.shape[0] >= self.shape[1] else b.reshape(self.shape).T

    def _like(self, matrix: Array, b: Array) -> Array:
        return (matrix if self.shape[0] >= self.shape[1] else matrix.T).reshape(b.shape)

    def value(self, b: Array) -> Array:
        return jnp.linalg.svd(self._tall(b), compute_uv=False).sum()

    def prox(self, v: Array, t: Array) -> Array:
        left, values, right = jnp.linalg.svd(self._tall(v), full_matrices=False)
        return self._like((left * jnp.maximum(values - t, 0)) @ right, v)

    def excess(self, v: Array, t: Array) -> Array:
        return self._like(_capped(self._tall(v), t), v)


@jax.custom_jvp
def _capped(matrix: Array, t: Array) -> Array:
    """A tall matrix with its singular values cut down to ``t``."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return (left * jnp.minimum(values, t)) @ right


@_capped.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # By divided differences. The derivative of the SVD itself is NaN, or finite and wrong, at repeated values.
    (matrix, t), (change, rise) = primals, tangents
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    below = values < t
    cut, both, mixed = jnp.where(below, values, t), below & below[:, None], below ^ below[:, None]

    def ratio(above: Array, under: Array, usable: Array) -> Array:
        return jnp.where(usable, above / jnp.where(usable, under, 1), 0)

    even = both + ratio(cut - cut[:, None], values - values[:, None], mixed)
    odd = both + ratio(cut + cut[:, None], values + values[:, None], ~both & (t > 0))
    with jax.default_matmul_precision("highest"):
        turned = change @ right.T
        inner = left.T @ turned
        within = (even * (inner + inner.T) + odd * (inner - inner.T)) / 2 + jnp.diag(~below * rise)
        outside = (turned - left @ inner) * (below + ratio(cut, values, ~below & (t > 0)))
        return (left * cut) @ right, (left @ within + outside) @ right


class Bounds(Term):
    """0 between the bounds, and infinite beyond."""

    lower: Array
    upper: Array

    def value(self, b: Array) -> Array:
        return jnp.zeros(())

    def prox(self, v: Array, t: Array) -> Array:
        lower, upper = by_row(self.lower, v), by_row(self.upper, v)
        return jnp.where(v <= lower, lower, jnp.where(v >= upper, upper, v))


class Supplied(Term):
    """The user's function and prox."""

    fn: Callable[..., Any]
    proximal: Callable[..., Any]
    supplied: ClassVar[bool] = True

    def value(self, b: Array) -> Array:
        return call_for_scalar(self.fn, "penalty", "Sum it over the coefficients.", b)

    def prox(self, v: Array, t: Array) -> Array:
        found = traced_call(self.proximal, "penalty's prox", "It takes the array v and the scalar t.", v, t)
        if getattr(found, "shape", None) != v.shape:
            raise ValueError(f"The penalty's prox must return an array with the shape of v, {v.shape}.")
        return found.astype(v.dtype)


class Chain(Term):
    """A weighted sum whose prox is that of each term in turn, as when a lasso comes before groups or bounds."""

    weights: tuple[Array, ...]
    terms: tuple[Term, ...]

    @property
    def supplied(self) -> bool:  # type: ignore[override]
        return any(term.supplied for term in self.terms)

    @property
    def sparse(self) -> bool:  # type: ignore[override]
        return all(term.sparse for term in self.terms)

    def value(self, b: Array) -> Array:
        return jnp.stack(self.weights) @ jnp.stack([term.value(b) for term in self.terms])

    def prox(self, v: Array, t: Array) -> Array:
        for weight, term in zip(self.weights, self.terms, strict=True):
            v = term.prox(v, t * weight)
        return v

    def excess(self, v: Array, t: Array) -> Array:
        total = jnp.zeros_like(v)
        for weight, term in zip(self.weights, self.terms, strict=True):
            total += term.excess(v - total, t * weight)
        return total

    def restricted(self, index: Array) -> Term:
        return Chain(self.weights, tuple(term.restricted(index) for term in self.terms))

"""Convex functions that solvers use through their prox. Their arguments have the shape (terms, outputs).

ALO gets a solution's structure, such as its zeros and ties, from the Jacobian of the prox, which is in closed form.
"""

import abc
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._backend.arrays import Array, Numeric, put, ratio, segment_sum, square_root, stop_gradient, xp
from .._backend.control import while_loop
from .._backend.derivatives import with_derivative
from .._backend.lapack import svd
from .._backend.rows import over_rows
from .._backend.tree import Tree, static
from .._data.types import JaxFunction


class Term(Tree, abc.ABC):
    """A convex function of an array."""

    @property
    def sparse(self) -> bool:
        """Whether it sets whole columns to 0, and implements `restricted`."""
        return False

    @property
    def supplied(self) -> bool:
        """Whether the user wrote it, so that its derivative has to be checked."""
        return False

    @abc.abstractmethod
    def value(self, b: Array) -> Array: ...

    def prox(self, v: Array, t: Array) -> Array:
        """The ``b`` that minimizes ``t · value(b) + ‖b − v‖² / 2``, with its zeros and ties exact."""
        return v - self.excess(v, t)

    def excess(self, v: Array, t: Array) -> Array:
        """``v − prox(v, t)``, which for a tiny ``t`` is best computed without subtracting. Define this or `prox`."""
        return v - self.prox(v, t)

    @abc.abstractmethod
    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        """The derivative of `excess` in ``v``, in directions that may have a leading axis."""

    def restricted(self, index: Array) -> "Term":
        """The function of some columns, with the others at 0."""
        raise NotImplementedError

    def separable(self, shape: tuple[int, ...]) -> Array | None:
        """A mask of the arguments in which it is separable and piecewise linear, or None if there can be none."""
        return None


class L1Norm(Term):
    """``Σ weights·|b|``, with a weight for each term, or for each term and output."""

    weights: Array
    sparse = True

    @property
    def by_output(self) -> Array:
        return self.weights if self.weights.ndim == 2 else self.weights[:, None]

    def value(self, b: Array) -> Array:
        return xp.sum(self.by_output * xp.abs(b))

    def excess(self, v: Array, t: Array) -> Array:
        bound = t * self.by_output
        return xp.where(xp.abs(v) < bound, v, xp.sign(v) * bound)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        return directions * (xp.abs(v) < t * self.by_output)

    def restricted(self, index: Array) -> Term:
        return L1Norm(self.weights[index])

    def separable(self, shape: tuple[int, ...]) -> Array | None:
        return xp.ones(shape, bool)


class GroupNorms(Term):
    """``Σ weights·‖b_g‖`` over the groups of columns that ``labels`` numbers."""

    weights: Array
    labels: Array
    sparse = True

    def value(self, b: Array) -> Array:
        return self.weights @ self._lengths(b)

    def excess(self, v: Array, t: Array) -> Array:
        return v * self._shares(self._lengths(v), t)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        # For a nonzero group the excess has constant norm, so it changes only orthogonally to v.
        lengths = self._lengths(v)
        unit = v * ratio(lengths >= t * self.weights, lengths)[self.labels, None]
        along = segment_sum(xp.sum(directions * unit, axis=-1).T, self.labels, len(self.weights))[self.labels].T
        return self._shares(lengths, t) * (directions - along[..., None] * unit)

    def restricted(self, index: Array) -> Term:
        return GroupNorms(self.weights, self.labels[index])

    def separable(self, shape: tuple[int, ...]) -> Array | None:
        sizes = segment_sum(xp.full(shape[0], 1.0 * shape[1]), self.labels, len(self.weights))
        return (sizes == 1)[self.labels, None]

    def _lengths(self, b: Array) -> Array:
        return square_root(segment_sum(xp.sum(b**2, axis=1), self.labels, len(self.weights)))

    def _shares(self, lengths: Array, t: Array) -> Array:
        bounds = t * self.weights
        return xp.where(lengths < bounds, 1, bounds / xp.where(lengths > 0, lengths, 1))[self.labels, None]


class SortedL1(Term):
    """``Σ sequence·|b|`` with the magnitudes in descending order. ``sequence`` may be longer than ``b``."""

    sequence: Array
    sparse: bool = static(default=True)

    def value(self, b: Array) -> Array:
        return self.sequence[: b.size] @ -xp.sort(-xp.abs(b).ravel())

    def prox(self, v: Array, t: Array) -> Array:
        signs, size, cut, _ = self._pooled(v, t)
        return xp.where(size < cut, 0, signs * (size - cut))

    def excess(self, v: Array, t: Array) -> Array:
        signs, size, cut, _ = self._pooled(v, t)
        return xp.where(size < cut, v, (v - signs * size) + signs * cut)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        signs, size, cut, clusters = self._pooled(v, t)
        means = _means((signs * directions).reshape(-1, v.size).T, clusters).T.reshape(directions.shape)
        return directions - signs * ~(size < cut) * means

    def restricted(self, index: Array) -> Term:
        return self

    def _pooled(self, v: Array, t: Array) -> tuple[Array, Array, Array, Array]:
        """For each entry: its sign, its cluster's mean of ``|v|`` and of ``t·sequence``, and its cluster."""
        signs = xp.where(v < 0, -1.0, 1.0)
        sizes, cuts = (signs * v).ravel(), t * self.sequence[: v.size]
        order = xp.argsort(-stop_gradient(sizes), stable=True)
        rank = put(order, order, xp.arange(v.size))
        clusters = _clusters(stop_gradient(sizes[order] - cuts))[rank]
        size, cut = _means(xp.stack([sizes, cuts[rank]], axis=1), clusters).T.reshape(2, *v.shape)
        return signs, size, cut, clusters


def _means(values: Array, clusters: Array) -> Array:
    """For (entries, columns): the mean over each entry's cluster."""
    counts = segment_sum(xp.ones(len(values)), clusters, len(values))
    return segment_sum(values, clusters, len(values))[clusters] / counts[clusters, None]


def _clusters(values: Array) -> Array:
    """Cluster labels from isotonic regression by pooling adjacent violators, all of them at once in each round."""

    def pool(state: tuple[Array, Array]) -> tuple[Array, Array]:
        means = _means(values[:, None], xp.cumsum(state[0]))[:, 0]
        # Violations below 0 do not matter, since the prox clips those entries to 0.
        rising = state[0] & xp.append(False, (means[1:] > means[:-1]) & (means[1:] > 0))
        return state[0] & ~rising, rising.any()

    starts, _ = while_loop(lambda state: state[1], pool, (xp.arange(len(values)) > 0, xp.array(True)))
    return xp.cumsum(starts)


class SingularValues(Term):
    """The nuclear norm of ``b`` as a matrix of this shape."""

    shape: tuple[int, int] = static()

    def value(self, b: Array) -> Array:
        return svd(self._tall(b))[1].sum()

    def prox(self, v: Array, t: Array) -> Array:
        left, values, right = svd(self._tall(v))
        return self._like((left * xp.maximum(values - t, 0)) @ right, v)

    def excess(self, v: Array, t: Array) -> Array:
        return self._like(_capped(self._tall(v), t), v)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        return self._like(_change_of_capped(None, (self._tall(v), t), (self._tall(directions), 0.0)), directions)

    def _tall(self, b: Array) -> Array:
        matrix = b.reshape(*b.shape[:-2], *self.shape)
        return matrix if self.shape[0] >= self.shape[1] else matrix.mT

    def _like(self, matrix: Array, b: Array) -> Array:
        return (matrix if self.shape[0] >= self.shape[1] else matrix.mT).reshape(b.shape)


def _change_of_capped(_: Array | None, arguments: tuple[Array, Array], changes: tuple[Array, Numeric]) -> Array:
    """The JVP of `_capped`, by divided differences. That of the SVD is NaN or wrong at repeated singular values."""
    (matrix, t), (change, rise) = arguments, changes
    left, values, right = svd(matrix)
    below = values < t
    cut, both, mixed = xp.where(below, values, t), below & below[:, None], below ^ below[:, None]

    def quotient(above: Array, under: Array, usable: Array) -> Array:
        return xp.where(usable, above / xp.where(usable, under, 1), 0)

    even = both + quotient(cut - cut[:, None], values - values[:, None], mixed)
    odd = both + quotient(cut + cut[:, None], values + values[:, None], ~both & (t > 0))
    turned = change @ right.T
    inner = left.T @ turned
    within = (even * (inner + inner.mT) + odd * (inner - inner.mT)) / 2 + xp.diag(~below * rise)
    outside = (turned - left @ inner) * (below + quotient(cut, values, ~below & (t > 0)))
    return (left @ within + outside) @ right


@with_derivative(_change_of_capped)
def _capped(matrix: Array, t: Array) -> Array:
    """A tall matrix with each singular value σ replaced by ``min(σ, t)``."""
    left, values, right = svd(matrix)
    return (left * xp.minimum(values, t)) @ right


class Bounds(Term):
    """0 between the bounds, and infinite beyond."""

    lower: Array
    upper: Array

    def value(self, b: Array) -> Array:
        return xp.zeros(())

    def prox(self, v: Array, t: Array) -> Array:
        lower, upper = self.lower[:, None], self.upper[:, None]
        return xp.where(v <= lower, lower, xp.where(v >= upper, upper, v))

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        return directions * ((v <= self.lower[:, None]) | (v >= self.upper[:, None]))

    def separable(self, shape: tuple[int, ...]) -> Array | None:
        return xp.ones(shape, bool)


class SuppliedTerm(Term):
    """The user's function and prox, which take coefficients of this ``shape``."""

    fn: JaxFunction
    proximal: JaxFunction
    shape: tuple[int, ...] = static()
    supplied = True

    def value(self, b: Array) -> Array:
        return over_rows(_call, self.fn, b.reshape(self.shape), axes=(len(self.shape),), whole=True)

    def prox(self, v: Array, t: Array) -> Array:
        """``v`` may have a leading axis, and ``t`` then has the shape (count, 1, 1)."""
        own, t = v.reshape(*v.shape[:-2], *self.shape), xp.reshape(t, v.shape[:-2])
        return over_rows(_call, self.proximal, own, t, axes=(len(self.shape), 0), whole=True).reshape(v.shape)

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        own, along = v.reshape(self.shape), directions.reshape(*directions.shape[:-2], *self.shape)
        found = over_rows(_prox_along, self.proximal, own, t, along, axes=(own.ndim, 0, own.ndim), whole=True)
        return directions - found.reshape(directions.shape)


def _call(fn: Callable[..., Array], *arguments: Array) -> Array:
    return fn(*arguments)


def _prox_along(prox: JaxFunction, v: Array, t: Array, direction: Array) -> Array:
    return jax.jvp(lambda v: prox(v, t), (jnp.asarray(v),), (jnp.asarray(direction),))[1]


class Chain(Term):
    """A weighted sum whose prox is the composition of the terms' proxes, as for ℓ1 followed by groups or bounds."""

    weights: tuple[Array, ...]
    terms: tuple[Term, ...]

    @property
    def supplied(self) -> bool:
        return any(term.supplied for term in self.terms)

    @property
    def sparse(self) -> bool:
        return all(term.sparse for term in self.terms)

    def value(self, b: Array) -> Array:
        return xp.stack(self.weights) @ xp.stack([term.value(b) for term in self.terms])

    def prox(self, v: Array, t: Array) -> Array:
        for weight, term in zip(self.weights, self.terms, strict=True):
            v = term.prox(v, t * weight)
        return v

    def excess(self, v: Array, t: Array) -> Array:
        total = xp.zeros_like(v)
        for weight, term in zip(self.weights, self.terms, strict=True):
            total = total + term.excess(v - total, t * weight)
        return total

    def excess_along(self, v: Array, t: Array, directions: Array) -> Array:
        total = self.terms[0].excess_along(v, t * self.weights[0], directions)
        for index in range(1, len(self.terms)):
            v = v - self.terms[index - 1].excess(v, t * self.weights[index - 1])
            total = total + self.terms[index].excess_along(v, t * self.weights[index], directions - total)
        return total

    def restricted(self, index: Array) -> Term:
        return Chain(self.weights, tuple(term.restricted(index) for term in self.terms))

    def separable(self, shape: tuple[int, ...]) -> Array | None:
        masks = [mask for term in self.terms if (mask := term.separable(shape)) is not None]
        return functools.reduce(operator.and_, masks) if len(masks) == len(self.terms) else None

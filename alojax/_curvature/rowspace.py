"""The n×n form: under a diagonal quadratic penalty, a wide problem has no more real coordinates than rows."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from .._batch import opaque
from .._precision import LOST_DIGITS, eps
from .._problem import Problem
from ..penalties._base import Dense, Diagonal, Repeated
from .factor import directions


class RowSpace(eqx.Module):
    """The subspace ``origin + u @ basis`` that holds the penalized part of the solution, whatever the strength.

    The coordinates of the ``narrow`` problem are ``u`` followed by the ``free`` ones. It is the wide problem restricted
    to the subspace, and is a differentiable function of it.

    Attributes
    ----------
    basis
        (rows, coordinates). Its nonzero rows are orthonormal in the inner product ``l2``.
    mixing
        (rows, rows). ``basis`` is this combination of the rows of X, divided by ``l2``.
    l2
        The penalty's curvature, or 0 outside the penalized part.
    accurate
        False if rounding has hidden part of the row space.
    """

    narrow: Problem
    origin: Array
    basis: Array
    mixing: Array
    l2: Array
    accurate: Array
    free: tuple[int, ...] = eqx.field(static=True)

    def lift(self, narrow: Array) -> Array:
        """Wide coordinates from narrow ones, which may have a leading axis."""
        rows, each = len(self.basis), narrow.reshape(-1, len(self.narrow.design))
        theta = self.origin + each[:, :rows] @ self.basis
        return theta.at[:, np.array(self.free, int)].set(each[:, rows:]).reshape(*narrow.shape[:-1], -1)

    def project(self, theta: Array) -> Array:
        """Narrow coordinates from wide ones."""
        each = theta.reshape(-1, len(self.l2))
        return jnp.hstack([(self.l2 * (each - self.origin)) @ self.basis.T, each[:, np.array(self.free, int)]]).ravel()

    def escape(self, wide: Problem, g: Array) -> Array:
        """Zero, but with the derivative in X of the part of the solution outside the subspace.

        Dependent rows give the subspace fewer dimensions than it has once X is perturbed. ``g`` is the rows' slopes.
        """
        outside = stop_gradient(g - self.mixing.T @ (self.narrow.design[: len(g)] @ g))
        pull = (wide.design @ outside).T
        pull -= stop_gradient(pull)
        return (pull @ self.basis.T @ self.basis - _reciprocal(self.l2) * pull).ravel() * _reciprocal(wide.strength)


def is_wide(problem: Problem) -> bool:
    """Whether the n×n form applies and is needed. At equality, leaving a row out already leaves too few."""
    size, rows = problem.design.shape
    form = problem.form.each if isinstance(problem.form, Repeated) else problem.form
    return isinstance(form, Diagonal) and size >= rows and not problem.interpolates


def row_space(problem: Problem, active: Array | None = None) -> RowSpace:
    """Restrict a problem with a `Diagonal` penalty to its row space. Coordinates not ``active`` are held at 0."""
    if problem.outputs is not None:
        space = row_space(problem.first_output(), active)
        narrow = space.narrow.replace(
            form=space.narrow.form.widened(problem.outputs), y=problem.y, offset=problem.offset
        )
        return dataclasses.replace(space, narrow=narrow)
    form, (size, rows) = problem.form, problem.design.shape
    assert isinstance(form, Diagonal)
    free = np.array(form.free, int)
    penalized = jnp.ones(size, bool) if active is None else active
    penalized = penalized.at[free].set(False)
    l2 = jnp.where(penalized, form.l2, 0)
    inverse = penalized / jnp.where(penalized, l2, 1)

    mixing, accurate = opaque(_orthonormalize, problem.design, inverse)
    basis = (mixing @ problem.design.T) * inverse
    # Completing the square moves a linear term into the origin.
    slope = jnp.zeros(size) if form.slope is None else form.slope
    origin = -slope * inverse
    narrow = problem.replace(
        design=jnp.concatenate([basis @ problem.design, problem.design[free]]),
        offset=problem.offset if form.slope is None else problem.predict(origin),
        form=Dense(
            jax.scipy.linalg.block_diag((basis * l2) @ basis.T, jnp.diag(form.l2[free])),
            jnp.pad(slope[free], (rows, 0)),
        ),
        interpolates=True,
    )
    return RowSpace(narrow, origin, basis, mixing, l2, accurate, form.free)


def _orthonormalize(design: Array, inverse: Array) -> tuple[Array, Array]:
    kernel = (design.T * inverse) @ design

    def reform(basis: Array) -> Array:
        rotated = basis @ design.T
        return (rotated * inverse) @ rotated.T

    found = directions(reform, jnp.zeros_like(kernel), kernel)
    # A column far smaller than the rest can lie partly in what rounding made look like a null direction.
    hidden = (design @ found.probe) ** 2 > eps() * jnp.sum((design * found.scale) ** 2, axis=1)
    accurate = (found.error < LOST_DIGITS) & ~(hidden & (inverse > 0)).any()
    return jnp.where(found.kept[:, None], found.basis, 0), accurate


def _reciprocal(x: Array) -> Array:
    return (x > 0) / jnp.where(x > 0, x, 1)

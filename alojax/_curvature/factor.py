"""The inverse square root of a Hessian ``A = design · diag(d) · designᵀ + C``, to the accuracy that the data allow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import cond
from .._precision import by_precision, eps
from .._problem import Problem
from .._sets import by_row, row_sums
from .hessian import loss_hessian, loss_hessian_in


class Factor(NamedTuple):
    """``G = rootᵀ · root`` is the inverse of ``A``; if ``A`` is singular, the inverse that gives least-norm solutions.

    Attributes
    ----------
    root
        (coordinates, coordinates). Its nonzero rows are orthonormal in the inner product ``A``.
    error
        An estimate of the relative rounding error in predictions and leverages computed from ``root``.
    definite
        False if some direction that moves the predictions has no curvature, or a negative one.
    """

    root: Array
    error: Array
    definite: Array

    def solve(self, vector: Array) -> Array:
        """``G · vector``, for each output in turn if they share this factor."""
        if len(vector) == len(self.root):
            return (self.root @ vector) @ self.root
        return (vector.reshape(-1, len(self.root)) @ self.root.T @ self.root).ravel()


class Directions(NamedTuple):
    """The rows of ``basis`` diagonalize ``A``. Those ``kept`` have curvature ±1; the others have none to speak of.

    ``probe`` is a generic combination of the others, of length 1 in units of ``scale``, or 0 if there are none.
    """

    basis: Array
    kept: Array
    negative: Array
    error: Array
    scale: Array
    probe: Array


def diagonal_of(matrix: Array) -> Array:
    """``jnp.diag`` as a strided slice, which fuses with its neighbours."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix scaled to a unit diagonal, and the scales. Empty rows are left as they are."""
    diagonal = abs(diagonal_of(matrix))
    scale = jnp.where(diagonal == 0, 1, lax.rsqrt(diagonal))
    return matrix * scale * scale[:, None], scale


def factorize(problem: Problem, theta: Array, d: Array) -> Factor:
    """Factor the Hessian at ``theta`` by Cholesky if that keeps enough digits, and otherwise by `directions`."""
    if problem.shares_factor:
        return factorize(problem.first_output(), theta[: len(problem.design)], d)
    design, penalty = problem.hessian_design, problem.penalty_hessian(theta)
    hessian = loss_hessian(problem, d) + penalty
    empty = diagonal_of(hessian) == 0
    scaled, scale = equilibrate(hessian)
    identity = jnp.eye(len(scaled), dtype=design.dtype)
    lower = lax.linalg.cholesky(scaled.astype(design.dtype) + identity * empty, symmetrize_input=False)
    inverse = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
    limits = jnp.finfo(design.dtype)
    error = limits.eps * jnp.sum(inverse**2, axis=0).max().astype(d.dtype)
    # An empty row of the Hessian is harmless if its column is empty too, but not if the loss has gone flat on it, or
    # if its terms underflow.
    moved = problem.replace(design=design).shift(generic(empty).astype(design.dtype))
    hidden = (moved != 0) & by_row(problem.weights > 0, moved)
    sound = ~(hidden.any() | (scale**-2 < limits.tiny / limits.eps).any())

    def by_cholesky() -> Factor:
        return Factor(inverse * jnp.where(empty, 0, scale), error, jnp.array(True))

    if problem.lean:
        return by_cholesky()._replace(error=jnp.where(sound, error, jnp.inf), definite=sound & jnp.isfinite(error))

    def by_directions() -> Factor:
        if problem.form.stiff:
            found = directions(
                lambda basis: loss_hessian_in(problem, d, basis) + _through_root(penalty, basis), 0 * penalty, hessian
            )
        else:
            found = directions(lambda basis: loss_hessian_in(problem, d, basis), penalty, hessian)
        largest = (problem.column_squares(problem.weights) * scale.reshape(-1, len(design)) ** 2).max()
        moved = problem.shift(found.probe)
        moved -= moved.mean(axis=1, keepdims=True) if problem.loss.shift_invariant else 0
        flat = problem.weights @ row_sums(moved**2) > eps() * largest
        return Factor(_least_norm(found, problem.form.diagonal(theta)), found.error, ~flat & ~found.negative)

    return cond(sound & (error < by_precision(1e-10, 3e-5)), by_cholesky, by_directions)


def directions(reform: Callable[[Array], Array], penalty: Array, hessian: Array) -> Directions:
    """Diagonalize ``A`` as accurately as a singular value decomposition of the design would, for any signs of ``d``.

    The eigenvectors of ``A`` as formed resolve curvatures down to eps. Forming it again in that basis, from the design
    itself, resolves them down to eps². ``reform`` does that for the part of ``A`` that is not the ``penalty``.
    """
    scaled, scale = equilibrate(hessian)
    values, vectors = jnp.linalg.eigh(scaled, symmetrize_input=False)
    floor = 2 * eps() * abs(values).max(initial=1)
    rough = (vectors * lax.rsqrt(jnp.maximum(abs(values), floor))).T * scale

    values, vectors = jnp.linalg.eigh(reform(rough) + rough @ penalty @ rough.T, symmetrize_input=False)
    kept = ~(abs(values) <= 32 * eps() * len(values) ** 0.5)  # so that NaN is kept, and shows
    basis = (vectors * jnp.where(kept, lax.rsqrt(abs(values)), 1)).T @ rough

    squares = jnp.where(kept[:, None], basis**2, 0)
    # The design's rounding enters through its singular values, but a dense penalty's through its eigenvalues.
    error = eps() * (jnp.sqrt((squares @ scale**-2).max(initial=1)) + (squares @ abs(diagonal_of(penalty))).max())
    probe = generic(~kept) @ basis
    probe /= jnp.where(kept.all(), 1, jnp.linalg.norm(probe / scale))
    return Directions(basis, kept, (kept & (values < 0)).any(), error, scale, probe)


def _through_root(matrix: Array, basis: Array) -> Array:
    """``basis @ matrix @ basis.T`` by way of a square root, so that rounding leaves the matrix's null space alone."""
    scaled, scale = equilibrate(matrix)
    values, vectors = jnp.linalg.eigh(scaled)
    turned = (basis / scale * (diagonal_of(matrix) != 0)) @ vectors
    return (turned * jnp.where(abs(values) <= 8 * eps() * len(values) ** 0.5 * abs(values).max(), 0, values)) @ turned.T


def generic(mask: Array) -> Array:
    """Numbers on ``mask`` with no pattern that data could share."""
    return jnp.where(mask, np.cos(np.arange(len(mask))), 0)


def _least_norm(found: Directions, weights: Array) -> Array:
    """The kept directions, made orthogonal to the others in the weighted norm that a vanishing penalty would leave."""
    least = jnp.where(weights > 0, weights, jnp.inf).min(initial=1)
    metric = jnp.sqrt(jnp.where(weights > 0, weights, least * eps() ** 0.5))
    # With the null directions first, the leading columns of Q span them.
    q, _ = jnp.linalg.qr((found.basis * metric)[jnp.argsort(found.kept)].T)
    null = jnp.where(jnp.arange(len(q)) < jnp.sum(~found.kept), q, 0)
    root = jnp.where(found.kept[:, None], found.basis, 0)
    return root - ((root * metric) @ null) @ null.T / metric

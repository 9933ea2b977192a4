"""The loss's part of the Hessian, for any number of outputs."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._problem import Problem
from ..penalties._base import Repeated
from .gram import gram

_CHUNK_NUMBERS = 2**22


def loss_hessian(problem: Problem, d: Array) -> Array:
    """(coordinates, coordinates), from the rows' curvatures."""
    design, outputs = problem.hessian_design, problem.outputs
    if outputs is None:
        return gram(design, d)
    if d.ndim == 1:
        return jnp.kron(jnp.eye(outputs, dtype=design.dtype), gram(design, d))
    pairs, places = np.triu_indices(outputs), np.zeros((outputs, outputs), int)
    places[pairs] = places.T[pairs] = np.arange(len(pairs[0]))
    blocks = lax.map(lambda each: gram(design, each), d[:, pairs[0], pairs[1]].T)[places]
    return blocks.transpose(0, 2, 1, 3).reshape(problem.coordinates, problem.coordinates) + gauge(problem, d)


def gauge(problem: Problem, d: Array) -> Array | int:
    """A curvature for adding one number to a coordinate of every output, where no slope ever pulls that way.

    It changes no step, but spares the factor a direction that is flat or nearly so.
    """
    if not problem.loss.shift_invariant:
        return 0
    outputs = d.shape[1]
    curvatures = problem.column_squares(lax.stop_gradient(jnp.trace(d, axis1=1, axis2=2))) / outputs**2
    return jnp.tile(jnp.diag(_unpulled(problem) * curvatures), (outputs, outputs))


def on_gauge(problem: Problem, theta: Array) -> Array:
    """With a mean of 0 over the outputs in those directions, where rounding would otherwise stay."""
    if not problem.loss.shift_invariant:
        return theta
    each = theta.reshape(-1, len(problem.design))
    return (each - _unpulled(problem) * each.mean(axis=0)).ravel()


def _unpulled(problem: Problem) -> np.ndarray:
    size = len(problem.design)
    return isinstance(problem.form, Repeated) | (np.arange(size) >= size - problem.intercept)


def loss_hessian_in(problem: Problem, d: Array, basis: Array) -> Array:
    """The same in the directions that are the rows of ``basis``, formed afresh from the design to keep its digits."""
    if problem.outputs is None:
        rotated = basis @ problem.design
        return (rotated * d) @ rotated.T
    rows = len(d)
    width = min(rows, max(_CHUNK_NUMBERS // (len(basis) * problem.outputs), 1))

    def add(total: Array, index: Array) -> tuple[Array, None]:
        design, own = (array.at[index].get(mode="fill", fill_value=0) for array in (problem.design.T, d))
        rotated = problem.replace(design=design.T).shift(basis)
        return total + jnp.tensordot(problem.bend(own, rotated), rotated, ((1, 2), (1, 2))), None

    chunks = jnp.arange(rows + -rows % width).reshape(-1, width)
    return lax.scan(add, jnp.zeros((len(basis),) * 2), chunks)[0]


def loss_diagonal(problem: Problem, d: Array) -> Array:
    """The diagonal of `loss_hessian`."""
    if d.ndim == 1:
        return jnp.tile(problem.column_squares(d), problem.outputs or 1)
    return (jnp.diagonal(d, axis1=1, axis2=2).T @ (problem.design**2).T).ravel()

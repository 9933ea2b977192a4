"""The quadratic model of a problem at its optimum, in coordinates where the Hessian is the identity.

What is computed from a `Local` is written for JAX and NumPy arrays alike. A search has a solution on the host already,
and there the exact size of a support costs no compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._curvature.hessian import loss_hessian, loss_hessian_in
from .._problem import Problem
from .._solve.optimum import Optimum, Support

R = TypeVar("R")


class Local(NamedTuple):
    """A *step* ``s`` changes the coordinates by ``s @ root``.

    Attributes
    ----------
    problem, theta
        The smooth problem and its solution.
    z, g, d
        Each row's prediction, and its weighted first and second derivatives of the loss.
    solve
        Applies the inverse Hessian to columns. That changes no value, but carries the Hessian's derivatives.
    """

    problem: Problem
    theta: Any
    root: Any
    z: Any
    g: Any
    d: Any
    solve: Callable[[Any], Any]
    support: Support | None

    @property
    def xp(self) -> Any:
        """The array library."""
        return np if isinstance(self.root, np.ndarray) else jnp

    def whiten(self, rows: Any) -> Any:
        """(rows, coordinates). Some rows of the design, in these coordinates, with an axis between for outputs."""
        if self.problem.outputs is None:
            return (self.root @ self.problem.design[:, rows]).T
        design = self.problem.hessian_design[:, rows]
        return jnp.einsum(
            "ji,rkj->ikr", design, self.root.astype(design.dtype).reshape(len(self.root), -1, len(design))
        )

    def push(self, forces: Any) -> Any:
        """The step that forces on the rows cause."""
        pulled = self.problem.pull(forces)
        return self.solve(self.root @ self._by_factor(pulled).T).T.reshape(pulled.shape)

    def energy(self, forces: Any) -> Any:
        """The squared length of the step that each set of forces causes."""
        return self.xp.sum(self.push(forces) ** 2, axis=1)

    def variances(self) -> Any:
        """The diagonal of the inverse Hessian."""
        return self.xp.sum(self.root**2, axis=0)

    def squares(self, design: Any) -> Any:
        """The curvature that the loss gives to each of some columns."""
        return self.xp.sum(design**2 * abs(self.d), axis=1)

    def move(self, steps: Any) -> Any:
        """The change that steps make in every row's prediction."""
        return self.problem.shift((self._by_factor(steps) @ self.root).reshape(steps.shape))

    def _by_factor(self, vectors: Any) -> Any:
        """A row for each application of the root. With no active column and no intercept, that has no side."""
        side = len(self.root)
        return vectors.reshape(-1, side) if side else vectors

    def each_target(self, read: Callable[..., R], *columns: Any) -> R:
        """Where outputs share a factor: ``read`` of each one's own model and column, stacked along a last axis."""
        first, thetas = self.problem.first_output(), self.theta.reshape(self.problem.outputs, -1).T

        def one(theta: Any, z: Any, g: Any, *own: Any) -> R:
            return read(self._replace(problem=first, theta=theta, z=z, g=g), *own)

        return jax.vmap(one, in_axes=1, out_axes=-1)(thetas, self.z, self.g, *columns)


def localize(optimum: Optimum) -> Local:
    """The model at a differentiable optimum."""
    problem, theta, factor, support = optimum
    z = problem.predict(theta)
    g, d = problem.derivatives(z)
    # The Hessian is written out only for its derivatives, which then need no factorization of their own; the compiler
    # discards it otherwise.
    own, at = (problem.first_output(), theta[: len(factor.root)]) if problem.shares_factor else (problem, theta)
    if own.outputs is None:
        hessian = loss_hessian_in(own, d, factor.root)
    else:
        hessian = factor.root @ loss_hessian(own, d) @ factor.root.T
    hessian += own.strength * own.form.pull_back(factor.root, at)

    def solve(columns: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(
            lambda v: hessian.astype(v.dtype) @ v, columns, lambda _, right: right, symmetric=True
        )

    return Local(problem, theta, factor.root, z, g, d, solve, support)

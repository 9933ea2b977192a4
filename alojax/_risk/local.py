"""The quadratic model of a problem at its optimum, in coordinates where the Hessian is the identity.

What is computed from a `Local` is written for JAX and NumPy arrays alike. A search has a solution on the host already,
and there the exact size of a support costs no compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._problem import Problem
from .._solve.optimum import Optimum, Support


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
        """(rows, coordinates). Some rows of the design, in these coordinates."""
        return (self.root @ self.problem.design[:, rows]).T

    def push(self, forces: Any) -> Any:
        """The step that forces on the rows cause."""
        return self.solve((forces @ self.problem.design.T @ self.root.T).T).T

    def move(self, steps: Any) -> Any:
        """The change that steps make in every row's prediction."""
        return steps @ self.root @ self.problem.design


def localize(optimum: Optimum) -> Local:
    """The model at a differentiable optimum."""
    problem, theta, factor, support = optimum
    z = problem.predict(theta)
    g, d = problem.derivatives(z)
    # The Hessian is written out only for its derivatives, which then need no factorization of their own; the compiler
    # discards it otherwise.
    white = factor.root @ problem.design
    hessian = (white * d) @ white.T + problem.strength * problem.form.pull_back(factor.root, theta)

    def solve(columns: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(lambda v: hessian @ v, columns, lambda _, right: right, symmetric=True)

    return Local(problem, theta, factor.root, z, g, d, solve, support)

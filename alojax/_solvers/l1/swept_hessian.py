"""The Hessians of a batch of ℓ1 refits, each on its own active set, without forming any. Host only.

The full fit's Hessian is swept on its support (Goodnight 1979). An active set that differs from that support in a few
columns then needs a solve in only those, which preconditions conjugate gradients on the refit's own Hessian.
"""

from typing import Any

import numpy as np

from ..._backend.arrays import Array
from ..._backend.lapack import inverses, plus_diagonal
from ..._backend.precision import eps
from ..._backend.tree import Tree, static
from ..._linalg.cg import conjugate_gradients
from ..._linalg.factor import by_cholesky
from ...penalties._forms import L1
from ..coupled.coupling import Coupled
from ..problem import Problem

_PRODUCTS, _FLOOR = 30, 1e-11
"""The floor is a curvature, relative to the diagonal, that keeps the steps of dependent columns finite."""


class Tableau:
    """For a problem on a working set, and the rows' curvatures ``d`` at its solution.

    Attributes
    ----------
    matrix
        From gradients on the ``support`` and steps off it, to steps on the support and gradients off it. It is in units
        in which the Hessian's ``diagonal`` is 1.
    """

    def __init__(self, problem: Problem, support: np.ndarray, d: Coupled) -> None:
        assert isinstance(problem.form, L1) and problem.coupling is not None
        self.problem, self.support, self.l2 = problem, support, problem.form.rest.l2
        # With its coupling, a profile need not be convex off the support.
        uncoupled = d._replace(diagonal=np.maximum(d.diagonal, 0), share=np.zeros(()))
        hessian = problem.gram(problem.design, d if problem.coupling.convex else uncoupled)
        hessian = plus_diagonal(hessian, problem.strength * self.l2)
        self.diagonal = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1)
        self.scale = self.diagonal**-0.5
        hessian = plus_diagonal(hessian * self.scale * self.scale[:, None], _FLOOR)

        root = by_cholesky(hessian[np.ix_(support, support)], eps())[0]
        white = root @ hessian[np.ix_(support, ~support)]
        self.matrix = np.empty_like(hessian)
        self.matrix[np.ix_(support, support)] = root.T @ root
        self.matrix[np.ix_(support, ~support)] = -(across := root.T @ white)
        self.matrix[np.ix_(~support, support)] = across.T
        self.matrix[np.ix_(~support, ~support)] = hessian[np.ix_(~support, ~support)] - white.T @ white

    def changes(self, member: Array) -> tuple[Array, Array, Array]:
        """For each active set: the columns in which it differs, which of those are no padding, and their inverse."""
        differs = member != self.support
        index = np.argsort(~differs, axis=1, stable=True)[:, : differs.sum(axis=1).max()]
        used = np.take_along_axis(differs, index, axis=1)
        blocks = self.matrix[index[:, :, None], index[:, None, :]]
        return index, used, inverses(np.where(used[:, :, None] & used[:, None, :], blocks, np.eye(index.shape[1])))

    def solve(self, vectors: Array, member: Array, changes: tuple[Array, Array, Array]) -> Array:
        """By the full fit's Hessian on each active set."""
        (index, used, inverse), right = changes, self.scale * member * vectors
        at, known = (np.arange(len(right))[:, None], index), right * self.support
        # A column that has left takes the gradient that holds it at 0. One that has entered takes the step it needs.
        lacking = used * ((right - known)[at] - (known @ self.matrix.T)[at])
        known[at] += (inverse @ lacking[..., None])[..., 0]
        return self.scale * member * np.where(self.support, known @ self.matrix.T, known)


class SweptHessians(Tree):
    """A `System` for each element of a batch, whose solves shrink the residual by ``forcing`` or are NaN."""

    d: Coupled
    strength: Array
    diagonal: Array
    tableau: Tableau = static()
    forcing: float = static()
    solves: int = static()

    def solve(self, member: Array, vector: Array) -> Array:
        def multiply(vectors: Array, given: tuple[SweptHessians, Array, Any]) -> Array:
            return given[1] * given[0].times(vectors)

        def precondition(vectors: Array, given: tuple[SweptHessians, Array, Any]) -> Array:
            return self.tableau.solve(vectors, *given[1:])

        given = (self, member, self.tableau.changes(member))
        found, solved = conjugate_gradients(multiply, precondition, member * vector, self.forcing, _PRODUCTS, given)
        return np.where(solved[:, None], found, np.nan)

    def times(self, vector: Array) -> Array:
        if not vector.any():
            return vector
        problem = self.tableau.problem
        by_loss = problem.transposed_times(problem.curvature_times(self.d, problem.shift(vector)))
        return by_loss + (self.strength[:, None] * self.tableau.l2 + _FLOOR * self.diagonal) * vector

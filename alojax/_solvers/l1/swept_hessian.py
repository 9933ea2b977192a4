"""Solves with the Hessians of a batch of ℓ1 refits, each on its own active set, without forming them. Host only.

The full fit's Hessian is swept on its support (Goodnight 1979). Its inverse on an active set that differs from the
support in k columns then needs only a k×k solve. That preconditions conjugate gradients on the refit's own Hessian.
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
"""The most iterations, and a ridge relative to the diagonal that keeps the steps of dependent columns finite."""
_SWEPT_FLOOR = 1e-6
"""The ridge of the preconditioner. Removing a column from a dependent support has a relative error of eps / ridge²."""


class Tableau:
    """The swept Hessian of a problem on a working set, at the curvatures ``d`` of its solution.

    Attributes
    ----------
    matrix
        Maps gradients on the ``support`` and steps off it to steps on the support and gradients off it. It is scaled so
        that the Hessian has a unit diagonal.
    """

    def __init__(self, problem: Problem, support: np.ndarray, d: Coupled) -> None:
        assert isinstance(problem.form, L1) and problem.coupling is not None
        self.problem, self.support, self.l2 = problem, support, problem.form.rest.l2
        # A profile likelihood need not be convex off the support, so its coupling is dropped.
        uncoupled = d._replace(diagonal=np.maximum(d.diagonal, 0), share=np.zeros(()))
        hessian = problem.gram(problem.design, d if problem.coupling.convex else uncoupled)
        hessian = plus_diagonal(hessian, problem.strength * self.l2)
        self.diagonal = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1)
        self.scale = self.diagonal**-0.5
        hessian = plus_diagonal(hessian * self.scale * self.scale[:, None], _SWEPT_FLOOR)

        root = by_cholesky(hessian[np.ix_(support, support)], eps())[0]
        white = root @ hessian[np.ix_(support, ~support)]
        self.matrix = np.empty_like(hessian)
        self.matrix[np.ix_(support, support)] = root.T @ root
        self.matrix[np.ix_(support, ~support)] = -(across := root.T @ white)
        self.matrix[np.ix_(~support, support)] = across.T
        self.matrix[np.ix_(~support, ~support)] = hessian[np.ix_(~support, ~support)] - white.T @ white

    def changes(self, member: Array) -> tuple[Array, Array, Array]:
        """For each active set: its changed columns, padded; a mask of the real ones; their block's inverse."""
        differs = member != self.support
        index = np.argsort(~differs, axis=1, stable=True)[:, : differs.sum(axis=1).max()]
        used = np.take_along_axis(differs, index, axis=1)
        blocks = self.matrix[index[:, :, None], index[:, None, :]]
        return index, used, inverses(np.where(used[:, :, None] & used[:, None, :], blocks, np.eye(index.shape[1])))

    def solve(self, vectors: Array, member: Array, changes: tuple[Array, Array, Array]) -> Array:
        """Solve with the full fit's Hessian on each active set. ``member`` is the mask of its columns."""
        (index, used, inverse), right = changes, self.scale * member * vectors
        at, known = (np.arange(len(right))[:, None], index), right * self.support
        # Solve for the gradient that holds each removed column at 0, and for the step of each added column.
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

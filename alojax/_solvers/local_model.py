"""The quadratic model of a problem at its optimum. ALO, its check and the standard error start from this alone."""

from collections.abc import Callable
from typing import Any

from .._backend.arrays import Array, Index, xp
from .._backend.choice import on_host
from .._backend.derivatives import solver_for_identity
from .._backend.tree import Tree, remembered, static
from .._linalg.factor import Factor, RootFactor
from .._linalg.matrix_free import MatrixFreeFactor, Probes
from .hessian import loss_hessian, loss_hessian_in
from .problem import Problem

Restrict = Callable[[Array], Array]


def unrestricted(rows: Array) -> Array:
    return rows


class Support(Tree):
    """The ℓ1 problem behind a smooth one, whose coordinates are those at ``index`` or, if that is None, a row space."""

    problem: Problem
    theta: Array
    index: Array | None


class LocalModel(Tree):
    """A smooth problem around its solution.

    A *step* is in the factor's coordinates: ``factor.unwhiten(step)`` is the change in ``theta``.

    Attributes
    ----------
    problem, theta
        The smooth problem, on the active subspace, and its differentiable solution.
    factor
        Of the Hessian there. It is a constant.
    z, g, d
        Each row's prediction, and its weighted first and second derivatives of the loss.
    solve
        From whitened gradients to the steps that cancel them, but for the sign. It carries the Hessian's derivatives.
    restrict
        From new rows, (rows, columns) in the coordinates of the problem that was solved, to those of this one.
    """

    problem: Problem
    theta: Array
    factor: Factor
    z: Array
    g: Array
    d: Any
    solve: Callable[[Array], Array] = static()
    support: Support | None = None
    restrict: Restrict = static(default=unrestricted)

    def whiten(self, rows: Index) -> Array:
        """(rows, outputs, coordinates). Some rows of the design, with one output if the outputs share a factor."""
        float32 = isinstance(self.factor, RootFactor) and self.factor.float32
        design = self.problem.design.in_float32() if float32 else self.problem.design
        return self.factor.whiten_rows(design if _is_all(rows) else design.some_rows(rows))

    def step_for(self, slopes: Array) -> Array:
        """``G·Xᵀ·slopes``, as a step."""
        return self.solve(self.factor.whiten(self.problem.transposed_times(slopes)))

    def energy(self, slopes: Array) -> Array:
        """``slopesᵀ·X·G·Xᵀ·slopes``."""
        white = self.factor.whiten(self.problem.transposed_times(slopes))
        return xp.vecdot(white, self.solve(white))

    def move(self, steps: Array) -> Array:
        """The change that steps make in every row's prediction."""
        return self.problem.shift(self.factor.unwhiten(steps))

    @property
    def probes(self) -> Probes | None:
        """The random probes, if leverages come from those."""
        return self.factor.probes() if isinstance(self.factor, MatrixFreeFactor) else None

    @remembered
    def row_variances(self) -> Array:
        """Each row's ``q = xᵀGx``, where its outputs share a factor or there is one."""
        if isinstance(self.factor, MatrixFreeFactor):
            return self.factor.row_variances()

        if on_host() and isinstance(self.factor, RootFactor):
            return self.factor.row_variances(self.problem.design)
        white = self.whiten(slice(None))[:, 0]  # which `solve` gives the derivatives of G
        return xp.einsum("ij,ij->i", white, self.solve(white))

    def by_target(self) -> "LocalModel":
        """Where outputs share a factor: one's model, with a leading axis over them on ``theta``, ``z`` and ``g``."""
        thetas = self.theta.reshape(self.problem.outputs or 1, -1)
        return self.replace(problem=self.problem.first_output(), theta=thetas, z=self.z.T, g=self.g.T)


def local_model(
    problem: Problem, theta: Array, factor: Factor, support: Support | None = None, restrict: Restrict = unrestricted
) -> LocalModel:
    """The model at a differentiable optimum."""
    z = problem.predict(theta)
    _, g, d = problem.terms(z)
    if not isinstance(factor, RootFactor):
        return LocalModel(problem, theta, factor, z, g, d, factor.finish, support, restrict)

    def whitened_hessian() -> Array:
        """Written out only for its derivatives, which then need no factorization of their own."""
        root = factor.root
        own, at = (problem.first_output(), theta[: len(root)]) if problem.shares_factor else (problem, theta)
        by_loss = loss_hessian_in(own, d, root) if own.outputs is None else root @ loss_hessian(own, d) @ root.T
        return by_loss + own.strength * own.form.hessian_in(at, root)

    solve_each = solver_for_identity(whitened_hessian)

    def solve(white: Array) -> Array:
        return white if on_host() else solve_each(factor.by_output(white)).reshape(white.shape)

    return LocalModel(problem, theta, factor, z, g, d, solve, support, restrict)


def _is_all(rows: Index) -> bool:
    return isinstance(rows, slice) and rows == slice(None)

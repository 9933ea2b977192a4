"""The quadratic model of a problem at its optimum, from which ALO, its check and the standard error are computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend.arrays import Array, Index, greatest_of_each, xp
from .._backend.choice import on_host
from .._backend.control import in_chunks
from .._backend.derivatives import solver_for_identity
from .._backend.memory import CHUNK_NUMBERS
from .._backend.tree import Tree, memoized, static
from .._linalg.factor import Factor, by_output
from .hessian import loss_hessian, loss_hessian_in
from .problem import Problem

Restrict = Callable[[Array], Array]


def unrestricted(rows: Array) -> Array:
    return rows


class Support(Tree):
    """The whole ℓ1 problem, of which a `LocalModel` keeps the coordinates ``index`` or, if None, the row space."""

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
        The inverse G of the Hessian there. It has no derivatives.
    z, g, d
        Each row's prediction, and its weighted first and second derivatives of the loss.
    solve
        `Factor.finish`, but with the derivatives of the Hessian. It maps whitened gradients to minus their Newton
        steps.
    restrict
        Maps a matrix of new rows from the coordinates of the original problem to those of this one.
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
        """(rows, outputs, coordinates). `Factor.whiten_rows` for some rows of the design."""
        return self.factor.whiten_rows(self.problem.design, rows)

    def whitener(self) -> Callable[[Index], Array]:
        """`whiten` for a `program` to read, as in `Factor.whitener`."""
        return self.factor.whitener(self.problem.design)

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

    @memoized
    def row_variances(self) -> Array:
        """``q = xᵀGx`` for each row, if there is one output or all outputs share a factor."""
        if on_host():
            return self.factor.row_variances(self.problem.design)
        white = self.whiten(slice(None))[:, 0]  # `solve` supplies the derivatives of G
        return xp.einsum("ij,ij->i", white, self.solve(white))

    def output_variances(self) -> Array:
        """Each row's ``q`` or, if one Hessian spans its K outputs, its K×K matrix ``XᵢGXᵢᵀ``."""
        if not self.problem.couples_outputs:
            return self.row_variances()
        if on_host():
            return self.factor.block_variances(self.problem.design, self.z.shape[1])
        return self._by_whitened_rows(CHUNK_NUMBERS // 4)

    def _by_whitened_rows(self, numbers: int) -> Array:
        """`output_variances` with derivatives, in chunks of about ``numbers`` array entries."""

        def of_rows(rows: Index) -> Array:
            white = self.whiten(rows)
            return (white @ self.solve(white).mT).astype(self.z.dtype)

        return in_chunks(of_rows, len(self.z), numbers // (self.z.shape[1] * max(len(self.theta), 1)))

    def by_target(self) -> "LocalModel":
        """The model of a single output, with a leading axis of outputs on theta, z and g. They must share a factor."""
        thetas = self.theta.reshape(self.problem.outputs or 1, -1)
        return self.replace(problem=self.problem.first_output(), theta=thetas, z=self.z.T, g=self.g.T)


def local_model(
    problem: Problem, theta: Array, factor: Factor, support: Support | None = None, restrict: Restrict = unrestricted
) -> LocalModel:
    """The model at a differentiable optimum."""
    z = problem.predict(theta)
    _, g, d = problem.terms(z)
    if on_host():
        return LocalModel(problem, theta, factor, z, g, d, factor.finish, support, restrict)

    root = factor.basis()

    def whitened_hessian() -> Array:
        """``root·H·rootᵀ``, which is the identity. It is formed only for its derivatives."""
        own, at = (problem.first_output(), theta[: len(root)]) if problem.shares_factor else (problem, theta)
        by_loss = loss_hessian_in(own, d, root) if own.outputs is None else root @ loss_hessian(own, d) @ root.T
        return by_loss + own.strength * own.form.hessian_in(at, root)

    solve_each = solver_for_identity(whitened_hessian)

    def solve(white: Array) -> Array:
        return solve_each(by_output(white, len(root))).reshape(white.shape)

    return LocalModel(problem, theta, factor, z, g, d, solve, support, restrict)


class PathSolutions(NamedTuple):
    """Solutions at some strengths, with a leading axis over those.

    Attributes
    ----------
    theta, z
        The coordinates and the predictions.
    g, d, q
        Each row's weighted first and second derivatives of the loss, and ``xᵢᵀGxᵢ``.
    error
        The estimated rounding error divided by its tolerance, or infinity if the solution is not optimal.
    reach
        The fraction of that error that can affect each row's leverage and prediction.
    """

    theta: Array
    z: Array
    g: Array
    d: Array
    q: Array
    error: Array
    reach: Array | float = 1.0


def is_tolerated(error: Array, slacks: Array, reach: Array | float) -> Array:
    """For each strength, whether ``error · reach / slack < 1`` in all rows, where a slack is ``1 − leverage``."""
    return error < -greatest_of_each(-slacks / reach, -1)

"""A small ℓ1 problem of several outputs, rewritten with one design row for each pair of a row and an output."""

import numpy as np

from ..._backend.arrays import Array
from ..._linalg.design import DenseDesign
from ...penalties._forms import L1, Diagonal, Repeated, Structured
from ...penalties._terms import L1Norm
from ..batched.batched_refits import solve_on_own_supports
from ..problem import Problem

_MOST_ENTRIES = 2**22


class StackedProblem(Problem):
    """The design is (coordinates, rows · outputs), so any subset of the coordinates is a subset of its columns."""

    @property
    def coordinates(self) -> int:
        return self.design.size

    def shift(self, direction: Array) -> Array:
        return self.design.times(direction).reshape(*direction.shape[:-1], *self.offset.shape)

    def transposed_times(self, slopes: Array) -> Array:
        return self.design.transposed_times(slopes.reshape(*slopes.shape[:-2], self.offset.size))


def can_be_stacked(problem: Problem) -> bool:
    form = problem.form
    if problem.outputs is None or not isinstance(form, Structured) or form.matrix is not None:
        return False
    separable = isinstance(form.term, L1Norm) and isinstance(form.rest, Repeated | Diagonal)
    return separable and problem.coordinates * problem.offset.size <= _MOST_ENTRIES


def solve_stacked(
    full: Problem, batch: Problem, theta: Array, accuracy: float, unique: bool
) -> tuple[Array, Array, Array]:
    """`solve_on_own_supports`, for a problem that `can_be_stacked`."""
    form, outputs = full.form, full.outputs
    assert isinstance(form, Structured) and isinstance(form.term, L1Norm) and outputs is not None
    l1 = np.pad(form.term.by_output * np.ones(outputs), ((0, int(full.intercept)), (0, 0))).T.ravel()
    l2 = form.diagonal(theta)
    values, offset = full.shift(np.eye(len(theta))).reshape(len(theta), -1), full.offset
    # A shift-invariant loss leaves one intercept undetermined, so hold the last one fixed.
    if fixed := full.loss.shift_invariant and full.intercept:
        offset = offset + theta[-1] * values[-1].reshape(offset.shape)
    free = slice(len(theta) - fixed)
    sparse = L1(Diagonal(l2[free]), l1[free], has_ridge=bool(l2.any()))
    stacked = StackedProblem(**vars(full.replace(design=DenseDesign(values[free]), form=sparse, offset=offset)))
    refits = stacked.weighted(batch.weighting)
    thetas = np.tile(theta, (len(batch.weights), 1))
    thetas[:, free], z, trusted = solve_on_own_supports(stacked, refits, theta[free], accuracy, unique)
    if fixed:
        level = np.vecdot((z - full.offset).mean(axis=-1), batch.weights) / batch.weights.sum(axis=-1)
        z = z - level[:, None, None]
        thetas[:, full.design.size - 1 :: full.design.size] -= level[:, None]
    return thetas, z, trusted

"""The ALO formula for blocks: a set of rows that leave together, or the outputs of one row.

Let ``W`` be the block's rows of X, *whitened* so that the Hessian is the identity, ``D`` their curvatures and ``g``
their slopes. The Newton step without the block is ``Wᵀ(I − DWWᵀ)⁻¹g``, or equally ``(I − WᵀDW)⁻¹Wᵀg``. Each block uses
the smaller matrix.

A loss that couples the rows, such as Cox's, is first written as a `block_model`, whose rows are independent and have
several outputs. `as_coupled_rows` converts the results back.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from .._backend.arrays import Array, Index, gather, overwrite, ratio, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.compilation import program
from .._backend.control import in_chunks
from .._backend.lapack import inverses
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import LOST_DIGITS
from .._data.rows import by_row, on_rows
from .._inputs.sets import Sets
from .._linalg.device_design import in_held_chunks, is_indexed_on_device
from .._solvers.coupled.block_model import BlockModel, block_model
from .._solvers.coupled.profile import SharedBlocks
from .._solvers.local_model import LocalModel
from .scoring import Rows

R = TypeVar("R")
Leaving = Callable[[Array], Array]
"""From a value per row to, for each row, the sum of the values of the rows that leave with it."""


class _BlockRows(NamedTuple):
    """The rows of some blocks, one block after another.

    Attributes
    ----------
    white, solved
        (rows, outputs, coordinates). W, and `LocalModel.solve` of it.
    d
        The rows' curvatures.
    shares
        (blocks, rows of each). The share of each row's weight that leaves.
    right
        (blocks, rows of each · outputs, sides). The slopes g. Each target that shares the factor is a side.
    """

    white: Array
    solved: Array
    d: Array
    shares: Array
    right: Array

    def by_block(self, by_row: Array) -> Array:
        return by_row.reshape(*self.right.shape[:2], by_row.shape[-1])

    def curved(self) -> Array:
        """``DW``."""
        return self.d.astype(self.white.dtype) @ self.white if self.d.ndim == 3 else self.d[:, None, None] * self.white


def leave_sets_out(local: LocalModel, sets: Sets, tolerance: float) -> Rows:
    """Every row's held-out prediction, or NaN where its rounding error may exceed ``tolerance``."""
    if local.problem.coupling is not None:
        model = block_model(local, sets)
        found = leave_sets_out(model, sets, tolerance)
        steps = (lambda: sets.to_rows(set_steps(model, sets, model.g)[0])) if sets.overlap else None
        return as_coupled_rows(local, model, found, leaving_in(sets, xp.ones(len(local.z))), steps)
    rows = len(local.z)
    shift, leverage = xp.zeros((rows + 1, *local.z.shape[1:])), xp.zeros(rows + 1)
    for members in sets.members:
        shifts, leverages, amplification = _of_sets(_shifts, local, members, local.g, bool(sets.overlap))
        known, own = local.factor.error * amplification < tolerance, np.s_[:, : 1 if sets.overlap else None]
        shifts = shifts.reshape(*members.shape, *local.z.shape[1:])[own]
        shift = overwrite(shift, members[own], xp.where(known, shifts.T, np.nan).T)
        leverage = overwrite(leverage, members[own], leverages[own])
    return Rows(local.z, local.z + shift[:rows], leverage[:rows])


def leave_rows_out(local: LocalModel, fraction: Array) -> Rows:
    """The held-out predictions of single rows that have several outputs, or NaN where rounding dominates."""
    q = local.output_variances()
    leverage = (local.d if local.problem.has_blocks else local.d[:, None, None] * xp.eye(q.shape[1])) @ q
    inverse = inverses(xp.eye(q.shape[1]) - fraction[:, None, None] * leverage)
    shift = (q @ (inverse @ (fraction[:, None] * local.g)[..., None]))[..., 0]
    known = local.factor.error * amplification_of(inverse) < LOST_DIGITS
    return Rows(local.z, local.z + on_rows(known, shift, np.nan), xp.trace(leverage, axis1=1, axis2=2))


def set_steps(local: LocalModel, sets: Sets, slopes: Array, of_metric: bool = False) -> tuple[Array, Array]:
    """For each set, the whitened step ``(I − WᵀDW)⁻¹Wᵀg`` for the slopes g on its rows, and its `amplification_of`.

    Slopes ``of_metric`` count only on the rows that a set predicts, which in a neighborhood is the first.
    """
    first_only = of_metric and bool(sets.overlap)
    found = [_of_sets(_steps, local, members, slopes, bool(sets.overlap), first_only) for members in sets.members]
    steps, amplification = map(xp.concatenate, zip(*found, strict=True))
    return _flat(local, steps), amplification


def set_gradients(local: LocalModel, sets: Sets, slopes: Array) -> Array:
    """For each of some disjoint sets, the whitened gradient ``Wᵀg`` of slopes on its rows."""
    return _flat(local, xp.concatenate([_of_sets(_gradients, local, members, slopes) for members in sets.members]))


def row_steps(local: LocalModel, index: Array, slopes: Array, fraction: Array) -> Array:
    """For each of a few rows, the Newton step for its slopes, with that ``fraction`` of its weight removed."""

    def of_chunk(chunk: Index) -> Array:
        return _steps(_members(local, local.whiten, index[chunk][:, None], slopes, fraction))[0]

    return _flat(local, in_chunks(of_chunk, len(index), _blocks_at_once(local, 1)))


def _of_sets(
    read: Callable[[_BlockRows], R],
    local: LocalModel,
    members: Array,
    slopes: Array,
    overlap: bool = False,
    first_only: bool = False,
) -> R:
    """Apply ``read`` to the `_BlockRows` of some sets, a chunk at a time, on the device that holds X.

    ``members`` is (sets, rows of each). With ``first_only``, the slopes are 0 but on each set's first row.
    """
    whitened, leaving = local.whitener(), xp.ones(len(slopes))

    def each_once(rows: Array) -> Array:
        """Whiten each distinct row once, since neighborhoods share most of theirs."""
        distinct, places = np.unique(rows, return_inverse=True)
        return whitened(distinct)[places]

    shares_rows = overlap and on_host() and not is_indexed_on_device(local.problem.design)

    def of_chunk(chunk: Index) -> R:
        own = _members(local, each_once if shares_rows else whitened, xp.asarray(members)[chunk], slopes, leaving)
        counted = np.arange(own.right.shape[1]) < own.white.shape[1]
        return read(own._replace(right=own.right * counted[:, None]) if first_only else own)

    return in_held_chunks(local.problem.design, of_chunk, len(members), _blocks_at_once(local, members.shape[1]))


def _shape_of_row(local: LocalModel) -> tuple[int, int]:
    """The number of outputs of a whitened row, and its number of coordinates."""
    problem = local.problem
    return (local.z.shape[1], problem.coordinates) if problem.couples_outputs else (1, problem.design.size)


def _blocks_at_once(local: LocalModel, rows: int) -> int:
    return CHUNK_NUMBERS // max(rows * math.prod(_shape_of_row(local)), 1)


def _flat(local: LocalModel, by_side: Array) -> Array:
    """From (blocks, sides, coordinates), which a device may have padded, to a row for each block."""
    return by_side[..., : _shape_of_row(local)[1]].reshape(len(by_side), -1)


def _members(
    local: LocalModel, whitened: Callable[[Array], Array], members: Array, slopes: Array, fraction: Array
) -> _BlockRows:
    """Gather the `_BlockRows` of ``members``, which is (blocks, rows of each) and padded with the number of rows."""
    flat, outputs = members.ravel(), _shape_of_row(local)[0]
    white = whitened(xp.minimum(flat, len(slopes) - 1))
    white = np.ascontiguousarray(white) if outputs > 1 and isinstance(white, np.ndarray) else white
    right = gather(slopes, flat).reshape(len(members), members.shape[1] * outputs, -1)
    return _BlockRows(white, local.solve(white), gather(local.d, flat), gather(fraction, members), right)


def _solved(own: _BlockRows, curved: Array) -> tuple[Array, Array]:
    """Each block's Newton steps, by the smaller of the two formulas, and their amplification. ``curved`` is ``DW``."""
    solved, shares = own.by_block(own.solved), xp.repeat(own.shares, own.white.shape[1], axis=1)[..., None]
    if solved.shape[1] <= solved.shape[2]:
        inverse = inverses(xp.eye(solved.shape[1]) - shares * (curved @ solved.mT))
        return (inverse @ own.right).astype(solved.dtype).mT @ solved, amplification_of(inverse)
    inverse = inverses(xp.eye(solved.shape[2]) - solved.mT @ (shares * curved))
    return (inverse @ (solved.mT @ own.right)).mT, amplification_of(inverse)


@program
def _steps(own: _BlockRows) -> tuple[Array, Array]:
    """Each block's steps, (blocks, sides, coordinates), and how much they amplify errors."""
    return _solved(own, own.by_block(own.curved()))


@program
def _shifts(own: _BlockRows) -> tuple[Array, Array, Array]:
    """The change in each block's predictions, its rows' leverages, and the step's amplification of errors."""
    curved = own.by_block(own.curved())
    steps, amplification = _solved(own, curved)
    leverage = xp.vecdot(curved, own.by_block(own.solved)).reshape(*own.shares.shape, -1).sum(axis=2)
    return (own.by_block(own.white) @ steps.mT).astype(own.right.dtype), leverage.astype(own.right.dtype), amplification


@program
def _gradients(own: _BlockRows) -> Array:
    return own.right.mT @ own.by_block(own.white)


def amplification_of(inverse: Array) -> Array:
    """How much a block's step amplifies rounding: the largest ``√|AᵢⱼAⱼᵢ|`` for ``A = (I − DWWᵀ)⁻¹``, and at least 1.

    For one row that is ``1 / (1 − leverage)``. Off-diagonal entries count, since rounding can leave the diagonal at 0.
    """
    return xp.sqrt(xp.abs(stop_gradient(inverse * inverse.mT)).max(axis=(1, 2), initial=1))


def leaving_in(sets: Sets | None, fraction: Array) -> Leaving:
    """The `Leaving` of these sets, or of single rows if they are None. A ``fraction`` of each row's weight leaves."""

    def leaving(own: Array) -> Array:
        gone = by_row(fraction, own) * own
        return gone if sets is None else sets.to_rows(sets.sum_absent(gone))

    return leaving


def as_coupled_rows(
    local: LocalModel, model: BlockModel, rows: Rows, leaving: Leaving, steps: Callable[[], Array] | None = None
) -> Rows:
    """Convert the held-out ``rows`` of a `block_model` to those of the coupled loss of ``local``.

    ``steps`` gives the whitened step of each row's held-out fit. By default it is ALO's, for disjoint sets.
    """

    def by_alo() -> Array:
        return leaving(model.steps_for(model.g + model.problem.curvature_times(model.d, rows.predictions - model.z)))

    problem, blocks, fitted = local.problem, model.problem.blocks, local.problem.joined(local.z, local.d)
    predictions = blocks.held_out(rows.predictions, problem.design, lambda: model.factor.unwhiten((steps or by_alo)()))
    if isinstance(blocks, SharedBlocks):
        return Rows(fitted, predictions, blocks.leverage(rows.leverage, model.output_variances))
    # Cox's predictions are centred. A step keeps their mean over all rows at 0, but a held-out fit does so over the
    # rows that remain.
    weights = problem.weights
    level = leaving(weights * xp.where(weights > 0, predictions, 0)) / (total(weights) - leaving(weights))
    return Rows(fitted, predictions + level, rows.leverage * ratio(_centred_df(local), total(rows.leverage)))


def _centred_df(local: LocalModel) -> Array:
    """The degrees of freedom of a Cox fit, ``tr(H⁻¹(H − P))`` for the penalty's Hessian P, less 1 for the centring.

    The rows' leverages sum to a little less, and are scaled up to this.
    """
    problem, root = local.problem, local.factor.basis()
    by_penalty = problem.strength * xp.vdot(problem.form.hessian_times(local.theta, root), root)
    return stop_gradient(xp.maximum(xp.sum(root.any(axis=1)) - 1 - by_penalty, 0))

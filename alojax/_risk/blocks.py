"""The ALO formula for blocks: a set of rows that leave together, or the outputs of one row.

With ``W`` the block's rows where the Hessian is the identity, the step is ``Wᵀ(I − DWWᵀ)⁻¹g``, or equally
``(I − WᵀDW)⁻¹Wᵀg``. Each block uses the smaller matrix.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, Index, gather, overwrite, stop_gradient, xp
from .._backend.choice import on_host
from .._backend.control import in_chunks
from .._backend.lapack import inverses
from .._backend.memory import CHUNK_NUMBERS
from .._backend.precision import LOST_DIGITS
from .._data.rows import on_rows
from .._inputs.sets import Sets
from .._solvers.block_model import KEPT_NUMBERS, BlockModel, block_model
from .._solvers.local_model import LocalModel
from .coupled import as_coupled_rows
from .rows import Rows


class Blocks(NamedTuple):
    """For each block: its step, how much that amplifies errors, and its members' shifts and leverages."""

    steps: Array
    amplification: Array
    shifts: Array
    leverage: Array


def leave_sets_out(local: LocalModel, sets: Sets, tolerance: float) -> Rows:
    """Every row's held-out prediction, or NaN where its rounding error may exceed ``tolerance``."""
    if local.problem.coupling is not None:
        found_rows = leave_sets_out(block_model(local), sets, tolerance)
        return as_coupled_rows(local, found_rows, lambda own: sets.to_rows(sets.sum_absent(own)))
    rows = len(local.z)
    shift, leverage = xp.zeros((rows + 1, *local.z.shape[1:])), xp.zeros(rows + 1)
    for members in sets.members:
        found = _in_blocks(local, members, local.g, xp.ones(rows))
        known = local.factor.error * found.amplification < tolerance
        own = np.s_[:, : 1 if sets.overlap else None]
        shift = overwrite(shift, members[own], xp.where(known, found.shifts[own].T, np.nan).T)
        leverage = overwrite(leverage, members[own], found.leverage[own])
    return Rows(local.z, local.z + shift[:rows], leverage[:rows])


def leave_rows_out(local: LocalModel, fraction: Array) -> Rows:
    """Likewise for single rows that have several outputs."""
    q = output_variances(local)
    leverage = (local.d if local.problem.has_blocks else local.d[:, None, None] * xp.eye(q.shape[1])) @ q
    inverse = inverses(xp.eye(q.shape[1]) - fraction[:, None, None] * leverage)
    shift = (q @ (inverse @ (fraction[:, None] * local.g)[..., None]))[..., 0]
    known = local.factor.error * amplification_of(inverse) < LOST_DIGITS
    return Rows(local.z, local.z + on_rows(known, shift, np.nan), xp.trace(leverage, axis1=1, axis2=2))


def set_steps(local: LocalModel, sets: Sets, slopes: Array, of_metric: bool = False) -> tuple[Array, Array]:
    """For each set, the step that slopes on its rows cause once it is gone, and how much that amplifies errors.

    Those ``of_metric`` count only on the rows that the set predicts.
    """
    first_only = of_metric and bool(sets.overlap)
    found = [_in_blocks(local, members, slopes, xp.ones(len(slopes)), first_only) for members in sets.members]
    return xp.concatenate([each.steps for each in found]), xp.concatenate([each.amplification for each in found])


def row_steps(local: LocalModel, index: Array, slopes: Array, fraction: Array) -> Array:
    """Likewise for some single rows, of which that ``fraction`` is gone."""
    return _in_blocks(local, index[:, None], slopes, fraction).steps


def output_variances(local: LocalModel) -> Array:
    """Each row's ``q`` or, if one Hessian spans its outputs, its K×K matrix ``XᵢGXᵢᵀ``."""
    if not local.problem.couples_outputs:
        return local.row_variances()

    def of_rows(rows: Index) -> Array:
        white = local.whiten(rows)
        return (white @ local.solve(white).mT).astype(local.z.dtype)

    numbers = KEPT_NUMBERS if isinstance(local, BlockModel) else CHUNK_NUMBERS // 4
    return in_chunks(of_rows, len(local.z), numbers // (local.z.shape[1] * max(len(local.theta), 1)))


def _in_blocks(local: LocalModel, members: Array, slopes: Array, fraction: Array, first_only: bool = False) -> Blocks:
    """``members`` is (blocks, rows), padded with the number of rows. The slopes may count on the ``first_only``."""
    problem, (count, width) = local.problem, members.shape
    outputs = local.z.shape[1] if problem.couples_outputs else 1
    size = problem.coordinates if problem.couples_outputs else problem.design.size
    # Targets that share a factor are so many right-hand sides.
    sides = slopes.reshape(len(slopes), outputs, -1)

    def of_chunk(chunk: Index) -> Blocks:
        own = xp.asarray(members)[chunk]
        flat, shape = own.ravel(), (len(own), width * outputs, size)
        white, d = _whitened(local, xp.minimum(flat, len(slopes) - 1)), gather(local.d, flat)
        white = xp.asarray(white.reshape(-1, outputs * size)).reshape(white.shape)  # in the order of its axes
        curved = (d.astype(white.dtype) @ white if problem.has_blocks else d[:, None, None] * white).reshape(shape)
        white, right = white.reshape(shape), gather(sides, flat).reshape(*shape[:2], -1)
        right = right * (np.arange(width * outputs) < outputs)[:, None] if first_only else right
        solved, shares = local.solve(white), xp.repeat(gather(fraction, own), outputs, axis=1)[..., None]
        if width * outputs <= size:
            inverse = inverses(xp.eye(width * outputs) - shares * (curved @ solved.mT))
            found = (inverse @ right).astype(solved.dtype).mT @ solved
        else:
            inverse = inverses(xp.eye(size) - solved.mT @ (shares * curved))
            found = (inverse @ (solved.mT @ right)).mT
        return Blocks(
            steps=found.reshape(len(own), -1),
            amplification=amplification_of(inverse),
            shifts=(white @ found.mT).reshape(*own.shape, *slopes.shape[1:]).astype(slopes.dtype),
            leverage=xp.vecdot(curved, solved).reshape(*own.shape, outputs).sum(axis=2).astype(slopes.dtype),
        )

    return in_chunks(of_chunk, count, CHUNK_NUMBERS // max(width * outputs * size, 1))


def _whitened(local: LocalModel, rows: Array) -> Array:
    """Neighborhoods share their rows, which the host whitens once."""
    if not on_host():
        return local.whiten(rows)
    distinct, places = np.unique(rows, return_inverse=True)
    return local.whiten(distinct)[places] if 2 * len(distinct) < len(rows) else local.whiten(rows)


def amplification_of(inverse: Array) -> Array:
    """The largest entry of its symmetric form. That is off the diagonal if rounding has left the diagonal at 0."""
    return xp.sqrt(xp.abs(stop_gradient(inverse * inverse.mT)).max(axis=(1, 2), initial=1))

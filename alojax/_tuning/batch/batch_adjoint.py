"""The derivative of each risk of a `Batch` in its member's penalty matrix P, by the formulas of `adjoint`.

It is (members, size, size) under a `Dense` form, and otherwise only the diagonal: (members, size).
"""

import numpy as np

from ..._backend.arrays import Array, Index, total, xp
from ..._backend.compilation import fetch, placed, program
from ..._backend.control import in_cached_chunks
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.rows import over_rows
from ..._data.rows import on_rows
from ..._risk.batch_alo import Scoring
from ..._risk.scoring import Rows
from ..._solvers.batched.batch import Batch
from ..._solvers.batched.batch_newton import solve_hessians
from ...penalties._forms import Dense
from ..joint.adjoint import risk_and_slopes, third_derivative


def risk_slopes(scoring: Scoring, y: Array, tested: Array, predictions: Array) -> Array:
    """``s``: each risk's derivative in each held-out prediction. All arrays are (members, rows)."""
    if not scoring.pooled:
        return _slopes_by_row(scoring, y, tested, predictions)
    each = zip(*fetch((y, tested, predictions)), strict=True)
    slopes = [risk_and_slopes(scoring.of(labels, weights), on_rows(weights > 0, z))[1] for labels, weights, z in each]
    return placed(np.array(slopes), split=True)


@program
def _slopes_by_row(scoring: Scoring, y: Array, tested: Array, predictions: Array) -> Array:
    return scoring.of(y, tested).terms(predictions.ravel())[1].reshape(y.shape) / total(tested)[:, None]


@program
def alo_by_matrix(members: Batch, scoring: Scoring, theta: Array, rows: Rows, s: Array) -> Array:
    """``∂(ALO)/∂P = −M − sym(v·θᵀ)``. The members' ``inverse`` must be that of the Hessian at ``theta``."""
    assert members.inverse is not None
    inverse, values, loss = members.inverse, members.roughly().design.written_out(), members.loss
    f = scoring.of(members.y, members.weights).fraction.reshape(s.shape)
    slack, shift = 1 - f * rows.leverage, xp.where(members.ignored, 0, rows.predictions - rows.fitted)
    a = s * f * members.slopes(rows.fitted) / slack**2
    z = xp.where(members.ignored, 0, rows.fitted)
    third = None if loss.quadratic else members.weights * over_rows(third_derivative, loss, members.y, z)

    def of_some(some: Index) -> tuple[Array, Array]:
        columns = values[some] if values.ndim == 3 else values
        solved = inverse[some].astype(values.dtype) @ columns
        M = (solved * a[some, None].astype(values.dtype)) @ solved.mT
        u = s[some] / slack[some]  # which is s + c·d
        if third is not None:
            q, xMx = (xp.einsum("...ji,...ji->...i", each, columns) for each in (solved, M @ columns))
            u = u + third[some] * (u * f[some] * q * shift[some] - xMx)
        return M.astype(s.dtype), (solved @ u[..., None].astype(values.dtype))[..., 0].astype(s.dtype)

    M, v = in_cached_chunks(of_some, len(theta), max(CHUNK_NUMBERS // 16 // (theta.shape[1] * s.shape[1]), 1))
    return _by_solution(members, theta, v) - (M if isinstance(members.form, Dense) else xp.einsum("kjj->kj", M))


def fit_by_matrix(members: Batch, theta: Array, s: Array) -> Array:
    """``∂(s·z)/∂P``, where z are the predictions of the members' solutions ``theta``."""
    d = members.terms(members.predict(theta)).d
    return _by_solution(members, theta, solve_hessians(members, d, members.transposed_times(s)))


def _by_solution(members: Batch, theta: Array, v: Array) -> Array:
    """``−sym(v·θᵀ)``."""
    if not isinstance(members.form, Dense):
        return -v * theta
    outer = v[:, :, None] * theta[:, None]
    return -(outer + outer.mT) / 2

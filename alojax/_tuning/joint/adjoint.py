"""The gradient of ALO on the host, by its adjoint, for a smooth loss of one output and a quadratic penalty ``θᵀPθ/2``.

A row's held-out prediction is ``z + f·q·g / slack``, where ``slack = 1 − f·d·q``, ``q = xᵀGx`` and ``G`` is the
inverse Hessian. With ``s`` the risk's derivative in that prediction and ``t`` the loss's third derivative, the risk
has these derivatives in each row's

    q:  a = s·f·g / slack²
    g:  c = s·f·q / slack
    d:  b = s·f²·q²·g / slack² − xᵀMx,   where M = G·Xᵀ·diag(a)·X·G
    z:  u = s + c·d + b·t

The solution moves so that the objective's gradient stays 0. So with ``v = G·Xᵀu``, the derivative in ``P`` is
``−M − sym(v·θᵀ)``, and that in a parameter of the loss is ``Σ (c − Xv)·∂g + b·∂d``.

A fold's predictions are those of its fit, ``z``. That is the case ``a = b = c = 0``.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from ..._backend.arrays import Array, ratio, to_numpy
from ..._backend.choice import in_jax
from ..._backend.compilation import compiled
from ..._backend.lapack import gram
from ..._backend.memory import CHUNK_NUMBERS
from ..._backend.rows import over_rows
from ..._data.stored import replaced
from ..._data.types import JaxFunction
from ..._linalg.kernel_features import KernelFeatures
from ..._model.kernel import kernel_matrix
from ..._model.loss import Loss
from ..._model.metric import score
from ..._risk.leave_out import leave_out
from ..._risk.scoring import Rows, Scorer
from ..._solvers.local_model import LocalModel
from ..._solvers.prepared import Prepared
from ...penalties._base import Penalty
from ...penalties._separable import Ridge
from ...penalties._smooth import Quadratic
from ...penalties._sum import Sum
from .template import Template

_SMALL_SLACK = 1e-4
"""Below this, a row's slack is not found by subtracting its leverage from 1."""
_NO_SLACK = 1e-20
"""Below this it is rounding error even so, and the fit is a limit that the formulas do not reach."""


class Gradient(NamedTuple):
    """A risk, its degrees of freedom and held-out predictions, and its gradient in each leaf that varies."""

    risk: Array
    df: Array
    predictions: Array
    by_leaf: list[np.ndarray]


class _Adjoints(NamedTuple):
    """Named as at the top of this file. ``M``, or None for 0, and ``v`` are whitened: there the Hessian is ``I``."""

    a: Array
    b: Array
    c: Array
    u: Array
    M: Array | None
    v: Array


def alo_gradient(estimator: Template, prepared: Prepared, local: LocalModel, tilt: Array) -> Gradient | None:
    """ALO's risk and gradient, or None if the fit is too near an interpolation. ``tilt`` is as for `Objective.at`."""
    scorer = estimator.scorer()
    if not local.factor.is_explicit:
        return None
    slack = _slack(local, scorer.fraction)
    if not np.all(np.abs(slack) > _NO_SLACK):
        return None
    rows = leave_out(local, scorer.fraction)
    risk, slopes = risk_and_slopes(scorer, rows.predictions)

    adjoints = _adjoints(local, scorer.fraction, slack, rows, slopes + tilt, estimator.varies(estimator.model.loss))
    by_leaf = _by_leaf(estimator, prepared, local, adjoints)
    return None if by_leaf is None else Gradient(risk, rows.leverage.sum(), rows.predictions, by_leaf)


def fit_gradient(estimator: Template, prepared: Prepared, local: LocalModel, slopes: Array) -> list[np.ndarray] | None:
    """The gradient of ``slopes·z`` in each leaf that varies, or None if the Hessian is not factored."""
    if not local.factor.is_explicit:
        return None
    zeros = np.zeros_like(slopes)
    return _by_leaf(estimator, prepared, local, _Adjoints(zeros, zeros, zeros, slopes, None, local.step_for(slopes)))


def _by_leaf(
    estimator: Template, prepared: Prepared, local: LocalModel, adjoints: _Adjoints
) -> list[np.ndarray] | None:
    model, varies = estimator.model, estimator.varies
    # A model whose leaves are their gradients. The parts that do not vary are left as they are.
    gradient = model
    if varies(model.loss):
        gradient = replaced(gradient, loss=_by_loss(local, adjoints))
    if model.penalty is not None and varies(model.penalty):
        by_matrix = _by_penalty_matrix(prepared, local, adjoints)
        diagonal, matrix = (by_matrix, None) if by_matrix.ndim == 1 else (np.diagonal(by_matrix), by_matrix)
        columns = len(diagonal) - prepared.given.intercept
        gradient = replaced(gradient, penalty=by_penalty(model.penalty, diagonal, matrix, columns))
    if varies(model.kernel):
        features = prepared.coordinates.features
        assert features is not None
        if not local.problem.strength > 0:
            return None
        by_entries = _by_kernel_matrix(prepared, local, adjoints, features)
        with in_jax():
            gradient = replaced(gradient, kernel=to_numpy(_by_kernel(features.kernel, features.rows, by_entries)))
    found = jax.tree.leaves(gradient)
    return [np.sum([found[at] for at in each], axis=0) for each in estimator.places]


def risk_of_predictions(scorer: Scorer, z: Array) -> Array:
    """The risk of ``z``. Unlike `Scorer.score` it calls a user's pooled metric, which JAX must be able to trace."""
    metric = scorer.metric or scorer.default
    assert metric is not None
    return score(metric, scorer.y, z, scorer.tested)[0]


def risk_and_slopes(scorer: Scorer, z: Array) -> tuple[Array, Array]:
    """On the host: the risk of some predictions, and its derivative in each."""
    if scorer.pooled:
        with in_jax():
            return to_numpy(_pooled_risk_and_slopes(scorer, z))
    values, slopes = scorer.terms(z)
    return values.sum() / scorer.tested.sum(), slopes / scorer.tested.sum()


@compiled
def _pooled_risk_and_slopes(scorer: Scorer, z: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(risk_of_predictions, 1)(scorer, z)


def _slack(local: LocalModel, fraction: Array) -> Array:
    """Each row's slack.

    A small one comes from ``q·slack``, the curvature along ``Gx`` of the penalty and the other rows.
    """
    problem, q = local.problem, local.row_variances()
    slack = 1 - fraction * local.d * q
    small = np.flatnonzero(slack < _SMALL_SLACK)
    for part in _chunks(len(small), problem.design.rows):
        index = small[part]
        directions = local.factor.unwhiten(local.whiten(index)[:, 0])
        squares = problem.shift(directions) ** 2
        squares[np.arange(len(index)), index] *= 1 - fraction[index]
        of_penalty = np.vecdot(problem.form.hessian_times(local.theta, directions), directions)
        slack[index] = (squares @ local.d + problem.strength * of_penalty) / q[index]
    return slack


def _adjoints(local: LocalModel, f: Array, slack: Array, rows: Rows, s: Array, needs_b: bool) -> _Adjoints:
    problem, q = local.problem, local.row_variances()
    # Near an interpolation g is mostly rounding, but the shift f·q·g / slack has been found without it.
    shift = np.where(problem.weights > 0, rows.predictions - rows.fitted, 0)
    a, c = s * ratio(shift, q) / slack, s * f * q / slack

    chunks = list(_chunks(len(q), problem.design.size))
    whole = local.whiten(slice(None))[:, 0] if len(chunks) == 1 else None

    def whitened(part: slice) -> Array:
        return local.whiten(part)[:, 0] if whole is None else whole

    M: Array = np.zeros((problem.design.size,) * 2)
    for part in chunks:
        M += gram(whitened(part).T, a[part])
    u = s + c * local.d
    b: Array = np.zeros_like(s)
    if needs_b or not problem.loss.quadratic:
        b = c * shift - np.concatenate([np.vecdot(white @ M, white) for white in map(whitened, chunks)])
    if not problem.loss.quadratic:
        third = over_rows(third_derivative, problem.loss, problem.y, _counted(local), axes=(problem.y.ndim - 1, 0))
        u += b * problem.weights * third
    return _Adjoints(a, b, c, u, M, local.step_for(u))


def _chunks(count: int, numbers_each: int) -> Iterator[slice]:
    width = max(CHUNK_NUMBERS // max(numbers_each, 1), 256)
    return (slice(start, start + width) for start in range(0, count, width))


def _counted(local: LocalModel) -> Array:
    """The predictions, but 0 for a row of no weight, whose loss might overflow."""
    return np.where(local.problem.ignored, 0, local.z)


def _derivatives(loss: Loss, y: Array, z: Array) -> tuple[Array, Array]:
    return jax.jvp(lambda z: jax.grad(loss, 1)(y, z), (z,), (jnp.ones_like(z),))


def third_derivative(loss: Loss, y: Array, z: Array) -> Array:
    return jax.grad(lambda z: _derivatives(loss, y, z)[1])(z)


def _by_loss(local: LocalModel, adjoints: _Adjoints) -> Loss:
    """The gradient in the loss's leaves, ``Σ (c − Xv)·∂g + b·∂d``, as a loss that holds it in their place."""
    problem = local.problem
    by_g, by_d = problem.weights * (adjoints.c - local.move(adjoints.v)), problem.weights * adjoints.b
    total: Any = None
    for part in _chunks(len(by_g), sum(np.size(leaf) for leaf in jax.tree.leaves(problem.loss))):
        rows = (array[part] for array in (problem.y, _counted(local), by_g, by_d))
        each = over_rows(_by_loss_of_row, problem.loss, *rows, axes=(problem.y.ndim - 1, 0, 0, 0))
        sums = jax.tree.map(lambda rows: rows.sum(axis=0), each)
        total = sums if total is None else jax.tree.map(np.add, total, sums)
    return eqx.combine(total, problem.loss)


def _by_loss_of_row(loss: Loss, y: Array, z: Array, by_g: Array, by_d: Array) -> Loss:
    def combined(loss: Loss) -> Array:
        g, d = _derivatives(loss, y, z)
        return by_g * g + by_d * d

    return eqx.filter_grad(combined)(loss)


def _by_penalty_matrix(prepared: Prepared, local: LocalModel, adjoints: _Adjoints) -> Array:
    """The derivative in ``P``. For wide data it is only the diagonal, since ``P`` is diagonal and may be huge."""
    factor, space = local.factor, prepared.space
    root, v, theta = factor.basis(), factor.unwhiten(adjoints.v), local.theta
    half = None if adjoints.M is None else adjoints.M @ root
    if space is None:
        return -(np.outer(v, theta) + np.outer(theta, v)) / 2 - (0 if half is None else root.T @ half)
    # Each Gx lies in the row space, and so do v and θ.
    diagonal = -space.lift(v) * space.lift(theta)
    if half is not None:
        for part in _chunks(len(root), space.design.size):
            diagonal -= np.einsum("ij,ij->j", space.lift(root[part]), space.lift(half[part]))
    return diagonal


def by_penalty(penalty: Penalty, diagonal: Array, matrix: Array | None, columns: int) -> Penalty:
    """The gradient in a quadratic penalty's leaves, from that in ``P``: its diagonal and, for a `Quadratic`, all of it.

    These and the leaves may have a leading axis.
    """
    strength = np.asarray(penalty.strength)[..., None]
    if isinstance(penalty, Sum):
        scaled = strength * diagonal, None if matrix is None else strength[..., None] * matrix
        parts = tuple(by_penalty(part, *scaled, columns) for part in penalty.parts)
        by_logarithm = sum(part.strength * found.strength for part, found in zip(penalty.parts, parts, strict=True))
        return replaced(penalty, strength=by_logarithm / penalty.strength, parts=parts)
    if isinstance(penalty, Quadratic):
        assert matrix is not None
        block = matrix[..., *penalty.block]
        by_strength = np.sum(block * penalty.matrix, axis=(-2, -1))
        return replaced(penalty, strength=by_strength, matrix=strength[..., None] * block)
    assert isinstance(penalty, Ridge)
    by_factor = diagonal[..., :columns]
    if penalty.factors is None:
        return replaced(penalty, strength=by_factor.sum(axis=-1))
    if penalty.groups is not None:
        by_factor = by_factor @ csr_array((np.ones(columns), (np.arange(columns), penalty.groups)))
    by_strength = np.vecdot(by_factor, np.where(penalty.factors < np.inf, penalty.factors, 0))
    return replaced(penalty, strength=by_strength, factors=strength * by_factor)


def _by_kernel_matrix(prepared: Prepared, local: LocalModel, adjoints: _Adjoints, features: KernelFeatures) -> Array:
    """The derivative in the kernel matrix K. A change dK acts as a change ``−λ·mixing·dK·mixingᵀ`` of ``P``."""
    mixing, strength = features.mixing, local.problem.strength
    if mixing.any(axis=1).all():
        by_matrix = _by_penalty_matrix(prepared, local, adjoints)[: len(mixing), : len(mixing)]
        return -strength * mixing.T @ by_matrix @ mixing
    # A singular matrix may also change its range, which its features do not show. So here Gx, v and θ are written
    # with a coefficient per row, times λ. That subtracts, and would not do near an interpolation.
    white = local.whiten(slice(None))[:, 0]
    by_row = np.eye(len(white)) - local.d[:, None] * (white @ white.T)
    cross = np.outer(by_row @ adjoints.u, local.g)
    return (gram(by_row, adjoints.a) - (cross + cross.T) / 2) / strength


@compiled
def _by_kernel(kernel: JaxFunction, rows: Array, by_entries: Array) -> JaxFunction:
    gradient = eqx.filter_grad(lambda kernel: jnp.vdot(by_entries, kernel_matrix(kernel, rows, rows)))(kernel)
    return eqx.combine(gradient, kernel)

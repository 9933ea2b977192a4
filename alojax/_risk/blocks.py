"""ALO for sets of rows: one Newton step, from the optimum, on the problem without each set.

With ``W`` the set's rows where the Hessian is the identity, the step is ``Wᵀ(I − DWWᵀ)⁻¹g``, or equally
``(I − WᵀDW)⁻¹Wᵀg``. Each set uses the smaller matrix.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._batch import opaque
from .._curvature.factor import diagonal_of
from .._sets import Sets, on_rows
from .._solve.optimum import Optimum
from .leave_out import Rows
from .local import Local
from .outputs import shifts_without, variances


def leave_sets_out(optimum: Optimum, local: Local, sets: Sets, tolerance: float) -> Rows:
    """Every row's held-out prediction, or NaN where its rounding error may exceed ``tolerance``."""
    if local.problem.shares_factor:
        _, predictions, leverage = local.each_target(lambda one: leave_sets_out(optimum, one, sets, tolerance))
        return Rows(local.z, predictions, leverage[:, 0])
    steps, amplification = steps_without(local, sets, local.g)
    known = sets.to_rows(optimum.factor.error * amplification) < tolerance
    if local.problem.outputs is not None:
        own = sets.to_rows(steps @ local.root).reshape(*local.z.shape, -1)
        shift = on_rows(known, jnp.sum(own * local.problem.design.T[:, None], axis=2), jnp.nan)
        return Rows(local.z, local.z + shift, shifts_without(local, jnp.ones(len(shift)))[1])
    white = local.whiten(slice(None))
    shift = jnp.where(known, jnp.sum(white * sets.to_rows(steps), axis=1), jnp.nan)
    return Rows(local.z, local.z + shift, local.d * variances(local))


def steps_without(local: Local, sets: Sets, forces: Array) -> tuple[Array, Array]:
    """For each set, the step that the forces on its rows cause once it is gone, and how much that amplifies errors."""
    if local.problem.shares_factor:
        steps, amplification = local.each_target(lambda one, own: steps_without(one, sets, own), forces)
        return steps.mT.reshape(len(steps), -1), amplification[:, 0]
    # With several outputs, all rows together would take as much memory as X times their square.
    white = local.whiten(slice(None)) if local.problem.outputs is None else None
    solved = None if white is None else local.solve(white.T).T

    @jax.checkpoint
    def one(members: Array) -> tuple[Array, Array]:
        d, force = (array.at[members].get(mode="fill", fill_value=0) for array in (local.d, forces))
        if white is None or solved is None:
            own = local.whiten(jnp.minimum(members, len(forces) - 1))
            bent = local.problem.bend(d, own.transpose(2, 0, 1)).reshape(len(local.root), -1).T
            pushed, force = local.solve(own.reshape(bent.shape).T).T, force.ravel()
        else:
            own, pushed = (array.at[members].get(mode="fill", fill_value=0) for array in (white, solved))
            bent = d[:, None] * own
        if len(bent) <= len(local.root):
            found, amplification = _solve(bent @ pushed.T, force)
            return found @ pushed, amplification
        return _solve(pushed.T @ bent, force @ pushed)

    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *(lax.map(one, bucket) for bucket in sets.members))


def _solve(leaving: Array, vector: Array) -> tuple[Array, Array]:
    """``(I − leaving)⁻¹ · vector``, and the size of that inverse."""
    matrix = jnp.eye(len(vector)) - leaving
    inverse = opaque(jnp.linalg.inv, matrix)
    found = lax.custom_linear_solve(lambda v: matrix @ v, vector, lambda _, v: inverse @ v, lambda _, v: v @ inverse)
    return found, abs(diagonal_of(inverse)).max()

"""ALO for sets of rows: one Newton step, from the optimum, on the problem without each set.

With ``W`` the set's rows where the Hessian is the identity, the step is ``Wᵀ(I − DWWᵀ)⁻¹g``, or equally
``(I − WᵀDW)⁻¹Wᵀg``. Each set uses the smaller matrix.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._batch import opaque
from .._curvature.factor import diagonal_of
from .._sets import Sets
from .._solve.optimum import Optimum
from .leave_out import Rows
from .local import Local


def leave_sets_out(optimum: Optimum, local: Local, sets: Sets, tolerance: float) -> Rows:
    """Every row's held-out prediction, or NaN where its rounding error may exceed ``tolerance``."""
    white = local.whiten(slice(None))
    steps, amplification = steps_without(local, sets, local.g)
    known = sets.to_rows(optimum.factor.error * amplification) < tolerance
    shift = jnp.where(known, jnp.sum(white * sets.to_rows(steps), axis=1), jnp.nan)
    return Rows(local.z, local.z + shift, local.d * jnp.sum(white * local.solve(white.T).T, axis=1))


def steps_without(local: Local, sets: Sets, forces: Array) -> tuple[Array, Array]:
    """For each set, the step that the forces on its rows cause once it is gone, and how much that amplifies errors."""
    white = local.whiten(slice(None))
    solved = local.solve(white.T).T

    @jax.checkpoint
    def one(members: Array) -> tuple[Array, Array]:
        own, pushed, d, force = (
            array.at[members].get(mode="fill", fill_value=0) for array in (white, solved, local.d, forces)
        )
        if len(members) <= white.shape[1]:
            found, amplification = _solve(d[:, None] * (own @ pushed.T), force)
            return found @ pushed, amplification
        return _solve((pushed.T * d) @ own, force @ pushed)

    steps, amplification = zip(*(lax.map(one, bucket) for bucket in sets.members), strict=True)
    return jnp.concatenate(steps), jnp.concatenate(amplification)


def _solve(leaving: Array, vector: Array) -> tuple[Array, Array]:
    """``(I − leaving)⁻¹ · vector``, and the size of that inverse."""
    matrix = jnp.eye(len(vector)) - leaving
    inverse = opaque(jnp.linalg.inv, matrix)
    found = lax.custom_linear_solve(lambda v: matrix @ v, vector, lambda _, v: inverse @ v, lambda _, v: v @ inverse)
    return found, abs(diagonal_of(inverse)).max()

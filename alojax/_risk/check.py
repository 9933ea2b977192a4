"""How far ALO is from leave-one-out, estimated by a second step for a sample of the rows.

The first step ignores the change in each loss's curvature, and in the support. Both leave a gradient at its end. The
effect of that gradient on the metric follows from one more solve, with the metric's slope as its force.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._batch import opaque
from .._precision import compiled
from .._problem import Problem
from .._prox_check import derivative_faults
from .._sets import Sets
from .._solve.envelope import Rounded, Softened, with_reach
from ..penalties._base import Sparse
from .blocks import steps_without
from .leave_out import Rows
from .local import Local
from .outputs import row_steps, variances
from .scoring import Sensitivity

_SAMPLE = 48
_CHUNK_NUMBERS = 2**22
"""On the host, the sample is taken in parts whose arrays are about this large."""
CROWDED = 0.9
"""ALO fails for a kinked loss once the rows at a kink are this share of the directions that the fit can move in."""


class _Response(NamedTuple):
    """For each set of the sample, how the coordinates, the predictions and the ℓ1 problem's gradient change."""

    theta: Any
    z: Any
    gradient: Any


def is_exact(problem: Problem) -> bool:
    """Whether one Newton step reaches the refit."""
    return problem.quadratic and not isinstance(problem.form, Sparse)


def sample(sizes: Any, count: int, xp: Any) -> tuple[Any, Any]:
    """Indices spaced evenly through the running sum of ``sizes``, and the weights that make sums over them unbiased."""
    if len(sizes) <= count:
        return xp.arange(len(sizes)), xp.ones_like(sizes)
    running = xp.cumsum(sizes)
    marks = running[-1] * ((np.arange(count) + 0.5) / count).astype(running.dtype)
    index = xp.searchsorted(running, marks) if xp is np else xp.sum(running[:-1] < marks[:, None], axis=1)
    index = xp.minimum(index, len(sizes) - 1)
    return index, running[-1] / count / xp.where(sizes[index] > 0, sizes[index], 1)


def estimated_error(local: Local, rows: Rows, sensitivity: Sensitivity, fraction: Any, groups: Sets | None) -> Any:
    """A cautious estimate of ALO's relative error."""
    xp = local.xp
    if local.support is None and local.problem.quadratic:
        return xp.zeros((), local.z.dtype)
    index, inflation = sample(sensitivity.gaps if groups is None else groups.sum(sensitivity.gaps), _SAMPLE, xp)
    chunks = [index]
    if xp is np:
        width = sum((local.support or local).problem.design.shape)
        chunks = np.array_split(index, min(len(index), 1 + len(index) * width // _CHUNK_NUMBERS))
    errors = xp.concatenate([_second_steps(local, rows, sensitivity, fraction, groups, each) for each in chunks], 1)
    errors = errors * inflation / xp.maximum(abs(sensitivity.values).sum(), xp.finfo(local.z.dtype).tiny)
    error = abs(errors.sum()) + 0.2 * abs(errors).sum()
    return error if xp is np else _unless_unfit(local, rows, error)


def _second_steps(
    local: Local, rows: Rows, sensitivity: Sensitivity, fraction: Any, groups: Sets | None, index: Any
) -> Any:
    """(causes, sets). What a second step changes in the metric of some sets."""
    xp = local.xp
    gone = xp.astype(index[:, None] == (xp.arange(len(local.z)) if groups is None else groups.labels), local.z.dtype)
    kept = 1 - gone * fraction
    if groups is None and local.problem.outputs is not None:
        steps = row_steps(local, index, fraction, fraction[:, None] * local.g, sensitivity.slopes)
        step, adjoint = (_respond(local, each, kept, None) for each in steps)
    elif groups is None:
        # A row's step and its metric's differ only in length.
        unit = _respond(local, local.whiten(index), kept, gone * (1 - fraction * rows.leverage))
        gain = (1 / (1 - fraction * rows.leverage))[index, None]
        step, adjoint = (
            _Response(*(None if part is None else part * (gain * force[index, None]) for part in unit))
            for force in (fraction * local.g, sensitivity.slopes)
        )
    else:
        step, adjoint = (
            _respond(
                local, steps_without(local, groups, force)[0][index], kept, None if force.ndim == 2 else gone * force
            )
            for force in (local.g, sensitivity.slopes)
        )

    parts = [] if local.problem.quadratic else [_bending(local, rows, step, adjoint, kept)]
    if local.support is not None:
        parts += [_leaving(local, step, adjoint), _entering(local, step, adjoint, kept)]
    return xp.stack(parts)


def _unless_unfit(local: Local, rows: Rows, error: Array) -> Array:
    """Infinite if the rows at a kink leave the fit no freedom, or if JAX misjudges a user's prox at the solution."""
    form, unfit = local.problem.form, jnp.array(False)
    if isinstance(local.problem, Rounded) and not local.problem.interpolates:
        free = local.root.any(axis=0).sum() - (form.held(local.theta) if isinstance(form, Softened) else 0)
        unfit = jnp.sum(rows.leverage * (local.d * local.problem.width > local.problem.weights / 2)) >= CROWDED * free
    if isinstance(form, Softened) and form.whole.term.supplied:
        v = form.whole.arguments(local.theta) + form.reach * form.duals
        unfit |= derivative_faults(form.whole.term.prox, v, form.reach * form.strength, abs(v).mean()).any()
    return jnp.where(unfit, jnp.inf, error)


def _respond(local: Local, steps: Any, kept: Any, forces: Any) -> _Response:
    theta = steps @ local.root
    z = local.problem.shift(theta)
    gradient = None if local.support is None else (kept * local.d * z - forces) @ local.support.problem.design.T
    return _Response(theta, z, gradient)


def _bending(local: Local, rows: Rows, step: _Response, adjoint: _Response, kept: Any) -> Any:
    """The change in the metric from the curvature of the loss and the penalty changing along the step."""
    bare = local.problem.replace(design=None, coarse=None, form=None)
    if isinstance(bare, Rounded):
        # A unit force moves a row by its q, unless it is at a kink, which it would first have to leave.
        q = variances(local)
        reach = jnp.where((rows.leverage > 0.5) & (local.g != 0), abs((rows.predictions - rows.fitted) / local.g), q)
        forces = jax.vmap(bare.remainders, (None, 0, None))(local.z, step.z, reach)
        errors = -jnp.where(kept * bare.weights == 0, 0, kept * adjoint.z * forces).sum(axis=1)
    else:
        errors = local.xp.asarray(_loss_remainder(bare, local.z, step.z, adjoint.z, kept))
    if not local.problem.form.quadratic:
        stiff = isinstance(local.problem.form, Softened)
        bare = bare.replace(
            form=(with_reach(local.problem, local.theta, local.d, local.root) if stiff else local.problem).form
        )
        errors = errors + local.xp.asarray(_penalty_remainder(bare, local.theta, step.theta, adjoint.theta))
    return errors


@compiled
def _loss_remainder(problem: Problem, z: Array, moves: Array, effects: Array, kept: Array) -> Array:
    (g, d), (next_g, next_d) = problem.derivatives(z), jax.vmap(problem.derivatives)(z + moves)
    kept, axes = (kept, (1,)) if z.ndim == 1 else (kept[:, :, None], (1, 2))
    bent = problem.bend(d, moves)
    remainders = jnp.where(kept * effects == 0, 0, kept * effects * (next_g - g - bent)).sum(axes)
    # Where the rows that held the step back have saturated by its end, the second step meets that much less curvature.
    curvature = abs(((1 - kept) * moves * g).sum(axes))
    lost = jnp.where(kept == 0, 0, kept * (bent - jax.vmap(problem.bend)(next_d, moves)) * moves).sum(axes)
    return -remainders / jnp.clip(1 - lost / jnp.where(curvature > 0, curvature, 1), 0.1, 1)


@compiled
def _penalty_remainder(problem: Problem, theta: Array, steps: Array, effects: Array) -> Array:
    # A prox may call LAPACK, which is kept unbatched.
    remainders = jax.vmap(lambda step: opaque(lambda form, *at: form.remainder(*at), problem.form, theta, step))(steps)
    return -problem.strength * (effects * remainders).sum(axis=1)


def _leaving(local: Local, step: _Response, adjoint: _Response) -> Any:
    """The change in the metric from stopping at 0 each coefficient that the step takes through it."""
    xp, support = local.xp, local.support
    assert support is not None and isinstance(support.problem.form, Sparse)
    l1, l2 = (support.problem.strength * part for part in (support.problem.form.l1, support.problem.form.ridge.l2))
    if support.index is None:
        # With far more active columns than rows, each one's curvature is nearly its penalty's alone.
        theta, variance = support.theta, (l2 > 0) / xp.where(l2 > 0, l2, 1)
        change, effect = -variance * step.gradient, -variance * adjoint.gradient
    else:
        theta, l1, variance = support.theta[support.index], l1[support.index], local.variances()
        change, effect = step.theta, adjoint.theta
    force = xp.clip(-xp.sign(theta) * (theta + change) / xp.where(variance > 0, variance, 1), 0, 2 * l1)
    return xp.sum(effect * xp.sign(theta) * force, axis=1)


def _entering(local: Local, step: _Response, adjoint: _Response, kept: Any) -> Any:
    """The change in the metric from one step of steepest descent in the columns whose gradient passes its bound."""
    xp, support = local.xp, local.support
    assert support is not None and isinstance(support.problem.form, Sparse)
    design, form, strength = support.problem.design, support.problem.form, support.problem.strength
    bounds = xp.where((support.theta == 0) & (strength * form.l1 > 0), strength * form.l1, xp.inf)
    gradient, l2 = design @ local.g + step.gradient, strength * form.ridge.l2
    excess = gradient - xp.clip(gradient, -bounds, bounds)
    if xp is np:
        used = excess.any(axis=0)
        design, l2, excess, adjoint = (
            design[used],
            l2[used],
            excess[:, used],
            adjoint._replace(gradient=adjoint.gradient[:, used]),
        )
    squares = local.squares(design) + l2
    direction = excess / xp.where(squares > 0, squares, 1)
    moves = direction @ design
    bent = kept * local.d * moves
    # The active columns move too, and take up what they can of the change.
    curvature = xp.sum(bent * moves, axis=1) - local.energy(bent) + direction**2 @ l2
    floor = 1e-3 * xp.sum(excess * direction, axis=1)
    length = 1e3 * floor / xp.where(floor > 0, xp.maximum(curvature, floor), 1)
    return length * xp.sum(direction * adjoint.gradient, axis=1)

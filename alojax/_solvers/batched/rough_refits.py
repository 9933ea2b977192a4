"""Refits to about two digits, for the check of ALO under a transformation, where compile time is the main cost.

The method is nonlinear conjugate gradients (Polak and Ribière 1969), preconditioned by the factor of the fit on all
rows, with one Newton step as its line search. For a single row the first step is ALO's. Under an ℓ1 penalty the
gradient is the subgradient of least norm, and a step stays in one orthant (Andrew and Gao 2007). The whole method is
one loop, which evaluates the loss in one place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, Numeric, anywhere, dot, greatest_of_each, put, ratio, total, totals, xp
from ..._backend.control import choose, while_loop
from ..._backend.precision import eps
from ..._linalg.factor import Factor
from ...penalties._forms import L1, Diagonal
from ..coupled.coupling import Curvature
from ..l1.active_set import support_of, uses_all_columns
from ..problem import Problem, SoftmaxProblem
from .own_scales import Rescaled

_STEPS, _GOAL = 100, 3e-3
"""A refit has converged once its preconditioned gradient has shrunk by the goal."""
_LONGEST, _BACKTRACK = 1e4, 1 / 4
"""A step is at most so many times as long as the full fit's curvature asks for, and shrinks by so much if it fails."""
_SPARE_COLUMNS = 256
"""Under an ℓ1 penalty, a batch works on the factor's columns and so many others."""


class Near(NamedTuple):
    """The fit on all rows: its solution, joined predictions and row curvatures, and the factor of its Hessian.

    Under an ℓ1 penalty the factor is that of the first ``size`` columns, with the support moved to the front unless
    that is all of them.
    """

    theta: Array
    predictions: Array
    d: Curvature
    factor: Factor
    size: int


class _RefitState(NamedTuple):
    """The last accepted point of each refit, and its next step. ``energy`` is ``gradientᵀ·G·gradient``."""

    theta: Array
    predictions: Array
    objective: Array
    gradient: Array
    energy: Array
    direction: Array
    step: Array


def solve_roughly(full: Problem, batch: Problem, near: Near, ratios: Array | None = None) -> tuple[Array, Array]:
    """The joined predictions of a batch of refits, and for each the share of its first gradient that is left.

    That share is 0 for a refit that converged. ``ratios`` are those of refits at their own scales. The factor may then
    overrate a curvature by the least of them squared, and so underrate the gradient that is left.
    """
    least = 1.0 if ratios is None else -greatest_of_each(-ratios, -1)
    batch, goal = batch if ratios is None else Rescaled.of(batch, ratios), _GOAL * least
    batch = SoftmaxProblem(**vars(batch)) if batch.loss.softmax else batch.near(near.d)
    if isinstance(batch.form, L1):
        predictions, energy, first_energy = _on_working_set(full, batch, near, goal)
    else:

        def preconditioned(theta: Array, gradient: Array) -> tuple[Array, Array]:
            return gradient, near.factor.solve(gradient)

        predictions, energy, first_energy = _descend(batch, near.theta, near.predictions, preconditioned, goal)
    left = xp.where(energy < np.inf, xp.minimum(xp.sqrt(ratio(energy, first_energy)), 1), 1) / least
    return predictions, xp.where(left > _GOAL, left, 0)


def _on_working_set(full: Problem, batch: Problem, near: Near, goal: Numeric) -> tuple[Array, Array, Array]:
    """`_descend` on the support and the columns nearest to entering. The last energy counts the other columns too."""
    form = batch.form
    assert isinstance(form, L1) and isinstance(full.form, L1)
    bounds, support = batch.strength[:, None] * form.l1, support_of(full, near.theta)
    inverse_diagonal = ratio(1, full.design.squares(xp.abs(full.diagonals(near.d))) + full.strength * full.form.rest.l2)

    def excess_at(predictions: Array) -> Array:
        """By how much each refit's gradient in each column passes its bound."""
        return xp.abs(batch.transposed_times(batch.slopes(batch.linear(predictions)))) - bounds

    is_whole = len(support) <= near.size + _SPARE_COLUMNS
    index: Any
    if uses_all_columns(full, near.size):
        index = slice(None)
    elif is_whole:
        index = xp.argsort(~support, stable=True)
    else:
        fitted = xp.broadcast_to(near.predictions, (len(bounds), *near.predictions.shape))
        nearness = xp.where(inverse_diagonal > 0, excess_at(fitted).max(axis=0) * xp.sqrt(inverse_diagonal), -np.inf)
        index = xp.argsort(-xp.where(support, np.inf, nearness), stable=True)[: near.size + _SPARE_COLUMNS]
    l1, start = bounds[:, index], near.theta[index]

    def preconditioned(theta: Array, gradient: Array) -> tuple[Array, Array]:
        """The preconditioner is diagonal off the support."""
        gradient = xp.where(theta == 0, gradient - xp.clip(gradient, -l1, l1), gradient + l1 * xp.sign(theta))
        kept = support[index] & ((theta != 0) | (l1 == 0))
        solved = near.factor.solve(xp.where(kept, gradient, 0)[:, : near.size])
        solved = xp.pad(solved, ((0, 0), (0, len(start) - near.size)))
        return gradient, xp.where(kept, solved, inverse_diagonal[index] * gradient)

    own = form.replace(rest=Diagonal(form.rest.l2[..., index]), l1=form.l1[..., index])
    part = batch.replace(design=full.design.columns(index), form=own)
    predictions, energy, first_energy = _descend(part, start, near.predictions, preconditioned, goal)
    if not is_whole:
        energy += total(xp.maximum(excess_at(predictions), 0) ** 2 * put(inverse_diagonal, index, 0))
    return predictions, energy, first_energy


def _descend(
    batch: Problem,
    theta: Array,
    predictions: Array,
    preconditioned: Callable[[Array, Array], tuple[Array, Array]],
    goal: Numeric,
) -> tuple[Array, Array, Array]:
    """The last predictions, and the last and the first energy.

    ``preconditioned`` takes coordinates and the smooth part's gradient. It returns the subgradient v, and ``G·v``.
    """
    form, count = batch.form, len(batch.weights)

    def advance(state: tuple[_RefitState, Array, Array]) -> tuple[_RefitState, Array, Array]:
        last, first_energy, steps = state
        theta, z = last.theta + last.step, batch.linear(last.predictions) + batch.shift(last.step)
        values, g, d = batch.terms(z)
        loss, magnitude = totals(values, xp.abs(values))
        penalty = batch.strength * form.value(theta)
        gradient, solved = preconditioned(theta, batch.gradient(theta, g))
        previous = xp.where(theta == 0, 0, last.direction) if isinstance(form, L1) else last.direction

        energy, overlap, uphill = totals(gradient * solved, last.gradient * solved, gradient * previous)
        momentum = xp.maximum(ratio(energy - overlap, last.energy), 0)
        momentum = xp.where(momentum * uphill < energy / 2, momentum, 0)  # so that the direction descends
        direction, slope = momentum[:, None] * previous - solved, momentum * uphill - energy

        def curvature_along(move: Array) -> Array:
            shift = batch.shift(move)
            by_penalty = batch.strength * dot(form.hessian_times(theta, move), move)
            return batch.inner(batch.curvature_times(d, shift), shift) + by_penalty

        length = ratio(-slope, xp.maximum(xp.abs(curvature_along(direction)), -slope / _LONGEST))
        step = length[:, None] * direction
        if isinstance(form, L1):
            # Either stop at the first coefficient that reaches 0, or hold at 0 all that would cross it.
            reach = xp.where((batch.strength[:, None] * form.l1 > 0) & (theta * step < 0), -theta / step, np.inf)
            share = -greatest_of_each(-reach, -1)
            stopped = xp.where(reach <= share[:, None], -theta, share[:, None] * step)
            held = xp.where(reach <= 1, -theta, step)
            holds = dot(gradient, held) + curvature_along(held) / 2 < slope * length * share * (1 - share / 2)
            step = xp.where(holds[:, None], held, stopped)

        point = _RefitState(theta, batch.joined(z, d), loss + penalty, gradient, energy, direction, step)
        if not batch.quadratic:  # or the line search is exact, and every step descends
            lower = point.objective <= last.objective + 64 * eps() * (magnitude + xp.abs(penalty))
            point = choose(lower, point, last._replace(step=_BACKTRACK * last.step))
        return point, xp.where(steps == 0, energy, first_energy), steps + 1

    def unfinished(state: tuple[_RefitState, Array, Array]) -> Array:
        point, first_energy, steps = state
        return (steps == 0) | ((steps < _STEPS) & anywhere(point.energy > goal**2 * first_energy))

    theta, predictions = (xp.broadcast_to(each, (count, *each.shape)) for each in (theta, predictions))
    none, zero = xp.zeros_like(theta), xp.zeros(count, theta.dtype)
    start = _RefitState(theta, predictions, zero + np.inf, none, zero + np.inf, none, none)
    end, first_energy, _ = while_loop(unfinished, advance, (start, zero, xp.zeros((), int)))
    return end.predictions, end.energy, first_energy

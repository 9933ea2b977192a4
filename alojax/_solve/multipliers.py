"""The method of multipliers with semismooth Newton steps (Li, Sun and Toh 2018), for any loss and penalty with a prox.

Newton's method minimizes the rounded problem of `envelope`. The forces in its springs then become their preloads, and
the springs are made stiffer. The preloads stop changing exactly when the optimality conditions hold.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._batch import cond
from .._curvature.factor import equilibrate
from .._curvature.gram import gram
from .._curvature.hessian import loss_hessian
from .._precision import by_precision, eps
from .._problem import Problem
from .._sets import row_sums
from .accelerated import accelerate, is_worth_accelerating
from .envelope import (
    Duals,
    Rounded,
    Softened,
    Units,
    first_duals,
    forces_of,
    on_structure,
    rounded,
    steepest,
    stiff,
    units_of,
)

_WARM_SOFTNESS, _PATIENCE = 1e-2, 8


class _State(NamedTuple):
    """``breach`` is the energy of the last change of the preloads, and ``inner`` counts the steps since."""

    theta: Array
    rows: Any
    forces: Any
    softness: Array
    breach: Array
    inner: Array
    damping: Array
    steps: Array
    converged: Array


def solve_by_multipliers(
    problem: Problem, theta: Array, duals: Duals | None, cold: Array
) -> tuple[Array, Duals, Array]:
    """The optimum, its multipliers, and whether it converged."""
    duals = first_duals(problem, theta) if duals is None else duals
    softness = jnp.where(cold, 1.0, _WARM_SOFTNESS)
    if is_worth_accelerating(problem):
        theta, settled = accelerate(problem, theta)
        if problem.lean:
            return theta, duals, settled
        softness, cold = jnp.where(settled, _stiff_enough(problem), _WARM_SOFTNESS), jnp.array(False)

    units, forces, zero = units_of(problem, theta, duals), forces_of(problem, theta, duals), jnp.zeros((), int)
    forces, damping = forces if forces is None else jnp.where(cold, 0, forces), jnp.where(cold, 1e-4, 1e-8)
    start = _State(theta, duals.rows, forces, softness, jnp.full((), jnp.inf), zero, damping, zero, jnp.array(False))
    end = lax.while_loop(
        lambda state: ~state.converged & (state.steps < 500 + 4 * problem.coordinates) & (state.damping < 1e12),
        lambda state: _iterate(problem, _following(problem, units, start, state), state),
        start,
    )
    if duals.terms is not None:
        terms = end.forces / jnp.where(problem.strength > 0, problem.strength, 1)
        return end.theta, Duals(end.rows, terms), end.converged
    last = rounded(problem, end.rows, end.forces, units, end.softness)
    return on_structure(last, end.theta), Duals(end.rows, None), end.converged


def _stiff_enough(problem: Problem) -> float:
    """Stiffer springs would round away the weak directions of ill-conditioned data. A row, though, must end on its
    kink as closely as the springs that ALO uses can tell."""
    return stiff() if problem.loss.kinked else by_precision(1e-4, 1e-2)


def _following(problem: Problem, units: Units, start: _State, state: _State) -> Units:
    """Under a kinked loss the units follow the multipliers, which a weak penalty can make tiny."""
    if not problem.loss.kinked:
        return units
    ratio = steepest(problem, state.rows) / steepest(problem, start.rows)
    penalty = abs(problem.strength * problem.form.diagonal(start.theta))
    return Units(units.width / ratio, ratio * (units.curvatures - penalty) + penalty, ratio * units.energy)


def _iterate(problem: Problem, units: Units, state: _State) -> _State:
    """One Newton step and, if that solves the rounded problem well enough, new preloads."""
    smooth = rounded(problem, state.rows, state.forces, units, state.softness)
    theta, remaining, factored = _newton_step(smooth, state.theta, state.damping * units.curvatures)
    rows, forces, breach, noise = _preloads(smooth, theta)

    enough, stiffest = _stiff_enough(problem), by_precision(1e-13, 1e-5)
    # Rounding that is not accounted for shows as steps or stiffness that no longer help.
    stuck = (state.inner >= _PATIENCE) | (state.softness <= stiffest)
    share = jnp.where(stuck, by_precision(1e-14, 1e-8), by_precision(1e-19, 1e-11))
    goal = share * units.energy + noise + (4 * eps()) ** 2 * units.curvatures @ theta**2
    solved = factored & (remaining <= 0.01 * breach + goal)

    floor = jnp.where(breach > 0.1 * state.breach, stiffest, jnp.minimum(enough, state.softness))
    shrinking = jnp.where(state.inner == 0, 0.02, jnp.where(state.inner < 6, 0.1, 0.3))
    softer = jnp.maximum(state.softness * shrinking, jnp.where(state.softness > enough, enough, floor))
    taken = state._replace(rows=rows, forces=forces, softness=softer, breach=breach, inner=0 * state.inner)
    following = jax.tree.map(functools.partial(jnp.where, solved), taken, state._replace(inner=state.inner + 1))
    relaxed = jnp.maximum(state.damping / 8, by_precision(1e-14, 1e-7))
    return following._replace(
        theta=theta,
        damping=jnp.where(factored, relaxed, jnp.maximum(64 * state.damping, by_precision(1e-10, 1e-5))),
        steps=state.steps + 1,
        converged=solved & (remaining + breach <= goal) & (state.softness <= 1.01 * enough) & (state.damping < 1e-3),
    )


def _newton_step(smooth: Problem, theta: Array, damping: Array) -> tuple[Array, Array, Array]:
    """The next point, the energy that another step could gain, and whether the Hessian could be factored."""
    z = smooth.predict(theta)
    g, d = smooth.derivatives(z)
    identity = jnp.eye(len(theta))
    scaled, scale = equilibrate(_loss_hessian(smooth, d) + smooth.penalty_hessian(theta) + damping * identity)
    lower = lax.linalg.cholesky(scaled + 4 * eps() * len(theta) ** 0.5 * identity, symmetrize_input=False)

    def solve(vector: Array) -> Array:
        return scale * jax.scipy.linalg.cho_solve((lower, True), scale * vector)

    gradient = smooth.gradient(theta, g)
    direction = -solve(gradient)
    factored = jnp.isfinite(direction).all()
    direction = jnp.where(factored, direction, 0)
    shift = smooth.shift(direction)

    def slope_at(length: Array) -> Array:
        penalty = smooth.strength * smooth.form.gradient(theta + length * direction)
        return jnp.vdot(smooth.slopes(z + length * shift), shift) + penalty @ direction

    length = _where_level(slope_at, gradient @ direction)
    theta = theta + length * direction
    gradient = smooth.gradient(theta, smooth.slopes(z + length * shift))
    return theta, gradient @ solve(gradient), factored


def _loss_hessian(smooth: Problem, d: Array) -> Array:
    """Once the springs of a kinked loss are stiff, few rows have any curvature."""
    few = 2 * len(smooth.design)
    if not smooth.loss.kinked or len(d) < 3 * few:
        return loss_hessian(smooth, d)

    def of_few() -> Array:
        (rows,) = jnp.nonzero(d, size=few, fill_value=len(d))
        return gram(*(array.at[..., rows].get(mode="fill", fill_value=0) for array in (smooth.design, d)))

    return cond(jnp.count_nonzero(d) <= few, of_few, lambda: loss_hessian(smooth, d))


class _Bracket(NamedTuple):
    """Two lengths with their slopes, the last length tried, and the count of trials."""

    lengths: Array
    slopes: Array
    length: Array
    trials: Array
    done: Array


def _where_level(slope_at: Any, initial: Array) -> Array:
    """A length up to 1 at which the slope has nearly risen to 0. Halving until the objective falls would step over
    the narrow range in which a spring acts, again and again."""

    def narrow(bracket: _Bracket) -> _Bracket:
        (low, high), (falling, rising) = bracket.lengths, bracket.slopes
        secant = low + (high - low) * falling / (falling - rising)
        middle = jnp.where(low > 0, (low + high) / 2, high / 4)
        length = jnp.where((bracket.trials % 2 == 1) & (secant > low) & (secant < high), secant, middle)
        length = jnp.where(bracket.trials == 0, 1, length)
        slope = slope_at(length)
        side = jnp.arange(2) == ~(slope <= 0)
        level = (abs(slope) <= 0.05 * abs(initial)) | ((length == 1) & (slope <= 0))
        lengths, slopes = jnp.where(side, length, bracket.lengths), jnp.where(side, slope, bracket.slopes)
        done = level | (lengths[1] - lengths[0] <= 4 * eps() * lengths[1]) | (bracket.trials > 100)
        return _Bracket(lengths, slopes, jnp.where(level, length, lengths[0]), bracket.trials + 1, done)

    start = _Bracket(jnp.arange(2.0), jnp.stack([initial, jnp.inf]), jnp.zeros(()), jnp.zeros((), int), ~(initial < 0))
    return lax.while_loop(lambda bracket: ~bracket.done, narrow, start).length


def _preloads(smooth: Problem, theta: Array) -> tuple[Any, Any, Array, Array]:
    """The forces in the springs, the energy of their change, and how much of that rounding may explain."""
    rows = forces = None
    breach = size = jnp.zeros(())
    if isinstance(smooth, Rounded):
        z = smooth.predict(theta)
        level = jnp.sqrt(jnp.average((z - smooth.offset) ** 2, weights=smooth.weights))
        rows, stiffness = jax.jvp(smooth.unit_slopes, (z,), (jnp.ones_like(z),))
        breach += smooth.width * smooth.weights @ (rows - smooth.duals) ** 2
        size += smooth.weights @ (stiffness * z**2) + stiffness @ smooth.weights * level**2
    if isinstance(form := smooth.form, Softened):
        forces = form.forces(form.whole.arguments(theta))
        breach += form.step * row_sums((forces - form.duals) ** 2).sum()
        coef = theta.reshape(-1, len(smooth.design))[:, : form.whole.columns]
        size += jnp.sum(coef**2) / form.step + form.step * jnp.sum(forces**2)
    return rows, forces, breach, (4 * eps()) ** 2 * size

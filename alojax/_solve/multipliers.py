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
from .envelope import Duals, Rounded, Softened, first_duals, forces_of, rounded, stiff, units_of, width_of
from .newton import tolerance

_WARM_SOFTNESS = 1e-2


class _State(NamedTuple):
    """``breach`` is the energy of the last change of the preloads, and ``inner`` counts the steps since."""

    theta: Array
    rows: Any
    forces: Any
    softness: Array
    damping: Array
    breach: Array
    inner: Array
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
        softness, cold = jnp.where(settled, stiff(), _WARM_SOFTNESS), jnp.array(False)
    mapped, softest = duals.terms is not None, by_precision(1e-13, 1e-5)
    least_damping, limit = by_precision(1e-12, 1e-6), 300 + 4 * problem.coordinates
    first, penalty = units_of(problem, theta, duals), abs(problem.strength * problem.form.diagonal(theta))

    def iterate(state: _State) -> _State:
        # Under a kinked loss the units follow the multipliers, which a weak penalty can make tiny.
        units = first._replace(width=width_of(problem, state.rows)) if problem.loss.kinked else first
        ratio = jnp.minimum(first.width / units.width, 1)
        units = units._replace(curvatures=ratio * (first.curvatures - penalty) + penalty, energy=ratio * first.energy)
        smooth = rounded(problem, state.rows, state.forces, units, state.softness)
        theta, remaining, factored = _newton_step(smooth, state.theta, state.damping * units.curvatures)
        rows, forces, breach, noise = _preloads(smooth, theta)

        slopes = units.curvatures.reshape(-1, len(problem.design)).at[:, -1].multiply(not problem.intercept)
        energy = units.energy + slopes.ravel() @ theta**2
        goal = by_precision(1e-18, 1e-10) * energy + noise + (4 * eps()) ** 2 * units.curvatures @ theta**2
        solved = factored & (remaining <= 0.01 * breach + goal)
        goal = jnp.where(state.softness <= softest, jnp.maximum(goal, tolerance() ** 2 * energy), goal)
        # Past the stiffness that is needed, more only helps if the preloads are slow to settle.
        floor = jnp.where(breach > 0.1 * state.breach, softest, jnp.minimum(stiff(), state.softness))
        softer = jnp.maximum(
            state.softness * jnp.where(state.inner == 0, 0.02, jnp.where(state.inner < 6, 0.1, 0.3)), floor
        )
        kept = (state.rows, state.forces, state.softness, state.breach, state.inner + 1)
        rows, forces, softness, last, inner = jax.tree.map(
            functools.partial(jnp.where, solved), (rows, forces, softer, breach, 0), kept
        )
        damping = jnp.where(
            factored, jnp.maximum(state.damping / 8, least_damping), jnp.maximum(64 * state.damping, 1e-6)
        )
        converged = solved & (remaining + breach <= goal) & (state.softness <= 1.01 * stiff()) & (state.damping < 1e-3)
        return _State(theta, rows, forces, softness, damping, last, inner, state.steps + 1, converged)

    def unfinished(state: _State) -> Array:
        return ~state.converged & (state.steps < limit) & (state.damping < 1e12)

    zero, forces = jnp.zeros((), int), forces_of(problem, theta, duals)
    forces = forces if forces is None else jnp.where(cold, 0, forces)
    damping = jnp.where(cold, 1e-4, 1e-8)
    start = _State(theta, duals.rows, forces, softness, damping, jnp.full((), jnp.inf), zero, zero, jnp.array(False))
    end = lax.while_loop(unfinished, iterate, start)
    terms = end.forces / jnp.where(problem.strength > 0, problem.strength, 1) if mapped else None
    return end.theta, Duals(end.rows, terms), end.converged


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

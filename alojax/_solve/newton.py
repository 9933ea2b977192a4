"""The damped Newton iteration that every general solver shares. A solver only proposes steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import by_precision, eps
from .._problem import Problem

_PATIENCE = 25
"""Iterations in a row that may leave the objective unchanged, as when it has no minimum."""


def tolerance() -> float:
    """The optimality test: a Newton step changes the predictions by less than this, by `relative_size`.

    Solvers go on to the far smaller `_goal` unless rounding stops them.
    """
    return by_precision(1e-5, 2e-3)


def _goal() -> float:
    return by_precision(1e-7, 1e-4)


class Step(NamedTuple):
    """A proposed move.

    Attributes
    ----------
    direction, shift
        The change in the coordinates, and in the predictions.
    l1_slope
        The change in the ℓ1 term, which is linear along the move.
    exact
        Whether this is the true Newton step, so that its being small proves optimality.
    trouble
        Whether the quadratic model had no minimum.
    memory
        What the solver keeps for its next step.
    """

    direction: Array
    shift: Array
    l1_slope: Array
    exact: Array
    trouble: Array
    memory: Any


Propose = Callable[[Array, Array, Array, Array, Any], Step]
"""(theta, gradient, row curvatures, whether the last step was small, memory) -> step."""


class _State(NamedTuple):
    theta: Array
    z: Array
    damping: Array
    size: Array
    near: Array
    idle: Array
    count: Array
    converged: Array
    memory: Any


def cold_start(problem: Problem) -> Array:
    """Zero coefficients, and the best of a few intercepts that suit identity and log links at any scale of y."""
    theta = jnp.zeros(len(problem.design))
    if not problem.intercept:
        return theta
    y, weights, offset = problem.y, problem.weights, problem.offset
    means = jnp.stack([0.0, weights @ (y - offset) / weights.sum(), jnp.log(weights @ y / (weights @ jnp.exp(offset)))])
    # Outliers can drag the mean to where a saturating loss is flat, so some rows stand as well.
    candidates = jnp.concatenate([means, (y - offset)[np.linspace(0, len(y) - 1, 9).astype(int)]])
    values = jax.vmap(lambda intercept: problem.losses(offset + intercept).sum())(candidates)
    return theta.at[-1].set(candidates[jnp.argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))])


def safe_curvature(problem: Problem, z: Array, g: Array, d: Array) -> Array:
    """``d``, raised where the loss is flat or concave to the weights of iteratively reweighted least squares."""
    residual = abs(problem.y - z)
    spread = residual + 0.1 * (problem.weights @ residual) / problem.weights.sum()
    return jnp.maximum(d, jnp.where(spread > 0, abs(g) / spread, 0))


def relative_size(problem: Problem, z: Array, g: Array, d: Array, shift: Array) -> Array:
    """The root mean square of ``shift`` over the spread of the predictions and residuals, in the units of z."""
    share = problem.weights / problem.weights.sum()
    fitted = z - problem.offset
    columns = jnp.stack([shift, fitted - share @ fitted, problem.y, z])
    step, spread, labels, level = jnp.sqrt(jnp.sum(jnp.where(share > 0, share * columns**2, 0), axis=1))
    residual = jnp.fmin(abs(g).sum() / abs(d).sum(), 1 + labels)
    return jnp.where(step == 0, 0, step / (spread + residual + 10 * eps() / tolerance() * level))


def minimize(
    problem: Problem, theta: Array, cold: Array, propose: Propose, memory: Any, limit: int
) -> tuple[Array, Any, Array]:
    """Iterate from ``theta``. Returns the last point, the solver's memory, and whether the iteration converged."""

    def iterate(state: _State) -> _State:
        g, d = problem.derivatives(state.z)
        damping = state.damping
        curvature = d
        if not problem.loss.quadratic:
            safe = safe_curvature(problem, state.z, g, d)
            # Far from the optimum, a loss that is flat or concave on some rows says little about where to go.
            damping = jnp.where(cold & (state.count == 0) & (d < 1e-3 * safe).any(), 1.0, damping)
            curvature = d + damping * (safe - d)
        step = propose(state.theta, problem.gradient(state.theta, g), curvature, state.near, state.memory)

        size = relative_size(problem, state.z, g, curvature, step.shift)
        near = (size < _goal()) | ((size < tolerance()) & (size > state.size / 2))
        enough = (size < tolerance()) & (near | state.near)
        length, gained = (jnp.ones(()), ~enough) if problem.quadratic else _line_search(problem, state, step)
        relaxed = jnp.where(near, 0, damping / 5)
        return _State(
            theta=jnp.where(length > 0, state.theta + length * step.direction, state.theta),
            z=jnp.where(length > 0, state.z + length * step.shift, state.z),
            damping=jnp.where(step.trouble | ((length < 0.2) & ~near), jnp.clip(25 * damping, 1e-2, 1), relaxed),
            size=size,
            near=near,
            idle=jnp.where(gained & jnp.isfinite(size), 0, state.idle + 1),
            count=state.count + 1,
            converged=step.exact & enough & ((damping == 0) | problem.loss.quadratic),
            memory=step.memory,
        )

    def unfinished(state: _State) -> Array:
        return ~state.converged & (state.count < limit) & (state.idle < _PATIENCE)

    no, zero = jnp.array(False), jnp.zeros((), int)
    start = _State(theta, problem.predict(theta), jnp.zeros(()), jnp.full((), jnp.inf), no, zero, zero, no, memory)
    end = lax.while_loop(unfinished, iterate, start)
    return end.theta, end.memory, end.converged


def _line_search(problem: Problem, state: _State, step: Step) -> tuple[Array, Array]:
    """A step length that lowers the objective, or 0, and whether it did so by more than rounding."""

    def objective(length: Array) -> tuple[Array, Array]:
        losses = problem.losses(state.z + length * step.shift)
        penalty = problem.strength * problem.form.smooth(state.theta + length * step.direction)
        return losses.sum() + penalty + length * step.l1_slope, abs(losses).sum() + abs(penalty)

    def probe(length: Array) -> tuple[Array, Array, Array]:
        return jax.jvp(objective, (length,), (jnp.ones(()),), has_aux=True)

    start, slope, magnitude = probe(jnp.zeros(()))

    def halve(trial: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length = trial[0] / 2
        value, slope_there, _ = probe(length)
        # Close to the optimum the decrease drowns in rounding, but the slope still shows that it did not overshoot.
        level = (value <= start + eps() ** 0.5 * magnitude) & (slope_there <= abs(slope) / 2)
        return length, value, jnp.isfinite(value) & ((value <= start + 1e-4 * length * slope) | level)

    first = (jnp.full((), 2.0), start, jnp.array(False))
    length, value, accepted = lax.while_loop(lambda trial: ~trial[2] & (trial[0] > 1e-30), halve, first)
    floor = eps() * jnp.maximum(magnitude, eps() * problem.weights.sum() * (problem.strength == 0))
    return jnp.where(accepted, length, 0), accepted & (start - value > floor)

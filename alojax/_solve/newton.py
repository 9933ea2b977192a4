"""The damped Newton iteration that every general solver shares. A solver only proposes steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._batch import totals
from .._precision import by_precision, eps
from .._problem import Problem
from .._shards import row_of


def tolerance() -> float:
    """The optimality test: a Newton step changes the predictions by less than this, by `relative_size`.

    Solvers go on to the far smaller `_goal` unless rounding stops them.
    """
    return by_precision(1e-5, 2e-3)


def _goal(problem: Problem) -> float:
    """A step this small calls for the last factor, which need be no nearer the optimum than it is accurate."""
    if problem.coarse is not None:
        return 2e-4
    return by_precision(1e-7 if problem.lean else 1e-9, 1e-4)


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
    steps: Array
    converged: Array
    memory: Any


def cold_start(problem: Problem) -> Array:
    """Zero coefficients, and the best of a few intercepts that suit identity and log links at any scale of y."""
    theta = jnp.zeros(problem.coordinates)
    if not problem.intercept or problem.outputs is not None:
        return theta
    y, weights, offset = problem.y, problem.weights, problem.offset
    means = jnp.stack([0.0, weights @ (y - offset) / weights.sum(), jnp.log(weights @ y / (weights @ jnp.exp(offset)))])
    # Outliers can drag the mean to where a saturating loss is flat, so some rows stand as well.
    candidates = jnp.concatenate([means, (y - offset)[np.linspace(0, len(y) - 1, 9).astype(int)]])
    values = jax.vmap(lambda intercept: problem.losses(offset + intercept).sum())(candidates)
    return theta.at[-1].set(candidates[jnp.argmin(jnp.where(jnp.isfinite(values + candidates), values, jnp.inf))])


def safe_curvature(problem: Problem, z: Array, g: Array, d: Array) -> Array:
    """``d``, raised where the loss is flat or concave to the weights of iteratively reweighted least squares."""
    if problem.loss.quadratic:
        return d
    if d.ndim == 3:
        return _safe_blocks(problem, z, g, d)
    residual = abs(problem.y - z)
    total, weight = totals(problem.weights * residual, problem.weights)
    spread = residual + 0.1 * total / weight
    return jnp.maximum(d, jnp.where(spread > 0, abs(g) / spread, 0))


def _safe_blocks(problem: Problem, z: Array, g: Array, d: Array) -> Array:
    """With each diagonal raised until it dominates, in whatever units the outputs have."""
    values, identity = abs(problem.losses(z)), jnp.eye(d.shape[1])
    spread = (values + problem.weights * values.sum() / problem.weights.sum())[:, None]
    own = jnp.maximum(abs(_diagonals(d)), jnp.where(spread > 0, g**2 / spread, 0))
    roots = jnp.where(own > 0, lax.rsqrt(own), 0)
    others = jnp.sum(abs(d) * (1 - identity) * roots[:, None], axis=2) * roots
    return d * (1 - identity) + (own * jnp.maximum(1.1 * others, 1))[:, None] * identity


def _diagonals(d: Array) -> Array:
    return d if d.ndim == 1 else jnp.diagonal(d, axis1=1, axis2=2)


def relative_size(problem: Problem, z: Array, g: Array, d: Array, shift: Array) -> Array:
    """The root mean square of ``shift`` over the spread of the predictions and residuals, in the units of z."""
    if problem.outputs is not None:
        labels = (
            problem.y if problem.y.shape == z.shape else abs(problem.y).reshape(len(z), -1).max(axis=1, keepdims=True)
        )
        columns = jnp.broadcast_arrays(labels, problem.offset, z, g, _diagonals(d).reshape(len(z), -1), shift)
        return jax.vmap(lambda y, offset, *rest: relative_size(problem.replace(y=y, offset=offset), *rest), 1)(
            *columns
        ).max()
    weights, fitted = problem.weights, z - problem.offset
    # The intercept's level is taken off roughly, by a row that counts, so that the variance does not cancel.
    fitted -= row_of(fitted, jnp.argmax(weights))
    terms = (jnp.where(weights > 0, weights * term, 0) for term in (fitted, fitted**2, shift**2, problem.y**2, z**2))
    weight, slopes, curvatures, mean, *squares = totals(weights, abs(g), abs(d), *terms)
    spread = jnp.sqrt(jnp.maximum(squares[0] / weight - (mean / weight) ** 2, 0))
    step, labels, level = (jnp.sqrt(square / weight) for square in squares[1:])
    residual = jnp.fmin(slopes / curvatures, 1 + labels)
    return jnp.where(step == 0, 0, step / (spread + residual + 10 * eps() / tolerance() * level))


def minimize(
    problem: Problem, theta: Array, cold: Array, propose: Propose, memory: Any, limit: int
) -> tuple[Array, Any, Array]:
    """Iterate from ``theta``. Returns the last point, the solver's memory, and whether the iteration converged."""
    # How many iterations in a row may leave the objective unchanged, as when it has no minimum.
    patience = 3 if problem.lean else 25

    def iterate(state: _State) -> _State:
        g, d = problem.derivatives(state.z)
        damping = state.damping
        curvature = d
        if not problem.loss.quadratic:
            safe = safe_curvature(problem, state.z, g, d)
            # Far from the optimum, a loss that is flat or concave on some rows says little about where to go.
            flat, _ = totals(1.0 * (_diagonals(d) < 1e-3 * _diagonals(safe)).ravel(), _diagonals(d).ravel())
            damping = jnp.where(cold & (state.steps == 0) & (flat > 0), 1.0, damping)
            curvature = d + damping * (safe - d)
        step = propose(state.theta, problem.gradient(state.theta, g), curvature, state.near, state.memory)

        size = relative_size(problem, state.z, g, curvature, step.shift)
        # Steps also stop shrinking in a loss that is nearly kinked, but only rounding stops the objective falling.
        stalled = (size > state.size / 2) & ((state.idle > 0) | problem.quadratic)
        near = (size < _goal(problem)) | ((size < tolerance()) & stalled)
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
            steps=state.steps + 1,
            converged=step.exact & enough & ((damping == 0) | problem.loss.quadratic),
            memory=step.memory,
        )

    def unfinished(state: _State) -> Array:
        return ~state.converged & (state.steps < limit) & (state.idle < patience)

    no, zero = jnp.array(False), jnp.zeros((), int)
    start = _State(theta, problem.predict(theta), jnp.zeros(()), jnp.full((), jnp.inf), no, zero, zero, no, memory)
    end = lax.while_loop(unfinished, iterate, start)
    return end.theta, end.memory, end.converged


class _Trial(NamedTuple):
    """A step length, and the objective, its slope and the size of its terms: there, and at length 0."""

    length: Array
    here: Array
    origin: Array
    accepted: Array


def _line_search(problem: Problem, state: _State, step: Step) -> tuple[Array, Array]:
    """A step length that lowers the objective, or 0, and whether it did so by more than rounding."""

    def probe(length: Array) -> Array:
        losses, slopes = jax.jvp(problem.losses, (state.z + length * step.shift,), (step.shift,))
        loss, slope, magnitude = totals(losses, slopes, abs(losses))
        penalty, rate = problem.form.along(state.theta + length * step.direction, step.direction)
        penalty, rate = problem.strength * penalty, problem.strength * rate
        return jnp.stack(
            [loss + penalty + length * step.l1_slope, slope + rate + step.l1_slope, magnitude + abs(penalty)]
        )

    def shorten(trial: _Trial) -> _Trial:
        # The first pass is at length 0, so that one compiled probe serves both.
        length = jnp.where(trial.length < 0, 0, jnp.where(trial.length == 0, 1, trial.length / 2))
        here = probe(length)
        start, slope, magnitude = origin = jnp.where(length == 0, here, trial.origin)
        # Close to the optimum the decrease drowns in rounding, but the slope still shows that it did not overshoot.
        level = (here[0] <= start + eps() ** 0.5 * magnitude) & (here[1] <= abs(slope) / 2)
        lower = (here[0] <= start + 1e-4 * length * slope) | level
        return _Trial(length, here, origin, (length > 0) & jnp.isfinite(here[0]) & lower)

    def rejected(trial: _Trial) -> Array:
        return ~trial.accepted & ((trial.length <= 0) | (trial.length > 1e-30))

    end = lax.while_loop(rejected, shorten, _Trial(-jnp.ones(()), jnp.zeros(3), jnp.zeros(3), jnp.array(False)))
    # Without a penalty, a loss that falls towards 0 for ever has stopped gaining once it is below rounding.
    floor = eps() * jnp.maximum(end.origin[2], eps() * len(state.z) * (problem.strength == 0))
    return jnp.where(end.accepted, end.length, 0), end.accepted & (end.origin[0] - end.here[0] > floor)

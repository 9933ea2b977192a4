"""The damped Newton iteration of the smooth and ℓ1 solvers, for one problem or a batch.

A solver supplies a function that proposes steps. This module has the damping, the line search and the stopping rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import Array, Numeric, dot, overwrite, total, totals, weighted_totals, xp
from .._backend.control import batched_loop, choose, if_needed
from .._backend.lapack import diagonally_dominant
from .._backend.precision import by_precision, eps
from .._model.loss import LossTerms
from .coupled.coupling import Coupled, Curvature, is_settled
from .coupled.profile import has_collapsed, lacks_an_outcome, total_curvature
from .problem import Problem, SoftmaxProblem, Weighting

ARMIJO, _SHORTEST, _SHRINKING = 1e-4, 1e-30, 1.5
_SHORTEST_PROFILED = 1e-6
"""With shared parameters each trial needs an inner minimization, so the line search gives up sooner."""


def tolerance() -> float:
    """The largest `relative_size` of a Newton step that passes the optimality test.

    Solvers continue to a far smaller goal, unless rounding error stops them.
    """
    return by_precision(1e-5, 2e-3)


class Stopping(NamedTuple):
    """The stopping rule of `minimize`.

    Attributes
    ----------
    goal
        After a step below this `relative_size`, one more is taken.
    steps, patience
        The most steps in all, and the most consecutive ones without a decrease, as when there is no minimum.
    size
        A replacement for `relative_size`. The iteration then ends at a step that is below the goal and less than half
        the previous one.
    """

    goal: float
    steps: int
    patience: int
    size: Callable[[Problem, Array, Array, Array, Array], Array] | None = None


class Step(NamedTuple):
    """A proposed move.

    Attributes
    ----------
    direction, shift
        The change in the coordinates, and in the predictions.
    l1_slope
        The change in the ℓ1 term, which is linear along the move.
    exact
        Whether this is the exact Newton step, so that a small size proves optimality.
    trouble
        Whether the quadratic model had no minimum.
    memory
        State that the solver passes to its next step.
    """

    direction: Array
    shift: Array
    l1_slope: Array
    exact: Array
    trouble: Array
    memory: Any


Propose = Callable[[Problem, Array, Array, Array, Array, Any], Step]
"""(problem, theta, gradient, row curvatures, whether the last step was small, memory) -> step."""


class Position(NamedTuple):
    """Coordinates, their predictions, and the loss there."""

    theta: Array
    z: Array
    terms: LossTerms


class _NewtonState(NamedTuple):
    """``size`` is the last step's, ``near`` says if it met the goal, and ``idle`` counts steps with no decrease."""

    point: Position
    damping: Array
    size: Array
    near: Array
    idle: Array
    steps: Array
    converged: Array
    memory: Any


def point_at(problem: Problem, theta: Array) -> Position:
    z = problem.predict(theta)
    return Position(theta, z, problem.terms(z))


def cold_start(problem: Problem) -> Array:
    """Zero coefficients, and the best of a few candidate intercepts that suit the identity and log links."""
    if not problem.intercept or problem.outputs is not None:
        return xp.zeros((*problem.weights.shape[:-1], problem.coordinates))
    y, weights, offset = problem.location, problem.weights, problem.offset
    weight, excess, counts, exposure = weighted_totals(weights, xp.ones_like(y), y - offset, y, xp.exp(offset))
    mean = excess / weight
    if not problem.loss.quadratic:
        means = xp.stack([xp.zeros_like(mean), mean, xp.log(counts / exposure)])
        # Outliers can move the mean to where a saturating loss is flat, so nine rows' labels are tried as well.
        candidates = xp.concatenate([means, (y - offset).T[np.linspace(0, y.shape[-1] - 1, 9).astype(int)]])
        values = total(problem.terms(offset + candidates[..., None], curvature=False).values)
        best = xp.argmin(xp.where(xp.isfinite(values + candidates), values, np.inf), axis=0)
        mean = candidates[best] if best.ndim == 0 else candidates[best, xp.arange(len(best))]
    return overwrite(xp.zeros((*mean.shape, problem.coordinates)), (..., -1), mean)


def safe_curvature(problem: Problem, z: Array, terms: LossTerms) -> Array:
    """A positive curvature: ``max(d, |g| / |residual|)``, the latter as in iteratively reweighted least squares.

    Any coupling between rows is left out, since it could only lower the curvature.
    """
    if problem.loss.quadratic or isinstance(problem, SoftmaxProblem):
        return terms.d
    if problem.has_blocks:
        return _safe_blocks(problem, terms)
    if problem.coupling is not None and problem.coupling.convex:
        return xp.maximum(problem.diagonals(terms.d), xp.abs(terms.g) / 2)
    residual = xp.abs(problem.location - z)
    residuals, weight = totals(problem.weights * residual, problem.weights)
    spread = residual + (0.1 * residuals / weight)[..., None]
    return xp.maximum(problem.diagonals(terms.d), xp.where(spread > 0, xp.abs(terms.g) / spread, 0))


def _safe_blocks(problem: Problem, terms: LossTerms) -> Array:
    """`safe_curvature` for K×K blocks, which are made diagonally dominant."""
    (values, g, d), weights = terms, problem.weights
    values = xp.abs(values)
    spread = (values + weights * (values.sum(axis=-1) / weights.sum(axis=-1))[..., None])[..., None]
    return diagonally_dominant(d, xp.maximum(xp.abs(problem.diagonals(d)), xp.where(spread > 0, g**2 / spread, 0)))


def is_flat_somewhere(problem: Problem, d: Curvature, safe: Array) -> Array:
    """Whether the loss is flat or concave on some row. An undamped step from a cold start is then unreliable."""
    if problem.coupling is not None:
        return xp.array(not problem.coupling.convex)
    flat = problem.diagonals(d) < 1e-3 * problem.diagonals(safe)
    return total(1 * (flat if problem.outputs is None else xp.any(flat, axis=-1))) > 0


def relative_size(problem: Problem, z: Array, g: Array, d: Curvature, shift: Array) -> Array:
    """The root mean square of ``shift`` over the spread of the predictions plus a typical residual.

    With several outputs it is the largest of theirs.
    """
    y, weights, fitted = problem.y, problem.weights, z - problem.offset
    if problem.outputs is None:
        return _relative_size(problem.location, weights, fitted, z, g, problem.diagonals(d), shift)
    y = y if y.shape == problem.offset.shape else xp.abs(y).reshape(len(y), -1).max(axis=1, keepdims=True)
    by_output = (array.mT for array in (fitted, z, g, problem.diagonals(d), shift))
    return _relative_size(y.T, weights[..., None, :], *by_output).max(axis=-1)


def _relative_size(y: Array, weights: Array, fitted: Array, z: Array, g: Array, d: Array, shift: Array) -> Array:
    weight, slopes, curvatures = totals(weights, xp.abs(g), xp.abs(d))
    centred = fitted - (weighted_totals(weights, fitted)[0] / weight)[..., None]
    squares = weighted_totals(weights, centred**2, shift**2, y**2, z**2)
    spread, step, labels, level = (xp.sqrt(square / weight) for square in squares)
    residual = xp.fmin(slopes / curvatures, 1 + labels)
    return xp.where(step == 0, 0, step / (spread + residual + 10 * eps() / tolerance() * level))


def minimize(
    whole: Problem, start: Position, cold: Array, propose: Propose, memory: Any, stopping: Stopping
) -> tuple[Position, Any, Array]:
    """Iterate from ``start``. Returns the last point, the solver's memory, and whether the iteration converged."""

    def iterate(state: _NewtonState, weighting: Weighting) -> _NewtonState:
        problem, (theta, z, (_, g, d)) = whole.weighted(weighting), state.point
        damping, curvature = _damped(problem, state, cold & (state.steps == 0))
        step = propose(problem, theta, problem.gradient(theta, g), curvature, state.near, state.memory)

        size = (stopping.size or relative_size)(problem, z, g, curvature, step.shift)
        # Steps also stop shrinking under a nearly kinked loss, so blame rounding only if the objective has stalled too.
        stalled = (size > state.size / 2) & ((state.idle > 0) | problem.quadratic)
        near = (size < stopping.goal) | ((size < tolerance()) & stalled)
        enough = (size < tolerance()) & (near | state.near)
        if stopping.size:
            # On a saturating loss, small steps of constant length do not mean convergence.
            enough = near & ((size < state.size / 2) | (size < stopping.goal**2))
        if problem.quadratic:
            moved = z + step.shift
            point, length = Position(theta + step.direction, moved, problem.terms(moved)), xp.ones(())
            gained = ~(enough & step.exact)  # near interpolation, a change of support barely moves the predictions
        else:
            point, length, gained = line_search(problem.near(d), state.point, step)
        raised = xp.minimum(xp.maximum(25 * damping, 1e-2), 1)
        next_damping = xp.where(step.trouble | ((length < 0.2) & ~near), raised, damping / 5 * ~near)
        idle = (state.idle + 1) * ~(gained & xp.isfinite(size))
        if has_shared:
            # While a shared scale is still shrinking, the profile is concave.
            shrinking = total_curvature(point.terms.d) > _SHRINKING * total_curvature(d)
            next_damping = xp.where(shrinking | step.trouble, 1.0, next_damping)
            stuck = ~point.terms.d.settled & (length * size < 100 * tolerance()) & ~step.trouble
            idle = xp.where(stuck | has_collapsed(point.theta, point.terms.d, first_curvature), stopping.patience, idle)
        return _NewtonState(
            point=point,
            damping=next_damping,
            size=size,
            near=near,
            idle=idle,
            steps=state.steps + 1,
            converged=step.exact & enough & ((damping == 0) | problem.loss.quadratic),
            memory=step.memory,
        )

    def unfinished(state: _NewtonState) -> Array:
        return ~state.converged & (state.steps < stopping.steps) & (state.idle < stopping.patience)

    has_shared = bool(whole.loss.shared_count)
    first_curvature = total_curvature(start.terms.d).max() if has_shared else xp.zeros(())
    zero, count = xp.zeros(start.theta.shape[:-1]), xp.zeros(start.theta.shape[:-1], int)
    first = _NewtonState(start, zero, zero + np.inf, count > 0, count, count, count > 0, memory)
    if has_shared:
        first = first._replace(idle=count + stopping.patience * lacks_an_outcome(whole.loss, whole.y, whole.weights))
    end = batched_loop(unfinished, iterate, first, whole.weighting)
    return end.point, end.memory, end.converged & is_settled(end.point.terms.d)


def _damped(problem: Problem, state: _NewtonState, first: Array) -> tuple[Array, Any]:
    """The damping, and the rows' curvatures moved that share of the way to `safe_curvature`."""
    _, z, terms = state.point

    def damped() -> tuple[Array, Curvature]:
        safe = safe_curvature(problem, z, terms)
        damping = xp.where(first & is_flat_somewhere(problem, terms.d, safe), 1.0, state.damping)
        share, d = damping.reshape(damping.shape + (1,) * (safe.ndim - damping.ndim)), terms.d
        if isinstance(d, Coupled):
            return damping, d._replace(diagonal=d.diagonal + share * (safe - d.diagonal), share=1 - damping)
        return damping, d + share * (safe - d)

    if problem.loss.quadratic:
        return state.damping, terms.d
    return if_needed(first | (state.damping > 0), damped, lambda: (state.damping, terms.d))


class _LineValue(NamedTuple):
    """The objective, its slope along a step, and the sum of its terms' absolute values."""

    value: Array
    slope: Array
    magnitude: Array


class _TrialStep(NamedTuple):
    point: Position
    length: Array
    value: Array
    accepted: Array
    shortest: Array


def _line_value(problem: Problem, point: Position, step: Step, length: Numeric) -> _LineValue:
    values, g, _ = point.terms
    if values.shape != g.shape:
        (loss, magnitude), slope = totals(values, xp.abs(values)), problem.inner(g, step.shift)
    else:
        loss, magnitude, slope = totals(values, xp.abs(values), g * step.shift)
    penalty = problem.strength * problem.form.smooth(point.theta)
    slope = slope + step.l1_slope + problem.strength * dot(problem.form.gradient(point.theta), step.direction)
    return _LineValue(loss + penalty + length * step.l1_slope, slope, magnitude + xp.abs(penalty))


def line_search(whole: Problem, start: Position, step: Step) -> tuple[Position, Array, Array]:
    """Backtrack to Armijo's condition. Returns the point, the step length, and whether the gain exceeds rounding."""

    def halve(trial: _TrialStep, given: tuple[Weighting, Array, Array, Step, _LineValue]) -> _TrialStep:
        weighting, theta, z, step, origin = given
        problem, length = whole.weighted(weighting), trial.length / 2
        z = z + problem.by_row(length[..., None]) * step.shift
        point = Position(theta + length[..., None] * step.direction, z, problem.terms(z))
        here = _line_value(problem, point, step, length)
        # Near the optimum the decrease is below rounding, so a step is also accepted by its final slope.
        level = (here.value <= origin.value + eps() ** 0.5 * origin.magnitude) & (
            here.slope <= xp.abs(origin.slope) / 2
        )
        lower = (here.value <= origin.value + ARMIJO * length * origin.slope) | level
        return _TrialStep(point, length, here.value, xp.isfinite(here.value) & lower, trial.shortest)

    step = step._replace(memory=None)
    origin = _line_value(whole, start, step, 0)
    # Backtracking cannot help if this is not a descent direction.
    shortest = xp.where(origin.slope < 0, _SHORTEST_PROFILED if whole.loss.shared_count else _SHORTEST, 0.1)
    first = _TrialStep(start, xp.full(shortest.shape, 2.0), origin.value, xp.zeros(shortest.shape, bool), shortest)
    given = (whole.weighting, start.theta, start.z, step, origin)
    end = batched_loop(lambda trial: ~trial.accepted & (trial.length > trial.shortest), halve, first, given)
    # Without a penalty the loss may tend to 0 with no minimum, so gains also have an absolute floor.
    floor = eps() * xp.maximum(origin.magnitude, eps() * whole.design.rows * (whole.strength == 0))
    point = if_needed(~end.accepted, lambda: choose(end.accepted, end.point, start), lambda: end.point)
    return point, end.length * end.accepted, end.accepted & (origin.value - end.value > floor)

"""The method of multipliers with semismooth Newton steps (Li, Sun and Toh 2018), for any loss and penalty with a prox.

Newton's method minimizes the smoothed problem of `envelope`. The envelopes' slopes then become their multipliers, and
the smoothing is lowered. The multipliers stop changing exactly when the optimality conditions hold.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import Array, gather, xp
from ..._backend.choice import on_host
from ..._backend.control import choose, cond, while_loop
from ..._backend.lapack import cholesky, cholesky_solve, plus_diagonal
from ..._backend.precision import by_precision, eps
from ..._linalg.factor import equilibrate
from ...penalties._forms import coefficients_of
from ..coupled.profile import has_collapsed, total_curvature
from ..hessian import loss_hessian
from ..options import Options
from ..problem import Problem
from .envelope import (
    Multipliers,
    SmoothedLoss,
    SmoothedPenalty,
    Units,
    first_multipliers,
    least_smoothing,
    max_slope,
    smoothed,
    subgradient_of,
    units_of,
    with_exact_structure,
)
from .proximal_gradient import accelerate, is_worth_accelerating

_WARM_SMOOTHING, _PATIENCE = 1e-2, 8


class _MultiplierState(NamedTuple):
    """``violation`` is ``t·‖Δu‖²`` for the last update Δu of the multipliers, and ``inner`` counts the steps since.

    ``envelope`` holds the subgradient and the smoothing with which ``theta`` was computed. Its prox gives the exact
    zeros.
    """

    theta: Array
    rows: Any
    subgradient: Array | None
    smoothing: Array
    violation: Array
    inner: Array
    damping: Array
    steps: Array
    converged: Array
    envelope: tuple[Array | None, Array]


def solve_by_multipliers(
    problem: Problem, theta: Array, multipliers: Multipliers | None, cold: Array, options: Options
) -> tuple[Array, Multipliers, Array]:
    """The optimum, its multipliers, and whether it converged."""
    multipliers = first_multipliers(problem, theta) if multipliers is None else multipliers
    smoothing = xp.where(cold, 1.0, _WARM_SMOOTHING)
    first = problem.terms(problem.predict(theta)).d if problem.loss.shared_count else None
    problem = problem if first is None else problem.near(first)
    if is_worth_accelerating(problem):
        theta, settled = accelerate(problem, theta)
        if options.fast:
            return theta, multipliers, settled
        smoothing, cold = xp.where(settled, _final_smoothing(problem), _WARM_SMOOTHING), xp.array(False)

    units, subgradient = units_of(problem, theta, multipliers), subgradient_of(problem, theta, multipliers)
    subgradient = subgradient if subgradient is None else xp.where(cold, 0, subgradient)
    zero, damping, unknown = xp.zeros((), int), xp.where(cold, 1e-4, 1e-8), xp.full((), np.inf)
    envelope = subgradient, smoothing
    start = _MultiplierState(
        theta, multipliers.rows, *envelope, unknown, zero, damping, zero, xp.array(False), envelope
    )

    def unfinished(state: _MultiplierState) -> Array:
        going = ~state.converged & (state.steps < 500 + 4 * problem.coordinates) & (state.damping < 1e12)
        if first is None:
            return going
        return going & ~has_collapsed(
            state.theta, problem.terms(problem.predict(state.theta)).d, total_curvature(first)
        )

    end = while_loop(
        unfinished, lambda state: _iterate(problem, _rescaled_units(problem, units, start, state), state), start
    )
    if multipliers.terms is not None:
        terms = end.subgradient / xp.where(problem.strength > 0, problem.strength, 1)
        return end.theta, Multipliers(end.rows, terms), end.converged
    subgradient, smoothing = end.envelope
    last = smoothed(problem, end.rows, subgradient, _rescaled_units(problem, units, start, end), smoothing)
    return with_exact_structure(last, end.theta), Multipliers(end.rows, None), end.converged


def _final_smoothing(problem: Problem) -> float:
    """The smoothing at which the iteration may end.

    A smaller one would lose the small curvatures of ill-conditioned data to rounding. A kinked loss needs
    `least_smoothing`, or ALO could not identify the rows that are at a kink.
    """
    return least_smoothing() if problem.loss.kinked else by_precision(1e-4, 1e-2)


def _rescaled_units(problem: Problem, units: Units, start: _MultiplierState, state: _MultiplierState) -> Units:
    """For a kinked loss, the units rescaled to the current multipliers, which a weak penalty can make tiny."""
    if not problem.loss.kinked:
        return units
    ratio = max_slope(problem, state.rows) / max_slope(problem, start.rows)
    penalty = xp.abs(problem.strength * problem.form.diagonal(start.theta))
    return Units(units.width / ratio, ratio * (units.curvatures - penalty) + penalty, ratio * units.energy)


def _iterate(problem: Problem, units: Units, state: _MultiplierState) -> _MultiplierState:
    """One Newton step and, if that solves the smoothed problem well enough, new multipliers."""
    smooth = smoothed(problem, state.rows, state.subgradient, units, state.smoothing)
    theta, remaining, factored = _newton_step(smooth, state.theta, state.damping * units.curvatures)
    rows, subgradient, violation, noise = _updated_multipliers(smooth, theta)

    enough, tightest = _final_smoothing(problem), by_precision(1e-13, 1e-5)
    # If more steps or less smoothing no longer help, rounding exceeds its estimate, so relax the goal.
    stuck = (state.inner >= _PATIENCE) | (state.smoothing <= tightest)
    share = xp.where(stuck, by_precision(1e-14, 1e-8), by_precision(1e-19, 1e-11))
    goal = share * units.energy + noise + (4 * eps()) ** 2 * units.curvatures @ theta**2
    solved = factored & (remaining <= 0.01 * violation + goal)

    floor = xp.where(violation > 0.1 * state.violation, tightest, xp.minimum(enough, state.smoothing))
    shrinking = xp.where(state.inner == 0, 0.02, xp.where(state.inner < 6, 0.1, 0.3))
    lowered = xp.maximum(state.smoothing * shrinking, xp.where(state.smoothing > enough, enough, floor))
    taken = state._replace(
        rows=rows, subgradient=subgradient, smoothing=lowered, violation=violation, inner=0 * state.inner
    )
    relaxed = xp.maximum(state.damping / 8, by_precision(1e-14, 1e-7))
    return choose(solved, taken, state._replace(inner=state.inner + 1))._replace(
        theta=theta,
        damping=xp.where(factored, relaxed, xp.maximum(64 * state.damping, by_precision(1e-10, 1e-5))),
        steps=state.steps + 1,
        envelope=(state.subgradient, state.smoothing),
        converged=solved
        & (remaining + violation <= goal)
        & (state.smoothing <= 1.01 * enough)
        & (state.damping < 1e-3),
    )


def _newton_step(smooth: Problem, theta: Array, damping: Array) -> tuple[Array, Array, Array]:
    """The next point, its Newton decrement ``gᵀH⁻¹g``, and whether the Hessian could be factored."""
    z = smooth.predict(theta)
    g, d = _derivatives(smooth, z)
    hessian = plus_diagonal(smooth.form.added_to(_loss_hessian(smooth, d), theta, smooth.strength), damping)
    scaled, scale = equilibrate(hessian)
    lower = cholesky(plus_diagonal(scaled, 4 * eps() * len(theta) ** 0.5))

    def solve(vector: Array) -> Array:
        return scale * cholesky_solve(lower, scale * vector)

    gradient = smooth.gradient(theta, g)
    direction = -solve(gradient)
    factored = xp.isfinite(direction).all()
    direction = xp.where(factored, direction, 0)
    shift = smooth.shift(direction)

    def slope_at(length: Array) -> Array:
        penalty = smooth.strength * smooth.form.gradient(theta + length * direction)
        return smooth.inner(smooth.slopes(z + length * shift), shift) + penalty @ direction

    length = _exact_line_search(slope_at, gradient @ direction)
    theta = theta + length * direction
    gradient = smooth.gradient(theta, smooth.slopes(z + length * shift))
    return theta, gradient @ solve(gradient), factored


def _derivatives(smooth: Problem, z: Array) -> tuple[Array, ...]:
    if isinstance(smooth, SmoothedLoss):
        return tuple(smooth.weights * each for each in smooth.unit_terms(z))
    return smooth.terms(z)[1:]


def _loss_hessian(smooth: Problem, d: Array) -> Array:
    """At a small smoothing few rows of a kinked loss have curvature, so JAX gathers those, as the host always does."""
    few = 2 * smooth.design.size
    if on_host() or not smooth.loss.kinked or len(d) < 3 * few:
        return loss_hessian(smooth, d)

    def of_few() -> Array:
        (rows,) = xp.nonzero(d, size=few, fill_value=len(d))
        return smooth.design.some_rows(xp.minimum(rows, len(d) - 1)).gram(gather(d, rows))

    return cond(xp.count_nonzero(d) <= few, of_few, lambda: loss_hessian(smooth, d))


class _Bracket(NamedTuple):
    """Two lengths with their slopes, the best length so far, and the count of trials."""

    low: Array
    slope_low: Array
    high: Array
    slope_high: Array
    length: Array
    trials: Array
    done: Array


def _exact_line_search(slope_at: Callable[[Array], Array], initial: Array) -> Array:
    """A nearly exact line search: a length up to 1 at which the slope is within 5% of 0, relative to the ``initial``.

    Backtracking would repeatedly step over the narrow range in which an envelope has curvature.
    """

    def narrow(bracket: _Bracket) -> _Bracket:
        low, slope_low, high, slope_high, _, trials, _ = bracket
        secant = low + (high - low) * slope_low / (slope_low - slope_high)
        middle = choose(low > 0, (low + high) / 2, high / 4)
        length = choose(trials == 0, high, choose((trials % 2 == 1) & (secant > low) & (secant < high), secant, middle))
        slope = slope_at(length)
        is_level = (xp.abs(slope) <= 0.05 * xp.abs(initial)) | ((length == 1) & (slope <= 0))
        low, slope_low, high, slope_high = choose(
            slope <= 0, (length, slope, high, slope_high), (low, slope_low, length, slope)
        )
        done = is_level | (high - low <= 4 * eps() * high) | (trials > 100)
        return _Bracket(low, slope_low, high, slope_high, choose(is_level, length, low), trials + 1, done)

    zero = xp.zeros(())
    start = _Bracket(zero, initial, zero + 1, zero + np.inf, zero, xp.zeros((), int), ~(initial < 0))
    return while_loop(lambda bracket: ~bracket.done, narrow, start).length


def _updated_multipliers(smooth: Problem, theta: Array) -> tuple[Array | None, Array | None, Array, Array]:
    """The new multipliers u of the rows and of the penalty, ``t·|Δu|²``, and the rounding error in that."""
    rows = subgradient = None
    violation, size = xp.zeros(()), xp.zeros(())
    if isinstance(smooth, SmoothedLoss):
        z, weights = smooth.predict(theta), smooth.weights
        squared_level = weights @ (z - smooth.offset) ** 2 / weights.sum()
        rows, curvatures = smooth.unit_terms(z)
        violation += smooth.width * weights @ (rows - smooth.multipliers) ** 2
        size += weights @ (curvatures * (z**2 + squared_level))
    if isinstance(form := smooth.form, SmoothedPenalty):
        subgradient = form.term_gradient(form.whole.arguments(theta))
        violation += form.step * xp.sum((subgradient - form.multipliers) ** 2)
        coef = coefficients_of(theta, form.whole.columns, form.whole.outputs)
        size += xp.sum(coef**2) / form.step + form.step * xp.sum(subgradient**2)
    return rows, subgradient, violation, (4 * eps()) ** 2 * size

"""Newton's method for smooth problems, and the first-order test for those whose Hessian may be singular.

Steps are found by conjugate gradients, preconditioned by an earlier factor for as long as that is effective.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, anywhere, greatest, ratio, totals, xp
from ..._backend.choice import on_host
from ..._backend.control import cond, if_needed
from ..._backend.precision import by_precision, eps
from ..._linalg.cg import conjugate_gradients
from ..._linalg.factor import Factor, RootFactor, exact_factor
from ..._linalg.hessian_solver import Hessian
from ...penalties._forms import L1
from ..hessian import factorize, gauge_curvatures, large_hessian, matrix_free_factor
from ..l1.row_path import l1_violation
from ..newton import Position, Step, Stopping, minimize, point_at, tolerance
from ..options import Options, allows_flat, is_matrix_free, uses_float32
from ..problem import Problem, Weighting

_STEPS, _ALWAYS_FACTORED = 500, 32
FORCING, _MATRIX_FREE_FORCING = 1e-2, 1e-3
"""The relative residuals at which conjugate gradients stop, with a factor and without."""
_FLOAT32_GOAL = 2e-4
"""The goal if the Hessian is in float32. A factor formed nearer the optimum would be no more accurate."""
_SHARE = (1e-8, 1e-4)
"""In float64 and float32: the largest gradient that counts as 0, relative to the norm of the rows' slopes."""


class _FactorCache(NamedTuple):
    factor: Factor
    stale: Array


def stopping_for(options: Options, steps: int) -> Stopping:
    return Stopping(by_precision(1e-7 if options.fast else 1e-9, 1e-4), steps, 3 if options.fast else 25)


def no_factor(problem: Problem) -> RootFactor:
    """A placeholder for the factor, before the first factorization."""
    side = problem.design.size if problem.shares_factor else problem.coordinates
    return exact_factor(xp.zeros((side, side)))


def solve_smooth(
    problem: Problem, theta: Array, factor: Factor | None, cold: Array, options: Options
) -> tuple[Position, Factor, Array]:
    """The optimum, the factor of the Hessian there, and whether it converged.

    Unless ``cold``, ``theta`` and any ``factor`` come from a nearby problem.
    """
    stopping, start = stopping_for(options, _STEPS), point_at(problem, theta)
    if is_matrix_free(problem, options):
        # The optimality test takes one more step, which squares the remaining error.
        by_products, stopping = functools.partial(_propose_matrix_free, options), stopping._replace(goal=tolerance())
        end, hessian, converged = minimize(problem, start, cold, by_products, None, stopping)
        return end, matrix_free_factor(problem, end.terms.d, options, hessian), converged

    float32 = uses_float32(problem.first_output() if problem.shares_factor else problem, options)
    rough = problem.replace(design=problem.design.in_float32()) if float32 else problem
    budget = min(20, 2 + len(theta) // 25)  # a factorization costs about as many products with the Hessian
    # In JAX a small problem is factored at every step, to avoid compiling conjugate gradients.
    always = not on_host() and not problem.quadratic and len(theta) <= _ALWAYS_FACTORED

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, memory: _FactorCache) -> Step:
        # The last step uses a fresh factor, which both proves optimality and gives the leverages.
        refresh = always or (memory.stale if problem.quadratic else memory.stale | near)
        factor = cond(refresh, lambda: factorize(problem, theta, d, options), lambda: memory.factor)
        if problem.quadratic or always:
            direction, solved = -factor.solve(gradient), xp.array(True)
        else:
            direction, solved = newton_step(rough, theta, gradient, d, factor, budget)
        if problem.loss.shift_invariant:
            # A damped step has a part along the gauge directions, which later steps would remove only slowly.
            direction = problem.on_gauge(theta + direction) - theta
        exact, trouble = xp.asarray(refresh | problem.quadratic), refresh & ~factor.definite
        if allows_flat(problem, options):
            # A step ignores directions of zero curvature, so it proves optimality only if the gradient is 0 there too.
            trouble &= if_needed(trouble, lambda: ~is_stationary(problem, theta), lambda: np.False_)
            exact &= ~trouble
        return Step(direction, problem.shift(direction), xp.zeros(()), exact, trouble, _FactorCache(factor, ~solved))

    stale = cold | problem.quadratic | (factor is None)
    factor = factor or no_factor(problem)
    stopping = stopping._replace(goal=_FLOAT32_GOAL) if float32 and not problem.quadratic else stopping
    end, memory, converged = minimize(problem, start, cold, propose, _FactorCache(factor, stale), stopping)
    return end, memory.factor, converged


def newton_step(
    whole: Problem,
    theta: Array,
    gradient: Array,
    d: Array,
    factor: Factor,
    budget: int,
    forcing: float | Array = FORCING,
    gauge: Array | None = None,
) -> tuple[Array, Array]:
    """The Newton step by preconditioned conjugate gradients, and whether they converged in ``budget`` iterations.

    ``gauge`` is the `gauge_curvatures` that are included in the factor. It must be given for a batch.
    """
    if gauge is None and whole.loss.shift_invariant:
        gauge = gauge_curvatures(whole, d)

    def multiply(direction: Array, given: tuple[Weighting, Array, Array]) -> Array:
        weighting, theta, d = given
        product = whole.weighted(weighting).hessian_times(theta, d, direction)
        if gauge is None:
            return product
        common = direction.reshape(*direction.shape[:-1], whole.outputs or 1, -1).sum(axis=-2)
        return product + xp.tile(gauge * common, whole.outputs)

    given = (whole.weighting, theta, d)
    direction, solved = conjugate_gradients(multiply, lambda v, _: factor.solve(v), -gradient, forcing, budget, given)
    return direction, solved & factor.definite


def _propose_matrix_free(
    options: Options, problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, last: Hessian | None
) -> Step:
    hessian = large_hessian(problem, d, options, last)
    direction, solved = hessian.solve(-gradient, _MATRIX_FREE_FORCING)
    flat = ((hessian.diagonal <= 0) & (gradient != 0)).any()
    return Step(direction, problem.shift(direction), xp.zeros(()), solved & ~flat, flat | ~solved, hessian)


def is_stationary(problem: Problem, theta: Array) -> Array:
    """Whether the first-order conditions hold. That proves optimality only for a piecewise quadratic loss."""
    g = problem.slopes(z := problem.predict(theta))
    gradient = problem.gradient(theta, g)
    if isinstance(problem.form, L1):
        gradient = xp.maximum(l1_violation(theta, gradient, problem.strength * problem.form.l1), 0)
    return is_negligible(problem, gradient, z, g, by_precision(*_SHARE))


def is_l1_negligible(problem: Problem, theta: Array) -> Array:
    """Whether the ℓ1 term is below the tolerance of `is_stationary`, which then cannot test it."""
    if not isinstance(problem.form, L1):
        return xp.array(False)
    l1, g = problem.strength * problem.form.l1, problem.slopes(z := problem.predict(theta))
    return anywhere(l1 > 0) & is_negligible(problem, l1, z, g, by_precision(*_SHARE))


def is_negligible(problem: Problem, gradient: Array, z: Array, g: Array, share: float) -> Array:
    """Whether the gradient is below this ``share`` of the size of the rows' slopes."""
    worst = greatest(ratio(xp.abs(gradient), problem.design.lengths()))
    slopes, levels = totals(g**2, (problem.weights * z) ** 2)
    return worst <= share * xp.sqrt(slopes) + 16 * eps() * xp.sqrt(levels)

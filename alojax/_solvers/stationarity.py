"""The first-order conditions, for a loss that is smooth and a penalty that is smooth or ℓ1."""

from .._backend.arrays import Array, greatest, ratio, totals, xp
from .._backend.precision import by_precision, eps
from ..penalties._forms import Sparse
from .problem import Problem
from .row_path import l1_violation


def is_stationary(problem: Problem, theta: Array) -> Array:
    """Whether they hold. That proves a point optimal only if the loss is piecewise quadratic, as Huber's is."""
    g = problem.slopes(z := problem.predict(theta))
    gradient = problem.gradient(theta, g)
    if isinstance(problem.form, Sparse):
        gradient = xp.maximum(l1_violation(theta, gradient, problem.strength * problem.form.l1), 0)
    return is_negligible(problem, gradient, z, g, by_precision(1e-8, 1e-4))


def is_negligible(problem: Problem, gradient: Array, z: Array, g: Array, share: float) -> Array:
    """Whether the rows' slopes cancel in a gradient, but for this share of them."""
    worst = greatest(ratio(xp.abs(gradient), problem.design.lengths()))
    slopes, levels = totals(g**2, (problem.weights * z) ** 2)
    return worst <= share * xp.sqrt(slopes) + 16 * eps() * xp.sqrt(levels)

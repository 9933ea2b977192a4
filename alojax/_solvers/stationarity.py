"""The first-order conditions, for a loss that is smooth and a penalty that is smooth or ℓ1."""

from .._backend.arrays import Array, anywhere, greatest, ratio, totals, xp
from .._backend.precision import by_precision, eps
from ..penalties._forms import Sparse
from .l1.row_path import l1_violation
from .problem import Problem

_SHARE = (1e-8, 1e-4)
"""In float64 and float32: how much of the rows' slopes may be left in a gradient."""


def is_stationary(problem: Problem, theta: Array) -> Array:
    """Whether the first-order conditions hold. That proves optimality only for a piecewise quadratic loss."""
    g = problem.slopes(z := problem.predict(theta))
    gradient = problem.gradient(theta, g)
    if isinstance(problem.form, Sparse):
        gradient = xp.maximum(l1_violation(theta, gradient, problem.strength * problem.form.l1), 0)
    return is_negligible(problem, gradient, z, g, by_precision(*_SHARE))


def hides_penalty(problem: Problem, theta: Array) -> Array:
    """Whether an ℓ1 term is so weak that `is_stationary` cannot tell if it is balanced."""
    if not isinstance(problem.form, Sparse):
        return xp.array(False)
    l1, g = problem.strength * problem.form.l1, problem.slopes(z := problem.predict(theta))
    return anywhere(l1 > 0) & is_negligible(problem, l1, z, g, by_precision(*_SHARE))


def is_negligible(problem: Problem, gradient: Array, z: Array, g: Array, share: float) -> Array:
    """Whether the gradient is below this ``share`` of the size of the rows' slopes."""
    worst = greatest(ratio(xp.abs(gradient), problem.design.lengths()))
    slopes, levels = totals(g**2, (problem.weights * z) ** 2)
    return worst <= share * xp.sqrt(slopes) + 16 * eps() * xp.sqrt(levels)

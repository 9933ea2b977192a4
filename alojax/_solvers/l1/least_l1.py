"""The least-squares solution of least ℓ1 norm, by the dual simplex method on a dense tableau.

With the normal equations as ``Aβ = b``, the dual is to maximize ``b·u`` while ``|Aᵀu|`` stays within the columns'
costs. The basis starts as artificial variables, which must end at 0.
"""

from typing import NamedTuple

from ..._backend.arrays import Array, overwrite, put, xp
from ..._backend.control import choose, while_loop
from ..._backend.lapack import svd
from ..._backend.precision import by_precision, eps
from ..problem import Problem


class _DualSimplexState(NamedTuple):
    """``tableau`` is ``B⁻¹·[A I b]`` for the basis B, and ``duals`` is ``uᵀ·[A I b]``."""

    tableau: Array
    duals: Array
    basis: Array
    pivots: Array
    optimal: Array


def solve_least_l1(problem: Problem) -> tuple[Array, Array]:
    """The solution, and whether a dual point proves it optimal."""
    columns = problem.design.size - problem.intercept
    weights, target = problem.weights, problem.y - problem.offset
    level = weights @ target / weights.sum() * problem.intercept
    lengths = xp.sqrt(problem.design.squares(weights)[:columns])
    costs = 1 / xp.where(lengths > 0, lengths, 1)

    left, values, right = svd(problem.design.written_out()[:columns].T * costs * xp.sqrt(weights)[:, None])
    kept = values > 8 * eps() * values.max(initial=0)
    b = xp.where(kept, (xp.sqrt(weights) * (target - level)) @ left / xp.where(kept, values, 1), 0)
    tie_break = 1 + by_precision(1e-8, 1e-4) * xp.sqrt(
        xp.arange(columns) / max(columns, 1)
    )  # ties go to earlier columns
    scaled, proved = _basis_pursuit(right * kept[:, None], b, costs * tie_break) if columns else (costs, xp.array(True))
    unique = kept.sum() == columns
    scaled, proved = xp.where(unique, b @ right, scaled), proved | unique
    return xp.append(scaled * costs, xp.full(int(problem.intercept), level)), proved


def _basis_pursuit(A: Array, b: Array, costs: Array) -> tuple[Array, Array]:
    """Minimize ``Σ costs·|β|`` subject to ``Aβ = b``. Returns β, and whether duality proves it optimal."""
    (rows, columns), tolerance = A.shape, by_precision(1e-11, 1e-5)
    negligible = tolerance * xp.linalg.norm(b)

    def pivot(state: _DualSimplexState) -> _DualSimplexState:
        tableau, duals, basis, pivots, _ = state
        values = tableau[:, -1]
        wrong = ((basis >= columns) | (values * duals[basis] < 0)) & (xp.abs(values) > negligible)
        row = xp.argmax(wrong * values**2 / xp.sum(tableau[:, columns:-1] ** 2, axis=1))  # the steepest edge
        direction = xp.sign(values[row]) * tableau[row]
        rates = direction[:columns]
        room = xp.maximum(costs - xp.sign(rates) * duals[:columns], 0)
        # Each bound is relaxed a little, so the ratio test picks the largest tied pivot, never a tiny one.
        column = xp.argmin((room + tolerance * costs) / xp.abs(rates))
        unit = tableau[row] / tableau[row, column]
        pivoted = (
            overwrite(tableau - tableau[:, column, None] * unit, row, unit),
            duals + room[column] / xp.abs(rates[column]) * direction,
            put(basis, row, column),
        )
        return _DualSimplexState(*choose(wrong.any(), pivoted, (tableau, duals, basis)), pivots + 1, ~wrong.any())

    tableau = xp.column_stack([A, xp.eye(rows), b])
    start = _DualSimplexState(
        tableau, xp.zeros(tableau.shape[1]), columns + xp.arange(rows), xp.array(0), xp.array(False)
    )
    end = while_loop(lambda state: ~state.optimal & (state.pivots < 100 + 50 * rows), pivot, start)

    values, u = end.tableau[:, -1], end.duals[columns:-1]
    solution = overwrite(xp.zeros(columns + rows), end.basis, values * (xp.abs(values) > negligible))[:columns]
    errors = [
        (xp.abs(u @ A) / costs).max() - 1 <= by_precision(1e-7, 1e-3),
        xp.abs(costs @ xp.abs(solution) - b @ u) <= by_precision(1e-7, 1e-3) * (b @ u),
        xp.linalg.norm(A @ solution - b) <= by_precision(1e-7, 1e-3) * xp.linalg.norm(b),
    ]
    return solution, xp.stack(errors).all()

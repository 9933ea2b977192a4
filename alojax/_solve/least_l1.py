"""The least-squares solution of least ℓ1 norm, by the dual simplex method on a dense tableau.

With the normal equations as ``Aβ = b``, the dual is to maximize ``b·u`` while ``|Aᵀu|`` stays within the columns'
costs. The basis starts as artificial variables, which must end at 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._precision import by_precision, eps
from .._problem import Problem


class _State(NamedTuple):
    """``tableau`` is the basis's inverse times ``[A I b]``, and ``duals`` is ``u`` times the same."""

    tableau: Array
    duals: Array
    basis: Array
    pivots: Array
    optimal: Array


def solve_least_l1(problem: Problem) -> tuple[Array, Array]:
    """The solution, and whether a dual point proves it optimal."""
    columns = len(problem.design) - problem.intercept
    weights, target = problem.weights, problem.y - problem.offset
    level = weights @ target / weights.sum() * problem.intercept
    lengths = jnp.sqrt(problem.column_squares(weights)[:columns])
    costs = 1 / jnp.where(lengths > 0, lengths, 1)

    left, values, right = jnp.linalg.svd(problem.design[:columns].T * costs * jnp.sqrt(weights)[:, None], False)
    kept = values > 8 * eps() * values.max(initial=0)
    b = jnp.where(kept, (jnp.sqrt(weights) * (target - level)) @ left / jnp.where(kept, values, 1), 0)
    scaled, proved = _basis_pursuit(right * kept[:, None], b, costs) if columns else (costs, jnp.array(True))
    unique = kept.sum() == columns
    scaled, proved = jnp.where(unique, b @ right, scaled), proved | unique
    return jnp.append(scaled * costs, jnp.full(int(problem.intercept), level)), proved


def _basis_pursuit(A: Array, b: Array, costs: Array) -> tuple[Array, Array]:
    (rows, columns), give = A.shape, by_precision(1e-11, 1e-5)
    negligible = give * jnp.linalg.norm(b)

    def pivot(state: _State) -> _State:
        tableau, duals, basis, pivots, _ = state
        values = tableau[:, -1]
        wrong = ((basis >= columns) | (values * duals[basis] < 0)) & (abs(values) > negligible)
        row = jnp.argmax(wrong * values**2 / jnp.sum(tableau[:, columns:-1] ** 2, axis=1))  # the steepest edge
        heading = jnp.sign(values[row]) * tableau[row]
        rates = heading[:columns]
        room = jnp.maximum(costs - jnp.sign(rates) * duals[:columns], 0)
        # With a little give in each bound, the largest of tied pivots wins and rounding's never does.
        column = jnp.argmin((room + give * costs) / abs(rates))
        unit = tableau[row] / tableau[row, column]
        return _State(
            jnp.where(wrong.any(), (tableau - tableau[:, column, None] * unit).at[row].set(unit), tableau),
            jnp.where(wrong.any(), duals + room[column] / abs(rates[column]) * heading, duals),
            jnp.where(wrong.any(), basis.at[row].set(column), basis),
            pivots + 1,
            ~wrong.any(),
        )

    tableau = jnp.column_stack([A, jnp.eye(rows), b])
    start = _State(tableau, jnp.zeros(tableau.shape[1]), columns + jnp.arange(rows), jnp.array(0), jnp.array(False))
    end = lax.while_loop(lambda state: ~state.optimal & (state.pivots < 100 + 50 * rows), pivot, start)

    values, u = end.tableau[:, -1], end.duals[columns:-1]
    solution = jnp.zeros(columns).at[end.basis].set(values * (abs(values) > negligible), mode="drop")
    errors = [
        (abs(u @ A) / costs).max() - 1 <= by_precision(1e-7, 1e-3),
        abs(costs @ abs(solution) - b @ u) <= by_precision(1e-7, 1e-3) * (b @ u),
        jnp.linalg.norm(A @ solution - b) <= by_precision(1e-7, 1e-3) * jnp.linalg.norm(b),
    ]
    return solution, jnp.stack(errors).all()

"""The rule for ties: of many solutions, choose the one of least ``‖coef‖``, which is the limit of a vanishing ridge.

If an interval of intercepts remains, its midpoint is chosen, as for the median of an even count. The rule uses only
rows of positive weight, so a refit that starts from the full fit does not depend on its held-out rows. If the solution
is unique, the cost is one small Cholesky factorization.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, anywhere, first, greatest, overwrite, put, ratio, stop_gradient, total, xp
from .._backend.choice import on_host
from .._backend.control import at_size, cond, if_needed, opaque, while_loop
from .._backend.lapack import diagonal_of
from .._backend.precision import by_precision, eps
from .._inputs.sizes import ALWAYS_FACTORED, is_worth_factoring
from .._linalg.design import Design
from .._linalg.factor import by_cholesky, directions
from .._linalg.projection import Limits, project
from ..penalties._forms import L1, Structured
from .kinked.envelope import Multipliers
from .kinked.working_set import working_sizes
from .l1.active_set import support_sizes
from .options import Options, tie_tolerance
from .problem import Problem
from .smooth.hessian_free import HessianFree
from .solution_set import Range, SolutionSet, solution_set

_DRIFT, _ROUNDS = 10, 3


def least_norm(
    problem: Problem, theta: Array, multipliers: Multipliers | None, solved: Array
) -> tuple[Array, Multipliers | None]:
    """The solution of least norm, from any solution ``theta``. It changes nothing unless ``solved``."""

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        last, _, rounds = state
        return _chosen(problem, last, multipliers, solved).theta, greatest(xp.abs(last)), rounds + 1

    def has_shrunk(state: tuple[Array, Array, Array]) -> Array:
        """Whether the projection shrank the solution so much that it lost digits, and should be repeated."""
        return (state[1] > _DRIFT * greatest(xp.abs(state[0]))) & (state[2] < _ROUNDS)

    theta = while_loop(has_shrunk, again, (theta, xp.full((), np.inf), xp.zeros((), int)))[0]
    if multipliers is None or multipliers.terms is None:
        return theta, multipliers
    # A term that has become nonzero needs its subgradient at the bound, or it would be treated as fused.
    form = problem.form
    assert isinstance(form, Structured)
    full = form.term.excess(2 * multipliers.terms, xp.ones(()))
    nonzero = xp.abs(form.arguments(theta)) > by_precision(1e-9, 1e-4) * greatest(xp.abs(theta))
    tied = xp.abs(full - multipliers.terms) <= tie_tolerance() * xp.abs(full)
    return theta, multipliers._replace(terms=xp.where(nonzero & tied, full, multipliers.terms))


def may_have_ties(problem: Problem, theta: Array, multipliers: Multipliers | None) -> Array:
    """False if ``theta`` is the only solution, given where the penalty declares itself to be linear."""
    return _has_null_space(problem, theta, _movable(problem, theta, multipliers))


def may_have_hidden_ties(problem: Problem) -> Array:
    """Whether there may be ties that `least_norm` cannot detect, since the penalty does not say where it is linear."""
    form = problem.form
    if not isinstance(form, Structured) or form.term.separable((form.columns, form.outputs or 1)) is not None:
        return xp.array(False)
    flat_loss = problem.loss.kinked or problem.loss.partly_linear
    if flat_loss or problem.design.size >= problem.design.rows:
        return xp.array(flat_loss)
    return _is_singular(problem.design.gram(problem.weights))


def _is_singular(gram: Array) -> Array:
    """Whether it is singular, or too ill-conditioned for a Cholesky factorization to rule that out."""
    return anywhere(diagonal_of(gram) == 0) | ~(by_cholesky(gram, eps())[1] < by_precision(1e-6, 1e-3))


def ties_only_in_coefficients(problem: Problem) -> bool:
    """Whether it is an ℓ1 problem whose solutions all have the same predictions on the training rows."""
    return isinstance(problem.form, L1) and not problem.hessian_free and not problem.loss.partly_linear


def break_l1_ties(problem: Problem, theta: Array, solved: Array) -> Array:
    """`least_norm` with its derivatives, for a problem that has `ties_only_in_coefficients`.

    Solvers and ALO are faster on independent columns, so this is deferred until coefficients or new rows are needed.
    """
    if isinstance(problem, HessianFree):
        return problem.slid(theta, least_norm=True)
    if not ties_only_in_coefficients(problem):
        return theta
    choice = opaque(_chosen, problem, theta, None, solved)
    if on_host():
        return choice.theta
    change = theta - stop_gradient(theta)
    return choice.theta + put(change, choice.places, change[choice.places] + change[choice.places] @ choice.response)


class _TieBreak(NamedTuple):
    """The chosen solution and, in JAX, the Jacobian of its move on the coordinates ``places``."""

    theta: Array
    places: Array
    response: Array


class _Equations(NamedTuple):
    """The equality constraints on a change of the coordinates at ``places``. Those not ``used`` are padding.

    Attributes
    ----------
    design, rows
        The columns of those coordinates, and 1 for each row whose prediction must not change.
    coupling
        With several outputs, the projection that removes a common shift of all of them, if the loss ignores that.
    terms, fused
        For a generalized lasso: its matrix as (coordinates, terms), and a positive weight for each term that must not
        change.
    hessian
        The Hessian of a smooth penalty that is not diagonal, scaled to the size of the design's Gram matrix.
    """

    places: Array
    used: Array
    design: Design
    rows: Array
    coupling: Array | None
    terms: Array | None
    fused: Array | None
    hessian: Array | None

    def by_rows(self) -> Array:
        gram = self.design.gram(self.rows)
        return gram if self.coupling is None else gram * (self.coupling @ self.coupling.T)

    def by_rows_in(self, basis: Array) -> Array:
        """``B·by_rows·Bᵀ`` for ``B = basis``. It is formed from ``XBᵀ``, which is more accurate."""
        parts = basis[:, None] if self.coupling is None else basis[:, None] * self.coupling.T
        moves = (self.design.times(parts) * self.rows).reshape(len(basis), -1)
        return moves @ moves.T

    def by_penalty(self) -> Array:
        """The Gram matrix of the penalty's constraints, with the identity on padded coordinates."""
        matrix = xp.diag(1.0 * ~self.used)
        if self.terms is not None and self.fused is not None:
            matrix += (self.terms * self.fused) @ self.terms.T
        return matrix if self.hessian is None else matrix + self.hessian


class _Movable(NamedTuple):
    """The coordinates that may change are the first ``number`` in ``order``. JAX pads them to one of ``sizes``."""

    solutions: SolutionSet
    order: Array
    number: Array
    sizes: list[int]


def _chosen(problem: Problem, theta: Array, multipliers: Multipliers | None, solved: Array) -> _TieBreak:
    movable = _movable(problem, theta, multipliers)
    padded = 0 if on_host() else movable.sizes[-1]
    same = _TieBreak(theta, movable.order[:padded], xp.zeros((padded, padded)))

    def projected(size: int) -> _TieBreak:
        choice = _projected(problem, theta, movable.solutions, _equations(problem, theta, movable, size))
        return choice._replace(theta=_with_middle_intercept(problem, theta, choice.theta, movable.solutions.rows))

    tied = if_needed(solved, lambda: solved & _has_null_space(problem, theta, movable), lambda: solved)
    return cond(tied, lambda: at_size(movable.number, movable.sizes[-1:], projected), lambda: same)


def _has_null_space(problem: Problem, theta: Array, movable: _Movable) -> Array:
    """Whether the equality constraints allow a change. The inequality constraints may still forbid it."""

    def are_dependent(size: int) -> Array:
        equations = _equations(problem, theta, movable, size)
        return _is_singular(equations.by_rows() + equations.by_penalty())

    gathered = (movable.number > 0) & (movable.number <= movable.sizes[-1])
    if on_host() and not gathered:
        return gathered
    return gathered & at_size(movable.number, movable.sizes, are_dependent)


def _movable(problem: Problem, theta: Array, multipliers: Multipliers | None) -> _Movable:
    solutions = solution_set(problem, theta, multipliers)
    movable = ~solutions.coordinates.fixed
    if problem.loss.shift_invariant and problem.intercept:
        movable = overwrite(movable, -1, False)  # a shift of all the intercepts is settled by `on_gauge`
    if solutions.quadratic is not None and solutions.terms is None:
        # A `RowSpace` has coordinates that affect nothing, which must not count as ties.
        matters = xp.tile(problem.design.lengths() > 0, problem.outputs or 1) | (
            solutions.quadratic.diagonal(theta) != 0
        )
        movable &= matters | (theta != 0)
    return _Movable(solutions, xp.argsort(~movable, stable=True), total(1 * movable), _sizes(problem))


def _sizes(problem: Problem) -> list[int]:
    """The sizes to which the movable coordinates are padded. If there are more than the last, ties are not broken."""
    rows, size = problem.design.rows, problem.design.size
    if isinstance(problem.form, L1):
        sizes = support_sizes(problem, Options(exact=True))
    elif problem.nonsmooth:
        sizes = [(columns + problem.intercept) * (problem.outputs or 1) for columns in working_sizes(problem)]
    else:
        sizes = [size]
    if not on_host():
        return sizes
    factored = problem.nonsmooth or is_worth_factoring(rows, size, problem.design.entries)
    return [max(sizes[-1] * factored, ALWAYS_FACTORED)]


def _equations(problem: Problem, theta: Array, movable: _Movable, count: int) -> _Equations:
    solutions, index, used = movable.solutions, movable.order[:count], xp.arange(count) < movable.number
    outputs, size = problem.outputs, problem.design.size
    design = problem.design.columns(index % size, used)
    rows = 1.0 * (problem.weights > 0 if solutions.rows is None else solutions.rows.fixed)
    coupling = terms = fused = hessian = None
    if outputs is not None:
        coupling = (xp.eye(outputs) - problem.loss.shift_invariant / outputs)[index // size]
    if solutions.terms is None and solutions.quadratic is None:
        return _Equations(index, used, design, rows, coupling, terms, fused, hessian)

    axes, typical = 1.0 * (used[:, None] & (index[:, None] == xp.arange(len(theta)))), greatest(design.lengths())
    if solutions.terms is not None:
        assert isinstance(problem.form, Structured)
        terms = problem.form.arguments(axes).reshape(len(index), -1)
        fused = solutions.terms.fixed * typical**2
    if solutions.quadratic is not None:
        hessian = problem.strength * solutions.quadratic.hessian_in(theta, axes)
        hessian *= ratio(typical**2, greatest(xp.abs(hessian)))
    return _Equations(index, used, design, rows, coupling, terms, fused, hessian)


def _projected(problem: Problem, theta: Array, solutions: SolutionSet, equations: _Equations) -> _TieBreak:
    """The solution of least norm, or ``theta`` if rounding error makes that one suboptimal."""
    index, size = equations.places, problem.design.size
    own, intercepts = theta[index], problem.intercept & (index % size == size - 1)
    spreads = xp.sqrt(equations.design.squares(problem.weights) / total(problem.weights))
    widest = greatest(spreads * ~intercepts)
    # The norm must be definite, so the intercept gets a weight, too small to affect the coefficients.
    metric = xp.where(intercepts, by_precision(1e-4, 3e-2) / xp.where(widest > 0, widest, 1), 1)
    if not len(basis := _null_basis(equations, metric)):
        return _TieBreak(theta, index, xp.zeros((0, 0)))  # the columns were only nearly dependent

    level = by_precision(1e-11, 1e-5) * greatest(xp.abs(theta).reshape(-1, size) @ problem.design.lengths())
    level = (level + eps() * greatest(xp.abs(problem.y))) / problem.design.rows**0.5
    low, high = (end[index] for end in solutions.coordinates)
    tolerance = level / xp.where(spreads > 0, spreads, xp.where(widest > 0, widest, 1))
    polyhedron = [Limits(basis, low, high, tolerance)]
    if solutions.rows is not None:
        polyhedron.append(_limits(equations.design.times(basis), solutions.rows, level))
    if solutions.terms is not None and equations.terms is not None:
        polyhedron.append(_limits(basis @ equations.terms, solutions.terms, greatest(tolerance * ~intercepts)))
    to_target = -basis * ~intercepts
    projection, found = project(to_target @ own, polyhedron)

    move = projection.point @ basis
    move = xp.where(move < low + tolerance, low, xp.where(move > high - tolerance, high, move))  # so that a 0 is exact
    moved = put(theta, index, own + move)
    found &= _costs_no_more(problem, theta, moved, solutions)
    response = xp.zeros((0, 0))
    if not on_host():
        bounded = (projection.held == xp.arange(len(index))[:, None]) * projection.signs
        response = xp.where(found, (to_target.T @ projection.along - bounded @ projection.across) @ basis, 0)
    return _TieBreak(xp.where(found, moved, theta), index, response)


def _limits(normals: Array, allowed: Range, tolerance: Array) -> Limits:
    """The inequality constraints. Fixed values get a normal of 0, since the null basis already keeps them fixed."""
    return Limits(normals * ~allowed.fixed, allowed.low, allowed.high, xp.full(len(allowed.low), tolerance))


def _null_basis(equations: _Equations, metric: Array) -> Array:
    """Rows that span the changes that the equations allow, orthonormal in ``metric``. JAX pads them with zeros."""
    penalty = equations.by_penalty()
    dense = equations.terms is not None or equations.hessian is not None
    found = directions(equations.by_rows() + penalty, equations.by_rows_in, penalty, "dense" if dense else "plain")
    null = first(total(1 * ~found.kept))
    order = xp.argsort(found.kept, stable=True)[null]
    orthonormal, _ = xp.linalg.qr((found.basis[order] * metric).T)
    return xp.where(found.kept[order, None] | ~equations.used, 0, orthonormal.T / metric)


def _costs_no_more(problem: Problem, theta: Array, moved: Array, solutions: SolutionSet) -> Array:
    """Whether the objective at ``moved`` is no higher. It is higher if rounding made unequal slopes look tied."""
    before, after, of_move = (problem.strength * problem.form.value(each) for each in (theta, moved, moved - theta))
    rounding = by_precision(1e-9, 1e-5)
    rise, allowed = after - before, 2 * tie_tolerance() * xp.abs(of_move) + rounding * xp.abs(before)
    if solutions.rows is None:
        return rise <= allowed
    z, shift = problem.predict(theta), problem.shift(moved - theta)
    here, there = problem.terms(z, False), problem.terms(z + shift, False)
    slopes = problem.weights if problem.loss.kinked else xp.abs(here.g)
    allowed += total(slopes * (2 * tie_tolerance() * xp.abs(shift) + rounding * xp.abs(z)))
    return rise + total(there.values - here.values) <= allowed + (10 * rounding) ** 2 * total(problem.weights * z**2)


def _with_middle_intercept(problem: Problem, theta: Array, moved: Array, rows: Range | None) -> Array:
    """``moved``, with the intercept in the middle of its optimal interval, or at the finite end of a half-line."""
    if rows is None or not problem.intercept:
        return moved
    shift = problem.shift(moved - theta)
    low, high = greatest(rows.low - shift, -np.inf), -greatest(shift - rows.high, -np.inf)
    low, high = xp.where(xp.isfinite(low), low, high), xp.where(xp.isfinite(high), high, low)
    return put(moved, -1, moved[-1] + xp.where(xp.isfinite(low) & ~anywhere(rows.fixed), (low + high) / 2, 0))

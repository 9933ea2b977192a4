"""An active-set Newton method for ℓ1 penalties, which finds the support exactly.

The *active set* is the support and the columns that most violate optimality, each with a fixed sign. There the penalty
is linear. A step minimizes the quadratic model on the active set, dropping the coordinates that would change sign.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..._backend.arrays import Array, Index, anywhere, greatest, greatest_of_each, overwrite, ratio, total, totals, xp
from ..._backend.choice import on_host
from ..._backend.control import at_size, batched_loop, while_loop
from ..._backend.lapack import cholesky, cholesky_solve, plus_diagonal, solve
from ..._backend.memory import padded_sizes
from ..._backend.precision import by_precision, eps
from ..._linalg.design import Design
from ..._linalg.factor import equilibrate
from ..._linalg.hessian_solver import Hessian
from ...penalties._forms import L1
from ..newton import Position, Step, Stopping, minimize, point_at
from ..options import Options, is_matrix_free, uses_float32
from ..problem import Problem

TIE_MARGIN = (1e-10, 1e-5)
"""In float64 and float32: the relative excess that a gradient needs to enter. It keeps out copies of active columns."""
_RESOLVED = (1e6, 30.0)
"""In float64 and float32: the factor by which a strength must exceed the gradient's rounding error to select columns.
"""
_FIRST_BATCH, _BALANCED = 16, 1e-3
_FORCING, _FLOOR, _MATRIX_FREE_SOLVES = 1e-3, 1e-11, 16
"""For conjugate gradients: the relative residual, a relative ridge for dependent columns, and the most solves per step.
"""
_FEW_FOR_SPARSE = 400
"""Beyond this many active columns of a matrix-free problem, conjugate gradients are faster than a factor."""


def support_sizes(problem: Problem, options: Options) -> list[int]:
    """The sizes to which the active set is padded. The largest has room for columns that are about to leave."""
    assert isinstance(problem.form, L1)
    size, rows = problem.design.size, problem.design.rows
    if problem.form.has_ridge and is_matrix_free(problem, options):
        return [size]
    return padded_sizes(min(size, rows + min(rows, 1024) + 1))


def may_need_row_space(problem: Problem, options: Options) -> bool:
    """Whether the support may exceed `support_sizes`. That needs a ridge term, which also allows the n×n form."""
    assert isinstance(problem.form, L1)
    return problem.form.has_ridge and support_sizes(problem, options)[-1] < problem.design.size


def uses_all_columns(problem: Problem, count: int) -> bool:
    """Whether, in JAX, ``count`` is all the columns. A mask then replaces the sort and the gather."""
    return not on_host() and count == problem.design.size


def support_of(problem: Problem, theta: Array) -> Array:
    """The coordinates that are nonzero or unpenalized, for one problem or a batch."""
    assert isinstance(problem.form, L1)
    return (theta != 0) | (problem.strength[..., None] * problem.form.l1 == 0)


class _ActiveSet(NamedTuple):
    """The coordinates, the gradient with the ℓ1 term, their signs (0 if unpenalized), and a mask of the active ones."""

    theta: Array
    gradient: Array
    signs: Array
    member: Array


class System(Protocol):
    """The Hessian on an active set: its diagonal, a limit on solves, a solve on masked coordinates, a product."""

    @property
    def diagonal(self) -> Array: ...

    @property
    def solves(self) -> int: ...

    @property
    def solve(self) -> Callable[[Array, Array], Array]: ...

    @property
    def times(self) -> Callable[[Array], Array]: ...


class _ActiveSetSystem(NamedTuple):
    solve: Callable[[Array, Array], Array]
    times: Callable[[Array], Array]
    diagonal: Array
    solves: int = 2**30


class L1Step(NamedTuple):
    """A step, the change that it makes in the ℓ1 term, and the slope of the whole objective along it.

    Attributes
    ----------
    exact
        Whether it is the minimum of the quadratic model, and no coordinate enters or leaves.
    restarted
        Whether too many columns entered at once, so that `_minimize_on` had to start again.
    """

    direction: Array
    l1_slope: Array
    slope: Array
    exact: Array
    restarted: Array


class _Stage(NamedTuple):
    theta: Array
    converged: Array
    more: Array
    number: Array


def solve_l1(problem: Problem, theta: Array, cold: Array, options: Options) -> tuple[Array, Array]:
    """The optimum, and whether it converged.

    If the strength is below the gradient's rounding error, the optimality conditions cannot select columns. The problem
    is then first solved at a larger strength, whose solution is the warm start.
    """
    assert isinstance(problem.form, L1)
    factors, lengths = problem.form.l1, problem.design.lengths()

    def advance(stage: _Stage) -> _Stage:
        point = point_at(problem, stage.theta)
        rounding = lengths * slope_rounding(point.z, point.terms.g, problem.diagonals(point.terms.d))
        resolved = by_precision(*_RESOLVED) * greatest(ratio(rounding, factors))
        raised = (stage.number == 0) & (problem.strength > 0) & (problem.strength < resolved)
        own = problem.replace(strength=xp.where(raised, resolved, problem.strength))
        # In the second stage, no column may enter in the first step.
        batch = xp.where(stage.number == 0, xp.maximum(_FIRST_BATCH, total(1 * (stage.theta != 0))), 0)
        theta, converged = _solve_from(own, point, cold & (stage.number == 0), batch, rounding, options)
        return _Stage(theta, converged, raised & converged, stage.number + 1)

    yes = xp.array(True)
    end = while_loop(lambda stage: stage.more, advance, _Stage(theta, yes, yes, xp.zeros((), int)))
    return end.theta, end.converged


def slope_rounding(z: Array, g: Array, d: Array) -> Array:
    """The rounding error of the gradient in a column of norm 1."""
    by_sum, by_predictions = totals(g.ravel() ** 2, (d * z).ravel() ** 2)
    return eps() * (4 * xp.sqrt(by_sum) + 16 * xp.sqrt(by_predictions / z.size))


def _solve_from(
    problem: Problem, start: Position, cold: Array, batch: Array, rounding: Array, options: Options
) -> tuple[Array, Array]:
    """Newton's method with an active set. ``batch``, the most columns that may enter in a step, adapts as it goes."""
    assert isinstance(problem.form, L1)
    l1, l2 = problem.strength * problem.form.l1, problem.strength * problem.form.rest.l2
    bounds, free, lengths = l1 * (1 + by_precision(*TIE_MARGIN)) + rounding, l1 == 0, problem.design.lengths()
    sizes, may_be_wide = support_sizes(problem, options), may_need_row_space(problem, options)
    capacity = xp.where(may_be_wide & anywhere(l2 > 0), len(l1), sizes[-1])

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, batch: Array) -> Step:
        urgency, present, candidates = urgencies((theta != 0) | free, xp.abs(gradient) - bounds, lengths)
        order = xp.argsort(-urgency, stable=True)
        entering = xp.maximum(xp.minimum(xp.minimum(candidates, capacity) - present, batch), 0)
        size = present + entering

        def on(index: Index, design: Design, system: _ActiveSetSystem) -> tuple[L1Step, Array]:
            """The step in all coordinates, and the change in the predictions."""
            places = _ranks(urgency) if isinstance(index, slice) else xp.arange(len(index))
            own = l1_step(theta[index], gradient[index], l1[index], places < size, system, (bounds - l1)[index])
            whole = own._replace(direction=overwrite(xp.zeros_like(theta), index, own.direction))
            return whole, design.times(own.direction)

        def gathered(count: int) -> tuple[L1Step, Array]:
            if uses_all_columns(problem, count):
                return on(slice(None), problem.design, _by_gram(problem, d, l2, size, False))
            part = problem.replace(design=problem.design.columns(index := order[:count]))
            if is_matrix_free(problem, options) and count > _FEW_FOR_SPARSE:
                return on(index, part.design, _by_products(part.design, d, l2[index]))
            float32 = uses_float32(part, options)
            return on(index, part.design, _by_gram(part, d, l2[index], size, float32))

        def by_rows(count: int) -> tuple[L1Step, Array]:
            design = problem.design.columns(index := order[:count])
            return on(index, design, _by_row_gram(problem, design, index, d, l2[index]))

        beyond = functools.partial(at_size, size, [len(theta)], by_rows) if may_be_wide else None
        move, shift = at_size(size, sizes, gathered, beyond)
        settled = move.exact & ((entering > 0) | (candidates == present))
        # Under a weak penalty even a negligible step can change which columns enter, so test the active gradients too.
        settled &= near | ~anywhere((theta != 0) & ~free & (xp.abs(gradient + l1 * xp.sign(theta)) > _BALANCED * l1))
        batch = xp.where(move.restarted, entering // 4, xp.maximum(batch, 2 * entering))
        batch = xp.maximum(batch, 1)
        return Step(move.direction, shift, move.l1_slope, settled, ~xp.isfinite(move.l1_slope), batch)

    # The optimality test takes one more Newton step, which squares the remaining error.
    stopping = Stopping(by_precision(1e-9, 1e-4), 500 + 20 * sizes[-1], 25)
    stopping = Stopping(by_precision(1e-5, 1e-4), 60, 3) if options.fast else stopping
    end, _, converged = minimize(problem, start, cold, propose, batch, stopping)
    return end.theta, converged


def urgencies(support: Array, excess: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """Each column's priority for the active set, the size of the support, and the number of positive priorities.

    The priority is ∞ on the support. Off it, it is the ``excess`` of the gradient over its bound, per unit of length.
    """
    urgency = xp.where(support, np.inf, xp.where(excess > 0, excess / lengths, 0))
    present, candidates = totals(support.astype(int), (urgency > 0).astype(int))
    return urgency, present, candidates


def _ranks(scores: Array) -> Array:
    """Each entry's position in a stable descending sort."""
    earlier = xp.arange(len(scores)) < xp.arange(len(scores))[:, None]
    return total(1 * xp.where(earlier, scores >= scores[:, None], scores > scores[:, None]))


def _by_gram(problem: Problem, d: Array, l2: Array, size: Array, float32: bool) -> _ActiveSetSystem:
    hessian = plus_diagonal(problem.gram(problem.design.in_float32() if float32 else problem.design, d), l2)
    scaled, scale = equilibrate(hessian)
    # With this tiny ridge, dependent columns give a long step along their null vector, which ends when one reaches 0.
    shifted = plus_diagonal(scaled, 4 * (float(np.finfo(np.float32).eps) if float32 else eps()) * size)

    def solve(member: Array, vector: Array) -> Array:
        lower = cholesky(plus_diagonal(shifted * (member & member[:, None]), ~member))
        return scale * cholesky_solve(lower, xp.where(member, scale * vector, 0))

    return _ActiveSetSystem(solve, lambda vector: hessian @ vector, scale**-2)


def _by_row_gram(problem: Problem, design: Design, index: Array, d: Array, l2: Array) -> _ActiveSetSystem:
    """The system for any number of columns, solved as an n×n one for the change in the rows' slopes (Woodbury)."""
    assert isinstance(problem.form, L1)
    free = np.array(problem.form.rest.free, int)
    # (free, active): the position in the active set of each coordinate that may have no ridge.
    places, columns = 1.0 * (index == free[:, None]), problem.design.columns(free).written_out()
    diagonal = design.squares(xp.abs(problem.diagonals(d))) + l2
    curved = functools.partial(problem.curvature_times, d)
    corner = places @ (l2 + 16 * eps() * diagonal)

    def by_rows(member: Array, vector: Array) -> Array:
        inverse, present = xp.where(member & ~places.any(axis=0), 1 / l2, 0), places @ (1.0 * member)
        explicit = columns * present[:, None]
        matrix = xp.block(
            [
                [plus_diagonal(curved(design.row_gram(inverse)).T, 1), -curved(explicit).T],
                [explicit, xp.diag(xp.where(corner > 0, corner, 1))],
            ]
        )
        right = xp.concatenate([curved(design.times(inverse * vector)), present * (places @ vector)])
        slopes, free_step = xp.split(solve(matrix, right), [design.rows])
        return inverse * (vector - design.transposed_times(slopes)) + free_step @ places

    return _ActiveSetSystem(by_rows, lambda v: design.transposed_times(curved(design.times(v))) + l2 * v, diagonal)


def _by_products(design: Design, d: Array, l2: Array) -> _ActiveSetSystem:
    hessian, limit = Hessian(design, d, l2 + _FLOOR * (l2 == 0) * design.squares(d)), 100 + design.size // 10

    def solve(member: Array, vector: Array) -> Array:
        return hessian.solve_among(member, vector * member, _FORCING, limit)[0]

    return _ActiveSetSystem(solve, hessian.times, hessian.diagonal, _MATRIX_FREE_SOLVES)


def l1_step(
    theta: Array, gradient: Array, l1: Array, member: Array, system: System, noise: Array | None = None
) -> L1Step:
    """The Newton step on the coordinates that are a ``member``, for one problem or a batch.

    ``gradient`` is that of the smooth part, and ``l1`` holds the ℓ1 term's weights. A coordinate at 0 gets the sign in
    which it descends. The step is 0 if every subgradient is within its ``noise``, which would otherwise give long
    steps along a flat direction, as of dependent columns.
    """
    signs = xp.sign(xp.where(theta != 0, theta, -gradient)) * (l1 > 0)
    subgradient = gradient + l1 * signs
    if noise is not None:
        subgradient *= anywhere(member & ~(xp.abs(subgradient) <= noise))
    step, restarted, complete = _minimize_on(_ActiveSet(theta, subgradient, signs, member), system)
    changed = signs * (theta != 0) != signs * (theta + step != 0)
    changes, l1_slope, slope = totals(1.0 * changed, l1 * signs * step, subgradient * step)
    return L1Step(step, l1_slope, slope, complete & (changes == 0), restarted)


class _ActiveSetState(NamedTuple):
    step: Array
    member: Array
    stepwise: Array
    done: Array
    solves: Array


def _minimize_on(active: _ActiveSet, system: System) -> tuple[Array, Array, Array]:
    """A step to the minimum of the quadratic model on a subset of the active set on which no sign changes.

    It first drops all coordinates that would change sign at once, which usually takes two or three solves. If that
    gains less than moving one coordinate would, it restarts and stops at each sign change, which always descends.
    Returns the step, whether it restarted, and whether it reached that minimum. On the host the arguments may be a
    batch.
    """

    def descend(state: _ActiveSetState, given: tuple[_ActiveSet, System, Array]) -> _ActiveSetState:
        (theta, gradient, signs, members), system, least_gain = given
        leaving = xp.where(state.member, 0, -theta)
        target = leaving - system.solve(state.member, gradient + system.times(leaving))
        crossing = state.member & (signs * (theta + target) < 0)
        reach = xp.where(crossing, (theta + state.step) / (state.step - target), np.inf)
        first, stepwise = -greatest_of_each(-reach, -np.inf), state.stepwise[..., None]
        dropped = crossing & (~stepwise | (reach <= first[..., None]))
        partial = xp.where(dropped, -theta, state.step + first[..., None] * (target - state.step))

        change, left = totals(target * (gradient + system.times(target) / 2), xp.abs(leaving))
        feasible = first == np.inf
        again = feasible & ~state.stepwise & (left > 0) & (-change < least_gain)
        step = xp.where(feasible[..., None], target, xp.where(stepwise, partial, 0))
        return _ActiveSetState(
            step=xp.where(again[..., None], 0, step),
            member=xp.where(again[..., None], members, state.member & ~dropped),
            stepwise=state.stepwise | again,
            done=(feasible & ~again) | xp.isnan(first),
            solves=state.solves + state.stepwise,
        )

    gains = xp.where(active.member & (active.theta == 0), active.gradient**2 / system.diagonal, 0)
    least_gain, none = greatest_of_each(gains) / 4, xp.zeros(gains.shape[:-1], int)
    start, limit = _ActiveSetState(xp.zeros_like(active.theta), active.member, none > 0, none > 0, none), system.solves
    end = batched_loop(lambda state: ~state.done & (state.solves < limit), descend, start, (active, system, least_gain))
    return end.step, end.stepwise, end.done

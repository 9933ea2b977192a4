"""Newton's method for a batch of refits, continued from the solution on all rows. Its first step is ALO's.

With an ``accuracy`` above 0, a refit stops once a step is that small a share of all its steps so far, both in the
held-out rows and over the others. That usually takes two steps more than ALO.
"""

import functools
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.linalg

from ..._backend.arrays import Array, Index, ratio, xp
from ..._backend.lapack import diagonal_of, plus_diagonal, solve
from ..._backend.precision import by_precision, eps
from ..._backend.tree import Tree, static
from ..._linalg.design import DenseDesign
from ..._linalg.factor import Factor, generic_vector
from ..._model.loss import LossTerms
from ...penalties._forms import L1, Diagonal
from ..hessian import gauge_curvatures
from ..l1.active_set import TIE_MARGIN, System, l1_step, slope_rounding, support_of, urgencies
from ..l1.row_path import l1_violation
from ..l1.swept_hessian import SweptHessians, Tableau
from ..newton import Position, Step, Stopping, minimize, point_at, tolerance
from ..options import FAST
from ..problem import Problem, SoftmaxProblem
from ..smooth.newton_cg import FORCING, newton_step, stopping_for

R = TypeVar("R")


_ITERATIONS, _PRODUCTS = 40, 40
"""Beyond this many Newton steps, or products within one, it is cheaper to factor the refit's own Hessian."""
_ROUGH_FORCING, _FAR_FORCING = 0.05, 1e-3
_SPARE_COLUMNS, _ENTERING, _ROUNDS = 64, 8, 4
"""A working set has so many inactive columns at first. So many enter in one step, and it may grow so many times."""
_LEFT, _ROUGHLY_LEFT = 1e-4, 0.2
"""An exact refit, and a rough one, may leave this share of its first violation of the optimality conditions."""
_WORST_CONDITION, _TIE, _DEPENDENT = 1e7, 1e-9, 1e-11


def solve_with_shared_factor(
    full: Problem, batch: Problem, theta: Array, factor: Factor, accuracy: float = 0.0
) -> tuple[Array, Array, Array]:
    """For smooth problems: their solutions, their predictions, and whether those can be trusted.

    The full problem's factor is the only one used, so all the work is in matrix products.
    """
    factor = factor.as_preconditioner()
    if full.loss.softmax:
        full, batch = (SoftmaxProblem(**vars(each)) for each in (full, batch))
    at_full = point_at(full, theta)
    gauge, reach = gauge_curvatures(full, at_full.terms.d) if full.loss.shift_invariant else None, _reach(full, at_full)

    def propose(problem: Problem, theta: Array, gradient: Array, d: Array, near: Array, travelled: Array) -> Step:
        # Far from the full fit, its factor greatly overestimates some curvatures, which a loose solve would miss.
        # The residual understates them in proportion to the distance.
        far = _FAR_FORCING / xp.clip(travelled / (20 * reach), 1, _FAR_FORCING / eps() ** 0.5 + 1)
        forcing = xp.where(travelled > 2 * reach, far, _ROUGH_FORCING if accuracy else FORCING)
        direction, solved = newton_step(problem, theta, gradient, d, factor, _PRODUCTS, forcing, gauge)
        shift = problem.shift(direction)
        travelled = travelled + xp.abs(shift).max(axis=tuple(range(1, shift.ndim)))
        return Step(direction, shift, xp.zeros(len(theta)), solved, xp.zeros_like(solved), travelled)

    start, stopping = _start(full, batch, at_full), _stopping(full, at_full, accuracy)
    end, _, converged = minimize(batch, start, xp.array(False), propose, xp.zeros(len(start.z)), stopping)
    z = batch.joined(end.z, end.terms.d)
    if accuracy:
        return end.theta, z, converged  # ALO would have been NaN for a set that leaves a direction open
    if not factor.is_explicit:
        return end.theta, z, converged  # this is asked for only where the penalty leaves none open

    # A direction that only the missing rows determined would keep its start. It shows as a system that has no
    # solution, or a very long one, for a right-hand side with a part in every direction.
    probe = full.hessian_times(theta, at_full.terms.d, factor.unwhiten(generic_vector(np.ones(len(theta), bool))))
    probes = xp.tile(probe / xp.linalg.norm(factor.whiten(probe)), (len(end.z), 1))
    closely = 1e-3 / len(theta) ** 0.5
    found, determined = newton_step(batch, end.theta, probes, end.terms.d, factor, _PRODUCTS, closely, gauge)
    return end.theta, z, converged & determined & (-xp.vecdot(found, probes) < by_precision(1e4, 1e2))


def solve_on_own_supports(
    full: Problem, batch: Problem, theta: Array, accuracy: float = 0.0, unique: bool = False
) -> tuple[Array, Array, Array]:
    """For ℓ1 problems on the host: their solutions, their predictions, and whether those can be trusted.

    Each has its own active set, within a working set that they share. A refit is trusted only if all its solutions
    predict alike on the rows of ``full`` or, with ``unique``, only if it has no other solution.
    """
    form, at_full = full.form, point_at(full, theta)
    assert isinstance(form, L1)
    point, stopping = _start(full, batch, at_full), _stopping(full, at_full, accuracy)
    room = (full.strength * form.l1 - np.abs(full.gradient(theta, at_full.terms.g))) / full.design.lengths()
    working = support_of(full, theta)
    support, spare = np.array(working), max(_SPARE_COLUMNS, working.sum() * (full.coupling is not None))
    working[np.argsort(np.where(working, np.inf, room))[:spare]] = True

    _, g, d = at_full.terms
    rounding = eps() ** 0.5 * np.linalg.norm(g) + slope_rounding(at_full.z, g, full.diagonals(d))
    thetas, z, trusted = np.array(point.theta), np.array(full.padded(point.z)), np.zeros(len(point.z), bool)
    pending, left = np.arange(len(z)), _ROUGHLY_LEFT if accuracy else _LEFT
    for _ in range(_ROUNDS):
        index, rest = np.flatnonzero(working), batch.weighted(_take(batch.weighting, pending))
        own = rest.form  # which differs between refits at their own scales
        assert isinstance(own, L1)
        part = rest.replace(
            design=DenseDesign(np.ascontiguousarray(full.design.columns(index).written_out())),
            form=own.replace(rest=Diagonal(own.rest.l2[..., index]), l1=own.l1[..., index]),
        )
        start = point._replace(theta=thetas[np.ix_(pending, index)])
        on_all_rows = part.weighted(full.weighting)
        tableau = None if full.coupling is None else Tableau(on_all_rows, support[index], at_full.terms.d)
        propose = functools.partial(_propose_on_supports, tableau, _ROUGH_FORCING if accuracy else FORCING)
        end, _, converged = minimize(part, start, np.array(False), propose, None, stopping)
        thetas[np.ix_(pending, index)], z[pending] = end.theta, rest.joined(end.z, end.terms.d)

        # A small step proves optimality only if its linear system was well solved, so test the conditions too.
        converged &= _violation(part, end) <= left * _violation(part, start) + rounding
        shares = np.abs(rest.transposed_times(end.terms.g)) / (rest.strength[:, None] * own.l1)
        # A rough refit's last step may leave any column at 0 about to enter. Among nearly dependent columns, a slight
        # violation then makes a long move.
        inactive = (thetas[pending] == 0) & (own.l1 > 0) if accuracy else ~working
        outside = converged[:, None] & inactive & (shares > 1 + TIE_MARGIN[0])
        again = outside.any(axis=1)
        solved = converged & ~again
        trusted[pending] = solved & _is_determined(part, end, shares, index, tableau, solved & (not unique))
        if not again.any():
            break
        working |= outside.any(axis=0)
        pending, point = pending[again], _take(end, again)
    return thetas, z, trusted


def _violation(batch: Problem, point: Position) -> Array:
    """Each refit's largest subgradient of least norm, per unit of its column's length."""
    assert isinstance(batch.form, L1)
    gradient, l1 = batch.gradient(point.theta, point.terms.g), batch.strength[:, None] * batch.form.l1
    return ratio(l1_violation(point.theta, gradient, l1), batch.design.lengths()).max(axis=1, initial=0)


def _take(batch: R, index: Index | np.bool_) -> R:
    return jax.tree.map(lambda array: array[index], batch)


def _start(full: Problem, batch: Problem, at_full: Position) -> Position:
    count, (theta, z, unit_terms) = len(batch.weights), at_full
    thetas, z = xp.tile(theta, (count, 1)), xp.broadcast_to(z, (count, *z.shape))
    if full.coupling is not None:
        return Position(thetas, z, batch.near(unit_terms.d).terms(z))
    shares = xp.where(full.weights > 0, batch.weights / full.weights, 0)
    terms = LossTerms(*(shares.reshape(shares.shape + (1,) * (each.ndim - 1)) * each for each in unit_terms))
    return Position(thetas, z, terms)


def _reach(full: Problem, at_full: Position) -> Array:
    """Twice the distance over which a row's slope typically changes by its own size."""
    return 2 * xp.abs(at_full.terms.g).sum() / xp.abs(full.diagonals(at_full.terms.d)).sum()


def _stopping(full: Problem, at_full: Position, accuracy: float) -> Stopping:
    if not accuracy:
        return stopping_for(FAST, _ITERATIONS)
    fitted, reach = at_full.z, _reach(full, at_full)
    negligible = tolerance() ** 2 * xp.var(fitted) + (100 * eps()) ** 2 * xp.mean(fitted**2)

    def share_of_move(problem: Problem, z: Array, g: Array, d: Array, shift: Array) -> Array:
        moved, held_out = z + shift - fitted, problem.by_row(problem.weights < full.weights)
        own_step, own_move = (problem.inner(held_out * each, each) for each in (shift, moved))
        step, move = (xp.abs(problem.inner(problem.curvature_times(d, each), each)) for each in (shift, moved))
        floor = negligible * xp.abs(problem.diagonals(d)).reshape(len(z), -1).mean(axis=1)
        own_move = xp.minimum(own_move, reach**2) + negligible  # a long move must still end accurately
        return xp.sqrt(xp.maximum(ratio(own_step, own_move), ratio(step, move + floor)))

    return stopping_for(FAST, _ITERATIONS)._replace(goal=accuracy, size=share_of_move)


class Hessians(Tree):
    """A `System` for each element of a batch. ``scaled`` has a unit diagonal."""

    scaled: Array
    diagonal: Array
    solves: int = static(default=4 * _ENTERING)

    @classmethod
    def of(cls, problem: Problem, index: np.ndarray, d: Array, l2: Array) -> "Hessians":
        columns = np.asarray(problem.design.written_out())[index]
        if problem.has_blocks:
            by_row = columns.reshape(*index.shape, *problem.offset.shape).swapaxes(1, 2)
            curved = (by_row @ d).swapaxes(1, 2).reshape(columns.shape)
        else:
            curved = columns * (d if problem.outputs is None else np.repeat(d, problem.outputs, axis=1))[:, None, :]
        return cls.scaling(plus_diagonal(curved @ columns.mT, l2))

    @classmethod
    def scaling(cls, matrices: Array) -> "Hessians":
        """From matrices that are not read again."""
        diagonal = xp.where(diagonal_of(matrices) > 0, diagonal_of(matrices), 1)
        scale = diagonal**-0.5
        matrices *= scale[:, :, None] * scale[:, None, :]
        return cls(matrices, diagonal)

    def solve(self, member: Array, vector: Array) -> Array:
        scale, matrices = member * self.diagonal**-0.5, self.scaled * (member[:, :, None] & member[:, None, :])
        # With this shift, dependent columns give a long step along their null vector, until one leaves.
        matrices = plus_diagonal(matrices, xp.where(member, 4 * eps() * member.shape[1], 1))
        return scale * solve(matrices, (scale * vector)[..., None])[..., 0]

    def times(self, vector: Array) -> Array:
        roots = xp.sqrt(self.diagonal)
        return roots * (self.scaled @ (roots * vector)[..., None])[..., 0]


def _gathered(
    problem: Problem, urgency: Array, size: Array, d: Any, tableau: Tableau | None, forcing: float
) -> tuple[np.ndarray, Array, System]:
    """Each element's ``size`` most urgent columns: their indices, which of those are no padding, and their Hessian.

    With a ``tableau``, they stay where they are among all the columns.
    """
    assert isinstance(problem.form, L1)
    if tableau is not None:
        index = np.broadcast_to(np.arange(urgency.shape[1]), urgency.shape)
        member = np.zeros(urgency.shape, bool)
        np.put_along_axis(member, np.argsort(-urgency, axis=1), index < size[:, None], axis=1)
        diagonals = np.broadcast_to(tableau.diagonal, urgency.shape)
        return index, member, SweptHessians(d, problem.strength, diagonals, tableau, forcing, 4 * _ENTERING)
    index = np.argsort(-urgency, axis=1)[:, : size.max()]
    l2 = np.take_along_axis(problem.strength[:, None] * problem.form.rest.l2, index, axis=1)
    hessians = Hessians.of(problem, index, d, l2)
    return index, np.arange(index.shape[1]) < size[:, None], hessians


def _propose_on_supports(
    tableau: Tableau | None, forcing: float, problem: Problem, theta: Array, gradient: Array, d: Any, *unused: object
) -> Step:
    """The `l1_step` of each refit, on its support and its most urgent other columns."""
    assert isinstance(problem.form, L1)
    l1 = problem.strength[:, None] * problem.form.l1
    support, excess = (theta != 0) | (l1 == 0), np.abs(gradient) - l1 * (1 + TIE_MARGIN[0])
    urgency, present, candidates = urgencies(support, excess, problem.design.lengths())
    size = np.minimum(candidates, present + (_ENTERING if tableau is None else _ENTERING + present // 8))
    index, member, hessians = _gathered(problem, urgency, size, d, tableau, forcing)

    own, slopes, bounds = (np.take_along_axis(each, index, axis=1) for each in (theta, gradient, l1))
    step, direction = l1_step(own, slopes, bounds, member, hessians), np.zeros_like(theta)
    np.put_along_axis(direction, index, step.direction, axis=1)
    return Step(direction, problem.shift(direction), step.l1_slope, step.exact, ~np.isfinite(step.l1_slope), None)


def _is_determined(
    problem: Problem, end: Position, shares: Array, index: np.ndarray, tableau: Tableau | None, lenient: Array
) -> Array:
    """Whether each refit's solution is unique or, where it is ``lenient``, whether all its solutions predict alike.

    Solutions differ only in the columns that are active or tie with those. They predict alike if a basis of these
    columns on all rows stays independent on the refit's rows. So one-hot columns that add up to the intercept pass,
    unless the refit lacks a level.

    ``shares`` are |gradient| / bound for all columns, of which ``problem`` has those in ``index``.
    """
    assert isinstance(problem.form, L1)
    l1 = problem.strength[:, None] * problem.form.l1
    support, ties = (end.theta != 0) | (l1 == 0), np.zeros(shares.shape, bool)
    if not (problem.form.has_ridge and (problem.form.rest.l2[problem.form.l1 > 0] > 0).all()):
        own = np.abs(problem.gradient(end.theta, end.terms.g)) / l1
        least = np.min(own, axis=1, initial=1, where=support & (l1 > 0))
        ties = np.isfinite(shares) & (shares > least[:, None] * (1 - _TIE))
        ties[:, index] &= ~support
    determined = ~ties.any(axis=1) & _are_independent(problem, support, end.terms.d, tableau)

    doubtful = lenient & ~determined & (ties[:, index].sum(axis=1) == ties.sum(axis=1))
    if doubtful.any() and not problem.loss.partly_linear:
        support[doubtful] = _bases(problem, (support | ties[:, index])[doubtful])
        determined |= doubtful & _are_independent(problem, support, end.terms.d, tableau)
    return determined


def _are_independent(problem: Problem, columns: Array, d: Any, tableau: Tableau | None) -> Array:
    """Whether each refit's Hessian on its ``columns`` is well conditioned, by a solve with a generic vector."""
    closely = 0.1 / problem.design.size**0.5  # so that no direction of the probe goes unseen
    _, member, hessians = _gathered(problem, 1.0 * columns, columns.sum(axis=1), d, tableau, closely)
    roots, probe = np.sqrt(hessians.diagonal), member * generic_vector(np.ones(member.shape[1], bool))
    return np.abs(roots * hessians.solve(member, roots * probe)).max(axis=1, initial=0) < _WORST_CONDITION


def _bases(problem: Problem, columns: Array) -> np.ndarray:
    """For each mask of columns, a subset that has the same span on all rows, by QR with column pivoting."""
    used, values = np.flatnonzero(columns.any(axis=0)), problem.design.written_out()
    if problem.coupling is not None:
        values = problem.coupling.seen(values, np.ones(problem.design.rows))
    units = np.asarray(ratio(values[used], np.linalg.norm(values[used], axis=1, keepdims=True)))
    triangle = scipy.linalg.qr(units.T, mode="r")[0][: len(used)]
    masks, which = np.unique(columns, axis=0, return_inverse=True)
    for mask in masks:
        factor, order = scipy.linalg.qr(triangle[:, mask[used]], mode="r", pivoting=True)
        rank = np.count_nonzero(np.abs(factor.diagonal()) > _DEPENDENT)
        mask[np.flatnonzero(mask)[order[rank:]]] = False
    return masks[which]

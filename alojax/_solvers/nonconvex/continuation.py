"""Continuation in the strength, which defines the fit under a weakly convex penalty.

The path begins at the null model. The *top* strength is the least at which that is optimal. The path visits the
strengths ``top · 10^(−k/20)`` at *levels* k = 1, 2, …, each from the previous solution, and ends at the requested
strength. It depends only on the rows of positive weight. So a refit inherits nothing from its held-out rows, and a fit
does not depend on which other strengths a search has tried.
"""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array, dot, ratio, total, xp
from ..._backend.choice import on_host
from ..._backend.control import batched_loop
from ..._backend.lapack import eigh, gram
from ..._backend.precision import by_precision, eps
from ..._linalg.design import DenseDesign
from ..._linalg.factor import by_cholesky, equilibrate, generic_vector
from ...penalties._weakly_convex import WeaklyConvex
from ..l1.active_set import TIE_MARGIN
from ..problem import Problem
from .concave_descent import ByActiveSets, ByProximalSteps, Entering, Members, MemberWeighting

_PER_DECADE, _LEVELS = 20, 200
"""The levels per decade of strength, and the most levels."""
_ROUNDS = 60
"""The most calls of the local solver at one strength."""
_BATCHES = 5
_CANCELLED = 1e-13
"""A variance below this share of the mean square is rounding error."""
_MOST_COLUMNS = 500


class PathEnd(NamedTuple):
    """For each member: the solution, whether it was reached, and the top strength."""

    theta: Array
    converged: Array
    top: Array


class _PathState(NamedTuple):
    """Each member is at the strength of its ``level`` or, if ``last``, at the requested one. Level 0 is the null model.

    ``converged`` is from the local solver's last call, and ``record`` is the member's key in the `_PathCache`.
    """

    theta: Array
    top: Array
    level: Array
    last: Array
    converged: Array
    rounds: Array
    finished: Array
    record: Array
    entering: Entering | None = None


def follow_paths(full: Problem, weighting: MemberWeighting, first: Array) -> PathEnd:
    """Solve a batch of problems that differ from ``full`` in their weights, strengths and columns' scales.

    ``first`` is their common cold start, which is 0 except for an intercept. Its predictions are added to the offset.
    """
    form, count = full.form, len(weighting.weights)
    assert isinstance(form, WeaklyConvex)
    whole = Members(**vars(full.replace(offset=full.predict(first)))).weighted(weighting)
    solver = ByProximalSteps() if form.as_sparse() is None else ByActiveSets()
    memory = _MEMORY.get() if on_host() and form.start is None else None

    def at_own_strengths(state: _PathState, given: MemberWeighting) -> tuple[Members, Array]:
        is_null = (state.level == 0) & ~state.last
        on_path = xp.where(is_null, by_precision(1e100, 1e18), _strength_at(state.top, state.level))
        return whole.weighted(given._replace(strength=xp.where(state.last, given.strength, on_path))), is_null

    def moved_on(state: _PathState, given: MemberWeighting) -> _PathState:
        """If this strength is solved, move to the next at which the solution can change."""
        members, is_null = at_own_strengths(state, given)
        entering = solver.entering(members, state.theta, is_null)
        solved = state.converged & (state.rounds <= _ROUNDS)
        solved &= entering.strength <= members.strength * (1 + 2 * by_precision(*TIE_MARGIN))
        state = state._replace(top=xp.where(is_null, entering.strength, state.top))
        if memory is not None:
            memory.record(state, solved & ~state.last)
        decades = xp.log10(state.top) - xp.log10(entering.strength)
        skipped = xp.clip(xp.nan_to_num(xp.floor(_PER_DECADE * decades), nan=_LEVELS), 0, _LEVELS).astype(int)
        level = xp.maximum(state.level, entering.steady * skipped) + 1
        arrived = ~(_strength_at(state.top, level) > given.strength) | (level > _LEVELS)
        return state._replace(
            level=xp.where(solved, level, state.level),
            last=state.last | (solved & arrived),
            rounds=state.rounds * ~solved,
            finished=solved & state.last,
            entering=entering,
        )

    def advance(state: _PathState, given: MemberWeighting) -> _PathState:
        assert state.entering is not None
        members, is_null = at_own_strengths(state, given)
        theta, converged = solver.descend(members, state.theta, state.entering, is_null, state.last)
        rounds = xp.where(converged, state.rounds + 1, _ROUNDS + 1)
        return moved_on(state._replace(theta=theta, converged=converged, rounds=rounds), given)

    ratios = 1 if weighting.ratios is None else weighting.ratios
    zero, started = xp.zeros(count, int), xp.array(form.start is not None and xp.isfinite(form.start).all())
    theta = xp.tile(0 * first if form.start is None else xp.where(started, form.start - first, 0), (count, 1)) * ratios
    state = _PathState(theta, xp.ones(count), zero, started | (zero > 0), zero > 0, zero, zero > 0, zero)
    state = state if memory is None else memory.recall(whole, state)
    if may_condense(whole):
        whole = whole.replace(**(condensed(whole) if memory is None else memory.condensed(whole, state)))
    state = moved_on(state, whole.weighting)
    end = batched_loop(lambda state: ~state.finished & (state.rounds <= _ROUNDS), advance, state, whole.weighting)
    theta = first + end.theta / ratios
    if full.loss.shift_invariant and full.intercept:
        # The loss is shift-invariant, so choose the intercepts that give the predictions a mean of 0.
        level = dot(weighting.weights, full.shift(theta).mean(axis=-1)) / total(weighting.weights)
        theta -= level[:, None] * (xp.arange(full.coordinates) % full.design.size == form.columns)
    return PathEnd(theta, end.finished, end.top)


def follow_path(problem: Problem, first: Array) -> PathEnd:
    """`follow_paths` for one problem."""
    weighting = MemberWeighting(problem.weights[None], problem.ignored[None], problem.strength[None], None)
    return PathEnd(*(each[0] for each in follow_paths(problem, weighting, first)))


def refit_by_paths(batch: Problem, first: Array) -> PathEnd:
    """`follow_paths` for a batch of refits. If the model standardizes, each takes its scales from its own rows."""
    assert isinstance(batch.form, WeaklyConvex)
    ratios = None
    if batch.form.standardized:
        shares = batch.weights / total(batch.weights)[:, None]
        squares = batch.design.squares(shares)
        variances = squares - batch.design.transposed_times(shares) ** 2
        varies = variances > by_precision(_CANCELLED, 1e-5) * squares
        ratios = xp.tile(xp.sqrt(xp.where(varies, variances, 1)), batch.outputs or 1)
    return follow_paths(batch, MemberWeighting(*batch.weighting, ratios), first)


def determine_free_columns(batch: Problem) -> Array:
    """Whether the unpenalized columns are independent on each refit's rows. In JAX, only an intercept passes."""
    assert isinstance(batch.form, WeaklyConvex)
    if (sparse := batch.form.as_sparse()) is None:
        return xp.array(True)
    is_free = (sparse.l1 + sparse.rest.l2 == 0).reshape(-1, batch.design.size).any(axis=0)
    if not on_host() or is_free.sum() <= batch.intercept:
        return is_free.sum() <= batch.intercept
    free = batch.design.columns(np.flatnonzero(is_free))
    return by_cholesky(np.array([free.gram(weights) for weights in batch.weights]), eps())[1] < 1e-6


def _strength_at(top: Array, level: Array | int) -> Array:
    return top * 10 ** (-level / _PER_DECADE)


class _PathSolution(NamedTuple):
    """A solution on a path, by its nonzero coordinates."""

    top: Array
    places: Array
    values: Array


class _PathCache:
    """The solutions on the paths followed so far, by level. A path's key is a digest of its problem."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._paths: dict[int, dict[int, _PathSolution]] = {}
        self._failed_at: dict[int, Array] = {}
        self._condensed: dict[bytes, dict[str, object]] = {}

    def recall(self, members: Members, state: _PathState) -> _PathState:
        """Move each member to the last cached point of its path that lies above its strength."""
        shared = hashlib.blake2b(type(members.loss).__name__.encode() + bytes(members.ratios is None))
        of_design = members.design.transposed_times(generic_vector(np.ones(members.design.rows, bool)))
        for leaf in jax.tree.leaves((members.loss, members.form, members.y, members.offset, of_design)):
            shared.update(np.asarray(leaf).tobytes() if isinstance(leaf, np.ndarray | np.generic) else b"")
        state = jax.tree.map(np.array, state)
        for member, (weights, strength) in enumerate(zip(members.weights, members.strength, strict=True)):
            (digest := shared.copy()).update(weights.tobytes())
            state.record[member] = number = self._numbers.setdefault(digest.digest(), len(self._numbers))
            if points := self._paths.setdefault(number, {}):
                state.rounds[member] = (_ROUNDS + 1) * (strength < self._failed_at.get(number, 0))
                level = max(at for at, point in points.items() if not at or _strength_at(point.top, at) > strength)
                state.top[member], index, values = points[level]
                state.theta[member] = 0
                state.theta[member, index], state.level[member], state.converged[member] = values, level, True
        return state

    def condensed(self, members: Members, state: _PathState) -> dict[str, object]:
        """`condensed`, cached for the last few batches."""
        key = state.record.tobytes()
        found = self._condensed.pop(key) if key in self._condensed else condensed(members)
        self._condensed = dict(list(self._condensed.items())[-_BATCHES:]) | {key: found}
        return found

    def record(self, state: _PathState, solved: Array) -> None:
        """Store the points that are ``solved``, and the strengths at which paths have failed."""
        for member in np.flatnonzero(~state.converged & ~state.last & (state.level > 0)):
            self._failed_at.setdefault(int(state.record[member]), _strength_at(state.top[member], state.level[member]))
        for member in np.flatnonzero(solved):
            index = np.flatnonzero(theta := state.theta[member])
            self._paths[int(state.record[member])][int(state.level[member])] = _PathSolution(
                state.top[member], index, theta[index]
            )


_MEMORY = contextvars.ContextVar[_PathCache | None]("paths", default=None)


@contextlib.contextmanager
def remembering_paths() -> Iterator[None]:
    """Within this, fits and refits at several strengths follow each path only once. No result changes."""
    token = _MEMORY.set(_MEMORY.get() or _PathCache())
    try:
        yield
    finally:
        _MEMORY.reset(token)


def may_condense(problem: Problem) -> bool:
    """Whether it is a least-squares problem with enough rows per column for `condensed` to save time."""
    design, is_least_squares = problem.design, problem.loss.quadratic and problem.outputs is None
    is_tall = design.size <= _MOST_COLUMNS and design.rows >= 4 * design.size + 400
    return on_host() and is_least_squares and is_tall and type(design) is DenseDesign


def condensed(batch: Problem) -> dict[str, object]:
    """The fields of an equivalent batch of least-squares problems on at most half as many rows, or else no fields.

    Rows whose weights are in the same proportion in every member form a group, as a fold's rows do. A large group is
    replaced by a square root of its Gram matrix ``[X, r]ᵀ·W·[X, r]``, with ``r = y − offset``. Total weights are kept.
    """
    values, most = np.asarray(batch.design.written_out()), batch.weights.max(axis=0)
    shares, side = ratio(batch.weights, most), len(values) + 1
    patterns = np.sum(generic_vector(np.ones(len(shares), bool))[:, None] * shares, axis=0).astype(np.float32)
    _, groups, sizes = np.unique(patterns, return_inverse=True, return_counts=True)
    if 2 * np.minimum(sizes, side).sum() > len(groups):
        return {}

    joined = np.vstack([values, batch.y - batch.offset])
    alone = sizes[groups] <= side
    blocks, weights = [joined[:, alone]], [batch.weights[:, alone]]
    for group in np.flatnonzero(sizes > side):
        rows = np.flatnonzero(groups == group)
        if not np.allclose(shares[:, rows], shares[:, rows[:1]], rtol=1e-14, atol=0):
            return {}
        each = most[rows].sum() / side
        blocks.append(_root(gram(joined[:, rows], ratio(most[rows], each))))
        weights.append(np.repeat(each * shares[:, rows[:1]], side, axis=1))
    fewer, own = np.hstack(blocks), np.hstack(weights)
    design = DenseDesign(fewer[:-1])
    return {"design": design, "y": fewer[-1], "offset": np.zeros(design.rows), "weights": own, "ignored": own == 0}


def _root(matrix: Array) -> np.ndarray:
    """An R with ``R·Rᵀ = matrix``, for a positive semidefinite matrix with columns of any scale."""
    values, vectors = eigh(equilibrate(matrix)[0])
    return np.asarray(np.sqrt(matrix.diagonal())[:, None] * vectors * np.sqrt(np.maximum(values, 0)))

"""A piecewise linear loss under an ℓ1 penalty or none, by the simplex method of Barrodale and Roberts (1973).

The objective is a linear function plus *hinges* ``jump · max(a·θ − kink, 0)``, one for each kink of a row's loss or of
the penalty. At a vertex, a *basis* of as many hinges as coordinates are at their kinks. A step releases one of them,
and crosses other kinks while the objective still decreases. A refit starts at a nearby vertex, so it needs few steps.
"""

import collections
from typing import NamedTuple

import numpy as np

from ..._backend.control import batched_loop
from ..._backend.lapack import inverses
from ...penalties._forms import Diagonal, Structured
from ...penalties._terms import L1Norm
from ..options import tie_tolerance
from ..problem import Problem
from .envelope import Multipliers, median_deviation

_MOST_COORDINATES, _REMEMBERED = 500, 16
_SLACK = 1e-9
"""The relative tolerance of the optimality conditions."""
_WORST_CONDITION = 1e9


def is_linear_program(problem: Problem) -> bool:
    """Whether `Simplex` applies. Under a ridge it does only at the strength 0."""
    form = problem.form
    if not problem.loss.piecewise_linear or problem.coordinates > _MOST_COORDINATES:
        return False
    if not isinstance(form, Structured):
        return isinstance(form, Diagonal) and bool(problem.strength == 0)
    return isinstance(form.term, L1Norm) and isinstance(form.rest, Diagonal) and not form.rest.l2.any()


class OptimalVertex(NamedTuple):
    """An optimal vertex. It is ``unique`` if no hinge could leave its kink at no cost, and otherwise may not be."""

    theta: np.ndarray
    multipliers: Multipliers
    unique: bool


class _Vertex(NamedTuple):
    """The basis, the inverse of the matrix of its vectors a, and which other hinges have ``a·θ > kink``.

    This and the types below have a leading axis over a batch.
    """

    basis: np.ndarray
    inverse: np.ndarray
    over: np.ndarray


class _Costs(NamedTuple):
    """The hinges' jumps, and the gradient of the objective's linear part."""

    jumps: np.ndarray
    linear: np.ndarray


class _Release(NamedTuple):
    """The index in the basis of the hinge to release, its direction, the rate of decrease, and whether to do so."""

    place: np.ndarray
    rising: np.ndarray
    gain: np.ndarray
    wanted: np.ndarray


class _SimplexState(NamedTuple):
    vertex: _Vertex
    residuals: np.ndarray
    release: _Release
    bounded: np.ndarray
    steps: np.ndarray


class _Tested(NamedTuple):
    """A tested vertex. Each hinge contributes ``share · jump`` to the subgradient, with a share in [0, 1]."""

    theta: np.ndarray
    shares: np.ndarray
    vertex: _Vertex
    optimal: np.ndarray
    unique: np.ndarray


class Simplex:
    """Solves one problem at any strength and weights.

    The hinges are those of the rows, then those of the penalty, and then an artificial one with no jump for each
    coordinate. The artificial ones form the first basis, at the origin, and must all leave it.
    """

    def __init__(self, problem: Problem) -> None:
        kinks, self._slopes = map(np.asarray, problem.loss.pieces(problem.y))
        size, form = problem.coordinates, problem.form
        terms, self._l1 = np.zeros((0, size)), np.zeros(0)
        if isinstance(form, Structured) and isinstance(form.term, L1Norm):
            terms, self._l1 = np.asarray(form.arguments(np.eye(size)))[..., 0].T, np.asarray(form.term.weights)
        lengths = np.asarray(problem.design.lengths())
        self._scale, self._terms = 1 / np.where(lengths > 0, lengths, 1), slice(kinks.size, kinks.size + len(terms))
        rows = np.tile(problem.design.written_out().T, (len(kinks), 1))
        self._matrix = np.vstack([rows * self._scale, terms * self._scale, np.eye(size)])
        self._sizes, self._unit_jumps = abs(self._matrix), np.diff(self._slopes, axis=0)
        self._kinks = np.concatenate([(kinks - problem.offset).ravel(), np.zeros(len(terms) + size)])
        self._width = float(median_deviation(problem.y - problem.offset, problem.weights > 0))
        self._plain = isinstance(form, Structured) and form.matrix is None
        self._known: collections.OrderedDict[bytes, _Vertex] = collections.OrderedDict()

    @property
    def numbers_each(self) -> int:
        """About how many array entries each element of a batch needs."""
        hinges, size = self._matrix.shape
        return 12 * hinges + 4 * size**2

    def solve(self, problem: Problem, start: np.ndarray) -> OptimalVertex | None:
        """Start at the cached vertex for ``start``, or else the latest. None if it finds no optimal vertex."""
        found = self._solved(problem, start)
        if not found.optimal[0]:
            return None
        theta, shares, basis = found.theta[0], found.shares[0], found.vertex.basis[0]
        if self._plain:
            theta[basis[basis >= self._terms.start] - self._terms.start] = 0
        self._known[theta.tobytes()] = found.vertex
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        jumps = self._unit_jumps
        rows = self._slopes[0] + np.sum(jumps * shares[: jumps.size].reshape(jumps.shape), axis=0)
        has_matrix = isinstance(problem.form, Structured) and not self._plain
        terms = (self._l1 * (2 * shares[self._terms] - 1))[:, None] if has_matrix else None
        return OptimalVertex(theta, Multipliers(rows, terms), bool(found.unique[0]))

    def solve_batch(self, batch: Problem, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`solve` for a batch of weights: the solutions, their predictions, and which are the only solution."""
        found = self._solved(batch, start)
        return found.theta, np.asarray(batch.predict(found.theta)), found.optimal & found.unique

    def _solved(self, problem: Problem, start: np.ndarray) -> _Tested:
        costs, kinks = self._costs(problem), self._kinks
        vertex = _Vertex(*(np.repeat(array, len(costs.jumps), axis=0) for array in self._vertex_at(start)))
        residuals = _times(vertex.inverse, kinks[vertex.basis]) @ self._matrix.T - kinks
        steps, most = np.zeros(len(residuals), int), 200 + 30 * problem.coordinates
        first = _SimplexState(vertex, residuals, self._release(vertex, costs), steps == 0, steps)
        end = batched_loop(lambda now: now.release.wanted & now.bounded & (now.steps < most), self._step, first, costs)
        found = self._tested(end.vertex, costs)
        return found._replace(optimal=found.optimal & end.bounded & ~end.release.wanted)

    def _costs(self, problem: Problem) -> _Costs:
        weights, bounds = np.atleast_2d(problem.weights), np.reshape(problem.strength, (-1, 1)) * self._l1
        jumps = np.zeros((len(weights), len(self._kinks)))
        jumps[:, : self._terms.start] = (weights[:, None] * self._unit_jumps).reshape(len(weights), -1)
        jumps[:, self._terms] = 2 * bounds
        by_rows = (weights * self._slopes[0]) @ self._matrix[: weights.shape[1]]
        return _Costs(jumps, by_rows - bounds @ self._matrix[self._terms])

    def _vertex_at(self, start: np.ndarray) -> _Vertex:
        if not self._known:
            hinges, size = self._matrix.shape
            return _Vertex(np.arange(hinges - size, hinges)[None], np.eye(size)[None], self._kinks[None] < 0)
        if start.tobytes() in self._known:
            self._known.move_to_end(start.tobytes())
        return next(reversed(self._known.values()))

    def _multipliers(self, vertex: _Vertex, costs: _Costs) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers of the hinges in the basis, and the jumps that they must stay below."""
        gradient = costs.linear + (costs.jumps * vertex.over) @ self._matrix
        return -_times(vertex.inverse.mT, gradient), costs.jumps[np.arange(len(gradient))[:, None], vertex.basis]

    def _release(self, vertex: _Vertex, costs: _Costs) -> _Release:
        """Choose by the steepest edge. If no edge descends, release any hinge in the basis that has no jump."""
        multipliers, limits = self._multipliers(vertex, costs)
        gains = np.maximum(-multipliers, multipliers - limits)
        steepness = (gains - _SLACK * limits) / np.sqrt(np.einsum("bij,bij->bj", vertex.inverse, vertex.inverse))
        descends = steepness.max(axis=1) > 0
        at = (np.arange(len(gains)), place := np.where(descends, steepness.argmax(axis=1), limits.argmin(axis=1)))
        return _Release(place, multipliers[at] > limits[at] / 2, gains[at], descends | (limits[at] == 0))

    def _step(self, now: _SimplexState, costs: _Costs) -> _SimplexState:
        """One pivot. It changes the arrays of ``now`` in place."""
        (basis, inverse, over), (place, rising, gain, _) = now.vertex, now.release
        each, residuals = np.arange(len(basis)), now.residuals
        edge = inverse[each, :, place]
        rates = (edge * np.where(rising, 1, -1)[:, None]) @ self._matrix.T
        speeds = abs(rates)
        crossed = (over != (rates > 0)) & (speeds > _SLACK * speeds.max(axis=1, keepdims=True)) & (costs.jumps > 0)
        crossed[each[:, None], basis] = False
        order = np.where(crossed, -residuals / rates, np.inf).argsort(axis=1)[:, : max(crossed.sum(axis=1).max(), 1)]
        in_order = (each[:, None], order)
        passed = (costs.jumps * speeds * crossed)[in_order].cumsum(axis=1) < (gain * (1 - _SLACK))[:, None]
        entering = order[each, passed.argmin(axis=1)]
        bounded = crossed[each, entering] & ~passed[:, -1]

        residuals -= (residuals[each, entering] / rates[each, entering])[:, None] * rates
        over[in_order] ^= passed
        over[each, basis[each, place]], over[each, entering], basis[each, place] = rising, False, entering
        row = _times(inverse.mT, self._matrix[entering])
        column = edge / row[each, place, None]
        inverse -= column[:, :, None] * row[:, None]
        inverse[each, :, place] = column
        return _SimplexState(now.vertex, residuals, self._release(now.vertex, costs), bounded, now.steps + 1)

    def _tested(self, vertex: _Vertex, costs: _Costs) -> _Tested:
        """Test a vertex by the optimality conditions, recomputed from the data."""
        (basis, _, over), counted = vertex, costs.jumps > 0
        inverse, in_basis = np.asarray(inverses(self._matrix[basis])), (np.arange(len(basis))[:, None], basis)
        scaled = _times(inverse, self._kinks[basis])
        residuals = scaled @ self._matrix.T - self._kinks
        held = np.divide(*self._multipliers(vertex._replace(inverse=inverse), costs))
        rounding = abs(scaled) @ self._sizes.T + abs(self._kinks) + self._width * (self._kinks != 0)
        misplaced = counted & (np.where(over, -residuals, residuals) > _SLACK * rounding)
        over = np.where(counted, over, residuals > 0)
        shares = 1.0 * over
        misplaced[in_basis], over[in_basis], shares[in_basis] = False, False, np.clip(held, 0, 1)
        condition = _times(abs(inverse), self._sizes[basis].max(axis=2)).max(axis=1)
        room = 0.5 - abs(held - 0.5).max(axis=1)
        optimal = ~misplaced.any(axis=1) & (room > -10 * _SLACK) & (condition < _WORST_CONDITION)
        return _Tested(scaled * self._scale, shares, _Vertex(basis, inverse, over), optimal, room > tie_tolerance())


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def solve_linear_program(problem: Problem) -> OptimalVertex | None:
    """Solve from the origin by `Simplex`. None if it does not apply or fails."""
    applies = problem.design.fits_on_host and is_linear_program(problem)
    return Simplex(problem).solve(problem, np.zeros(problem.coordinates)) if applies else None

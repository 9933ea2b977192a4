"""A piecewise linear loss under an ℓ1 penalty or none, by the simplex method of Barrodale and Roberts (1973).

Every kink, of a row's loss or of the penalty, is a *hinge* ``jump · max(a·θ − kink, 0)``, and a vertex has as many
hinges at their kinks as there are coordinates. A step releases one of those, and goes past as many others as pays.
From a nearby vertex, as in a refit, a few steps suffice.
"""

import collections
from typing import NamedTuple

import numpy as np

from .._backend.lapack import inverses
from .._linalg.design import DenseDesign
from ..penalties._forms import Diagonal, Structured
from ..penalties._terms import Magnitudes
from .envelope import Multipliers, spread_of
from .options import tie_tolerance
from .problem import Problem

_MOST_COORDINATES, _REMEMBERED = 500, 16
_SLACK = 1e-9
"""By how much of its scale a residual or a multiplier may pass its limit."""
_WORST_CONDITION = 1e9


def is_linear_program(problem: Problem) -> bool:
    """Whether `Simplex` applies. Under a ridge it does only at the strength 0."""
    form = problem.form
    if not problem.loss.piecewise_linear or problem.coordinates > _MOST_COORDINATES:
        return False
    if not isinstance(form, Structured):
        return isinstance(form, Diagonal) and bool(problem.strength == 0)
    return isinstance(form.term, Magnitudes) and isinstance(form.rest, Diagonal) and not form.rest.l2.any()


class _Vertex(NamedTuple):
    """The hinges that are at their kinks, the inverse of their matrix, and which of the others are over theirs."""

    basis: np.ndarray
    inverse: np.ndarray
    over: np.ndarray


class Optimum(NamedTuple):
    """An optimal vertex. It is ``unique`` if no hinge could leave its kink at no cost, and otherwise may not be."""

    theta: np.ndarray
    multipliers: Multipliers
    unique: bool


class Simplex:
    """Solves one problem at any strength and weights.

    The hinges are those of the rows, then those of the penalty, and then one of no jump for each coordinate. Those
    last make a first vertex at the origin, and must all leave.
    """

    def __init__(self, problem: Problem) -> None:
        kinks, self._slopes = map(np.asarray, problem.loss.pieces(problem.y))
        size, form = problem.coordinates, problem.form
        terms, self._l1 = np.zeros((0, size)), np.zeros(0)
        if isinstance(form, Structured) and isinstance(form.term, Magnitudes):
            terms, self._l1 = np.asarray(form.arguments(np.eye(size)))[..., 0].T, np.asarray(form.term.weights)
        lengths = np.asarray(problem.design.lengths())
        self._scale, self._terms = 1 / np.where(lengths > 0, lengths, 1), slice(kinks.size, kinks.size + len(terms))
        rows = np.tile(problem.design.written_out().T, (len(kinks), 1))
        self._matrix = np.vstack([rows * self._scale, terms * self._scale, np.eye(size)])
        self._kinks = np.concatenate([(kinks - problem.offset).ravel(), np.zeros(len(terms) + size)])
        self._width = float(spread_of(problem.y - problem.offset, problem.weights > 0))
        self._plain = isinstance(form, Structured) and form.matrix is None
        self._known: collections.OrderedDict[bytes, _Vertex] = collections.OrderedDict()

    def solve(self, problem: Problem, start: np.ndarray) -> Optimum | None:
        """From the vertex at ``start``, if that is a recent solution. None if the rows leave a direction open."""
        slopes, bounds, size = self._slopes * problem.weights, problem.strength * self._l1, problem.coordinates
        jumps = np.concatenate([np.diff(slopes, axis=0).ravel(), 2 * bounds, np.zeros(size)])
        linear = slopes[0] @ self._matrix[: len(problem.y)] - bounds @ self._matrix[self._terms]
        if (vertex := self._known.get(start.tobytes())) is None:
            vertex = _Vertex(np.arange(len(jumps) - size, len(jumps)), np.eye(size), (self._kinks < 0) & (jumps > 0))
        else:
            self._known.move_to_end(start.tobytes())
        if (vertex := self._descend(vertex, jumps, linear)) is None or (
            found := self._tested(vertex, jumps, linear)
        ) is None:
            return None

        theta, shares, vertex = found
        if self._plain:
            held = vertex.basis[vertex.basis >= self._terms.start] - self._terms.start
            theta[held] = 0
        self._known[theta.tobytes()] = vertex
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        unit_jumps = np.diff(self._slopes, axis=0)
        rows = self._slopes[0] + np.sum(unit_jumps * shares[: unit_jumps.size].reshape(unit_jumps.shape), axis=0)
        has_matrix = isinstance(problem.form, Structured) and not self._plain
        terms = (self._l1 * (2 * shares[self._terms] - 1))[:, None] if has_matrix else None
        unique = abs(shares[vertex.basis] - 0.5).max() < 0.5 - tie_tolerance()
        return Optimum(theta, Multipliers(rows, terms), bool(unique))

    def _descend(self, start: _Vertex, jumps: np.ndarray, linear: np.ndarray) -> _Vertex | None:
        matrix, (basis, inverse, over) = self._matrix, map(np.array, start)
        residuals, candidates = matrix @ (inverse @ self._kinks[basis]) - self._kinks, jumps > 0
        candidates[basis] = False
        for _ in range(200 + 30 * len(basis)):
            multipliers, limits = -(linear + (jumps * over) @ matrix) @ inverse, jumps[basis]
            gains = np.maximum(-multipliers, multipliers - limits)
            urgency = (gains - _SLACK * limits) / np.sqrt(np.einsum("ij,ij->j", inverse, inverse))
            place = int(urgency.argmax())
            if not urgency[place] > 0:
                if limits.all():
                    return _Vertex(basis, inverse, over)
                place = int(limits.argmin())  # a hinge of no jump must not decide the solution

            rising = multipliers[place] > limits[place] / 2
            rates = matrix @ inverse[:, place] * (1 if rising else -1)
            met = np.flatnonzero(candidates & (np.where(over, -rates, rates) > _SLACK * abs(rates).max()))
            lengths = -residuals[met] / rates[met]
            met = met[lengths.argsort()]
            passed = int(np.searchsorted(np.cumsum(jumps[met] * abs(rates[met])), gains[place] * (1 - _SLACK)))
            if passed == len(met):
                return None

            entering, leaving = met[passed], basis[place]
            residuals -= residuals[entering] / rates[entering] * rates
            over[met[:passed]] ^= True
            over[leaving], over[entering] = rising, False
            candidates[leaving], candidates[entering], basis[place] = jumps[leaving] > 0, False, entering
            row = matrix[entering] @ inverse
            column = inverse[:, place] / row[place]
            inverse -= column[:, None] * row
            inverse[:, place] = column
        return None

    def _tested(
        self, vertex: _Vertex, jumps: np.ndarray, linear: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, _Vertex] | None:
        """If the optimality conditions hold when computed afresh: the solution, and each jump's share in its slope."""
        basis, _, over = vertex
        inverse = np.asarray(inverses(self._matrix[basis][None])[0])
        scaled = inverse @ self._kinks[basis]
        residuals, shares = self._matrix @ scaled - self._kinks, 1.0 * over
        shares[basis] = -(linear + (jumps * over) @ self._matrix) @ inverse / jumps[basis]
        rounding = abs(self._matrix) @ abs(scaled) + abs(self._kinks)
        misplaced = np.where(over, -residuals, residuals) > _SLACK * (rounding + self._width * (self._kinks != 0))
        misplaced[basis] = False
        condition = (abs(inverse) @ abs(self._matrix[basis]).max(axis=1)).max()
        if (
            (misplaced & (jumps > 0)).any()
            or not abs(shares - 0.5).max() < 0.5 + 10 * _SLACK
            or not condition < _WORST_CONDITION
        ):
            return None
        over = np.where(jumps > 0, over, residuals > 0)
        over[basis] = False
        return scaled * self._scale, np.where(jumps > 0, np.clip(shares, 0, 1), over), _Vertex(basis, inverse, over)


def solve_linear_program(problem: Problem) -> Optimum | None:
    """From the origin, if the method applies."""
    applies = isinstance(problem.design, DenseDesign) and is_linear_program(problem)
    return Simplex(problem).solve(problem, np.zeros(problem.coordinates)) if applies else None

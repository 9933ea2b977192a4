"""A piecewise linear loss under a quadratic penalty, on the host: the exact fit and its ALO.

Both follow from one linear system on the *margin*, which is the set of rows at a kink. `interior_point` is used only to
identify those rows. The solver returns None if they are linearly dependent, or do not determine the intercept.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import Array, Boolean, Index, ratio
from ..._backend.lapack import triangular_solve
from ...penalties._forms import Dense, Diagonal
from ..options import tolerated_error
from ..problem import Problem
from .envelope import median_deviation
from .interior_point import DualSystem, QuadraticProgram, iterates

_EPS, _ROUNDING = float(np.finfo(np.float64).eps), 1e-7
_CANCELLATION = 1e-4
"""The tolerance for cancellation in the gradient. It is loose, since any solver divides that error by the strength."""
_SLACK = 1e-9
"""The relative tolerance of the optimality conditions."""
_NEAR, _STEADY, _SPENT = 1e-3, 1e-6, 1e-16
"""Duality gaps per row. Below the first a margin is tested if it has not changed, below the second always, and below
the third the iteration ends."""


def has_margin(problem: Problem) -> bool:
    """Whether `Margins` applies."""
    return problem.loss.piecewise_linear and isinstance(problem.form, Diagonal | Dense)


class Whitening:
    """Coordinates in which a quadratic penalty is a plain ridge.

    Attributes
    ----------
    design
        The design in the new coordinates, without columns that affect neither the loss nor the penalty.
    free
        The number of unpenalized coordinates. They come first, and are scaled to the norm of the largest other column.
    """

    def __init__(self, form: Diagonal | Dense, design: np.ndarray) -> None:
        assert form.slope is None or not np.asarray(form.slope).any()
        penalty = np.asarray(form.l2 if isinstance(form, Diagonal) else form.matrix)
        self._kept, self._rotation = design.any(axis=1), None
        if penalty.ndim == 1:
            values, design = penalty[self._kept].astype(np.float64), design[self._kept]
        else:
            self._kept |= penalty.any(axis=1)
            block = penalty[self._kept][:, self._kept].astype(np.float64)
            scale = np.where(block.diagonal() > 0, block.diagonal(), 1) ** -0.5
            values, vectors = np.linalg.eigh(block * scale * scale[:, None])
            values = np.where(values > 8 * np.finfo(penalty.dtype).eps * values.max(initial=0), values, 0)
            self._rotation = vectors.T * scale
            design = self._rotation @ design[self._kept]
        penalized, squares = values > 0, np.einsum("ji,ji->j", design, design)
        self._order, self.free = np.argsort(penalized, kind="stable"), int(np.count_nonzero(~penalized))
        largest = np.max(squares[penalized] / values[penalized], initial=0) or 1
        self._scale = np.where(penalized, values, np.where(squares > 0, squares, 1) / largest) ** -0.5
        self.design = design[self._order]
        self.design *= self._scale[self._order, None]

    def back(self, white: np.ndarray) -> np.ndarray:
        """Convert to the original coordinates. There may be a leading axis."""
        rotated = white[..., np.argsort(self._order)] * self._scale
        theta = np.zeros((*white.shape[:-1], self._kept.size))
        theta[..., self._kept] = rotated if self._rotation is None else rotated @ self._rotation
        return theta


class Margins:
    """Solves one problem at any strength and weights.

    Identical rows are merged into one, since at a kink they would be linearly dependent.

    Attributes
    ----------
    width
        The `median_deviation` of the kinks, which is the scale of the predictions.
    """

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.form, Diagonal | Dense)
        kept, self._places = _distinct_rows(problem)
        arrays = (
            problem.design.some_rows(kept).written_out(),
            problem.offset[kept],
            *problem.loss.pieces(problem.y[kept]),
        )
        design, self.offset, kinks, self.unit_slopes = (np.asarray(array, np.float64) for array in arrays)
        self.whitening = Whitening(problem.form, design)
        design = self.whitening.design
        kernel = design.T @ design if 2 * len(design) > design.shape[1] else None
        self._program = QuadraticProgram(
            design, kernel, self.whitening.free, kinks - self.offset, self.unit_slopes, 0.0
        )
        counted = np.bincount(self._places, problem.weights) > 0
        self.width = float(median_deviation(self._program.kinks, np.broadcast_to(counted, kinks.shape)))

    def solve(self, strength: float, weights: np.ndarray) -> "MergedMargin | None":
        merged = np.bincount(self._places, weights)
        if (margin := self._solve_merged(strength, merged)) is None:
            return None
        return MergedMargin(margin, self._places, np.asarray(ratio(weights, merged[self._places])))

    def _solve_merged(self, strength: float, weights: np.ndarray) -> "MarginSolution | None":
        """Run the interior-point method until the stages that it indicates pass the optimality test."""
        whole, rows = self._program._replace(slopes=weights * self.unit_slopes, strength=strength), weights > 0
        if not strength > 0 or whole.free == len(whole.design):
            return None
        stages, tried, g = np.zeros(len(rows), int), np.zeros(0, int), np.zeros(len(rows))
        with contextlib.suppress(np.linalg.LinAlgError):
            for point in iterates(whole if rows.all() else whole.of_rows(np.flatnonzero(rows)), self.width):
                steady = point.gap < (_NEAR if np.array_equal(stages[rows], point.stages) else _STEADY)
                stages[rows], g[rows] = point.stages, point.g
                if steady and not np.array_equal(stages, tried):
                    tried = stages.copy()
                    if found := self._if_optimal(whole, tried, point.theta, g):
                        return found
                if not point.gap > _SPENT:
                    break
        return None

    def _if_optimal(
        self, program: QuadraticProgram, stages: np.ndarray, theta: np.ndarray, g: np.ndarray
    ) -> "MarginSolution | None":
        if program.free <= np.count_nonzero(stages % 2) <= len(theta):
            with contextlib.suppress(np.linalg.LinAlgError):
                return found if (found := MarginSolution(self, program, stages, theta, g)).is_optimal() else None
        return None


class MarginSolution:
    """The solution for given *stages* of the rows: 2k on the k-th linear piece of the loss, and odd at a kink.

    Attributes
    ----------
    index
        The rows at a kink.
    white, moved, g
        The whitened coordinates, the predictions without the offset, and the weighted slopes.
    reach
        ``‖xᵢ‖² / strength``: the change in row i's prediction per unit of its slope, if no row were at a kink.
    """

    def __init__(
        self, source: Margins, program: QuadraticProgram, stages: np.ndarray, white: np.ndarray, g: np.ndarray
    ):
        self.source, self.program, self.stages, self.at_kink = source, program, stages, stages % 2 == 1
        self.index = index = np.flatnonzero(self.at_kink)
        design, kinks = program.design[:, index], pick(program.kinks[:, index], stages[index] // 2)
        self._system = DualSystem(program, design, program.products(index, index), 0.0)
        self.g = np.where(self.at_kink, g, pick(program.slopes, stages // 2))
        for _ in range(2):
            change, slopes = self._system.step(program.gradient(white, self.g), kinks - white @ design)
            white = white + change
            self.g[index] += slopes
        self.white, self.moved = white, white @ program.design
        self.reach = np.einsum("ji,ji->i", program.design, program.design) / program.strength
        inverse = triangular_solve(self._system.lower, np.eye(len(index)))
        self.condition = np.max(np.sum(inverse**2, axis=0) * self.reach[index], initial=1)

    @property
    def theta(self) -> np.ndarray:
        return self.source.whitening.back(self.white)

    @property
    def z(self) -> np.ndarray:
        return self.moved + self.source.offset

    @property
    def unit_slopes(self) -> np.ndarray:
        """Each row's slope per unit of weight."""
        unit = self.source.unit_slopes
        weights = np.ptp(self.program.slopes, axis=0) / np.ptp(unit, axis=0)
        on_piece = pick(unit, np.sum(self.moved > self.program.kinks, axis=0))
        return np.divide(self.g, weights, out=on_piece, where=self.at_kink)

    def is_optimal(self) -> bool:
        """Whether the solution is optimal and unique, and well enough conditioned for ALO."""
        cancelled = self.condition**0.5 * np.max(self.reach * abs(self.g)) / self.source.width
        accurate = _EPS * self.condition < _ROUNDING and _EPS * cancelled < _CANCELLATION
        optimal = self.violation(self.stages, self.moved, self.g) < _SLACK
        return bool(accurate and optimal and self.fixes_free_coordinates(self.stages, self.g))

    def violation(self, stages: np.ndarray, moved: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The largest violation of the rows' optimality conditions. The arrays may have a leading axis."""
        edges = np.pad(self.program.kinks, ((1, 1), (0, 0)), constant_values=(-np.inf, np.inf))
        below, above = stages // 2, (stages + 1) // 2
        by_z = np.maximum(pick(edges, above) - moved, moved - pick(edges, below + 1)) / self.source.width
        counted = self.program.slopes.any(axis=0)
        return np.max(np.maximum(by_z, self._excess(stages, g)), axis=-1, where=counted, initial=0)

    def fixes_free_coordinates(self, stages: np.ndarray, g: np.ndarray) -> Boolean:
        """Whether the rows whose slope is strictly inside its kink's range determine the unpenalized coordinates."""
        strict, free = self._excess(stages, g) < -tolerated_error(), self.program.design[: self.program.free]
        used = np.atleast_2d(strict).any(axis=0)
        free = free[:, used] / np.linalg.norm(free, axis=1, keepdims=True)
        return (np.linalg.eigvalsh((free * strict[..., None, used]) @ free.T) > _SLACK).all(axis=-1)

    def _excess(self, stages: np.ndarray, g: np.ndarray) -> np.ndarray:
        """How far each slope is outside the range of its stage. It is negative only at a kink."""
        slopes = self.program.slopes
        return np.maximum(pick(slopes, stages // 2) - g, g - pick(slopes, (stages + 1) // 2)) / np.ptp(slopes, axis=0)

    def shifts(self, fraction: np.ndarray) -> np.ndarray:
        """ALO: the change in each prediction if no other row changes its stage. NaN if that is undetermined."""
        inner, outer = self.cross(self.program.products(self.index, slice(None)), self.program.design, self.index)
        change = np.sum(outer**2, axis=0) - np.sum(inner**2, axis=0)
        # A row that keeps part of its weight stays at its kink.
        released = np.where(fraction < 1, 0, np.where(-change * self.reach > _SLACK, -1 / change, np.nan))
        return self.g * np.where(self.at_kink, released, fraction * (self.reach + change))

    def cross(self, products: np.ndarray, design: np.ndarray, own: Index | None = None) -> tuple[Array, Array]:
        """Matrices U and V for which some rows' ``XGXᵀ`` is ``kernel / strength − UᵀU + VᵀV``.

        U is due to the margin's constraints and V to the unpenalized coordinates. ``products`` is the kernel between
        the margin and those rows. The columns ``own`` are margin rows, and there describe the response of their slopes.
        """
        system, products, free = self._system, products / self.program.strength, design[: self.program.free].copy()
        if own is not None:
            products[:, own], free[:, own] = -np.eye(len(products)), 0
        inner = triangular_solve(system.lower, products)
        return inner, triangular_solve(system.corner, system.border.T @ inner - free)


def _distinct_rows(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each set of identical rows, and each row's index among those."""
    table = np.ascontiguousarray(np.column_stack([problem.design.written_out().T, problem.y, problem.offset]))
    whole_rows = table.view(np.dtype((np.void, table[0].nbytes))).ravel()
    _, first, places = np.unique(whole_rows, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[places]


def pick(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """``table[index[j], j]`` for each column j."""
    return table[index, np.arange(table.shape[1])]


class MergedMargin(NamedTuple):
    """A `MarginSolution` on merged rows, with each original row's index among them and its share of their weight."""

    margin: MarginSolution
    places: np.ndarray
    shares: np.ndarray

    @property
    def leverage(self) -> np.ndarray:
        return self.margin.at_kink[self.places] * self.shares

    def shifts(self, fraction: np.ndarray) -> np.ndarray:
        """ALO for the original rows. A row stays at its kink while a copy of it remains."""
        whole, leaving = self.margin.shifts(np.ones(len(self.margin.g)))[self.places], fraction * self.shares
        return np.where(self.margin.at_kink[self.places] & (leaving < 1), 0, leaving * whole)

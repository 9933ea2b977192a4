"""The exact fit without one row, from a `MarginSolution`, as in Cauwenberghs and Poggio (2001).

Removing a row is equivalent to adding a linear term in its prediction that cancels its final slope. `knots` follows the
solution as that term grows. There, a row's *value* is minus its slope if it is at a kink, and else minus its
prediction.
"""

import numpy as np

from ..l1.knots import KnotTableau, follow_knots
from ..options import tolerated_error
from .margin import MarginSolution, pick

_SPARE_ROWS, _KNOTS = 384, 256
"""A path uses the ``coordinates + _SPARE_ROWS`` rows that are nearest to a kink, and at most `_KNOTS` knots."""


class MarginPaths:
    """The tableau that all rows' paths share. Rows are scaled so that their `MarginSolution.reach` is 1."""

    def __init__(self, margin: MarginSolution) -> None:
        self._margin, program, free, held = margin, margin.program, margin.program.free, len(margin.index)
        distances = abs(program.kinks - margin.moved).min(axis=0) / np.sqrt(margin.reach)
        distances = np.where(margin.at_kink, -1, np.where(program.slopes.any(axis=0), distances, np.inf))
        self._rows = rows = np.argsort(distances, kind="stable")[: len(program.design) + _SPARE_ROWS]
        # Represent each unpenalized coordinate as the prediction of an extra row that has no kink.
        design = np.hstack([program.design[:, rows], np.eye(len(program.design), free)])
        stages, g = np.pad(margin.stages[rows], (0, free)).astype(np.int32), np.pad(margin.g[rows], (0, free))
        kernel, swept = design.T @ design, stages % 2 == 1
        self._root = _root(kernel.diagonal() / program.strength)
        self._scale = scale = np.where(swept, self._root, 1 / self._root)
        self._off_margin, (self._inner, self._outer) = design * ~swept, margin.cross(kernel[:held], design, slice(held))
        kernel[:held], kernel[:, :held] = 0, 0
        matrix = kernel / program.strength - self._inner.T @ self._inner + self._outer.T @ self._outer
        values = -np.where(swept, g, margin.white @ design)
        self._tableau = KnotTableau(matrix * scale * scale[:, None], values * scale, self._limits(), stages, swept)
        self.numbers_each = _KNOTS // 4 * len(matrix) + 16 * len(margin.g)

    def follow(self, rows: np.ndarray, fraction: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: the fit without ``fraction`` of its weight, its prediction, and whether that is optimal."""
        margin, program = self._margin, self._margin.program
        own, g, root = program.design[:, rows], margin.g[rows], _root(margin.reach[rows])
        linear = -fraction * pick(program.slopes[:, rows], (margin.stages[rows] + (g > 0)) // 2) * (g != 0)
        inner, outer = margin.cross(program.products(margin.index, rows), own)
        rates = (
            own.T @ self._off_margin / program.strength - inner.T @ self._inner + outer.T @ self._outer
        ) * self._scale
        rates *= (np.sign(linear) / root)[:, None]
        end = follow_knots(self._tableau, rates, abs(linear) * root, 0 * linear, 0 * linear, _KNOTS)
        values, each = np.asarray(end.values, np.float64), np.arange(len(rows))
        white, stages, slopes, moved, violation = self._recomputed(values, np.asarray(end.stages), (linear * own).T)
        accurate = np.sqrt(np.maximum(end.condition, margin.condition)) * violation < tolerated_error()
        stages[each, rows] = 0  # the removed row constrains nothing
        trusted = accurate & np.asarray(end.finished) & margin.fixes_free_coordinates(stages, slopes)
        return margin.source.whitening.back(white), moved[each, rows] + margin.source.offset[rows], trusted

    def _limits(self) -> np.ndarray:
        """`KnotTableau.limits`. They are infinite for a row of weight 0."""
        program, count = self._margin.program, len(self._rows)
        kinks = -program.kinks[:, self._rows] / self._root[:count]
        slopes = -program.slopes[:, self._rows] * self._root[:count]
        top = np.full((2 * len(kinks) + 1, len(self._root)), np.inf)
        bottom, counted = -top, np.flatnonzero(slopes.any(axis=0))
        top[2::2, counted] = bottom[:-1:2, counted] = kinks[:, counted]
        top[1::2, counted], bottom[1::2, counted] = slopes[:-1, counted], slopes[1:, counted]
        return np.stack([top, bottom])

    def _recomputed(self, values: np.ndarray, reached: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        """From the paths' final slopes: the fit, each row's stage, slope and prediction, and the KKT violation."""
        margin, program, count = self._margin, self._margin.program, len(self._rows)
        stages, g = (np.tile(array, (len(values), 1)) for array in (margin.stages, margin.g))
        stages[:, self._rows] = reached = reached[:, :count]
        at_kink, on_piece = -values[:, :count] / self._root[:count], pick(program.slopes[:, self._rows], reached // 2)
        g[:, self._rows] = np.where(reached % 2, at_kink, on_piece)
        gradient = gradient + (g - margin.g)[:, self._rows] @ program.design[:, self._rows].T
        white = margin.white - gradient / program.strength
        white[:, : program.free] = -values[:, count:] * self._root[count:]
        moved = white @ program.design
        imbalance = abs(gradient[:, : program.free]) / abs(program.design[: program.free] * margin.g).max(
            axis=1, initial=0
        )
        violation = np.maximum(margin.violation(stages, moved, g), imbalance.max(axis=1, initial=0))
        return white, stages, g, moved, violation


def _root(reach: np.ndarray) -> np.ndarray:
    return np.sqrt(np.where(reach > 0, reach, 1))

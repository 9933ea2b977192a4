"""Copies of a row are dependent at a kink, so `Margins` solves the problem with each set of them as one row."""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import ratio
from .margin import Margin, Margins
from .problem import Problem


class MergedMargin(NamedTuple):
    """A `Margin` of merged rows, with each given row's place among them, and its share of their weight."""

    margin: Margin
    places: np.ndarray
    shares: np.ndarray

    @property
    def leverage(self) -> np.ndarray:
        return self.margin.at_kink[self.places] * self.shares

    def shifts(self, fraction: np.ndarray) -> np.ndarray:
        """ALO. A row stays at its kink while a copy of it is left."""
        whole, leaving = self.margin.shifts(np.ones(len(self.margin.g)))[self.places], fraction * self.shares
        return np.where(self.margin.at_kink[self.places] & (leaving < 1), 0, leaving * whole)


class MergedMargins:
    """Solves one problem at any strength and weights."""

    def __init__(self, problem: Problem) -> None:
        table = np.ascontiguousarray(np.column_stack([problem.design.written_out().T, problem.y, problem.offset]))
        whole_rows = table.view(np.dtype((np.void, table[0].nbytes))).ravel()
        _, first, places = np.unique(whole_rows, return_index=True, return_inverse=True)
        kept, self._places = np.sort(first), np.argsort(np.argsort(first))[places]
        weights = np.bincount(self._places, problem.weights)
        merged = problem.replace(design=problem.design.some_rows(kept), y=problem.y[kept], offset=problem.offset[kept])
        self._margins = Margins(merged.replace(weights=weights, ignored=weights == 0))

    def solve(self, strength: float, weights: np.ndarray) -> MergedMargin | None:
        merged = np.bincount(self._places, weights)
        if (margin := self._margins.solve(strength, merged)) is None:
            return None
        return MergedMargin(margin, self._places, np.asarray(ratio(weights, merged[self._places])))

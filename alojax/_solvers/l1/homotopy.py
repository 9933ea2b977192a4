"""The exact, piecewise linear path of the lasso under a quadratic loss (Osborne, Presnell and Turlach 2000).

At each knot one column enters or leaves, and the inverse Gram matrix ``G`` of the active columns changes by ``±uuᵀ``.
``G`` is never formed: a table keeps ``u`` and ``Hu`` for each knot, with ``H`` the Gram matrix of all columns. A knot
costs one pass over the table so far, and leverages come from one matrix product for many knots.

It runs only on the host, because its many small steps on growing arrays suit neither fixed shapes nor an accelerator.
"""

import math

import numpy as np

from ..._linalg.design import Design
from ..local_model import PathSolutions
from ..options import tolerated_error
from .row_path import l1_violation

_LOOKAHEAD = 48
"""How many rows of a large ``H`` are computed at once, for the columns that will enter soonest."""
_SMALL = 512
"""Up to this many columns, all of ``H`` is computed at once."""
_KNOTS_PER_CALL = 48
_EPS = float(np.finfo(np.float64).eps)


class Homotopy:
    """Follows ``minimize Σ g·δ + d·δ²/2 + strength · Σ l1·|θ|``, with ``δ = θ @ design``, from infinite strength down.

    Each knot has a *slot*, and an active column is indexed by the slot at which it last entered. A row of ``_table``
    holds ``Hu`` by column, followed by ``u`` by slot. ``_lines[0] − strength · _lines[1]`` has the same layout, and
    holds the gradient of the loss, followed by the solution.
    """

    def __init__(self, whole: Design, z: np.ndarray, g: np.ndarray, d: np.ndarray, l1: np.ndarray) -> None:
        design = np.asarray(whole.written_out())
        self._design, self._z, self._g, self._d, self._l1 = design, z, g, d, l1
        size, rows = design.shape
        gram = np.asarray(whole.whole_gram(d)) if size <= _SMALL else None
        self._diagonal = np.asarray(whole.squares(d)) if gram is None else gram.diagonal()
        self._gram_rows = {} if gram is None else dict(enumerate(gram))

        rank = min(size, rows)
        capacity = min(max(2 * rank, min(8 * rank + 256, 2**18 // max(size, rows))), 4096)
        self._count, self._size = 0, size
        self._table, self._lines = np.empty((capacity, size + capacity)), np.zeros((2, size + capacity))
        self._lines[0, :size] = self._gradient = design @ g
        # For each slot: the sign of its term in G, its column and that column's values, and in `_loads` minus the
        # column's initial gradient and minus its signed l1.
        self._parity, self._column = np.zeros(capacity), np.zeros(capacity, int)
        self._images, self._loads = np.empty((capacity, rows)), np.zeros((2, capacity))
        self._active = np.zeros(capacity, bool)
        # The bound on each column's gradient, made infinite to keep it from entering.
        self._bounds = np.where(l1 > 0, l1, np.inf)
        self._dependent: list[int] = []
        self._scored, self._q, self._variance = 0, np.zeros(rows), np.zeros(capacity)

        self._enters = np.where(l1 == 0, np.inf, 0)
        for column in np.flatnonzero(l1 == 0)[:capacity]:
            self._enter(int(column))
        self._find_knot()

    def advance(self, strengths: np.ndarray) -> PathSolutions:
        """The solutions at the first of the descending strengths, and at as many more as a call's knots reach.

        A call returns early so that a search can stop before the costly end of the path.
        """
        size, first, capacity = self._size, self._scored, len(self._parity)
        thetas, counts = [], []
        for strength in strengths:
            while self._next > strength * (1 + 1e-12) and self._count < capacity:
                self._leave(self._leaving) if self._leaves else self._enter(self._entering)
                self._find_knot()
            thetas.append(self._active * (self._lines[0, size:] - strength * self._lines[1, size:]))
            counts.append(self._count)
            if self._count >= first + _KNOTS_PER_CALL:
                break

        count = self._scored = self._count
        by_slot, images = np.array(thetas)[:, :count], self._images[:count]
        u, parity = self._table[first:count, size : size + count], self._parity[first:count]
        terms = u @ images
        q = self._q + (parity * (np.arange(first, count) < np.array(counts)[:, None])) @ np.square(terms, out=terms)
        self._q = q[-1]
        self._variance[:count] += (parity > 0) @ u**2
        theta = np.array([np.bincount(self._column[:count], row, size) for row in by_slot], np.float64)
        moved = by_slot @ images
        g = self._g + self._d * moved
        return PathSolutions(theta, self._z + moved, g, self._d, q, self._error(strengths[: len(q)], theta, g))

    def _find_knot(self) -> None:
        """The next strength at which a gradient reaches its bound, or a coefficient reaches 0."""
        size, used = self._size, self._size + self._count + 1
        level, rate = self._lines[0, :size], self._lines[1, :size]
        self._enters = level / (np.copysign(self._bounds, level) + rate)
        theta, slope = self._lines[0, size:used], self._lines[1, size:used]
        leaves = np.where(self._loads[1, : len(slope)] * slope < 0, theta / slope, 0)
        self._entering, self._leaving = int(self._enters.argmax()), int(leaves.argmax())
        entry, departure = float(self._enters[self._entering]), float(leaves[self._leaving])
        self._leaves = departure > entry
        self._next = departure if self._leaves else entry if entry == entry else np.inf

    def _enter(self, column: int) -> None:
        size, slot = self._size, self._count
        row = self._combination(column)
        np.negative(row, out=row)
        row[:size] += self._gram_row(column)
        row[-1], self._bounds[column] = 1, np.inf
        if not row[column] > 1e-10 * self._diagonal[column]:
            # Skip a column in the span of the active ones, such as a copy. It ties with them and would add nothing.
            self._dependent.append(column)
            return
        self._column[slot], self._active[slot], self._images[slot] = column, True, self._design[column]
        self._loads[0, slot] = -self._gradient[column]
        self._loads[1, slot] = -math.copysign(self._l1[column], self._lines[0, column])
        self._append(row, row[column], 1.0)

    def _leave(self, slot: int) -> None:
        row = self._combination(self._size + slot)
        self._images[self._count] = 0
        self._append(row, row[self._size + slot], -1.0)
        self._active[slot], self._loads[:, slot] = False, 0
        for column in (self._column[slot], *self._dependent):
            self._bounds[column] = self._l1[column] or np.inf
        self._dependent = []

    def _combination(self, entry: int) -> np.ndarray:
        """Fill the table's next row with ``Σ parityₛ · table[s, entry] · table[s]`` over the earlier slots s."""
        slot, width = self._count, self._size + self._count
        row, above = self._table[slot], self._table[:slot, :width]
        np.matmul(self._parity[:slot] * above[:, entry], above, out=row[:width])
        row[width:] = 0
        return row[: width + 1]

    def _append(self, row: np.ndarray, pivot: np.float64, parity: float) -> None:
        row *= pivot**-0.5
        loads = self._loads[:, : self._count + 1] @ row[self._size :]
        self._lines[:, : len(row)] += (parity * loads)[:, None] * row
        self._parity[self._count] = parity
        self._count += 1

    def _gram_row(self, column: int) -> np.ndarray:
        if column not in self._gram_rows:
            if len(self._gram_rows) > len(self._d) // 2:
                self._gram_rows.clear()
            queue = self._enters.copy()
            queue[list(self._gram_rows)] = 0
            block = np.argsort(-queue)[:_LOOKAHEAD]
            block = np.union1d(block[queue[block] > 0], column)
            self._gram_rows.update(zip(block.tolist(), (self._design[block] * self._d) @ self._design.T, strict=True))
        return self._gram_rows[column]

    def _error(self, strengths: np.ndarray, theta: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The rounding error over its tolerance, from the condition number and the recomputed optimality conditions."""
        gradient, l1 = g @ self._design.T, strengths[:, None] * self._l1
        excess = l1_violation(theta, gradient, l1)
        worst = (excess / np.sqrt(np.where(self._diagonal > 0, self._diagonal, 1))).max(axis=1)
        residual = np.sqrt(g**2 @ np.where(self._d > 0, 1 / self._d, 0))
        # Use G's diagonal without the subtracted terms, since subtracting them does not undo their rounding error.
        condition = (self._variance * self._diagonal[self._column]).max(initial=1)
        return np.maximum(_EPS * condition, np.sqrt(condition) * worst / residual) / tolerated_error()

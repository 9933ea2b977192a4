"""The exact, piecewise linear path of the lasso under a quadratic loss (Osborne, Presnell and Turlach 2000).

At each knot one column enters or leaves, and the inverse Gram matrix ``G`` of the active columns changes by ``±uuᵀ``.
``G`` is never formed: a table keeps ``u`` and ``Hu`` for each knot, with ``H`` the Gram matrix of all columns. A knot
costs one pass over the table so far, and leverages come from one matrix product for many knots.

This runs in NumPy, in float64. It is a long chain of small steps on growing arrays, which compiled code of fixed
shapes does at half the speed on a CPU, and which gives an accelerator nothing to do in parallel.
"""

import numpy as np

from .stops import Stops

_KNOTS_PER_CALL = 48
"""A call returns early after this many, so that a search can stop before the costly end of the path."""
_LOOKAHEAD = 48
"""How many rows of ``H`` are computed at once, for the columns next in line."""
_EPS = float(np.finfo(np.float64).eps)
_TOLERANCE = 1e-7


class Homotopy:
    """Follows ``minimize Σ g·δ + d·δ²/2 + strength · Σ l1·|θ|``, with ``δ = θ @ design``, from infinite strength down.

    Each knot has a slot. ``u`` and the solution are indexed by the slot at which a column last entered.
    """

    def __init__(self, design: np.ndarray, z: np.ndarray, g: np.ndarray, d: np.ndarray, l1: np.ndarray) -> None:
        self._design, self._z, self._g, self._d, self._l1 = design, z, g, d, l1
        size, rows = design.shape
        self._diagonal = np.einsum("ji,ji,i->j", design, design, d)
        self._target = -(design @ g)
        self._gram_rows: dict[int, np.ndarray] = {}

        rank = min(size, rows)
        capacity = min(max(2 * rank, min(4 * rank + 256, 2**22 // max(size, rows))), 4096)
        self._count = 0
        self._u, self._hu = np.zeros((capacity, capacity)), np.empty((capacity, size))
        self._images = np.empty((capacity, rows))
        self._parity, self._column = np.zeros(capacity), np.zeros(capacity, int)
        # By slot: the target and the signed l1; θ at strength 0 and its slope; the diagonal of G.
        self._loads, self._theta, self._variance = np.zeros((2, capacity)), np.zeros((2, capacity)), np.zeros(capacity)
        self._active = np.zeros(capacity, bool)
        # By column: minus the gradient at strength 0 and its slope; the squared distance from the active columns.
        self._pull, self._pivot = np.stack([self._target, np.zeros(size)]), self._diagonal.copy()
        self._least_pivot = 1e-10 * self._diagonal
        self._q = np.zeros(rows)
        with np.errstate(all="ignore"):
            self._find_knots()

    @np.errstate(all="ignore")
    def advance(self, strengths: np.ndarray) -> Stops:
        """The solutions at the first of the descending strengths, and at as many more as a call's knots reach."""
        first, capacity = self._count, len(self._parity)
        thetas, counts = [], []
        for strength in strengths:
            while self._next > strength * (1 + 1e-12) and self._count < capacity:
                self._cross()
                self._find_knots()
            thetas.append(np.where(self._active, self._theta[0] - strength * self._theta[1], 0))
            counts.append(self._count)
            if self._count >= first + _KNOTS_PER_CALL:
                break

        count = self._count
        by_slot, images = np.stack(thetas)[:, :count], self._images[:count]
        included = np.arange(first, count) < np.array(counts)[:, None]
        q = self._q + (included * self._parity[first:count]) @ (self._u[first:count, :count] @ images) ** 2
        self._q = q[-1]
        theta = np.stack([np.bincount(self._column[:count], row, len(self._l1)) for row in by_slot])
        moved = by_slot @ images
        g = self._g + self._d * moved
        return Stops(theta, self._z + moved, g, self._d, q, self._error(strengths[: len(q)], theta, g))

    def _find_knots(self) -> None:
        """The strength at which each column would next enter, and each slot leave."""
        pull, rate = self._pull
        room = self._l1 - np.sign(pull) * rate
        # A column in the span of the active ones, such as a copy, ties with them for ever and has nothing to add.
        self._enters = np.where(self._l1 == 0, np.inf, np.where(room > 0, abs(pull) / room, 0))
        self._enters[self._pivot <= self._least_pivot] = 0
        theta, slope = self._theta[:, : self._count + 1]
        leaves = np.where(self._loads[1, : self._count + 1] * slope < 0, theta / slope, 0)
        self._entering, self._leaving = int(self._enters.argmax()), int(leaves.argmax())
        self._leaves = leaves[self._leaving] > self._enters[self._entering]
        self._next = max(leaves[self._leaving], self._enters[self._entering])

    def _cross(self) -> None:
        """Pass the next knot."""
        slot, column = self._count, self._entering
        parity = -1.0 if self._leaves else 1.0
        weights = self._parity[:slot] * (self._u[:slot, self._leaving] if self._leaves else -self._hu[:slot, column])
        u, hu = self._u[slot, : slot + 1], self._hu[slot]
        np.matmul(weights, self._u[:slot, :slot], out=u[:slot])
        np.matmul(weights, self._hu[:slot], out=hu)
        if self._leaves:
            scale = u[self._leaving] ** -0.5
            self._images[slot] = 0
        else:
            u[slot] = 1
            hu += self._gram_row(column)
            scale = hu[column] ** -0.5
            self._column[slot], self._active[slot], self._images[slot] = column, True, self._design[column]
            self._loads[:, slot] = self._target[column], self._l1[column] * np.sign(self._pull[0, column])
        u *= scale
        hu *= scale

        loads = parity * (self._loads[:, : slot + 1] @ u)
        self._theta[:, : slot + 1] += loads[:, None] * u
        self._pull[0] -= loads[0] * hu
        self._pull[1] += loads[1] * hu
        self._pivot -= parity * hu**2
        if self._leaves:
            self._active[self._leaving], self._loads[:, self._leaving] = False, 0
        else:
            self._variance[: slot + 1] += u**2
        self._parity[slot], self._count = parity, slot + 1

    def _gram_row(self, column: int) -> np.ndarray:
        if column not in self._gram_rows:
            if len(self._gram_rows) > len(self._d) // 2:
                self._gram_rows.clear()
            queue = self._enters.copy()
            queue[list(self._gram_rows)], queue[column] = -1, np.inf
            block = np.argsort(-queue)[:_LOOKAHEAD]
            block = np.union1d(block[queue[block] > 0], column)
            self._gram_rows.update(zip(block.tolist(), (self._design[block] * self._d) @ self._design.T, strict=True))
        return self._gram_rows.pop(column)

    def _error(self, strengths: np.ndarray, theta: np.ndarray, g: np.ndarray) -> np.ndarray:
        """Rounding, judged by conditioning and by the optimality conditions computed afresh from the data."""
        gradient, l1 = g @ self._design.T, strengths[:, None] * self._l1
        excess = np.where(theta == 0, abs(gradient) - l1, abs(gradient + l1 * np.sign(theta)))
        worst = (excess / np.sqrt(np.where(self._diagonal > 0, self._diagonal, 1))).max(axis=1)
        residual = np.sqrt(g**2 @ np.where(self._d > 0, 1 / self._d, 0))
        # The variances leave out what was taken off again, since its rounding stays.
        condition = (self._variance * self._diagonal[self._column]).max(initial=1)
        return np.maximum(_EPS * condition, np.sqrt(condition) * worst / residual) / _TOLERANCE

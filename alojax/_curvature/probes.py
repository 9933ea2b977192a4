"""Leverages from solves with random right-hand sides, after Nobel, LeJeune and Candès (2024).

For normal ``w`` and ``v``, ``u = G(design·√d·w + √l2·v)`` has covariance ``G``, the inverse Hessian. So ``xᵢᵀu`` has
variance ``qᵢ``, and ``wᵢ − √dᵢ·xᵢᵀu`` has variance ``1 − dᵢqᵢ`` and is independent of it. Estimating both keeps each
leverage between 0 and 1, and gives each row's step times an F variable, whatever its leverage. What the noise adds to a
risk is then extrapolated away, which is exact for a squared error.
"""

from typing import Any

import numpy as np

from .hosted import Hessian, by_diagonal

BATCHES = 8
"""Probes come in so many equal batches, which are left out in turn to find the bias and the scatter."""
_FORCING, _PRODUCTS = 1e-4, 2000
_WIDTH = 16
"""So many probes are solved for at once. More would only fall out of the caches."""
LEAST, _MOST = 48, 2048
_BUDGET, _HIGH = 1.2e7, 0.6
"""The Monte Carlo error is about ``14 · leverage / √(probes · rows)``. This keeps it near 0.4% or below."""


class Probed:
    """A Hessian that is never factored. ``chosen`` marks its coordinates among all, which keep their probes.

    Attributes
    ----------
    error
        The error that unfinished solves leave in leverages, and infinite if they did not converge.
    """

    def __init__(self, hessian: Hessian, chosen: np.ndarray, probes: int | None, seed: Any) -> None:
        design, d, l2 = self._hessian = hessian
        self._guess, self.error, self.probes = by_diagonal(design.squares(d) + l2), _FORCING**2, 0
        self._moves, self._rests = np.zeros((2, BATCHES, len(d)))
        self._squares, self._chosen, self._random = np.zeros(len(l2)), chosen, np.random.default_rng(seed)
        self._extend(probes or LEAST)
        if probes is None and self.error < np.inf:
            rows = max(int(np.count_nonzero(d)), 1)
            leverage = min(d @ self.row_variances()[0] / rows, _HIGH)
            self._extend(int(min(_BUDGET * leverage**2 / rows, _MOST)) // _WIDTH * _WIDTH)

    def _extend(self, total: int) -> None:
        design, d, l2 = self._hessian
        while (count := min(total - self.probes, _WIDTH)) > 0:
            draws = self._random.standard_normal((len(d) + len(self._chosen), count), np.float32)
            w, v = draws[: len(d)], draws[len(d) :][self._chosen]
            u = self.solve(design @ (np.sqrt(d)[:, None] * w) + np.sqrt(l2)[:, None] * v)
            moves, member = u.T @ design, np.tile(np.eye(BATCHES), count // BATCHES)
            self._moves += member @ moves**2
            self._rests += member @ (w.T - np.sqrt(d) * moves) ** 2
            self._squares += np.sum(u**2, axis=1)
            self.probes += count

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution, converged = self._hessian.iterate(right, self._guess, _FORCING, _PRODUCTS * (self.error < np.inf))
        self.error = self.error if converged else np.inf
        return solution

    def row_variances(self) -> np.ndarray:
        """(1 + batches, rows). ``qᵢ`` from all the probes, and then without each batch."""
        moves, rests = (sums.sum(axis=0) - np.pad(sums, ((1, 0), (0, 0))) for sums in (self._moves, self._rests))
        counts = self.probes - (np.arange(1 + BATCHES) > 0) * self.probes // BATCHES
        moves *= 1 - 2 / counts[:, None]  # for a mean of 1
        return moves / (self._hessian.d * moves + rests)

    def variances(self) -> np.ndarray:
        return self._squares / self.probes

    def extrapolate(self, estimates: np.ndarray) -> tuple[Any, Any]:
        """From estimates as in `row_variances`: their limit without noise, and by the jackknife its standard error."""
        whole, parts = estimates[0], estimates[1:]
        noise, more = ((m - 1) / (m * (m - 4)) for m in (self.probes, self.probes * (1 - 1 / BATCHES)))
        return whole - noise * (parts.mean(axis=0) - whole) / (more - noise), np.sqrt(BATCHES - 1) * parts.std(axis=0)

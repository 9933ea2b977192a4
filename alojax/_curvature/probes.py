"""Leverages from solves with random right-hand sides, after Nobel, LeJeune and Candès (2024).

For random signs ``w`` and ``v``, ``u = G(design·√d·w + √l2·v)`` has covariance ``G``, the inverse Hessian. So ``xᵢᵀu``
has variance ``qᵢ``, and ``wᵢ − √dᵢ·xᵢᵀu`` has variance ``1 − dᵢqᵢ``. Estimating both keeps every leverage between 0 and
1, and the relative error of a row's step near ``2/√probes``, however near to either it is.
"""

from typing import Any

import numpy as np

from .hosted import Hessian, by_diagonal

BATCHES = 8
"""Probes come in so many equal batches, which are left out in turn to find the bias and the scatter."""
_FORCING, _PRODUCTS = 1e-4, 2000
_WIDTH = 16
"""About so many probes are solved for at once. More would only fall out of the caches."""


def default_probes(rows: int) -> int:
    """A risk's Monte Carlo error falls with the product of the probes and the rows."""
    return BATCHES * int(np.clip(250_000 // rows, 6, 32))


class Probed:
    """A Hessian that is never factored. ``chosen`` marks its coordinates among all, which keep their probes.

    Attributes
    ----------
    error
        The error that unfinished solves leave in leverages, and infinite if they did not converge.
    """

    def __init__(self, hessian: Hessian, chosen: np.ndarray, probes: int, seed: Any) -> None:
        design, d, l2 = self._hessian = hessian
        self._guess, self.error = by_diagonal(design.squares(d) + l2), _FORCING**2
        self._moves, self._rests = np.zeros((2, BATCHES, len(d)))
        self._variances, random = np.zeros(len(l2)), np.random.default_rng(seed)
        for batches in np.array_split(np.arange(probes) % BATCHES, -(-probes // _WIDTH)):
            signs = 2 * random.integers(2, size=(len(d) + len(chosen), len(batches)), dtype=np.int8) - 1
            w, v, member = signs[: len(d)], signs[len(d) :][chosen], 1.0 * (batches == np.arange(BATCHES)[:, None])
            u = self.solve(design @ (np.sqrt(d)[:, None] * w) + np.sqrt(l2)[:, None] * v)
            moves = u.T @ design
            self._moves += member @ moves**2
            self._rests += member @ (w.T - np.sqrt(d) * moves) ** 2
            self._variances += np.sum(u**2, axis=1) / probes

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution, converged = self._hessian.iterate(right, self._guess, _FORCING, _PRODUCTS * (self.error < np.inf))
        self.error = self.error if converged else np.inf
        return solution

    def row_variances(self) -> np.ndarray:
        """(1 + batches, rows). ``qᵢ`` from all the probes, and then without each batch."""
        moves, rests = (sums.sum(axis=0) - np.pad(sums, ((1, 0), (0, 0))) for sums in (self._moves, self._rests))
        return moves / (self._hessian.d * moves + rests)

    def variances(self) -> np.ndarray:
        return self._variances


def extrapolate(estimates: np.ndarray) -> tuple[Any, Any]:
    """From estimates as in `row_variances`: their limit in ``1/probes``, and its standard error. It is a jackknife."""
    whole, parts = estimates[0], estimates[1:]
    return whole + (BATCHES - 1) * (whole - parts.mean(axis=0)), np.sqrt(BATCHES - 1) * parts.std(axis=0)

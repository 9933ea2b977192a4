"""Mehrotra's (1992) interior-point method for a piecewise linear loss under a quadratic penalty, in NumPy.

A row's slope is its lowest slope plus a *share* in [0, 1] of the jump at each kink. The share is 0 if the prediction is
below the kink, and 1 if it is above. The method takes about 15 factorizations, whatever the strength or the start.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ..._backend.arrays import Array
from ..._backend.lapack import cholesky_solve, plus_diagonal, triangular_solve

_ITERATIONS, _TO_BOUNDARY = 60, 0.995


class QuadraticProgram(NamedTuple):
    """``minimize Σ lossᵢ((θ @ design)ᵢ) + strength · |θ[free:]|² / 2``.

    Attributes
    ----------
    kernel
        ``designᵀ · design`` if the rows are few enough for the n×n system to be the cheaper, and otherwise None.
    kinks, slopes
        (k, rows), ascending, and the (k + 1, rows) weighted slopes around them.
    """

    design: np.ndarray
    kernel: np.ndarray | None
    free: int
    kinks: np.ndarray
    slopes: np.ndarray
    strength: float

    def gradient(self, theta: np.ndarray, g: np.ndarray) -> np.ndarray:
        return self.design @ g + self.strength * theta * (np.arange(len(theta)) >= self.free)

    def products(self, left: np.ndarray, right: np.ndarray | slice) -> np.ndarray:
        """A block of the kernel."""
        return self.design[:, left].T @ self.design[:, right] if self.kernel is None else self.kernel[left][:, right]

    def of_rows(self, rows: np.ndarray) -> "QuadraticProgram":
        kernel = None if self.kernel is None else self.products(rows, rows)
        design, kinks, slopes = (array[:, rows] for array in (self.design, self.kinks, self.slopes))
        return QuadraticProgram(design, kernel, self.free, kinks, slopes, self.strength)


class DualSystem:
    """The n×n Newton system, whose unknowns are the rows' slopes. A row of ``inverse_curvature`` 0 is a constraint.

    The unpenalized coordinates are given the ridge too, to keep the matrix definite, and a bordered system undoes that.

    Attributes
    ----------
    lower, border, corner
        The matrix's Cholesky factor L, ``B = L⁻¹·(unpenalized columns)``, and the Cholesky factor of ``BᵀB``.

    Raises
    ------
    LinAlgError
        If the rows are dependent, or do not determine the unpenalized coordinates.
    """

    def __init__(
        self, program: QuadraticProgram, design: np.ndarray, kernel: np.ndarray, inverse_curvature: np.ndarray | float
    ):
        self._design, self._free, self._strength = design, program.free, program.strength
        self.lower = _cholesky(plus_diagonal(kernel / program.strength, inverse_curvature))
        self.border = triangular_solve(self.lower, design[: program.free].T)
        self.corner = _cholesky(self.border.T @ self.border)

    def step(self, gradient: np.ndarray, moves: np.ndarray) -> tuple[Array, Array]:
        """The changes in θ and in the slopes that cancel ``gradient`` and shift the predictions by ``moves``."""
        white = triangular_solve(self.lower, -moves - gradient @ self._design / self._strength)
        level = -cholesky_solve(self.corner, white @ self.border + gradient[: self._free])
        slopes = triangular_solve(self.lower, white + self.border @ level, transposed=True)
        change = -(gradient + self._design @ slopes) / self._strength
        change[: self._free] += level
        return change, slopes


class InteriorIterate(NamedTuple):
    """An iterate. A row's *stage* is 2k on the k-th linear piece of its loss, and 2k + 1 at the kink above it."""

    theta: np.ndarray
    g: np.ndarray
    stages: np.ndarray
    gap: float


def iterates(program: QuadraticProgram, width: float) -> Iterator[InteriorIterate]:
    """The iterates of the predictor–corrector method. ``width`` is a typical distance from a kink.

    ``shares`` holds s and 1 − s for each share s, and ``gaps`` the distances of the prediction below and above the
    kink. Complementary slackness drives ``shares · gaps`` to 0.
    """
    design, _, free, kinks, slopes, _ = program
    jumps, theta = np.diff(slopes, axis=0), np.zeros(len(design))
    theta[:free] = np.linalg.lstsq(design[:free].T, kinks.mean(axis=0), rcond=None)[0]
    signs = np.array([1.0, -1.0])[:, None, None]
    shares, gaps = np.full((2, *kinks.shape), 0.5), np.maximum(signs * (kinks - theta @ design), 0) + width
    for _ in range(_ITERATIONS):
        g, products = slopes[0] + np.sum(jumps * shares[0], axis=0), shares * gaps
        clear = gaps > width * shares
        yield InteriorIterate(theta, g, np.sum(1 + clear[1] - clear[0], axis=0), products.mean() / width)

        gradient, defect = program.gradient(theta, g), theta @ design - kinks + gaps[0] - gaps[1]
        curvature = 1 / np.sum(gaps / shares, axis=0)
        newton = _newton(program, np.sum(jumps * curvature, axis=0))
        wanted = -products
        for corrects in (False, True):
            residual = defect + wanted[0] / shares[0] - wanted[1] / shares[1]
            change, shift = newton(gradient, np.sum(jumps * curvature * residual, axis=0))
            by_share = signs * (curvature * (shift + residual))
            by_gap = (wanted - gaps * by_share) / shares
            length = 1 / max(1, -(by_share / shares).min() / _TO_BOUNDARY, -(by_gap / gaps).min() / _TO_BOUNDARY)
            ahead = shares + length * by_share, gaps + length * by_gap
            if not corrects:
                wanted = wanted + np.mean(ahead[0] * ahead[1]) ** 3 / products.mean() ** 2 - by_share * by_gap
        theta, (shares, gaps) = theta + length * change, ahead


def _newton(program: QuadraticProgram, d: np.ndarray) -> Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]:
    """The Newton solve at curvatures ``d``: from a gradient and rows' slopes to the changes in θ and in ``z``."""
    design = program.design
    if program.kernel is not None:
        system = DualSystem(program, design, program.kernel, 1 / d)

        def by_rows(gradient: np.ndarray, slopes: np.ndarray) -> tuple[Array, Array]:
            change, found = system.step(gradient, -slopes / d)
            return change, (found - slopes) / d

        return by_rows

    weighted = design * np.sqrt(d)
    lower = _cholesky(plus_diagonal(weighted @ weighted.T, program.strength * (np.arange(len(design)) >= program.free)))

    def by_columns(gradient: np.ndarray, slopes: np.ndarray) -> tuple[Array, Array]:
        change = -cholesky_solve(lower, gradient + design @ slopes)
        return change, change @ design

    return by_columns


def _cholesky(matrix: Array) -> np.ndarray:
    """In place. Unlike `lapack.cholesky`, it raises ``LinAlgError`` on failure."""
    return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)

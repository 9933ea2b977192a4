"""Mehrotra's (1992) interior-point method for a piecewise linear loss under a quadratic penalty, in NumPy.

Each kink of a row's loss adds a *share* in [0, 1] of its jump to the row's slope. The share is 0 while the prediction
is under the kink and 1 once it is over. The method takes about 15 factorizations, whatever the strength or the start.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg

_ITERATIONS, _TO_BOUNDARY = 60, 0.995


class QuadraticProgram(NamedTuple):
    """``minimize Σ lossᵢ((θ @ design)ᵢ) + strength · |θ[free:]|² / 2``.

    Attributes
    ----------
    kernel
        ``designᵀ · design``, if there are so few rows that it is the matrix to factor.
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
    """The Newton system with the rows' slopes as its unknowns. A row of ``inverse_curvature`` 0 is a constraint.

    The free coordinates count as penalized, which keeps the matrix definite, and a multiplier then frees them.

    Attributes
    ----------
    lower, border, corner
        The matrix's Cholesky factor, the free columns solved by it, and the factor of their Gram matrix.

    Raises
    ------
    LinAlgError
        If the rows are dependent, or do not determine the free coordinates.
    """

    def __init__(
        self, program: QuadraticProgram, design: np.ndarray, kernel: np.ndarray, inverse_curvature: np.ndarray | float
    ):
        self._design, self._free, self._strength = design, program.free, program.strength
        matrix = kernel / program.strength
        np.einsum("ii->i", matrix)[:] += inverse_curvature
        self.lower = _cholesky(matrix)
        self.border = forward(self.lower, design[: program.free].T)
        self.corner = _cholesky(self.border.T @ self.border)

    def step(self, gradient: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The changes in the coordinates and the slopes that cancel a gradient, and move the rows' targets so far."""
        white = forward(self.lower, -moves - gradient @ self._design / self._strength)
        level = -_solve(self.corner, white @ self.border + gradient[: self._free])
        slopes = forward(self.lower, white + self.border @ level, transposed=True)
        change = -(gradient + self._design @ slopes) / self._strength
        change[: self._free] += level
        return change, slopes


class InteriorIterate(NamedTuple):
    """A point on the way. ``stages`` count the kinks that each row is over twice, and any that it is at once."""

    theta: np.ndarray
    g: np.ndarray
    stages: np.ndarray
    gap: float


def iterates(program: QuadraticProgram, width: float) -> Iterator[InteriorIterate]:
    """Ever better points. ``width`` is a typical distance from a kink.

    The first axis of ``shares`` holds a share and what it lacks of 1; of ``gaps``, how far under and over its kink the
    row is. Their products go to 0.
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


def _newton(
    program: QuadraticProgram, d: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """From a gradient and slopes on the rows to the changes in the coordinates and the predictions."""
    design = program.design
    if program.kernel is not None:
        system = DualSystem(program, design, program.kernel, 1 / d)

        def by_rows(gradient: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            change, found = system.step(gradient, -slopes / d)
            return change, (found - slopes) / d

        return by_rows

    weighted = design * np.sqrt(d)
    hessian = weighted @ weighted.T
    np.einsum("ii->i", hessian)[program.free :] += program.strength
    lower = _cholesky(hessian)

    def by_columns(gradient: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        change = -_solve(lower, gradient + design @ slopes)
        return change, change @ design

    return by_columns


def forward(lower: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    """Solve by a triangular factor, which may be empty."""
    return scipy.linalg.lapack.dtrtrs(lower, right, lower=True, trans=transposed)[0] if right.size else right


def _solve(lower: np.ndarray, right: np.ndarray) -> np.ndarray:
    return forward(lower, forward(lower, right), transposed=True)


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)

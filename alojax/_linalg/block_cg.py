"""Block conjugate gradients (O'Leary 1980), for many right-hand sides of one matrix. Host only.

Each system may move along the search directions of all. So the few large eigenvalues that a preconditioner leaves, from
topics in text or populations in genotypes, cost one step between them and not one each.
"""

from typing import Protocol

import numpy as np

from .._backend.lapack import eigh


class Splitting(Protocol):
    """A positive definite matrix ``M + N``, whose part ``M`` is easy to invert. Vectors are columns."""

    def precondition(self, vectors: np.ndarray) -> np.ndarray:
        """``M⁻¹·vectors``."""
        ...

    def remainder(self, vectors: np.ndarray) -> np.ndarray:
        """``N·vectors``."""
        ...

    def errors(self, residuals: np.ndarray, preconditioned: np.ndarray) -> np.ndarray:
        """The squared size of each residual."""
        ...


def block_conjugate_gradients(matrix: Splitting, right: np.ndarray, goal: float, limit: int) -> tuple[np.ndarray, int]:
    """The solutions once every error is within ``goal``, and the steps taken. The caller must check them.

    Nothing is multiplied by ``M``, since that product follows from the residuals (Eisenstat 1981).
    """
    solution, residual = np.zeros_like(right), right.copy()
    heading = preconditioned = matrix.precondition(residual)
    by_easy_part = residual.copy()
    steps = 0
    while steps < limit and matrix.errors(residual, preconditioned).max() > goal:
        steps += 1
        product = matrix.remainder(heading)
        product += by_easy_part
        inverse = _pseudo_inverse(heading.T @ product)
        if not inverse.any():
            break
        lengths = inverse @ (heading.T @ residual)
        solution += np.dot(heading, lengths)
        residual -= np.dot(product, lengths)
        preconditioned = matrix.precondition(residual)
        overlaps = inverse @ (product.T @ preconditioned)
        heading = preconditioned - np.dot(heading, overlaps)
        by_easy_part = residual - np.dot(by_easy_part, overlaps)
    return solution, steps


def _pseudo_inverse(curvatures: np.ndarray) -> np.ndarray:
    """Directions that the others span are dropped, so that the iteration cannot break down (Ji and Li 2017)."""
    diagonal = curvatures.diagonal().astype(np.float64)
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    values, vectors = eigh((curvatures + curvatures.T) / 2 * scale * scale[:, None])
    kept = values > 16 * np.finfo(curvatures.dtype).eps * values[-1]
    root = scale[:, None] * vectors[:, kept] / np.sqrt(values[kept])
    return (root @ root.T).astype(curvatures.dtype)

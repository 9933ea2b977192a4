"""Block conjugate gradients for ``H = AᵀA + Λ``, where ``A = √d·X`` and Λ is diagonal. Host only.

The iteration's matrix is split as ``M + N``, and M is the preconditioner. `ByColumns` solves the p×p system of a tall
design. `ByRows` solves the n×n system of a wide one, because there H has p − n eigenvalues as small as Λ, which any
scaling of the columns would spread apart. Vectors are columns.
"""

from typing import NamedTuple

import numpy as np

from .._backend.arrays import Array, ratio
from .._backend.lapack import eigh, gram, plus_diagonal
from .._backend.precision import LOST_DIGITS, eps
from .design import Design
from .factor import by_cholesky

_WIDE = 1.1
"""A design is wide if it has this many columns per row. Near 1, both systems take equally many steps."""
_MOST_HEAVY, _HEAVY_PER_NONZERO = 256, 2
"""The most heavy columns in all, and per nonzero of a row, so that their factor costs less than a product with X."""


class ByColumns(NamedTuple):
    """The splitting of H in which M is its diagonal (Jacobi). It computes in the precision of its arrays."""

    design: Design
    d: np.ndarray
    squares: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, design: Design, d: Array, l2: Array, diagonal: Array) -> "ByColumns":
        return cls(design, *(np.asarray(each)[:, None] for each in (d, diagonal - l2, ratio(1, diagonal))))

    @property
    def amplification(self) -> float:
        """The factor by which rounding errors grow, beyond the condition number of ``H``."""
        return 1.0

    def in_float32(self) -> "ByColumns":
        return ByColumns(self.design.in_float32(), *(each.astype(np.float32) for each in self[1:]))

    def solve(self, right: np.ndarray, goal: float, limit: int) -> tuple[np.ndarray, int]:
        return block_conjugate_gradients(self, right.astype(self.d.dtype, order="C"), goal, limit)

    def precondition(self, vectors: np.ndarray) -> np.ndarray:
        """``M⁻¹·vectors``."""
        return self.inverse * vectors

    def remainder(self, vectors: np.ndarray) -> np.ndarray:
        """``N·vectors``."""
        return _transposed_times(self.design, self.d * _times(self.design, vectors)) - self.squares * vectors

    def errors(self, residuals: np.ndarray, preconditioned: np.ndarray) -> np.ndarray:
        """``rᵀM⁻¹r`` for each residual r."""
        return np.einsum("ij,ij->j", residuals, preconditioned)


class ByRows(NamedTuple):
    """A splitting of ``I + AΛ⁻¹Aᵀ``, whose inverse gives ``H⁻¹`` by Woodbury's identity.

    A few *heavy* columns B, such as frequent words and all unpenalized columns, enter M exactly. The other, *light*
    columns and I enter only by their diagonal Δ. So ``M = Δ + BΛ⁻¹Bᵀ`` and ``M⁻¹ = Δ⁻¹ − Δ⁻¹B·C⁻¹·BᵀΔ⁻¹`` with
    ``C = Λ + BᵀΔ⁻¹B``, which also holds where Λ is 0.

    Attributes
    ----------
    roots, inverse
        ``√d``, and ``Λ⁻¹`` with 0 for the heavy columns.
    diagonal, scaled, root
        ``Δ``, ``BᵀΔ⁻¹``, and a square root of ``C⁻¹``.
    """

    design: Design
    heavy: np.ndarray
    roots: np.ndarray
    inverse: np.ndarray
    diagonal: np.ndarray
    scaled: np.ndarray
    root: np.ndarray

    @classmethod
    def of(cls, design: Design, d: Array, l2: Array, diagonal: Array) -> "ByRows | None":
        """The splitting, or None unless the design is wide and its heavy columns are few and independent."""
        rows, loads = int(np.count_nonzero(d)), np.where(diagonal > l2, (diagonal - l2) / l2, 0)
        if not 0 < rows < np.count_nonzero(loads) / _WIDE or np.isinf(loads).sum() > _MOST_HEAVY or np.any(l2 < 0):
            return None
        heavy = _heavy_columns(loads, rows, min(_HEAVY_PER_NONZERO * design.entries // design.rows, _MOST_HEAVY))
        inverse = np.array(ratio(1, l2))
        inverse[heavy] = 0
        delta, roots = 1 + d * design.row_squares(inverse), np.sqrt(d)
        scaled = np.asarray(design.columns(heavy).written_out() * (roots / delta))
        root, error, _ = by_cholesky(plus_diagonal(gram(scaled, delta), l2[heavy]), eps())
        if not error < LOST_DIGITS**3:
            return None
        return cls(
            design, heavy, roots[:, None], inverse[:, None], np.asarray(delta)[:, None], scaled, np.asarray(root)
        )

    @property
    def amplification(self) -> float:
        """The growth of rounding errors: the solution is a difference of terms about ``Δ`` times its size."""
        return float(np.sqrt(np.mean(self.diagonal**2)))

    def in_float32(self) -> "ByRows":
        return ByRows(self.design.in_float32(), self.heavy, *(each.astype(np.float32) for each in self[2:]))

    def solve(self, right: np.ndarray, goal: float, limit: int) -> tuple[np.ndarray, int]:
        """Solve ``Hu = right`` by iterating on ``Au``, starting from ``Δ⁻¹B·C⁻¹·right[heavy]``."""
        right = right.astype(self.root.dtype, order="C")
        moves = self.scaled.T @ self._by_root(right[self.heavy])
        correction, steps = block_conjugate_gradients(self, self._light_part(right, moves)[1], goal, limit)
        solution, left = self._light_part(right, moves + correction)
        solution[self.heavy] = self._by_root(right[self.heavy] - self.scaled @ left)
        return solution, steps

    def precondition(self, vectors: np.ndarray) -> np.ndarray:
        return vectors / self.diagonal - self.scaled.T @ self._by_root(self.scaled @ vectors)

    def remainder(self, vectors: np.ndarray) -> np.ndarray:
        return -self._light_part(0, vectors)[1]

    def errors(self, residuals: np.ndarray, preconditioned: np.ndarray) -> np.ndarray:
        """The residual's norm with the heavy columns projected out. It bounds the error in the norm of ``H``."""
        left = self.diagonal * preconditioned
        return np.einsum("ij,ij->j", left, left)

    def _light_part(self, right: np.ndarray | int, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The light coefficients ``Λ⁻¹(right − Aᵀ·moves)`` if ``Au = moves``, and ``AΛ⁻¹·right − N·moves``."""
        light = _transposed_times(self.design, -self.roots * moves)
        light += right
        light *= self.inverse
        return light, self.roots * _times(self.design, light) + (self.diagonal - 1) * moves

    def _by_root(self, vectors: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ vectors)


def _heavy_columns(loads: np.ndarray, rows: int, most: int) -> np.ndarray:
    """The unpenalized columns, and those whose load ``‖Aⱼ‖² / Λⱼ`` exceeds the mean eigenvalue of the lighter ones."""
    order = np.argsort(-loads)
    free = int(np.isinf(loads).sum())
    descending = loads[order[free:]]
    lighter = np.cumsum(descending[::-1])[::-1] - descending
    outlying = np.flatnonzero((descending > 1 + lighter / rows)[: min(most, rows // 4)])
    return order[: free + outlying.max(initial=-1) + 1]


def _times(design: Design, vectors: np.ndarray) -> np.ndarray:
    return np.asarray(design.times(vectors.T)).T


def _transposed_times(design: Design, vectors: np.ndarray) -> np.ndarray:
    return np.asarray(design.transposed_times(vectors.T)).T


def block_conjugate_gradients(
    matrix: ByColumns | ByRows, right: np.ndarray, goal: float, limit: int
) -> tuple[np.ndarray, int]:
    """Solve for many right-hand sides (O'Leary 1980). Returns the solutions, unchecked, and the number of steps.

    It stops once all ``matrix.errors`` are at most ``goal``. The systems share their search directions, so a few large
    eigenvalues cost one step in all and not one each. Products with M follow from the residuals (Eisenstat 1981).
    """
    solution, residual = np.zeros_like(right), right.copy()
    directions = preconditioned = matrix.precondition(residual)
    m_directions = residual.copy()
    steps = 0
    while steps < limit and matrix.errors(residual, preconditioned).max() > goal:
        steps += 1
        product = matrix.remainder(directions)
        product += m_directions
        inverse = _pseudo_inverse(directions.T @ product)
        if not inverse.any():
            break
        lengths = inverse @ (directions.T @ residual)
        solution += np.dot(directions, lengths)
        residual -= np.dot(product, lengths)
        preconditioned = matrix.precondition(residual)
        overlaps = inverse @ (product.T @ preconditioned)
        directions = preconditioned - np.dot(directions, overlaps)
        m_directions = residual - np.dot(m_directions, overlaps)
    return solution, steps


def _pseudo_inverse(curvatures: np.ndarray) -> np.ndarray:
    """The pseudo-inverse of ``PᵀHP``. Dropping dependent search directions P prevents breakdown (Ji and Li 2017)."""
    diagonal = curvatures.diagonal().astype(np.float64)
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    values, vectors = eigh((curvatures + curvatures.T) / 2 * scale * scale[:, None])
    kept = values > 16 * np.finfo(curvatures.dtype).eps * values[-1]
    root = scale[:, None] * vectors[:, kept] / np.sqrt(values[kept])
    return (root @ root.T).astype(curvatures.dtype)

"""Two ways to solve with ``H = AᵀA + Λ``, where ``A = √d·X`` and ``Λ`` is diagonal, by products alone. Host only.

A tall design is solved for its coefficients. A wide one is solved for the rows' moves, since there ``H`` has the small
eigenvalues of ``Λ`` alone, and any scaling of the columns would spread them. Vectors are columns.
"""

from typing import NamedTuple, Protocol

import numpy as np

from .._backend.arrays import Array, ratio
from .._backend.lapack import eigh, gram, plus_diagonal
from .._backend.precision import LOST_DIGITS, eps
from .design import Design
from .factor import by_cholesky

_WIDE = 1.1
"""A design is wide if it has so many columns per row. Near 1 the two ways take equally many steps."""
_MOST_HEAVY, _HEAVY_PER_NONZERO = 256, 2
"""How many columns may be factored: in all, and for each nonzero of a row, so that they cost less than a product."""


class ByColumns(NamedTuple):
    """The `Splitting` of ``H`` by its diagonal (Jacobi), in the precision of its arrays."""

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
        return self.inverse * vectors

    def remainder(self, vectors: np.ndarray) -> np.ndarray:
        return _transposed_times(self.design, self.d * _times(self.design, vectors)) - self.squares * vectors

    def errors(self, residuals: np.ndarray, preconditioned: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", residuals, preconditioned)


class ByRows(NamedTuple):
    """The `Splitting` of ``I + AΛ⁻¹Aᵀ``, which gives ``H⁻¹`` by Woodbury's identity.

    A few *heavy* columns ``B``, such as frequent words and all that have no penalty, are kept whole. Of the others only
    the diagonal ``Δ`` is kept, which evens out long and short rows. So ``M = Δ + BΛ⁻¹Bᵀ``, whose inverse is
    ``Δ⁻¹ − Δ⁻¹B·C⁻¹·BᵀΔ⁻¹`` with ``C = Λ + BᵀΔ⁻¹B``, also where ``Λ`` is 0.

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
        """None unless the design is wide, and its heavy columns are few and independent."""
        rows, loads = int(np.count_nonzero(d)), np.where(diagonal > l2, (diagonal - l2) / l2, 0)
        if not 0 < rows < np.count_nonzero(loads) / _WIDE or np.isinf(loads).sum() > _MOST_HEAVY or np.any(l2 < 0):
            return None
        heavy = _heavy_columns(loads, rows, min(_HEAVY_PER_NONZERO * design.entries // design.rows, _MOST_HEAVY))
        inverse = np.array(ratio(1, l2))
        inverse[heavy] = 0
        by_row, roots = 1 + d * design.row_squares(inverse), np.sqrt(d)
        scaled = np.asarray(design.columns(heavy).written_out() * (roots / by_row))
        root, error, _ = by_cholesky(plus_diagonal(gram(scaled, by_row), l2[heavy]), eps())
        if not error < LOST_DIGITS**3:
            return None
        return cls(
            design, heavy, roots[:, None], inverse[:, None], np.asarray(by_row)[:, None], scaled, np.asarray(root)
        )

    @property
    def amplification(self) -> float:
        """The growth of rounding errors: the solution is a difference of terms about ``Δ`` times its size."""
        return float(np.sqrt(np.mean(self.diagonal**2)))

    def in_float32(self) -> "ByRows":
        return ByRows(self.design.in_float32(), self.heavy, *(each.astype(np.float32) for each in self[2:]))

    def solve(self, right: np.ndarray, goal: float, limit: int) -> tuple[np.ndarray, int]:
        """The moves ``Au`` are those that the heavy part of ``right`` asks for, and a correction."""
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
        """The other columns' coefficients if the rows make these moves, and ``AΛ⁻¹·right − N·moves``."""
        light = _transposed_times(self.design, -self.roots * moves)
        light += right
        light *= self.inverse
        return light, self.roots * _times(self.design, light) + (self.diagonal - 1) * moves

    def _by_root(self, vectors: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ vectors)


def _heavy_columns(loads: np.ndarray, rows: int, most: int) -> np.ndarray:
    """Those whose load ``‖Aⱼ‖² / Λⱼ`` would be an eigenvalue above the mean of what lighter ones leave."""
    order = np.argsort(-loads)
    free = int(np.isinf(loads).sum())
    descending = loads[order[free:]]
    lighter = np.cumsum(descending[::-1])[::-1] - descending
    standing_out = np.flatnonzero((descending > 1 + lighter / rows)[: min(most, rows // 4)])
    return order[: free + standing_out.max(initial=-1) + 1]


def _times(design: Design, vectors: np.ndarray) -> np.ndarray:
    return np.asarray(design.times(vectors.T)).T


def _transposed_times(design: Design, vectors: np.ndarray) -> np.ndarray:
    return np.asarray(design.transposed_times(vectors.T)).T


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

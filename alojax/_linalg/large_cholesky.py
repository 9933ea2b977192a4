"""In-place Cholesky factors for solving with ``H = AᵀA + Λ``, of size p×p or n×n, whichever is smaller. Host only.

They replace conjugate gradients where those would cost more, and give exact leverages. The notation is that of
`preconditioners`. Unlike `RootFactor` they hold only one square matrix, and fail if it is singular.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from .._backend.arrays import Array, ratio
from .._backend.lapack import plus_diagonal
from .._backend.precision import LOST_DIGITS, eps
from .design import Design
from .factor import by_cholesky
from .preconditioners import ByRows

_MOST_ERROR = LOST_DIGITS**2
_FLOOR = 1e-8
"""Curvatures d are raised so that each leverage is at least about this. Then ``q = leverage / d`` is defined at d = 0.
"""
_BAND = 128
"""How many rows of a root are multiplied by the design at once."""


class ColumnCholesky(NamedTuple):
    """``H⁻¹ = rootᵀ·root``."""

    design: Design
    root: np.ndarray

    @classmethod
    def of(cls, design: Design, d: Array, l2: Array) -> "ColumnCholesky | None":
        """The factor, or None if it would lose too many digits."""
        root = _inverse_root(np.asarray(plus_diagonal(design.gram(d), l2)))
        return None if root is None else cls(design, root)

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ right)

    def row_variances(self) -> Array:
        variances = np.zeros(self.design.rows)
        for start in range(0, len(self.root), _BAND):
            white = self.design.times(self.root[start : start + _BAND])
            variances += np.einsum("ji,ji->i", white, white)
        return variances


class RowCholesky(NamedTuple):
    """Woodbury's identity as in `ByRows`, with ``S = I + AΛ⁻¹Aᵀ`` over the light columns in place of its diagonal Δ.

    Attributes
    ----------
    root, heavy_root
        Square roots of ``S⁻¹`` and of ``C⁻¹``.
    scaled
        ``BᵀS⁻¹``.
    """

    design: Design
    heavy: np.ndarray
    roots: np.ndarray
    inverse: np.ndarray
    root: np.ndarray
    heavy_root: np.ndarray
    scaled: np.ndarray

    @classmethod
    def of(cls, splitting: ByRows, d: Array, l2: Array, diagonal: Array) -> "RowCholesky | None":
        """The factor, or None if it would lose too many digits."""
        design, heavy, inverse = splitting.design, splitting.heavy, splitting.inverse[:, 0]
        sizes = design.row_squares(np.where(inverse > 0, inverse, ratio(1, diagonal)))
        roots = np.sqrt(np.maximum(d, _FLOOR / np.maximum(sizes, max(sizes.mean(), 1 / d.mean()))))
        matrix = np.asarray(design.row_gram(inverse))
        matrix *= roots
        matrix *= roots[:, None]
        if (root := _inverse_root(np.asarray(plus_diagonal(matrix, 1)))) is None:
            return None
        white = (design.columns(heavy).written_out() * roots) @ root.T
        heavy_root, error, _ = by_cholesky(plus_diagonal(white @ white.T, l2[heavy]), eps())
        if not error < _MOST_ERROR:
            return None
        return cls(design, heavy, roots, inverse, root, np.asarray(heavy_root), np.asarray(white @ root))

    def solve(self, right: np.ndarray) -> np.ndarray:
        moved = self.roots * self.design.times(self.inverse * right.T)
        heavy = self.heavy_root.T @ (self.heavy_root @ (right[self.heavy] - self.scaled @ moved.T))
        moves = (moved @ self.root.T) @ self.root + heavy.T @ self.scaled
        solution = np.asarray(self.inverse * (right.T - self.design.transposed_times(self.roots * moves))).T
        solution[self.heavy] = heavy
        return solution

    def row_variances(self) -> Array:
        by_heavy = self.heavy_root @ self.scaled
        leverage = 1 - np.einsum("ji,ji->i", self.root, self.root) + np.einsum("ji,ji->i", by_heavy, by_heavy)
        return np.maximum(leverage, 0) / self.roots**2


def _inverse_root(matrix: np.ndarray) -> np.ndarray | None:
    """A root B with ``BᵀB = matrix⁻¹``, which overwrites ``matrix``. None if it would lose too many digits."""
    diagonal = matrix.diagonal().copy()
    plus_diagonal(matrix, diagonal == 0)
    potrf, trtri = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (matrix,))
    lower, failed = potrf(matrix if matrix.flags.f_contiguous else matrix.T, lower=True, overwrite_a=True)
    if failed:
        return None
    root, failed = trtri(lower, lower=True, overwrite_c=True)
    root[:, diagonal == 0] = 0
    error = eps() * np.max(diagonal * np.einsum("ij,ij->j", root, root))
    return root if not failed and error < _MOST_ERROR else None

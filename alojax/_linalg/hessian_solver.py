"""Solves with a large ``H = Xᵀ·diag(d)·X + diag(l2)``, by conjugate gradients until factoring is cheaper. Host only.

The number of iterations cannot be predicted from the shape of X, so the cost of solves is tracked as they run. It is
counted in operations, so that results depend on neither timing nor free memory.
"""

import functools
import math

import numpy as np

from .._backend.arrays import Array, ratio
from .._inputs.sizes import factor_cost, product_cost
from .cg import conjugate_gradients
from .design import Design
from .factor import generic_vector
from .large_cholesky import ColumnCholesky, RowCholesky
from .preconditioners import ByColumns, ByRows

_ITERATIONS, _JACOBI_ITERATIONS = 2000, 25
"""The most iterations of a solve, and the most for which Jacobi's preconditioner beats setting up a better one."""
_SLACK = 10
"""A solution is accepted up to this multiple of the requested residual, since solvers measure it in different norms."""
_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Hessian:
    """H, with negative entries of ``d`` replaced by 0. Vectors may have a leading axis.

    Attributes
    ----------
    cholesky
        The factor, once iterating has become the more expensive. It stays None unless ``may_factor``.
    is_easy
        Whether single systems have so far been solved in a few steps, with the diagonal alone as preconditioner.
    """

    def __init__(self, design: Design, d: Array, l2: Array, may_factor: bool = False, is_easy: bool = True) -> None:
        self.design, self.d, self.l2 = design, np.maximum(d, 0), l2
        self.diagonal = design.squares(self.d) + l2
        self.cholesky: ColumnCholesky | RowCholesky | None = None
        self.is_easy, self._may_factor = is_easy, may_factor
        self._cost_each = self._spent = 0.0

    def times(self, vectors: Array) -> Array:
        return self.design.transposed_times(self.d * self.design.times(vectors)) + self.l2 * vectors

    def least_slack(self) -> float:
        """An approximate lower bound on ``1 − leverage``. It is 0 if one row could determine an unpenalized column."""
        free = np.flatnonzero((self.l2 == 0) & (self.diagonal > 0))
        if len(free) > 1 or not self.design.columns(free).written_out().all():
            return 0.0
        return float(1 / (1 + np.max(self.d * self.design.row_squares(ratio(1, self.l2)))))

    def expect(self, solves: int) -> None:
        """Factor now, if that costs less than ``solves`` more solves like the last."""
        if solves * self._cost_each > self._factor_cost:
            self._factorize()

    def solve(self, right: Array, forcing: float) -> tuple[Array, Array]:
        """The solutions, and whether their residuals have shrunk by the factor ``forcing``.

        Block iteration and the factor may both lose digits, so each is checked by the residual of a generic combination
        of its solutions. If both fail, plain conjugate gradients are used.
        """
        if right.ndim == 1 and self.is_easy:
            quick = self.solve_among(True, right, forcing, _JACOBI_ITERATIONS)
            self.is_easy = bool(quick[1])
            if self.is_easy:
                return quick
        flat = np.atleast_2d(right)
        sizes = self._sizes(flat)[:, None]
        unit, mixture = np.asarray(flat * ratio(1, sizes)), generic_vector(sizes[:, 0] > 0)
        for method in (self._iterate, self._by_factor) if np.isfinite(sizes).all() else ():
            if (found := method(unit, forcing)) is not None:
                residual = self._sizes(mixture @ unit - self.times(mixture @ found))
                if residual <= _SLACK * forcing * np.linalg.norm(mixture):
                    return (sizes * found).reshape(right.shape), np.ones(right.shape[:-1], bool)
        return self.solve_among(True, right, forcing)

    def solve_among(
        self, among: Array | bool, right: Array, forcing: float, limit: int = _ITERATIONS
    ) -> tuple[Array, Array]:
        """`solve` on the coordinates in the mask ``among``, by conjugate gradients with Jacobi's preconditioner."""
        inverse = ratio(among, self.diagonal)
        return conjugate_gradients(lambda v, _: self.times(v), lambda v, _: inverse * v, right, forcing, limit)

    def _iterate(self, right: np.ndarray, forcing: float) -> np.ndarray | None:
        """Iterate for at most the cost of factoring, and not at all once earlier solves have cost twice that."""
        if self.cholesky is not None or self._spent > 2 * self._factor_cost:
            return None
        design, splitting = self.design, self._splitting
        float32 = len(right) > 1 and _FLOAT32_ROUNDING * splitting.amplification < forcing
        per_step = product_cost(design.rows, design.size, design.entries, len(right), float32)
        limit = int(min(_ITERATIONS, self._factor_cost / per_step))
        found, steps = (self._in_float32 if float32 else splitting).solve(right.T, forcing**2, limit)
        self._cost_each, self._spent = steps * per_step / len(right), self._spent + steps * per_step
        return found.T.astype(right.dtype) if steps < limit else None

    def _by_factor(self, right: np.ndarray, forcing: float) -> np.ndarray | None:
        self._factorize()
        return None if self.cholesky is None else self.cholesky.solve(right.T).T

    def _factorize(self) -> None:
        if self._factor_cost < math.inf:
            if isinstance(self._splitting, ByRows):
                self.cholesky = RowCholesky.of(self._splitting, self.d, self.l2, self.diagonal)
            else:
                self.cholesky = ColumnCholesky.of(self.design, self.d, self.l2)
        self._may_factor = False

    def _sizes(self, vectors: Array) -> Array:
        return np.sqrt(vectors**2 @ ratio(1, self.diagonal))

    @property
    def _factor_cost(self) -> float:
        """The operations needed to factor, or infinity if that is not allowed or has already been tried."""
        rows, size = self.design.rows, self.design.size
        if not self._may_factor:
            return math.inf
        side, other = (rows, size) if isinstance(self._splitting, ByRows) else (size, rows)
        return factor_cost(side, other, self.design.entries)

    @functools.cached_property
    def _splitting(self) -> ByRows | ByColumns:
        parts = (self.design, self.d, self.l2, self.diagonal)
        return ByRows.of(*parts) or ByColumns.of(*parts)

    @functools.cached_property
    def _in_float32(self) -> ByRows | ByColumns:
        return self._splitting.in_float32()

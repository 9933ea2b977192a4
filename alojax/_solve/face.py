"""The Newton step of `matrix_free` on one face, where every coordinate has a sign."""

from typing import Any

import numpy as np

from .._curvature.hosted import Factored, Hessian, by_diagonal

_FORCING, _PRODUCTS, _DROPS = 1e-3, 1000, 12
_SMALL = 200
"""Up to this many rows or coordinates, a factor is cheaper than conjugate gradients."""
_FLOOR = 1e-11
"""The curvature, relative to the diagonal, that makes a face of dependent columns give a long step."""


class Stepper:
    """Finds steps by conjugate gradients, until those have once been slower than a factor would have been.

    While the face stays the same, its diagonal and its factor are kept as preconditioners.
    """

    def __init__(self) -> None:
        self._design: Any = None
        self._factor: Factored | None = None
        self._stubborn = False

    def step(
        self, hessian: Hessian, damping: float, theta: np.ndarray, slopes: np.ndarray, signs: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """A step that changes no sign, and whether it is the minimum of the quadratic model on the whole face."""
        design, d, l2 = hessian
        if damping or design is not self._design:
            self._design, self._diagonal, self._factor = design, design.squares(d) + l2, None
        if ((self._diagonal <= 0) & (slopes != 0)).any():
            return np.full(len(theta), np.nan), False
        hessian = hessian._replace(l2=l2 + (damping + _FLOOR * (l2 == 0)) * self._diagonal)
        member, step = np.ones(len(theta), bool), np.zeros(len(theta))
        for drops in range(_DROPS):
            residual = slopes + hessian.multiply(step) if drops else slopes
            change, solved = self._solve(hessian, member, residual[member])
            step[member] -= change
            crossing = member & (signs * (theta + step) < 0)
            step[crossing], member = -theta[crossing], member & ~crossing
            if not crossing.any() or not member.any():
                break
            self._factor = None
        if drops or damping:
            self._design = None
        return step, solved and not drops and not crossing.any()

    def _solve(self, whole: Hessian, member: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, bool]:
        hessian = Hessian(whole.design[member], whole.d, whole.l2[member])
        if self._factor is not None and (found := hessian.iterate(right, self._factor.solve, _FORCING, 5))[1]:
            return found
        side = min(hessian.design.shape)
        self._factor = hessian.factor() if side <= _SMALL or self._stubborn else None
        if self._factor is not None:
            return self._factor.solve(right), True
        limit = _PRODUCTS if self._stubborn else 50 + side // 10
        change, solved = hessian.iterate(right, by_diagonal(self._diagonal[member]), _FORCING, limit)
        self._stubborn |= not solved
        return change, solved

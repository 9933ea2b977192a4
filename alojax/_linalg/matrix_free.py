"""A matrix-free factor of ``H = Xᵀ·diag(d)·X + diag(l2)``, with randomized leverages. Host only.

The leverages follow Nobel, LeJeune and Candès (2024). With ``G = H⁻¹`` and standard normal w and v, the probe
``u = G(Xᵀ√d·w + √l2·v)`` has covariance G. So ``xᵢᵀu`` has variance ``qᵢ = xᵢᵀGxᵢ``, and ``wᵢ − √dᵢ·xᵢᵀu`` is
independent of it with variance ``1 − dᵢqᵢ``. Estimating both keeps each leverage in (0, 1), and makes the estimate of
``qᵢ / (1 − dᵢqᵢ)`` the true value times an F variable. The bias that this noise adds to a risk is removed by
extrapolation, exactly so for the squared error.
"""

import numbers
from typing import NamedTuple, Self

import numpy as np

from .._backend.arrays import Array, Index
from .._backend.precision import eps
from .._backend.random import as_key
from .._backend.tree import memoized, static
from .._data.types import Key
from .design import Design
from .factor import Factor
from .hessian_solver import Hessian

BATCHES = 8
"""The probes form this many equal batches, for a jackknife estimate of bias and standard error."""
FORCING, _LOOSEST, _PRECONDITIONING = 1e-4, 4e-3, 2e-2
"""The relative residuals of solves: the default, the loosest for leverages, and that for a preconditioner."""
WIDTH = 16
"""How many systems are solved at once. More would exceed the CPU's caches."""
_LEAST, _MOST = 48, 2048
_BUDGET, _HIGH = 1.2e7, 0.6
"""The Monte Carlo error is about ``14 · leverage / √(probes · rows)``. This keeps it near 0.4% or below."""
_ROUGH_BUDGET = 1.3e5
"""Probes times rows, when strengths are only compared. They use the same probes, so most of the error cancels."""


class Probing(NamedTuple):
    """The number of probes, or None to choose it automatically, and their seed. If ``rough``, that number is small."""

    probes: int | None = None
    seed: tuple[int, ...] = (0, 0)
    rough: bool = False


def as_probing(probes: int | None, key: Key) -> Probing:
    if probes is not None and not (isinstance(probes, numbers.Integral) and int(probes) >= 2 * BATCHES):
        raise ValueError(f"probes is {probes!r}, and must be None or a whole number of at least {2 * BATCHES}.")
    return Probing(None if probes is None else int(probes) + -int(probes) % BATCHES, tuple(as_key(key).tolist()))


class MatrixFreeFactor(Factor):
    """Solves by conjugate gradients. A solve that does not converge gives NaN.

    Attributes
    ----------
    active
        A mask of its coordinates among X's columns, so that a column keeps its random draws as the active set changes.
    loose
        Whether it serves only as a preconditioner, and needs few digits.
    """

    hessian: Hessian
    concave_rows: int = static()
    probing: Probing = static()
    active: Array | None = None
    loose: bool = static(default=False)

    def whiten(self, vectors: Array) -> Array:
        return vectors

    def finish(self, white: Array) -> Array:
        if white.ndim > 1 and len(white) > WIDTH:
            first = self.finish(white[:WIDTH])
            self.hessian.expect(len(white) - WIDTH)
            width = WIDTH if self.hessian.cholesky is None else len(white)
            rest = [self._solve(white[start : start + width]) for start in range(WIDTH, len(white), width)]
            return np.concatenate([first, *rest])
        return self._solve(white)

    def _solve(self, white: Array) -> Array:
        forcing = _PRECONDITIONING if self.loose else FORCING if white.ndim == 1 else self._forcing()
        solution, converged = self.hessian.solve(white, forcing)
        return np.where(converged[..., None], solution, np.nan)

    @memoized
    def _forcing(self) -> float:
        """The relative residual of solves for leverages, which need only be small beside ``√(1 − leverage)``."""
        return max(FORCING, _LOOSEST * self.hessian.least_slack() ** 0.5)

    def unwhiten(self, steps: Array) -> Array:
        return steps

    def whiten_rows(self, design: Design, rows: Index) -> Array:
        return design.some_rows(rows).written_out().T[:, None]

    @property
    def widest_batch(self) -> int:
        return WIDTH

    def as_preconditioner(self) -> Self:
        return self.replace(loose=True)

    def on_support(self, active: Array) -> Self:
        return self.replace(active=active)

    def variances(self) -> Array:
        sums = self.probes() or self._first_probes()
        return sums.squares / sums.count

    def row_variances(self, design: Design) -> Array:
        if (probes := self.probes()) is not None:
            return probes.row_variances()[0]
        assert self.hessian.cholesky is not None
        return self.hessian.cholesky.row_variances()

    @memoized
    def probes(self) -> "Probes | None":
        """The probes, or None if factoring the Hessian was cheaper and the leverages are exact."""
        if self.concave_rows:
            raise ValueError(
                f"The loss is concave at {self.concave_rows} rows, but randomized leverages need a convex one, such as "
                "Huber. Or call kfold with uncertainty=False."
            )
        if not self.probing.rough:  # a search always probes, so that all strengths have the same error
            if self.hessian.cholesky is None:
                self.hessian.expect(self._probes_wanted() - self._first_probes().count)
            if self.hessian.cholesky is not None:
                return None
        (found := self._first_probes()).extend(self._probes_wanted())
        return found

    @memoized
    def _first_probes(self) -> "Probes":
        found = Probes(self)
        found.extend(WIDTH)
        return found

    def _probes_wanted(self) -> int:
        if self.probing.probes is not None:
            return self.probing.probes
        d = self.hessian.d
        rows = max(int(np.count_nonzero(d)), 1)
        if self.probing.rough:
            return int(np.clip(_ROUGH_BUDGET / rows, WIDTH, _LEAST)) // WIDTH * WIDTH
        leverage = min(np.nan_to_num(d @ self._first_probes().row_variances()[0] / rows), _HIGH)
        return int(np.clip(_BUDGET * leverage**2 / rows, _LEAST, _MOST)) // WIDTH * WIDTH


def concave_rows(d: Array) -> int:
    return int(np.count_nonzero(d < -eps() * d.max()))


class Probes:
    """Running sums of squares over the probes, which implement `Probed`."""

    def __init__(self, factor: MatrixFreeFactor) -> None:
        self._factor, design = factor, factor.hessian.design
        self._shift_squares, self._residual_squares = np.zeros((2, BATCHES, design.rows))
        self.squares, self.count = np.zeros(design.size), 0
        self._random = np.random.default_rng(factor.probing.seed)

    def extend(self, total: int) -> None:
        """Draw probes until there are ``total``."""
        factor, hessian = self._factor, self._factor.hessian
        design, d, l2 = hessian.design, hessian.d, hessian.l2
        active = np.ones(design.size, bool) if factor.active is None else factor.active
        while (count := min(total - self.count, WIDTH)) > 0 and not np.isnan(self.squares).any():
            draws = self._random.standard_normal((design.rows + len(active), count), np.float32)
            w, v = draws[: design.rows].T, draws[design.rows :][active].T
            u = factor.solve(design.transposed_times(np.sqrt(d) * w) + np.sqrt(l2) * v)
            shifts, member = design.times(u), np.tile(np.eye(BATCHES), count // BATCHES)
            self._shift_squares += member @ shifts**2
            self._residual_squares += member @ (w - np.sqrt(d) * shifts) ** 2
            self.squares += np.sum(u**2, axis=0)
            self.count += count

    def row_variances(self) -> Array:
        shifts, residuals = (
            sums.sum(axis=0) - np.pad(sums, ((1, 0), (0, 0))) for sums in (self._shift_squares, self._residual_squares)
        )
        counts = self.count - (np.arange(1 + BATCHES) > 0) * self.count // BATCHES
        shifts *= 1 - 2 / counts[:, None]  # an F(m, m) variable has the mean m / (m − 2)
        return shifts / (self._factor.hessian.d * shifts + residuals)


def without_noise(estimates: Array, probes: int) -> tuple[Array, Array]:
    """The limit for infinitely many probes, and its standard error, from estimates as in `Probed.row_variances`."""
    whole, parts = estimates[0], estimates[1:]
    noise, more = ((m - 1) / (m * (m - 4)) for m in (probes, probes * (1 - 1 / BATCHES)))
    return whole - noise * (parts.mean(axis=0) - whole) / (more - noise), np.sqrt(BATCHES - 1) * parts.std(axis=0)

"""Ways to solve one problem at many strengths, sharing work between them. `sweep_for` picks one."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array, xp
from .._backend.choice import batches_problems, on_host
from .._backend.compilation import compiled
from .._backend.memory import batch_size, padded
from .._backend.mesh import Batched, device_count
from .._backend.precision import as_floats
from .._backend.sharding import is_sharded
from .._backend.threads import serial_blas
from .._data.status import Status
from .._linalg.design import DenseDesign
from .._linalg.factor import Factor
from .._linalg.matrix_free import Probing
from .._risk.batched import Element, alo_in_batch, element_numbers
from .._risk.leave_out import from_path_solutions, from_specialized, is_accurate, leave_out
from .._risk.refit import has_fast_path
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._solvers import spectral
from .._solvers.active_set import support_sizes
from .._solvers.envelope import Multipliers
from .._solvers.homotopy import Homotopy
from .._solvers.local_model import LocalModel
from .._solvers.newton import cold_start, point_at
from .._solvers.optimum import Solution, Start, examine, from_scratch, solve
from .._solvers.options import FAST, GENERAL, Options, is_matrix_free, uses_float32
from .._solvers.path_solutions import PathSolutions
from .._solvers.problem import Problem
from .._solvers.specialized import specialized_for
from .._solvers.warm_start import warm_start
from ..penalties._forms import Sparse

_WARM = np.array(False)
_FULL_LOAD = 4e11
"""Products of about so many terms keep an accelerator busy. A larger batch would then be paid for in full."""
_PATIENCE = 2
"""Weaker strengths are harder, so after so many failures a fast path is not tried below them."""


class Batch(NamedTuple):
    """Solutions and their held-out predictions, with one leading axis."""

    theta: Array
    status: Array
    rows: Rows
    multipliers: Multipliers | None = None


class Solved(NamedTuple):
    """A batch, how many of its entries count, and a smooth problem's factor at one of their strengths.

    ``errors`` are ALO's estimated ones, if the sweep knows them.
    """

    batch: Batch
    size: int
    factor: Callable[[float], Factor | None] = lambda strength: None
    errors: Array | None = None


class Sweep(Protocol):
    """A solver that remembers.

    Attributes
    ----------
    batch
        How many strengths one call can take. If more than 1, a further strength costs little.
    """

    batch: int

    def at(self, strengths: np.ndarray) -> Solved:
        """Solve at the first strength and perhaps some that follow."""
        ...


def sweep_for(general: "NewtonSweep", scorer: Scorer | None = None, mesh: Mesh | None = None) -> Sweep:
    """The fastest sweep that applies. Without a ``scorer``, strengths will be asked for one at a time."""
    problem = general.problem
    if not isinstance(problem.design, DenseDesign) or is_matrix_free(problem, general.options):
        return general
    if is_sharded(problem.design.values):
        if mesh is not None:
            raise ValueError("The rows of X are spread over devices, so a mesh cannot spread models too. Drop either.")
        return general
    sparse = isinstance(problem.form, Sparse)
    if problem.regular and problem.quadratic and not sparse:
        return SpectralSweep(general)
    if scorer is not None and (mesh is not None or batches_problems()):
        each = _strengths_each(problem, sparse, device_count(mesh))
        if mesh is not None or sparse or each > 1:
            return BatchedSweep(general, scorer, each, mesh)
    return HomotopySweep(general) if on_host() and has_knots(problem) else general


def has_knots(problem: Problem) -> bool:
    """Whether the solution is piecewise linear in the strength."""
    return problem.regular and isinstance(problem.form, Sparse) and problem.quadratic and not problem.form.has_ridge


def _strengths_each(problem: Problem, sparse: bool, devices: int) -> int:
    """How many a device takes at once. A search has no use for more than a few decades at a time."""
    side, wanted = (support_sizes(problem, GENERAL)[0], 32) if sparse else (problem.coordinates, 16)
    useful = np.clip(_FULL_LOAD // (problem.design.rows * side**2), 1, -(-wanted // devices))
    return batch_size(int(useful), element_numbers(problem.coordinates, problem.offset.size))


class NewtonSweep:
    """One strength at a time from the nearest known solution: by a specialized solver, the fast path or neither."""

    batch = 1

    def __init__(self, problem: Problem, fraction: Array, probing: Probing) -> None:
        self.problem, self.fraction, self.options = problem, fraction, Options(probing=probing._replace(rough=True))
        self.specialized = specialized_for(problem.replace(strength=as_floats(1)))
        self._known: dict[float, Start] = {}
        self._factors: collections.deque[tuple[float, Factor | None]] = collections.deque(maxlen=4)
        self._failures: list[float] = []

    def remember(self, strength: float, start: Start) -> None:
        self._known[strength] = start._replace(cold=_WARM, factor=None)
        self._factors.append((strength, start.factor))

    def _start_for(self, strength: float) -> Start:
        """The nearest solution, with the nearest of the few factors that are kept."""
        if not self._known:
            return _from_scratch(self.problem)
        start = self._known[min(self._known, key=lambda known: _distance(known, strength))]
        return start._replace(factor=min(self._factors, key=lambda known: _distance(known[0], strength))[1])

    def at(self, strengths: np.ndarray) -> Solved:
        strength = float(strengths[0])
        problem, start = self.problem.replace(strength=as_floats(strength)), self._start_for(strength)
        found = self._by_specialized(problem, start) or self._by_fast_path(problem, start)
        found = found or _solve(problem, start, self.fraction, self.options)[0]
        batch = Batch(found.theta, found.status, found.reading, found.multipliers)
        batch = jax.tree.map(lambda array: np.asarray(array)[None], batch)
        if batch.status[0] == Status.OK:
            self.remember(strength, Start(found.theta, _WARM, found.factor, found.multipliers))
        return Solved(batch, 1, lambda _: found.factor)

    def _by_specialized(self, problem: Problem, start: Start) -> Solution[Rows] | None:
        if self.specialized is None or (found := self.specialized(problem, start)) is None:
            return None
        if (rows := from_specialized(found, self.fraction)) is not None:
            return found.solution._replace(reading=rows)
        examined = examine(problem, found.solution, lambda local: leave_out(local, self.fraction))
        return examined if examined.status == Status.OK else None

    def _by_fast_path(self, problem: Problem, start: Start) -> Solution[Rows] | None:
        strength, applies = float(problem.strength), has_fast_path(problem) and self.options.probing.probes is None
        if not applies or sum(failed >= strength for failed in self._failures) >= _PATIENCE:
            return None
        found, trusted = _solve(problem, start, self.fraction, FAST)
        self._failures += [] if trusted else [strength]
        return found if trusted else None


class SpectralSweep:
    """For a quadratic loss and penalty. Where it would lose digits it anchors anew, or defers to the general sweep."""

    def __init__(self, general: NewtonSweep) -> None:
        self._general, problem = general, general.problem
        self._float32 = uses_float32(problem, FAST) and not problem.interpolates  # or 1 − leverage gets tiny
        self._spectrum: spectral.Spectrum | None = None
        self.batch = int(np.clip(problem.design.size, 8, 24))  # so that it is no larger than a few copies of the design

    def at(self, strengths: np.ndarray) -> Solved:
        problem, full = self._general.problem, as_floats(padded(strengths, self.batch))
        spectrum = self._spectrum = self._spectrum or _decompose(problem.replace(strength=full[0, ...]), self._float32)
        batch, trusted = _from_spectrum(problem, spectrum, full, self._general.fraction)
        if count := _leading(trusted, len(strengths)):
            return Solved(batch, count, lambda strength: _factor_at(spectrum, as_floats(strength)), 0 * full)
        if not self._float32 and _distance(float(spectrum.anchor), strengths[0]) < np.log(30):
            return self._general.at(strengths)
        self._spectrum, self._float32 = None, False
        return self.at(strengths)


class HomotopySweep:
    """On the host, for the lasso under a quadratic loss. From the first solution that fails its check on, it defers."""

    batch = 32

    def __init__(self, general: NewtonSweep) -> None:
        self._general, self._origin = general, point_at(general.problem, cold_start(general.problem))
        self._path: Homotopy | None = None
        self._lowest = -np.inf

    def at(self, strengths: np.ndarray) -> Solved:
        problem, (origin, z, (_, g, d)) = self._general.problem, self._origin
        assert isinstance(problem.form, Sparse)
        if strengths[0] >= self._lowest > -np.inf and len(strengths) == 1:
            return self._general.at(strengths)
        restart, self._lowest = strengths[0] > self._lowest, strengths[0]
        if self._path is None and not restart:
            return self._general.at(strengths)

        with serial_blas(min(problem.design.rows, problem.design.size)):
            if self._path is None or restart:
                self._path = Homotopy(problem.design, *map(np.asarray, (z, g, d, problem.form.l1)))
            found = self._path.advance(strengths)
        batch, trusted = _as_batch(found._replace(theta=found.theta + origin), self._general.fraction)
        if (count := _leading(trusted, len(trusted))) < len(trusted):
            self._path = None
        if not count:
            return self._general.at(strengths)
        self._lowest = strengths[count - 1]
        for strength, theta in zip(strengths[:count].tolist(), batch.theta, strict=False):
            self._general.remember(strength, Start(theta, _WARM))
        return Solved(batch, count)


class BatchedSweep:
    """Many strengths at once, for an accelerator or a mesh. Where the first of them fails, it defers."""

    def __init__(self, general: NewtonSweep, scorer: Scorer, each: int, mesh: Mesh | None) -> None:
        self._general, problem = general, general.problem
        self._solve = Batched(_in_batch, (problem, scorer), each, mesh)
        self._warm = self._solve.doing(_warmed) if problem.regular and isinstance(problem.form, Sparse) else None
        self._known = {np.inf: np.asarray(_from_scratch(problem).theta)}
        self._failures: list[float] = []
        self.batch = self._solve.size

    def at(self, strengths: np.ndarray) -> Solved:
        if sum(failed >= strengths[0] for failed in self._failures) >= _PATIENCE:
            return self._general.at(strengths)
        start = self._known[min(self._known, key=lambda known: _distance(known, strengths[0]))]
        if self._warm is None:
            found = self._solve((as_floats(strengths), None), start)
        else:
            starts = np.asarray(self._warm(as_floats(strengths), start))
            strengths = strengths[: self._alike(starts)]
            found = self._solve((as_floats(strengths), starts[: len(strengths)]))
        theta, trusted = jax.device_get((found.theta, found.trusted))
        if not (count := _leading(trusted, len(strengths))):
            self._failures.append(strengths[0])
            return self._general.at(strengths)
        self._known.update(zip(strengths[:count], theta, strict=False))

        def factor(strength: float) -> Factor | None:
            return jax.tree.map(lambda array: array[np.argmax(strengths == strength)], found.factor)

        batch = Batch(theta, np.zeros(self.batch, np.int32), found.rows, found.multipliers)
        return Solved(batch, count, factor, found.error)

    def _alike(self, thetas: np.ndarray) -> int:
        """How many fit the first one's padded size. The rest would cost far more, and a search may never want them."""
        sizes, problem = np.count_nonzero(thetas, axis=1), self._general.problem
        limits = [0.9 * limit for limit in (*support_sizes(problem, GENERAL)[:-1], len(problem.y))]
        return _leading(sizes <= min([limit for limit in limits if limit >= sizes[0]], default=np.inf), len(sizes))


def _warmed(shared: tuple[Problem, Scorer], theta: Array, strength: Array) -> Array:
    return warm_start(shared[0].replace(strength=strength), theta).theta


def _in_batch(shared: tuple[Problem, Scorer], theta: Any, element: tuple[Array, Array | None]) -> Element:
    """From a ``theta`` that the batch shares, or from the element's own, which is near already."""
    (problem, scorer), (strength, own) = shared, element
    problem = problem.replace(strength=strength)
    if own is not None:
        return alo_in_batch(problem, scorer, Start(own, _WARM))
    return alo_in_batch(problem, scorer, warm_start(problem, theta) if problem.regular else None)


_from_scratch, _decompose, _factor_at = (
    compiled(from_scratch),
    compiled(spectral.decompose),
    compiled(spectral.factor_at),
)


@compiled
def _solve(problem: Problem, start: Start, fraction: Array, options: Options) -> tuple[Solution[Rows], Array]:
    """Also whether it can be trusted if it took the fast path."""

    def read(local: LocalModel) -> tuple[Rows, Array]:
        rows = leave_out(local, fraction)
        return rows, is_accurate(local, rows, fraction)

    found = solve(problem, read, start, options)
    rows, accurate = found.reading
    return found._replace(reading=rows), accurate & (found.status == Status.OK)


@compiled
def _from_spectrum(
    problem: Problem, spectrum: spectral.Spectrum, strengths: Array, fraction: Array
) -> tuple[Batch, Array]:
    return _as_batch(spectral.evaluate(problem, spectrum, strengths), fraction)


def _as_batch(found: PathSolutions, fraction: Array) -> tuple[Batch, Array]:
    rows, trusted = from_path_solutions(found, fraction)
    return Batch(found.theta, xp.zeros(len(trusted), np.int32), rows), trusted


def _leading(mask: Array, limit: int) -> int:
    """How many entries are true before the first false one, up to ``limit``."""
    return int(np.argmin(np.append(np.asarray(mask)[:limit], False)))


def _distance(a: float, b: float) -> float:
    return abs(math.log(a + 1e-300) - math.log(b + 1e-300))

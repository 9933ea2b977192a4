"""Ways to solve one problem at many strengths, sharing work between them. `sweep_for` picks one."""

import collections
import contextlib
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._batch import serial_lapack
from .._precision import compiled, working_dtype
from .._problem import Problem, Shortcut
from .._risk.leave_out import Rows, from_stops, leave_out, removed_fraction
from .._solve import spectral
from .._solve.homotopy import Homotopy
from .._solve.lean import solve_lean
from .._solve.newton import cold_start
from .._solve.optimum import Start, from_scratch, solve
from .._solve.sparse import support_rungs
from .._status import Status
from ..penalties._base import Sparse

_COARSE_WORK = 2e8
"""From this many operations per Hessian, float32 is tried for it."""
_FIRST_RUNG = 512
_THREADED_LAPACK = 1500
"""From this size, a factorization gains more from threads than the products around it lose."""


class Batch(NamedTuple):
    """Solutions and their held-out predictions, with one leading axis."""

    theta: Any
    status: Any
    rows: Rows


class Sweep(Protocol):
    """A solver that remembers.

    Attributes
    ----------
    batch
        How many strengths one call can take. If more than 1, a further strength costs little.
    can_be_rough
        Whether asking for rough results makes a difference.
    """

    batch: int
    can_be_rough: bool

    def at(self, strengths: np.ndarray, rough: bool = False) -> tuple[Batch, int]:
        """Solve at the first strength and perhaps some that follow. Returns how many entries of the batch count.

        If ``rough``, the results may be only good enough to steer a search.
        """
        ...


def sweep_for(problem: Problem, frequency: bool) -> Sweep:
    """The fastest sweep that applies."""
    sparse = isinstance(problem.form, Sparse)
    if problem.quadratic and not sparse:
        return SpectralSweep(NewtonSweep(problem, frequency, lean=False))
    if problem.quadratic and isinstance(problem.form, Sparse) and not problem.form.has_ridge:
        return HomotopySweep(NewtonSweep(problem, frequency, lean=False))
    return NewtonSweep(problem, frequency, lean=True)


class NewtonSweep:
    """Newton's method, started from the nearest of the recent solutions.

    If ``lean``, it tries the lean solver first, down to the strength at which that gives up.
    """

    batch = 1

    def __init__(self, problem: Problem, frequency: bool, lean: bool) -> None:
        self.problem, self.frequency = problem, frequency
        self._recent: collections.deque[tuple[float, Start]] = collections.deque(maxlen=8)
        self._sparse = isinstance(problem.form, Sparse)
        self._widest = support_rungs(problem)[-1] if self._sparse else len(problem.design)
        self._rung = min(self._widest, _FIRST_RUNG) if self._sparse else self._widest
        self._lean_above = -1.0 if lean else np.inf
        self._coarse = _worth_coarsening(problem, self._rung)
        self.can_be_rough = self._sparse and self._coarse
        self._coarse_design = _to_float32(problem.design) if lean and self._coarse and not self._sparse else None

    def remember(self, strength: float, theta: Any, root: Array | None = None) -> None:
        self._recent.append((strength, Start(theta, root, np.array(False))))

    def at(self, strengths: np.ndarray, rough: bool = False) -> tuple[Batch, int]:
        strength = float(strengths[0])
        nearest = min(self._recent, key=lambda known: _distance(known[0], strength), default=None)
        start = _from_scratch(self.problem) if nearest is None else nearest[1]
        with serial_lapack() if self._rung < _THREADED_LAPACK else contextlib.nullcontext():
            batch, end = self._lean(strength, start, rough and self.can_be_rough) or _general(self.problem, _floats(strength), start, self.frequency)
            if np.asarray(batch.status)[0] == Status.OK:
                self.remember(strength, end.theta, end.root)
        return batch, 1

    def _lean(self, strength: float, start: Start, rough: bool) -> tuple[Batch, Start] | None:
        while strength > self._lean_above:
            problem = self.problem.replace(shortcut=Shortcut(self._rung, self._coarse, np.array(rough), self._coarse_design))
            batch, trusted, end = _lean(problem, _floats(strength), start, self.frequency)
            if np.asarray(trusted)[0]:
                return batch, end
            if self._rung < self._widest and np.count_nonzero(end.theta) > 0.9 * self._rung:
                self._rung = min(2 * self._rung, self._widest)
            else:
                self._lean_above = strength
        return None


class SpectralSweep:
    """For a quadratic loss and penalty. Where it would lose digits it anchors anew, or defers to the general sweep."""

    can_be_rough = False

    def __init__(self, general: NewtonSweep) -> None:
        self._general, size = general, len(general.problem.design)
        self._coarse = _worth_coarsening(general.problem, size)
        self._spectrum: spectral.Spectrum | None = None
        self.batch = int(np.clip(size, 8, 24))  # so that a batch is no larger than a few copies of the design

    def at(self, strengths: np.ndarray, rough: bool = False) -> tuple[Batch, int]:
        problem, padded = self._general.problem, _floats(_padded(strengths, self.batch))
        if self._spectrum is None:
            self._spectrum = _decompose(problem.replace(shortcut=Shortcut(0, self._coarse)), padded[0, ...])
        batch, trusted = _from_spectrum(problem, self._spectrum, padded, self._general.frequency)
        if count := _leading(trusted, len(strengths)):
            return batch, count
        if not self._coarse and _distance(float(self._spectrum.anchor), strengths[0]) < np.log(30):
            return self._general.at(strengths)
        self._spectrum, self._coarse = None, False
        return self.at(strengths)


class HomotopySweep:
    """For the lasso under a quadratic loss. From the first solution that fails its check on, it defers."""

    batch = 32
    can_be_rough = False

    def __init__(self, general: NewtonSweep) -> None:
        self._general = general
        self._origin, self._fraction, *self._terms = (
            np.asarray(array, np.float64) for array in _at_origin(general.problem, general.frequency)
        )
        self._path: Homotopy | None = None
        self._lowest = -np.inf

    def at(self, strengths: np.ndarray, rough: bool = False) -> tuple[Batch, int]:
        if strengths[0] > self._lowest:
            self._path = Homotopy(np.asarray(self._general.problem.design, np.float64), *self._terms)
        self._lowest = strengths[0]
        if self._path is None:
            return self._general.at(strengths)

        stops = self._path.advance(strengths)
        with np.errstate(all="ignore"):
            rows, trusted = from_stops(stops, self._fraction)
        count, theta = _leading(trusted, len(strengths)), _floats(stops.theta + self._origin)
        if count < len(trusted):
            self._path = None
        if not count:
            return self._general.at(strengths)
        self._lowest = strengths[count - 1]
        self._general.remember(self._lowest, theta[count - 1])
        theta, *columns = (_floats(_padded(array[:count], self.batch)) for array in (theta, *rows))
        return Batch(theta, np.zeros(self.batch, np.int32), Rows(*columns)), count


_from_scratch = compiled(from_scratch)


@compiled
def _to_float32(design: Array) -> Array:
    return design.astype(jnp.float32)


@compiled
def _general(problem: Problem, strength: Array, start: Start, frequency: bool) -> tuple[Batch, Start]:
    theta, root, status, rows = solve(problem.replace(strength=strength), lambda at: leave_out(at, frequency), start)
    return jax.tree.map(lambda array: array[None], Batch(theta, status, rows)), Start(theta, root, jnp.array(False))


@compiled
def _lean(problem: Problem, strength: Array, start: Start, frequency: bool) -> tuple[Batch, Array, Start]:
    stops, end = solve_lean(problem.replace(strength=strength), start)
    rows, trusted = from_stops(stops, removed_fraction(problem.weights, frequency))
    return Batch(stops.theta, jnp.zeros(1, jnp.int32), rows), trusted, end


@compiled
def _decompose(problem: Problem, anchor: Array) -> spectral.Spectrum:
    return spectral.decompose(problem.replace(strength=anchor))


@compiled
def _from_spectrum(
    problem: Problem, spectrum: spectral.Spectrum, strengths: Array, frequency: bool
) -> tuple[Batch, Array]:
    stops = spectral.evaluate(problem, spectrum, strengths)
    rows, trusted = from_stops(stops, removed_fraction(problem.weights, frequency))
    return Batch(stops.theta, jnp.zeros(len(strengths), jnp.int32), rows), trusted


@compiled
def _at_origin(problem: Problem, frequency: bool) -> tuple[Array, ...]:
    assert isinstance(problem.form, Sparse)
    origin = cold_start(problem)
    z = problem.predict(origin)
    return origin, removed_fraction(problem.weights, frequency), z, *problem.derivatives(z), problem.form.l1


def _worth_coarsening(problem: Problem, size: int) -> bool:
    return working_dtype() == np.float64 and len(problem.y) * size**2 > _COARSE_WORK


def _floats(value: Any) -> np.ndarray:
    return np.asarray(value, working_dtype())


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    """Lengthened by repeating its last entry, so that one compiled shape serves every batch."""
    return array[np.minimum(np.arange(size), len(array) - 1)]


def _leading(mask: Any, limit: int) -> int:
    """How many entries are true before the first false one, up to ``limit``."""
    return int(np.argmin(np.append(np.asarray(mask)[:limit], False)))


def _distance(a: float, b: float) -> float:
    return abs(np.log(a + 1e-300) - np.log(b + 1e-300))

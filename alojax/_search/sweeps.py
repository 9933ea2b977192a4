"""Ways to solve one problem at many strengths, sharing work between them. `sweep_for` picks one."""

import collections
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import by_precision, compiled, working_dtype
from .._problem import Problem
from .._risk.leave_out import Rows, leave_out, newton_shift, removed_fraction
from .._solve import homotopy, spectral
from .._solve.optimum import Start, from_scratch, solve
from .._status import Status
from ..penalties._base import Sparse


class Batch(NamedTuple):
    """Solutions and their held-out predictions, with one leading axis."""

    theta: Array
    status: Array
    rows: Rows


class Sweep(Protocol):
    """A solver that remembers.

    Attributes
    ----------
    batch
        How many strengths one call can take. If more than 1, a further strength costs little.
    """

    batch: int

    def at(self, strengths: np.ndarray) -> tuple[Batch, int]:
        """Solve at the first strength and perhaps some that follow. Returns how many entries of the batch count."""
        ...


def sweep_for(problem: Problem, frequency: bool) -> Sweep:
    """The fastest sweep that applies."""
    general = NewtonSweep(problem, frequency)
    if not problem.quadratic:
        return general
    if not isinstance(problem.form, Sparse):
        return SpectralSweep(general)
    return general if problem.form.has_ridge else HomotopySweep(general)


class NewtonSweep:
    """The general solver, started from the nearest of the recent solutions."""

    batch = 1

    def __init__(self, problem: Problem, frequency: bool) -> None:
        self.problem, self.frequency = problem, frequency
        self._recent: collections.deque[tuple[float, Start]] = collections.deque(maxlen=8)

    def remember(self, strength: float, theta: Array | np.ndarray, root: Array | None = None) -> None:
        self._recent.append((strength, Start(jnp.asarray(theta), root, np.array(False))))

    def at(self, strengths: np.ndarray) -> tuple[Batch, int]:
        strength = float(strengths[0])
        nearest = min(self._recent, key=lambda known: _distance(known[0], strength), default=None)
        start = _from_scratch(self.problem) if nearest is None else nearest[1]
        batch, theta, root = _newton(self.problem, _floats(strength), start, self.frequency)
        if np.asarray(batch.status)[0] == Status.OK:
            self.remember(strength, theta, root)
        return batch, 1


class SpectralSweep:
    """For a quadratic loss and penalty. Where it would lose digits it anchors anew, or defers to the general sweep."""

    def __init__(self, general: NewtonSweep) -> None:
        self._general = general
        self._spectrum: spectral.Spectrum | None = None
        # A batch's arrays are no larger than a few copies of the design.
        self.batch = int(np.clip(len(general.problem.design), 8, 24))

    def at(self, strengths: np.ndarray) -> tuple[Batch, int]:
        problem, padded = self._general.problem, _padded(strengths, self.batch)
        if self._spectrum is None:
            self._spectrum = _decompose(problem, padded[0, ...])
        batch, trusted = _from_spectrum(problem, self._spectrum, padded, self._general.frequency)
        if count := _leading(trusted, len(strengths)):
            return batch, count
        if _distance(float(self._spectrum.anchor), strengths[0]) < np.log(30):
            return self._general.at(strengths)
        self._spectrum = None
        return self.at(strengths)


class HomotopySweep:
    """For the lasso under a quadratic loss. From the first solution that fails its check on, it defers."""

    batch = 16

    def __init__(self, general: NewtonSweep) -> None:
        self._general = general
        self._track, self._position = _begin(general.problem)
        self._lowest = np.inf
        self._last: tuple[float, Array, int] | None = None
        self._lost = False

    def at(self, strengths: np.ndarray) -> tuple[Batch, int]:
        problem = self._general.problem
        if strengths[0] > self._lowest:
            self._track, self._position = _begin(problem)
            self._lost = False
        self._lowest = strengths[0]
        if not self._lost:
            fixed = (problem, self._track, _padded(strengths, self.batch), self._general.frequency)
            batch, trusted, reached, self._position = _from_homotopy(fixed, self._position)
            count, reached = _leading(trusted, len(strengths)), min(int(reached), len(strengths))
            self._lost = count < reached
            if count:
                self._lowest = strengths[count - 1]
                self._last = (self._lowest, batch.theta, count - 1)
                return batch, count
        if self._last is not None:
            strength, thetas, index = self._last
            self._general.remember(strength, np.asarray(thetas)[index])
            self._last = None
        return self._general.at(strengths)


_from_scratch = compiled(from_scratch)
_begin = compiled(homotopy.begin)


@compiled
def _newton(problem: Problem, strength: Array, start: Start, frequency: bool) -> tuple[Batch, Array, Array | None]:
    theta, root, status, rows = solve(problem.replace(strength=strength), lambda at: leave_out(at, frequency), start)
    return jax.tree.map(lambda array: array[None], Batch(theta, status, rows)), theta, root


@compiled
def _decompose(problem: Problem, anchor: Array) -> spectral.Spectrum:
    return spectral.decompose(problem.replace(strength=anchor))


@compiled
def _from_spectrum(
    problem: Problem, spectrum: spectral.Spectrum, strengths: Array, frequency: bool
) -> tuple[Batch, Array]:
    return _held_out(problem, spectral.evaluate(spectrum, strengths), frequency)


def _follow(
    fixed: tuple[Problem, homotopy.Track, Array, bool], position: homotopy.Position
) -> tuple[Batch, Array, Array, homotopy.Position]:
    problem, track, strengths, frequency = fixed
    stops, position = homotopy.advance(problem, track, position, strengths)
    return *_held_out(problem, stops, frequency), stops.reached, position


_from_homotopy = compiled(_follow, donate="all-except-first")


def _held_out(problem: Problem, stops: homotopy.Stops, frequency: bool) -> tuple[Batch, Array]:
    """A fast path's held-out predictions, and at which strengths they are about as accurate as the general solver's."""
    g, d = jax.vmap(problem.derivatives)(stops.z)
    fraction = removed_fraction(problem.weights, frequency)
    shift = newton_shift(stops.q, g, d, fraction, stops.error[:, None])
    slack = 1 - (fraction * d * stops.q).max(axis=1)
    trusted = (stops.error < by_precision(1e-7, 3e-4) * slack) & (jnp.arange(len(slack)) < stops.reached)
    status = jnp.full(len(slack), Status.OK, jnp.int32)
    return Batch(stops.theta, status, Rows(stops.z, stops.z + shift, d * stops.q)), trusted


def _floats(value: float | np.ndarray) -> np.ndarray:
    return np.asarray(value, working_dtype())


def _padded(strengths: np.ndarray, size: int) -> np.ndarray:
    return _floats(strengths[np.minimum(np.arange(size), len(strengths) - 1)])


def _leading(mask: Array, limit: int) -> int:
    """How many entries are true before the first false one, up to ``limit``."""
    return int(np.argmin(np.append(np.asarray(mask)[:limit], False)))


def _distance(a: float, b: float) -> float:
    return abs(np.log(a + 1e-300) - np.log(b + 1e-300))

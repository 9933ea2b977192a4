"""Ways to solve one problem at many strengths, sharing work between them. `sweep_for` picks one."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._abreast import Abreast, padded, width_of
from .._batch import batches_models, lanes_for
from .._blas import serial_blas
from .._precision import as_floats, compiled
from .._problem import Problem
from .._risk.lane import Lane, alo_in_lane, lane_numbers
from .._risk.leave_out import Rows, from_margin, from_stops, leave_out
from .._risk.local import localize
from .._risk.scoring import Scorer
from .._sets import removed_fraction
from .._shards import is_spread
from .._solve import spectral
from .._solve.approach import approach
from .._solve.homotopy import Homotopy
from .._solve.lean_groups import LeanGroups, has_groups
from .._solve.lean_smooth import solve_lean
from .._solve.lean_sparse import LeanSparse
from .._solve.margin import Margins, has_margin
from .._solve.newton import cold_start
from .._solve.optimum import Start, from_scratch, solve
from .._solve.sparse import support_rungs
from .._solve.stops import Stops, is_worth_coarsening
from .._status import Status
from ..penalties._base import Sparse
from .irregular import lean_irregular

_WARM: Any = np.array(False)
_FULL_LOAD = 4e11
"""Products of about so many terms keep an accelerator busy. Further lanes would then be paid for in full."""


class Batch(NamedTuple):
    """Solutions and their held-out predictions, with one leading axis."""

    theta: Any
    status: Any
    rows: Rows


class Solved(NamedTuple):
    """A batch, how many of its entries count, and the root of a smooth problem's factor at one of their strengths.

    ``errors`` are ALO's estimated ones, if the sweep knows them. Like ``duals`` they have the batch's axis.
    """

    batch: Batch
    size: int
    root: Callable[[float], Any] = lambda strength: None
    errors: Any = None
    duals: Any = None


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


def sweep_for(problem: Problem, frequency: bool, scorer: Scorer | None = None, mesh: Mesh | None = None) -> Sweep:
    """The fastest sweep that applies. This is the one place where fast paths are chosen.

    Without a ``scorer``, strengths will be asked for one at a time.
    """
    sparse = isinstance(problem.form, Sparse)
    if is_spread(problem.design):
        if mesh is not None:
            raise ValueError("The rows of X are spread over devices, so a mesh cannot spread models too. Drop either.")
        return NewtonSweep(problem, frequency)
    if problem.regular and problem.quadratic and not sparse:
        return SpectralSweep(NewtonSweep(problem, frequency))
    if scorer is not None and (mesh is not None or (problem.regular and batches_models())):
        each = _strengths_each(problem, sparse, width_of(mesh))
        if mesh is not None or sparse or each > 1:
            return AbreastSweep(NewtonSweep(problem, frequency), scorer, each, mesh)
    if has_margin(problem):
        # It gives up where few rows are at a kink, as under a strong penalty, which says nothing about a weak one.
        return NewtonSweep(problem, frequency, _lean_kinked(problem, frequency), patience=np.inf)
    if has_groups(problem):
        return NewtonSweep(problem, frequency, _lean_sparse(problem, frequency, LeanGroups))
    if not problem.regular:
        lean = lean_irregular(problem, lambda part, at, start: _general(part, as_floats(at), start, frequency))
        return NewtonSweep(problem, frequency, lean)
    if sparse and batches_models():
        return NewtonSweep(problem, frequency)
    if not sparse:
        return NewtonSweep(problem, frequency, _lean_smooth(problem, frequency))
    newton = NewtonSweep(problem, frequency, _lean_sparse(problem, frequency))
    return HomotopySweep(newton) if has_knots(problem) else newton


def has_knots(problem: Problem) -> bool:
    """Whether the solution is piecewise linear in the strength."""
    return problem.regular and isinstance(problem.form, Sparse) and problem.quadratic and not problem.form.has_ridge


def _strengths_each(problem: Problem, sparse: bool, devices: int) -> int:
    """How many lanes a device takes. A search has no use for more than a few decades at a time."""
    size, rows = problem.design.shape
    side, wanted = (support_rungs(problem)[0], 32) if sparse else (size, 16)
    useful = np.clip(_FULL_LOAD // (rows * side**2), 1, -(-wanted // devices))
    return lanes_for(int(useful), lane_numbers(problem.coordinates, problem.offset.size))


Lean = Callable[[float, Start], tuple[Batch, Start] | None]
"""A solver that is quicker than the general one, but may give up."""


class NewtonSweep:
    """Newton's method from the nearest recent solution: by the lean solver until that has given up too often."""

    batch = 1

    def __init__(self, problem: Problem, frequency: bool, lean: Lean | None = None, patience: float = 2) -> None:
        self.problem, self.frequency, self._lean, self._patience = problem, frequency, lean, patience
        self._recent: collections.deque[tuple[float, Start]] = collections.deque(maxlen=8)
        self._given_up: list[float] = []

    def remember(self, strength: float, start: Start) -> None:
        self._recent.append((strength, start._replace(cold=_WARM)))

    def at(self, strengths: np.ndarray) -> Solved:
        strength = float(strengths[0])
        nearest = min(self._recent, key=lambda known: _distance(known[0], strength), default=None)
        start = _from_scratch(self.problem) if nearest is None else nearest[1]
        found = None
        if self._lean is not None and sum(failed >= strength for failed in self._given_up) < self._patience:
            found = self._lean(strength, start)
            self._given_up += [strength] * (found is None)
        if found is None:
            with serial_blas(min(self.problem.design.shape)):
                found = jax.block_until_ready(_general(self.problem, as_floats(strength), start, self.frequency))
        batch, end = found
        if np.asarray(batch.status)[0] == Status.OK:
            self.remember(strength, end)
        return Solved(
            batch, 1, lambda _: end.root, duals=jax.tree.map(lambda array: np.asarray(array)[None], end.duals)
        )


def _lean_smooth(problem: Problem, frequency: bool) -> Lean:
    coarse = problem.design.astype(np.float32) if is_worth_coarsening(*problem.design.shape) else None
    lean = problem.replace(lean=True, coarse=coarse)

    def attempt(strength: float, start: Start) -> tuple[Batch, Start] | None:
        with serial_blas(len(problem.design)):
            batch, trusted, end = _lean(lean, as_floats(strength), start, frequency)
            return (batch, end) if np.asarray(trusted)[0] else None

    return attempt


def _lean_sparse(problem: Problem, frequency: bool, kind: type[LeanSparse | LeanGroups] = LeanSparse) -> Lean:
    @functools.cache
    def prepared() -> tuple[LeanSparse | LeanGroups, np.ndarray]:
        return kind(problem), np.asarray(_fraction(problem.weights, frequency))

    def attempt(strength: float, start: Start) -> tuple[Batch, Start] | None:
        solver, fraction = prepared()
        with serial_blas(min(problem.design.shape)):
            stops = solver.solve(strength, np.asarray(start.theta))
        if stops is None:
            return None
        batch, count = _from_host(stops, fraction, 1)
        return (batch, start._replace(theta=batch.theta[0])) if count else None

    return attempt


def _lean_kinked(problem: Problem, frequency: bool) -> Lean:
    @functools.cache
    def prepared() -> tuple[Margins, np.ndarray]:
        return Margins(problem), np.asarray(_fraction(problem.weights, frequency))

    def attempt(strength: float, start: Start) -> tuple[Batch, Start] | None:
        with serial_blas(min(problem.design.shape)):
            solver, fraction = prepared()
            if (margin := solver.solve(strength)) is None:
                return None
            theta, rows, duals = from_margin(margin, fraction)
        batch = jax.tree.map(lambda array: array[None], Batch(theta, np.int32(Status.OK), rows))
        return batch, start._replace(theta=theta, duals=duals)

    return attempt


class SpectralSweep:
    """For a quadratic loss and penalty. Where it would lose digits it anchors anew, or defers to the general sweep."""

    def __init__(self, general: NewtonSweep) -> None:
        self._general, shape = general, general.problem.design.shape
        self._coarse = is_worth_coarsening(*shape) and not general.problem.interpolates  # or 1 − leverage gets tiny
        self._spectrum: spectral.Spectrum | None = None
        self.batch = int(np.clip(shape[0], 8, 24))  # so that a batch is no larger than a few copies of the design

    def at(self, strengths: np.ndarray) -> Solved:
        problem, full = self._general.problem, as_floats(padded(strengths, self.batch))
        spectrum = self._spectrum = self._spectrum or _decompose(problem, full[0, ...], self._coarse)
        batch, trusted = _from_spectrum(problem, spectrum, full, self._general.frequency)
        if count := _leading(trusted, len(strengths)):
            return Solved(batch, count, lambda strength: _root_at(spectrum, as_floats(strength)), 0 * full)
        if not self._coarse and _distance(float(spectrum.anchor), strengths[0]) < np.log(30):
            return self._general.at(strengths)
        self._spectrum, self._coarse = None, False
        return self.at(strengths)


class HomotopySweep:
    """For the lasso under a quadratic loss. From the first solution that fails its check on, it defers."""

    batch = 32

    def __init__(self, general: NewtonSweep) -> None:
        self._general = general
        self._origin, self._fraction, *self._terms = (
            np.asarray(array, np.float64) for array in _at_origin(general.problem, general.frequency)
        )
        self._path: Homotopy | None = None
        self._lowest = -np.inf

    def at(self, strengths: np.ndarray) -> Solved:
        design = self._general.problem.design
        restart, self._lowest = strengths[0] > self._lowest, strengths[0]
        if self._path is None and not restart:
            return self._general.at(strengths)

        with serial_blas(min(design.shape)):
            if self._path is None or restart:
                self._path = Homotopy(np.asarray(design, np.float64), *self._terms)
            stops = self._path.advance(strengths)
        batch, count = _from_host(stops._replace(theta=stops.theta + self._origin), self._fraction, self.batch)
        if count < len(stops.theta):
            self._path = None
        if not count:
            return self._general.at(strengths)
        self._lowest = strengths[count - 1]
        self._general.remember(self._lowest, Start(batch.theta[count - 1], None, _WARM))
        return Solved(batch, count)


class AbreastSweep:
    """Many strengths at once, for an accelerator or a mesh. Where the first lane fails, it defers."""

    def __init__(self, general: NewtonSweep, scorer: Scorer, each: int, mesh: Mesh | None) -> None:
        self._general, problem = general, general.problem
        self._lanes = Abreast(_in_lane, (problem, scorer), each, mesh)
        self._scouts = self._lanes.doing(_scout) if problem.regular and isinstance(problem.form, Sparse) else None
        self._known = {np.inf: np.asarray(_from_scratch(problem).theta)}
        self._given_up: list[float] = []
        self.batch = self._lanes.size

    def at(self, strengths: np.ndarray) -> Solved:
        # Weaker strengths are harder, so after two failures it stops trying them.
        if sum(failed >= strengths[0] for failed in self._given_up) >= 2:
            return self._general.at(strengths)
        start = self._known[min(self._known, key=lambda known: _distance(known, strengths[0]))]
        with serial_blas(min(self._general.problem.design.shape)):
            if self._scouts is None:
                found = self._lanes((as_floats(strengths), None), start)
            else:
                scouted = np.asarray(self._scouts(as_floats(strengths), start))
                strengths = strengths[: self._alike(scouted)]
                found = self._lanes((as_floats(strengths), scouted[: len(strengths)]))
            theta, trusted = jax.device_get((found.theta, found.trusted))
        if not (count := _leading(trusted, len(strengths))):
            self._given_up.append(strengths[0])
            return self._general.at(strengths)
        self._known.update(zip(strengths[:count], theta, strict=False))

        def root(strength: float) -> Any:
            return None if found.root is None else found.root[np.argmax(strengths == strength)]

        return Solved(Batch(theta, np.zeros(self.batch, np.int32), found.rows), count, root, found.error, found.duals)

    def _alike(self, thetas: np.ndarray) -> int:
        """How many lanes fit the first one's rung. The rest would cost far more, and a search may never want them."""
        sizes, problem = np.count_nonzero(thetas, axis=1), self._general.problem
        limits = [0.9 * limit for limit in (*support_rungs(problem)[:-1], len(problem.y))]
        return _leading(sizes <= min([limit for limit in limits if limit >= sizes[0]], default=np.inf), len(sizes))


def _scout(shared: tuple[Problem, Scorer], theta: Array, strength: Array) -> Array:
    return approach(shared[0].replace(strength=strength), theta).theta


def _in_lane(shared: tuple[Problem, Scorer], theta: Any, lane: tuple[Array, Array | None]) -> Lane:
    """From a ``theta`` that the lanes share, or from the lane's own, which is near already."""
    (problem, scorer), (strength, own) = shared, lane
    problem = problem.replace(strength=strength)
    if own is not None:
        return alo_in_lane(problem, scorer, Start(own, None, _WARM))
    return alo_in_lane(problem, scorer, approach(problem, theta) if problem.regular else None)


@np.errstate(all="ignore")
def _from_host(stops: Stops, fraction: np.ndarray, size: int) -> tuple[Batch, int]:
    """A batch of the given size from NumPy stops, and how many of the first are accurate."""
    rows, trusted = from_stops(stops, fraction)
    theta, *columns = (as_floats(padded(array, size)) for array in (stops.theta, *rows))
    return Batch(theta, np.zeros(size, np.int32), Rows(*columns)), _leading(trusted, size)


_from_scratch = compiled(from_scratch)
_fraction = compiled(removed_fraction)
_root_at = compiled(spectral.root_at)


@compiled
def _general(problem: Problem, strength: Array, start: Start, frequency: bool) -> tuple[Batch, Start]:
    fraction = removed_fraction(problem.weights, frequency)
    problem = problem.replace(strength=strength)
    found = solve(problem, lambda optimum: leave_out(optimum, localize(optimum), fraction), start)
    return jax.tree.map(lambda array: array[None], Batch(found.theta, found.status, found.reading)), found.as_start()


@compiled
def _lean(problem: Problem, strength: Array, start: Start, frequency: bool) -> tuple[Batch, Array, Start]:
    stops, end = solve_lean(problem.replace(strength=strength), start)
    rows, trusted = from_stops(stops, removed_fraction(problem.weights, frequency))
    return Batch(stops.theta, jnp.zeros(1, jnp.int32), rows), trusted, end


@compiled
def _decompose(problem: Problem, anchor: Array, coarse: bool) -> spectral.Spectrum:
    return spectral.decompose(problem.replace(strength=anchor, lean=coarse), coarse)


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


def _leading(mask: Any, limit: int) -> int:
    """How many entries are true before the first false one, up to ``limit``."""
    return int(np.argmin(np.append(np.asarray(mask)[:limit], False)))


def _distance(a: float, b: float) -> float:
    return abs(np.log(a + 1e-300) - np.log(b + 1e-300))

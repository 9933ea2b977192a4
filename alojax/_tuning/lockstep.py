"""Problems tuned side by side: which can be, in what chunks, and from the search to their results."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array
from .._backend.compilation import compiled
from .._backend.memory import batch_size
from .._backend.precision import as_floats
from .._backend.sharding import is_sharded
from .._data.status import Status
from .._linalg.design import DenseDesign
from .._model.metric import ranks, runs_on_host
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._solvers import spectral
from .._solvers.options import is_matrix_free
from .._solvers.problem import Problem
from ..penalties._forms import Nonsmooth
from .chunk import Chunk
from .confirmation import confirm
from .gathering import Gathering
from .landmarks import rough_landmarks
from .least_squares import LeastSquares
from .newton_chunk import NewtonChunk
from .problems import Own, Problems, Shared, take
from .search import Search

_SMALL_HESSIAN = 2e7
"""In operations. Beyond this the host's time goes to arithmetic, of which a search alone needs less."""
_ANCHORS = (1.0, 1e-6)
"""Of spectra, as shares of a search's first strength. The second serves what is too far from the first."""
_DECADES_APART = 4
"""Of the spectra from which choices are solved again, if they are too far from the search's to be accurate."""
_TARGETS, _NEWTONS = 512, 128
"""The most problems in a chunk on the host: of least squares, and of any other smooth loss."""


class Settings(NamedTuple):
    """Of a call to `tune_each`. ``strengths`` descend, if they were given."""

    strengths: np.ndarray | None
    tolerance: float | None
    detail: Detail
    mesh: Mesh | None


class Lockstep:
    """Tunes problems of which ``problem`` is the first, if this `applies`."""

    def __init__(self, shared: Shared, problem: Problem, settings: Settings) -> None:
        self._shared, self._problem = shared, problem
        self._strengths, tolerance, self._detail, self._mesh = settings
        self._tolerance = None if is_exact(problem) else tolerance
        self._sparse = isinstance(problem.form, Nonsmooth)
        self._by_spectrum = shared.prepared is not None and problem.regular and is_exact(problem)

    @property
    def applies(self) -> bool:
        """It takes a smooth loss of independent rows, and a metric that can be compiled and does not rank them."""
        shared, problem, design = self._shared, self._problem, self._problem.design
        if problem.loss.kinked or problem.loss.couples_rows or shared.model.standardize:
            return False
        if ranks(shared.metric) or runs_on_host(shared.metric):
            return False
        if not isinstance(design, DenseDesign) or is_sharded(design.values) or is_matrix_free(problem, shared.options):
            return False
        if self._by_spectrum:
            return True
        is_small = design.rows * design.size**2 <= _SMALL_HESSIAN
        return is_small and shared.data.y.ndim == 1 and not self._sparse and problem.form.quadratic

    def run(self, problems: Problems, gathering: Gathering) -> Iterator[np.ndarray]:
        """After each chunk, the numbers of its problems that are done. A hard one is left for `tune` to take up."""
        pending = np.arange(problems.count)
        for anchor in np.multiply(_ANCHORS, float(_first_strength(self._problem))) if self._by_spectrum else [None]:
            if not (count := len(pending)):
                return
            chunk_of, size = self._chunks(anchor, count)
            for numbers in np.split(pending, range(size, count, size)):
                search = Search(chunk := chunk_of(problems.one(numbers)))
                if self._strengths is None:
                    search.run()
                else:
                    search.try_all(self._strengths)
                ended, strengths = search.unhindered(), search.trials.best.strength
                trials = search.trials.take(np.arange(len(numbers)))
                done = self._conclude(search, chunk, numbers, np.flatnonzero(ended), gathering)
                for nearer, some in _by_anchor(strengths, ended & ~done) if self._by_spectrum else ():
                    again = Search(chunk := self._chunks(nearer, count)[0](problems.one(numbers[some])))
                    again.trials, again.given = trials.take(some), search.given
                    done[some] = self._conclude(again, chunk, numbers[some], np.arange(len(some)), gathering)
                yield numbers[done]
                pending = np.setdiff1d(pending, numbers[done], assume_unique=True)

    def _chunks(self, anchor: float | None, count: int) -> tuple[Callable[[Own], Chunk], int]:
        """What makes a chunk, with a spectrum at the strength ``anchor`` if any, and the most problems in one."""
        shared = self._shared.replace(spectrum=None if anchor is None else _decompose(self._problem, as_floats(anchor)))
        rows, size = self._problem.design.rows, self._problem.design.size
        columns = max(shared.data.X.shape[1], size)
        by_design = 0 if shared.prepared else 4 * rows * columns
        numbers = 6 * rows + 4 * columns
        if self._by_spectrum:
            return lambda part: LeastSquares(shared, part), batch_size(count, numbers, _TARGETS)
        numbers = 5 * numbers + 6 * size**2 + by_design
        return lambda part: NewtonChunk(shared, part), batch_size(count, numbers, _NEWTONS)

    def _conclude(
        self, search: Search, chunk: Chunk, numbers: np.ndarray, index: np.ndarray, gathering: Gathering
    ) -> np.ndarray:
        """Check and gather the choices of the problems in ``index``. Returns which of all are done."""
        choice, done = confirm(search, self._tolerance, index), np.zeros(len(numbers), bool)
        if not (index := np.flatnonzero(search.unhindered() & (choice.cost < np.inf))).size:
            return done
        solved = take(chunk.kept, index)
        risks = chunk.risks(index, solved, self._detail, checked=self._tolerance is not None)
        done[index] = risks.status == Status.OK
        history, limits = search.trials.take(index).history(chunk.sign), search.limits(index, choice.strength[index])
        gathering.add(numbers[index], solved.strength, risks, history, limits)
        return done


def _by_anchor(strengths: np.ndarray, wanted: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Some strengths, each with the places of the ``wanted`` problems whose choices are near it."""
    places = np.flatnonzero(wanted & (strengths > 0))
    bands = np.round(np.log10(strengths[places]) / _DECADES_APART)
    return [(10 ** (_DECADES_APART * band), places[bands == band]) for band in np.unique(bands)]


@compiled
def _first_strength(problem: Problem) -> Array:
    return rough_landmarks(problem)[0]


@compiled
def _decompose(problem: Problem, anchor: Array) -> spectral.Spectrum:
    return spectral.decompose(problem.replace(strength=anchor), float32=False)

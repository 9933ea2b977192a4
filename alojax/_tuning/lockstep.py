"""Problems tuned side by side: which can be, in what chunks, and from the search to their results."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._backend.choice import accelerator
from .._backend.memory import batch_size, device_batch_size
from .._backend.precision import as_floats
from .._model.metric import orientation
from .._risk.batch_alo import Scoring, is_worth_a_pool
from .._risk.check import is_exact
from .._risk.covariance import Detail
from .._solvers.batch import members_at_once
from .._solvers.prepared import Prepared, prepare
from ..penalties._forms import Sparse
from .chunk import Chunk
from .confirmation import confirm
from .gathering import Gathering
from .landmarks import smooth_landmarks
from .least_squares import Basis, LeastSquares
from .newton_chunk import NewtonChunk
from .problems import Problems, Shared, take
from .search import Search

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


class Lockstep:
    """Tunes problems side by side, if this `applies`."""

    def __init__(self, problems: Problems, shared: Shared, settings: Settings) -> None:
        self._problems, self._shared, (self._strengths, tolerance, self._detail) = problems, shared, settings
        self._prepared = _pattern(problems, shared)
        problem = self._prepared.problem
        self._scoring = Scoring(shared.metric, problem.loss, shared.frequency)
        self._tolerance = None if is_exact(problem) else tolerance
        self._by_spectrum = shared.prepared is not None and is_exact(problem)

    @property
    def applies(self) -> bool:
        """It takes a smooth loss of independent rows, and a metric that can be compiled and does not rank them."""
        shared, problem, space = self._shared, self._prepared.problem, self._prepared.space
        if shared.model.standardize or not (space is None or space.accurate):
            return False
        if self._problems.own.X is not None:
            is_wide = problem.design.size > 2 * problem.design.rows
            if shared.model.kernel is not None or isinstance(problem.form, Sparse) or is_wide:
                return False
        return is_worth_a_pool(problem, shared.metric, shared.options, at_any_size=self._by_spectrum)

    def run(self, gathering: Gathering) -> Iterator[np.ndarray]:
        """After each chunk, the numbers of its problems that are done. A hard one is left for `tune` to take up."""
        pending, problem = np.arange(self._problems.count), self._prepared.problem
        first = smooth_landmarks(problem)[0] if self._by_spectrum else None
        for anchor in [None] if first is None else np.multiply(_ANCHORS, first):
            if not (count := len(pending)):
                return
            chunk_of, size = self._chunks(anchor, count)
            for numbers in np.split(pending, range(size, count, size)):
                yield (finished := numbers[self._tune(chunk_of(numbers), numbers, gathering)])
                pending = np.setdiff1d(pending, finished, assume_unique=True)

    def _tune(self, chunk: Chunk, numbers: np.ndarray, gathering: Gathering) -> np.ndarray:
        """Search, check and gather the problems of a chunk. Returns which are done."""
        search = Search(chunk)
        if self._strengths is None:
            search.run()
        else:
            search.try_all(self._strengths)
        ended, strengths = search.unhindered(), search.trials.best.strength
        trials = search.trials.take(np.arange(len(numbers)))
        done = self._conclude(search, chunk, numbers, np.flatnonzero(ended), gathering)
        for nearer, some in _by_anchor(strengths, ended & ~done) if self._by_spectrum else ():
            again = Search(chunk := self._chunks(nearer, self._problems.count)[0](numbers[some]))
            again.trials, again.given = trials.take(some), search.given
            done[some] = self._conclude(again, chunk, numbers[some], np.arange(len(some)), gathering)
        return done

    def _chunks(self, anchor: float | None, count: int) -> tuple[Callable[[np.ndarray], Chunk], int]:
        """What makes a chunk of some problems, with a spectrum at the ``anchor`` if any, and its greatest size."""
        prepared, scoring, problems, problem = self._prepared, self._scoring, self._problems, self._prepared.problem
        if anchor is None:
            size = members_at_once(
                count, problem, factored=True, on_cpu=_NEWTONS, own_designs=problems.own.X is not None
            )
            return lambda some: NewtonChunk(prepared, scoring, problems.batch(some, size), len(some), size), size
        basis, numbers = Basis.of(problem, scoring, anchor), 8 * problem.design.rows + 4 * prepared.given.design.size
        size = batch_size(count, numbers, _TARGETS) if accelerator() is None else device_batch_size(count, numbers)
        return lambda some: LeastSquares(prepared, scoring, basis, problems.batch(some, size), len(some), size), size

    def _conclude(
        self, search: Search, chunk: Chunk, numbers: np.ndarray, index: np.ndarray, gathering: Gathering
    ) -> np.ndarray:
        """Check and gather the choices of the problems in ``index``. Returns which of all are done."""
        choice, done = confirm(search, self._tolerance, index), np.zeros(len(numbers), bool)
        if not (sound := search.unhindered() & (choice.cost < np.inf)).any():
            return done
        kept, risks, block = chunk.results(self._detail)
        index = kept[slots := np.flatnonzero(sound[kept])]
        history = search.trials.take(index).history(orientation(self._scoring.metric))
        limits = search.limits(index, strengths := choice.strength[index])
        gathering.add(numbers[index], strengths, take(risks, slots), (block, slots), history, limits)
        done[index] = True
        return done


def _pattern(problems: Problems, shared: Shared) -> Prepared:
    """A problem whose design and penalty serve all, or whose shapes do if each has its own X."""
    if shared.prepared is not None:
        return shared.prepared
    weights = shared.data.weights if problems.own.weights is None else as_floats(problems.own.weights.mean(axis=0))
    prepared = prepare(shared.model, shared.data._replace(weights=weights), shared.options)
    return prepared if problems.own.X is None else prepared._replace(space=None)


def _by_anchor(strengths: np.ndarray, wanted: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Some strengths, each with the places of the ``wanted`` problems whose choices are near it."""
    places = np.flatnonzero(wanted & (strengths > 0))
    bands = np.round(np.log10(strengths[places]) / _DECADES_APART)
    return [(10 ** (_DECADES_APART * band), places[bands == band]) for band in np.unique(bands)]

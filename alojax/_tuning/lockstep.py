"""Problems tuned side by side: which can be, in what chunks, and from the search to their results."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend.arrays import Array
from .._backend.choice import accelerator
from .._backend.memory import batch_size, device_batch_size
from .._backend.precision import as_floats
from .._cv.plan import Plan
from .._model.metric import orientation
from .._risk.batch_alo import Scoring, is_worth_a_pool
from .._risk.check import is_exact
from .._solvers.batch import members_at_once
from .._solvers.prepared import Prepared, prepare
from .._solvers.spectral import Spectrum
from ..penalties._forms import Sparse
from .block_residuals import BlockResiduals, Layout
from .chunk import Chunk
from .confirmation import confirm
from .gathering import Outcomes
from .landmarks import smooth_landmarks
from .least_squares import Basis, LeastSquares, spectrum_at
from .least_squares_by_sets import LeastSquaresBySets
from .newton_chunk import NewtonChunk
from .one_se import Rule, has_arbitrary_level, within_one_se
from .problems import Problems, Shared, take
from .search import Search

_ANCHORS = (1.0, 1e-6)
"""Of spectra, as shares of a search's first strength. The second serves what is too far from the first."""
_DECADES_APART = 4
"""Of the spectra from which choices are solved again, if they are too far from the search's to be accurate."""
_TARGETS, _NEWTONS = 512, 128
"""The most problems in a chunk on the host: of least squares, and of any other smooth loss."""
Receiver: TypeAlias = Callable[[np.ndarray, Outcomes], None]
"""It takes the numbers of some problems, and their outcomes."""


class Settings(NamedTuple):
    """Of a call to `tune_each`. ``strengths`` descend, if they were given."""

    strengths: np.ndarray | None
    tolerance: float | None
    rule: Rule
    plan: Plan


class Lockstep:
    """Tunes problems side by side, if this `applies`. ``spectra`` may give a quicker way to `spectrum_at` an anchor."""

    def __init__(
        self,
        problems: Problems,
        shared: Shared,
        settings: Settings,
        spectra: Callable[[float], tuple[Spectrum, Array]] | None = None,
    ) -> None:
        self._problems, self._shared = problems, shared
        self._strengths, tolerance, self._rule, self._plan = settings
        self._prepared = _pattern(problems, shared)
        problem = self._prepared.problem
        self._scoring = Scoring(shared.metric, problem.loss, shared.frequency)
        self._tolerance = None if is_exact(problem) else tolerance
        self._by_spectrum = shared.prepared is not None and is_exact(problem)
        self._spectra = spectra or functools.partial(spectrum_at, problem)

    @property
    def applies(self) -> bool:
        """It takes a smooth loss of independent rows, and a metric that can be compiled and does not rank them."""
        shared, problem, space = self._shared, self._prepared.problem, self._prepared.space
        if shared.model.standardize or not (space is None or space.accurate):
            return False
        plan, by_se = self._plan, self._rule == "1se"
        if not plan.sets.single and (not self._by_spectrum or plan.sets.rescale):
            return False
        # The standard error of folds needs their Hessians, and the rule needs one of the rows' deviances.
        if (plan.folds and (plan.detail or by_se)) or (by_se and not _has_plain_error(self._scoring)):
            return False
        if self._problems.own.X is not None:
            is_wide = problem.design.size > 2 * problem.design.rows
            if shared.model.kernel is not None or isinstance(problem.form, Sparse) or is_wide:
                return False
        return is_worth_a_pool(problem, shared.metric, shared.options, at_any_size=self._by_spectrum)

    def run(self, add: Receiver, pending: np.ndarray) -> Iterator[np.ndarray]:
        """Give ``add`` the outcomes of the ``pending`` problems, and yield after each chunk those that are done.

        A hard one is left for `tune` to take up.
        """
        for anchor in self._anchors():
            if not len(pending):
                return
            for numbers, chunk in self._in_chunks(anchor, pending):
                yield (finished := numbers[self._tune(chunk, numbers, add)])
                pending = np.setdiff1d(pending, finished, assume_unique=True)

    def least_costs(self, numbers: np.ndarray) -> np.ndarray:
        """Those that the searches of some problems find, unchecked."""
        chunks = self._in_chunks(self._anchors()[0], numbers)
        return np.concatenate([self._searched(chunk).trials.best.cost for _, chunk in chunks])

    def _anchors(self) -> list[float | None]:
        return list(np.multiply(_ANCHORS, smooth_landmarks(self._prepared.problem)[0])) if self._by_spectrum else [None]

    def _in_chunks(self, anchor: float | None, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Chunk]]:
        chunk_of, size = self._chunks(anchor, len(numbers))
        return ((some, chunk_of(some)) for some in np.split(numbers, range(size, len(numbers), size)))

    def _searched(self, chunk: Chunk) -> Search:
        search = Search(chunk)
        if self._strengths is None:
            search.run()
        else:
            search.try_all(self._strengths)
        return search

    def _tune(self, chunk: Chunk, numbers: np.ndarray, add: Receiver) -> np.ndarray:
        """Search, check and gather the problems of a chunk. Returns which are done."""
        search = self._searched(chunk)
        ended, strengths = search.unhindered(), search.trials.best.strength
        trials = search.trials.take(np.arange(len(numbers)))
        done = self._conclude(search, chunk, numbers, np.flatnonzero(ended), add)
        for nearer, some in _by_anchor(strengths, ended & ~done) if self._by_spectrum else ():
            again = Search(chunk := self._chunks(nearer, self._problems.count)[0](numbers[some]))
            again.trials, again.given = trials.take(some), search.given
            done[some] = self._conclude(again, chunk, numbers[some], np.arange(len(some)), add)
        return done

    def _chunks(self, anchor: float | None, count: int) -> tuple[Callable[[np.ndarray], Chunk], int]:
        """What makes a chunk of some problems, with a spectrum at the ``anchor`` if any, and its greatest size."""
        prepared, scoring, problems, problem = self._prepared, self._scoring, self._problems, self._prepared.problem
        if anchor is None:
            size = members_at_once(
                count, problem, factored=True, on_cpu=_NEWTONS, own_designs=problems.own.X is not None
            )
            return lambda some: NewtonChunk(prepared, scoring, problems.batch(some, size), len(some), size), size
        basis, plan = Basis.of(problem, scoring, *self._spectra(anchor)), self._plan
        numbers = 8 * problem.design.rows + 4 * prepared.given.design.size
        size = batch_size(count, numbers, _TARGETS) if accelerator() is None else device_batch_size(count, numbers)
        kind: Callable[..., Chunk] = LeastSquares
        if not plan.sets.single:
            blocks = BlockResiduals(basis, Layout.of(plan.sets, np.asarray(problem.weights)))
            kind = functools.partial(LeastSquaresBySets, plan=plan, blocks=blocks)
        return lambda some: kind(prepared, scoring, basis, problems.batch(some, size), len(some), size), size

    def _conclude(
        self, search: Search, chunk: Chunk, numbers: np.ndarray, index: np.ndarray, add: Receiver
    ) -> np.ndarray:
        """Check and gather the choices of the problems in ``index``. Returns which of all are done."""
        choice, done = confirm(search, self._tolerance, index), np.zeros(len(numbers), bool)
        if not (sound := search.unhindered() & (choice.cost < np.inf)).any():
            return done
        if self._rule == "1se":
            kept, errors = chunk.standard_errors()
            sound[kept] &= np.isfinite(errors)
            within_one_se(choice, kept[sound[kept]], errors[sound[kept]])
        kept, risks, block = chunk.results(self._plan.detail)
        index = kept[slots := np.flatnonzero(sound[kept])]
        history = search.trials.take(index).history(orientation(self._scoring.metric))
        limits = search.limits(index, strengths := choice.strength[index])
        add(numbers[index], Outcomes(strengths, take(risks, slots), block, slots, history, limits))
        done[index] = True
        return done


def _has_plain_error(scoring: Scoring) -> bool:
    """Whether the one-standard-error rule takes that of the risk itself."""
    return not scoring.pooled and not has_arbitrary_level(scoring.metric, scoring.loss)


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

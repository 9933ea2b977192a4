"""Problems tuned side by side: which can be, in what chunks, and from the search to their results."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend.arrays import Array
from .._backend.choice import accelerator
from .._backend.compilation import placed
from .._backend.memory import batch_size, device_batch_size
from .._backend.precision import as_floats
from .._cv.plan import Plan
from .._model.metric import orientation
from .._risk.batch_alo import Scoring, is_worth_a_pool
from .._risk.check import is_exact
from .._solvers.batch import members_at_once
from .._solvers.prepared import Prepared, prepare
from .._solvers.spectral import Spectrum
from ..penalties._forms import Form, Sparse
from .block_residuals import Layout
from .chunk import Chunk
from .confirmation import confirm
from .gathering import Outcomes
from .landmarks import smooth_landmarks
from .least_squares import LeastSquares
from .newton_chunk import NewtonChunk
from .one_se import Rule, has_arbitrary_level, within_one_se
from .problems import Problems, Shared, take
from .search import Search
from .smoother import CommonRows, Smoother, spectrum_at

_ANCHORS = (1.0, 1e-6)
"""Of spectra, as shares of a search's first strength. The second serves what is too far from the first."""
_DECADES_APART = 4
"""Of the spectra from which choices are solved again, if they are too far from the search's to be accurate."""
_TARGETS, _NEWTONS, _TARGETS_ON_DEVICE = 512, 128, 2048
"""The most problems in a chunk: on the host of least squares and of any other model, and on an accelerator."""
Receiver: TypeAlias = Callable[[np.ndarray, Outcomes], None]
"""It takes the numbers of some problems, and their outcomes."""


class Settings(NamedTuple):
    """Of a call to `tune_each`. ``strengths`` descend, if they were given."""

    strengths: np.ndarray | None
    tolerance: float | None
    rule: Rule
    plan: Plan


class Lockstep:
    """Tunes problems side by side, if this `applies`.

    Attributes
    ----------
    by_spectrum
        Whether the problems are of least squares, and share one spectrum.
    """

    def __init__(self, problems: Problems, shared: Shared, settings: Settings) -> None:
        self._problems, self._shared = problems, shared
        self._strengths, tolerance, self._rule, self._plan = settings
        self._prepared = _pattern(problems, shared)
        problem = self._prepared.problem
        self.scoring = Scoring(shared.metric, problem.loss, self._plan.frequency and self._plan.sets.single)
        self._tolerance = None if is_exact(problem) else tolerance
        self.by_spectrum = shared.prepared is not None and is_exact(problem)
        self._spectra = functools.partial(spectrum_at, problem)

    def with_form(self, form: Form, spectra: Callable[[float], tuple[Spectrum, Array]]) -> "Lockstep":
        """The same problems under another penalty, with a quicker way to `spectrum_at` an anchor."""
        other = copy.copy(self)
        other._prepared = self._prepared._replace(given=self._prepared.given.replace(form=form))
        other._spectra, other.common_rows, other._size = functools.partial(spectra), self.common_rows, self._size
        return other

    @functools.cached_property
    def common_rows(self) -> CommonRows:
        problem = self._prepared.problem
        fraction, layout = (
            self.scoring.of(problem.y, problem.weights).fraction,
            Layout.of(self._plan.sets, np.asarray(problem.weights)),
        )
        return placed(CommonRows(problem.weights, fraction, problem.offset, problem.intercept, layout))

    @property
    def applies(self) -> bool:
        """It takes a smooth loss of independent rows, and a metric that can be compiled and does not rank them."""
        shared, problem, space = self._shared, self._prepared.problem, self._prepared.space
        if shared.model.standardize or not (space is None or space.accurate):
            return False
        plan, by_se = self._plan, self._rule == "1se"
        if not plan.sets.single and (not self.by_spectrum or plan.sets.rescale):
            return False
        # The standard error of folds needs their Hessians, and the rule needs one of the rows' deviances.
        if (plan.folds and (plan.detail or by_se)) or (by_se and not _has_plain_error(self.scoring)):
            return False
        if self._problems.own.X is not None:
            is_wide = problem.design.size > 2 * problem.design.rows
            if shared.model.kernel is not None or isinstance(problem.form, Sparse) or is_wide:
                return False
        return is_worth_a_pool(problem, shared.metric, shared.options, at_any_size=self.by_spectrum)

    def run(self, add: Receiver, pending: np.ndarray) -> Iterator[np.ndarray]:
        """Give ``add`` the outcomes of the ``pending`` problems, and yield after each chunk those that are done.

        A hard one is left for `tune` to take up.
        """
        for anchor in self._anchors() if len(pending) else ():
            if not len(pending):
                return
            for numbers, chunk in self._in_chunks(anchor, pending):
                yield (finished := numbers[self._tune(chunk, numbers, add)])
                pending = np.setdiff1d(pending, finished, assume_unique=True)

    def scores(self, numbers: np.ndarray, strengths: np.ndarray, anchor: float) -> np.ndarray:
        """For least squares: those of `Chunk.scores_at`, for a row of strengths for each problem."""
        found = []
        for some, chunk in self._in_chunks(anchor, numbers):
            own = strengths[np.searchsorted(numbers, some)]
            scores = chunk.scores_at(np.repeat(np.arange(len(some)), own.shape[1]), as_floats(own.ravel()))
            found.append(scores.reshape(*own.shape, -1))
        return np.concatenate(found)

    def solve(self, add: Receiver, numbers: np.ndarray, strengths: np.ndarray, anchor: float) -> np.ndarray:
        """`run` with no search, at one strength for each problem. Returns those that are done."""
        done = []
        for some, chunk in self._in_chunks(anchor, numbers):
            index, own = np.arange(len(some)), strengths[np.searchsorted(numbers, some)]
            sound = np.flatnonzero(np.isfinite(chunk.check(index, own, None, np.full(len(some), np.inf)).cost))
            if sound.size:
                chunk.keep(index)
                _, risks, by_row = chunk.results()
                history, limits = np.zeros((4, len(sound), 0)), np.zeros(len(sound), int)
                add(some[sound], Outcomes(own[sound], take(risks, sound), by_row, sound, history, limits))
            done.append(some[sound])
        return np.concatenate(done)

    def _anchors(self) -> list[float | None]:
        return list(np.multiply(_ANCHORS, smooth_landmarks(self._prepared.problem)[0])) if self.by_spectrum else [None]

    def _in_chunks(self, anchor: float | None, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Chunk]]:
        chunk_of, size = self._chunk_maker(anchor), self._size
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
        for nearer, some in _by_anchor(strengths, ended & ~done) if self.by_spectrum else ():
            again = Search(chunk := self._chunk_maker(nearer)(numbers[some]))
            again.trials, again.given = trials.take(some), search.given
            done[some] = self._conclude(again, chunk, numbers[some], np.arange(len(some)), add)
        return done

    def _chunk_maker(self, anchor: float | None) -> Callable[[np.ndarray], Chunk]:
        """What makes a chunk of some problems, with a spectrum at the ``anchor`` if any."""
        problems, size, shared = self._problems, self._size, (self._prepared, self.scoring, self._plan)
        if anchor is None:
            return lambda some: NewtonChunk(*shared, problems.batch(some, size), len(some), size)
        smoother = Smoother(self.common_rows, *self._spectra(anchor))
        return lambda some: LeastSquares(*shared, smoother, problems, some, size)

    @functools.cached_property
    def _size(self) -> int:
        """The most problems in a chunk."""
        problems, problem = self._problems, self._prepared.problem
        if not self.by_spectrum:
            own_designs = problems.own.X is not None
            return members_at_once(problems.count, problem, factored=True, on_cpu=_NEWTONS, own_designs=own_designs)
        numbers = 8 * problem.design.rows + 4 * self._prepared.given.design.size
        if accelerator() is None:
            return batch_size(problems.count, numbers, _TARGETS)
        return device_batch_size(problems.count, numbers, _TARGETS_ON_DEVICE)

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
        kept, risks, by_row = chunk.results()
        index = kept[slots := np.flatnonzero(sound[kept])]
        history = search.trials.take(index).history(orientation(self.scoring.metric))
        limits = search.limits(index, strengths := choice.strength[index])
        add(numbers[index], Outcomes(strengths, take(risks, slots), by_row, slots, history, limits))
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

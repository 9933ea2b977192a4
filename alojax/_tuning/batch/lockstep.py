"""Problems tuned side by side: which can be, in what chunks, and from the search to their results."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from ..._backend.arrays import Array
from ..._backend.choice import accelerator
from ..._backend.compilation import placed
from ..._backend.memory import batch_size, device_batch_size
from ..._backend.precision import as_floats
from ..._backend.sharding import is_sharded
from ..._cv.plan import Plan
from ..._data.status import Status
from ..._data.stored import replaced
from ..._model.metric import orientation, runs_on_host
from ..._model.model import Model, with_strength
from ..._risk.batch_alo import Scoring, is_worth_a_pool
from ..._risk.covariance import Detail
from ..._risk.leave_out import is_exact
from ..._risk.refits.rescaling import Leak
from ..._risk.results.risk import Risk
from ..._solvers.batched.batch import members_at_once
from ..._solvers.batched.own_scales import can_be_rescaled
from ..._solvers.prepared import Prepared, prepare
from ..._solvers.problem import Problem
from ..._solvers.smooth.spectral import Spectrum
from ...penalties._forms import L1, Form
from ..strength.confirmation import confirm
from ..strength.landmarks import smooth_landmarks
from ..strength.one_se import Rule, error_of_deviance, has_arbitrary_level, required_error, within_one_se
from ..strength.search import Search
from .block_residuals import SetLayout
from .chunk import Chunk
from .gathering import Outcomes
from .held_rows import ByRow
from .least_squares import LeastSquares
from .newton_chunk import NewtonChunk, Variants
from .problems import CommonData, Problems, take
from .refit_chunk import RefitChunk
from .scaled_sets import ScaledSets, set_spectra
from .smoother import CommonRows, Smoother, spectrum_at

_ANCHORS = (1.0, 1e-6)
"""Of spectra, as shares of a search's first strength. The second serves what is too far from the first."""
_DECADES_APART = 4
"""Of the spectra from which choices are solved again, if they are too far from the search's to be accurate."""
_TARGETS, _NEWTONS, _TARGETS_ON_DEVICE = 512, 128, 2048
"""The most problems in a chunk: on the host of least squares and of any other model, and on an accelerator."""
_MOST_GROUPS = 24
"""So many groups are refitted side by side at every strength. With more, ALO for each problem is quicker."""
Receiver: TypeAlias = Callable[[np.ndarray, Outcomes], None]
"""It takes the numbers of some problems, and their outcomes."""
Spectra: TypeAlias = Callable[[float], tuple[Spectrum, Array]]
"""From an anchor to what `spectrum_at` gives."""


class Settings(NamedTuple):
    """Of a call to `tune_each`. ``strengths`` descend, if they were given."""

    strengths: np.ndarray | None
    tolerance: float | None
    rule: Rule
    plan: Plan


class Lockstep:
    """Tunes problems side by side, if this `applies`.

    With ``own_folds`` each may have its own folds, and with ``own_penalties`` they may be given `with_variants`.

    Attributes
    ----------
    by_spectrum
        Whether the problems are of least squares, and share one spectrum, or one for each set.
    tolerance
        That to which refits check ALO, or None if they do not.
    """

    def __init__(
        self,
        problems: Problems,
        shared: CommonData,
        settings: Settings,
        own_folds: bool = False,
        own_penalties: bool = False,
    ) -> None:
        self._problems, self._shared = problems, shared
        self._strengths, self._tolerance, self._rule, self._plan = settings
        self._prepared = _pattern(problems, shared)
        if own_penalties:  # A row space depends on the penalty.
            self._prepared = self._prepared._replace(space=None)
        self._own_penalties = own_penalties
        self._model_of: Callable[[int], Model] = lambda _: problems.model
        self._variants_of: Callable[[np.ndarray], Variants | None] = lambda _: None
        problem = self._prepared.problem
        self.scoring = Scoring(shared.metric, problem.loss, self._plan.frequency and self._plan.sets.single)
        self.by_spectrum = shared.prepared is not None and is_exact(problem) and not (own_folds or own_penalties)
        if self._has_own_refits:
            self.by_spectrum &= self._are_sets_few and not is_sharded(shared.data.X)
        self._spectra: Spectra = functools.partial(spectrum_at, problem)

    def with_model(self, model: Model, form: Form, spectra: Spectra | None) -> "Lockstep":
        """The same problems under another penalty, with its form and perhaps a quicker way to its spectra."""
        other = copy.copy(self)
        other._model_of = lambda _: model
        other._shared = self._shared.replace(model=replaced(self._shared.model, penalty=model.penalty))
        other._prepared = self._prepared._replace(given=self._prepared.given.replace(form=form))
        other._spectra = spectra or functools.partial(spectrum_at, other._prepared.problem)
        other.common_rows, other._size = self.common_rows, self._size
        return other

    def with_variants(
        self, numbers: np.ndarray, variants: Variants, model_of: Callable[[int], Model], settings: Settings
    ) -> "Lockstep":
        """Some of the problems, each under its own penalty. ``model_of`` gives the model for a problem's number."""
        other = copy.copy(self)
        other._strengths, other._tolerance, other._rule, other._plan = settings
        other._model_of, other._variants_of = model_of, lambda some: take(variants, np.searchsorted(numbers, some))
        return other

    @property
    def problem(self) -> Problem:
        """One whose kind and shapes are those of all."""
        return self._prepared.problem

    @property
    def tolerance(self) -> float | None:
        return self._tolerance if self._plan.sets.single and not is_exact(self.problem) else None

    @functools.cached_property
    def common_rows(self) -> CommonRows:
        problem = self._prepared.problem
        weights, fraction = np.asarray(problem.weights), self.scoring.of(problem.y, problem.weights).fraction
        layout = SetLayout.of(self._plan.sets, weights)
        shares = weights / weights.sum(), layout.tested / layout.tested.sum()
        return placed(CommonRows(weights, *shares, fraction, problem.offset, problem.intercept, layout))

    @functools.cached_property
    def needs_own_scales(self) -> bool:
        """Under ``standardize``, folds do. ALO does not if no set holds much of a column's variance, as in `tune`."""
        model, data, sets = self._shared.model, self._shared.data, self._plan.sets
        if not model.standardize or self._plan.folds:
            return model.standardize
        fraction = self.scoring.of(data.y, data.weights).fraction
        return is_sharded(data.X) or Leak.of(model, data, sets, fraction).is_material

    @property
    def _has_own_refits(self) -> bool:
        """Whether the fit without a set has other scales or another strength than the fit on all rows."""
        return self._plan.sets.rescale or self.needs_own_scales

    @property
    def _are_sets_few(self) -> bool:
        """Whether each set may be refitted. Without a tolerance, `alo` is to give its own values instead."""
        sets = self._plan.sets
        may_refit = self._plan.folds or self._tolerance is not None
        return not (sets.single or sets.overlap) and sets.count <= _MOST_GROUPS and may_refit

    @property
    def applies(self) -> bool:
        """It takes a smooth loss of independent rows. Without a spectrum, rows leave alone or in a few sets."""
        shared, problem, space, plan = self._shared, self._prepared.problem, self._prepared.space, self._plan
        if not (space is None or space.accurate) or (runs_on_host(shared.metric) and accelerator() is not None):
            return False
        if shared.model.standardize and shared.prepared is None:
            return False
        if self.needs_own_scales and not self.by_spectrum:
            has_given_columns = space is None and not is_sharded(shared.data.X)
            if plan.sets.single or not (has_given_columns and can_be_rescaled(problem)):
                return False
        if not (self.by_spectrum or plan.sets.single or plan.folds or self._are_sets_few):
            return False
        is_wide = problem.design.size > 2 * problem.design.rows and not isinstance(problem.form, L1)
        has_own_X = self._problems.own.X is not None
        if is_wide and (has_own_X or self._own_penalties):
            return False
        if has_own_X and (shared.model.kernel is not None or isinstance(problem.form, L1)):
            return False
        return is_worth_a_pool(problem, None, shared.options, at_any_size=self.by_spectrum)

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
            if anchor is not None and self.scoring.pooled:
                yield (finished := self._add_constants(add, pending, anchor))
                pending = np.setdiff1d(pending, finished, assume_unique=True)

    def scores(self, numbers: np.ndarray, strengths: np.ndarray, anchor: float, own_refits: bool = False) -> np.ndarray:
        """For least squares: those of `Chunk.scores_at`, for a row of strengths for each problem.

        Without ``own_refits``, all sets have the scales and the strength of the fit on all rows, which is quicker.
        """
        found = []
        for some, chunk in self._in_chunks(anchor, numbers, own_refits):
            own = strengths[np.searchsorted(numbers, some)]
            scores = chunk.scores_at(np.repeat(np.arange(len(some)), own.shape[1]), as_floats(own.ravel()))
            found.append(scores.reshape(*own.shape, -1))
        return np.concatenate(found)

    def solve(
        self, add: Receiver, numbers: np.ndarray, strengths: np.ndarray, anchor: float | None = None
    ) -> np.ndarray:
        """`run` with no search, at one strength for each problem. Returns those that are done."""
        done = []
        for some, chunk in self._in_chunks(anchor, numbers):
            own = strengths[np.searchsorted(numbers, some)]
            costs = chunk.check(np.arange(len(some)), own, self.tolerance, np.full(len(some), np.inf)).cost
            done.append(self._add_checked(add, chunk, some, own, np.isfinite(costs)))
        return np.concatenate(done)

    def in_parts(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The problems of each chunk."""
        return np.split(numbers, range(self._size, len(numbers), self._size))

    def newton_chunk(self, numbers: np.ndarray) -> NewtonChunk:
        """A chunk that has no spectrum."""
        problems, size, shared = self._problems, self._size, (self._prepared, self.scoring, self._plan)
        variants = self._variants_of(numbers)
        if self._plan.sets.single:
            return NewtonChunk(*shared, problems.batch(numbers, size), len(numbers), size, variants)
        return RefitChunk(*shared, problems, numbers, size, self._shared.data.X, variants)

    def _add_checked(
        self, add: Receiver, chunk: Chunk, numbers: np.ndarray, strengths: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        """Gather the ``wanted`` ones of a new chunk's problems, all of which it has just checked. Returns those."""
        if (slots := np.flatnonzero(wanted)).size:
            chunk.keep(np.arange(len(numbers)))
            _, risks, by_row = self._results(chunk, numbers, strengths)
            history, limits = np.zeros((4, len(slots), 0)), np.zeros(len(slots), int)
            risks = risks if wanted.all() else take(risks, slots)
            add(numbers[slots], Outcomes(strengths[slots], risks, by_row, slots, history, limits))
        return numbers[slots]

    def _add_constants(self, add: Receiver, numbers: np.ndarray, anchor: float) -> np.ndarray:
        """Gather as failures the constant targets for which a metric such as R² is undefined. Returns those."""
        done = [numbers[:0]]
        if (constant := numbers[np.ptp(self._problems.own.y[numbers].astype(float), axis=1) == 0]).size:
            for some, chunk in self._in_chunks(anchor, constant):
                strengths = np.full(len(some), anchor)
                plain = chunk.check(np.arange(len(some)), strengths, None, np.full(len(some), np.inf)).plain
                done.append(
                    self._add_checked(add, chunk, some, strengths, np.isnan(plain[:, 0]) & (plain[:, 1] < np.inf))
                )
        return np.concatenate(done)

    def _anchors(self) -> list[float | None]:
        return list(np.multiply(_ANCHORS, smooth_landmarks(self._prepared.problem)[0])) if self.by_spectrum else [None]

    def _in_chunks(
        self, anchor: float | None, numbers: np.ndarray, own_refits: bool = True
    ) -> Iterator[tuple[np.ndarray, Chunk]]:
        chunk_of = self._chunk_maker(anchor, own_refits)
        return ((some, chunk_of(some)) for some in self.in_parts(numbers))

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
        if not self.by_spectrum:
            return self._conclude(search, chunk, numbers, np.flatnonzero(ended), add)
        trials = search.trials.take(np.arange(len(numbers)))
        done = self._conclude(search, chunk, numbers, np.flatnonzero(ended), add)
        for nearer, some in _by_anchor(strengths, ended & ~done):
            again = Search(chunk := self._chunk_maker(nearer)(numbers[some]))
            again.trials, again.given = trials.take(some), search.given
            done[some] = self._conclude(again, chunk, numbers[some], np.arange(len(some)), add)
        return done

    def _chunk_maker(self, anchor: float | None, own_refits: bool = True) -> Callable[[np.ndarray], Chunk]:
        """What makes a chunk of some problems, with a spectrum at the ``anchor`` if any."""
        if anchor is None:
            return self.newton_chunk
        shared = (self._prepared, self.scoring, self._plan, Smoother(self.common_rows, *self._spectra(anchor)))
        if own_refits and self._has_own_refits:
            spectra = set_spectra(self._shared, self._plan.sets, anchor)
            return lambda some: ScaledSets(spectra, *shared, self._problems, some, self._size)
        return lambda some: LeastSquares(*shared, self._problems, some, self._size)

    @functools.cached_property
    def _size(self) -> int:
        """The most problems in a chunk."""
        problems, problem = self._problems, self._prepared.problem
        if not self.by_spectrum:
            own_designs = problems.own.X is not None
            return members_at_once(problems.count, problem, factored=True, on_cpu=_NEWTONS, own_designs=own_designs)
        numbers = 8 * problem.design.rows + 4 * self._prepared.given.design.size
        numbers += self._has_own_refits * self._plan.sets.count * problem.design.size
        if accelerator() is None:
            return batch_size(problems.count, numbers, _TARGETS)
        return device_batch_size(problems.count, numbers, _TARGETS_ON_DEVICE)

    def _conclude(
        self, search: Search, chunk: Chunk, numbers: np.ndarray, index: np.ndarray, add: Receiver
    ) -> np.ndarray:
        """Check and gather the choices of the problems in ``index``. Returns which of all are done."""
        choice, done = confirm(search, self.tolerance, index), np.zeros(len(numbers), bool)
        if not (sound := search.unhindered() & (choice.cost < np.inf)).any():
            return done
        if self._rule == "1se":
            errors = np.full(len(numbers), np.nan)
            if self._plan.folds or self.scoring.pooled or has_arbitrary_level(self.scoring.metric, self.scoring.loss):
                for place in np.flatnonzero(sound).tolist():
                    errors[place] = self._error_alone(chunk, place, numbers[place], choice.strength[place])
            else:
                kept, errors[kept] = chunk.standard_errors()
            sound &= np.isfinite(errors)
            within_one_se(choice, np.flatnonzero(sound), errors[sound])
        kept, risks, by_row = self._results(chunk, numbers, choice.strength)
        index = kept[slots := np.flatnonzero(sound[kept])]
        history = search.trials.take(index).history(orientation(self.scoring.metric))
        limits = search.limits(index, strengths := choice.strength[index])
        risks = risks if len(slots) == len(kept) else take(risks, slots)
        add(numbers[index], Outcomes(strengths, risks, by_row, slots, history, limits))
        done[index] = True
        return done

    def _results(self, chunk: Chunk, numbers: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, Risk, ByRow]:
        """`Chunk.results`, with any variances of folds. Each takes the Hessians of one problem's folds."""
        kept, risks, by_row = chunk.results()
        if not (self._plan.folds and self._plan.detail) or self.scoring.pooled:
            return kept, risks, by_row
        sound = np.isfinite(risks.value) & (strengths[kept] > 0)
        each = [self._alone(numbers[place], strengths[place])._variance for place in kept[sound]]
        if not each:
            return kept, risks, by_row
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays)[np.cumsum(sound) - 1], *each)
        return kept, replaced(risks, _variance=stacked), by_row

    def _error_alone(self, chunk: Chunk, place: int, number: int, strength: float) -> float:
        """The standard error that the rule takes, as in `tune`, for the problem at this place in a chunk."""
        if (risk := self._alone(number, strength)).status != Status.OK:
            return np.nan
        scorer = chunk.scorer(chunk.problem(place), place)
        return error_of_deviance(risk, scorer) or required_error(risk, self._problems.estimator.metric)

    def _alone(self, number: int, strength: float) -> Risk:
        X, y, estimator = self._problems.alone(number)
        return estimator.quietly(with_strength(self._model_of(number), strength), X, y, Detail.TOTALS)


def _pattern(problems: Problems, shared: CommonData) -> Prepared:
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

"""Banded ridge for many targets: each gets its own strength for each band of columns.

A band's strength is its sum of squares times ``10^(level + mix)``. The *mix* has an entry for each band, the least of
them 0, and one spectrum serves all the targets and all the *levels* at a mix. The risk may have several local
minima, so there are several starts: the even mix, that of the model's own factors, and each band alone.

With two bands the mixes form a line, which is searched on a lattice, so that the targets share a few spectra. With more
bands no few mixes suit every target, so each goes on by `band_descent`: from the first two starts, and from the point
that gives each band its best level alone. So does a target of two bands whose fit is near an interpolation, once it has
tried all levels at several mixes.

All this is at the columns' scales on all rows. Where each set of rows needs its own scales, those risks can be far too
low. A target whose best risk proves so is searched again, at those scales.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ..._backend.arrays import Array
from ..._backend.compilation import fetch
from ..._backend.memory import room_to_keep
from ..._backend.precision import as_floats
from ..._data.stored import replaced
from ..._model.metric import orientation, size_of
from ..._solvers.prepared import Prepared
from ..._solvers.problem import pose
from ..._solvers.smooth.spectral import Spectrum
from ...penalties import Ridge
from ..joint.space import Space
from ..strength.search import LIMITS
from .band_descent import BandDescent, weakest_point, with_equal_rows
from .band_spectra import BandedDesign
from .gathering import Gathering, Outcomes
from .lockstep import Lockstep, Settings
from .problems import CommonData, Problems

_MOST_BANDS = 20
"""With more, the risk is easily overfitted, and each target gets the search of `tune`."""
_STRIDES, _REACH = {(1.0, 2.0): 0.0, (0.5,): 1e-2, (0.25,): 4e-2}, 8.0
"""In decades: the steps along the line of two bands' mixes, and its ends. A target takes the shorter steps only if its
cost rose by the given share of it over the shortest before."""
_SPACING, _PARTS = 1 / 2, 4
"""The decades between the levels that are tried at a mix, and the parts into which interpolation divides them."""
_LEVELS_ALONE, _APART = np.arange(1.0, -5, -1), 6.0
"""A band is tried alone at these levels, with the others so many decades higher."""
_CROWDED = 2 / 3
"""With more degrees of freedom per row, a fit is near an interpolation, where the risk has narrow local minima."""
_TOP, _NULL, _WEAK = 3.0, 2.0, -6.0
"""Levels: the first that is tried, one at which no band has 0.01 degrees of freedom, and one at which rounding starts
to limit the spectra."""
_KEPT_NUMBERS = 2**25
_MOST_RISE = 0.01
"""The share by which a best cost may rise at each set's own scales, before its target is searched again."""
_TIED = 5e-4
"""Of costs that differ by less than this share, the one found first is chosen, whose mix more targets have."""


def is_banded(problems: Problems, space: Space) -> bool:
    """Whether a search is over the factors of a few bands, for least squares on one X."""
    penalty = problems.model.penalty
    if not problems.is_ridge or not isinstance(penalty, Ridge) or penalty.groups is None or penalty.free:
        return False
    by_factors = set(space.names) - {"penalty.strength"} == {"penalty.factors"}
    is_finite = penalty.factors is not None and not penalty.by_output and np.isfinite(penalty.factors).all()
    return by_factors and max(penalty.groups) < _MOST_BANDS and bool(is_finite and penalty.strength > 0)


class Visits:
    """The points that each of ``count`` problems has tried, in order. Arrays are (problems, visits), or with bands."""

    def __init__(self, count: int, bands: int) -> None:
        self._table, self._counts = np.full((count, 0, 3 + bands), np.nan), np.zeros(count, int)

    def add(self, numbers: np.ndarray, levels: np.ndarray, mixes: np.ndarray, costs: Array, df: Array) -> None:
        if self._counts[numbers].max() == self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, 4), (0, 0)), constant_values=np.nan)
        mixes = np.broadcast_to(mixes, (len(numbers), mixes.shape[-1]))
        self._table[numbers, self._counts[numbers]] = np.column_stack([levels, costs, df, mixes])
        self._counts[numbers] += 1

    def clear(self, numbers: np.ndarray) -> None:
        self._table[numbers], self._counts[numbers] = np.nan, 0

    def of(self, numbers: np.ndarray) -> tuple[np.ndarray, ...]:
        """The levels, mixes, costs and df, padded with NaN."""
        own = self._table[numbers, : self._counts[numbers].max()]
        return own[..., 0], own[..., 3:], own[..., 1], own[..., 2]


class BandedRidge:
    """Tunes the problems for which `is_banded` holds and whose weights are the same, if this `applies`."""

    def __init__(self, problems: Problems, shared: CommonData, settings: Settings, space: Space) -> None:
        penalty = shared.model.penalty
        assert isinstance(penalty, Ridge)
        self._problems, self._rule, self._space, self._penalty = problems, settings.rule, space, penalty
        self._prepared, self._bands = Prepared(*pose(shared.model, shared.data), None), np.array(penalty.groups)
        self._lockstep = Lockstep(problems, shared.replace(prepared=self._prepared), settings)
        self._keeps_leverages = problems.keeps_influence(settings.plan.detail)
        self._sign, self._visits = orientation(shared.metric), Visits(problems.count, self._bands.max() + 1)
        self._crowded = _CROWDED * np.count_nonzero(shared.data.weights)
        self._spectra: dict[tuple[bytes, float], tuple[Spectrum, Array]] = {}

    @property
    def applies(self) -> bool:
        return self._lockstep.by_spectrum and self._lockstep.applies

    def run(self, gathering: Gathering, pending: np.ndarray) -> Iterator[np.ndarray]:
        """As `Lockstep.run`."""
        self._search(pending)
        if not (pending := pending[~self._is_out_of_reach(pending)]).size:
            return
        if self._lockstep.needs_own_scales and (again := pending[self._rises_at_own_scales(pending)]).size:
            self._search_at_own_scales(again)
        levels, mixes, costs, df = self._best(pending, _TIED)
        is_found = (costs < np.inf) & (self._rule == "min")
        is_settled, done = (levels > _WEAK) & (df <= self._crowded), np.zeros(self._problems.count, bool)

        def finished(some: np.ndarray) -> Iterator[np.ndarray]:
            """Unsettled targets get the whole search for one strength at their mix, or keep their level if it fails."""
            mix, numbers = mixes[some[0]], pending[some]
            add = functools.partial(self._add, gathering, mix)
            if (own := some[(is_found & is_settled)[some]]).size:
                yield self._at(mix).solve(add, pending[own], 10 ** levels[own], self._anchor)
            if not done[numbers].all():
                yield from self._at(mix, at_any_scale=True).run(add, numbers[~done[numbers]])
            if (own := some[is_found[some] & ~done[numbers]]).size:
                yield self._at(mix).solve(add, pending[own], 10 ** levels[own], self._anchor)

        for numbers in itertools.chain.from_iterable(map(finished, with_equal_rows(mixes))):
            done[numbers] = True
            yield numbers

    def _is_out_of_reach(self, numbers: np.ndarray) -> np.ndarray:
        """Which targets want the weakest level that a Gram matrix allows, while the fit there is still gaining df.

        Nearly collinear columns and very little noise lead to this. Such targets are left for `tune`.
        """
        weakest = weakest_point(self._design, self._traces).min()
        if (is_weak := self._best(numbers, _TIED)[0] < weakest + _SPACING).any():
            strengths, even = 10 ** (weakest + np.array([[_SPACING, 0]])), np.zeros(len(self._traces))
            before, last = self._at(even).scores(numbers[:1], strengths, self._anchor)[0, :, 5]
            is_weak &= last > before + 1 / 2
        return is_weak

    def _search(self, numbers: np.ndarray) -> None:
        given, even = self._given_mix, self._start(np.zeros(len(self._traces)), numbers)
        if len(given) == 2:
            if given.max() > 2:  # beyond the first strides
                self._start(np.round(given), numbers)
            self._search_line(numbers)
            _, _, before, df = self._best(numbers)
            if (is_crowded := df > self._crowded).any():
                for difference in (-_APART, -2, -1, 1, 2, _APART):
                    self._start(np.maximum([-difference, difference], 0.0), numbers[is_crowded])
                self._search_line(numbers[self._best(numbers)[2] < before])
            levels, mixes, costs, df = self._best(numbers)
            weak = (levels <= _WEAK) | (df > self._crowded)
            self._descend(numbers[weak], (levels[:, None] + mixes)[weak], costs[weak])
        elif len(given) > 2:
            self._descend(numbers, *even)
            if given.max() > _SPACING / 2:
                self._descend(numbers, *self._start(given, numbers))
            self._descend(numbers, self._each_alone(numbers), np.full(len(numbers), np.inf))

    def _rises_at_own_scales(self, numbers: np.ndarray) -> np.ndarray:
        """Which targets' best cost rises by more than `_MOST_RISE` when each set has its own scales."""
        (levels, mixes, costs, _), exact = self._best(numbers, _TIED), np.empty(len(numbers))
        for some in with_equal_rows(mixes):
            strengths = 10 ** levels[some, None]
            exact[some] = self._at(mixes[some[0]]).scores(numbers[some], strengths, self._anchor, True)[:, 0, 0]
        return ~(exact <= costs + _MOST_RISE * size_of(costs, self._sign))

    def _search_at_own_scales(self, numbers: np.ndarray) -> None:
        """Start afresh, and try all levels at each target's best mix, and at the model's own."""
        mixes = self._best(numbers, _TIED)[1]
        self._visits.clear(numbers)
        for some in with_equal_rows(mixes):
            self._start(mixes[some[0]], numbers[some], own_refits=True)
        if len(self._traces) == 2:
            self._search_line(numbers, own_refits=True)
        self._start(self._given_mix, numbers, own_refits=True)

    def _each_alone(self, numbers: np.ndarray) -> np.ndarray:
        """(problems, bands). The level that is best for each band, with the others all but left out."""
        levels = np.tile(_LEVELS_ALONE, (len(numbers), 1))
        return np.transpose([self._visit(_APART * (1 - own), numbers, levels)[0] for own in np.eye(len(self._traces))])

    def _start(self, mix: np.ndarray, numbers: np.ndarray, own_refits: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Try the whole range of levels at a mix. Returns each problem's best point, and its cost."""
        lowest = min((weakest_point(self._design, self._traces) + 1 - mix).min(), _WEAK)
        tried = np.arange(_TOP, lowest - _SPACING / 2, -_SPACING)
        levels, costs = self._visit(mix, numbers, np.tile(tried, (len(numbers), 1)), own_refits)
        return levels[:, None] + mix, costs

    def _descend(self, numbers: np.ndarray, starts: np.ndarray, costs: np.ndarray) -> None:
        if numbers.size:
            common, scoring = self._lockstep.common_rows, self._lockstep.scoring
            descent = BandDescent(self._problems, common, scoring, self._design, self._traces)
            descent.run(numbers, starts, costs, self._record_points)

    def _search_line(self, numbers: np.ndarray, own_refits: bool = False) -> None:
        """A compass search over the difference between two bands' entries in the mix."""
        rises = np.ones(len(numbers))
        for strides, least_rise in _STRIDES.items():
            if not (numbers := numbers[rises > least_rise]).size:
                return
            while self._step(numbers, np.outer(strides, [-1, 1]).ravel(), own_refits):
                pass
            (_, mixes, least, _), (_, tried, costs, _) = self._best(numbers, _TIED), self._visits.of(numbers)
            is_next = np.abs(np.diff(tried)[..., 0] - np.diff(mixes)) == strides[0]
            rises = (costs.max(axis=1, where=is_next, initial=-np.inf) - least) / size_of(least, self._sign)

    def _step(self, numbers: np.ndarray, steps: np.ndarray, own_refits: bool) -> bool:
        """Visit the mixes at these steps from each problem's best. Returns whether any were new."""
        (levels, mixes, *_), tried = self._best(numbers, _TIED), self._visits.of(numbers)[1]
        proposals = np.diff(mixes) + steps
        wanted = (proposals[:, None] != np.diff(tried)).all(axis=1) & (np.abs(proposals) <= _REACH)
        # As the bands' strengths part, the best level falls by between nothing and the whole step.
        centres = np.minimum(levels[:, None] - (np.abs(proposals) - mixes.max(axis=1, keepdims=True)) / 2, -1)
        windows = _SPACING * (np.round(centres / _SPACING)[..., None] - np.arange(-2, 3))
        for difference in np.unique(proposals[wanted]):
            some, side = np.nonzero(wanted & (proposals == difference))
            self._visit(np.maximum([-difference, difference], 0), numbers[some], windows[some, side], own_refits)
        return bool(wanted.any())

    def _visit(
        self, mix: np.ndarray, numbers: np.ndarray, levels: np.ndarray, own_refits: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Try a row of evenly descending levels for each problem. Records and returns its best level and cost."""
        scores = self._at(mix).scores(numbers, 10**levels, self._anchor, own_refits)
        spacing = levels[0, 0] - levels[0, 1]
        places, least = _interpolated_minima(scores[..., 0], self._sign, _PARTS if spacing <= _SPACING else 1)
        found, df = levels[:, 0] - places * spacing, scores[np.arange(len(numbers)), np.round(places).astype(int), 5]
        self._visits.add(numbers, found, mix, least, df)
        return found, least

    def _record_points(self, numbers: np.ndarray, points: np.ndarray, costs: np.ndarray, df: np.ndarray) -> None:
        levels = points.min(axis=1)
        self._visits.add(numbers, levels, points - levels[:, None], costs, df)

    def _best(self, numbers: np.ndarray, tied: float = 0.0) -> tuple[np.ndarray, ...]:
        """For each problem, the level, mix, cost and df of its first visit within that share of its least cost."""
        levels, mixes, costs, df = self._visits.of(numbers)
        least = np.fmin.reduce(costs, axis=1, keepdims=True)
        places = (costs <= least + tied * size_of(least, self._sign)).argmax(axis=1)
        return tuple(each[np.arange(len(numbers)), places] for each in (levels, mixes, costs, df))

    @functools.cached_property
    def _design(self) -> BandedDesign:
        return BandedDesign.of(self._prepared.problem, self._bands)

    @functools.cached_property
    def _traces(self) -> np.ndarray:
        """Each band's sum of squares. Any number serves for a band of constant columns."""
        traces = np.bincount(self._bands, fetch(self._design.squares))
        return np.where(traces > 0, traces, traces.max() or 1)

    @property
    def _given_mix(self) -> np.ndarray:
        """That of the model's own factors."""
        mix = np.log10(self._penalty.factors / self._traces)
        return mix - mix.min()

    @property
    def _anchor(self) -> float:
        """The strength, on the scale of ``10^level``, that is about the mean sum of squares of a column."""
        return 1 / len(self._bands)

    def _at(self, mix: np.ndarray, at_any_scale: bool = False) -> Lockstep:
        """The spectra of a `BandedDesign` are quicker than the usual ones, but lose a tall X's smallest columns."""
        factors = as_floats(self._traces * 10**mix)
        model = replaced(self._problems.model, penalty=replaced(self._penalty, factors=factors))
        problem = self._prepared.problem
        form = problem.form.replace(l2=np.pad(factors[self._bands], (0, int(problem.intercept))))
        is_usual = at_any_scale and self._design.grams.ndim == 2
        return self._lockstep.with_model(model, form, None if is_usual else functools.partial(self._spectrum, factors))

    def _spectrum(self, factors: np.ndarray, anchor: float) -> tuple[Spectrum, Array]:
        """Those of wide data are most of the cost, so the first few are kept for the results to use again."""
        if (key := (factors.tobytes(), anchor)) in self._spectra:
            return self._spectra[key]
        spectrum, images = found = self._design.spectrum(factors, anchor)
        numbers = (len(self._spectra) + 1) * (spectrum.basis.size + 2 * images.size)
        if self._design.grams.ndim == 3 and len(factors) == 2 and numbers <= max(_KEPT_NUMBERS, room_to_keep() / 8):
            self._spectra[key] = found
        return found

    def _add(self, gathering: Gathering, mix: np.ndarray, index: np.ndarray, found: Outcomes) -> None:
        """The model keeps its strength, so the level goes into its factors. The choice ends each history."""
        if not self._keeps_leverages:  # Few targets share theirs.
            found.by_row.distinct.pop("leverage", None)
        limits = np.where(found.strengths >= 10**_NULL, LIMITS.index("strongest"), found.limits)
        chosen_df = np.full(len(index), np.nan) if found.risks.df is None else found.risks.df
        self._visits.add(index, np.log10(found.strengths), mix, self._sign * found.risks.value, chosen_df)
        levels, mixes, costs, df = self._visits.of(index)
        tried, last = ~np.isnan(levels), (~np.isnan(levels)).sum(axis=1) - 1
        leaves = {
            "penalty.factors": self._traces * 10 ** (levels[..., None] + mixes) / self._penalty.strength,
            "penalty.strength": np.where(tried, self._penalty.strength, np.nan)[..., None],
        }
        values = np.concatenate([leaves[name] for name in self._space.names], axis=2)
        risks = np.where(np.isfinite(costs), self._sign * costs, np.nan)
        history = np.concatenate([[10**levels, risks, df, np.where(tried, 0, np.nan)], values.transpose(2, 0, 1)])
        found = found._replace(
            strengths=self._penalty.strength, history=history, values=values[np.arange(len(index)), last]
        )
        gathering.add(index, found._replace(limits=limits))


def _interpolated_minima(costs: np.ndarray, sign: float, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """From rows of costs at the places 0, 1, 2, …: each one's best place, to ``1 / parts``, and its cost there.

    Between the neighbours of the least cost it follows the quartic through the five nearest, unless one failed. That is
    fitted to ``log(1 + rise / size)``, since with little noise the costs rise by decades, and a polynomial overshoots.
    """
    costs, each = np.where(np.isfinite(costs), costs, np.inf), np.arange(len(costs))
    best, nodes, places = costs.argmin(axis=1), np.arange(5), np.arange(4 * parts + 1) / parts
    first, least = np.clip(best - 2, 0, costs.shape[1] - 5)[:, None], costs[each, best]
    rises = np.take_along_axis(costs, first + nodes, axis=1) - least[:, None]
    sizes = size_of(least, sign)[:, None]
    logs = np.log1p(rises / sizes) @ np.linalg.solve(np.vander(nodes).T, np.vander(places, 5).T)
    moves = first + places - best[:, None]
    changes = np.where((abs(moves) < 1) & (moves != 0) & np.isfinite(logs), sizes * np.expm1(logs), 0)
    change = changes.min(axis=1)
    return best + np.where(change < 0, moves[each, changes.argmin(axis=1)], 0), least + change

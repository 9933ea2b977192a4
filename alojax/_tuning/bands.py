"""Banded ridge for many targets: each gets its own strength for each band of columns.

A *mix* fixes the ratios of the bands' strengths, which leaves one strength to search. Each target makes a compass
search over the mixes. Those lie on a lattice, so targets propose the same ones, and share one spectrum at each.
"""

import collections
import functools
from collections.abc import Iterator

import numpy as np

from .._backend.precision import as_floats
from .._risk.check import is_exact
from .._solvers.prepared import Prepared
from .._solvers.problem import pose
from ..penalties import Ridge
from .band_spectra import BandSpectra
from .gathering import Gathering, Outcomes
from .lockstep import Lockstep, Settings
from .problems import Problems, Shared
from .space import Space

_MOST_BANDS = 4
"""With more, few targets propose the same mix, and a search by gradient for each is quicker."""
_STRIDES, _REACH = (2.0, 1.0, 0.5), 6.0
"""In decades: the steps of the compass search, and the greatest ratio between two bands of equal variance."""
_LEVEL = 2e-3
"""A search takes no shorter step if no neighbor's cost differs from the best by more than this share of it."""

Mix = tuple[float, ...]
"""Each band's factor over its sum of squares, in decades above the least."""


def is_banded(problems: Problems, shared: Shared, space: Space) -> bool:
    """Whether a search is over the factors of a few bands, for targets that differ only in labels and offsets."""
    model, own = shared.model, problems.own
    if not isinstance(penalty := model.penalty, Ridge) or penalty.groups is None or penalty.free:
        return False
    plain = model.kernel is None and not model.standardize and own.X is None and own.weights is None
    return plain and space.names == ("penalty.factors",) and space.sizes[0] <= _MOST_BANDS and own.y.ndim == 2


class BandedRidge:
    """Tunes the problems for which `is_banded` holds, if this `applies`."""

    def __init__(self, problems: Problems, shared: Shared, settings: Settings) -> None:
        penalty = shared.model.penalty
        assert isinstance(penalty, Ridge)
        self._problems, self._shared, self._settings, self._penalty = problems, shared, settings, penalty
        self._prepared, self._bands = Prepared(*pose(shared.model, shared.data), None), np.array(penalty.groups)

    @property
    def applies(self) -> bool:
        problem = self._prepared.problem
        lockstep = Lockstep(self._problems, self._shared.replace(prepared=self._prepared), self._settings)
        return is_exact(problem) and lockstep.applies and bool(self._spectra.traces.all())

    def run(self, gathering: Gathering, pending: np.ndarray) -> Iterator[np.ndarray]:
        """As `Lockstep.run`."""
        for mix, numbers in self._search(pending).items():
            add = functools.partial(self._add, gathering, self._factors(mix) / self._penalty.strength)
            yield from self._lockstep(mix).run(add, numbers)

    def _search(self, numbers: np.ndarray) -> dict[Mix, np.ndarray]:
        """The problems for which each mix is best."""
        costs: dict[Mix, np.ndarray] = collections.defaultdict(lambda: np.full(self._problems.count, np.nan))
        self._visit(costs, [((0.0,) * len(self._spectra.traces), numbers)])
        going = numbers
        for stride in _STRIDES:
            while self._visit(costs, _proposals(_best(costs, going), stride)):
                pass
            curved = [some[_is_curved(costs, mix, stride, some)] for mix, some in _best(costs, going).items()]
            going = np.concatenate([going[:0], *curved])
        return _best(costs, numbers)

    def _visit(self, costs: dict[Mix, np.ndarray], proposals: list[tuple[Mix, np.ndarray]]) -> bool:
        """Fill in the least costs of some problems at some mixes. Returns whether any were not yet known."""
        unknown = _grouped([(mix, some[np.isnan(costs[mix][some])]) for mix, some in proposals])
        for mix, some in unknown.items():
            costs[mix][some] = self._lockstep(mix).least_costs(some)
        return bool(unknown)

    @functools.cached_property
    def _spectra(self) -> BandSpectra:
        return BandSpectra(self._prepared.problem, self._bands)

    def _factors(self, mix: Mix) -> np.ndarray:
        return self._spectra.traces / self._spectra.traces.max() * 10 ** np.array(mix)

    def _lockstep(self, mix: Mix) -> Lockstep:
        problem, factors = self._prepared.problem, self._factors(mix)
        form = Ridge(factors=as_floats(factors), groups=self._bands).form(len(self._bands), problem.intercept)
        shared = self._shared.replace(prepared=self._prepared._replace(given=problem.replace(form=form)))
        return Lockstep(self._problems, shared, self._settings, functools.partial(self._spectra.at, factors))

    def _add(self, gathering: Gathering, factors: np.ndarray, index: np.ndarray, found: Outcomes) -> None:
        """The model keeps its strength, so the chosen one scales the ``factors``."""
        history = np.concatenate([found.history, factors[:, None, None] * found.history[0]])
        values = found.strengths[:, None] * factors
        gathering.add(index, found._replace(strengths=self._penalty.strength, history=history, values=values))


def _best(costs: dict[Mix, np.ndarray], numbers: np.ndarray) -> dict[Mix, np.ndarray]:
    """Some problems, by the mix at which each has its least cost so far."""
    mixes, table = list(costs), np.array([each[numbers] for each in costs.values()])
    places = np.where(np.isnan(table), np.inf, table).argmin(axis=0)
    return {mixes[place]: numbers[places == place] for place in np.unique(places)}


def _proposals(best: dict[Mix, np.ndarray], stride: float) -> list[tuple[Mix, np.ndarray]]:
    return [(other, some) for mix, some in best.items() for other in _around(mix, stride)]


def _around(mix: Mix, stride: float) -> list[Mix]:
    """The mixes in which one band's factor is a stride greater or less."""
    moved = np.array(mix) + stride * np.vstack([np.eye(len(mix)), -np.eye(len(mix))])
    moved -= moved.min(axis=1, keepdims=True)
    return sorted({tuple(each.tolist()) for each in moved if each.max() <= _REACH} - {mix})


def _is_curved(costs: dict[Mix, np.ndarray], mix: Mix, stride: float, numbers: np.ndarray) -> np.ndarray:
    """Whether each problem's cost rises enough around its best mix for a shorter step to gain."""
    least, others = costs[mix][numbers], [costs[other][numbers] for other in _around(mix, stride)]
    return np.max([least, *others], axis=0) - least > _LEVEL * np.abs(least)


def _grouped(proposals: list[tuple[Mix, np.ndarray]]) -> dict[Mix, np.ndarray]:
    """All the problems that propose each mix, in order."""
    found = collections.defaultdict(list)
    for mix, numbers in proposals:
        if numbers.size:
            found[mix].append(numbers)
    return {mix: np.unique(np.concatenate(parts)) for mix, parts in found.items()}

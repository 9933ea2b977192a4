"""Check by refits the strength that ALO chose, and every other at which the exact risk could be lower.

Each round checks one strength for every problem that has one left, and only a checked strength can win. A *cost* is a
risk, signed so that lower is better. A trial's *floor* is a low estimate of its exact cost: ALO with each step
multiplied by ``1 − leverage²``. A difference of costs is *material* if it exceeds the tolerance times the best cost's
scale.
"""

from collections.abc import Callable

import numpy as np

from ..._model.metric import size_of
from .curves import Trials
from .search import Search
from .stopping import weakest_strength

_UNDERSTATED, _STEADY_ROWS = 0.75, 400
"""Under a smooth loss, ALO's error changes smoothly with the strength if the penalty is smooth too, or on over so many
rows. If the nearest checks did not lower ALO, a floor is then raised by this share of (ALO − floor)."""
_FAR_BEHIND, _SMALL_PATIENCE = 0.15, 4
"""A check is far behind if its cost exceeds the best by this share. Nothing is checked beyond one such check or, on a
small problem, beyond the second number of them."""


class Choice:
    """Each problem's best checked strength so far. Its `Curves` has kept the result of that check.

    Attributes
    ----------
    strength, cost, scale
        One per problem, as in `Checked`. The strength is NaN for a problem that has not been checked.
    """

    def __init__(self, search: Search, tolerance: float | None) -> None:
        self.search, self.tolerance, count = search, tolerance, search.curves.count
        self.strength, self.cost, self.scale = np.full(count, np.nan), np.full(count, np.inf), np.zeros(count)

    def check(self, index: np.ndarray, strengths: np.ndarray, to_beat: np.ndarray) -> np.ndarray:
        """Check a strength of each problem, and choose it if its cost is below ``to_beat``. Returns the costs."""
        found = self.search.curves.check(index, strengths, self.tolerance, to_beat)
        cost, plain = (np.where(np.isfinite(each), each, np.inf) for each in (found.cost, found.plain[:, 0]))
        scores = np.column_stack([cost, found.loss, cost, found.plain[:, 3:-1], found.refitted])
        self.search.trials.add(index, strengths[:, None], scores[:, None], plain[:, None])
        if (wins := (cost < to_beat) | np.isnan(self.strength[index])).any():
            winners = index[wins]
            self.strength[winners], self.cost[winners] = strengths[wins], cost[wins]
            self.scale[winners] = np.where(cost < np.inf, found.scale, 0)[wins]
            self.search.curves.keep(winners)
        return cost


def confirm(search: Search, tolerance: float | None, index: np.ndarray | None = None) -> Choice:
    """Choose the strength of every problem, or of those in ``index``.

    With no tolerance, it is the trial of least cost.
    """
    choice, traits = Choice(search, tolerance), search.traits
    if not (index := np.arange(search.curves.count) if index is None else index).size:
        return choice
    best = search.trials.best.take(index)
    failed = choice.check(index, best.strength, choice.cost[index]) == np.inf
    if tolerance is None:
        return choice
    # If the best trial's cost came from refits, then so did those of its rivals, and they need no check.
    index = index[np.where(failed, traits.patience > 0, (best.refitted == 0) | traits.small)]

    while index.size:
        some = index
        while some.size and (wanted := ~np.isnan(strengths := _CheckRules(choice, some).next())).any():
            some = some[wanted]
            failed = choice.check(some, strengths[wanted], choice.cost[some] - 1e-6 * choice.scale[some]) == np.inf
            if traits.patience == 0:
                index, some = np.setdiff1d(index, some[failed]), some[~failed]
        index = search.explore(index)
    return choice


@np.errstate(invalid="ignore")
def check_contenders(
    costs: np.ndarray,
    errors: np.ndarray,
    sign: float,
    tolerance: float,
    check: Callable[[int, float], tuple[float, float]],
) -> int:
    """Check candidates until the best is known to within the tolerance, and return its index. The first of equals wins.

    This takes the place of `confirm` in `path` and `grid`, where each candidate has its own bound on its error.

    Parameters
    ----------
    costs, errors
        Risks, signed so that lower is better and infinite if they failed, and bounds on their relative errors. An
        infinite error calls for a check in any case, and a failure with a finite one for none.
    sign
        −1 if the metric is one to maximize, and otherwise 1.
    check
        Takes an index and the cost to beat, refits, and returns the new cost and error. It may stop early once the
        cost is sure to be the higher.
    """
    floors = np.where(np.isinf(errors), -np.inf, costs - np.where(np.isinf(costs), 0, errors * size_of(costs, sign)))
    costs, settled = np.array(costs), errors <= tolerance
    for index in np.argsort(costs, kind="stable").tolist():
        least = costs[settled].min(initial=np.inf)
        # An error within the tolerance does not count, unless it would decide the choice.
        bar = least - tolerance * size_of(least, sign) if least < np.inf else least
        if not settled[index] and (floors[index] < bar or costs[index] <= least):
            costs[index], error = check(index, least)
            settled[index] = error <= tolerance or costs[index] <= least
    return int(np.argmin(np.where(settled, costs, np.inf)))


class _CheckRules:
    """The rules for what to check next. Each gives a strength per problem, or NaN."""

    @np.errstate(all="ignore")
    def __init__(self, choice: Choice, index: np.ndarray) -> None:
        search, traits = choice.search, choice.search.traits
        self._traits, self._given, self._start = traits, search.given, search.landmarks.start[index]
        self._least = weakest_strength(search.landmarks)[index]
        self._trials = trials = search.trials.take(index)
        self._place, self._scale = trials.place_of(choice.strength[index]), choice.scale[index]
        self._best, self._material = trials.at(self._place), (choice.tolerance or 0) * self._scale
        self._jagged = traits.sparse or traits.kinked
        # In decades: how far apart checks are, and how near they come around the best.
        wide = (1 / 4, 1 / 8) if self._jagged else (1 / 3, 1 / 3)
        self._spacing, self._finest = (1 / 8, 1 / 32) if traits.small else wide

        self._columns, self._checked = np.arange(trials.cost.shape[1]), trials.checked
        self._positions = np.log10(np.maximum(trials.strength, np.finfo(float).tiny))
        behind = (trials.cost - self._best.cost[:, None]) / self._scale[:, None]
        self._behind = np.where(self._checked & (self._scale > 0)[:, None], behind, 0)

    @np.errstate(all="ignore")
    def next(self) -> np.ndarray:
        """For each problem, the strength that the first rule to give one gives, or NaN if it is done."""
        strengths = self._rival()
        for rule in (self._stronger_neighbour, self._weaker_neighbour, self._above_top, self._below_null):
            if (lacking := np.isnan(strengths)).any():
                strengths = np.where(lacking, rule(), strengths)
        return strengths

    def _rival(self) -> np.ndarray:
        """The trial of least cost whose floor is materially below the best, unless `_covered` or `_cut_off`."""
        trials, floors = self._trials, self._floors()
        rivals = (floors < (self._best.cost - self._material)[:, None]) & (trials.floor < np.inf) & ~self._checked
        if rivals.any():
            rivals &= ~self._covered() & ~self._cut_off(floors)
        costs = np.where(rivals, trials.cost, np.inf)
        # Among trials of equal cost, as where ALO failed, the lowest floor goes first.
        floors = np.where(rivals & (costs == costs.min(axis=1, keepdims=True)), trials.floor, np.inf)
        return np.where(rivals.any(axis=1), trials.at(floors.argmin(axis=1)).strength, np.nan)

    def _floors(self) -> np.ndarray:
        """``min(floor, ALO + c)`` for each trial, where c is the lower `_correction` of its two nearest checks."""
        trials, traits = self._trials, self._traits
        corrections = np.where(self._checked, _correction(trials), np.nan)
        above, below = _carried(corrections), _carried(corrections[:, ::-1])[:, ::-1]
        least, floors = np.fmin(above, below), trials.floor
        if (traits.rows > _STEADY_ROWS and not traits.kinked) or not (self._jagged or traits.small):
            steady = (least > -self._material[:, None]) & (trials.cost < np.inf)
            floors = np.where(steady, floors + _UNDERSTATED * (trials.cost - floors), floors)
        return np.minimum(floors, trials.cost + least)

    def _covered(self) -> np.ndarray:
        """Trials to skip: within ``spacing · min(1 + 8b, 4)`` decades of a check whose relative excess cost is b."""
        positions = self._positions
        reach = np.where(self._checked, 0.99 * self._spacing * (1 + np.minimum(8 * self._behind, 3)), np.nan)
        from_above = np.fmin.accumulate(positions - reach, axis=1)
        from_below = np.fmax.accumulate((positions + reach)[:, ::-1], axis=1)[:, ::-1]
        return (positions > from_above) | (positions < from_below)

    def _cut_off(self, floors: np.ndarray) -> np.ndarray:
        """Trials to skip: beyond a check that is `_FAR_BEHIND` the best, with an ALO no lower than that check's.

        ALO's error fades as the penalty grows, so a stronger trial whose ALO is itself below the best is never skipped.
        """
        trials, best, columns = self._trials, self._place[:, None], self._columns
        ranks, losers = (self._behind > _FAR_BEHIND).cumsum(axis=1), np.zeros(floors.shape, int)
        for rank in range(ranks.max()):
            place = (ranks <= rank).sum(axis=1)
            between = (columns - place[:, None]) * (place[:, None] - best) > 0
            losers += between & (trials.at(place).plain[:, None] <= trials.cost)
        # A trial whose ALO failed has a poor floor, so each high floor between it and the best counts as a check that
        # is far behind.
        high = (trials.cost < np.inf) & (floors > (self._best.cost + _FAR_BEHIND * self._scale)[:, None])
        passed = np.abs(high.cumsum(axis=1) - (high & (columns <= best)).sum(axis=1, keepdims=True))
        beyond = np.maximum(losers, passed * (trials.cost == np.inf)) >= (_SMALL_PATIENCE if self._traits.small else 1)
        return beyond & ~((columns < best) & (trials.cost < (self._best.cost - self._material)[:, None]))

    def _stronger_neighbour(self) -> np.ndarray:
        return self._neighbour(1)

    def _weaker_neighbour(self) -> np.ndarray:
        return self._neighbour(-1)

    def _neighbour(self, side: int) -> np.ndarray:
        """A strength beside the best where a check may find a lower cost. ``side`` is 1 for stronger, or −1.

        It is wanted if ALO was materially off at the best, or the problem is small. If the nearest check on that side
        is over twice the spacing away, it is one spacing from the best. If that check is nearer, and its cost is
        materially higher, it is halfway there.

        It must lie within the range of the trials. The exception is below the weakest, if the checked costs are still
        falling and ALO's rise there is within twice its error.
        """
        trials, best, material = self._trials, self._best, self._material
        misled = np.abs(_correction(best)) > (1 if self._jagged else 3) * material
        doubted = (best.refitted > 0) & (best.cost < np.inf) & (misled | self._traits.small)
        if not doubted.any():
            return np.full(len(doubted), np.nan)
        found, strongest, weakest = self._nearest_check(side), trials.first.strength, trials.last.strength
        distance = np.nan_to_num(np.abs(np.log10(found.strength / best.strength)), nan=np.inf, posinf=np.inf)
        finest = np.where((weakest < best.strength) & (best.strength < strongest), self._finest, self._spacing)
        far = distance > 2.01 * self._spacing
        steep = (distance > 1.99 * finest) & (found.cost - best.cost > material / 2)
        strengths = best.strength * 10 ** (side * np.where(far, self._spacing, distance / 2))
        if self._given:
            return np.where(doubted & (far | steep), self._nearest_given(strengths, side, found), np.nan)
        other = self._nearest_check(-side)
        falling = (other.cost - best.cost > material) & (other.loss > best.loss) & (other.cost < np.inf)
        error, rise = np.abs(_correction(best)), trials.last.cost - best.cost
        falling &= ~((error < _FAR_BEHIND * self._scale) & (2 * error < rise) & (rise < np.inf))
        allowed = (strengths <= strongest) & ((strengths >= weakest) | (falling & (strengths > self._least)))
        return np.where(doubted & (far | steep) & allowed, strengths, np.nan)

    def _nearest_check(self, side: int) -> Trials:
        """The check nearest to the best, among the stronger trials if ``side`` is 1, and the weaker if it is −1."""
        steps = side * (self._place[:, None] - self._columns)
        nearest = np.where(self._checked & (steps > 0), steps, len(self._columns)).min(axis=1)
        return self._trials.at(self._place - side * nearest)

    def _nearest_given(self, strengths: np.ndarray, side: int, check: Trials) -> np.ndarray:
        """The trial that is nearest to a strength, among those between the best and the next check on that side."""
        given = side * self._trials.strength
        between = (given > side * self._best.strength[:, None]) & ~(given >= side * check.strength[:, None])
        targets = np.log10(np.maximum(strengths, np.finfo(float).tiny))
        distances = np.where(between, np.abs(self._positions - targets[:, None]), np.inf)
        return np.where(between.any(axis=1), self._trials.at(distances.argmin(axis=1)).strength, np.nan)

    def _above_top(self) -> np.ndarray:
        """Half a decade above the strongest trial, while the null model's ALO is the least and its checks differ.

        At the top strength of all the rows, columns can still enter the refits, which raises the exact cost. Further up
        they cannot.
        """
        first, second = self._trials.first, self._trials.at(np.ones_like(self._place))
        if self._given or not self._traits.sparse:
            return np.full(len(first.cost), np.nan)
        hopeful = np.where(first.checked, first.plain, first.cost) < self._best.cost - self._material / 2
        same = first.checked & second.checked & ~(np.abs(first.cost - second.cost) > 1e-3 * self._material)
        within = first.strength < 1e6 * self._start
        return np.where(hopeful & within & ~(same & (first.strength > self._start)), 10**0.5 * first.strength, np.nan)

    def _below_null(self) -> np.ndarray:
        """The best trial that has active columns, if the rows are coupled and only the null model has been checked.

        The null model's check says nothing of ALO's error below it, where wide survival data have their small gain.
        """
        trials, null = self._trials, self._trials.first
        if not (self._jagged and self._traits.coupled):
            return np.full(len(null.cost), np.nan)
        others = trials.df > null.df[:, None] + 0.5
        close = others & (trials.cost < (self._best.cost + _FAR_BEHIND * self._scale)[:, None])
        wanted = close.any(axis=1) & ~(others & self._checked).any(axis=1)
        return np.where(wanted, trials.at(np.where(close, trials.cost, np.inf).argmin(axis=1)).strength, np.nan)


def _correction(trials: Trials) -> np.ndarray:
    """What a check added to ALO, or 0 unless both are known."""
    correction = trials.cost - trials.plain
    return np.where(np.isfinite(correction), correction, 0)


def _carried(values: np.ndarray) -> np.ndarray:
    """Each NaN replaced by the last number before it in its row, if there is one."""
    places = np.maximum.accumulate(~np.isnan(values) * np.arange(values.shape[1]), axis=1)
    return values[np.arange(len(values))[:, None], places]

"""The search for a strength, for any number of problems at once: each round tries one for all that are not done.

A problem walks down from a landmark and then up, until the rules in `stopping` end each walk. It then refines every
local minimum that could be the lowest. Only values are used: under an ℓ1 penalty the risk jumps as columns enter, and
its slope between jumps misleads.
"""

from collections.abc import Callable

import numpy as np

from .curves import Curves, Landmarks, Spacing, Traits, Trials
from .stopping import WeakEnd, at_ends, is_level, is_strong_enough

LIMITS = (None, "strongest", "weakest")
"""The values of `Tuned.limit`. `Search.limits` returns indices into this."""
_MOST_REFINEMENTS = 40
_FEW_COLUMNS = 10
_LATTICE = 2.0**-30
"""Positions, in decades from the start, are rounded to multiples of this, so that equal ones give equal strengths."""


class Search:
    """Chooses the strengths to try, and holds their `Trials`. A problem whose start is not positive gets none.

    Attributes
    ----------
    whole
        Whether to walk up until the fit stops changing, even where no stronger penalty can be the best.
    given
        Whether the strengths were given, so that no others may be tried.
    """

    def __init__(self, curves: Curves, whole: bool = False) -> None:
        self.curves, self.traits, self.trials = curves, curves.traits, Trials.none(curves.count)
        self.landmarks = Landmarks(*np.asarray(curves.landmarks(), np.float64).T)
        self.whole, self.given = whole, False
        # The degrees of freedom at which the score test last found a signal, and the strength at which it found none.
        self._signal_df, self._cleared = np.zeros(curves.count), np.full(curves.count, np.nan)

    def run(self, refines: bool = True) -> None:
        """Walk down and up from each problem's start and then, if it ``refines``, refine the local minima."""
        start = self.landmarks.start
        if (index := np.flatnonzero((start > 0) & (start < np.inf))).size:
            self._walk(index, start[index], np.full(len(index), -self.curves.spacing.stride), self._may_end_down)
            self.explore(index)
        if refines:
            self._refine(index)

    def try_all(self, strengths: np.ndarray) -> None:
        """In place of `run`: try these descending strengths for every problem."""
        self.given, index = True, np.arange(self.curves.count)
        while len(strengths):
            offered = np.tile(strengths[: self.curves.spacing.batch], (len(index), 1))
            scores = self.curves.scores(index, offered)
            self.trials.add(index, offered[:, : scores.shape[1]], scores)
            strengths = strengths[scores.shape[1] :]

    def visit(self, index: np.ndarray, strengths: np.ndarray) -> None:
        """Try one strength for each of some problems."""
        self.trials.add(index, strengths[:, None], self.curves.scores(index, strengths[:, None]))

    @np.errstate(all="ignore")
    def explore(self, index: np.ndarray) -> np.ndarray:
        """Walk down and then up, until the stopping rules hold. Returns the problems that got new trials."""
        if self.given or not index.size:
            return index[:0]
        counts, some = self.trials.counts[index], index
        while (some := some[~self._ends_down(some)]).size:
            weakest, strides = self._next_down(self.trials.take(some))
            self._walk(some, self._moved(some, weakest, strides), strides, self._may_end_down)

        some = index[:0] if self.traits.exact_start else index
        while some.size and (some := some[~self._ends_up(self.trials.take(some), some)]).size:
            strides = np.full(len(some), 1 / 2 if self.traits.sparse else self.curves.spacing.stride)
            self._walk(some, self._moved(some, self.trials.strength[some, 0], strides), strides, self._ends_up)
        return index[self.trials.counts[index] > counts]

    @np.errstate(all="ignore")
    def unhindered(self) -> np.ndarray:
        """Which problems' searches no failure has cut short. A batch passes the others to the general solver."""
        trials, counts = self.trials, self.trials.counts
        failures = (trials.tried & (trials.cost == np.inf)).sum(axis=1)
        sound, last = (counts > 0) & (failures == 0), trials.last
        blocked = np.flatnonzero((failures == 1) & (last.cost == np.inf) & ~last.checked)
        if blocked.size and not self.given:
            marks = self._marks(blocked)
            # Rounding ends a walk some decades above the weak landmark.
            end = WeakEnd(trials.take(blocked).without_last(), marks._replace(weak=1e4 * marks.weak), self.traits)
            sound[blocked] = end.is_near_enough()
        return sound

    @np.errstate(all="ignore")
    def limits(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Which end of its range each chosen strength is at, as a place in `LIMITS`."""
        trials = self.trials.take(index)
        chosen = trials.at(trials.place_of(strengths))
        if not self.given:
            return np.select(list(at_ends(trials, chosen, self.traits)), [1, 2], 0)
        is_choice = (trials.counts > 1) & (chosen.cost < np.inf) & (strengths > 0)
        return is_choice * np.select([strengths == trials.first.strength, strengths == trials.last.strength], [1, 2], 0)

    @np.errstate(all="ignore")
    def _walk(
        self,
        index: np.ndarray,
        starts: np.ndarray,
        strides: np.ndarray,
        ends: Callable[[Trials, np.ndarray], np.ndarray],
    ) -> None:
        """One round of a walk: offer each problem a batch of strengths from its start, ``strides`` decades apart.

        Any that follow the first strength at which the walk ``ends`` are dropped.
        """
        strengths = starts[:, None] * 10 ** (strides[:, None] * np.arange(self.curves.spacing.batch))
        scores = self.curves.scores(index, strengths)
        strengths = strengths[:, : (size := scores.shape[1])]
        if size > 1:
            # Each prefix of the new strengths is judged as if it were a problem of its own.
            repeated = np.repeat(index, size)
            prefixes, leading = self.trials.take(repeated), np.where(np.tri(size), strengths[:, None], np.nan)
            prefixes.add(np.arange(len(repeated)), leading.reshape(-1, size), np.repeat(scores, size, axis=0))
            ended = ends(prefixes, repeated).reshape(-1, size)
            strengths = np.where(ended.cumsum(axis=1) > ended, np.nan, strengths)
        self.trials.add(index, strengths, scores)

    def _next_down(self, trials: Trials) -> tuple[np.ndarray, np.ndarray]:
        """The weakest strengths so far, and the strides from them in decades.

        Under a sparse penalty a stride is shortened so that about ``20 + df/6`` columns enter, at the last stride's
        rate.
        """
        spacing, last = self.curves.spacing, trials.last
        if not self.traits.sparse:
            return last.strength, np.full(len(last.df), -spacing.stride)
        before = trials.at(trials.counts - 2)
        per_column = np.log10(before.strength / last.strength) / (last.df - before.df)
        strides = np.where(per_column > 0, per_column * (20 + last.df / 6), np.inf)
        return last.strength, -np.clip(strides, spacing.resolution, spacing.stride)

    def _verdicts(self, trials: Trials, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`WeakEnd.verdicts`. After a score test finds a signal, a sparse walk goes on until the df grow by half.

        Below the weak landmark they may never grow, so there it tests every time.
        """
        ends, unless_signal = WeakEnd(trials, self._marks(index), self.traits).verdicts()
        # Under a penalty that is not convex, a test costs far less than a further strength.
        if self.traits.sparse and not self.traits.nonconvex and unless_signal.any():
            last = trials.last
            unless_signal &= (last.df > 1.5 * self._signal_df[index]) | (last.strength < self.landmarks.weak[index])
        return ends, unless_signal

    def _may_end_down(self, trials: Trials, index: np.ndarray) -> np.ndarray:
        """Which walks down end, or would if the score test found no signal."""
        return np.logical_or(*self._verdicts(trials, index))

    def _ends_down(self, index: np.ndarray) -> np.ndarray:
        """Which walks down end. It runs the score test where that decides."""
        ends, unless_signal = self._verdicts(trials := self.trials.take(index), index)
        if not unless_signal.any():
            return ends
        last = trials.last
        if (untested := unless_signal & (last.strength != self._cleared[index])).any():
            hides = np.zeros(len(index), bool)
            hides[untested] = self.curves.hides_signal(index[untested], last.strength[untested])
            self._signal_df[index[hides]] = last.df[hides]
            unless_signal &= ~hides
        self._cleared[index[unless_signal]] = last.strength[unless_signal]
        return ends | unless_signal

    def _ends_up(self, trials: Trials, index: np.ndarray) -> np.ndarray:
        return is_strong_enough(trials, self._marks(index), self.traits, self.whole)

    @np.errstate(all="ignore")
    def _refine(self, index: np.ndarray) -> None:
        for _ in range(_MOST_REFINEMENTS if index.size else 0):
            trials, spacing = self.trials.take(index), self.curves.spacing
            strengths, moves = _towards_minima(trials, self.traits, spacing)
            if self.traits.sparse:
                strengths, moves = np.where(np.isnan(moves), _below_null(trials, spacing), (strengths, moves))
            wanted = ~np.isnan(moves)
            if not (index := index[wanted]).size:
                return
            self.visit(index, self._moved(index, strengths[wanted], moves[wanted]))

    def _marks(self, index: np.ndarray) -> Landmarks:
        return Landmarks(*(mark[index] for mark in self.landmarks))

    def _moved(self, index: np.ndarray, strengths: np.ndarray, decades: np.ndarray) -> np.ndarray:
        """The strengths times ``10^decades``, rounded to the `_LATTICE`."""
        start = self.landmarks.start[index]
        return start * 10 ** (_LATTICE * np.round((np.log10(strengths / start) + decades) / _LATTICE))


def _below_null(trials: Trials, spacing: Spacing) -> tuple[np.ndarray, np.ndarray]:
    """Where the null model is best: its weakest strength, and the move in decades halfway to the next trial.

    The move is NaN unless many columns entered at that trial, or it failed. A better sparse fit may then lie between.
    """
    first = trials.first
    is_null = np.abs(trials.training_loss - first.training_loss[:, None]) <= 1e-9 * np.abs(first.training_loss[:, None])
    count = is_null.cumprod(axis=1).sum(axis=1)
    null, below = trials.at(count - 1), trials.at(count)
    gap = np.log10(null.strength / below.strength)
    leapt = ~(below.df - null.df <= _FEW_COLUMNS) & (gap > 1.01 * spacing.resolution)
    return null.strength, np.where((trials.cost.argmin(axis=1) < count) & leapt, -gap / 2, np.nan)


def _towards_minima(trials: Trials, traits: Traits, spacing: Spacing) -> tuple[np.ndarray, np.ndarray]:
    """For each problem, the lowest local minimum that is worth refining, and the move from it in decades, or NaN.

    Its *depth* is the cost of its higher neighbour minus its own. It is worth refining if the depth exceeds the
    precision, and a further fall of half the depth would make it the lowest. Where the risk jumps or a neighbour
    failed, only the lowest minimum is refined, by halving its wider gap.
    """
    cost, least = trials.cost, trials.cost.min(axis=1, keepdims=True)
    problem, place = np.nonzero((cost[:, :-2] > cost[:, 1:-1]) & (cost[:, 1:-1] <= cost[:, 2:]) & trials.tried[:, 2:])
    found, own = np.full((2, len(cost)), np.nan), trials.take(problem)
    above, here, below = (own.at(place + shift) for shift in range(3))
    up, down = np.log10(above.strength / here.strength), np.log10(here.strength / below.strength)
    rim, precision = np.maximum(above.cost, below.cost), spacing.precision * np.abs(here.cost - here.training_cost)
    worthwhile = (here.cost - (rim - here.cost) / 2 < least[problem, 0]) & (rim - here.cost > precision)
    worthwhile &= (np.maximum(up, down) >= 1.01 * spacing.resolution) & ~is_level(here.cost, rim, own, traits)
    worthwhile &= (rim < np.inf) | (traits.patience > 0)

    moves = np.where(place + 1 == own.cost.argmin(axis=1), np.where(up > down + 1e-6, up, -down) / 2, np.nan)
    if not traits.sparse:
        moves = np.where(rim < np.inf, _by_cubics(own, here, (up, down), precision, spacing), moves)
    lowest_last = np.argsort(-here.cost, kind="stable")
    chosen = lowest_last[(worthwhile & ~np.isnan(moves))[lowest_last]]
    found[:, problem[chosen]] = here.strength[chosen], moves[chosen]
    return found[0], found[1]


def _by_cubics(
    trials: Trials, here: Trials, gaps: tuple[np.ndarray, np.ndarray], precision: np.ndarray, spacing: Spacing
) -> np.ndarray:
    """The move to the minimum of the cubic through a trial, its two neighbours and the next nearest.

    It is NaN if the gain is negligible.
    """
    offsets = np.where(trials.cost < np.inf, np.log10(trials.strength / here.strength[:, None]), np.nan)
    offsets, costs = (np.pad(each, ((0, 0), (0, 3)), constant_values=np.nan) for each in (offsets, trials.cost))
    # Without both neighbours the cubic would be extrapolated, and the search would creep across the wider gap.
    between = (offsets <= gaps[0][:, None] * (1 + 1e-9)) & (offsets >= -gaps[1][:, None] * (1 + 1e-9))
    # Of two trials that are equally far, rounding must not decide which is used. The lower is.
    rows, nearest = np.arange(len(offsets)), np.lexsort((costs, np.abs(offsets).round(6), ~between))[:, 1:4].T
    x, slopes = offsets[rows, nearest], (costs[rows, nearest] - here.cost) / offsets[rows, nearest]
    # By divided differences, the change over a move t is a·t + b·t² + c·t³. Three trials give a parabola.
    second = (slopes[1:] - slopes[0]) / (x[1:] - x[0])
    c = np.nan_to_num((second[1] - second[0]) / (x[2] - x[1]))
    b = second[0] - c * (x[0] + x[1])
    a = slopes[0] - second[0] * x[0] + c * x[0] * x[1]

    (up, down), step = gaps, spacing.resolution
    stationary = np.nan_to_num(-1 / (b / a + np.sign(a) * np.sqrt((b / a) ** 2 - 3 * c / a)))
    candidates = np.array([np.clip(stationary, -0.9 * down, 0.9 * up), -0.9 * down, 0.9 * up])
    changes = candidates * (a + candidates * (b + candidates * c))
    move = candidates[changes.argmin(axis=0), rows]
    rounded = step * np.round(move / step)
    gains = (
        (-changes.min(axis=0) > precision) & (rounded != 0) & (rounded < up - step / 2) & (rounded > step / 2 - down)
    )
    # A curve through distant points can put its minimum here by chance, so a nearer one is tried.
    distant = np.minimum(up, down) >= max(spacing.stride / 3, 2 * step)
    return np.where(gains, rounded, np.where(distant, np.copysign(spacing.stride / 8, move), np.nan))

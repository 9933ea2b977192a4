"""The line search of many problems in lockstep: in each round, every one that is not done tries one strength.

A problem walks down until its risk has stopped falling and its fit has nothing left to gain, and up until its fit stops
changing or can no longer win. Then it closes in on each dip that could be the lowest. Unlike `LineSearch`, this never
stops short of the weak end, since a batch waits for its slowest member anyway. It gives a problem up at its first
failure, unless that is at the weak end, where the fit has stopped changing or the risk has doubled.
"""

from typing import NamedTuple

import numpy as np

from .._backend.precision import by_precision, eps
from .chunk import Chunk
from .problems import take
from .risk_curve import Point

_STEPS = 64
"""Strengths lie on a lattice of so many to a decade, so that problems on one design often try the same ones."""
_MOST_ROUNDS = 150
_FEW_ROWS = 400
"""On up to so many, a smooth risk can have dips that are only a decade apart."""
_PRECISION = 2e-4
"""A dip is resolved to this share of the gap between the held-out and the training risk."""
_SAME_DF, _SAME_LOSS, _SAME_SPARSE_LOSS = 0.01, 1e-3, 1e-2
"""As in `line_search`."""
_CROWDED = 0.85
"""ALO says nothing of a sparse fit with more columns per row."""


class Kind(NamedTuple):
    """What the problems have in common."""

    rows: int
    sparse: bool
    arbitrary_level: bool

    @property
    def stride(self) -> int:
        return _STEPS // (8 if self.sparse else 2 if self.rows <= _FEW_ROWS else 1)


class Trials(NamedTuple):
    """Each field of a `Point`, as (problems, trials): strongest first, and NaN after a problem's last."""

    strength: np.ndarray
    cost: np.ndarray
    loss: np.ndarray
    floor: np.ndarray
    training_cost: np.ndarray
    training_loss: np.ndarray
    df: np.ndarray

    @classmethod
    def of(cls, points: list[list[Point]]) -> tuple["Trials", np.ndarray]:
        """From each problem's points. Also how many rows were refitted at each."""
        table = np.full((len(points), max(map(len, points)), len(cls._fields) + 1), np.nan)
        for own, rows in zip(points, table, strict=True):
            rows[: len(own)] = [point[: len(cls._fields) + 1] for point in own]
        *fields, refitted = np.moveaxis(table, 2, 0)
        return cls(*fields), refitted

    @property
    def counts(self) -> np.ndarray:
        return np.count_nonzero(~np.isnan(self.strength), axis=1)

    @property
    def best(self) -> "Trials":
        """Each problem's trial of least cost; among equals, the strongest."""
        return self.at(np.argmin(np.nan_to_num(self.cost, nan=np.inf), axis=1))

    def at(self, places: np.ndarray | int) -> "Trials":
        """One trial of each problem."""
        places = np.clip(places, 0, self.cost.shape[1] - 1)
        return Trials(*(field[np.arange(len(field)), places] for field in self))

    def points(self, number: int) -> list[Point]:
        """Those of one problem."""
        table = np.array([field[number] for field in self]).T
        return [Point(*trial) for trial in table[~np.isnan(table[:, 0])].tolist()]

    def limits(self, strengths: np.ndarray, refitted: np.ndarray) -> np.ndarray:
        """`LineSearch.limit` of each problem's chosen strength, as a place in `LIMITS`."""
        chosen, first = self.at(np.nanargmin(np.abs(self.strength - strengths[:, None]), axis=1)), self.at(0)

        def is_at(end: Trials) -> np.ndarray:
            tied = _is_level(chosen.cost, end.cost) | (np.abs(chosen.cost - end.cost) <= eps() * np.abs(first.cost))
            tied |= refitted & (np.abs(chosen.training_loss - end.training_loss) <= 1e-4 * np.abs(end.training_loss))
            return tied & (np.abs(chosen.df - end.df) < _SAME_DF)

        return np.select([is_at(first), is_at(self.at(self.counts - 1))], [1, 2], 0)


@np.errstate(all="ignore")
def search(chunk: Chunk, kind: Kind) -> tuple[Trials, np.ndarray]:
    """The trials, and which problems came to an end."""
    start, strong, weak, full_df = chunk.landmarks().astype(np.float64).T
    table, sound = np.zeros((len(Trials._fields), chunk.count, 0)), (start > 0) & (start < np.inf)
    wanted, down, blocked = np.where(sound, 0, np.nan), np.full(chunk.count, np.nan), np.zeros(chunk.count, bool)
    for _ in range(_MOST_ROUNDS):
        latest, failed = _tried(chunk, start * 10 ** (wanted / _STEPS))
        blocked |= failed & (wanted == down)
        sound &= ~failed | (wanted == down)
        table = np.concatenate([table, latest[..., None]], axis=2)
        trials = Trials(*np.take_along_axis(table, np.argsort(-table[:1], axis=2), axis=2))

        positions = np.round(_STEPS * np.log10(trials.strength / start[:, None]))
        down, up = np.fmin.reduce(positions, axis=1) - kind.stride, positions[:, 0] + kind.stride
        weak_enough = _is_weak_enough(trials, kind, weak, full_df, blocked)
        sound &= weak_enough | ~blocked
        wanted = np.select([~weak_enough, ~_is_strong_enough(trials, kind, strong)], [down, up], np.nan)
        if (walked := sound & np.isnan(wanted)).any():
            wanted[walked] = _refinements(take(trials, walked), positions[walked], kind)
        wanted[~sound] = np.nan
        if np.isnan(wanted).all():
            break
    return trials, sound & np.isnan(wanted)


@np.errstate(all="ignore")
def try_all(chunk: Chunk, strengths: np.ndarray) -> tuple[Trials, np.ndarray]:
    """In place of a search: every problem's trials of these descending strengths, and which had no failure."""
    chunk.landmarks()
    trials, failed = zip(*(_tried(chunk, np.full(chunk.count, strength)) for strength in strengths), strict=True)
    return Trials(*np.stack(trials, axis=2)), ~np.any(failed, axis=0)


def _tried(chunk: Chunk, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A trial of each problem that has a strength, as a column of `Trials`, and which of them failed."""
    index, latest = np.flatnonzero(~np.isnan(strengths)), np.full((len(Trials._fields), chunk.count), np.nan)
    if index.size:
        latest[:, index] = np.vstack([strengths[index], chunk.scores(index, strengths[index]).T])
    succeeded = np.isfinite(latest).all(axis=0)
    return np.where(succeeded, latest, np.nan), ~succeeded & ~np.isnan(strengths)


def _is_weak_enough(
    trials: Trials, kind: Kind, weak: np.ndarray, full_df: np.ndarray, blocked: np.ndarray
) -> np.ndarray:
    """A problem is ``blocked`` if the next weaker strength has failed."""
    counts = trials.counts
    first, earlier, before, last = (trials.at(place) for place in (0, counts - 3, counts - 2, counts - 1))
    falling = _is_falling(earlier.loss, before.loss, last.loss, last.training_loss, blocked)
    falling |= _is_falling(earlier.cost, before.cost, last.cost, last.training_cost, blocked)
    # A failure far above ``weak`` may come before a column of small scale has been let in.
    faint = last.strength < weak * np.where(blocked, by_precision(1e4, 1e2), 1)
    least = np.fmin.reduce(trials.loss, axis=1)
    overfitted = blocked & (last.loss - least > np.abs(least))

    left = last.training_loss / np.fmin(first.training_loss, least)
    matched = (
        (left >= 0) & (left < (_SAME_SPARSE_LOSS if kind.sparse else _SAME_LOSS)) & (faint | (not kind.arbitrary_level))
    )
    full = last.df > full_df - np.clip(full_df / 100, 0.05, 0.5)
    crowded = kind.sparse & (last.df > _CROWDED * kind.rows)
    moved = np.abs(last.training_loss - first.training_loss)
    settled = faint & (np.abs(last.training_loss - before.training_loss) <= _SAME_LOSS * kind.stride / _STEPS * moved)
    return (counts >= 3) & ~falling & (matched | full | crowded | settled | overfitted)


def _is_falling(
    earlier: np.ndarray, before: np.ndarray, last: np.ndarray, training: np.ndarray, blocked: np.ndarray
) -> np.ndarray:
    """Where it is ``blocked``, a fall that halves at each step is over if it has less to gain than `_PRECISION`."""
    fall = before - last
    fading = (2 * fall < earlier - before) & (fall < _PRECISION * np.abs(last - training))
    return _is_below(last, before) & ~(blocked & fading)


def _is_strong_enough(trials: Trials, kind: Kind, strong: np.ndarray) -> np.ndarray:
    first, second = trials.at(0), trials.at(1)
    # The training risk bounds the held-out risk from below, and only grows with the strength.
    hopeless = (first.training_cost > trials.best.cost) & (first.cost > trials.best.cost)
    same_loss = by_precision(1e-9, 1e-5) if kind.sparse else _SAME_LOSS
    still = np.abs(first.training_loss - second.training_loss) <= same_loss * np.abs(first.training_loss)
    still &= (np.abs(first.df - second.df) < _SAME_DF / 2) & (first.strength > strong)
    return (trials.counts >= 4) & (hopeless | still)


def _refinements(trials: Trials, positions: np.ndarray, kind: Kind) -> np.ndarray:
    """For each problem, where to go in the lowest dip that is neither resolved nor hopeless. NaN if it has none."""
    cost, least = trials.cost, trials.best.cost[:, None]
    above, here, below = cost[:, :-2], cost[:, 1:-1], cost[:, 2:]
    depth, precision = np.maximum(above, below) - here, _PRECISION * np.abs(cost - trials.training_cost)[:, 1:-1]
    hopeful = here == least if kind.sparse else here - depth / 2 < least
    problem, place = np.nonzero(
        (above > here) & (here <= below) & hopeful & (depth > precision) & ~_is_level(here, here + depth)
    )

    offsets = positions[problem] - positions[problem, place + 1, None]
    up, down = offsets[np.arange(len(place)), place], offsets[np.arange(len(place)), place + 2]
    if kind.sparse:
        moves = np.where(np.maximum(up, -down) > 2, np.where(up > -down, up, down) // 2, np.nan)
    else:
        moves, gains = _least_of_cubics(offsets, cost[problem], up, down, kind.stride)
        # A curve through distant points can put its minimum here by chance.
        nearby = np.where(np.minimum(up, -down) <= kind.stride // 8, np.nan, np.copysign(kind.stride // 8, moves))
        moves = np.where(gains > precision[problem, place], moves, nearby)

    wanted, lowest_last = np.full(len(cost), np.nan), np.argsort(-here[problem, place])
    chosen = lowest_last[~np.isnan(moves[lowest_last])]
    wanted[problem[chosen]] = (positions[problem, place + 1] + moves)[chosen]
    return wanted


def _least_of_cubics(
    offsets: np.ndarray, costs: np.ndarray, up: np.ndarray, down: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Through the 4 trials nearest to each dip: the best move between its neighbours, and what that should gain."""
    nearest = np.argsort(np.abs(offsets), axis=1)[:, :4]
    offsets, costs = (np.take_along_axis(array, nearest, axis=1) for array in (offsets, costs))
    powers, moves = np.arange(1, 4), np.arange(-stride, stride + 1)
    cubics = np.linalg.solve((offsets[:, 1:, None] / stride) ** powers, (costs[:, 1:] - costs[:, :1])[..., None])[
        ..., 0
    ]
    changes = np.where(
        (moves > down[:, None]) & (moves < up[:, None]), cubics @ (moves / stride) ** powers[:, None], np.inf
    )
    return moves[np.argmin(changes, axis=1)], -changes.min(axis=1, initial=0)


def _is_level(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs(a - b) <= by_precision(1e-5, 1e-4) * np.minimum(np.abs(a), np.abs(b))


def _is_below(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a < b) & ~_is_level(a, b)

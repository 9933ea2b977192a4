"""The strengths that have been tried for each of many problems, and their scores."""

import numpy as np

from .curves import SCORES

_EMPTY = np.array([np.nan, np.inf, np.inf, np.inf, np.nan, np.nan, np.nan, np.nan, np.nan])
"""The fields of a place that holds no trial."""
_COSTS = slice(1, 4)


class Trials:
    """Each field is (problems, trials), strongest first and padded at the end. After `at` it is (problems,).

    Attributes
    ----------
    strength
        NaN in the padding.
    cost, loss, floor, training_cost, training_loss, df, refitted
        As in `SCORES`. The first three are infinite where the risk failed, and in the padding.
    plain
        The cost before the trial was checked, or NaN if it has not been.
    """

    def __init__(self, table: np.ndarray) -> None:
        self._hold(table)

    @classmethod
    def none(cls, count: int) -> "Trials":
        return cls(np.tile(_EMPTY[:, None, None], (1, count, 1)))

    def _hold(self, table: np.ndarray) -> None:
        self._table = table
        self.strength, self.cost, self.loss, self.floor = table[:4]
        self.training_cost, self.training_loss, self.df, self.refitted, self.plain = table[4:]

    @property
    def tried(self) -> np.ndarray:
        return ~np.isnan(self.strength)

    @property
    def checked(self) -> np.ndarray:
        return ~np.isnan(self.plain)

    @property
    def counts(self) -> np.ndarray:
        return self.tried.sum(axis=1)

    @property
    def first(self) -> "Trials":
        return Trials(self._table[..., 0])

    @property
    def last(self) -> "Trials":
        return self.at(self.counts - 1)

    @property
    def best(self) -> "Trials":
        """The trial of least cost; among equals, the strongest."""
        return self.at(self.cost.argmin(axis=1))

    def at(self, places: np.ndarray) -> "Trials":
        """One trial of each problem. A place outside the table gives padding."""
        inside = (places >= 0) & (places < self.cost.shape[1])
        return Trials(np.where(inside, self._table[:, np.arange(len(places)), places * inside], _EMPTY[:, None]))

    def place_of(self, strengths: np.ndarray) -> np.ndarray:
        """Of one strength of each problem, or of the next weaker trial if it has not been tried."""
        return (self.strength > strengths[:, None]).sum(axis=1)

    def take(self, index: np.ndarray) -> "Trials":
        """A copy of some problems' trials."""
        return Trials(self._table[:, index])

    def without_last(self) -> "Trials":
        table = self._table.copy()
        table[:, np.arange(len(self.cost)), self.counts - 1] = _EMPTY[:, None]
        return Trials(table)

    def add(
        self, index: np.ndarray, strengths: np.ndarray, scores: np.ndarray, plain: np.ndarray | float = np.nan
    ) -> None:
        """From (problems, k) strengths and their scores. NaN is no strength, and a single one may replace a trial."""
        new = np.empty((len(_EMPTY), *strengths.shape))
        new[0], new[1 : len(SCORES) + 1], new[-1] = strengths, scores.transpose(2, 0, 1), plain
        new[_COSTS] = np.where(np.isfinite(new[_COSTS]), new[_COSTS], np.inf)
        new[:, np.isnan(strengths)] = _EMPTY[:, None]

        own = self.strength[index]
        free = ((own != strengths[:, :1]) & ~np.isnan(own)).cumprod(axis=1).sum(axis=1)
        places = free[:, None] + np.arange(strengths.shape[1])
        if (lack := places.max() + 1 - own.shape[1]) > 0:
            self._hold(np.concatenate([self._table, np.tile(_EMPTY[:, None, None], (1, len(self.cost), lack))], axis=2))
        self._table[:, index[:, None], places] = new

        if (unsorted := index[(own < strengths[:, :1]).any(axis=1)]).size:
            order = np.argsort(-self.strength[unsorted], axis=1, kind="stable")
            for field in self._table:
                field[unsorted] = field[unsorted[:, None], order]

    def history(self, sign: float) -> np.ndarray:
        """(4, problems, trials): the strength, the risk or NaN, the degrees of freedom, and the rows refitted."""
        risks = np.where(self.cost < np.inf, sign * self.cost, np.nan)
        refitted = np.where(self.tried, np.nan_to_num(self.refitted), np.nan)
        return np.array([self.strength, risks, self.df, refitted])[..., : self.counts.max()]

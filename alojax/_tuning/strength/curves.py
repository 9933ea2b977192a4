"""`Curves`, the interface between the search for a strength and the problems, and `Trials`, the search's record.

Throughout, ``index`` lists some of the problems in ascending order. Other arguments and results are NumPy arrays whose
first axis follows it. A *cost* is the metric's risk, signed so that lower is better. A *loss* is the risk by the
default metric. A *decade* is a factor of 10 in the strength. A *walk* tries strengths at equal ratios in one direction.
"""

from typing import NamedTuple, Protocol

import numpy as np

from ..._risk.results.explanation import LOG_ODDS
from ..._solvers.problem import Problem
from .review import is_small

SCORES = ("cost", "loss", "floor", "training_cost", "training_loss", "df", "refitted")
"""The last axis of `Curves.scores`.

``floor`` is how low the cost could be if ALO overstates it. ``refitted`` counts the rows whose predictions come from
refits, and is 0 for ALO. The first three are NaN or infinite where the risk failed, and all are NaN where the fit did.
"""
_FEW_ROWS = 400
"""On up to so many rows, a smooth risk can have local minima that are only a decade apart."""
_EMPTY = np.array([np.nan, np.inf, np.inf, np.inf, np.nan, np.nan, np.nan, np.nan, np.nan])
"""The fields of `Trials` at a place that holds no trial."""
_COSTS = slice(1, 4)


class Traits(NamedTuple):
    """The properties of the problems that the search's rules depend on. All problems of one search share them.

    Attributes
    ----------
    rows, outputs
        Of one problem.
    sparse
        Whether the penalty has a kink, so that the risk jumps as columns enter and the fit is constant above some
        strength, the *top strength*.
    kinked, arbitrary_level, coupled
        Whether the loss has a kink, holds an arbitrary constant, or couples the rows.
    small
        Whether refitting every row costs next to nothing.
    exact_start
        Whether `Landmarks.start` is a sparse penalty's top strength, and not only near it.
    iterative
        Whether fits are by conjugate gradients, whose cost grows as the penalty weakens.
    patience
        Over how many decades fits must fail to end a walk. With 0, a problem's search ends at its first failure. That
        is for batches, whose failed members are searched again alone.
    nonconvex
        Whether the penalty is only weakly convex.
    log_odds
        Whether the predictions are log-odds, which diverge as the penalty weakens if any classes can be separated.
    """

    rows: int
    outputs: int
    sparse: bool
    kinked: bool
    arbitrary_level: bool
    coupled: bool
    small: bool
    exact_start: bool = False
    iterative: bool = False
    patience: float = 0.0
    nonconvex: bool = False
    log_odds: bool = False

    @classmethod
    def of(cls, problem: Problem, sparse: bool) -> "Traits":
        rows, loss = problem.design.rows, problem.loss
        coupled, small = problem.coupling is not None, is_small(problem)
        traits = cls(rows, problem.outputs or 1, sparse, loss.kinked, loss.arbitrary_level, coupled, small)
        return traits._replace(log_odds=type(loss.link) in LOG_ODDS)


class Landmarks(NamedTuple):
    """Reference strengths for each problem, which scale with the units of X and y so that the search need not.

    Attributes
    ----------
    start
        Where to begin. For a sparse penalty, at or near its top strength.
    strong, weak
        Above the first or below the second, a fit that has stopped changing is assumed never to change again.
    full_df
        The most degrees of freedom that a fit can have.
    """

    start: np.ndarray
    strong: np.ndarray
    weak: np.ndarray
    full_df: np.ndarray


class Spacing(NamedTuple):
    """How closely to search, which depends on what a strength costs.

    Attributes
    ----------
    stride, resolution
        In decades: the step of a walk, and the least distance between strengths. If both are powers of 2, a smooth
        penalty is tried only at ``start · 10^(k · resolution)``, so problems with one start share many strengths.
    precision
        A local minimum is resolved to this share of the gap between the held-out and the training cost.
    batch
        How many strengths of one problem `Curves.scores` is offered at once.
    """

    stride: float
    resolution: float
    precision: float
    batch: int = 1

    @classmethod
    def in_lockstep(cls, traits: Traits) -> "Spacing":
        """The spacing for many problems that are solved as one batch."""
        if traits.sparse:
            return cls(1 / 8, 1 / 32, 2e-4)
        return cls(1 / 2 if traits.rows <= _FEW_ROWS else 1.0, 1 / 64, 2e-4)


class Checked(NamedTuple):
    """The outcome of `Curves.check`.

    Attributes
    ----------
    plain
        (problems, `SCORES`), before any refit.
    cost, loss
        After the refits. NaN or infinite where the fit or a refit failed.
    refitted
        How many rows were refitted.
    scale
        What errors in the cost are relative to. It is read only where the cost is below the one to beat.
    """

    plain: np.ndarray
    cost: np.ndarray
    loss: np.ndarray
    refitted: np.ndarray
    scale: np.ndarray


class Curves(Protocol):
    """The risks of ``count`` problems as functions of their strengths. ``spacing`` is read anew in each round."""

    count: int

    @property
    def traits(self) -> Traits: ...

    @property
    def spacing(self) -> Spacing: ...

    def landmarks(self) -> np.ndarray:
        """(count, 4): ``start``, ``strong``, ``weak`` and ``full_df``, as in `Landmarks`. It is called first."""
        ...

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Evaluate the first k ≥ 1 of (problems, m) strengths, where m ≤ ``spacing.batch``.

        Returns (problems, k, `SCORES`).
        """
        ...

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Whether the columns that the penalty still excludes explain the residuals beyond chance, by Rao's score test.

        It is called for sparse or iterative problems, at the weakest strength tried, before a walk is ended early. True
        is always safe, and makes the walk go on.
        """
        ...

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        """Solve each problem at one strength, which may be new, and refit until its risk is within the tolerance.

        It may stop refitting a problem whose cost is sure to exceed ``to_beat``. With no tolerance it only solves.
        """
        ...

    def keep(self, index: np.ndarray) -> None:
        """Store the last `check` as the result of these problems, all of which took part in it."""
        ...


class Trials:
    """The strengths that have been tried for each problem, and their scores.

    Each field is (problems, trials), strongest first and padded at the end. After `at` it is (problems,).

    Attributes
    ----------
    strength
        NaN in the padding.
    cost, loss, floor, training_cost, training_loss, df, refitted
        As in `SCORES`. The first three are infinite where the risk failed, and in the padding.
    plain
        The cost before the trial was checked by refits, or NaN if it has not been.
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
        """The place of one strength for each problem, or that of the next weaker trial if it has not been tried."""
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
        """Insert (problems, k) strengths with their scores, in order. A strength that is NaN is skipped.

        With k = 1, a strength that was tried before replaces its trial.
        """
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

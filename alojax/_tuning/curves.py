"""All that the search for a strength, and the check of its choice, ask of the problems.

Throughout, ``index`` lists some of the problems in ascending order. Other arguments and results are NumPy arrays whose
first axis follows it. A *cost* is the metric's risk, signed so that lower is better. A *loss* is the risk by the
default metric.
"""

from typing import NamedTuple, Protocol

import numpy as np

from .._solvers.problem import Problem
from .review import is_small

SCORES = ("cost", "loss", "floor", "training_cost", "training_loss", "df", "refitted")
"""The last axis of `Curves.scores`.

``floor`` is how low the cost could be if ALO overstates it. ``refitted`` counts the rows whose predictions come from
refits, and is 0 for ALO. The first three are NaN or infinite where the risk failed, and all are NaN where the fit did.
"""
_FEW_ROWS = 400
"""On up to so many rows, a smooth risk can have local minima that are only a decade apart."""


class Traits(NamedTuple):
    """What the problems have in common.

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
        Whether a sparse penalty's first landmark is its top strength, and not only near it.
    iterative
        Whether fits are by conjugate gradients, whose cost grows as the penalty weakens.
    patience
        Over how many decades fits must fail to end a walk. With 0, a problem's search ends at its first failure, which
        suits a solver that has a more careful one to fall back on.
    nonconvex
        Whether the penalty is only weakly convex.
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

    @classmethod
    def of(cls, problem: Problem, sparse: bool) -> "Traits":
        rows, loss = problem.design.rows, problem.loss
        coupled = problem.coupling is not None
        return cls(rows, problem.outputs or 1, sparse, loss.kinked, loss.arbitrary_level, coupled, is_small(problem))


class Landmarks(NamedTuple):
    """Where on the axis of strengths each problem's behaviour changes, whatever the units of X and y.

    Attributes
    ----------
    start
        Where to begin. For a sparse penalty, at or near its top strength.
    strong, weak
        Beyond these, a stretch over which the fit does not change is taken to go on for ever.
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
        """For many problems that are solved side by side."""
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
        """(count, 4), and asked for first: ``start``, ``strong``, ``weak`` and ``full_df``, as in `Landmarks`."""
        ...

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """From (problems, m) strengths, where m ≤ ``spacing.batch``, to (problems, k, `SCORES`) for the first k ≥ 1."""
        ...

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Whether the columns that are still held back explain the residuals beyond chance, by Rao's score test.

        It is asked only of sparse or iterative problems, at the weakest strength that each has tried, before a walk is
        ended early. True is always safe, and makes the walk go on.
        """
        ...

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        """Solve each problem at one strength, which may be new, and refit until its risk is within the tolerance.

        It may stop refitting a problem whose cost is sure to exceed ``to_beat``. With no tolerance it only solves.
        """
        ...

    def keep(self, index: np.ndarray) -> None:
        """Make the last `check` the result of these problems, all of which took part in it."""
        ...

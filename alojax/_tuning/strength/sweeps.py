"""Solve one problem at many strengths, sharing work between them, and score the ALO predictions for a search.

Such a solver is a `Sweep`, and `sweep_for` picks one.
"""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from ..._backend.arrays import Array
from ..._backend.precision import as_floats
from ..._backend.threads import serial_blas
from ..._data.rows import row_sums
from ..._data.status import Status
from ..._linalg.device_design import DeviceDesign
from ..._linalg.factor import Factor
from ..._linalg.matrix_free import Probing, without_noise
from ..._risk.leave_out import from_path_solutions, from_specialized, is_accurate, is_exact, leave_out
from ..._risk.refits.priority import shortened
from ..._risk.refits.refit import has_fast_path
from ..._risk.refits.support_changes import support_changes
from ..._risk.scoring import Rows, Scorer
from ..._solvers.kinked.envelope import Multipliers
from ..._solvers.l1.homotopy import Homotopy
from ..._solvers.local_model import LocalModel, PathSolutions
from ..._solvers.newton import cold_start, point_at
from ..._solvers.optimum import Solution, Start, examine, from_scratch, solve
from ..._solvers.options import FAST, Options, is_matrix_free, uses_float32
from ..._solvers.problem import Problem
from ..._solvers.smooth import spectral
from ..._solvers.specialized import specialized_for
from ...penalties._forms import L1

_WARM = np.array(False)
_PATIENCE = 2
"""The fast path is not tried below a strength once it has failed at so many stronger ones, which are easier."""
_FEW_UNDETERMINED = 0.05
"""A search goes on if at most this share of the rows have no ALO prediction."""
_MOST_UNDETERMINED = 200
"""If more rows than this have no ALO prediction, the fit interpolates, and is not worth a check by refits."""


class SweepFits(NamedTuple):
    """Solutions and their ALO predictions, with a leading axis over the strengths."""

    theta: Array
    status: Array
    rows: Rows
    multipliers: Multipliers | None = None


class SolvedStrengths(NamedTuple):
    """A ``batch`` of which the first ``size`` entries are valid. ``factor(strength)`` gives the Hessian's, if known."""

    batch: SweepFits
    size: int
    factor: Callable[[float], Factor | None] = lambda strength: None


class Sweep(Protocol):
    """A solver that reuses its work at other strengths.

    Attributes
    ----------
    batch
        How many strengths one call can take. If more than 1, a further strength costs little.
    """

    batch: int

    def at(self, strengths: np.ndarray) -> SolvedStrengths:
        """Solve at the first strength and perhaps some that follow."""
        ...


def sweep_for(general: "NewtonSweep") -> Sweep:
    """The fastest sweep that applies."""
    problem = general.problem
    if not problem.design.is_dense or is_matrix_free(problem, general.options):
        return general
    if problem.regular and problem.quadratic and not isinstance(problem.form, L1):
        return SpectralSweep(general)
    # The path has a step for each knot, and each would wait for a device. There Newton's method takes far fewer.
    return HomotopySweep(general) if has_knots(problem) and not isinstance(problem.design, DeviceDesign) else general


def has_knots(problem: Problem) -> bool:
    """Whether the solution is piecewise linear in the strength."""
    return problem.regular and isinstance(problem.form, L1) and problem.quadratic and not problem.form.has_ridge


class NewtonSweep:
    """The general sweep: one strength at a time, from the solution at the nearest strength so far.

    It tries a specialized solver, then the `FAST` options, and then the general solver.
    """

    batch = 1

    def __init__(self, problem: Problem, fraction: Array, probing: Probing) -> None:
        self.problem, self.fraction, self.options = problem, fraction, Options(probing=probing._replace(rough=True))
        self.specialized = specialized_for(problem.replace(strength=as_floats(1)))
        self._known: dict[float, Start] = {}
        self._factors: collections.deque[tuple[float, Factor | None]] = collections.deque(maxlen=4)
        self._failures: list[float] = []

    def remember(self, strength: float, start: Start) -> None:
        self._known[strength] = start._replace(cold=_WARM, factor=None)
        self._factors.append((strength, start.factor))

    def _start_for(self, strength: float) -> Start:
        """The nearest solution, with the nearest of the few factors that are kept."""
        if not self._known:
            return from_scratch(self.problem)
        start = self._known[min(self._known, key=lambda known: _distance(known, strength))]
        return start._replace(factor=min(self._factors, key=lambda known: _distance(known[0], strength))[1])

    def at(self, strengths: np.ndarray) -> SolvedStrengths:
        strength = float(strengths[0])
        problem, start = self.problem.replace(strength=as_floats(strength)), self._start_for(strength)
        found = self._by_specialized(problem, start) or self._by_fast_path(problem, start)
        found = found or _solve(problem, start, self.fraction, self.options)[0]
        batch = SweepFits(found.theta, found.status, found.reading, found.multipliers)
        batch = jax.tree.map(lambda array: np.asarray(array)[None], batch)
        if batch.status[0] == Status.OK:
            self.remember(strength, Start(found.theta, _WARM, found.factor, found.multipliers))
        return SolvedStrengths(batch, 1, lambda _: found.factor)

    def _by_specialized(self, problem: Problem, start: Start) -> Solution[Rows] | None:
        if self.specialized is None or (found := self.specialized(problem, start)) is None:
            return None
        if (rows := from_specialized(found, self.fraction)) is not None:
            return found.solution._replace(reading=rows)
        examined = examine(problem, found.solution, lambda local: leave_out(local, self.fraction))
        return examined if examined.status == Status.OK else None

    def _by_fast_path(self, problem: Problem, start: Start) -> Solution[Rows] | None:
        strength, applies = float(problem.strength), has_fast_path(problem) and self.options.probing.probes is None
        if not applies or sum(failed >= strength for failed in self._failures) >= _PATIENCE:
            return None
        found, trusted = _solve(problem, start, self.fraction, FAST)
        self._failures += [] if trusted else [strength]
        return found if trusted else None


class SpectralSweep:
    """For a quadratic loss and penalty: one eigendecomposition, at an *anchor* strength, serves all strengths.

    Where that would lose digits it decomposes again at a nearer anchor, or else uses the general sweep.
    """

    def __init__(self, general: NewtonSweep) -> None:
        self._general, problem = general, general.problem
        self._float32 = uses_float32(problem, FAST) and not problem.interpolates  # where 1 − leverage is tiny
        self._spectrum: spectral.Spectrum | None = None
        self.batch = int(np.clip(problem.design.size, 8, 24))  # so that it is no larger than a few copies of the design

    def at(self, strengths: np.ndarray) -> SolvedStrengths:
        problem, strengths = self._general.problem, as_floats(strengths)
        if self._spectrum is None:
            self._spectrum = spectral.decompose(problem.replace(strength=strengths[0, ...]), self._float32)
        spectrum = self._spectrum
        batch, trusted = _as_batch(spectral.evaluate(problem, spectrum, strengths), self._general.fraction)
        if count := _leading(trusted):
            return SolvedStrengths(batch, count, lambda strength: spectral.factor_at(spectrum, as_floats(strength)))
        if not self._float32 and _distance(float(spectrum.anchor), strengths[0]) < np.log(30):
            return self._general.at(strengths)
        self._spectrum, self._float32 = None, False
        return self.at(strengths)


class HomotopySweep:
    """For the lasso under a quadratic loss: the exact path.

    Below a solution that is not accurate, the general sweep.
    """

    batch = 32

    def __init__(self, general: NewtonSweep) -> None:
        self._general, self._origin = general, point_at(general.problem, cold_start(general.problem))
        self._path: Homotopy | None = None
        self._lowest = -np.inf

    def at(self, strengths: np.ndarray) -> SolvedStrengths:
        problem, (origin, z, (_, g, d)) = self._general.problem, self._origin
        assert isinstance(problem.form, L1)
        if strengths[0] >= self._lowest > -np.inf and len(strengths) == 1:
            return self._general.at(strengths)
        restart, self._lowest = strengths[0] > self._lowest, strengths[0]
        if self._path is None and not restart:
            return self._general.at(strengths)

        with serial_blas(min(problem.design.rows, problem.design.size)):
            if self._path is None or restart:
                self._path = Homotopy(problem.design, *map(np.asarray, (z, g, d, problem.form.l1)))
            found = self._path.advance(strengths)
        batch, trusted = _as_batch(found._replace(theta=found.theta + origin), self._general.fraction)
        if (count := _leading(trusted)) < len(trusted):
            self._path = None
        if not count:
            return self._general.at(strengths)
        self._lowest = strengths[count - 1]
        for strength, theta in zip(strengths[:count].tolist(), batch.theta, strict=False):
            self._general.remember(strength, Start(theta, _WARM))
        return SolvedStrengths(batch, count)


def _solve(problem: Problem, start: Start, fraction: Array, options: Options) -> tuple[Solution[Rows], Array]:
    """The solution with its ALO predictions, and whether those are accurate enough for the `FAST` options."""

    def read(local: LocalModel) -> tuple[Rows, Array]:
        rows = leave_out(local, fraction)
        return rows, is_accurate(local, rows, fraction)

    found = solve(problem, read, start, options)
    rows, accurate = found.reading
    return found._replace(reading=rows), accurate & (found.status == Status.OK)


def _as_batch(found: PathSolutions, fraction: Array) -> tuple[SweepFits, Array]:
    """The solutions with their ALO predictions, and at which strengths those are accurate."""
    rows, trusted = from_path_solutions(found, fraction)
    return SweepFits(found.theta, np.zeros(len(trusted), np.int32), rows), trusted


def _leading(mask: Array) -> int:
    """How many entries are true before the first false one."""
    return int(np.argmin(np.append(mask, False)))


def _distance(a: float, b: float) -> float:
    """Between two strengths, on a logarithmic scale."""
    return abs(math.log(a + 1e-300) - math.log(b + 1e-300))


class SweepScores:
    """Turns one problem's ALO predictions into the scores of a search, whose choice may be ``checked`` afterwards."""

    def __init__(self, problem: Problem, scorer: Scorer, checked: bool, is_matrix_free: bool, own_scales: bool) -> None:
        self._problem, self._scorer, self._checked, self._is_matrix_free = problem, scorer, checked, is_matrix_free
        self._own_scales = own_scales
        self._carried: tuple[float, np.ndarray] | None = None

    def of(self, solved: SolvedStrengths, strengths: np.ndarray, failed: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """(strengths, 6): the first six `SCORES`, unsigned and NaN where the fit ``failed``.

        Also whether each strength is ``partial``, as in `Point`.
        """
        rows, partial = self._filled(solved, strengths)
        if failed.all():
            return np.full((solved.size, 6), np.nan), partial
        cost, training_cost = by_metric = _scores_by(self._scorer, rows)
        loss, training_loss = by_metric if self._scorer.metric is None else _scores_by(self._scorer.by_default(), rows)
        floor = cost if is_exact(self._problem) and np.isfinite(cost).all() else self._floors(rows)
        df = np.asarray(solved.batch.rows.leverage).sum(axis=1)
        table = np.column_stack([cost, loss, floor, training_cost, training_loss, df])
        return np.where(failed[:, None], np.nan, table[: solved.size]), partial

    def _filled(self, solved: SolvedStrengths, strengths: np.ndarray) -> tuple[Rows, list[bool]]:
        """The ALO predictions with a few missing ones filled in, and at which strengths any were.

        A row of leverage 1, as at a rare level, takes its prediction from the weakest strength at which it had one.
        That is done only if refits will check the choice. On a large sparse X, the `support_changes` are applied first.
        """
        rows, partial = solved.batch.rows, [False] * solved.size
        if not self._checked or self._problem.loss.kinked:
            return rows, partial
        if self._is_matrix_free and solved.batch.status[0] == Status.OK:
            problem = self._problem.replace(strength=as_floats(strengths[0]))
            rows = support_changes(problem, solved.batch.theta[0], self._scorer.fraction, self._own_scales).applied(
                rows
            )
        predictions, leverage = np.array(rows.predictions), np.array(rows.leverage)
        for slot, own in enumerate(predictions[: solved.size]):
            unknown = np.isnan(row_sums(own))
            if self._carried is not None and 0 < unknown.mean() <= _FEW_UNDETERMINED:
                own[unknown], leverage[slot, unknown], partial[slot] = self._carried[1][unknown], 0, True
            if not np.isnan(own).any() and (self._carried is None or strengths[slot] < self._carried[0]):
                self._carried = (strengths[slot], own)
        return rows._replace(predictions=predictions, leverage=leverage) if any(partial) else rows, partial

    @np.errstate(all="ignore")
    def _floors(self, rows: Rows) -> np.ndarray:
        """The risk of the `shortened` steps, unless too many rows have none."""
        too_many = (
            np.isnan(rows.predictions).reshape(*rows.leverage.shape, -1).any(axis=2).sum(axis=1) > _MOST_UNDETERMINED
        )
        return np.where(
            too_many, np.nan, np.asarray(self._scorer.risks(shortened(self._problem, rows, self._scorer.fraction)))
        )


def _scores_by(scorer: Scorer, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The held-out and the training risk at each strength."""
    held_out, training = (np.array(scorer.risks(z)) for z in (rows.predictions, rows.fitted))
    if rows.replicates is not None:
        held_out[0], _ = without_noise(scorer.risks(rows.replicates.predictions[0]), int(rows.replicates.probes[0]))
    return held_out, training

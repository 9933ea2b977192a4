"""The `Sweep` and the `Review` of a `HessianFree` problem. Its predictions may stay on an accelerator throughout."""

import math
from collections.abc import Callable

import numpy as np

from ..._backend.arrays import Array, ratio
from ..._backend.compilation import fetch
from ..._backend.precision import as_floats
from ..._data.status import Status, flag
from ..._risk.covariance import Detail
from ..._risk.many_outputs.fold_plan import FoldPlan
from ..._risk.many_outputs.hessian_free_loo import ALO_TOLERANCE, HessianFreeLoo
from ..._risk.many_outputs.thin_folds import Estimate
from ..._risk.results.diagnostics import TOLERATED_ERROR
from ..._risk.results.risk import Risk
from ..._risk.scoring import Scorer
from ..._solvers.fit import Fit
from ..._solvers.smooth.hessian_free import HessianFree, ready
from ..._solvers.smooth.truncated_newton import alone, evaluated_alone, solve_each
from ...penalties._forms import L1
from .landmarks import of_smooth
from .review import Loses
from .score_test import has_outlier

_ACCURACY, _COLD_ACCURACY = 0.05, 0.005
"""A trial stops after a step of this share of its move from the start. The first move, from 0, is far the longest."""
_TOLERANCE = 0.03
"""Each trial refits one round of folds, which are as thin as for this tolerance."""
_INEFFICIENT = 1.5
"""Rows are drawn anew once the old sample would have so many times the variance of a new one."""
_ROWS_FOR_CURVATURE = 64
_FAR_BACK = 4
"""In standard deviations of a coordinate's score."""

_Measured = tuple[HessianFreeLoo, Estimate]


class ThinFoldSweep:
    """One strength at a time, from a start that is extrapolated from the nearest solutions.

    Parameters
    ----------
    refits
        Whether trials measure their risk. Otherwise another estimator will.
    """

    def __init__(self, problem: HessianFree, scorer: Scorer, refits: bool, seed: tuple[int, ...]) -> None:
        self.problem, self.scorer, self.refits, self.seed = ready(problem), scorer, refits, seed
        self._given, self._known = problem, dict[float, Array]()
        self._plans: list[FoldPlan] = []
        self._latest: dict[float, _Measured] = {}
        design, is_rotated = problem.design, self.problem.axes is not None and self.problem.axes.basis is not None
        self._squares = design.whole_gram(problem.weights).diagonal() if is_rotated else design.squares(problem.weights)

    def measure(self, problem: HessianFree, theta: Array, status: Array) -> _Measured:
        """A solution's steps, after one round of refits. They take much memory, so only the latest are kept."""
        if (strength := float(problem.strength)) not in self._latest:
            self._latest.clear()
            loo = HessianFreeLoo.of(problem, theta, status, self.scorer)
            folds, refits = loo.folds(_TOLERANCE), self.refits and status == Status.OK
            self._latest[strength] = loo, folds.advance(folds.start(), self._plan_for(loo)) if refits else folds.start()
        return self._latest[strength]

    def _plan_for(self, loo: HessianFreeLoo) -> FoldPlan:
        """That of an earlier trial if it will do, so that strengths have the same folds and share their error."""
        squares = loo.sizes() ** 2
        for earlier in self._plans:
            if np.sum(ratio(squares, earlier.sizes)) < _INEFFICIENT:
                return earlier
        self._plans.append(next(loo.rounds(_TOLERANCE, self.seed, single=True)))
        return self._plans[-1]

    def solve(self, strength: float, accuracy: float) -> tuple[HessianFree, Array, Array]:
        """The problem, its solution and the status."""
        problem = self.problem.replace(strength=as_floats(strength))
        self._latest.clear()
        accuracy = accuracy if self._known else min(accuracy, _COLD_ACCURACY)
        found = solve_each(problem, alone(problem), self._start(strength), accuracy)
        if found.converged[0] and strength > 0:
            self._known[math.log(strength)] = found.theta[0]
        return problem, found.theta[0], flag(~found.converged[0], Status.NOT_CONVERGED)

    def _start(self, strength: float) -> Array:
        if not self._known:
            return np.zeros(self.problem.coordinates)
        position = math.log(strength + 1e-300)
        first, *others = sorted(self._known, key=lambda known: abs(known - position))
        if not others or isinstance(self.problem.form, L1):
            return self._known[first]
        share = np.clip((position - first) / (others[0] - first), -1, 1)
        return self._known[first] + share * (self._known[others[0]] - self._known[first])

    def scores(self, problem: HessianFree, theta: Array) -> tuple[Array, Array]:
        """The loss's gradient, and its variance under no signal if the rows' slopes were alike in size."""
        found = evaluated_alone(problem, theta)
        gradient, squares = fetch((found.gradient, found.squares))
        outputs = problem.outputs or 1
        return gradient[0], np.tile(squares[0] / outputs / problem.weights.sum() * self._squares, outputs)

    def landmarks(self) -> np.ndarray:
        """As `measure` gives them. The mean curvature of a few rows stands for that of each."""
        given, rows = self._given, np.flatnonzero(self._given.weights)
        few = rows[:: max(len(rows) // _ROWS_FOR_CURVATURE, 1)]
        some = given.replace(**{name: getattr(given, name)[few] for name in ("y", "weights", "offset", "ignored")})
        curvature = some.diagonals(some.terms(some.offset).d).mean() / some.weights.mean()
        curvatures = np.tile(curvature * self._squares, given.outputs or 1)
        marks = of_smooth(given, curvatures, given.form.diagonal(np.zeros(given.coordinates)), np.array(len(rows)))
        if not (isinstance(given.form, L1) and given.form.l1.any()):
            return marks
        # At a strength that nothing can overcome, only the free coordinates are fitted.
        problem, null, _ = self.solve(1e25, 0.0)
        top = ratio(np.abs(self.scores(problem, null)[0]), given.form.l1).max() * (1 + 1e-6)
        return np.array([top, top, 1e-4 * top, marks[-1]])


class ThinFoldTrial:
    """The `Review` of one strength. ``fit_of`` takes a solution and its status to the user's terms."""

    def __init__(self, sweep: ThinFoldSweep, strength: float, fit_of: Callable[[Array, Array], Fit]) -> None:
        self._sweep, self._strength, self._fit_of, self._scorer = sweep, strength, fit_of, sweep.scorer
        self._problem, self.theta, self.status = sweep.solve(strength, _ACCURACY)
        self._is_exact, self._error = False, np.inf
        self._checked: _Measured | None = None

    def scores(self) -> np.ndarray:
        """The columns of `Point`, with no sign. The floor is the cost, since strengths share most of their error."""
        if self.status != Status.OK:
            return np.full(6, np.nan)
        scorer, (loo, estimate) = self._scorer, self._measured()
        steps, self._error = loo.steps, float(estimate.error)
        loss, training_loss = (np.sum(each) / np.sum(scorer.tested) for each in (estimate.values[0], steps.training))
        training_cost = training_loss if scorer.metric is None else scorer.risk(fetch(steps.rows.fitted))
        cost = estimate.risk(steps.rows, scorer)
        return np.array([cost, loss, cost, training_cost, training_loss, np.sum(steps.rows.leverage)])

    def hides_signal(self) -> bool:
        """Rao's score test of the coordinates that the penalty holds far back, each by itself."""
        form, theta = self._problem.form, self.theta
        gradient, variances = self._sweep.scores(self._problem, theta)
        bounds = self._strength * (form.l1 if isinstance(form, L1) else 0)
        by_l1 = bounds > _FAR_BACK * np.sqrt(variances)
        by_ridge = self._strength * form.diagonal(theta) > _FAR_BACK**2 * variances
        tested = (by_l1 | by_ridge) & (variances > 0)
        return bool(has_outlier(gradient[tested] ** 2 / variances[tested]))

    def check(self, tolerance: float, loses: Loses | None = None) -> None:
        """A trial's own error does not count here, since it omits that of its rough fit and refits."""
        if self.status == Status.OK and not (self._checked and self._error <= tolerance):
            self._checked = None
            self._finish_fit()
            loo = HessianFreeLoo.of(self._problem, self.theta, self.status, self._scorer)
            self._checked = loo, (estimate := loo.within(tolerance, self._sweep.seed, loses))
            self._error = float(estimate.error)

    def repair_if_cheap(self) -> None:
        if not self._error < TOLERATED_ERROR:
            self.check(ALO_TOLERANCE)

    def for_comparison(self) -> Risk:
        loo, estimate = self._measured()
        return loo.risk(estimate, self.fit(), Detail.NONE)

    def risk(self, detail: Detail) -> Risk:
        loo, estimate = self._measured()
        self._finish_fit()
        return loo.risk(estimate, self.fit(), detail)

    def _measured(self) -> _Measured:
        return self._checked or self._sweep.measure(self._problem, self.theta, self.status)

    def _finish_fit(self) -> None:
        if not self._is_exact:
            (_, self.theta, self.status), self._is_exact = self._sweep.solve(self._strength, 0.0), True

    def fit(self) -> Fit:
        return self._fit_of(self.theta, self.status)

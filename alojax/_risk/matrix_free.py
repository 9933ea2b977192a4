"""ALO and refits for a design on the host. Leverages are exact if the Hessian can be factored, and else randomized."""

import dataclasses
import functools
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from .._batch import progress
from .._curvature.hosted import Factored, Hessian
from .._curvature.probes import BATCHES, LEAST, Probed
from .._inputs import Data
from .._matrix_free import Hosted, host
from .._model import Model
from .._precision import LOST_DIGITS, as_floats, compiled, eps
from .._sets import Sets
from .._solve.fit import Fit
from .._solve.matrix_free import in_given_terms, solve_hosted, terms_at, without_rows
from .._solve.optimum import Support
from .._splits import as_key
from .._status import Status
from ..penalties._base import Sparse
from .check import estimated_error, is_exact, sample
from .coupling import Coupling, Detail, effect_on_risk
from .leave_out import Rows
from .local import Local
from .repair import repair
from .result import HeldOut, Risk, risk_from_host
from .scoring import Scorer

_PAIR_SAMPLE, _PAIR_NUMBERS, _CHUNK_NUMBERS = 48, 2**24, 2**22


class Probing(NamedTuple):
    """How many probes to use, or None for only as needed, and their seed. ``rough`` needs the fewest."""

    probes: int | None
    seed: Any
    rough: bool = False


def as_probing(probes: Any = None, key: Any = 0) -> Probing:
    if probes is not None and not (isinstance(probes, numbers.Integral) and int(probes) >= 2 * BATCHES):
        raise ValueError(f"probes is {probes!r}, and must be None or a whole number of at least {2 * BATCHES}.")
    count = None if probes is None else int(probes) + -int(probes) % BATCHES
    return Probing(count, np.asarray(jax.random.key_data(as_key(key))))


def refuse_groups(groups: Any) -> None:
    if groups is not None:
        raise ValueError(
            "A sparse X, or probes, cannot go with alo by groups. Give the groups to kfold or loo, which a search "
            "takes as its estimator, or pass X.toarray()."
        )


def scorer_for(hosted: Hosted, metric: Any, frequency: bool, groups: Any = None, sets: Any = None) -> Scorer:
    return _scorer(metric, hosted.problem.loss, hosted.problem.y, hosted.problem.weights, frequency, groups, sets)


def matrix_free_alo(model: Model, data: Data, metric: Any, frequency: bool, detail: Detail, probing: Probing) -> Risk:
    """`alo` for data from `checked_rows`."""
    hosted = host(model, data)
    return Solution(hosted, *solve_hosted(hosted), probing).alo(scorer_for(hosted, metric, frequency), detail)


class _Inverse:
    """Takes the place of a `Local`'s root. A step is then a force on the coordinates, and needs one solve."""

    __array_ufunc__ = None

    def __init__(self, hessian: Factored | Probed) -> None:
        self.hessian = hessian

    def __rmatmul__(self, steps: np.ndarray) -> np.ndarray:
        return self.hessian.solve(np.ascontiguousarray(steps.T)).T


class _HostedLocal(Local):
    @property
    def xp(self) -> Any:
        return np

    def whiten(self, rows: Any) -> Any:
        return self.problem.design.rows(rows)  # type: ignore[attr-defined]

    def push(self, forces: Any) -> Any:
        return forces @ self.problem.design.T

    def move(self, steps: Any) -> Any:
        return steps @ self.root @ self.problem.design

    def energy(self, forces: Any) -> Any:
        steps = self.push(forces)
        return np.sum(steps * (steps @ self.root), axis=1)

    def variances(self) -> Any:
        return self.root.hessian.variances()

    def squares(self, design: Any) -> Any:
        return design.squares(abs(self.d))


class Solution:
    """A fit, and what can be read off it. The Hessian is looked at only on demand."""

    def __init__(self, hosted: Hosted, theta: np.ndarray, status: Status, probing: Probing) -> None:
        self.hosted, self.theta, self.status, self._probing = hosted, theta, status, probing
        self.z = theta @ hosted.design + np.asarray(hosted.problem.offset)
        _, self._g, self._d, *_ = terms_at(hosted.problem, self.z)
        self._active = (theta != 0) | (float(hosted.problem.strength) * hosted.l1 == 0)

    @functools.cached_property
    def fit(self) -> Fit:
        return Fit(*in_given_terms(self.hosted, self.theta, self.status))

    @functools.cached_property
    def _hessian(self) -> Factored | Probed:
        hosted, active, (probes, seed, rough) = self.hosted, self._active, self._probing
        hessian = Hessian(hosted.design[active], self._d, float(hosted.problem.strength) * hosted.l2[active])
        if probes is None and (factor := hessian.factor()):
            return factor
        if (concave := np.count_nonzero(self._d < -eps() * self._d.max())) > 0:
            raise ValueError(
                f"The loss is concave at {concave} rows, but randomized leverages need a convex one, such as Huber. "
                "Or call kfold with uncertainty=False."
            )
        return Probed(hessian._replace(d=np.maximum(self._d, 0)), active, probes or (LEAST if rough else None), seed)

    @functools.cached_property
    def _variances(self) -> np.ndarray:
        """(estimates, rows). There is more than one estimate of each ``qᵢ`` only if they are randomized."""
        if self.status != Status.OK:
            return np.full((1, len(self.z)), np.nan)
        found = np.atleast_2d(self._hessian.row_variances())
        return found if self._hessian.error < np.inf else found * np.nan

    @property
    def randomized(self) -> bool:
        return len(self._variances) > 1

    @functools.cached_property
    def leverage(self) -> np.ndarray:
        each = self._d * self._variances
        return np.clip(self._extrapolate(each)[0], 0, 1) if self.randomized else each[0]

    def _extrapolate(self, estimates: np.ndarray) -> tuple[Any, Any]:
        assert isinstance(self._hessian, Probed)
        return self._hessian.extrapolate(estimates)

    def predictions(self, scorer: Scorer) -> np.ndarray:
        """(estimates, rows). One Newton step per row, and NaN where its leverage cannot be told from 1."""
        q = np.asarray(scorer.fraction) * self._variances
        slack, error = 1 - self._d * q, self._hessian.error if self.status == Status.OK else 0
        return self.z + q * self._g / np.where(slack * LOST_DIGITS > max(error, eps()), slack, np.nan)

    def score(self, scorer: Scorer) -> tuple[float, float]:
        """ALO's risk without the bias that random leverages give it, and its Monte Carlo standard error."""
        values = np.array([scorer.risk(each) for each in self.predictions(scorer)], np.float64)
        return self._extrapolate(values) if self.randomized else (values[0], 0.0)

    @np.errstate(all="ignore")
    def error(self, scorer: Scorer) -> float:
        """ALO's estimated relative distance from leave-one-out."""
        if self.status != Status.OK or is_exact(self.hosted.problem):
            return 0.0
        rows = Rows(self.z, self.predictions(scorer)[0], self._d * self._variances[0])
        sensitivity = self._sensitivity(scorer, rows.predictions)
        if not np.isfinite(sensitivity.gaps).all():
            return np.inf
        error = estimated_error(self._local, rows, sensitivity, np.asarray(scorer.fraction), None)
        return float(np.nan_to_num(error, nan=np.inf))

    def alo(self, scorer: Scorer, detail: Detail, error: float | None = None) -> Risk:
        """The full result, whose ``error`` may be known."""
        error = self.error(scorer) if error is None else error
        held = HeldOut(self.predictions(scorer)[0], leverage=self.leverage, refitted=np.array(False))
        if not self.randomized:
            return self.risk(scorer, held._replace(error=error), detail)
        value, scatter = self.score(scorer)
        risk = self.risk(scorer, held._replace(error=error + 2 * scatter / (abs(value) or np.inf)), detail)
        value, scatter = jax.device_put(tuple(as_floats([value, scatter]) + 0 * np.asarray(risk.value)))
        return dataclasses.replace(risk, value=value, monte_carlo_error=scatter)

    def repaired(self, scorer: Scorer, sets: Sets, tolerance: float) -> HeldOut:
        """Leave-one-out by refitting the rows that matter, or with no ``tolerance`` all that the step gets wrong."""
        refitter = Refitter(self, sets, scorer, self.predictions(scorer)[0])
        if tolerance:
            repair(refitter, scorer, sets, as_floats(self.z), tolerance, self.leverage)  # type: ignore[arg-type]
        else:
            refitter.done[:] = is_exact(self.hosted.problem) and not self.randomized
            refitter.refit(np.flatnonzero(np.isnan(refitter.predictions) | ~refitter.done))
        return refitter.held_out()._replace(leverage=self.leverage)

    def risk(self, scorer: Scorer, held: HeldOut, detail: Detail, gain: float = 1.0) -> Risk:
        """Score held-out predictions. ``gain`` multiplies the pair term."""
        plain = scorer.pooled or scorer.groups is not None or self.status != Status.OK
        if detail and held.coupling is None and not plain and (held.sets is None or held.sets.complete):
            held = held._replace(coupling=self._coupling(scorer, held.predictions, gain))
        curvature = self._d.sum() / np.sum(self.hosted.problem.weights)
        held = held._replace(fitted=self.z, error=np.array(held.error), curvature=np.array(curvature))
        held = jax.tree.map(lambda leaf: as_floats(leaf) if np.asarray(leaf).dtype.kind == "f" else leaf, held)
        return risk_from_host(scorer, self.fit, held, detail)

    def through(self, slopes: np.ndarray) -> np.ndarray:
        """Each row's ``φ``, given the weighted slopes of the metric."""
        return effect_on_risk(self._local, slopes)

    @functools.cached_property
    def _local(self) -> Local:
        problem, active = self.hosted.problem, self._active
        support = Support(problem, self.theta, np.flatnonzero(active)) if isinstance(problem.form, Sparse) else None
        smooth, root = problem.replace(design=self.hosted.design[active]), _Inverse(self._hessian)
        return _HostedLocal(smooth, self.theta[active], root, self.z, self._g, self._d, lambda same: same, support)

    def _sensitivity(self, scorer: Scorer, predictions: np.ndarray) -> Any:
        return jax.device_get(_sensitivity(scorer, as_floats(self.z), as_floats(predictions)))

    @np.errstate(all="ignore")
    def _coupling(self, scorer: Scorer, predictions: np.ndarray, gain: float) -> Coupling:
        """As `at_full_fit`: ``DᵢⱼDⱼᵢ`` is ``cᵢcⱼ(xᵢᵀGxⱼ)²``, which is summed over all j for a sample of i."""
        sensitivity, fraction, local = self._sensitivity(scorer, predictions), np.asarray(scorer.fraction), self._local
        shift = np.nan_to_num(np.where(np.asarray(scorer.tested) > 0, predictions - self.z, 0))
        slack = 1 - fraction * self.leverage
        c = np.where(slack > eps() ** (1 / 3), fraction * sensitivity.slopes * (self._g + self._d * shift) / slack, 0)
        width = sum(local.problem.design.shape)
        count = _PAIR_SAMPLE if self.randomized else max(_PAIR_SAMPLE, _PAIR_NUMBERS // width)
        index, inflation = sample(abs(sensitivity.slopes * shift) / fraction, count, np)
        sums = []
        for chunk in np.array_split(index, min(len(index), 1 + len(index) * width // _CHUNK_NUMBERS)):
            squares = local.move(local.whiten(chunk)) ** 2
            sums.append(squares @ c - (fraction * c)[chunk] * squares[np.arange(len(chunk)), chunk])
        pair = np.array(gain * (inflation * c[index]) @ np.concatenate(sums))
        return Coupling(self.through(sensitivity.fitted_slopes), scorer.weights, pair, None, sensitivity.stepped)


class Refitter:
    """As in `refit`: refits any sets on demand, from the fit on all rows."""

    pulls = None  # which only a kinked loss has

    def __init__(self, full: Solution, sets: Sets, scorer: Scorer, predictions: np.ndarray) -> None:
        self._full, self._sets, self._fraction = full, sets, np.asarray(scorer.fraction) if sets.single else 1
        self.predictions = as_floats(predictions).copy()
        self.done, self.statuses = np.zeros(sets.count, bool), np.zeros(sets.count, np.int32)

    def refit(self, indices: np.ndarray) -> None:
        """Replace the predictions of these sets, stopping at the first that fails."""
        with progress("refit", len(indices), "fits") as bar:
            for index in indices if self._full.status == Status.OK else ():
                if self.one(index).status != Status.OK:
                    return
                bar.update()

    def one(self, index: int) -> Solution:
        """Refit one set."""
        full, sets = self._full, self._sets
        weights = np.asarray(full.hosted.problem.weights, np.float64)
        fewer = weights * (1 - np.asarray(sets.absent(index)) * self._fraction)
        hosted, start = without_rows(full.hosted, full.theta, fewer)
        hosted = hosted.at(hosted.problem.strength * (fewer.sum() / weights.sum() if sets.rescale else 1))
        found, own = Solution(hosted, *solve_hosted(hosted, start), full._probing), np.asarray(sets.labels) == index
        self.predictions[own] = found.z[own] if found.status == Status.OK else np.nan
        self.done[index], self.statuses[index] = True, found.status
        return found

    def held_out(self) -> HeldOut:
        refitted = np.append(self.done, False)[self._sets.labels]
        return HeldOut(self.predictions, refitted=refitted, status=self.statuses.max(), sets=self._sets)


def matrix_free_refits(model: Model, data: Data, plan: Any, tolerance: float) -> Risk:
    """`refitted_risk` for data from `checked_rows`."""
    hosted, sets = host(model, data), plan.sets
    full = Solution(hosted, *solve_hosted(hosted), as_probing())
    scorer = scorer_for(hosted, plan.metric, plan.frequency, plan.groups, sets)
    if sets.single and not plan.folds:
        return full.risk(scorer, full.repaired(scorer, sets, tolerance), plan.detail)
    refitter = Refitter(full, sets, scorer, np.full(len(data.y), np.nan))
    if sets.count > 1 or full.status != Status.OK:
        refitter.refit(np.arange(sets.count))
        # As for tall dense data, the pair term is the full fit's, raised for the share of the rows that a fold lacks.
        return full.risk(scorer, refitter.held_out(), plan.detail, sets.count / max(sets.count - 1, 1))
    trained, coupling = refitter.one(0), None
    if plan.detail and not scorer.pooled and trained.status == Status.OK:
        _, slopes, _, _, stepped = trained._sensitivity(scorer, trained.z)
        coupling = Coupling(trained.through(slopes), trained.hosted.problem.weights, np.zeros(()), None, stepped)
    return full.risk(scorer, refitter.held_out()._replace(coupling=coupling), plan.detail)


_scorer, _sensitivity = (
    compiled(lambda *parts: Scorer(*parts)),
    compiled(Scorer.sensitivity),
)

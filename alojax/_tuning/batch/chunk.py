"""A chunk of problems that are solved side by side, each at a strength of its own: what all ways to do so share."""

import abc
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ..._backend.arrays import Array, overwrite, xp
from ..._backend.compilation import fetch, program
from ..._backend.control import map_in_turn
from ..._backend.memory import padded_batch
from ..._backend.precision import as_floats
from ..._cv.plan import Plan
from ..._data.status import Status
from ..._data.stored import replaced
from ..._inputs.sets import Sets
from ..._model.metric import orientation, ranks
from ..._risk.batch_alo import Scoring, SolvedMembers, rounding_errors
from ..._risk.covariance import Detail, at_full_fit
from ..._risk.results.diagnostics import Diagnostics, pooling_bias
from ..._risk.results.observations import Observations
from ..._risk.results.risk import Risk
from ..._risk.results.variance import VarianceComponents, standard_error, variance_components
from ..._risk.scoring import Rows, Scorer
from ..._solvers.fit import Fit, in_kernel_terms
from ..._solvers.local_model import LocalModel
from ..._solvers.optimum import Solution, revisit
from ..._solvers.prepared import Prepared
from ..._solvers.problem import Coordinates, Problem
from ...penalties._forms import L1
from ..strength.curves import Checked, Spacing, Traits
from .held_rows import ByRow

R = TypeVar("R")


class CheckedFits(NamedTuple):
    """Solutions with the predictions and cost that a check leaves, the rows that it refitted, and the error left."""

    solved: SolvedMembers
    refitted: Array | None
    error: np.ndarray


class Chunk(abc.ABC):
    """The `Curves` of ``count`` problems like the ``prepared`` one. On an accelerator they are padded to ``size``."""

    def __init__(self, prepared: Prepared, scoring: Scoring, plan: Plan, count: int, size: int) -> None:
        self.prepared, self.scoring, self.plan, self.count, self.size = prepared, scoring, plan, count, size
        self.traits = Traits.of(prepared.problem, isinstance(prepared.problem.form, L1))
        self.spacing = Spacing.in_lockstep(self.traits)
        self._last: CheckedFits | None = None
        self._kept: CheckedFits | None = None

    @abc.abstractmethod
    def landmarks(self) -> np.ndarray: ...

    @abc.abstractmethod
    def scores_at(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """As from `scores_of`, for one strength each. NaN where a solution is not usable."""

    @abc.abstractmethod
    def checked(
        self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray
    ) -> tuple[CheckedFits, Checked]:
        """`Curves.check`, with what it found."""

    @abc.abstractmethod
    def labels(self) -> tuple[Array, Array]:
        """Each problem's labels and weights, as `of_members` reads them."""

    @abc.abstractmethod
    def problem(self, number: int) -> Problem:
        """One of the problems, by itself."""

    def scores(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return with_none_refitted(self.scores_at(index, as_floats(strengths[:, 0])))[:, None]

    def hides_signal(self, index: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return np.ones(len(index), bool)

    def check(self, index: np.ndarray, strengths: np.ndarray, tolerance: float | None, to_beat: np.ndarray) -> Checked:
        self._last, found = self.checked(index, as_floats(strengths), tolerance, to_beat)
        sound = self._last.solved.accurate & np.isfinite(self._last.error)
        if (features := self.prepared.coordinates.features) is not None:
            sound &= features.resolves(strengths, self._last.solved.curvature[:, 1])
        return found._replace(cost=np.where(sound, found.cost, np.nan))

    def keep(self, index: np.ndarray) -> None:
        """The first check has every problem that will have a result, so later ones overwrite parts of it."""
        assert self._last is not None
        if self._kept is None:
            self._kept = self._last
            return
        (kept, kept_rows), (last, last_rows) = map(_split, (self._kept, self._last))
        kept = jax.tree.map(np.array, kept)
        slots, places = (np.searchsorted(each.solved.places, index) for each in (kept, last))
        for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(last), strict=True):
            whole[slots] = part[places]
        rows, refitted = _overwritten(
            kept_rows, last_rows, *(padded_batch(each, self.size) for each in (slots, places))
        )
        self._kept = CheckedFits(kept.solved._replace(rows=rows), refitted, kept.error)

    def results(self) -> tuple[np.ndarray, Risk, ByRow]:
        """The problems that have been kept, their stacked risks without the arrays `BY_ROW`, and those arrays.

        The risks of folds lack their variances.
        """
        assert self._kept is not None
        (solved, _, error), plan, detail = self._kept, self.plan, self.plan.detail
        none: Any = None
        error, failed = error + rounding_errors(*self.labels(), solved), np.isnan(solved.scores[:, 0])
        biases = self._biases(solved) if self.has_own_bias() else np.zeros_like(error)
        diagnostics, has_variance = Diagnostics(error, biases), detail and not (self.scoring.pooled or plan.folds)
        risks = Risk(
            value=orientation(self.scoring.metric) * solved.scores[:, 0],
            predictions=none,
            pointwise=None,
            influence=None,
            leverage=None,
            df=None if plan.folds else solved.scores[:, 5],
            refitted=none,
            fit=self._fits(solved.places, solved.theta),
            status=np.where(failed, Status.NOT_FINITE, Status.OK).astype(np.int32),
            reliable=~failed & diagnostics.is_reliable(ranks(self.scoring.metric)),
            _y=none,
            _tested=none,
            _diagnostics=diagnostics,
            _variance=self._variances(solved, detail) if has_variance else None,
            _observations=Observations(
                plan.frequency and plan.groups is None, plan.sets.blocks, plan.groups is not None
            ),
        )
        return solved.places, risks, self.by_row(self._kept)

    @abc.abstractmethod
    def by_row(self, result: CheckedFits) -> ByRow:
        """What `with_rows` needs of the problems that have a result."""

    def sets_of(self, number: int) -> Sets:
        """Those in which one of the problems' rows leave."""
        return self.plan.sets

    def has_own_bias(self) -> bool:
        """Whether the risks need their `pooling_bias` now. Otherwise it is derived with their rows."""
        return ranks(self.scoring.metric)

    def scorer(self, problem: Problem, number: int) -> Scorer:
        """That of one of the problems."""
        scoring, plan, labels = self.scoring, self.plan, (problem.y, problem.weights)
        return Scorer(scoring.metric, scoring.loss, *labels, plan.frequency, plan.groups, self.sets_of(number))

    def standard_errors(self) -> tuple[np.ndarray, Array]:
        """The problems that have been kept, and the standard errors of their risks."""
        assert self._kept is not None
        solved = self._kept.solved
        return solved.places, standard_error(self._variances(solved, Detail.TOTALS), solved.scores[:, 0], False)

    def coordinates_of(self, index: np.ndarray) -> Coordinates:
        """What links some of the problems to the user's terms."""
        return self.prepared.coordinates

    def _fits(self, index: np.ndarray, theta: np.ndarray) -> Fit:
        coordinates, space = self.coordinates_of(index), self.prepared.space
        coef, intercept = coordinates.coefficients(theta if space is None else space.lift(theta))
        fits = in_kernel_terms(Fit(coef, intercept, np.zeros(len(index), np.int32)), coordinates.features)
        return replaced(fits, _kernel=None, _rows=None)

    def _biases(self, solved: SolvedMembers) -> np.ndarray:
        each = zip(solved.places.tolist(), fetch(solved.rows.predictions), solved.curvature[:, 0], strict=False)
        return np.array(
            [
                pooling_bias(self.scorer(self.problem(number), number), self.sets_of(number), z, None, curvature)
                for number, z, curvature in each
            ]
        )

    def _variances(self, solved: SolvedMembers, detail: Detail) -> VarianceComponents:
        """Each needs its own factor again, so they go one by one."""

        def of_one(own: tuple[np.ndarray, ...]) -> VarianceComponents:
            number, strength, theta, fitted, predictions = own
            problem = self.problem(int(number)).replace(strength=as_floats(strength))
            scorer = self.scorer(problem, int(number))

            def read(local: LocalModel) -> VarianceComponents:
                terms = at_full_fit(local, predictions, scorer, scorer.sensitivity(fitted, predictions), detail, True)
                return variance_components(scorer, predictions, terms)

            return revisit(problem, Solution(theta, np.array(Status.OK, np.int32), None), read)

        rows = (each[: len(solved.places)] for each in fetch(solved.rows[:2]))
        return map_in_turn(of_one, (solved.places, solved.strengths, solved.theta, *rows))


def with_none_refitted(scores: np.ndarray) -> np.ndarray:
    """From the columns of `scores_of` to the `SCORES`."""
    return np.pad(scores, ((0, 0), (0, 1)))


def _split(result: CheckedFits) -> tuple[CheckedFits, tuple[Rows, Array | None]]:
    """Its arrays that are on the host in any case, and those with an entry per row."""
    solved, refitted, error = result
    return CheckedFits(solved._replace(rows=None), None, error), (solved.rows, refitted)  # type: ignore[arg-type]


@program
def _overwritten(kept: R, last: R, slots: Array, places: Array) -> R:
    return jax.tree.map(lambda whole, part: overwrite(whole, slots, part[places]), kept, last)


@program
def pointwise_of(scoring: Scoring, y: Array, predictions: Array) -> dict[str, Array]:
    """For a block: each row's metric, unless that is pooled."""
    if scoring.pooled:
        return {}
    return {"pointwise": scoring.of(y, xp.ones_like(y)).values(predictions.ravel()).reshape(y.shape)}

"""The survey of strengths for a design on the host."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from .._matrix_free import FACTORED, Hosted, checked_rows, host, is_matrix_free, is_sparse
from .._metric import as_metric, orientation
from .._model import Model, with_strength
from .._risk.alo import alo
from .._risk.check import is_exact
from .._risk.coupling import Detail
from .._risk.leave_out import Rows
from .._risk.matrix_free import Probing, Solution, as_probing, refuse_groups, scorer_for
from .._risk.result import Risk
from .._sets import single_rows
from .._solve.matrix_free import solve_hosted
from .._status import Status
from .review import Tolerance, quietly
from .survey import Entry, Point, Survey
from .sweeps import Batch, Solved


def survey_for(name: str, model: Model, X: Any, y: Any, estimate: functools.partial[Any], *rest: Any) -> Survey:
    """A `Survey`, of the kind that suits X."""
    given = estimate.keywords
    dense = (estimate.func is alo and given.get("groups") is not None) or any(each is not None for each in rest[1:])
    hosted = is_sparse(X) or given.get("probes") is not None
    hosted = hosted or (not dense and is_matrix_free(model, X, y, given.get("weights"), given.get("offset")))
    return HostedSurvey(model, X, y, estimate, *rest) if hosted else Survey(name, model, X, y, estimate, *rest)


class _Sweep:
    """From the nearest recent solution. What a `Solved` gives as its root is the `Solution` itself."""

    batch = 1

    def __init__(self, hosted: Hosted, scorer: Any, probing: Probing) -> None:
        self._hosted, self._scorer, self._probing = hosted, scorer, probing
        self._recent: collections.deque[tuple[float, np.ndarray]] = collections.deque(maxlen=8)

    def at(self, strengths: np.ndarray) -> Solved:
        hosted, level = self._hosted.at(strengths[0]), np.log(strengths[0] + 1e-300)
        _, start = min(self._recent, key=lambda known: abs(known[0] - level), default=(0, None))
        found = Solution(hosted, *solve_hosted(hosted, start), self._probing)
        if found.status == Status.OK:
            self._recent.append((level, found.theta))
        rows = Rows(found.z, found.predictions(self._scorer)[0], found.leverage)
        batch = Batch(found.theta[None], np.array([found.status], np.int32), Rows(*(array[None] for array in rows)))
        return Solved(batch, 1, lambda _: found)


class HostedSurvey(Survey):
    """Every strength has the same probes, so their noise moves the whole curve more than its minimum.

    A few are enough to compare strengths. A risk that is reported gets as many as `alo` would use.
    """

    def __init__(
        self, model: Model, X: Any, y: Any, estimate: functools.partial[Any], bar: "tqdm[Any]", mesh: Any = None
    ) -> None:
        given, self.by_alo = estimate.keywords, estimate.func is alo
        if mesh is not None:
            raise ValueError(
                "A sparse X, or probes, cannot go with a mesh, since the work is on the host. Drop either."
            )
        refuse_groups(given.get("groups") if self.by_alo else None)
        hosted = host(model, checked_rows(model, X, y, given.get("weights"), given.get("offset"), given.get("metric")))
        self._scorer = scorer_for(hosted, as_metric(given.get("metric")), bool(given.get("frequency")))
        self._model, self._arguments, self._estimate, self._bar = model, (X, y), estimate, bar
        self.problem, self.sign, self.batch = hosted.problem, orientation(given.get("metric")), 1
        self._probing = as_probing(given.get("probes"), given.get("key", 0))
        self.sweep = _Sweep(hosted, self._scorer, self._probing._replace(rough=True))
        self.approximate = self.by_alo and not is_exact(self.problem)

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        solved, strength = self.sweep.at(strengths), float(strengths[0])
        found, scorers = solved.root(strength), (self._scorer, self._scorer.by_default())
        costs = np.array([found.score(scorer)[0] for scorer in scorers]) * (self.sign, 1)
        training = np.array([scorer.risk(found.z) for scorer in scorers]) * (self.sign, 1)
        values = [*np.where(np.isfinite(costs), costs, np.inf), *training, found.leverage.sum()]
        fits = jax.tree.map(lambda array: np.asarray(array)[None], found.fit)
        point, entry = Point(strength, *np.array(values).tolist()), Entry(strength, solved, fits, 0)  # type: ignore[arg-type]
        self._bar.update()
        if self.by_alo:
            return [(point, entry)]
        risk = self._estimated(strength, Detail.NONE)
        return [(self.rescored(point, risk), entry._replace(risk=risk))]

    def risks(self, entry: Entry) -> None:
        return None

    def risk(self, entry: Entry, tolerance: Tolerance | None = None) -> tuple[bool, Callable[[Detail], Risk]]:
        if (known := entry.risk) is not None:
            return False, lambda detail: self._estimated(entry.strength, detail) if detail else known
        found, scorer, rows = entry.solved.root(entry.strength), self._scorer, len(self.problem.y)
        if found.randomized and self._probing.probes is None:
            found = Solution(found.hosted, found.theta, found.status, self._probing)
        error = found.error(scorer)
        # Each refit passes over all of X, and the rows that matter grow with it too. Beyond this, ALO is only flagged.
        if tolerance is None or error <= tolerance.trusted or rows > FACTORED:
            return False, functools.partial(found.alo, scorer, error=error)
        return True, functools.partial(
            found.risk, scorer, found.repaired(scorer, single_rows(rows), tolerance.repaired)
        )

    def _estimated(self, strength: float, detail: Detail) -> Risk:
        return quietly(self._estimate, (with_strength(self._model, strength), *self._arguments), detail)

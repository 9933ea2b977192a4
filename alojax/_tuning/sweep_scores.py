"""From the ALO predictions that a sweep gives to the scores that guide a search."""

import numpy as np

from .._backend.precision import as_floats
from .._data.rows import row_sums
from .._data.status import Status
from .._linalg.matrix_free import without_noise
from .._risk.check import is_exact
from .._risk.priority import shortened
from .._risk.rows import Rows
from .._risk.scoring import Scorer
from .._risk.support_changes import support_changes
from .._solvers.problem import Problem
from .sweeps import SolvedStrengths

_FEW_UNDETERMINED = 0.05
"""A share of the rows."""
_MOST_UNDETERMINED = 200
"""A fit with a leverage of 1 at more rows than this interpolates. Its neighbours tell its risk far more cheaply."""


class SweepScores:
    """For one problem, whose choice may be ``checked`` by refits afterwards."""

    def __init__(self, problem: Problem, scorer: Scorer, checked: bool, is_matrix_free: bool) -> None:
        self._problem, self._scorer, self._checked, self._is_matrix_free = problem, scorer, checked, is_matrix_free
        self._carried: tuple[float, np.ndarray] | None = None

    def of(self, solved: SolvedStrengths, strengths: np.ndarray, failed: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """For each strength: the scores of a `Point`, unsigned and NaN where it ``failed``, and if it is partial."""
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
        """If a check will follow, a search goes on though a few rows have no prediction, as with rare levels.

        Each keeps its held-out prediction from the weakest strength at which it had one. On a large sparse X,
        the `support_changes` are allowed for first.
        """
        rows, partial = solved.batch.rows, [False] * solved.size
        if not self._checked or self._problem.loss.kinked:
            return rows, partial
        if self._is_matrix_free and solved.batch.status[0] == Status.OK:
            problem = self._problem.replace(strength=as_floats(strengths[0]))
            rows = support_changes(problem, solved.batch.theta[0], self._scorer.fraction).applied(rows)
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
    held_out, training = (np.array(scorer.risks(z)) for z in (rows.predictions, rows.fitted))
    if rows.replicates is not None:
        held_out[0], _ = without_noise(scorer.risks(rows.replicates.predictions[0]), int(rows.replicates.probes[0]))
    return held_out, training

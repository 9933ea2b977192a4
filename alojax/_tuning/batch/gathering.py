"""The results of many problems, put into arrays as they come."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import Array
from ..._data.status import InsufficientData, Status
from ..._data.stored import replaced
from ..._model.model import Model
from ..._risk.results.risk import Risk
from ..._risk.results.variance import standard_error
from ..joint.space import Space
from ..strength.search import LIMITS
from ..tuned import Tuned
from ..tuned_each import TunedEach
from .held_rows import BY_ROW, ByRow, Distinct, HeldRows, with_rows
from .problems import take

HISTORY = ("strength", "risk", "df", "refitted")
_LONG_HISTORY = 2**17
"""A history of more numbers is kept in float32, if y is."""


class Outcomes(NamedTuple):
    """Of some problems' searches. Arrays have a leading axis over them.

    Attributes
    ----------
    risks, by_row, slots
        The stacked risks without the arrays `BY_ROW`, those arrays, and each problem's slot in them.
    history
        As in `Trials`. With ``over``, the values tried follow on its first axis.
    values
        With ``over``, the picked leaves, flattened and joined.
    """

    strengths: Array
    risks: Risk
    by_row: ByRow
    slots: np.ndarray
    history: np.ndarray
    limits: np.ndarray
    values: Array | None = None


class Gathering:
    """Holds the arrays of a `Risk` with a leading axis over all the problems, and those `BY_ROW` as `HeldRows`.

    Parameters
    ----------
    space
        The leaves that ``over`` picked, if any.
    """

    def __init__(self, count: int, space: Space | None) -> None:
        self._count, self._space = count, space
        self._values = np.full((count, 0 if space is None else sum(space.sizes)), np.nan)
        self._strengths, self._limits = np.full(count, np.nan), np.zeros(count, np.int8)
        self._history = np.full((len(HISTORY) + self._values.shape[1], count, 0), np.nan)
        self._arrays: dict[tuple[Any, ...], np.ndarray] = {}
        self._rows = HeldRows(count)
        self._common: Risk | None = None
        self._leaves, self._precision = 0, self._history.dtype
        self._refused: dict[int, InsufficientData] = {}

    def add(self, index: np.ndarray, outcomes: Outcomes) -> None:
        strengths, risks, by_row, slots, history, limits, values = outcomes
        self._strengths[index], self._limits[index], self._values[index] = strengths, limits, values
        if (lack := history.shape[2] - self._history.shape[2]) > 0:
            self._history = np.pad(self._history, ((0, 0), (0, 0), (0, lack)), constant_values=np.nan)
        self._history[:, index, : history.shape[2]] = history

        # A risk that failed lacks some of the arrays.
        arrays = jax.tree.leaves_with_path(risks)
        if self._common is None or len(arrays) > self._leaves:
            self._common = jax.tree.map(np.array, with_rows(take(risks, 0), by_row.of(slots[0])))
            self._leaves = len(arrays)
        self._rows.add(index, by_row, slots)
        self._precision = min(self._precision, by_row.block["_y"].dtype)
        for path, leaf in arrays:
            if path not in self._arrays:
                self._arrays[path] = np.zeros((self._count, *leaf.shape[1:]), leaf.dtype)
            self._arrays[path][index] = leaf

    def add_one(self, number: int, tuned: Tuned) -> None:
        fit = replaced(tuned.fit, _link=None, _kernel=None, _rows=None)
        stacked = jax.tree.map(lambda array: np.asarray(array)[None], replaced(tuned.risk, fit=fit, _link=None))
        block = {name: array for name in BY_ROW if (array := getattr(stacked, name)) is not None}
        by_row = ByRow(block, {"_tested": Distinct(block.pop("_tested"), np.zeros(1, int))})
        risks, penalty = replaced(stacked, **dict.fromkeys(BY_ROW)), tuned.model.penalty
        strength, limit = np.asarray(0.0 if penalty is None else penalty.strength), np.array(LIMITS.index(tuned.limit))
        history = history_table([tuned.history])
        values = None if self._space is None else self._space.values_in(tuned.model)
        self.add(np.array([number]), Outcomes(strength, risks, by_row, np.zeros(1, int), history, limit, values))

    def refuse(self, number: int, reason: InsufficientData) -> None:
        """The problem counts as a failure. If all are refused, the first reason is raised."""
        self._refused[number] = reason
        if len(self._refused) == self._count:
            raise self._refused[0]

    def result(
        self, model: Model, rows: Array | None, names: tuple[Hashable, ...] | None, rule: str, given: bool
    ) -> TunedEach:
        """Under a kernel, ``rows`` is the X that they were trained on: one for all, or a stack."""
        assert self._common is not None
        common, risks = self._common, jax.tree.map_with_path(lambda path, _: self._arrays.get(path), self._common)
        refused = list(self._refused)
        for array in jax.tree.leaves(risks):
            array[refused] = np.nan if array.dtype.kind == "f" else 0
        risks.status[refused] = risks.fit.status[refused] = Status.NOT_FINITE
        if rows is not None:
            rows = np.array(rows, risks.value.dtype)
            common = replaced(common, fit=replaced(common.fit, _rows=rows[0] if rows.ndim == 3 else rows))
            risks = replaced(risks, fit=replaced(risks.fit, _rows=rows if rows.ndim == 3 else None))
        se = None if risks._variance is None else standard_error(risks._variance, risks.value, False)
        strengths = np.where(risks.status == Status.OK, self._strengths, np.nan)
        table = self._history.astype(self._precision) if self._history.size > _LONG_HISTORY else self._history
        history = dict(zip(HISTORY, table[: len(HISTORY)], strict=True))
        stacked: dict[str, Any] = {"risk": replaced(risks, fit=replaced(risks.fit, coef=None))}
        stacked |= {"limit": self._limits, "history": history, **self._rows.arrays()}
        if (space := self._space) is not None:
            model, values = space.origin, np.where((risks.status == Status.OK)[:, None], self._values, np.nan)
            stacked |= {"leaves": space.by_name(values)}
            history["values"] = table[len(HISTORY) :].transpose(1, 2, 0)
        fit, outcome = (risks.fit.coef, risks.fit.intercept), (risks.status, risks.reliable)
        return TunedEach(
            strengths, risks.value, se, risks.df, *fit, *outcome, model, common, stacked, names, rule, given
        )


def history_table(histories: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The ``history`` of `Outcomes`, from those of `Tuned`. With ``over``, a strength of 1 marks each trial."""
    count = max(len(each["risk"]) for each in histories)

    def of_one(tried: dict[str, np.ndarray]) -> np.ndarray:
        ones = np.ones(len(tried["risk"]))
        table = np.vstack([*(tried.get(name, ones) for name in HISTORY), *np.transpose(tried.get("values", []))])
        return np.pad(table, ((0, 0), (0, count - len(ones))), constant_values=np.nan)

    return np.stack([of_one(each) for each in histories], axis=1)

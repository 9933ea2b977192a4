"""The results of many problems, put into arrays as they come."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import Array
from .._backend.choice import accelerator
from .._backend.compilation import fetch
from .._backend.memory import device_memory
from .._data.status import InsufficientData, Status
from .._data.stored import replaced
from .._model.model import Model
from .._risk.risk import Risk
from .._risk.variance import standard_error
from .problems import take
from .search import LIMITS
from .space import Space
from .tuned import Tuned
from .tuned_each import BY_ROW, TunedEach, with_rows

HISTORY = ("strength", "risk", "df", "refitted")


class Outcomes(NamedTuple):
    """Of some problems' searches. Arrays have a leading axis over them.

    Attributes
    ----------
    risks, block, slots
        The stacked risks without the arrays `BY_ROW`, a block of those, and each problem's slot in it.
    history
        As in `Trials`. With ``over``, the values tried follow on its first axis.
    values
        With ``over``, the picked leaves, flattened and joined.
    """

    strengths: Array
    risks: Risk
    block: dict[str, Array]
    slots: np.ndarray
    history: np.ndarray
    limits: np.ndarray
    values: Array | None = None


class Gathering:
    """Holds the arrays of a `Risk` with a leading axis over all the problems, but for those `BY_ROW`.

    Those stay in the blocks that they came in, and so on the accelerator while it has room.

    Parameters
    ----------
    tested_alike
        Whether all test the same rows with the same weights, of which one copy is then enough.
    space
        The leaves that ``over`` picked, if any.
    """

    def __init__(self, count: int, tested_alike: bool, space: Space | None) -> None:
        self._count, self._tested_alike, self._space = count, tested_alike, space
        self._values = np.full((count, 0 if space is None else sum(space.sizes)), np.nan)
        self._strengths, self._limits = np.full(count, np.nan), np.zeros(count, np.int8)
        self._history = np.full((len(HISTORY) + self._values.shape[1], count, 0), np.nan)
        self._arrays: dict[tuple[Any, ...], np.ndarray] = {}
        self._blocks: list[dict[str, Array]] = []
        self._places = np.full((count, 2), -1)
        self._room = _room_on_accelerator()
        self._common: Risk | None = None
        self._leaves = 0
        self._refused: dict[int, InsufficientData] = {}

    def add(self, index: np.ndarray, outcomes: Outcomes) -> None:
        strengths, risks, block, slots, history, limits, values = outcomes
        self._strengths[index], self._limits[index], self._values[index] = strengths, limits, values
        if (lack := history.shape[2] - self._history.shape[2]) > 0:
            self._history = np.pad(self._history, ((0, 0), (0, 0), (0, lack)), constant_values=np.nan)
        self._history[:, index, : history.shape[2]] = history

        # A risk that failed lacks some of the arrays.
        if self._common is None or len(jax.tree.leaves(risks)) > self._leaves:
            self._common, self._leaves = with_rows(take(risks, 0), block, slots[0]), len(jax.tree.leaves(risks))
            self._common = jax.tree.map(np.array, self._common)
        if self._tested_alike:
            del block["_tested"]
        self._room -= sum(array.nbytes for array in block.values())
        self._places[index] = np.column_stack([np.full(len(index), len(self._blocks)), slots])
        self._blocks.append(block if self._room > 0 else fetch(block))
        for path, leaf in jax.tree.leaves_with_path(risks):
            if path not in self._arrays:
                self._arrays[path] = np.zeros((self._count, *leaf.shape[1:]), leaf.dtype)
            self._arrays[path][index] = leaf

    def add_one(self, number: int, tuned: Tuned) -> None:
        fit = replaced(tuned.fit, _link=None, _kernel=None, _rows=None)
        stacked = jax.tree.map(lambda array: np.asarray(array)[None], replaced(tuned.risk, fit=fit, _link=None))
        block = {name: array for name in BY_ROW if (array := getattr(stacked, name)) is not None}
        risks, penalty = replaced(stacked, **dict.fromkeys(BY_ROW)), tuned.model.penalty
        strength, tried, values = np.asarray(0.0 if penalty is None else penalty.strength), tuned.history, None
        history = np.array([tried.get(name, np.ones(len(tried["risk"]))) for name in HISTORY])
        if self._space is not None:
            history, values = np.vstack([history, tried["values"].T]), self._space.values_in(tuned.model)
        limit = np.array(LIMITS.index(tuned.limit))
        self.add(
            np.array([number]), Outcomes(strength, risks, block, np.zeros(1, int), history[:, None], limit, values)
        )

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
        history = dict(zip(HISTORY, self._history[: len(HISTORY)], strict=True))
        stacked: dict[str, Any] = {"risk": risks, "limit": self._limits, "history": history}
        stacked |= {"blocks": self._blocks, "places": self._places}
        if (space := self._space) is not None:
            model, values = space.origin, np.where((risks.status == Status.OK)[:, None], self._values, np.nan)
            stacked |= {"leaves": space.by_name(values)}
            history["values"] = self._history[len(HISTORY) :].transpose(1, 2, 0)
        fit, outcome = (risks.fit.coef, risks.fit.intercept), (risks.status, risks.reliable)
        return TunedEach(
            strengths, risks.value, se, risks.df, *fit, *outcome, model, common, stacked, names, rule, given
        )


def _room_on_accelerator() -> float:
    """The bytes of results that may stay there. On a mesh none do, since reading them would take every process."""
    held = accelerator()
    return 0 if held is None or held.mesh is not None else device_memory(held.device) / 8

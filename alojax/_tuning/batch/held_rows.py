"""The arrays of many problems' risks that have an entry per row, held so that they take little memory.

Those that differ between problems are in blocks, each of several problems. Those that many problems share, such as the
leverages of least squares at one strength, are held once. What is cheap to derive is left out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import metrics
from ..._backend.arrays import Array, overwrite
from ..._backend.choice import accelerator
from ..._backend.compilation import fetch, program
from ..._backend.memory import padded_batch, room_to_keep
from ..._backend.precision import as_floats
from ..._data.stored import replaced
from ..._model.builtin_metric import Metric
from ..._model.links import Identity
from ..._model.metric import bound, score
from ..._risk.results.diagnostics import pooling_bias
from ..._risk.results.risk import Risk
from ..._risk.scoring import Scorer
from ...losses import Squared

BY_ROW = ("predictions", "pointwise", "influence", "leverage", "refitted", "shared", "_y", "_tested")
"""The fields of a `Risk` that have an entry per row."""


class Distinct(NamedTuple):
    """An array for each of some problems: problem k has ``values[which[k]]``."""

    values: np.ndarray
    which: np.ndarray


class ByRow(NamedTuple):
    """What `with_rows` takes, by name. The ``block`` has a leading axis over problems, and may be padded."""

    block: dict[str, Array]
    distinct: dict[str, Distinct]

    def of(self, slot: int) -> dict[str, np.ndarray]:
        shared = {name: values[which[slot], ...] for name, (values, which) in self.distinct.items()}
        return {name: fetch(array)[slot, ...] for name, array in self.block.items()} | shared


class HeldRows:
    """Gathers the `ByRow` of ``count`` problems. Blocks stay on the accelerator while it has room."""

    def __init__(self, count: int) -> None:
        self._blocks: list[dict[str, Array]] = []
        self._places, self._used, self._room = np.full((count, 2), -1), 0, _room_on_accelerator()
        self._known: dict[str, dict[bytes, tuple[int, np.ndarray]]] = {}
        self._which: dict[str, np.ndarray] = {}

    def add(self, index: np.ndarray, by_row: ByRow, slots: np.ndarray) -> None:
        """For the problems ``index``, which are in these ``slots``."""
        for name, (values, which) in by_row.distinct.items():
            known = self._known.setdefault(name, {})
            places = [known.setdefault(own.tobytes(), (len(known), np.array(own)))[0] for own in values]
            if name not in self._which:
                self._which[name] = np.full(len(self._places), -1, np.int32)
            self._which[name][index] = np.array(places)[which[slots]]

        block = by_row.block
        if self._fits_in_padding(block, len(slots)):
            size, free = len(block["_y"]), self._used + np.arange(len(slots))
            self._blocks[-1] = _copied(self._blocks[-1], padded_batch(free, size), block, padded_batch(slots, size))
            slots = free
        else:
            self._room -= sum(array.nbytes for array in block.values())
            self._blocks.append(block if self._room > 0 else _on_host(block, slots[-1] + 1))
        self._places[index, 0], self._places[index, 1], self._used = len(self._blocks) - 1, slots, slots[-1] + 1

    def arrays(self) -> dict[str, Any]:
        """For `rows_of`."""
        values = {name: np.array([own for _, own in known.values()]) for name, known in self._known.items()}
        distinct = {name: (values[name], which) for name, which in self._which.items()}
        return {"blocks": self._blocks, "places": self._places, "distinct": distinct}

    def _fits_in_padding(self, block: dict[str, Array], count: int) -> bool:
        """That of the last block, if both are on the accelerator."""
        last = self._blocks[-1] if self._blocks else {}
        if last.keys() != block.keys() or not all(isinstance(a, jax.Array) for a in (*last.values(), *block.values())):
            return False
        return self._used + count <= len(last["_y"]) == len(block["_y"])


def _on_host(block: dict[str, Array], count: int) -> dict[str, Array]:
    return {name: array if len(array) == count else np.array(array[:count]) for name, array in fetch(block).items()}


def _room_on_accelerator() -> float:
    """The bytes of results that may stay there. On a mesh none do, since reading them would take every process."""
    held = accelerator()
    return 0 if held is None or held.mesh is not None else room_to_keep()


@program
def _copied(target: dict[str, Array], places: Array, source: dict[str, Array], slots: Array) -> dict[str, Array]:
    return {name: overwrite(array, places, source[name][slots]) for name, array in target.items()}


def rows_of(held: dict[str, Any], problem: int) -> dict[str, np.ndarray] | None:
    """What `with_rows` takes, from `HeldRows.arrays`. None for a problem that was refused."""
    block, slot = held["places"][problem]
    if block < 0:
        return None
    distinct = held.get("distinct", {}).items()
    shared = {name: values[which[problem], ...] for name, (values, which) in distinct if which[problem] >= 0}
    return ByRow(held["blocks"][block], {}).of(slot) | shared


def exact_predictions(held: dict[str, Any]) -> Iterator[tuple[np.ndarray, ...]]:
    """For the problems of least squares, some at a time: their numbers, y, held-out predictions and test weights.

    The second and third are (rows, problems), and the weights serve them all.
    """
    for place, block in enumerate(held.get("blocks", ())):
        if "residuals" not in block:
            continue
        (weights, which), numbers = held["distinct"]["_tested"], np.flatnonzero(held["places"][:, 0] == place)
        for kind in np.unique(which[numbers]):
            some = numbers[which[numbers] == kind]
            y, residuals = (as_floats(fetch(block[name])[held["places"][some, 1]]).T for name in ("_y", "residuals"))
            yield some, y, y - residuals, weights[kind]


def with_rows(risk: Risk, own: dict[str, np.ndarray]) -> Risk:
    """One problem's risk with its arrays, which are the fields `BY_ROW` unless there is a ``"curvature"``.

    With one, they are from a batch and leave out a mask of no refits, the bias that a pooled AUC would have, and the
    influence, which is the distance from the ``"fitted"`` values. Least squares leaves out more:

    - ``"residuals"`` and ``"fitted_residuals"`` stand for y less the predictions and less the fitted values.
    - If rows left ``"alone"``, the fitted values follow from the leverages. Without either there is no influence.
    - If it is marked ``"squared"``, each row's metric is the risk's built-in one, or else the squared residual.
    """
    own = {name: array.astype(risk.value.dtype) if array.dtype.kind == "f" else array for name, array in own.items()}
    if "curvature" not in own:
        return replaced(risk, **own)
    assert risk._observations is not None
    if "residuals" in own:
        own["predictions"] = own["_y"] - own["residuals"]
    y, predictions, tested = own["_y"], own["predictions"], own.get("_tested", risk._tested)
    if own.get("squared"):
        own["pointwise"] = (y - predictions) ** 2
        if isinstance(metric := risk._metric, Metric) and metric is not metrics.squared_error:
            own["pointwise"] = np.asarray(score(bound(metric, Identity()), y, predictions, tested)[1])
    rows = Scorer(None, Squared(), y, tested, risk._observations.frequency, None)
    if (fitted := _fitted(own, rows.fraction)) is not None:
        own["influence"] = abs(predictions - fitted)
    bias, curvature = risk._diagnostics.bias, own["curvature"]
    if not np.isnan(curvature):
        bias = pooling_bias(rows, risk._observations.groups(len(y)), predictions, None, curvature)
    fields = {"refitted": np.zeros(len(y), bool), "influence": None, "leverage": None}
    fields |= {name: own[name] for name in BY_ROW if name in own}
    return replaced(risk, **fields, _diagnostics=risk._diagnostics._replace(bias=bias))


def _fitted(own: dict[str, np.ndarray], fraction: Array) -> Array | None:
    y, predictions = own["_y"], own["predictions"]
    if "fitted_residuals" in own:
        return y - own["fitted_residuals"]
    if "alone" in own and "leverage" in own:
        return predictions + (y - predictions) * fraction * own["leverage"]
    return own.get("fitted")

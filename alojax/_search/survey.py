"""A model's risk as a function of its strength, evaluated on demand and remembered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from tqdm import tqdm

from .._curvature.rowspace import RowSpace, is_wide, row_space
from .._inputs import Data, checked
from .._metric import as_metric, orientation, score
from .._model import Model
from .._precision import compiled
from .._problem import Frame, Problem, pose
from .._risk.result import Risk, as_risk
from .._status import Status, first_failure, flag, void_unless_ok
from .sweeps import Batch, sweep_for


class Point(NamedTuple):
    """One strength. ``cost`` is the metric's risk, signed so that lower is better, and ``loss`` the default metric's.

    Both are infinite where the risk failed. ``df`` is NaN where the fit did.
    """

    strength: float
    cost: float
    loss: float
    training_cost: float
    training_loss: float
    df: float


class Entry(NamedTuple):
    """Where a strength's full results are: ``slot`` along the leading axis of ``risks`` and ``fitted``."""

    risks: Risk
    fitted: Array | np.ndarray
    slot: int

    def risk(self) -> Risk:
        """The result, as NumPy arrays of its own."""
        return jax.tree.map(lambda array: np.asarray(array)[self.slot, ...].copy(), self.risks)


class Survey:
    """Evaluates strengths by the fastest sweep.

    Attributes
    ----------
    problem
        The problem that is solved; for wide data under a ridge penalty, the narrow one.
    """

    def __init__(self, model: Model, data: Data, metric: Any, frequency: bool, bar: "tqdm[Any]") -> None:
        self._posed, self._frame, self._space = _prepare(model, data)
        if isinstance(self._posed.design, Tracer):
            raise ValueError(
                "path and tune adapt as they go, so they cannot run under jit, vmap or grad. Use alo there."
            )
        self.problem = self._posed if self._space is None else self._space.narrow
        self._frequency = bool(frequency)
        self.sweep = sweep_for(self.problem, self._frequency)
        self.sign, self._metric, self._bar = orientation(metric), as_metric(metric), bar

    def visit(self, strengths: np.ndarray) -> list[tuple[Point, Entry]]:
        """Evaluate the first of the strengths, and as many of the next as come cheaply with it."""
        batch, count = self.sweep.at(strengths[: self.sweep.batch])
        risks, scores = _assess(self._posed, self._frame, self._space, self._metric, batch, self._frequency)
        table = np.asarray(scores)[:count] * (self.sign, 1, self.sign, 1, 1)
        table[:, :2] = np.where(np.isfinite(table[:, :2]), table[:, :2], np.inf)
        self._bar.update(count)
        return [
            (Point(float(strengths[slot]), *values), Entry(risks, batch.rows.fitted, slot))
            for slot, values in enumerate(table.tolist())
        ]


def checked_for_search(name: str, model: Model, X: Any, y: Any, weights: Any, offset: Any, metric: Any) -> Data:
    """`checked`, and that there is a strength to vary."""
    data = checked(model, X, y, weights, offset, metric)
    if model.penalty is None:
        raise ValueError(f"{name} varies the penalty's strength, but the model has no penalty. Add one, or call alo.")
    return data


@compiled
def _prepare(model: Model, data: Data) -> tuple[Problem, Frame, RowSpace | None]:
    problem, frame = pose(model, data)
    # Nothing was traced, so everything has been checked.
    return problem, Frame(frame.centre, jnp.array(True)), row_space(problem) if is_wide(problem) else None


@compiled
def _assess(
    problem: Problem,
    frame: Frame,
    space: RowSpace | None,
    metric: Callable[..., Any] | None,
    batch: Batch,
    frequency: bool,
) -> tuple[Risk, Array]:
    def assess(one: Batch) -> tuple[Risk, Array]:
        theta, status, rows = one
        if space is not None:
            theta, status = space.lift(theta), first_failure(flag(~space.accurate, Status.SINGULAR), status)
        risk, own = as_risk(problem, frame, metric, theta, status, rows, frequency), problem.loss.metric
        fitted = void_unless_ok(risk.fit.status, rows.fitted)
        others = ((own, risk.predictions), (metric or own, fitted), (own, fitted))
        scores = (score(fn, problem.y, z, problem.weights)[0] for fn, z in others)
        return risk, jnp.stack([risk.value, *scores, risk.df])

    return jax.vmap(assess)(batch)

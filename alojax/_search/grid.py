"""The risk of each of many models."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_matrix
from .._batch import batches_models, is_traced, lanes_for, progress, serial_blas
from .._domain import as_leaf
from .._inputs import Data, in_domains
from .._metric import orientation
from .._model import Model, loss_of
from .._precision import compiled, working_dtype
from .._risk.alo import alo
from .._risk.coupling import Detail
from .._risk.estimators import Traceable, adapts, bind, checked_with
from .._risk.result import Risk
from .._risk.validate import holdout, kfold, loo
from .._status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .leaves import leaves_of, with_leaves
from .review import quietly
from .stack import unstack

_SHOWN = 5


class Grid(eqx.Module):
    """One entry per model, in the order given.

    Attributes
    ----------
    risks, df, status, reliable
        Arrays of one length, with the meanings that they have in `Risk`. A model that failed has NaN.
    best
        The model with the best risk; among equals, the first. None if all failed.
    """

    risks: Array
    df: Array
    status: Array
    reliable: Array
    best: Model | None
    _settings: dict[str, np.ndarray]
    _sign: float = eqx.field(static=True)

    @property
    def best_index(self) -> int | None:
        """The position of ``best``."""
        return None if self.best is None else int(np.nanargmin(self._sign * np.asarray(self.risks)))

    def table(self) -> dict[str, np.ndarray]:
        """Columns for ``pandas.DataFrame`` or the like: what differs between the models, and then their results."""
        status = np.array([Status(code).name for code in np.asarray(self.status)])
        results = {"risk": self.risks, "df": self.df, "status": status, "reliable": self.reliable}
        return self._settings | {name: np.asarray(column) for name, column in results.items()}

    def __repr__(self) -> str:
        order, failed = np.argsort(self._sign * np.asarray(self.risks), kind="stable"), np.count_nonzero(self.status)
        columns = [
            [name] + [f"{cell:.6g}" if column.dtype.kind == "f" else str(cell) for cell in column[order[:_SHOWN]]]
            for name, column in ({"index": np.arange(len(order))} | self.table()).items()
        ]
        padded = [[cell.rjust(max(map(len, column)) + 2) for cell in column] for column in columns]
        title = f"Grid of {len(order)} models{f', of which {failed} failed' * bool(failed)}. The best:"
        return "\n".join([title, *map("".join, zip(*padded, strict=True))])


def grid(
    models: Any,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    groups: Any = None,
    estimator: Callable[..., Any] = alo,
) -> Grid:
    """Estimate the risk of each of many models, on the same held-out rows.

    Models that differ only in their hyperparameters share compiled code. Like `path`, which is faster if only the
    strength varies, it flags ALO but does not repair it, and cannot be transformed. Other arguments are those of
    `tune`.

    Parameters
    ----------
    models
        A list of models, or one whose hyperparameters have a leading axis, as `product` and ``jax.vmap`` make.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some models failed, or the risk of the best is not ``reliable``.
    """
    if is_traced((models, X, y)):
        raise ValueError(
            "grid runs from the host, so it cannot run under jit, vmap or grad. Use jax.vmap of alo there."
        )
    listed = unstack(models, as_matrix(X).shape[1])
    estimate = bind(estimator, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups)
    given, sign = estimate.keywords, orientation(estimate.keywords.get("metric"))

    # An invalid hyperparameter fails its own model, unless that leaves none.
    valid = [index for index, model in enumerate(listed) if in_domains(model)] or [0]
    losses = [loss_of(listed[index]) for index in valid]
    if given.get("metric") is None and not all(eqx.tree_equal(losses[0], loss) for loss in losses):
        raise ValueError("The models have different losses, and so different default metrics. Give one metric.")
    kinds = collections.defaultdict(list)
    for index in valid:
        arrays, static = eqx.partition(listed[index], eqx.is_array)
        shapes = tuple(array.shape for array in jax.tree.leaves(arrays))
        kinds[jax.tree.structure(listed[index]), shapes, tuple(jax.tree.leaves(static))].append(index)

    found = np.tile([np.nan, np.nan, Status.NOT_FINITE, False], (len(listed), 1))
    with progress("grid", len(valid), "models") as bar:
        for members in kinds.values():
            data = checked_with(estimate, listed[members[0]], X, y)
            evaluate, size = _evaluator(estimate, data, listed[members[0]])
            for chunk in np.split(members, range(size, len(members), size)):
                with serial_blas(min(data.X.shape)):
                    found[chunk] = evaluate([listed[index] for index in chunk])
                bar.update(len(chunk))

    risks, df, status, reliable = *found.T[:2].astype(working_dtype()), found[:, 2].astype(np.int32), found[:, 3] > 0
    index = int(np.argsort(sign * risks, kind="stable")[0])
    best = with_leaves(listed[index], {leaf.position: as_leaf(leaf.value) for leaf in leaves_of(listed[index])})
    if status.any():
        warn(
            f"{np.count_nonzero(status)} of {len(listed)} models failed and have NaN, the first being number "
            f"{np.argmax(status != 0)}. Call {estimate.func.__name__ if _is_ours(estimate) else 'the estimator'} on "
            "one for the cause.",
            ConvergenceWarning,
        )
    if not (status[index] or reliable[index]):
        warn(
            f"The risk of the best model, {best}, is unreliable. Call the estimator on it for the cause; where ALO is "
            "off, estimator=functools.partial(loo, tol=0.01) repairs it.",
            ReliabilityWarning,
        )
    risks, df, status, reliable = jax.device_put((risks, df, status, reliable))
    return Grid(risks, df, status, reliable, None if status[index] else best, _settings(listed), sign)


def _is_ours(estimate: functools.partial[Any]) -> bool:
    return estimate.func in (alo, loo, kfold, holdout)


def _evaluator(estimate: functools.partial[Any], data: Data, model: Model) -> tuple[Callable[..., Any], int]:
    """What gives the `_summary` of some models of one kind, and how many it takes at once."""
    together = batches_models()
    # On a CPU, refits are quickest when the host picks their shortcuts.
    if not _is_ours(estimate) or adapts(estimate) or not (together or estimate.func is alo):
        return lambda models: _summary(quietly(estimate, (models[0], data.X, data.y), Detail.NONE)), 1
    rows, columns = data.X.shape
    size, estimator = (
        lanes_for(2**20, rows * (columns + 1 if model.kernel is None else rows)),
        Traceable(estimate, data),
    )

    def evaluate(models: list[Model]) -> np.ndarray:
        padded = models + models[-1:] * (size - len(models))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves) if eqx.is_array(leaves[0]) else leaves[0], *padded)
        return np.asarray(_chunk(estimator, stacked, np.array(len(models)), size, together))[: len(models)]

    return evaluate, size


@compiled
def _chunk(estimator: Traceable, models: Model, count: Array, size: int, together: bool) -> Array:
    """(size, 4). The summaries of the first ``count`` models: all in one batch, or in turn."""
    arrays, static = eqx.partition(models, eqx.is_array)

    def one(index: Array) -> Array:
        return _summary(estimator(eqx.combine(jax.tree.map(lambda array: array[index], arrays), static)))

    if together:
        return jax.vmap(one)(jnp.arange(size))
    return lax.fori_loop(0, count, lambda index, found: found.at[index].set(one(index)), jnp.zeros((size, 4)))


@compiled
def _summary(risk: Risk) -> Array:
    return jnp.array([risk.value, jnp.nan if risk.df is None else risk.df, risk.status, risk.reliable], float)


def _settings(models: list[Model]) -> dict[str, np.ndarray]:
    """The hyperparameters that differ between models, by their shortest names, or else a description of each."""
    if len({jax.tree.structure(model) for model in models}) > 1:
        return {"model": np.array(list(map(repr, models)))}
    leaves, flat, found = leaves_of(models[0]), [jax.tree.leaves(model) for model in models], {}
    ends = collections.Counter(leaf.name.split(".")[-1] for leaf in leaves) + collections.Counter(["risk", "df"])
    for leaf in leaves:
        values, end = [each[leaf.position] for each in flat], leaf.name.split(".")[-1]
        if len({value.tobytes() for value in values}) > 1:
            cells = (
                [np.array2string(value.ravel(), threshold=6) for value in values]
                if any(map(np.ndim, values))
                else values
            )
            found[end if ends[end] == 1 else leaf.name] = np.array(cells)
    return found

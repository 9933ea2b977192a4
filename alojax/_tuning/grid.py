"""The risk of each of many models."""

import collections
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jax.sharding import Mesh

from .._backend.arrays import Array, to_numpy
from .._backend.choice import is_transforming
from .._backend.precision import working_dtype
from .._backend.progress import progress
from .._backend.threads import blas_for
from .._cv.estimator import Estimator, as_estimator
from .._data.arrays import is_for_accelerator
from .._data.domain import NONNEGATIVE
from .._data.frames import columns_of
from .._data.status import ConvergenceWarning, ReliabilityWarning, Status, warn
from .._data.stored import Stored
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._inputs.checks import as_design_matrix, in_domains
from .._inputs.entry import entry_point
from .._model.builtin_metric import Metric
from .._model.metric import MetricLike, orientation
from .._model.model import Model, loss_of
from .._risk.alo import alo
from .._risk.rescoring import by_metric, identity_of
from .._risk.risk import Risk
from .confirmation import check_contenders
from .evaluators import FAILED, Family
from .leaves import leaves_of
from .stack import Flat, by_all_but_strength, unstack

_SHOWN = 5


class Grid(Stored):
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
    _metric: Metric | str | None = eqx.field(static=True, default=None)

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
        failures = f", of which {failed} failed" if failed else ""
        title = f"Grid of {len(order)} models{failures}. The best{by_metric(self._metric)}:"
        return "\n".join([title, *map("".join, zip(*padded, strict=True))])


@entry_point
def grid(
    models: Any,
    X: MatrixLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    mesh: Mesh | None = None,
) -> Grid:
    """Estimate the risk of each of many models, on the same held-out rows.

    Models that differ only in their strength are solved side by side, on an accelerator or a mesh too. ALO is corrected
    by refits wherever it could decide the choice, and elsewhere only flagged. It cannot be transformed. On a CPU,
    `path` is faster if only the strength varies. Other arguments are those of `tune`.

    Parameters
    ----------
    models
        A list of models, or one whose hyperparameters have a leading axis, as `product` and ``jax.vmap`` make.
    mesh
        A ``jax.sharding.Mesh``, over all of whose devices the models are spread. Each holds a copy of X. If it spans
        processes, every one must make the same call, and every one gets the result.

    Warns
    -----
    ConvergenceWarning, ReliabilityWarning
        If some models failed, or the risk of the best is not ``reliable``.
    """
    if is_transforming():
        raise ValueError(
            "grid runs from the host, so it cannot run under jit, vmap or grad. Use jax.vmap of alo there."
        )
    columns = X.shape[1] if is_for_accelerator(X) else as_design_matrix(X).shape[1]  # type: ignore[union-attr]
    listed = unstack(models, columns, columns_of(X))
    bound = as_estimator(
        estimator, X, y, tol, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    sign = orientation(bound.metric)

    with blas_for(X):
        found, standardized, members = _summaries(listed, bound, X, y)

    def check(index: int, least: float) -> tuple[float, float]:
        family, place = members[index]
        found[index] = family.checked(place)
        return float(np.nan_to_num(sign * found[index, 0], nan=np.inf, posinf=np.inf)), 0.0

    costs = np.where(np.isnan(found[:, 0]), np.inf, sign * found[:, 0])
    index = int(np.argmin(costs))
    if bound.tolerance is not None:
        # ALO keeps the scales of a standardized model's columns, so such a model cannot win unchecked.
        unsettled = np.nextafter(bound.tolerance, 1) * standardized
        with blas_for(X):
            index = check_contenders(costs, np.maximum(found[:, 4], unsettled), sign, bound.tolerance, check)

    risks, df, status, reliable = *found.T[:2].astype(working_dtype()), found[:, 2].astype(np.int32), found[:, 3] > 0
    best = listed[index].model
    if status.any():
        warn(
            f"{np.count_nonzero(status)} of {len(listed)} models failed and have NaN, the first being number "
            f"{np.argmax(status != 0)}. Call {bound.abilities.name} on "
            "one for the cause.",
            ConvergenceWarning,
        )
    if not (status[index] or reliable[index]):
        warn(
            f"The risk of the best model, {best}, is unreliable. Call {bound.abilities.name} on it for the cause.",
            ReliabilityWarning,
        )
    name = identity_of(bound.metric, loss_of(best))
    return Grid(risks, df, status, reliable, None if status[index] else best, _settings(listed), sign, name)


def _summaries(
    models: list[Flat], estimator: Estimator, X: MatrixLike, y: ArrayLike
) -> tuple[np.ndarray, np.ndarray, dict[int, tuple[Family, int]]]:
    """The `summary_of` each model, which standardize, and each one's family and place in that.

    An invalid hyperparameter fails its own model alone.
    """
    found, standardized, families = np.tile(FAILED, (len(models), 1)), np.zeros(len(models), bool), []
    for model, places, strengths in by_all_but_strength(models):
        if strengths is not None:
            places, strengths = (each[NONNEGATIVE.contains(strengths)] for each in (places, strengths))
        if len(places) and _is_valid(model := models[places[0]].model):
            families.append((model, places, strengths))
    if not families:
        estimator.checked(models[0].model, X, y)  # which says what is wrong
    losses = [loss_of(model) for model, _, _ in families]
    if estimator.metric is None and not all(eqx.tree_equal(*to_numpy((losses[0], loss))) for loss in losses):
        raise ValueError("The models have different losses, and so different default metrics. Give one metric.")

    inputs, members = None, dict[int, tuple[Family, int]]()
    with progress("grid", sum(len(places) for _, places, _ in families), "models") as bar:
        for (model, places, strengths), loss in zip(families, losses, strict=True):
            # A loss's hyperparameters may narrow its labels, as Tweedie's power does.
            is_like_the_last = inputs is not None and type(loss) is type(loss_of(inputs.model))
            if inputs is None or not is_like_the_last or loss.label_domain().contains(inputs.data.y).all():
                inputs, family = estimator.checked(model, X, y), Family((model, X, y), strengths, estimator)
                found[places], standardized[places] = family.summaries(inputs, bar.update), model.standardize
                members |= {index: (family, place) for place, index in enumerate(places.tolist())}
    return found, standardized, members


def _is_valid(model: Model) -> bool:
    summands = () if model.penalty is None else model.penalty.summands
    return in_domains(model) and all(part.is_consistent() for part in summands)


def _settings(models: list[Flat]) -> dict[str, np.ndarray]:
    """The hyperparameters that differ between models, by their shortest names, or else a description of each."""
    if len({each.structure for each in models}) > 1:
        return {"model": np.array([repr(each.model) for each in models])}
    leaves, found = leaves_of(models[0].model), {}
    ends = collections.Counter(leaf.name.split(".")[-1] for leaf in leaves) + collections.Counter(["risk", "df"])
    for leaf in leaves:
        values, end = [each.leaves[leaf.position] for each in models], leaf.name.split(".")[-1]
        if len({value.tobytes() for value in values}) > 1:
            cells = (
                [np.array2string(value.ravel(), threshold=6) for value in values]
                if any(map(np.ndim, values))
                else values
            )
            found[end if ends[end] == 1 else leaf.name] = np.array(cells)
    return found

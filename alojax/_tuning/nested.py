"""The risk of a whole search."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend.arrays import Array, to_backend
from .._backend.choice import is_transforming
from .._backend.progress import progress
from .._cv.estimator import as_estimator
from .._data.domain import BINARY
from .._data.frames import take_rows
from .._data.rows import by_row
from .._data.status import Status, quiet
from .._data.types import ArrayLike, Folds, Key, MatrixLike, Numbers
from .._inputs.entry import entry_point
from .._inputs.splits import as_folds, as_groups, is_splitter, listed_folds, require_rows
from .._model.metric import MetricLike
from .._model.model import Model, Over, loss_of
from .._risk.alo import alo
from .._risk.covariance import Detail, detail_of
from .._risk.result import HeldOut, Risk, finished_risk, warn_if_unreliable
from .._risk.scoring import Scorer
from .._solvers.fit import Fit
from .tune import search


@entry_point
def nested(
    model: Model,
    X: MatrixLike,
    y: ArrayLike,
    *,
    folds: Folds = 10,
    key: Key = 0,
    over: Over | None = None,
    optimizer: Any = None,
    steps: int = 200,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    metric: MetricLike | None = None,
    frequency: bool = False,
    groups: ArrayLike | None = None,
    estimator: Callable[..., Risk] = alo,
    tol: float | None = 0.01,
    uncertainty: bool = True,
) -> Risk:
    """The k-fold risk of `tune`: each fold is predicted by a model that was tuned and fitted without it.

    Unlike a tuned risk it is not optimistic. Its ``fit`` is the one tuned on all rows, and its ``se`` has no pair term.
    ``folds`` and ``key`` are as for `kfold`, and other arguments as for `tune`. Groups stay whole at both levels.

    Warns
    -----
    ConvergenceWarning
        If a search failed.
    """
    if is_transforming():
        raise ValueError("nested adapts as it goes, so it cannot run under jit, vmap or grad.")
    bound = as_estimator(
        estimator, X, y, tol, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups
    )
    inputs = bound.checked(model, X, y)
    data, loss, clusters = inputs.data, loss_of(inputs.model), as_groups(bound.groups, len(inputs.data.y))
    split = as_folds(listed_folds(folds, X, y, bound.groups), data.y, data.weights, clusters, key, loss.categorical)
    require_rows(split, data.y, data.weights, bound.frequency, loss.labels is BINARY)

    def tuned(weights: Array) -> tuple[Fit, np.ndarray]:
        inner = bound.replace(weights=weights)
        if is_splitter(splitter := getattr(estimator, "keywords", {}).get("folds")):
            kept = np.flatnonzero(weights)
            pairs = listed_folds(splitter, *(take_rows(each, kept) for each in (X, y, bound.groups)))
            inner = inner.replace(
                options=inner.options | {"folds": [(kept[train], kept[test]) for train, test in pairs]}
            )
        fit = to_backend(search(model, data.X, data.y, inner, over, optimizer, steps, Detail.NONE).fit)
        bar.update()
        return fit, np.asarray(fit.predict(data.X, data.offset))

    sets, labels = split.sets, np.asarray(split.sets.labels)
    predictions, status = np.full(data.offset.shape, np.nan, data.y.dtype), np.int32(Status.OK)
    with quiet(), progress("nested", sets.count + 1, "searches") as bar:
        fit, fitted = tuned(data.weights)
        for index in range(sets.count):
            inner, z = tuned(data.weights * ~sets.absent(index))
            predictions, status = np.where(by_row(labels == index, z), z, predictions), status or np.int32(inner.status)

    held = HeldOut(predictions, fitted, None, labels < sets.count, status, sets=sets)
    scorer = Scorer(inputs.metric, loss, data.y, data.weights, bound.frequency, clusters and clusters.sets, sets)
    risk = finished_risk(scorer, fit, held, detail_of(uncertainty))
    warn_if_unreliable(risk, split)
    return risk

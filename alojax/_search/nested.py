"""The risk of a whole search."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._batch import is_traced, progress
from .._domain import BINARY
from .._entry import entry_point
from .._frames import take_rows
from .._metric import as_metric
from .._model import Model, loss_of
from .._risk.alo import alo
from .._risk.coupling import Detail, detail_of
from .._risk.doubts import warn_if_unreliable
from .._risk.estimators import bind, checked_with
from .._risk.result import HeldOut, Risk, risk_from_host
from .._risk.scoring import Scorer
from .._sets import by_row
from .._solve.fit import Fit
from .._splits import as_folds, as_groups, is_splitter, listed_folds, require_rows
from .._status import Status, quiet
from .tune import search


@entry_point
def nested(
    model: Model,
    X: Any,
    y: Any,
    *,
    folds: Any = 10,
    key: Any = 0,
    over: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    steps: int = 200,
    weights: Any = None,
    offset: Any = None,
    metric: Callable[..., Any] | None = None,
    frequency: bool = False,
    groups: Any = None,
    estimator: Callable[..., Any] = alo,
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
    estimate = bind(estimator, X, y, weights=weights, offset=offset, metric=metric, frequency=frequency, groups=groups)
    given = estimate.keywords
    data = checked_with(estimate, model, X, y)
    if is_traced((model, data)):
        raise ValueError("nested adapts as it goes, so it cannot run under jit, vmap or grad.")
    clusters, frequency = as_groups(given.get("groups"), len(data.y)), bool(given.get("frequency"))
    split = as_folds(
        listed_folds(folds, X, y, given.get("groups")), data.y, data.weights, clusters, key, loss_of(model).categorical
    )
    require_rows(split, data.y, data.weights, frequency, loss_of(model).labels is BINARY)

    def tuned(weights: Any) -> tuple[Fit, np.ndarray]:
        inner = functools.partial(estimate, weights=weights)
        if is_splitter(splitter := getattr(estimator, "keywords", {}).get("folds")):
            kept = np.flatnonzero(weights)
            pairs = listed_folds(splitter, *(take_rows(each, kept) for each in (X, y, given.get("groups"))))
            inner = functools.partial(inner, folds=[(kept[train], kept[test]) for train, test in pairs])
        fit = search(model, data.X, data.y, inner, over, optimizer, steps, Detail.NONE).fit
        bar.update()
        return fit, np.asarray(fit.predict(data.X, data.offset))

    sets, labels = split.sets, np.asarray(split.sets.labels)
    predictions, status = np.full(data.offset.shape, np.nan, data.y.dtype), np.int32(Status.OK)
    with quiet(), progress("nested", sets.count + 1, "searches") as bar:
        fit, fitted = tuned(data.weights)
        for index in range(sets.count):
            inner, z = tuned(data.weights * ~sets.absent(index))
            predictions, status = np.where(by_row(labels == index, z), z, predictions), status or np.int32(inner.status)

    loss, held = loss_of(model), HeldOut(predictions, fitted, None, labels < sets.count, status, sets=sets)
    scorer = Scorer(as_metric(given.get("metric")), loss, *data[1:3], frequency, clusters and clusters.sets, sets)
    risk = risk_from_host(scorer, fit, held, detail_of(uncertainty))
    warn_if_unreliable(risk, split)
    return risk

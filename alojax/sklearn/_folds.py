"""scikit-learn's ``cv``, whose test sets may overlap, as an estimator of the risk."""

import dataclasses
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from .. import Model, Risk, kfold
from .._splits import listed_folds

Splits = list[tuple[np.ndarray, np.ndarray]]


def as_splits(cv: Any, X: Any, y: Any, groups: Any, classifier: bool) -> Splits | None:
    """As scikit-learn reads ``cv``, except that a count keeps groups whole."""
    if cv is None:
        return None
    if isinstance(cv, numbers.Integral) and groups is not None:
        cv = (StratifiedGroupKFold if classifier else GroupKFold)(cv)
    return listed_folds(check_cv(cv, y, classifier=classifier), X, y, groups)


def repeated_kfold(model: Model, X: Any, y: Any, *, folds: Splits, **options: Any) -> Risk:
    """`kfold`, pooled over repeats. Repeats reuse the rows, so the standard error is that of the first."""
    first, *others = _repeats(folds, len(y))
    risks = [kfold(model, X, y, folds=first, **options)]
    options["uncertainty"] = False
    risks += [kfold(model, X, y, folds=each, **options) for each in others]
    if not others:
        return risks[0]
    values, tested, statuses, reliable = (
        jnp.stack(column)
        for column in zip(
            *((each.value, each._tested.sum(), each.status, each.reliable) for each in risks), strict=True
        )
    )
    value = jnp.average(values, weights=tested)
    return dataclasses.replace(risks[0], value=value, status=statuses.max(), reliable=reliable.all())


def _repeats(splits: Splits, rows: int) -> list[Splits]:
    """Runs of splits within which no row is tested twice."""
    repeats: list[Splits] = [[]]
    tested = np.zeros(rows, bool)
    for train, test in splits:
        if tested[test].any():
            repeats.append([])
            tested[:] = False
        repeats[-1].append((train, test))
        tested[test] = True
    return repeats

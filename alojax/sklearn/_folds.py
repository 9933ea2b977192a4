"""scikit-learn's ``cv``, whose test sets may overlap, as an estimator of the risk."""

import numbers
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from .. import Model, Risk, kfold
from .._backend.arrays import to_backend, xp
from .._backend.choice import backend_for, running_on
from .._data.stored import replaced
from .._data.types import ArrayLike, Folds, MatrixLike
from .._inputs.entry import published
from .._inputs.splits import listed_folds

Splits = list[tuple[np.ndarray, np.ndarray]]


def as_splits(
    cv: Folds | None, X: MatrixLike, y: ArrayLike, groups: ArrayLike | None, classifier: bool
) -> Splits | None:
    """As scikit-learn reads ``cv``, except that a count keeps groups whole."""
    if cv is None:
        return None
    if isinstance(cv, numbers.Integral) and groups is not None:
        stratified = classifier and np.shape(y)[1:] in ((), (1,))  # as check_cv, which leaves out multilabel y
        cv = (StratifiedGroupKFold if stratified else GroupKFold)(cv)
    return listed_folds(check_cv(cv, y, classifier=classifier), X, y, groups)


def is_repeated(splits: Splits, rows: int) -> bool:
    """Whether some row is tested twice."""
    return len(_repeats(splits, rows)) > 1


def repeated_kfold(model: Model, X: MatrixLike, y: ArrayLike, *, folds: Splits, **options: Any) -> Risk:
    """`kfold`, pooled over repeats. Repeats reuse the rows, so the standard error is that of the first."""
    first, *others = _repeats(folds, len(y))
    risks = [kfold(model, X, y, folds=first, **options)]
    options["uncertainty"] = False
    risks += [kfold(model, X, y, folds=each, **options) for each in others]
    with running_on(backend_for()):
        pooled = _pooled(to_backend(risks))
    return published(pooled)


def _pooled(risks: list[Risk]) -> Risk:
    values, tested = xp.stack([risk.value for risk in risks]), xp.stack([risk._tested.sum() for risk in risks])
    return replaced(
        risks[0],
        value=xp.average(values, weights=tested),
        status=xp.stack([risk.status for risk in risks]).max(),
        reliable=xp.stack([risk.reliable for risk in risks]).all(),
    )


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

"""The training data of an estimator, and scikit-learn's ``cv`` as a way to hold its rows out."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from .. import Model, Risk, alo, kfold
from .._backend.arrays import to_backend, xp
from .._backend.choice import backend_for, running_on
from .._data.names import Columns
from .._data.stored import replaced
from .._data.types import ArrayLike, Folds, MatrixLike, Numbers
from .._inputs.entry import published
from .._inputs.splits import listed_folds
from .._tuning.strength.one_se import Rule

Splits = list[tuple[np.ndarray, np.ndarray]]


class TrainingData(NamedTuple):
    """Checked data, and how its rows are to be held out.

    Attributes
    ----------
    splits
        Training and test rows, or None for leave-one-out.
    rescale
        Whether the strength is per unit of weight, and so shrinks in each split.
    columns
        The labels of X's columns, if it was a data frame.
    tol
        The relative error allowed in ALO.
    rule
        How the strength is chosen from the risks.
    class_weights
        A factor on the loss for each class, if there are any.
    offset
        What is added to each row's linear prediction.
    """

    X: Any
    y: np.ndarray
    weights: np.ndarray
    frequency: bool
    groups: ArrayLike | None
    splits: Splits | None
    columns: Columns | None
    tol: float | None
    rule: Rule = "min"
    rescale: bool = False
    class_weights: np.ndarray | None = None
    offset: Numbers | None = None

    @property
    def estimator(self) -> Callable[..., Risk]:
        """The function that estimates the risk: `alo`, or k-fold on the ``splits``."""
        if self.splits is None:
            return alo
        function = repeated_kfold if len(_repeats(self.splits, len(self.y))) > 1 else kfold
        return functools.partial(function, folds=self.splits, rescale=self.rescale)

    @property
    def by_row(self) -> dict[str, Any]:
        """The keyword arguments that describe the rows, for `alo`, `tune` and the like."""
        return {"weights": self.weights, "frequency": self.frequency, "groups": self.groups, "offset": self.offset}


def as_splits(
    cv: Folds | None, X: MatrixLike, y: ArrayLike, groups: ArrayLike | None, classifier: bool
) -> Splits | None:
    """The (train, test) pairs of ``cv``, as scikit-learn reads it, except that a count keeps groups whole."""
    if cv is None:
        return None
    if isinstance(cv, numbers.Integral) and groups is not None:
        stratified = classifier and np.shape(y)[1:] in ((), (1,))  # as check_cv, which leaves out multilabel y
        cv = (StratifiedGroupKFold if stratified else GroupKFold)(cv)
    return listed_folds(check_cv(cv, y, classifier=classifier), X, y, groups)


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
    """The first risk, with the weighted mean of all values and the worst of all statuses."""
    values, tested = xp.stack([risk.value for risk in risks]), xp.stack([risk._tested.sum() for risk in risks])
    return replaced(
        risks[0],
        value=xp.average(values, weights=tested),
        status=xp.stack([risk.status for risk in risks]).max(),
        reliable=xp.stack([risk.reliable for risk in risks]).all(),
    )


def _repeats(splits: Splits, rows: int) -> list[Splits]:
    """The splits, cut into consecutive runs within which no row is tested twice."""
    repeats: list[Splits] = [[]]
    tested = np.zeros(rows, bool)
    for train, test in splits:
        if tested[test].any():
            repeats.append([])
            tested[:] = False
        repeats[-1].append((train, test))
        tested[test] = True
    return repeats

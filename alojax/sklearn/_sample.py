"""What an estimator is fitted on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import Risk, alo, kfold
from .._data.names import Columns
from .._data.types import ArrayLike, Numbers
from .._tuning.one_se import Rule
from ._folds import Splits, is_repeated, repeated_kfold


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
        """What holds the rows out."""
        if self.splits is None:
            return alo
        function = repeated_kfold if is_repeated(self.splits, len(self.y)) else kfold
        return functools.partial(function, folds=self.splits, rescale=self.rescale)

    @property
    def by_row(self) -> dict[str, Any]:
        """The arguments on the rows that every estimator and search takes."""
        return {"weights": self.weights, "frequency": self.frequency, "groups": self.groups, "offset": self.offset}

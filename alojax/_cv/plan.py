"""`Plan`: the rows that a cross-validation holds out, its metric, and how its standard error is computed."""

from typing import NamedTuple

from .._inputs.sets import Sets
from .._model.metric import HeldMetric, is_pooled
from .._risk.covariance import Detail

_FEW_FOLDS = 32
"""With up to so many folds, the pair term (see `covariance.py`) allows for the folds' size."""


class Plan(NamedTuple):
    """What a cross-validation is to compute.

    Attributes
    ----------
    groups
        The clusters of dependent rows, for the standard error.
    sets
        The rows that are held out together.
    folds
        True for `kfold` and `holdout`. False if single rows, groups or neighborhoods leave one at a time.
    tall
        Whether X is large, with so many rows per column that leaving a fold out only scales the Hessian.
    vector
        Whether a row's prediction has several entries.
    """

    metric: HeldMetric
    frequency: bool
    groups: Sets | None
    sets: Sets
    folds: bool
    detail: Detail
    tall: bool = False
    vector: bool = False

    @property
    def needs_fold_hessians(self) -> bool:
        """Whether the standard error needs each fold's Hessian."""
        pooled = is_pooled(self.metric)
        return bool(self.detail) and self.folds and not pooled and (self.pair_term_by_folds or not self.sets.complete)

    @property
    def few_folds(self) -> bool:
        return self.folds and self.groups is None and 1 < self.sets.count <= _FEW_FOLDS

    @property
    def pair_term_by_folds(self) -> bool:
        """Whether the pair term comes from each fold's own Hessian. Otherwise it comes from the full fit's."""
        return self.few_folds and not self.vector and not (self.tall and self.sets.count >= 5)

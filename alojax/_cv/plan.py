"""What a set of refits is to compute."""

from typing import NamedTuple

from .._inputs.sets import Sets
from .._model.metric import HeldMetric, is_pooled
from .._risk.covariance import Detail

_FEW_FOLDS = 32
"""Up to this many folds, the pair term comes from each fold's own Hessian. With more, the full fit's is as good."""


class Plan(NamedTuple):
    """Without ``folds``, single rows or the groups leave one at a time.

    Data is ``tall`` if it is large, and has so many rows per column that a fold only scales the Hessian. It is taken
    to be so if the predictions are ``vector``s, too.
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
    def reads_folds(self) -> bool:
        """Whether the standard error needs each fold's Hessian."""
        pooled = is_pooled(self.metric)
        return bool(self.detail) and self.folds and not pooled and (self.pairs_folds or not self.sets.complete)

    @property
    def few_folds(self) -> bool:
        return self.folds and self.groups is None and 1 < self.sets.count <= _FEW_FOLDS

    @property
    def pairs_folds(self) -> bool:
        return self.few_folds and not self.vector and not (self.tall and self.sets.count >= 5)

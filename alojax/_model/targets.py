"""Least squares with penalty factors for each target, which splits into one problem per target."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._data.stored import replaced
from ..penalties import ElasticNet, Lasso, Ridge
from ..penalties._base import Penalty
from ..penalties._separable import Separable
from .model import Model, loss_of

_MOST_TOGETHER = 1000
"""Up to this many coefficients in all, the targets are solved as one problem, which all calls support."""


def is_by_target(model: Model) -> bool:
    """Whether `fit`, the estimators and `tune` solve the model's targets one at a time."""
    if not isinstance(model, Model) or model.penalty is None or not loss_of(model).quadratic:
        return False
    if not all(isinstance(part, Ridge | Lasso | ElasticNet) for part in model.penalty.summands):
        return False
    sizes = [len(part.groups or factors) * factors.shape[1] for part, factors in factors_by_target(model)]
    return max(sizes, default=0) > _MOST_TOGETHER


def factors_by_target(model: Model) -> list[tuple[Separable, Array]]:
    """The parts of the penalty whose factors have a column per target, with those factors."""
    summands = () if model.penalty is None else model.penalty.summands
    parts = [part for part in summands if isinstance(part, Separable)]
    return [(part, part.factors) for part in parts if part.factors is not None and part.by_output]


def of_target(model: Model, target: Array | int) -> Model:
    """The model for one target of a model that has `factors_by_target`. Any start is dropped."""

    def own(part: Penalty) -> Penalty:
        if len(part.summands) > 1:
            return replaced(part, parts=tuple(map(own, part.summands)))
        if not isinstance(part, Separable) or part.factors is None or not part.by_output:
            return part
        free = []
        if not is_traced(part.factors):  # A traced target may be any of them.
            possible = np.asarray(part.factors) if is_traced(target) else np.asarray(part.factors)[:, int(target), None]
            free = np.flatnonzero((possible == 0).any(axis=1)).tolist()
        return replaced(part, factors=xp.asarray(part.factors)[:, target], free=tuple(free))

    assert model.penalty is not None
    return Model(model.loss, own(model.penalty), intercept=model.intercept, standardize=model.standardize)

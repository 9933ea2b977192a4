"""Least squares with penalty factors for each target, which splits into one problem per target."""

import numpy as np

from .._backend.arrays import Array, xp
from .._backend.choice import is_traced
from .._data.stored import replaced
from ..penalties import ElasticNet, Lasso, Ridge
from ..penalties._base import Penalty
from .model import Model, loss_of

_MOST_TOGETHER = 1000
"""Up to this many coefficients in all, the targets are solved as one problem, which all calls support."""


def is_by_target(model: Model) -> bool:
    """Whether `fit`, the estimators and `tune` solve the model's targets one at a time."""
    if not isinstance(model, Model) or model.penalty is None or not loss_of(model).quadratic:
        return False
    sizes = [0]
    for part in model.penalty.summands:
        if not isinstance(part, Ridge | Lasso | ElasticNet):
            return False
        if part.factors is not None and part.by_output:
            sizes.append(len(part.groups or part.factors) * part.factors.shape[1])
    return max(sizes) > _MOST_TOGETHER


def of_target(model: Model, target: Array | int) -> Model:
    """The model for one target of a model that `is_by_target`. Any start is dropped, since it is convex."""

    def own(part: Penalty) -> Penalty:
        if len(part.summands) > 1:
            return replaced(part, parts=tuple(map(own, part.summands)))
        assert isinstance(part, Ridge | Lasso | ElasticNet)
        if part.factors is None or not part.by_output:
            return part
        free = () if is_traced(part.factors) else np.flatnonzero((np.asarray(part.factors) == 0).any(axis=1)).tolist()
        return replaced(part, factors=xp.asarray(part.factors)[:, target], free=tuple(free))

    assert model.penalty is not None
    return Model(model.loss, own(model.penalty), intercept=model.intercept, standardize=model.standardize)

"""Where ALO says nothing about a kinked loss, a search goes by folds. It still checks its choice by leave-one-out."""

import functools
import math
from typing import Any

import numpy as np

from .._problem import Problem
from .._risk.check import CROWDED
from .._risk.validate import kfold

_FOLDS = 10


def stand_in(estimate: functools.partial[Any], problem: Problem) -> functools.partial[Any] | None:
    """k-fold with ALO's arguments, if the loss is kinked."""
    if not problem.loss.kinked:
        return None
    groups = estimate.keywords.get("groups")
    most = len(problem.y) if groups is None else len(set(np.ravel(groups)))
    return functools.partial(kfold, folds=min(_FOLDS, most), **estimate.keywords)


def needs_folds(problem: Problem, cost: float, df: float) -> bool:
    """Whether a fit succeeded, but the rows at a kink leave it next to no freedom."""
    crowded = df >= CROWDED * problem.coordinates and not problem.interpolates
    return not math.isnan(df) and (cost == math.inf or crowded)

"""An ``estimator`` argument, ready to be called for one model after another on the same held-out rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._splits import splits_of


def bind(estimator: Any, y: Any, **given: Any) -> functools.partial[Any]:
    """One partial, whose ``keywords`` are the estimator's own and those ``given`` that are neither None nor False."""
    if not callable(estimator):
        raise ValueError(
            f"estimator is {estimator!r}, and must be a function with alo's signature, such as loo or "
            "functools.partial(kfold, folds=5)."
        )
    function: Callable[..., Any] = estimator
    bound = functools.partial(function, **{name: value for name, value in given.items() if _is_set(value)})
    folds: Any = bound.keywords.get("folds")
    # A splitter may shuffle anew at each call, and a generator can be read only once.
    if hasattr(folds, "get_n_splits"):
        groups = bound.keywords.get("groups")
        return functools.partial(bound, folds=splits_of(folds, y, None if groups is None else np.ravel(groups)))
    return functools.partial(bound, folds=list(folds)) if hasattr(folds, "__next__") else bound


def _is_set(value: Any) -> bool:
    return value is not None and value is not False

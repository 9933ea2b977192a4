"""An ``estimator`` argument, ready to be called for one model after another on the same held-out rows."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._inputs import Data, checked
from .._metric import as_metric
from .._model import Model
from .._solve.fit import Fit
from .._splits import as_groups, listed_folds
from .alo import alo, alo_checked
from .coupling import Detail
from .result import Risk, completed
from .validate import loo

_SHAPING = ("groups", "folds", "test", "key")


def bind(estimator: Any, X: Any, y: Any, **given: Any) -> functools.partial[Any]:
    """One partial, whose ``keywords`` are the estimator's own and those ``given`` that are neither None nor False."""
    if not callable(estimator):
        raise ValueError(
            f"estimator is {estimator!r}, and must be a function with alo's signature, such as loo or "
            "functools.partial(kfold, folds=5)."
        )
    function: Callable[..., Any] = estimator
    bound = functools.partial(function, **{name: value for name, value in given.items() if _is_set(value)})
    if "metric" in bound.keywords and as_metric(bound.keywords["metric"]) is None:
        bound = functools.partial(bound, metric=None)
    if "folds" not in bound.keywords:
        return bound
    # A splitter may shuffle anew at each call, and a generator can be read only once.
    return functools.partial(bound, folds=listed_folds(bound.keywords["folds"], X, y, bound.keywords.get("groups")))


def checked_with(estimate: functools.partial[Any], model: Model, X: Any, y: Any) -> Data:
    """`checked`, with the weights, offset and metric that an estimator is bound to."""
    given = estimate.keywords
    return checked(model, X, y, given.get("weights"), given.get("offset"), given.get("metric"))


def adapts(estimate: functools.partial[Any]) -> bool:
    """Whether the estimator is known to be a driver, which cannot be traced."""
    return estimate.func is loo and bool(estimate.keywords.get("tol"))


class _Concrete:
    """Arguments that fix shapes. They are equal if their contents are, so that compiled code is reused."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords, self._contents = keywords, pickle.dumps(keywords)

    def __hash__(self) -> int:
        return hash(self._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Concrete) and self._contents == other._contents


class Traceable(eqx.Module):
    """A bound estimator and its checked data, as an argument for compiled code."""

    function: Callable[..., Any]
    data: Data
    metric: Any
    options: dict[str, Any]
    shaping: _Concrete = eqx.field(static=True)

    def __init__(self, estimate: functools.partial[Any], data: Data) -> None:
        given = {name: value for name, value in estimate.keywords.items() if name not in ("weights", "offset")}
        self.function, self.data = estimate.func, jax.tree.map(jnp.asarray, data)
        self.metric = as_metric(given.pop("metric", None))
        self.shaping = _Concrete({name: given.pop(name) for name in _SHAPING if name in given})
        self.options = given

    def __call__(self, model: Model, near: Fit | None = None) -> Risk:
        """The risk without its uncertainty. ALO's fit starts from one that is ``near``."""
        (X, y, weights, offset), shaping = self.data, self.shaping.keywords
        if self.function is not alo:
            given = {"weights": weights, "offset": offset, "metric": self.metric, "uncertainty": False}
            return self.function(model, X, y, **self.options | shaping | given)
        split, frequency = as_groups(shaping.get("groups"), len(y)), bool(self.options.get("frequency"))
        risk = alo_checked(model, self.data, self.metric, frequency, split and split.sets, Detail.NONE, near)
        return completed(risk, self.metric)


def _is_set(value: Any) -> bool:
    return value is not None and value is not False

"""`Template`: an estimator with its checked inputs, for models that differ only in the values of some leaves."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._backend.arrays import Array
from ..._backend.precision import working_dtype
from ..._backend.tree import Tree, static
from ..._cv.estimator import Estimator
from ..._data.types import ArrayLike, MatrixLike
from ..._inputs.checks import Data
from ..._inputs.sets import Sets
from ..._inputs.splits import as_groups
from ..._model.metric import HeldMetric, as_metric
from ..._model.model import Model, loss_of
from ..._risk.results.risk import Risk
from ..._risk.scoring import Scorer
from ..leaves import with_leaves

_SHAPING = ("folds", "test", "key")
"""The estimator's options that decide the shapes of arrays, and so must not be traced."""


class _Concrete:
    """Static arguments of compiled code. Two are equal if their pickles are, so that the code is reused."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords, self._contents = keywords, pickle.dumps(keywords)

    def __hash__(self) -> int:
        return hash(self._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Concrete) and self._contents == other._contents


class Template(Tree):
    """It is checked once for a whole search. It is a pytree, so that it can be an argument of compiled code.

    Attributes
    ----------
    model, metric
        Checked and traced or, for an estimator of the user's, as they were given.
    groups
        The sets of rows that ALO leaves out together.
    places
        For each leaf that varies, its positions among the leaves of the model and the metric.
    """

    model: Model
    metric: Any
    data: Data
    groups: Sets | None
    options: dict[str, Any]
    places: tuple[tuple[int, ...], ...] = static()
    function: Callable[..., Risk] = static()
    is_alo: bool = static()
    frequency: bool = static()
    shaping: _Concrete = static()

    def filled(self, values: Sequence[Array]) -> "Template":
        """A copy with these values for the leaves that vary."""
        changes = {place: value for places, value in zip(self.places, values, strict=True) for place in places}
        model, metric = with_leaves((self.model, self.metric), changes)
        return self.replace(model=model, metric=metric)

    def varies(self, part: object) -> bool:
        """Whether a part of the model or the metric holds a leaf that varies."""
        leaves = jax.tree.leaves((self.model, self.metric))
        varied = {id(leaves[place]) for places in self.places for place in places}
        return any(id(leaf) in varied for leaf in jax.tree.leaves(part))

    def scorer(self, folds: Sets | None = None) -> Scorer:
        y, weights = self.data.y, self.data.weights
        return Scorer(self.metric, loss_of(self.model), y, weights, self.frequency, self.groups, folds)

    def risk(self) -> Risk:
        """Call the estimator, with no standard error. ALO and folds have quicker routes, in `objective.py`."""
        X, y, weights, offset = self.data
        given = {"weights": weights, "offset": offset, "metric": self.metric, "uncertainty": False}
        given |= {"frequency": True} if self.frequency else {}
        return self.function(self.model, X, y, **self.options, **self.shaping.keywords, **given)


def as_template(estimator: Estimator, model: Model, positions: Sequence[int], X: MatrixLike, y: ArrayLike) -> Template:
    """The template of a user's model, whose leaves at these ``positions`` will vary."""
    # Tracing the model keeps its array objects, so new arrays can be found in the result by their identity.
    leaves = jax.tree.leaves(model)
    marked = {position: np.array(leaves[position], working_dtype()) for position in positions}
    model = with_leaves(model, marked)
    inputs, function = estimator.checked(model, X, y), estimator.function
    metric: HeldMetric
    if estimator.is_traceable:
        model, metric = inputs.model, inputs.metric
    else:
        # A user's estimator may have changed since an earlier call. A new wrapper keeps its compiled code from being
        # reused.
        function, metric = functools.partial(function), as_metric(estimator.metric)
    leaves = jax.tree.leaves((model, metric))
    places = tuple(tuple(at for at, leaf in enumerate(leaves) if leaf is mark) for mark in marked.values())

    groups, options, shaping = None, {}, {}
    if estimator.is_alo:
        split = as_groups(estimator.groups, len(inputs.data.y))
        groups = None if split is None else split.sets
    else:
        options = {name: value for name, value in estimator.options.items() if name not in _SHAPING}
        shaping = {name: value for name, value in estimator.options.items() if name in _SHAPING}
        shaping |= {} if estimator.groups is None else {"groups": estimator.groups}
    return Template(
        model,
        metric,
        inputs.data,
        groups,
        options,
        places,
        function,
        estimator.is_alo,
        estimator.frequency,
        _Concrete(shaping),
    )

"""The argument ``estimator`` of a search, bound to its options, so that every model is scored on the same rows."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from .._backend.arrays import Array, to_backend, to_numpy
from .._data.status import InsufficientData, quiet
from .._data.types import ArrayLike, BlackBox, MatrixLike, Numbers
from .._inputs.checks import Data, Inputs, checked
from .._inputs.neighbors import Neighbors, groups_or_neighbors
from .._inputs.splits import Split, as_folds, as_groups, as_test_set, by_row_or_group, listed_folds, require_rows
from .._linalg.matrix_free import Probing, as_probing
from .._model.metric import HeldMetric, as_metric
from .._model.model import Model, loss_of
from .._risk.alo import alo
from .._risk.answers.held_out_fits import as_tolerance
from .._risk.covariance import Detail
from .._risk.results.risk import Risk
from .plan import Plan
from .validate import holdout, kfold, loo

_BUILT_IN = (alo, loo, kfold, holdout)
_COMMON = ("weights", "offset", "metric", "frequency", "groups")


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A function with the signature of `alo`, and its arguments.

    ``options`` holds those such as ``folds`` or ``tol``.
    """

    function: Callable[..., Risk]
    options: dict[str, Any]
    weights: ArrayLike | None = None
    offset: Numbers | None = None
    metric: HeldMetric = None
    frequency: bool = False
    groups: ArrayLike | Neighbors | None = None
    tolerance: float | None = None
    """The relative error that a search allows in the values of ALO that decide its choice, or None for any."""

    @property
    def name(self) -> str:
        return self.function.__name__ if self.function in _BUILT_IN else "the estimator"

    @property
    def is_alo(self) -> bool:
        """Whether it is ALO, which a search can compute from its own fits."""
        return self.function is alo

    @property
    def adapts(self) -> bool:
        """Whether it is `loo` with a tolerance, which chooses its refits as it goes and so cannot be traced."""
        return self.function is loo and bool(self.options.get("tol"))

    @property
    def is_traceable(self) -> bool:
        """Whether it is known to work under ``jit``, ``vmap`` and ``grad``. A user's own function may or may not."""
        return self.function in _BUILT_IN and not self.adapts

    def __call__(self, model: Model | BlackBox, X: MatrixLike, y: ArrayLike, uncertainty: bool | Detail) -> Risk:
        """The risk, in the active backend's arrays."""
        common = {name: value for name in _COMMON if _is_set(value := getattr(self, name))}
        return to_backend(self.function(model, X, y, **self.options, **common, uncertainty=uncertainty))

    def quietly(self, model: Model | BlackBox, X: MatrixLike, y: ArrayLike, detail: Detail) -> Risk:
        """The risk with no warnings, for one trial of a search."""
        with quiet():
            return self(model, X, y, bool(detail))

    def checked(self, model: Model, X: MatrixLike, y: ArrayLike) -> Inputs:
        return checked(model, X, y, self.weights, self.offset, self.metric, self.probing.probes is not None)

    @property
    def probing(self) -> Probing:
        return as_probing(self.options.get("probes"), self.options.get("key", 0)) if self.is_alo else Probing()

    def plan(self, data: Data, detail: Detail) -> Plan | None:
        """The `Plan` of plain `alo`, `kfold` or `holdout`, with folds that are not stratified. Otherwise None."""
        groups, split = as_groups(self.groups, len(data.y)), self.folds(np.full(len(data.y), 0.5), data.weights, False)
        if folds := split is not None:
            try:
                require_rows(split, data.y, data.weights, self.frequency, False)
            except InsufficientData:  # The estimator raises this again when it is called.
                return None
        elif self.is_alo and not self.options:
            split = by_row_or_group(groups, len(data.y))
        else:
            return None
        return Plan(self.metric, self.frequency, groups and groups.sets, split.sets, folds, detail)

    def folds(self, y: Array, weights: Array, classes: bool) -> Split | None:
        """The folds of `kfold`, or the test set of `holdout`. None for any other estimator."""
        if self.function not in (kfold, holdout):
            return None
        bound = inspect.signature(self.function).bind_partial(**self.options)
        bound.apply_defaults()
        given, groups = bound.arguments, as_groups(self.groups, len(y))
        make, name = (as_folds, "folds") if self.function is kfold else (as_test_set, "test")
        split = make(given[name], y, weights, groups, given["key"], classes)
        return split._replace(sets=split.sets.replace(rescale=bool(given["rescale"])))

    @property
    def has_given_folds(self) -> bool:
        """Whether its folds are labels or splits of the user's, and not a count."""
        folds = self.options.get("folds", 0)
        return isinstance(folds, list | tuple) or np.ndim(folds) > 0

    def require_one_metric(self, models: Sequence[Model]) -> None:
        """Raise if the models would be scored by different metrics, because none is given and their losses differ."""
        first, *others = to_numpy([loss_of(model) for model in models])
        if self.metric is None and not all(eqx.tree_equal(first, loss) for loss in others):
            raise ValueError("The models have different losses, and so different default metrics. Give one metric.")

    def replace(self, **changes: Any) -> "Estimator":
        return dataclasses.replace(self, **changes)

    def by_refits(self, tolerance: float) -> "Estimator":
        """`loo` to within a tolerance, with the same weights, metric and groups."""
        return self.replace(function=loo, options={"tol": tolerance}, tolerance=None)

    def by_alo(self) -> "Estimator":
        """`alo`, with the same weights, metric and groups."""
        return self.replace(function=alo, options={}, tolerance=None)

    def by_folds(self, count: int) -> "Estimator":
        """`kfold` with this many folds, and the same weights, metric and groups."""
        return self.replace(function=kfold, options={"folds": count}, tolerance=None)


def as_estimator(
    estimator: Callable[..., Risk], X: MatrixLike, y: ArrayLike, tol: float | None = None, **given: object
) -> Estimator:
    """Bind a function, or a ``functools.partial`` of one, to a call's arguments.

    Those that are set override its own.
    """
    if not callable(estimator):
        raise ValueError(
            f"estimator is {estimator!r}, and must be a function with alo's signature, such as loo or "
            "functools.partial(kfold, folds=5)."
        )
    tolerance = as_tolerance(tol)
    whole = functools.partial(estimator, **{name: value for name, value in given.items() if _is_set(value)})
    options = {name: value for name, value in whole.keywords.items() if name not in (*_COMMON, "uncertainty")}
    neighbors = options.pop("neighbors", None)
    common: dict[str, Any] = {name: whole.keywords.get(name) for name in _COMMON}
    common |= {"frequency": bool(common["frequency"]), "metric": as_metric(common["metric"]) and common["metric"]}
    common["groups"] = groups_or_neighbors(common["groups"], neighbors)
    if "folds" in options:
        # A splitter may shuffle anew at each call, and a generator can be read only once.
        options["folds"] = listed_folds(options["folds"], X, y, common["groups"])
    function = functools.partial(whole.func, *whole.args) if whole.args else whole.func
    if function in _BUILT_IN:
        # This raises on a wrong option, which a search that never calls the function would not notice.
        inspect.signature(function).bind_partial(**options)
    return Estimator(function, options, **common, tolerance=tolerance if function is alo else None)


def _is_set(value: object) -> bool:
    return value is not None and value is not False

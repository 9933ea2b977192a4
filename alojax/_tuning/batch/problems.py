"""The data of many problems: what they share, and what each has of its own."""

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np

from ..._backend.arrays import Array
from ..._backend.choice import accelerator
from ..._backend.memory import host_memory
from ..._backend.precision import as_floats, working_dtype
from ..._backend.sharding import whole
from ..._backend.tree import Tree, static
from ..._cv.estimator import Estimator, as_estimator
from ..._cv.plan import Plan
from ..._data.arrays import as_array, as_rows, from_records, require, require_finite
from ..._data.domain import NONNEGATIVE, REAL, Domain
from ..._data.frames import columns_of, is_list_of_frames, require_same_order
from ..._data.names import Columns, in_order_of
from ..._data.status import InsufficientData
from ..._data.stored import replaced
from ..._data.types import ArrayLike, MatrixLike, Numbers
from ..._inputs.checks import Data, Inputs
from ..._inputs.sets import Sets
from ..._inputs.sizes import UNCHECKED, is_sparse
from ..._inputs.splits import Split, require_rows
from ..._model.metric import BoundMetric
from ..._model.model import Model, loss_of
from ..._model.targets import factors_by_target, of_target
from ..._risk.covariance import Detail
from ..._risk.results.risk import Risk
from ..._solvers.options import Options
from ..._solvers.prepared import Prepared
from ..strength.risk_curve import Posed, prepare_checked
from .device_blocks import DeviceBlocks

R = TypeVar("R")

_FEW_LABELS = 2**15
_GLANCE = 16
"""So many labels rule out nearly every problem whose labels are not whole numbers."""
_AT_ONCE = 512
"""The weights of so many problems are compared at a time."""
_PRESENT = Domain(REAL.description, np.isfinite, "Give each missing (NaN) response the weight 0.")


class Own(NamedTuple):
    """The fields of `Data`, with a leading axis over problems, or one problem's part. None for what all share."""

    X: Array | None
    y: Array
    weights: Array | None
    offset: Array | None


def take(batch: R, index: int | slice | np.ndarray) -> R:
    """Part of a pytree of arrays that have a leading axis."""
    return jax.tree.map(lambda array: array[index, ...], batch)


class CommonData(Tree):
    """What poses any of the problems, given its `Own` data.

    Attributes
    ----------
    data
        One problem's.
    prepared
        Its problem, if the others differ from it only in labels and offsets. They then have the very same design, and
        whatever that remembers, such as its Gram matrix.
    """

    model: Model
    metric: BoundMetric | None
    data: Data
    frequency: bool = static()
    options: Options = static()
    prepared: Prepared | None = None

    def inputs_of(self, own: Own) -> Inputs:
        fields = (common if mine is None else mine for common, mine in zip(self.data, own, strict=True))
        return Inputs(self.model, Data(*fields), self.metric)

    def pose(self, own: Own) -> Posed:
        inputs = self.inputs_of(own)
        if self.prepared is None:
            return Posed(inputs, prepare_checked(inputs, self.options))
        (given, _, space), labels = self.prepared, {"y": inputs.data.y, "offset": inputs.data.offset}
        space = space and space.replace(narrow=space.narrow.replace(**labels))
        return Posed(inputs, self.prepared._replace(given=given.replace(**labels), space=space))


class Problems:
    """The arguments of `tune_each`. Shapes are checked here, and values by `checked`.

    Attributes
    ----------
    by_target
        The model as given, if its factors have a column per problem. ``model`` is then the first problem's.
    own
        In the user's precision.
    estimator
        As it is bound for the first problem.
    names
        The labels of y's columns, if it is a data frame.
    missing
        (problems, rows), if some labels of weight 0 were NaN. Others stand in for them.
    precision
        That in which a result keeps y and its residuals: float32 if y was given so.
    """

    def __init__(
        self,
        model: Model,
        X: MatrixLike,
        y: ArrayLike,
        estimator: Callable[..., Risk],
        tol: float | None,
        **given: Any,
    ) -> None:
        _require_one_shape("y", y)
        labels = _as_numpy("y", from_records(y), classes=loss_of(model).categorical)
        labels = labels[..., 0] if labels.shape[2:] == (1,) else labels
        if labels.ndim not in (2, 3) or not labels.shape[1]:
            raise ValueError(
                f"y has shape {labels.shape}, and must have shape (rows, problems). For one problem, call tune."
            )
        self.model, self._X, self.count, self.names = model, X, labels.shape[1], columns_of(y)
        self.by_target = model if _has_own_factors(model, self.count) else None
        if self.by_target is not None:  # Its infinite factors must not drop columns from the others' X.
            first = of_target(model, 0)
            assert first.penalty is not None
            self.model = replaced(first, penalty=first.penalty.with_finite_factors())
        self._estimator, self._tol, self._given = estimator, tol, given
        self._has_splitter = hasattr(getattr(estimator, "keywords", {}).get("folds"), "split")
        stack = as_stack(X)
        rows = np.shape(X)[:1] if stack is None else stack.shape[1:2]
        if rows and rows != labels.shape[:1]:
            remedy = (
                "Pass y.T, or np.column_stack(y) for a list." if rows == (self.count,) else "Give y a row for each."
            )
            raise ValueError(f"y has shape {labels.shape}, as (rows, problems), but X has {rows[0]} rows. {remedy}")
        require_one_each(stack, self.count)
        for index, frame in enumerate(X) if is_list_of_frames(X) else ():
            require_same_order(**{f"X[{index}]": frame, "y": y})
        self.missing = _missing(labels, in_order_of(self.names, given["weights"]))
        labels = labels if self.missing is None else _filled(labels, self.missing)
        self.estimator = self._bind(X if stack is None else stack[0], labels[:, 0])
        weights, offset = (
            by_problem(name, getattr(self.estimator, name), labels.shape[:2], self.names)
            for name in ("weights", "offset")
        )
        self.own, self._blocks = Own(stack, labels.swapaxes(0, 1), weights, offset), DeviceBlocks()
        self.precision = np.dtype(np.float32 if labels.dtype in (np.float16, np.float32) else working_dtype())

    def _bind(self, X: MatrixLike, y: Array) -> Estimator:
        return as_estimator(self._estimator, X, y, self._tol, **self._given)

    @property
    def is_ridge(self) -> bool:
        """Whether they are least squares on one X, under a penalty that has no kink and no infinite factor."""
        model = self.model
        is_smooth = model.penalty is not None and not any(part.kink for part in model.penalty.summands)
        return is_smooth and not np.any(self._left_out) and loss_of(model).quadratic and self.own.X is None

    @property
    def _left_out(self) -> Any:
        return self.model.penalty is not None and self.model.penalty.left_out()

    @functools.cached_property
    def is_empty(self) -> np.ndarray:
        """Which problems have the weight 0 in every row."""
        return np.zeros(self.count, bool) if self.own.weights is None else ~np.asarray(self.own.weights.any(axis=1))

    def keeps_influence(self, detail: Detail) -> bool:
        """Whether a result of least squares may hold a further array like y, where ``influence`` needs one."""
        return bool(detail) or self.own.y.size <= _FEW_LABELS

    def by_weights(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Some problems that have weights of their own, in groups whose weights are equal."""
        assert self.own.weights is not None
        groups = collections.defaultdict(list)
        for some in np.split(numbers, range(_AT_ONCE, len(numbers), _AT_ONCE)):
            for number, weights in zip(some, np.ascontiguousarray(self.own.weights[some]), strict=True):
                groups[weights.tobytes()].append(number)
        return [np.array(group) for group in groups.values()]

    def weighted_as(self, number: int) -> "Problems":
        """The same problems, as if all had the weights of one."""
        assert self.own.weights is not None
        alike, weights = copy.copy(self), self.own.weights[number]
        alike.own, alike._given = self.own._replace(weights=None), self._given | {"weights": weights}
        alike.estimator = self.estimator.replace(weights=weights)
        return alike

    def one(self, index: int | np.ndarray) -> Own:
        """The part of one problem or some, in the working precision."""
        return jax.tree.map(lambda array: np.ascontiguousarray(array[index], working_dtype()), self.own)

    def batch(self, numbers: np.ndarray, size: int) -> Own:
        """The part of some problems, for a chunk. On an accelerator it is padded to ``size``, in its own dtype."""
        if accelerator() is None:
            return self.one(numbers)
        return self._blocks.take(self.own, numbers, size)

    def alone(self, index: int) -> tuple[MatrixLike, Array, Estimator]:
        """One problem as `tune` takes it: X, y, and the estimator with its weights and offset."""
        own_X, y, weights, offset = take(self.own, index)
        X, changes = self._X if own_X is None else own_X, {"weights": weights, "offset": offset}
        # A splitter may go by the labels. Folds that were merely listed may have come from a generator.
        estimator = self._bind(X, y) if self._has_splitter else self.estimator
        return X, y, estimator.replace(**{name: value for name, value in changes.items() if value is not None})

    @functools.cached_property
    def own_folds(self) -> np.ndarray:
        """Which problems' labels may be classes by which folds or a test set are stratified."""
        options, found = self.estimator.options, np.zeros(self.count, bool)
        given = options.get("folds", options.get("test", 0))
        is_drawn = (np.isscalar(given) or getattr(given, "ndim", 1) == 0) and self.estimator.groups is None
        y = self.own.y.reshape(self.count, -1)
        for number in np.flatnonzero((y[:, :_GLANCE] % 1 == 0).all(axis=1)).tolist():
            if self._has_splitter:
                found[number] = not eqx.tree_equal(self.alone(number)[2].options["folds"], given)
            elif is_drawn:
                found[number] = loss_of(self.model).categorical or np.array_equal(np.unique(y[number]), [0, 1])
        return found

    def sets_of(self, number: int, plan: Plan) -> Sets | None:
        """Those that one problem's rows leave in. None if they differ in kind from the plan's or cannot be fitted."""
        classes, split = loss_of(self.model).categorical, Split(plan.sets, "set", np.arange(plan.sets.count))
        y, given = as_floats(self.own.y[number]), self.estimator.weights
        given = given if self.own.weights is None else self.own.weights[number]
        weights = as_floats(np.ones(len(y)) if given is None else as_rows("weights", given, len(y)))
        if plan.folds and (self.own.weights is not None or self.own_folds[number]):
            split = self.alone(number)[2].folds(y, weights, classes) or split
        try:
            require_rows(split, y, weights, plan.frequency, classes)
        except InsufficientData:
            return None
        kinds = [(sets.count, sets.blocks, sets.unused) for sets in (split.sets, plan.sets)]
        return split.sets if split.sets is plan.sets or eqx.tree_equal(*kinds) else None

    def checked(self, prepares: bool) -> CommonData:
        """Raise for an invalid value in any problem, and give what they share."""
        X, y, weights, offset = self.own
        self._require_memory()
        require("y", y.swapaxes(0, 1), _PRESENT)
        for name, array in {"weights": weights, "offset": offset}.items():
            if array is not None:
                require_finite(name, array.T)
        if X is not None and not (finite := np.isfinite(X).all(axis=(1, 2))).all():
            require_finite(f"X[{np.argmin(finite)}]", X[np.argmin(finite)])
        if weights is not None:
            require("weights", weights.T, NONNEGATIVE, " (never negative)")
            if not weights.any():
                raise ValueError("weights is all zero, which leaves no rows.")

        shared = self.shared(prepares)
        if X is not None and np.any(self._left_out):
            self.own = self.own._replace(X=X * ~self._left_out)
        loss, context = loss_of(shared.model), f" for the {type(loss_of(self.model)).__name__} loss"
        if y.ndim == 2:
            if (domain := loss.label_domain()) is not REAL:
                require("y", y.T, domain, context)
            if shared.metric is not None:
                shared.metric.check(y.ravel("K"), None)
        for index, labels in enumerate(y) if y.ndim == 3 else ():
            loss.require_labels(labels, f"{context} in problem {index}")
        return shared

    def _require_memory(self) -> None:
        """A result holds up to three arrays like y for ridge, and otherwise six. Coefficients are briefly copied."""
        shape = np.shape(self._X) if self.own.X is None else self.own.X.shape
        per_label = 3 * self.precision.itemsize if self.is_ridge else 6 * 8
        needed = per_label * self.own.y.size + 2 * 8 * self.count * shape[-1]
        if needed > UNCHECKED and needed > (available := host_memory()):
            raise ValueError(
                f"The results of {self.count} problems need about {needed / 1e9:,.1f} GB of memory, but "
                f"{available / 1e9:,.1f} GB is available. Call tune_each on fewer columns of y at a time."
            )

    def shared(self, prepares: bool) -> CommonData:
        """With their one design, if they have it and the caller ``prepares`` it."""
        inputs, options = self._first_sufficient(), Options(probing=self.estimator.probing)
        if (outputs := inputs.data.outputs) is not None:
            raise ValueError(
                f"tune_each takes a loss of one output, but {self.model} has {outputs} here. Call tune on each."
            )
        shares_design = prepares and self.own.X is None and self.own.weights is None and inputs.data.y.ndim == 1
        shares_design &= not loss_of(self.model).couples_rows
        prepared = prepare_checked(inputs, options) if shares_design else None
        return CommonData(inputs.model, inputs.metric, inputs.data, self.estimator.frequency, options, prepared)

    def _first_sufficient(self) -> Inputs:
        """The first problem that passes the checks of `tune`."""
        for index in np.flatnonzero(~self.is_empty).tolist():
            X, y, estimator = self.alone(index)
            try:
                return estimator.checked(self.model, X, y)
            except InsufficientData as error:
                reason = error
        raise reason


def as_stack(X: MatrixLike) -> np.ndarray | None:
    """X as (problems, rows, columns), or None if it is one matrix for all."""
    if is_sparse(X) or columns_of(X) is not None or (isinstance(X, jax.Array) and X.ndim != 3):
        return None
    if isinstance(X, list | tuple) and any(map(is_sparse, X)):
        raise ValueError("X lists sparse matrices. Pass toarray() of each, or call tune on each.")
    _require_one_shape("X", X)
    if is_list_of_frames(X):
        if len(set(map(columns_of, X))) > 1:
            raise ValueError("The data frames in X have different columns, or another order. Give each the same.")
        X = [as_array(f"X[{index}]", each) for index, each in enumerate(X)]
    return stack if (stack := _as_numpy("X", X)).ndim == 3 else None


def require_one_each(stack: np.ndarray | None, count: int) -> None:
    """Raise unless X is one matrix for all, or has one for each of so many problems."""
    if stack is not None and len(stack) != count:
        raise ValueError(
            f"X has shape {stack.shape}, as (problems, rows, columns), but there are {count} problems. "
            "Give a matrix for each, or one for all."
        )


def by_problem(name: str, value: Numbers | None, shape: tuple[int, ...], names: Columns | None) -> np.ndarray | None:
    """(problems, rows) from an argument of the ``shape`` (rows, problems), or None if it is the same for all.

    A data frame that has the problems' ``names`` is read by them.
    """
    if value is None or (array := _as_numpy(name, in_order_of(names, value))).ndim < 2 or array.shape[1:] == (1,):
        return None
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, and must have a number per row, or a column per problem: {shape}."
        )
    return array.T


def _has_own_factors(model: Model, count: int) -> bool:
    by_target = factors_by_target(model) if loss_of(model).outputs is None else []
    for part, factors in by_target:
        if factors.shape[1] != count:
            raise ValueError(
                f"{type(part).__name__}'s factors have shape {factors.shape}, but there are {count} problems. Give "
                "a column of factors for each, or one vector for all."
            )
    return bool(by_target)


def _missing(labels: np.ndarray, weights: Any) -> np.ndarray | None:
    rows, count = labels.shape[:2]
    if labels.dtype.kind != "f" or np.shape(weights) not in ((rows,), (rows, 1), (rows, count)):
        return None
    ignored = _as_numpy("weights", weights).reshape(rows, -1) == 0
    missing = np.isnan(labels).reshape(rows, count, -1).any(axis=2) & ignored
    return missing.T if missing.any() else None


def _filled(labels: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """With a copy of another row's label, which is sure to be valid for the loss."""
    others = np.nan_to_num(labels[missing.argmin(axis=1), np.arange(len(missing))])
    return np.where(missing, others.T[..., None], labels.T).T


def _require_one_shape(name: str, value: Any) -> None:
    """Of a list of arrays or data frames."""
    if isinstance(value, list | tuple) and len(shapes := {each.shape for each in value if hasattr(each, "shape")}) > 1:
        raise ValueError(
            f"{name} lists arrays of different shapes, such as {min(shapes)} and {max(shapes)}. Pad the data sets "
            "to one size, with rows of weight 0 or columns of zeros, or call tune on each."
        )


def _as_numpy(name: str, value: Any, classes: bool = False) -> np.ndarray:
    return np.asarray(whole(as_array(name, value, classes)))

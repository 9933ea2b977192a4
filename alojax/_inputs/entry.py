"""The wrapper of public calls. It aligns labelled inputs, chooses the backend, and converts the result's arrays.

Column names are attached to the result here and never reach compiled code, so new names cause no recompilation.
"""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from .._backend.accelerator import Accelerator
from .._backend.arrays import Array, as_jax, to_backend, to_numpy
from .._backend.choice import backend_for, is_traced, on_host, running_on
from .._backend.precision import working_dtype
from .._backend.sharding import on_automatic_axes, whole
from .._backend.threads import blas_for
from .._data.arrays import as_array, to_working_precision
from .._data.frames import columns_of, is_list_of_frames, require_same_order
from .._data.names import Columns, following_columns, in_fitted_order
from .._data.rows import missing_rows
from .._data.stored import UNROUNDED, Stored, replaced
from .._data.types import ArrayLike, MatrixLike, Numbers
from .._model.kernel import Kernel
from .._model.links import has_strata
from .._model.loss import Loss, with_counts
from .._model.metric import HeldMetric
from .._model.model import Model, loss_of
from .._model.survival_labels import stratum_names
from ..penalties._base import Penalty
from .checks import Data, as_design_matrix, as_offset
from .neighbors import Neighbors, groups_or_neighbors
from .placement import accelerator_for, accelerator_holding
from .sizes import is_sparse

P = ParamSpec("P")
R = TypeVar("R")

_BY_ROW = ("X", "X_b", "y", "weights", "offset", "groups", "folds", "test")
_MODELS = ("model", "model_a", "model_b")


class Call(NamedTuple):
    """The facts about a call that its result keeps. ``model`` is None for a black box."""

    columns: Columns | None = None
    model: Model | None = None
    metric: HeldMetric = None
    has_offset: bool = False
    groups: ArrayLike | Neighbors | None = None
    strata: tuple[str, ...] | None = None
    """The names of the strata in y, if they are not numbers."""
    missing: Array | None = None
    """The rows whose label is missing, from `missing_rows`."""


class Result(Stored):
    """What a public call returns."""

    @abc.abstractmethod
    def _made_by(self, call: Call) -> Self:
        """A copy of this result with the facts that it needs from ``call``."""


class Named(Result):
    """A result that keeps the labels of X's columns, if X was a data frame."""

    columns: Columns | None = eqx.field(static=True, default=None, kw_only=True)

    def _made_by(self, call: Call) -> Self:
        return replaced(self, columns=call.columns)


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """The decorator of public functions, which take ``X``, other arrays by row, and perhaps a ``model``."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        given = getattr(bound.arguments.get("estimator"), "keywords", {})
        given = given | {name: value for name, value in bound.arguments.items() if value is not None}
        require_same_order(**{name: given.get(name) for name in _BY_ROW})
        for name in given.keys() & {*_MODELS, "models", "metric"} if given.get("frequency") else ():
            given[name] = bound.arguments[name] = with_counts(given[name])
        X, model = given.get("X"), given.get("model")
        columns = columns_of(X[0] if is_list_of_frames(X) else X)
        needs_jax = any(is_procedure(given.get(name)) for name in _MODELS)
        backend = backend_for(needs_jax=needs_jax, place=functools.partial(accelerator_for, function.__name__, given))
        with running_on(backend), contextlib.ExitStack() as stack:
            if isinstance(model, Model):
                bound.arguments["model"] = model = following_columns(to_backend(model), columns)
                stack.enter_context(blas_for(X))
            result = function(*bound.args, **bound.kwargs)
            if isinstance(result, Result):
                own = model if isinstance(model, Model) else None
                groups = groups_or_neighbors(given.get("groups"), given.get("neighbors"))
                strata = stratum_names(given.get("y")) if own and has_strata(loss_of(own).link) else None
                made = Call(columns, own, given.get("metric"), has_offset(given.get("offset")), groups, strata)
                result = result._made_by(made._replace(missing=missing_rows(given.get("y"), given.get("weights"))))
        return published(result, backend.accelerator)

    return on_automatic_axes(call)


def result_method(method: Callable[..., R]) -> Callable[..., R]:
    """The decorator of a result's methods that compute. They use an accelerator if their first argument is on one."""

    @functools.wraps(method)
    def call(self: object, *args: object, **kwargs: object) -> R:
        X = next(iter(args), kwargs.get("X"))
        with running_on(backend := backend_for(needs_host=is_sparse(X), place=lambda: accelerator_holding(X))):
            found = method(unrounded(self), *args, **kwargs)
        return published(found, backend.accelerator)

    return on_automatic_axes(call)


def unrounded(result: R) -> R:
    """The result as it was before rounding to float32, with arrays of the active backend. Dicts are left unchanged."""
    if not on_host():
        return result

    def is_table(node: object) -> bool:
        return isinstance(node, dict)

    original = vars(result).get(UNROUNDED, result)
    return jax.tree.map(lambda leaf: leaf if is_table(leaf) else to_numpy(leaf), original, is_leaf=is_table)


def published(tree: R, held: Accelerator | None = None) -> R:
    """Convert a result's arrays to JAX arrays in the caller's precision. Dicts, which are tables, are left unchanged.

    If that rounds the result, it keeps the original for its methods to compute with. If ``held`` spans several
    processes, the arrays are global and replicated.
    """

    def stands_alone(node: object) -> bool:
        return isinstance(node, dict) or (node is not tree and isinstance(node, Stored))

    def in_jax(leaf: object) -> object:
        if held is None or held.mesh is None or not held.mesh.is_multi_process:
            return as_jax(leaf)
        return held.put(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf

    leaves, structure = jax.tree.flatten(tree, is_leaf=stands_alone)
    rounds = working_dtype() == np.float32 and any(getattr(leaf, "dtype", None) == np.float64 for leaf in leaves)
    found = jax.tree.unflatten(
        structure, [published(leaf, held) if isinstance(leaf, Stored) else in_jax(leaf) for leaf in leaves]
    )
    if rounds and isinstance(tree, Stored) and not isinstance(tree, Loss | Penalty | Kernel):
        vars(found)[UNROUNDED] = tree
    return found


def is_procedure(model: object) -> bool:
    """Whether ``model`` is a black box in the form of a JAX function."""
    return callable(model) and not hasattr(model, "fit")


def has_offset(offset: Numbers | None) -> bool:
    """Whether an offset may be other than 0."""
    return offset is not None and (is_traced(offset) or bool(np.any(np.asarray(whole(as_array("offset", offset))))))


class NewRows(NamedTuple):
    """Checked rows to predict, and their offsets. A sparse ``X`` is in CSR form."""

    X: Any
    offset: Array


def checked_new_rows(
    X_new: MatrixLike, offset_new: Numbers | None, X: MatrixLike, offset: Numbers | None, data: Data
) -> NewRows:
    """Check rows to predict against the training data: ``X`` and ``offset`` as the user gave them, and ``data``."""
    if offset_new is None and has_offset(offset):
        raise ValueError("There is an offset, and the new rows need one too. Give offset_new, which may be 0.")
    require_same_order(X_new=X_new, offset_new=offset_new)
    try:
        rows = as_design_matrix(in_fitted_order(columns_of(X), X_new))
        rows = rows.tocsr() if is_sparse(rows) else to_working_precision(X=rows)[0]
        (offsets,) = to_working_precision(offset=as_offset(offset_new, rows.shape[0], data.outputs))
    except ValueError as error:
        raise ValueError(f"Among the new rows, {error}") from error
    if rows.shape[1] != data.X.shape[1]:
        raise ValueError(f"X_new has {rows.shape[1]} columns, but X has {data.X.shape[1]}. Give the same columns.")
    if not rows.shape[0]:
        raise ValueError(f"X_new has no rows (its shape is {rows.shape}). Check the filter or split that made it.")
    return NewRows(rows, offsets)

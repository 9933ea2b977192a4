"""Support for an X whose rows are sharded over devices. XLA partitions the work, and X is never gathered."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

P = ParamSpec("P")
R = TypeVar("R")


def is_sharded(array: object) -> bool:
    """Whether an array is split between devices. For a tracer, whether its mesh allows that."""
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        return mesh.size > 1 and not mesh.manual_axes
    return isinstance(array, jax.Array) and not array.is_fully_replicated


def partitioned(X: Any) -> Any:
    """A sharded X on the same devices, with Auto mesh axes so that XLA chooses the partitioning."""
    if not is_sharded(X):
        return X
    if isinstance(X, jax.core.Tracer):
        if any(jax.typeof(X).sharding.spec):
            raise ValueError(
                "Under jit, vmap or grad, X must be on a mesh of Auto axes, but its axes are Explicit. Give "
                "jax.make_mesh axis_types=(jax.sharding.AxisType.Auto,), or use shard_rows outside jax.set_mesh."
            )
        return X
    if X.sharding.shard_shape(X.shape)[1:] != X.shape[1:]:
        raise ValueError(f"X is split by columns ({X.sharding.spec}), and can be split only by rows. Use shard_rows.")
    return jax.device_put(X, NamedSharding(automatic(X.sharding.mesh), X.sharding.spec))


def on_automatic_axes(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator that lets a function be called inside ``jax.set_mesh`` of a mesh with Explicit axes.

    The function runs on the same devices with Auto axes. Its results are replicated on the caller's mesh.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        mesh = active_mesh()
        if mesh is None or not mesh.explicit_axes:
            return function(*args, **kwargs)
        with jax.set_mesh(inner := automatic(mesh)):
            moved_args, moved_kwargs = _moved((args, kwargs), inner, whole=False)
            result = function(*moved_args, **moved_kwargs)
        return _moved(result, mesh, whole=True)

    return call


def active_mesh() -> Mesh | None:
    """The mesh of ``jax.set_mesh``, or None if there is none or a transformation is active."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        return None
    return None if mesh.empty else mesh


def _moved(tree: R, mesh: Mesh, whole: bool) -> R:
    """Move to ``mesh`` each array that is on the same devices. If ``whole``, replicate it."""

    def move(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or automatic(sharding.mesh) != automatic(mesh):
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec() if whole else sharding.spec))

    return jax.tree.map(move, tree)


def row_of(array: jax.Array | np.ndarray, index: jax.Array) -> jax.Array | np.ndarray:
    """``array[index]``. For sharded rows it is a masked sum, because indexing would gather them."""
    if not is_sharded(array):
        return array[index]
    return jnp.where(jnp.arange(len(array)) == index, array.T, 0).sum(axis=-1).T


def whole(array: Any) -> Any:
    """An array that is split between devices, as a NumPy array on every host. Any other is returned as it is."""
    if isinstance(array, jax.core.Tracer) or not is_sharded(array):
        return array
    return np.asarray(array) if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)


def automatic(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))

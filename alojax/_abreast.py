"""One function for many lanes in one call: side by side on a device, and spread over the devices of a mesh."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ._batch import batches_models, on_host
from ._precision import compiled
from ._shards import is_spread


def as_mesh(mesh: Any) -> Mesh | None:
    """Check a ``mesh`` argument."""
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.local_devices):
        raise ValueError(
            f"mesh is {mesh!r}, and must be a jax.sharding.Mesh with a device in every process that makes this call. "
            "Write mesh=jax.make_mesh((jax.device_count(),), ('models',))."
        )
    return mesh


def width_of(mesh: Mesh | None) -> int:
    """The number of devices."""
    return 1 if mesh is None else mesh.size


class Abreast:
    """Calls ``fn(shared, common, lane)`` for up to ``size`` lanes at once.

    Every device of a mesh holds all of ``shared``, which is sent once, and works on ``each`` lanes without a word to
    the others. Then all get all results, so that every process goes on to make the same decisions and the same calls.
    """

    def __init__(self, fn: Callable[..., Any], shared: Any, each: int, mesh: Mesh | None) -> None:
        if mesh is not None and any(map(is_spread, jax.tree.leaves(shared))):
            raise ValueError(
                "X is split between devices by rows, but mesh would give each device all of it. Leave mesh out, or "
                "pass X whole."
            )
        self._fn, self._mesh, self.size = fn, mesh, each * width_of(mesh)
        self._shared = self._place(shared, PartitionSpec())

    def __call__(self, lanes: Any, common: Any = None) -> Any:
        """From NumPy arrays with a leading axis, to results with one of ``size``. The last lane fills the rest."""
        lanes = jax.tree.map(lambda array: padded(array, self.size), lanes)
        if self._mesh is None:
            return _on_one(self._fn, self._shared, common, lanes)
        common, lanes = self._place(common, PartitionSpec()), self._place(lanes, PartitionSpec(self._mesh.axis_names))
        return on_host(_on_mesh(self._fn, self._shared, common, lanes, self._mesh))

    def doing(self, fn: Callable[..., Any]) -> "Abreast":
        """Another function of the same ``shared``."""
        other = copy.copy(self)
        other._fn = fn
        return other

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        if self._mesh is None:
            return tree
        sharding, (arrays, static) = NamedSharding(self._mesh, spec), eqx.partition(on_host(tree), eqx.is_array)
        placed = jax.tree.map(
            lambda whole: jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__), arrays
        )
        return eqx.combine(placed, static)


def padded(array: Any, size: int) -> np.ndarray:
    """Lengthened by repeating its last entry, so that one compiled shape serves every batch."""
    return array[np.minimum(np.arange(size), len(array) - 1)]


@compiled
def _on_one(fn: Callable[..., Any], shared: Any, common: Any, lanes: Any) -> Any:
    one = functools.partial(fn, shared, common)
    return jax.vmap(one)(lanes) if batches_models() else jax.lax.map(one, lanes)


@compiled
def _on_mesh(fn: Callable[..., Any], shared: Any, common: Any, lanes: Any, mesh: Mesh) -> Any:
    arrays, static = eqx.partition((shared, common), eqx.is_array)

    def on_device(arrays: Any, lanes: Any) -> Any:
        found = _on_one(fn, *eqx.combine(arrays, static), lanes)
        return jax.lax.all_gather(found, mesh.axis_names, tiled=True)

    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False)(arrays, lanes)

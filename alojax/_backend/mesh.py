"""One function for a batch of problems in one call: side by side on a device, and spread over those of a mesh."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .arrays import to_numpy
from .choice import batches_problems
from .compilation import compiled
from .memory import padded
from .sharding import is_sharded

R = TypeVar("R")


def as_mesh(mesh: object) -> Mesh | None:
    """Check a ``mesh`` argument."""
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.local_devices):
        raise ValueError(
            f"mesh is {mesh!r}, and must be a jax.sharding.Mesh with a device in every process that makes this call. "
            "Write mesh=jax.make_mesh((jax.device_count(),), ('models',))."
        )
    return mesh


def device_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


class Batched:
    """Calls ``fn(shared, common, element)`` in JAX, for up to ``size`` elements at once.

    Every device of a mesh holds all of ``shared``, which is sent once, and works on ``each`` elements without a word
    to the others. Then all get all results, so that every process goes on to make the same decisions and calls.
    """

    def __init__(self, fn: Callable[..., object], shared: object, each: int, mesh: Mesh | None) -> None:
        if mesh is not None and any(map(is_sharded, jax.tree.leaves(shared))):
            raise ValueError(
                "X is split between devices by rows, but mesh would give each device all of it. Leave mesh out, or "
                "pass X whole."
            )
        self._fn, self._mesh, self.size = fn, mesh, each * device_count(mesh)
        self._shared = self._place(shared, PartitionSpec())
        self._own: object = None

    def __call__(self, batch: object, common: object = None) -> Any:
        """From NumPy arrays with a leading axis, to results with one of ``size``. The last element fills the rest."""
        batch = self._spread(batch) if self._own is None else (self._own, self._spread(batch))
        if self._mesh is None:
            return _on_one(self._fn, self._shared, common, batch)
        return to_numpy(_on_mesh(self._fn, self._shared, self._place(common, PartitionSpec()), batch, self._mesh))

    def holding(self, own: object) -> "Batched":
        """With a batch that is sent once. ``fn``'s element is then a pair: its part of this, and of each call's."""
        other, own = copy.copy(self), self._spread(own)
        other._own = jax.device_put(own) if self._mesh is None else own
        return other

    def doing(self, fn: Callable[..., object]) -> "Batched":
        """Another function of the same ``shared``."""
        other = copy.copy(self)
        other._fn = fn
        return other

    def _spread(self, batch: R) -> R:
        batch = jax.tree.map(lambda array: padded(array, self.size), batch)
        return batch if self._mesh is None else self._place(batch, PartitionSpec(self._mesh.axis_names))

    def _place(self, tree: R, spec: PartitionSpec) -> R:
        if self._mesh is None:
            return tree
        sharding, (arrays, static) = NamedSharding(self._mesh, spec), eqx.partition(to_numpy(tree), eqx.is_array)
        placed = jax.tree.map(
            lambda whole: jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__), arrays
        )
        return eqx.combine(placed, static)


@compiled
def _on_one(fn: Callable[..., object], shared: object, common: object, batch: object) -> Any:
    one = functools.partial(fn, shared, common)
    return jax.vmap(one)(batch) if batches_problems() else jax.lax.map(one, batch)


@compiled
def _on_mesh(fn: Callable[..., object], shared: object, common: object, batch: object, mesh: Mesh) -> Any:
    arrays, static = eqx.partition((shared, common), eqx.is_array)

    def on_device(arrays: Any, batch: Any) -> Any:
        shared, common = eqx.combine(arrays, static)
        found = _on_one(fn, shared, common, batch)
        return jax.lax.all_gather(found, mesh.axis_names, tiled=True)

    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False)(arrays, batch)

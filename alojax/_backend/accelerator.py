"""The devices that hold a call's large arrays, while Python drives the call from the host."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .sharding import automatic, is_sharded, partitioned


@dataclasses.dataclass(frozen=True, eq=False)
class Accelerator:
    """One device, or the devices of a mesh.

    Attributes
    ----------
    mesh
        With automatic axes. None if there is only one device.
    holds_rows
        Whether each device holds some of the rows of X. Otherwise each holds all of X, and takes a share of the work.
    """

    device: Any
    mesh: Mesh | None = None
    holds_rows: bool = False
    _sent: dict[int, tuple[np.ndarray, jax.Array]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_mesh(cls, mesh: Mesh, holds_rows: bool = False) -> "Accelerator":
        return cls(mesh.local_devices[0], automatic(mesh) if mesh.size > 1 else None, holds_rows)

    @classmethod
    def holding(cls, X: Any) -> "Accelerator":
        """The devices that an array is on."""
        if is_sharded(X):
            return cls.of_mesh(partitioned(X).sharding.mesh, holds_rows=True)
        return cls(min(X.sharding.addressable_devices, key=lambda device: device.id))

    @property
    def shares(self) -> int:
        """Into how many parts a batch of problems is split."""
        return 1 if self.mesh is None or self.holds_rows else self.mesh.size

    def put(self, array: np.ndarray, split: bool = False) -> jax.Array:
        """A copy on every device or, if it may be ``split``, one of the `shares` of its first axis on each."""
        if self.mesh is None:
            return jax.device_put(array, self.device, may_alias=False)
        spec = PartitionSpec(self.mesh.axis_names) if split and self.shares > 1 else PartitionSpec()
        array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        return jax.make_array_from_callback(array.shape, NamedSharding(self.mesh, spec), array.__getitem__)

    def hold(self, X: Any) -> jax.Array:
        """X on the devices. The last one is kept, so that the calls within a search do not send it again."""
        if isinstance(X, jax.Array):
            devices = {self.device} if self.mesh is None else set(self.mesh.devices.flat)
            return partitioned(X) if X.sharding.device_set == devices and X.committed else self._moved(X)
        if id(X) not in self._sent:
            self._sent.clear()
            self._sent[id(X)] = X, self.put(X)
        return self._sent[id(X)][1]

    def _moved(self, X: jax.Array) -> jax.Array:
        return jax.device_put(X, self.device) if self.mesh is None else self.put(np.asarray(X))


def has_float64(device: Any) -> bool:
    """A TPU would only emulate it."""
    return device.platform != "tpu"


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def host_device() -> Any:
    """The device for small arrays and row functions: the CPU, since JAX reserves most of a GPU at its first array."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return default_device()


def as_mesh(mesh: object) -> Mesh | None:
    """Check a ``mesh`` argument."""
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.local_devices):
        raise ValueError(
            f"mesh is {mesh!r}, and must be a jax.sharding.Mesh with a device in every process that makes this call. "
            "Write mesh=jax.make_mesh((jax.device_count(),), ('models',))."
        )
    return mesh

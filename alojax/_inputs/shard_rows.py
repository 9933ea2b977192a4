"""Sharding of each process's rows over devices."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._backend.arrays import Array
from .._backend.sharding import active_mesh, automatic
from .._data.arrays import as_array, as_labels, as_matrix
from .._data.frames import require_same_order
from .._data.types import ArrayLike, Numbers
from .._model.survival_labels import LAYOUTS
from ..losses import Binomial
from .checks import checked_data


def shard_rows(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: Numbers | None = None,
    mesh: Mesh | None = None,
) -> dict[str, jax.Array | None]:
    """Spread rows over devices: ``alo(model, **shard_rows(X, y))``.

    JAX needs as many rows on every device, so each process's rows are followed by copies of weight 0, which change no
    fit and no risk.

    Parameters
    ----------
    X, y, weights, offset
        Arrays on the host. With several processes, each passes its own rows, and they need not be equally many.
        y may have several columns. Those named as `Cox` or `Binomial` names them are put in that loss's order.
    mesh
        By default, that of ``jax.set_mesh``, or else all devices. Every process must have as many of its devices.

    Returns
    -------
    dict
        ``"X"``, ``"y"``, ``"weights"`` and ``"offset"``, for all processes' rows in order. The offset is None
        unless one was given.
    """
    require_same_order(X=X, y=y, weights=weights, offset=offset)
    for columns in (*LAYOUTS, Binomial.label_columns):
        y = columns.ordered(y)
    y = as_labels(y)
    outputs = None if offset is None else _columns(as_array("offset", offset))
    data, active = checked_data(as_matrix(X), y, weights, offset, outputs, bool(_columns(y)))._asdict(), active_mesh()
    if active is None:
        mesh = Mesh(np.array(jax.devices()), ("rows",)) if mesh is None else automatic(mesh)
    elif mesh is None or automatic(mesh) == automatic(active):
        mesh = active
    else:
        raise ValueError("mesh is not the one that jax.set_mesh has set, and JAX takes no other there. Leave it out.")
    rows, devices = len(data["y"]), len(mesh.local_devices)
    with jax.set_mesh(None):
        each = -(-int(np.max(multihost_utils.process_allgather(np.array(rows)))) // devices)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    places: Any = sharding.addressable_devices_indices_map((each * mesh.size,))
    ordered = sorted(places, key=lambda device: places[device][0].start or 0)

    def spread(name: str, array: np.ndarray) -> jax.Array:
        parts = []
        for number, device in enumerate(ordered):
            index = np.arange(number * each, (number + 1) * each)
            part = array[np.minimum(index, rows - 1)]
            parts.append(jax.device_put(part * (index < rows) if name == "weights" else part, device))
        return jax.make_array_from_single_device_arrays((each * mesh.size, *array.shape[1:]), sharding, parts)

    found = {name: spread(name, np.asarray(array)) for name, array in data.items()}
    return {**found, "offset": None if offset is None else found["offset"]}


def _columns(array: Array) -> int | None:
    """The number of columns, or None unless there are several."""
    return array.shape[1] if array.ndim == 2 and array.shape[1] > 1 else None

"""How much memory there is, and how much a call needs."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from ._batch import device_memory, is_traced
from ._precision import working_dtype
from ._shards import is_spread

_CGROUP_FILES = {"": "memory.max", "memory": "memory/memory.limit_in_bytes"}
"""The limit's place under a control group's mount, by controller: for version 2 and for version 1."""
_UNCHECKED = 2**24
"""So few bytes are not worth the look-up of a limit."""


def host_memory() -> float:
    """The bytes that this process may use: the least of physical memory and its limits."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min(physical, _address_space_left(), cgroup_limit(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def _address_space_left() -> float:
    if not (sizes := Path("/proc/self/statm")).exists():
        return math.inf
    import resource  # Linux has it, and alone enforces the limit

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(sizes.read_text().split()[0]) * resource.getpagesize()
    return math.inf if limit == resource.RLIM_INFINITY else max(limit - mapped, 0)


def cgroup_limit(membership: Path, mount: Path) -> float:
    """The least limit on the control groups listed in ``membership``, and on those above them."""
    limits = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            file = mount / _CGROUP_FILES[controller]
            for level in (own := Path(group.lstrip("/")), *own.parents):
                if os.access(limit := file.parent / level / file.name, os.R_OK):
                    limits.append(float(limit.read_text().replace("max", "inf")))
    return min(limits)


def shortfall(X: Any, per_row: int, others: int) -> str | None:
    """What is needed and what there is, if a device cannot hold so many numbers for each of its rows, and others."""
    concrete = isinstance(X, jax.Array) and not is_traced(X)
    rows = X.sharding.shard_shape(X.shape)[0] if concrete else len(X)
    rows = rows // jax.typeof(X).sharding.mesh.size if is_traced(X) and is_spread(X) else rows
    devices = X.sharding.addressable_devices if concrete else jax.local_devices()[:1]
    on_host = all(device.platform == "cpu" for device in devices)
    needed = working_dtype().itemsize * (rows * per_row + others) * (len(devices) if on_host else 1)
    return describe(needed, math.inf if needed < _UNCHECKED else host_memory() if on_host else device_memory())


def describe(needed: float, available: float) -> str | None:
    """None if there is enough."""
    if needed <= available:
        return None
    return f"about {needed / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB is available"

"""How much memory there is, and how much work is taken at once."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .accelerator import default_device
from .choice import accelerator, batches_problems, is_traced, on_host

_CGROUP_FILES = {"": "memory.max", "memory": "memory/memory.limit_in_bytes"}
"""The limit's place under a control group's mount, by controller: for version 2 and for version 1."""
CHUNK_NUMBERS = 2**21
"""Work that goes by chunks holds arrays of about so many numbers."""
_CPU_BATCH, _CPU_NUMBERS = 32, 2**24
_DEVICE_BATCH, _DEVICE_SHARE = 1024, 1 / 4
"""On an accelerator. The compiler holds a few temporaries for each array that an estimate counts."""
_DEVICE_NUMBERS, _FEWEST = 2**29, 16
"""A batch of so many numbers keeps an accelerator busy. One of fewer problems than that costs as much."""


def available_memory(X: Any = None) -> float:
    """The bytes that the device that holds X, or will, may use, or infinity if the system does not say."""
    if isinstance(X, jax.Array) and not is_traced(X):
        return device_memory(next(iter(X.sharding.addressable_devices)))
    if (held := accelerator()) is not None and not hasattr(X, "tocsc"):
        return device_memory(held.device)
    return host_memory() if on_host() else device_memory(default_device())


def device_memory(device: Any) -> float:
    statistics = device.memory_stats()
    return statistics["bytes_limit"] if statistics and "bytes_limit" in statistics else host_memory()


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


def batch_size(count: int, numbers_each: int, on_cpu: int = _CPU_BATCH) -> int:
    """How many of ``count`` problems to work on at once, if each needs arrays of so many numbers.

    A CPU is quickest within its caches, and an accelerator with all that its memory holds. The host takes at most
    ``on_cpu``. A traced batch runs as long as its slowest element, so on a CPU it is kept small.
    """
    most = min(on_cpu if on_host() else _CPU_BATCH, _CPU_NUMBERS // numbers_each)
    if batches_problems():
        most = int(min(_DEVICE_BATCH, _DEVICE_SHARE * available_memory() / (8 * numbers_each)))
    return -(-count // -(-count // max(most, 1)))


def device_batch_size(count: int, numbers_each: int, most: int = _DEVICE_BATCH) -> int:
    """Likewise for the programs of the call's accelerator. It is one of three sizes, so that few are ever compiled."""
    held = accelerator()
    assert held is not None
    numbers = min(_DEVICE_SHARE * device_memory(held.device) / 8, _DEVICE_NUMBERS)
    largest = 1 << int(math.log2(np.clip(numbers / numbers_each, 1, most)))
    sizes = [size for size in (largest // 64, largest // 8) if size * held.shares >= count and size >= _FEWEST]
    return held.shares * min(sizes, default=largest)


def batch_size_for_fits(count: int, rows: int, size: int) -> int:
    """How many fits by the general solver to run at once, on designs of this shape."""
    return batch_size(count, 4 * size * rows + 8 * min(size, 2 * rows) ** 2 + 1) if batches_problems() else 1


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """In JAX, lengthened by repeating its last entry, so that one compiled shape serves every batch."""
    return array if on_host() else array[np.minimum(np.arange(size), len(array) - 1)]


def padded_batch(array: np.ndarray, size: int) -> np.ndarray:
    """For the programs of an accelerator, lengthened by repeating its last entry. The host takes any length."""
    return array if accelerator() is None else array[np.minimum(np.arange(size), len(array) - 1)]


def padded_sizes(largest: int) -> list[int]:
    """The sizes up to ``largest`` at which JAX works on a set of traced size. Each is compiled, so at most two."""
    return [largest] if largest <= 420 else [min(max(largest // 4, 160), 768), largest]

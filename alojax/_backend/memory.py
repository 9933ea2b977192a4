"""The memory that is available, and the sizes of batches that fit in it."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .accelerator import default_device
from .choice import accelerator, batches_problems, is_traced, on_host

_CGROUP_FILES = {"": "memory.max", "memory": "memory/memory.limit_in_bytes"}
"""The file that holds a control group's memory limit, by controller name, in cgroup v2 and v1."""
CHUNK_NUMBERS = 2**21
"""About how many entries an array has in work that is done in chunks."""
_CPU_BATCH, _CPU_NUMBERS = 32, 2**24
_DEVICE_BATCH, _DEVICE_SHARE = 1024, 1 / 4
"""An accelerator's largest batch, and the share of its memory for one, which leaves room for XLA's temporaries."""
_DEVICE_NUMBERS, _FEWEST = 2**29, 16
"""The array entries that saturate an accelerator, and the batch size below which it gets no faster."""


def available_memory(X: Any = None) -> float:
    """The memory limit in bytes of the device that holds X or will hold it, or infinity if that is unknown."""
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
    import resource  # Unix only; and only Linux enforces this limit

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


def room_to_keep() -> float:
    """The bytes that a cache or a result may keep on the call's accelerator, or 0 if it has none."""
    return 0 if (held := accelerator()) is None else device_memory(held.device) / 8


def batch_size(count: int, numbers_each: int, on_cpu: int = _CPU_BATCH) -> int:
    """How many of ``count`` problems to solve at once, if each needs ``numbers_each`` array entries.

    On a CPU a batch is kept small, to fit the caches and because a traced batch runs as long as its slowest element. On
    the host it is at most ``on_cpu``. On an accelerator it is as large as memory allows.
    """
    most = min(on_cpu if on_host() else _CPU_BATCH, _CPU_NUMBERS // numbers_each)
    if batches_problems():
        most = int(min(_DEVICE_BATCH, _DEVICE_SHARE * available_memory() / (8 * numbers_each)))
    return -(-count // -(-count // max(most, 1)))


def device_batch_size(count: int, numbers_each: int, most: int = _DEVICE_BATCH) -> int:
    """The batch size for programs on the call's accelerator. It takes one of three values, to limit compilation."""
    held = accelerator()
    assert held is not None
    largest = min(device_chunk_size(numbers_each), most)
    sizes = [size for size in (largest // 64, largest // 8) if size * held.shares >= count and size >= _FEWEST]
    return held.shares * min(sizes, default=largest)


def device_chunk_size(numbers_each: int) -> int:
    """How many problems one device of the call's accelerator can work on at once: a power of 2."""
    held = accelerator()
    assert held is not None
    numbers = min(_DEVICE_SHARE * device_memory(held.device) / 8, _DEVICE_NUMBERS)
    return 1 << int(math.log2(max(numbers / numbers_each, 1)))


def batch_size_for_fits(count: int, rows: int, size: int) -> int:
    """How many fits the general solver runs at once, on designs of ``rows`` rows and ``size`` columns."""
    return batch_size(count, 4 * size * rows + 8 * min(size, 2 * rows) ** 2 + 1) if batches_problems() else 1


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """In JAX, the array extended to ``size`` by repeating its last entry, so that all batches have one shape."""
    return array if on_host() else array[np.minimum(np.arange(size), len(array) - 1)]


def padded_batch(array: np.ndarray, size: int) -> np.ndarray:
    """The array extended to ``size`` by repeating its last entry, if the call has an accelerator."""
    return array if accelerator() is None else array[np.minimum(np.arange(size), len(array) - 1)]


def padded_sizes(largest: int) -> list[int]:
    """The sizes to which JAX pads a set of up to ``largest`` members. Each is compiled, so there are one or two."""
    return [largest] if largest <= 420 else [min(max(largest // 4, 160), 768), largest]

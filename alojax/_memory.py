"""How much memory there is, and how much a call needs."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from ._batch import device_memory
from ._model import Model
from ._precision import working_dtype
from .penalties._separable import Separable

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


def shortfall(model: Model, X: Any) -> str | None:
    """Why the compiled solvers cannot take X, if so. They need 5 copies of it and 10 of the matrix to be factored."""
    rows, columns = X.shape
    separable = model.penalty is None or isinstance(model.penalty, Separable)
    side = rows if model.kernel is not None else min(rows, columns) if separable else columns
    concrete = isinstance(X, jax.Array) and not isinstance(X, jax.core.Tracer)
    # Rows that are spread over devices are a share each. Under a transformation, that cannot be seen.
    held = X.sharding.shard_shape(X.shape)[0] if concrete else rows
    needed = working_dtype().itemsize * (5 * held * columns + 10 * side**2)
    if needed < _UNCHECKED:
        return None
    on_host = all(device.platform == "cpu" for device in (X.devices() if concrete else jax.local_devices()))
    available = host_memory() if on_host else device_memory()
    if needed <= available:
        return None
    return f"X of shape {X.shape} needs a {side}×{side} factorization and {describe(needed, available)}."


def check_size(model: Model, X: Any) -> None:
    """Refuse work that would run out of memory."""
    if problem := shortfall(model, X):
        other = "random features in place of the kernel" if model.kernel is not None else _MATRIX_FREE
        raise ValueError(f"{problem} Use fewer rows or columns, or {other}.")


_MATRIX_FREE = (
    "Ridge, Lasso or ElasticNet with a SciPy sparse or float64 NumPy X, which fit, alo, kfold, path and tune can use "
    "without copying or factoring it, or rows spread over more devices"
)


def describe(needed: float, available: float) -> str:
    return f"about {needed / 1e9:.3g} GB of memory, but {available / 1e9:.3g} GB is available"

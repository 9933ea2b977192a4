"""Who runs a call's loops, and where its large arrays are.

Python drives every ordinary call, *on the host*, whether its large arrays are NumPy's or are on an `Accelerator`. JAX
runs the loops only under a transformation, for a JAX black box, and inside a `program`.
"""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .accelerator import Accelerator, default_device, has_float64, host_device


@dataclasses.dataclass(frozen=True)
class Backend:
    """The backend of a public call.

    Attributes
    ----------
    x64, device
        The caller's settings in JAX, which the host backend overrides while it works.
    traces
        What the user's functions were traced to in this call, which is not done twice.
    accelerator
        What holds the large arrays, if the host does not.
    """

    host: bool
    x64: bool
    device: jax.Device | None
    traces: dict[Hashable, Any]
    accelerator: Accelerator | None = None


_ACTIVE: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("backend", default=None)


def on_host() -> bool:
    """Whether Python runs the loops, and `xp` is NumPy. Outside a public call it is ``jax.numpy``."""
    active = _ACTIVE.get()
    return active is not None and active.host


def accelerator() -> Accelerator | None:
    """What holds the large arrays of a call that the host drives, if anything."""
    active = _ACTIVE.get()
    return active.accelerator if active is not None and active.host else None


def traces_of_call() -> dict[Any, Any]:
    active = _ACTIVE.get()
    return {} if active is None else active.traces


def is_transforming() -> bool:
    """Whether ``jit``, ``vmap``, ``grad`` or the like is active, even if no argument shows it."""
    with jax.core.eval_context():
        untransformed = get_opaque_trace_state()
    return get_opaque_trace_state() != untransformed


def is_traced(tree: object) -> bool:
    """Whether any of the values is hidden by a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def backend_for(
    *, needs_jax: bool = False, needs_host: bool = False, place: Callable[[], Accelerator | None] = lambda: None
) -> Backend:
    """The host, unless there is a reason for JAX. A call within another keeps its backend where it can.

    ``place`` chooses the accelerator of an outermost call on the host.
    """
    outer = _ACTIVE.get()
    host = (needs_host or (not needs_jax and (outer is None or outer.host))) and not is_transforming()
    if outer is not None:
        return dataclasses.replace(outer, host=host)
    return Backend(host, bool(jax.enable_x64.value), jax.default_device.value, {}, place() if host else None)


@contextlib.contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    """On the host, JAX evaluates small things on the CPU, and in float64 unless a device in use has none.

    Those settings are the thread's own.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(backend))
        if backend.host:
            stack.enter_context(jax.set_mesh(None))
            devices = [host_device()] + ([backend.accelerator.device] if backend.accelerator else [])
            stack.enter_context(jax.enable_x64(all(map(has_float64, devices))))
            stack.enter_context(jax.default_device(devices[0]))
            stack.enter_context(np.errstate(all="ignore"))  # a failure is NaN with a status, as it is in JAX
        yield


def in_jax() -> contextlib.AbstractContextManager[None]:
    """For a part of a call that JAX must do, such as to trace a function. The host's precision and device stay."""
    return running_on(backend_for(needs_jax=True))


def without_accelerator() -> contextlib.AbstractContextManager[None]:
    """For a part of a call on the host that is too small for the accelerator, or has too many shapes."""
    return running_on(dataclasses.replace(backend_for(), accelerator=None))


@contextlib.contextmanager
def as_called() -> Iterator[None]:
    """For a user's code that is not a JAX function, such as an estimator's ``fit``: the caller's own settings."""
    active = _ACTIVE.get()
    with contextlib.ExitStack() as stack:
        if active is not None:
            stack.callback(_ACTIVE.reset, _ACTIVE.set(None))
            stack.enter_context(jax.enable_x64(active.x64))
            stack.enter_context(jax.default_device(active.device))
        yield


def batches_problems() -> bool:
    """Whether JAX solves problems side by side, as suits a GPU or TPU, or in turn, as suits a CPU."""
    if on_host():
        return False
    return strategy() == "batched" if strategy() else default_device().platform != "cpu"


def strategy() -> str | None:
    """What the environment forces, if anything."""
    forced = os.environ.get("ALOJAX_STRATEGY")
    if forced and forced not in ("batched", "serial"):
        raise ValueError(f"ALOJAX_STRATEGY is {forced!r}, and must be 'batched' or 'serial'. Unset it for the default.")
    return forced

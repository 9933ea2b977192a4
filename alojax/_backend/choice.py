"""The choice of backend: whether Python or JAX runs a call's loops, and where its large arrays are.

An ordinary call runs *on the host*: Python runs its loops, and its large arrays are NumPy's or on an `Accelerator`. JAX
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
        A cache of the traces of the user's functions, which lasts for this call.
    accelerator
        The device or mesh that holds the large arrays, or None if they are NumPy's.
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
    """The accelerator of the current call on the host, or None."""
    active = _ACTIVE.get()
    return active.accelerator if active is not None and active.host else None


def traces_of_call() -> dict[Any, Any]:
    active = _ACTIVE.get()
    return {} if active is None else active.traces


def is_transforming() -> bool:
    """Whether ``jit``, ``vmap``, ``grad`` or another transformation is active, even if no argument is traced."""
    with jax.core.eval_context():
        untransformed = get_opaque_trace_state()
    return get_opaque_trace_state() != untransformed


def is_traced(tree: object) -> bool:
    """Whether any leaf is a tracer, and so has no concrete value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def backend_for(
    *, needs_jax: bool = False, needs_host: bool = False, place: Callable[[], Accelerator | None] = lambda: None
) -> Backend:
    """The host, unless ``needs_jax`` or a transformation is active. A nested call inherits the outer call's backend.

    ``place`` chooses the accelerator of an outermost call on the host.
    """
    outer = _ACTIVE.get()
    host = (needs_host or (not needs_jax and (outer is None or outer.host))) and not is_transforming()
    if outer is not None:
        return dataclasses.replace(outer, host=host)
    return Backend(host, bool(jax.enable_x64.value), jax.default_device.value, {}, place() if host else None)


@contextlib.contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    """Make ``backend`` the active one, in this thread.

    On the host, JAX's default device becomes the CPU, and float64 is enabled unless a device in use lacks it.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(backend))
        if backend.host:
            stack.enter_context(jax.set_mesh(None))
            devices = [host_device()] + ([backend.accelerator.device] if backend.accelerator else [])
            stack.enter_context(jax.enable_x64(all(map(has_float64, devices))))
            stack.enter_context(jax.default_device(devices[0]))
            stack.enter_context(np.errstate(all="ignore"))  # failures are reported as NaN with a status
        yield


def in_jax() -> contextlib.AbstractContextManager[None]:
    """Switch `xp` and the loops to JAX, as tracing a function requires. The precision and device do not change."""
    return running_on(backend_for(needs_jax=True))


def without_accelerator() -> contextlib.AbstractContextManager[None]:
    """Switch to NumPy arrays, for work that is too small for the accelerator or has too many shapes."""
    return running_on(dataclasses.replace(backend_for(), accelerator=None))


@contextlib.contextmanager
def as_called() -> Iterator[None]:
    """Restore the caller's JAX settings, to run user code that is not traced, such as an estimator's ``fit``."""
    active = _ACTIVE.get()
    with contextlib.ExitStack() as stack:
        if active is not None:
            stack.callback(_ACTIVE.reset, _ACTIVE.set(None))
            stack.enter_context(jax.enable_x64(active.x64))
            stack.enter_context(jax.default_device(active.device))
        yield


def batches_problems() -> bool:
    """Whether traced problems are solved as one batch, as suits a GPU or TPU, and not one at a time."""
    if on_host():
        return False
    return strategy() == "batched" if strategy() else default_device().platform != "cpu"


def strategy() -> str | None:
    """The value of the environment variable ``ALOJAX_STRATEGY``, if it is set."""
    forced = os.environ.get("ALOJAX_STRATEGY")
    if forced and forced not in ("batched", "serial"):
        raise ValueError(f"ALOJAX_STRATEGY is {forced!r}, and must be 'batched' or 'serial'. Unset it for the default.")
    return forced

"""Which backend a call runs on. `backend_for` decides, once per public call."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

_WORTH_AN_ACCELERATOR = 1e12
"""From so many operations per Gram matrix, a search takes a CPU longer than an accelerator takes to compile it."""
_FITS_PER_SEARCH = 10


@dataclasses.dataclass(frozen=True)
class Backend:
    """The backend of a public call.

    Attributes
    ----------
    x64, device
        The caller's settings in JAX, which the host backend overrides while it works.
    traces
        What the user's functions were traced to in this call, which is not done twice.
    """

    host: bool
    x64: bool
    device: jax.Device | None
    traces: dict[Hashable, Any]


_ACTIVE: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("backend", default=None)


def on_host() -> bool:
    """Whether arrays are NumPy's. Outside a public call they are JAX's."""
    active = _ACTIVE.get()
    return active is not None and active.host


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


def backend_for(X: object = None, *, needs_jax: bool = False, needs_host: bool = False, models: int = 1) -> Backend:
    """The host, unless there is a reason for JAX. A call within another keeps its backend where it can."""
    outer = _ACTIVE.get()
    if is_transforming():
        host = False
    elif needs_host:
        host = True
    elif needs_jax:
        host = False
    elif outer is not None:
        host = outer.host
    else:
        host = True
    if outer is not None:
        return dataclasses.replace(outer, host=host)
    return Backend(host, bool(jax.enable_x64.value), jax.default_device.value, {})


@contextlib.contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    """On the host, what JAX still evaluates is in float64 and on the CPU. Those settings are the thread's own."""
    with contextlib.ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(backend))
        if backend.host:
            stack.enter_context(jax.set_mesh(None))
            stack.enter_context(jax.enable_x64(True))
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
            stack.enter_context(np.errstate(all="ignore"))  # a failure is NaN with a status, as it is in JAX
        yield


def in_jax() -> contextlib.AbstractContextManager[None]:
    """For a part of a call that JAX must do, such as to trace a function. The host's precision and device stay."""
    return running_on(backend_for(needs_jax=True))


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
    return _strategy() == "batched" if _strategy() else default_device().platform != "cpu"


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _strategy() -> str | None:
    forced = os.environ.get("ALOJAX_STRATEGY")
    if forced and forced not in ("batched", "serial"):
        raise ValueError(f"ALOJAX_STRATEGY is {forced!r}, and must be 'batched' or 'serial'. Unset it for the default.")
    return forced


def operations_of(X: object) -> float:
    """Those of a Gram matrix."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    return float(shape[0]) * shape[1] * min(shape) if len(shape) == 2 else 0


def is_worth_an_accelerator(operations: float) -> bool:
    """Whether there is one, and it pays for a search whose Gram matrices take so many."""
    return operations >= _WORTH_AN_ACCELERATOR and default_device().platform != "cpu"


def _suits_an_accelerator(X: object, models: int) -> bool:
    if isinstance(X, jax.Array) and any(device.platform != "cpu" for device in X.devices()):
        return True
    return is_worth_an_accelerator(operations_of(X) * max(models / _FITS_PER_SEARCH, 1))

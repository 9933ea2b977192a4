"""Control of BLAS's thread count, and a check that JAX's threads are alive."""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

from .choice import on_host

_MODEST, _SMALL_WORK = 1500, 1e8
_LIMITING = threading.Lock()
_FORKED = threading.Event()
"""Set in a process that was forked after JAX had started its threads."""


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, unless another caller already has.

    The limit is global to the process. If two callers set and restored it, the second would restore the first's limit.
    """
    with contextlib.ExitStack() as stack:
        if _LIMITING.acquire(blocking=False):
            stack.callback(_LIMITING.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


def serial_blas(size: int) -> contextlib.AbstractContextManager[None]:
    """A context in which BLAS uses one thread, if matrices have a side ``size`` below `_MODEST`.

    It is for solvers that alternate between NumPy's BLAS and SciPy's, whose thread pools would compete for cores.
    """
    return _one_blas_thread() if size < _MODEST else contextlib.nullcontext()


def blas_for(X: object) -> contextlib.AbstractContextManager[None]:
    """The thread limit for a whole call on X. For small products, waking threads costs more than it saves."""
    shape = getattr(X, "shape", None) or (0, 0)
    is_large = math.prod(shape) * min(shape) > _SMALL_WORK
    return contextlib.nullcontext() if on_host() and is_large else serial_blas(min(shape))


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def require_jax_threads() -> None:
    """Raise in a forked child, where JAX would hang because a fork does not copy its threads."""
    if _FORKED.is_set():
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX cannot compute in it. Start workers by 'spawn', "
            "as multiprocessing.get_context('spawn').Pool() does, or use joblib or threads."
        )


def _note_fork() -> None:
    # JAX has no public way to ask this without starting its backends.
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        _FORKED.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

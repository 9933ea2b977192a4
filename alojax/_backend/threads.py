"""The process's threads: those of BLAS, whose number is one setting for all callers, and those of JAX."""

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
    """One caller at a time sets the limit and restores it, and the others leave it as it is.

    A second caller would find the limit and restore that. Nor can it restore the setting for the first, since
    threadpoolctl ignores all threads but the one that made the change.
    """
    with contextlib.ExitStack() as stack:
        if _LIMITING.acquire(blocking=False):
            stack.callback(_LIMITING.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


def serial_blas(size: int) -> contextlib.AbstractContextManager[None]:
    """Within this, work on matrices of a modest size uses one BLAS thread.

    It is for solvers that take many small steps by both NumPy's BLAS and SciPy's, whose idle threads would compete.
    """
    return _one_blas_thread() if size < _MODEST else contextlib.nullcontext()


def blas_for(X: object) -> contextlib.AbstractContextManager[None]:
    """For a whole call. Threads take longer to wake than a small product does, and would take cores from JAX's own."""
    shape = getattr(X, "shape", None) or (0, 0)
    is_large = math.prod(shape) * min(shape) > _SMALL_WORK
    return contextlib.nullcontext() if on_host() and is_large else serial_blas(min(shape))


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def require_jax_threads() -> None:
    """Raise where compiling or running a program would wait for ever, since a fork does not copy threads."""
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

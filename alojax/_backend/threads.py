"""The number of BLAS threads, which is one setting for the whole process."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

from .choice import on_host

_MODEST, _SMALL_WORK = 1500, 1e8


class _SharedLimit:
    """The first Python thread to enter sets the limit, and the last to leave restores what that one found.

    Were each to restore what it found itself, one that entered second and left last would restore the limit.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._restore = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._restore.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._restore.close()


_LIMIT = _SharedLimit()


def serial_blas(size: int) -> contextlib.AbstractContextManager[None]:
    """Within this, work on matrices of a modest size uses one BLAS thread.

    It is for solvers that take many small steps by both NumPy's BLAS and SciPy's, whose idle threads would compete.
    """
    return _LIMIT.held() if size < _MODEST else contextlib.nullcontext()


def blas_for(X: object) -> contextlib.AbstractContextManager[None]:
    """For a whole call. Threads take longer to wake than a small product does, and would take cores from JAX's own."""
    shape = getattr(X, "shape", None) or (0, 0)
    is_large = math.prod(shape) * min(shape) > _SMALL_WORK
    return contextlib.nullcontext() if on_host() and is_large else serial_blas(min(shape))


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()

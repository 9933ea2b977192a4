"""The number of BLAS threads, which is one setting for the whole process."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_MODEST = 1500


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

    Idle BLAS threads spin, and would take a core from the XLA product that follows. Once asleep, they take longer to
    wake than a small product does to compute.
    """
    return _LIMIT.held() if size < _MODEST else contextlib.nullcontext()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's, and must be loaded to be found)

    return ThreadpoolController()

"""How a computation ended, and the warnings that report it."""

import contextlib
import contextvars
import enum
import os
import sys
import warnings
from collections.abc import Iterator

import numpy as np
from jax.typing import ArrayLike

from .._backend.arrays import Array, xp

_QUIET = contextvars.ContextVar("quiet", default=False)


class Status(enum.IntEnum):
    """How a computation ended. Results hold it as an integer array; any value but ``OK`` comes with NaN."""

    OK = 0
    NOT_CONVERGED = 1
    """The solver did not pass its optimality test."""
    SINGULAR = 2
    """The answer is undetermined, or too few of its digits can be computed."""
    NOT_FINITE = 3
    """An input was invalid or insufficient, or the loss, penalty or metric gave NaN or infinity."""


class InsufficientData(ValueError):
    """The data are valid, but a fit would lack something that it needs, such as an event or a class."""


class ConvergenceWarning(UserWarning):
    """A fit failed."""


class ReliabilityWarning(UserWarning):
    """A risk, or a choice based on it, should not be taken at face value."""


class PrecisionWarning(UserWarning):
    """Input was rounded to float32."""


def flag(failed: ArrayLike, status: Status, otherwise: ArrayLike = Status.OK) -> Array:
    """``status`` where ``failed``, and ``otherwise`` elsewhere."""
    return xp.where(failed, np.int32(status), xp.asarray(otherwise, np.int32))


def first_failure(earlier: Array, later: Array) -> Array:
    """The status of two consecutive stages: ``earlier`` if it failed, and otherwise ``later``."""
    return xp.where(earlier == Status.OK, later, earlier)


def void_unless_ok(status: Array, value: ArrayLike) -> Array:
    """``value``, or NaN after a failure. It multiplies by NaN, because ``where`` would leave a derivative of 0."""
    return xp.where(status == Status.OK, 1.0, xp.nan) * value


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence `warn`. A search uses this to warn only about its final result, and not about each trial."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def is_quiet() -> bool:
    """Whether `warn` is silent, so that the work of composing a message can be skipped."""
    return _QUIET.get()


def warn(message: str, category: type[UserWarning]) -> None:
    """Warn, pointing at the line that called into the package."""
    if _QUIET.get():
        return
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

"""The working precision, and the tolerances that follow from it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from ._batch import batches_models
from ._shards import readable

R = TypeVar("R")

LOST_DIGITS = 1e-3
"""A result whose relative rounding error may exceed this is withheld."""


def working_dtype() -> np.dtype[Any]:
    """float64 if the caller has enabled it in JAX, else float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def as_floats(value: Any) -> np.ndarray:
    """A NumPy array of the working precision."""
    return np.asarray(value, working_dtype())


def eps() -> float:
    """The spacing of floats at 1."""
    return float(np.finfo(working_dtype()).eps)


def by_precision(double: float, single: float) -> float:
    """The tolerance for the working precision."""
    return double if working_dtype() == np.float64 else single


def compiled(fn: Callable[..., R]) -> Callable[..., R]:
    """Jit ``fn`` with its products at full precision; accelerators would otherwise round them to 8 or 11 bits.

    Each strategy of `batches_models` has its own compiled code.
    """

    @functools.cache
    def jitted(strategy: bool) -> Callable[..., R]:
        @functools.wraps(fn)
        def exact(*args: Any, **kwargs: Any) -> R:
            with jax.default_matmul_precision("highest"):
                return fn(*args, **kwargs)

        return eqx.filter_jit(exact)

    return functools.wraps(fn)(lambda *args, **kwargs: readable(jitted(batches_models())(*args, **kwargs)))

"""The working precision, and the tolerances that follow from it."""

from typing import TypeVar

import jax
import numpy as np

R = TypeVar("R")

LOST_DIGITS = 1e-3
"""A result whose relative rounding error may exceed this is withheld."""

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)


def working_dtype() -> np.dtype:
    """float64 on the host. In JAX, only if the caller has enabled it."""
    return _DOUBLE if jax.enable_x64.value else _SINGLE


def as_floats(value: object) -> np.ndarray:
    """A NumPy array of the working precision."""
    return np.asarray(value, working_dtype())


def by_precision(double: float, single: float) -> float:
    """``double`` if the working precision is float64, and otherwise ``single``."""
    return double if jax.enable_x64.value else single


def eps() -> float:
    """The spacing of floats at 1."""
    return by_precision(2.0**-52, 2.0**-23)


def in_float64(tree: R) -> R:
    """The pytree with NumPy arrays, and its floats in float64."""

    def converted(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        return np.asarray(leaf, np.float64 if leaf.dtype.kind == "f" else None)

    return jax.tree.map(converted, tree)

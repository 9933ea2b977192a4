"""How work is laid out on the device: lanes of a ``vmap``, array sizes, memory and progress."""

import functools
import math
import operator
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

R = TypeVar("R")

_PROGRESS_DELAY = 1.0
_LANES, _CHUNK_NUMBERS = 32, 2**24


def opaque(fn: Callable[..., R], *args: Any) -> R:
    """Call ``fn`` out of sight of differentiation and, on a CPU, one lane of a ``vmap`` at a time.

    Every loop and factorization runs under this. Lane by lane, each loop stops when its own problem is solved and
    each branch is taken only if needed. It also keeps LAPACK unbatched, without which JAX 0.10 can deadlock.
    """
    # A user's function may close over traced values, which have to become arguments to be stopped or mapped.
    # Equinox looks for them only if what it is given has a closure of its own.
    arrays, static = eqx.partition((eqx.filter_closure_convert(lambda *args: fn(*args), *args), args), eqx.is_array)

    def call(arrays: Any) -> R:
        closed, arguments = eqx.combine(arrays, static)
        return closed(*arguments)

    mapped = jax.custom_batching.sequential_vmap(call) if jax.default_backend() == "cpu" else call
    return mapped(jax.lax.stop_gradient(arrays))


def on_host(tree: R) -> R:
    """The same with NumPy arrays. A user's module may have other leaves too."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if eqx.is_array(leaf) else leaf, tree)


def is_traced(tree: Any) -> bool:
    """Whether any of the values is hidden by a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """Whether ``flag`` holds in any lane of a ``vmap``, so that a ``cond`` on it still runs only one branch."""
    return flag


@in_any_lane.def_vmap
def _(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return in_any_lane(flag.any(axis=0)), False


@jax.custom_jvp
def is_differentiated(value: Array) -> Array:
    """1 if a derivative is being taken through ``value``, and otherwise 0."""
    return jnp.zeros((), value.dtype)


@is_differentiated.defjvp
def _(values: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jnp.ones((), values[0].dtype), jnp.zeros((), values[0].dtype)


def batches_models() -> bool:
    """Whether models are best solved side by side. A CPU gains nothing by that, and pays for every branch."""
    return jax.default_backend() != "cpu"


def lanes_for(count: int, numbers_each: int) -> int:
    """How many of ``count`` problems to work on at once, if each needs arrays of so many numbers."""
    most = max(1, min(_LANES, _CHUNK_NUMBERS // numbers_each))
    return -(-count // -(-count // most))


def totals(*arrays: Array) -> tuple[Array, ...]:
    """The sum of each of several vectors of one length, not differentiable.

    On a CPU this compiles to one kernel where each ``sum`` takes three, and kernels are what a first call pays for.
    """
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return jax.lax.reduce(arrays, zeros, lambda left, right: tuple(map(operator.add, left, right)), (0,))


def ladder(largest: int) -> list[int]:
    """Array sizes up to ``largest``. Work on a set of traced size runs at the smallest that holds it.

    Each costs seconds of compilation, so there are at most two.
    """
    return [largest] if largest <= 420 else [min(max(largest // 4, 160), 768), largest]


def rung_for(size: Array, rungs: list[int]) -> Array:
    """The index of the smallest rung that holds ``size``, or ``len(rungs)`` if none does."""
    return jnp.sum(size > jnp.asarray(rungs))


def device_memory() -> float:
    """The bytes of memory on the default device, or infinity if the system does not say."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def serial_blas(size: int) -> AbstractContextManager[Any]:
    """Within this, work on matrices of a modest size uses one BLAS thread.

    Idle BLAS threads spin, and would take a core from the XLA product that follows. Once asleep, they take longer to
    wake than a small product does to compute.
    """
    return _thread_pools().limit(limits=1, user_api="blas") if size < 1500 else nullcontext()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's, and must be loaded to be found)

    return ThreadpoolController()


def progress(description: str, total: int | None = None, unit: str = "strengths") -> "tqdm[Any]":
    """A count that appears on a terminal once the work has taken a second."""
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=_PROGRESS_DELAY, leave=False, disable=None)

"""How work is laid out on the device: lanes of a ``vmap``, array sizes, memory and progress."""

import functools
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

R = TypeVar("R")

_PROGRESS_DELAY = 1.0
_LANES, _CHUNK_NUMBERS = 32, 2**24
_DEVICE_LANES, _DEVICE_SHARE = 1024, 1 / 4
"""On an accelerator. The compiler holds a few temporaries for each array that an estimate counts."""


def batches_models() -> bool:
    """Whether problems are solved side by side, as suits a GPU or TPU, or in turn, as suits a CPU.

    This is the one place that looks at the platform. The environment variable ``ALOJAX_STRATEGY`` overrules it.
    """
    forced = os.environ.get("ALOJAX_STRATEGY")
    if forced and forced not in ("batched", "serial"):
        raise ValueError(f"ALOJAX_STRATEGY is {forced!r}, and must be 'batched' or 'serial'. Unset it for the default.")
    return forced == "batched" if forced else _default_device().platform != "cpu"


def _default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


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

    mapped = call if batches_models() else jax.custom_batching.sequential_vmap(call)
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


def switch(index: Array, branches: Sequence[Callable[..., R]], *operands: Any) -> R:
    """``lax.switch``, except that lanes side by side run only the branches that one of them takes.

    Under a ``vmap``, JAX's own would run them all, and give each lane a copy of the data that they share. Here a lane
    may still compute a branch and discard it, so if derivatives are taken, each branch's must be finite.
    """
    if not batches_models() or len(branches) == 1:
        return jax.lax.switch(index, branches, *operands)
    index = jnp.clip(index, 0, len(branches) - 1)
    jitted = [jax.jit(branch) for branch in branches]  # so that asking for the shapes traces nothing twice

    def take(number: int, found: R) -> R:
        return jax.tree.map(functools.partial(jnp.where, index == number), jitted[number](*operands), found)

    found = jax.tree.map(jnp.zeros_like, jax.eval_shape(jitted[0], *operands))
    for number in range(len(branches)):
        found = jax.lax.cond(in_any_lane(index == number), functools.partial(take, number), lambda same: same, found)
    return found


def cond(holds: Array, then: Callable[[], R], otherwise: Callable[[], R]) -> R:
    """``lax.cond``, likewise."""
    return switch(holds.astype(np.int32), [otherwise, then])


@jax.custom_jvp
def is_differentiated(value: Array) -> Array:
    """1 if a derivative is being taken through ``value``, and otherwise 0."""
    return jnp.zeros((), value.dtype)


@is_differentiated.defjvp
def _(values: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jnp.ones((), values[0].dtype), jnp.zeros((), values[0].dtype)


def lanes_for(count: int, numbers_each: int, on_cpu: int = _LANES) -> int:
    """How many of ``count`` problems to work on at once, if each needs arrays of so many numbers.

    A CPU is quickest within its caches, and an accelerator with all that its memory holds.
    """
    most = min(on_cpu, _CHUNK_NUMBERS // numbers_each)
    if batches_models():
        most = int(min(_DEVICE_LANES, _DEVICE_SHARE * device_memory() / (8 * numbers_each)))
    return -(-count // -(-count // max(most, 1)))


def rounded_up(count: int) -> int:
    """To a power of 2, so that batches of about one length share compiled code."""
    return 1 << (count - 1).bit_length()


def lanes_for_fits(count: int, size: int, rows: int) -> int:
    """How many fits by the general solver to run at once, on designs of so many coordinates and rows."""
    return lanes_for(count, 4 * size * rows + 8 * min(size, 2 * rows) ** 2 + 1) if batches_models() else 1


def accumulate(fn: Callable[[Array], tuple[Any, Any]], zeros: Any, count: int, lanes: int) -> tuple[Any, Any]:
    """For the indices below ``count``, so many at a time: the sum of ``fn``'s first results, and all its second."""

    def add(total: Any, indices: Array) -> tuple[Any, Any]:
        if lanes == 1:
            term, kept = fn(indices[0])
        else:
            terms, kept = jax.vmap(fn)(jnp.minimum(indices, count - 1))
            term = jax.tree.map(lambda array: jnp.where(indices < count, array.T, 0).sum(axis=-1).T, terms)
        return jax.tree.map(jnp.add, total, term), kept

    total, kept = jax.lax.scan(add, zeros, jnp.arange(count + -count % lanes, dtype=np.int32).reshape(-1, lanes))
    return total, kept if lanes == 1 else jax.tree.map(lambda array: jnp.concatenate(array)[:count], kept)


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
    statistics = _default_device().memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def progress(description: str, total: int | None = None, unit: str = "strengths") -> "tqdm[Any]":
    """A count that appears on a terminal once the work has taken a second."""
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=_PROGRESS_DELAY, leave=False, disable=None)

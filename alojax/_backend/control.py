"""Loops and branches: Python's on the host, and ``lax``'s in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrays import Array, Boolean, Index, Numeric, anywhere, overwrite, xp
from .choice import batches_problems, on_host

R = TypeVar("R")
S = TypeVar("S")


def while_loop(unfinished: Callable[[S], Boolean], step: Callable[[S], S], state: S) -> S:
    if not on_host():
        return lax.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state


def batched_loop(unfinished: Callable[[S], Array], step: Callable[[S, R], S], state: S, given: R) -> S:
    """A `while_loop` for each element of a batch. The batch is the leading axis of ``state`` and ``given``, if any.

    Finished elements are dropped on the host, and masked in JAX.
    """
    if not on_host():

        def masked(state: S) -> S:
            going = unfinished(state)
            return choose(going, step(state, given), state) if going.size > 1 else step(state, given)

        return lax.while_loop(lambda state: anywhere(unfinished(state)), masked, state)

    while (going := unfinished(state)).size and going.all():
        state = step(state, given)
    if not going.any():
        return state
    index = np.flatnonzero(going)
    rest = batched_loop(unfinished, step, *jax.tree.map(lambda array: array[index], (state, given)))
    return jax.tree.map(lambda whole, part: overwrite(np.array(whole), index, part), state, rest)


def choose(holds: Array, then: R, otherwise: R) -> R:
    """``where`` for pytrees, whose arrays have the leading axes of ``holds``."""
    if on_host() and not holds.ndim:
        return then if holds else otherwise

    def one(a: Numeric, b: Numeric) -> Array:
        return xp.where(holds.reshape(holds.shape + (1,) * (max(xp.ndim(a), xp.ndim(b)) - holds.ndim)), a, b)

    return jax.tree.map(one, then, otherwise)


def switch(index: Array, branches: Sequence[Callable[[], R]]) -> R:
    """``lax.switch``, except that under ``vmap`` it runs only the branches that some element takes.

    ``lax.switch`` would run all branches, and copy shared data for each element. Here an element may still compute a
    branch and discard the result, so every branch must have finite derivatives.
    """
    if on_host() or len(branches) == 1:
        return branches[0 if len(branches) == 1 else min(int(index), len(branches) - 1)]()
    if not batches_problems():
        return lax.switch(index, branches)
    index = jnp.clip(index, 0, len(branches) - 1)
    jitted = [jax.jit(branch) for branch in branches]  # so that eval_shape shares their trace

    def take(number: int, found: R) -> R:
        return choose(index == number, jitted[number](), found)

    found = jax.tree.map(jnp.zeros_like, jax.eval_shape(jitted[0]))
    for number in range(len(branches)):
        found = lax.cond(in_any_element(index == number), functools.partial(take, number), lambda same: same, found)
    return found


def cond(holds: Any, then: Callable[[], R], otherwise: Callable[[], R]) -> R:
    """``then() if holds else otherwise()``. In JAX it is a `switch`."""
    if on_host() or isinstance(holds, bool):
        return then() if holds else otherwise()
    return switch(holds.astype(np.int32), [otherwise, then])


def if_any(holds: Array, then: Callable[[], R], otherwise: Callable[[], R]) -> R:
    """``then()`` if any entry of ``holds`` is true, and else ``otherwise()``.

    Under ``vmap`` all elements take the same branch, so ``then`` must also be correct where nothing holds.
    """
    if on_host():
        return then() if holds.any() else otherwise()
    return lax.cond(in_any_element(anywhere(holds)), then, otherwise)


def if_needed(needed: Array, then: Callable[[], R], otherwise: Callable[[], R]) -> R:
    """`if_any` for a cheap ``then``, which JAX always runs in order to compile no branch."""
    return otherwise() if on_host() and not needed.any() else then()


def at_size(
    needed: Array, padded_sizes: Sequence[int], fn: Callable[[int], R], beyond: Callable[[], R] | None = None
) -> R:
    """``fn(size)`` for a size of at least ``needed``: exactly that on the host, and one of ``padded_sizes`` in JAX.

    If ``needed`` exceeds the largest, the result is ``beyond()`` or, without that, ``fn`` of the largest.
    """
    if on_host():
        return beyond() if beyond and needed > padded_sizes[-1] else fn(int(min(needed, padded_sizes[-1])))
    branches = [functools.partial(fn, size) for size in padded_sizes] + ([beyond] if beyond else [])
    return switch(jnp.sum(needed > jnp.asarray(padded_sizes)), branches)


def scan(step: Callable[[S, Any], tuple[S, R]], state: S, inputs: Any) -> tuple[S, R]:
    if not on_host():
        return lax.scan(step, state, inputs)
    (arrays, structure), outputs = jax.tree.flatten(inputs), []
    for each in zip(*arrays, strict=True):
        state, output = step(state, jax.tree.unflatten(structure, each))
        outputs.append(output)
    return state, jax.tree.map(lambda *parts: np.stack(parts), *outputs)


def map_in_turn(fn: Callable[[Any], R], inputs: Any) -> R:
    """``lax.map``."""
    return scan(lambda _, each: (None, fn(each)), None, inputs)[1]


def map_together(fn: Callable[[Any], R], inputs: Any) -> R:
    """``jax.vmap``. On the host it is a Python loop, so code that must be fast there takes a batch axis itself."""
    return map_in_turn(fn, inputs) if on_host() else jax.vmap(fn)(inputs)


def in_chunks(read: Callable[[Index], R], count: int, width: int, needed: Array | None = None) -> R:
    """Apply ``read`` to the indices below ``count``, about ``width`` at a time, and concatenate the results.

    If the indices from ``needed`` on are padding, which repeats the last entry before it, JAX skips their chunks.
    """
    if width >= count:
        return read(slice(None))
    width = -(-count // -(-count // max(width, 1)))
    if on_host():
        parts = [read(slice(start, start + width)) for start in range(0, count, width)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    chunks = jnp.minimum(jnp.arange(count + -count % width), count - 1).reshape(-1, width)
    if needed is None:
        found = lax.map(jax.checkpoint(read), chunks)
        return jax.tree.map(lambda array: array.reshape(chunks.size, *array.shape[2:])[:count], found)
    read = jax.jit(read)  # so that asking for the shapes traces nothing twice

    def store(number: Array, found: R) -> R:
        update = functools.partial(lax.dynamic_update_index_in_dim, index=number, axis=0)
        return jax.tree.map(update, found, read(chunks[number]))

    shapes, own = jax.eval_shape(read, chunks[0]), jnp.minimum(jnp.arange(count), needed - 1)
    found = jax.tree.map(lambda part: jnp.zeros((len(chunks), *part.shape), part.dtype), shapes)
    found = lax.fori_loop(0, -(-needed // width), store, found)
    return jax.tree.map(lambda array: array.reshape(chunks.size, *array.shape[2:])[own], found)


def in_cached_chunks(read: Callable[[Index], R], count: int, width: int) -> R:
    """`in_chunks` on the host, where chunks fit the CPU's caches. In JAX one call takes all indices."""
    return in_chunks(read, count, width if on_host() else count)


def accumulate(fn: Callable[[Array], tuple[Any, R]], zeros: Any, count: int, batch: int = 1) -> tuple[Any, R]:
    """Map ``fn`` over ``range(count)``, ``batch`` at a time. Sum its first results, and stack its second."""
    fn = fn if on_host() else jax.checkpoint(fn)

    def add(total: Any, indices: Array) -> tuple[Any, R]:
        if batch == 1:
            term, kept = fn(indices[0])
        else:
            terms, kept = map_together(fn, xp.minimum(indices, count - 1))
            term = jax.tree.map(lambda array: xp.where(indices < count, array.T, 0).sum(axis=-1).T, terms)
        return jax.tree.map(xp.add, total, term), kept

    total, kept = scan(add, zeros, xp.arange(count + -count % batch, dtype=np.int32).reshape(-1, batch))
    return total, kept if batch == 1 else jax.tree.map(lambda array: xp.concatenate(array)[:count], kept)


def opaque(fn: Callable[..., R], *args: object) -> R:
    """Call ``fn`` with no derivatives and, on a CPU, for one element of a ``vmap`` at a time.

    Every loop and factorization runs under this. Each element's loops then stop at its own convergence, and only its
    own branches run. LAPACK also stays unbatched, which avoids a deadlock in JAX 0.10. Every traced value that ``fn``
    reads must be among ``args``.
    """
    if on_host():
        return fn(*args)
    arrays, static = eqx.partition(args, eqx.is_array)

    def call(arrays: tuple[object, ...]) -> R:
        return fn(*eqx.combine(arrays, static))

    mapped = call if batches_problems() else jax.custom_batching.sequential_vmap(call)
    return mapped(lax.stop_gradient(arrays))


@jax.custom_batching.custom_vmap
def in_any_element(flag: jax.Array) -> jax.Array:
    """Whether ``flag`` holds in any element of a ``vmap``, so that a ``cond`` on it still runs only one branch."""
    return flag


@in_any_element.def_vmap
def _(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_element(flag.any(axis=0)), False

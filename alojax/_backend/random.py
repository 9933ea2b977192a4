"""JAX's random generator, with a NumPy version that draws the same numbers and compiles nothing."""

import math
import numbers
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry2x32_p

from .arrays import Array, to_backend, xp
from .choice import is_traced, on_host

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def as_key(key: object) -> Array:
    """The two words of a key, from a JAX key or an integer."""
    if not isinstance(key, numbers.Integral | np.ndarray | jax.Array):
        raise ValueError(f"key is {key!r}, and must be an integer or a JAX key.")
    given: Any = key
    if np.ndim(given) or not jax.numpy.issubdtype(jax.numpy.result_type(given), np.integer):
        return to_backend(given if np.ndim(given) else jax.random.key_data(given))[-2:]
    if is_traced(given):
        return jax.random.key_data(jax.random.key(given, impl="threefry2x32"))
    return np.array(divmod(int(given) % 2**64, 2**32), np.uint32)


def fold_in(key: Array, number: int | Array) -> Array:
    """A new key derived from ``key`` and ``number``, as by ``jax.random.fold_in``."""
    return xp.concatenate(_threefry(key, xp.asarray(number, np.uint32).reshape(1)))


def random_bits(key: Array, count: int) -> Array:
    high, low = _threefry(key, xp.arange(count, dtype=np.uint32))
    return high ^ low


def permutation(key: Array, count: int) -> Array:
    """``jax.random.permutation(key, count)``: sorts by random bits, repeated until a tie is unlikely."""
    order = xp.arange(count)
    for _ in range(math.ceil(3 * math.log(max(count, 1)) / math.log(2**32 - 1))):
        key, draws = fold_in(key, 0), random_bits(fold_in(key, 1), count)
        order = order[xp.argsort(draws, stable=True)]
    return order


def _threefry(key: Array, counters: Array) -> tuple[Array, Array]:
    """Threefry-2×32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011)."""
    if not on_host():
        return threefry2x32_p.bind(*xp.broadcast_arrays(key[0], key[1], xp.zeros_like(counters), counters))
    words = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = np.zeros_like(counters) + words[0], counters + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + words[group % 3], b + words[(group + 1) % 3] + np.uint32(group)
    return a, b

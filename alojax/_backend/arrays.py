"""The active backend's array namespace, and the operations that NumPy and JAX spell differently.

`total`, `greatest`, `anywhere` and their variants are ``sum``, ``max`` and ``any`` in a form that XLA compiles to one
CPU kernel instead of three. That shortens the compilation of a traced fit.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .accelerator import host_device
from .choice import on_host

Array: TypeAlias = np.ndarray | jax.Array
Index: TypeAlias = Array | slice
Subscript: TypeAlias = Index | int | tuple[Index | int | EllipsisType, ...]
Numeric: TypeAlias = Array | float
Boolean: TypeAlias = Array | np.bool_ | bool
R = TypeVar("R")

_SHORT_SUM, _ALIGNMENT = 2048, 64


class _Namespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(np if on_host() else jnp, name)


xp: Any = _Namespace()
"""``numpy`` on the host, and otherwise ``jax.numpy``."""


def to_numpy(tree: R) -> R:
    """The pytree with its arrays converted to NumPy's. Other leaves, such as random keys, are kept."""
    return jax.tree.map(
        lambda leaf: np.asarray(leaf) if eqx.is_array(leaf) and isinstance(leaf.dtype, np.dtype) else leaf, tree
    )


def to_backend(tree: R) -> R:
    """The pytree with arrays that the active backend can compute with."""
    return to_numpy(tree) if on_host() else tree


def put(array: Array, index: Subscript, values: Numeric) -> Array:
    """A copy with ``values`` at ``index``."""
    if not on_host():
        return jnp.asarray(array).at[index].set(values)
    changed = np.array(array)
    changed[index] = values
    return changed


def overwrite(array: Array, index: Subscript, values: Numeric) -> Array:
    """`put`, but in place on the host. The caller must not read ``array`` again."""
    if not on_host():
        return put(array, index, values)
    array[index] = values
    return array


def gather(array: Array, index: Array) -> Array:
    """``array[index]``, with 0 for an index past the end."""
    if not on_host():
        return jnp.asarray(array).at[index].get(mode="fill", fill_value=0)
    found = array[np.minimum(index, len(array) - 1)]
    found[index >= len(array)] = 0
    return found


def segment_sum(values: Array, labels: Array, count: int) -> Array:
    """The sum of the entries along the first axis for each label below ``count``."""
    if not on_host():
        return jax.ops.segment_sum(values, labels, count)
    width = math.prod(values.shape[1:])
    cells = labels if width == 1 else (labels[:, None] * width + np.arange(width)).ravel()
    return np.bincount(cells, values.ravel(), count * width)[: count * width].reshape(count, *values.shape[1:])


def segment_max(values: Array, labels: Array, count: int) -> Array:
    """The greatest entry of a vector for each label below ``count``, or −∞ if there is none."""
    if not on_host():
        return jax.ops.segment_max(values, labels, count)
    found = np.full(count, -np.inf)
    np.maximum.at(found, labels, values)
    return found


def running_max(values: Array) -> Array:
    return np.maximum.accumulate(values) if on_host() else jax.lax.cummax(jnp.asarray(values))


def largest(scores: Array, least: float, capacity: int) -> Array:
    """The indices of the scores above ``least``. JAX needs a fixed number, and gives the ``capacity`` largest."""
    if on_host():
        return np.flatnonzero(scores > least)
    return jnp.arange(capacity) if capacity == len(scores) else jax.lax.top_k(scores.astype(jnp.float32), capacity)[1]


def descending_order(keys: Array) -> Array:
    """The stable order of nonnegative keys along the last axis, greatest first.

    JAX compares their leading 32 bits, which hold 6 digits. A GPU compiles a sort of integers over 10 times as fast.
    """
    if on_host():
        return np.argsort(-keys, axis=-1, stable=True)
    size = keys.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(keys), f"i{size}") >> 8 * (size - 4)
    return jnp.argsort(-jnp.where(keys > 0, bits, 0).astype(np.int32), axis=-1, stable=True)


def first(count: Array) -> slice:
    """A slice of the first ``count`` entries. In JAX it takes all, so the array must be 0 beyond them."""
    return slice(int(count)) if on_host() else slice(None)


def room_for(shape: tuple[int, ...]) -> Array:
    """An array of which only the `first` entries are read, once they are written. The host does not clear it."""
    return np.empty(shape) if on_host() else jnp.zeros(shape)


def totals(*arrays: Array) -> tuple[Array, ...]:
    """``array.sum(axis=-1)`` of each array, in one kernel."""
    if on_host():
        return tuple(array.sum(axis=-1) for array in arrays)
    return _summed_together(*jnp.broadcast_arrays(*arrays))


def total(array: Array) -> Array:
    """``array.sum(axis=-1)``. A long float32 sum avoids `totals`, whose sequential additions would lose digits."""
    is_long = array.shape[-1] > _SHORT_SUM and array.dtype == np.float32
    return array.sum(axis=-1) if is_long or on_host() else totals(array)[0]


def dot(a: Array, b: Array) -> Array:
    """The inner product over the last axis."""
    return np.vecdot(a, b) if on_host() else total(a * b)


def greatest(array: Array, least: float = 0) -> Array:
    """``array.max(initial=least)``."""
    return array.max(initial=least) if on_host() else _reduced([array], jnp.maximum, range(array.ndim), least)[0]


def greatest_of_each(array: Array, least: float = 0) -> Array:
    """``array.max(axis=-1, initial=least)``."""
    return array.max(axis=-1, initial=least) if on_host() else _reduced([array], jnp.maximum, [-1], least)[0]


def greatests(*arrays: Array) -> tuple[Array, ...]:
    """`greatest_of_each` of several arrays, in one kernel."""
    return tuple(map(greatest_of_each, arrays)) if on_host() else _reduced(arrays, jnp.maximum, [-1])


def anywhere(mask: Array) -> Array:
    """``mask.any()``."""
    return np.asarray(mask.any()) if on_host() else _reduced([mask], jnp.logical_or, range(mask.ndim))[0]


@jax.custom_jvp
def _summed_together(*arrays: Array) -> tuple[Array, ...]:
    return _reduced(arrays, operator.add, [-1])


@_summed_together.defjvp
def _(arrays: Sequence[Array], changes: Sequence[Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    return _summed_together(*arrays), tuple(change.sum(axis=-1) for change in changes)


def _reduced(
    arrays: Sequence[Array], combine: Callable[..., Array], axes: Sequence[int], initial: float = 0
) -> tuple[Array, ...]:
    """Reduce the arrays together. XLA emits one kernel for several operands, but a tree of kernels for one."""
    starts = tuple(np.array(initial, array.dtype) for array in arrays)
    axes = [axis % arrays[0].ndim for axis in axes]
    if len(arrays) > 1:
        return jax.lax.reduce(tuple(arrays), starts, lambda a, b: tuple(map(combine, a, b)), axes)
    # Pass a single operand twice. Each copy's result depends on the other, so XLA cannot remove either.
    return jax.lax.reduce(2 * tuple(arrays), 2 * starts, lambda a, b: tuple(map(combine, a, b[::-1])), axes)[:1]


def stop_gradient(tree: R) -> R:
    if on_host():
        return tree
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array_like(leaf) else leaf, tree)


def ratio(top: Numeric, bottom: Numeric) -> Array:
    """``top / bottom`` where ``bottom`` is positive and else 0, with finite derivatives."""
    return xp.where(bottom > 0, top / xp.where(bottom > 0, bottom, 1), 0)


def square_root(squares: Array) -> Array:
    """``√squares``, with the derivative 0 instead of infinity at 0."""
    return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))


def weighted_totals(weights: Array, *arrays: Array) -> tuple[Array, ...]:
    """``Σ weights·array`` over the last axis, for each array. Entries of weight 0 are skipped, even if not finite."""
    if on_host() and np.isfinite(sum(found := tuple(np.vecdot(weights, array) for array in arrays))).all():
        return found
    return totals(*(xp.where(weights > 0, weights * array, 0) for array in arrays))


def median_where(mask: Array, values: Array, otherwise: Numeric) -> Array:
    """The median of ``values[mask]``, or ``otherwise`` if the mask is empty."""
    ascending, count = xp.sort(xp.where(mask, values, np.inf).ravel()), mask.sum()
    return xp.where(count > 0, (ascending[(count - 1) // 2] + ascending[count // 2]) / 2, otherwise)


def where_true(mask: Array) -> Index:
    """The indices at which ``mask`` holds. In JAX it selects every entry, so the others must have no effect."""
    return np.flatnonzero(mask) if on_host() else slice(None)


def as_jax(leaf: Any) -> Any:
    """A NumPy array or scalar as a JAX array of the caller's precision, with nothing compiled.

    It is on the CPU, but not committed to it, so JAX moves it to any device that computes with it.
    """
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    # JAX takes aligned memory as it is, so the cast is the only copy.
    memory = np.empty((size := leaf.size * dtype.itemsize) + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(leaf.shape)
    with np.errstate(over="ignore"), jax.default_device(host_device()):
        aligned[...] = leaf
        return jax.device_put(aligned)


def expit(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z)) if on_host() else jax.nn.sigmoid(z)

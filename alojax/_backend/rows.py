"""A JAX function of one row, applied to many.

The host runs it on blocks of one fixed length, so it is compiled once whatever the number of rows.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array
from .choice import in_jax, on_host
from .compilation import Layout, split_arrays
from .threads import require_jax_threads

R = TypeVar("R")


_BLOCK = 2048
"""The array entries in a block. At this size, a call's overhead about equals the time to evaluate a loss."""
_FEW = 8
"""The rows in a block if each is a whole vector of coefficients, and the fewest in any block."""
_KERNELS = 128


def over_rows(
    fn: Callable[..., Any], given: object, *arrays: Array, axes: Sequence[int] = (), whole: bool = False
) -> Any:
    """``fn(given, *row)`` for each row of the arrays, whose leading axes broadcast against each other.

    Parameters
    ----------
    fn
        A module-level function, because compiled code is cached by its identity. ``given`` is a pytree, such as a loss.
    axes
        How many of each array's last axes belong to one row. By default, none.
    whole
        Whether a row is a whole vector of coefficients. Rows are then mapped in sequence, so ``fn`` may call LAPACK.
    """
    axes = axes or (0,) * len(arrays)
    leading = [np.shape(array)[: np.ndim(array) - own] for array, own in zip(arrays, axes, strict=True)]
    if on_host():
        return _in_blocks(fn, given, arrays, leading, whole)
    batch, mapped = np.broadcast_shapes(*leading), functools.partial(fn, given)
    for depth in range(1, len(batch) + 1):
        mapped = jax.vmap(mapped, [0 if len(shape) >= depth else None for shape in leading])
    return mapped(
        *(
            jnp.broadcast_to(array, batch[len(batch) - len(shape) :] + np.shape(array)[len(shape) :])
            for array, shape in zip(arrays, leading, strict=True)
        )
    )


def _in_blocks(
    fn: Callable[..., Any], given: object, arrays: Sequence[Array], leading: list[tuple[int, ...]], whole: bool
) -> Any:
    require_jax_threads()
    batch = np.broadcast_shapes(*leading)
    shapes = tuple(np.shape(array)[len(shape) :] for array, shape in zip(arrays, leading, strict=True))
    block = _FEW if whole else max(_BLOCK // max(1, *map(math.prod, shapes)), _FEW)
    count = math.prod(batch)
    blocks = max(-(-count // block), 1)

    padded = []
    for array, shape in zip(arrays, shapes, strict=True):
        rows = np.empty((blocks * block, *shape))
        rows[:count].reshape(batch + shape)[...] = array
        rows[count:] = rows[0] if count else 0  # pad with a row that is in the domain of fn
        padded.append(rows.reshape(blocks, block, *shape))

    parameters, layout = split_arrays(given)
    kernel = _kernel(fn, layout, shapes, tuple(np.shape(each) for each in parameters), whole)
    started = [kernel(parameters, *each) for each in zip(*padded, strict=True)]

    def joined(*parts: Array) -> Array:
        rows = np.asarray(parts[0]) if blocks == 1 else np.concatenate([np.asarray(part) for part in parts])
        return rows[:count].reshape(batch + rows.shape[1:])

    return jax.tree.map(joined, *started)


@functools.lru_cache(maxsize=_KERNELS)
def _kernel(
    fn: Callable[..., R], layout: Layout, shapes: Hashable, parameter_shapes: Hashable, whole: bool
) -> Callable[..., R]:
    def run(parameters: list[Array], *block: Array) -> R:
        with in_jax():
            of_row = functools.partial(fn, layout.filled(parameters))
            return jax.lax.map(lambda row: of_row(*row), block) if whole else jax.vmap(of_row)(*block)

    run.__name__ = fn.__name__
    return jax.jit(run)

"""Arrays with a leading axis over many problems, sent to an accelerator in blocks of one size.

A batch of any of the problems is then gathered there. On the host that would be slow: the columns of y are strided.
"""

from typing import TypeVar

import jax
import numpy as np

from ..._backend.arrays import Array, xp
from ..._backend.compilation import placed, program, shared_out
from ..._backend.memory import padded_batch, room_to_keep
from ..._backend.precision import as_floats
from ..._data.arrays import keeps_dtype_in_jax

R = TypeVar("R")


class DeviceBlocks:
    """Blocks are sent just before they are needed, and are kept while there is `room_to_keep` them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, int, int], tuple[np.ndarray, Array]] = {}
        self._room = room_to_keep()

    def take(self, arrays: R, numbers: np.ndarray, size: int) -> R:
        """``array[numbers]`` for each array of a pytree, padded to ``size`` by repeating the last."""
        count, starts = len(jax.tree.leaves(arrays)[0]), size * np.unique(numbers // size)
        blocks = (jax.tree.map(lambda array, start=start: self._block(array, start, size), arrays) for start in starts)
        found = next(blocks)
        if np.array_equal(numbers, np.arange(starts[0], min(starts[0] + size, count))):
            if (following := starts[0] + size) < count and self._room > 2 * _bytes(found):
                # It travels while these problems are solved.
                jax.tree.map(lambda array: self._block(array, following, size), arrays)
            return found
        numbers = padded_batch(numbers, size)
        found = _gathered(found, found, shared_out(numbers - starts[0]))
        for start, block in zip(starts[1:], blocks, strict=True):
            found = _gathered(found, block, shared_out(numbers - start))
        return found

    def _block(self, array: np.ndarray, start: int, size: int) -> Array:
        if (key := (id(array), start, size)) in self._kept:
            return self._kept[key][1]
        part = array[start : start + size]
        if len(part) < size:
            padded = np.empty_like(part, shape=(size, *part.shape[1:]))  # in the same layout, so the copy is quick
            padded[: len(part)], padded[len(part) :] = part, part[-1]
            part = padded
        block = placed(part if keeps_dtype_in_jax(part) else as_floats(part), split=True)
        if block.nbytes <= self._room:
            self._room -= block.nbytes
            self._kept[key] = array, block  # with the array, so that no other can get its id
        return block


def _bytes(arrays: object) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(arrays))


@program
def _gathered(found: R, block: R, places: Array) -> R:
    """``block[places]`` where a place is within the block, and elsewhere what was ``found`` before."""
    inside, index = (places >= 0) & (places < len(places)), xp.clip(places, 0, len(places) - 1)
    return jax.tree.map(lambda old, new: xp.where(inside, new[index].T, old.T).T, found, block)

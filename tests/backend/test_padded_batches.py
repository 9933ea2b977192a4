"""Batches that are padded to a fixed size for an accelerator, against plain indexing in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from alojax._backend.accelerator import Accelerator
from alojax._backend.arrays import descending_order
from alojax._backend.choice import backend_for, running_on
from alojax._backend.compilation import fetch, fetch_leading, in_pieces, placed, program
from alojax._backend.control import in_chunks
from alojax._tuning.batch import device_blocks

Y = np.random.default_rng(0).normal(size=(5, 21)).T


@pytest.fixture(autouse=True)
def on_an_accelerator():
    with running_on(backend_for(place=lambda: Accelerator(jax.devices()[0]))):
        yield


@pytest.mark.parametrize("room", [0, 400, np.inf])
def test_any_problems_are_gathered_from_blocks(room, monkeypatch):
    monkeypatch.setattr(device_blocks, "room_to_keep", lambda: room)
    blocks, stack = device_blocks.DeviceBlocks(), Y[:, :, None] * [1, 2, 3]
    for numbers in map(np.array, [range(8), range(16, 21), [8, 9, 10], [20], [1, 7, 8, 15, 20], [19, 2, 2, 11]]):
        padded = np.pad(numbers, (0, 8 - len(numbers)), mode="edge")
        y, none, X = fetch(blocks.take((Y, None, stack), numbers, 8))
        assert_array_equal(y, Y[padded])
        assert_array_equal(X, stack[padded])
        assert none is None


@pytest.mark.parametrize("count", [0, 1, 3, 4, 20, 21])
def test_the_leading_entries_are_fetched(count):
    assert_array_equal(fetch_leading(program(in_pieces)(placed(Y)), count), Y[:count])


@program
def doubled(y, needed):
    return in_chunks(lambda some: 2 * y[some], len(y), 4, needed)


@pytest.mark.parametrize("needed", [1, 4, 5, 21])
def test_chunks_of_padding_repeat_the_last_entry(needed):
    assert_array_equal(fetch(doubled(placed(Y), np.array(needed))), 2 * Y[np.minimum(np.arange(21), needed - 1)])


@pytest.mark.parametrize("dtype, decades", [(np.float32, 30), (np.float64, 300)])
def test_keys_of_any_size_are_ordered(dtype, decades):
    keys = np.r_[np.logspace(-decades, decades, 50), 1 + np.arange(9) / 1e5, np.inf, np.inf, 0, -0.0, 0].astype(dtype)
    keys = np.random.default_rng(0).permuted(np.tile(keys, (3, 1)), axis=1)
    assert_array_equal(fetch(program(descending_order)(placed(keys))), np.argsort(-keys, stable=True))

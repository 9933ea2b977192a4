"""Where JAX has only float32, ordinary calls round their results, and traced calls warn of rounded input."""

import jax
import numpy as np
import pytest
from reference import draw, ridge

import alojax as aj

X, y = draw()
X, y = np.round(3 * X), np.round(y)
X[:, 0] = X[:, 0] > 3


def test_the_host_rounds_only_its_results_to_float32():
    expected = np.float32(aj.fit(ridge(), X, y + 1e7).coef)
    with jax.enable_x64(False):
        found = aj.fit(ridge(), X, y + 1e7).coef
    assert found.dtype == np.float32 and np.array_equal(found, expected)


def test_narrowing_to_float32_warns_in_jax():
    with jax.enable_x64(False), pytest.warns(aj.PrecisionWarning, match="X and y will be rounded"):
        assert jax.eval_shape(lambda: aj.fit(ridge(), X, y).coef).dtype == np.float32

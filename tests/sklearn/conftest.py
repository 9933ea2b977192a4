"""The estimators are tested with JAX in float32, as their users have it."""

import jax
import pytest


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield
        assert not jax.config.jax_enable_x64

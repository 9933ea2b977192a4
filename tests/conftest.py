import jax
import pytest

jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled kernel holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()

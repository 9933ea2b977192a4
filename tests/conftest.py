import gc
import os

# Workers already fill the cores, so BLAS's own threads would only wait for them. NumPy reads this as it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

jax.config.update("jax_enable_x64", True)

# Nearly all of the suite's time goes to compiling. The demonstration's test runs with the default settings.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
else:
    QUICK += " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true,xla_cpu_disable_new_fusion_emitters=true"
os.environ.setdefault("XLA_FLAGS", QUICK)


def pytest_collection_finish():
    """The garbage collector would otherwise spend a tenth of the time scanning the imported modules."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def share_compiled_code_between_files(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled kernel holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()

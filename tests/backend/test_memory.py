"""The limits on memory are found, and work beyond them is refused."""

from pathlib import Path

import numpy as np
import pytest

import alojax as aj
from alojax import kernels, losses, penalties
from alojax._backend import memory


@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/memory.limit_in_bytes")]
)
def test_the_limit_of_a_control_group_or_its_parents_is_found(tmp_path, line, file):
    for name, text in {"groups": f"1:cpu:/\n{line}\n", file: "3000\n", "a/b/memory.max": "max\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.cgroup_limit(tmp_path / "groups", tmp_path) == 3000


def test_work_beyond_a_cap_on_memory_is_refused():
    resource, status = pytest.importorskip("resource"), Path("/proc/self/statm")
    if not status.exists():
        pytest.skip("only Linux enforces the cap")
    X, limits = np.ones((8000, 2)), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(status.read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 10**9, limits[1]))
    try:
        with pytest.raises(ValueError, match=r"8000×8000.*5.1 GB of memory, but (1.0|0.9) GB.*random features"):
            aj.tune(aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(1.0)), X, X[:, 0])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

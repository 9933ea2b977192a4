"""Models spread over several devices and over two processes, against one device.

Devices are fixed when JAX starts, so each test runs this file as a program, which prints its results.
"""

import json
import os
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras, lasso, ridge

import alojax as aj
from alojax import losses
from alojax._backend.accelerator import Accelerator

STRENGTHS = np.geomspace(20, 0.5, 7)


def results(names, mesh):
    (X, y), given, logistic = draw(kind="binary"), extras(60) | {"mesh": mesh}, losses.Logistic()
    models = aj.product(ridge(loss=logistic), strength=STRENGTHS)

    def tuned(model):
        best = aj.tune(model, X, y, **given)
        return [best.model.penalty.strength, best.risk.value, best.risk.se, *best.fit.coef]

    calls = {
        "grid": lambda: aj.grid(models, X, y, **given).risks,
        "grid of folds": lambda: aj.grid(models, X, y, estimator=partial(aj.kfold, folds=3), **given).risks,
        "path": lambda: aj.path(lasso(loss=logistic), X, y, strengths=STRENGTHS, **given).risks,
        "tune": lambda: tuned(ridge(loss=logistic)),
        "by gradient": lambda: aj.tune(ridge(loss=logistic), X, y, over="strength", **given).risk.value,
        "tune lasso": lambda: tuned(lasso(loss=logistic)),
        "tune_each": lambda: (
            aj.tune_each(ridge(loss=logistic), X, np.c_[y, X[:, 4:] + y[:, None] > 1.5], **given).risks
        ),
    }
    return {name: np.array(calls[name]()).tolist() for name in names}


def main(devices, names, process, port):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", devices)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    mesh = jax.make_mesh((jax.process_count(), devices), ("hosts", "models"))
    put, shares = Accelerator.put, set()

    def counted(self, array, split=False):
        found = put(self, array, split)
        shares.add(len({str(shard.index) for shard in found.global_shards}))
        return found

    Accelerator.put = counted
    found = results(names, mesh)
    assert shares == {1, mesh.size}
    print(json.dumps(found))


def check(devices, names, port=None):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [
        [sys.executable, __file__, json.dumps([devices, names, rank, port])] for rank in range(2 if port else 1)
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for command in commands]
    try:
        expected = results(names, None)
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0
            for name, values in json.loads(output.splitlines()[-1]).items():
                assert_allclose(values, expected[name], rtol=1e-6, atol=1e-9, err_msg=name)
    finally:
        for process in processes:
            process.kill()


def test_seven_models_on_three_devices():
    check(3, ["grid"])


@pytest.mark.thorough
def test_searches_and_folds_on_three_devices():
    check(3, ["grid of folds", "by gradient", "tune lasso", "tune_each"])


@pytest.mark.thorough
def test_two_processes_of_two_devices():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    check(2, ["grid", "path", "tune", "tune_each"], port)


def test_a_list_of_devices_is_no_mesh():
    with pytest.raises(ValueError, match=r"must be a jax\.sharding\.Mesh"):
        aj.grid([ridge()], *draw(), mesh=jax.devices())


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

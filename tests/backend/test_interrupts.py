"""Ctrl-C ends a driver that has hours to go, and leaves nothing running that would keep the program from ending."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import signal, jax, jax.numpy as jnp, numpy as np, tqdm, alojax as aj
jax.config.update("jax_enable_x64", True)
signal.signal(signal.SIGINT, signal.default_int_handler)
tqdm.tqdm.update = lambda *_: print("under way", flush=True)
X, y = np.split(np.random.default_rng(0).normal(size=(50_000, 101)), [100], axis=1)
model, strengths = aj.Model(aj.losses.Huber(), aj.penalties.Ridge()), np.geomspace(1e3, 1, 20_000)

def procedure(X, y, weights):
    coef = jnp.linalg.solve((X.T * weights) @ X, X.T @ (weights * y))
    return lambda X: X @ coef

{call}
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a child SIGINT")
@pytest.mark.parametrize(
    "call",
    [
        "aj.path(model, X, y, strengths=strengths)",
        "aj.grid(aj.product(model, strength=strengths), X, y)",
        "aj.loo(procedure, X, y, metric=aj.metrics.squared_error)",
    ],
    ids=["path", "grid", "black box"],
)
def test_ctrl_c(call):
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "under way\n"
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()

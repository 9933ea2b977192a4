"""The pure functions and their gradients lower for a GPU and a TPU, with every product at full precision.

A CPU ignores that setting, so only the lowered program can show it.
"""

import re
from functools import partial

import jax
import numpy as np
import pytest
from reference import TALL, WIDE, draw, lasso, ridge

import alojax as aj
from alojax import losses, penalties

LOGISTIC = losses.Logistic()
CALLS = {
    "fit": lambda *given: aj.fit(*given).predict(given[1]).sum(),
    "alo": lambda *given: summary(aj.alo(*given)),
    "alo by groups": lambda *given: summary(aj.alo(*given, groups=np.arange(len(given[1])) // 3)),
    "gcv": lambda *given: summary(aj.gcv(*given)),
    "kfold": lambda *given: summary(aj.kfold(*given, folds=np.arange(len(given[1])) % 3)),
    "holdout": lambda *given: summary(aj.holdout(*given)),
    "loo": lambda *given: summary(aj.loo(*given)),
    "learning_curve": lambda *given: aj.learning_curve(*given, sizes=[5, 10], bags=2).risks.sum(),
}


def summary(risk):
    return risk.value + risk.se + risk.reliable


thorough = partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    "call, model, shape",
    [
        ("alo", ridge, TALL),
        thorough("alo", lambda: ridge(1, LOGISTIC), WIDE),
        thorough("fit", lambda: aj.Model(LOGISTIC, penalties.Ridge(), kernel=aj.kernels.Rbf(1.0)), TALL),
        thorough("fit", lambda: aj.Model(losses.Squared(), penalties.MinL1()), WIDE),
        thorough("alo", lambda: aj.Model(LOGISTIC, penalties.ElasticNet()), WIDE),
        thorough("alo by groups", ridge, TALL),
        thorough("kfold", lambda: lasso(1, LOGISTIC), TALL),
        thorough("holdout", ridge, TALL),
        thorough("loo", lasso, TALL),
        thorough("loo", lambda: ridge(1, LOGISTIC), TALL),
        thorough("alo", lambda: ridge(1, losses.Hinge()), TALL),
        thorough("alo", lambda: aj.Model(losses.Multinomial(2), penalties.FusedLasso()), TALL),
        thorough("alo", lambda: aj.Model(LOGISTIC, penalties.NuclearNorm(1, (4, 2))), TALL),
        thorough("gcv", lambda: aj.Model(LOGISTIC, penalties.MaxNorm()), TALL),
        thorough("learning_curve", ridge, WIDE),
    ],
)
def test_it_lowers_for_accelerators(call, model, shape, monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    with jax.enable_x64(False):
        given = (model(), *(array.astype(np.float32) for array in draw(shape, "binary")))
        both = jax.jit(lambda *given: (CALLS[call](*given), jax.grad(CALLS[call], (0, 1))(*given)))
        program = jax.export.export(both, platforms=["cuda", "tpu"])(*given).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products and [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert "xf64>" not in program

"""A choice by the log loss is flagged where the classes are separated, whichever call made it."""

import numpy as np
import pytest

import alojax as aj
from alojax import losses, penalties

STRENGTHS = np.array([10.0, 0.1, 1e-3])
y = np.arange(45) % 3
X = 4 * y[:, None] + np.random.default_rng(0).uniform(size=(45, 2))
CALLS = {
    "tune": lambda model, X: aj.tune(model, X, y).risk.reliable,
    "path": lambda model, X: aj.path(model, X, y, strengths=STRENGTHS).reliable.all(),
    "grid": lambda model, X: aj.grid(aj.product(model, strength=STRENGTHS), X, y).reliable[-1],
}


@pytest.mark.parametrize(
    ("call", "loss"),
    [("path", "Multinomial"), ("grid", "Multinomial"), pytest.param("tune", "Ordinal", marks=pytest.mark.thorough)],
)
def test_separated_classes_are_flagged(call, loss):
    model = aj.Model(getattr(losses, loss)(3), penalties.Ridge())
    with pytest.warns(aj.ReliabilityWarning, match="hardly any held-out row"):
        assert not CALLS[call](model, X)
    assert CALLS[call](model, X + 3 * np.random.default_rng(1).normal(size=X.shape))

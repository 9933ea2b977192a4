"""Run by test_shards.py, as one process with four devices or as one of two with one each. It asserts as it goes."""

import collections
import json
import os
import re
import sys
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

part, processes, number, port = sys.argv[1], *map(int, sys.argv[2:])
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4 if processes == 1 else 1)
if processes > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, processes, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

import alojax as aj  # noqa: E402
from alojax import losses, penalties  # noqa: E402

warnings.simplefilter("error", UserWarning)
rng = np.random.default_rng(0)
X = rng.normal(size=(203, 7))
given = {"X": X, "y": 1.0 * (X[:, 0] - X[:, 1] > rng.logistic(size=203)), "weights": rng.uniform(0.5, 2, 203)}
own = slice(None) if processes == 1 else [slice(0, 90), slice(90, None)][number]
spread = aj.shard_rows(**{name: array[own] for name, array in given.items()})
real = np.asarray(jax.experimental.multihost_utils.process_allgather(spread["weights"], tiled=True)) > 0
ridge, lasso = (aj.Model(losses.Logistic(), kind(2.0)) for kind in (penalties.Ridge, penalties.Lasso))


def assert_same(found, expected):
    assert_allclose([found.value, found.se], [expected.value, expected.se], rtol=1e-7)
    assert_allclose(found.fit.coef, expected.fit.coef, atol=1e-7)
    assert_allclose(np.asarray(found.predictions)[real], expected.predictions, atol=1e-6)


def alo():
    assert len(spread["X"].sharding.device_set) == jax.device_count() > 1 and real.sum() == 203
    assert_same(risk := aj.alo(ridge, **spread), aj.alo(ridge, **given))
    assert_allclose(np.asarray(risk.fit.predict(spread["X"]))[real], X @ risk.fit.coef + risk.fit.intercept)
    with pytest.raises(ValueError, match=r"X must be .* row 0 is not"):
        aj.fit(ridge, **spread | {"X": spread["X"] / 0})


def paths():
    for model in (ridge, lasso):
        found, expected = (aj.path(model, **data, strengths=[10, 3], tol=None) for data in (spread, given))
        assert_allclose(found.risks, expected.risks, rtol=1e-7)


def tuning():
    os.environ["ALOJAX_STRATEGY"] = "batched"  # since the host's refits stop sooner than a device's
    found, expected = (aj.tune(ridge, **data) for data in (spread, given))
    assert_allclose(found.model.penalty.strength, expected.model.penalty.strength, rtol=1e-4)
    assert_allclose(found.risk.value, expected.risk.value, rtol=1e-6)


def standardized():
    """A row holds nearly all of a column's variance, so the scales of all rows would leak."""
    model, extreme = aj.Model(losses.Logistic(), penalties.Ridge(3.0), standardize=True), given | {"X": X.copy()}
    extreme["X"][7, 0] = 300
    found, expected = aj.tune(model, **aj.shard_rows(**extreme)), aj.tune(model, **extreme)
    assert_allclose([found.risk.value, expected.risk.value], aj.loo(expected.model, **extreme).value, rtol=0.01)


def refits():
    folds = (np.cumsum(real) - 1) % 3
    assert_same(aj.kfold(ridge, **spread, folds=folds), aj.kfold(ridge, **given, folds=folds[real]))
    found, expected = (aj.loo(lasso, **data, tol=0.002, uncertainty=False) for data in (spread, given))
    assert_allclose(found.value, expected.value, rtol=1e-7)


def traffic():
    """Nothing with an entry per row and column crosses devices, and nothing with an entry per row does so in a loop."""
    wide = aj.shard_rows(rng.normal(size=(4124, 260)), rng.integers(2, size=4124))
    slope = jax.value_and_grad(lambda model, data: aj.alo(model, **data).value)
    for model, call in ((ridge, slope), (lasso, lambda model, data: aj.alo(model, **data))):
        text, seen = jax.jit(call).lower(model, wide).compile().as_text(), collections.Counter()
        for line in text.splitlines():
            if found := re.search(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)(-start)?\(", line):
                seen[found[2]] += 1
                for shape in map(json.loads, re.findall(r"\[[\d,]*\]", found[1])):
                    if {4124, 1031} & set(shape):
                        assert np.prod(shape) <= 4 * 4124 and "/while/" not in line, line
        assert seen["all-reduce"]


def inside_a_mesh():
    expected = aj.alo(ridge, **given)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), axis_types=(kind,))):
            data = aj.shard_rows(**{name: array[own] for name, array in given.items()})
            assert data["X"].sharding.spec == jax.P("data")
            assert_same(risk := aj.alo(aj.Model(losses.Logistic(), penalties.Ridge(2.0)), **data), expected)
            assert_allclose(risk.score(aj.metrics.log_loss), expected_value := float(risk.value + 0))
            means = jax.experimental.multihost_utils.process_allgather(risk.fit.predict_mean(data["X"]), tiled=True)
            assert f"{expected_value:.6g}" in repr(risk)
        assert_allclose(means[real], expected.fit.predict_mean(X), atol=1e-7)


def explicit():
    """JAX's default mesh has explicit axes."""
    mesh = jax.make_mesh((4,), ("rows",))
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P(None, "rows")))
    data = {name: jax.device_put(np.asarray(array), rows) for name, array in spread.items() if name != "offset"}
    assert aj.alo(ridge, **data).value == aj.alo(ridge, **spread).value
    with pytest.raises(ValueError, match="Auto axes"):
        jax.jit(lambda data: aj.fit(ridge, **data))(data)
    with pytest.raises(ValueError, match="split by columns"):
        aj.fit(ridge, jax.device_put(X[:, :4], columns), given["y"])


for name in part.split(","):
    globals()[name]()
print("agreed")

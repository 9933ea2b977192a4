"""Calls whose large arrays are on an accelerator, for which any device can stand in, against the host."""

import cProfile
import os
import pickle
import pstats
import subprocess
import sys
import textwrap
import tracemalloc
import types
import warnings
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TALL, WIDE, counted, draw, extras, lasso, ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._backend import compilation
from alojax._backend.control import accumulate, cond
from alojax._backend.memory import batch_size
from alojax._inputs import placement
from alojax._linalg.device_design import DeviceDesign, part_of
from alojax.sklearn import LogisticRegressionALO, RidgeALO

thorough = pytest.mark.thorough
LOGISTIC = losses.Logistic()
STRENGTHS = np.geomspace(30, 0.3, 37)


@pytest.fixture
def under_each_strategy(monkeypatch):
    """Gives a call's result as on an accelerator, and as on a CPU."""

    def run(call, strategy):
        monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
        return call()

    return lambda call: (run(call, "batched"), run(call, "serial"))


@pytest.fixture
def both(under_each_strategy):
    """The same for an ordinary call, which must run some program."""

    def run(call):
        before, found = sum(compilation._small_program.cache_info()[:2]), under_each_strategy(call)
        assert sum(compilation._small_program.cache_info()[:2]) > before
        return found

    return run


def assert_same(found, expected, *fields, rtol=1e-6):
    for field in fields:
        assert_allclose(getattr(found, field), getattr(expected, field), rtol=rtol, atol=1e-7, err_msg=field)


def shaped(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    "call, given, is_worth_it",
    [
        ("tune", {"model": ridge(), "X": shaped(50, 3)}, False),
        ("tune", {"model": ridge(loss=LOGISTIC), "X": shaped(5000, 500)}, False),
        ("tune", {"model": ridge(loss=LOGISTIC), "X": shaped(100_000, 1000)}, True),
        ("tune", {"model": ridge(loss=losses.Multinomial(10)), "X": shaped(1500, 400)}, False),
        ("tune", {"model": ridge(loss=losses.Multinomial(100)), "X": shaped(5000, 500)}, True),
        ("tune", {"model": ridge(loss=LOGISTIC), "X": shaped(10**7, 1000)}, False),  # it would not fit
        ("tune_each", {"model": ridge(), "X": shaped(3600, 2000), "y": shaped(3600, 10)}, False),
        ("tune_each", {"model": ridge(), "X": shaped(3600, 2000), "y": shaped(3600, 20_000)}, True),
        ("tune_each", {"model": lasso(), "X": shaped(1000, 500), "y": shaped(1000, 1000)}, True),
        ("alo", {"model": ridge(loss=LOGISTIC), "X": shaped(5000, 500)}, False),
        ("loo", {"model": ridge(loss=LOGISTIC), "X": shaped(5000, 500)}, True),
        ("grid", {"models": [ridge()] * 256, "X": shaped(5000, 500)}, True),
    ],
)
def test_the_device_is_chosen_by_cost(call, given, is_worth_it, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60e9})
    monkeypatch.setattr(placement, "default_device", lambda: card)
    monkeypatch.delenv("ALOJAX_STRATEGY", raising=False)
    assert (placement.accelerator_for(call, given) is not None) == is_worth_it


def test_an_unknown_strategy_is_refused(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "gpu")
    with pytest.raises(ValueError, match="'batched' or 'serial'"):
        aj.fit(ridge(), *draw())


def test_work_that_the_device_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr("alojax._backend.memory.device_memory", lambda device: 1e9)
    with pytest.raises(ValueError, match=r"but 1\.0 GB is available"):
        aj.fit(ridge(), shaped(10**6, 100), shaped(10**6))


def in_a_process(script):
    script = "import pickle, jax, numpy as np\n" + textwrap.dedent(script)
    environment = {name: value for name, value in os.environ.items() if name != "ALOJAX_STRATEGY"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment | {"JAX_PLATFORMS": "cpu"})


def test_small_work_puts_nothing_on_the_default_device():
    """A second CPU stands for a GPU, of which JAX would reserve three quarters at the first array."""
    in_a_process("""
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_default_device", card := jax.devices()[1])
        import alojax as aj
        from alojax.sklearn import RidgeALO
        X = np.random.default_rng(0).normal(size=(50, 3))
        model = aj.Model(lambda y, z: (y - z) ** 4, aj.penalties.Ridge(2.0))
        kept = [model, RidgeALO().fit(X, X[:, 0] + X[:, 1] ** 2), risk := aj.alo(model, X, X[:, 0] ** 2), risk.se]
        kept += [risk.fit.predict(X), pickle.loads(pickle.dumps(kept[1])), repr(risk)]
        assert jax.live_arrays() and not any(card in array.devices() for array in jax.live_arrays())
        assert (risk.value + jax.device_put(1.0, card)).devices() == {card}
    """)


def test_it_runs_where_jax_has_no_cpu_platform():
    in_a_process("""
        from jax._src import xla_bridge
        xla_bridge.register_backend_factory("card", xla_bridge.make_cpu_client)
        jax.config.update("jax_platforms", "card")
        import alojax as aj
        fit = aj.fit(aj.Model(lambda y, z: (y - z) ** 2), np.arange(4.0)[:, None], [1, 3, 5, 7])
        assert abs(fit.coef[0] - 2) < 1e-6
    """)


def many(rows, columns, count, binary):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns), np.float32)
    Y = X[:, :5] @ rng.standard_normal((5, count), np.float32) + rng.standard_normal((rows, count), np.float32)
    return X, np.float32(Y > 0) if binary else Y


JOBS = {
    "targets": (ridge(), (600, 40, 900), lambda model, X, Y: aj.tune_each(model, X, Y).risks),
    "labels": (ridge(loss=LOGISTIC), (2000, 20, 60), lambda model, X, Y: aj.tune_each(model, X, Y).risks),
    "lassos": (lasso(), (1000, 20, 60), lambda model, X, Y: aj.tune_each(model, X, Y).risks),
    "tune": (ridge(loss=LOGISTIC), (8000, 120, 1), lambda model, X, Y: aj.tune(model, X, Y[:, 0]).risk.value),
    "tune lasso": (lasso(), (4000, 300, 1), lambda model, X, Y: aj.tune(model, X, Y[:, 0]).risk.value),
    "grid": (
        ridge(loss=LOGISTIC),
        (4000, 60, 14),
        lambda model, X, Y: aj.grid(aj.product(model, strength=STRENGTHS[: Y.shape[1]]), X, Y[:, 0]).risks,
    ),
    "loo": (ridge(loss=LOGISTIC), (1000, 50, 1), lambda model, X, Y: aj.loo(model, X, Y[:, 0]).value),
    "standardized": (
        aj.Model(losses.Squared(), penalties.Ridge(), standardize=True),
        (4000, 200, 1),
        lambda model, X, Y: aj.alo(model, X, Y[:, 0]).value,
    ),
    "sizes": (ridge(), (1000, 30, 1), lambda model, X, Y: aj.learning_curve(model, X, Y[:, 0], bags=3).risks),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_few_programs_do_the_arithmetic(name, monkeypatch):
    """Counts what decides the time on a GPU: programs, calls in Python, and NumPy's memory. It exports each."""
    model, shape, call = JOBS[name]
    (X, Y), program, seen = many(*shape, binary=model.loss.categorical), compilation._small_program, {}
    expected = call(model, X, Y)

    def recorded(*key):
        return lambda arrays: seen.setdefault(program(*key), arrays) and program(*key)(arrays)

    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    with monkeypatch.context() as patch:
        patch.setattr(compilation, "_small_program", recorded)
        assert_allclose(call(model, X, Y), expected, rtol=0.01)
    assert 3 < len(seen) <= (24 if "lasso" in name else 16)

    fewer, profile = Y[:, : max(Y.shape[1] - 2, 1)], cProfile.Profile()
    tracemalloc.start()
    with counted() as counts:
        profile.runcall(call, model, X, fewer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts.programs == 0 and pstats.Stats(profile).total_calls < 150_000
    assert peak < 1.25 * (X.nbytes + Y.nbytes) + 4e6

    for jitted, arrays in seen.items():
        with compilation.in_jax():
            text = jax.export.export(jitted, platforms=["cuda", "tpu"])(arrays).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert "callback" not in text and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    "model, given",
    [(ridge(loss=LOGISTIC), {"groups": np.arange(3000) // 10}), (ridge(loss=losses.Multinomial(2)), {})],
    ids=["groups", "classes"],
)
def test_blocks_fetch_only_a_sample_of_the_rows(model, given, monkeypatch):
    (X, Y), some_rows, fetched = many(3000, 8, 1, binary=True), DeviceDesign.some_rows, []
    on_host = aj.alo(model, X, Y[:, 0], **given)
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr(DeviceDesign, "written_out", None)
    monkeypatch.setattr(DeviceDesign, "some_rows", lambda *rows: fetched.append(some_rows(*rows)) or fetched[-1])
    assert_same(aj.alo(model, X, Y[:, 0], **given), on_host, "value", "se", rtol=1e-4)
    assert sum(part.rows for part in fetched) < len(X) / 2


def test_subsets_leave_x_on_the_device(monkeypatch):
    """The host takes up the sizes that the batch cannot solve, from their rows alone."""
    X, Y = many(3000, 8, 1, binary=False)
    X[:, 1] = X[:, 0]  # so that the lasso has ties
    call = partial(aj.learning_curve, lasso(), X, Y[:, 0], sizes=[20, 50], bags=2)
    expected, fetched = call().risks, []
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr(
        "alojax._subsample.models.part_of", lambda *X, axis: fetched.append(part_of(*X, axis)) or fetched[-1]
    )
    assert_allclose(call().risks, expected, rtol=1e-6)
    assert 0 < max(map(len, fetched)) < len(X) / 2


def test_an_outlier_of_a_standardized_model_is_found_on_the_device(both):
    X, y = draw()
    X[3, 2], model = 40, aj.Model(losses.Squared(), penalties.Ridge(30.0), standardize=True)
    found, expected = both(lambda: aj.loo(model, X, y, tol=0.01))
    assert found.refitted[3]
    assert_same(found, expected, "value", "refitted")


def test_a_result_that_is_kept_on_the_device_is_the_hosts(both):
    X, Y = many(120, 6, 5, binary=False)
    found, expected = both(lambda: aj.tune_each(ridge(), X, Y, weights=1 + np.arange(120) % 3, frequency=True))
    for each in (found[3], pickle.loads(pickle.dumps(found))[3]):
        alone = aj.alo(each.model, X, Y[:, 3], weights=1 + np.arange(120) % 3, frequency=True)
        assert_same(each.risk, alone, "value", "predictions", "pointwise", "influence", "leverage", "df")
    assert_same(found, expected, "risks", "coefs")


def test_bad_values_are_found_on_the_device(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    X, y = draw()
    X[4, 2] = np.nan
    for given in (X, jnp.asarray(X)):
        with pytest.raises(ValueError, match="nan at row 4, column 2"):
            aj.fit(ridge(), given, y)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, np.float32, ">f4", np.longdouble])
def test_x_crosses_in_its_own_dtype(both, dtype):
    X, y = draw()
    X = (X > 1).astype(dtype)
    assert_same(*both(lambda: aj.fit(ridge(), X, y)), "coef", "intercept", rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.int64, ">f4"])
def test_targets_that_the_device_cannot_hold_are_converted(dtype, monkeypatch):
    X, Y = many(200, 8, 3, binary=False)
    Y = (1e10 * Y).astype(dtype)
    expected = aj.tune_each(ridge(), X, Y).risks
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr("alojax._backend.choice.has_float64", lambda device: False)
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore", category=aj.PrecisionWarning):
        assert_allclose(aj.tune_each(ridge(), X, Y).risks, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        aj.Model(lambda y, z: jnp.logaddexp(0, z) - y * z, penalties.ElasticNet(6.0)),
        aj.Model(LOGISTIC, penalties.Ridge(), standardize=True),
        aj.Model(LOGISTIC, penalties.Ridge(), intercept=False),
        aj.Model(LOGISTIC, penalties.Ridge(), kernel=aj.kernels.Rbf(3.0)),
    ],
    ids=["own loss", "standardized", "no intercept", "kernel"],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_alo_and_the_answers(both, model):
    X, y = draw(kind="binary")
    found, expected = both(lambda: (aj.alo(model, X, y, **extras(60)), aj.attribution(model, X, y, X[:3], tol=0)))
    assert_same(found[0], expected[0], "value", "se", "predictions", "reliable")
    assert_allclose(found[0].fit.predict(X, offset=0), expected[0].fit.predict(X, offset=0), atol=1e-7)
    assert_allclose(found[1], expected[1], atol=1e-6)


@pytest.mark.parametrize(
    "model, given",
    [
        (lasso(loss=LOGISTIC), {"groups": np.minimum(np.arange(60) // 2, 20)}),
        pytest.param(ridge(loss=LOGISTIC), {"neighbors": 2}, marks=thorough),
        pytest.param(ridge(loss=losses.Multinomial(2)), {"groups": np.arange(60) // 3}, marks=thorough),
    ],
    ids=["groups of two sizes", "neighbors", "groups and outputs"],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_blocks_are_computed_where_x_is(both, model, given):
    assert_same(*both(lambda: aj.alo(model, *draw(kind="binary"), **given)), "value", "se", "predictions", "leverage")


def test_an_estimator(both):
    assert_same(*both(lambda: LogisticRegressionALO().fit(*draw(kind="binary"))), "C_", "coef_", rtol=1e-5)


def test_an_estimator_makes_no_copy_of_x(monkeypatch):
    X, Y = many(4000, 300, 1, binary=False)
    expected = RidgeALO().fit(np.float64(X), Y[:, 0]).predict(np.float64(X))
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr("alojax.sklearn._base.CHUNK_NUMBERS", 2**16)
    monkeypatch.setattr("alojax.sklearn._base.accelerator_holding", lambda X: isinstance(X, jax.Array) or None)
    for given in (X, jnp.asarray(X)):
        assert_allclose(RidgeALO().fit(given, Y[:, 0]).predict(given), expected, atol=1e-4)
    tracemalloc.start()
    RidgeALO().fit(X, Y[:, 0]).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * X.nbytes  # which a copy in float64 alone would take


def test_chunks_are_sized_from_memory(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    for gigabytes, elements in ((64, 20), (16, 5), (1, 1)):
        monkeypatch.setattr("alojax._backend.memory.available_memory", lambda size=gigabytes: size * 1e9)
        assert batch_size(100, 10**8) == elements


def test_a_batch_skips_a_branch_that_no_element_takes(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    taken = []

    def costly(x):
        jax.debug.callback(lambda: taken.append(None))
        return -x

    mapped = jax.jit(jax.vmap(lambda x: cond(x < 0, lambda: costly(x), lambda: 2 * x)))
    assert mapped(jnp.array([1.0, 2.0])).tolist() == [2, 4] and not taken
    assert mapped(jnp.array([1.0, -3.0])).tolist() == [2, 3] and taken


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_a_last_chunk_counts_no_element_twice(batch):
    total, kept = accumulate(lambda index: (index * jnp.ones((2, 3)), index**2), jnp.zeros((2, 3)), 7, batch)
    assert (total == 21).all() and kept.tolist() == [index**2 for index in range(7)]


@pytest.mark.parametrize(
    "model, shape, kind",
    [
        pytest.param(lasso(loss=LOGISTIC), TALL, "binary", marks=thorough),
        (ridge(loss=LOGISTIC), TALL, "binary"),
        pytest.param(ridge(loss=losses.Poisson()), WIDE, "count", marks=thorough),
        pytest.param(aj.Model(losses.Squared(), penalties.ElasticNet(1, 0.1)), WIDE, "real", marks=thorough),
    ],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_path(both, model, shape, kind):
    found, expected = both(lambda: aj.path(model, *draw(shape, kind), strengths=STRENGTHS, **extras(shape[0])))
    assert_same(found, expected, "risks", "coefs", "intercepts", "df", "se")
    assert_array_equal(found.reliable, expected.reliable)


@pytest.mark.parametrize("model", [lasso(loss=LOGISTIC), pytest.param(ridge(loss=LOGISTIC), marks=thorough)])
def test_tune(both, model):
    found, expected = both(lambda: aj.tune(model, *draw(kind="binary"), **extras(60)))
    assert_same(found.risk, expected.risk, "value", "se", "refitted")
    assert_same(found.fit, expected.fit, "coef")


@thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "model, given",
    [
        (ridge(loss=LOGISTIC), {"groups": np.arange(60) // 3}),
        (ridge(loss=LOGISTIC), {"estimator": partial(aj.kfold, folds=4)}),
        (ridge(loss=losses.Multinomial(2)), {}),
        (ridge(loss=losses.Hinge()), {}),
        (aj.Model(LOGISTIC, penalties.GroupLasso(1.0, np.arange(8) // 2)), {}),
    ],
    ids=["groups", "folds", "outputs", "kinked", "structured"],
)
def test_any_path(both, model, given):
    path = partial(aj.path, strengths=STRENGTHS[5::4], tol=None, uncertainty=False)
    assert_same(*both(lambda: path(model, *draw(kind="binary"), **given)), "risks", "coefs", "df", rtol=1e-5)


@thorough
def test_a_path_falls_back_where_cholesky_cannot_serve(both):
    X, y = draw(kind="binary")
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    strengths = [10, 1, 1e-9, 1e-10, 1e-11, 0]
    found, expected = both(lambda: aj.path(ridge(loss=LOGISTIC), X, y, strengths=strengths, **extras(60)))
    assert_same(found, expected, "risks", "df", rtol=1e-5)
    assert_allclose(found.risks[0], aj.loo(ridge(10.0, LOGISTIC), X, y, **extras(60)).value, rtol=0.01)
    assert (found.status == aj.Status.OK).all()


@thorough
def test_a_wide_lasso_changes_its_padded_size(both):
    X, y = draw((220, 500))
    strengths = np.geomspace(200, 3, 12)
    assert_same(*both(lambda: aj.path(lasso(), X, y, strengths=strengths, tol=None)), "risks", "coefs")


@thorough
def test_a_grid_takes_up_a_failed_element_alone(both):
    X = draw()[0]
    y, models = X[:, 0] > 1, [ridge(strength, LOGISTIC) for strength in (5.0, 0.0, 9.0, 7.0)]
    with pytest.warns(aj.ConvergenceWarning, match="1 of 4 models failed"):
        found, expected = both(lambda: aj.grid(models, X, y, metric=metrics.brier))
    assert_same(found, expected, "risks", "df", "status", "reliable")


@pytest.mark.parametrize(
    "model, axes",
    [
        pytest.param(ridge(loss=LOGISTIC), {}, marks=thorough),
        pytest.param(aj.Model(LOGISTIC, penalties.ElasticNet()), {"l1_ratio": [0, 0.5, 1]}, marks=thorough),
        pytest.param(
            aj.Model(LOGISTIC, penalties.Ridge(), kernel=aj.kernels.Rbf(1.0)), {"length": [2, 4]}, marks=thorough
        ),
    ],
)
def test_grid_in_several_chunks(both, monkeypatch, model, axes):
    monkeypatch.setattr("alojax._backend.memory._DEVICE_NUMBERS", 2**14)
    models = aj.product(model, strength=STRENGTHS[::6], **axes)
    assert_same(*both(lambda: aj.grid(models, *draw(kind="binary"), **extras(60))), "risks", "df", "reliable")


@thorough
@pytest.mark.parametrize(
    "estimator, model, fields",
    [
        (partial(aj.kfold, folds=5), lasso(2.0, LOGISTIC), ["se"]),
        (partial(aj.loo, uncertainty=False), lasso(2.0, LOGISTIC), []),
        (partial(aj.loo, uncertainty=False), lasso(2.0), []),
        (partial(aj.kfold, uncertainty=False), ridge(2.0, LOGISTIC), []),
    ],
)
def test_refits(both, monkeypatch, estimator, model, fields):
    monkeypatch.setattr("alojax._backend.memory._DEVICE_NUMBERS", 2**14)
    assert_same(*both(lambda: estimator(model, *draw(kind="binary"))), "value", "predictions", *fields)


@thorough
def test_subsets(both):
    (X, y), sizes = draw(), [6, 12, 20, 30, 40]
    curves, bags = (
        both(lambda: aj.learning_curve(lasso(), X, y, sizes=sizes)),
        both(lambda: aj.monotonize(lasso(), X, y, sizes=sizes, bags=2)),
    )
    assert_same(*curves, "risks", "se")
    assert_same(*bags, "coef", "size")


@thorough
@pytest.mark.parametrize("select", ["loo", "holdout"])
def test_a_bag(both, select):
    found, expected = both(lambda: aj.monotonize(ridge(), *draw(), sizes=[12, 20, 40], bags=5, select=select).curve)
    assert_same(found, expected, "risks")


@thorough
def test_a_black_box(under_each_strategy):
    def procedure(X, y, weights):
        coef = jnp.linalg.solve((X.T * weights) @ X + jnp.eye(8), X.T @ (weights * y))
        return lambda X: X @ coef

    given = {"metric": metrics.squared_error}
    assert_same(*under_each_strategy(lambda: aj.kfold(procedure, *draw(), folds=7, **given)), "predictions")
    assert_same(
        *under_each_strategy(lambda: aj.learning_curve(procedure, *draw(), sizes=[10, 20, 30], bags=3, **given)),
        "risks",
    )


@thorough
def test_derivatives_of_elements_that_take_different_branches(under_each_strategy):
    X, y = draw()
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]

    def slopes():
        return jax.vmap(jax.grad(lambda power: aj.alo(ridge(10**power), X, y).value))(jnp.array([1.0, -10.0]))

    assert_allclose(*under_each_strategy(slopes), rtol=1e-3)


def by_path(model, X, y, strengths):
    return aj.path(model, X, y, strengths=strengths)


def by_grid(model, X, y, strengths):
    return aj.grid(aj.product(model, strength=strengths), X, y)


@pytest.mark.parametrize(
    "model, call, has_float64",
    [
        pytest.param(lasso, by_path, True, marks=thorough),
        (lasso, by_path, False),
        *((ridge, call, has_float64) for call in (by_path, by_grid) for has_float64 in (True, False)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_float32_is_accurate_or_flagged(model, call, has_float64, monkeypatch):
    """Polynomial columns, with JAX's default settings. A device that has no float64 must not be given any."""
    x, program, dtypes = np.linspace(-9, -3, 60), compilation._small_program, set()
    X, y = np.float32(x[:, None] ** np.arange(1, 9)), np.float32(np.sin(2 * x) + 0.01 * draw()[1])
    model, strengths = model(), np.geomspace(1e7, 1e-3, 21)
    expected = np.asarray(call(model, X, y, strengths).risks)

    def recorded(*key):
        dtypes.add("f64" if jax.enable_x64.value else "f32")
        return program(*key)

    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    monkeypatch.setattr("alojax._backend.choice.has_float64", lambda device: has_float64)
    monkeypatch.setattr(compilation, "_small_program", recorded)
    with jax.enable_x64(False):
        risks, reliable = jax.device_get(attrgetter("risks", "reliable")(call(model, X, y, strengths)))
    assert dtypes == {"f64" if has_float64 else "f32"} and reliable.any() and (reliable.all() or not has_float64)
    assert_allclose(risks[reliable], expected[reliable], rtol=1e-3)


@pytest.fixture
def without_float64(monkeypatch):
    """Gives a call's result as on a TPU."""

    def run(call):
        with monkeypatch.context() as patch:
            patch.setenv("ALOJAX_STRATEGY", "batched")
            patch.setattr("alojax._backend.choice.has_float64", lambda device: False)
            return call()

    return run


def test_a_search_in_float32_warns_of_fits_that_it_cannot_reach(without_float64):
    """The signal is in the difference of nearly equal columns. One-hot columns, which are dependent, hide nothing."""
    Z = np.random.default_rng(0).standard_normal((60, 8), np.float32)
    X, y = Z[:, :1] + 1e-5 * Z, Z[:, 0] + Z[:, 1]
    with pytest.warns(aj.ReliabilityWarning, match="so nearly dependent"):
        found = without_float64(lambda: aj.tune(ridge(), X, y))
    with pytest.warns(aj.ReliabilityWarning, match="so nearly dependent"):
        without_float64(lambda: aj.tune_each(ridge(), X, np.c_[y, -y]))
    assert found.risk.value > 10 * aj.alo(ridge(1e-12), X, y).value
    X = np.float32(np.c_[np.eye(4)[np.arange(60) % 4], Z[:, 1:5] + 50])
    assert_allclose(without_float64(lambda: aj.tune(ridge(), X, y)).risk.value, aj.tune(ridge(), X, y).risk.value, 1e-3)


@thorough
def test_refits_in_float32_do_not_trust_an_inverse_that_rounding_has_spoilt(without_float64):
    x = np.linspace(-9, -3, 60)
    X, y = np.float32(x[:, None] ** np.arange(1, 9)), np.sin(2 * x) > 0
    for model in (ridge(strength, LOGISTIC) for strength in np.geomspace(250, 500, 6)):
        assert_allclose(without_float64(partial(aj.loo, model, X, y)).value, aj.loo(model, X, y).value, rtol=2e-3)


@thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "model",
    [
        aj.Model(LOGISTIC, penalties.NuclearNorm(1.0, (4, 2))),
        ridge(loss=losses.Hinge()),
        ridge(loss=losses.Multinomial(2)),
    ],
    ids=repr,
)
def test_models_without_a_fast_path(both, model):
    (X, y), models = draw(kind="binary"), aj.product(model, strength=[1, 3, 10])
    found, expected = both(lambda: (aj.grid(models, X, y), aj.kfold(model, X, y, folds=4, uncertainty=False)))
    assert_same(found[0], expected[0], "risks", "df", rtol=1e-5)
    assert_same(found[1], expected[1], "predictions", rtol=1e-5)

"""The JAX backend with the strategy of a GPU or TPU, forced on whatever runs the tests, against the host."""

from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TALL, WIDE, draw, extras, lasso, ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._backend.choice import backend_for, batches_problems, is_transforming
from alojax._backend.control import accumulate, cond
from alojax._backend.memory import batch_size
from alojax._risk import refitter
from alojax._subsample import bag
from alojax._tuning import evaluators, sweeps
from alojax._tuning.risk_curve import RiskCurve

thorough = pytest.mark.thorough
LOGISTIC = losses.Logistic()
STRENGTHS = np.geomspace(30, 0.3, 37)
FALLBACKS = [(sweeps, "_solve"), (evaluators, "summary_of"), (refitter, "_alone")]
"""Outside a trace, these are called only for one problem at a time."""


def only_when_traced(fn):
    return lambda *args: fn(*args) if is_transforming() else pytest.fail("An element fell back.")


@pytest.fixture
def both(monkeypatch):
    """Gives a call's result under each strategy. Unless ``alone``, the batched one may not fall back."""

    def run(call, alone=False):
        monkeypatch.setenv("ALOJAX_STRATEGY", "serial")
        serial = call()
        monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
        for module, name in () if alone else FALLBACKS:
            monkeypatch.setattr(module, name, only_when_traced(getattr(module, name)))
        return call(), serial

    return run


def assert_same(found, expected, *fields, rtol=1e-6):
    for field in fields:
        assert_allclose(getattr(found, field), getattr(expected, field), rtol=rtol, atol=1e-7, err_msg=field)


def test_the_strategy_follows_the_platform_unless_forced(monkeypatch):
    monkeypatch.delenv("ALOJAX_STRATEGY", raising=False)
    with jax.default_device(jax.devices("cpu")[0]):
        assert backend_for().host and not batches_problems()
        monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
        assert not backend_for().host and batches_problems()
    monkeypatch.setenv("ALOJAX_STRATEGY", "gpu")
    with pytest.raises(ValueError, match="'batched' or 'serial'"):
        aj.fit(ridge(), *draw())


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
        pytest.param(ridge(loss=LOGISTIC), TALL, "binary", marks=thorough),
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
def test_any_path_takes_its_strengths_side_by_side(both, monkeypatch, model, given):
    visits, visit = [], RiskCurve.visit
    monkeypatch.setattr(RiskCurve, "visit", lambda *arguments: visits.append(found := visit(*arguments)) or found)
    path = partial(aj.path, strengths=STRENGTHS[5::4], tol=None, uncertainty=False)
    assert_same(*both(lambda: path(model, *draw(kind="binary"), **given)), "risks", "coefs", "df", rtol=1e-5)
    assert max(map(len, visits)) == len(STRENGTHS[5::4])


@thorough
def test_a_path_falls_back_where_cholesky_cannot_serve(both):
    X, y = draw(kind="binary")
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    strengths = [10, 1, 1e-9, 1e-10, 1e-11, 0]
    found, expected = both(lambda: aj.path(ridge(loss=LOGISTIC), X, y, strengths=strengths, **extras(60)), alone=True)
    assert_same(found, expected, "risks", "df", rtol=1e-5)
    assert np.isfinite(found.risks).all()


@thorough
def test_a_wide_lasso_changes_its_padded_size(both):
    X, y = draw((220, 500))
    strengths = np.geomspace(200, 3, 12)
    assert_same(*both(lambda: aj.path(lasso(), X, y, strengths=strengths, tol=None)), "risks", "coefs")


@thorough
def test_a_grid_takes_up_a_failed_element_alone(both):
    X = draw()[0]
    y, models = X[:, 0] > 1, [ridge(strength, LOGISTIC) for strength in (5.0, 0.0, 9.0)]
    with pytest.warns(aj.ConvergenceWarning, match="1 of 3 models failed"):
        found, expected = both(lambda: aj.grid(models, X, y, metric=metrics.brier), alone=True)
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
    monkeypatch.setattr("alojax._backend.memory._DEVICE_BATCH", 4)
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
    monkeypatch.setattr("alojax._backend.memory._DEVICE_BATCH", 3)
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
def test_the_members_of_a_bag_go_side_by_side(both, monkeypatch, select):
    batches, added = [], bag._added
    monkeypatch.setattr(bag, "_added", lambda *arguments: batches.append(len(arguments[1])) or added(*arguments))
    monkeypatch.setattr("alojax._backend.memory._DEVICE_BATCH", 12)
    found, expected = both(lambda: aj.monotonize(ridge(), *draw(), sizes=[12, 20, 40], bags=5, select=select).curve)
    assert_same(found, expected, "risks")
    assert batches[:5] == [1] * 5 and len(batches[5:]) < 5 <= sum(batches[5:])


@thorough
def test_a_black_box(both):
    def procedure(X, y, weights):
        coef = jnp.linalg.solve((X.T * weights) @ X + jnp.eye(8), X.T @ (weights * y))
        return lambda X: X @ coef

    given = {"metric": metrics.squared_error}
    assert_same(*both(lambda: aj.kfold(procedure, *draw(), folds=7, **given)), "predictions")
    assert_same(*both(lambda: aj.learning_curve(procedure, *draw(), sizes=[10, 20, 30], bags=3, **given)), "risks")


@thorough
def test_derivatives_of_elements_that_take_different_branches(both):
    X, y = draw()
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]

    def slopes():
        return jax.vmap(jax.grad(lambda power: aj.alo(ridge(10**power), X, y).value))(jnp.array([1.0, -10.0]))

    assert_allclose(*both(slopes), rtol=1e-3)


@thorough
@pytest.mark.parametrize("strategy", ["serial", "batched"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_float32_is_accurate_or_flagged(strategy, monkeypatch):
    x = np.linspace(-9, -3, 60)
    X, y = x[:, None] ** np.arange(1, 9), np.sin(2 * x) + 0.01 * draw()[1]
    strengths = np.geomspace(1e7, 1e-3, 21)
    expected = np.asarray(aj.path(lasso(), X, y, strengths=strengths).risks)
    monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    with jax.enable_x64(False):
        risks, reliable = jax.device_get(attrgetter("risks", "reliable")(aj.path(lasso(), X, y, strengths=strengths)))
    assert reliable.any() and reliable.all() == (strategy == "serial")  # the host works in float64
    assert_allclose(risks[reliable], expected[reliable], rtol=1e-3)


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

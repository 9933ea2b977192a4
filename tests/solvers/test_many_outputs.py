"""Many outputs at the sizes that choose their own route: what works, and what is refused at once."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._inputs import sizes
from alojax._risk import scoring
from alojax._solvers import optimum
from alojax.sklearn import LogisticRegressionALO


def classes(rows, columns, count):
    rng, y = np.random.default_rng(0), np.arange(rows) % count
    return rng.normal(size=(count, columns))[y] + rng.normal(size=(rows, columns)), y


def softmax(count, penalty=None):
    return aj.Model(losses.Multinomial(count), penalty or penalties.Ridge())


@pytest.mark.parametrize("columns", [0, 2])
def test_few_columns_and_many_classes_take_no_matrix_for_each_row(columns):
    X, y = classes(1500, columns, 100)
    tracemalloc.start()
    found = aj.alo(softmax(100), X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.reliable and peak < 30 * 8 * 1500 * 100
    if columns:
        peer = LogisticRegression(tol=1e-10, solver="newton-cg").fit(X, y)
        assert_allclose(found.fit.coef, peer.coef_.T, atol=1e-5)
    else:
        assert_allclose(found.value, np.log(1499 / 14), rtol=0.01)


def test_the_rows_curvatures_count_in_a_refusal(monkeypatch):
    monkeypatch.setattr(sizes, "available_memory", lambda _: 1e9)
    with pytest.raises(ValueError, match=r"GB of memory.*alo, loo, kfold and tune need no"):
        aj.gcv(softmax(300), *classes(3000, 2, 300))


def test_a_search_that_needs_too_large_a_hessian_is_refused():
    with pytest.raises(ValueError, match="Hessian that it takes is too large"):
        aj.tune(softmax(100, penalties.Ridge(1.0, np.ones(384))), *classes(1200, 384, 100), over="factors")


@pytest.mark.thorough
def test_few_hyperparameters_are_searched_without_a_hessian(monkeypatch):
    (X, y), useful = classes(120, 12, 4), np.arange(12) < 2
    X[:, 2:] = np.random.default_rng(1).normal(size=(120, 10))
    model = softmax(4, penalties.Ridge(1.0, 1.0 * useful) + penalties.Ridge(1.0, 1.0 * ~useful))
    by_gradient = aj.tune(model, X, y, over="parts")
    for name in ("_FEW_COORDINATES", "_FEW_TRACED", "_PRODUCTS_PER_HESSIAN"):
        monkeypatch.setattr(sizes, name, 0)
    monkeypatch.delattr(optimum, "solve_smooth")
    assert_allclose(aj.tune(model, X, y, over="parts").risk.value, by_gradient.risk.value, rtol=0.02)


def test_the_error_rate_needs_secants_of_few_classes():
    X, y = classes(300, 8, 60)
    z = np.asarray(aj.kfold(softmax(60), X, y, folds=5).predictions, float)
    scorer = scoring.Scorer(metrics.error_rate, losses.Multinomial(60), 1.0 * y, np.ones(300), False, None)
    steps = np.diag(z.std(axis=0) * 300**-0.2)
    expected = np.stack([(1.0 * ((z + s).argmax(1) != y) - ((z - s).argmax(1) != y)) / (2 * s.sum()) for s in steps])
    assert expected.any()
    assert_allclose(scorer.sensitivity(z, z).slopes, expected.T, rtol=1e-4)


def test_a_large_sparse_x_gives_the_risk_of_a_dense_one():
    X, y = classes(2100, 600, 6)
    X *= np.random.default_rng(1).random(X.shape) < 0.01
    found, dense = (aj.alo(softmax(6, penalties.Ridge(5.0)), each, y) for each in (scipy.sparse.csr_array(X), X))
    assert_allclose(found.value, dense.value, rtol=0.04)


@pytest.mark.thorough
def test_a_traced_alo_takes_a_metric():
    (X, y), model = classes(350, 8, 70), softmax(70)
    found = jax.jit(lambda X: aj.alo(model, X, y, metric=metrics.brier))(X)
    assert_allclose(found.value, aj.loo(model, X, y, metric=metrics.brier).value, rtol=0.04)


@pytest.mark.thorough
def test_the_error_rate_of_few_rows_in_each_class():
    arguments, given = (softmax(70), *classes(350, 8, 70)), {"metric": metrics.error_rate, "uncertainty": False}
    assert_allclose(aj.alo(*arguments, **given).value, aj.loo(*arguments, **given).value, rtol=0.03)


def test_a_classifier_names_a_class_of_one_row_by_its_label():
    X, y = classes(120, 150, 3)
    with pytest.raises(ValueError, match=r"row 0.*class 'rare'"):
        LogisticRegressionALO().fit(X, np.r_[["rare"], np.array(["a", "b", "z"])[y[1:]]])


def test_a_group_that_is_named_like_a_class_keeps_its_name():
    (X, y), groups = classes(60, 4, 3), np.repeat(["class 12", "class 13", "class 14"], 20)
    with pytest.raises(ValueError, match=r"group 'class 12'.*class 'rare'"):
        LogisticRegressionALO().fit(X, np.r_[["rare"] * 2, np.array(["a", "b", "z"])[y[2:]]], groups=groups)


OWN_SOFTMAX = {
    "classes": lambda y, z: jax.nn.logsumexp(z) - z[y.astype(int)],
    "columns": lambda y, z: -y @ jax.nn.log_softmax(z),
}


@pytest.mark.parametrize(("labels", "penalty"), [("classes", penalties.Ridge(2.0)), ("columns", penalties.Lasso(2.0))])
def test_an_own_softmax_equals_multinomial(labels, penalty):
    X, y = classes(60, 4, 3)
    model = aj.Model(losses.Custom(OWN_SOFTMAX[labels], outputs=3), penalty)
    found, expected = aj.alo(model, X, y if labels == "classes" else np.eye(3)[y]), aj.alo(softmax(3, penalty), X, y)
    assert_allclose(found.predictions, expected.predictions, atol=1e-4)


@pytest.mark.thorough
def test_an_own_softmax_is_recognized_under_jit():
    X, y = classes(60, 4, 3)
    with jax.enable_x64(False):
        model = aj.Model(losses.Custom(OWN_SOFTMAX["columns"], outputs=3), penalties.Ridge())
        assert_allclose(jax.jit(aj.fit)(model, X, np.eye(3)[y]).coef, aj.fit(softmax(3), X, y).coef, atol=1e-3)


def test_a_slight_pull_on_the_outputs_level_is_not_ignored():
    def loss(y, z):
        return OWN_SOFTMAX["classes"](y, z) + 1e-6 * jnp.square(z.mean() - 5)

    X, y = classes(60, 4, 3)
    found = aj.fit(aj.Model(losses.Custom(loss, outputs=3), penalties.Ridge()), X, y)
    assert_allclose(found.predict(X).mean(), 5, rtol=1e-3)

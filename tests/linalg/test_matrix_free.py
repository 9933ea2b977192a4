"""Sparse input gives the answers of its dense copy, and randomized leverages those of exact ones."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model

import alojax as aj
from alojax import kernels, losses, metrics, penalties
from alojax._inputs import sizes
from alojax._linalg.implicit_design import ImplicitDesign

ROWS = 120


@pytest.fixture(autouse=True)
def keep_small_matrices_sparse(monkeypatch):
    monkeypatch.setattr(sizes, "_SMALL", 0)
    monkeypatch.setattr(sizes, "_DENSITY", np.inf)


@pytest.fixture
def products(monkeypatch):
    """Grows whenever X is multiplied by where it lies."""
    calls, times = [], ImplicitDesign.times
    monkeypatch.setattr(ImplicitDesign, "times", lambda *args: calls.append(None) or times(*args))
    return calls


def draw(rows=ROWS, columns=30, density=0.2, binary=False, seed=0):
    rng = np.random.default_rng(seed)
    X = sparse.random_array((rows, columns), density=density, rng=rng, data_sampler=lambda size: rng.normal(1, 1, size))
    z = X.tocsr()[:, : columns // 5] @ rng.normal(size=columns // 5)
    return X.tocsr(), 1.0 * (rng.logistic(size=rows) < z - z.mean()) if binary else z + rng.normal(size=rows)


def extras():
    rng = np.random.default_rng(1)
    return {"weights": 1.0 * rng.integers(0, 4, ROWS), "offset": rng.normal(size=ROWS) / 5}


def assert_same(found, expected, rtol=1e-6):
    assert_allclose(found.fit.coef, expected.fit.coef, rtol=rtol, atol=1e-9)
    assert_allclose(found.fit.intercept, expected.fit.intercept, rtol=rtol)
    assert_allclose(found.predictions, expected.predictions, rtol=rtol, atol=1e-8)
    assert_allclose(found.value, expected.value, rtol=rtol)
    assert found.reliable == expected.reliable and found.monte_carlo_error is None


def cauchy(y, z):
    return jax.numpy.log1p((y - z) ** 2 / 4)


NET = aj.Model(losses.Logistic(), penalties.ElasticNet(1.0))
RIDGE, LASSO = (aj.Model(losses.Squared(), kind(3.0)) for kind in (penalties.Ridge, penalties.Lasso))
FREE = np.r_[0, 0, np.ones(298)]
THOROUGH = [
    (aj.Model(losses.Poisson(), penalties.Lasso(2.0), intercept=False), 30),
    (aj.Model(losses.Huber(1.0), penalties.Ridge(3.0, FREE)), 300),
    (aj.Model(cauchy, penalties.Ridge(3.0)), 30),
    (aj.Model(losses.Squared(), penalties.Lasso(15.0, FREE)), 300),
]


@pytest.mark.parametrize(
    ("model", "columns"),
    [(NET, 30), (RIDGE, 300), *(pytest.param(*each, marks=pytest.mark.thorough) for each in THOROUGH)],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_alo_is_that_of_the_dense_copy(model, columns):
    X, y = draw(columns=columns, binary=isinstance(model.loss, losses.Logistic | losses.Poisson))
    found, expected = (aj.alo(model, each, y, frequency=True, **extras()) for each in (X, X.toarray()))
    assert expected.status == aj.Status.OK
    assert_same(found, expected)
    assert_allclose(found.leverage, expected.leverage, atol=1e-8)
    assert_allclose(found.interval(target="average"), expected.interval(target="average"), rtol=1e-6)
    assert_allclose(found.fit.predict(X, y), expected.fit.predict(X.toarray(), y), atol=1e-7)


LABELS = {
    "real": lambda y: y,
    "binary": lambda y: 1.0 * (y > np.median(y)),
    "classes": lambda y: np.digitize(y, np.quantile(y, [1 / 3, 2 / 3])),
    "two targets": lambda y: np.c_[y, np.sin(y)],
}
SQUARED = losses.Squared()
KINDS = {
    "tall": (aj.Model(losses.Logistic(), penalties.Ridge(1.0)), 30, "binary"),
    "no penalty": (aj.Model(SQUARED), 30, "real"),
    "wide": (aj.Model(losses.Logistic(), penalties.Ridge(1.0)), 300, "binary"),
    "wide, nearly interpolating": (aj.Model(SQUARED, penalties.Ridge(1e-11)), 300, "real"),
    "wide, interpolating": (aj.Model(SQUARED), 300, "real"),
    "wide lasso": (aj.Model(SQUARED, penalties.Lasso(15.0)), 300, "real"),
    "wide elastic net": (aj.Model(SQUARED, penalties.ElasticNet(1.0, 0.1)), 300, "real"),
    "least l1": (aj.Model(SQUARED, penalties.MinL1()), 30, "real"),
    "hinge": (aj.Model(losses.Hinge(), penalties.Ridge(3.0)), 30, "binary"),
    "wide hinge": (aj.Model(losses.Hinge(), penalties.Ridge(30.0)), 300, "binary"),
    "kinked elastic net": (aj.Model(losses.Absolute(), penalties.ElasticNet(6.0)), 30, "real"),
    "two targets": (RIDGE, 30, "two targets"),
    "wide, two targets": (RIDGE, 300, "two targets"),
    "lasso of two targets": (LASSO, 30, "two targets"),
    "classes": (aj.Model(losses.Multinomial(3), penalties.Ridge(1.0)), 30, "classes"),
    "quadratic": (aj.Model(SQUARED, penalties.Quadratic(3.0, np.eye(30) + 0.5)), 30, "real"),
    "group lasso": (aj.Model(SQUARED, penalties.GroupLasso(15.0, groups=np.arange(30) // 3)), 30, "real"),
    "fused lasso": (aj.Model(SQUARED, penalties.FusedLasso(5.0)), 30, "real"),
    "kernel": (aj.Model(SQUARED, penalties.Ridge(1.0), kernel=kernels.Rbf(5.0)), 30, "real"),
}


@pytest.mark.parametrize("groups", [None, np.arange(ROWS) // 3], ids=["rows", "groups"])
@pytest.mark.parametrize("estimator", [aj.alo, aj.kfold])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_every_kind_of_model_gives_the_dense_answer(kind, estimator, groups, products):
    model, columns, labels = KINDS[kind]
    X, y = draw(columns=columns)
    given = {"y": LABELS[labels](y), "weights": extras()["weights"], "groups": groups}
    found, expected = (estimator(model, each, **given) for each in (X, X.toarray()))
    # A step cannot take a whole group out of a fit that interpolates it.
    undefined = kind.endswith("interpolating") and estimator is aj.alo and groups is not None
    assert found.status == expected.status == (aj.Status.SINGULAR if undefined else aj.Status.OK)
    assert products or model.kernel is not None
    # At a kink, ALO takes a step on a tight envelope, whose condition number magnifies rounding.
    rtol, atol = (1e-5, 1e-4) if estimator is aj.alo and model.loss.kinked else (1e-6, 1e-8)
    assert_allclose(found.fit.coef, expected.fit.coef, rtol=1e-6, atol=1e-9)
    assert_allclose(found.predictions, expected.predictions, rtol=rtol, atol=atol)
    assert_allclose([found.value, found.se], [expected.value, expected.se], rtol=rtol)
    assert found.reliable == expected.reliable and found.monte_carlo_error is None
    assert_allclose(found.fit.predict(X), expected.fit.predict(X.toarray()), atol=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "columns"), [(NET, 30), (RIDGE, 300)])
def test_searches_are_those_of_the_dense_copy(model, columns):
    X, y = draw(columns=columns, binary=model is NET)
    found, expected = (aj.tune(model, each, y, **extras()) for each in (X, X.toarray()))
    assert_allclose(found.model.penalty.strength, expected.model.penalty.strength, rtol=10**0.01 - 1)  # a search's step
    assert_allclose(found.risk.value, expected.risk.value, rtol=1e-6)
    found, expected = (aj.path(model, each, y, strengths=[3, 10, 1], **extras()) for each in (X, X.toarray()))
    assert_allclose(found.risks, expected.risks, rtol=1e-6)
    assert_allclose(found.coefs, expected.coefs, atol=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (aj.kfold, {"folds": 4, "rescale": True, "metric": metrics.auc}),
        (aj.holdout, {}),
        (aj.loo, {"frequency": True}),
        (aj.loo, {"groups": np.arange(ROWS) // 12, "uncertainty": False}),
    ],
)
def test_refits_are_those_of_the_dense_copy(estimator, options):
    X, y = draw(binary=True)
    found, expected = (estimator(NET, each, y, **options, **extras()) for each in (X, X.toarray()))
    assert_same(found, expected)
    if expected.se is not None:
        assert_allclose(found.interval(target="average"), expected.interval(target="average"), rtol=1e-6)


def test_folds_and_a_search_agree_with_scikit_learn():
    (X, y), folds = draw(), np.arange(ROWS) % 3
    best, strengths = aj.tune(RIDGE, X, y), np.geomspace(30, 0.1, 100)
    peer = linear_model.RidgeCV(strengths, store_cv_results=True).fit(X.toarray(), y).cv_results_.mean(axis=0)
    assert_allclose(aj.path(RIDGE, X, y, strengths=strengths[::30]).risks, peer[::30])
    assert 0.999 * peer.min() < best.risk.value <= peer.min()
    risk = aj.kfold(LASSO, X, y, folds=folds)
    assert_allclose(risk.fit.coef, linear_model.Lasso(3 / ROWS, tol=1e-13).fit(X, y).coef_, atol=1e-7)
    refit = linear_model.Lasso(3 / 80, tol=1e-13).fit(X[folds > 0], y[folds > 0])
    assert_allclose(risk.predictions[folds == 0], refit.predict(X[folds == 0]), atol=1e-7)


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csc_matrix, sparse.lil_array, sparse.dok_matrix])
def test_any_format_and_awkward_columns(kind):
    """A constant column, an empty one, a copy, and one that is far from 0."""
    X, y = draw()
    X = X.toarray()
    X[:, 1], X[:, 2], X[:, 3] = 0.1, 0, X[:, 0]
    centred = linear_model.Ridge(3.0).fit(X, y)
    X[:, 4] += 1e7
    assert_allclose(aj.fit(RIDGE, kind(X), y).coef, centred.coef_, atol=1e-7)


def test_repeated_entries_add_up_and_the_callers_matrix_is_untouched():
    X, y = draw()
    X = X.tocsc()
    halves = sparse.csc_array((np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr), X.shape)
    assert_allclose(aj.alo(RIDGE, halves, y).value, aj.alo(RIDGE, X, y).value)
    assert halves.nnz == 2 * X.nnz


@pytest.mark.parametrize("model", [RIDGE, LASSO])
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_randomized_leverages_are_debiased_and_their_error_is_honest(model):
    X, y = draw(1000, 800, 0.03)
    exact = aj.alo(model, X, y, uncertainty=False)
    risks = [aj.alo(model, X, y, probes=32, key=key, uncertainty=False) for key in range(24)]
    values, told, plain, df = np.array([(r.value, r.monte_carlo_error, r.pointwise.mean(), r.df) for r in risks]).T
    noise = values.std() / len(values) ** 0.5
    assert abs(values.mean() - exact.value) < 3 * noise < plain.mean() - exact.value
    assert 0.6 < np.sqrt(np.mean(told**2)) / values.std() < 1.6
    assert df.mean() == pytest.approx(float(exact.df), rel=0.005)
    assert "Monte Carlo error" in repr(risks[0])
    assert aj.alo(model, X, y, probes=32, key=0, uncertainty=False).value == values[0] != values[1]


@pytest.mark.thorough
@pytest.mark.parametrize("model", [LASSO, NET])
def test_a_search_without_any_factor_is_within_a_percent_of_the_direct_one(model, monkeypatch):
    X, y = draw(2500, 800, 0.03, binary=model is NET)
    direct = aj.tune(model, X.toarray(), y)
    monkeypatch.setattr(sizes, "ALWAYS_FACTORED", 10)
    monkeypatch.setattr(sizes, "_PRODUCTS_PER_FACTOR", 0)
    monkeypatch.setattr(sizes, "_MOST_FACTORED", 0)
    found = aj.tune(model, X, y)
    assert 0 < found.risk.monte_carlo_error < 0.003 * found.risk.value
    assert found.risk.value == pytest.approx(float(direct.risk.value), rel=0.01)
    same = (found.model, X.toarray(), y)
    by_step = aj.alo(*same)
    # The search corrects the lasso's ALO, which is over a percent too high here. The other's refits are slow.
    expected = aj.loo(*same, tol=0.01, uncertainty=False) if model is LASSO else by_step
    assert found.risk.value == pytest.approx(float(expected.value), rel=0.01)
    assert found.risk.se == pytest.approx(float(by_step.se), rel=0.05)


@pytest.mark.thorough
def test_a_large_matrix_is_never_written_out():
    X, y = draw(20_000, 20_000, 1e-3)
    tracemalloc.start()
    risk = aj.alo(aj.Model(losses.Squared(), penalties.Ridge(10.0)), X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 8 * 20_000**2 and risk.reliable and risk.monte_carlo_error < 0.01 * risk.value


def test_a_dense_matrix_too_large_to_copy_is_used_where_it_lies(monkeypatch, products):
    X, y = draw()
    expected = aj.alo(RIDGE, X, y)
    monkeypatch.setattr(sizes, "_TALL", 1)
    monkeypatch.setenv("ALOJAX_STRATEGY", "serial")
    products.clear()
    assert_same(aj.alo(RIDGE, X.toarray(), y), expected)
    assert products


def test_a_repeated_column_shares_its_coefficient_or_without_a_factor_is_reported():
    X, y = draw()
    model, twins = aj.Model(losses.Squared(), penalties.Ridge(0.0)), sparse.hstack([X, X[:, :1]])
    assert_allclose(aj.fit(model, twins, y).coef[::30], aj.fit(model, X, y).coef[0] / 2)
    with pytest.warns(aj.ConvergenceWarning, match="not determined"):
        assert np.isnan(aj.alo(model, twins, y, probes=16).fit.coef).all()


def test_failures_are_not_numbers():
    X, y = draw()
    alone = sparse.hstack([X, 100 * sparse.eye_array(ROWS, 1)])
    for probes in (None, 64):
        with pytest.warns(aj.ReliabilityWarning, match="row 0, whose leverage is 1"):
            assert np.isnan(aj.alo(LASSO, alone, y + 9 * (np.arange(ROWS) == 0), probes=probes).value)
    with pytest.warns(aj.ReliabilityWarning, match="more probes"):
        aj.alo(RIDGE, *draw(columns=300), probes=16)


def spoiled():
    X = draw()[0].tolil()
    X[7, 3] = np.nan
    return X


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled()}, "nan at row 7, column 3"),
        ({"X": draw()[0].astype(complex)}, "real numbers"),
        ({"X": sparse.coo_array(np.ones(ROWS))}, "rows, columns"),
        ({"X": sparse.coo_array((ROWS, 10**12))}, "GB of memory"),
        ({"y": np.ones(5)}, "X has 120 rows"),
        ({"y": np.ones((ROWS, 2)), "probes": 16}, "probes needs a smooth loss of one output"),
        ({"model": aj.Model(losses.Absolute(), penalties.Ridge()), "probes": 16}, "probes needs a smooth loss"),
        ({"model": aj.Model(cauchy, penalties.Ridge(3.0)), "probes": 16}, "concave at"),
        ({"groups": np.arange(ROWS) // 2, "probes": 16}, "probes cannot go with alo by groups"),
        ({"probes": 3}, "at least 16"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        aj.alo(**dict(zip(("X", "y"), draw(), strict=True)) | {"model": RIDGE} | change)


def test_a_sparse_matrix_is_refused_under_jit_or_with_other_columns():
    X, y = draw()
    with pytest.raises(ValueError, match=r"sparse.*jit"):
        jax.jit(lambda model: aj.fit(model, X, y))(RIDGE)
    with pytest.raises(ValueError, match="fitted on 30"):
        aj.fit(RIDGE, X, y).predict(X[:, :3])

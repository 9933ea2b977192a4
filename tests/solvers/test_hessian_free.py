"""Problems of so many outputs that no Hessian is formed, against scikit-learn and the solvers that do form one."""

import contextlib
import functools
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._inputs import sizes
from alojax.sklearn import LogisticRegressionALO

CLASSES = 12


def classes(rows=240, columns=40, count=CLASSES, seed=0):
    """Correlated columns with heavy tails, and classes of unequal sizes."""
    rng = np.random.default_rng(seed)
    y = np.r_[np.arange(3 * count) % count, rng.choice(count, rows - 3 * count, p=rng.dirichlet(np.full(count, 2)))]
    X = 0.5 * rng.normal(size=(count, columns))[y] + rng.standard_t(4, (rows, columns))
    return X + 0.7 * X[:, :1] + 3, y


def at(model, strength):
    return eqx.tree_at(lambda model: model.penalty.strength, model, jnp.asarray(strength))


def softmax(penalty, count=CLASSES, **options):
    return aj.Model(losses.Multinomial(count), penalty, **options)


@contextlib.contextmanager
def with_hessians():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "_FEW_COORDINATES", 10**9)
        yield


@pytest.fixture(autouse=True)
def without_hessians(monkeypatch):
    """So that small problems take the route of large ones."""
    for name in ("_FEW_COORDINATES", "_FEW_TRACED", "_PRODUCTS_PER_HESSIAN"):
        monkeypatch.setattr(sizes, name, 0)


def mixture(y, z):
    """No softmax, and its outputs are coupled: a bounded score for each class, and a pull on their sum."""
    return jax.nn.softplus((1 - 2 * (jnp.arange(len(z)) == y)) * z).sum() + 0.01 * z.sum() ** 2


FACTORS = np.r_[0, np.geomspace(0.2, 5, 39)]
MODELS = {
    "ridge": softmax(penalties.Ridge(3.0)),
    "no intercept": softmax(penalties.Ridge(3.0), intercept=False),
    "factors": softmax(penalties.Ridge(3.0, np.r_[FACTORS[1:], 1])),
    "factors by class": softmax(penalties.Ridge(3.0, 1 + np.arange(40)[:, None] % np.arange(2, 14))),
    "standardized": softmax(penalties.Ridge(9.0), standardize=True),
    "lasso": softmax(penalties.Lasso(2.0)),
    "elastic net": softmax(penalties.ElasticNet(2.0, 0.5)),
    "own loss": aj.Model(losses.Custom(mixture, outputs=CLASSES), penalties.Ridge(3.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_fits_and_folds_equal_those_with_a_hessian(name):
    X, y = classes()
    given = {"weights": np.random.default_rng(1).choice([0.5, 1, 2], len(y)), "offset": 0.1 * X[:, :CLASSES]}
    found = aj.kfold(MODELS[name], X, y, folds=np.arange(len(y)) // CLASSES % 3, **given)
    with with_hessians():
        exact = aj.kfold(MODELS[name], X, y, folds=np.arange(len(y)) // CLASSES % 3, **given)
    assert_allclose(found.fit.coef, exact.fit.coef, atol=2e-5)
    np.testing.assert_array_equal(found.fit.coef == 0, exact.fit.coef == 0)
    assert_allclose(found.pointwise, exact.pointwise, atol=2e-4)
    assert_allclose(found.se, exact.se, rtol=0.15)


@pytest.mark.parametrize("shape", ["tall", "wide", "sparse"])
def test_a_fit_equals_scikit_learns(shape):
    X, y = classes(*{"tall": (240, 40), "wide": (60, 200), "sparse": (2100, 600)}[shape])
    X = scipy.sparse.csr_array(X * (np.random.default_rng(1).random(X.shape) < 0.03)) if shape == "sparse" else X
    peer = LogisticRegression(C=0.1, tol=1e-10, solver="newton-cg").fit(X, y)
    found = aj.fit(softmax(penalties.Ridge(10.0)), X, y)
    assert_allclose(found.coef, peer.coef_.T, atol=1e-6)
    assert_allclose(found.intercept, peer.intercept_, atol=1e-5)


GROUPS = np.arange(240) // 2
LEAVING = {
    "rows": {},
    "groups": {"groups": GROUPS},
    "neighbors": {"neighbors": 1},
    "repeats": {"weights": 1 + np.arange(240) % 3, "frequency": True},
    "weights": {"weights": np.r_[np.ones(36), np.arange(204) % 3]},
    "brier": {"metric": metrics.brier},
}


@pytest.mark.parametrize("name", LEAVING)
def test_leave_one_out_is_within_its_tolerance(name):
    (X, y), model = classes(columns=12), softmax(penalties.Ridge(3.0))
    X[1::2], y[37::2] = (X[::2] + 0.5 * X[1::2], y[36::2]) if name == "groups" else (X[1::2], y[37::2])
    with with_hessians():
        exact = aj.loo(model, X, y, **LEAVING[name])
    found, quick = aj.loo(model, X, y, tol=0.01, **LEAVING[name]), aj.alo(model, X, y, **LEAVING[name])
    assert found.reliable
    assert_allclose(found.value, exact.value, rtol=0.01)
    assert quick.reliable
    assert_allclose(quick.value, exact.value, rtol=0.04)
    assert abs(quick.value - exact.value) < 3 * quick.monte_carlo_error + 0.01 * exact.value
    assert_allclose(found.se, exact.se, rtol=0.15)
    assert_allclose(found.interval(target="average"), exact.interval(target="average"), rtol=0.04)


@pytest.mark.parametrize("standardize", [False, True])
def test_exact_leave_one_out_equals_refits(standardize):
    (X, y), model = classes(36, 50, 6), softmax(penalties.Ridge(5.0), 6, standardize=standardize)
    found = aj.loo(model, X, y)
    for row in (0, 20):
        others = np.arange(len(y)) != row
        scale = X[others].std(axis=0) if standardize else 1
        peer = LogisticRegression(C=0.2, tol=1e-10, solver="newton-cg").fit(X[others] / scale, y[others])
        assert_allclose(found.predictions[row], peer.decision_function(X[[row]] / scale)[0], atol=1e-4)
    assert found.refitted.all() and found.monte_carlo_error is None


def test_few_groups_have_the_standard_error_of_the_hessian():
    (X, y), model, groups = classes(columns=12), MODELS["ridge"], np.arange(240) // CLASSES % 4
    with with_hessians():
        exact = aj.loo(model, X, y, groups=groups)
    assert_allclose(aj.loo(model, X, y, groups=groups).se, exact.se, rtol=0.03)


def test_a_stretch_that_inflates_the_other_rows_does_not_end_the_refits():
    """On separable classes a held-out loss is exponential in its step, so a few rows say little about the others."""
    X, y = classes(60, 300, 4)
    X[:, :40] += 3 * np.random.default_rng(0).normal(size=(4, 40))[y]
    model = softmax(penalties.Ridge(1e-9), 4)
    exact = aj.loo(model, X, y, uncertainty=False).value
    for order in (np.random.default_rng(seed).permutation(60) for seed in range(4)):
        assert_allclose(aj.loo(model, X[order], y[order], tol=0.01, uncertainty=False).value, exact, rtol=0.02)


def test_a_standardized_model_is_checked_at_each_refits_scales():
    X, y = classes(80, 10, 4)
    X[:, 5:] *= np.random.default_rng(0).random((80, 5)) < 0.05
    best = aj.tune(softmax(penalties.Ridge(), 4, standardize=True), X, y)
    with with_hessians():
        exact = aj.loo(best.model, X, y)
    assert best.risk.reliable
    assert_allclose(best.risk.value, exact.value, rtol=0.01)


def test_a_row_that_alone_fits_a_column_is_refitted():
    X, y = classes(600, 12)
    X[77, 5] = 300
    with with_hessians():
        exact = aj.loo(softmax(penalties.Ridge(1.0)), X, y, tol=0.002)
    found = aj.alo(softmax(penalties.Ridge(1.0)), X, y)
    assert exact.pointwise[77] > 20 and found.refitted[77]
    assert_allclose(found.value, exact.value, rtol=0.04)


def test_easy_data_where_few_rows_carry_the_loss():
    X, y = (each[:700] for each in load_digits(return_X_y=True))
    with with_hessians():
        exact = aj.loo(softmax(penalties.Ridge(10.0), 10), X, y, tol=0.002)
    assert_allclose(aj.loo(softmax(penalties.Ridge(10.0), 10), X, y, tol=0.01).value, exact.value, rtol=0.01)


def test_the_error_rate_is_within_its_tolerance():
    """The rows of a fold can push each other across the boundary between two classes."""
    (X, y), model = classes(), softmax(penalties.Ridge(1.0))
    given = {"metric": metrics.error_rate, "uncertainty": False}
    exact = aj.loo(model, X, y, **given).value
    for order in (np.random.default_rng(seed).permutation(len(y)) for seed in range(6)):
        assert_allclose(aj.loo(model, X[order], y[order], tol=0.01, **given).value, exact, rtol=0.01)


@pytest.mark.parametrize("name", ["ridge", "lasso", "own loss"])
def test_the_tuned_strength_is_as_good_as_the_best(name):
    loss = losses.Custom(mixture, outputs=4) if name == "own loss" else losses.Multinomial(4)
    (X, y), model = classes(60, 6, 4), aj.Model(loss, MODELS[name].penalty)
    best = aj.tune(model, X, y)
    strength = float(best.model.penalty.strength)
    with with_hessians():
        risks = [aj.loo(at(model, each * strength), X, y, tol=0.003).value for each in (1, 0.6, 1.7)]
        assert_allclose(best.risk.fit.coef, aj.fit(best.model, X, y).coef, atol=2e-5)
    assert best.risk.reliable
    assert_allclose(best.risk.value, risks[0], rtol=0.01)
    assert risks[0] < 1.01 * min(risks)


def test_path_grid_and_the_classifier_agree():
    (X, y), model, strengths = classes(columns=12), MODELS["ridge"], np.array([300.0, 20.0, 0.1])
    with with_hessians():
        exact = [aj.loo(at(model, each), X, y, tol=0.003) for each in strengths]
    curve, models = aj.path(model, X, y, strengths=strengths), aj.product(model, strength=strengths)
    for risks in (curve.risks, aj.grid(models, X, y).risks):
        assert_allclose(risks, [each.value for each in exact], rtol=0.06)
    assert_allclose(curve.coefs, [each.fit.coef for each in exact], atol=2e-5)
    assert pytest.approx(1 / 20) == LogisticRegressionALO(Cs=1 / strengths).fit(X, y).C_


@pytest.mark.parametrize("call", [aj.alo, aj.tune, functools.partial(aj.loo, tol=0.01)])
def test_a_class_of_one_row_is_named(call):
    X, y = classes()
    y = np.where(np.arange(len(y)) == 50, CLASSES, y)
    with pytest.raises(ValueError, match=r"row 50.*class 12"):
        call(softmax(penalties.Ridge(), CLASSES + 1), X, y)


def test_classes_of_two_rows_never_leave_together():
    X, y = classes(1200, 20, 4)
    y[:400] = 4 + np.arange(400) // 2
    found = aj.alo(softmax(penalties.Ridge(10.0), 204), X, y)
    assert found.reliable and found.pointwise.max() < 25


def test_separable_classes_with_no_strength_fail():
    X, y = classes(60, 40)
    with pytest.warns(aj.ConvergenceWarning, match="did not converge"):
        assert np.isnan(aj.fit(softmax(penalties.Ridge(0.0)), X, y).coef).all()


def test_memory_is_a_few_arrays_of_rows_by_classes():
    X, y = classes(1500, 30, 300)
    tracemalloc.start()
    aj.alo(softmax(penalties.Ridge(30.0), 300), X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 13 * 8 * 1500 * 300


def test_a_device_gives_the_hosts_result(monkeypatch):
    X, y = classes()
    on_host = aj.tune(MODELS["ridge"], X, y)
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    found = aj.tune(MODELS["ridge"], X, y)
    assert_allclose(found.risk.fit.coef, aj.fit(found.model, X, y).coef, atol=2e-5)
    assert_allclose(found.risk.value, on_host.risk.value, rtol=0.015)
    assert_allclose(found.risk.se, on_host.risk.se, rtol=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("penalty", [penalties.Ridge, penalties.Lasso])
@pytest.mark.parametrize("estimator", ["fit", "kfold", "holdout"])
def test_derivatives_equal_finite_differences(penalty, estimator):
    X, y = classes(120, 8, 4)

    def value(strength, scale):
        model, scaled = softmax(penalty(strength), 4), X * jnp.where(jnp.arange(8) == 2, scale, 1)
        if estimator == "fit":
            return jnp.sum(aj.fit(model, scaled, y).coef ** 2)
        options = {"folds": np.arange(120) % 3} if estimator == "kfold" else {"test": np.arange(120) % 5 == 4}
        return getattr(aj, estimator)(model, scaled, y, **options).value

    found, step = jax.jit(jax.grad(value, (0, 1)))(2.0, 1.0), 1e-4
    with with_hessians():
        expected = [value(2 + step, 1.0) - value(2 - step, 1.0), value(2.0, 1 + step) - value(2.0, 1 - step)]
    assert_allclose(found, np.array(expected) / (2 * step), rtol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["digits", "lasso"])
def test_a_traced_alo_has_the_slope_of_exact_refits(name):
    """In the log of the strength, on both sides of the best one, and in the scale of half the columns."""
    X, y = (each[:400] for each in load_digits(return_X_y=True)) if name == "digits" else classes(120, 8, 4)
    penalty, strengths = (penalties.Ridge, (0.1, 10.0)) if name == "digits" else (penalties.Lasso, (6.0,))

    def estimate(logs, call=aj.alo):
        scaled = X * jnp.exp(logs[1] * (jnp.arange(X.shape[1]) % 2))
        risk = call(softmax(penalty(jnp.exp(logs[0])), y.max() + 1), scaled, y, uncertainty=False)
        return jnp.log(risk.value), risk

    traced, exact = jax.jit(jax.value_and_grad(estimate, has_aux=True)), functools.partial(aj.loo, tol=0.001)
    for logs in (np.array([np.log(strength), 0]) for strength in strengths):
        (value, risk), slopes = traced(logs)
        with with_hessians():
            around = np.array([[estimate(logs + way * axis, exact)[0] for way in (0.1, -0.1)] for axis in np.eye(2)])
        assert risk.reliable and risk.refitted.any()
        assert_allclose(value, around.mean(), atol=0.04)
        assert_allclose(slopes, around @ [5, -5], atol=0.02)

"""Losses with a kink, against cvxpy, scikit-learn, refits and the dual formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convex import LOSSES, PENALTIES, SHAPE, convex_fit, shrink
from reference import approx, draw, extras, ridge
from sklearn.linear_model import QuantileRegressor
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.svm import SVC

import alojax as aj
from alojax import kernels, losses, penalties

thorough = pytest.mark.thorough
doubted = pytest.mark.filterwarnings("ignore:The risk is unreliable")


def dual_shifts(kernel, z, at_kink, g):
    """ALO from the dual problem, in which only the rows at a kink are free. ``kernel`` is over the strength."""
    bordered = np.c_[kernel[:, at_kink], np.ones(len(z))]
    inverse = np.linalg.inv(np.r_[bordered[at_kink], [[1] * at_kink.sum() + [0]]])
    a = np.diag(kernel) - np.sum(bordered @ inverse * bordered, axis=1)
    a[at_kink] = 1 / np.diag(inverse)[:-1]
    return a * g


@doubted
@pytest.mark.parametrize(
    ("name", "kink", "slope"),
    [
        ("hinge", lambda y, z: (2 * y - 1) * z - 1, lambda y, z: (1 - 2 * y) * ((2 * y - 1) * z < 1)),
        ("pinball", np.subtract, lambda y, z: (z > y) - 0.8),
        pytest.param("absolute", np.subtract, lambda y, z: np.sign(z - y), marks=thorough),
        pytest.param(
            "tube", lambda y, z: abs(y - z) - 0.3, lambda y, z: np.sign(z - y) * (abs(z - y) > 0.3), marks=thorough
        ),
    ],
)
def test_the_fit_is_optimal_and_primal_alo_equals_dual_alo(name, kink, slope):
    (X, y), given = draw(SHAPE, LOSSES[name][1]), extras(60)
    risk = aj.alo(ridge(20.0, LOSSES[name][0]), X, y, **given)
    coef, intercept, _ = convex_fit(name, "ridge", 20.0, X, y, **given)
    assert risk.fit.coef == approx(coef, abs=1e-4) and risk.fit.intercept == approx(intercept, abs=1e-3)

    z = np.asarray(risk.fit.predict(X, given["offset"]))
    at_kink, A = abs(kink(y, z)) < 1e-9, np.c_[X, np.ones(60)]
    g = given["weights"] * slope(y, z) * ~at_kink
    g[at_kink] = np.linalg.lstsq(A[at_kink].T, -g @ A - 20 * np.append(risk.fit.coef, 0))[0]
    assert risk.predictions - z == approx(dual_shifts(X @ X.T / 20, z, at_kink, g), abs=1e-5)
    assert risk.df == approx(at_kink.sum(), abs=1e-3)


@doubted
@thorough
@pytest.mark.parametrize(("loss", "penalty"), [("hinge", "net"), ("absolute", "fused"), ("pinball", "group")])
def test_a_kinked_loss_goes_with_any_penalty_on_awkward_data(loss, penalty):
    X, y = draw(SHAPE, LOSSES[loss][1])
    for columns, labels in [(X.round(), y.round()), (X * np.logspace(-2, 2, 12), y), (X[np.arange(60) % 7], y)]:
        for strength in (0.01, 3.0, 1e3):
            fit = aj.fit(aj.Model(LOSSES[loss][0], PENALTIES[penalty][0](strength)), columns, labels)
            *best, objective = convex_fit(loss, penalty, strength, columns, labels)
            assert objective(fit.coef, fit.intercept) <= objective(*best) * (1 + 1e-7)


def test_refits_of_the_svm_match_libsvm():
    X, y = draw(SHAPE, "binary")
    theirs = cross_val_predict(
        SVC(kernel="linear", C=0.1, tol=1e-9), X, y, cv=LeaveOneOut(), method="decision_function"
    )
    exact = aj.loo(ridge(10.0, losses.Hinge()), X, y)
    assert exact.predictions == approx(theirs, abs=1e-4)
    assert aj.loo(ridge(10.0, losses.Hinge()), X, y, tol=0.01).value == approx(exact.value, rel=0.01)


@doubted
@thorough
def test_the_kernel_svm_matches_libsvm_and_the_dual_formula():
    (X, y), fresh = draw(SHAPE, "binary"), draw(SHAPE, seed=1)[0]
    model = aj.Model(losses.Hinge(), penalties.Ridge(0.5), kernel=kernels.Rbf(4.0))
    risk, theirs = aj.alo(model, X, y), SVC(C=2, gamma=1 / 32, tol=1e-10).fit(X, y)
    assert risk.fit.predict(fresh) == approx(theirs.decision_function(fresh), abs=1e-5)
    z, kernel = np.asarray(risk.fit.predict(X)), np.exp(-np.sum((X - X[:, None]) ** 2, axis=2) / 32)
    shifts = dual_shifts(kernel / 0.5, z, abs((2 * y - 1) * z - 1) < 1e-8, -0.5 * np.asarray(risk.fit.coef))
    assert risk.predictions - z == approx(shifts, abs=1e-4)


@doubted
def test_the_size_of_an_outlier_changes_nothing():
    X, y = draw(SHAPE)
    near, far = (aj.alo(ridge(20.0, losses.Pinball(0.8)), X, np.r_[size, y[1:]]) for size in (1e2, 1e10))
    assert far.predictions == approx(near.predictions, abs=1e-5)


@doubted
@thorough
def test_float32_serves_the_svm():
    for seed in range(5):
        X, y = (array.astype(np.float32) for array in draw(SHAPE, "binary", seed))
        expected = float(aj.alo(ridge(20.0, losses.Hinge()), X, y).value)
        with jax.enable_x64(False):
            assert float(aj.alo(ridge(20.0, losses.Hinge()), X, y).value) == approx(expected, rel=1e-3)


def test_a_full_margin_is_flagged():
    with pytest.warns(aj.ReliabilityWarning, match="rows on a loss's kink"):
        assert not aj.alo(ridge(0.05, losses.Hinge()), *draw(SHAPE, "binary")).reliable


@thorough
def test_quantile_regression_is_fitted_but_has_no_alo():
    X, y = draw(SHAPE)
    with pytest.warns(aj.ReliabilityWarning, match="quantile regression"):
        risk = aj.alo(aj.Model(losses.Pinball(0.3)), X, y)
    assert np.isnan(risk.value)
    assert risk.fit.coef == approx(QuantileRegressor(quantile=0.3, alpha=0).fit(X, y).coef_, abs=1e-7)


@thorough
@pytest.mark.filterwarnings("ignore:The best strength")
@pytest.mark.parametrize(("loss", "penalty"), [("hinge", "ridge"), ("absolute", "lasso")])
def test_tune_reports_a_risk_that_refits_bear_out(loss, penalty):
    X, y = draw(SHAPE, LOSSES[loss][1])
    models = [aj.Model(LOSSES[loss][0], PENALTIES[penalty][0](strength)) for strength in (0.1, 1.0, 3.0, 10.0, 30.0)]
    best = aj.tune(models[0], X, y)
    assert best.risk.reliable and best.risk.value == approx(aj.loo(best.model, X, y).value, rel=0.02)
    assert best.risk.value < 1.03 * min(aj.loo(model, X, y).value for model in models)


@doubted
@thorough
def test_a_users_kinked_loss_needs_only_its_prox():
    (X, y), given = draw(SHAPE), extras(60)
    own = losses.Custom(lambda y, z: jnp.abs(y - z), prox=lambda y, v, t: y + shrink(v - y, t))
    ours, theirs = (aj.alo(ridge(20.0, loss), X, y, **given) for loss in (own, losses.Absolute()))
    assert ours.predictions == approx(theirs.predictions, abs=1e-6)
    with pytest.raises(ValueError, match="loss's prox is not the prox"):
        aj.fit(ridge(1.0, losses.Custom(own.fn, prox=lambda y, v, t: shrink(v, t))), X, y)
    with pytest.warns(aj.ConvergenceWarning, match="with a prox"):
        aj.fit(ridge(20.0, own.fn), X, y)

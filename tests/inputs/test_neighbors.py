"""Leaving out a row with its neighbors, in time or in space."""

from functools import partial

import jax
import numpy as np
import pytest
import standard_errors
from pytest import approx
from scipy import signal, sparse
from sklearn import linear_model
from sklearn.preprocessing import SplineTransformer

import alojax as aj
from alojax import losses, metrics, penalties

ROWS = 48
rng = np.random.default_rng(0)
X, places = rng.normal(size=(ROWS, 5)), rng.uniform(size=(ROWS, 2))
y = X[:, 0] - X[:, 1] + rng.normal(size=ROWS)
WINDOW = abs(np.arange(ROWS) - np.arange(ROWS)[:, None]) <= 3
# Not symmetric, with no diagonal, and with one row that has far more neighbors than the others.
NEAR = (np.linalg.norm(places - places[:, None], axis=2) < 0.2) & ~np.eye(ROWS, dtype=bool)
NEAR[5, :30] = True
RIDGE = aj.Model(losses.Squared(), penalties.Ridge(2.0))
LOGISTIC = aj.Model(losses.Logistic(), penalties.Ridge(4.0))


def by_refits(model, y, near, weights=None):
    weights = np.ones(ROWS) if weights is None else weights
    kept = ~(near | np.eye(ROWS, dtype=bool))
    return np.array([aj.fit(model, X[k], y[k], weights=weights[k]).predict(X[[i]])[0] for i, k in enumerate(kept)])


@pytest.mark.parametrize("labels", [y, np.column_stack([y, y**2])])
def test_alo_is_exact_for_ridge(labels):
    weights = np.arange(ROWS) % 3
    for near, given in ((WINDOW, 3), (NEAR, sparse.coo_matrix(NEAR))):
        risk = aj.alo(RIDGE, X, labels, weights=weights, neighbors=given)
        expected = by_refits(RIDGE, labels, near, weights)
        assert risk.reliable and np.asarray(risk.predictions) == approx(expected)
        assert risk.se == approx(standard_errors.of_squared_error(X, expected - labels, 2.0, weights, near))


@pytest.mark.parametrize(
    "model, labels",
    [
        (LOGISTIC, y > 0),
        (aj.Model(losses.Squared(), penalties.Lasso(4.0)), y),
        (aj.Model(losses.Hinge(), penalties.Ridge(2.0)), y > 0),
    ],
)
def test_loo_refits_without_the_neighbors(model, labels):
    exact = aj.loo(model, X, labels, neighbors=NEAR)
    assert np.asarray(exact.predictions) == approx(by_refits(model, labels, NEAR), abs=1e-5)
    assert aj.loo(model, X, labels, neighbors=NEAR, tol=0.01).value == approx(float(exact.value), rel=0.01)


@pytest.mark.parametrize("options", [{"neighbors": 2}, {"groups": np.arange(ROWS) // 4}])
def test_rows_at_a_kink_do_not_inflate_the_standard_error(options):
    model = aj.Model(losses.Absolute(), penalties.Ridge(1.0))
    assert aj.loo(model, X, y, **options).se == approx(float(aj.loo(model, X, y).se), rel=0.4)


def test_a_black_box_loses_the_neighbors_too():
    risk = aj.loo(linear_model.Ridge(2.0), X, y, metric=metrics.squared_error, neighbors=3)
    assert risk.value == approx(float(aj.alo(RIDGE, X, y, neighbors=3).value))


def test_neighborhoods_that_are_groups_or_rows_have_their_errors():
    groups = np.arange(ROWS) // 4
    ours, right = aj.alo(RIDGE, X, y, neighbors=groups == groups[:, None]), aj.alo(RIDGE, X, y, groups=groups)
    for target in ("fitted", "average"):
        assert np.array(ours.interval(target=target)) == approx(np.array(right.interval(target=target)))
    assert aj.alo(RIDGE, X, y, neighbors=0).se == aj.alo(RIDGE, X, y).se


def correlated(rng, rows, correlation=0.8):
    return signal.lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], rng.normal(size=rows + 50))[50:]


def test_the_standard_error_allows_for_dependence():
    rng, rows = np.random.default_rng(1), 20_000
    risk = aj.alo(RIDGE, rng.normal(size=(rows, 1)), correlated(rng, rows), neighbors=20)
    assert risk.se == approx((2 * (1 + 0.8**2) / (1 - 0.8**2) / rows) ** 0.5, rel=0.1)


def test_a_smoother_is_not_tuned_to_correlated_noise():
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 200)[:, None]
    basis, truth = SplineTransformer(30).fit_transform(time), np.sin(6 * time[:, 0])
    differences = np.diff(np.eye(basis.shape[1]), 2, axis=0)
    model, noisy = (
        aj.Model(losses.Squared(), penalties.Quadratic(1.0, differences.T @ differences)),
        truth + 0.5 * correlated(rng, 200),
    )
    plain, ours = aj.tune(model, basis, noisy), aj.tune(model, basis, noisy, neighbors=10)
    assert np.mean((ours.fit.predict(basis) - truth) ** 2) < 0.6 * np.mean((plain.fit.predict(basis) - truth) ** 2)
    assert ours.risk.se == approx(float(aj.alo(ours.model, basis, noisy, neighbors=10).se))


def test_a_path_is_checked_by_refits_without_the_neighbors():
    found = aj.path(LOGISTIC, X, y > 0, strengths=[4.0, 40.0], neighbors=3)
    assert found.risks[0] == approx(float(aj.loo(LOGISTIC, X, y > 0, neighbors=3).value), rel=0.01)


def test_folds_are_not_trained_on_their_neighbors():
    folds = np.arange(ROWS) // 12
    pairs = [(~WINDOW[folds == fold].any(axis=0), folds == fold) for fold in range(4)]
    for given in (4, folds):
        found = aj.path(RIDGE, X, y, strengths=[2.0], neighbors=3, estimator=partial(aj.kfold, folds=given))
        assert found.risks[0] == approx(float(aj.kfold(RIDGE, X, y, folds=pairs).value))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"neighbors": -1}, "whole number"),
        ({"neighbors": 2.5}, "whole number"),
        ({"neighbors": True}, "whole number"),
        ({"neighbors": 24}, "no rows to train on for row 23"),
        ({"neighbors": np.arange(ROWS)}, "use groups"),
        ({"neighbors": 0.5 * NEAR}, "booleans"),
        ({"neighbors": 2, "groups": np.arange(ROWS) // 2}, "groups cannot go with neighbors"),
        ({"neighbors": 2, "probes": 16}, "probes cannot go"),
    ],
)
def test_bad_neighbors_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        aj.alo(RIDGE, X, y, **options)


def test_impossible_work_is_refused():
    with pytest.raises(ValueError, match="neighborhood of row 0 would lack every row of class 1"):
        aj.loo(LOGISTIC, X, np.arange(ROWS) < 2, neighbors=1)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(aj.alo)(RIDGE, X, y, neighbors=3)
    with pytest.raises(ValueError, match="GB of memory"):
        aj.alo(RIDGE, np.ones((10**6, 1)), np.ones(10**6), neighbors=10**5)


@pytest.mark.thorough
@pytest.mark.parametrize("estimator", [aj.alo, aj.loo])
def test_jit_agrees_with_the_host(estimator):
    call = partial(estimator, neighbors=sparse.csr_array(NEAR))
    traced, host = jax.jit(call)(LOGISTIC, X, y > 0), call(LOGISTIC, X, y > 0)
    assert (traced.value, traced.se) == approx((float(host.value), float(host.se))) and traced.reliable


@pytest.mark.thorough
def test_many_hyperparameters_are_tuned_with_neighbors():
    for penalty in (penalties.Ridge, penalties.Lasso):
        model = aj.Model(losses.Squared(), penalty(2.0, factors=np.ones(5)))
        tuned = aj.tune(model, X, y, over=lambda model: model.penalty.factors, neighbors=3)
        assert tuned.risk.value == approx(float(aj.loo(tuned.model, X, y, neighbors=3).value), rel=0.01)
        assert tuned.risk.value < aj.loo(model, X, y, neighbors=3).value

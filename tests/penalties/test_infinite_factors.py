"""Infinite factors, which leave columns out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import alojax as aj
from alojax import losses, penalties

FACTORS = np.array([1, np.inf, 0, 2, np.inf, 0.5])
KEPT = np.inf > FACTORS


def data(rows=50):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 6)) * rng.uniform(0.5, 2, 6) + 1
    return X, X @ np.array([1, 2, -1, 0.5, -2, 0]) + rng.normal(size=rows)


@pytest.mark.parametrize(
    ("penalty", "loss", "standardize"),
    [
        (lambda f: penalties.Ridge(2.0, f), losses.Squared(), True),
        (lambda f: penalties.Ridge(0.0, f), losses.Squared(), False),
        (lambda f: penalties.Lasso(2.0, f), losses.Huber(), False),
        (lambda f: penalties.Lasso(2.0, f), losses.Pinball(0.4), False),
        (lambda f: penalties.ElasticNet(2.0, 0.5, f), losses.Squared(), False),
        (lambda f: penalties.Scad(9.0, factors=f), losses.Squared(), False),
        (lambda f: penalties.Lasso(2.0, f) + penalties.Box(-0.5), losses.Squared(), False),
    ],
)
def test_an_infinite_factor_is_the_model_without_that_column(penalty, loss, standardize):
    X, y = data()
    ours = aj.loo(aj.Model(loss, penalty(FACTORS), standardize=standardize), X, y)
    right = aj.loo(aj.Model(loss, penalty(FACTORS[KEPT]), standardize=standardize), X[:, KEPT], y)
    np.testing.assert_allclose(ours.predictions, right.predictions, atol=1e-6)
    np.testing.assert_allclose(ours.fit.coef[KEPT], right.fit.coef, atol=1e-6)
    assert not ours.fit.coef[~KEPT].any()


@pytest.mark.parametrize("kind", [penalties.Ridge, penalties.Lasso])
def test_a_search_ignores_columns_that_are_left_out(kind):
    X, y = data()
    ours = aj.tune(aj.Model(losses.Squared(), kind(1.0, [1, np.inf, 2], groups=[0, 1, 0, 2, 1, 2])), X, y)
    right = aj.tune(aj.Model(losses.Squared(), kind(1.0, [1, 1, 2, 2])), X[:, KEPT], y)
    assert ours.risk.value == pytest.approx(float(right.risk.value), rel=1e-4)
    assert ours.model.penalty.factors[1] == np.inf


def test_many_problems_leave_the_columns_out():
    (X, y), model = data(), aj.Model(losses.Squared(), penalties.Ridge(1.0, [1, np.inf, 2], groups=[0, 1, 0, 2, 1, 2]))
    labels = np.c_[y, y + X[:, 0]]
    for each in (aj.tune_each(model, np.stack([X, X + 1]), labels), aj.tune_each(model, X, labels, over="factors")):
        assert not each[0].fit.coef[~KEPT].any() and each[0].model.penalty.factors[1] == np.inf
        assert each[0].risk.value == pytest.approx(float(aj.loo(each[0].model, X, y).value))


def test_a_column_stays_out_of_a_penalty_that_ties_it_to_others():
    (X, y), matrix = data(), np.diff(np.eye(6), axis=0).T @ np.diff(np.eye(6), axis=0)
    for kind in (penalties.Ridge, penalties.Lasso):
        ours = aj.fit(aj.Model(losses.Squared(), kind(1.0, FACTORS) + penalties.Quadratic(9.0, matrix)), X, y)
        fewer = kind(1.0, FACTORS[KEPT]) + penalties.Quadratic(9.0, matrix[np.ix_(KEPT, KEPT)])
        np.testing.assert_allclose(ours.coef[KEPT], aj.fit(aj.Model(losses.Squared(), fewer), X[:, KEPT], y).coef, 1e-6)
        np.testing.assert_allclose(ours.coef[~KEPT], 0, atol=1e-12)


def test_a_column_can_be_left_out_of_one_output():
    X, y = data()
    for kind in (penalties.Ridge, penalties.Lasso):
        both = aj.fit(aj.Model(losses.Squared(), kind(2.0, np.c_[FACTORS, np.ones(6)])), X, np.c_[y, y])
        each = [aj.fit(aj.Model(losses.Squared(), kind(2.0, own)), X, y).coef for own in (FACTORS, None)]
        np.testing.assert_allclose(both.coef.T, each, atol=1e-6)


def test_a_large_sparse_design_loses_those_columns_too():
    X = scipy.sparse.random(1100, 1000, 0.01, random_state=0, format="csc")
    y, kept = X @ np.ones(1000), np.arange(1000) < 20
    ours = aj.fit(aj.Model(losses.Squared(), penalties.Lasso(0.1, np.where(kept, 1, np.inf))), X, y)
    right = aj.fit(aj.Model(losses.Squared(), penalties.Lasso(0.1)), X[:, :20], y)
    np.testing.assert_allclose(ours.coef, np.pad(right.coef, (0, 980)), atol=1e-8)


@pytest.mark.parametrize("kind", [penalties.Ridge, pytest.param(penalties.Lasso, marks=pytest.mark.thorough)])
def test_a_search_of_the_factors_keeps_the_infinite_ones(kind):
    X, y = data(rows=200)
    ours = aj.tune(aj.Model(losses.Squared(), kind(1.0, FACTORS)), X * [1, 1, 9, 1, 1, 1], y, over="factors")
    assert (np.isinf(ours.model.penalty.factors) == ~KEPT).all() and not ours.fit.coef[~KEPT].any()
    right = aj.tune(aj.Model(losses.Squared(), kind(1.0, FACTORS[KEPT])), X[:, KEPT] * [1, 9, 1, 1], y, over="factors")
    assert ours.risk.value == pytest.approx(float(right.risk.value), rel=0.005)


@pytest.mark.thorough
def test_traced_factors_may_be_infinite():
    X, y = data()

    def risk(factors, X):
        return aj.alo(aj.Model(losses.Squared(), penalties.Ridge(2.0, factors + 1)), X, y).value

    ours, right = (jax.jit(jax.grad(risk))(jnp.array(FACTORS[own]), X[:, own]) for own in (slice(None), KEPT))
    np.testing.assert_allclose(ours[KEPT], right, rtol=1e-6)
    assert not ours[~KEPT].any()

"""Under the squared loss and a quadratic penalty ALO is exact, so it is held to refits, to the last digits."""

import jax
import numpy as np
import pytest
from pytest import approx
from reference import (
    TALL,
    WIDE,
    draw,
    extras,
    least_norm_solution,
    precise_ridge_loo,
    refit_predictions,
    ridge,
    ridge_solution,
)

import alojax as aj
from alojax import losses, penalties

PLAIN = aj.Model(losses.Squared())
BENDS = np.diff(np.eye(8), 2, axis=0)


def roughness(coef):
    return (BENDS @ coef) @ (BENDS @ coef) / 2


@pytest.mark.parametrize(
    "shape, penalty, matrix",
    [
        (TALL, penalties.Ridge(3.0), 3 * np.eye(8)),
        (TALL, penalties.Quadratic(3.0, BENDS.T @ BENDS), 3 * BENDS.T @ BENDS),
        (TALL, penalties.Custom(3.0, roughness), 3 * BENDS.T @ BENDS),
        (WIDE, penalties.Ridge(3.0), 3 * np.eye(50)),
        (WIDE, penalties.Ridge(3.0, np.arange(50) // 2), 3.0 * np.diag(np.arange(50) // 2)),
        ((4500, 260), penalties.Ridge(3.0), 3 * np.eye(260)),
    ],
    ids=["ridge", "quadratic", "function", "wide", "wide with free columns", "in blocks"],
)
def test_alo_equals_refits_with_weights_and_offsets(shape, penalty, matrix):
    X, y = draw(shape)
    weights, offset = extras(len(y)).values()
    weights[3] = 0
    risk = aj.alo(aj.Model(losses.Squared(), penalty), X, y, weights=weights, offset=offset)
    assert np.r_[risk.fit.coef, risk.fit.intercept] == approx(ridge_solution(X, y - offset, matrix, weights))
    for row in range(10):
        refit = ridge_solution(X, y - offset, matrix, weights * (np.arange(len(y)) != row))
        assert risk.predictions[row] == approx(X[row] @ refit[:-1] + refit[-1] + offset[row], rel=1e-9)
    assert risk.value == approx(np.average((y - risk.predictions) ** 2, weights=weights))


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_frequency_weights_are_repeated_rows(shape):
    X, y = draw(shape)
    counts = np.random.default_rng(0).integers(1, 4, len(y))
    rows, labels = np.repeat(X, counts, axis=0), np.repeat(y, counts)
    exact = refit_predictions(lambda kept: ridge_solution(rows[kept], labels[kept], 0.1 * np.eye(shape[1])), rows)
    assert aj.alo(ridge(0.1), X, y, weights=counts, frequency=True).value == approx(np.mean((labels - exact) ** 2))


@pytest.mark.parametrize("strength", [1e-12, 1e-15, 1e-18, 1e-21, 1e-24, 1e-27, 1e-40])
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning", "ignore::alojax.ConvergenceWarning")
def test_a_vanishing_ridge_beside_a_free_column_is_right_or_flagged(strength):
    (X, y), factors = draw(WIDE), np.arange(50) / 10
    exact = refit_predictions(lambda kept: ridge_solution(X[kept], y[kept], 1e-7 * np.diag(factors)), X)
    risk = aj.alo(aj.Model(aj.losses.Squared(), aj.penalties.Ridge(strength, factors)), X, y)
    assert risk.reliable or strength < 1e-18
    assert not risk.reliable or risk.predictions == approx(exact, abs=1e-4)


@pytest.mark.parametrize("strength", [1e-9, 1e-13, 1e-20])
def test_rows_of_no_weight_cost_wide_ridge_no_digits(strength):
    (X, y), counted = draw((40, 100)), np.arange(40) % 4 > 0
    found = aj.alo(ridge(strength), X, y, weights=1.0 * counted).predictions
    expected = aj.alo(ridge(strength), X[counted], y[counted]).predictions
    np.testing.assert_allclose(found[counted], expected, rtol=1e-9)


def test_without_an_intercept():
    X, y = draw(WIDE)
    X[4] = 0
    risk = aj.alo(aj.Model(losses.Squared(), penalties.Ridge(2.0), intercept=False), X, y)
    inverse = np.linalg.inv(X @ X.T + 2 * np.eye(20))
    assert np.asarray(risk.predictions) == approx(y - inverse @ y / np.diag(inverse))
    assert risk.fit.intercept == 0


@pytest.mark.parametrize("strength", [1e-2, 1e-6, 1e-10, 1e-14, 1e-30])
def test_wide_ridge_keeps_its_digits_as_leverages_reach_one(strength):
    X, y = draw(WIDE)
    assert np.asarray(aj.alo(ridge(strength), X, y).predictions) == approx(precise_ridge_loo(X, y, strength), rel=1e-9)


@pytest.mark.parametrize("repeats", [False, True])
def test_no_penalty_on_wide_data_is_the_least_norm_solution(repeats):
    X, y = draw(WIDE)
    X[1] = X[0] if repeats else X[1]
    risk = aj.alo(PLAIN, X, y)
    assert np.r_[risk.fit.coef, risk.fit.intercept] == approx(least_norm_solution(X, y))
    exact = refit_predictions(lambda kept: least_norm_solution(X[kept], y[kept]), X)
    assert np.asarray(risk.predictions) == approx(exact, rel=1e-9)


def test_dependent_and_constant_columns_give_the_least_norm_solution():
    X, y = draw()
    X[:, :3], X[:, 3], X[:, 4] = np.eye(3)[np.arange(60) % 3], 0.1, 100 * X[:, 5]
    risk = aj.alo(PLAIN, X, y)
    assert np.r_[risk.fit.coef, risk.fit.intercept] == approx(least_norm_solution(X, y), abs=1e-10)
    exact = refit_predictions(lambda kept: least_norm_solution(X[kept], y[kept]), X)
    assert np.asarray(risk.predictions) == approx(exact)
    assert risk.df == approx(6)


def test_a_far_outlier_keeps_its_digits():
    X, y = draw()
    X[7, 0] = 1e7
    risk = aj.alo(PLAIN, X, y)
    assert 1 - risk.leverage[7] < 1e-11
    assert np.asarray(risk.predictions) == approx(precise_ridge_loo(X, y, 0), rel=1e-6)


def test_a_polynomial_keeps_digits_that_the_normal_equations_lose():
    X, y = draw()
    X = np.linspace(-9, -6, 60)[:, None] ** np.arange(1, 9)
    assert np.linalg.cond((X - X.mean(0)) / X.std(0)) > 1e9
    assert np.asarray(aj.alo(PLAIN, X, y).predictions) == approx(precise_ridge_loo(X, y, 0), abs=1e-5)


def test_location_and_scale_of_columns_cost_nothing():
    X, y = draw()
    X = np.round(64 * X)
    moved = (X + 2.0**40) * 2.0 ** np.array([-100, -30, 0, 10, 30, 50, 70, 100])
    assert aj.alo(PLAIN, moved, y).value == approx(float(aj.alo(PLAIN, X, y).value), rel=1e-11)


@pytest.mark.filterwarnings("ignore::alojax.ConvergenceWarning")
@pytest.mark.parametrize("scale", [1e4, 1e8, 1e12, 1e18])
def test_one_huge_column_of_wide_data_is_right_or_flagged(scale):
    X, y = draw(WIDE)
    X[:, 0] *= scale
    risk = aj.alo(ridge(), X, y)
    assert risk.reliable or scale > 1e8
    assert not risk.reliable or risk.value == approx(np.mean((y - precise_ridge_loo(X, y, 1)) ** 2), rel=1e-3)


@pytest.mark.filterwarnings("ignore::alojax.ConvergenceWarning", "ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_float32_is_accurate_or_flagged(shape):
    X, y = (array.astype(np.float32) for array in draw(shape))
    for closeness in (1, 1e-2, 1e-4, 1e-5):
        X[:, 1] = X[:, 0] + np.float32(closeness) * draw(shape, seed=1)[0][:, 1]
        with jax.enable_x64(False):
            risk = aj.alo(ridge(1e-12), X, y)
            value, reliable = np.asarray(risk.value), bool(risk.reliable)
        assert value.dtype == np.float32
        assert reliable or closeness < 1e-2
        exact = precise_ridge_loo(X.astype(float), y.astype(float), 1e-12)
        assert not reliable or value == approx(np.mean((y - exact) ** 2), rel=2e-3)


def test_ridge_on_wide_and_mostly_zero_columns():
    rng = np.random.default_rng(0)
    X, y = (rng.random((400, 1500)) < 0.03) * rng.lognormal(size=(400, 1500)), rng.normal(size=400)
    A = X - X.mean(axis=0)
    expected = A.T @ np.linalg.solve(A @ A.T + np.eye(400), y - y.mean())
    np.testing.assert_allclose(aj.fit(ridge(), X, y).coef, expected, atol=1e-9)

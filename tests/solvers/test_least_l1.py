"""The interpolator of least ℓ1 norm, against a linear programme."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TALL, WIDE, draw, extras, least_norm_solution, refit_predictions
from scipy.optimize import linprog

import alojax as aj
from alojax import losses, penalties

MODEL = aj.Model(losses.Squared(), penalties.MinL1())


def programme(X, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    centre, level = np.average(X, axis=0, weights=weights), np.average(y, weights=weights)
    A, b = (X - centre) * weights[:, None] ** 0.5, (y - level) * weights**0.5
    left, values, right = np.linalg.svd(A, full_matrices=False)
    kept = values > 1e-11 * values[0]
    found = linprog(np.ones(2 * X.shape[1]), A_eq=np.c_[right, -right][kept], b_eq=(b @ left)[kept] / values[kept])
    coef = np.subtract(*np.split(found.x, 2))
    return np.r_[coef, level - centre @ coef]


@pytest.mark.parametrize("kind", ["plain", "repeats", "binary", "scaled", "noise-free", "constant"])
def test_the_norm_and_the_fit_are_the_programmes(kind):
    for seed in range(8):
        (X, y), rng, given = draw(WIDE, seed=seed), np.random.default_rng(seed), extras(WIDE[0], seed)
        if kind == "repeats":
            X[:3], X[:, :5], given["weights"][7] = X[3:6], X[:, 5:10], 0
        X = {"binary": 1.0 * (X > 1), "scaled": X * 10 ** rng.uniform(-2, 2, WIDE[1])}.get(kind, X)
        y = {"noise-free": X[:, 0] - X[:, 1] + given["offset"], "constant": 3 + given["offset"]}.get(kind, y)
        fit, expected = aj.fit(MODEL, X, y, **given), programme(X, y - given["offset"], given["weights"])
        counted = given["weights"] > 0
        assert_allclose(abs(fit.coef).sum(), abs(expected[:-1]).sum(), rtol=1e-7, atol=1e-12)
        assert_allclose(fit.predict(X, offset=0)[counted], (X @ expected[:-1] + expected[-1])[counted], atol=1e-6)
        assert np.count_nonzero(fit.coef) < WIDE[0]


def test_with_enough_rows_it_is_least_squares():
    X, y = draw(TALL)
    assert_allclose(aj.fit(MODEL, X, y).coef, least_norm_solution(X, y)[:-1])


def test_refits_and_derivatives():
    X, y = draw(WIDE)
    expected = refit_predictions(lambda kept: programme(X[kept], y[kept]), X)
    assert_allclose(aj.loo(MODEL, X, y, uncertainty=False).predictions, expected, atol=1e-7)
    slope = jax.jvp(lambda y: aj.fit(MODEL, X, y).coef, (y,), (X[:, 0] ** 2,))[1]
    moved = aj.fit(MODEL, X, y + 1e-7 * X[:, 0] ** 2).coef - aj.fit(MODEL, X, y).coef
    assert_allclose(slope, moved / 1e-7, atol=1e-6)


def test_what_it_cannot_do_is_named():
    with pytest.raises(ValueError, match=r"MinL1.*Logistic"):
        aj.Model(losses.Logistic(), penalties.MinL1())
    with pytest.raises(ValueError, match="MinL1 has no strength"):
        aj.tune(MODEL, *draw())


@pytest.mark.parametrize("seed", range(8))
def test_tall_data_may_be_badly_scaled(seed):
    (X, y), scales = draw(seed=seed), np.logspace(-5, 5, TALL[1])
    found = aj.fit(aj.Model(losses.Squared(), penalties.MinL1()), X * scales, y)
    assert_allclose(found.coef * scales, least_norm_solution(X, y)[:-1], rtol=1e-7)

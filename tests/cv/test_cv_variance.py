"""The variance of cross-validation, against its closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from reference import draw

import alojax as aj
from alojax import losses, penalties


def squared_error(row, theta):
    return (row[1] - row[0] @ theta) ** 2


def penalized_error(row, theta):
    return squared_error(row, theta) + theta @ theta


@pytest.mark.parametrize("general", [False, True])
def test_variances_approach_the_closed_form_for_ridge(general):
    rng, rows, S, truth = np.random.default_rng(0), 200_000, scipy.linalg.toeplitz([1, 0.5, 0.25]), np.ones(3) / 3**0.5
    X = rng.multivariate_normal(np.zeros(3), S, rows)
    model = aj.Model(losses.Squared(), penalties.Ridge(rows), intercept=False)
    model = aj.MEstimator(penalized_error, squared_error, [0, 0, 0]) if general else model
    found = aj.cv_variance(model, X, X @ truth + rng.normal(size=rows), folds=2)

    bias = -np.linalg.solve(S + np.eye(3), truth)
    v, b = 1 + bias @ S @ bias, S @ bias
    a = np.linalg.solve(S + np.eye(3), b)
    first, second, cross = 2 * v**2, 4 * (v * a @ S @ a + (a @ b) ** 2), -4 * v * a @ b
    assert_allclose([found.sigma1_squared, found.sigma2_squared, found.rho], [first, second, cross], rtol=0.03)
    assert_allclose(found.ratio, 2 * (first + second) / (first + second + 2 * cross), rtol=0.03)


def test_the_gain_is_the_number_of_folds_if_the_metric_is_what_was_minimized():
    def loss(x, theta):
        return theta["spread"] + (x - theta["mean"]) ** 2 * jnp.exp(-2 * theta["spread"]) / 2

    found = aj.cv_variance(aj.MEstimator(loss, loss, {"mean": 0, "spread": 0}), draw()[1], folds=7)
    assert_allclose(found.ratio, 7, rtol=1e-6)


def test_an_m_estimator_may_be_far_from_its_start_but_needs_a_slope():
    y = np.random.default_rng(0).normal(size=200)
    mean = aj.MEstimator(lambda x, m: (x - m) ** 2, lambda x, m: (x - m) ** 2, 0.0)
    assert_allclose(aj.cv_variance(mean, 1e6 + 1e5 * y).sigma1_squared, 1e20 * aj.cv_variance(mean, y).sigma1_squared)
    with pytest.raises(ValueError, match="no slope"):
        aj.cv_variance(aj.MEstimator(mean.train_loss, lambda x, m: 1.0 * (x > m), 0.0), y)

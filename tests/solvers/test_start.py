"""A fit as the start of another."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import alojax as aj
from alojax import kernels, losses, penalties


def data(rows=60, columns=5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 3, columns) + 2
    return X, 1.0 * (X[:, 0] - 2 + rng.normal(size=rows) > 0)


def with_outliers():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1))
    y = 5 * X[:, 0] + rng.normal(size=200) / 2
    X[:30], y[:30] = 8 + rng.normal(size=(30, 1)), rng.normal(size=30)
    return X, y, aj.fit(aj.Model(losses.Squared()), X[30:], y[30:])


def cauchy(y, z):
    return jnp.log1p((y - z) ** 2)


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (aj.Model(losses.Logistic(), penalties.Ridge(1.0), standardize=True), 5),
        (aj.Model(losses.Logistic(), penalties.Ridge(1.0)), 90),
        (aj.Model(losses.Logistic()), 5),
        (aj.Model(losses.Poisson(), penalties.Lasso(1.0, [0, 1, 1, 1, 0])), 5),
        (aj.Model(losses.Squared(), penalties.Lasso(1.0)), 5),
        (aj.Model(losses.Squared(), penalties.GroupLasso(1.0, [0, 0, 1, 1, 2])), 5),
        (aj.Model(losses.Pinball(0.3), penalties.Lasso(1.0)), 5),
        (aj.Model(losses.Logistic(), penalties.Ridge(0.1), kernel=kernels.Rbf(3.0)), 5),
    ],
)
def test_no_start_changes_a_convex_fit(model, columns):
    X, y = data(columns=columns)
    X[:, -1] = X[:, 0]
    right = aj.fit(model, X, y)
    for size in (1, 1e3):
        start = aj.fit(aj.Model(losses.Squared(), penalties.Ridge(1.0)), *data(columns=columns, seed=1), offset=0)
        start = jax.tree.map(lambda leaf, size=size: leaf * size if leaf.dtype.kind == "f" else leaf, start)
        np.testing.assert_allclose(aj.fit(model, X, y, start=start).coef, right.coef, atol=1e-6)
    np.testing.assert_allclose(aj.fit(model, X, y, start=right).coef, right.coef, atol=1e-6)


def test_a_start_picks_the_local_minimum_of_a_robust_loss():
    (X, y, start), model = with_outliers(), aj.Model(cauchy)
    assert abs(aj.fit(model, X, y).coef[0]) < 1
    risks = [estimator(model, X, y, start=start) for estimator in (aj.alo, aj.loo, aj.kfold, aj.holdout)]
    np.testing.assert_allclose([risk.fit.coef[0] for risk in risks], 5, atol=0.2)
    refits = [aj.fit(model, X, y, weights=np.arange(200) != row, start=start).predict(X)[row] for row in (0, 50)]
    np.testing.assert_allclose(risks[1].predictions[np.array([0, 50])], refits, rtol=1e-6)


def test_a_start_finds_its_columns_by_name():
    X, y, _ = with_outliers()
    frame = pd.DataFrame({"x": X[:, 0], "noise": np.cos(np.arange(200))})
    start = aj.fit(aj.Model(losses.Squared()), frame[30:], y[30:])
    assert aj.fit(aj.Model(cauchy), frame[["noise", "x"]], y, start=start).coef[1] == pytest.approx(5, abs=0.2)


def test_a_start_that_does_not_suit_is_refused():
    (X, y), model = data(), aj.Model(losses.Squared(), penalties.Ridge())
    for start, message in [
        (np.zeros(5), "must be a Fit"),
        (aj.alo(model, X, y), "Give its attribute fit"),
        (aj.fit(model, X[:, :3], y), "3 coefficients, but X has 5"),
        (aj.fit(model, X, np.c_[y, y]), "as many outputs"),
        (aj.fit(aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(1.0)), X, y), "without a kernel"),
    ]:
        with pytest.raises(ValueError, match=message):
            aj.fit(model, X, y, start=start)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("penalty", "kernel"), [(penalties.Ridge, None), (penalties.Lasso, None), (penalties.Ridge, kernels.Rbf(3.0))]
)
def test_a_traced_start_changes_no_gradient(penalty, kernel):
    X, y = data()

    def risk(strength, start):
        found = aj.alo(aj.Model(losses.Logistic(), penalty(strength), kernel=kernel), X, y, start=start)
        return found.value, found.fit

    step = jax.jit(jax.value_and_grad(risk, has_aux=True))
    (_, last), _ = step(1.0, risk(3.0, None)[1])
    (value, _), slope = step(2.0, last)
    assert value == pytest.approx(float(risk(2.0, None)[0]), rel=1e-7)
    assert slope == pytest.approx(float(risk(2.0001, None)[0] - risk(1.9999, None)[0]) / 2e-4, rel=1e-4)
    (value_from_failure, _), _ = step(2.0, jax.tree.map(lambda x: x * np.nan if x is last.coef else x, last))
    assert value_from_failure == pytest.approx(float(value), rel=1e-7)

"""The lasso and the elastic net, against scikit-learn and their optimality conditions."""

import numpy as np
import pytest
from pytest import approx
from reference import TALL, WIDE, draw, extras, lasso, lasso_violation, newton_predictions, ridge
from scipy.special import expit
from sklearn.linear_model import ElasticNet, LassoLars

import alojax as aj
from alojax import losses, penalties

pytestmark = pytest.mark.filterwarnings("ignore:The risk is unreliable. ALO may be")


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_lasso_has_the_exact_support(shape):
    for seed in range(5):
        X, y = draw(shape, seed=seed)
        for strength in (200.0, 10.0, 2.0, 0.5):
            coef = np.asarray(aj.alo(lasso(strength), X, y).fit.coef)
            expected = LassoLars(strength / len(y)).fit(X, y).coef_
            assert np.array_equal(coef != 0, abs(expected) > 1e-14)
            assert coef == approx(expected, abs=1e-9)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("seed", range(12))
def test_lasso_converges_on_hostile_columns(seed):
    rng = np.random.default_rng(seed)
    X, y = draw(WIDE if seed % 2 else TALL, seed=seed)
    if seed % 3 == 0:
        X = np.cumsum(np.cumsum(X, axis=1), axis=1)
    elif seed % 3 == 1:
        X = X * 10 ** rng.uniform(-3, 3, X.shape[1])
    else:
        X, y = 1.0 * (X > 1), np.round(y)
    X[:, 5], X[:, 6], X[:, 7] = X[:, 0], -X[:, 1], 3.0
    for share in (0.5, 1e-2, 1e-4, 1e-6):
        strength = share * abs(X.T @ (y - y.mean())).max()
        fit = aj.alo(lasso(strength), X, y).fit
        assert lasso_violation(X, np.asarray(fit.predict(X)) - y, fit.coef, strength) < 1e-6


def test_a_copied_column_changes_no_prediction():
    X, y = draw()
    X[:, 7] = 0
    expected = aj.alo(lasso(3.0), X, y)
    X[:, 7] = X[:, 0]
    assert np.asarray(aj.alo(lasso(3.0), X, y).predictions) == approx(np.asarray(expected.predictions))


def test_elastic_net_on_wide_data_with_any_size_of_support():
    X, y = draw(WIDE)
    given, sizes = extras(20), []
    for l1_ratio in (1.0, 0.5, 0.01):
        risk = aj.alo(aj.Model(losses.Squared(), penalties.ElasticNet(4.0, l1_ratio)), X, y, **given)
        weights, offset = given.values()
        expected = ElasticNet(4 / weights.sum(), l1_ratio=l1_ratio, tol=1e-14, max_iter=10**6)
        expected.fit(X, y - offset, sample_weight=weights)
        assert np.asarray(risk.fit.coef) == approx(expected.coef_, abs=1e-9)

        support, z = expected.coef_ != 0, expected.predict(X) + offset
        curvature = 4 * (1 - l1_ratio) * np.eye(support.sum())
        steps = newton_predictions(X[:, support], z, weights * (z - y), weights, curvature)
        assert np.asarray(risk.predictions) == approx(steps, abs=1e-7)
        sizes.append(support.sum())
    assert sizes[0] < 20 and sizes[-1] > 41

    pure = aj.alo(aj.Model(losses.Squared(), penalties.ElasticNet(4.0, 0.0)), X, y)
    assert pure.value == approx(float(aj.alo(ridge(4.0), X, y).value))


def test_logistic_lasso_with_factors_at_each_size_of_support():
    X, y = draw((500, 450), "binary")
    factors, sizes = np.r_[0, np.linspace(0.5, 2, 449)], []
    for strength in (20.0, 0.3):
        risk = aj.alo(aj.Model(losses.Logistic(), penalties.Lasso(strength, factors)), X, y)
        z, support = np.asarray(risk.fit.predict(X)), np.asarray(risk.fit.coef) != 0
        assert lasso_violation(X, expit(z) - y, risk.fit.coef, strength * factors) < 1e-9
        steps = newton_predictions(X[:, support], z, expit(z) - y, expit(z) * expit(-z), np.zeros([support.sum()] * 2))
        assert np.asarray(risk.predictions) == approx(steps)
        sizes.append(support.sum())
    assert sizes[0] < 100 and sizes[1] > 160

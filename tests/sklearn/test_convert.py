"""`from_sklearn` gives a model that has the estimator's solution."""

import jax
import numpy as np
import pytest
from estimator_cases import COUNTS, NEWTON, TIGHT, X, logistic, y
from numpy.testing import assert_allclose
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.kernel_ridge import KernelRidge

import alojax as aj
from alojax.sklearn import (
    from_sklearn,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough


def with_any_l1_ratio(estimator):
    """scikit-learn's generalized linear models have one from 1.10."""
    return estimator.set_params(l1_ratio=0.5, solver="newton-cd") if hasattr(estimator, "l1_ratio") else estimator


@thorough
@pytest.mark.parametrize(
    "estimator, labels, atol",
    [
        (lm.LinearRegression(), y, 1e-9),
        (lm.RidgeCV([3.0]), y, 1e-9),
        (lm.Lasso(0.01, positive=True, **TIGHT), y, 1e-7),
        (lm.Lasso(0.1, **TIGHT), y, 1e-8),
        (lm.ElasticNetCV(l1_ratio=[0.3, 0.6], alphas=3, **TIGHT), y, 1e-8),
        (logistic(C=0.3, **NEWTON), y > 0, 1e-7),
        (logistic(C=0.3, l1_ratio=0.4, solver="saga", **TIGHT), y > 0, 1e-6),
        (logistic(C=0.3, **NEWTON), np.digitize(y, [0, 2]), 1e-6),
        (with_any_l1_ratio(lm.PoissonRegressor(alpha=0.2, **NEWTON)), np.round(abs(y)), 1e-7),
        (lm.TweedieRegressor(power=1.3, alpha=0.2, **NEWTON), abs(y), 1e-7),
        (lm.QuantileRegressor(quantile=0.37, alpha=0.01), y, 1e-5),
        (KernelRidge(0.5, kernel="poly", degree=2, coef0=2), y, 1e-7),
        (svm.SVC(C=2, tol=1e-10), y > 0, 1e-4),
        (svm.SVR(C=2, kernel="linear", epsilon=0.3, tol=1e-10), y, 1e-3),
        (svm.LinearSVC(C=0.3, fit_intercept=False, **TIGHT), y > 0, 1e-6),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_converted_model_has_the_same_solution(estimator, labels, atol):
    weights = COUNTS + 1.0
    estimator.fit(X, labels, sample_weight=weights)
    with jax.enable_x64(True):
        z = np.asarray(aj.fit(from_sklearn(estimator, X, labels, weights), X, labels, weights=weights).predict(X))
    expected = getattr(estimator, "decision_function", estimator.predict)(X)
    if z.ndim == 2:
        z, expected = z - z[:, :1], expected - expected[:, :1]
    assert_allclose(
        np.exp(z) if isinstance(estimator, lm.PoissonRegressor | lm.TweedieRegressor) else z, expected, atol=atol
    )

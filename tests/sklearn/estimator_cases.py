"""Data for the tests of the estimators, and scikit-learn's fits to compare with."""

import numpy as np
from numpy.testing import assert_allclose
from reference import draw
from sklearn import linear_model as lm

X, y = draw(seed=3)
COUNTS = np.arange(60) % 3
YES_NO = np.where(draw(kind="binary", seed=3)[1], "yes", "no")
THREE = np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]
TIGHT = {"tol": 1e-12, "max_iter": 100_000}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}


def logistic(C, **settings):
    """scikit-learn 1.10 has alpha in place of C."""
    estimator = lm.LogisticRegression(**settings)
    return estimator.set_params(**{"alpha": 1 / C} if hasattr(estimator, "alpha") else {"C": C})


def assert_same_fit(ours, theirs, atol=1e-7):
    assert np.shape(ours.coef_) == np.shape(theirs.coef_) and np.shape(ours.intercept_) == np.shape(theirs.intercept_)
    assert_allclose(ours.coef_, theirs.coef_, atol=atol)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=atol)


TARGETS = np.c_[y, X[:, 5] + 0.1 * y, X[:, 0] + 3 * draw(seed=4)[1]]

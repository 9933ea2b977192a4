"""Learning curves and monotonization of repeated measures."""

from functools import partial

import jax
import numpy as np
import pytest
from pytest import approx
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import MonotonizedRegressor

rng = np.random.default_rng(0)
GROUPS = rng.permutation(np.repeat(np.arange(40), rng.integers(2, 7, 40)))
ROWS = len(GROUPS)
# Nothing can be learned but which group a row is in. The first column numbers the rows.
X = np.column_stack([1e-6 * np.arange(ROWS), rng.normal(size=(40, 60))[GROUPS]])
y = rng.normal(size=40)[GROUPS]
RIDGE = aj.Model(losses.Squared(), penalties.Ridge(0.1))


class Spy(LinearRegression):
    trained, tested = [], []

    def fit(self, X, y):
        self.trained.append(np.round(1e6 * X[:, 0]).astype(int))
        return super().fit(X, y)

    def predict(self, X):
        self.tested.append(np.round(1e6 * X[:, 0]).astype(int))
        return super().predict(X)


class ClassSpy(LogisticRegression):
    def fit(self, X, y):
        Spy.trained.append(np.round(1e6 * X[:, 0]).astype(int))
        return super().fit(X, y)


def are_whole(rows):
    return len(rows) == np.isin(GROUPS, GROUPS[rows]).sum()


def test_a_curve_is_that_of_whole_groups():
    Spy.trained.clear(), Spy.tested.clear()
    options = {"sizes": [1, 50, 51, 100], "bags": 2, "groups": GROUPS.astype(str), "metric": metrics.squared_error}
    curve, test = aj.learning_curve(Spy(), X, y, **options), Spy.tested[0]
    assert all(map(are_whole, [test, *Spy.trained])) and not np.isin(test, np.concatenate(Spy.trained)).any()
    largest = [rows for rows in Spy.trained if abs(len(rows) - 100) <= 3]
    errors = (y[test] - np.mean([LinearRegression().fit(X[k], y[k]).predict(X[test]) for k in largest], axis=0)) ** 2
    terms = np.bincount(np.unique(GROUPS[test], return_inverse=True)[1], errors - errors.mean())
    assert len(largest) == 2 and curve.risks[3] == approx(errors.mean())
    assert curve.se[3] == approx(terms.std(ddof=1) * len(terms) ** 0.5 / len(test))
    ours, theirs = (aj.learning_curve(model, X, y, **options) for model in (RIDGE, Ridge(0.1)))
    assert np.asarray(ours.risks) == approx(np.asarray(theirs.risks))


def test_default_sizes_and_weights():
    weights = np.arange(ROWS) % 5
    assert aj.learning_curve(RIDGE, X, y, weights=weights).risks[-1] < 0.3
    assert aj.learning_curve(RIDGE, X, y, weights=weights, groups=GROUPS).risks.min() > 0.5
    options = {"sizes": [ROWS - 20], "groups": GROUPS, "metric": metrics.squared_error}
    ours, theirs = (aj.learning_curve(model, X, y, **options) for model in (RIDGE, Ridge(0.1)))
    assert np.asarray(ours.risks) == approx(np.asarray(theirs.risks))


def test_groups_of_one_class_are_stratified():
    Spy.trained.clear()
    aj.learning_curve(ClassSpy(), X, y > 0.8, sizes=[18], bags=8, groups=GROUPS, metric=metrics.brier)
    assert len(Spy.trained) == 8 and all(are_whole(rows) and set(y[rows] > 0.8) == {0, 1} for rows in Spy.trained)


@pytest.mark.parametrize("options", [{}, {"steps": 1, "bags": 2}, {"blocks": 3}])
def test_monotonize_does_not_reward_memory(options):
    assert aj.monotonize(RIDGE, X, y, **options).curve.risks.min() < 0.1
    assert aj.monotonize(RIDGE, X, y, groups=GROUPS, **options).curve.risks.min() > 0.3


def test_the_estimator_trains_its_bag_on_whole_groups():
    Spy.trained.clear()
    fitted = MonotonizedRegressor(Spy(), bags=2, sizes=[30, 70]).fit(X[:, :3], X[:, 1], groups=GROUPS)
    assert fitted.size_ > 0 and all(map(are_whole, Spy.trained))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"select": "loo"}, "no test, groups"),
        ({"blocks": 30}, "test groups"),
        ({"test": np.arange(ROWS) < 30}, "not held out together"),
    ],
)
def test_what_would_split_a_group_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        aj.monotonize(RIDGE, X, y, groups=GROUPS, **options)


@pytest.mark.thorough
def test_jit_agrees_with_the_host():
    call = partial(aj.learning_curve, sizes=[30, 90], bags=2, groups=GROUPS)
    traced, host = jax.jit(call)(RIDGE, X, y), call(RIDGE, X, y)
    assert np.array([traced.risks, traced.se]) == approx(np.array([host.risks, host.se]))

"""A setting with a value per column follows its names, if it has any."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from reference import WIDE, draw, ridge_solution

import alojax as aj
from alojax import kernels, losses, penalties
from alojax.sklearn import ALORegressor

thorough = pytest.mark.thorough
X, y = draw()
FRAME, VALUES = pd.DataFrame(X, columns=list("abcdefgh")), np.arange(1.0, 9)
SHUFFLED = list("dhagcbfe")


def named(values):
    return pd.Series(values, FRAME.columns)[SHUFFLED]


def squared(penalty, kernel=None):
    return aj.Model(losses.Squared(), penalty, kernel=kernel)


@pytest.mark.parametrize(
    "factors", [named(VALUES), dict(named(VALUES)), pd.Series(VALUES)], ids=["series", "dict", "unnamed"]
)
def test_factors_follow_their_names(factors):
    fit = aj.alo(squared(penalties.Ridge(2.0, factors)), FRAME, y).fit
    assert_allclose(fit.coef, ridge_solution(X, y, np.diag(2 * VALUES))[:-1])


@thorough
def test_a_free_column_of_wide_data_follows_its_name():
    columns, labels = draw(WIDE)
    frame, factors = pd.DataFrame(columns).add_prefix("x"), 1.0 * (np.arange(50) != 3)
    fit = aj.fit(squared(penalties.Ridge(2.0, pd.Series(factors, frame.columns)[::-1])), frame, labels)
    assert_allclose(fit.coef, ridge_solution(columns, labels, np.diag(2 * factors))[:-1], atol=1e-9)


@thorough
def test_groups_follow_the_columns_and_their_factors_follow_the_groups():
    groups = named(["young"] * 3 + ["old"] * 5)
    fit = aj.fit(squared(penalties.Ridge(1.0, {"young": 2.0, "old": 50.0}, groups=groups)), FRAME, y)
    assert_allclose(fit.coef, ridge_solution(X, y, np.diag([2.0] * 3 + [50.0] * 5))[:-1])


@thorough
@pytest.mark.parametrize(
    "model",
    [
        lambda given: squared(penalties.Lasso(3.0, given(VALUES)) + penalties.Ridge(1.0, given(1 / VALUES))),
        lambda given: squared(penalties.GroupLasso(5.0, given(VALUES // 3))),
        lambda given: squared(penalties.Box(given(-VALUES / 20), given(VALUES / 10))),
        lambda given: squared(penalties.Ridge(0.1), kernels.Rbf(given(VALUES))),
    ],
    ids=["a sum", "groups", "bounds", "lengths"],
)
def test_other_settings_follow_their_names(model):
    assert_allclose(aj.fit(model(named), FRAME, y).predict(X), aj.fit(model(np.array), X, y).predict(X))


@thorough
def test_a_matrix_follows_the_names_of_its_columns():
    steps = pd.DataFrame(np.diff(np.eye(8), axis=0), columns=FRAME.columns)
    square = steps.T @ steps
    fit = aj.fit(squared(penalties.Quadratic(9.0, square.loc[SHUFFLED[::-1], SHUFFLED])), FRAME, y)
    assert_allclose(fit.coef, ridge_solution(X, y, 9 * square.to_numpy())[:-1])
    fused = aj.fit(squared(penalties.GeneralizedLasso(9.0, steps[SHUFFLED])), FRAME, y)
    assert_allclose(fused.coef, aj.fit(squared(penalties.FusedLasso(9.0)), X, y).coef, atol=1e-7)


@thorough
def test_a_tuned_model_keeps_its_names():
    tuned = aj.tune(squared(penalties.Ridge(1.0, named(VALUES))), FRAME, y)
    assert_allclose(aj.alo(tuned.model, FRAME[SHUFFLED], y).value, tuned.risk.value)
    estimator = ALORegressor(penalty=penalties.Ridge(1.0, named(VALUES))).fit(FRAME, y)
    strength = estimator.model_.penalty.strength
    assert_allclose(estimator.coef_, ridge_solution(X, y, np.diag(strength * VALUES))[:-1])


@pytest.mark.parametrize(
    "factors, columns, message",
    [
        (named(VALUES).rename({"a": "A"}), FRAME, "Ridge's factors lacks 'a' and has 'A' besides"),
        ({"a": 2.0}, FRAME, "lacks 'b', 'c', 'd' and 4 more"),
        (dict(named(VALUES)), X, "must name X's columns, which are 0, 1, 2"),
    ],
)
def test_names_that_do_not_match_are_refused(factors, columns, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(squared(penalties.Ridge(1.0, factors)), columns, y)


def test_a_record_batch_is_read_as_a_table():
    model, values = aj.Model(losses.Squared(), penalties.Ridge(1.0)), np.random.default_rng(0).normal(size=(3, 20))
    batch = pa.record_batch({"a": values[0], "b": values[1]})
    fit = aj.fit(model, batch, values[2])
    assert fit.columns == ("a", "b")
    assert_allclose(fit.predict(batch.select(["b", "a"])), fit.predict(values[:2].T))
    with pytest.raises(ValueError, match="categories"):
        aj.fit(model, pa.record_batch({"a": pa.array([1, 2] * 10).dictionary_encode()}), values[2])


@pytest.mark.parametrize("kind", [kernels.Rbf, kernels.Matern])
def test_a_kernel_can_be_replaced_and_keeps_only_the_names_that_still_hold(kind):
    named = kind(pd.Series({"a": 1.0, "b": 2.0}))
    assert dataclasses.replace(kind(), length=2.0).length == 2
    assert dataclasses.replace(named, length=2.0).names == ()
    assert dataclasses.replace(named).names == named.names != ()

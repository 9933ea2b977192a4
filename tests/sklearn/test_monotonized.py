"""`MonotonizedRegressor`, around pipelines and models."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from estimator_cases import X, y
from numpy.testing import assert_allclose
from reference import draw
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import alojax as aj
from alojax import losses, penalties
from alojax.sklearn import (
    MonotonizedRegressor,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough


@thorough
def test_monotonizing_a_pipeline_removes_its_peak():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1100, 100))).add_prefix("x").assign(site=["north", "south"] * 550)
    labels = rows.iloc[:, :100].sum(axis=1) / 4 + rng.normal(size=1100)
    base = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough"), lm.LinearRegression()
    )
    ours = MonotonizedRegressor(base, sizes=[20, 40, 60, 80]).fit(rows[:102], labels[:102])
    assert pickle.loads(pickle.dumps(ours)).score(rows[102:], labels[102:]) > 0
    assert base.fit(rows[:102], labels[:102]).score(rows[102:], labels[102:]) < -1


def test_a_bag_that_a_scorer_chose_can_be_pickled():
    ours = MonotonizedRegressor(svm.SVR(), bags=2, sizes=[20, 40], scoring="explained_variance").fit(X, y)
    assert ours.size_ > 0
    assert pickle.loads(pickle.dumps(ours)).score(X, y) == pytest.approx(get_scorer("explained_variance")(ours, X, y))


def test_a_bag_of_models_predicts_in_the_units_of_y():
    counts, model = draw(kind="count", seed=3)[1], aj.Model(losses.Poisson(), penalties.Ridge(5.0))
    ours = MonotonizedRegressor(model, bags=2, sizes=[20, 40]).fit(X, counts)
    with jax.enable_x64(True):
        bag = aj.monotonize(model, X, counts, bags=2, sizes=[20, 40], key=np.random.RandomState(0).randint(2**31 - 1))
        assert ours.size_ == bag.size > 0
        assert_allclose(ours.predict(X), np.exp(bag.predict(X)))
    for scoring in ("neg_mean_squared_error", "neg_mean_poisson_deviance"):
        ours = pickle.loads(pickle.dumps(ours.set_params(scoring=scoring).fit(X, counts)))
        assert ours.score(X, counts) == pytest.approx(get_scorer(scoring)(ours, X, counts))

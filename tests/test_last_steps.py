"""What follows a search: predictions, tables, the one-standard-error rule, and the models of nested folds."""

import numpy as np
import pandas as pd
from pytest import approx
from sklearn import linear_model

import alojax as aj
from alojax import losses, penalties

rng = np.random.default_rng(0)
X = rng.standard_t(5, size=(120, 20))
y = X[:, :3].sum(axis=1) + rng.standard_t(4, 120)
FRAME = pd.DataFrame(X).add_prefix("x")
LASSO = aj.Model(losses.Squared(), penalties.Lasso())


def test_a_tuned_model_predicts_by_name_and_with_its_offset():
    exposure, counts = np.linspace(1, 3, 120), np.round(np.exp(y / 4))
    tuned = aj.tune(aj.Model(losses.Poisson(), penalties.Ridge()), FRAME, counts, offset=np.log(exposure))
    theirs = linear_model.PoissonRegressor(alpha=float(tuned.model.penalty.strength) / exposure.sum(), tol=1e-10)
    rates = theirs.fit(X, counts / exposure, sample_weight=exposure).predict(X)
    assert np.asarray(tuned.predict(FRAME.iloc[:, ::-1], offset=0)) == approx(np.log(rates), abs=1e-5)
    assert np.asarray(tuned.predict_mean(FRAME, np.log(exposure))) == approx(rates * exposure, rel=1e-5)


def test_a_table_of_coefficients_ends_with_the_intercept():
    targets = np.c_[y, 5 - y]
    table, theirs = (
        aj.fit(aj.Model(losses.Squared()), X, targets).table(),
        linear_model.LinearRegression().fit(X, targets),
    )
    assert list(table["column"][-2:]) == ["19", "intercept"]
    assert table["coef_1"] == approx(np.append(theirs.coef_[1], theirs.intercept_[1]))
    assert len(set(aj.fit(LASSO, FRAME.rename(columns={"x0": "intercept"}), y).table()["column"])) == 21


def test_a_path_is_a_table():
    table = pd.DataFrame(aj.path(LASSO, X, y, strengths=[10.0, 60.0]).table()).set_index("strength")
    for strength, row in table.iterrows():
        model = aj.Model(losses.Squared(), penalties.Lasso(strength))
        assert row["risk"] == approx(float(aj.loo(model, X, y).value), rel=0.01)
        assert row["nonzero"] == np.count_nonzero(linear_model.Lasso(strength / 120, tol=1e-10).fit(X, y).coef_)
    assert table["se"].count() == 1 and set(table["status"]) == {"OK"}

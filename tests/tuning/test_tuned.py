"""What follows a search: predictions, tables and plots, and the names that pick what to tune."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx
from sklearn import linear_model
from sklearn.pipeline import make_pipeline

import alojax as aj
from alojax import losses, metrics, penalties, plot
from alojax.sklearn import ALOClassifier, ALORegressor, LassoALO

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


def test_names_pick_what_a_function_does():
    model = aj.Model(losses.Huber(), penalties.Ridge(1.0, np.arange(20) < 3) + penalties.Ridge(1.0, np.arange(20) >= 3))
    options = {"metric": metrics.squared_error, "uncertainty": False, "steps": 3}
    named = aj.tune(model, X, y, over=["parts", "delta"], **options)
    picked = aj.tune(model, X, y, over=lambda model: (model.penalty.parts, model.loss.delta), **options)
    assert named.history["values"].shape[1] == 3 and np.array_equal(named.history["values"], picked.history["values"])


def test_an_estimator_with_class_weights_reads_names_in_the_plain_model():
    penalty = penalties.Ridge(groups=np.arange(20) < 3)
    factors = (
        ALOClassifier(penalty=penalty, over="factors", class_weight="balanced").fit(X, y > 1).model_.penalty.factors
    )
    assert factors[0] > 5 * factors[1]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rule": "one"}, "rule is 'one'"),
        ({"over": "length"}, "'length' names 0 of the model's hyperparameters"),
        ({"over": 3}, "must be a name"),
        ({"over": []}, "holds no float array"),
        ({"over": "l1_ratio", "rule": "1se"}, "Pick the strength too"),
    ],
)
def test_a_bad_rule_or_name_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        aj.tune(aj.Model(losses.Squared(), penalties.ElasticNet()), X, y, **options)


@pytest.mark.parametrize("rule, name", [("min", "best"), ("1se", "one-SE choice")])
def test_the_risk_of_a_search_or_an_estimator_is_drawn_with_its_choice(rule, name):
    tuned, pipeline = aj.tune(LASSO, X, y, rule=rule), make_pipeline(LassoALO(rule=rule)).fit(X, y)
    general, strength = (
        ALORegressor(penalty=penalties.Lasso(), rule=rule).fit(X, y),
        float(tuned.model.penalty.strength),
    )
    for result, scale in ((tuned, 1), (pipeline, 120), (general, 1)):
        ax = plot.risk(result, ax=Figure().subplots())
        (chosen,) = (line for line in ax.lines if line.get_label().startswith(name))
        assert chosen.get_xydata()[0] == approx([strength / scale, float(tuned.risk.value)])
        assert len(ax.lines[0].get_xdata()) == len(tuned.history["risk"])
    with pytest.raises(ValueError, match="Pass a fitted estimator"):
        plot.risk(LassoALO())

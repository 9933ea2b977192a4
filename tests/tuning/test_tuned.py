"""What follows a search: predictions, tables, the one-standard-error rule, and the models of nested folds."""

import pickle
from functools import partial

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
import standard_errors
from matplotlib.figure import Figure
from pytest import approx
from sklearn import linear_model, model_selection
from sklearn.pipeline import make_pipeline

import alojax as aj
from alojax import losses, metrics, penalties, plot
from alojax.sklearn import ALOClassifier, ALORegressor, LassoALO, LogisticRegressionALO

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


def at(model, strength):
    return eqx.tree_at(lambda model: model.penalty.strength, model, np.asarray(strength, float))


@pytest.mark.parametrize(
    "model, labels, options",
    [
        (LASSO, y, {}),
        (aj.Model(losses.Squared(), penalties.Ridge()), y, {"groups": np.arange(120) // 3}),
        (aj.Model(losses.Logistic(), penalties.Ridge()), y > 0, {"weights": 1 + np.arange(120) % 3}),
        (aj.Model(losses.Logistic(), penalties.ElasticNet()), y > 0, {}),
    ],
)
def test_one_se_is_the_strongest_penalty_that_refits_put_within_the_bound(model, labels, options):
    least = aj.tune(model, X, labels, **options)
    simple = aj.tune(model, X, labels, rule="1se", uncertainty=False, **options)
    bound, strength = float(least.risk.value + least.risk.se), float(simple.model.penalty.strength)
    exact = [float(aj.loo(at(model, strength * factor), X, labels, **options).value) for factor in (1, 1.25, 2, 10)]
    assert simple.risk.value <= bound and simple.risk.value == approx(exact[0], rel=0.01)
    assert min(exact[1:]) > bound and "one standard error" in repr(simple)


def test_one_se_of_an_auc_goes_by_its_own_error():
    model, alphas = aj.Model(losses.Logistic(), penalties.Lasso()), np.geomspace(30, 1, 12)
    least, simple = (aj.tune(model, X, y > 0, metric=metrics.auc, rule=rule) for rule in ("min", "1se"))
    se = float(least.risk.rescore(metrics.auc).se)
    assert 0 < least.risk.value - simple.risk.value <= se
    with pytest.warns(aj.ReliabilityWarning, match="pooled AUC"):
        stronger = aj.loo(at(model, 1.25 * simple.model.penalty.strength), X, y > 0, metric=metrics.auc)
    assert least.risk.value - stronger.value > se
    best, listed = (
        LogisticRegressionALO(alphas=alphas, l1_ratios=1, scoring="roc_auc", rule=rule).fit(X, y > 0)
        for rule in ("min", "1se")
    )
    assert listed.alpha_ == approx(alphas[best.risks_ >= best.risk_ - se].max()) and listed.alpha_ > best.alpha_


def test_one_se_needs_a_standard_error():
    with pytest.raises(ValueError, match="this risk has none"):
        aj.tune(LASSO, X, y, rule="1se", estimator=partial(aj.holdout, test=np.arange(120) == 7))


def test_one_se_may_leave_every_column_out():
    with pytest.warns(aj.ReliabilityWarning, match="by a standard error"):
        simple = aj.tune(LASSO, X, X[:, 0] / 5 + np.random.default_rng(1).normal(size=120), rule="1se")
    assert simple.limit == "strongest" and not simple.fit.coef.any()


def test_one_se_scales_the_picked_strengths_together():
    model = aj.Model(losses.Squared(), penalties.Ridge(groups=np.arange(20) < 3))
    least, simple = (aj.tune(model, X, y, over="factors", rule=rule) for rule in ("min", "1se"))
    growth = np.asarray(simple.model.penalty.factors / least.model.penalty.factors)
    assert growth[0] > 2 and growth[0] == approx(growth[1]) and simple.model.penalty.strength == 1
    assert simple.risk.value == approx(float(aj.loo(simple.model, X, y).value))
    assert 0.85 < (simple.risk.value - least.risk.value) / least.risk.se < 1.01


def test_the_estimators_take_the_rule():
    least, simple = (LassoALO(rule=rule).fit(X, y) for rule in ("min", "1se"))
    assert simple.alpha_ * 120 == approx(float(aj.tune(LASSO, X, y, rule="1se").model.penalty.strength))
    listed = LassoALO(alphas=np.geomspace(1, 0.01, 20), rule="1se").fit(X, y)
    best = LassoALO(alphas=listed.alphas_).fit(X, y)
    assert listed.alpha_ == approx(listed.alphas_[listed.risks_ <= best.risk_ + best.risk_se_].max())
    assert listed.coef_ == approx(linear_model.Lasso(listed.alpha_, tol=1e-12).fit(X, y).coef_, abs=1e-8)
    assert listed.df_ < best.df_ and simple.alpha_ > least.alpha_
    residuals = model_selection.cross_val_predict(linear_model.Lasso(listed.alpha_ * 120 / 119), X, y, cv=120) - y
    assert listed.risk_se_ == approx(standard_errors.of_squared_error(X[:, listed.coef_ != 0], residuals, 0), rel=0.01)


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


def test_nested_keeps_what_each_fold_chose():
    folds = np.arange(120) % 3
    found = pickle.loads(pickle.dumps(aj.nested(LASSO, FRAME, y, folds=folds, rule="1se")))
    for fold, (model, fit) in enumerate(zip(found.models, found.fits, strict=True)):
        train = folds != fold
        alone = aj.tune(LASSO, X[train], y[train], rule="1se")
        assert model.penalty.strength == approx(float(alone.model.penalty.strength), rel=0.1)
        assert np.asarray(fit.coef) == approx(np.asarray(aj.fit(model, X[train], y[train]).coef), abs=1e-7)
        assert np.asarray(fit.predict_mean(FRAME.iloc[~train, ::-1])) == approx(np.asarray(found.predictions)[~train])


def test_a_lambda_does_not_keep_a_nested_risk_from_being_saved():
    found = aj.nested(aj.Model(lambda y, z: (y - z) ** 2, penalties.Ridge()), X, y, folds=2)
    assert len(found.models) == 2 and pickle.loads(pickle.dumps(found)).value == found.value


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

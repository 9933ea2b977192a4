"""The one-standard-error rule, against refits."""

from functools import partial

import equinox as eqx
import numpy as np
import pytest
import standard_errors
from pytest import approx
from sklearn import linear_model, model_selection

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import LassoALO, LogisticRegressionALO

rng = np.random.default_rng(0)
X = rng.standard_t(5, size=(120, 20))
y = X[:, :3].sum(axis=1) + rng.standard_t(4, 120)
LASSO = aj.Model(losses.Squared(), penalties.Lasso())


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

"""Labels of several columns, against statsmodels and against the same model on one label per row."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from reference import approx, lasso, ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import ALORegressor

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
trials = rng.integers(1, 8, 60)
won = rng.binomial(trials, 1 / (1 + np.exp(X[:, 1] - X[:, 0])))
outcomes = np.c_[won, trials - won]


def exposed(y, z):
    return y[1] * jnp.exp(z) - y[0] * z


def test_binomial_matches_statsmodels_also_from_a_frame():
    right = sm.GLM(outcomes, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-12)
    fit = aj.fit(aj.Model(losses.Binomial()), X, pd.DataFrame(outcomes, columns=["won", "lost"]))
    assert np.r_[fit.intercept, fit.coef] == approx(right.params, abs=1e-8)
    assert np.asarray(fit.predict_mean(X)) == approx(right.fittedvalues, abs=1e-8)


@pytest.mark.parametrize("model", [ridge, lasso])
@pytest.mark.parametrize("estimator", [aj.alo, aj.loo])
def test_a_binomial_row_is_a_group_of_logistic_rows(model, estimator):
    rows = np.repeat(np.arange(60), trials)
    labels = np.concatenate([np.repeat([1, 0], each) for each in outcomes])
    risk = estimator(model(3.0, losses.Binomial()), X, outcomes)
    grouped = estimator(model(3.0, losses.Logistic()), X[rows], labels, groups=rows)
    assert np.asarray(risk.predictions)[rows] == approx(np.asarray(grouped.predictions), abs=1e-7)
    assert risk.value == approx(float(grouped.value) * trials.mean(), rel=1e-7)


def test_a_users_loss_and_metric_get_a_row_of_labels():
    y, own = np.c_[won, trials], aj.Model(exposed, penalties.Ridge(groups=[0, 0, 1, 1]))
    built_in, given = aj.Model(losses.Poisson(), own.penalty), {"offset": np.log(trials)}
    risk = aj.alo(own, X, y, metric=lambda y, z: (y[0] - y[1] * jnp.exp(z)) ** 2)
    assert risk.value == approx(float(aj.alo(built_in, X, won, metric=metrics.squared_error, **given).value))
    tuned = aj.tune(own, X, y, over=lambda model: model.penalty.factors)
    other = aj.tune(built_in, X, won, over=lambda model: model.penalty.factors, **given)
    assert np.asarray(tuned.fit.coef) == approx(np.asarray(other.fit.coef), abs=5e-3)


def test_a_loss_with_a_kink_takes_them_too():
    def prox(y, v, t):
        return v + jnp.clip(y[0] - v, -t * y[1], t * y[1])

    own = ridge(2.0, losses.Custom(lambda y, z: y[1] * abs(y[0] - z), prox=prox))
    target = X[:, 0] + np.cos(np.arange(60))
    expected = aj.fit(ridge(2.0, losses.Absolute()), X, target, weights=trials)
    assert np.asarray(aj.fit(own, X, np.c_[target, trials]).coef) == approx(np.asarray(expected.coef), abs=1e-6)


@pytest.mark.parametrize(
    "loss, y, metric, message",
    [
        (losses.Binomial(), np.c_[won, won - trials], None, "failures must be .* at least 0.*trials less"),
        (losses.Binomial(), won, None, r"2 columns \(successes, failures\)"),
        (losses.Logistic(), won / trials, None, "Binomial"),
        (losses.Logistic(), outcomes, None, "Binomial"),
        (losses.Binomial(), outcomes, metrics.squared_error, "one label per row"),
        (losses.Binomial(), outcomes, losses.Logistic(), "one label per row"),
        (lambda y, z: (y[2] - z) ** 2, outcomes, None, "past the end of y, which has length 2"),
        (lambda y, z: (y - z) ** 2, outcomes, None, r"must return a scalar.*y of shape \(2,\)"),
    ],
)
def test_bad_labels_are_named(loss, y, metric, message):
    with pytest.raises(ValueError, match=message):
        aj.alo(ridge(1.0, loss), X, y, metric=metric)


def test_a_category_with_no_successes_is_named():
    level = np.arange(60) < 5
    with pytest.warns(aj.ConvergenceWarning, match="separable from the rest by column 4"):
        aj.fit(aj.Model(losses.Binomial()), np.c_[X, level], np.where(level[:, None], [0, 3], outcomes))


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, lambda y: pd.DataFrame(y).to_records(index=False)])
@pytest.mark.parametrize("loss", [losses.Binomial(), losses.Cox(), losses.Weibull()])
def test_columns_with_the_documented_names_are_read_by_name(loss, table):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), np.c_[rng.integers(1, 9, 40), rng.random(40) < 0.7]
    first, second = loss.label_columns.names
    model, right = aj.Model(loss), np.asarray(aj.fit(aj.Model(loss), X, y).coef)
    assert np.asarray(aj.fit(model, X, table({second: y[:, 1], first: y[:, 0]})).coef) == approx(right)
    assert np.asarray(aj.fit(model, X, table({second: y[:, 0], "other": y[:, 1]})).coef) == approx(right)
    spread = aj.shard_rows(X, table({second: y[:, 1], first: y[:, 0]}))
    assert np.asarray(spread["y"][:40]) == approx(y)


def test_the_regressor_and_the_concordance_read_them_by_name_too():
    swapped = pd.DataFrame({"failures": trials - won, "successes": won})
    named, plain = (ALORegressor(losses.Binomial()).fit(X, y) for y in (swapped, outcomes))
    assert named.coef_ == approx(plain.coef_) and named.score(X, swapped) == approx(plain.score(X, outcomes))
    swapped = pd.DataFrame({"event": won > 0, "time": trials})
    assert metrics.concordance(swapped, X[:, 0]) == metrics.concordance(np.c_[trials, won > 0], X[:, 0])

"""A search over many hyperparameters on few rows, against the true risk."""

import pickle
from functools import partial

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import ridge
from sklearn.model_selection import TimeSeriesSplit

import alojax as aj
from alojax import kernels, losses, metrics, penalties
from alojax._tuning.joint import joint_search


def problem(rows, columns, active, seed=0):
    """X, y, and a function that gives a fit's true risk."""
    rng, truth = np.random.default_rng(seed), (np.arange(columns) < active) / active**0.5
    X = rng.normal(size=(rows, columns))
    return X, X @ truth + rng.normal(size=rows), lambda fit: 1 + np.sum((fit.coef - truth) ** 2) + fit.intercept**2


@pytest.mark.parametrize("shape, most", [((100, 40, 40), 1.02), ((40, 60, 10), 1.02), ((100, 40, 3), 0.9)])
def test_it_does_no_harm_and_keeps_the_gain(shape, most):
    found = []
    for seed in range(4):
        X, y, true_risk = problem(*shape, seed)
        many, one = aj.tune(ridge(), X, y, over="factors"), aj.tune(ridge(), X, y)
        assert_allclose(many.risk.value, aj.alo(many.model, X, y).value)
        # The luck of the sample is common to both risks, and cancels in their ratio.
        found.append([true_risk(many.fit) / true_risk(one.fit), (many.risk.value + many.optimism) / one.risk.value])
    true, reported = np.mean(found, axis=0)
    assert true < most and abs(reported - true) < 0.08


def test_compare_allows_for_the_optimism_by_any_metric():
    X, y, _ = problem(100, 40, 3)
    many, one = aj.tune(ridge(), X, y, over="factors"), aj.tune(ridge(), X, y)
    risk, plain = pickle.loads(pickle.dumps(many.risk)), aj.compare(many.model, one.model, X, y)
    assert many.optimism > 0.02 and risk.reliable
    assert_allclose(aj.compare(risk, one.risk).value, plain.value + many.optimism, rtol=1e-5)
    assert_allclose(aj.compare(one.risk, risk).value, -plain.value - many.optimism, rtol=1e-5)
    assert_allclose(aj.compare(risk, one.risk, metric=metrics.r2).value, -(plain.value + many.optimism) / y.var(), 1e-5)
    assert_allclose(aj.tune(ridge(), X, y, over="factors", metric=metrics.r2).optimism, -many.optimism / y.var(), 0.1)


def test_the_intervals_of_a_wide_model_cover():
    X, y, _ = problem(1060, 100, 10)
    low, high = aj.prediction_interval(aj.tune(ridge(), X[:60], y[:60], over="factors").model, X[:60], y[:60], X[60:])
    assert np.mean((low <= y[60:]) & (y[60:] <= high)) > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": partial(aj.kfold, folds=np.arange(120) // 20)},
        {"estimator": partial(aj.kfold, folds=TimeSeriesSplit(5))},
        {"estimator": partial(aj.kfold, folds=3), "groups": np.arange(120) // 4},
        pytest.param({"groups": np.arange(120) // 4}, marks=pytest.mark.thorough),
        pytest.param({"neighbors": 3}, marks=pytest.mark.thorough),
    ],
    ids=["given folds", "in time", "folds of groups", "groups", "neighbors"],
)
@pytest.mark.filterwarnings("ignore:The best strength")
def test_its_folds_keep_together_what_the_risk_does(options):
    # Each row comes four times, so folds that split the copies would reward a search for fitting the noise.
    X, y, true_risk = problem(30, 20, 20, seed=1)
    X, y = np.repeat(X, 4, axis=0), np.repeat(y, 4)
    many, one = (aj.tune(ridge(), X, y, over=over, **options) for over in ("factors", None))
    assert true_risk(many.fit) < 1.05 * true_risk(one.fit) and many.risk.value + many.optimism > 0.85 * one.risk.value


def test_it_is_skipped_at_twenty_rows_each(monkeypatch):
    monkeypatch.delattr(joint_search, "choose_stage")
    X, y, _ = problem(100, 5, 2)
    repeated = aj.tune(ridge(), X[:50].repeat(2, axis=0), y[:50].repeat(2), over="factors")
    counted = aj.tune(ridge(), X[:50], y[:50], over="factors", weights=np.full(50, 2), frequency=True)
    assert_allclose([counted.risk.value, counted.optimism], [repeated.risk.value, repeated.optimism], rtol=0.01)
    with pytest.raises(NameError, match="choose_stage"):
        aj.tune(ridge(), X, y, over="factors", weights=np.arange(100) > 0)


def test_an_optimizer_runs_unguarded_and_its_risk_says_so():
    X, y, _ = problem(60, 30, 30)
    one = aj.tune(ridge(), X, y)
    with pytest.warns(aj.ReliabilityWarning, match="unguarded"):
        many = aj.tune(ridge(), X, y, over="factors", optimizer=optax.adam(0.3), steps=40)
    assert many.risk.value < 0.8 * one.risk.value and "unguarded" in repr(many.risk)
    assert not (
        many.risk.reliable or many.risk.rescore(metrics.r2).reliable or aj.compare(many.risk, one.risk).reliable
    )


def test_a_pooled_metric_need_not_take_weights():
    X, y, true_risk = problem(100, 40, 3)
    root = metrics.Pooled(lambda y, z: ((y - z) ** 2).mean() ** 0.5)
    assert true_risk(aj.tune(ridge(), X, y, over="factors", metric=root).fit) < true_risk(aj.tune(ridge(), X, y).fit)


def test_a_fold_that_holds_a_whole_class_is_left_out():
    X = problem(40, 6, 1)[0]
    y, model = X[:, 0] > np.sort(X[:, 0])[-4], ridge(loss=losses.Logistic())
    tuned = aj.tune(model, X, y, over="factors", estimator=partial(aj.holdout, test=0.4))
    assert_allclose(tuned.risk.value, aj.holdout(tuned.model, X, y, test=0.4).value)
    one = aj.tune(model, X, y, estimator=partial(aj.holdout, test=0.4))
    assert tuned.risk.value <= tuned.risk.value + tuned.optimism <= 1.001 * one.risk.value


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_lengths_per_column_come_near_a_gaussian_process():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    found = []
    for rng in map(np.random.default_rng, range(4)):
        X = rng.uniform(-2, 2, size=(2120, 10))
        y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2 + 0.3 * rng.normal(size=2120)
        model = aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(np.ones(10)))
        ours = aj.tune(model, X[:120], y[:120], over=["strength", "length"])
        theirs = GaussianProcessRegressor(1.0 * RBF(np.ones(10)) + WhiteKernel()).fit(X[:120], y[:120])
        found.append([np.mean((each.predict(X[120:]) - y[120:]) ** 2) for each in (ours, theirs)])
    assert np.divide(*np.mean(found, axis=0)) < 1.5

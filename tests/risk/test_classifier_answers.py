"""Held-out means, their table and their picture, and prediction sets, against a refit without each row."""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse, special
from sklearn import datasets, linear_model, model_selection

import alojax as aj
from alojax import losses, metrics, penalties, plot
from alojax._cv import prediction_set
from alojax._inputs import sizes
from alojax.sklearn import ALOClassifier, LogisticRegressionALO

ROWS = 59
rng = np.random.default_rng(0)
X, NEW = np.split(rng.normal(size=(ROWS + 40, 3)), [ROWS])
LATENT = 1.5 * X[:, 0] + rng.logistic(size=ROWS)
BINARY, THREE, COUNTS = 1 * (LATENT > 0), np.digitize(LATENT, [-1, 1]), rng.poisson(np.exp(X[:, 0] / 2))
PEER = linear_model.LogisticRegression(C=0.5, tol=1e-10)


def ridge(loss):
    return aj.Model(loss, penalties.Ridge(2.0))


def softmax_or_logistic(y):
    return ridge(losses.Logistic() if y.max() == 1 else losses.Multinomial(3))


@functools.cache
def peers_held_out(classes):
    y, splitter = BINARY if classes == 2 else THREE, model_selection.LeaveOneOut()
    return model_selection.cross_val_predict(PEER, X, y, cv=splitter, method="predict_proba")


@pytest.fixture
def ax():
    plt.switch_backend("agg")
    yield plt.subplots()[1]
    plt.close("all")


def points(ax):
    return next(line for line in ax.lines if line.get_label() == "held out").get_xydata()


def test_means_and_tables_of_classes_are_those_of_refits():
    binary, right = aj.loo(ridge(losses.Logistic()), X, BINARY), peers_held_out(2)
    assert binary.means == approx(right[:, 1], abs=1e-6)
    assert list(table := binary.table()) == ["row", "y", "class", "mean", "metric", "leverage"]
    assert (table["class"] == right.argmax(axis=1)).all() and table["leverage"] == approx(np.asarray(binary.leverage))

    risk, right = aj.loo(ridge(losses.Multinomial(3)), X, THREE), peers_held_out(3)
    table, own = pd.DataFrame(risk.table()), right[np.arange(ROWS), THREE]
    assert risk.means == approx(right, abs=1e-6) and (table["class"] == right.argmax(axis=1)).all()
    assert table["probability"].to_numpy() == approx(own, abs=1e-6)
    assert table.sort_values("metric")["row"].iloc[-1] == own.argmin()


@pytest.mark.parametrize("estimate", [aj.alo, aj.kfold, aj.holdout, lambda *arguments: aj.tune(*arguments).risk])
def test_every_estimator_has_means_and_a_table(estimate):
    risk = estimate(ridge(losses.Poisson()), X, COUNTS)
    assert risk.means == approx(np.exp(risk.predictions), nan_ok=True)
    assert risk.table()["mean"] == approx(risk.means, nan_ok=True)
    assert np.nanmean(risk.table()["metric"]) == approx(risk.value)

    risk = estimate(ridge(losses.Ordinal(3)), X, THREE)
    below = special.expit(risk.shared - risk.predictions[:, None])
    assert risk.means == approx(np.diff(below, prepend=0, append=1), nan_ok=True)
    assert (np.isnan(risk.table()["class"]) == np.isnan(risk.predictions)).all()


def test_a_table_follows_the_loss_the_metric_and_the_box():
    by_auc = aj.kfold(model := ridge(losses.Logistic()), X, BINARY, metric=metrics.auc)
    assert by_auc.table()["metric"] == approx(np.asarray(aj.kfold(model, X, BINARY).pointwise))
    times = aj.alo(ridge(losses.Cox()), X, np.c_[np.exp(LATENT), BINARY | (X[:, 1] > 0)])
    assert list(times.table()) == ["row", "time", "event", "prediction", "metric", "leverage"]
    assert {"y_1", "mean_1"} <= set(aj.alo(ridge(losses.Squared()), X, np.c_[LATENT, COUNTS]).table())
    margins = aj.kfold(ridge(losses.SquaredHinge()), X, BINARY)
    assert (margins.table()["class"] == (margins.predictions > 0)).all()

    folds = model_selection.KFold(3)
    right = model_selection.cross_val_predict(PEER, X, THREE, cv=folds, method="predict_proba")
    assert aj.kfold(PEER, X, THREE, folds=folds, metric=metrics.log_loss).means == approx(right)
    labels = aj.kfold(PEER, X, THREE, folds=folds, metric=metrics.error_rate)
    assert (labels.table()["class"] == right.argmax(axis=1)).all()
    for risk, message in ((times, "no mean"), (margins, "no mean"), (labels, "no probabilities")):
        with pytest.raises(ValueError, match=message):
            _ = risk.means


@pytest.mark.parametrize("y", [BINARY, THREE], ids=["binary", "three"])
def test_a_set_has_the_classes_that_reach_the_held_out_quantile(y):
    own = peers_held_out(y.max() + 1)[np.arange(ROWS), y]
    right = PEER.fit(X, y).predict_proba(NEW) >= np.sort(own)[::-1][48 - 1]  # 0.8 of 59 + 1 rows
    found = aj.prediction_set(softmax_or_logistic(y), X, y, NEW, 0.8, tol=0)
    assert found.dtype == bool and (found == right).all()
    frames = pd.DataFrame(X, columns=list("abc")), y[:, None], pd.DataFrame(NEW[:, ::-1], columns=list("cba"))
    assert (aj.prediction_set(softmax_or_logistic(y), *frames, 0.8, tol=0) == right).all()
    assert (aj.prediction_set(softmax_or_logistic(y), X, list(y), sparse.csr_array(NEW), 0.8) != right).sum() <= 1


def test_sets_of_counted_rows_are_those_of_the_repeated_rows():
    model, counts = ridge(losses.Logistic()), np.arange(ROWS) % 3
    repeated = aj.prediction_set(model, X.repeat(counts, axis=0), BINARY.repeat(counts), NEW, tol=0)
    assert (aj.prediction_set(model, X, BINARY, NEW, weights=counts, frequency=True, tol=0) == repeated).all()


def test_ordered_classes_get_ranges():
    y = np.digitize(LATENT, np.quantile(LATENT, [0.45, 0.52]))  # The middle class is never likely.
    found = np.asarray(aj.prediction_set(ridge(losses.Ordinal(3)), X, y, NEW))
    assert (found[:, 0] & found[:, 2]).any() and (found[:, 1] >= found[:, 0] & found[:, 2]).all()
    assert not found.all(axis=1).all()


def test_sets_cover_fresh_rows_of_real_data():
    features, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    features, y = features[order] / 16, y[order] % 2
    found = aj.prediction_set(ridge(losses.Logistic()), features[:900], y[:900], features[900:], 0.95)
    assert np.asarray(found)[np.arange(897), y[900:]].mean() == approx(0.95, abs=0.02)


def test_rows_near_the_threshold_are_refitted_if_their_steps_are_approximate(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 8
    features = rng.normal(size=(8, 60))[y] / 3 + rng.normal(size=(400, 60))
    model, found = aj.Model(losses.Multinomial(8), penalties.Ridge(20.0)), []

    def recorded(*arguments, **options):
        found.append(aj.kfold(*arguments, **options))
        return found[0]

    for name in ("_FEW_COORDINATES", "_PRODUCTS_PER_HESSIAN"):
        monkeypatch.setattr(sizes, name, 0)
    monkeypatch.setattr(prediction_set, "kfold", recorded)
    aj.prediction_set(model, features, y, features[:1], 0.8, tol=0.05)
    approximate = np.asarray(aj.loo(model, features, y, tol=0.05).pointwise)
    ranks = np.argsort(np.argsort(approximate))[~np.isnan(found[0].pointwise)] / 400
    assert 10 < len(ranks) <= 41 and np.all(abs(ranks - 0.8) < 0.055)


def test_a_failed_fit_excludes_no_class():
    with pytest.warns(aj.ConvergenceWarning):
        assert aj.prediction_set(aj.Model(losses.Logistic()), X, X[:, 0] > 0, NEW).all()


@pytest.mark.parametrize(
    "loss, y, options, message",
    [
        (losses.Poisson(), COUNTS, {}, "prediction_interval"),
        (losses.Hinge(), BINARY, {}, "no probabilities"),
        (lambda y, z: (y - z) ** 2, LATENT, {}, "for a prediction set"),
        (losses.Logistic(), BINARY, {"level": 0.99}, "at least 99 rows"),
        (losses.Logistic(), BINARY, {"groups": np.arange(ROWS) % 5}, "at least 9 groups"),
        (losses.Logistic(), BINARY, {"level": 90}, "between 0 and 1"),
        (losses.Logistic(), BINARY, {"offset": X[:, 1]}, "offset_new"),
    ],
)
def test_sets_are_refused(loss, y, options, message):
    with pytest.raises(ValueError, match=message):
        aj.prediction_set(ridge(loss), X, y, NEW, **options)


@pytest.mark.thorough
def test_sets_and_means_are_traced():
    def sets(strength):
        return aj.prediction_set(aj.Model(losses.Ordinal(3), penalties.Ridge(strength)), X, THREE, NEW, tol=None)

    def risk(strength):
        return aj.alo(aj.Model(losses.Multinomial(3), penalties.Ridge(strength)), X, THREE)

    assert (jax.jit(sets)(2.0) == sets(2.0)).all()
    assert jax.vmap(risk)(jnp.array([2.0, 5.0])).means[1] == approx(np.asarray(risk(5.0).means), abs=1e-6)
    with pytest.raises(ValueError, match="tol=None"):
        jax.jit(lambda new: aj.prediction_set(ridge(losses.Logistic()), X, BINARY, new))(NEW)


@pytest.mark.parametrize("y", [BINARY, THREE], ids=["binary", "three"])
def test_classifiers_keep_their_held_out_probabilities(y):
    names, right = np.array(["c", "b", "a"])[y], peers_held_out(y.max() + 1)[:, ::-1]
    assert LogisticRegressionALO(Cs=[1e-4, 0.5], tol=0).fit(X, names).held_out_proba_ == approx(right, abs=1e-6)
    tuned = LogisticRegressionALO().fit(X, names)
    assert -np.log(tuned.held_out_proba_[names[:, None] == tuned.classes_]).mean() == approx(tuned.risk_)


def test_held_out_probabilities_follow_the_sorted_classes_of_an_ordinal_loss():
    names = pd.Categorical.from_codes(THREE, ["low", "middle", "high"], ordered=True)
    tuned = ALOClassifier(losses.Ordinal(3)).fit(X, names)
    assert -np.log(tuned.held_out_proba_[np.asarray(names)[:, None] == tuned.classes_]).mean() == approx(tuned.risk_)
    assert not hasattr(tuned.set_params(loss=losses.SquaredHinge()).fit(X, BINARY), "held_out_proba_")


def test_calibration_draws_the_means_of_its_bins(ax):
    weights, targets = 1 + np.arange(ROWS) % 3, np.c_[COUNTS, LATENT]
    risk = aj.alo(ridge(losses.Squared()), X, targets, weights=weights)
    right = [np.average(each[:, 1], weights=weights) for each in (risk.means, targets)]
    assert points(plot.calibration(risk, ax=ax, bins=1, output=1)) == approx(np.array([right]))
    with pytest.raises(ValueError, match="2 targets"):
        plot.calibration(risk)
    with pytest.raises(ValueError, match="below 2"):
        plot.calibration(risk, output=2)

    risk, chances = aj.loo(ridge(losses.Multinomial(3)), X, THREE), peers_held_out(3)
    right = [chances.max(axis=1).mean(), (chances.argmax(axis=1) == THREE).mean()]
    assert points(plot.calibration(risk, bins=1)) == approx(np.array([right]), abs=1e-6)
    assert len(drawn := points(plot.calibration(risk, bins=3, output=2))) == 3 and (np.diff(drawn, axis=0) > 0).all()
    with pytest.raises(ValueError, match="Censored"):
        plot.calibration(aj.alo(ridge(losses.Cox()), X, np.c_[np.exp(LATENT), np.ones(ROWS)]))


def test_calibration_keeps_rows_of_the_same_x_together(ax):
    level = np.arange(600) % 2
    y = np.random.default_rng(0).random(600) < 0.3 + 0.4 * level
    shares = np.array([y[level == each].mean() for each in (0, 1)])
    risk = aj.alo(aj.Model(losses.Logistic()), level[:, None], y)
    assert points(plot.calibration(risk, ax=ax)) == approx(np.c_[shares, shares], abs=1e-3)
    table = aj.alo(aj.Model(losses.Binomial()), [[0], [0], [1], [1]], [[3, 7], [3, 7], [14, 6], [7, 3]])
    assert points(plot.calibration(table)) == approx(np.array([[0.3, 0.3], [0.7, 0.7]]), abs=1e-6)

"""Cox's model with strata, delayed entry and start-stop rows, against statsmodels, definitions and refits."""

import pickle
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from reference import approx, lasso, ridge
from scipy import special
from sksurv.datasets import load_whas500

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import ALORegressor

ROWS, STRATIFIED = 90, losses.Cox(strata=True)
rng = np.random.default_rng(0)
X, stratum = rng.normal(size=(ROWS, 3)), rng.integers(3, size=ROWS) * 10 - 5
start = rng.integers(0, 8, ROWS) / 4  # on the grid of the times, so that rows enter just as others have events
stop = start + np.ceil(4 * rng.exponential(np.exp(stratum / 20 - X[:, 0]))) / 4
event = rng.random(ROWS) < 0.75
weights, offset = rng.uniform(0.5, 2, ROWS) * (np.arange(ROWS) % 9 != 4), np.cos(np.arange(ROWS)) / 3
y = np.c_[start, stop, event, stratum]
LAYOUTS = {"entry": [0, 1, 2], "strata": [1, 2, 3], "both": [0, 1, 2, 3]}


def laid_out(layout, ties="efron"):
    """The loss, its y, and the same with all four columns."""
    columns = LAYOUTS[layout]
    return losses.Cox(ties, strata=3 in columns), y[:, columns], np.where(np.isin(range(4), columns), y, -1)


def risk_sets(y, weights):
    """For each stratum and time of events: those events, and the rows at risk."""
    start, stop, event, stratum = y.T
    for time, label in np.unique(y[(event > 0) & (weights > 0)][:, [1, 3]], axis=0):
        at_risk = (stratum == label) & (start < time) & (time <= stop) & (weights > 0)
        yield at_risk & (stop == time) & (event > 0), at_risk


def by_definition(y, z, weights, ties="efron"):
    """Minus the log partial likelihood."""
    z, total = np.asarray(z), 0
    for tied, at_risk in risk_sets(y, weights):
        total -= weights[tied] @ z[tied]
        for share in np.arange(tied.sum()) / tied.sum() * (ties == "efron"):
            total += weights[tied].mean() * special.logsumexp(z[at_risk], b=(weights * (1 - share * tied))[at_risk])
    return total


def concordance(y, z, weights):
    z, found = np.asarray(z), np.zeros(2)
    for tied, at_risk in risk_sets(y, weights):
        pairs = np.outer(weights * tied, weights * (at_risk & ~tied))
        found += np.sum(pairs * (1 + np.sign(z[:, None] - z)) / 2), pairs.sum()
    return found[0] / found[1]


def by_statsmodels(X, y, ties="efron", offset=None):
    """It has a row at risk at its time of entry too."""
    peer = sm.PHReg(y[:, 1], X, y[:, 2], np.maximum(y[:, 0] + 1e-6, 0), y[:, 3], offset=offset, ties=ties)
    return peer.fit().params


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fits_and_risks_follow_statsmodels_and_the_definition(layout, ties):
    loss, labels, whole = laid_out(layout, ties)
    fit = aj.fit(aj.Model(loss), X, labels, offset=offset)
    assert np.asarray(fit.coef) == approx(by_statsmodels(X, whole, ties, offset), abs=1e-7)

    risk = aj.alo(ridge(2.0, loss), X, labels, weights=weights, offset=offset)
    z = np.asarray(risk.fit.predict(X, offset))
    ends = [[by_definition(whole, z + step * column, weights, ties) for step in (1e-6, -1e-6)] for column in X.T]
    assert np.subtract(*np.transpose(ends)) / 2e-6 == approx(-2 * np.asarray(risk.fit.coef), abs=1e-6)
    assert risk.value == approx(by_definition(whole, risk.predictions, weights, ties) / weights.sum())
    assert risk.score(metrics.concordance) == approx(concordance(whole, risk.predictions, weights))


@pytest.mark.parametrize("penalized", [ridge, lasso])
@pytest.mark.parametrize("groups", [None, np.arange(ROWS) // 2], ids=["rows", "groups"])
def test_held_out_predictions_are_those_of_refits(penalized, groups):
    model, given = penalized(0.3, STRATIFIED), {"weights": weights, "offset": offset, "groups": groups}
    exact, risk = aj.loo(model, X, y, **given), aj.alo(model, X, y, **given)
    for row in (0, 3, 6):
        kept = (np.arange(ROWS) != row if groups is None else groups != groups[row]) & (weights > 0)
        fit = aj.fit(model, X[kept], y[kept], weights=weights[kept], offset=offset[kept])
        assert exact.predictions[row] == approx(float(fit.predict(X, offset)[row]), abs=1e-6)
    errors = np.asarray(risk.predictions - exact.predictions)
    assert np.linalg.norm(errors) < 0.25 * np.linalg.norm(exact.influence) and risk.reliable


def test_splitting_a_subjects_time_changes_no_fit():
    middle = (start + stop) / 2
    halves = np.r_[np.c_[start, middle, 0 * event, stratum], np.c_[middle, stop, event, stratum]]
    model, subjects = ridge(2.0, STRATIFIED), np.tile(np.arange(ROWS), 2)
    whole, split = aj.loo(model, X, y), aj.loo(model, X[subjects], halves, groups=subjects)
    assert np.asarray(split.predictions) == approx(np.asarray(whole.predictions)[subjects], abs=1e-6)
    assert 2 * split.value == approx(float(whole.value))
    risk = aj.alo(model, X[subjects], halves, groups=subjects)
    assert risk.value == approx(float(split.value), rel=1e-3) and 2 * risk.se == approx(float(whole.se), rel=0.05)


def test_real_patients_enter_at_their_age():
    frame, labels = load_whas500()
    frame = frame.astype(float)
    ages = np.c_[frame["age"], frame["age"] + labels["lenfol"] / 365, labels["fstat"], frame["gender"]]
    columns = frame[["bmi", "chf", "hr", "sho"]].to_numpy()
    assert np.asarray(aj.fit(aj.Model(STRATIFIED), columns, ages).coef) == approx(by_statsmodels(columns, ages))


def test_counts_are_repeated_rows():
    counts = np.arange(ROWS) % 4
    repeated = np.repeat(np.arange(ROWS), counts)
    right = aj.loo(ridge(2.0, STRATIFIED), X[repeated], y[repeated])
    assert aj.loo(ridge(2.0, STRATIFIED), X, y, weights=counts, frequency=True).value == approx(float(right.value))


def test_a_row_that_dwarfs_the_others_spoils_no_other_risk_set():
    wild = np.r_[X, [[40, 0, 0], [3000, 0, 0], [9000, 0, 0]]]
    brief = np.r_[y, [[1.1, 1.2, 1, -5], [0.6, 0.7, 1, 5], [1.6, 1.7, 1, 5]]]
    fit, rest = aj.fit(aj.Model(STRATIFIED), wild, brief), aj.fit(aj.Model(STRATIFIED), X, y)
    assert np.asarray(fit.coef) == approx(np.asarray(rest.coef), abs=1e-7)
    assert np.asarray(fit.survival(X, 2, strata=stratum)) == approx(np.asarray(rest.survival(X, 2, strata=stratum)))
    moved = aj.alo(aj.Model(STRATIFIED), X, y, offset=100.0 * stratum)
    assert np.asarray(moved.fit.coef) == approx(np.asarray(rest.coef), abs=1e-7)
    assert moved.value == approx(by_definition(y, moved.predictions, np.ones(ROWS)) / ROWS)


def test_curves_are_breslows_within_each_stratum():
    labels = y * np.where(stratum[:, None] == 15, [1, 1, 0, 1], 1)  # a stratum with no events
    fit, times = aj.fit(ridge(2.0, STRATIFIED), X, labels, weights=weights), np.array([0, 0.25, 1.1, 2, 99])
    scores, hazards = np.exp(fit.predict(X)), np.zeros((ROWS, 5))
    for tied, at_risk in risk_sets(labels, weights):
        reached = np.outer(stratum == stratum[tied][0], times >= stop[tied][0])
        hazards += reached * (weights @ tied) / (weights * scores)[at_risk].sum()
    right = np.exp(-scores[:, None] * hazards)
    assert np.asarray(pickle.loads(pickle.dumps(fit)).survival(X, times, strata=stratum)) == approx(right)
    assert np.asarray(fit.survival(X[stratum == 5], 2, strata=5)) == approx(right[stratum == 5, 3])
    for options, message in (({}, "Give strata="), ({"strata": 7}, "stratum 7"), ({"strata": [5, 5]}, "per row")):
        with pytest.raises(ValueError, match=message):
            fit.survival(X, times, **options)
    with pytest.raises(ValueError, match="has none"):
        aj.fit(aj.Model(losses.Cox()), X, y[:, :3]).survival(X, 1, strata=5)


def test_labels_are_read_by_name_and_strata_may_be_text(tmp_path):
    sites = np.array(["west", "east", "north"])[(stratum + 5) // 10]
    columns = {"event": event, "site": sites, "stop": stop, "start": start}
    model, frame = ridge(2.0, STRATIFIED), pd.DataFrame(columns)
    right = aj.alo(model, X, y)
    curves = np.asarray(right.fit.survival(X, [1, 2], strata=stratum))
    tables = [frame, frame.astype({"site": "category"}), pl.DataFrame(columns), frame.to_records(index=False)]
    for labels in [*tables, frame[["start", "stop", "event", "site"]].to_numpy().tolist()]:
        risk = aj.alo(model, X, labels)
        assert risk.value == approx(float(right.value))
        assert np.asarray(risk.fit.survival(X, [1, 2], strata=frame["site"])) == approx(curves)
    assert list(risk.table())[1:5] == ["start", "stop", "event", "stratum"]
    eqx.tree_serialise_leaves(tmp_path / "fit.eqx", risk.fit)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "fit.eqx", aj.fit(model, X[::-1] + 1, frame))
    assert np.asarray(loaded.survival(X, [1, 2], strata=sites)) == approx(curves)

    ones, short = np.ones(ROWS), frame.drop(columns="start").rename(columns={"stop": "time", "site": "stratum"})
    assert metrics.concordance(frame, X[:, 0]) == approx(concordance(y, X[:, 0], ones))
    assert metrics.concordance(short, X[:, 0]) == approx(concordance(laid_out("strata")[2], X[:, 0], ones))
    estimator = ALORegressor(STRATIFIED, model.penalty, over=False, cv=3).fit(X, short)
    assert estimator.score(X, short) == approx(float(metrics.concordance(short, estimator.predict(X))))
    fit = aj.fit(model, X, y[:, 1:])
    assert estimator.survival(X, 1, strata="west") == approx(np.asarray(fit.survival(X, 1, strata=-5)))


@pytest.mark.thorough
@pytest.mark.parametrize("penalized", [ridge, lasso])
def test_searches_find_the_least_exact_risk(penalized):
    model, groups = penalized(1.0, STRATIFIED), np.arange(ROWS) // 2
    best = aj.tune(model, X, y[:, 1:], groups=groups)
    curve = aj.path(model, X, y[:, 1:], groups=groups, strengths=np.geomspace(20, 0.5, 5), estimator=aj.loo)
    assert best.risk.reliable and best.risk.value < np.min(curve.risks) + 0.003
    assert np.array_equal(best.survival(X, 1, strata=5), best.fit.survival(X, 1, strata=5))
    assert aj.tune(model, X, y, rule="1se").model.penalty.strength > aj.tune(model, X, y).model.penalty.strength


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folds_are_stratified_by_event(layout):
    loss, labels, whole = laid_out(layout)
    labels = np.array(labels)
    labels[:, LAYOUTS[layout].index(2)] = whole[:, 2] = np.arange(ROWS) % 3 == 0
    risk = aj.holdout(ridge(3.0, loss), X, labels, test=0.5)
    tested = 1.0 * ~np.isnan(risk.predictions)
    assert tested @ whole[:, 2] == 15 and risk.value == approx(by_definition(whole, risk.predictions, tested) / 45)


def test_matched_pairs_are_a_logistic_regression_on_their_differences():
    pairs = np.c_[np.ones(ROWS), np.arange(ROWS) % 2, np.arange(ROWS) // 2]
    columns = X + pairs[:, [1]] / 2
    logistic = aj.Model(losses.Logistic(), penalties.Ridge(2.0), intercept=False)
    right = aj.loo(logistic, columns[1::2] - columns[::2], np.ones(ROWS // 2))
    for estimator, tolerance in ((aj.loo, 1e-6), (aj.alo, 0.01)):
        risk = estimator(ridge(2.0, STRATIFIED), columns, pairs, groups=pairs[:, 2])
        assert 2 * risk.value == approx(float(right.value), rel=tolerance)
    with pytest.raises(ValueError, match="whole strata"):
        aj.holdout(ridge(2.0, STRATIFIED), columns, pairs, test=np.arange(ROWS) % 4 == 1)


@pytest.mark.parametrize(
    "loss, labels, message",
    [
        (losses.Cox(), y, r"\(start, stop, event\).*Cox\(strata=True\)"),
        (losses.Cox(), y[:, 1:], r"event must be 0 or 1 .*Cox\(strata=True\)"),
        (losses.Cox(), np.c_[stop, event, stratum > 0], r"stop − start must be .*Cox\(strata=True\)"),
        (losses.Cox(), np.c_[stop, stop, event], "no length"),
        (STRATIFIED, y[:, 1:3], r"3 columns \(time, event, stratum\) or the 4"),
        (STRATIFIED, y[:, :3], "event must be 0 or 1"),
        (STRATIFIED, np.c_[stop, event, np.arange(ROWS)], "nothing to compare"),
        (STRATIFIED, pd.DataFrame({"time": stop, "event": event, "stratum": ["a", "b", None] * 30}), "missing"),
        (losses.Weibull(), y[:, :3], "use Cox. Leaving out the times of entry would bias"),
    ],
)
def test_bad_labels_are_named(loss, labels, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(aj.Model(loss), X, labels)


def test_a_column_that_the_strata_absorb_is_named():
    columns = np.c_[X, stratum == 5]
    with pytest.warns(aj.ConvergenceWarning, match="baseline hazard absorbs column 3"):
        assert np.isnan(aj.fit(aj.Model(STRATIFIED), columns, y).coef).all()
    right = aj.fit(ridge(1.0, STRATIFIED), X, y).coef
    assert np.asarray(aj.fit(ridge(1.0, STRATIFIED), columns, y).coef) == approx(np.r_[right, 0], abs=1e-9)


def test_strata_are_no_setting_of_the_loss():
    with pytest.raises(ValueError, match="last column of y"):
        losses.Cox(strata=["a", "b"])


@pytest.mark.thorough
def test_transformations_agree_with_the_host():
    def risk(strength, X, y):
        found = aj.alo(ridge(strength, STRATIFIED), X, y, weights=weights, uncertainty=False)
        return found.value + found.fit.survival(X, 1.5, strata=y[:, 3])[0], found.score(metrics.concordance)

    change = 1e-6 * np.cos(X)
    mapped = jax.jit(jax.vmap(jax.value_and_grad(risk, 1, has_aux=True), (0, None, None)))
    values, gradients = mapped(jnp.array([1.0, 5.0]), X, y)
    assert np.array(values)[:, 1] == approx(np.array(risk(5.0, X, y)))
    expected = (risk(5.0, X + change, y)[0] - risk(5.0, X - change, y)[0]) / 2
    assert np.vdot(gradients[1], change) == approx(float(expected), rel=1e-4)


def test_the_refit_of_a_row_with_a_huge_value_meets_the_tolerance():
    rng = np.random.default_rng(5)
    X, entry = rng.standard_t(1, (150, 3)), rng.uniform(0, 1, 150)
    life, end = np.maximum(rng.exponential(np.exp(-np.clip(X[:, 0], -20, 20) / 2)), 1e-5), rng.exponential(3, 150)
    y = np.c_[entry, entry + np.minimum(life, end), life < end, rng.integers(3, size=150)]
    row, model = np.abs(X).max(axis=1).argmax(), ridge(1.0, STRATIFIED)
    without = aj.fit(model, np.delete(X, row, axis=0), np.delete(y, row, axis=0))
    assert abs(X[row]).max() > 2e5
    assert aj.loo(model, X, y, tol=0.01).predictions[row] == pytest.approx(float(without.predict(X)[row]), rel=1e-3)


def test_a_call_is_refused_if_its_risk_sets_exceed_the_memory(monkeypatch):
    rng = np.random.default_rng(0)
    X, times = rng.normal(size=(20_000, 2)), np.sort(rng.exponential(size=(20_000, 2)), axis=1)
    arguments = ridge(1.0, losses.Cox()), X, np.c_[times, rng.random(len(X)) < 0.8]
    tracemalloc.start()
    aj.fit(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr("alojax._inputs.sizes.available_memory", lambda X: 0.9 * peak)
    with pytest.raises(ValueError, match="GB of memory"):
        aj.fit(*arguments)


def test_timestamps_in_seconds_stay_distinct():
    epoch, times, model = 1.7e9, np.array([0.6, 1.5, 3]), ridge(1.0, STRATIFIED)
    plain, shifted = (aj.fit(model, X, y + np.array([shift, shift, 0, 0])) for shift in (0, epoch))
    assert np.asarray(shifted.coef) == approx(np.asarray(plain.coef))
    curves = np.asarray(plain.survival(X, times, strata=stratum))
    assert np.asarray(shifted.survival(X, times + epoch, strata=stratum)) == approx(curves)

"""Error bars for other metrics of finished risks, and for their differences."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
from pytest import approx
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._data.status import quiet

ROWS = 240
rng = np.random.default_rng(0)
X, GROUPS, WEIGHTS = rng.normal(size=(ROWS, 6)), rng.integers(40, size=ROWS), rng.integers(4, size=ROWS)
y = X[:, 0] + 0.5 * X[:, 1] + rng.normal(size=ROWS) + rng.normal(size=40)[GROUPS]
RIDGE, LOGISTIC = (aj.Model(loss, penalties.Ridge(2.0)) for loss in (losses.Squared(), losses.Logistic()))
ESTIMATORS = {
    "rows": aj.alo,
    "repeats": partial(aj.alo, weights=WEIGHTS, frequency=True),
    "groups": partial(aj.alo, groups=GROUPS.astype(str), weights=WEIGHTS),
    "window": partial(aj.alo, neighbors=2),
    "matrix": partial(aj.alo, neighbors=sparse.random_array((ROWS, ROWS), density=0.01, rng=rng) > 0),
    "test set": partial(aj.holdout, test=0.5),
    "time order": partial(aj.kfold, folds=TimeSeriesSplit(3)),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_it_is_as_if_estimated_by_that_metric(name):
    risk = pickle.loads(pickle.dumps(ESTIMATORS[name](RIDGE, X, y)))
    ours, right = risk.rescore(metrics.absolute_error), ESTIMATORS[name](RIDGE, X, y, metric=metrics.absolute_error)
    assert np.asarray(ours.pointwise) == approx(np.asarray(right.pointwise), nan_ok=True)
    assert ours.value == approx(float(right.value)) and ours.se == approx(float(right.se), rel=0.03)
    assert risk.rescore(metrics.deviance).se == risk.rescore(metrics.squared_error).se == risk.se


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_jackknife_agrees_with_influence_functions(name):
    risk = ESTIMATORS[name](RIDGE, X, y)
    ours, right = risk.rescore(metrics.Pooled(r2_score)), risk.rescore(metrics.r2)
    assert ours.value == approx(float(right.value)) and ours.se == approx(float(right.se), rel=0.15)
    assert np.array(ours.interval()) == approx(np.array(right.interval()), abs=float(right.se))


def placements(risk):
    """DeLong's: the share of the other class that each positive, and each negative, is rightly ranked against."""
    z = np.asarray(risk.predictions)
    pairs = z[y > 1, None] > z[y <= 1]
    return pairs.mean(axis=1), pairs.mean(axis=0)


def test_an_auc_has_the_variance_of_delong():
    full, part = (aj.alo(LOGISTIC, X[:, :count], y > 1, metric=metrics.auc) for count in (6, 1))
    area, (a, b) = full.rescore(metrics.auc), map(placements, (full, part))
    assert area.value == approx(roc_auc_score(y > 1, full.predictions))
    assert area.se == approx(sum(each.var(ddof=1) / len(each) for each in a) ** 0.5, rel=0.01)
    variance = sum((own - other).var(ddof=1) / len(own) for own, other in zip(a, b, strict=True))
    assert aj.compare(full, part).se == approx(variance**0.5, rel=0.01)


def test_a_perfect_auc_keeps_an_interval_within_its_range():
    test = np.arange(ROWS) % 2 == 0
    risk = aj.holdout(LOGISTIC, X + 4 * (y > 2.5)[:, None], y > 2.5, test=test).rescore(metrics.auc)
    low, high = risk.interval()
    assert risk.value == approx(1) and high == 1 and low == approx(0.025 ** (1 / np.sum(y[test] > 2.5)))


def test_a_median_has_a_standard_error():
    noise = np.random.default_rng(1).normal(size=2000)
    risk = aj.alo(RIDGE, np.ones((2000, 1)), noise).rescore(metrics.Pooled(lambda y, z: np.median(abs(y - z))))
    assert risk.se == approx(0.787 / 2000**0.5, rel=0.35)


@pytest.mark.parametrize("name", ["rows", "groups", "window", "time order"])
def test_finished_risks_compare_as_their_models_do(name):
    estimate = ESTIMATORS[name]
    a, b = estimate(RIDGE, X, y), estimate(RIDGE, X[:, :1], y)
    for metric in (None, metrics.absolute_error):
        ours, right = (
            aj.compare(a, b, metric=metric),
            aj.compare(RIDGE, RIDGE, X, y, X[:, :1], estimator=estimate, metric=metric),
        )
        assert ours.value == approx(float(right.value)) and 0.99 * right.se < ours.se < 1.3 * right.se
    assert aj.compare(a, a).se == 0


def test_columns_that_change_next_to_nothing_keep_their_pair_term():
    centred = X - X.mean(axis=0)
    unrelated = y - centred @ np.linalg.lstsq(centred, y)[0] + X[:, 0]
    ours = aj.compare(aj.alo(RIDGE, X, unrelated), aj.alo(RIDGE, X[:, :1], unrelated))
    assert ours.se == approx(float(aj.compare(RIDGE, RIDGE, X, unrelated, X[:, :1]).se), rel=0.3)


def test_risks_of_any_origin_compare():
    box = aj.loo(linear_model.Ridge(20.0), X, y, metric=metrics.squared_error, groups=GROUPS, uncertainty=False)
    tuned = aj.tune(RIDGE, X, y, groups=GROUPS).risk
    differences = np.asarray(tuned.pointwise - box.pointwise)
    terms = np.bincount(GROUPS, differences - differences.mean())
    assert aj.compare(tuned, box).se == approx(terms.std(ddof=1) * 40**0.5 / ROWS)


@pytest.mark.parametrize(
    "other, options, message",
    [
        (partial(aj.alo, RIDGE, X, -y), {}, "same rows"),
        (partial(aj.alo, RIDGE, X[1:], y[1:]), {}, "same rows"),
        (partial(aj.holdout, RIDGE, X, y), {}, "same rows"),
        (partial(aj.alo, RIDGE, X, y, groups=GROUPS), {}, "differ in their groups"),
        (partial(aj.alo, aj.Model(losses.Huber()), X, y), {}, "by squared_error, and the other by Huber"),
        (lambda: RIDGE, {}, "two Risks, or two models"),
        (partial(aj.alo, RIDGE, X, y), {"groups": GROUPS}, "no more than a metric"),
    ],
)
def test_unlike_risks_are_refused(other, options, message):
    with pytest.raises(ValueError, match=message):
        aj.compare(aj.alo(RIDGE, X, y), other(), **options)


def test_models_need_data():
    with pytest.raises(ValueError, match="needs X and y"):
        aj.compare(RIDGE, RIDGE)


def test_a_failure_stays_one():
    with pytest.warns(aj.ConvergenceWarning):
        failed = aj.alo(aj.Model(losses.Logistic()), X, X[:, 0] > 0)
    area = failed.rescore(metrics.auc)
    assert area.status == failed.status and np.isnan(area.value) and np.isnan(area.se) and not area.reliable


@pytest.mark.thorough
def test_a_metric_in_numpy_is_jackknifed_on_either_backend(monkeypatch):
    risk = aj.alo(RIDGE, X, y)
    on_host = float(risk.rescore(metrics.Pooled(r2_score)).se)
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    assert risk.rescore(metrics.Pooled(r2_score)).se == approx(on_host)


@pytest.mark.thorough
def test_jit_agrees_with_the_host():
    def errors(model):
        a, b = (aj.alo(model, columns, y > 1, groups=GROUPS) for columns in (X, X[:, :1]))
        pooled = metrics.Pooled(lambda y, z, weights: (weights @ (y - z) ** 2 / weights.sum()) ** 0.5)
        return a.rescore(metrics.auc).se, a.rescore(pooled).se, aj.compare(a, b, metric=metrics.brier).value

    assert np.array(jax.jit(errors)(LOGISTIC)) == approx(np.array(errors(LOGISTIC)))


@pytest.mark.parametrize("loss", [losses.Huber, losses.NegativeBinomial])
def test_a_loss_with_another_parameter_is_another_metric(loss):
    a, b = (aj.alo(aj.Model(loss(value), penalties.Ridge()), X, abs(y).round()) for value in (1.5, 5.0))
    with pytest.raises(ValueError, match=rf"{loss.__name__}\(1.5\), and the other by .*\(5\)"):
        aj.compare(a, b)
    assert aj.compare(a, a).value == 0
    assert aj.compare(a, b, metric=loss(5.0)).value == approx(float(a.score(loss(5.0)) - b.score(loss(5.0))))


def test_a_rescored_risk_goes_back_to_its_deviance():
    risk = aj.alo(LOGISTIC, X, y > 1)
    back = risk.rescore(metrics.brier).rescore(metrics.deviance)
    assert back.value == approx(float(risk.value)) and back.se == approx(float(risk.se))
    assert aj.compare(back, risk).value == approx(0)


def test_rows_of_no_weight_are_not_counted_as_refitted():
    summary, rows = repr(aj.loo(LOGISTIC, X[:40], y[:40] > 0, weights=WEIGHTS[:40])), np.count_nonzero(WEIGHTS[:40])
    assert f"on {rows} rows" in summary and f" {rows} rows refitted" in summary


def test_a_concordance_keeps_an_interval_within_its_range():
    times = np.c_[np.exp(-X[:25, 0] + X[:25, 1] / 20), np.ones(25)]
    risk = aj.kfold(aj.Model(losses.Cox(), penalties.Ridge(5.0)), X[:25, :1], times, folds=5)
    low, high = risk.rescore(metrics.concordance).interval(0.999)
    assert 0.5 < low < risk.score(metrics.concordance) < high == 1


def test_rules_for_ties_are_different_metrics():
    times = np.c_[abs(y).round() + 1, y > -1]
    a, b = (aj.alo(aj.Model(losses.Cox(ties), penalties.Ridge()), X, times) for ties in ("efron", "breslow"))
    with pytest.raises(ValueError, match=r"Cox\(efron\), and the other by Cox\(breslow\)"):
        aj.compare(a, b)


@pytest.mark.parametrize(("metric", "name"), [(None, "squared_error"), (metrics.absolute_error, "absolute_error")])
def test_a_printed_result_names_its_metric(metric, name):
    calls = (aj.alo, aj.tune, aj.path, aj.learning_curve, aj.monotonize)
    results = [call(RIDGE, X, y, metric=metric) for call in calls]
    results += [aj.grid([RIDGE], X, y, metric=metric), aj.compare(RIDGE, RIDGE, X, y, X[:, :1], metric=metric)]
    results += [aj.tune_each(RIDGE, X, np.c_[y, -y], metric=metric)]
    for result in results:
        assert f" by {name}" in repr(result) and repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert " by r2 " in repr(results[0].rescore(metrics.r2))


def test_a_difference_prints_on_a_windows_console():
    assert "a - b" in repr(aj.compare(RIDGE, RIDGE, X, y, X[:, :1])).encode("cp1252").decode("cp1252")
    assert repr(aj.cv_variance(RIDGE, X, y)).encode("cp1252")


def pinball(quantile):
    return lambda y, z: (y - z) * (quantile - (y < z))


def with_inner_jit(quantile):
    quantiles = np.array([quantile, 0.5])
    inner = jax.jit(lambda y, z: pinball(quantiles)(y[..., None], z[..., None]).sum(-1))
    return lambda y, z: inner(y, z)


def median_of(fn):
    return metrics.Pooled(lambda y, z: np.median(fn(y, z)))


def median_power(power):
    return metrics.Pooled(lambda y, z: np.median(abs(y - z) ** power))


@pytest.mark.parametrize(
    "estimate",
    [
        lambda value: aj.alo(aj.Model(lambda y, z: value * (y - z) ** 2), X, y),
        lambda value: aj.alo(RIDGE, X, y, metric=pinball(value)),
        lambda value: aj.alo(RIDGE, X, y).rescore(pinball(value)),
        lambda value: aj.alo(RIDGE, X, y, metric=median_power(value)),
        lambda value: aj.kfold(linear_model.Ridge(), X, y, metric=pinball(value)),
        lambda value: aj.alo(RIDGE, X, y, metric=with_inner_jit(value)),
        lambda value: aj.alo(RIDGE, X, y, metric=median_of(pinball(value))),
        lambda value: aj.alo(RIDGE, X, y, metric=median_of(with_inner_jit(value))),
    ],
    ids=["loss", "metric", "rescored", "pooled", "black box", "inner jit", "pooled call", "pooled jit"],
)
def test_two_lambdas_are_one_metric_only_if_they_compute_the_same(estimate):
    assert aj.compare(estimate(0.9), pickle.loads(pickle.dumps(estimate(0.9)))).value == 0
    with pytest.raises(ValueError, match="two different functions"):
        aj.compare(estimate(0.9), estimate(0.5))
    assert aj.compare(estimate(0.9), estimate(0.5), metric=pinball(0.1)).value == approx(0)


@pytest.mark.parametrize("checked_by", [metrics.error_rate, metrics.brier])
def test_the_verdict_is_that_of_the_new_metric(checked_by):
    model, missed, caught = aj.Model(losses.Logistic(), penalties.Ridge(0.01)), 0, 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.standard_t(3, size=(100, 15))
        y = X[:, :4].sum(axis=1) + rng.logistic(size=100) > 0
        with quiet():
            risk = aj.alo(model, X, y, metric=checked_by)
            other = risk.rescore(metrics.log_loss)
        if risk.reliable and abs(other.value / aj.loo(model, X, y).value - 1) > 0.1:
            missed, caught, doubtful = missed + bool(other.reliable), caught + (not other.reliable), risk
    assert caught and not missed
    for method in (doubtful.score, doubtful.rescore):
        with pytest.warns(aj.ReliabilityWarning, match="depends more on ALO's error"):
            method(metrics.log_loss)


def test_exact_predictions_are_reliable_by_any_metric():
    few, labels = X[:20], y[:20] > 0
    assert aj.alo(RIDGE, few, labels, metric=metrics.error_rate).rescore(metrics.squared_error).reliable
    for estimate in (aj.loo, partial(aj.kfold, folds=4)):
        assert estimate(LOGISTIC, few, labels, metric=metrics.error_rate).rescore(metrics.log_loss).reliable
    assert aj.alo(LOGISTIC, X, y > 0, metric=metrics.error_rate).rescore(metrics.log_loss).reliable

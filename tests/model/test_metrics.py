"""The built-in metrics, against scikit-learn's."""

import jax
import numpy as np
import pytest
from pytest import approx
from reference import draw, extras, ridge
from scipy.special import expit
from sklearn import metrics as theirs

import alojax as aj
from alojax import losses, metrics


@pytest.mark.parametrize(
    "ours, expected, link",
    [
        (metrics.squared_error, theirs.mean_squared_error, np.asarray),
        (metrics.absolute_error, theirs.mean_absolute_error, np.asarray),
        (metrics.r2, theirs.r2_score, np.asarray),
        (metrics.auc, theirs.roc_auc_score, np.asarray),
        (metrics.log_loss, theirs.log_loss, expit),
        (metrics.brier, theirs.brier_score_loss, expit),
        (metrics.error_rate, theirs.zero_one_loss, lambda z: 1.0 * (z > 0)),
    ],
    ids=["squared", "absolute", "r2", "auc", "log loss", "brier", "error rate"],
)
def test_metrics_match_scikit_learn_with_weights_and_ties(ours, expected, link):
    X, y = draw(kind="binary")
    z, weights = np.round(X[:, 0] - 1), extras(60)["weights"]
    found = ours(y, z, weights) if ours.pooled else np.average(ours(y, z), weights=weights)
    assert found == approx(expected(y, link(z), sample_weight=weights))


def test_a_pooled_metric_scores_the_held_out_predictions():
    X, y = draw(kind="binary")
    risk = aj.alo(ridge(1.0, losses.Logistic()), X, y, metric=metrics.auc)
    assert risk.value == approx(theirs.roc_auc_score(y, risk.predictions))
    assert risk.pointwise is None


def test_any_function_of_a_row_is_a_metric():
    X, y = draw()
    risk = aj.alo(ridge(), X, y, metric=lambda y, z: y > z)
    assert risk.value == approx(np.mean(y > risk.predictions))


def test_a_metric_called_directly_checks_its_input():
    X, y = draw(kind="binary")
    assert metrics.r2(y[:, None], X[:, 0].tolist()) == approx(theirs.r2_score(y, X[:, 0]))
    assert metrics.brier(y[:, None], X[:, 0]).shape == (60,)
    with pytest.raises(ValueError, match="0 or 1"):
        metrics.auc(2 * y, X[:, 0])


@pytest.mark.parametrize("level", [0.0, 0.1, 1e9 / 7])
def test_a_constant_target_has_no_r2(level):
    (X, y), weights = draw(), np.arange(60) % 4 / 3
    Y = np.c_[y, np.where(weights > 0, level, 5), X[:, 0] ** 2]
    risk, varying = (aj.alo(ridge(), X, each, weights=weights).rescore(metrics.r2) for each in (Y, Y[:, ::2]))
    assert risk.value == approx(theirs.r2_score(Y[:, ::2], risk.predictions[:, ::2], sample_weight=weights))
    assert np.array(risk.interval()) == approx(np.array(varying.interval()), abs=0.01)
    with pytest.warns(aj.ReliabilityWarning, match="that y varies"):
        assert np.isnan(aj.alo(ridge(), X, Y[:, 1], weights=weights, metric=metrics.r2).value)


@pytest.mark.parametrize("metric", [None, metrics.concordance])
@pytest.mark.parametrize("events", [[], [9]], ids=["no event", "one after all the others"])
def test_a_test_set_needs_an_event_to_compare(events, metric):
    X, rows = draw()[0], np.arange(60)
    y, model = np.c_[rows + 1, (rows >= 10) | np.isin(rows, events)], ridge(5.0, losses.Cox())
    with pytest.raises(ValueError, match="hold no event with another row at risk"):
        aj.holdout(model, X, y, test=rows < 10, metric=metric)
    assert aj.holdout(model, X, y, test=rows < 12, metric=metric).reliable


@pytest.mark.thorough
def test_a_traced_test_set_with_no_event_is_a_failure():
    X, rows = draw()[0], np.arange(60)
    traced = jax.jit(lambda y: aj.holdout(ridge(5.0, losses.Cox()), X, y, test=rows < 10, uncertainty=False))
    risk = traced(np.c_[rows + 1.0, rows >= 10])
    assert np.isnan(risk.value) and risk.status == aj.Status.NOT_FINITE and not risk.reliable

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

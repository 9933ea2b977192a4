"""Held-out means and their table, against a refit without each row."""

import numpy as np
import pandas as pd
import pytest
from classifier_cases import (
    BINARY,
    COUNTS,
    LATENT,
    PEER,
    ROWS,
    THREE,
    X,
    peers_held_out,
    ridge,
)
from pytest import approx
from scipy import special
from sklearn import model_selection

import alojax as aj
from alojax import losses, metrics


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

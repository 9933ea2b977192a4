"""Prediction sets, against a refit without each row and against fresh rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from classifier_cases import (
    BINARY,
    COUNTS,
    LATENT,
    NEW,
    PEER,
    ROWS,
    THREE,
    X,
    peers_held_out,
    ridge,
    softmax_or_logistic,
)
from pytest import approx
from scipy import sparse
from sklearn import datasets

import alojax as aj
from alojax import losses, penalties
from alojax._cv import prediction_set
from alojax._inputs import sizes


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

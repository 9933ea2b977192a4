"""What attribution and prediction intervals share: their inputs, their failures and their traced form."""

import jax
import numpy as np
import pandas as pd
import pytest
from held_out_cases import (
    EXACT,
    GROUPS,
    INEXACT,
    LIKELIHOODS,
    ROWS,
    cases,
    changes,
    data,
    ridge,
)
from pytest import approx
from scipy import sparse
from sklearn import linear_model

import alojax as aj
from alojax import losses, penalties
from alojax._risk.answers import held_out_fits


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
@pytest.mark.parametrize("name", cases(LIKELIHOODS))
def test_other_likelihoods(name, groups):
    model, options = LIKELIHOODS[name]
    X, y, new = data(**options)
    exact = aj.attribution(model, X, y, new, groups=groups, tol=0)
    assert np.asarray(exact) == approx(changes(model, X, y, new, groups=groups), abs=1e-5)
    risk, moves = aj.alo(model, X, y, groups=groups), aj.attribution(model, X, y, X, groups=groups, tol=None)
    assert np.diagonal(moves) == approx(np.asarray(risk.predictions - risk.fit.predict(X)), abs=1e-6)


def test_failures_and_poor_steps_are_reported():
    X, y, new = data(columns=30, labels="binary")
    with pytest.warns(aj.ReliabilityWarning, match="off exact ones"):
        aj.attribution(aj.Model(losses.Logistic(), penalties.Lasso(1e-3)), X, y, new, tol=None)
    with pytest.warns(aj.ConvergenceWarning):
        assert np.isnan(aj.attribution(aj.Model(losses.Logistic()), X, y, new)).all()
    X, y, new = data(labels="counts")
    X[:, 2], y[:3] = np.arange(ROWS) < 3, (2, 0, 0)
    with pytest.warns(aj.ConvergenceWarning, match="refit without row 0"):
        assert np.isnan(aj.prediction_interval(aj.Model(losses.Poisson()), X, y, new)).all()


def test_frames_sparse_matrices_and_chunks_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    X, new = (sparse.random_array((rows, 12_000), density=0.01, rng=rng, format="csr") for rows in (99, 90))
    y, dense = rng.normal(size=99), X.toarray()
    right = linear_model.Ridge(3.0).fit(dense[1:], y[1:]).predict(new) - linear_model.Ridge(3.0).fit(dense, y).predict(
        new
    )
    assert np.asarray(aj.attribution(ridge(), X, y, new))[:, 0] == approx(right)
    whole = np.array(aj.prediction_interval(ridge(), dense, y, new.toarray()))
    monkeypatch.setattr(held_out_fits, "CHUNK_NUMBERS", 2**17)
    assert np.array(aj.prediction_interval(ridge(), X, y, new)) == approx(whole)

    X, y, new = data()
    frame, other = (pd.DataFrame(each).add_prefix("x") for each in (X, new))
    found = aj.prediction_interval(ridge(), frame, list(y), other[other.columns[::-1]])
    assert np.array(found) == approx(np.array(aj.prediction_interval(ridge(), X, y[:, None], new)))


X, y, new = data()


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"level": 0.99}, "needs at least 99 rows.* count as 39.*level to 0.975"),
        ({"level": 0.95, "groups": GROUPS}, "needs at least 19 groups.* count as 13"),
        ({"weights": 1 + 1e3 * (np.arange(ROWS) < 2)}, "needs at least 9 rows"),
        ({"level": 90}, "between 0 and 1"),
        ({"tol": 1}, "tol is 1"),
        ({"weights_new": [1, 2]}, "weights_new has shape .* X_new has 5 rows"),
        ({"weights_new": 0}, "weights_new must be"),
        ({"weights_new": 1, "frequency": True}, "Leave one out"),
        ({"model": aj.Model(lambda y, z: (y / 10 - z) ** 2)}, "mean of y is unknown"),
        ({"offset": y}, "offset_new"),
        ({"offset_new": [1, 2]}, "new rows, offset has shape"),
        ({"X_new": new[:, 1:]}, "X_new has 5 columns"),
        ({"X_new": new[:0]}, "X_new has no rows"),
        ({"X_new": new[0]}, "new rows, X has shape"),
        ({"X_new": new * np.nan}, "new rows, X must be finite"),
        ({"model": aj.Model(losses.Logistic()), "y": y > 0}, "predicts classes"),
        ({"model": aj.Model(losses.Custom(lambda y, z: (y - z.sum()) ** 2, outputs=2))}, "one output for each target"),
        ({"model": aj.Model(losses.Weibull()), "y": data(labels="times")[1]}, "censored"),
        ({"model": aj.Model(losses.Binomial()), "y": data(labels="trials")[1]}, "one output for each target"),
        ({"model": linear_model.Ridge()}, "must be a Model"),
    ],
)
def test_bad_input_is_refused(changed, message):
    with pytest.raises(ValueError, match=message):
        aj.prediction_interval(**{"model": ridge(), "X": X, "y": y, "X_new": new} | changed)


def test_refits_and_vast_results_are_refused():
    with pytest.raises(ValueError, match="needs tol=None"):
        jax.jit(aj.prediction_interval)(ridge(), X, y, new)
    many = np.ones((10**6, 1))
    with pytest.raises(ValueError, match="fewer new rows"):
        aj.attribution(ridge(), many, many, many)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", ["kernel", "lasso", "multinomial"])
def test_jit_agrees_with_the_host(name):
    model, options = (EXACT | INEXACT)[name]
    X, y, new = data(**options)
    plain = np.asarray(aj.attribution(model, X, y, new, tol=None))
    assert jax.jit(aj.attribution)(model, X, y, new) == approx(plain, abs=1e-6)

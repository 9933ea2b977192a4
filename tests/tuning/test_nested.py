"""`nested`, against a search on each fold's training rows."""

import pickle
from functools import partial

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from reference import WIDE, draw, ridge, ridge_solution, with_ones
from sklearn.model_selection import KFold

import alojax as aj
from alojax import losses, penalties

rng = np.random.default_rng(0)
X = rng.standard_t(5, size=(120, 20))
y = X[:, :3].sum(axis=1) + rng.standard_t(4, 120)
FRAME = pd.DataFrame(X).add_prefix("x")
LASSO = aj.Model(losses.Squared(), penalties.Lasso())


def factors(model):
    return model.penalty.factors


def test_nested_tunes_without_each_fold_of_whole_groups():
    (X, y), groups, folds = draw(), np.arange(60) // 2, np.arange(60) // 20
    expected = np.zeros(60)
    for test in (folds == fold for fold in range(3)):
        strength = aj.tune(ridge(), X[~test], y[~test], groups=groups[~test]).model.penalty.strength
        expected[test] = with_ones(X[test]) @ ridge_solution(X[~test], y[~test], strength * np.eye(8))
    risk = aj.nested(ridge(), X, y, folds=folds, groups=groups)
    assert_allclose(risk.predictions, expected, atol=2e-3)
    by_group = np.mean((expected - y).reshape(30, 2) ** 2, axis=1)
    assert_allclose(risk.se, by_group.std(ddof=1) / 30**0.5, rtol=2e-3)


def test_nested_splits_each_training_set_anew():
    (X, y), halves = draw(), partial(aj.kfold, folds=KFold(2))
    fit = aj.tune(ridge(), X[30:], y[30:], estimator=halves).fit
    assert_allclose(
        aj.nested(ridge(), X, y, folds=KFold(2), estimator=halves).predictions[:30], fit.predict(X[:30]), atol=0.01
    )


def test_nested_exposes_a_search_that_fits_noise():
    X, y = draw(WIDE)[0], np.random.default_rng(1).normal(size=20)
    search = {"over": factors, "optimizer": optax.adam(0.5), "steps": 45}
    with pytest.warns(aj.ReliabilityWarning, match="unguarded"):
        tuned = aj.tune(ridge(), X, y, **search)
    honest = aj.nested(ridge(), X, y, **search, folds=4)
    assert tuned.risk.value < 0.5 * y.var() < y.var() < honest.value


def test_nested_keeps_what_each_fold_chose():
    folds = np.arange(120) % 3
    found = pickle.loads(pickle.dumps(aj.nested(LASSO, FRAME, y, folds=folds, rule="1se")))
    for fold, (model, fit) in enumerate(zip(found.models, found.fits, strict=True)):
        train = folds != fold
        alone = aj.tune(LASSO, X[train], y[train], rule="1se")
        assert model.penalty.strength == approx(float(alone.model.penalty.strength), rel=0.1)
        assert np.asarray(fit.coef) == approx(np.asarray(aj.fit(model, X[train], y[train]).coef), abs=1e-7)
        assert np.asarray(fit.predict_mean(FRAME.iloc[~train, ::-1])) == approx(np.asarray(found.predictions)[~train])


def test_a_lambda_does_not_keep_a_nested_risk_from_being_saved():
    found = aj.nested(aj.Model(lambda y, z: (y - z) ** 2, penalties.Ridge()), X, y, folds=2)
    assert len(found.models) == 2 and pickle.loads(pickle.dumps(found)).value == found.value

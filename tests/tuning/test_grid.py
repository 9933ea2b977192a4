"""Grids, against one call per model."""

import warnings
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras, lasso, ridge

import alojax as aj
from alojax import losses, metrics, penalties

STRENGTHS = np.array([0.5, 4.0, 30.0])


def test_a_product_of_axes_becomes_a_table():
    (X, y), given = draw(), extras(60)
    start = aj.Model(losses.Squared(), penalties.ElasticNet())
    found = aj.grid(aj.product(start, strength=STRENGTHS, l1_ratio=[0, 1]), X, y, **given)
    table = pd.DataFrame(found.table())
    assert list(table) == ["strength", "l1_ratio", "risk", "df", "status", "reliable"]
    for row in table.itertuples():
        expected = aj.alo((lasso if row.l1_ratio else ridge)(row.strength), X, y, **given)
        assert_allclose([row.risk, row.df], [expected.value, expected.df])
    assert found.best.penalty.strength == table.strength[table.risk.argmin()] and "Grid of 6" in repr(found)


@pytest.mark.parametrize("models", [ridge(STRENGTHS), jax.vmap(ridge)(STRENGTHS), list(map(ridge, STRENGTHS))])
@pytest.mark.parametrize("estimator", [aj.alo, aj.kfold])
def test_every_way_to_give_models(models, estimator):
    (X, y), given = draw(), {"groups": np.arange(60) // 3, "metric": metrics.r2}
    expected = [estimator(ridge(strength), X, y, **given).value for strength in STRENGTHS]
    found = aj.grid(models, X, y, estimator=estimator, **given)
    assert_allclose(found.risks, expected)
    assert found.best.penalty.strength == STRENGTHS[np.argmax(expected)]


@pytest.mark.parametrize("estimator", [aj.alo, partial(aj.kfold, folds=3)])
@pytest.mark.thorough
def test_an_accelerators_batches_give_the_same(estimator, monkeypatch):
    expected = [estimator(ridge(strength), *draw()).value for strength in STRENGTHS]
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    assert_allclose(aj.grid(ridge(STRENGTHS), *draw(), estimator=estimator).risks, expected)


def test_failures_do_not_spoil_the_rest():
    X = draw()[0]
    y, models = X[:, 0] > 1, [ridge(strength, losses.Logistic()) for strength in (-1.0, 0.0, 5.0)]
    with pytest.warns(aj.ConvergenceWarning, match="2 of 4 models failed"):
        found = aj.grid([*models, lasso(9.0, losses.Logistic())], X, y)
    assert list(found.table()["status"]) == ["NOT_FINITE", "NOT_CONVERGED", "OK", "OK"]
    assert_allclose(found.risks[:3], [np.nan, np.nan, aj.alo(models[2], X, y).value])


def test_a_users_loss_takes_each_models_parameters():
    class Scaled(eqx.Module):
        scale: float

        def __call__(self, y, z):
            return self.scale * (y - z) ** 2 / 2

    found = aj.grid(
        [ridge(1.0, Scaled(1 / each)) for each in STRENGTHS.tolist()], *draw(), metric=metrics.squared_error
    )
    assert_allclose(found.risks, [aj.alo(ridge(strength), *draw()).value for strength in STRENGTHS])
    assert isinstance(found.best.loss, Scaled)


@pytest.mark.parametrize(
    "make, message",
    [
        (list, "at least one Model"),
        (ridge, "no leading axis"),
        (lambda: [ridge(), ridge(loss=losses.Huber())], "Give one metric"),
        (lambda: aj.product(ridge(), alpha=[1, 2]), "penalty.strength"),
        (lambda: aj.product(ridge(), strength=3), "must list values"),
        (lambda: ridge(-STRENGTHS), "never negative"),
    ],
)
def test_bad_grids(make, message):
    with pytest.raises(ValueError, match=message):
        aj.grid(make(), *draw())


def test_a_loss_that_is_not_convex_gets_the_risk_of_its_own_fit():
    rng, strengths = np.random.default_rng(19), np.array([1e-8, 1e-4, 0.01, 0.3, 3, 30])
    X = rng.normal(size=(80, 8))
    y = 3 * (X @ rng.normal(size=8) + rng.normal(size=80) + 20 * (rng.random(80) < 0.25))
    model = aj.Model(lambda y, z: jax.numpy.log1p((y - z) ** 2), penalties.Ridge())
    with warnings.catch_warnings(action="ignore"):
        found = aj.grid(aj.product(model, strength=strengths), X, y, tol=None)
        assert_allclose(found.risks, [aj.alo(ridge(each, model.loss), X, y).value for each in strengths], rtol=1e-6)

"""One-hot columns that sum to the intercept, with levels of a single row, under a weak ridge.

Such a row has a leverage near 1, and its held-out prediction rests on a direction that no row has.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import lasso, ridge

import alojax as aj
from alojax._risk.refits import refitter

ROWS = 70
STRATEGIES = ["host", pytest.param("batched", marks=pytest.mark.thorough)]
pytestmark = pytest.mark.filterwarnings("ignore:.*limit:alojax.ReliabilityWarning")


def draw(scale=1.0):
    """The first column has this scale. Targets go from quiet to noisy."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.standard_t(3, (ROWS, 4)), np.eye(7)[np.r_[rng.integers(0, 4, ROWS - 3), 4, 5, 6]]]
    Y = X @ rng.uniform(1, 2, (11, 4)) + rng.normal(size=(ROWS, 4)) * [1e-3, 0.03, 0.3, 1]
    return X * np.r_[scale, np.ones(10)], Y


def solved(X, y, strength):
    """Ridge in a basis with no null direction, since the coefficients of the levels that occur sum to 0."""
    seen = np.flatnonzero(X[:, 4:].any(axis=0))
    contrasts = np.linalg.svd(np.ones((1, len(seen))))[2][1:].T
    basis = np.c_[np.eye(11)[:, :4], np.eye(11)[:, 4 + seen] @ contrasts]
    stacked = np.r_[(X - X.mean(axis=0)) @ basis, strength**0.5 * np.eye(basis.shape[1])]
    norms = np.linalg.norm(stacked, axis=0)
    coef = basis @ (np.linalg.lstsq(stacked / norms, np.r_[y - y.mean(), 0 * norms])[0] / norms)
    return coef, y.mean() - X.mean(axis=0) @ coef


def held_out(X, y, strength):
    fits = (solved(np.delete(X, row, axis=0), np.delete(y, row), strength) for row in range(ROWS))
    return np.array([x @ coef + intercept for x, (coef, intercept) in zip(X, fits, strict=True)])


@pytest.mark.parametrize("strength", [1e-15, 1e-19, 1e-23, 1e-30])
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_ridge_at_rounding_level_still_splits_the_levels_from_the_intercept(scale, strength):
    X, Y = draw(scale)
    risk, (coef, intercept) = aj.loo(ridge(strength), X, Y[:, 3]), solved(X, Y[:, 3], strength)
    assert_allclose([*risk.fit.coef, risk.fit.intercept], [*coef, intercept], rtol=1e-5)
    assert_allclose(risk.predictions, held_out(X, Y[:, 3], strength), atol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e-9])
def test_searches_let_in_a_column_of_small_scale(scale):
    X, Y = draw(scale)
    least = np.mean((Y[:, 2] - held_out(X, Y[:, 2], scale**2 / 10)) ** 2)
    for found in (aj.tune(ridge(), X, Y[:, 2]), aj.tune_each(ridge(), X, Y[:, 2:3])[0]):
        assert_allclose(found.risk.predictions, held_out(X, Y[:, 2], found.model.penalty.strength), atol=1e-3)
        assert found.risk.value < 1.001 * least


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_many_targets_stay_in_their_batch_down_to_the_weakest_limit(strategy, monkeypatch):
    X, Y = draw()
    if strategy == "batched":
        monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    monkeypatch.setattr(
        sys.modules["alojax._tuning.tune_each"], "tune_strength", lambda *_: pytest.fail("Tuned alone.")
    )
    found = aj.tune_each(ridge(), X, Y)
    assert "weakest" in found.table()["limit"]
    for each, y in zip(found, Y.T, strict=True):
        assert_allclose(each.risk.predictions, held_out(X, y, each.model.penalty.strength), atol=1e-5)


def test_so_do_those_whose_risk_has_all_but_stopped_falling_where_rounding_ends_the_walk(monkeypatch):
    X, Y = draw(1e-3)
    monkeypatch.setattr(
        sys.modules["alojax._tuning.tune_each"], "tune_strength", lambda *_: pytest.fail("Tuned alone.")
    )
    found = aj.tune_each(ridge(), X, Y[:, 2:])
    assert_allclose(found.risks, [np.mean((y - held_out(X, y, 1e-18)) ** 2) for y in Y.T[2:]], rtol=1e-4)


def one_hot_study(loss):
    """Every level has its column. One has a single row, so that row's refit has solutions that predict it otherwise."""
    rng = np.random.default_rng(0)
    levels = (rng.integers(0, 2, 60), rng.integers(0, 4, 60), np.r_[2, rng.integers(0, 2, 59)])
    X = np.hstack([np.eye(level.max() + 1)[level] for level in levels])
    z = X[:, 0] - X[:, 2] + X[:, 6] + rng.logistic(size=60) / 2
    labels = {"Cox": np.c_[np.exp(-z), rng.random(60) < 0.8], "Logistic": z > 0.7, "Poisson": rng.poisson(np.exp(z))}
    return X, labels[type(loss).__name__]


@pytest.mark.parametrize("loss", [aj.losses.Cox(), aj.losses.Logistic(), aj.losses.Poisson()], ids=str)
def test_a_lasso_on_full_one_hot_columns_is_refitted_in_batches(loss, monkeypatch):
    (X, y), model, alone, refit_one = one_hot_study(loss), lasso(0.3, loss), [], refitter.refit_one
    monkeypatch.setattr(refitter, "refit_one", lambda *given: alone.append(given) or refit_one(*given))
    found = aj.loo(model, X, y).predictions
    assert len(alone) <= 3
    for row in range(0, 60, 6):
        assert_allclose(found[row], aj.fit(model, X, y, weights=np.arange(60) != row).predict(X)[row], atol=1e-6)

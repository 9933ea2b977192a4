"""The check of ALO, its repair by refits, and searches that rest on them."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso, ridge
from sklearn import linear_model, model_selection

import alojax as aj
from alojax import losses, metrics
from alojax._risk.refits import remainder

CROWDED = (60, 120)


def heavy_tailed(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(1.5, size=(150, 12))
    return X / X.std(axis=0), rng.logistic(size=150) < X[:, :4].sum(axis=1)


@pytest.mark.parametrize(
    "model, data, strengths",
    [
        (lasso, lambda seed: draw(CROWDED, seed=seed), [60, 45, 30, 15, 3, 1]),
        (partial(ridge, loss=losses.Logistic()), heavy_tailed, [30, 3, 0.1, 1e-3]),
    ],
    ids=["crowded lasso", "extreme rows"],
)
def test_large_errors_are_flagged_and_repaired(model, data, strengths):
    found = []
    for X, y in map(data, range(5)):
        for each in map(model, strengths):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                risk = aj.alo(each, X, y, uncertainty=False)
            assert all("loo(" in str(warning.message) for warning in caught) and len(caught) == (not risk.reliable)
            exact, repaired = (aj.loo(each, X, y, tol=tol, uncertainty=False) for tol in (0, 0.01))
            assert_allclose(repaired.predictions[~repaired.refitted], risk.predictions[~repaired.refitted])
            assert_allclose(repaired.predictions[repaired.refitted], exact.predictions[repaired.refitted], atol=0.02)
            assert_allclose(repaired.value, exact.value, rtol=0.01)
            found.append((abs(risk.value / exact.value - 1), not risk.reliable, repaired.refitted.mean()))
    error, flagged, share = np.array(found).T
    assert (error > 0.1).sum() >= 2 and flagged[error > 0.1].all()
    assert (error < 0.02).sum() >= 2 and flagged[error < 0.02].mean() <= 0.2
    assert share.min() == 1 if len(y) <= 100 else share[error < 0.02].mean() < 0.5


@pytest.mark.thorough
@pytest.mark.parametrize("standardize", [False, True])
def test_a_traced_flag_is_as_strict_as_an_ordinary_one(standardize):
    """With few positives, heavy tails and a copied column."""
    model = aj.Model(losses.Logistic(), aj.penalties.Lasso(0.4), standardize=standardize)
    traced, errors = jax.jit(aj.alo), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.standard_t(3, size=(80, 6))[:, [0, 0, 1, 2, 3, 4, 5]]
        y = 1.0 * ((X[:, 0] + rng.logistic(size=80) / 2).argsort().argsort() >= 72)
        with warnings.catch_warnings(action="ignore", category=aj.ReliabilityWarning):
            ordinary, risk, exact = (estimate(model, X, y) for estimate in (aj.alo, traced, aj.loo))
        assert_allclose(risk.value, ordinary.value, rtol=1e-6)
        errors.append(abs(risk.value / exact.value - 1))
        # At its own scales an ordinary call adds two errors, which may cancel in a traced one.
        assert risk.reliable == ordinary.reliable or (standardize and errors[-1] < 0.1)
        assert not risk.reliable or errors[-1] < 0.1
    assert min(errors) < 0.02 and max(errors) > 0.1


@pytest.mark.parametrize("seed", range(3))
def test_tune_reports_a_checked_risk_near_the_least(seed):
    X, y = draw(CROWDED, seed=seed)
    tuned = aj.tune(lasso(), X, y)
    exact = [aj.loo(lasso(strength), X, y, uncertainty=False).value for strength in np.geomspace(1, 40, 17)]
    assert_allclose(tuned.risk.value, aj.loo(tuned.model, X, y, uncertainty=False).value, rtol=0.01)
    assert tuned.risk.value < 1.03 * min(exact) and tuned.risk.reliable


def test_searches_take_another_estimator():
    (X, y), folds, strengths = draw(), model_selection.KFold(5), np.geomspace(0.1, 100, 31)
    expected = [
        np.mean((y - model_selection.cross_val_predict(linear_model.Ridge(strength), X, y, cv=folds)) ** 2)
        for strength in strengths
    ]
    for way in ({"estimator": partial(aj.kfold, folds=folds)}, {"groups": np.arange(60) // 12}):
        assert_allclose(aj.path(ridge(), X, y, strengths=strengths, **way, uncertainty=False).risks, expected)
        assert (
            0.999 * min(expected) < aj.tune(ridge(), X, y, **way, uncertainty=False).risk.value <= min(expected) + 1e-5
        )


def test_the_pooled_auc_of_a_nearly_constant_model_is_flagged():
    with pytest.warns(aj.ReliabilityWarning, match="pooled AUC is biased"):
        risk = aj.alo(ridge(1e9, losses.Logistic()), *draw(kind="binary"), metric=metrics.auc)
    assert risk.value == 0
    assert aj.alo(ridge(1.0, losses.Logistic()), *draw(kind="binary"), metric=metrics.auc).reliable


@pytest.mark.thorough
@pytest.mark.parametrize("strength", [1.0, 10.0])
def test_a_repair_of_the_svm_keeps_its_tolerance(strength):
    """ALO errs in one way for the rows on the margin and in another for the rest, so neither speaks for the other."""
    for seed in range(3):
        X, y = draw((1000, 60), "binary", seed)
        exact, repaired = (aj.loo(ridge(strength, losses.Hinge()), X, y, tol=tol).value for tol in (0, 0.01))
        assert_allclose(repaired, exact, rtol=0.01)


def test_the_bound_on_the_rest_holds_for_each_problem_of_a_batch():
    rng = np.random.default_rng(0)
    exposures = rng.exponential(size=(200, 300)) * (rng.random((200, 300)) > 0.2)
    changes, forced = exposures * rng.normal(0.1, 0.3, exposures.shape), rng.random(exposures.shape) < 0.01

    @jax.jit
    def bound_and_truth(changes, exposures, forced):
        queue = remainder.queue_of(forced, exposures)
        done = remainder.next_count(queue, remainder.next_count(queue, 0))
        changes, exposures = (jnp.take_along_axis(each, queue.order, -1) for each in (changes, exposures))
        rest = jnp.where(jnp.arange(300) >= done[..., None], changes, 0).sum(axis=-1)
        return remainder.remaining_change(changes, exposures, queue, jnp.arange(300), done, 16, False), rest, done

    bound, rest, done = bound_and_truth(changes, exposures, forced)
    assert (done == forced.sum(axis=1) + 32).all()
    assert np.mean(bound > abs(rest)) > 0.9 and np.median(bound / abs(rest)) < 3
    assert_allclose(bound_and_truth(changes[7], exposures[7], forced[7])[0], bound[7])

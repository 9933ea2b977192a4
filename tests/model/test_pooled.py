"""Metrics of whole vectors are told from metrics of one row, and are computed on the rows that were tested."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras, ridge
from scipy import sparse, stats
from sklearn import metrics as theirs
from sklearn.linear_model import Ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.metrics import Pooled

thorough = pytest.mark.thorough
X, y = draw()
WEIGHTS = extras(60)["weights"] * (np.arange(60) > 4)


def rmse(y, z):
    return jnp.sqrt(jnp.mean((y - z) ** 2))


def weighted_rmse(y, z, w):
    return jnp.sqrt(jnp.average((y - z) ** 2, weights=w))


@pytest.mark.parametrize(
    "metric",
    [
        rmse,
        lambda y, z: jnp.sum((y - z) ** 2),
        lambda y, z: jnp.median(abs(y - z)),
        lambda y, z: jnp.max(abs(y - z)),
        lambda y, z: jnp.sum((y - z) ** 2) / jnp.sum((y - y.mean()) ** 2),
        lambda y, z: abs(y - z) / abs(y).mean(),
        lambda y, z: -jnp.corrcoef(y, z)[0, 1],
        lambda y, z: jnp.sum((y - z) ** 2) / len(y),
        lambda y, z: -jnp.sum(y * (z > 0)) / jnp.sum(z > 0),
        lambda y, z: np.sqrt(np.mean((y - z) ** 2)),
        theirs.mean_squared_error,
    ],
)
def test_a_metric_of_whole_vectors_is_refused(metric):
    with pytest.raises(ValueError, match="Pooled"):
        aj.alo(ridge(), X, y, metric=metric)
    with pytest.raises(ValueError, match="Pooled"):
        aj.alo(ridge(), X, y).score(metric)
    with pytest.raises(ValueError, match="Pooled"):
        jax.eval_shape(lambda y: aj.alo(ridge(), X, y, metric=metric), y)


@pytest.mark.parametrize(
    "metric, expected",
    [
        (lambda y, z: jnp.mean((y - z) ** 2), np.square),
        (lambda y, z: jnp.max(jnp.array([0.8 * (y - z), -0.2 * (y - z)])), lambda r: r * (0.8 - (r < 0))),
        (lambda y, z: jnp.sum(jnp.array([1.0, 2.0]) * abs(y - z)), lambda r: 3 * abs(r)),
        (lambda y, z: jax.lax.cond(y > z, lambda: y - z, lambda: 0.0), lambda r: np.maximum(r, 0)),
    ],
)
def test_a_metric_of_one_row_may_reduce(metric, expected):
    risk = aj.alo(ridge(), X, y)
    assert_allclose(risk.score(metric), expected(y - risk.predictions).mean())


@thorough
def test_a_metric_may_close_over_a_traced_value():
    risk = aj.alo(ridge(), X, y)
    slope = jax.grad(lambda scale: risk.score(lambda y, z: scale * (y - z) ** 2))
    assert_allclose([slope(2.0), jax.jit(slope)(2.0)], risk.value)


@thorough
def test_a_row_of_several_targets_may_be_summed_but_not_averaged_under_a_root():
    targets = np.c_[y, draw(seed=1)[1]]
    risk = aj.alo(ridge(), X, targets)
    lengths = np.linalg.norm(targets - risk.predictions, axis=1)
    assert_allclose(risk.score(lambda y, z: jnp.linalg.norm(y - z)), lengths.mean())
    assert_allclose(risk.score(lambda y, z: jnp.sqrt(jnp.mean((y - z) ** 2, axis=-1))), lengths.mean() / 2**0.5)
    assert_allclose(risk.score(Pooled(rmse)), risk.value**0.5)
    with pytest.raises(ValueError, match=r"Pooled.*axis=-1"):
        risk.score(rmse)


@pytest.mark.parametrize("fn", [weighted_rmse, theirs.root_mean_squared_error])
def test_a_pooled_metric_is_weighted(fn):
    risk = aj.alo(ridge(), X, y, weights=WEIGHTS, metric=Pooled(fn))
    assert_allclose(risk.value, aj.alo(ridge(), X, y, weights=WEIGHTS).value ** 0.5)
    assert risk.reliable and risk.se is None and risk.pointwise is None


def test_one_that_takes_no_weights_needs_them_equal():
    risk = aj.alo(ridge(), X, y, weights=WEIGHTS > 0)
    assert_allclose(risk.score(Pooled(rmse)), risk.value**0.5)
    with pytest.raises(ValueError, match=r"unequal weights.*fn\(y, z, weights\)"):
        aj.alo(ridge(), X, y, weights=WEIGHTS).score(Pooled(rmse))


@thorough
@pytest.mark.parametrize(
    "call",
    [
        lambda **given: aj.holdout(ridge(), X, y, **given).value,
        lambda **given: aj.kfold(ridge(), X, y, **given).value,
        lambda **given: aj.loo(Ridge(), X, y, **given).value,
        lambda **given: aj.gcv(ridge(), X, y, **given).value,
        lambda **given: aj.alo(ridge(), sparse.csr_array(X), y, **given).value,
        lambda **given: aj.path(ridge(), X, y, strengths=[9, 3, 1], **given).risks,
        lambda **given: aj.grid([ridge(), ridge(9.0)], X, y, **given).risks,
        lambda **given: aj.tune(ridge(), X, y, **given).risk.value,
        lambda **given: aj.tune(ridge(), sparse.csr_array(X), y, **given).risk.value,
        lambda **given: aj.nested(ridge(), X, y, folds=2, **given).value,
        lambda **given: aj.learning_curve(ridge(), X, y, bags=2, **given).risks,
        lambda **given: aj.monotonize(Ridge(), X, y, bags=2, sizes=[20, 40], **given).curve.risks,
    ],
)
def test_a_numpy_metric_works_in_every_call(call):
    found = call(metric=Pooled(lambda y, z: -theirs.root_mean_squared_error(y, z), greater_is_better=True))
    assert_allclose(-found, call(metric=metrics.squared_error) ** 0.5, rtol=1e-3)


@thorough
def test_a_jax_metric_can_be_transformed_and_a_numpy_one_says_why_not():
    def risk(strength, metric, estimator=aj.alo, **given):
        return estimator(ridge(strength), X, y, metric=metric, **given).value

    slope = (risk(2.001, None) ** 0.5 - risk(1.999, None) ** 0.5) / 0.002
    assert_allclose(jax.grad(risk)(2.0, Pooled(rmse)), slope, rtol=1e-5)
    held = jax.jit(functools.partial(risk, metric=Pooled(rmse), estimator=aj.holdout))(2.0)
    assert_allclose(held, risk(2.0, None, aj.holdout) ** 0.5)
    assert np.isnan(jax.jit(functools.partial(risk, metric=Pooled(rmse), weights=WEIGHTS))(2.0))
    stack = jax.vmap(lambda strength: aj.alo(ridge(strength), X, y))(jnp.array([1.0, 9.0]))
    assert_allclose(stack.score(Pooled(theirs.mean_squared_error)), stack.value)
    with pytest.raises(ValueError, match="outside jit, vmap and grad"):
        jax.grad(risk)(2.0, Pooled(theirs.mean_squared_error))


@thorough
def test_many_hyperparameters_need_a_metric_with_a_gradient():
    def tuned(groups, metric):
        model = aj.Model(losses.Squared(), penalties.Ridge(groups=groups))
        return aj.tune(model, X, y, over=lambda model: model.penalty.factors, metric=metric).risk.value

    halves, in_numpy = np.arange(8) // 4, Pooled(theirs.root_mean_squared_error)
    assert_allclose([tuned(halves, in_numpy), tuned(halves, Pooled(rmse))], tuned(halves, None) ** 0.5, rtol=5e-3)
    with pytest.raises(ValueError, match="has no gradient"):
        tuned(np.arange(8), in_numpy)


def test_a_pooled_metric_must_give_one_number():
    with pytest.raises(ValueError, match="one number"):
        aj.alo(ridge(), X, y).score(Pooled(stats.spearmanr))


@pytest.mark.parametrize(
    "metric",
    [
        lambda y, z: rmse(y, z) / 5e4,
        lambda y, z: jnp.max(abs(y - z)) / 5e4,
        lambda y, z: rmse(y, jnp.clip(z, 5e4, 5e5)),
    ],
)
def test_a_metric_of_whole_vectors_is_refused_in_any_units(metric):
    with pytest.raises(ValueError, match="Pooled"):
        aj.kfold(Ridge(), X, 2e5 + 2e4 * y, metric=metric)


def test_a_pooled_metric_refuses_series_in_different_orders():
    with pytest.raises(ValueError, match="another order"):
        Pooled(rmse)(pd.Series(y), pd.Series(y)[::-1])

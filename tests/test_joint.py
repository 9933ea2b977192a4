"""Tuning many hyperparameters, against searches that use no gradient, and against fresh rows."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from numpy.testing import assert_allclose
from reference import WIDE, draw, lasso, ridge, ridge_solution, with_ones
from sklearn.model_selection import KFold

import alojax as aj
from alojax import kernels, losses, metrics, penalties

HALVES = np.arange(8) // 4

pytestmark = pytest.mark.thorough


def factors(model):
    return model.penalty.factors


def banded(values=None, loss=None):
    return aj.Model(loss or losses.Squared(), penalties.Ridge(1.0, values, groups=HALVES))


def closed_form(X, y, diagonal):
    A = with_ones(X)
    hat = A @ np.linalg.solve(A.T @ A + np.diag(np.r_[diagonal, 0]), A.T)
    return np.mean(((y - hat @ y) / (1 - np.diag(hat))) ** 2)


def least(risk, size):
    return scipy.optimize.minimize(lambda logs: risk(np.exp(logs)), np.ones(size), method="Nelder-Mead").fun


def true_risk(tuned, truth):
    return 1 + np.sum((tuned.fit.coef - truth) ** 2) + tuned.fit.intercept**2


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        optax.adam(0.3),
        optax.lbfgs(),
        optax.adam(optax.warmup_constant_schedule(0, 0.3, 10)),
        optax.adam(optax.linear_schedule(0, 0.3, 1, transition_begin=40)),
        optax.MultiSteps(optax.adam(0.3), 2),
    ],
    ids=["default", "adam", "l-bfgs", "warm-up", "late start", "gathered gradients"],
)
def test_a_penalty_per_group_reaches_the_least_risk(optimizer):
    X, y = draw()
    tuned = aj.tune(banded(), X, y, over=factors, optimizer=optimizer, steps=400)
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)
    assert_allclose(tuned.risk.value, closed_form(X, y, np.asarray(factors(tuned.model))[HALVES]))
    assert tuned.model.penalty.strength == 1 and "slightly optimistic" in repr(tuned)
    values, risks = tuned.history["values"], tuned.history["risk"]
    assert_allclose(risks[-1], closed_form(X, y, values[-1][HALVES]))
    assert_allclose(risks[0], aj.tune(ridge(), X, y).risk.value, rtol=1e-6)


def test_the_terms_of_a_sum_stand_for_their_strengths():
    (X, y), first, second = draw(), np.diag(1.0 - HALVES), np.diag(1.0 * HALVES)
    model = aj.Model(losses.Squared(), penalties.Quadratic(1.0, first) + penalties.Quadratic(1.0, second))
    tuned = aj.tune(model, X, y, over=lambda model: model.penalty.parts)
    assert tuned.history["values"].shape[1] == 2
    assert_allclose([part.matrix for part in tuned.model.penalty.parts], [first, second])
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)


def test_another_estimator_can_be_descended():
    (X, y), folded = draw(), partial(aj.kfold, folds=np.arange(60) % 3, uncertainty=False)
    tuned = aj.tune(banded(), X, y, over=factors, estimator=folded)
    assert_allclose(tuned.risk.value, least(lambda values: float(folded(banded(values), X, y).value), 2), rtol=2e-4)


def test_wide_data_keeps_a_free_column_and_is_told_of_its_optimism():
    X, y = draw(WIDE)
    tuned = aj.tune(aj.Model(losses.Squared(), penalties.Ridge(1.0, np.arange(50) > 0)), X, y, over=factors, steps=4)
    assert factors(tuned.model)[0] == 0 and (factors(tuned.model)[1:] > 0).all() and not tuned.converged
    assert_allclose(tuned.risk.value, closed_form(X, y, factors(tuned.model)), rtol=1e-6)
    assert tuned.risk.value < 0.5 * tuned.history["risk"][0] and "FAR TOO OPTIMISTIC" in repr(tuned)


class Softened(eqx.Module):
    width: float

    def __call__(self, y, z):
        return self.width * jnp.sqrt(self.width**2 + (y - z) ** 2)


def test_a_losss_own_parameter_needs_a_fixed_metric():
    X, y = draw()
    y, model = y + 30 * (np.arange(60) % 15 == 0), aj.Model(Softened(20.0), penalties.Ridge(1.0))
    with pytest.raises(ValueError, match=r"loss\.width.*fixed metric"):
        aj.tune(model, X, y, over=lambda model: model.loss.width)
    tuned = aj.tune(model, X, y, over=lambda model: model.loss.width, metric=metrics.absolute_error)
    assert 0 < tuned.model.loss.width < 3 and tuned.model.penalty.strength == 1
    assert tuned.risk.value < 0.8 * tuned.history["risk"][0]


@pytest.mark.parametrize("length", [2.0, 1e-9, 1e5])
def test_a_kernels_length_is_found_even_from_a_plateau(length):
    X = np.linspace(-3, 3, 60)[:, None]
    y = np.sin(3 * X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=60)
    model = aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(length))
    tuned = aj.tune(model, X, y, over=lambda model: (model.penalty, model.kernel))
    assert np.mean((tuned.fit.predict(X + 0.03) - np.sin(3 * X[:, 0] + 0.09)) ** 2) < 0.005


def test_the_units_of_x_and_y_do_not_matter():
    X, y = draw()
    plain, scaled = (aj.tune(banded(), X * scales, y, over=factors).risk.value for scales in (1, 1e4**HALVES))
    assert_allclose(scaled, plain, rtol=1e-3)
    y, model = y + 30 * (np.arange(60) % 15 == 0), ridge(loss=losses.Huber())
    tuned = aj.tune(model, X, y / 1e4, over=lambda m: (m.loss, m.penalty), metric=metrics.absolute_error)
    assert tuned.model.loss.delta < 3e-4 and tuned.risk.value < 0.8 * tuned.history["risk"][0]


class Named(eqx.Module):
    scales: jax.Array
    name: str = "halves"

    def __call__(self, coef):
        return self.scales[HALVES] @ coef**2 / 2


def test_a_users_penalty_is_tuned_whatever_else_it_holds():
    (X, y), model = draw(), aj.Model(losses.Squared(), Named(jnp.ones(2)))
    tuned = aj.tune(model, X, y, over=lambda model: model.penalty)
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)


def test_a_metric_with_steps_is_searched_by_its_values():
    X, y = draw(kind="binary")
    given = {"metric": metrics.error_rate, "uncertainty": False}
    tuned = aj.tune(banded(loss=losses.Logistic()), X, y, over=factors, **given)
    assert len(np.unique(tuned.history["risk"])) > 1 and tuned.risk.value == tuned.history["risk"].min()


@pytest.mark.parametrize(
    "penalty, over, nonzero, gain",
    [
        (penalties.ElasticNet(), lambda model: (model.penalty.strength, model.penalty.l1_ratio), 40, 0.99),
        (penalties.Lasso(), factors, 4, 1.0),
        (penalties.Lasso(), factors, 40, 1.01),
    ],
)
@pytest.mark.filterwarnings("ignore:The best strength")
def test_sparse_penalties_are_no_worse_on_fresh_rows_than_one_strength(penalty, over, nonzero, gain):
    model, truth, ratios = aj.Model(losses.Squared(), penalty), 1.5 / nonzero**0.5 * (np.arange(40) < nonzero), []
    for rng in map(np.random.default_rng, range(3)):
        X = rng.normal(size=(80, 40))
        y = X @ truth + rng.normal(size=80)
        ratios.append(np.divide(*(true_risk(aj.tune(model, X, y, over=each), truth) for each in (over, None))))
    assert np.mean(ratios) < gain


@pytest.mark.parametrize(
    "model, options, message",
    [
        (ridge(), {"over": lambda model: model.kernel.length}, "could not be applied"),
        (ridge(), {"over": lambda model: model.intercept}, "fixed"),
        (banded(), {"over": lambda model: model.penalty.factors[0]}, "whole leaves"),
        (ridge(0.0), {"over": factors}, "strength is 0"),
        (banded(), {"over": factors, "optimizer": "adam"}, "from optax"),
        (banded([1, 2, 3]), {}, "2 groups"),
        (ridge(), {"over": factors, "estimator": partial(aj.loo, tol=0.01)}, "no gradient"),
        (lasso(), {"steps": 0}, "steps"),
    ],
)
def test_bad_searches(model, options, message):
    with pytest.raises(ValueError, match=message):
        aj.tune(model, *draw(), **options)


def test_nested_tunes_without_each_fold_of_whole_groups():
    (X, y), groups, folds = draw(), np.arange(60) // 2, np.arange(60) // 20
    expected = np.zeros(60)
    for test in (folds == fold for fold in range(3)):
        strength = aj.tune(ridge(), X[~test], y[~test], groups=groups[~test]).model.penalty.strength
        expected[test] = with_ones(X[test]) @ ridge_solution(X[~test], y[~test], strength * np.eye(8))
    risk = aj.nested(ridge(), X, y, folds=folds, groups=groups)
    assert_allclose(risk.predictions, expected, atol=2e-3)
    assert risk.se > 0


def test_nested_splits_each_training_set_anew():
    (X, y), halves = draw(), partial(aj.kfold, folds=KFold(2))
    fit = aj.tune(ridge(), X[30:], y[30:], estimator=halves).fit
    assert_allclose(
        aj.nested(ridge(), X, y, folds=KFold(2), estimator=halves).predictions[:30], fit.predict(X[:30]), atol=0.01
    )


def test_nested_exposes_a_search_that_fits_noise():
    X, y = draw(WIDE)[0], np.random.default_rng(1).normal(size=20)
    tuned, honest = aj.tune(ridge(), X, y, over=factors), aj.nested(ridge(), X, y, over=factors, folds=4)
    assert tuned.risk.value < 0.5 * y.var() < y.var() < honest.value


def train(risk, parameters, optimizer, steps):
    @eqx.filter_jit
    def step(parameters, state):
        updates, state = optimizer.update(eqx.filter_grad(risk)(parameters), state)
        return eqx.apply_updates(parameters, updates), state

    state = optimizer.init(eqx.filter(parameters, eqx.is_array))
    for _ in range(steps):
        parameters, state = step(parameters, state)
    return parameters


def test_a_network_is_trained_on_the_risk_of_its_head():
    rng = np.random.default_rng(0)
    X, fresh = rng.normal(size=(2, 200, 4))
    y, truth = (np.sin(rows[:, 0] + rows[:, 1]) * 2 for rows in (X, fresh))
    y, start = y + 0.1 * rng.normal(size=200), eqx.nn.MLP(4, 6, 8, 1, jnp.tanh, key=jax.random.key(0))
    trained = train(lambda net: aj.alo(ridge(0.01), jax.vmap(net)(X), y).value, start, optax.adam(0.03), 100)
    before, after = (
        np.mean((aj.fit(ridge(0.01), jax.vmap(net)(X), y).predict(jax.vmap(net)(fresh)) - truth) ** 2)
        for net in (start, trained)
    )
    assert after < 0.2 * before


@pytest.mark.parametrize("estimator", [aj.alo, partial(aj.kfold, folds=4)])
def test_reweighting_finds_the_corrupted_rows(estimator):
    (X, y), bad = draw(), np.arange(60) % 10 == 0

    def risk(logits):
        # The weights train, and every row is scored alike.
        held = estimator(ridge(), X, y + 15 * bad, weights=jax.nn.sigmoid(logits), uncertainty=False).predictions
        return jnp.mean(abs(y + 15 * bad - held))

    weights = jax.nn.sigmoid(train(risk, jnp.zeros(60), optax.adam(0.2), 30))
    assert weights[bad].max() < 0.1 and weights[~bad].mean() > 0.4

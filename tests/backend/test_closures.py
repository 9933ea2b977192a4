"""A call takes the present values of what a user's function reads, and its result keeps them."""

import copy
import functools
import math
import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, ridge
from sklearn.base import clone

import alojax as aj
from alojax import losses, penalties
from alojax.sklearn import ALORegressor, MonotonizedRegressor

(X, y), NEW = draw(), draw(seed=1)[0][:5]
GAMMA = 0.05


def half_squared(y, z):
    return (y - z) ** 2 / 2


def rbf(a, b):
    return jnp.exp(-GAMMA * ((a - b) ** 2).sum())


class Scaled(eqx.Module):
    scale: jax.Array

    def __call__(self, a, b):
        return self.scale * rbf(a, b)


def with_kernel(kernel):
    return aj.Model(losses.Squared(), penalties.Ridge(0.1), kernel=kernel, intercept=False)


def kernel_ridge(gamma):
    inner, cross = (np.exp(-gamma * ((rows[:, None] - X) ** 2).sum(-1)) for rows in (X, NEW))
    return cross @ np.linalg.solve(inner + 0.1 * np.eye(len(X)), y)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_fit_keeps_its_kernel(kind, x64, monkeypatch):
    with jax.enable_x64(x64):
        model = with_kernel(rbf if kind == "function" else Scaled(jnp.ones(())))
        fit, new = aj.fit(model, X, y), jnp.asarray(NEW)
        monkeypatch.setattr(sys.modules[__name__], "GAMMA", 0.5)
        later, traced = aj.fit(model, X, y), jax.jit(aj.Fit.predict)
        for same in (fit, copy.deepcopy(fit), pickle.loads(pickle.dumps(fit))):
            assert_allclose(same.predict(NEW), kernel_ridge(0.05), atol=1e-8 if x64 else 1e-6)
        assert_allclose([traced(fit, new), traced(later, new)], [kernel_ridge(0.05), kernel_ridge(0.5)], atol=1e-4)


@pytest.mark.parametrize("call", [aj.fit, aj.tune])
def test_a_fit_keeps_its_mean_when_an_array_is_overwritten(call):
    line = np.array([2.0, 1.0])
    result = call(ridge(1.0, losses.Custom(half_squared, mean=lambda z: jnp.array([z, 1]) @ line)), X, y)
    line[:] = 0
    assert_allclose(result.predict_mean(NEW), 2 * result.predict(NEW) + 1)


def test_fits_of_one_model_have_one_structure():
    first, second = aj.fit(with_kernel(rbf), X, y), aj.fit(with_kernel(rbf), X, 3 * y)
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), first, second)
    assert_allclose(stacked.predict(NEW), np.outer([1, 3], kernel_ridge(GAMMA)), atol=1e-8)
    assert jax.tree.structure(eqx.filter_eval_shape(aj.fit, with_kernel(rbf), X, y)) == jax.tree.structure(first)


@pytest.mark.thorough
def test_a_traced_closure_leaves_a_transformation_with_its_fit():
    def fit(gamma):
        return aj.fit(with_kernel(lambda a, b: jnp.exp(-gamma * ((a - b) ** 2).sum())), X, y)

    fits = jax.vmap(fit)(jnp.array([0.05, 0.5]))
    assert_allclose(fits.predict(NEW), [kernel_ridge(0.05), kernel_ridge(0.5)], atol=1e-8)


WRAPPERS = {
    "cond": lambda fn: lambda y: jax.lax.cond(y > 0, fn, fn, y),
    "piecewise": lambda fn: lambda y: jnp.piecewise(y, [y > 0], [fn, fn]),
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "callback": lambda fn: lambda y: jax.pure_callback(fn, y, y, vmap_method="expand_dims"),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_changed_variable_takes_effect_in_an_inner_function(kind):
    target, scale = WRAPPERS[kind](lambda y: scale * y), 1.0
    model = ridge(1.0, lambda y, z: half_squared(target(y), z))
    aj.fit(model, X, y)
    scale = 3.0
    assert_allclose(aj.fit(model, X, y).coef, aj.fit(ridge(1.0), X, 3 * y).coef)


def test_losses_that_differ_only_in_a_callback_differ():
    def scaled(scale):
        return lambda y, z: half_squared(WRAPPERS["callback"](lambda y: scale * y)(y), z)

    for scale in (1.0, 3.0):
        assert_allclose(aj.fit(ridge(1.0, scaled(scale)), X, y).coef, aj.fit(ridge(1.0), X, scale * y).coef)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_function_may_close_over_a_random_key(wrap):
    plain = aj.fit(ridge(1.0), X, y)
    for key in map(jax.random.key, (0, 1)):
        noise = wrap(lambda key=key: jax.random.normal(key))
        loss = losses.Custom(lambda y, z, noise=noise: half_squared(y + noise(), z), mean=lambda z, f=noise: z - f())
        fit = aj.fit(ridge(1.0, loss), X, y)
        assert_allclose(fit.intercept, plain.intercept + jax.random.normal(key))
        assert_allclose(fit.predict_mean(NEW), plain.predict(NEW))


MEANS = [jnp.exp, jax.nn.sigmoid, jax.nn.softplus, jax.scipy.special.expit, functools.partial(jnp.multiply, 2.0)]


@pytest.mark.parametrize("mean", MEANS)
def test_a_function_of_jax_can_be_pickled_as_a_mean(mean):
    tuned = aj.tune(ridge(1.0, losses.Custom(half_squared, mean=mean)), X, y)
    for same in (pickle.loads(pickle.dumps(tuned)), copy.deepcopy(tuned)):
        assert_allclose(same.predict_mean(NEW), mean(tuned.predict(NEW)))
        assert_allclose(aj.fit(same.model, X, y).predict_mean(NEW), tuned.predict_mean(NEW))


@pytest.mark.thorough
@pytest.mark.parametrize("x64", [True, False])
def test_a_traced_fit_keeps_its_kernel_in_either_precision(x64, monkeypatch):
    with jax.enable_x64(x64):
        saved = pickle.dumps(fit := jax.jit(aj.fit)(with_kernel(rbf), X, y))
    monkeypatch.setattr(sys.modules[__name__], "GAMMA", 0.5)
    with jax.enable_x64(not x64):
        found = fit.predict(NEW), jax.jit(aj.Fit.predict)(pickle.loads(saved), NEW)
    assert_allclose(found, [kernel_ridge(0.05)] * 2, atol=1e-3)


def test_a_risk_keeps_its_loss_and_its_mean():
    scale = 2.0
    loss = losses.Custom(lambda y, z: half_squared(y, scale * z), mean=lambda z: scale * z)
    risk = aj.alo(ridge(1.0, loss), X, y, metric=aj.metrics.absolute_error)
    scale = 5.0
    errors = np.mean((y - 2 * risk.predictions) ** 2)
    assert_allclose([risk.score(aj.metrics.squared_error), risk.score(aj.metrics.deviance)], [errors, errors / 2])


class Jittered(eqx.Module):
    key: jax.Array

    def __call__(self, y, z):
        return half_squared(y + jax.random.normal(self.key), z)


def test_a_module_may_hold_a_random_key():
    key = jax.random.key(0)
    assert_allclose(
        aj.alo(ridge(1.0, Jittered(key)), X, y).predictions,
        aj.alo(ridge(1.0), X, y + jax.random.normal(key)).predictions,
    )


def test_a_regressor_keeps_its_mean():
    scale = 2.0
    regressor = ALORegressor(losses.Custom(half_squared, mean=lambda z: scale * z)).fit(X, y)
    scale = 5.0
    assert_allclose(regressor.predict(NEW), 2 * (NEW @ regressor.coef_ + regressor.intercept_))


def test_a_regressor_keeps_its_inverse_link():
    scale = 2.0
    regressor = ALORegressor(inverse_link=lambda z: scale * z, scoring="neg_mean_squared_error").fit(X, y)
    scale, means = 5.0, 2 * (X @ regressor.coef_ + regressor.intercept_)
    assert_allclose(regressor.predict(X), means)
    assert_allclose(regressor.score(X, y), -np.mean((y - means) ** 2))


@pytest.mark.parametrize("inverse_link", [np.tanh, lambda z: np.array([math.tanh(each) for each in z])])
def test_an_inverse_link_may_be_in_numpy(inverse_link):
    regressor = ALORegressor(inverse_link=inverse_link).fit(X, y)
    assert_allclose(regressor.predict(NEW), np.tanh(NEW @ regressor.coef_ + regressor.intercept_))


def test_a_bag_keeps_its_mean():
    scale = 2.0
    plain, scaled = (
        MonotonizedRegressor(ridge(1.0, losses.Custom(half_squared, mean=mean)), random_state=0).fit(X, y)
        for mean in (None, lambda z: scale * z)
    )
    scale = 5.0
    assert_allclose(scaled.predict(NEW), 2 * plain.predict(NEW))


@pytest.mark.parametrize(
    "duplicate", [lambda value: pickle.loads(pickle.dumps(value)), copy.copy, copy.deepcopy, clone]
)
def test_a_function_of_jax_can_be_a_regressors_setting(duplicate):
    regressor = ALORegressor(kernel=jnp.dot, inverse_link=jnp.exp, over=False).fit(X, y)
    same = duplicate(regressor)
    assert same.inverse_link is regressor.inverse_link is jnp.exp
    same = same.fit(X, y) if duplicate is clone else same
    assert_allclose(same.predict(NEW), np.exp(ALORegressor(over=False).fit(X, y).predict(NEW)))

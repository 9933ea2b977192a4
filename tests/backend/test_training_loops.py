"""Features and row weights are learned by the risk's gradient, in a loop of the user's own."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import draw, ridge

import alojax as aj


def train(risk, parameters, optimizer, steps):
    @eqx.filter_jit
    def step(parameters, state):
        updates, state = optimizer.update(eqx.filter_grad(risk)(parameters), state)
        return eqx.apply_updates(parameters, updates), state

    state = optimizer.init(eqx.filter(parameters, eqx.is_array))
    for _ in range(steps):
        parameters, state = step(parameters, state)
    return parameters


@pytest.mark.thorough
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
@pytest.mark.thorough
def test_reweighting_finds_the_corrupted_rows(estimator):
    (X, y), bad = draw(), np.arange(60) % 10 == 0

    def risk(logits):
        # The weights train, and every row is scored alike.
        held = estimator(ridge(), X, y + 15 * bad, weights=jax.nn.sigmoid(logits), uncertainty=False).predictions
        return jnp.mean(abs(y + 15 * bad - held))

    weights = jax.nn.sigmoid(train(risk, jnp.zeros(60), optax.adam(0.2), 30))
    assert weights[bad].max() < 0.1 and weights[~bad].mean() > 0.4

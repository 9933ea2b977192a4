"""``alo(jumps=True)``: a slope in the lasso's strength that sees columns enter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import alojax as aj
from alojax import losses, metrics, penalties

rng = np.random.default_rng(0)
ROWS = rng.standard_t(6, (5150, 60))
LABELS = ROWS[:, :5].sum(axis=1) + 2 * rng.normal(size=len(ROWS))
X, y, NEW, FRESH = ROWS[:150], LABELS[:150], ROWS[150:], LABELS[150:]


def lasso(strength):
    return aj.Model(losses.Squared(), penalties.Lasso(strength))


def test_the_value_is_unchanged():
    assert aj.alo(lasso(50.0), X, y, jumps=True).value == aj.alo(lasso(50.0), X, y).value


@pytest.mark.thorough
def test_descent_with_jumps_ends_near_the_tuned_choice():
    def risk(log_strength):
        return aj.alo(lasso(jnp.exp(log_strength)), X, y, jumps=True, uncertainty=False).value

    def fresh_error(model):
        return np.mean((aj.fit(model, X, y).predict(NEW) - FRESH) ** 2)

    step, tuned = jax.jit(jax.value_and_grad(risk)), aj.tune(lasso(1.0), X, y).model
    assert fresh_error(lasso(4.0)) > 1.2 * fresh_error(tuned)
    for position in np.log([4.0, 300.0]):
        for _ in range(40):
            value, slope = step(position)
            before, position = position, position - np.clip(2 * slope / value, -0.3, 0.3)
        assert value == approx(float(aj.alo(lasso(np.exp(before)), X, y).value))
        assert fresh_error(lasso(np.exp(position))) < 1.02 * fresh_error(tuned)


@pytest.mark.thorough
def test_a_structured_penalty_has_no_known_jumps():
    def risk(strength):
        return aj.alo(aj.Model(losses.Squared(), penalties.FusedLasso(strength)), X[:, :3], y, jumps=True).value

    with pytest.raises(ValueError, match="jumps are known only for Lasso"):
        jax.eval_shape(risk, 1.0)


@pytest.mark.thorough
def test_a_pooled_metric_jumps_in_its_own_units():
    def slope(metric):
        slopes = jax.grad(lambda model: aj.alo(model, X, y, metric=metric, jumps=True, uncertainty=False).value)
        return float(slopes(lasso(50.0)).penalty.strength)

    squared = slope(metrics.squared_error)
    assert slope(metrics.r2) == approx(-squared / y.var())
    assert slope(metrics.Pooled(lambda y, z: 3 * jnp.mean((y - z) ** 2))) == approx(3 * squared)

"""A fit that fails, or a risk that is in doubt, says so in its status, its warning and its summary."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import WIDE, draw, lasso, ridge

import alojax as aj
from alojax import losses

X, y = draw()
X, y = np.round(3 * X), np.round(y)
X[:, 0] = X[:, 0] > 3
SQUARED = losses.Squared()


@pytest.mark.parametrize(
    "labels", [X[:, 1] > 3, (y > 0) | (X[:, 0] == 1), np.ones(60), np.zeros(60)], ids=["all", "some", "ones", "zeros"]
)
def test_separated_classes_do_not_converge(labels):
    with pytest.warns(aj.ConvergenceWarning, match="separable") as caught:
        fit = aj.fit(aj.Model(losses.Logistic()), X, labels)
    assert caught[0].filename == __file__
    assert fit.status == aj.Status.NOT_CONVERGED and not fit.converged and np.isnan(fit.coef).all()
    assert "NOT_CONVERGED" in repr(fit)


def test_a_loss_that_is_never_finite_says_so():
    with pytest.warns(aj.ConvergenceWarning, match="NaN or infinite"):
        fit = aj.fit(ridge(1.0, lambda y, z: jnp.log(-1 - (y - z) ** 2)), X, y)
    assert fit.status == aj.Status.NOT_FINITE


def test_a_kink_at_the_solution_is_not_passed_off_as_an_optimum():
    with pytest.warns(aj.ConvergenceWarning, match="kink"):
        assert not aj.fit(aj.Model(SQUARED, lambda coef: 50 * abs(coef).sum()), X, y).converged


@pytest.mark.parametrize("strength", [0.0, 1e-15])
def test_a_leverage_of_one_names_its_row(strength):
    with pytest.warns(aj.ReliabilityWarning, match="row 9, whose leverage is 1"):
        risk = aj.alo(ridge(strength), np.c_[X[:, :7], np.arange(60) == 9], y)
    assert risk.status == aj.Status.SINGULAR and not risk.reliable and np.isnan(risk.value) and risk.fit.converged
    assert np.flatnonzero(np.isnan(risk.predictions)).tolist() == [9]


def test_lost_digits_are_reported():
    nearly = np.c_[X[:, :7], X[:, 6] + 1e-13 * X[:, 7]]
    with pytest.warns(aj.ConvergenceWarning, match="three digits"):
        risk = aj.alo(ridge(0.0), nearly, y)
    assert risk.status == aj.Status.SINGULAR and not risk.reliable


def test_a_crowded_lasso_is_unreliable():
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        risk = aj.alo(lasso(1.0), *draw(WIDE))
    assert risk.status == aj.Status.OK and not risk.reliable and "unreliable" in repr(risk)
    # Under grad the value is traced and the status is not, so there is no message to compose.
    slope = jax.grad(lambda model: aj.alo(model, *draw(WIDE)).value)(lasso(1.0)).penalty.strength
    with pytest.warns(aj.ReliabilityWarning):
        assert slope == pytest.approx(float(aj.alo(lasso(1.000001), *draw(WIDE)).value - risk.value) / 1e-6, rel=1e-3)
    assert aj.alo(lasso(50.0), *draw(WIDE), weights=np.full(20, 50), frequency=True).reliable


def test_a_loss_that_is_flat_on_most_rows_is_unreliable():
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        assert not aj.alo(ridge(0.01, losses.Huber(0.01)), X, y).reliable
    assert aj.alo(ridge(0.01, losses.Huber(1.0)), X, y).reliable
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        assert not aj.alo(ridge(0.001, losses.Logistic()), np.arange(6)[:, None], [0, 0, 0, 1, 1, 1]).reliable


def test_an_overflowing_metric_is_reported():
    with pytest.warns(aj.ReliabilityWarning, match="metric is NaN or infinite at rows"):
        assert aj.alo(ridge(), X, y, metric=lambda y, z: jnp.log(y)).status == aj.Status.NOT_FINITE


def test_results_print_briefly_and_pickle():
    tuned = aj.tune(ridge(), X, y)
    assert len(repr(tuned).splitlines()) == 4 and f"{float(tuned.risk.value):.6g}" in repr(tuned)
    assert repr(lasso(2, losses.Huber(3))) == "Model(Huber(delta=3), Lasso(strength=2))"
    assert np.array_equal(pickle.loads(pickle.dumps(tuned)).fit.predict(X), tuned.fit.predict(X))

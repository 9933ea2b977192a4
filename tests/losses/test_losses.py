"""Each loss against its definition, and its fit and ALO against SciPy and explicit Newton steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from reference import draw, extras, newton_predictions, ridge, with_ones
from scipy import optimize, special, stats
from sklearn.metrics import mean_tweedie_deviance

import alojax as aj
from alojax import losses


def cauchy(y, z):
    return jnp.log1p((y - z) ** 2)


def welsch(y, z):
    return -jnp.expm1(-((y - z) ** 2) / 8)


def log_cosh(y, z):
    return jnp.logaddexp(z - y, y - z)


@pytest.mark.parametrize(
    "loss, power",
    [(losses.Squared(), 0), (losses.Poisson(), 1), (losses.Gamma(), 2)]
    + [(losses.Tweedie(power), power) for power in (1, 1.01, 1.5, 2, 3)],
)
def test_default_metric_is_the_deviance(loss, power):
    X, y = draw(kind="count" if power < 2 else "positive")
    risk = aj.alo(ridge(30.0, loss), X, y)
    z = np.asarray(risk.predictions)
    expected = mean_tweedie_deviance(y, np.exp(z) if power else z, power=power)
    assert risk.value == approx(expected, rel=1e-11)


@pytest.mark.parametrize("loss", [losses.Poisson(), losses.NegativeBinomial(1e-3), losses.NegativeBinomial(1e-9)])
def test_deviances_of_large_counts_do_not_cancel_in_float32(loss):
    y, z = np.float32(2**20), np.float32(np.log(2**20) + 0.05)
    mean, size = np.exp(float(z)), 1 / float(getattr(loss, "dispersion", 1e-15))
    expected = 2**20 * np.log(2**20 / mean) + (2**20 + size) * np.log1p((mean - 2**20) / (2**20 + size))
    with jax.enable_x64(False):
        assert float(jax.tree.map(np.float32, loss)(y, z)) == approx(expected, rel=1e-3)


def test_other_losses_match_their_definitions():
    X, counts = draw(kind="count")
    z, labels = X[:, 0], 1.0 * (counts > 1)
    assert np.asarray(losses.Logistic()(labels, z)) == approx(-stats.bernoulli.logpmf(labels, special.expit(z)))
    assert np.asarray(losses.Huber(0.7)(counts, z)) == approx(special.huber(0.7, counts - z))
    assert np.asarray(losses.SquaredHinge()(labels, z)) == approx(np.maximum(0, 1 - (2 * labels - 1) * z) ** 2)
    saturated, fitted = (stats.nbinom.logpmf(counts, 2, 2 / (2 + mean)) for mean in (counts, np.exp(z)))
    assert np.asarray(losses.NegativeBinomial(0.5)(counts, z)) == approx(saturated - fitted)


@pytest.mark.parametrize(
    "loss, kind",
    [
        (losses.Logistic(), "binary"),
        (losses.SquaredHinge(), "binary"),
        (losses.Poisson(), "count"),
        (losses.Tweedie(1.4), "count"),
        (losses.NegativeBinomial(0.5), "count"),
        (losses.Gamma(), "positive"),
        (losses.Huber(0.8), "real"),
        (cauchy, "real"),
        (welsch, "real"),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_fit_is_optimal_and_alo_is_one_newton_step(loss, kind):
    X, y = draw(kind=kind)
    given = extras(len(y))
    weights, offset = given.values()
    risk = aj.alo(ridge(2.0, loss), X, y, **given)

    def objective(theta):
        return weights @ loss(y, with_ones(X) @ theta + offset) + theta[:-1] @ theta[:-1]

    expected = optimize.minimize(jax.jit(jax.value_and_grad(objective)), np.zeros(9), jac=True, tol=1e-10).x
    assert np.r_[risk.fit.coef, risk.fit.intercept] == approx(expected, abs=1e-6)

    z, step = np.asarray(risk.fit.predict(X, offset)), 1e-4
    below, here, above = (weights * np.asarray(loss(y, z + move)) for move in (-step, 0, step))
    g, d = (above - below) / (2 * step), (above - 2 * here + below) / step**2
    assert (d < 0).any() or loss not in (cauchy, welsch)
    assert np.asarray(risk.predictions) == approx(newton_predictions(X, z, g, d, 2 * np.eye(8)), abs=1e-5)


@pytest.mark.filterwarnings("ignore:The risk is unreliable. ALO may be")
@pytest.mark.parametrize(
    "loss, kind, scales",
    [
        (log_cosh, "real", (1e-4, 1e2, 1e5)),
        (losses.Huber(1.0), "real", (1e-8, 1e2, 1e6)),
        (losses.Poisson(), "count", (1e-6, 1e9)),
        (losses.Gamma(), "positive", (1e-12, 1e12)),
    ],
    ids=["log cosh", "Huber", "Poisson", "Gamma"],
)
@pytest.mark.parametrize("checked", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_cold_starts_converge_at_any_scale_of_y(loss, kind, scales, checked):
    X, y = draw(kind=kind)
    for scale in scales:
        fit = aj.alo(ridge(1e-7, loss), X, scale * y).fit if checked else aj.fit(ridge(1e-7, loss), X, scale * y)
        g = np.asarray(jax.vmap(jax.grad(loss, 1))(scale * y, fit.predict(X)))
        assert abs(X.T @ g + 1e-7 * fit.coef).max() < 1e-7 * abs(g).sum()


def test_a_saturating_loss_finds_distant_data_and_ignores_outliers():
    X, y = draw()
    clean = aj.alo(ridge(0.1, welsch), X, y, weights=np.arange(60) >= 5)
    spoiled = aj.alo(ridge(0.1, welsch), X, np.where(np.arange(60) < 5, 1e6, y + 1000))
    assert np.asarray(spoiled.fit.coef) == approx(np.asarray(clean.fit.coef), abs=1e-7)


def test_a_row_of_no_weight_may_overflow():
    X, y = draw(kind="count")
    weights = 1.0 * (np.arange(60) > 0)
    expected = aj.alo(ridge(1.0, losses.Poisson()), X, y, weights=weights).value
    X[0, 0] = 1e5
    assert aj.alo(ridge(1.0, losses.Poisson()), X, y, weights=weights).value == approx(float(expected))


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (losses.Squared(), "real"),
        (losses.Logistic(), "binary"),
        (losses.Poisson(), "count"),
        (losses.Multinomial(3), "binary"),
        (losses.Hinge(), "binary"),
        (losses.Pinball(0.8), "real"),
        (losses.EpsilonInsensitive(0.3), "real"),
    ],
    ids=str,
)
def test_derivatives_that_are_written_out_are_those_of_autodiff(loss, kind):
    y = draw(kind=kind)[1]
    z = np.random.default_rng(0).normal(size=(60, 3) if loss.outputs else 60) * 5
    expected = (jax.vmap(each)(y, z) for each in (loss, jax.grad(loss, 1), jax.hessian(loss, 1)))
    for found, reference in zip(loss.terms(y, z, loss.outputs), expected, strict=True):
        np.testing.assert_allclose(found, reference, rtol=1e-9, atol=1e-14)

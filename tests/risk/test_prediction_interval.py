"""Prediction intervals, against the jackknife+ of a refit without each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from held_out_cases import (
    EXACT,
    GROUPS,
    INEXACT,
    ROWS,
    cases,
    data,
    jackknife_plus,
    poisson,
    refits,
    ridge,
)
from pytest import approx

import alojax as aj
from alojax import losses, penalties
from alojax._risk.answers import held_out_fits


@pytest.mark.thorough
def test_each_held_out_mean_has_its_own_shared_parameters():
    def lognormal(y, z, shared):
        return (jnp.log(y) - z) ** 2 * jnp.exp(-2 * shared[0]) / 2 + shared[0]

    loss = losses.Custom(lognormal, shared=[0.0], mean=lambda z, shared: jnp.exp(z + jnp.exp(2 * shared[0]) / 2))
    (X, y, new), model = data(columns=2), aj.Model(loss, penalties.Ridge(1.0))
    y = np.exp(y / 2)
    means, own = refits(model, X, y, new, method="predict_mean")
    scales = np.exp([aj.fit(model, X[kept], y[kept]).shared[0] for kept in ~np.eye(ROWS, dtype=bool)])
    right = np.array(jackknife_plus(means, abs(y - own) / (own * scales) * (means * scales), 36))
    assert np.array(aj.prediction_interval(model, X, y, new)) == approx(right, abs=1e-5)


@pytest.mark.parametrize("name", cases(["wide", "kernel", "targets", "lasso", "support vectors", "quantile"]))
def test_intervals_are_those_of_exact_refits(name):
    model, options = (EXACT | INEXACT)[name]
    X, y, new = data(**options)
    means, own = refits(model, X, y, new)
    right = np.array(jackknife_plus(means, abs(y - own), 32))
    assert np.array(aj.prediction_interval(model, X, y, new, 0.8)) == approx(right, abs=1e-5)


def test_intervals_for_counts_are_on_their_scale_and_never_negative():
    (X, y, new), offset, offset_new = data(labels="counts"), np.cos(np.arange(ROWS)), 1.5 * np.arange(5) - 2
    model = INEXACT["poisson"][0]
    means, own = refits(model, X, y, new, offset=offset, offset_new=offset_new, method="predict_mean")
    right = np.array(jackknife_plus(means, abs(y - own) * np.sqrt(means / own), 36))
    assert (right[0] < 0).any() and (right[0] > 0).any()
    for loss in (model.loss, losses.Custom(poisson, mean=jnp.exp), poisson):
        found = aj.prediction_interval(aj.Model(loss, model.penalty), X, y, new, offset=offset, offset_new=offset_new)
        assert np.array(found) == approx(np.maximum(right, 0), abs=1e-6)


@pytest.mark.parametrize(
    "loss, variance",
    [
        (losses.Gamma(), lambda mean: mean**2),
        (losses.Tweedie(1.3), lambda mean: mean**1.3),
        (losses.NegativeBinomial(0.5), lambda mean: mean + mean**2 / 2),
        (lambda y, z: (y - jnp.exp(z)) ** 2, np.ones_like),
    ],
    ids=["gamma", "tweedie", "negative binomial", "least squares of exp(z)"],
)
def test_residuals_are_scaled_by_the_variance_function(loss, variance):
    (X, y, new), model = data(columns=2, labels="dispersed"), aj.Model(loss, penalties.Ridge(1.0))
    means, own = refits(model, X, y + 1, new, method="predict_mean")
    right = np.array(jackknife_plus(means, abs(y + 1 - own) * np.sqrt(variance(means) / variance(own)), 32))
    assert np.array(aj.prediction_interval(model, X, y + 1, new, 0.8, tol=0)) == approx(np.maximum(right, 0), abs=1e-5)


@pytest.mark.parametrize("level", [1.5, -3.0], ids=["large counts", "rare counts"])
def test_the_rows_of_the_greatest_means_are_covered(level):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 2))
    y, model = rng.poisson(np.exp(level + 0.6 * X[:, 0])), aj.Model(losses.Poisson(), penalties.Ridge())
    top = 1000 + np.flatnonzero(X[1000:, 0] > 1.3)
    low, high = aj.prediction_interval(model, X[:1000], y[:1000], X[top])
    assert np.mean((low <= y[top]) & (y[top] <= high)) > 0.83


@pytest.mark.parametrize("labels", ["amounts", "targets"])
def test_weights_as_precisions(labels, monkeypatch):
    (X, y, new), weights, weights_new = data(labels=labels), np.arange(ROWS) % 4 * 3.0, np.geomspace(0.1, 10, 5)
    kept = weights > 0
    means, own = refits(ridge(), X[kept], y[kept], new, weights=weights[kept])
    ratios = np.sqrt(weights[kept] / weights_new[:, None]).reshape(5, -1, *[1] * (y.ndim - 1))
    right = np.array(jackknife_plus(means, abs(y[kept] - own) * ratios, 27))  # 0.9 of 29 + 1 rows
    monkeypatch.setattr(held_out_fits, "CHUNK_NUMBERS", 2 * y.size * y.ndim)
    found = aj.prediction_interval(ridge(), X, y, new, weights=weights, weights_new=weights_new)
    assert np.array(found) == approx(right)
    found = aj.prediction_interval(ridge(), X, y, new, weights=weights, weights_new=1)
    assert np.array(found)[:, 2] == approx(right[:, 2])


@pytest.mark.thorough
def test_checked_intervals_mend_what_one_step_gets_wrong():
    X, y, new = data(columns=300, rows=150, seed=1)
    model = aj.Model(losses.Squared(), penalties.Lasso(0.3))
    exact = np.array(aj.prediction_interval(model, X, y, new, tol=0))
    with pytest.warns(aj.ReliabilityWarning):
        plain = np.array(aj.prediction_interval(model, X, y, new, tol=None))
    width = np.mean(exact[1] - exact[0])
    assert (
        abs(np.array(aj.prediction_interval(model, X, y, new)) - exact).max() < 0.02 * width < abs(plain - exact).min()
    )


def test_weights_count_as_repeats_or_as_shares():
    (X, y, new), counts = data(), np.arange(ROWS) % 4
    repeated = np.repeat(np.arange(ROWS), counts)
    right = np.array(aj.prediction_interval(ridge(), X[repeated], y[repeated], new))
    assert np.array(aj.prediction_interval(ridge(), X, y, new, weights=counts, frequency=True)) == approx(right)
    right = np.array(aj.prediction_interval(ridge(), X[counts > 0], y[counts > 0], new))
    assert np.array(aj.prediction_interval(ridge(0.3), X, y, new, weights=0.1 * (counts > 0))) == approx(right)


def test_a_new_group_counts_for_a_whole_group():
    X, y, new = data()
    means, own = refits(ridge(), X, y, new, groups=GROUPS)
    right = jackknife_plus(means, abs(y - own), 34)  # 0.8 of 39 + 3 rows
    assert np.array(aj.prediction_interval(ridge(), X, y, new, 0.8, groups=GROUPS)) == approx(np.array(right))


X, y, new = data()


def test_a_search_is_not_its_model():
    with pytest.raises(ValueError, match=r"is a Tuned, .* Give its attribute model"):
        aj.prediction_interval(aj.tune(ridge(), X, y), X, y, new)


def test_the_least_number_of_rows_is_enough():
    means, own = refits(ridge(), X[:9], y[:9], new)
    expected = np.array(jackknife_plus(means, abs(y[:9] - own), 9))
    assert np.array(aj.prediction_interval(ridge(), X[:9], y[:9], new, 0.9)) == approx(expected)


@pytest.mark.thorough
@pytest.mark.parametrize("weights_new", [None, np.arange(1.0, 6)])
def test_intervals_have_derivatives(weights_new):
    X, y, new = data(labels="counts")

    def width(strength):
        model, weights = aj.Model(losses.Poisson(), penalties.Ridge(strength)), 1 + np.arange(ROWS) % 3
        given = {"weights": weights, "weights_new": weights_new, "groups": GROUPS, "tol": None}
        low, high = aj.prediction_interval(model, X, y, new, 0.7, **given)
        return (high - low).sum()

    value, slope = jax.jit(jax.value_and_grad(width))(9.0)
    assert (value, slope) == approx((float(width(9.0)), float(width(9.0001) - width(8.9999)) / 2e-4), rel=1e-4)

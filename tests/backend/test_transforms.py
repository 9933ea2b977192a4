"""fit and alo under jit, vmap and grad, against finite differences and plain calls."""

import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from reference import TALL, WIDE, draw, extras, lasso, ridge, ridge_solution

import alojax as aj
from alojax import losses, penalties

thorough = partial(pytest.param, marks=pytest.mark.thorough)


def central_difference(fn, point, direction, step=1e-5):
    above, below = (jax.tree.map(lambda p, d, s=s: p + s * d, point, direction) for s in (step, -step))
    return jax.tree.map(lambda a, b: np.asarray(a - b) / (2 * step), fn(above), fn(below))


@pytest.mark.parametrize(
    "loss, kind, penalty, shape",
    [
        (losses.NegativeBinomial(0.5), "count", penalties.Ridge(2.0, np.linspace(1, 2, 8)), TALL),
        (losses.Squared(), "real", penalties.Ridge(0.01, np.linspace(1, 2, 50)), WIDE),
        (losses.Huber(1.5), "real", penalties.ElasticNet(6.0, 0.7), TALL),
        thorough(losses.Squared(), "real", penalties.ElasticNet(4.0, 0.01), WIDE),
    ],
    ids=["smooth", "wide", "sparse", "sparse and wide"],
)
def test_reverse_mode_reaches_every_input(loss, kind, penalty, shape):
    X, y = draw(shape, kind)
    X[1] = X[0]
    rng = np.random.default_rng(0)
    point = (aj.Model(loss, penalty), X, y + 1, *extras(len(y)).values())
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) * 0.01, point)

    @jax.jit
    @jax.value_and_grad
    def summary(point):
        model, X, y, weights, offset = point
        risk = aj.alo(model, X, y, weights=weights, offset=offset)
        return risk.value + jnp.cos(jnp.arange(shape[1])) @ risk.fit.coef + risk.fit.intercept

    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, summary(point)[1], direction)))
    # In wide data, a short step would leave the two equal rows so nearly equal that rounding decides the difference.
    step = 1e-5 if shape == TALL else 1e-3 if isinstance(penalty, penalties.ElasticNet) else 1e-4
    assert slope == approx(central_difference(lambda point: summary(point)[0], point, direction, step), rel=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("shape, outer", [(TALL, jax.jacrev), (WIDE, jax.jacfwd)], ids=["reverse", "forward"])
def test_second_derivatives(shape, outer):
    X, y = draw(shape, "binary")
    other = draw(shape, seed=1)[0]

    def risk(point):
        return aj.alo(ridge(jnp.exp(point[0]), losses.Logistic()), X + point[1] * other, y).value

    both = jax.jit(outer(lambda point: (jax.grad(risk)(point),) * 2, has_aux=True))
    point, direction = np.array([0.5, 0.0]), np.array([1.0, 0.3])
    expected = central_difference(lambda point: both(point)[1], point, direction)
    assert np.asarray(both(point)[0] @ direction) == approx(expected, rel=1e-6)


def test_forward_mode_through_fit_has_the_closed_form():
    X, y = draw()
    direction = draw(seed=1)[1]
    _, change = jax.jvp(lambda y: aj.fit(ridge(2.0), X, y).coef, (y,), (direction,))
    assert np.asarray(change) == approx(ridge_solution(X, direction, 2 * np.eye(8))[:-1])


class Smoothed(eqx.Module):
    width: float

    def __call__(self, y, z):
        return jnp.sqrt(self.width + (y - z) ** 2)


def by_leaf(width):
    return aj.alo(ridge(1.0, Smoothed(width)), *draw()).value


def in_closure(width):
    return aj.alo(ridge(1.0, lambda y, z: jnp.sqrt(width + (y - z) ** 2)), *draw()).value


@pytest.mark.parametrize("risk", [in_closure, thorough(by_leaf)])
def test_a_users_parameter_is_differentiated(risk):
    slopes = jax.jit(jax.vmap(jax.grad(risk)))(jnp.array([1.0, 2.0]))
    assert slopes[1] == approx(central_difference(risk, 2.0, 1.0))


def test_a_bad_element_gives_nan_and_a_status_and_spoils_no_other():
    X, y = draw(kind="binary")
    labels = np.stack([y, y, y + 1, 1.0 * (X[:, 0] > 1), np.where(np.arange(60), y, np.nan)])

    def risk(strength, y):
        result = aj.alo(ridge(strength, losses.Logistic()), X, y)
        return result.value, result

    slopes, risks = jax.jit(jax.vmap(jax.grad(risk, has_aux=True)))(jnp.array([1.0, -0.1, 1.0, 0.0, 1.0]), labels)
    bad, diverged = aj.Status.NOT_FINITE, aj.Status.NOT_CONVERGED
    assert risks.status.tolist() == [aj.Status.OK, bad, bad, diverged, bad]
    assert risks.value[0] == approx(float(risk(1.0, y)[0]))
    assert slopes[0] == approx(float(risk(1.001, y)[0] - risk(0.999, y)[0]) / 0.002, rel=1e-4)
    assert np.isnan(slopes[1:]).all()
    assert np.isnan(risks.value[1:]).all() and np.isnan(risks.fit.coef[1:]).all() and not risks.reliable[1:].any()
    assert repr(risks).startswith("Risk(")


@pytest.mark.parametrize("strategy", ["serial", thorough("batched")])
@pytest.mark.parametrize("penalty", [penalties.Ridge, penalties.Lasso])
def test_new_values_compile_nothing(penalty, strategy, monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    compilations, counts = [], []

    def record(event, seconds, **_):
        compilations.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        for seed, strength in enumerate([3, 4.5, np.float32(30), jnp.array(8.0)]):
            X, y = draw(seed=seed)
            model = aj.Model(lambda y, z, scale=seed + 1.5: scale * (y - z) ** 2, penalty(strength))
            aj.alo(model, X.tolist() if seed % 2 else X, y)
            counts.append(sum(compilations))
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compilations and len(set(counts)) == 1


@pytest.mark.thorough
def test_every_product_is_at_full_precision():
    X, y = draw(WIDE, "binary")
    slope = jax.jit(jax.grad(lambda model: aj.alo(model, X, y).value))
    products = [line for line in slope.lower(ridge(1.0, losses.Logistic())).as_text().splitlines() if "dot_gen" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.thorough
def test_vmap_of_grad_does_not_hang():
    """JAX 0.10 deadlocks on independent batched factorizations, so this runs where it can be killed."""
    program = """
import jax, numpy as np, alojax as aj
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(200, 100)), rng.integers(0, 2, 200)
def risk(strength):
    models = [aj.Model(aj.losses.Logistic(), aj.penalties.Ridge(s)) for s in (strength, 2 * strength)]
    return sum(aj.alo(model, X, y).value for model in models)
slopes = jax.jit(jax.vmap(jax.grad(risk)))(np.linspace(1, 9, 32))
np.testing.assert_allclose(slopes[-1], (risk(9.01) - risk(8.99)) / 0.02, rtol=1e-3)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def few_positives(rng):
    X = rng.normal(size=(70, 8))
    return ridge(0.3, losses.Logistic()), X, 1.0 * (np.argsort(np.argsort(X[:, 1] + rng.normal(size=70))) >= 65)


def sparse_classifier(rng):
    X = rng.normal(size=(120, 40))
    return lasso(10 ** rng.uniform(-0.6, 0.8), losses.Logistic()), X, 1.0 * (X[:, :5].sum(1) > rng.logistic(size=120))


def wide_with_heavy_tails(rng):
    """Columns enter a refit through their outliers, and most lie outside the working set."""
    X = rng.standard_t(2, size=(40, 400))
    return lasso(10 ** rng.uniform(1.3, 2.6)), X, 2 * np.tanh(X[:, :2]).sum(axis=1) + rng.normal(size=40)


def leaking_scales(rng):
    X = rng.lognormal(0, rng.uniform(0.3, 2), (50, 12))
    model = aj.Model(losses.Squared(), penalties.Ridge(30.0), standardize=True)
    return model, X, np.log(X[:, :4]).sum(axis=1) + rng.normal(size=50) / 2


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "kind, together",
    [
        (few_positives, 1),
        (sparse_classifier, 1),
        (leaking_scales, 1),
        thorough(wide_with_heavy_tails, 1),
        thorough(few_positives, 2),
        thorough(leaking_scales, 2),
    ],
)
def test_a_traced_flag_is_as_strict_as_an_ordinary_one(kind, together):
    found = []
    for seed in range(16):
        model, X, y = kind(np.random.default_rng(seed))
        options = {"uncertainty": False, "groups": np.arange(len(y)) // together if together > 1 else None}
        if not seed:
            traced = jax.jit(partial(aj.alo, **options))
        risk, ordinary, exact = traced(model, X, y), aj.alo(model, X, y, **options), aj.loo(model, X, y, **options)
        found.append((abs(risk.value / exact.value - 1), not risk.reliable, not ordinary.reliable))
    error, flagged, flagged_ordinarily = np.array(found).T
    assert (error > 0.1).any() and flagged[error > 0.1].all() and not flagged[error < 0.02].any()
    assert (flagged != flagged_ordinarily).sum() <= 1


@pytest.mark.thorough
def test_the_check_of_scales_maps_and_leaves_the_gradient_alone():
    (model, X, y), (_, other, _) = (leaking_scales(np.random.default_rng(seed)) for seed in (4, 3))

    def risk(y, X):
        found = aj.alo(model, X, y, uncertainty=False)
        return found.value, found.reliable

    slopes, flags = jax.jit(jax.vmap(jax.grad(risk, has_aux=True), (None, 0)))(y, np.stack([X, other]))
    with pytest.warns(aj.ReliabilityWarning):
        assert flags.tolist() == [bool(risk(y, each)[1]) for each in (X, other)]
        assert slopes[0] @ y == approx(central_difference(lambda y: risk(y, X)[0], y, y))

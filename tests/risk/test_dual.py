"""Traced ALO from one n×n inverse, against the host's route by an orthonormal basis, and its finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras
from sklearn.gaussian_process.kernels import RBF, Matern

import alojax as aj
from alojax import kernels, losses, penalties
from alojax._backend.choice import in_jax
from alojax._model.kernel import kernel_matrix
from alojax._risk import dual

ROWS = 70
NARROW, WIDE = (ROWS, 5), (ROWS, 90)
thorough = pytest.mark.thorough


def with_kernel(loss, kernel=kernels.Rbf, **options):
    return lambda t: aj.Model(
        loss, penalties.Ridge(0.3 * t), kernel=kernel(2.0 * t ** np.linspace(-1, 1, 5)), **options
    )


def with_factors(loss, strength=20.0, **options):
    return lambda t: aj.Model(loss, penalties.Ridge(strength * t, t ** np.linspace(-1, 2, 90)), **options)


class Laplacian(eqx.Module):
    lengths: jax.Array

    def __call__(self, a, b):
        return jnp.exp(-jnp.abs((a - b) / self.lengths).sum())


@pytest.fixture
def without_the_general_route(monkeypatch):
    general = dual.leave_out
    monkeypatch.setattr(dual, "leave_out", lambda *given: jax.tree.map(lambda a: a * np.nan, general(*given)))


def assert_agrees(model, X, y, **options):
    def traced(t):
        risk = aj.alo(model(t), X, y, uncertainty=False, **options)
        return risk.value, (risk.predictions, risk.leverage, risk.fit.predict(X + 0.1, 0))

    (value, found), slope = jax.jit(jax.value_and_grad(traced, has_aux=True))(1.2)
    (expected, wanted), (ahead, _), (behind, _) = (traced(1.2 + step) for step in (0, 1e-4, -1e-4))
    assert_allclose(value, expected, rtol=1e-7)
    assert_allclose(slope, (ahead - behind) / 2e-4, rtol=1e-4)
    for own, other in zip(found, wanted, strict=True):
        assert_allclose(own, other, atol=1e-6)


def assert_curvature_agrees(model, X, y, start=None):
    curvature = jax.jit(jax.hessian(lambda t: aj.alo(model(t), X, y, start=start, uncertainty=False).value))(1.2)
    values = [aj.alo(model(1.2 + step), X, y).value for step in (-2e-3, 0, 2e-3)]
    assert_allclose(curvature, np.diff(values, 2)[0] / 4e-6, rtol=1e-3)


COUNTS = {"weights": np.arange(ROWS) % 4, "frequency": True, "offset": extras(ROWS)["offset"]}


@pytest.mark.parametrize(
    "model, data, options",
    [
        (with_kernel(losses.Squared()), draw(NARROW), COUNTS),
        pytest.param(with_kernel(losses.Poisson(), Laplacian), draw(NARROW, "count"), COUNTS, marks=thorough),
        pytest.param(with_kernel(losses.Huber(), kernels.Matern, intercept=False), draw(NARROW), {}, marks=thorough),
        pytest.param(with_factors(losses.Logistic()), draw(WIDE, "binary"), extras(ROWS), marks=thorough),
        pytest.param(with_factors(losses.Squared(), 1e-12), draw(WIDE), {}, marks=thorough),
        pytest.param(
            with_factors(losses.Squared(), standardize=True), (draw(WIDE)[0], draw(NARROW)[0]), {}, marks=thorough
        ),
    ],
    ids=["kernel", "own kernel", "no intercept", "wide", "interpolation", "targets"],
)
@pytest.mark.usefixtures("without_the_general_route")
@pytest.mark.filterwarnings("ignore:The risk is unreliable")
def test_it_gives_the_risk_the_fit_and_the_gradient(model, data, options):
    assert_agrees(model, *data, **options)


@thorough
def test_where_it_would_lose_digits_the_general_route_is_taken():
    (X, y), model = draw((ROWS + 1, 90)), with_factors(losses.Squared(), 1e-9)
    X[1], y[1] = X[0], y[0] + 1
    assert_curvature_agrees(model, X, y)


@thorough
def test_a_function_that_is_no_kernel_fails():
    def risk(X, y):
        return aj.alo(
            aj.Model(losses.Squared(), penalties.Ridge(1e3), kernel=lambda a, b: abs(a - b).sum()), X, y
        ).value

    assert np.isnan(jax.jit(risk)(*draw(NARROW)))


@thorough
@pytest.mark.usefixtures("without_the_general_route")
def test_second_derivatives_and_a_start_from_another_kernel():
    (X, y), model = draw(NARROW, "binary"), with_kernel(losses.Logistic())
    assert_curvature_agrees(model, X, y, start=aj.fit(model(1.5), X, y))


@thorough
@pytest.mark.usefixtures("without_the_general_route")
def test_a_batch_in_float32_has_derivatives_in_weights_of_0():
    (X, y), model, weights = draw(NARROW), with_kernel(losses.Squared()), 1.0 * (np.arange(ROWS) > 0)

    def prediction(weights, t):
        return aj.alo(model(t), X.astype(weights.dtype), y.astype(weights.dtype), weights=weights).predictions[1:].sum()

    step = 1e-6 * (weights == 0)
    expected = [(prediction(weights + step, t) - prediction(weights, t)) / 1e-6 for t in (1.0, 2.0)]
    with jax.enable_x64(False):
        slopes = jax.jit(jax.vmap(jax.grad(prediction), (None, 0)))(np.float32(weights), np.float32([1, 2]))
    assert_allclose(slopes[:, 0], expected, rtol=5e-3)


@pytest.mark.parametrize("kernel", [kernels.Rbf, kernels.Matern])
@pytest.mark.parametrize("spread", [1.0, 1e7])
def test_a_traced_kernel_keeps_its_digits_far_from_the_mean(kernel, spread):
    X = draw(NARROW)[0] + spread * (np.arange(ROWS) % 2)[:, None]
    with in_jax():
        found = jax.jit(lambda X: kernel_matrix(kernel(2.0), X, X))(X)
    reference = RBF(2.0) if kernel is kernels.Rbf else Matern(2.0)
    assert_allclose(found, reference(X), atol=1e-12)

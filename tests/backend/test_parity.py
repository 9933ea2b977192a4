"""Each kind of model on the host and in JAX, against answers that come from neither."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convex import LOSSES, PENALTIES, SHAPE, convex_fit
from numpy.testing import assert_allclose
from reference import WIDE, draw, extras, lasso, newton_predictions, refit_predictions, ridge, ridge_solution, with_ones
from scipy.linalg import null_space
from scipy.optimize import root
from scipy.special import expit, softmax

import alojax as aj
from alojax import losses, penalties

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
EXACT, BY_CVXPY = 1e-8, 1e-4
"""Tolerances. An interior-point solver stops at a gap of 1e-8, which leaves about half as many digits."""


class Case(NamedTuple):
    """A call, and the fitted and held-out predictions that it should give."""

    model: aj.Model
    data: dict[str, np.ndarray]
    fitted: np.ndarray
    held_out: np.ndarray
    tolerance: float = EXACT


def smooth(loss, kind, slope, curvature):
    """Under a ridge penalty, by a root of the gradient and an explicit Newton step for each row."""
    X, y = draw(SHAPE, kind)
    A, (weights, offset), penalty = with_ones(X), extras(len(y)).values(), 3 * np.eye(X.shape[1])

    def gradient(theta):
        return A.T @ (weights * slope(y, A @ theta + offset)) + np.pad(penalty, (0, 1)) @ theta

    z = A @ root(gradient, np.zeros(A.shape[1]), tol=1e-13).x + offset
    held_out = newton_predictions(X, z, weights * slope(y, z), weights * curvature(y, z), penalty)
    return Case(ridge(3.0, loss), {"X": X, "y": y, "weights": weights, "offset": offset}, z, held_out)


def smooth_and_tall():
    return smooth(losses.Logistic(), "binary", lambda y, z: expit(z) - y, lambda y, z: expit(z) * expit(-z))


def users_loss():
    def loss(y, z):
        return jnp.sqrt(4 + (y - z) ** 2)

    return smooth(loss, "real", lambda y, z: (z - y) / np.hypot(2, y - z), lambda y, z: 4 / np.hypot(2, y - z) ** 3)


def by_refits(X, y, strength):
    """Ridge regression's fitted and leave-one-out predictions."""
    penalty = strength * np.eye(X.shape[1])
    held_out = refit_predictions(lambda kept: ridge_solution(X[kept], y[kept], penalty), X)
    return with_ones(X) @ ridge_solution(X, y, penalty), held_out


def smooth_and_wide():
    X, y = draw(WIDE)
    return Case(ridge(2.0), {"X": X, "y": y}, *by_refits(X, y, 2.0))


def wide_with_nearly_equal_rows():
    X, y = draw(WIDE)
    X[1] = X[0] + 1e-7 * X[1]
    return Case(ridge(2.0), {"X": X, "y": y}, *by_refits(X, y, 2.0))


def kernel():
    X, y = draw(SHAPE)
    values, vectors = np.linalg.eigh(np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / (2 * 3.0**2)))
    model = aj.Model(losses.Squared(), penalties.Ridge(0.5), kernel=aj.kernels.Rbf(3.0))
    return Case(model, {"X": X, "y": y}, *by_refits(vectors * np.sqrt(values), y, 0.5))


def several_targets():
    X, y = draw(SHAPE)
    targets = np.c_[y, X[:, 5] + np.cos(y)]
    fitted, held_out = np.stack([by_refits(X, target, 2.0) for target in targets.T], axis=-1)
    return Case(ridge(2.0), {"X": X, "y": targets}, fitted, held_out)


def several_classes():
    X, scores = draw(SHAPE)
    y, A = np.digitize(scores, [-0.7, 0.7]), with_ones(X)
    penalty = np.diag(np.tile(np.r_[np.full(X.shape[1], 3.0), 0], 3))
    rows = np.stack([np.kron(np.eye(3), a) for a in A])

    theta = np.zeros(len(penalty))
    for _ in range(20):
        means = softmax(rows @ theta, axis=1)
        gradients = np.einsum("ikj,ik->ij", rows, means - np.eye(3)[y])
        hessians = rows.mT @ (means[:, :, None] * (np.eye(3) - means[:, None])) @ rows
        hessian = hessians.sum(axis=0) + penalty
        theta -= np.linalg.pinv(hessian, 1e-12) @ (gradients.sum(axis=0) + penalty @ theta)
    steps = np.linalg.pinv(hessian - hessians, 1e-12) @ gradients[:, :, None]
    return Case(
        ridge(3.0, losses.Multinomial(3)), {"X": X, "y": y}, rows @ theta, rows @ theta + (rows @ steps)[..., 0]
    )


def polyhedral(loss, penalty, strength, operator, l2=0.0):
    """By cvxpy, and then an explicit Newton step for each row that keeps the zeros of ``operator @ coef``."""
    X, y = draw(SHAPE, LOSSES[loss][1])
    coef, intercept, _ = convex_fit(loss, penalty, strength, X, y)
    z, zeros = X @ coef + intercept, abs(operator @ coef) < 1e-5
    assert zeros.any() and not zeros.all()
    g, d = (z - y, np.ones(len(y))) if loss == "squared" else (expit(z) - y, expit(z) * expit(-z))
    basis = null_space(operator[zeros])
    held_out = newton_predictions(X @ basis, z, g, d, l2 * np.eye(basis.shape[1]))
    return Case(aj.Model(LOSSES[loss][0], PENALTIES[penalty][0](strength)), {"X": X, "y": y}, z, held_out, BY_CVXPY)


def l1():
    return polyhedral("squared", "lasso", 6.0, np.eye(SHAPE[1]))


def elastic_net():
    return polyhedral("logistic", "net", 4.0, np.eye(SHAPE[1]), l2=2.0)


def structured():
    return polyhedral("squared", "fused", 6.0, np.diff(np.eye(SHAPE[1]), axis=0))


def kinked():
    """By cvxpy, and then a step for each row that keeps the other rows on the margin there."""
    (X, y), strength = draw(SHAPE, "binary"), 20.0
    coef, intercept, _ = convex_fit("hinge", "ridge", strength, X, y)
    A, z, signs = with_ones(X), X @ coef + intercept, 2 * y - 1
    on_margin, hessian = abs(signs * z - 1) < 1e-5, np.diag(np.r_[np.full(len(coef), strength), 0])
    g = -signs * ((signs * z < 1) & ~on_margin)
    g[on_margin] = np.linalg.lstsq(A[on_margin].T, -A.T @ g - hessian @ np.r_[coef, 0])[0]

    def variance(row):
        basis = null_space(A[on_margin & (np.arange(len(y)) != row)])
        return A[row] @ basis @ np.linalg.solve(basis.T @ hessian @ basis, A[row] @ basis)

    held_out = z + g * [variance(row) for row in range(len(y))]
    return Case(ridge(strength, losses.Hinge()), {"X": X, "y": y}, z, held_out, BY_CVXPY)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("strategy", ["serial", thorough("batched")])
@pytest.mark.parametrize(
    "kind",
    [
        smooth_and_tall,
        thorough(smooth_and_wide),
        wide_with_nearly_equal_rows,
        l1,
        elastic_net,
        several_targets,
        thorough(several_classes),
        kinked,
        structured,
        kernel,
        users_loss,
    ],
)
def test_both_backends_agree_with_an_oracle(kind, strategy, monkeypatch):
    case = kind()
    monkeypatch.delenv("ALOJAX_STRATEGY", raising=False)
    on_host = aj.alo(case.model, **case.data)
    monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    traced = jax.jit(lambda data: aj.alo(case.model, **data)).trace(case.data)
    in_jax = traced.lower().compile()(case.data)
    monkeypatch.delenv("ALOJAX_STRATEGY")

    assert "callback" not in traced.lower().as_text()
    for risk in (on_host, in_jax):
        fitted = risk.fit.predict(case.data["X"], case.data.get("offset"))
        assert_allclose(fitted, case.fitted, rtol=0, atol=case.tolerance)
        assert_allclose(risk.predictions, case.held_out, rtol=0, atol=case.tolerance)
    assert_allclose([in_jax.value, in_jax.se, in_jax.df], [on_host.value, on_host.se, on_host.df], rtol=1e-6)
    assert in_jax.reliable == on_host.reliable
    assert jax.tree.structure(in_jax) == jax.tree.structure(on_host)


@pytest.mark.parametrize(
    "kind",
    [l1, *map(thorough, [users_loss, kernel, smooth_and_wide, elastic_net, several_classes, kinked, structured])],
)
def test_a_program_in_float32_has_no_float64_and_no_callback(kind):
    case = kind()
    data = {name: array.astype(np.float32) for name, array in case.data.items()}
    with jax.enable_x64(False):
        text = jax.jit(lambda data: aj.alo(kind().model, **data)).lower(data).as_text()
    assert "f32>" in text and "f64>" not in text and "callback" not in text


@pytest.mark.parametrize("model", [ridge, thorough(lasso), thorough(lambda: ridge(loss=losses.Huber(2.0)))])
def test_float32_far_from_zero_is_right_or_flagged(model):
    X, y = draw()
    expected = float(aj.alo(model(), X, y).value)
    with jax.enable_x64(False):
        traced = jax.jit(lambda X, y: aj.alo(model(), X, y))
        for level in (0, 1e3, 1e5, 1e6, 1e7):
            risk = traced(X.astype(np.float32), (y + level).astype(np.float32))
            assert risk.value.dtype == np.float32 and (risk.reliable or level > 1e3)
            assert not risk.reliable or float(risk.value) == pytest.approx(expected, rel=1e-2)

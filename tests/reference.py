"""Data, and answers that owe nothing to alojax. Tests share a few shapes, since each new one is a compilation."""

import contextlib
import types

import jax
import mpmath
import numpy as np
import pytest
import scipy

import alojax as aj
from alojax import losses, penalties

TALL, WIDE = (60, 8), (20, 50)


def approx(expected, **tolerances):
    """pytest's, for JAX arrays too."""
    return pytest.approx(np.asarray(expected), **tolerances)


@contextlib.contextmanager
def counted():
    """Counts the ``programs`` that JAX compiles within it, or takes from its cache on disk."""
    counts = types.SimpleNamespace(programs=0)

    def listen(event, seconds, **details):
        counts.programs += "backend_compile" in event

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def draw(shape=TALL, kind="real", seed=0):
    """Correlated columns away from 0, and a response driven by the first four."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + 0.5 * rng.normal(size=(shape[0], 1))
    z = X[:, :4] @ np.array([1.0, -1.0, 0.5, 0.5])
    y = {
        "real": lambda: z + rng.normal(size=len(z)),
        "binary": lambda: 1.0 * (rng.logistic(size=len(z)) < z),
        "count": lambda: 1.0 * rng.poisson(np.exp(z / 2)),
        "positive": lambda: rng.gamma(3, np.exp(z / 2)),
    }[kind]()
    return X + 1, y


def extras(rows, seed=0):
    rng = np.random.default_rng(seed + 100)
    return {"weights": rng.uniform(0.5, 2, rows), "offset": 0.3 * rng.normal(size=rows)}


def ridge(strength=1.0, loss=None):
    return aj.Model(loss or losses.Squared(), penalties.Ridge(strength))


def lasso(strength=1.0, loss=None):
    return aj.Model(loss or losses.Squared(), penalties.Lasso(strength))


def with_ones(X):
    return np.c_[X, np.ones(len(X))]


def ridge_solution(X, y, matrix, weights=None):
    """Coefficients, then the intercept, under the penalty bᵀ·matrix·b/2."""
    A, weights = with_ones(X), np.ones(len(y)) if weights is None else weights
    return np.linalg.solve((A.T * weights) @ A + np.pad(matrix, (0, 1)), A.T @ (weights * y))


def least_norm_solution(X, y):
    coef = np.linalg.pinv(X - X.mean(0), rcond=1e-10) @ (y - y.mean())
    return np.r_[coef, y.mean() - X.mean(0) @ coef]


def refit_predictions(solve, X):
    """Exact leave-one-out, where ``solve(kept)`` gives coefficients and an intercept."""
    return np.array([with_ones(X)[row] @ solve(np.arange(len(X)) != row) for row in range(len(X))])


def precise_ridge_loo(X, y, strength):
    """Ridge's exact leave-one-out predictions in 100 digits, where the textbook formula loses nothing."""
    with mpmath.workdps(100):
        A, target = mpmath.matrix(with_ones(X).tolist()), mpmath.matrix(y.tolist())
        hat = A * (A.T * A + mpmath.diag([strength] * X.shape[1] + [0])) ** -1 * A.T
        residual = target - hat * target
        return np.array([float(target[row] - residual[row] / (1 - hat[row, row])) for row in range(len(y))])


def newton_predictions(X, z, g, d, curvature):
    """One explicit Newton step per left-out row, given the rows' weighted derivatives and the penalty's Hessian."""
    A = with_ones(X)
    hessian = (A.T * d) @ A + np.pad(curvature, (0, 1))
    return z + [a @ np.linalg.solve(hessian - di * np.outer(a, a), a * gi) for a, gi, di in zip(A, g, d, strict=True)]


def lasso_violation(X, g, coef, l1):
    """The largest breach of the optimality conditions, relative to the ℓ1 strength."""
    coef, gradient = np.asarray(coef), (X - X.mean(0)).T @ g
    return np.max(np.where(coef == 0, abs(gradient) - l1, abs(gradient + l1 * np.sign(coef)))) / np.max(l1)


def halls_interval(values, se=None, level=0.95):
    """For the mean of independent values, by solving for the means at which Hall's statistic is Student's quantile."""
    count, mean = len(values), values.mean()
    se = values.std(ddof=1) / count**0.5 if se is None else se
    a = np.sum((values - mean) ** 3) / (count * (count - 1)) ** 1.5 / se**3 / 3

    def excess(t, quantile):
        return t + a * t**2 + a**2 * t**3 / 3 + a / 2 - quantile

    quantiles = scipy.stats.t(count - 1).ppf([(1 + level) / 2, (1 - level) / 2])
    return np.array([mean - se * scipy.optimize.brentq(excess, -99, 99, (quantile,)) for quantile in quantiles])

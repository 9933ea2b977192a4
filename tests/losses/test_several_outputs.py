"""Several outputs per row, against scikit-learn and explicit Newton steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics
import standard_errors
from reference import TALL, WIDE, approx, draw, extras, lasso, ridge, with_ones
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, MultiTaskLasso
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict

import alojax as aj
from alojax import kernels, losses, metrics, penalties

thorough = pytest.mark.thorough
doubted = pytest.mark.filterwarnings("ignore:The risk is unreliable")
SOFTMAX = ridge(3.0, losses.Multinomial(3))


def classes(shape=TALL):
    X, y = draw(shape)
    return X, np.digitize(y, np.quantile(y, [0.3, 0.65]))


def targets(shape=TALL):
    X, y = draw(shape)
    return X, np.c_[y, y[::-1] + X[:, 5], y**2]


def location_and_scale(y, z):
    return z[1] + (y - z[0]) ** 2 * jnp.exp(-2 * z[1]) / 2


def newton_predictions(loss, X, y, fit, strength, weights, offset, labels):
    """One explicit Newton step for each left-out set, by autodiff of the whole objective."""
    A, theta = with_ones(X), np.r_[fit.coef, fit.intercept[None]]

    def objective(flat, kept):
        theta = flat.reshape(A.shape[1], -1)
        return kept * weights @ jax.vmap(loss)(y, A @ theta + offset) + strength * jnp.sum(theta[:-1] ** 2) / 2

    derivatives = jax.jit(lambda *at: (jax.hessian(objective)(*at), jax.grad(objective)(*at)))
    assert abs(derivatives(theta.ravel(), labels >= 0)[1]).max() < 1e-7
    steps = [np.linalg.lstsq(*derivatives(theta.ravel(), labels != label), rcond=1e-12)[0] for label in labels]
    return np.array([a @ (theta - step.reshape(theta.shape)) for a, step in zip(A, steps, strict=True)]) + offset


@doubted
@pytest.mark.parametrize(
    ("loss", "data", "size"),
    [
        (losses.Multinomial(3), classes(), 1),
        pytest.param(losses.Multinomial(3), classes(), 4, marks=thorough),
        pytest.param(losses.Multinomial(3), classes(), 15, marks=thorough),
        pytest.param(losses.Multinomial(3), classes(WIDE), 1, marks=thorough),
        pytest.param(losses.Custom(location_and_scale, outputs=2), draw(), 1, marks=thorough),
    ],
)
def test_alo_is_one_newton_step(loss, data, size):
    X, y = data
    weights, offset = extras(len(y))["weights"], 0.2 * np.cos(np.outer(range(len(y)), range(loss.outputs)))
    labels = np.arange(len(y)) // size
    risk = aj.alo(ridge(20.0, loss), X, y, weights=weights, offset=offset, groups=labels if size > 1 else None)
    expected = newton_predictions(loss, X, y, risk.fit, 20.0, weights, offset, labels)
    assert risk.predictions == approx(expected, abs=1e-7)

    outputs, fitted = np.eye(loss.outputs), risk.fit.predict(X, offset)
    A, penalty = np.kron(with_ones(X)[:, None], outputs), np.kron(np.diag([20.0] * X.shape[1] + [0]), outputs)
    se = standard_errors.of_loss(loss, y, A, fitted, expected, penalty, weights, labels == labels[:, None])
    assert risk.se == approx(se, rel=1e-6 if size == 1 else 2e-3)


def test_multinomial_matches_scikit_learn():
    (X, y), folds, theirs = classes(), np.arange(60) % 3, LogisticRegression(C=1 / 3, solver="newton-cg", tol=1e-10)
    risk = aj.kfold(SOFTMAX, X, y, folds=folds)
    held = cross_val_predict(theirs, X, y, cv=PredefinedSplit(folds), method="predict_proba")
    assert jax.nn.softmax(risk.predictions) == approx(held, abs=1e-6)
    assert risk.fit.predict(X) == approx(theirs.fit(X, y).decision_function(X), abs=1e-6)
    assert risk.value == approx(sklearn.metrics.log_loss(y, held)) == risk.score(metrics.log_loss)
    assert risk.score(metrics.error_rate) == approx(np.mean(held.argmax(axis=1) != y))
    assert metrics.brier(y, risk.predictions).mean() == approx(sklearn.metrics.brier_score_loss(y, held))


@thorough
def test_two_classes_are_logistic_regression_with_its_error_bars():
    X, y = draw(kind="binary")
    two, one = aj.alo(ridge(6.0, losses.Multinomial(2)), X, y), aj.alo(ridge(3.0, losses.Logistic()), X, y)
    assert two.value == approx(one.value) and two.df == approx(one.df)
    assert two.se == approx(one.se) and two.interval(target="average") == approx(one.interval(target="average"))
    assert two._diagnostics.error == approx(one._diagnostics.error)


@thorough
def test_multinomial_is_tuned_and_differentiable():
    X, y = classes()
    best, path = aj.tune(SOFTMAX, X, y), aj.path(SOFTMAX, X, y, strengths=[0.3, 3 - 1e-4, 3 + 1e-4, 30], tol=None)
    assert best.risk.value == approx(aj.loo(best.model, X, y).value, rel=0.01) and path.coefs.shape == (4, 8, 3)
    assert best.risk.value < 1.01 * path.risks.min()
    slope = jax.grad(lambda model: aj.alo(model, X, y).value)(SOFTMAX).penalty.strength
    assert slope == approx((path.risks[2] - path.risks[1]) / 2e-4, rel=1e-4)


@thorough
def test_location_and_scale_are_fitted_in_any_units():
    X, y = draw()
    model = aj.Model(losses.Custom(location_and_scale, outputs=2))
    small, large = aj.fit(model, X[:, :3], y), aj.fit(model, X[:, :3], 1e4 * y + 1e5)
    assert large.coef == approx(small.coef * np.array([1e4, 1]), rel=1e-6)


@pytest.mark.parametrize(("shape", "strength"), [(TALL, 3.0), pytest.param(WIDE, 1e-9, marks=thorough)])
def test_targets_are_fitted_as_if_one_by_one(shape, strength):
    (X, Y), weights = targets(shape), extras(shape[0])["weights"]
    risk = aj.alo(ridge(strength), X, Y, weights=weights)
    each = [aj.alo(ridge(strength), X, y, weights=weights) for y in Y.T]
    assert approx(np.array([one.predictions for one in each]), abs=1e-7) == risk.predictions.T
    assert risk.value == approx(np.mean([one.value for one in each])) and risk.df == approx(each[0].df)
    assert aj.alo(ridge(strength), X, Y[:, [0, 0, 0]], weights=weights).se == approx(each[0].se)
    r2 = sklearn.metrics.r2_score(Y, risk.predictions, sample_weight=weights)
    assert risk.score(metrics.r2) == approx(r2)


@thorough
def test_targets_go_with_kernels_folds_and_tune():
    (X, Y), folds = targets(), np.arange(60) % 3
    model = aj.Model(losses.Squared(), penalties.Ridge(0.1), intercept=False, kernel=kernels.Rbf(3.0))
    theirs = KernelRidge(alpha=0.1, kernel="rbf", gamma=1 / 18)
    assert aj.loo(model, X, Y).predictions == approx(cross_val_predict(theirs, X, Y, cv=LeaveOneOut()))
    risk = aj.kfold(model, X, Y, folds=folds)
    assert risk.predictions == approx(cross_val_predict(theirs, X, Y, cv=PredefinedSplit(folds)))
    assert risk.fit.predict(X + 1) == approx(theirs.fit(X, Y).predict(X + 1))
    assert aj.tune(ridge(), X, Y).risk.value <= min(aj.alo(ridge(each), X, Y).value for each in (1, 10, 100))


@thorough
def test_sparse_penalties_take_several_outputs():
    X, Y = targets()
    rows = aj.fit(aj.Model(losses.Squared(), penalties.GroupLasso(30.0, range(8))), X, Y)
    assert approx(MultiTaskLasso(0.5, tol=1e-12).fit(X, Y).coef_, abs=1e-7) == rows.coef.T
    together, alone = aj.alo(lasso(10.0), X, Y), aj.alo(lasso(10.0), X, Y[:, 1])
    assert together.predictions[:, 1] == approx(alone.predictions, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ridge(1.0, losses.Multinomial(2)), {}, "whole number from 0 to 1"),
        (ridge(1.0, losses.Multinomial(4)), {}, "no row of class 3"),
        (SOFTMAX, {"offset": np.zeros(60)}, r"must have shape \(60, 3\)"),
        (SOFTMAX, {"metric": metrics.auc}, "auc cannot score 3 outputs"),
        (SOFTMAX, {"metric": metrics.squared_error}, "squared_error cannot score 3 outputs"),
    ],
)
def test_bad_classes(model, options, message):
    with pytest.raises(ValueError, match=message):
        aj.alo(model, *classes(), **options)

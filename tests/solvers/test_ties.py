"""Where a fit has many solutions it is that of least norm, so a refit never sees its row."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convex import shrink
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.optimize import linprog
from sklearn.svm import SVC

import alojax as aj
from alojax import losses, penalties

thorough = pytest.mark.thorough
ROWS = 20
OWN_ABSOLUTE = losses.Custom(lambda y, z: jnp.abs(y - z), prox=lambda y, v, t: y + shrink(v - y, t))


def design(kind, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "levels":
        X = np.hstack([np.eye(count)[rng.integers(count, size=ROWS)] for count in (2, 4, 4)])
    elif kind == "words":
        X = 1.0 * (rng.random((ROWS, 50)) < 0.07)
    else:
        X = rng.normal(size=(ROWS, 5))
        X = np.c_[X, X[:, 0] + (np.arange(ROWS) == 3), -X[:, 1], X[:, 2], (X[:, 0] + X[:, 2]) / 2]
    return X, X[:, 0] + X[:, 2] - X[:, 3] + rng.normal(size=ROWS)


def ranked(y, classes):
    return 1.0 * (np.argsort(np.argsort(y)) * classes // len(y))


MODELS = {
    "median": (aj.Model(losses.Absolute()), "levels", np.round),
    "median lasso": (aj.Model(losses.Pinball(0.5), penalties.Lasso(0.5)), "levels", np.round),
    "fused median": (aj.Model(losses.Absolute(), penalties.FusedLasso(1.0)), "levels", np.asarray),
    "open intercept": (aj.Model(losses.EpsilonInsensitive(0.2), penalties.Ridge(50.0)), "copies", np.asarray),
    "own loss": (aj.Model(OWN_ABSOLUTE, penalties.Ridge(50.0)), "copies", np.asarray),
    "separated hinge": (aj.Model(losses.Hinge()), "copies", lambda y: ranked(y, 2)),
    "flat huber": (aj.Model(losses.Huber(0.05)), "levels", np.asarray),
    "flat huber lasso": (aj.Model(losses.Huber(0.05), penalties.Lasso(0.05)), "levels", np.asarray),
    "lasso of words": (aj.Model(losses.Squared(), penalties.Lasso(0.4)), "words", np.asarray),
    "lasso of copies": (aj.Model(losses.Squared(), penalties.Lasso(0.4)), "copies", np.asarray),
    "logistic lasso": (aj.Model(losses.Logistic(), penalties.Lasso(0.2)), "words", lambda y: ranked(y, 2)),
    "bounded lasso": (aj.Model(losses.Squared(), penalties.Box(0, 1) + penalties.Lasso(0.2)), "copies", np.asarray),
    "groups of one": (
        aj.Model(losses.Squared(), penalties.GroupLasso(0.5, [0, 1, 2, 3, 3, 4, 5, 6, 7])),
        "copies",
        np.asarray,
    ),
    "max norm": (aj.Model(losses.Squared(), penalties.MaxNorm(1.0)), "copies", np.asarray),
    "least l1": (aj.Model(losses.Squared(), penalties.MinL1()), "words", np.asarray),
    "four classes": (aj.Model(losses.Multinomial(4), penalties.Lasso(0.3)), "copies", lambda y: ranked(y, 4)),
}


def case(name):
    model, kind, labels = MODELS[name]
    X, y = design(kind)
    return model, X, labels(y)


def cold_refits(model, X, y):
    return np.array([aj.fit(model, np.delete(X, row, 0), np.delete(y, row)).predict(X)[row] for row in range(ROWS)])


@pytest.mark.parametrize("name", MODELS)
def test_refits_are_fits_that_never_had_the_row(name):
    model, X, y = case(name)
    found = aj.loo(model, X, y, uncertainty=False).predictions
    for row in range(ROWS) if name.startswith("lasso") else range(0, ROWS, 3):
        kept = np.arange(ROWS) != row
        fit = aj.fit(model, X, y, weights=1.0 * kept) if row % 2 else aj.fit(model, X[kept], y[kept])
        assert_allclose(found[row], fit.predict(X)[row], atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(("seed", "strength"), [(6, 0.05), (33, 0.05), (34, 0.05), (56, 0.05), (5, 1e-7)])
def test_a_lasso_ends_at_one_point_where_a_partly_linear_loss_is_flat(seed, strength):
    model, (X, y) = aj.Model(losses.Huber(0.05), penalties.Lasso(strength)), design("levels", seed)
    found = aj.loo(model, X, y, uncertainty=False).predictions
    assert_allclose(found, cold_refits(model, X, y), atol=1e-6, equal_nan=False)


@pytest.mark.filterwarnings("ignore::alojax.ConvergenceWarning")
def test_at_rounding_level_it_ends_there_too_or_fails():
    model, (X, y) = aj.Model(losses.Huber(0.05), penalties.Lasso(1e-13)), design("levels", 5)
    found = aj.loo(model, X, y, uncertainty=False).predictions
    gaps = np.abs(found - cold_refits(model, X, y))
    assert np.isnan(gaps).sum() <= 2 and np.nanmax(gaps) < 1e-6


def test_a_weak_lasso_on_nearly_collinear_columns_is_the_same_under_a_huber_loss_that_never_bends():
    rng, places = np.random.default_rng(0), np.linspace(0, 1, 40)
    X = rng.normal(size=(100, 40)) @ np.exp(-((places - places[:, None]) ** 2) / 0.05)
    y = X[:, 10] - X[:, 12] + 1e-4 * rng.normal(size=100)
    squared, huber = (
        aj.fit(aj.Model(loss, penalties.Lasso(1e-7)), X, y) for loss in (losses.Squared(), losses.Huber(1))
    )
    assert_allclose(huber.coef, squared.coef, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["median lasso", "open intercept", "flat huber", "lasso of words"])
def test_folds_do_not_see_their_labels(name):
    (model, X, y), folds = case(name), np.arange(ROWS) % 5
    first, second = (aj.kfold(model, X, y + shift * (folds == 0), folds=folds).predictions for shift in (-5, 5))
    assert_allclose(first[folds == 0], second[folds == 0], atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("median", lambda r, b: cp.norm1(r)),
        ("median lasso", lambda r, b: cp.norm1(r) / 2 + cp.norm1(b) / 2),
        ("fused median", lambda r, b: cp.norm1(r) + cp.norm1(cp.diff(b))),
        ("flat huber", lambda r, b: cp.sum(cp.huber(r, 0.05)) * 10),
        ("lasso of words", lambda r, b: cp.sum_squares(r) / 2 + 0.4 * cp.norm1(b)),
        ("lasso of copies", lambda r, b: cp.sum_squares(r) / 2 + 0.4 * cp.norm1(b)),
    ],
)
def test_the_fit_is_the_limit_of_a_vanishing_ridge(name, objective):
    model, X, y = case(name)
    coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
    problem = cp.Problem(cp.Minimize(1e5 * objective(y - X @ coef - intercept, coef) + cp.sum_squares(coef)))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-13, tol_feas=1e-12)
    assert_allclose(aj.fit(model, X, y).coef, coef.value, atol=1e-3)


@pytest.mark.parametrize("loss", [losses.Absolute(), losses.Huber(1e-3), OWN_ABSOLUTE])
def test_the_median_of_an_even_count_is_numpys(loss):
    y = design("copies")[1]
    assert_allclose(aj.fit(aj.Model(loss), np.zeros((ROWS, 0)), y).intercept, np.median(y), atol=1e-8)


@pytest.mark.parametrize("loss", [losses.Hinge(), losses.SquaredHinge()])
def test_separable_classes_get_the_widest_margin(loss):
    X = design("copies")[0][:, :5]
    y = X[:, 0] > X[:, 1]
    assert_allclose(
        aj.fit(aj.Model(loss), X, y).coef, SVC(kernel="linear", C=1e6, tol=1e-9).fit(X, y).coef_[0], atol=1e-4
    )


def test_a_sparse_design_has_the_same_solution():
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 4000), density=0.002, rng=rng, data_sampler=lambda size: np.ones(size))
    model, y = aj.Model(losses.Squared(), penalties.Lasso(0.8)), rng.normal(size=300)
    assert_allclose(aj.fit(model, X, y).coef, aj.fit(model, X.toarray(), y).coef, atol=1e-8, equal_nan=False)


def least_l1_prediction(X, y, new):
    A, centre = X - X.mean(axis=0), X.mean(axis=0)
    found = linprog(np.ones(2 * X.shape[1]), A_eq=np.c_[A, -A][1:], b_eq=(y - y.mean())[1:])
    return (new - centre) @ np.subtract(*np.split(found.x, 2)) + y.mean()


@pytest.mark.parametrize("loss", [losses.Squared(), losses.Absolute()])
@pytest.mark.parametrize("strength", [1e-7, 1e-13, 1e-30])
def test_a_vanishing_lasso_is_the_interpolant_of_least_l1_norm(loss, strength):
    X = np.random.default_rng(6).normal(size=(15, 120))
    y = X[:, :3].sum(axis=1)
    expected = [least_l1_prediction(np.delete(X, row, 0), np.delete(y, row), X[row]) for row in range(15)]
    found = aj.loo(aj.Model(loss, penalties.Lasso(strength)), X, y, uncertainty=False)
    assert np.ptp(expected - y) > 0.1
    assert_allclose(found.predictions, expected, atol=1e-5)


def test_a_wide_lasso_at_a_tiny_strength_finishes_from_a_cold_start():
    rng = np.random.default_rng(31)
    X, new = rng.normal(size=(60, 200)), rng.normal(size=(3, 200))
    y = X[:, :30].sum(axis=1) + 4 * rng.normal(size=60)
    fit = aj.fit(aj.Model(losses.Squared(), penalties.Lasso(1e-6)), X, y)
    assert_allclose(fit.predict(new), least_l1_prediction(X, y, new), atol=1e-4)


@pytest.mark.parametrize("loss", [losses.Poisson(), losses.Squared()])
@pytest.mark.parametrize(("order", "strength"), [(1, 1e-3), (2, 1.0), (3, 1e4)])
def test_a_basis_that_holds_the_constant_needs_no_intercept_and_bears_one(loss, order, strength):
    t = (np.arange(80) + 0.5) / 80
    X, D = BSpline.design_matrix(t, np.arange(-3, 21) / 17, 3).toarray(), np.diff(np.eye(20), order, axis=0)
    y, penalty = np.random.default_rng(0).poisson(np.exp(3 * np.sin(5 * t))), penalties.Quadratic(strength, D.T @ D)
    found, expected = (aj.loo(aj.Model(loss, penalty, intercept=each), X, y) for each in (True, False))
    assert_allclose(found.predictions, expected.predictions, atol=1e-6, equal_nan=False)


def test_a_lasso_on_an_even_number_of_classes_is_optimal():
    y = np.repeat(np.arange(4), [70, 20, 7, 3])
    X = 1.0 * np.random.default_rng(36).poisson(0.15 + 1.2 * (np.arange(20) % 5 == y[:, None]) * (np.arange(20) < 10))
    coef, intercept = cp.Variable((20, 4)), cp.Variable((1, 4))
    z = X @ coef + np.ones((100, 1)) @ intercept
    objective = cp.sum(cp.log_sum_exp(z, axis=1)) - cp.sum(z[np.arange(100), y]) + 0.1 * cp.sum(cp.abs(coef))
    least, fit = (
        cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL),
        aj.fit(aj.Model(losses.Multinomial(4), penalties.Lasso(0.1)), X, y),
    )
    coef.value, intercept.value = np.asarray(fit.coef), np.asarray(fit.intercept)[None]
    assert objective.value == pytest.approx(least, rel=1e-6)


@thorough
@pytest.mark.parametrize("name", ["median lasso", "fused median", "flat huber", "lasso of words", "four classes"])
def test_jax_takes_the_same_solution(name):
    model, X, y = case(name)
    traced = jax.jit(lambda *args: aj.loo(*args, uncertainty=False))(model, X, y)
    expected = aj.loo(model, X, y, uncertainty=False)
    assert_allclose(traced.predictions, expected.predictions, atol=1e-6, equal_nan=False)
    assert_allclose(traced.fit.coef, expected.fit.coef, atol=1e-6)


@thorough
@pytest.mark.parametrize("name", ["lasso of words", "lasso of copies"])
def test_derivatives_follow_the_solution_of_least_norm(name):
    model, X, y = case(name)
    change = np.cos(np.arange(ROWS))
    slope = jax.jvp(lambda y: aj.fit(model, X, y).coef, (y,), (change,))[1]
    ahead, behind = (aj.fit(model, X, y + step * change).coef for step in (1e-4, -1e-4))
    assert_allclose(slope, (ahead - behind) / 2e-4, atol=1e-6)

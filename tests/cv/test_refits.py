"""`loo`, `kfold` and `holdout` against cold fits on the rows that remain."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TALL, WIDE, draw, extras, lasso, least_norm_solution, refit_predictions, ridge
from sklearn import linear_model, model_selection

import alojax as aj
from alojax import losses, metrics, penalties

FOLDS = np.repeat([3, 0, 7, 1], [5, 10, 15, 30])
GROUPS = np.array([f"patient {label}" for label in np.r_[np.arange(12), np.repeat([12, 13, 14], [4, 14, 30])]])


def cold_predictions(model, X, y, labels, weights=1.0, offset=None):
    z = np.full(len(y), np.nan)
    for label in np.unique(labels):
        fit = aj.fit(model, X, y, weights=weights * (labels != label), offset=offset)
        z[labels == label] = fit.predict(X, offset)[labels == label]
    return z


@pytest.mark.parametrize(
    "model, shape, kind",
    [
        (ridge(2.0, losses.Poisson()), TALL, "count"),
        (ridge(0.1, losses.Logistic()), WIDE, "binary"),
        (lasso(0.3), WIDE, "real"),
        (aj.Model(losses.Squared(), penalties.ElasticNet(4.0)), TALL, "real"),
        (lasso(1.0, losses.Logistic()), TALL, "binary"),
    ],
    ids=str,
)
def test_loo_is_exact(model, shape, kind):
    (X, y), given = draw(shape, kind), extras(shape[0])
    risk = aj.loo(model, X, y, **given, uncertainty=False)
    assert_allclose(risk.predictions, cold_predictions(model, X, y, np.arange(len(y)), **given), atol=1e-6)
    assert_allclose(risk.influence, abs(risk.predictions - risk.fit.predict(X, given["offset"])), atol=1e-9)
    assert risk.reliable and risk.refitted.all() and risk.se is None


@pytest.mark.parametrize("strength", [8.0, 1.0, 1e-3])
def test_the_path_of_each_row_matches_least_angle_regression(strength):
    X, y = draw(WIDE, seed=3)

    def solve(kept):
        found = linear_model.LassoLars(alpha=strength / kept.sum(), max_iter=5000).fit(X[kept], y[kept])
        return np.r_[found.coef_, found.intercept_]

    assert_allclose(
        aj.loo(lasso(strength), X, y, uncertainty=False).predictions, refit_predictions(solve, X), atol=1e-7
    )


def test_a_row_that_alone_determines_a_column_gets_the_least_norm_refit():
    X, y = draw()
    X[:, 0] = np.arange(len(y)) == 5
    expected = refit_predictions(lambda kept: least_norm_solution(X[kept], y[kept]), X)
    assert_allclose(aj.loo(ridge(0.0), X, y, uncertainty=False).predictions, expected, atol=1e-8)


def test_repeats_leave_one_at_a_time():
    X, y = draw(WIDE)
    counts = np.arange(len(y)) % 3 + 1.0
    risk = aj.loo(lasso(2.0), X, y, weights=counts, frequency=True, uncertainty=False)
    expected = [aj.fit(lasso(2.0), X, y, weights=counts - unit).predict(X) @ unit for unit in np.eye(len(y))]
    assert_allclose(risk.predictions, expected, atol=1e-7)


@pytest.mark.parametrize("uncertainty", [False, True])
@pytest.mark.parametrize("model, kind", [(ridge(2.0, losses.Poisson()), "count"), (lasso(4.0), "real")], ids=str)
def test_uneven_folds_are_pooled(model, kind, uncertainty):
    (X, y), given = draw(kind=kind), extras(TALL[0])
    risk = aj.kfold(model, X, y, folds=FOLDS, **given, uncertainty=uncertainty)
    expected = cold_predictions(model, X, y, FOLDS, **given)
    assert_allclose(risk.predictions, expected, atol=1e-6)
    assert_allclose(risk.value, np.average(2 * model.loss(y, expected), weights=given["weights"]), rtol=1e-6)


def test_rescaling_matches_scikit_learns_lasso():
    (X, y), folds = draw(), model_selection.KFold(7, shuffle=True, random_state=0)
    expected = model_selection.cross_val_predict(linear_model.Lasso(0.1, tol=1e-13), X, y, cv=folds)
    risk = aj.kfold(lasso(0.1 * len(y)), X, y, folds=folds, rescale=True, uncertainty=False)
    assert_allclose(risk.predictions, expected, atol=1e-7)


def test_a_splitter_may_leave_rows_untested_and_untrained():
    (X, y), folds = draw(), model_selection.TimeSeriesSplit(3, gap=2)
    expected = np.full(len(y), np.nan)
    for train, test in folds.split(X):
        expected[test] = linear_model.Ridge(2.0).fit(X[train], y[train]).predict(X[test])
    risk = aj.kfold(ridge(2.0), X, y, folds=folds, uncertainty=False)
    assert_allclose(risk.predictions, expected, atol=1e-9)
    assert_allclose(risk.value, np.nanmean((y - expected) ** 2))


def test_holdout_trains_on_the_other_rows():
    X, y = draw()
    risk = aj.holdout(ridge(2.0), X, y, test=0.25, key=1, uncertainty=False)
    test = np.isfinite(risk.predictions)
    expected = linear_model.Ridge(2.0).fit(X[~test], y[~test]).predict(X[test])
    assert test.sum() == 15
    assert_allclose(risk.predictions[test], expected, atol=1e-9)
    assert_allclose(
        aj.holdout(ridge(2.0), X, y, test=test, uncertainty=False).value, np.mean((y[test] - expected) ** 2)
    )


def mean_of_training_rows(X, y, weights):
    return lambda rows: jnp.full(len(rows), jnp.average(y, weights=weights))


def test_counted_folds_are_stratified_and_follow_the_key():
    X, y = draw()[0], np.arange(60) < 15
    run = partial(aj.kfold, mean_of_training_rows, X, folds=5, metric=metrics.squared_error)
    assert_allclose(run(y).predictions, 0.25)
    y = draw()[1]
    assert run(y, key=3).value == run(y, key=jax.random.key(3)).value != run(y, key=4).value


def test_groups_leave_together():
    (X, y), given, model = draw(kind="count"), extras(TALL[0]), ridge(2.0, losses.Poisson())
    exact = aj.loo(model, X, y, groups=GROUPS, **given, uncertainty=False)
    assert_allclose(exact.predictions, cold_predictions(model, X, y, GROUPS, **given), atol=1e-6)

    dealt = aj.kfold(mean_of_training_rows, X, y, folds=3, groups=GROUPS, metric=metrics.squared_error).predictions
    assert len(np.unique(dealt)) == 3 and all(np.ptp(dealt[group == GROUPS]) == 0 for group in GROUPS)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_alo_takes_one_newton_step_per_group():
    X, y = draw(kind="count")
    risk = aj.alo(ridge(2.0, losses.Poisson()), X, y, groups=GROUPS, uncertainty=False)
    A, z = np.c_[X, np.ones(len(y))], np.asarray(risk.fit.predict(X))
    for group in np.unique(GROUPS):
        own, mean = group == GROUPS, np.exp(z)
        hessian = (A.T * mean * ~own) @ A + np.diag([2.0] * 8 + [0])
        step = np.linalg.solve(hessian, A.T @ ((mean - y) * own))
        assert_allclose(risk.predictions[own], (z + A @ step)[own], atol=1e-8)


def test_refits_under_transformations():
    X, y = draw(kind="binary")

    def risk(strength):
        return aj.kfold(ridge(strength, losses.Logistic()), X, y, folds=FOLDS, uncertainty=False).value

    strengths = jnp.array([1 - 1e-4, 1, 1 + 1e-4])
    low, middle, high = jax.jit(jax.vmap(risk))(strengths)
    assert_allclose([low, middle, high], [risk(strength) for strength in strengths], rtol=1e-8)
    assert_allclose(jax.grad(risk)(1.0), (high - low) / 2e-4, rtol=1e-4)


def ridge_procedure(X, y, weights):
    coef = jnp.linalg.solve((X.T * weights) @ X + jnp.eye(X.shape[1]), X.T @ (weights * y))
    return lambda rows: rows @ coef


@pytest.mark.parametrize("box", [ridge_procedure, linear_model.Ridge(fit_intercept=False)], ids=["JAX", "estimator"])
def test_black_boxes(box):
    (X, y), weights = draw(), extras(TALL[0])["weights"]
    model = aj.Model(losses.Squared(), penalties.Ridge(), intercept=False)
    risk = aj.loo(box, X, y, weights=weights, metric=metrics.squared_error)
    assert_allclose(risk.predictions, cold_predictions(model, X, y, np.arange(len(y)), weights), atol=1e-9)
    assert risk.fit is None and "without the pair term" in repr(risk)


def test_a_failed_refit_is_named():
    X, y = np.r_[np.arange(59.0), 0.5][:, None], np.arange(60) > 30
    with pytest.warns(aj.ConvergenceWarning, match="refit without row 59"):
        risk = aj.loo(aj.Model(losses.Logistic()), X, y, uncertainty=False)
    assert np.isnan(risk.value) and not risk.reliable


@pytest.mark.parametrize(
    "call, message",
    [
        (partial(aj.kfold, folds=61), "number of rows, 60"),
        (partial(aj.kfold, folds=2.5), "whole number"),
        (partial(aj.kfold, folds=np.where(np.arange(60) < 20, "north", "south")), "fold 'north' would lack .* class 1"),
        (partial(aj.kfold, folds=model_selection.ShuffleSplit(9, random_state=0)), "tested by both"),
        (partial(aj.kfold, folds=FOLDS, groups=np.arange(60) % 6), "not held out together"),
        (partial(aj.alo, groups=np.zeros(60)), "one group"),
        (partial(aj.loo, groups=[None, *range(59)]), "missing label at row 0"),
        (partial(aj.loo, groups=range(10)), "one label per row"),
        (partial(aj.loo, tol=-1), "tol"),
        (partial(aj.holdout, test=np.arange(5)), "boolean mask"),
        (partial(aj.holdout, test=np.ones(60, bool)), "some rows to train on"),
    ],
)
def test_bad_splits(call, message):
    with pytest.raises(ValueError, match=message):
        call(ridge(1.0, losses.Logistic()), draw()[0], np.arange(60) < 10)


@pytest.mark.parametrize(
    "given, message", [({}, "Give a metric"), ({"metric": metrics.squared_error, "offset": np.ones(60)}, "no offset")]
)
def test_bad_black_boxes(given, message):
    with pytest.raises(ValueError, match=message):
        aj.kfold(ridge_procedure, *draw(), **given)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"folds": [([0, 1, 1], [2, 3])]}, "distinct numbers"),
        ({"folds": [([0, 1], [2, 60])]}, "from 0 to 59"),
        ({"folds": [[0, 1], [2, 3]]}, "must be a pair"),
        ({"folds": model_selection.KFold}, "such as KFold"),
        ({"folds": [([0, 1], [2])], "weights": np.arange(60) != 2}, "Every test row"),
        ({"key": None}, "JAX key"),
    ],
)
def test_bad_folds(options, message):
    with pytest.raises(ValueError, match=message):
        aj.kfold(ridge(), *draw(), **options)

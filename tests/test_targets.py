"""Many targets whose rows leave in sets, and a strength for each band, against refits in NumPy and against `tune`."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import lasso, ridge
from sklearn.model_selection import KFold, TimeSeriesSplit

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._inputs.neighbors import Neighbors

RUNS = np.repeat(np.arange(6), [2, 8, 20, 30, 25, 35])
ROWS = len(RUNS)


def draw(columns, count=4, bands=1):
    """Heavy tails and a rare level. Each target draws on each band to its own degree."""
    rng = np.random.default_rng(0)
    X = rng.standard_t(4, size=(ROWS, columns)) + rng.normal(size=(ROWS, 1)) / 2
    X[:, 0] = np.arange(ROWS) % 50 == 3
    labels = np.arange(columns) % bands
    coef = rng.normal(size=(columns, count)) * rng.lognormal(0, 1.5, size=(bands, count))[labels]
    Z = X @ coef
    return X, 5 + 2 * Z / Z.std(axis=0) + rng.normal(size=Z.shape), labels


def by_runs(X, Y, penalty):
    """Held-out predictions of ridge, with a penalty per column."""
    Z = np.zeros_like(Y)
    for out in np.unique(RUNS)[:, None] == RUNS:
        A, mean = X - X[~out].mean(axis=0), Y[~out].mean(axis=0)
        Z[out] = mean + A[out] @ np.linalg.solve(A[~out].T @ A[~out] + np.diag(penalty), A[~out].T @ (Y[~out] - mean))
    return Z


@pytest.fixture
def together(monkeypatch):
    """Fails if a problem is taken up alone."""
    for name in ("tune_strength", "tune_jointly"):
        monkeypatch.setattr(sys.modules["alojax._tuning.tune_each"], name, None)


LEAVING = {
    "groups": {"groups": RUNS},
    "weighted groups": {"groups": RUNS, "weights": np.arange(ROWS) % 3, "offset": np.sin(np.arange(ROWS))},
    "neighbors": {"neighbors": 2},
    "folds": {"estimator": partial(aj.kfold, folds=4, key=3)},
    "a splitter": {"estimator": partial(aj.kfold, folds=KFold(3)), "metric": metrics.absolute_error},
    "time order": {"estimator": partial(aj.kfold, folds=TimeSeriesSplit(3))},
    "folds without neighbors": {"estimator": partial(aj.kfold, folds=3), "neighbors": 2},
    "a test set": {"estimator": aj.holdout, "metric": metrics.r2},
}


def assert_as_alone(each, X, Y, given):
    given = dict(given)
    estimator = given.pop("estimator", aj.alo)
    if "neighbors" in given:  # as a search hands them to kfold
        given["groups"] = Neighbors(given.pop("neighbors"))
    for tuned, y in zip(each, Y.T, strict=True):
        expected = estimator(tuned.model, X, y, **given)
        for field in ("value", "predictions", "pointwise", "influence", "leverage", "df", "refitted", "reliable"):
            found, wanted = getattr(tuned.risk, field), getattr(expected, field)
            assert (found is None) == (wanted is None), field
            if found is not None:
                assert_allclose(found, wanted, rtol=1e-6, atol=1e-7, err_msg=field)
        assert_allclose(tuned.predict(X, 0), expected.fit.predict(X, 0), atol=1e-7)
        assert_allclose(tuned.risk.score(metrics.r2), expected.score(metrics.r2), atol=1e-7)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("columns", [6, 50, 150])
@pytest.mark.parametrize("name", LEAVING)
def test_rows_leave_in_sets(name, columns, together):
    (X, Y, _), given = draw(columns, 2), LEAVING[name]
    each = aj.tune_each(ridge(), X, Y, **given)
    assert_as_alone(each, X, Y, given)
    best = aj.tune(ridge(), X, Y[:, 0], uncertainty=False, **given)
    assert_allclose(each.risks[0], best.risk.value, rtol=0.005)


@pytest.mark.parametrize("name", ["groups", "time order"])
def test_sets_on_an_accelerator(name, together, monkeypatch):
    (X, Y, _), given = draw(20), LEAVING[name]
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", "batched")
        each = pickle.loads(pickle.dumps(aj.tune_each(ridge(), X, Y, **given)))
    assert_as_alone(each, X, Y, given)


@pytest.mark.parametrize("given", [{}, {"groups": RUNS}], ids=["rows", "groups"])
def test_the_rule_of_one_standard_error(given, together):
    X, Y, _ = draw(20, 3)
    each = aj.tune_each(ridge(), X, Y, rule="1se", uncertainty=True, **given)
    for tuned, y in zip(each, Y.T, strict=True):
        alone = aj.tune(ridge(), X, y, rule="1se", **given)
        assert_allclose(tuned.model.penalty.strength, alone.model.penalty.strength, rtol=0.15)
        assert_allclose(tuned.risk.se, aj.alo(tuned.model, X, y, **given).se, rtol=1e-6)


def test_a_kernel_is_scored_by_correlation(together):
    X, Y, _ = draw(6)
    model = aj.Model(losses.Squared(), penalties.Ridge(), kernel=aj.kernels.Rbf(5.0))
    each = aj.tune_each(model, X, Y, groups=RUNS, metric=metrics.correlation)
    held_out = aj.loo(each[1].model, X, Y[:, 1], groups=RUNS).predictions
    assert_allclose(each.risks[1], np.corrcoef(Y[:, 1], held_out)[0, 1], atol=1e-7)


@pytest.mark.parametrize(
    "columns, intercept, strategy", [(20, True, "serial"), (150, True, "serial"), (150, False, "batched")]
)
def test_each_band_gets_its_own_strength(columns, intercept, strategy, together, monkeypatch):
    X, Y, bands = draw(columns, 6, bands=2)
    X[:, bands == 1] *= 30
    Y = Y if intercept else Y - 5
    model = aj.Model(losses.Squared(), penalties.Ridge(2.0, groups=bands), intercept=intercept)
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", strategy)
        each = aj.tune_each(model, X, Y, groups=RUNS, over="factors")
    assert_as_alone(each, X, Y, {"groups": RUNS})
    assert each.table()["factors[1]"][3] == each[3].model.penalty.factors[1] and np.all(each.strengths == 2)
    assert_allclose(each.predict(X, by_band=True)[1], X[:, bands == 1] @ each.coefs[:, bands == 1].T, atol=1e-9)
    assert_allclose(each.predict(X, by_band=True).sum(axis=0) + each.intercepts, each.predict(X), atol=1e-9)
    if intercept:
        grid = np.geomspace(0.1, 1e5, 13)
        risks = [((Y - by_runs(X, Y, np.array([a, 900 * b])[bands])) ** 2).mean(axis=0) for a in grid for b in grid]
        assert np.all(each.risks <= 1.01 * np.min(risks, axis=0))


def test_three_bands_of_weighted_rows(together):
    (X, Y, bands), weights = draw(30, 3, bands=3), np.arange(ROWS) % 3
    model = aj.Model(losses.Squared(), penalties.Ridge(groups=bands))
    each = aj.tune_each(model, X, Y, over="factors", weights=weights)
    assert_as_alone(each, X, Y, {"weights": weights})
    alone = [aj.tune(model, X, y, over="factors", weights=weights, uncertainty=False).risk.value for y in Y.T]
    assert np.all(each.risks <= 1.015 * np.array(alone))


def test_any_other_search_is_that_of_tune():
    X, Y, _ = draw(6, 2)
    model, over = aj.Model(losses.Squared(), penalties.ElasticNet()), ["strength", "l1_ratio"]
    each, alone = aj.tune_each(model, X, Y, over=over), aj.tune(model, X, Y[:, 1], over=over, uncertainty=False)
    assert each.table()["l1_ratio"][1] == each[1].model.penalty.l1_ratio == alone.model.penalty.l1_ratio
    assert each[1].model.penalty.strength == each.strengths[1] == alone.model.penalty.strength
    assert_allclose(each[1].history["values"], alone.history["values"])
    with pytest.raises(ValueError, match="cannot go with over"):
        aj.tune_each(model, X, Y, over=over, strengths=[1, 2])
    with pytest.raises(ValueError, match="by_band needs"):
        each.predict(X, by_band=True)


def test_a_constant_target_spoils_no_other(together):
    X, Y, bands = draw(20, 3, bands=2)
    model = aj.Model(losses.Squared(), penalties.Ridge(groups=bands))
    with pytest.warns(aj.ReliabilityWarning, match="1 of 4"):
        each = aj.tune_each(model, X, np.c_[Y, np.full(ROWS, 0.1)], groups=RUNS, over="factors")
    assert_allclose(each.risks[:3], aj.tune_each(model, X, Y, groups=RUNS, over="factors").risks, rtol=1e-6)
    assert_allclose(each.predict(X)[:, 3], 0.1)


def test_a_missing_response_may_be_nan_where_its_weight_is_0():
    X, Y, _ = draw(20)
    present = np.random.default_rng(1).random(Y.shape) < 0.8
    each = aj.tune_each(lasso(), X, np.where(present, Y, np.nan), weights=present)
    alone = aj.tune(lasso(), X[present[:, 2]], Y[present[:, 2], 2])
    assert_allclose(each.risks[2], alone.risk.value, rtol=0.01)
    assert np.array_equal(np.isnan(each[2].risk.pointwise), ~present[:, 2])
    with pytest.raises(ValueError, match="nan"):
        aj.tune_each(lasso(), X, np.where(present, Y, np.nan), weights=np.ones(Y.shape))


def test_a_target_with_no_test_rows_spoils_no_other():
    (X, Y, _), test = draw(20, 2), RUNS == 5
    by_test_set = partial(aj.holdout, test=test)
    with pytest.warns(aj.ConvergenceWarning, match="1 of 2 failed"):
        each = aj.tune_each(ridge(), X, Y, estimator=by_test_set, weights=np.c_[~test, np.ones(ROWS)])
    assert np.isnan(each.risks[0])
    assert_allclose(each.risks[1], by_test_set(each[1].model, X, Y[:, 1]).value)


def test_targets_in_several_chunks_are_as_in_one(together, monkeypatch):
    X, Y, bands = draw(20, 7, bands=2)
    call = partial(aj.tune_each, aj.Model(losses.Squared(), penalties.Ridge(groups=bands)), X, Y, groups=RUNS)
    whole = call(over="factors")
    monkeypatch.setattr("alojax._tuning.lockstep._TARGETS", 2)
    assert_allclose(call(over="factors").coefs, whole.coefs, atol=1e-9)

"""Many targets whose rows leave in sets, and a strength for each band, against refits in NumPy and against `tune`."""

import pickle
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import lasso, ridge
from scipy.optimize import minimize
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._inputs.neighbors import Neighbors
from alojax.sklearn import RidgeALO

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


def banded(bands, factors=None):
    return aj.Model(losses.Squared(), penalties.Ridge(1.0, factors, groups=bands))


def as_estimator(given):
    """From arguments of `tune_each` to the estimator and its own."""
    given = dict(given)
    if "neighbors" in given:  # as a search hands them to kfold
        given["groups"] = Neighbors(given.pop("neighbors"))
    return given.pop("estimator", aj.alo), given


def assert_as_alone(each, X, Y, given, atol=1e-7, lacks=()):
    estimator, given = as_estimator(given)
    for tuned, y in zip(each, Y.T, strict=True):
        expected = estimator(tuned.model, X, y, **given)
        for field in ("value", "predictions", "pointwise", "influence", "leverage", "df", "refitted", "reliable"):
            found, wanted = getattr(tuned.risk, field), getattr(expected, field)
            assert (found is None) == (wanted is None or field in lacks), field
            if found is not None:
                assert_allclose(found, wanted, rtol=1e-6, atol=atol, err_msg=field)
        assert_allclose(tuned.predict(X, 0), expected.fit.predict(X, 0), atol=atol)
        assert_allclose(tuned.risk.score(metrics.r2), expected.score(metrics.r2), atol=atol)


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


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("over", [None, "factors"])
def test_each_target_may_have_its_own_factors(over):
    (X, Y, bands), factors = draw(9, 3, bands=3), np.array([[np.inf, 2, 1], [1, 0, 30], [5, 1, 0.1]])
    each = aj.tune_each(banded(bands, factors), X, Y, groups=RUNS, over=over)
    for tuned, y, own in zip(each, Y.T, factors.T, strict=True):
        alone = aj.tune(banded(bands, own), X, y, groups=RUNS, over=over, uncertainty=False)
        assert_allclose(tuned.model.penalty.factors, alone.model.penalty.factors, rtol=1e-6)
        held_out = by_runs(X, y, np.minimum(tuned.model.penalty.strength * tuned.model.penalty.factors, 1e30)[bands])
        assert_allclose([tuned.risk.value, np.mean((y - held_out) ** 2)], alone.risk.value, rtol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(3, 3\), but there are 2 problems"):
        aj.tune_each(banded(bands, factors), X, Y[:, :2])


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
    monkeypatch.setattr("alojax._tuning.batch.lockstep._TARGETS", 2)
    assert_allclose(call(over="factors").coefs, whole.coefs, atol=1e-9)


def least_risk(X, y, bands, start):
    """By SciPy, over the logarithms of the bands' strengths, from refits."""

    def risk(logs):
        return np.mean((y - by_runs(X, y, np.exp(logs)[bands])) ** 2)

    return minimize(risk, np.log(start), method="L-BFGS-B", bounds=[(-8, 20)] * len(start), options={"ftol": 1e-4}).fun


@pytest.mark.parametrize("columns, count, strategy", [(40, 20, "serial"), (130, 4, "serial"), (12, 3, "batched")])
def test_many_bands_reach_each_targets_own_optimum(columns, count, strategy, together, monkeypatch):
    X, Y, bands = draw(columns, 2, bands=count)
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", strategy)
        each = aj.tune_each(banded(bands), X, Y, groups=RUNS, over="factors")
    assert_as_alone(each, X, Y, {"groups": RUNS})
    single = float(aj.tune(ridge(), X, Y[:, 1], groups=RUNS, uncertainty=False).model.penalty.strength)
    assert each.risks[1] < 1.015 * least_risk(X, Y[:, 1], bands, np.full(count, single))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("count", [2, 3])
def test_bands_whose_columns_differ_in_scale(count, together):
    """The variances within a band span ten decades, so its best strength is far below its sum of squares."""
    table = load_breast_cancer().data[:ROWS]
    X, Y, bands = table[:, 3:], table[:, :3], np.minimum(np.arange(3, 30) // 10, count - 1)
    each = aj.tune_each(banded(bands), X, Y, groups=RUNS, over="factors")
    for tuned, y in zip(each, Y.T, strict=True):
        held_out = by_runs(X, y, np.asarray(tuned.model.penalty.factors)[bands])
        assert_allclose(tuned.risk.value, np.mean((y - held_out) ** 2), rtol=1e-6)
        single = min(np.geomspace(1e-8, 1e3, 23), key=lambda a: np.mean((y - by_runs(X, y, np.full(27, a))) ** 2))
        assert tuned.risk.value < 1.015 * least_risk(X, y, bands, np.full(count, single))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_bands_are_no_worse_than_one_strength(together):
    X, Y, bands = draw(30, 40, bands=3)
    X, Y = X * np.array([1, 30, 0.03])[bands], Y + 4 * np.random.default_rng(1).normal(size=Y.shape)
    each = aj.tune_each(banded(bands), X, Y, groups=RUNS, over="factors")
    single = [((Y - by_runs(X, Y, np.full(30, a))) ** 2).mean(axis=0) for a in np.geomspace(1e-3, 1e8, 45)]
    assert np.all(each.risks < 1.002 * np.min(single, axis=0))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("count", [2, 4])
def test_bands_are_no_worse_than_any_one_alone(count, together):
    """Each target draws on one band: so strongly that one strength interpolates, or so weakly that it fits nothing."""
    rng, bands = np.random.default_rng(0), np.arange(160) % count
    X = rng.normal(size=(ROWS, 160)) * (np.arange(160) // count + 1) ** -0.7
    Z = X @ (rng.normal(size=(160, 12)) * (bands[:, None] == np.arange(12) % count))
    Y = Z / Z.std(axis=0) * np.repeat([6, 0.25], 6) + rng.normal(size=Z.shape)
    each = aj.tune_each(banded(bands), X, Y, groups=RUNS, over="factors")
    alone = [aj.tune_each(ridge(), X[:, bands == band], Y, groups=RUNS).risks for band in range(count)]
    assert np.all(each.risks < 1.005 * np.min(alone, axis=0))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_wide_bands_may_interpolate(together):
    X, _, bands = draw(130, bands=2)
    Y = X @ (np.random.default_rng(1).normal(size=(130, 4)) * 0.3 ** bands[:, None])
    each = aj.tune_each(banded(bands), X, Y, groups=RUNS, over="factors")
    assert each.df.max() > ROWS - 0.01
    for tuned, y in zip(each, Y.T, strict=True):
        held_out = by_runs(X, y, tuned.model.penalty.factors[bands])
        assert_allclose(tuned.risk.value, np.mean((y - held_out) ** 2), rtol=1e-5)
        weak = [by_runs(X, y, 1e-3 * ratio**bands) for ratio in np.logspace(0, 2, 9)]
        assert tuned.risk.value < 1.015 * np.mean((y - np.array(weak)) ** 2, axis=1).min()


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", [*LEAVING, "frequency", "correlation"])
def test_no_change_of_one_band_gains_much(name, together):
    X, Y, bands = draw(18, 2, bands=3)
    others = {
        "frequency": {"weights": 1 + np.arange(ROWS) % 3, "frequency": True},
        "correlation": {"groups": RUNS, "metric": metrics.correlation},
    }
    given = (LEAVING | others)[name]
    each = aj.tune_each(banded(bands), X, Y, over="factors", **given)
    assert_as_alone(each, X, Y, given)
    estimator, given = as_estimator(given)
    sign = -1 if getattr(given.get("metric"), "greater_is_better", False) else 1
    for change in 3.0 ** np.vstack([np.eye(3), -np.eye(3)]):
        other = estimator(banded(bands, each[0].model.penalty.factors * change), X, Y[:, 0], uncertainty=False, **given)
        assert sign * (each.risks[0] - other.value) < 0.005 * abs(other.value)


def test_bands_keep_their_labels_and_may_be_constant(together):
    X, Y, bands = draw(18, 2, bands=3)
    X[:, bands == 2] = 7
    each = aj.tune_each(banded(np.array(["words", "motion", "none"])[bands]), X, Y, over=["factors", "strength"])
    assert each.table()["factors[words]"][1] == each[1].model.penalty.factors[2]
    two = aj.tune_each(banded(bands[bands < 2]), X[:, bands < 2], Y, over="factors")
    assert_allclose(each.risks, two.risks, rtol=0.005)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("given", [{}, {"groups": RUNS}, LEAVING["a splitter"], {"groups": RUNS, "over": "factors"}])
def test_a_result_holds_y_and_one_array_of_its_size(given, together):
    rng, given = np.random.default_rng(0), dict(given)
    X, _, bands = draw(6, bands=2)
    Y = np.float32(1000 + X @ rng.normal(size=(6, 3000)) + rng.normal(size=(ROWS, 3000)))
    each = aj.tune_each(banded(bands), X, Y, **given)
    arrays = jax.tree.leaves([each._stacked[name] for name in ("blocks", "distinct")])
    assert sum(array.nbytes for array in arrays) < 2.25 * Y.nbytes
    assert not any(np.shape(array) == X.shape for array in jax.tree.leaves(each))
    lacks = ["influence"] * bool(given) + ["leverage"] * bool(given.pop("over", None))
    stored = map(pickle.loads(pickle.dumps(each)).__getitem__, [5, 2999])
    assert_as_alone(stored, X, Y[:, [5, 2999]], given, 1e-5, lacks)
    for metric in (metrics.correlation, metrics.r2):
        assert_allclose(each.score(metric)[2999], each[2999].risk.score(metric), rtol=1e-9)


def test_a_large_result_keeps_the_influence_on_request(together, monkeypatch):
    X, Y, bands = draw(6, 2, bands=2)
    monkeypatch.setattr("alojax._tuning.batch.problems._FEW_LABELS", 0)
    call = partial(aj.tune_each, banded(bands), X, Y, groups=RUNS, over="factors")
    assert_as_alone(call(uncertainty=True), X, Y, {"groups": RUNS})
    with pytest.raises(ValueError, match="uncertainty=True"):
        pytest.importorskip("alojax.plot").influence(call()[0].risk)


@pytest.mark.parametrize("strategy", ["serial", "batched"])
def test_strengths_beyond_what_a_table_holds(strategy, together, monkeypatch):
    X, Y, _ = draw(20, 5)
    expected = aj.tune_each(ridge(), X, Y, groups=RUNS)
    with monkeypatch.context() as patch:
        patch.setattr("alojax._tuning.batch.smoother._MOST_WITH_SETS", 2)
        patch.setenv("ALOJAX_STRATEGY", strategy)
        each = aj.tune_each(ridge(), X, Y, groups=RUNS)
    assert_allclose(each.risks, expected.risks, rtol=1e-6)
    assert_as_alone(each, X, Y, {"groups": RUNS})


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("over", [None, "factors"])
def test_targets_that_miss_different_runs(over, together):
    X, Y, bands = draw(20, 20, bands=2)
    present = RUNS[:, None] != np.maximum(np.arange(20) - 15, 1)
    each = aj.tune_each(banded(bands), X, np.where(present, Y, np.nan), weights=present, groups=RUNS, over=over)
    for target in (0, 19):
        rows = present[:, target]
        alone = aj.alo(each[target].model, X[rows], Y[rows, target], groups=RUNS[rows])
        assert_allclose(each.risks[target], alone.value, rtol=1e-6)
        assert_allclose(each.score(metrics.r2)[target], alone.score(metrics.r2), rtol=1e-6)
        assert np.array_equal(np.isnan(each[target].risk.pointwise), ~rows)


LOGISTIC = aj.Model(losses.Logistic(), penalties.Ridge())
STANDARD = aj.Model(losses.Squared(), penalties.Ridge(), standardize=True)
REFITTED = {
    "groups": (LOGISTIC, {"groups": RUNS}),
    "stratified folds": (LOGISTIC, {"estimator": partial(aj.kfold, folds=4), "metric": metrics.auc}),
    "a stratifying splitter": (LOGISTIC, {"estimator": partial(aj.kfold, folds=StratifiedKFold(3))}),
    "a stratified test set": (LOGISTIC, {"estimator": aj.holdout}),
    "time order": (LOGISTIC, LEAVING["time order"]),
    "ridge on stratified folds": (ridge(), LEAVING["folds"]),
    "a rescaled strength": (ridge(), {"estimator": partial(aj.kfold, folds=KFold(3), rescale=True)}),
    "own scales": (STANDARD, LEAVING["a splitter"]),
    "own scales of groups": (STANDARD, {"groups": RUNS}),
}


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", REFITTED)
def test_sets_are_refitted_side_by_side(name, together):
    (X, Y, _), (model, given) = draw(6, 2), REFITTED[name]
    Y = 1.0 * (Y > 5)
    each = aj.tune_each(model, X, Y, **given)
    assert_as_alone(each, X, Y, {"estimator": aj.loo} | given, 1e-5)
    best = aj.tune(model, X, Y[:, 1], uncertainty=False, **given)
    assert_allclose(each.risks[1], best.risk.value, rtol=0.012)


SCALED = {
    "wide": (150, {}, {"groups": RUNS, "weights": np.arange(ROWS) % 3, "offset": np.sin(np.arange(ROWS))}),
    "time order": (6, {}, LEAVING["time order"]),
    "no intercept": (20, {"intercept": False}, {"estimator": partial(aj.kfold, folds=3, rescale=True), "neighbors": 2}),
    "bands": (20, {}, {"groups": RUNS, "metric": metrics.correlation, "over": "factors"}),
}


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("strategy", ["serial", pytest.param("batched", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", SCALED)
def test_standardized_ridge_has_a_spectrum_for_each_set(name, strategy, together, monkeypatch):
    columns, settings, given = SCALED[name]
    (X, Y, bands), given = draw(columns, 2, bands=2), dict(given)
    penalty = penalties.Ridge(groups=bands if "over" in given else None)
    model = aj.Model(losses.Squared(), penalty, standardize=True, **settings)
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", strategy)
        patch.setattr("alojax._tuning.batch.lockstep.RefitChunk", None)
        each = aj.tune_each(model, X, Y, **given)
    if given.pop("over", None) is None:
        assert each.risks[1] < 1.005 * aj.tune(model, X, Y[:, 1], uncertainty=False, **given).risk.value
    estimator, given = as_estimator({"estimator": aj.loo} | given)
    for tuned, y in zip(each, Y.T, strict=True):
        exact = estimator(tuned.model, X, y, uncertainty=False, **given)
        assert_allclose(tuned.risk.predictions, exact.predictions, atol=1e-6)
        assert_allclose(tuned.risk.value, exact.value, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_folds_of_a_wide_standardized_classifier_have_their_own_scales():
    (X, Y, _), given = draw(150, 1), {"estimator": partial(aj.kfold, folds=3)}
    model = aj.Model(losses.Logistic(), penalties.Ridge(), standardize=True)
    assert_as_alone(aj.tune_each(model, X, Y > 5, strengths=[1.0], **given), X, Y > 5, given, 1e-5)


@pytest.mark.parametrize("over", [None, "factors"])
@pytest.mark.parametrize("metric", [metrics.correlation, metrics.r2])
def test_constant_targets_have_no_score_and_fail_together(metric, over, together):
    X, Y, bands = draw(20, 1, bands=2)
    Y = np.c_[np.full(ROWS, 0.1), Y, np.zeros(ROWS)]
    with pytest.warns(aj.ConvergenceWarning, match="2 of 3 failed"):
        each = aj.tune_each(banded(bands), X, Y, groups=RUNS, metric=metric, over=over)
    assert np.array_equal(np.isnan(each.risks), [True, False, True]) and not each[0].risk.reliable
    assert_allclose(each.predict(X)[:, ::2], Y[:, ::2])
    assert "NOT_FINITE" in repr(each[0])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("standardize", [False, True])
def test_lassos_are_refitted_on_an_accelerator(standardize, together, monkeypatch):
    (X, Y, _), given = draw(12, 3), LEAVING["folds"]
    model = aj.Model(losses.Squared(), penalties.Lasso(), standardize=standardize)
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", "batched")
        each = aj.tune_each(model, X, Y, **given)
    assert_as_alone(each, X, Y, given, 1e-5)
    assert_allclose(each.risks[1], aj.tune(model, X, Y[:, 1], **given).risk.value, rtol=0.01)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "model, given",
    [
        (STANDARD, {}),
        (LOGISTIC, {"metric": metrics.auc}),
        (ridge(), {"metric": metrics.Pooled(lambda y, z: np.mean((y - z) ** 2) ** 0.5), "groups": RUNS}),
        (ridge(), LEAVING["folds"] | {"rule": "1se"}),
        (ridge(), {"metric": metrics.r2, "rule": "1se"}),
    ],
    ids=["standardized", "auc", "pooled", "folds by one se", "r2 by one se"],
)
def test_other_settings_go_side_by_side(model, given, together):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 8)) * np.geomspace(0.3, 3, 8)
    Y = np.round(X @ rng.normal(size=(8, 2)) + 2 * rng.normal(size=(ROWS, 2)))
    Y = Y > 0 if model is LOGISTIC else Y
    each, alone = aj.tune_each(model, X, Y, uncertainty=True, **given), aj.tune(model, X, Y[:, 1], **given)
    assert_allclose(each.risks[1], alone.risk.value, rtol=0.015)
    assert each.reliable[1] == alone.risk.reliable and (each.se is None) == (alone.risk.se is None)
    if each.se is not None:
        assert_allclose(each.se[1], alone.risk.se, rtol=0.03)


CALLS = {
    "fit": lambda *data, **given: aj.fit(ridge(), *data, **given).coef,
    "alo": lambda *data, **given: aj.alo(LOGISTIC, *data, **given).se,
    "loo": lambda *data, **given: aj.loo(lasso(), *data, **given).value,
    "holdout": lambda *data, **given: aj.holdout(LOGISTIC, *data, metric=metrics.auc, **given).value,
    "a black box": lambda *data, **given: aj.kfold(Ridge(), *data, metric=metrics.r2, **given).value,
    "tune": lambda *data, **given: aj.tune(ridge(), *data, **given).risk.value,
    "path": lambda *data, **given: aj.path(ridge(), *data, strengths=[1, 10], **given).risks,
    "nested": lambda *data, **given: aj.nested(ridge(), *data, folds=2, **given).value,
    "compare": lambda *data, **given: aj.compare(ridge(), lasso(), *data, **given).value,
    "learning_curve": lambda *data, **given: aj.learning_curve(ridge(), *data, bags=2, **given).risks,
    "intervals": lambda X, y, **given: aj.prediction_interval(ridge(), X, y, X[:2], **given),
    "jit": lambda *data, weights: jax.jit(lambda X, y, w: aj.fit(ridge(), X, y, weights=w).coef)(*data, weights),
}


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", CALLS)
def test_every_call_takes_nan_at_a_weight_of_0(name):
    X, Y, _ = draw(4, 1)
    y, weights = 1.0 * (Y[:, 0] > 5), np.arange(ROWS) % 5
    found = CALLS[name](X, np.where(weights > 0, y, np.nan), weights=weights)
    assert_allclose(found, CALLS[name](X, y, weights=weights), rtol=1e-6)


def test_no_number_is_reported_for_a_missing_label():
    X, Y, _ = draw(4, 1)
    weights = np.arange(ROWS) % 5
    risk = aj.alo(ridge(), X, pd.Series(Y[:, 0]).where(weights > 0), weights=weights)
    for values in (risk.pointwise, risk.rescore(metrics.absolute_error).pointwise, risk.table()["y"]):
        assert np.array_equal(np.isnan(values), weights == 0)
    kept = aj.alo(ridge(), X[weights > 0], Y[weights > 0, 0], weights=weights[weights > 0])
    assert_allclose([*risk.interval(), risk.score(metrics.r2)], [*kept.interval(), kept.score(metrics.r2)])
    assert_allclose(risk.predictions[weights == 0], kept.fit.predict(X[weights == 0]))
    with pytest.raises(ValueError, match="nan at row 1"):
        aj.fit(ridge(), X, np.where(weights != 1, Y[:, 0], np.nan), weights=weights)


@pytest.mark.parametrize("cv", [None, 3])
def test_the_estimator_takes_bands_in_a_pipeline(cv, together):
    X, Y, bands = draw(20, 3, bands=2)
    frame = pd.DataFrame(X).add_prefix("x")
    by_name = dict(zip(frame.columns[::-1], np.array(["a", "b"])[bands[::-1]], strict=True))
    estimator = RidgeALO(bands=by_name, alpha_per_target=True, cv=cv)
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), clone(estimator))
    fitted, X = pipeline.fit(frame, Y, ridgealo__groups=RUNS)[-1], pipeline[0].transform(frame).to_numpy()
    alone = aj.fit(banded(bands, fitted.alpha_[:, 2]), X, Y[:, 2])
    assert_allclose(pipeline.predict(frame)[:, 2], alone.predict(X), atol=1e-8)
    plain = RidgeALO(alpha_per_target=True, cv=cv).fit(X, Y, groups=RUNS)
    assert np.all(fitted.risk_ < 1.001 * plain.risk_) and np.any(fitted.risk_ < 0.95 * plain.risk_)


def test_the_estimator_takes_bands_for_one_target():
    X, Y, bands = draw(8, 1, bands=2)
    fitted = RidgeALO(bands=bands).fit(X, Y[:, 0])
    assert_allclose(fitted.coef_, aj.fit(banded(bands, fitted.alpha_), X, Y[:, 0]).coef, atol=1e-8)
    with pytest.raises(ValueError, match="cannot go with bands"):
        RidgeALO([1.0], bands=bands).fit(X, Y)

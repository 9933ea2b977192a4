"""The estimators agree with scikit-learn's, and behave as its own do. JAX is left in float32, as its users have it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import standard_errors
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectFromModel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import accuracy_score, get_scorer, log_loss, make_scorer
from sklearn.model_selection import (
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    RepeatedKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import alojax as aj
from alojax import kernels, losses, penalties
from alojax.sklearn import (
    ALOClassifier,
    ALORegressor,
    ElasticNetALO,
    LassoALO,
    LogisticRegressionALO,
    MonotonizedRegressor,
    RidgeALO,
    RidgeClassifierALO,
    from_sklearn,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough

X, y = draw(seed=3)
COUNTS = np.arange(60) % 3
YES_NO = np.where(draw(kind="binary", seed=3)[1], "yes", "no")
THREE = np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]
TIGHT = {"tol": 1e-12, "max_iter": 100_000}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}


def logistic(C, **settings):
    """scikit-learn 1.10 has alpha in place of C."""
    estimator = lm.LogisticRegression(**settings)
    return estimator.set_params(**{"alpha": 1 / C} if hasattr(estimator, "alpha") else {"C": C})


def with_any_l1_ratio(estimator):
    """scikit-learn's generalized linear models have one from 1.10."""
    return estimator.set_params(l1_ratio=0.5, solver="newton-cd") if hasattr(estimator, "l1_ratio") else estimator


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield
        assert not jax.config.jax_enable_x64


def assert_same_fit(ours, theirs, atol=1e-7):
    assert np.shape(ours.coef_) == np.shape(theirs.coef_) and np.shape(ours.intercept_) == np.shape(theirs.intercept_)
    assert_allclose(ours.coef_, theirs.coef_, atol=atol)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=atol)


def test_ridge_chooses_as_ridgecv_does():
    alphas = np.logspace(-2, 2, 9)
    ours, theirs = RidgeALO(alphas).fit(X, y), lm.RidgeCV(alphas, store_cv_results=True).fit(X, y)
    assert ours.alpha_ == theirs.alpha_ and ours.risk_ == pytest.approx(-theirs.best_score_, rel=1e-12)
    assert_allclose(ours.risks_[::-1], theirs.cv_results_.mean(axis=0), rtol=1e-12)
    assert_same_fit(ours, theirs, 1e-12)
    assert RidgeALO().fit(X, y).risk_ <= ours.risk_
    residuals = cross_val_predict(lm.Ridge(ours.alpha_), X, y, cv=len(y)) - y
    assert_allclose(ours.risk_se_, standard_errors.of_squared_error(X, residuals, ours.alpha_))


def test_the_lasso_has_scikit_learns_scaling():
    ours = LassoALO().fit(X, y, COUNTS * 2)
    assert_same_fit(ours, lm.Lasso(ours.alpha_, **TIGHT).fit(X, y, COUNTS * 2))
    assert LassoALO(alphas=[0.05]).fit(X, y).alpha_ == pytest.approx(0.05)


def test_a_choice_is_a_member_of_the_given_grid():
    grid = np.geomspace(1e-3, 3, 40)
    alphas, Cs = grid[grid * 60 / 60 != grid], grid[1 / (1 / grid) != grid]  # those that a change of scale rounds
    for rule in ("min", "1se"):
        lasso = LassoALO(alphas=alphas, rule=rule).fit(X, y)
        classifier = LogisticRegressionALO(Cs=Cs, rule=rule).fit(X, YES_NO)
        assert lasso.alpha_ in alphas and classifier.C_ in Cs
        assert_array_equal(lasso.alphas_, alphas[::-1])
        assert_array_equal(classifier.Cs_, Cs)
        assert_same_fit(lasso, lm.Lasso(lasso.alpha_, **TIGHT).fit(X, y))
        assert_same_fit(classifier, logistic(classifier.C_, **NEWTON).fit(X, YES_NO))
    assert_array_equal(LogisticRegressionALO(Cs=[np.inf, 49, 0.1]).fit(X, YES_NO).Cs_, [0.1, 49, np.inf])


def test_logistic_regression_takes_text_labels():
    ours = LogisticRegressionALO().fit(X, YES_NO)
    theirs = logistic(C=ours.C_, **NEWTON).fit(X, YES_NO)
    assert_same_fit(ours, theirs)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    assert LogisticRegressionALO(alphas=[4]).fit(X, YES_NO).C_ == LogisticRegressionALO(Cs=[0.25]).fit(X, YES_NO).C_
    held_out = cross_val_predict(theirs, X, YES_NO, cv=LeaveOneOut(), method="predict_proba")
    assert ours.risk_ == pytest.approx(log_loss(YES_NO, held_out), rel=0.01)


@thorough
@pytest.mark.parametrize(
    "ours, theirs",
    [
        (LassoALO(positive=True), lm.Lasso(positive=True, **TIGHT)),
        (ElasticNetALO(positive=True), lm.ElasticNet(positive=True, **TIGHT)),
        (RidgeALO([30], positive=True), lm.Ridge(positive=True, **TIGHT)),
    ],
    ids=["lasso", "elastic net", "ridge"],
)
def test_coefficients_can_be_kept_positive(ours, theirs):
    assert_same_fit(ours.fit(X, y), theirs.set_params(alpha=ours.alpha_).fit(X, y), 1e-6)
    assert ours.coef_.min() == 0


def test_an_infinite_c_is_no_penalty():
    ours = LogisticRegressionALO(Cs=(np.inf,)).fit(X, YES_NO)
    assert np.isinf(ours.C_) and ours.alpha_ == 0
    assert_same_fit(ours, logistic(C=np.inf, **NEWTON).fit(X, YES_NO), 1e-6)


def test_a_lasso_may_have_no_coefficient_and_no_intercept():
    ours = LassoALO(alphas=[1e3], fit_intercept=False).fit(X, y)
    assert not ours.coef_.any() and ours.risk_ == pytest.approx(np.mean(y**2))


@pytest.mark.parametrize(
    "estimator, labels",
    [
        (LassoALO(alphas=[0.02]), y),
        pytest.param(ElasticNetALO(l1_ratio=[1.0], alphas=[0.02]), y, marks=thorough),
        pytest.param(LogisticRegressionALO(Cs=[1.0], l1_ratios=1), YES_NO, marks=thorough),
        pytest.param(ALORegressor(penalty=penalties.Lasso(1.2), over=False), y, marks=thorough),
        pytest.param(ALOClassifier(penalty=penalties.Lasso(1.0), over=False), YES_NO, marks=thorough),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:The risk is unreliable")
def test_selection_keeps_every_nonzero_column_of_a_lasso(estimator, labels):
    selector = SelectFromModel(estimator).fit(X, labels)
    sizes = abs(selector.estimator_.coef_.ravel())
    assert_array_equal(selector.get_support(), sizes > 0)
    assert ((sizes > 0) & (sizes < sizes.mean())).any()


def test_the_scale_of_a_kernel_does_not_overflow_on_bytes():
    pixels = sparse.csr_array(np.random.default_rng(0).integers(256, size=(60, 8), dtype=np.uint8))
    length = from_sklearn(svm.SVR(), pixels).kernel.length
    assert length == pytest.approx((8 * pixels.toarray().var() / 2) ** 0.5)


def test_a_pipeline_pickles_and_its_folds_compile_nothing(caplog):
    frame = pd.DataFrame(X).add_prefix("x")
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), RidgeALO()).fit(frame, y)
    loaded = pickle.loads(pickle.dumps(pipeline))
    assert_array_equal(loaded.predict(frame), pipeline.predict(frame))
    assert loaded[-1].model_.penalty.strength == loaded[-1].alpha_ and loaded[-1].feature_names_in_[0] == "x0"
    with jax.log_compiles():
        assert cross_val_score(pipeline, frame.iloc[:, :5], y, cv=7).mean() > 0.3
    assert not caplog.records


@pytest.mark.parametrize(
    "estimator, labels",
    [
        (LassoALO(positive=True, scoring="r2"), y),
        (RidgeALO(cv=RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)), y),
        (LogisticRegressionALO(class_weight="balanced", scoring="neg_log_loss"), YES_NO),
        (ALOClassifier(losses.Hinge(), class_weight={"yes": 2}, over=False), YES_NO),
        (ALORegressor(losses.Poisson(), kernel=kernels.Rbf(4.0)), np.round(abs(y))),
        (MonotonizedRegressor(bags=2, scoring="neg_mean_absolute_error"), y),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_a_new_shape_compiles_nothing(estimator, labels, caplog):
    estimator.fit(X, labels).score(X, labels)
    with jax.log_compiles():
        estimator.fit(X[:47, :5], labels[:47]).score(X[47:, :5], labels[47:])
        estimator.predict(X[:3, :5])
    assert not [record for record in caplog.records if "Compiling" in record.message]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: LogisticRegressionALO(scoring="r2").fit(X, y > 0), "is for regression"),
        (lambda: RidgeALO(scoring=make_scorer(log_loss)).fit(X, y), "log_loss.*cannot score"),
        (lambda: RidgeALO(scoring="f2").fit(X, y), "'f2'.*get_scorer_names"),
        (lambda: RidgeALO(scoring=lambda estimator, X, y: X[:, 0].sum()).fit(X, y), "not X itself"),
        (lambda: ALOClassifier(losses.Hinge(), scoring="roc_auc_ovr").fit(X, YES_NO), "predict_proba"),
        (lambda: ALOClassifier(losses.Ordinal(3)).fit(X, THREE), "order of the classes.*ordered=True"),
        (lambda: ALOClassifier(losses.Ordinal(4)).fit(X, COUNTS), "4 classes, but y has 3"),
        (lambda: RidgeClassifierALO().fit(X, np.c_[COUNTS, COUNTS]), "each must be 0 or 1"),
        (lambda: MonotonizedRegressor(aj.Model(losses.Logistic())).fit(X, y > 0), "must be a regressor"),
        (lambda: RidgeALO([1, -1]).fit(X, y), "alphas is .*above 0"),
        (lambda: ElasticNetALO(l1_ratio=[0.5, 2]).fit(X, y), "l1_ratio is .*from 0 to 1"),
        (lambda: RidgeALO(scoring="f1").fit(X, y), "f1_score.*continuous"),
        (lambda: RidgeALO().fit(X, y, -COUNTS), "sample_weight.*at row 1"),
        (lambda: RidgeALO().fit(pd.DataFrame({"age": y, "city": "Oslo"}), y), "column 'city' holds text"),
        (lambda: RidgeALO().fit(pd.DataFrame({"site": COUNTS}, dtype="category"), y), "'site' is declared"),
        (lambda: RidgeALO().fit(np.array([[1, "2020_1"]] * 60, object), y), "X holds text"),
        (lambda: RidgeALO().fit(pd.DataFrame(X), pd.Series(y).sort_values()), "another order"),
        (lambda: LogisticRegressionALO().fit(X, YES_NO, YES_NO == "yes"), "only one class"),
        (lambda: ALOClassifier(losses.SquaredHinge()).fit(X, THREE), "3 classes.*OneVsRest"),
        (lambda: ALOClassifier(losses.Squared()).fit(X, YES_NO), "Squared is a loss for regression"),
        (lambda: RidgeALO().fit(X, y, np.arange(60) == 3), "could not be tuned"),
        (lambda: LassoALO(tol=2).fit(X, y), "tol is 2"),
        (lambda: ALOClassifier(losses.Multinomial(4)).fit(X, THREE), "4 outputs.*3 classes"),
        (lambda: MonotonizedRegressor(svm.SVC()).fit(X, y), "must be a regressor"),
        (lambda: from_sklearn(lm.HuberRegressor()), "HuberRegressor has no equivalent.*kfold"),
        (lambda: from_sklearn(lm.MultiTaskLasso(), X), "MultiTaskLasso has no equivalent"),
        (lambda: from_sklearn(lm.Lasso()), "per row.*needs the data"),
        (lambda: from_sklearn(lm.LassoCV(), X), "Fit it first"),
        (lambda: from_sklearn(lm.Ridge([1, 2])), "alpha=.*one value"),
        (lambda: from_sklearn(lm.LogisticRegression(class_weight="balanced")), "class_weight='balanced'"),
        (lambda: from_sklearn(lm.LogisticRegression(solver="liblinear")), "penalizes the intercept"),
        (lambda: from_sklearn(lm.TweedieRegressor(power=1.5, link="identity"), X), "link='identity'"),
        (lambda: from_sklearn(svm.SVC(), X, THREE), "several models for 3 classes"),
        (lambda: from_sklearn(lm.LassoLars(jitter=0.1), X), "jitter=0.1.*default"),
        (lambda: LogisticRegressionALO(alphas=3, Cs=3).fit(X, YES_NO), "Give one"),
        (lambda: from_sklearn(svm.LinearSVC()), "fit_intercept=True"),
        (lambda: from_sklearn(KernelRidge(kernel="sigmoid")), "kernel='sigmoid'"),
    ],
)
@pytest.mark.filterwarnings("ignore:The refit without")
def test_misuse_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@thorough
@pytest.mark.parametrize(
    "estimator, labels, atol",
    [
        (lm.LinearRegression(), y, 1e-9),
        (lm.RidgeCV([3.0]), y, 1e-9),
        (lm.Lasso(0.01, positive=True, **TIGHT), y, 1e-7),
        (lm.Lasso(0.1, **TIGHT), y, 1e-8),
        (lm.ElasticNetCV(l1_ratio=[0.3, 0.6], alphas=3, **TIGHT), y, 1e-8),
        (logistic(C=0.3, **NEWTON), y > 0, 1e-7),
        (logistic(C=0.3, l1_ratio=0.4, solver="saga", **TIGHT), y > 0, 1e-6),
        (logistic(C=0.3, **NEWTON), np.digitize(y, [0, 2]), 1e-6),
        (with_any_l1_ratio(lm.PoissonRegressor(alpha=0.2, **NEWTON)), np.round(abs(y)), 1e-7),
        (lm.TweedieRegressor(power=1.3, alpha=0.2, **NEWTON), abs(y), 1e-7),
        (lm.QuantileRegressor(quantile=0.37, alpha=0.01), y, 1e-5),
        (KernelRidge(0.5, kernel="poly", degree=2, coef0=2), y, 1e-7),
        (svm.SVC(C=2, tol=1e-10), y > 0, 1e-4),
        (svm.SVR(C=2, kernel="linear", epsilon=0.3, tol=1e-10), y, 1e-3),
        (svm.LinearSVC(C=0.3, fit_intercept=False, **TIGHT), y > 0, 1e-6),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_converted_model_has_the_same_solution(estimator, labels, atol):
    weights = COUNTS + 1.0
    estimator.fit(X, labels, sample_weight=weights)
    with jax.enable_x64(True):
        z = np.asarray(aj.fit(from_sklearn(estimator, X, labels, weights), X, labels, weights=weights).predict(X))
    expected = getattr(estimator, "decision_function", estimator.predict)(X)
    if z.ndim == 2:
        z, expected = z - z[:, :1], expected - expected[:, :1]
    assert_allclose(
        np.exp(z) if isinstance(estimator, lm.PoissonRegressor | lm.TweedieRegressor) else z, expected, atol=atol
    )


@thorough
def test_the_best_mix_is_chosen():
    ours = ElasticNetALO(l1_ratio=[0, 0.5, 1]).fit(X, y)
    assert ours.risk_ == min(ElasticNetALO(l1_ratio=ratio).fit(X, y).risk_ for ratio in (0, 0.5, 1))
    ours = ElasticNetALO(l1_ratio=0.3).fit(X, y)
    assert_same_fit(ours, lm.ElasticNet(ours.alpha_, l1_ratio=ours.l1_ratio_, **TIGHT).fit(X, y))


@thorough
def test_a_search_over_three_classes_takes_counts_as_repeats():
    counted = ALOClassifier(frequency=True).fit(X, THREE, COUNTS)
    repeated = ALOClassifier(frequency=True).fit(X.repeat(COUNTS, axis=0), THREE.repeat(COUNTS))
    assert_allclose(counted.decision_function(X), repeated.decision_function(X), atol=1e-8)


@thorough
def test_ridge_takes_several_targets():
    targets = np.c_[y, draw(seed=4)[1]]
    ours, theirs = RidgeALO([1, 10, 100]).fit(X, targets), lm.RidgeCV([1, 10, 100]).fit(X, targets)
    assert ours.alpha_ == theirs.alpha_ and ours.risk_ == pytest.approx(-theirs.best_score_)
    assert_same_fit(ours, theirs)


@thorough
def test_data_that_stays_sparse_gives_the_dense_answer(monkeypatch):
    monkeypatch.setattr("alojax._inputs.sizes._SMALL", 0)
    rows = sparse.random_array((333, 40), density=0.1, rng=np.random.default_rng(0), format="csc")
    labels = rows[:, :5].sum(axis=1) + np.random.default_rng(1).normal(size=333) / 3
    ours = LassoALO().fit(rows, labels)
    theirs = lm.Lasso(ours.alpha_, **TIGHT).fit(rows.toarray(), labels)
    assert_same_fit(ours, theirs, 1e-6)
    assert_allclose(ours.predict(rows), theirs.predict(rows), atol=1e-6)


@thorough
def test_groups_leave_together():
    groups = np.arange(60) // 5
    ours = RidgeALO(scoring="neg_mean_absolute_error").fit(X, y, groups=groups)
    held_out = cross_val_predict(lm.Ridge(ours.alpha_), X, y, groups=groups, cv=LeaveOneGroupOut())
    assert ours.risk_ == pytest.approx(np.mean(abs(y - held_out)))


def poisson(y, z):
    return jnp.exp(z) - y * z


@thorough
@pytest.mark.parametrize("loss, link", [(losses.Poisson(), None), (poisson, jnp.exp)])
def test_any_loss_predicts_in_the_units_of_y(loss, link):
    counts = draw(kind="count", seed=3)[1]
    ours = ALORegressor(loss, penalties.Ridge(6.0), over=False, inverse_link=link).fit(X, counts)
    assert_allclose(ours.predict(X), lm.PoissonRegressor(alpha=0.1, **NEWTON).fit(X, counts).predict(X), rtol=1e-7)


@thorough
def test_a_kernel_fit_survives_pickling_in_float64():
    ours = pickle.loads(pickle.dumps(ALORegressor(kernel=kernels.Rbf(4.0), fit_intercept=False).fit(X, y)))
    theirs = KernelRidge(float(ours.model_.penalty.strength), kernel="rbf", gamma=1 / 32).fit(X, y)
    assert_allclose(ours.predict(X + 1), theirs.predict(X + 1), atol=1e-9)


@thorough
def test_a_failed_fit_gives_no_classifier():
    with pytest.warns(aj.ConvergenceWarning, match="separable"), pytest.raises(ValueError, match="NOT_CONVERGED"):
        ALOClassifier(penalty=False).fit(X, X[:, 0] > 1)


@thorough
def test_monotonizing_a_pipeline_removes_its_peak():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1100, 100))).add_prefix("x").assign(site=["north", "south"] * 550)
    labels = rows.iloc[:, :100].sum(axis=1) / 4 + rng.normal(size=1100)
    base = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough"), lm.LinearRegression()
    )
    ours = MonotonizedRegressor(base, sizes=[20, 40, 60, 80]).fit(rows[:102], labels[:102])
    assert pickle.loads(pickle.dumps(ours)).score(rows[102:], labels[102:]) > 0
    assert base.fit(rows[:102], labels[:102]).score(rows[102:], labels[102:]) < -1


TARGETS = np.c_[y, X[:, 5] + 0.1 * y, X[:, 0] + 3 * draw(seed=4)[1]]


@pytest.mark.parametrize("settings", [{}, {"fit_intercept": False}, {"scoring": "neg_mean_absolute_error"}])
@pytest.mark.filterwarnings("ignore:.*limit of the given strengths")
def test_a_strength_per_target_from_a_grid(settings):
    alphas = np.geomspace(1e-2, 1e3, 11)
    ours, theirs = (kind(alphas, alpha_per_target=True, **settings).fit(X, TARGETS) for kind in (RidgeALO, lm.RidgeCV))
    assert len(set(ours.alpha_)) > 1
    for name in ("alpha_", "coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    assert_allclose([ours.risk_, ours.risks_.min(axis=0)], [-theirs.best_score_] * 2, rtol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"cv": 3, "alphas": [0.1, 3, 100]}, {"rule": "1se", "alphas": [0.1, 3, 100]}])
@pytest.mark.filterwarnings("ignore:.*limit")
def test_a_strength_per_target_is_each_ones_own(settings):
    ours = RidgeALO(alpha_per_target=True, **settings).fit(X, TARGETS, sample_weight=COUNTS)
    alone = [RidgeALO(**settings).fit(X, target, sample_weight=COUNTS) for target in TARGETS.T]
    assert_allclose(ours.risk_, [each.risk_ for each in alone], rtol=1e-3)
    assert_allclose(ours.predict(X), np.transpose([each.predict(X) for each in alone]), atol=0.05)


@pytest.mark.parametrize("level", [0.0, 0.1])
@pytest.mark.parametrize(
    "settings",
    [
        {"scoring": "r2", "alpha_per_target": True},
        {"scoring": "r2", "alpha_per_target": True, "fit_intercept": False, "cv": 3},
        {"scoring": "r2", "alpha_per_target": True, "rule": "1se"},
        {"scoring": get_scorer("r2"), "alpha_per_target": True},
        {"scoring": get_scorer("r2")},
        {"scoring": "r2"},
    ],
)
@pytest.mark.filterwarnings("ignore:.*limit")
def test_a_constant_target_changes_no_strength(settings, level):
    targets, alphas = np.insert(TARGETS, 1, level, axis=1), np.geomspace(1e-2, 1e3, 21)
    ours, without = (RidgeALO(alphas, **settings).fit(X, each) for each in (targets, TARGETS))
    assert_array_equal(np.delete(np.broadcast_to(ours.alpha_, 4), 1), without.alpha_)
    theirs = lm.Ridge(ours.alpha_, fit_intercept=ours.fit_intercept).fit(X, targets)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-9)
    if settings["scoring"] == "r2" and ours.alpha_per_target:
        assert_allclose(ours.risk_, np.insert(without.risk_, 1, np.nan))
        assert np.isnan(ours.risks_[:, 1]).all() and not ours.reliable_[1]


def test_a_warning_counts_the_constant_targets_too():
    with pytest.warns(aj.ReliabilityWarning, match="weakest limit: problem 2"):
        RidgeALO(alpha_per_target=True, scoring="r2").fit(X, np.c_[np.ones(60), y, X[:, 0]])


@pytest.mark.parametrize(
    "labels",
    [YES_NO, THREE, 1 * (TARGETS > 1), 1 * (TARGETS[:, :2] > 1)],
    ids=["two", "three", "multilabel", "two labels"],
)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("weights", [None, COUNTS * (1 + 3 * (y > 1))], ids=["equal", "weighted"])
def test_the_ridge_classifier_matches_scikit_learn(labels, class_weight, weights):
    kinds, alphas = (RidgeClassifierALO, lm.RidgeClassifierCV), np.geomspace(1e-2, 1e3, 11)
    ours, theirs = (kind(alphas, class_weight=class_weight).fit(X, labels, weights) for kind in kinds)
    assert ours.alpha_ == theirs.alpha_ and not hasattr(ours, "predict_proba")
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-9)
    assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize("scoring", ["accuracy", "f1_macro", "average_precision", "roc_auc"])
def test_the_ridge_classifier_scores_several_labels_per_row(scoring):
    labels, scorer = 1 * (TARGETS > 1), get_scorer(scoring)
    ours = RidgeClassifierALO([1, 30], scoring=scoring).fit(X, sparse.csr_array(labels))
    z = cross_val_predict(lm.Ridge(ours.alpha_), X, 2 * labels - 1, cv=LeaveOneOut())
    theirs = lm.RidgeClassifier(ours.alpha_).fit(X, labels)
    assert ours.score(X, labels) == pytest.approx(scorer(theirs, X, labels))
    theirs.decision_function = lambda X: z
    theirs.decision_function.__name__ = "decision_function"
    expected = 1 - accuracy_score(labels, z > 0) if scoring == "accuracy" else scorer(theirs, X, labels)
    assert ours.risk_ == pytest.approx(expected)
    assert RidgeClassifierALO([1], cv=3).fit(X, labels, groups=np.arange(60) // 5).predict(X).shape == labels.shape


GRADES = np.digitize(y, [-1, 1.5])


def ordinal_chances(rows, grades, new, strength, factors=(1, 1, 1)):
    """Proportional odds under ridge, by a general optimizer."""

    def chances(theta, rows):
        below = expit(np.cumsum([theta[0], np.exp(theta[1])]) - (rows @ theta[2:])[:, None])
        return np.diff(below, prepend=0, append=1, axis=1)

    def objective(theta):
        own = chances(theta, rows)[np.arange(len(rows)), grades]
        return -np.take(factors, grades) @ np.log(np.maximum(own, 1e-300)) + strength * theta[2:] @ theta[2:] / 2

    return chances(minimize(objective, np.zeros(2 + rows.shape[1])).x, new)


@pytest.mark.parametrize(
    "dress",
    [
        lambda names, order: np.array([order.index(name) * 10 for name in names]),
        lambda names, order: pd.Series(pd.Categorical(names, order, ordered=True)),
        lambda names, order: pl.Series(names, dtype=pl.Enum(order)),
    ],
    ids=["numbers", "pandas", "polars"],
)
@pytest.mark.parametrize("factors", [(1, 1, 1), (3, 1, 0.5)])
def test_ordered_classes(dress, factors):
    order = ["low", "middle", "high"]
    labels, members = (dress(np.array(order)[grades], order) for grades in (GRADES, [0, 1, 2]))
    weights = dict(zip(members, factors, strict=True))
    ours = ALOClassifier(losses.Ordinal(3), penalties.Ridge(4.0), over=False, class_weight=weights).fit(X, labels)
    expected = ordinal_chances(X, GRADES, X, 4.0, factors)
    assert_allclose(ours.predict_proba(X), expected[:, np.argsort(np.asarray(members))], atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), np.asarray(members)[expected.argmax(axis=1)])
    assert ours.set_params(scoring="neg_log_loss").score(X, labels) == pytest.approx(-log_loss(GRADES, expected), 1e-5)


def test_a_bag_that_a_scorer_chose_can_be_pickled():
    ours = MonotonizedRegressor(svm.SVR(), bags=2, sizes=[20, 40], scoring="explained_variance").fit(X, y)
    assert ours.size_ > 0
    assert pickle.loads(pickle.dumps(ours)).score(X, y) == pytest.approx(get_scorer("explained_variance")(ours, X, y))


def test_ordered_classes_are_held_out_as_refits_are():
    factors, folds = (3, 1, 0.5), list(KFold(3).split(X))
    ours = ALOClassifier(losses.Ordinal(3), class_weight=dict(enumerate(factors)), cv=folds).fit(X, GRADES)
    strength = float(ours.model_.penalty.strength)
    chances = [ordinal_chances(X[train], GRADES[train], X[test], strength, factors) for train, test in folds]
    assert ours.risk_ == pytest.approx(log_loss(GRADES, np.concatenate(chances)), rel=1e-5)


@pytest.mark.parametrize("rule", ["min", "1se"])
def test_a_scorer_sees_the_held_out_thresholds(rule):
    folds, scorer = (
        list(KFold(3).split(X)),
        make_scorer(log_loss, response_method="predict_proba", greater_is_better=False),
    )
    ours = ALOClassifier(losses.Ordinal(3), scoring=scorer, cv=folds, rule=rule).fit(X, GRADES)
    strength = float(ours.model_.penalty.strength)
    chances = [ordinal_chances(X[train], GRADES[train], X[test], strength) for train, test in folds]
    assert ours.risk_ == pytest.approx(log_loss(GRADES, np.concatenate(chances)), rel=1e-5)
    assert ours.score(X, GRADES) == pytest.approx(scorer(ours, X, GRADES))


def test_a_bag_of_models_predicts_in_the_units_of_y():
    counts, model = draw(kind="count", seed=3)[1], aj.Model(losses.Poisson(), penalties.Ridge(5.0))
    ours = MonotonizedRegressor(model, bags=2, sizes=[20, 40]).fit(X, counts)
    with jax.enable_x64(True):
        bag = aj.monotonize(model, X, counts, bags=2, sizes=[20, 40], key=np.random.RandomState(0).randint(2**31 - 1))
        assert ours.size_ == bag.size > 0
        assert_allclose(ours.predict(X), np.exp(bag.predict(X)))
    for scoring in ("neg_mean_squared_error", "neg_mean_poisson_deviance"):
        ours = pickle.loads(pickle.dumps(ours.set_params(scoring=scoring).fit(X, counts)))
        assert ours.score(X, counts) == pytest.approx(get_scorer(scoring)(ours, X, counts))


@pytest.mark.parametrize("labels", [YES_NO, THREE])
def test_the_ridge_classifier_is_scored_on_held_out_labels(labels):
    ours = RidgeClassifierALO(scoring="accuracy").fit(X, labels)
    held_out = cross_val_predict(lm.RidgeClassifier(ours.alpha_), X, labels, cv=LeaveOneOut())
    assert ours.risk_ == pytest.approx(np.mean(held_out != labels))
    assert 0.7 < RidgeClassifierALO(scoring="roc_auc").fit(X, labels).score(X, labels) < 1
    with pytest.raises(ValueError, match="no probabilities"):
        RidgeClassifierALO(scoring="neg_log_loss").fit(X, labels)


@thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@parametrize_with_checks(
    [
        RidgeALO(),
        RidgeALO(alpha_per_target=True),
        RidgeClassifierALO(),
        LassoALO(),
        ElasticNetALO(),
        LogisticRegressionALO(Cs=[0.1, 10]),  # a whole search for each check of many classes would take minutes
        ALORegressor(),
        ALORegressor(losses.Poisson()),
        RidgeALO(cv=3),
        RidgeClassifierALO(cv=3),
        ALOClassifier(losses.Logistic()),
        MonotonizedRegressor(bags=2),
        MonotonizedRegressor(aj.Model(losses.Poisson(), penalties.Ridge()), bags=2),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)

"""The estimators follow scikit-learn's conventions, and pass its checks."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from estimator_cases import COUNTS, NEWTON, THREE, TIGHT, YES_NO, X, assert_same_fit, logistic, y
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import (
    RepeatedKFold,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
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


def test_a_choice_is_a_member_of_the_given_grid():
    grid = np.arange(1, 3001) / 1000
    # Some of those that a change of scale rounds.
    alphas, Cs = grid[grid * 60 / 60 != grid][:60:10], grid[1 / (1 / grid) != grid][::50]
    for rule in ("min", "1se"):
        lasso = LassoALO(alphas=alphas, rule=rule).fit(X, y)
        classifier = LogisticRegressionALO(Cs=Cs, rule=rule).fit(X, YES_NO)
        assert lasso.alpha_ in alphas and classifier.C_ in Cs
        assert_array_equal(lasso.alphas_, alphas[::-1])
        assert_array_equal(classifier.Cs_, Cs)
        assert_same_fit(lasso, lm.Lasso(lasso.alpha_, **TIGHT).fit(X, y))
        assert_same_fit(classifier, logistic(classifier.C_, **NEWTON).fit(X, YES_NO))
    assert_array_equal(LogisticRegressionALO(Cs=[np.inf, 49, 0.1]).fit(X, YES_NO).Cs_, [0.1, 49, np.inf])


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
def test_data_that_stays_sparse_gives_the_dense_answer(monkeypatch):
    monkeypatch.setattr("alojax._inputs.sizes._SMALL", 0)
    rows = sparse.random_array((333, 40), density=0.1, rng=np.random.default_rng(0), format="csc")
    labels = rows[:, :5].sum(axis=1) + np.random.default_rng(1).normal(size=333) / 3
    ours = LassoALO().fit(rows, labels)
    theirs = lm.Lasso(ours.alpha_, **TIGHT).fit(rows.toarray(), labels)
    assert_same_fit(ours, theirs, 1e-6)
    assert_allclose(ours.predict(rows), theirs.predict(rows), atol=1e-6)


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

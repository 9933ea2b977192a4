"""What the estimators hold out, and how they weigh and score it, against scikit-learn's own cross-validation."""

import jax
import numpy as np
import pytest
import sklearn
from estimator_cases import COUNTS, NEWTON, TARGETS, THREE, TIGHT, YES_NO, X, assert_same_fit, logistic, y
from numpy.testing import assert_allclose
from sklearn import linear_model as lm
from sklearn import metrics as sm
from sklearn import model_selection as ms
from sklearn import svm
from sklearn.metrics import get_scorer, hinge_loss, log_loss, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import alojax as aj
from alojax import losses, penalties
from alojax.sklearn import (
    ALOClassifier,
    ALORegressor,
    LassoALO,
    LogisticRegressionALO,
    MonotonizedRegressor,
    RidgeALO,
    RidgeClassifierALO,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough

ALPHAS, GROUPS, FOLDS = np.logspace(-1, 3, 9), np.arange(60) // 5, ms.KFold(4)


def test_a_row_leaves_with_all_its_weight():
    weights = 1 + 4 * COUNTS
    ours, theirs = RidgeALO(ALPHAS).fit(X, y, weights), lm.RidgeCV(ALPHAS).fit(X, y, weights)
    held_out = ms.cross_val_predict(lm.Ridge(ours.alpha_), X, y, cv=ms.LeaveOneOut(), params={"sample_weight": weights})
    assert ours.alpha_ == theirs.alpha_
    assert ours.risk_ == pytest.approx(np.average((y - held_out) ** 2, weights=weights))


def test_frequencies_count_repeated_rows():
    ours, rows, labels = RidgeALO(frequency=True).fit(X, y, COUNTS), X.repeat(COUNTS, axis=0), y.repeat(COUNTS)
    held_out = ms.cross_val_predict(lm.Ridge(ours.alpha_), rows, labels, cv=ms.LeaveOneOut())
    assert ours.risk_ == pytest.approx(np.mean((labels - held_out) ** 2), rel=1e-10)
    with pytest.warns(aj.ReliabilityWarning, match="not whole"):
        RidgeALO(10, frequency=True).fit(X, y, np.linspace(5, 15.5, len(y)))


@pytest.mark.parametrize(
    "cv",
    [
        4,
        pytest.param(ms.RepeatedKFold(n_splits=4, n_repeats=2, random_state=0), marks=thorough),
        pytest.param(ms.ShuffleSplit(3, test_size=15, random_state=0), marks=thorough),
        pytest.param(ms.TimeSeriesSplit(3), marks=thorough),
        pytest.param(list(FOLDS.split(X)), marks=thorough),
    ],
    ids=["count", "repeated", "shuffled", "in time order", "listed"],
)
def test_folds_choose_as_lassocv_does(cv):
    alphas = np.logspace(0, -2, 8)
    ours, theirs = LassoALO(alphas=alphas, cv=cv).fit(X, y), lm.LassoCV(alphas=alphas, cv=cv, **TIGHT).fit(X, y)
    assert_allclose(ours.risks_, theirs.mse_path_.mean(axis=1), rtol=1e-6)
    assert_same_fit(ours, theirs)


@thorough
def test_a_count_of_folds_is_stratified_and_keeps_groups_whole():
    ours = LogisticRegressionALO(Cs=[0.3], cv=4).fit(X, YES_NO)
    chances = ms.cross_val_predict(logistic(0.3, **NEWTON), X, YES_NO, cv=4, method="predict_proba")
    assert ours.risk_ == pytest.approx(log_loss(YES_NO, chances))
    ours = RidgeALO(cv=4).fit(X, y, groups=GROUPS)
    held_out = ms.cross_val_predict(lm.Ridge(ours.alpha_), X, y, groups=GROUPS, cv=ms.GroupKFold(4))
    assert ours.risk_ == pytest.approx(np.mean((y - held_out) ** 2))


@thorough
def test_groups_reach_an_estimator_in_a_pipeline():
    expected = RidgeALO(ALPHAS).fit(X, y, groups=GROUPS).risk_
    assert (
        make_pipeline(FunctionTransformer(), RidgeALO(ALPHAS)).fit(X, y, ridgealo__groups=GROUPS)[-1].risk_ == expected
    )
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), RidgeALO(ALPHAS).set_fit_request(groups=True))
        assert pipeline.fit(X, y, groups=GROUPS)[-1].risk_ == expected


@pytest.mark.parametrize(
    "labels, weights",
    [(YES_NO, {"no": 1, "yes": 5}), pytest.param(THREE, {"low": 3, "middle": 1, "high": 0.5}, marks=thorough)],
    ids=["two", "three"],
)
def test_class_weights_train_and_do_not_score(labels, weights):
    ours = LogisticRegressionALO(Cs=[0.02], class_weight=weights).fit(X, labels)
    theirs = logistic(0.02, class_weight=weights, **NEWTON).fit(X, labels)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    chances = [
        logistic(0.02, class_weight=weights, **NEWTON).fit(X[rest], labels[rest]).predict_proba(X[row])[0]
        for rest, row in ms.LeaveOneOut().split(X)
    ]
    assert ours.risk_ == pytest.approx(log_loss(labels, chances), rel=0.005)


@thorough
def test_class_weights_scale_a_hinge():
    labels, weights = 1 * (YES_NO == "yes"), {0: 1, 1: 3}
    ours = ALOClassifier(losses.Hinge(), penalties.Ridge(4.0), over=False, class_weight=weights, cv=FOLDS).fit(
        X, labels
    )
    theirs = svm.SVC(C=0.25, kernel="linear", class_weight=weights, tol=1e-10)
    assert_same_fit(ours, theirs.fit(X, labels), 1e-4)
    margins = ms.cross_val_predict(theirs, X, labels, cv=FOLDS, method="decision_function")
    assert ours.risk_ == pytest.approx(hinge_loss(labels, margins), rel=1e-4)


@pytest.mark.parametrize(
    "estimator, labels, scorings",
    [
        (RidgeALO([3.0]), y, ["r2", "neg_mean_squared_error", "neg_mean_absolute_error"]),
        (LogisticRegressionALO(Cs=[0.3]), YES_NO, ["accuracy", "neg_log_loss", "roc_auc"]),
        pytest.param(LogisticRegressionALO(Cs=[0.1]), THREE, ["accuracy", "neg_log_loss"], marks=thorough),
        pytest.param(ALORegressor(losses.Gamma()), abs(y), ["r2", "neg_mean_squared_error"], marks=thorough),
        pytest.param(MonotonizedRegressor(bags=1), y, ["r2", "neg_mean_absolute_error"], marks=thorough),
    ],
    ids=["regressor", "classifier", "three classes", "log link", "bag"],
)
def test_score_follows_scoring(estimator, labels, scorings):
    estimator.fit(X, labels)
    for given, meant in [(None, scorings[0]), *zip(scorings, scorings, strict=True)]:
        expected = get_scorer(meant)(estimator, X, labels, sample_weight=COUNTS)
        assert estimator.set_params(scoring=given).score(X, labels, COUNTS) == pytest.approx(expected)


@pytest.mark.parametrize(
    "scoring, labels, method, metric",
    [
        ("f1", YES_NO, "predict", lambda y, found: sm.f1_score(y, found, pos_label="yes")),
        ("f1", 1 + (YES_NO == "yes"), "predict", sm.f1_score),
        ("balanced_accuracy", THREE, "predict", sm.balanced_accuracy_score),
        ("average_precision", 1 * (YES_NO == "yes"), "decision_function", sm.average_precision_score),
        ("roc_auc_ovr", THREE, "predict_proba", lambda y, found: sm.roc_auc_score(y, found, multi_class="ovr")),
        (
            make_scorer(sm.fbeta_score, beta=2, pos_label="no"),
            YES_NO,
            "predict",
            lambda y, found: sm.fbeta_score(y, found, beta=2, pos_label="no"),
        ),
    ],
    ids=["f1 of text", "f1 of 1 and 2", "balanced", "precision", "one against the rest", "scorer"],
)
def test_a_classifier_is_tuned_by_any_scorer(scoring, labels, method, metric):
    Cs, folds = [0.01, 0.1, 1], ms.StratifiedKFold(4)
    ours = LogisticRegressionALO(Cs=Cs, scoring=scoring, cv=folds).fit(X, labels)
    held_out = [ms.cross_val_predict(logistic(C, **NEWTON), X, labels, cv=folds, method=method) for C in Cs]
    expected = [metric(labels, each) for each in held_out]
    assert_allclose(ours.risks_, expected)
    assert Cs[np.argmax(expected)] == ours.C_
    assert ours.score(X, labels) == pytest.approx(metric(labels, getattr(ours, method)(X)))


@pytest.mark.parametrize("labels", [YES_NO, THREE])
def test_a_search_by_a_scorer_reports_that_of_refits(labels):
    ours = RidgeClassifierALO(scoring="f1_macro").fit(X, labels)
    held_out = ms.cross_val_predict(lm.RidgeClassifier(ours.alpha_), X, labels, cv=ms.LeaveOneOut())
    assert ours.risk_ == pytest.approx(sm.f1_score(labels, held_out, average="macro"))


@pytest.mark.parametrize(
    "scoring, sign",
    [
        ("neg_root_mean_squared_error", -1),
        (make_scorer(sm.mean_pinball_loss, alpha=0.8, greater_is_better=False), -1),
        (get_scorer("explained_variance"), 1),
    ],
    ids=["name", "error", "score"],
)
@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.filterwarnings("ignore:.*of the given strengths:alojax.ReliabilityWarning")
def test_ridge_takes_a_scorer_as_ridgecv_does(scoring, sign, per_target):
    kinds, settings = (RidgeALO, lm.RidgeCV), {"scoring": scoring, "alpha_per_target": per_target}
    ours, theirs = (kind(ALPHAS, **settings).fit(X, TARGETS, 1 + COUNTS) for kind in kinds)
    assert_allclose(ours.alpha_, theirs.alpha_)
    assert_allclose(ours.risk_, sign * theirs.best_score_)
    assert ours.score(X, TARGETS, COUNTS) == pytest.approx(
        get_scorer(scoring)(theirs, X, TARGETS, sample_weight=COUNTS)
    )


def test_a_scorer_gets_the_mean_of_a_likelihood():
    def largest_error(estimator, X, y):
        return -abs(estimator.predict(X) - y).max()

    ours = ALORegressor(losses.Gamma(), penalties.Ridge(9.0), over=False, scoring=largest_error, cv=FOLDS).fit(
        X, abs(y)
    )
    held_out = ms.cross_val_predict(lm.GammaRegressor(alpha=9 / 45, **NEWTON), X, abs(y), cv=FOLDS)
    assert ours.risk_ == pytest.approx(-abs(held_out - abs(y)).max())


@thorough
def test_a_model_with_a_link_is_tuned_by_what_it_predicts():
    ours = ALORegressor(losses.Gamma(), scoring="neg_mean_squared_error", cv=FOLDS).fit(X, abs(y))
    theirs = lm.GammaRegressor(alpha=float(ours.model_.penalty.strength) / 45, **NEWTON)
    assert ours.risk_ == pytest.approx(np.mean((abs(y) - ms.cross_val_predict(theirs, X, abs(y), cv=FOLDS)) ** 2))


@pytest.mark.parametrize("options", [{}, {"cv": FOLDS}])
def test_the_rule_of_one_standard_error_scores_by_the_inverse_link(options):
    def loss(y, z):
        return (y - jax.nn.softplus(z)) ** 2

    options = options | {"scoring": "r2", "rule": "1se"}
    found = ALORegressor(loss, inverse_link=jax.nn.softplus, **options).fit(X, COUNTS)
    declared = ALORegressor(losses.Custom(loss, mean=jax.nn.softplus), **options).fit(X, COUNTS)
    assert_allclose(found.predict(X), declared.predict(X))

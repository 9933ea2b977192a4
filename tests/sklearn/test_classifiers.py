"""The classifiers agree with scikit-learn's, and with refits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from estimator_cases import COUNTS, NEWTON, TARGETS, THREE, YES_NO, X, assert_same_fit, logistic, y
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn import linear_model as lm
from sklearn.metrics import accuracy_score, get_scorer, log_loss, make_scorer
from sklearn.model_selection import (
    KFold,
    LeaveOneOut,
    cross_val_predict,
)

import alojax as aj
from alojax import losses, penalties
from alojax.sklearn import (
    ALOClassifier,
    LogisticRegressionALO,
    RidgeClassifierALO,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough


def test_logistic_regression_takes_text_labels():
    ours = LogisticRegressionALO().fit(X, YES_NO)
    theirs = logistic(C=ours.C_, **NEWTON).fit(X, YES_NO)
    assert_same_fit(ours, theirs)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    assert LogisticRegressionALO(alphas=[4]).fit(X, YES_NO).C_ == LogisticRegressionALO(Cs=[0.25]).fit(X, YES_NO).C_
    held_out = cross_val_predict(theirs, X, YES_NO, cv=LeaveOneOut(), method="predict_proba")
    assert ours.risk_ == pytest.approx(log_loss(YES_NO, held_out), rel=0.01)


def test_an_infinite_c_is_no_penalty():
    ours = LogisticRegressionALO(Cs=(np.inf,)).fit(X, YES_NO)
    assert np.isinf(ours.C_) and ours.alpha_ == 0
    assert_same_fit(ours, logistic(C=np.inf, **NEWTON).fit(X, YES_NO), 1e-6)


@thorough
def test_a_search_over_three_classes_takes_counts_as_repeats():
    counted = ALOClassifier(frequency=True).fit(X, THREE, COUNTS)
    repeated = ALOClassifier(frequency=True).fit(X.repeat(COUNTS, axis=0), THREE.repeat(COUNTS))
    assert_allclose(counted.decision_function(X), repeated.decision_function(X), atol=1e-8)


@thorough
def test_a_failed_fit_gives_no_classifier():
    with pytest.warns(aj.ConvergenceWarning, match="separable"), pytest.raises(ValueError, match="NOT_CONVERGED"):
        ALOClassifier(penalty=False).fit(X, X[:, 0] > 1)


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


@pytest.mark.parametrize("labels", [YES_NO, THREE])
def test_the_ridge_classifier_is_scored_on_held_out_labels(labels):
    ours = RidgeClassifierALO(scoring="accuracy").fit(X, labels)
    held_out = cross_val_predict(lm.RidgeClassifier(ours.alpha_), X, labels, cv=LeaveOneOut())
    assert ours.risk_ == pytest.approx(np.mean(held_out != labels))
    assert 0.7 < RidgeClassifierALO(scoring="roc_auc").fit(X, labels).score(X, labels) < 1
    with pytest.raises(ValueError, match="no probabilities"):
        RidgeClassifierALO(scoring="neg_log_loss").fit(X, labels)

"""Black boxes are scored as scikit-learn scores them, and never see the rows that they predict."""

import datetime
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from reference import draw, extras, ridge
from sklearn import linear_model as lm
from sklearn import metrics as theirs
from sklearn import svm
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import alojax as aj
from alojax import kernels, losses, metrics, penalties

thorough = pytest.mark.thorough
X, y = draw()
BINARY, COUNTS, THREE = draw(kind="binary")[1], draw(kind="count")[1], np.digitize(y, [-1, 1])
WEIGHTS, FOLDS = extras(60)["weights"], KFold(4)
kfold = functools.partial(aj.kfold, folds=FOLDS)


def held_out(box, labels, method="predict", X=X):
    return cross_val_predict(box, X, labels, cv=FOLDS, method=method)


def least_squares(X, y, weights):
    coef = jnp.linalg.solve((X.T * weights) @ X + jnp.eye(X.shape[1]), X.T @ (weights * y))
    return lambda rows: rows @ coef


def class_shares(X, y, weights):
    shares = weights @ jax.nn.one_hot(y.astype(int), 3) / weights.sum()
    return lambda rows: jnp.tile(shares, (len(rows), 1))


class Untagged(BaseEstimator, ClassifierMixin):
    """In this order, the mixin's tag is lost."""

    def fit(self, X, y):
        self.inner_ = lm.LogisticRegression().fit(X, y)
        self.classes_ = self.inner_.classes_
        return self

    def predict(self, X):
        return self.inner_.predict(X)

    def predict_proba(self, X):
        return self.inner_.predict_proba(X)


def test_a_regressors_mean_is_converted_for_a_loss_that_reads_z():
    box = lm.PoissonRegressor()
    risk, means = kfold(box, X, COUNTS, metric=losses.Poisson()), held_out(box, COUNTS)
    assert_allclose(risk.predictions, means)
    assert_allclose(2 * risk.value, theirs.mean_poisson_deviance(COUNTS, means))
    assert_allclose(risk.score(lambda y, z: abs(y - z)), theirs.mean_absolute_error(COUNTS, means))


@thorough
@pytest.mark.parametrize("metric", [losses.Poisson(), metrics.squared_error])
def test_a_model_does_not_differ_from_its_copy(metric):
    model, box = ridge(4.5, losses.Poisson()), lm.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12)
    assert abs(aj.compare(model, box, X, COUNTS, estimator=kfold, metric=metric).value) < 1e-7


@pytest.mark.parametrize("labels", [BINARY, THREE], ids=["two", "three"])
@pytest.mark.parametrize("box", [lm.LogisticRegression(), Untagged()], ids=["tagged", "untagged"])
def test_a_classifier_is_scored_by_its_probabilities_or_its_labels(box, labels):
    risk, chances = kfold(box, X, labels, metric=metrics.log_loss), held_out(box, labels, "predict_proba")
    assert_allclose(risk.value, theirs.log_loss(labels, chances))
    assert_allclose(risk.score(metrics.brier), theirs.brier_score_loss(labels, chances))
    wrong = np.mean(labels != held_out(box, labels))
    assert_allclose([risk.score(metrics.error_rate), kfold(box, X, labels, metric=metrics.error_rate).value], wrong)


def test_a_ranking_is_not_clipped():
    class Steep(lm.LogisticRegression):
        def decision_function(self, X):
            return 1e4 * super().decision_function(X)

    expected = theirs.roc_auc_score(BINARY, held_out(Steep(), BINARY, "decision_function"))
    by_auc, by_log_loss = (kfold(Steep(), X, BINARY, metric=metric) for metric in (metrics.auc, metrics.log_loss))
    assert_allclose([by_auc.value, by_log_loss.score(metrics.auc)], expected)
    clipped = theirs.log_loss(BINARY, held_out(Steep(), BINARY, "predict_proba"))
    assert_allclose([by_log_loss.value, by_auc.score(metrics.log_loss)], clipped)

    rare = GaussianNB(priors=[1.0, 1e-30])
    expected = theirs.roc_auc_score(BINARY, held_out(rare, BINARY, "predict_proba")[:, 1])
    assert_allclose(kfold(rare, X, BINARY, metric=metrics.auc).value, expected)


def test_a_hinge_sees_margins():
    risk = kfold(svm.SVC(), X, BINARY, metric=losses.Hinge())
    assert_allclose(risk.value, theirs.hinge_loss(BINARY, held_out(svm.SVC(), BINARY, "decision_function")))
    with pytest.raises(ValueError, match="cannot score margins"):
        risk.score(metrics.log_loss)


def test_a_classifiers_responses_are_not_taken_for_one_another():
    by_labels, by_odds = (kfold(Untagged(), X, BINARY, metric=each) for each in (metrics.error_rate, losses.Logistic()))
    for risk, metric in ((by_labels, metrics.log_loss), (by_labels, metrics.auc), (by_odds, lambda y, z: y != z)):
        with pytest.raises(ValueError, match="would misread"):
            risk.score(metric)


@pytest.mark.parametrize(
    "box, labels, metric, message",
    [
        (svm.SVC(), BINARY, metrics.log_loss, "SVC has no predict_proba"),
        (GaussianNB(), BINARY, losses.Hinge(), "GaussianNB has no decision_function"),
        (GaussianNB(), BINARY + 1, metrics.log_loss, "from 0 to 1 for the metric log_loss"),
        (GaussianNB(), THREE, metrics.auc, "cannot score 3 outputs"),
        (lm.Ridge(), y, metrics.deviance, "no loss to score it by"),
        (lm.Ridge(), y, losses.Custom(lambda y, z: y * z, mean=jnp.exp), "predicts the mean"),
        (KernelRidge(kernel="precomputed"), y, metrics.r2, "a row and a column per row"),
        (least_squares, BINARY, metrics.log_loss, "needs probabilities.*sigmoid"),
        (lambda X, y, w: least_squares(X[w > 0], y[w > 0], w[w > 0]), y, metrics.r2, "could not be traced"),
        (lambda X, y, w: lm.Ridge().fit(X, y, w).predict, y, metrics.r2, "could not be traced"),
    ],
)
def test_misuse_names_its_cause(box, labels, metric, message):
    with pytest.raises(ValueError, match=message):
        kfold(box, X, labels, metric=metric)


@pytest.mark.parametrize(
    "box",
    [
        make_pipeline(FunctionTransformer(), make_pipeline(lm.Ridge())),
        TransformedTargetRegressor(make_pipeline(lm.Ridge())),
        GridSearchCV(make_pipeline(lm.Ridge()), {}, cv=2),
    ],
    ids=["pipeline", "transformed target", "search"],
)
def test_weights_reach_the_estimator_inside(box):
    expected = cross_val_predict(lm.Ridge(), X, y, cv=FOLDS, params={"sample_weight": WEIGHTS})
    assert_allclose(kfold(box, X, y, weights=WEIGHTS, metric=metrics.squared_error).predictions, expected)


def test_weights_follow_metadata_routing_where_it_is_on():
    expected = cross_val_predict(lm.Ridge(), X, y, cv=FOLDS, params={"sample_weight": WEIGHTS})
    with sklearn.config_context(enable_metadata_routing=True):
        box = make_pipeline(lm.Ridge().set_fit_request(sample_weight=True))
        assert_allclose(kfold(box, X, y, weights=WEIGHTS, metric=metrics.squared_error).predictions, expected)


def test_a_precomputed_kernel_loses_columns_with_its_rows():
    for box, labels, metric in ((KernelRidge, y, metrics.squared_error), (svm.SVC, BINARY, losses.Hinge())):
        found = kfold(box(kernel="precomputed"), X @ X.T, labels, metric=metric)
        assert_allclose(found.value, kfold(box(kernel="linear"), X, labels, metric=metric).value, rtol=1e-6)


@thorough
def test_a_bag_on_a_precomputed_kernel_predicts_new_rows():
    new, options = draw(seed=1)[0], {"sizes": [40], "bags": 2, "metric": metrics.squared_error}
    found = aj.monotonize(KernelRidge(kernel="precomputed"), X @ X.T, y, **options).predict(new @ X.T)
    assert_allclose(found, aj.monotonize(KernelRidge(), X, y, **options).predict(new))


@thorough
@pytest.mark.parametrize("box", [lm.LogisticRegression(), class_shares])
def test_subsets_of_several_classes_are_scored_by_log_loss(box):
    test = np.arange(60) >= 45
    expected = aj.holdout(box, X, THREE, test=test, metric=metrics.log_loss).value
    given = {"sizes": [2, 45], "test": test, "metric": metrics.log_loss}
    assert_allclose(aj.learning_curve(box, X, THREE, **given).risks[-1], expected, rtol=1e-5)
    bag = aj.monotonize(box, X, THREE, bags=2, **given)
    shares = np.bincount(THREE[~test]) / 45
    assert_allclose(bag.curve.risks[0], -np.log(shares[THREE[test]]).mean())
    assert bag.predict(X).shape == (60, 3)


def test_a_jax_learner_predicts_probabilities():
    def learner(X, y, weights):
        return lambda rows: jax.nn.sigmoid(least_squares(X, 2 * y - 1, weights)(rows))

    risk = kfold(learner, X, BINARY, metric=metrics.log_loss)
    assert_allclose(risk.value, theirs.log_loss(BINARY, risk.predictions))
    assert_allclose(risk.score(metrics.error_rate), np.mean((risk.predictions > 0.5) != BINARY))


def test_a_learner_is_compiled_for_its_code_and_reads_what_it_closes_over_anew(caplog):
    settings = {"scale": 1.0}

    def predictions():
        def learner(X, y, weights):
            return least_squares(X, settings["scale"] * y, weights)

        return np.asarray(kfold(learner, X, y, metric=lambda y, z: abs(y - z)).predictions)

    before, settings["scale"] = predictions(), 3.0
    with jax.log_compiles():
        assert_allclose(predictions(), 3 * before)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_learner_may_close_over_a_key_and_its_risk_pickles():
    key = jax.random.key(0)

    def learner(X, y, weights):
        mixing = jax.random.normal(key, (X.shape[1], 3))
        return lambda rows: least_squares(X @ mixing, y, weights)(rows @ mixing)

    risk = pickle.loads(pickle.dumps(kfold(learner, X, y, metric=lambda y, z: abs(y - z))))
    expected = held_out(lm.Ridge(fit_intercept=False), y, X=X @ jax.random.normal(key, (X.shape[1], 3)))
    assert_allclose(risk.value, theirs.mean_absolute_error(y, expected))


def test_an_estimator_runs_under_the_callers_settings():
    seen = set()

    def note(X):
        seen.add(jax.config.jax_enable_x64)
        return X

    with jax.enable_x64(False):
        kfold(make_pipeline(FunctionTransformer(note), lm.LogisticRegression()), X, BINARY, metric=metrics.log_loss)
    assert seen == {False}


def ignores_weights(X, y, weights):
    return least_squares(X, y, jnp.ones_like(weights))


def centres_y_on_all_rows(X, y, weights):
    return lambda rows: least_squares(X, y - y.mean(), weights)(rows) + y.mean()


def scales_x_on_all_rows(X, y, weights):
    return lambda rows: least_squares(X / X.std(0), y, weights)(rows / X.std(0))


def nearest_neighbour(X, y, weights):
    return lambda rows: y[jnp.sum((rows[:, None] - X) ** 2, axis=-1).argmin(axis=1)]


@pytest.mark.parametrize("learner", [ignores_weights, centres_y_on_all_rows, scales_x_on_all_rows, nearest_neighbour])
@pytest.mark.parametrize("call", [aj.loo, aj.learning_curve])
def test_a_learner_that_sees_rows_of_no_weight_is_refused(call, learner):
    with pytest.raises(ValueError, match=f"{learner.__name__} change with the rows of weight 0"):
        call(learner, X, 1e6 + y, metric=metrics.squared_error)


@thorough
def test_under_a_transformation_such_a_learner_has_no_risk():
    def risks(y, learner):
        given = {"metric": metrics.squared_error}
        return kfold(learner, X, y, **given), aj.learning_curve(learner, X, y, sizes=[30], **given).risks

    risk, curve = jax.jit(risks, static_argnums=1)(y, ignores_weights)
    assert np.isnan(risk.value) and risk.status == aj.Status.NOT_FINITE and np.isnan(curve).all()
    assert_allclose(jax.jit(risks, static_argnums=1)(y, least_squares)[0].value, risks(y, least_squares)[0].value)


@thorough
@pytest.mark.parametrize("double", [True, False])
def test_a_learner_that_uses_its_weights_passes_on_heavy_tails(double):
    def kernel_ridge(X, y, weights):
        gram = jax.vmap(jax.vmap(kernels.Rbf(9.0), (None, 0)), (0, None))
        coef = jnp.linalg.solve(weights[:, None] * gram(X, X) + 1e-2 * jnp.eye(len(y)), weights * y)
        return lambda rows: gram(rows, X) @ coef

    rng = np.random.default_rng(0)
    columns, labels = np.float32(rng.standard_cauchy((60, 8))), np.float32(rng.lognormal(0, 3, 60))
    with jax.enable_x64(double):
        risk = kfold(kernel_ridge, columns, labels, metric=metrics.absolute_error)
    expected = held_out(KernelRidge(1e-2, kernel="rbf", gamma=1 / 162), np.float64(labels), X=np.float64(columns))
    assert_allclose(risk.value, np.mean(abs(labels - expected)), rtol=1e-2)


class Recording:
    """A splitter that keeps what it is shown."""

    def __init__(self):
        self.seen = []

    def split(self, X, y=None, groups=None):
        self.seen.append((X, y, groups))
        early = np.asarray(groups) < sorted(groups)[len(groups) // 2]
        return [(np.flatnonzero(early), np.flatnonzero(~early)), (np.flatnonzero(~early), np.flatnonzero(early))]


FRAME, SERIES = pd.DataFrame(X).add_prefix("x"), pd.Series(y)
DAYS = pd.Series([datetime.date(2020, 1, 1) + datetime.timedelta(row // 5) for row in range(60)])


@pytest.mark.parametrize(
    "call",
    [
        lambda folds, **given: aj.kfold(lm.Ridge(), folds=folds, metric=metrics.r2, **given),
        pytest.param(
            lambda folds, **given: aj.tune(ridge(), estimator=functools.partial(aj.kfold, folds=folds), **given),
            marks=thorough,
        ),
        pytest.param(lambda folds, **given: aj.nested(ridge(), folds=folds, **given), marks=thorough),
    ],
)
def test_a_splitter_gets_what_the_user_gave(call):
    call(splitter := Recording(), X=FRAME, y=SERIES, groups=DAYS)
    assert [tuple(map(id, seen)) for seen in splitter.seen] == [(id(FRAME), id(SERIES), id(DAYS))]


@thorough
def test_an_inner_splitter_gets_the_rows_that_remain():
    inner = functools.partial(aj.kfold, folds=(splitter := Recording()))
    aj.nested(aj.Model(losses.Squared(), penalties.Ridge()), FRAME, SERIES, folds=2, groups=DAYS, estimator=inner)
    columns, labels, days = splitter.seen[-1]
    assert len(columns) == 30 and columns.equals(FRAME.loc[labels.index]) and days.equals(DAYS[labels.index])


def test_groups_that_are_objects_are_told_apart_by_equality():
    mixed = np.array([[1, 1.0, "1", "1"][row % 4] for row in range(60)], object)
    found, expected = (
        aj.loo(lm.Ridge(), X, y, groups=each, metric=metrics.r2) for each in (mixed, np.arange(60) % 4 // 2)
    )
    assert found.value == expected.value


def test_a_certain_member_is_clipped_before_its_bag_is_averaged():
    labels = X[:, 0] > 0
    apart = X + 20 * labels[:, None]
    bag = aj.monotonize(KNeighborsClassifier(1), apart, labels, metric=metrics.log_loss, sizes=[30], bags=3, test=0.3)
    assert_allclose(abs(bag.predict(apart)).max(), -np.log(np.finfo(float).eps))


@pytest.mark.parametrize(
    ("metric", "reference"), [(metrics.squared_error, theirs.mean_squared_error), (metrics.r2, theirs.r2_score)]
)
def test_a_regression_metric_sees_the_probability_of_a_one_if_there_is_one(metric, reference):
    box = lm.LogisticRegression()
    expected = reference(BINARY, held_out(box, BINARY, "predict_proba")[:, 1])
    assert_allclose(kfold(box, X, BINARY, metric=metric).value, expected)
    for other, labels in [(box, THREE), (box, BINARY + 1), (svm.SVC(), BINARY)]:
        assert_allclose(kfold(other, X, labels, metric=metric).value, reference(labels, held_out(other, labels)))


def test_a_classifier_need_not_inherit_from_base_estimator():
    class Plain:
        def get_params(self, deep=True):
            return {}

        def set_params(self):
            return self

        def fit(self, X, y):
            self.inner = GaussianNB().fit(X, y)
            return self

        def predict(self, X):
            return self.inner.predict(X)

        def predict_proba(self, X):
            return self.inner.predict_proba(X)

    found, expected = (kfold(box, X, BINARY, metric=metrics.log_loss).value for box in (Plain(), GaussianNB()))
    assert_allclose(found, expected)

"""The regressors agree with scikit-learn's."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import standard_errors
from estimator_cases import COUNTS, NEWTON, TARGETS, TIGHT, YES_NO, X, assert_same_fit, y
from numpy.testing import assert_allclose, assert_array_equal
from reference import draw
from scipy import sparse
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.feature_selection import SelectFromModel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    LeaveOneGroupOut,
    cross_val_predict,
)

import alojax as aj
from alojax import kernels, losses, penalties
from alojax.sklearn import (
    ALOClassifier,
    ALORegressor,
    ElasticNetALO,
    LassoALO,
    LogisticRegressionALO,
    RidgeALO,
    from_sklearn,
)

pytestmark = pytest.mark.filterwarnings("ignore:The best strength.*limit")
thorough = pytest.mark.thorough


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


@thorough
def test_the_best_mix_is_chosen():
    ours = ElasticNetALO(l1_ratio=[0, 0.5, 1]).fit(X, y)
    assert ours.risk_ == min(ElasticNetALO(l1_ratio=ratio).fit(X, y).risk_ for ratio in (0, 0.5, 1))
    ours = ElasticNetALO(l1_ratio=0.3).fit(X, y)
    assert_same_fit(ours, lm.ElasticNet(ours.alpha_, l1_ratio=ours.l1_ratio_, **TIGHT).fit(X, y))


@thorough
def test_ridge_takes_several_targets():
    targets = np.c_[y, draw(seed=4)[1]]
    ours, theirs = RidgeALO([1, 10, 100]).fit(X, targets), lm.RidgeCV([1, 10, 100]).fit(X, targets)
    assert ours.alpha_ == theirs.alpha_ and ours.risk_ == pytest.approx(-theirs.best_score_)
    assert_same_fit(ours, theirs)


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

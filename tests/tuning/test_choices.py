"""On awkward data, flags, tolerances and choices hold against refits by scikit-learn, or by exact `loo`."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from pytest import approx
from reference import draw, lasso, ridge
from scipy import special
from sklearn import datasets, linear_model, model_selection, pipeline, preprocessing, svm

import alojax as aj
from alojax import losses, penalties
from alojax.sklearn import LassoALO

LOGISTIC = losses.Logistic()
unflagged = pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")


def lasso_by_sklearn(strength, X, y):
    peer = linear_model.Lasso(strength / (len(y) - 1), tol=1e-12, max_iter=10**6, precompute=True)
    return np.mean((y - model_selection.cross_val_predict(peer, X, y, cv=len(y))) ** 2)


def lognormal(seed, shape=(60, 30)):
    rng = np.random.default_rng(seed)
    X = np.exp(1.5 * rng.normal(size=shape))
    return X, X[:, :4].sum(axis=1) + rng.normal(size=shape[0])


def cancer():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return (X - X.mean(axis=0)) / X.std(axis=0), y


def few_positives(rng, rows):
    X = rng.normal(size=(rows, 8))
    return LOGISTIC, X, np.argsort(np.argsort(-X[:, 0] - rng.normal(size=rows))) < 5


def rare_levels(rng, rows):
    X = np.c_[rng.normal(size=(rows, 3)), rng.random((rows, 8)) < 2 / rows]
    return losses.Poisson(), X, rng.poisson(np.exp(X[:, 0]))


def cauchy_columns(rng, rows):
    X = rng.standard_cauchy((rows, 8))
    return LOGISTIC, X, X[:, 0] + rng.logistic(size=rows) > 0


def narrow_huber(rng, rows):
    X = rng.normal(size=(rows, 8))
    return losses.Huber(), X, 30 * (X[:, 0] + rng.normal(size=rows))


@unflagged
@pytest.mark.parametrize("penalty", [penalties.Ridge, penalties.ElasticNet])
@pytest.mark.parametrize("rows", [60, 200])
@pytest.mark.parametrize("family", [few_positives, rare_levels, cauchy_columns, narrow_huber])
def test_the_flag_and_the_tolerance_hold(family, rows, penalty):
    loss, X, y = family(np.random.default_rng(rows), rows)
    for strength in (0.003, 0.1, 3.0):
        given = {"model": aj.Model(loss, penalty(strength)), "X": X, "y": y, "uncertainty": False}
        exact, plain = float(aj.loo(**given).value), aj.alo(**given)
        error = abs(plain.value / exact - 1)
        assert error < 0.1 if plain.reliable else not error < 0.02
        assert aj.loo(**given, tol=0.01).value == approx(exact, rel=0.01)


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_an_outlier_in_an_inactive_column_is_found_among_many_rows(container, monkeypatch):
    monkeypatch.setattr("alojax._inputs.checks.is_better_dense", lambda matrix: False)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 6))
    y = X[:, 0] + 0.5 * X[:, 5] + rng.normal(size=400)
    # This row is well fitted, and yet its small residual holds the last column's gradient under the bound.
    X[7, 5] = 2000
    y[7] = linear_model.Lasso(30 / 400).fit(X[:, :5], y).predict(X[7:8, :5])[0] - 0.1
    exact = lasso_by_sklearn(30.0, X, y)
    with pytest.warns(aj.ReliabilityWarning):
        assert aj.alo(lasso(30.0), container(X), y).value < exact / 10
    assert aj.loo(lasso(30.0), container(X), y, tol=0.01).value == approx(exact, rel=0.01)


def test_nearly_separable_classes_are_repaired_to_the_end():
    X, y = cancer()
    model = ridge(1e-5, LOGISTIC)
    assert aj.loo(model, X, y, tol=0.01).value == approx(float(aj.loo(model, X, y).value), rel=0.01)


def test_a_flagged_strength_neither_wins_nor_loses_unchecked():
    (X, y), strengths = lognormal(13), np.array([1e3, 31.6, 1e-3])
    exact = [lasso_by_sklearn(strength, X, y) for strength in strengths]
    models = aj.product(lasso(), strength=strengths)
    for found in (aj.path(lasso(), X, y, strengths=strengths), aj.grid(models, X, y)):
        assert found.best.penalty.strength == 31.6 and found.risks[1] == approx(exact[1], rel=0.01)
    estimator = LassoALO(alphas=strengths / 60).fit(X, y)
    assert estimator.alpha_ == approx(31.6 / 60) and estimator.risk_ == approx(exact[1], rel=0.01)
    assert aj.tune(lasso(), X, y).risk.value < 1.01 * exact[1]


@unflagged
def test_no_tolerance_gives_plain_alo():
    (X, y), strengths = lognormal(13), np.array([1e3, 31.6, 1e-3])
    plain = [float(aj.alo(lasso(strength), X, y).value) for strength in strengths]
    assert np.asarray(aj.path(lasso(), X, y, strengths=strengths, tol=None).risks) == approx(plain)
    assert np.asarray(aj.grid(aj.product(lasso(), strength=strengths), X, y, tol=None).risks) == approx(plain)
    assert LassoALO(alphas=strengths / 60, tol=None).fit(X, y).risk_ == approx(min(plain))
    tuned = aj.tune(lasso(), X, y, tol=None)
    assert not tuned.risk.refitted.any() and tuned.risk.value == approx(float(aj.alo(tuned.model, X, y).value))


@pytest.mark.parametrize("tol", [-0.1, 1, "small", True + 1])
def test_a_bad_tolerance_is_refused(tol):
    with pytest.raises(ValueError, match=r"tol is .* or None"):
        aj.tune(ridge(), *draw(), tol=tol)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 2], ids=["rows", "groups"])
def test_a_path_of_many_rows_has_its_best_within_the_tolerance_and_the_rest_reliable(groups):
    (X, y), strengths = (array[:300] for array in cancer()), np.geomspace(10, 0.03, 6)
    model = lasso(1.0, LOGISTIC)
    exact = np.asarray(aj.path(model, X, y, strengths=strengths, groups=groups, estimator=aj.loo).risks)
    path = aj.path(model, X, y, strengths=strengths, groups=groups)
    best = np.argmin(path.risks)
    assert exact[best] < 1.02 * exact.min() and path.risks[best] == approx(exact[best], rel=0.01)
    assert path.reliable.all() and np.asarray(path.risks) == approx(exact, rel=0.08)


@pytest.mark.parametrize("seed", range(4))
def test_tune_is_near_the_best_of_a_fine_grid_under_heavy_tails(seed):
    X, y = lognormal(seed)
    exact = aj.path(lasso(), X, y, strengths=np.geomspace(3e3, 1e-2, 56), estimator=aj.loo, uncertainty=False)
    tuned = aj.tune(lasso(), X, y)
    assert tuned.risk.value == approx(lasso_by_sklearn(float(tuned.model.penalty.strength), X, y), rel=0.01)
    assert tuned.risk.value < 1.05 * exact.risks.min()


@pytest.mark.parametrize("loss", [losses.Squared(), LOGISTIC])
def test_columns_that_help_only_together_are_found(loss):
    rng = np.random.default_rng(0)
    X, hidden = rng.normal(size=(800, 100)), rng.normal(size=800)
    X[:, 1] = X[:, 0] + 0.03 * hidden
    y = 2 * hidden + X[:, 2] + 0.3 * rng.normal(size=800)
    fit = aj.tune(lasso(1.0, loss), X, y > rng.logistic(size=800) if loss is LOGISTIC else y).fit
    assert fit.coef[1] > 20 and fit.coef[0] < -20


def test_a_constant_in_a_likelihood_does_not_loosen_the_check():
    _, X, y = cauchy_columns(np.random.default_rng(200), 200)
    shifted = ridge(0.003, lambda y, z: jnp.logaddexp(0, z) - y * z + 1000)
    exact = float(aj.loo(ridge(0.003, LOGISTIC), X, y).value)
    assert aj.loo(shifted, X, y, tol=0.01).value - 1000 == approx(exact, rel=0.01)


def test_an_automatic_path_starts_where_a_bounded_fit_does():
    X, y = draw()
    y = y + 3 * X[:, 0] - 3 * X[:, 7]
    path = aj.path(aj.Model(losses.Squared(), penalties.Lasso() + penalties.Box(lower=0)), X, y, strengths=30)
    assert path.strengths[0] == approx((X.T @ (y - y.mean())).max(), rel=0.02)
    assert not path.coefs[0].any() and path.coefs[1].any()


def test_an_automatic_path_ends_soon_after_the_classes_are_separated():
    X, y = draw((60, 300), "binary")
    path = aj.path(lasso(1.0, LOGISTIC), X, y, strengths=12)
    assert 10 < path.strengths[0] / path.strengths[-1] < 1000


def test_a_score_near_one_is_tuned_as_closely_as_the_error_that_it_stands_for():
    rng = np.random.default_rng(3)
    X = rng.standard_t(1.5, size=(210, 120))
    y = 3 * X[:, :5].sum(axis=1) + rng.normal(size=210)
    by_error, by_score = aj.tune(lasso(), X, y), aj.tune(lasso(), X, y, metric=aj.metrics.r2)
    assert (1 - by_score.risk.value) * y.var() == approx(float(by_error.risk.value), rel=0.05)


def test_a_ranking_does_not_lead_a_search_far_past_separation():
    tuned = aj.tune(ridge(1.0, LOGISTIC), *datasets.load_breast_cancer(return_X_y=True), metric=aj.metrics.auc)
    assert tuned.risk.value > 0.992 and tuned.risk.score(aj.metrics.log_loss) < 0.3


@pytest.mark.parametrize("loss", [losses.Multinomial(3), losses.Squared()], ids=str)
def test_refits_of_a_lasso_on_several_outputs_are_cold_fits(loss):
    X, y = (array[::3] for array in datasets.load_wine(return_X_y=True))
    X, y = X / X.std(axis=0), y if loss.outputs else np.eye(3)[y]
    model = aj.Model(loss, penalties.Lasso(0.7))
    found = aj.loo(model, X, y).predictions
    for row in range(0, 60, 7):
        cold = aj.fit(model, X, y, weights=np.arange(60) != row)
        np.testing.assert_allclose(found[row], cold.predict(X)[row], atol=1e-6)


def test_levels_of_one_row_and_dependent_levels_neither_blind_nor_mislead_a_search():
    rng = np.random.default_rng(0)
    levels = np.eye(12)[np.r_[np.arange(8), rng.integers(8, 12, 292)]]
    X = np.c_[rng.normal(size=(300, 5)), levels, levels[:, 8:10]]
    X, y = X / X.std(axis=0), X[:, :3].sum(axis=1) + 2 * levels[:, 8] + rng.standard_t(2, 300)
    strengths = np.geomspace(100, 0.1, 13)
    exact = aj.path(lasso(), X, y, strengths=strengths, estimator=aj.loo, uncertainty=False)
    tuned = aj.tune(lasso(), X, y)
    assert tuned.risk.value < 1.01 * exact.risks.min()
    assert tuned.risk.value == approx(lasso_by_sklearn(float(tuned.model.penalty.strength), X, y), rel=0.01)


def exact_risk(model, strength, X, y):
    model = eqx.tree_at(lambda model: model.penalty.strength, model, np.asarray(strength, float))
    return float(aj.loo(model, X, y, uncertainty=False).value)


def huge_counts(rng, X):
    return lasso(1.0, losses.Poisson()), X, rng.poisson(np.exp(X[:, :3] @ [4, 3, -2])), (0.03, 0.3, 3, 30)


def one_huge_row(rng, X):
    X[0] *= 1000
    return lasso(), X, X[:, :3] @ [4, 3, -2] + rng.normal(size=len(X)), (3, 10, 30)


@unflagged
@pytest.mark.parametrize("family, seed", [(huge_counts, 1), (huge_counts, 2), (one_huge_row, 0)])
def test_a_row_that_dominates_the_risk_does_not_end_a_search(family, seed):
    rng = np.random.default_rng(seed)
    model, X, y, strengths = family(rng, rng.normal(size=(40, 80)))
    least = min(exact_risk(model, strength, X, y) for strength in strengths)
    assert aj.tune_each(model, X, y[:, None]).risks[0] < 1.1 * least
    assert np.nanmin(aj.path(model, X, y, strengths=20).risks) < 1.3 * least


def with_a_hidden_outlier(seed):
    """A useful column with one huge entry, which the scales of all rows hide."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(240, 8))
    y = X[:, :4].sum(axis=1) + rng.normal(size=240)
    X[:, 7] = 0.3 * y + rng.normal(size=240)
    X[5, 7] = 300
    return X, y


def standardized_ridge_by_sklearn(strength, X, y, folds):
    peer = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(strength))
    return np.mean((y - model_selection.cross_val_predict(peer, X, y, cv=folds)) ** 2)


@pytest.mark.parametrize("seed", range(2))
def test_a_search_goes_on_to_stronger_penalties_where_checks_raise_the_risk(seed):
    X, y = with_a_hidden_outlier(seed)
    best = aj.tune(aj.Model(losses.Squared(), penalties.Ridge(), standardize=True), X, y)
    assert best.risk.value < 1.03 * min(standardized_ridge_by_sklearn(strength, X, y, 240) for strength in (3e3, 3e4))


@pytest.mark.parametrize("bands", [2, 4])
def test_standardized_bands_are_no_worse_than_one_strength(bands):
    (X, y), runs = with_a_hidden_outlier(0), np.arange(240) // 40
    model = aj.Model(losses.Squared(), penalties.Ridge(groups=np.arange(8) % bands), standardize=True)
    each = aj.tune_each(model, X, y[:, None], groups=runs, over="factors")
    least = min(standardized_ridge_by_sklearn(strength, X, y, 6) for strength in np.geomspace(1, 1e6, 13))
    assert each.risks[0] < 1.01 * least


@pytest.mark.thorough
@unflagged
def test_a_search_ends_once_the_log_loss_diverges():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 25, 200)
    y = np.where(rng.random(200) < 0.15, rng.integers(0, 5, 200), levels % 5)
    X, groups = np.c_[np.eye(25)[levels], rng.normal(size=200)], np.arange(200) % 4
    best = aj.tune(ridge(1.0, losses.Multinomial(5)), X, y, groups=groups)
    strengths, risks = best.history["strength"], best.history["risk"]
    assert np.sum(risks[strengths < best.model.penalty.strength] > 3 * best.risk.value) == 1
    folds, options = model_selection.PredefinedSplit(groups), {"method": "predict_proba"}
    peers = (linear_model.LogisticRegression(C=C, max_iter=1000) for C in (1, 3, 10, 30, 100))
    held_out = (model_selection.cross_val_predict(peer, X, y, cv=folds, **options) for peer in peers)
    assert best.risk.value < 1.01 * min(-np.log(each[np.arange(200), y]).mean() for each in held_out)


@unflagged
def test_a_search_ends_at_the_hard_margin():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 2
    X, model = rng.normal(size=(120, 60)) + 0.6 * y[:, None], ridge(1.0, losses.Hinge())
    hard = svm.SVC(kernel="linear", C=1e6, tol=1e-8).fit(X, y)
    best = aj.tune(model, X, y)
    # The margin is hard at every strength below the reciprocal of the greatest multiplier.
    assert best.history["strength"].min() > 0.05 / np.abs(hard.dual_coef_).max()
    assert best.risk.value < 1.02 * min(exact_risk(model, strength, X, y) for strength in (0.01, 1, 10, 30, 100))


@unflagged
@pytest.mark.parametrize("seed", range(3))
def test_a_lasso_does_no_worse_than_the_mean_though_columns_enter_refits_at_its_top_strength(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(25, 6)), rng.normal(size=25)
    y -= 0.7 * linear_model.LinearRegression().fit(X, y).predict(X)
    null = np.mean((y - (y.sum() - y) / 24) ** 2)
    assert lasso_by_sklearn(abs(X.T @ (y - y.mean())).max(), X, y) > 1.02 * null
    assert aj.tune(lasso(), X, y).risk.value < 1.005 * null
    assert aj.path(lasso(), X, y, strengths=10).risks.min() < 1.005 * null


def test_one_se_ignores_a_term_that_no_model_changes():
    X, y = draw(kind="binary")
    shifted = lasso(1.0, lambda y, z: jnp.logaddexp(0, z) - y * z + 30 * y)
    plain = lasso(1.0, LOGISTIC)
    for choose in (
        lambda model: aj.tune(model, X, y, rule="1se").model,
        lambda model: aj.tune_each(model, X, y[:, None], rule="1se")[0].model,
        lambda model: aj.path(model, X, y, strengths=np.geomspace(10, 0.3, 25)).one_se,
    ):
        assert choose(shifted).penalty.strength == approx(float(choose(plain).penalty.strength), rel=0.08)


@pytest.mark.parametrize("loss", [losses.Binomial(), losses.Weibull(), losses.Cox()], ids=str)
def test_one_se_of_a_likelihood_is_that_of_its_deviance(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    time, event = 365 * rng.exponential(np.exp(X[:, 0])), rng.random(200) < 0.6
    won = rng.binomial(trials := rng.integers(1, 200, 200), special.expit(X[:, 0]))
    y = np.c_[won, trials - won] if isinstance(loss, losses.Binomial) else np.c_[time, event]
    least, simple = (aj.tune(ridge(1.0, loss), X, y, rule=rule).risk for rule in ("min", "1se"))
    z = np.asarray(least.predictions)
    if isinstance(loss, losses.Binomial):
        excess = special.rel_entr(y, trials[:, None] * special.expit(np.c_[z, -z])).sum(axis=1)
    else:
        at_risk = time >= time[:, None]
        by_cox = np.exp(z) * ((event / (at_risk @ np.exp(z))) @ at_risk)
        hazard = by_cox if least.shared is None else (time / np.exp(z)) ** (1 / least.shared[:, 0])
        excess = special.kl_div(1.0 * event, hazard)
    assert simple.value - least.value == approx(excess.std(ddof=1) / 200**0.5, rel=0.15)


@pytest.mark.parametrize("model", [ridge(), lasso()], ids=["ridge", "lasso"])
def test_failures_are_not_taken_for_the_strongest_limit(model):
    X, y = draw()
    with pytest.warns(aj.ReliabilityWarning, match="compared with no other fit"):
        tuned = aj.tune(model, X, y - y.mean(), metric=lambda y, z: jnp.where(abs(z) < 0.15, 1 + 0 * z, jnp.nan))
    assert tuned.limit is None


@pytest.mark.parametrize("model, kind", [(ridge(), "real"), (lasso(), "real"), (ridge(1.0, LOGISTIC), "binary")])
def test_a_choice_among_given_strengths_is_checked_and_says_when_it_is_at_their_edge(model, kind):
    X, y = draw(kind=kind)
    X = np.c_[X, np.random.default_rng(1).normal(size=(60, 20))]
    grid = np.geomspace(1e3, 1e-2, 11)
    best = np.argmin([exact_risk(model, strength, X, y) for strength in grid])
    inside = aj.tune_each(model, X, y[:, None], strengths=grid)[0]
    assert inside.model.penalty.strength == grid[best] and inside.limit is None
    for limit, some in (("weakest", grid[: best + 1]), ("strongest", grid[best:])):
        with pytest.warns(aj.ReliabilityWarning, match=f"{limit} limit of the given strengths"):
            found = aj.tune_each(model, X, y[:, None], strengths=some)
        assert found.strengths[0] == grid[best] and found[0].limit == limit and "strengths given" in repr(found[0])


@unflagged
def test_a_cox_lasso_is_not_refitted_far_past_its_best_strength():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 40))
    y, model = np.c_[rng.exponential(np.exp(-X[:, 0])), rng.random(50) < 0.7], lasso(1.0, losses.Cox())
    path, tuned = aj.path(model, X, y, strengths=15), aj.tune(model, X, y)
    exact = np.array([exact_risk(model, strength, X, y) for strength in path.strengths])
    reliable = np.asarray(path.reliable)
    assert np.asarray(path.risks)[reliable] == approx(exact[reliable], rel=0.01) and reliable[exact.argmin()]
    assert not reliable[-1] and exact[~reliable].min() > 1.1 * exact.min()
    assert tuned.risk.value < 1.01 * exact.min()
    assert tuned.history["strength"][tuned.history["refitted"] > 0].min() > path.strengths[-1]

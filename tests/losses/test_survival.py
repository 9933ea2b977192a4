"""Cox's model and the concordance, against scikit-survival, statsmodels, definitions and refits."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from reference import approx, lasso, ridge
from scipy import special
from sksurv.datasets import load_whas500
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import ALORegressor

COX = losses.Cox()


def draw(rows=80, columns=4, seed=0, unit=0.25):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    life, end = rng.weibull(1.5, rows) * np.exp(-X[:, :3] @ [0.7, -0.5, 0.3]), rng.exponential(3, rows)
    return X, np.c_[unit * np.ceil(np.minimum(life, end) / unit), life < end]


X, y = draw()
weights = np.random.default_rng(1).uniform(0.5, 2, 80) * (np.arange(80) % 9 != 4)
offset = np.cos(np.arange(80)) / 3


def by_definition(y, z, weights, ties="efron"):
    """Minus the log partial likelihood, one time after another."""
    (time, event), z, w = y[weights > 0].T, np.asarray(z)[weights > 0], weights[weights > 0]
    total = -(w * event) @ z
    for moment in np.unique(time[event > 0]):
        tied, at_risk = (time == moment) & (event > 0), time >= moment
        for share in np.arange(tied.sum()) / tied.sum() * (ties == "efron"):
            total += w[tied].mean() * special.logsumexp(z[at_risk], b=(w * (1 - share * tied))[at_risk])
    return total


def gradient_of(fit, X, y, weights, offset=0.0, ties="efron"):
    z = np.asarray(fit.predict(X, offset))
    ends = [[by_definition(y, z + step * column, weights, ties) for step in (1e-6, -1e-6)] for column in X.T]
    return np.subtract(*np.transpose(ends)) / 2e-6


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_real_data_match_scikit_survival_from_its_own_labels(ties):
    frame, labels = load_whas500()
    frame = frame.astype(float)
    right = CoxPHSurvivalAnalysis(2.0, ties=ties, tol=1e-13).fit(frame, labels)
    fit, times = aj.fit(ridge(2.0, losses.Cox(ties)), frame, labels), [1, 30.5, 400, 2000]
    assert np.asarray(fit.coef) == approx(right.coef_, abs=1e-7)
    curves = [curve(times) for curve in right.predict_survival_function(frame[:5])]
    assert np.asarray(pickle.loads(pickle.dumps(fit)).survival(frame[:5], times)) == approx(np.array(curves), abs=1e-7)
    assert np.asarray(fit.survival(frame[:5], 0)) == approx(np.ones(5))
    assert metrics.concordance(labels, fit.predict(frame)) == approx(right.score(frame, labels))


def test_an_offset_matches_statsmodels_and_the_level_is_centred():
    right = sm.PHReg(y[:, 0], X, y[:, 1], offset=offset, ties="efron").fit().params
    fit = aj.fit(aj.Model(COX, intercept=False), X + 2000, pd.DataFrame(y), offset=offset + 5)
    assert np.asarray(fit.coef) == approx(right, abs=1e-7)
    assert np.mean(fit.predict(X + 2000, offset + 5)) == approx(0, abs=1e-9)


def test_a_wide_lasso_matches_coxnet():
    X, y = draw(60, 200, unit=1e-9)
    right = CoxnetSurvivalAnalysis(alphas=[0.3, 0.2, 0.12], l1_ratio=1, tol=1e-16)
    right.fit(X, Surv.from_arrays(y[:, 1], y[:, 0]))
    assert np.asarray(aj.fit(lasso(0.12 * 60, COX), X, y).coef) == approx(right.coef_[:, -1], abs=1e-5)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_weights_and_the_risk_follow_the_definition(ties):
    risk = aj.alo(ridge(2.0, losses.Cox(ties)), X, y, weights=weights, offset=offset)
    assert gradient_of(risk.fit, X, y, weights, offset, ties) == approx(-2 * np.asarray(risk.fit.coef), abs=1e-6)
    assert risk.value == approx(by_definition(y, risk.predictions, weights, ties) / weights.sum())
    assert risk.score(losses.Cox("breslow")) == approx(by_definition(y, risk.predictions, weights, "") / weights.sum())


def test_rows_that_dwarf_all_others_do_not_overflow():
    wild = np.array(X)
    wild[np.lexsort((-y[:, 1], y[:, 0]))[:2], 0] = 9000, 3000
    times = y - 0.2 * (wild[:, :1] > 1000) * wild[:, :1] / 9000 * [1, 0]
    fit = aj.fit(aj.Model(COX), wild, times)
    rest = aj.fit(aj.Model(COX), wild[wild[:, 0] < 1000], times[wild[:, 0] < 1000])
    assert np.asarray(fit.coef) == approx(np.asarray(rest.coef), abs=1e-7)
    assert np.asarray(fit.survival(X[:3], [1, 2])) == approx(np.asarray(rest.survival(X[:3], [1, 2])), abs=1e-7)


PENALTIES = [
    None,
    penalties.Ridge(3.0),
    penalties.Lasso(3.0),
    *(
        pytest.param(penalty, marks=pytest.mark.thorough)
        for penalty in (penalties.GroupLasso(3.0, [0, 0, 1, 1]), penalties.FusedLasso(2.0), penalties.Box(lower=0))
    ),
]


@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda penalty: type(penalty).__name__)
def test_held_out_predictions_are_those_of_centred_refits(penalty):
    model, given = aj.Model(COX, penalty), {"weights": weights, "offset": offset}
    exact, risk = aj.loo(model, X, y, **given), aj.alo(model, X, y, **given)
    for row in (0, 1, 2):
        kept = (np.arange(80) != row) & (weights > 0)
        fit = aj.fit(model, X[kept], y[kept], weights=weights[kept], offset=offset[kept])
        assert exact.predictions[row] == approx(float(fit.predict(X, offset)[row]), abs=1e-6)
    errors, moves = np.asarray(risk.predictions - exact.predictions), np.asarray(exact.influence)
    assert np.linalg.norm(errors) < 0.2 * np.linalg.norm(moves) and risk.reliable


def test_alo_counts_the_columns_whatever_the_order_of_the_rows():
    order = np.random.default_rng(0).permutation(80)
    risk, shuffled = aj.alo(aj.Model(COX), X, y), aj.alo(aj.Model(COX), X[order], y[order])
    assert np.asarray(shuffled.predictions) == approx(np.asarray(risk.predictions)[order], abs=1e-9)
    assert np.asarray(shuffled.pointwise) == approx(np.asarray(risk.pointwise)[order], abs=1e-9)
    assert shuffled.se == approx(float(risk.se)) and risk.df == approx(4)


def test_groups_leave_together():
    model, groups = ridge(3.0, COX), np.arange(80) // 2
    exact, risk = aj.loo(model, X, y, groups=groups), aj.alo(model, X, y, groups=groups)
    assert np.asarray(exact.predictions[:2]) == approx(np.asarray(aj.fit(model, X[2:], y[2:]).predict(X[:2])))
    assert np.linalg.norm(risk.predictions - exact.predictions) < 0.1 * np.linalg.norm(exact.influence)


@pytest.mark.thorough
def test_a_sparse_matrix_gives_what_its_array_does():
    wide = scipy.sparse.hstack([X, scipy.sparse.random(80, 15000, 0.02, random_state=0)]).tocsr()
    for model in (lasso(4.0, COX), ridge(100.0, COX)):
        found, right = aj.alo(model, wide, y), aj.alo(model, wide.toarray(), y)
        assert found.value == approx(float(right.value)) and found.se == approx(float(right.se))


def test_folds_are_stratified_by_event_and_a_test_set_is_scored_alone():
    few = np.c_[y[:, 0], np.arange(80) % 8 == 0]
    for key in range(3):
        risk = aj.holdout(ridge(3.0, COX), X, few, test=0.2, key=key)
        tested = 1.0 * ~np.isnan(risk.predictions)
        assert tested @ few[:, 1] == 2
        assert risk.value == approx(by_definition(few, risk.predictions, tested) / 16)
        nudged = tested + 1e-6 * np.eye(80)[tested > 0]
        influences = [(by_definition(few, risk.predictions, w) / w.sum() - risk.value) / 1e-6 for w in nudged]
        assert risk.se == approx(16**0.5 * np.std(influences, ddof=1), rel=1e-4)


def test_the_standard_error_is_the_spread_over_samples():
    risks = [aj.alo(ridge(3.0, COX), *draw(120, 3, seed)) for seed in range(40)]
    assert np.mean([risk.se for risk in risks]) == approx(np.std([risk.value for risk in risks], ddof=1), rel=0.25)


@pytest.mark.parametrize("loss", [COX, losses.Weibull()])
def test_a_concordance_is_flagged_where_holding_out_breaks_ties(loss):
    X, y = draw(300)
    model, signs = ridge(1.0, loss), np.sign(X[:, :2])
    with pytest.warns(aj.ReliabilityWarning, match="concordance is biased low"):
        risk = aj.alo(model, signs, y).rescore(metrics.concordance)
    order = risk.fit.predict(signs) * (1 if loss is COX else -1)
    assert not risk.reliable
    assert metrics.concordance(y, order) - risk.value == approx(risk._diagnostics.bias, rel=0.3)
    assert aj.alo(model, X, y, metric=metrics.concordance).reliable


@pytest.mark.parametrize("estimator", [aj.alo, aj.loo, aj.kfold])
@pytest.mark.parametrize("penalty", [penalties.Lasso(1e3), penalties.GroupLasso(1e3, [0, 0, 1, 1])])
def test_the_null_model_has_a_concordance_of_a_half(penalty, estimator):
    risk = estimator(aj.Model(COX, penalty), X, y, metric=metrics.concordance)
    assert risk.reliable and risk.value == approx(0.5)


def test_a_search_gives_the_curves_of_its_fit():
    best = aj.tune(ridge(1.0, COX), X, y, offset=offset)
    assert np.array_equal(best.survival(X[:2], [0.5, 1], offset[:2]), best.fit.survival(X[:2], [0.5, 1], offset[:2]))


def test_a_black_box_refuses_records_by_their_shape():
    with pytest.raises(ValueError, match="one number per row"):
        aj.kfold(CoxPHSurvivalAnalysis(), X, Surv.from_arrays(y[:, 1] > 0, y[:, 0]), metric=metrics.concordance)


def test_a_wide_search_finds_the_least_exact_risk():
    X, y = draw(70, 500)
    best = aj.tune(lasso(1.0, COX), X, y)
    curve = aj.path(lasso(1.0, COX), X, y, strengths=np.geomspace(25, 8, 5), estimator=aj.loo)
    assert best.risk.reliable and best.risk.value < np.min(curve.risks) + 0.01
    assert best.risk.value == approx(float(aj.loo(best.model, X, y).value), abs=0.005)


def test_wide_lasso_refits_with_copies_of_a_column_are_those_on_the_remaining_rows():
    X, y = draw(50, 120)
    X, model = np.c_[X, X[:, 5], np.arange(50) == 2], aj.Model(COX, penalties.Lasso(5.0, np.r_[np.ones(121), 0.01]))
    exact = aj.loo(model, X, y)
    for row in range(8):
        fit = aj.fit(model, np.delete(X, row, axis=0), np.delete(y, row, axis=0))
        assert exact.predictions[row] == approx(float(fit.predict(X)[row]), abs=1e-6)


def test_the_regressor_takes_these_labels_and_an_offset():
    labels, times = Surv.from_arrays(y[:, 1], y[:, 0]), [0.5, 1.0]
    estimator = pickle.loads(pickle.dumps(ALORegressor(COX).fit(X, labels, offset=offset)))
    best = aj.tune(ridge(1.0, COX), X, y, offset=offset)
    assert estimator.predict(X, offset) == approx(np.asarray(best.predict(X, offset)))
    assert estimator.survival(X, times, offset) == approx(np.asarray(best.fit.survival(X, times, offset)))
    right = concordance_index_censored(y[:, 1] > 0, y[:, 0], estimator.predict(X, 0))[0]
    assert estimator.score(X, y, offset=0) == approx(right)
    with pytest.raises(ValueError, match="fitted with an offset"):
        estimator.predict(X)
    smooth = ALORegressor(losses.Weibull(), over=False, cv=3).fit(X, pd.DataFrame(y))
    fit = aj.fit(ridge(1.0, losses.Weibull()), X, y)
    assert np.r_[smooth.shared_, smooth.predict(X)] == approx(np.r_[fit.shared, fit.predict_mean(X)])


@pytest.mark.parametrize("rows", [2, 8, 32, 33, 500])
def test_concordance_counts_the_pairs(rows):
    rng = np.random.default_rng(rows)
    time, event = np.r_[0, rng.integers(1, 9, rows - 1)], np.r_[True, rng.random(rows - 1) < 0.6]
    z, counts = rng.integers(0, 12, rows) / 3, rng.integers(1, 4, rows)
    right = concordance_index_censored(*(np.repeat(each, counts) for each in (event, time, z)))[0]
    assert metrics.concordance(np.c_[time, event], z, counts) == approx(right)


@pytest.mark.parametrize(
    "labels, message",
    [
        (y * [1, 0], "no events"),
        (y - [1, 0], "time must be finite and at least 0"),
        (y[:, ::-1], r"event must be 0 or 1 .*\(time, event\).*order of the columns"),
        (y[:, 0], r"2 columns \(time, event\)"),
    ],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(aj.Model(COX), X, labels)


def test_what_cox_cannot_do_is_named():
    fit = aj.fit(aj.Model(COX), X, y)
    for call, message in [
        (lambda: losses.Cox("exact"), "'efron' or 'breslow'"),
        (lambda: fit.predict_mean(X), "no mean"),
        (lambda: fit.survival(X, [-1.0]), "never negative"),
        (lambda: aj.fit(ridge(), X, y[:, 0]).survival(X, 1), r"Cox\(\) or Weibull"),
        (lambda: aj.alo(aj.Model(COX), X, y, metric=metrics.squared_error), "no mean"),
        (lambda: aj.alo(ridge(), X, y[:, 0], metric=metrics.concordance), "time, event"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(aj.ConvergenceWarning, match="keeps rising along column 4"):
        aj.fit(aj.Model(COX), np.c_[X, (y[:, 1] == 0) & (y[:, 0] > 1)], y)


@pytest.mark.thorough
def test_transformations_agree_with_the_host():
    def risk(strength, X):
        found = aj.alo(lasso(strength, COX), X, y, weights=weights, uncertainty=False)
        return found.value + found.fit.survival(X, 1.0)[0], found.score(metrics.concordance)

    change = 1e-6 * np.cos(X)
    mapped = jax.jit(jax.vmap(jax.value_and_grad(risk, 1, has_aux=True), (0, None)))
    values, gradients = mapped(jnp.array([1.0, 5.0]), X)
    assert np.array(values)[:, 1] == approx(np.array(risk(5.0, X)))
    expected = (risk(5.0, X + change)[0] - risk(5.0, X - change)[0]) / 2
    assert np.vdot(gradients[1], change) == approx(float(expected), rel=1e-4)


def test_a_fit_keeps_the_times_of_events_and_no_others():
    X, y = draw(unit=1e-9)
    fit, kept = aj.fit(ridge(1.0, COX), X, y, weights=weights), (y[:, 1] > 0) & (weights > 0)
    saved = pickle.dumps(fit)
    assert [time.tobytes() in saved for time in y[:, 0]] == kept.tolist()


def test_times_that_differ_by_rounding_are_tied():
    start = np.random.default_rng(2).uniform(0, 100, 80)
    rounded = np.c_[(start + 0.8 * y[:, 0]) - start, y[:, 1]]
    assert len(np.unique(rounded[:, 0])) > len(np.unique(y[:, 0]))
    right = CoxPHSurvivalAnalysis(ties="efron", tol=1e-13).fit(X, Surv.from_arrays(y[:, 1], y[:, 0]))
    fit, times = aj.fit(aj.Model(COX), X, rounded), np.array([0.25, 0.5, 0.75, 1])
    assert np.asarray(fit.coef) == approx(right.coef_, abs=1e-7)
    curves = [curve(times) for curve in right.predict_survival_function(X[:3])]
    assert np.asarray(fit.survival(X[:3], 0.8 * times)) == approx(np.array(curves), abs=1e-7)
    assert metrics.concordance(rounded, X[:, 0]) == approx(concordance_index_censored(y[:, 1] > 0, y[:, 0], X[:, 0])[0])


def test_times_that_are_small_or_spread_over_many_orders_are_not_tied():
    X, y = draw(unit=1e-9)
    plain, spread = (aj.fit(aj.Model(COX), X, np.c_[times, y[:, 1]]) for times in (y[:, 0], 1e-12 * y[:, 0] ** 8))
    assert np.asarray(spread.coef) == approx(np.asarray(plain.coef))


counts = np.random.default_rng(3).choice([0, 1, 1, 2, 3, 7, 40], 80)
repeated = np.repeat(np.arange(80), counts)


@pytest.mark.parametrize("unit", [1.0, 0.25, 1e-9])
def test_efrons_rule_for_counts_is_that_for_repeated_rows(unit):
    X, y = draw(unit=unit)
    right = CoxPHSurvivalAnalysis(2.0, ties="efron", tol=1e-13)
    right.fit(X[repeated], Surv.from_arrays(y[repeated, 1], y[repeated, 0]))
    fit = aj.fit(ridge(2.0, losses.Cox("efron_counts")), X, y, weights=counts)
    assert np.asarray(fit.coef) == approx(right.coef_, abs=1e-7)
    light = [aj.fit(ridge(2.0, losses.Cox(ties)), X, y, weights=weights / 2).coef for ties in ("efron", "efron_counts")]
    assert np.asarray(light[1]) == approx(np.asarray(light[0]))


@pytest.mark.thorough
def test_derivatives_for_counts_are_those_for_repeated_rows():
    def coef(strength):
        return aj.fit(ridge(strength, losses.Cox("efron_counts")), X, y, weights=counts).coef

    ends = [aj.fit(ridge(20.0 + step, COX), X[repeated], y[repeated]).coef for step in (1e-3, -1e-3)]
    assert np.asarray(jax.jit(jax.jacrev(coef))(20.0)) == approx(np.subtract(*ends) / 2e-3, rel=1e-5)


def test_a_table_of_counts_has_the_risk_of_its_repeated_rows():
    model, given = ridge(2.0, COX), {"weights": counts, "frequency": True}
    right, exact = aj.loo(model, X[repeated], y[repeated]), aj.loo(model, X, y, **given)
    assert np.asarray(exact.predictions)[repeated] == approx(np.asarray(right.predictions), abs=1e-6)
    assert exact.value == approx(right.value) and exact.score(COX) == approx(right.value)
    risk = aj.alo(model, X, y, **given)
    assert risk.value == approx(right.value, rel=1e-3) and risk.df == approx(aj.alo(model, X[repeated], y[repeated]).df)
    best = aj.tune(model, X, y, **given)
    refit = aj.fit(ridge(best.model.penalty.strength, COX), X[repeated], y[repeated])
    assert np.asarray(best.fit.coef) == approx(np.asarray(refit.coef), abs=1e-6)


@pytest.mark.parametrize("strength", [0.733, 0.704])
def test_exact_refits_of_a_lasso_on_dependent_columns_are_the_fits_without_each_row(strength):
    """All four levels of some factors are active, so the Hessian on the support is singular."""
    rng = np.random.default_rng(0)
    rng.normal(size=(100, 80)), rng.exponential(size=200)  # the draw on which this was found
    levels = np.hstack([np.eye(4)[rng.integers(4, size=100)] for _ in range(20)])
    life = rng.exponential(np.exp(-levels[:, 1:18:4].sum(axis=1)))
    end = rng.exponential(3 * np.median(life), 100)
    labels, model = np.c_[np.minimum(life, end), life <= end], aj.Model(COX, penalties.Lasso(strength))
    predictions = np.asarray(aj.loo(model, levels, labels, uncertainty=False).predictions)
    for row in range(7, 100, 10):
        others = np.delete(levels, row, axis=0)
        coef = aj.fit(model, others, np.delete(labels, row, axis=0)).coef
        assert predictions[row] == pytest.approx((levels[row] - others.mean(axis=0)) @ np.asarray(coef), abs=1e-5)

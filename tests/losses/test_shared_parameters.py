"""Shared parameters, against statsmodels, SciPy, explicit Newton steps and refits on the remaining rows."""

import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import standard_errors
import statsmodels.api as sm
from reference import approx, lasso, ridge
from scipy import optimize, special, stats
from sksurv.datasets import load_veterans_lung_cancer
from statsmodels.miscmodels.ordinal_model import OrderedModel

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._data.status import quiet
from alojax._solvers.coupled import profile

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
SIGNAL = X @ [0.8, -0.5, 0, 0.3]
grades = np.digitize(SIGNAL + rng.logistic(size=60), [-1, 0.3, 1.5])
MANY = np.digitize(SIGNAL + np.cos(np.arange(60) ** 2) * 2, np.linspace(-1.6, 1.6, 7))
counts = rng.negative_binomial(2, 2 / (2 + np.exp(SIGNAL + 1)))
floored = np.maximum(SIGNAL + rng.normal(size=60), 0)
life, end = rng.weibull(1.5, 60) * np.exp(SIGNAL), rng.exponential(3, 60)
times = np.c_[np.minimum(life, end), life < end]
weights, offset = rng.uniform(0.5, 2, 60), rng.normal(size=60) / 5


def tobit(y, z, shared):
    r = (y - z) * jnp.exp(-shared[0])
    return jnp.where(y > 0, shared[0] + r**2 / 2, -jax.scipy.special.log_ndtr(r))


def gaussian(y, z, shared):
    return shared[0] + ((y - z) * jnp.exp(-shared[0])) ** 2 / 2


TOBIT = losses.Custom(tobit, shared=[0.0])
CASES = {
    "tobit": (TOBIT, floored),
    "ordinal": (losses.Ordinal(4), grades),
    "counts": (losses.NegativeBinomial(None), counts),
    "weibull": (losses.Weibull(), times),
}


def test_ordinal_matches_statsmodels_wherever_the_columns_lie():
    right = OrderedModel(grades, X, distr="logit").fit(method="newton", disp=False)
    thresholds = right.model.transform_threshold_params(right.params)[1:-1]
    fit = aj.fit(aj.Model(losses.Ordinal(4)), X, grades)
    assert np.r_[fit.coef, fit.shared, fit.intercept] == approx(np.r_[right.params[:4], thresholds, 0], abs=1e-5)
    moved = aj.fit(aj.Model(losses.Ordinal(4)), np.c_[X + 2000, np.ones(60)], grades)
    assert np.asarray(moved.predict_mean(np.c_[X + 2000, np.ones(60)])) == approx(right.predict(X), abs=1e-5)


def test_ordinal_refits_take_no_more_work_if_the_columns_are_not_centred(monkeypatch):
    model, wide = lasso(1.5, losses.Ordinal(4)), np.c_[X, np.random.default_rng(1).normal(size=(60, 100))]
    calls, row_terms = [], profile._row_terms
    monkeypatch.setattr(profile, "_row_terms", lambda *args, **kwargs: calls.append(0) or row_terms(*args, **kwargs))
    centred, work = aj.loo(model, wide, grades), len(calls)
    assert aj.loo(model, wide + 20, grades).value == approx(centred.value)
    assert len(calls) - work < 1.5 * work


def test_a_dispersion_matches_statsmodels_and_is_scored_by_the_likelihood():
    right = sm.NegativeBinomial(counts, sm.add_constant(X)).fit(disp=False, method="newton").params
    risk = aj.alo(aj.Model(losses.NegativeBinomial(None)), X, counts)
    assert np.r_[risk.fit.intercept, risk.fit.coef, risk.fit.shared] == approx(right, abs=1e-6)
    size, mean = 1 / np.asarray(risk.shared)[:, 0], np.exp(risk.predictions)
    assert np.asarray(risk.pointwise) == approx(-stats.nbinom.logpmf(counts, size, size / (size + mean)))
    assert risk.score(metrics.squared_error) == approx(np.mean((counts - mean) ** 2))


@pytest.mark.parametrize(
    "y, mean, dispersion",
    [
        (0, 3, 1e-12),
        (3, 0.1, 0.09),
        (7, 900, 4),
        (2, 3, 0.11),
        (1e9, 1.0001e9, 1e-10),
        (1e13, 3e12, 0.5),
        (5e8, 9e9, 2),
    ],
)
def test_the_negative_binomial_keeps_its_digits(y, mean, dispersion):
    with mpmath.workdps(50):
        size, gamma = 1 / mpmath.mpf(dispersion), mpmath.loggamma
        chance = size / (size + mean)
        right = gamma(size) + gamma(y + 1) - gamma(y + size) - size * mpmath.log(chance) - y * mpmath.log(1 - chance)
    found = losses.NegativeBinomial(None)(np.float64(y), np.log(mean), np.array([dispersion]))
    assert found == approx(float(right), rel=1e-9)


@pytest.mark.thorough
def test_counts_that_vary_too_little_are_poisson():
    steady = np.random.default_rng(1).binomial(12, special.expit(SIGNAL / 3))
    risk, right = (aj.loo(ridge(1.0, loss), X, steady) for loss in (losses.NegativeBinomial(None), losses.Poisson()))
    assert np.asarray(risk.fit.shared) == approx([0], abs=1e-12)
    assert np.asarray(risk.predictions) == approx(np.asarray(right.predictions), abs=1e-7)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_weibull_matches_scipy_at_any_scale_of_time(unit):
    def cost(v):
        law = stats.weibull_min(np.exp(-v[5]), scale=np.exp(v[0] + X @ v[1:5]))
        return -np.where(times[:, 1], law.logpdf(times[:, 0]), law.logsf(times[:, 0])).sum()

    v = optimize.minimize(cost, np.zeros(6)).x
    fit = aj.fit(aj.Model(losses.Weibull()), X, times * [unit, 1])
    assert np.r_[fit.intercept - np.log(unit), fit.coef, np.log(fit.shared)] == approx(v, abs=1e-5)
    law = stats.weibull_min(np.exp(-v[5]), scale=np.exp(v[0] + X[:3, None] @ v[1:5]))
    assert np.asarray(fit.survival(X[:3], unit * np.array([0, 0.5, 2]))) == approx(law.sf([0, 0.5, 2]), abs=1e-5)
    assert np.asarray(fit.predict_mean(X[:3])) / unit == approx(law.mean()[:, 0], rel=1e-4)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_users_scale_is_found_from_afar_and_reaches_the_mean(unit):
    y = unit * (3 * SIGNAL + np.cos(np.arange(60)))
    right = sm.OLS(y, sm.add_constant(X)).fit()
    loss = losses.Custom(gaussian, shared=[0.0], mean=lambda z, shared: z + jnp.exp(shared[0]))
    fit, scale = aj.fit(aj.Model(loss), X, y), np.sqrt(right.ssr / 60)
    assert np.r_[fit.intercept, fit.coef, np.exp(fit.shared)] / unit == approx(np.r_[right.params, scale] / unit)
    assert np.asarray(fit.predict_mean(X)) / unit == approx((right.fittedvalues + scale) / unit, abs=1e-7)


@pytest.mark.thorough
def test_degrees_of_freedom_that_are_infinite_at_the_start_are_found():
    def student(y, z, shared):
        return -jax.scipy.stats.t.logpdf(y, jnp.exp(shared[1]), z, jnp.exp(shared[0]))

    even = np.linspace(-3, 3, 60)  # so that y alone has light tails
    y = even + np.random.default_rng(0).standard_t(2, 60) / 10
    right = optimize.minimize(
        lambda v: -stats.t.logpdf(y, np.exp(v[3]), v[0] + v[1] * even, np.exp(v[2])).sum(), [0, 1, -2, 1]
    )
    fit = aj.fit(aj.Model(losses.Custom(student, shared=[0, 1])), even[:, None], y)
    assert np.r_[fit.intercept, fit.coef, fit.shared] == approx(right.x, abs=1e-4)


@pytest.mark.thorough
def test_alo_is_a_newton_step_in_the_coefficients_and_the_shared_parameters():
    risk = aj.alo(ridge(2.0, TOBIT), X, floored, weights=weights)

    def objective(v, weights):
        return weights @ jax.vmap(tobit, (0, 0, None))(floored, v[4] + X @ v[:4], v[5:]) + v[:4] @ v[:4]

    v = np.r_[risk.fit.coef, risk.fit.intercept, risk.fit.shared]
    both = jax.jit(lambda weights: (jax.hessian(objective)(v, weights), jax.grad(objective)(v, weights)))
    for row in (0, 1, 2):
        step = v - np.linalg.solve(*both(weights * (np.arange(60) != row)))
        assert np.r_[risk.predictions[row], risk.shared[row]] == approx([step[4] + X[row] @ step[:4], step[5]])
    assert risk.influence.shape == (60,) and 5 < risk.df < 6


@pytest.mark.parametrize("model", [ridge, lasso])
@pytest.mark.parametrize(
    "name", [name if name == "weibull" else pytest.param(name, marks=pytest.mark.thorough) for name in CASES]
)
def test_refits_hold_the_shared_parameters_out(name, model):
    loss, y = CASES[name]
    model, given = model(2.0, loss), {"weights": weights, "offset": offset}
    folds, exact = aj.kfold(model, X, y, folds=np.arange(60) % 3, **given), aj.loo(model, X, y, **given)
    for risk, kept in ((folds, np.arange(60) % 3 != 1), (exact, np.arange(60) != 1)):
        fit = aj.fit(model, X[kept], y[kept], weights=weights[kept], offset=offset[kept])
        expected = np.r_[fit.predict(X, offset)[1], fit.shared]
        assert np.r_[risk.predictions[1], risk.shared[1]] == approx(expected, abs=1e-6)
    assert aj.loo(model, X, y, tol=0.01, **given).value == approx(float(exact.value), abs=2e-3)


@pytest.mark.filterwarnings("ignore:The risk is unreliable")
@pytest.mark.parametrize("estimator, rel", [(aj.alo, 1e-6), (aj.loo, 1e-6), (aj.kfold, 0.1)])
def test_the_standard_error_counts_the_shared_parameters(estimator, rel):
    """The reference has the pair term of leave-one-out, which is only near that of folds."""

    def weibull(y, v):
        residual = (jnp.log(y[0]) - v[0]) * jnp.exp(-v[1])
        return jnp.exp(residual) + y[1] * (v[1] + jnp.log(y[0]) - residual)

    risk = estimator(ridge(2.0, losses.Weibull()), X, times, weights=weights)
    A, penalty = np.array([[[*x, 1, 0], [0, 0, 0, 0, 0, 1]] for x in X]), np.diag([2.0, 2, 2, 2, 0, 0])
    fitted = np.c_[risk.fit.predict(X), np.full(60, np.log(risk.fit.shared[0]))]
    held_out = np.c_[risk.predictions, np.log(risk.shared)]
    assert risk.se == approx(standard_errors.of_loss(weibull, times, A, fitted, held_out, penalty, weights), rel=rel)


def test_other_metrics_read_the_held_out_thresholds():
    risk = aj.alo(ridge(1.0, losses.Ordinal(4)), X, grades, metric=lambda y, z: y * z)
    assert risk.value == approx(np.mean(grades * risk.predictions))
    below = special.expit(np.asarray(risk.shared) - np.asarray(risk.predictions)[:, None])
    chances = np.diff(below, axis=1, prepend=0, append=1)
    risk = pickle.loads(pickle.dumps(risk))
    for metric in (metrics.log_loss, metrics.deviance, losses.Ordinal(4)):
        assert risk.score(metric) == approx(-np.log(chances[np.arange(60), grades]).mean())
    assert risk.score(metrics.error_rate) == approx(np.mean(chances.argmax(axis=1) != grades))


@pytest.mark.parametrize(
    "penalty",
    [penalties.Ridge(300.0), penalties.ElasticNet(150.0, 0.02), penalties.GroupLasso(12.0, np.arange(300) // 3)],
)
@pytest.mark.thorough
def test_wide_fits_are_stationary_and_alo_follows_refits(penalty):
    wide, model = np.c_[X, np.random.default_rng(2).normal(size=(60, 296))], aj.Model(losses.Ordinal(4), penalty)
    risk = aj.alo(model, wide, grades)
    fixed = aj.Model(lambda y, z: losses.Ordinal(4)(y, z, risk.fit.shared), penalty, intercept=False)
    assert np.asarray(risk.fit.coef) == approx(np.asarray(aj.fit(fixed, wide, grades).coef), abs=1e-6)
    dropped = aj.fit(model, wide[1:], grades[1:])
    assert np.asarray(risk.shared[0]) == approx(np.asarray(dropped.shared), abs=0.02)


@pytest.mark.thorough
def test_a_sparse_matrix_gives_what_its_array_does():
    wide = scipy.sparse.hstack([X, scipy.sparse.random(60, 20000, 0.02, random_state=0)]).tocsr()
    found, right = (aj.alo(lasso(7.0, losses.Ordinal(4)), each, grades) for each in (wide, wide.toarray()))
    assert found.value == approx(float(right.value)) and found.se == approx(float(right.se))


@pytest.mark.thorough
def test_searches_keep_the_shared_parameters():
    model = lasso(1.0, losses.Weibull())
    best, curve = aj.tune(model, X, times), aj.path(model, X, times, strengths=[8.0, 2.0])
    assert best.risk.value == approx(float(aj.loo(best.model, X, times).value), abs=1e-3)
    assert best.risk.score(metrics.concordance) > 0.65
    assert np.asarray(curve.shared[1]) == approx(np.asarray(aj.fit(lasso(2.0, losses.Weibull()), X, times).shared))
    outer = aj.nested(ridge(1.0, losses.Weibull()), X, times, folds=np.arange(60) % 2)
    assert np.asarray(outer.shared[:2]) == approx(np.array([fit.shared for fit in outer.fits]))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("loss", [losses.Ordinal(5), losses.Multinomial(5)])
def test_a_search_names_the_class_that_a_refit_lacks(loss):
    y = np.where(np.arange(60) == 7, 4, grades)
    with pytest.warns(aj.ConvergenceWarning, match="without row 7 failed.*no row of class 4"):
        aj.tune(ridge(1.0, loss), X, y)
    with pytest.raises(ValueError, match="would lack every row of class 4"):
        aj.nested(ridge(1.0, loss), X, y)


def test_huge_counts_are_fitted_as_gamma_amounts_are():
    y = np.round(np.random.default_rng(0).gamma(2, np.exp(SIGNAL + 25)))
    right = sm.GLM(y, sm.add_constant(X), sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-13).params
    risk = aj.loo(aj.Model(losses.NegativeBinomial(None)), X, y)
    assert np.r_[risk.fit.intercept, risk.fit.coef] == approx(right, abs=1e-6) and risk.reliable


@pytest.mark.parametrize("unit", [1.0, 1 / 365])
def test_an_interval_is_widened_by_the_error_of_alo_whatever_the_level_of_the_likelihood(unit):
    frame, outcome = load_veterans_lung_cancer()
    model, table = aj.Model(losses.Weibull()), pd.get_dummies(frame, drop_first=True)
    y = np.c_[unit * outcome["Survival_in_days"], outcome["Status"]]
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out") as caught:
        risk = aj.alo(model, table, y)
    exact = aj.loo(model, table, y)
    error, stated = abs(float(risk.value - exact.value)), str(caught[0].message).split("may be ")[1].split()[0]
    assert float(stated) == approx(error, rel=0.3)
    assert np.ptp(np.array(risk.interval())) < np.ptp(np.array(exact.interval())) * risk.se / exact.se + 3 * error


def test_a_concordance_that_pooling_has_biased_is_flagged():
    with pytest.warns(aj.ReliabilityWarning, match="concordance is biased"):
        risk = aj.loo(ridge(1e5, losses.Weibull()), X, times, metric=metrics.concordance)
    assert risk.value < 0.4


@pytest.mark.parametrize(
    "make, y, message",
    [
        (lambda: losses.Ordinal(5), grades, "no row of class 4"),
        (lambda: losses.Ordinal(3), grades, "whole number from 0 to 2"),
        (losses.Weibull, times * [0, 1], "time must be finite and above 0"),
        (lambda: losses.Custom(tobit, shared=0.0), floored, r"start for shared has shape \(\)"),
        (lambda: losses.Custom(tobit, shared=np.zeros((1, 1))), floored, r"start for shared has shape \(1, 1\)"),
        (lambda: losses.Custom(tobit, shared=np.zeros(2)), floored, r"does not depend on shared\[1\]"),
        (lambda: losses.Custom(lambda y, z, s: tobit(y, z + s[1], s), shared=[0]), floored, "past the end of shared"),
        (lambda: tobit, floored, r"takes three arguments.*Custom\(fn, shared="),
        (lambda: losses.Custom(lambda y, z: (y - z) ** 2, shared=[0]), floored, r"takes only \(y, z\)"),
        (lambda: losses.Custom(tobit, shared=[np.nan]), floored, "shared must be finite"),
        (lambda: losses.Custom(tobit, shared=[0.0], outputs=2), floored, "one output"),
    ],
)
def test_bad_input_is_named(make, y, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(ridge(1.0, make()), X, y)


def test_a_dispersion_needs_a_count_above_zero():
    with pytest.raises(ValueError, match="y is all 0 among the rows that have weight"):
        aj.tune(ridge(1.0, losses.NegativeBinomial(None)), X, counts, weights=counts == 0)


def test_tuning_a_parameter_of_the_loss_points_to_fitting_it():
    with pytest.raises(ValueError, match=r"NegativeBinomial\(None\).*shared="):
        aj.tune(ridge(1.0, losses.NegativeBinomial()), X, counts, over="dispersion")


@pytest.mark.parametrize(
    "loss, columns, y, message",
    [
        (losses.Custom(gaussian, shared=[0.0]), X, SIGNAL, "as when a scale shrinks to 0"),
        (losses.Custom(lambda y, z, s: (y - z) ** 2 + jnp.exp(s[0]), shared=[0]), X, floored, "no single minimum"),
        (losses.Custom(lambda y, z, s: (y - z - s[0]) ** 2, shared=[0]), X, floored, "intercept=False"),
        (losses.Ordinal(4), np.c_[X, grades == 3], grades, "keeps rising along column 4"),
    ],
)
@pytest.mark.thorough
def test_a_likelihood_without_a_maximum_is_explained(loss, columns, y, message):
    with pytest.warns(aj.ConvergenceWarning, match=message):
        fit = aj.fit(aj.Model(loss), columns, y)
    assert np.isnan(fit.shared).all()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The risk is unreliable")  # one late event is an outlier
@pytest.mark.parametrize("loss, y", [(losses.Weibull(), times), (losses.Ordinal(8), MANY)], ids=["weibull", "ordinal"])
def test_transformations_agree_with_the_host(loss, y):
    def risk(strength, weights):
        found = aj.alo(ridge(strength, loss), X, y, weights=weights, uncertainty=False)
        return found.value + found.fit.shared[-1]

    given, change = weights * (np.arange(60) > 0), 1e-5 * np.cos(np.arange(60)) * (np.arange(60) > 0)
    values, (by_strength, by_weights) = jax.jit(jax.vmap(jax.value_and_grad(risk, (0, 1)), (0, None)))(
        jnp.array([1.0, 20.0]), given
    )
    assert values[1] == approx(float(risk(20.0, given)))
    assert by_strength[1] == approx(float(risk(20.001, given) - risk(19.999, given)) / 0.002, rel=1e-5)
    assert by_weights[0] @ change == approx(float(risk(1.0, given + change) - risk(1.0, given - change)) / 2, rel=1e-4)


@pytest.mark.parametrize(
    "estimator, options",
    [
        (aj.alo, {"weights": weights}),
        (aj.alo, {"groups": np.arange(60) // 2}),
        (aj.alo, {"neighbors": 1}),
        (aj.jackknife, {}),
    ],
    ids=["rows", "groups", "neighbors", "jackknife"],
)
def test_two_thresholds_per_row_give_what_all_of_them_do(estimator, options, monkeypatch):
    """The Brier score reads every threshold. The two Newton steps differ only in the curvature that leaves."""

    def estimate():
        with quiet():
            return estimator(ridge(3.0, losses.Ordinal(8)), X, MANY, metric=metrics.brier, **options)

    risk = estimate()
    monkeypatch.setattr(losses.Ordinal, "window_starts", lambda self, y: None)
    monkeypatch.setattr(losses.Ordinal, "of_window", property(lambda self: self))
    right, closeness = estimate(), 1e-6 if estimator is aj.jackknife else 0.05
    assert np.asarray(risk.fit.shared) == approx(right.fit.shared, abs=1e-7)
    assert risk.df == approx(right.df) and np.all(risk.leverage > 0)
    assert np.linalg.norm(risk.shared - right.shared) < closeness * np.linalg.norm(right.shared - right.fit.shared)
    assert risk.value == approx(right.value, rel=closeness / 20) and risk.se == approx(right.se, rel=0.02)


def test_many_ordered_classes_match_statsmodels_and_refits():
    right = OrderedModel(MANY, X, distr="logit")
    found, fit = right.fit(method="newton", disp=0).params, aj.fit(aj.Model(losses.Ordinal(8)), X, MANY)
    assert np.r_[fit.coef, fit.shared] == approx(
        np.r_[found[:4], right.transform_threshold_params(found)[1:-1]], abs=1e-4
    )
    model = ridge(3.0, losses.Ordinal(8))
    exact, risk, without = aj.loo(model, X, MANY), aj.alo(model, X, MANY), aj.fit(model, X[1:], MANY[1:])
    assert np.asarray(exact.shared[0]) == approx(without.shared, abs=1e-6)
    assert np.linalg.norm(risk.shared - exact.shared) < 0.15 * np.linalg.norm(exact.shared - exact.fit.shared)

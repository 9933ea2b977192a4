"""A metric gets predictions on the scale that it needs, whatever the scale of the model."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, extras, ridge
from scipy import sparse, special, stats
from sklearn import metrics as theirs
from sklearn.linear_model import PoissonRegressor

import alojax as aj
from alojax import losses, metrics, penalties
from alojax.sklearn import ALORegressor

thorough = pytest.mark.thorough
X, COUNTS = draw(kind="count")
BINARY = draw(kind="binary")[1]
POISSON = ridge(3.0, losses.Poisson())


def poisson(y, z):
    return jnp.exp(z) - y * z


def logistic(y, z):
    return jnp.logaddexp(0, z) - y * z


def probit(y, z):
    return -jax.scipy.stats.norm.logcdf((2 * y - 1) * z)


@pytest.mark.parametrize(
    "metric, expected",
    [
        (metrics.squared_error, theirs.mean_squared_error),
        (metrics.absolute_error, theirs.mean_absolute_error),
        (metrics.r2, theirs.r2_score),
        (metrics.deviance, theirs.mean_poisson_deviance),
        (losses.Absolute(), theirs.mean_absolute_error),
        (losses.Tweedie(1.5), lambda y, mean: theirs.mean_tweedie_deviance(y, mean, power=1.5) / 2),
        (lambda y, z: z, lambda y, mean: np.log(mean).mean()),
    ],
    ids=["squared", "absolute", "r2", "deviance", "a loss of the mean", "a loss of its logarithm", "the user's own"],
)
def test_a_count_model_is_scored_by_its_mean(metric, expected):
    risk = aj.alo(POISSON, X, COUNTS)
    assert_allclose(risk.score(metric), expected(COUNTS, np.exp(risk.predictions)))


@thorough
@pytest.mark.parametrize("columns", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_every_estimator_and_search_scores_the_mean(columns):
    def by_hand(y, z):
        return (y - jnp.exp(z)) ** 2

    calls = [
        lambda **given: aj.alo(POISSON, columns, COUNTS, **given).value,
        lambda **given: aj.kfold(POISSON, columns, COUNTS, **given).value,
        lambda **given: aj.tune(POISSON, columns, COUNTS, **given).model.penalty.strength,
    ]
    if columns is X:
        calls += [
            lambda **given: aj.grid([POISSON], X, COUNTS, **given).risks,
            lambda **given: aj.learning_curve(POISSON, X, COUNTS, sizes=[30], bags=2, **given).risks,
        ]
    for call in calls:
        assert_allclose(call(metric=metrics.squared_error), call(metric=by_hand), rtol=1e-6)


def test_a_least_squares_fit_to_classes_predicts_probabilities():
    risk = aj.alo(ridge(), X, BINARY)
    chance = np.clip(risk.predictions, 0, 1)
    assert_allclose(risk.score(metrics.error_rate), np.mean((chance > 0.5) != BINARY))
    assert_allclose(risk.score(metrics.brier), theirs.brier_score_loss(BINARY, chance))
    assert_allclose(risk.score(metrics.auc), theirs.roc_auc_score(BINARY, risk.predictions))


@pytest.mark.parametrize(
    "loss, y, mean",
    [
        (poisson, COUNTS, np.exp),
        (lambda y, z: y * jnp.exp(-z) + z, COUNTS + 1, np.exp),
        (lambda y, z: jax.nn.softplus((1 - 2 * y) * z), BINARY, special.expit),
        (lambda y, z: 0.9 * (y - z) + jax.nn.softplus(z - y), COUNTS, np.asarray),
        (
            losses.Custom(lambda y, z, s: s[0] + jnp.exp(-s[0]) * (jnp.log(y) - z) ** 2, shared=[0.0]),
            COUNTS + 1,
            np.exp,
        ),
    ],
    ids=["poisson", "gamma", "logistic", "smoothed quantile", "shared"],
)
def test_the_mean_of_a_plain_function_follows_from_its_slope(loss, y, mean):
    risk = pickle.loads(pickle.dumps(aj.kfold(ridge(3.0, loss), X, y, folds=3, metric=metrics.r2)))
    assert_allclose(risk.value, theirs.r2_score(y, mean(risk.predictions)))
    assert_allclose(risk.score(metrics.absolute_error), theirs.mean_absolute_error(y, mean(risk.predictions)))
    assert_allclose(risk.fit.predict_mean(X), mean(risk.fit.predict(X)))


TARGETS = np.stack([COUNTS, COUNTS[::-1]], axis=1)


def of_two(fn):
    return ridge(3.0, losses.Custom(fn, outputs=2))


def test_the_means_of_several_outputs_follow_from_their_slopes():
    model = of_two(lambda y, z: poisson(y, z).sum())
    risk = aj.alo(model, X, TARGETS, metric=metrics.r2)
    assert_allclose(risk.value, theirs.r2_score(TARGETS, np.exp(risk.predictions)))
    each = [aj.prediction_interval(ridge(3.0, losses.Poisson()), X, y, X[:9], tol=None) for y in TARGETS.T]
    assert_allclose(aj.prediction_interval(model, X, TARGETS, X[:9], tol=None), np.stack(each, axis=-1), atol=1e-6)


def test_correlated_errors_leave_z_on_the_scale_of_y():
    risk = aj.alo(of_two(lambda y, z: (y - z) @ jnp.array([[9, -2.9], [-2.9, 1]]) @ (y - z)), X, TARGETS)
    assert_allclose(risk.score(metrics.r2), theirs.r2_score(TARGETS, risk.predictions))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, z: (y[0] - z[0]) ** 2 + poisson(y[1], z[1]),
        lambda y, z: -y @ jax.nn.log_softmax(z),
        lambda y, z: (y[1] + 1) * (z[1] + (y[0] - z[0]) ** 2 * jnp.exp(-z[1])),
    ],
    ids=["two links", "softmax", "a mean and a variance"],
)
def test_unknown_means_of_several_outputs_are_asked_for(loss):
    with pytest.raises(ValueError, match="mean of y is unknown"):
        aj.alo(of_two(loss), X, TARGETS, metric=metrics.r2)
    with pytest.raises(ValueError, match="mean of y is unknown"):
        aj.prediction_interval(of_two(loss), X, TARGETS, X[:9], tol=None)


def test_one_z_is_not_the_mean_of_several_labels():
    def exposed(y, z):
        assert y.shape == (2,)
        return (1 + y[1]) * jnp.exp(z) - y[0] * z

    with pytest.raises(ValueError, match="takes one label per row"):
        aj.alo(ridge(3.0, exposed), X, TARGETS).score(metrics.r2)
    with pytest.raises(ValueError, match="one output for each target"):
        aj.prediction_interval(ridge(3.0, exposed), X, TARGETS, X[:9])


def test_an_unknown_mean_is_asked_for():
    risk = aj.alo(ridge(3.0, probit), X, BINARY)
    assert_allclose(risk.score(metrics.error_rate), np.mean((risk.predictions > 0) != BINARY))
    for call in (lambda: risk.score(metrics.r2), lambda: risk.fit.predict_mean(X)):
        with pytest.raises(ValueError, match="mean of y is unknown"):
            call()


@thorough
def test_the_mean_of_a_plain_function_is_found_under_jit():
    def explained(factor):
        model = ridge(3.0, lambda y, z: factor * poisson(y, z))
        return aj.alo(model, X, COUNTS, metric=metrics.r2, uncertainty=False).value

    assert_allclose(jax.jit(explained)(1.0), aj.alo(POISSON, X, COUNTS, metric=metrics.r2).value)


@thorough
def test_a_users_loss_is_converted_by_its_mean():
    plain = aj.alo(ridge(3.0, logistic), X, BINARY)
    assert_allclose(plain.score(metrics.log_loss), plain.value)
    assert_allclose(plain.fit.predict_mean(X), special.expit(plain.fit.predict(X)))
    declared = aj.alo(ridge(3.0, losses.Custom(probit, mean=jax.scipy.stats.norm.cdf)), X, BINARY)
    assert_allclose(declared.score(metrics.log_loss), declared.value)
    assert_allclose(declared.fit.predict_mean(X), stats.norm.cdf(declared.fit.predict(X)))


@thorough
def test_a_mean_may_be_one_of_several_outputs():
    def gaussian(y, z):
        return z[1] + ((y - z[0]) * jnp.exp(-z[1])) ** 2 / 2

    X, y = draw((400, 8))
    risk = aj.alo(ridge(30.0, losses.Custom(gaussian, outputs=2, mean=lambda z: z[0])), X, y, metric=metrics.r2)
    assert_allclose(risk.value, theirs.r2_score(y, risk.predictions[:, 0]))
    assert_allclose(risk.fit.predict_mean(X), risk.fit.predict(X)[:, 0])


@pytest.mark.parametrize("metric", [metrics.squared_error, metrics.log_loss, metrics.brier, losses.Logistic()])
@pytest.mark.parametrize("loss", [losses.Hinge(), losses.SquaredHinge()])
def test_a_margin_is_not_taken_for_a_probability(loss, metric):
    with pytest.raises(ValueError, match="cannot score margins"):
        aj.alo(ridge(1.0, loss), X, BINARY, metric=metric)


def test_a_loss_that_scores_checks_the_labels():
    with pytest.raises(ValueError, match="0 or 1 for the metric Logistic"):
        aj.alo(POISSON, X, COUNTS, metric=losses.Logistic())


def test_the_predicted_mean_is_scikit_learns():
    expected = PoissonRegressor(alpha=3 / 60, solver="newton-cholesky", tol=1e-12).fit(X, COUNTS).predict(X)
    fit = pickle.loads(pickle.dumps(aj.alo(POISSON, X, COUNTS).fit))
    assert_allclose(fit.predict_mean(X), expected, rtol=1e-7)
    assert_allclose(fit.predict_mean(sparse.csr_array(X), offset=np.log(2)), 2 * expected, rtol=1e-7)


@thorough
def test_the_mean_of_classes_is_their_probabilities():
    three = aj.fit(ridge(3.0, losses.Multinomial(3)), X, np.minimum(COUNTS, 2))
    assert_allclose(three.predict_mean(X), special.softmax(np.asarray(three.predict(X)), axis=1))
    stack = jax.vmap(lambda strength: aj.fit(ridge(strength, losses.Logistic()), X, BINARY))(jnp.array([1.0, 9.0]))
    assert_allclose(stack.predict_mean(X), special.expit(stack.predict(X)))
    with pytest.raises(ValueError, match="margin has no mean"):
        aj.fit(ridge(1.0, losses.SquaredHinge()), X, BINARY).predict_mean(X)


@thorough
def test_the_deviance_can_be_had_after_any_metric():
    model = ridge(3.0, losses.Tweedie(1.3))
    risk = aj.alo(model, X, COUNTS, metric=metrics.absolute_error)
    expected = theirs.mean_tweedie_deviance(COUNTS, np.exp(risk.predictions), power=1.3)
    assert_allclose(pickle.loads(pickle.dumps(risk)).score(metrics.deviance), expected)
    traced = jax.jit(lambda model: aj.alo(model, X, COUNTS, metric=metrics.deviance).score(metrics.deviance))
    assert_allclose(traced(model), expected)
    own = aj.alo(ridge(3.0, lambda y, z: poisson(y, z)), X, COUNTS, metric=metrics.absolute_error)
    assert_allclose(own.score(metrics.deviance), np.mean(poisson(COUNTS, own.predictions)))
    with pytest.raises(ValueError, match="stored without its loss"):
        pickle.loads(pickle.dumps(own)).score(metrics.deviance)


def test_the_deviances_of_different_losses_are_not_compared():
    with pytest.raises(ValueError, match="different losses"):
        aj.compare(POISSON, ridge(), X, COUNTS, metric=metrics.deviance)


@pytest.mark.parametrize(
    "call",
    [
        lambda *data, **given: aj.alo(*data, **given).fit,
        pytest.param(aj.fit, marks=thorough),
        pytest.param(lambda *data, **given: aj.tune(*data, **given).fit, marks=thorough),
        pytest.param(lambda *data, **given: aj.nested(*data, folds=2, **given).fit, marks=thorough),
        pytest.param(lambda *data, **given: aj.monotonize(*data, sizes=[40], bags=1, **given), marks=thorough),
        pytest.param(
            lambda model, X, y, offset: jax.jit(lambda offset: aj.fit(model, X, y, offset=offset))(offset),
            marks=thorough,
        ),
    ],
)
def test_a_fit_with_an_offset_asks_for_one(call):
    offset = extras(60)["offset"]
    fit = call(POISSON, X, COUNTS, offset=offset)
    for columns in (X, sparse.csr_array(X)):
        with pytest.raises(ValueError, match=r"fitted with an offset.*offset=0"):
            pickle.loads(pickle.dumps(fit)).predict(columns)
        assert_allclose(fit.predict(columns, offset=0), X @ fit.coef + fit.intercept)
        assert_allclose(fit.predict(columns, offset), X @ fit.coef + fit.intercept + offset)


def test_an_offset_of_zeros_is_none():
    assert_allclose(aj.alo(POISSON, X, COUNTS, offset=0).fit.predict(X), aj.alo(POISSON, X, COUNTS).fit.predict(X))


def test_rescoring_by_auc_warns_where_estimating_by_it_would():
    flat = aj.alo(ridge(1e7, losses.Logistic()), X, BINARY)
    assert flat.reliable
    with pytest.warns(aj.ReliabilityWarning, match="pooled AUC is biased low"):
        assert flat.score(metrics.auc) == 0
    assert aj.alo(ridge(3.0, losses.Logistic()), *draw((400, 8), "binary")).score(metrics.auc) > 0.6


@pytest.mark.parametrize("module", [losses, penalties])
def test_no_built_in_loss_or_penalty_can_be_inherited_from(module):
    for name in module.__all__:
        with pytest.raises(TypeError, match=f"Mine cannot inherit from {name}"):
            type("Mine", (getattr(module, name),), {})


def test_the_deviance_of_a_search_is_that_of_the_tuned_loss():
    model = aj.Model(losses.Huber(1.0), penalties.Ridge(1.0))
    X, y = draw()
    tuned = aj.tune(model, X, y, over=lambda m: m.loss.delta, metric=metrics.squared_error)
    assert tuned.model.loss.delta != 1
    assert_allclose(tuned.risk.score(metrics.deviance), aj.alo(tuned.model, X, y).value, rtol=1e-5)


def test_a_regressor_whose_loss_has_no_mean_predicts_z():
    X, y = draw(kind="binary")
    fitted = ALORegressor(losses.SquaredHinge(), over=False).fit(X, y)
    assert_allclose(fitted.predict(X), X @ fitted.coef_ + fitted.intercept_)

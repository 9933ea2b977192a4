"""Intervals: skewed errors, a metric's range, rows in time order, and ALO's own error."""

import io
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from reference import draw, halls_interval, ridge
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit

import alojax as aj
from alojax import losses, metrics

NOTHING = aj.Model(losses.Squared(), intercept=False)
FORWARD = TimeSeriesSplit(4, test_size=10, gap=2)


def of_errors(errors, **options):
    """A risk whose held-out errors are these, since there is nothing to fit."""
    return aj.alo(NOTHING, np.zeros((len(errors), 1)), errors, **options)


def block_means(risk):
    return np.asarray(risk.pointwise)[20:].reshape(10, 4).mean(axis=1)


@pytest.mark.parametrize("rows", [12, 1000])
def test_the_interval_is_halls(rows):
    errors = np.random.default_rng(0).normal(size=rows)
    assert_allclose(of_errors(errors).interval(0.9), halls_interval(errors**2, level=0.9), rtol=1e-6)


def test_skewed_errors_are_covered_where_a_symmetric_interval_fails():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        risk = of_errors(rng.exponential(size=50) - 1, weights=rng.uniform(0.5, 2, 50))
        low, high = risk.interval()
        found.append([low < 1 < high, abs(float(risk.value) - 1) < 1.96 * float(risk.se)])
    ours, symmetric = np.mean(found, axis=0)
    assert ours > 0.88 and symmetric < 0.84


@pytest.mark.parametrize("target", ["fitted", "average"])
def test_frequency_weights_give_the_interval_of_repeated_rows(target):
    (X, y), counts = draw(), np.arange(60) % 4
    repeated = aj.alo(ridge(5.0), np.repeat(X, counts, 0), np.repeat(y, counts))
    risk = aj.alo(ridge(5.0), X, y, weights=counts, frequency=True)
    assert_allclose(risk.interval(target=target), repeated.interval(target=target))


def test_an_interval_keeps_the_sign_that_the_metric_has():
    errors = np.array([0.1, 0.2, 0.1, 3.0])
    assert halls_interval(errors**2)[0] < 0
    assert of_errors(errors).interval()[0] == 0
    assert of_errors(errors, metric=lambda y, z: (y - z) ** 2).interval()[0] == 0
    assert of_errors(errors, metric=lambda y, z: -((y - z) ** 2)).interval()[1] == 0
    signed = of_errors(errors, metric=lambda y, z: (y - z) ** 2 - 1)
    assert_allclose(signed.interval(), halls_interval(errors**2 - 1))


@pytest.mark.parametrize("wrong", [0, 1, 19, 20])
def test_an_error_rate_stays_between_0_and_1_and_is_never_certain(wrong):
    low, high = of_errors(1.0 * (np.arange(20) < wrong), metric=metrics.error_rate).interval()
    assert 0 <= low < high <= 1 and low <= wrong / 20 <= high
    if wrong in (0, 20):
        assert_allclose([low, high], scipy.stats.binomtest(wrong, 20).proportion_ci())


def test_a_difference_is_widened_only_towards_its_skew():
    rng, test = np.random.default_rng(0), np.arange(200) % 2 == 0
    X = rng.lognormal(size=(200, 1))
    y, split = X[:, 0] + rng.normal(size=200), partial(aj.holdout, test=test)
    found = aj.compare(ridge(1e6), ridge(), X, y, estimator=split)
    rows = np.asarray(split(ridge(1e6), X, y).pointwise - split(ridge(), X, y).pointwise)[test]
    low, high = found.interval()
    assert_allclose(low, rows.mean() - scipy.stats.norm.ppf(0.975) * scipy.stats.sem(rows))
    # A difference of rows takes the normal quantile, which is Student's at a lower level.
    level = 2 * scipy.stats.t(99).cdf(scipy.stats.norm.ppf(0.975)) - 1
    assert_allclose(high, halls_interval(rows, level=level)[1])
    assert_allclose(aj.compare(ridge(), ridge(1e6), X, y, estimator=split).interval(), (-high, -low))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_a_material_error_of_alo_widens_the_interval():
    risk = of_errors(np.random.default_rng(0).normal(size=200))

    def off_by(error):
        return eqx.tree_at(lambda risk: risk._diagnostics.error, risk, jnp.array(error)).interval()

    assert off_by(0.01) == risk.interval() and off_by(np.inf) == (0, np.inf)
    low, high = off_by(0.5)
    assert low < 0.5 * risk.value and high > 1.5 * risk.value

    X, y = draw((40, 30), "binary")
    weak, strong = (ridge(strength, losses.Logistic()) for strength in (1e-4, 100.0))
    quick, exact = (aj.compare(weak, strong, X, y, estimator=each) for each in (aj.alo, aj.loo))
    assert not quick.reliable and quick.interval()[0] < exact.value < quick.interval()[1]


@pytest.mark.parametrize("model", [ridge(5.0), Ridge(5.0)], ids=["model", "black box"])
@pytest.mark.parametrize("estimator", [partial(aj.kfold, folds=FORWARD), partial(aj.holdout, test=np.arange(60) >= 20)])
def test_in_time_order_ten_blocks_are_the_observations(model, estimator):
    (X, y), estimator = draw(), partial(estimator, metric=metrics.squared_error)
    risk, other = estimator(model, X, y), estimator(ridge(50.0), X, y)
    assert_allclose(risk.se, scipy.stats.sem(block_means(risk)))
    assert_allclose(risk.interval(), halls_interval(block_means(risk)))
    assert "10 blocks in time order" in repr(risk)
    difference = aj.compare(model, ridge(50.0), X, y, estimator=estimator)
    assert_allclose(difference.se, scipy.stats.sem(block_means(risk) - block_means(other)))
    assert np.ptp(np.array(difference.interval())) >= 2 * 2.262 * difference.se


def test_blocks_follow_the_rows_whatever_the_order_of_the_folds_and_the_names_of_groups():
    X, y = draw()
    risk, names = aj.kfold(ridge(), X, y, folds=FORWARD), np.random.default_rng(0).permutation(30).repeat(2)
    backwards = list(FORWARD.split(X))[::-1]
    for options in ({}, {"groups": names}, {"weights": np.ones(60), "frequency": True}):
        found = aj.kfold(ridge(), X, y, folds=backwards, **options)
        assert_allclose([found.se, *found.interval()], [risk.se, *risk.interval()])
        if "groups" not in options:  # with them, the effects of the training rows are summed by group
            assert_allclose(found.interval(target="average"), risk.interval(target="average"))


def test_rows_of_no_weight_make_no_block_and_few_rows_are_their_own():
    (X, y), weights = draw(), 1.0 * (np.arange(60) < 40)
    risk = aj.holdout(ridge(), X, y, test=np.arange(60) >= 20, weights=weights)
    assert_allclose(risk.se, scipy.stats.sem(np.asarray(risk.pointwise)[20:40].reshape(10, 2).mean(axis=1)))
    few = aj.holdout(ridge(), X, y, test=np.arange(60) >= 54)
    assert_allclose(few.interval(), np.maximum(halls_interval(np.asarray(few.pointwise)[54:]), 0))


def test_folds_that_train_on_later_rows_are_not_in_time_order():
    assert "time order" not in repr(aj.kfold(ridge(), *draw(), folds=KFold(3)))


def test_a_risk_in_time_order_has_the_arrays_of_any_other():
    """So the Equinox files of release 0.2, which knew no blocks, still fit it."""
    (X, y), file = draw(), io.BytesIO()
    eqx.tree_serialise_leaves(file, aj.kfold(ridge(), X, y, folds=4))
    eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), aj.kfold(ridge(), X, y, folds=FORWARD))


@pytest.mark.parametrize(
    "estimator",
    [
        partial(aj.alo, weights=np.arange(60) % 3, frequency=True),
        pytest.param(partial(aj.kfold, folds=FORWARD), marks=pytest.mark.thorough),
        pytest.param(
            partial(aj.kfold, folds=list(FORWARD.split(np.zeros(60))), groups=np.arange(60) // 2),
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["frequency", "time order", "groups in time order"],
)
def test_transformations_give_the_hosts_intervals(estimator):
    X, y = draw()

    def both(y):
        risk = estimator(ridge(5.0), X, y)
        return risk, risk.interval()

    risks, within = jax.jit(jax.vmap(both))(np.stack([y, y**2]))
    (first, expected), (_, second) = both(y), both(y**2)
    assert_allclose([within, risks.interval()], [np.transpose([expected, second])] * 2)
    assert jax.tree.structure(risks) == jax.tree.structure(first)

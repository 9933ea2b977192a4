"""Tuning many hyperparameters, against searches that use no gradient, and against fresh rows."""

import contextlib
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from numpy.testing import assert_allclose
from reference import WIDE, counted, draw, extras, lasso, ridge, with_ones
from sklearn.model_selection import TimeSeriesSplit

import alojax as aj
from alojax import kernels, losses, metrics, penalties
from alojax._backend.choice import backend_for, running_on
from alojax._cv.estimator import as_estimator
from alojax._tuning.joint import objective
from alojax._tuning.joint.space import as_space

HALVES = np.arange(8) // 4


def factors(model):
    return model.penalty.factors


def banded(values=None, loss=None):
    return aj.Model(loss or losses.Squared(), penalties.Ridge(1.0, values, groups=HALVES))


def closed_form(X, y, diagonal):
    A = with_ones(X)
    hat = A @ np.linalg.solve(A.T @ A + np.diag(np.r_[diagonal, 0]), A.T)
    return np.mean(((y - hat @ y) / (1 - np.diag(hat))) ** 2)


def least(risk, size):
    return scipy.optimize.minimize(lambda logs: risk(np.exp(logs)), np.ones(size), method="Nelder-Mead").fun


def true_risk(tuned, truth):
    return 1 + np.sum((tuned.fit.coef - truth) ** 2) + tuned.fit.intercept**2


class Softened(eqx.Module):
    width: float

    def __call__(self, y, z):
        return self.width * jnp.sqrt(self.width**2 + (y - z) ** 2)


class Turned(eqx.Module):
    """A kernel of low rank, whose range changes with its weights."""

    weights: jax.Array

    def __call__(self, a, b):
        return jnp.tanh(self.weights @ a) @ jnp.tanh(self.weights @ b)


@contextlib.contextmanager
def searching(model, over, X, y, estimator=aj.alo, **options):
    """The objective of a search on the host, and a position away from its origin."""
    with running_on(backend_for()):
        estimator = as_estimator(estimator, X, y, **options)
        space = as_space(model, over, X.shape[1])
        position = 0.3 * np.random.default_rng(0).normal(size=len(space.zero()))
        yield objective.as_objective(space, estimator, estimator.checked(model, X, y).data), position


def everything(model):
    return jax.tree.leaves(model)


def gradient_cases():
    rng = np.random.default_rng(0)
    root, counts = rng.normal(size=(8, 8)), {"weights": np.arange(60) % 4, "frequency": True}
    summed = penalties.Quadratic(0.5, root @ root.T) + penalties.Ridge(2.0, [1.0, 3.0], groups=HALVES)
    wide = np.arange(50) / 10
    cases = {
        "sum": (aj.Model(losses.Logistic(), summed), draw(kind="binary"), counts),
        "loss": (banded([1.0, 2.0], Softened(2.0)), draw(), extras(60) | {"metric": metrics.absolute_error}),
        "wide": (aj.Model(losses.Logistic(), penalties.Ridge(3.0, wide)), draw(WIDE, kind="binary"), {}),
        "interpolation": (aj.Model(losses.Squared(), penalties.Ridge(1e-12, wide + 0.1)), draw(WIDE), {}),
        "kernel": (aj.Model(losses.Logistic(), penalties.Ridge(), kernel=kernels.Rbf(3.0)), draw(kind="binary"), {}),
        "low rank": (aj.Model(losses.Squared(), penalties.Ridge(), kernel=Turned(jnp.array(root[:3]))), draw(), {}),
        "pooled": (
            aj.Model(losses.Squared(), penalties.Ridge(1.0, HALVES), intercept=False),
            draw(),
            {"metric": metrics.r2},
        ),
    }
    return [pytest.param(*case, id=name) for name, case in cases.items()]


@pytest.mark.parametrize("model, data, options", gradient_cases())
def test_the_gradient_on_the_host_is_the_risks(model, data, options, monkeypatch):
    monkeypatch.delattr(objective, "_gradient_at")
    with searching(model, everything, *data, **options) as (risk, position):
        found, heading = risk.at(position), np.random.default_rng(1).normal(size=len(position))
        ahead, behind = (
            aj.alo(risk.space.model(position + h * heading), *data, **options).value for h in (1e-4, -1e-4)
        )
    sign = -1 if options.get("metric") is metrics.r2 else 1
    assert_allclose(sign * found.trial.cost, (ahead + behind) / 2, rtol=1e-6)
    assert_allclose(sign * found.slope @ heading, (ahead - behind) / 2e-4, rtol=1e-5)


def fold_cases():
    """Those that the adjoint takes, and then those that JAX does."""
    (X, y), thirds = draw(), partial(aj.kfold, folds=3)
    yield from (
        pytest.param(*case.values, thirds, id=case.id) for case in gradient_cases() if case.id != "interpolation"
    )
    scaled = aj.Model(losses.Squared(), banded().penalty, standardize=True)
    yield pytest.param(scaled, (X, y), extras(60), partial(thirds, rescale=True), id="rescaled")
    yield pytest.param(banded(), (X, y), {}, aj.holdout, id="holdout")
    yield pytest.param(banded(), (X, y), {}, partial(aj.kfold, folds=TimeSeriesSplit(3, gap=2)), id="in time")
    others = {
        "lasso": (aj.Model(losses.Squared(), penalties.Lasso(5.0, [1.0, 2.0], groups=HALVES)), y),
        "classes": (banded(loss=losses.Multinomial(3)), np.digitize(y, [-1, 1])),
        "cox": (banded(loss=losses.Cox()), np.c_[np.exp(-y), np.arange(60) % 4 > 0]),
        "weibull": (banded(loss=losses.Weibull()), np.c_[np.exp(-y), np.arange(60) % 4 > 0]),
    }
    for name, (model, labels) in others.items():
        yield pytest.param(model, (X, labels), {}, thirds, id=name, marks=pytest.mark.thorough)


@pytest.mark.parametrize("model, data, options, estimator", list(fold_cases()))
def test_the_gradient_by_folds_is_the_risks(model, data, options, estimator, monkeypatch):
    monkeypatch.delattr(objective, "_whole_gradient")
    with searching(model, everything, *data, estimator, **options) as (risk, position):
        found, heading = risk.at(position), np.random.default_rng(1).normal(size=len(position))
        ahead, behind = (
            estimator(risk.space.model(position + h * heading), *data, **options, uncertainty=False).value
            for h in (1e-4, -1e-4)
        )
    sign = -1 if options.get("metric") is metrics.r2 else 1
    assert_allclose(sign * found.trial.cost, (ahead + behind) / 2, rtol=1e-6)
    assert_allclose(sign * found.slope @ heading, (ahead - behind) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize("model, data, options", [case for case in gradient_cases() if case.id != "interpolation"])
@pytest.mark.thorough
def test_the_gradient_on_the_host_is_jaxs(model, data, options):
    with searching(model, everything, *data, **options) as (risk, position):
        found, moved = risk.at(position), risk.space.model(position)
    by_leaf = jax.tree.leaves(jax.jit(jax.grad(lambda model: aj.alo(model, *data, **options).value))(moved))
    expected = risk.space.gradient(position, [np.asarray(by_leaf[at]) for at in risk.space.positions])
    assert_allclose(found.slope, -expected if options.get("metric") is metrics.r2 else expected, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    "model, data, options",
    [
        (
            aj.Model(losses.Squared(), penalties.Ridge(3.0, np.arange(50) % 5.0)),
            draw(WIDE),
            {"groups": np.arange(20) // 2},
        ),
        (
            aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(3.0)),
            draw(),
            {"groups": np.arange(60) // 2},
        ),
    ],
    ids=["wide", "kernel"],
)
@pytest.mark.thorough
def test_jax_differentiates_at_the_hosts_solution(model, data, options):
    with searching(model, everything, *data, **options) as (risk, position):
        found, heading = risk.at(position), np.random.default_rng(1).normal(size=len(position))
        ahead, behind = (
            aj.alo(risk.space.model(position + h * heading), *data, **options).value for h in (1e-4, -1e-4)
        )
    assert_allclose(found.slope @ heading, (ahead - behind) / 2e-4, rtol=1e-5)


def test_a_search_of_the_penalty_compiles_nothing_for_a_new_shape():
    (X, y), model = draw(kind="binary"), ridge(loss=losses.Logistic())
    aj.tune(model, X, y, over=factors, steps=3)
    with counted() as counts:
        aj.tune(model, X[:53, :7], y[:53], over=factors, steps=3)
        aj.tune(model, X[:52, :7], y[:52], over=factors, steps=3, estimator=partial(aj.kfold, folds=3))
        aj.nested(model, X[:51, :6], y[:51], over=factors, steps=3, folds=2)
        aj.grid(aj.product(model, strength=[1, 2]), X[:49, :5], y[:49])
    assert not counts.programs


def test_an_optimizer_is_compiled_once():
    aj.tune(banded(), *draw(), over=factors)
    with counted() as counts:
        tuned = aj.tune(banded(), *draw(), over=factors, optimizer=optax.adam(0.01), steps=30)
    assert len(tuned.history["risk"]) > 30 and counts.programs <= 2


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        optax.adam(0.3),
        pytest.param(optax.lbfgs(), marks=pytest.mark.thorough),
        optax.adam(optax.warmup_constant_schedule(0, 0.3, 10)),
        optax.adam(optax.linear_schedule(0, 0.3, 1, transition_begin=40)),
        optax.MultiSteps(optax.adam(0.3), 2),
    ],
    ids=["default", "adam", "l-bfgs", "warm-up", "late start", "gathered gradients"],
)
def test_a_penalty_per_group_reaches_the_least_risk(optimizer):
    X, y = draw()
    tuned = aj.tune(banded(), X, y, over=factors, optimizer=optimizer, steps=400)
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)
    assert_allclose(tuned.risk.value, closed_form(X, y, np.asarray(factors(tuned.model))[HALVES]))
    assert tuned.model.penalty.strength == 1 and "optimistic by about" in repr(tuned)
    values, risks = tuned.history["values"], tuned.history["risk"]
    assert_allclose(risks[-1], closed_form(X, y, values[-1][HALVES]))
    assert_allclose(risks[0], aj.tune(ridge(), X, y).risk.value, rtol=1e-6)


@pytest.mark.thorough
def test_the_jax_backend_reaches_it_too(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    X, y = draw()
    tuned = aj.tune(banded(), X, y, over=factors, uncertainty=False)
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)


def test_the_terms_of_a_sum_stand_for_their_strengths():
    (X, y), first, second = draw(), np.diag(1.0 - HALVES), np.diag(1.0 * HALVES)
    model = aj.Model(losses.Squared(), penalties.Quadratic(1.0, first) + penalties.Quadratic(1.0, second))
    tuned = aj.tune(model, X, y, over=lambda model: model.penalty.parts)
    assert tuned.history["values"].shape[1] == 2
    assert_allclose([part.matrix for part in tuned.model.penalty.parts], [first, second])
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)


def test_another_estimator_can_be_descended():
    (X, y), folded = draw(), partial(aj.kfold, folds=np.arange(60) % 3, uncertainty=False)
    tuned = aj.tune(banded(), X, y, over=factors, estimator=folded)
    assert_allclose(tuned.risk.value, least(lambda values: float(folded(banded(values), X, y).value), 2), rtol=2e-4)


def test_wide_data_keeps_a_free_column():
    X = draw(WIDE)[0]
    model, y = aj.Model(losses.Squared(), penalties.Ridge(1.0, np.arange(50) > 0)), X[:, 0] + 3 * X[:, 1]
    tuned = aj.tune(model, X, y + np.random.default_rng(1).normal(size=20) / 10, over=factors, steps=2)
    found = factors(tuned.model)
    assert found[0] == 0 and (found[1:] > 0).all() and found[1] < found[2:].min() / 10 and not tuned.converged


def test_a_losss_own_parameter_needs_a_fixed_metric():
    X, y = draw()
    y, model = y + 30 * (np.arange(60) % 15 == 0), aj.Model(Softened(20.0), penalties.Ridge(1.0))
    with pytest.raises(ValueError, match=r"loss\.width.*fixed metric"):
        aj.tune(model, X, y, over=lambda model: model.loss.width)
    tuned = aj.tune(model, X, y, over=lambda model: model.loss.width, metric=metrics.absolute_error)
    assert 0 < tuned.model.loss.width < 3 and tuned.model.penalty.strength == 1
    assert tuned.risk.value < 0.8 * tuned.history["risk"][0]


@pytest.mark.parametrize("length", [2.0, 1e-9, 1e5])
def test_a_kernels_length_is_found_even_from_a_plateau(length):
    X = np.linspace(-3, 3, 60)[:, None]
    y = np.sin(3 * X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=60)
    model = aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf(length))
    tuned = aj.tune(model, X, y, over=lambda model: (model.penalty, model.kernel))
    assert np.mean((tuned.fit.predict(X + 0.03) - np.sin(3 * X[:, 0] + 0.09)) ** 2) < 0.005


def test_the_units_of_x_and_y_do_not_matter():
    X, y = draw()
    plain, scaled = (aj.tune(banded(), X * scales, y, over=factors).risk.value for scales in (1, 1e4**HALVES))
    assert_allclose(scaled, plain, rtol=1e-3)
    y, model = y + 30 * (np.arange(60) % 15 == 0), ridge(loss=losses.Huber())
    tuned = aj.tune(model, X, y / 1e4, over=lambda m: (m.loss, m.penalty), metric=metrics.absolute_error)
    assert tuned.model.loss.delta < 3e-4 and tuned.risk.value < 0.8 * tuned.history["risk"][0]


class Named(eqx.Module):
    scales: jax.Array
    name: str = "halves"

    def __call__(self, coef):
        return self.scales[HALVES] @ coef**2 / 2


def test_a_users_penalty_is_tuned_whatever_else_it_holds():
    (X, y), model = draw(), aj.Model(losses.Squared(), Named(jnp.ones(2)))
    tuned = aj.tune(model, X, y, over=lambda model: model.penalty)
    assert_allclose(tuned.risk.value, least(lambda values: closed_form(X, y, values[HALVES]), 2), rtol=2e-4)


def test_a_metric_with_steps_is_searched_by_its_values():
    X, y = draw(kind="binary")
    given = {"metric": metrics.error_rate, "uncertainty": False}
    tuned = aj.tune(banded(loss=losses.Logistic()), X, y, over=factors, **given)
    assert len(np.unique(tuned.history["risk"])) > 1 and tuned.risk.value == tuned.history["risk"].min()


@pytest.mark.parametrize(
    "penalty, over, nonzero, gain",
    [
        pytest.param(
            penalties.ElasticNet(),
            lambda model: (model.penalty.strength, model.penalty.l1_ratio),
            40,
            0.99,
            marks=pytest.mark.thorough,
        ),
        (penalties.Lasso(), factors, 4, 1.0),
        (penalties.Lasso(), factors, 40, 1.01),
    ],
)
@pytest.mark.filterwarnings("ignore:The best strength")
def test_sparse_penalties_are_no_worse_on_fresh_rows_than_one_strength(penalty, over, nonzero, gain):
    model, truth, ratios = aj.Model(losses.Squared(), penalty), 1.5 / nonzero**0.5 * (np.arange(40) < nonzero), []
    for rng in map(np.random.default_rng, range(3)):
        X = rng.normal(size=(80, 40))
        y = X @ truth + rng.normal(size=80)
        ratios.append(np.divide(*(true_risk(aj.tune(model, X, y, over=each), truth) for each in (over, None))))
    assert np.mean(ratios) < gain


@pytest.mark.parametrize(
    "model, options, message",
    [
        (ridge(), {"over": lambda model: model.kernel.length}, "could not be applied"),
        (ridge(), {"over": lambda model: model.intercept}, "fixed"),
        (banded(), {"over": lambda model: model.penalty.factors[0]}, "whole leaves"),
        (ridge(0.0), {"over": factors}, "strength is 0"),
        (banded(), {"over": factors, "optimizer": "adam"}, "from optax"),
        (banded(), {"over": factors, "optimizer": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "plain vector"),
        (banded([1, 2, 3]), {}, "2 groups"),
        (ridge(), {"over": factors, "estimator": partial(aj.loo, tol=0.01)}, "no gradient"),
        (lasso(), {"steps": 0}, "steps"),
    ],
)
def test_bad_searches(model, options, message):
    with pytest.raises(ValueError, match=message):
        aj.tune(model, *draw(), **options)

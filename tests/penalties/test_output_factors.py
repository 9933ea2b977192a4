"""A factor for each column and output, against one fit per target and against a penalty written as a function."""

import jax
import numpy as np
import pandas as pd
import pytest
from reference import approx

import alojax as aj
from alojax import losses, penalties

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 200))
Y = X[:, :2] @ [[1, 0], [0.5, -1]] + rng.normal(size=(40, 2))
FACTORS = rng.uniform(0.3, 3, (200, 2))
FACTORS[0, 1] = 0


@pytest.mark.parametrize(
    "penalty, columns",
    [
        (lambda factors: penalties.Ridge(3.0, factors), 5),
        (lambda factors: penalties.Ridge(3.0, factors), 45),
        (lambda factors: penalties.ElasticNet(12.0, 0.8, factors), 200),
        (lambda factors: penalties.Lasso(4.0, factors) + penalties.Ridge(), 5),
        (lambda factors: penalties.Lasso(4.0, factors) + penalties.FusedLasso(), 5),
        (lambda factors: penalties.Ridge(4.0, factors) + penalties.Quadratic(1.0, np.ones((5, 5))), 5),
    ],
)
@pytest.mark.filterwarnings("ignore:The risk is unreliable")
def test_targets_are_fitted_and_held_out_as_if_alone(penalty, columns):
    risk = aj.alo(aj.Model(losses.Squared(), penalty(FACTORS[:columns])), X[:, :columns], Y)
    for target in (0, 1):
        alone = aj.alo(aj.Model(losses.Squared(), penalty(FACTORS[:columns, target])), X[:, :columns], Y[:, target])
        assert np.asarray(risk.fit.coef)[:, target] == approx(np.asarray(alone.fit.coef), abs=1e-6)
        assert np.asarray(risk.predictions)[:, target] == approx(np.asarray(alone.predictions), abs=1e-5)


def test_classes_take_them_from_a_frame_by_name():
    frame, labels, factors = (
        pd.DataFrame(X[:, :3], columns=list("abc")),
        np.arange(40) % 3,
        1 + np.arange(9.0).reshape(3, 3),
    )
    named = pd.DataFrame(factors, list("abc"))[::-1]
    found = aj.loo(aj.Model(losses.Multinomial(3), penalties.Ridge(2.0, named)), frame, labels)
    right = aj.loo(aj.Model(losses.Multinomial(3), lambda b: (factors * b**2).sum()), frame, labels)
    assert np.asarray(found.predictions) == approx(np.asarray(right.predictions), abs=1e-7)


@pytest.mark.thorough
def test_each_target_is_tuned_to_its_own_strength():
    y = Y * [1, 0] + np.cos(np.arange(80.0) ** 2).reshape(40, 2) / 2
    model = aj.Model(losses.Squared(), penalties.Ridge(1.0, np.ones((1, 2)), groups=np.zeros(8)))
    alone = [aj.tune(aj.Model(losses.Squared(), penalties.Ridge()), X[:, :8], y[:, 0]).risk.value]
    alone += [aj.path(aj.Model(losses.Squared(), penalties.Ridge()), X[:, :8], y[:, 1]).risks.min()]
    assert aj.tune(model, X[:, :8], y, over="factors").risk.value == approx(np.mean(alone), rel=2e-3)


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"shape \(5, 3\).*\(5, 2\)"):
        aj.fit(aj.Model(losses.Squared(), penalties.Ridge(1.0, np.ones((5, 3)))), X[:, :5], Y)


MANY = np.random.default_rng(1)
TARGETS, BY_TARGET = X[:, :3] @ MANY.normal(size=(3, 6)) + MANY.normal(size=(40, 6)), MANY.lognormal(size=(200, 6))


@pytest.mark.parametrize(
    "estimator, given",
    [(aj.alo, {}), (aj.alo, {"groups": np.arange(40) // 4}), (aj.kfold, {"folds": 3, "metric": aj.metrics.r2})],
)
def test_many_targets_are_solved_in_turn_as_they_would_be_together(estimator, given, monkeypatch):
    factors, given = BY_TARGET[:12] * (BY_TARGET[:12] > 0.2), given | {"weights": 1 + np.arange(40) % 2}
    model = aj.Model(losses.Squared(), penalties.Ridge(3.0, factors))
    together = estimator(model, X[:, :12], TARGETS, **given)
    monkeypatch.setattr("alojax._model.targets._MOST_TOGETHER", 0)
    found = estimator(model, X[:, :12], TARGETS, **given)
    for field in ("value", "predictions", "pointwise", "influence", "leverage", "df", "refitted", "reliable"):
        if getattr(together, field) is None:
            assert getattr(found, field) is None
        else:
            np.testing.assert_allclose(getattr(found, field), getattr(together, field), rtol=1e-6, err_msg=field)
    np.testing.assert_allclose(found.fit.predict(X[:, :12]), together.fit.predict(X[:, :12]), atol=1e-8)
    assert together.se is None or float(found.se) == pytest.approx(float(together.se), rel=0.03)


@pytest.mark.parametrize("penalty", [penalties.Ridge, penalties.Lasso])
def test_many_wide_targets_are_fitted_in_turn(penalty):
    coef = aj.fit(aj.Model(losses.Squared(), penalty(3.0, BY_TARGET)), X, TARGETS).coef
    alone = aj.fit(aj.Model(losses.Squared(), penalty(3.0, BY_TARGET[:, 4])), X, TARGETS[:, 4]).coef
    np.testing.assert_allclose(coef[:, 4], alone, atol=1e-9)


def test_many_targets_are_tuned_in_turn(monkeypatch):
    model = aj.Model(losses.Squared(), penalties.Ridge(1.0, BY_TARGET[:2], groups=np.arange(12) > 2))
    together = aj.tune(model, X[:, :12], TARGETS)
    monkeypatch.setattr("alojax._model.targets._MOST_TOGETHER", 0)
    assert float(aj.tune(model, X[:, :12], TARGETS).risk.value) == pytest.approx(float(together.risk.value), rel=1e-3)
    own = aj.tune(model, X[:, :12], TARGETS, over="factors")
    each = aj.tune_each(
        aj.Model(losses.Squared(), penalties.Ridge(groups=np.arange(12) > 2)), X[:, :12], TARGETS, over="factors"
    )
    assert own.model.penalty.factors.shape == (2, 6) and own.risk.value == approx(float(np.mean(each.risks)))


@pytest.mark.thorough
def test_targets_in_turn_can_be_differentiated(monkeypatch):
    def risk(factors):
        return aj.alo(aj.Model(losses.Squared(), penalties.Ridge(3.0, factors)), X[:, :4], TARGETS).value

    together = jax.grad(risk)(BY_TARGET[:4])
    monkeypatch.setattr("alojax._model.targets._MOST_TOGETHER", 0)
    np.testing.assert_allclose(jax.jit(jax.grad(risk))(BY_TARGET[:4]), together, rtol=1e-6)

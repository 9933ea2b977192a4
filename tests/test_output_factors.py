"""A factor for each column and output, against one fit per target and against a penalty written as a function."""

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

"""`nested` of a model that is built from each fold's rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import alojax as aj
from alojax import losses, penalties


def data(rows=50):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 6)) * rng.uniform(0.5, 2, 6) + 1
    return X, X @ np.array([1, 2, -1, 0.5, -2, 0]) + rng.normal(size=rows)


def adaptive(X, y):
    first = aj.fit(aj.Model(losses.Squared(), penalties.Lasso(4.0)), X, y)
    with np.errstate(divide="ignore"):
        return aj.Model(losses.Squared(), penalties.Lasso(factors=1 / np.abs(first.coef)))


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_a_model_that_is_built_in_each_fold_has_an_honest_risk_on_noise():
    rng = np.random.default_rng(0)
    X, y, labels = rng.normal(size=(48, 100)), rng.normal(size=48), np.arange(48) % 3
    honest = aj.nested(adaptive, X, y, folds=labels)
    for fold in range(3):
        rest = labels != fold
        by_hand = aj.tune(adaptive(X[rest], y[rest]), X[rest], y[rest]).predict(X[~rest])
        np.testing.assert_allclose(honest.predictions[~rest], by_hand, atol=0.05)
    assert "if the factors were computed from y" in repr(tuned := aj.tune(adaptive(X, y), X, y))
    assert tuned.risk.value < 0.6 * y.var() < y.var() < honest.value
    np.testing.assert_allclose(honest.fit.predict_mean(X), aj.fit(honest.model, X, y).predict(X), atol=1e-8)
    assert pickle.loads(pickle.dumps(honest)).value == honest.value


def test_a_builder_gets_the_rows_that_have_weight_as_they_were_given():
    (X, y), seen = data(), []
    frame = pd.DataFrame(X, columns=list("abcdef"))

    def build(X, y):
        seen.append((list(X.index), list(y.index)))
        return aj.Model(losses.Squared(), penalties.Ridge(factors=dict.fromkeys("fedcb", np.inf) | {"a": 1}))

    found = aj.nested(build, frame, pd.Series(y), folds=np.arange(50) % 2, weights=np.arange(50) > 1)
    rows = [list(range(2, 50)), list(range(3, 50, 2)), list(range(2, 50, 2))]
    assert seen == [(each, each) for each in rows]
    assert np.flatnonzero(found.fits[0].coef).tolist() == [0]
    with pytest.raises(ValueError, match="Return its attribute model"):
        aj.nested(lambda X, y: aj.tune(aj.Model(losses.Squared(), penalties.Ridge()), X, y), X, y)


@pytest.mark.parametrize("kind", [penalties.Ridge, penalties.Lasso, penalties.Mcp])
def test_a_builder_may_leave_every_column_out(kind):
    (X, y), labels = data(), np.arange(50) % 2
    found = aj.nested(lambda X, y: aj.Model(losses.Squared(), kind(factors=np.full(6, np.inf))), X, y, folds=labels)
    np.testing.assert_allclose(found.predictions, np.where(labels, y[::2].mean(), y[1::2].mean()))

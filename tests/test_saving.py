"""Saved models load. The files in stored/ were written by a release, and are never written again."""

import io
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, lasso, ridge
from sklearn.base import clone

import alojax as aj
from alojax import kernels, losses, metrics, penalties

STORED = Path(__file__).parent / "stored"


def models(release):
    if release == "0.2":
        several = losses.Custom(two_squares, outputs=2)
        return [
            aj.Model(losses.Pinball(0.3), penalties.GroupLasso(2.0, np.arange(8) // 4, 0.1) + penalties.Ridge()),
            aj.Model(several, penalties.NuclearNorm(5.0, (8, 2))),
        ]
    return [
        aj.Model(losses.Huber(2.0), penalties.ElasticNet(3.0, 0.7, [0, 2], groups=np.arange(8) // 4)),
        aj.Model(losses.Squared(), penalties.Ridge(0.1), kernel=kernels.Rbf(3.0)),
        aj.Model(squared, penalties.Quadratic(2.0, np.eye(8)), intercept=False),
    ]


def squared(y, z):
    return (y - z) ** 2


def two_squares(y, z):
    return (y - z[0]) ** 2 + (y**2 - z[1]) ** 2


@pytest.mark.parametrize("release", ["0.1", pytest.param("0.2", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("suffix", ["pickle", "eqx"])
def test_what_a_release_saved_still_loads(release, suffix):
    (X, y), fresh = draw(), draw(seed=1)[0]
    with open(STORED / f"{release}.{suffix}", "rb") as file:
        like = [(model, eqx.filter_eval_shape(aj.fit, model, X, y)) for model in models(release)]
        pairs = pickle.load(file) if suffix == "pickle" else eqx.tree_deserialise_leaves(file, like)
    for (model, fit), expected in zip(pairs, models(release), strict=True):
        assert eqx.tree_equal(model, expected)
        assert_allclose(fit.predict(fresh), aj.fit(model, X, y).predict(fresh), rtol=1e-6)


@pytest.mark.thorough
def test_the_results_of_a_release_still_work():
    stored = pickle.loads((STORED / "0.2-results.pickle").read_bytes())
    (X, y), counts = draw(), draw(kind="count")[1]
    risk, fresh = stored["poisson"], aj.alo(ridge(1.0, losses.Poisson()), X, counts)
    assert_allclose([risk.value, risk.se, *risk.interval()], [fresh.value, fresh.se, *fresh.interval()])
    assert_allclose(risk.score(losses.Poisson()), fresh.value / 2)
    assert_allclose(risk.fit.predict(X), fresh.fit.predict(X))
    with pytest.raises(ValueError, match="does not know its loss"):
        risk.fit.predict_mean(X)
    assert stored["tuned"].fit.columns == tuple(f"x{column}" for column in range(8))
    assert_allclose(stored["tuned"].fit.predict(X), aj.fit(stored["tuned"].model, X, y).predict(X))
    assert_allclose(stored["tuned"].fit.predict_mean(X), stored["tuned"].fit.predict(X))
    assert_allclose(stored["path"].risks, aj.path(lasso(), X, y, strengths=[10, 1]).risks)
    assert_allclose(stored["bag"].predict(X), aj.monotonize(ridge(), X, y, bags=2).predict(X))
    assert all(repr(result) for result in stored.values())


@pytest.mark.thorough
def test_a_risk_that_a_release_saved_as_arrays_still_loads():
    fresh = aj.alo(ridge(1.0, losses.Huber(2.0)), *draw(), metric=metrics.absolute_error)
    loaded = eqx.tree_deserialise_leaves(STORED / "0.2-risk.eqx", jax.tree.map(jnp.zeros_like, fresh))
    assert_allclose(
        [loaded.value, loaded.se, loaded.score(metrics.r2)], [fresh.value, fresh.se, fresh.score(metrics.r2)]
    )


def test_the_estimators_of_a_release_still_predict():
    stored, X = pickle.loads((STORED / "0.2-estimators.pickle").read_bytes()), draw()[0]
    for estimator, expected in stored.values():
        assert_allclose(estimator.predict(X[:5]), expected)
        assert repr(clone(estimator)) == repr(estimator)


def test_a_tuned_model_and_its_fit_hold_no_training_data():
    X, y = draw()
    tuned, file = aj.tune(ridge(), X, y), io.BytesIO()
    eqx.tree_serialise_leaves(file, (tuned.model, tuned.fit))
    for saved in (file.getvalue(), pickle.dumps((tuned.model, tuned.fit))):
        assert np.asarray(tuned.fit.coef).tobytes() in saved
        assert not any(number.tobytes() in saved for number in np.c_[X, y].ravel())
    assert repr(pickle.loads(pickle.dumps(tuned))) == repr(tuned)

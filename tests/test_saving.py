"""Saved models load. The files in stored/ were written by a release, and are never written again."""

import io
import pickle
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, ridge

import alojax as aj
from alojax import kernels, losses, penalties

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


def test_a_tuned_model_and_its_fit_hold_no_training_data():
    X, y = draw()
    tuned, file = aj.tune(ridge(), X, y), io.BytesIO()
    eqx.tree_serialise_leaves(file, (tuned.model, tuned.fit))
    for saved in (file.getvalue(), pickle.dumps((tuned.model, tuned.fit))):
        assert np.asarray(tuned.fit.coef).tobytes() in saved
        assert not any(number.tobytes() in saved for number in np.c_[X, y].ravel())
    assert repr(pickle.loads(pickle.dumps(tuned))) == repr(tuned)

"""The host's own solvers for piecewise linear losses, against cvxpy and libsvm, without falling back."""

import jax
import numpy as np
import pytest
from convex import LOSSES, SHAPE, convex_fit
from reference import approx, draw, extras, ridge
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict
from sklearn.svm import SVC, SVR

import alojax as aj
from alojax import kernels, losses, penalties

thorough = pytest.mark.thorough
KINKED = ["hinge", "absolute", "pinball", "tube"]
pytestmark = pytest.mark.filterwarnings("ignore:The risk is unreliable")


@pytest.fixture
def unaided(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "serial")
    for name in ("_tuning.strength.sweeps._solve", "_risk.refits.refit.solve_again"):
        monkeypatch.setattr(f"alojax.{name}", lambda *_: pytest.fail("The general solver was called."))


def convex_loo(name, strength, X, y, rows, weights, offset, removed):
    fits = (
        convex_fit(name, "ridge", strength, X, y, weights - removed * (np.arange(len(y)) == i), offset) for i in rows
    )
    return [X[row] @ coef + intercept + offset[row] for row, (coef, intercept, _) in zip(rows, fits, strict=True)]


@pytest.mark.parametrize("name", KINKED)
def test_the_pieces_are_those_of_the_loss(name):
    loss, y = LOSSES[name][0], draw(SHAPE, LOSSES[name][1])[1]
    kinks, slopes = map(np.asarray, loss.pieces(y))
    for z in np.random.default_rng(0).normal(size=(5, 60)) * 0.7 + y:
        rebuilt = slopes[0] * (z - kinks[0]) + np.sum(np.diff(slopes, axis=0) * np.maximum(z - kinks, 0), axis=0)
        assert rebuilt == approx(LOSSES[name][2](y, z).value, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("hinge", SHAPE), ("tube", (20, 50)), *(pytest.param(name, SHAPE, marks=thorough) for name in KINKED[1:])],
)
def test_a_path_and_its_refits_match_cvxpy(unaided, name, shape):
    (X, y), given = draw(shape, LOSSES[name][1]), extras(shape[0])
    given["weights"][3] = 0
    path = aj.path(ridge(1.0, LOSSES[name][0]), X, y, strengths=[20.0, 0.5], **given)
    for strength, coef in zip(path.strengths, path.coefs, strict=True):
        assert coef == approx(convex_fit(name, "ridge", float(strength), X, y, **given)[0], abs=1e-4)
    rows, exact = np.arange(4, 20), aj.loo(ridge(5.0, LOSSES[name][0]), X, y, **given)
    expected = convex_loo(name, 5.0, X, y, rows, **given, removed=given["weights"])
    assert exact.predictions[rows] == approx(expected, abs=5e-4)


def test_one_repeat_of_a_row_leaves(unaided):
    (X, y), offset = draw(SHAPE), extras(60)["offset"]
    counts, rows = np.arange(60) % 3 + 1.0, np.arange(18)
    exact = aj.loo(ridge(5.0, losses.Pinball(0.8)), X, y, weights=counts, offset=offset, frequency=True)
    assert exact.predictions[rows] == approx(convex_loo("pinball", 5.0, X, y, rows, counts, offset, 1), abs=5e-4)


def test_alo_is_that_of_the_general_solver(unaided):
    (X, y), given = draw(SHAPE, "binary"), extras(60)
    path = aj.path(ridge(1.0, losses.Hinge()), X, y, strengths=[20.0], tol=None, **given)
    risk = aj.alo(ridge(20.0, losses.Hinge()), X, y, **given)
    assert path.risks[0] == approx(risk.value, rel=1e-6) and path.df[0] == approx(risk.df, abs=1e-3)
    assert path.se[0] == approx(risk.se, rel=1e-4)


@thorough
@pytest.mark.parametrize(
    ("loss", "kind", "peer", "method"),
    [
        (losses.Hinge(), "binary", SVC(), "decision_function"),
        (losses.EpsilonInsensitive(0.3), "real", SVR(epsilon=0.3), "predict"),
    ],
)
def test_refits_of_kernel_machines_match_libsvm(unaided, loss, kind, peer, method):
    (X, y), peer = draw(SHAPE, kind), peer.set_params(C=10, gamma=1 / 32, tol=1e-10)
    model = aj.Model(loss, penalties.Ridge(0.1), kernel=kernels.Rbf(4.0))
    for ours, splits in [
        (aj.loo(model, X, y), LeaveOneOut()),
        (aj.kfold(model, X, y, folds=np.arange(60) // 12), KFold()),
    ]:
        assert ours.predictions == approx(cross_val_predict(peer, X, y, cv=splits, method=method), abs=1e-4)


@thorough
@pytest.mark.parametrize("strength", [0.03, 1000.0])
def test_both_strategies_agree_where_the_margin_is_degenerate(monkeypatch, strength):
    """Copies of a row at a kink are dependent, and a strong penalty leaves the intercept open."""
    X, y = (array[np.arange(60) % 50] for array in draw(SHAPE, "binary"))
    found = []
    for strategy in ("serial", "batched"):
        monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
        found.append(aj.loo(ridge(strength, losses.Hinge()), X, y).predictions)
    assert found[0] == approx(found[1], abs=1e-5)


@thorough
def test_float32_refits_match_float64():
    X, y = (array.astype(np.float32) for array in draw(SHAPE, "binary"))
    expected = np.asarray(aj.loo(ridge(3.0, losses.Hinge()), X, y).predictions)
    with jax.enable_x64(False):
        assert np.asarray(aj.loo(ridge(3.0, losses.Hinge()), X, y).predictions) == approx(expected, abs=1e-3)


def test_a_row_that_alone_fixes_a_free_column_does_not_predict_itself():
    X, y = draw(SHAPE)
    X[:, 0], y[3] = np.arange(60) == 3, 30
    model = aj.Model(losses.Absolute(), penalties.Ridge(3.0, [0] + [1] * 11))
    coef, intercept, _ = convex_fit("absolute", "ridge", 3.0, X[:, 1:], y, 1.0 * (np.arange(60) != 3))
    assert aj.loo(model, X, y).predictions[3] == approx(X[3, 1:] @ coef + intercept, abs=1e-4)


def test_copies_of_a_row_share_a_kink(unaided):
    X, y = (array[np.arange(60) % 45] for array in draw(SHAPE, "binary"))
    weights, rows = extras(60)["weights"], np.arange(20)
    exact = aj.loo(ridge(2.0, losses.Hinge()), X, y, weights=weights)
    assert exact.predictions[rows] == approx(
        convex_loo("hinge", 2.0, X, y, rows, weights, np.zeros(60), weights), abs=5e-4
    )

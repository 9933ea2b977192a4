"""The host's own solver for the group lasso, against cvxpy and the general solver."""

import numpy as np
import pytest
from convex import LOSSES, PENALTIES, SHAPE, convex_fit
from reference import approx, draw, extras

import alojax as aj
from alojax import losses, penalties
from alojax._solvers import optimum

thorough = pytest.mark.thorough
pytestmark = pytest.mark.filterwarnings("ignore:The risk is unreliable")


def forbid_the_general_solver(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "serial")
    monkeypatch.setattr(optimum, "solve_nonsmooth", lambda *_: pytest.fail("The general solver was called."))


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("logistic", "sparse group"), *(pytest.param(loss, "group", marks=thorough) for loss in ("squared", "huber"))],
)
def test_a_path_and_its_folds_match_cvxpy(loss, penalty, monkeypatch):
    (X, y), given, folds = draw(SHAPE, LOSSES[loss][1]), extras(60), np.arange(60) % 3
    model = aj.Model(LOSSES[loss][0], PENALTIES[penalty][0](2.0))
    general = aj.alo(model, X, y, **given)
    forbid_the_general_solver(monkeypatch)
    path = aj.path(model, X, y, strengths=[6.0, 2.0, 0.3], tol=None, **given)
    for strength, coef in zip(path.strengths, path.coefs, strict=True):
        assert coef == approx(convex_fit(loss, penalty, float(strength), X, y, **given)[0], abs=5e-4)
    assert path.risks[1] == approx(general.value, rel=1e-5)

    coef, intercept, _ = convex_fit(loss, penalty, 2.0, X, y, given["weights"] * (folds > 0), given["offset"])
    held_out = aj.kfold(model, X, y, folds=folds, **given).predictions
    assert held_out[folds == 0] == approx((X @ coef + intercept + given["offset"])[folds == 0], abs=1e-3)


@thorough
def test_a_wide_fit_in_float32_pieces_is_stationary_in_float64(monkeypatch):
    forbid_the_general_solver(monkeypatch)
    X, y = draw((700, 1500))
    model = aj.Model(losses.Squared(), penalties.GroupLasso(groups=np.arange(1500) // 5))
    path = aj.path(model, X, y, strengths=np.geomspace(200, 22, 8))
    coef, bound = np.asarray(path.coefs[-1]).reshape(-1, 5), 22 * 5**0.5
    correlations = (X.T @ (y - X @ coef.ravel() - float(path.intercepts[-1]))).reshape(-1, 5)
    lengths = np.linalg.norm(coef, axis=1, keepdims=True)
    active = lengths[:, 0] > 0
    assert 60 < active.sum() < 300 and np.linalg.norm(correlations[~active], axis=1).max() <= bound
    assert correlations[active] == approx(bound * coef[active] / lengths[active], abs=1e-6 * bound)

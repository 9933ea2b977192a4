"""Searches over many hyperparameters that `tune_each` advances side by side, against `tune` and finite differences."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._tuning.batch.joint_lockstep import JointLockstep

pytestmark = pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")

ROWS, BANDS = 160, np.arange(9) % 3
LOGISTIC = aj.Model(losses.Logistic(), penalties.Ridge(groups=BANDS))
ROUGHNESS = np.diff(np.eye(5), axis=0).T @ np.diff(np.eye(5), axis=0)
SPLINE = aj.Model(losses.Poisson(), penalties.Quadratic(1.0, ROUGHNESS, columns=range(5)) + penalties.Ridge())
FOLDS = {"estimator": partial(aj.kfold, folds=3, rescale=True)}
PRESENT = np.random.default_rng(1).random((ROWS, 2)) < 0.8

CASES = {
    "rows": (LOGISTIC, {}),
    "own weights": (LOGISTIC, {"weights": PRESENT, "offset": np.sin(np.arange(ROWS)), "uncertainty": True}),
    "one se": (LOGISTIC, {"rule": "1se"}),
    "own scales of folds": (aj.Model(LOGISTIC.loss, LOGISTIC.penalty, standardize=True), FOLDS),
    "parts": (SPLINE, {"over": "parts"}),
    "parts by folds": (SPLINE, {"over": "parts", **FOLDS}),
    "guarded": (aj.Model(losses.Squared(), penalties.Ridge()), {}),
    "groups": pytest.param((LOGISTIC, {"groups": np.arange(ROWS) // 30}), marks=pytest.mark.thorough),
    "pooled": pytest.param((LOGISTIC, {"metric": metrics.correlation}), marks=pytest.mark.thorough),
}


def draw(count=2):
    rng = np.random.default_rng(0)
    X = rng.standard_t(6, size=(ROWS, len(BANDS)))
    Z = X @ (rng.normal(size=(len(BANDS), count)) * np.array([1, 0.3, 0])[(BANDS[:, None] + np.arange(count)) % 3])
    return X, 1.0 * (rng.logistic(size=Z.shape) < Z)


@pytest.fixture
def together(monkeypatch):
    """Fails if a problem is taken up alone."""
    monkeypatch.setattr(sys.modules["alojax._tuning.tune_each"], "tune_jointly", None)


def of_problem(given, number):
    return given | ({"weights": given["weights"][:, number]} if "weights" in given else {})


def assert_as_tune(each, model, X, Y, given):
    given = of_problem({"uncertainty": False} | given, 1)
    tuned, alone = pickle.loads(pickle.dumps(each))[1], aj.tune(model, X, Y[:, 1], **given)
    assert_allclose(tuned.risk.value, alone.risk.value, rtol=0.01)
    assert tuned.history["values"].shape == (len(tuned.history["risk"]), alone.history["values"].shape[1])
    if alone.optimism is not None:
        assert_allclose(tuned.optimism, alone.optimism, rtol=0.2)
    own = {name: value for name, value in given.items() if name not in ("over", "rule")}
    exact = own.pop("estimator", aj.loo)(tuned.model, X, Y[:, 1], **own)
    assert_allclose(tuned.risk.value, exact.value, rtol=0.01)
    assert_allclose(tuned.fit.coef, exact.fit.coef, atol=1e-6)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_risks_are_those_of_tune(case, together):
    (X, Y), (model, given) = draw(), case
    given = {"over": "factors"} | given
    assert_as_tune(aj.tune_each(model, X, Y, **given), model, X, Y, given)


@pytest.mark.parametrize("name", ["own weights", "own scales of folds", "parts", "parts by folds"])
def test_the_slopes_are_those_of_finite_differences(name, monkeypatch):
    (X, Y), (model, given), found = draw(), CASES[name], []
    given, with_slopes = {"over": "factors"} | given | {"uncertainty": False}, JointLockstep._with_slopes

    def recorded(self, *arguments):
        found.append((self._space, answers := with_slopes(self, *arguments)))
        return answers

    monkeypatch.setattr(JointLockstep, "_with_slopes", recorded)
    aj.tune_each(model, X, Y, **given)
    space, answers = found[0]
    own = {name: value for name, value in of_problem(given, 1).items() if name != "over"}
    estimator, (trial, slope, *_) = own.pop("estimator", aj.alo), answers[1]
    for step, wanted in zip(1e-3 * np.eye(len(slope)), slope, strict=True):
        ahead, behind = (estimator(space.model(trial.position + move), X, Y[:, 1], **own) for move in (step, -step))
        assert_allclose((ahead.value - behind.value) / 2e-3, wanted, rtol=2e-3, atol=1e-7)


def test_a_problem_of_one_class_spoils_no_other():
    X, Y = draw(3)
    with pytest.warns(aj.ConvergenceWarning, match="1 of 3 failed"):
        each = aj.tune_each(LOGISTIC, X, Y * [0, 1, 1], over="factors")
    assert np.isnan(each.table()["factors[0]"][0])
    assert_allclose(each.risks[1:], aj.tune_each(LOGISTIC, X, Y[:, 1:], over="factors").risks, rtol=1e-4)


def test_each_problem_may_have_its_own_x(together):
    X, Y = draw()
    each = aj.tune_each(LOGISTIC, np.stack([X[::-1], X * 10.0**BANDS]), np.c_[Y[::-1, 0], Y[:, 1]], over="factors")
    assert_as_tune(each, LOGISTIC, X * 10.0**BANDS, Y, {"over": "factors"})


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model, given",
    [
        (LOGISTIC, {"over": "factors"}),
        (SPLINE, {"over": "parts", **FOLDS}),
        (aj.Model(losses.Squared(), penalties.ElasticNet()), {"over": ["strength", "l1_ratio"]}),
    ],
    ids=["rows", "folds", "elastic net"],
)
def test_on_an_accelerator(model, given, together, monkeypatch):
    X, Y = draw(3)
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", "batched")
        each = aj.tune_each(model, X, Y, **given)
    assert_as_tune(each, model, X, Y, given)

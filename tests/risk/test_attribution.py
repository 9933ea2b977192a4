"""Attribution, against a refit without each row."""

import numpy as np
import pytest
from held_out_cases import EXACT, GROUPS, INEXACT, ROWS, cases, changes, data, jackknife_plus, refits
from pytest import approx
from sklearn import linear_model

import alojax as aj
from alojax import losses, penalties
from alojax._data.status import quiet
from alojax._risk.answers import held_out_fits


@pytest.mark.parametrize("name", EXACT)
def test_one_step_is_exact_for_least_squares(name):
    (model, options), weights = EXACT[name], np.arange(ROWS) % 4 / 2
    X, y, new = data(**options)
    for given in ({"weights": weights, "offset": np.sin(y)}, {"groups": GROUPS}):
        if "groups" not in given or name not in ("all but interpolating", "least norm"):
            assert np.asarray(aj.attribution(model, X, y, new, **given)) == approx(
                changes(model, X, y, new, **given), abs=1e-6
            )


@pytest.mark.parametrize("name", cases(INEXACT))
def test_refits_give_the_exact_change(name):
    model, options = INEXACT[name]
    X, y, new = data(**options)
    assert np.asarray(aj.attribution(model, X, y, new, tol=0)) == approx(changes(model, X, y, new), abs=1e-5)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", [*(name for name in INEXACT if name != "quantile"), "working set"])
def test_a_training_row_moves_as_it_does_in_alo(name):
    many = aj.Model(losses.Squared(), penalties.GroupLasso(15.0, np.arange(500) // 2)), {"columns": 500}
    model, options = INEXACT.get(name, many)
    X, y, _ = data(**options)
    risk, moves = aj.alo(model, X, y), np.asarray(aj.attribution(model, X, y, X, tol=None))
    assert moves[np.arange(ROWS), np.arange(ROWS)] == approx(
        np.asarray(risk.predictions - risk.fit.predict(X)), abs=1e-5
    )


def test_copies_of_a_column_share_its_change():
    X, y, new = data()
    X[:, 2], model = X[:, 0], aj.Model(losses.Squared(), penalties.Lasso(0.1))
    right = changes(model, X, y, new)
    assert np.asarray(aj.attribution(model, X, y, new, tol=0)) == approx(right, abs=1e-6)
    assert np.median(abs(np.asarray(aj.attribution(model, X, y, new, tol=None)) - right)) < 1e-8


def test_a_new_row_of_an_unseen_level_moves_as_the_fits_of_least_norm_do():
    rng = np.random.default_rng(0)
    X, new = np.c_[np.eye(2)[rng.integers(0, 2, 40)], np.eye(4)[rng.integers(0, 4, 40)]], np.eye(6)[[0, 3]]
    y = rng.logistic(size=40) < X @ [2, 0, -2, -1, 1, 0]
    model = aj.Model(losses.Logistic(), penalties.Lasso(1.01 * abs(X.T @ (y - y.mean())).max()))
    fits = np.array([aj.fit(model, X, y, weights=np.arange(40) != row).predict(new) for row in range(41)])
    assert np.asarray(aj.attribution(model, X, y, new, tol=0)) == approx((fits[:40] - fits[40]).T, abs=1e-6)


def test_a_row_that_alone_holds_a_column_needs_a_refit():
    X, y, new = data()
    X[:, 2], model = np.arange(ROWS) == 7, aj.Model(losses.Squared())
    with pytest.warns(aj.ReliabilityWarning, match="no fit without row 7"):
        assert np.isnan(aj.attribution(model, X, y, new, tol=None)).any(axis=0).nonzero()[0].tolist() == [7]
    assert np.asarray(aj.attribution(model, X, y, new)) == approx(changes(model, X, y, new))
    with pytest.warns(aj.ReliabilityWarning, match="no fit without row 7"):
        assert np.isnan(aj.prediction_interval(model, X, y, new, tol=None)).all()
    means, own = refits(model, X, y, new)
    assert np.array(aj.prediction_interval(model, X, y, new)) == approx(
        np.array(jackknife_plus(means, abs(y - own), 36))
    )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("tol", ["auto", 0])
def test_a_failed_refit_spoils_only_its_own_entries(tol, standardize):
    X, y, new = data(labels="counts")
    X[:, 2], y[:3], model = np.arange(ROWS) < 3, (2, 0, 0), aj.Model(losses.Poisson(), standardize=standardize)
    with pytest.warns(aj.ConvergenceWarning, match="refit without row 0 failed"):
        found = np.asarray(aj.attribution(model, X, y, new, tol=tol))
    with pytest.warns(aj.ConvergenceWarning):
        right = changes(model, X, y, new)
    assert np.isnan(found[:, 0]).all() and found[:, 1:] == approx(right[:, 1:], rel=0.01, abs=1e-4)


@pytest.mark.parametrize("name", ["lasso", "few positives", "standardized"])
def test_entries_are_checked_by_default(name):
    X, y, new = data(columns=30, rows=300, seed=2)
    if name == "few positives":
        y, model = 1.0 * (y > np.quantile(y, 0.9)), aj.Model(losses.Logistic(), penalties.Ridge(0.3))
        rival = linear_model.LogisticRegression(C=1 / 0.3, solver="newton-cholesky", tol=1e-10)
        right = [rival.fit(X[kept], y[kept]).decision_function(new) for kept in ~np.eye(301, 300, dtype=bool)]
        right = np.transpose(right[:-1] - right[-1])
    else:
        model = aj.Model(losses.Squared(), penalties.Lasso(25.0), standardize=name == "standardized")
        right = changes(model, X, y, new)
    with quiet():
        plain, found = (np.asarray(aj.attribution(model, X, y, new, **given)) for given in ({"tol": None}, {}))
    off, left = (np.linalg.norm(each - right, axis=1) / np.linalg.norm(right, axis=1) for each in (plain, found))
    assert left.max() < 0.05 < off.max() / 2
    assert abs(found).argmax(axis=1).tolist() == abs(right).argmax(axis=1).tolist()


def test_accurate_entries_take_few_refits(monkeypatch):
    (X, y, new), refitted = data(columns=3, rows=2000, labels="binary"), []
    refit = held_out_fits.Refitter.refit

    def counted(refitter, sets, *accuracy):
        refitted.extend(sets)
        refit(refitter, sets, *accuracy)

    monkeypatch.setattr(held_out_fits.Refitter, "refit", counted)
    aj.attribution(aj.Model(losses.Logistic(), penalties.Ridge()), X, y, new)
    assert 0 < len(refitted) < 100

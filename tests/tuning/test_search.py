"""path and tune: each fast path against plain alo, and the search against dense grids."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from reference import TALL, WIDE, draw, extras, lasso, lasso_violation, precise_ridge_loo, ridge
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._backend import progress

pytestmark = pytest.mark.filterwarnings("ignore:The risk is unreliable. ALO may be")
LOGISTIC = losses.Logistic()


def cauchy(y, z):
    return jnp.log1p((y - z) ** 2)


def ridge_curve(X, y, strengths):
    """Exact leave-one-out from a singular value decomposition."""
    u, s, _ = np.linalg.svd(X - X.mean(0), full_matrices=False)
    shrink = s**2 / (s**2 + strengths[:, None])
    residuals = y - y.mean() - (shrink * (u.T @ (y - y.mean()))) @ u.T
    return np.mean((residuals / (1 - 1 / len(y) - shrink @ (u**2).T)) ** 2, axis=1)


@pytest.mark.parametrize(
    "loss, kind, penalty, shape, strengths",
    [
        (losses.Squared(), "real", penalties.Ridge, WIDE, [3, 1e9, 1e-9, 0, 3]),
        (losses.Squared(), "real", lambda s: penalties.Lasso(s, np.arange(8.0)), TALL, [3, 1e4, 0.1, 0, 3]),
        (LOGISTIC, "binary", penalties.Ridge, TALL, [3, 1e4, 0.01, 0]),
        (LOGISTIC, "binary", penalties.ElasticNet, TALL, [3, 1e4, 0.01, 0]),
        (cauchy, "real", penalties.Lasso, TALL, [5, 1e4, 2]),
    ],
    ids=["spectral", "homotopy", "smooth", "sparse", "general"],
)
def test_path_equals_alo_in_the_given_order(loss, kind, penalty, shape, strengths):
    X, y = draw(shape, kind)
    given = {**extras(len(y)), "frequency": True}
    given["weights"] = np.round(given["weights"] * 2 - 1)
    path = aj.path(aj.Model(loss, penalty(1.0)), X, y, strengths=strengths, tol=None, **given)
    assert path.strengths.tolist() == strengths
    for index, strength in enumerate(strengths):
        risk = aj.alo(aj.Model(loss, penalty(strength)), X, y, **given)
        assert (path.risks[index], path.df[index]) == approx((float(risk.value), float(risk.df)), rel=1e-7)
        assert np.asarray(path.coefs[index]) == approx(np.asarray(risk.fit.coef), abs=1e-8)
        assert path.intercepts[index] == approx(float(risk.fit.intercept), abs=1e-7)
    assert path.best.penalty.strength == strengths[np.argmin(path.risks)]


@pytest.mark.parametrize("model, kind", [(ridge, "real"), (ridge, "binary"), (lasso, "binary")])
def test_float32_hessians_on_large_data_keep_the_fit_exact(model, kind):
    X, y = draw((2500, 300), kind)
    loss, strengths = LOGISTIC if kind == "binary" else None, [30.0, 3.0]
    path, risk = aj.path(model(1.0, loss), X, y, strengths=strengths, tol=None), aj.alo(model(3.0, loss), X, y)
    assert np.asarray(path.coefs[1]) == approx(np.asarray(risk.fit.coef), abs=1e-7)
    assert path.risks[1] == approx(float(risk.value), rel=1e-6)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "seed", [1, 3, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (0, 2, 4, 5, 6, 7))]
)
def test_lasso_paths_survive_ties_copies_and_saturation(seed):
    X, y = draw(WIDE, seed=seed)
    X, y = (1.0 * (X > 1), np.round(y)) if seed % 2 else (np.cumsum(X, axis=1), y)
    X[:, 5], X[:, 6], X[:, 7] = X[:, 0], -X[:, 1], 3.0
    strengths = abs(X.T @ (y - y.mean())).max() * np.logspace(0, -5, 30)
    for loss, labels, link in ((None, y, np.asarray), (LOGISTIC, 1.0 * (y > 0), expit)):
        path = aj.path(lasso(1.0, loss), X, labels, strengths=strengths, tol=None)
        for strength, coef, intercept in zip(strengths, path.coefs, path.intercepts, strict=True):
            assert lasso_violation(X, link(X @ coef + intercept) - labels, coef, strength) < 1e-6


def test_an_ill_conditioned_path_keeps_its_digits():
    y, X = draw()[1], np.linspace(1, 3, 60)[:, None] ** np.arange(1, 9)
    strengths = [1e8, 1.0, 1e-8, 1e-16]
    expected = [np.mean((y - precise_ridge_loo(X, y, strength)) ** 2) for strength in strengths]
    assert np.asarray(aj.path(ridge(), X, y, strengths=strengths).risks) == approx(expected, rel=1e-7)


def test_automatic_paths_span_the_interesting_range():
    X, y = draw()
    sparse, smooth = aj.path(lasso(), X, y, strengths=40), aj.path(ridge(), X, y)
    assert sparse.strengths[0] == approx(abs(X.T @ (y - y.mean())).max())
    assert not sparse.coefs[0].any() and sparse.coefs[1].any() and sparse.coefs.shape == (40, 8)
    assert len(smooth.risks) == 100 and smooth.df[0] < 1.01 and smooth.df[-1] > 8.9
    assert "best" in repr(smooth) and len(repr(smooth).splitlines()) <= 10


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("x_scale, y_scale", [(1, 1), (1e9, 1e-9), (1e-9, 1e9)])
def test_tune_finds_the_minimum_at_any_scale(shape, x_scale, y_scale):
    X, y = draw(shape, seed=2)
    strengths = np.logspace(-3, 4, 7001)
    curve = ridge_curve(X, y, strengths)
    tuned = aj.tune(ridge(), x_scale * X, y_scale * y)
    assert tuned.risk.value / y_scale**2 == approx(curve.min(), rel=1e-6)
    assert tuned.model.penalty.strength / x_scale**2 == approx(strengths[curve.argmin()], rel=0.01)
    assert tuned.limit is None and tuned.risk.value == approx(np.nanmin(tuned.history["risk"]), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    "model, kind, power",
    [(lasso(), "real", 1), (lasso(1.0, LOGISTIC), "binary", 1), (ridge(1.0, LOGISTIC), "binary", 2)],
    ids=["lasso", "logistic lasso", "logistic ridge"],
)
def test_tune_matches_a_dense_grid_and_follows_the_scale(model, kind, power):
    X, y = draw(kind=kind, seed=3)
    tuned, scaled = aj.tune(model, X, y), aj.tune(model, 1e7 * X, y)
    exact = aj.path(model, X, y, strengths=np.logspace(1.5, -1, 50), estimator=aj.loo, uncertainty=False)
    assert tuned.risk.value < 1.005 * exact.risks.min()
    assert scaled.model.penalty.strength == approx(1e7**power * float(tuned.model.penalty.strength), rel=1e-3)


@pytest.mark.parametrize("weak_signal", [0.1, 0.3, 0.6])
def test_tune_chooses_between_several_minima(weak_signal):
    """Large columns hold some signal, middling ones none, and a tiny one the rest."""
    X, _ = draw(seed=4)
    y = X[:, 0] + weak_signal * X[:, 7] + np.random.default_rng(0).normal(size=60)
    X = X * np.array([1e3, 1, 1, 1, 1, 1, 1, 1e-3])
    curve = ridge_curve(X, y, np.logspace(-12, 12, 4801))
    coarse = curve[::20]
    assert np.sum((coarse[1:-1] < coarse[:-2]) & (coarse[1:-1] < coarse[2:])) >= 2
    assert aj.tune(ridge(), X, y).risk.value == approx(curve.min(), rel=1e-5)


def test_a_large_lasso_search_stops_early_but_not_before_a_small_column_enters():
    X, y = draw((600, 200))
    assert aj.tune(lasso(), X, y).history["df"].max() < 100
    X[:, 0] *= 1e-4
    assert aj.tune(lasso(), X, y).fit.coef[0] == approx(1e4, rel=0.2)


def rare_class():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1500, 150))
    y = X[:, :30].sum(axis=1) / 2 - 4.5 + rng.logistic(size=1500) > 0
    return lasso(1.0, LOGISTIC), X, y, metrics.error_rate


def many_small_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 150))
    y = X[:, 0] + 0.075 * X[:, 100:].sum(axis=1) + rng.normal(size=1500)
    return lasso(), X * np.where(np.arange(150) < 100, 1, 1e-3), y, None


def scattered_failures():
    X, y = draw()
    return lasso(1.0, losses.Huber()), X, 30 * y, None


def nearly_linear_penalty():
    X, y = draw()
    return aj.Model(losses.Squared(), lambda coef: jnp.sqrt(coef**2 + 1e-4).sum()), X, 100 * y, None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", [rare_class, many_small_columns, scattered_failures, nearly_linear_penalty])
def test_tune_is_not_stopped_short_of_a_grids_best(case):
    model, X, y, metric = case()
    grid = aj.path(model, X, y, metric=metric, strengths=np.logspace(5, -3, 33))
    assert aj.tune(model, X, y, metric=metric).risk.value < 1.03 * np.nanmin(grid.risks)


@pytest.mark.filterwarnings("ignore:.*weakest")
@pytest.mark.parametrize(
    "penalty", [penalties.Ridge(), penalties.Lasso(), penalties.ElasticNet()], ids=lambda part: type(part).__name__
)
@pytest.mark.parametrize("loss", [losses.Squared(), losses.Logistic()], ids=lambda part: type(part).__name__)
def test_tune_finds_a_signal_between_nearly_equal_columns(loss, penalty):
    rng = np.random.default_rng(0)
    apart = rng.normal(size=(200, 6))
    y = 2 * apart[:, 1] + apart[:, 2] + rng.logistic(size=200)
    y = y if loss.quadratic else y > 0
    X = np.c_[apart[:, 0] + 3e-6 * apart[:, 1], np.delete(apart, 1, axis=1)]
    assert aj.tune(aj.Model(loss, penalty), X, y).risk.value < 1.01 * aj.loo(aj.Model(loss), apart, y).value


@pytest.mark.filterwarnings("ignore:.*weakest")
@pytest.mark.parametrize("seed", range(4))
def test_a_lasso_on_data_with_little_noise_goes_on_past_a_rare_column_that_enters(seed):
    """ALO jumps up as the column enters, while the other coefficients are still far too small."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(80, 5)), np.arange(80) < 3]
    y = X @ np.r_[rng.normal(size=5), 1e-3] + 1e-5 * rng.normal(size=80)
    assert aj.tune(lasso(), X, y).risk.value < 1.05 * aj.loo(aj.Model(losses.Squared()), X, y).value


@pytest.mark.parametrize("model", [ridge(), lasso()], ids=["ridge", "lasso"])
def test_tune_says_when_the_best_is_at_a_limit(model):
    X, y = draw()
    design = np.c_[X, np.ones(60)]
    explained = design @ np.linalg.lstsq(design, y)[0]
    for labels, limit in ((y - explained + 1e-3 * explained, "strongest"), (explained, "weakest")):
        with pytest.warns(aj.ReliabilityWarning, match=limit):
            tuned = aj.tune(model, X, labels)
        assert tuned.limit == limit and limit in repr(tuned)


def test_an_interior_minimum_of_a_flat_risk_is_at_no_limit():
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(50_000, 10)), np.full(10, 0.3)
    tuned = aj.tune(ridge(), X, X @ coef + rng.normal(size=len(X)))
    assert tuned.limit is None and tuned.model.penalty.strength == approx(10 / (coef @ coef), rel=0.5)


@pytest.mark.thorough
def test_a_choice_that_separated_classes_mislead_is_not_reliable():
    X, y = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(100).permutation(len(y))
    X, y, model = ((X - X.mean(axis=0)) / X.std(axis=0))[order], y[order], aj.Model(LOGISTIC, penalties.Ridge())
    with pytest.warns(aj.ReliabilityWarning, match="hardly any held-out row"):
        tuned = aj.tune(model, X[:150], y[:150])
    assert not tuned.risk.reliable and "hardly any" in repr(tuned)
    assert LOGISTIC(y[150:], tuned.predict(X[150:])).mean() > 10 * tuned.risk.interval()[1]
    halves = aj.Model(LOGISTIC, penalties.Ridge(groups=np.arange(30) // 15))
    with pytest.warns(aj.ReliabilityWarning, match="hardly any held-out row"):
        assert not aj.tune(halves, X[:150], y[:150], over="factors", uncertainty=False).risk.reliable

    flipped = np.where(np.arange(150) < 5, 1 - y[:150], y[:150])
    with pytest.warns(aj.ReliabilityWarning, match="1 of 2 with a risk that is unreliable"):
        each = aj.tune_each(model, X[:150], np.c_[y[:150], flipped])
    assert each.reliable.tolist() == [bool(one.risk.reliable) for one in each] == [False, True]


def test_searches_obey_a_metric_where_greater_is_better():
    X, y = draw()
    by_error, by_r2 = aj.tune(ridge(), X, y), aj.tune(ridge(), X, y, metric=metrics.r2)
    assert by_r2.risk.value == approx(1 - float(by_error.risk.value) / y.var())
    path = aj.path(ridge(), X, y, metric=metrics.r2)
    assert path.best.penalty.strength == path.strengths[np.argmax(path.risks)]


def test_a_penalty_of_the_users_own_is_tuned():
    X, y = draw(seed=2)
    mine = aj.tune(aj.Model(losses.Squared(), lambda coef: 500 * coef @ coef), X, y)
    expected = aj.tune(ridge(), X, y).model.penalty.strength / 1000
    assert mine.model.penalty.strength == approx(float(expected), rel=0.01)


def test_a_path_marks_and_reports_the_strengths_that_fail():
    X, _ = draw()
    with pytest.warns(aj.ConvergenceWarning, match="1 of 3 strengths"):
        path = aj.path(ridge(1.0, LOGISTIC), X, X[:, 0] > 1, strengths=[5, 0, 1])
    assert path.status.tolist() == [0, aj.Status.NOT_CONVERGED, 0]
    assert np.isnan(path.risks).tolist() == [False, True, False] and "NOT_CONVERGED" in repr(path)


@pytest.mark.thorough
def test_tuning_in_float32_agrees():
    X, y = draw(kind="binary", seed=3)
    for model in (ridge(), lasso(), ridge(1.0, LOGISTIC), lasso(1.0, LOGISTIC)):
        expected = float(aj.tune(model, X, y).risk.value)
        with jax.enable_x64(False):
            assert float(aj.tune(model, np.float32(X), np.float32(y)).risk.value) == approx(expected, rel=1e-3)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY", 0)
    aj.tune(ridge(), *draw(seed=2))
    assert ("tune" in stream.getvalue()) == terminal

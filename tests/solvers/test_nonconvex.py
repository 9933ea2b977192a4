"""Weakly convex penalties, against closed forms, coordinate descent, skglm and refits from scratch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer

import alojax as aj
from alojax import losses, penalties
from alojax._tuning.strength import nonconvex_curve


def data(rows=40, columns=20, seed=0, active=4):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    return X, X[:, :active] @ np.resize([1.0, -0.7], active) + rng.normal(size=rows)


def mcp(strength, gamma=3.0, loss=None, **options):
    return aj.Model(loss or losses.Squared(), penalties.Mcp(strength, gamma), **options)


def clipped(b):
    return jnp.sum(jnp.minimum(abs(b), 1) - jnp.minimum(abs(b), 1) ** 2 / 2)


def firm(v, t):
    return jnp.where(abs(v) > 1, v, jnp.sign(v) * jnp.maximum(abs(v) - t, 0) / (1 - t))


def from_scratch(model_for, X, y, rows):
    """``model_for(share)`` multiplies MCP's gamma by a share, which undoes the change in n."""
    model = model_for((len(y) - 1) / len(y))
    return np.array([aj.fit(model, np.delete(X, row, 0), np.delete(y, row, 0)).predict(X[[row]])[0] for row in rows])


def by_coordinate_descent(X, y, level, gamma):
    """Breheny and Huang (2011), for centred columns of variance 1, down a fine path."""
    coef, residuals = np.zeros(X.shape[1]), y - y.mean()
    for now in np.geomspace(abs(X.T @ residuals).max() / len(y), level, 40):
        for _ in range(300 if now == level else 8):
            for column, x in enumerate(X.T):
                v = coef[column] + x @ residuals / len(y)
                new = v if abs(v) > gamma * now else np.sign(v) * max(abs(v) - now, 0) / (1 - 1 / gamma)
                residuals, coef[column] = residuals - (new - coef[column]) * x, new
    return coef


def test_orthogonal_columns_are_thresholded():
    X, plain = 10 * np.linalg.qr(data(100, 6)[0])[0], np.array([0.1, -0.3, 0.5, -0.7, 2, 0])
    for penalty, right in [
        (penalties.Mcp(20.0), [0, -0.15, 0.45, -0.7, 2, 0]),
        (penalties.Scad(20.0, 4), [0, -0.1, 0.35, -0.65, 2, 0]),
        (penalties.Mcp(20.0, factors=[0, 1, 2, 1, 1, 1]), [0.1, -0.15, 0.3, -0.7, 2, 0]),
        (penalties.Custom(20.0, clipped, prox=firm, concavity=1), firm(plain, 0.2)),
        (0 + penalties.Mcp(20.0) + penalties.Ridge(100.0), [0, -0.06, 0.18, -0.3, 1, 0]),
    ]:
        fit = aj.fit(aj.Model(losses.Squared(), penalty, intercept=False), X, X @ plain)
        np.testing.assert_allclose(fit.coef, right, atol=1e-7)


def test_a_wide_fit_is_the_minimum_that_coordinate_descent_reaches_along_the_path():
    X, y = data(40, 60)
    fit, scale = aj.fit(mcp(8.0, standardize=True), X, y), X.std(axis=0)
    np.testing.assert_allclose(fit.coef * scale, by_coordinate_descent((X - X.mean(0)) / scale, y, 0.2, 3), atol=1e-6)


@pytest.mark.thorough
def test_fits_agree_with_skglm():
    skglm = pytest.importorskip("skglm")
    (X, y), factors = data(150, 200), np.linspace(0.7, 1.5, 200)
    quadratic, logistic = skglm.datafits.Quadratic(), skglm.datafits.Logistic()
    for model, labels, datafit, theirs in [
        (mcp(22.5), y, quadratic, skglm.penalties.MCPenalty(1.0, 3.0)),
        (aj.Model(losses.Squared(), penalties.Scad(22.5)), y, quadratic, skglm.penalties.SCAD(1.0, 3.7)),
        (
            aj.Model(losses.Squared(), penalties.Mcp(22.5, factors=factors)),
            y,
            quadratic,
            skglm.penalties.WeightedMCPenalty(1.0, 3.0, factors),
        ),
        (mcp(12.0, 12.0, losses.Logistic()), np.sign(y), logistic, skglm.penalties.MCPenalty(1.0, 12.0)),
    ]:
        theta, solver = np.zeros(201), skglm.solvers.AndersonCD(max_iter=1000, tol=1e-10)
        for theirs.alpha in np.geomspace(2, float(model.penalty.strength) / 150, 100):
            theta = solver.solve(np.asfortranarray(X), labels, datafit, theirs, theta, X @ theta[:-1] + theta[-1])[0]
        fit = aj.fit(model, X, labels > 0 if datafit is logistic else labels)
        np.testing.assert_allclose(np.append(fit.coef, fit.intercept), theta, atol=1e-6)


def cases():
    (X, y), rng = data(), np.random.default_rng(1)
    units = np.geomspace(0.1, 30, 20)
    custom = aj.Model(losses.Squared(), penalties.Custom(9.0, clipped, prox=firm, concavity=1.0))
    return {
        "unscaled": (lambda share: mcp(5.0, 3 * share), X * units, y),
        "standardized": (lambda share: mcp(5.0, 3 * share, standardize=True), rng.standard_t(2, X.shape) * X, y),
        "copies": (lambda share: mcp(5.0, 3 * share), np.c_[X, -X[:, :9]], y),
        "logistic": (lambda share: mcp(4.5, 9 * share, losses.Logistic()), X, y + 2 * rng.normal(size=40) > 0),
        "targets": (lambda share: mcp(7.0, 3 * share), X, np.c_[y, X[:, 0] + rng.normal(size=40)]),
        "classes": (lambda share: mcp(6.0, 30 * share, losses.Multinomial(3)), X, np.digitize(y, [-0.7, 0.7])),
        "cox": (lambda share: mcp(9.0, 3 * share, losses.Cox()), X, np.c_[np.exp(-y), rng.random(40) < 0.8]),
        "custom": (lambda share: custom, X, y),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("standardized", "copies", "logistic", "classes"),
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("unscaled", "targets", "cox", "custom")),
    ],
)
def test_refits_are_those_from_scratch(name):
    model_for, X, y = cases()[name]
    risk = aj.loo(model_for(1), X, y)
    np.testing.assert_allclose(risk.predictions[::10], from_scratch(model_for, X, y, range(0, 40, 10)), atol=1e-6)


def test_tall_folds_are_those_from_scratch():
    X, y = data(700, 12)
    X, y, labels = np.c_[X * np.geomspace(0.1, 10, 12), np.arange(700) < 3], y + 1e6, np.arange(700) % 4
    risk = aj.kfold(mcp(24.0, standardize=True), X, y, folds=labels, rescale=True, uncertainty=False)
    right = aj.fit(mcp(18.0, standardize=True), X[labels > 0], y[labels > 0]).predict(X[::4])
    np.testing.assert_allclose(risk.predictions[::4] - right, 0, atol=1e-7)


def test_on_noise_alo_is_flagged_and_checked_risks_are_those_from_scratch():
    X, y = data(30, 80, active=0)
    with pytest.warns(aj.ReliabilityWarning):
        step = aj.alo(mcp(7.0), X, y)
    right = np.mean((from_scratch(lambda share: mcp(7.0, 3 * share), X, y, range(30)) - y) ** 2)
    assert not step.reliable and not step.value > 0.7 * right
    assert aj.path(mcp(1.0), X, y, strengths=[7.0, 30.0, 11.0]).risks[0] == pytest.approx(right)


@pytest.mark.thorough
def test_a_search_reports_the_fit_and_the_risk_of_its_model():
    X, y = load_breast_cancer(return_X_y=True)
    X, y = X[::8], y[::8]
    tuned = aj.tune(mcp(1.0, 30.0, losses.Logistic(), standardize=True), X, y)
    np.testing.assert_allclose(tuned.fit.coef, aj.fit(tuned.model, X, y).coef, rtol=1e-8)
    assert tuned.risk.value == pytest.approx(float(aj.loo(tuned.model, X, y).value))
    assert tuned.model.penalty.gamma == 30 and tuned.risk.value < 0.66 / 2  # the null model's
    np.testing.assert_array_equal(aj.fit(pickle.loads(pickle.dumps(tuned)).model, X, y).coef != 0, tuned.fit.coef != 0)


def test_folds_that_stand_in_for_leave_one_out_say_so(monkeypatch):
    X, y = data(210, 6, active=2)
    monkeypatch.setattr(nonconvex_curve, "_BUDGET", 1)
    tuned, path = aj.tune(mcp(1.0), X, y), aj.path(mcp(1.0), X, y, strengths=[60.0, 20.0])
    folds = aj.kfold(tuned.model, X, y, rescale=True)
    assert tuned.by_folds and "by 10 folds in place of leave-one-out" in repr(pickle.loads(pickle.dumps(tuned)))
    right = [folds.value, folds.se, aj.alo(tuned.model, X, y).df]
    np.testing.assert_allclose([tuned.risk.value, tuned.risk.se, tuned.risk.df], right)
    assert path.by_folds.all() and "by folds" in repr(path)
    assert path.risks[1] == pytest.approx(float(aj.kfold(mcp(20.0), X, y, rescale=True).value))


@pytest.mark.thorough
def test_a_lower_tolerance_is_met_whatever_it_costs(monkeypatch):
    monkeypatch.setattr(nonconvex_curve, "_BUDGET", 1)
    X, y = data(210, 6, active=2)
    closer = aj.tune(mcp(1.0), X, y, tol=0.001)
    assert not closer.by_folds
    assert closer.risk.value == pytest.approx(float(aj.loo(closer.model, X, y).value), rel=0.001)


@pytest.mark.thorough
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_among_many_problems_folds_may_stand_in_for_some(monkeypatch, order):
    X, y = data(210, 12, active=1)
    Y = np.c_[y, y + X[:, :8].sum(axis=1)][:, order]
    monkeypatch.setattr(nonconvex_curve, "_BUDGET", 2e6)
    each = aj.tune_each(mcp(1.0), X, Y, uncertainty=True)
    assert [tuned.by_folds for tuned in each] == [bool(at) for at in order]
    for at, labels in enumerate(Y.T):
        right = aj.tune(mcp(1.0), X, labels).risk
        np.testing.assert_allclose([each.risks[at], each.se[at], each.df[at]], [right.value, right.se, right.df])


@pytest.mark.thorough
def test_a_search_of_the_factors_keeps_the_best_strength_if_no_coefficient_is_shrunk():
    X, y = data(80, 10)
    with pytest.warns(aj.ReliabilityWarning, match="Tune only its strength"):
        many = aj.tune(mcp(1.0), X, y, over="factors")
    np.testing.assert_allclose(many.fit.coef, aj.tune(mcp(1.0), X, y).fit.coef, atol=1e-9)
    assert many.risk.value == pytest.approx(float(aj.loo(many.model, X, y).value), rel=0.01)


@pytest.mark.filterwarnings("ignore:The best strength")
def test_counts_are_tuned_as_the_repeated_rows_are():
    (X, y), counts = data(12, 8), np.full(12, 4)
    tuned = aj.tune(mcp(1.0), X, y, weights=counts, frequency=True)
    path = aj.path(mcp(1.0), np.repeat(X, 4, axis=0), np.repeat(y, 4), strengths=np.geomspace(30, 0.3, 5))
    assert tuned.risk.value < 1.02 * path.risks.min()


def test_alo_says_where_a_row_alone_keeps_the_minimum():
    x = np.r_[4.0, np.resize([1.0, -1.0], 11)]  # Its squares sum to 27, or 11 without row 0. The penalty takes away 12.
    with pytest.warns(aj.ReliabilityWarning, match=r"for row 0\. Without such a row.*no local minimum"):
        risk = aj.alo(mcp(18.0, 1.001, intercept=False), x[:, None], x)
    assert np.isnan(risk.value) and risk.fit.coef[0] == pytest.approx((27 - 18) / (27 - 12 / 1.001))


def test_a_start_does_not_bring_back_a_column_that_is_left_out():
    X, y = data(40, 3, active=3)
    start = aj.fit(aj.Model(losses.Squared()), X, y)
    fit = aj.fit(aj.Model(losses.Squared(), penalties.Mcp(0.4, factors=[np.inf, 1, 1])), X, y, start=start)
    np.testing.assert_allclose(fit.coef, [0, *aj.fit(aj.Model(losses.Squared()), X[:, 1:], y).coef], atol=1e-9)


def test_a_start_picks_the_minimum_for_the_fit_and_the_refits():
    X, y = data(40, 2, active=0)
    X[:, 1], y = X[:, 0] + 0.1 * X[:, 1], 3 * X[:, 0] + y / 3
    for column in (0, 1):
        start = aj.fit(
            aj.Model(losses.Squared(), penalties.Ridge(0.0, np.where(np.arange(2) == column, 1, np.inf))), X, y
        )
        risk = aj.kfold(mcp(10.0, standardize=True), X + 0.0, y, folds=4, start=start)
        assert np.flatnonzero(risk.fit.coef).tolist() == [column]
        right = aj.kfold(aj.Model(losses.Squared()), X[:, [column]], y, folds=4)
        np.testing.assert_allclose(risk.predictions, right.predictions, atol=1e-8)


def test_a_large_sparse_design_gives_the_dense_fit():
    X = scipy.sparse.random(600, 2000, 0.02, random_state=0, format="csr")
    y, model = X[:, :5] @ np.full(5, 8.0) + data(600, 1, active=0)[1], mcp(100.0, standardize=True)
    np.testing.assert_allclose(aj.fit(model, X, y).coef, aj.fit(model, X.toarray(), y).coef, atol=1e-9)


@pytest.mark.thorough
def test_an_accelerator_gives_the_same_refits(monkeypatch):
    X, y = data()
    right = aj.kfold(mcp(5.0, standardize=True), X, y, uncertainty=False)
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    ours = aj.kfold(mcp(5.0, standardize=True), X, y, uncertainty=False)
    np.testing.assert_allclose(ours.predictions, right.predictions, atol=1e-8)


def test_separable_classes_fail_since_the_penalty_is_bounded():
    X, _ = data()
    with pytest.warns(aj.ConvergenceWarning, match="separable"):
        assert np.isnan(aj.fit(mcp(2.0, loss=losses.Logistic()), X, X[:, 0] > 0).coef).all()


def test_bad_settings_are_refused():
    X, y = data()
    for make, message in [
        (lambda: mcp(1.0, 1.0), "gamma must be finite and above 1"),
        (lambda: aj.Model(losses.Squared(), penalties.Scad(1.0, 2.0)), "above 2"),
        (lambda: mcp(1.0, loss=losses.Pinball(0.5)), "needs a smooth loss"),
        (lambda: penalties.Mcp() + penalties.Lasso(), "cannot be added"),
        (lambda: penalties.Custom(1.0, clipped, concavity=1.0), "no prox"),
        (lambda: aj.Model(losses.Squared(), penalties.Custom(1.0, clipped, prox=firm)), "give Custom a concavity"),
        (lambda: aj.Model(losses.Squared(), penalties.Custom(1.0, clipped, prox=firm, concavity=0.2)), "concavity"),
    ]:
        with pytest.raises(ValueError, match=message):
            aj.fit(make(), X, y)


@pytest.mark.thorough
def test_derivatives_match_finite_differences():
    X, y = data(60)

    def risk(values):
        return aj.alo(mcp(*values), X, y).value

    values = jnp.array([12.0, 3.0])
    differences = [(risk(values + step) - risk(values - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(risk))(values), differences, rtol=1e-5)


@pytest.mark.thorough
def test_a_traced_check_refits_from_scratch():
    X, y = data(30, 80, active=0)
    step = jax.jit(lambda strength: aj.alo(mcp(strength), X, y))
    assert step(60.0).reliable and not step(7.0).reliable

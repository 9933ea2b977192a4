"""``Model(standardize=True)``, against plain models on columns that were scaled by hand."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
import standard_errors
from pytest import approx
from scipy import sparse
from sklearn import linear_model, model_selection, pipeline, preprocessing

import alojax as aj
from alojax import kernels, losses, penalties

rng = np.random.default_rng(0)
UNITS, WEIGHTS = np.logspace(-3, 3, 6), rng.integers(0, 4, 80) * 1.0
PLAIN = rng.normal(size=(80, 6))
X, y = (PLAIN + 5) * UNITS, PLAIN[:, :3].sum(axis=1) + rng.standard_t(4, 80)
# Word counts: a few rows hold most of each column's variance.
COUNTS = rng.poisson(np.exp(1.5 * rng.normal(size=(90, 40)) - 2.5)) * 1.0
TOPIC = np.log1p(COUNTS[:, :20]).sum(axis=1) + 0.5 * rng.normal(size=90)


def standard(penalty, loss=None, **options):
    return aj.Model(loss or losses.Squared(), penalty, standardize=True, **options)


def deviations(X, weights):
    return np.sqrt(np.diag(np.cov(X.T, aweights=weights, ddof=0)))


def by_pipeline(alpha, X, y, cv, groups=None):
    scaled = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(alpha))
    return model_selection.cross_val_predict(scaled, X, y, cv=cv, groups=groups)


@pytest.mark.parametrize(
    "penalty, loss, labels, intercept",
    [
        (penalties.Ridge(30.0), losses.Squared(), np.c_[y, y**2], True),
        (penalties.Lasso(30.0), losses.Squared(), y, False),
        (penalties.ElasticNet(5.0), losses.Multinomial(3), np.digitize(y, [-1, 1]), True),
        (penalties.GroupLasso(5.0, [0, 0, 1, 1, 2, 2]), losses.Logistic(), y > 0, True),
        (penalties.FusedLasso(9.0) + penalties.Quadratic(9.0, np.eye(2), [0, 3]), losses.Squared(), y, True),
        (penalties.Ridge(9.0), losses.Pinball(0.3), y, True),
    ],
)
def test_the_penalty_sees_columns_of_unit_weighted_deviation(penalty, loss, labels, intercept):
    scale, plain = deviations(X, WEIGHTS), aj.Model(loss, penalty, intercept=intercept)
    model = standard(penalty, loss, intercept=intercept)
    ours, theirs = aj.fit(model, X, labels, weights=WEIGHTS), aj.fit(plain, X / scale, labels, weights=WEIGHTS)
    assert np.asarray(ours.coef).T * scale == approx(np.asarray(theirs.coef).T, abs=1e-7)
    assert np.asarray(ours.predict(X)) == approx(np.asarray(theirs.predict(X / scale)), abs=1e-6)

    folds = np.arange(80) % 2
    held = np.asarray(aj.kfold(model, X, labels, weights=WEIGHTS, folds=folds).predictions)
    expected = aj.fit(model, X[folds == 0], labels[folds == 0], weights=WEIGHTS[folds == 0]).predict(X[folds == 1])
    assert held[folds == 1] == approx(np.asarray(expected), abs=1e-5)


def test_bounds_are_in_the_columns_own_units():
    coef = np.asarray(aj.fit(standard(penalties.Ridge(1.0) + penalties.Box(upper=2.0)), X, y).coef)
    assert coef[:3] == approx(2.0) and (coef[3:] < 1).all()


@pytest.mark.parametrize("column", [np.full(80, 0.1), np.where(np.arange(80) % 2, 0.3, 0.1 + 0.2), np.zeros(80)])
def test_a_constant_column_is_not_blown_up(column):
    coef = np.asarray(aj.fit(standard(penalties.Ridge(5.0)), np.c_[X * 1e160, column], y).coef)
    assert coef[:-1] * 1e160 == approx(np.asarray(aj.fit(standard(penalties.Ridge(5.0)), X, y).coef))
    assert abs(coef[-1]) < 1e-12


def test_a_large_sparse_matrix_gives_what_its_array_does():
    matrix = sparse.random_array((600, 2000), density=0.02, rng=1).tolil()
    matrix[:, 0], matrix[:, 1], matrix[:, 2] = 0.1, 1e6 + np.linspace(0, 1, 600)[:, None], 0
    labels, weights = matrix[:, 3:50].sum(axis=1) + np.linspace(0, 1, 600), 1.0 * (np.arange(600) % 3)
    found = [
        aj.holdout(standard(penalties.Lasso(30.0)), each, labels, weights=weights)
        for each in (matrix.tocsr(), matrix.toarray())
    ]
    assert np.asarray(found[0].fit.coef) == approx(np.asarray(found[1].fit.coef), abs=1e-7)
    assert found[0].value == approx(float(found[1].value)) and found[0].fit.coef[1] > 0


def test_a_search_on_a_large_sparse_matrix_allows_for_the_scales_and_refits_a_sample():
    rng, (rows, columns) = np.random.default_rng(0), (200, 5300)
    matrix = sparse.random_array((rows, 100), density=0.06, rng=rng, data_sampler=rng.standard_normal)
    labels = matrix @ (rng.normal(size=100) * (np.arange(100) < 30)) + rng.normal(size=rows) / 2
    padded = sparse.hstack([matrix, sparse.csr_array((rows, columns - 100))], format="csr")  # so that it stays sparse
    best = aj.tune(standard(penalties.Lasso()), padded, labels, estimator=partial(aj.alo, probes=500))
    dense = matrix.toarray()
    exact = aj.loo(best.model, dense, labels, uncertainty=False)
    assert best.risk.reliable and float(best.risk.value) == approx(float(exact.value), rel=0.02)
    at_shared_scales = aj.loo(aj.Model(losses.Squared(), best.model.penalty), dense / dense.std(axis=0), labels)
    errors = [np.asarray(each.predictions - exact.predictions) for each in (best.risk, at_shared_scales)]
    stepped = ~np.asarray(best.risk.refitted)
    assert stepped.sum() >= 72 and np.linalg.norm(errors[0][stepped]) < 0.7 * np.linalg.norm(errors[1][stepped])


def test_searches_do_not_depend_on_units():
    model, plain = standard(penalties.Lasso()), aj.Model(losses.Squared(), penalties.Lasso())
    ours, theirs = aj.tune(model, X, y), aj.tune(plain, X / X.std(axis=0), y)
    assert ours.model.standardize and "standardize=True" in repr(pickle.loads(pickle.dumps(ours)))
    assert np.asarray(ours.predict(X)) == approx(np.asarray(theirs.predict(X / X.std(axis=0))), abs=1e-6)
    for call in (
        lambda X: aj.path(model, X, y, strengths=[3.0, 30.0]).intercepts,
        lambda X: aj.grid(aj.product(model, strength=[3.0, 30.0]), X, y).risks,
        lambda X: aj.nested(model, X, y, folds=2).predictions,
        lambda X: aj.tune(standard(penalties.Ridge()), X, y, over="factors", steps=3).predict(X),
        lambda X: aj.attribution(model, X, y, X[:2]),
        lambda X: aj.gcv(model, X, y).value,
        lambda X: aj.learning_curve(standard(penalties.Ridge(9.0)), X, y, sizes=[20, 40]).risks,
        lambda X: aj.monotonize(standard(penalties.Ridge(9.0)), X, y).predict(X),
    ):
        assert np.asarray(call(X)) == approx(np.asarray(call(X / UNITS)), rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("columns", [40, 200])
def test_refits_take_the_scales_from_their_own_rows(columns):
    wide, groups = np.c_[COUNTS, np.random.default_rng(1).poisson(0.05, (90, columns - 40))], np.arange(90) // 9
    model, by_group = standard(penalties.Ridge(60.0)), model_selection.LeaveOneGroupOut()
    expected = by_pipeline(60.0, wide, TOPIC, by_group, groups)
    by_groups, by_folds = aj.loo(model, wide, TOPIC, groups=groups), aj.kfold(model, wide, TOPIC, folds=groups)
    assert np.asarray(by_groups.predictions) == approx(expected) and np.asarray(by_folds.predictions) == approx(
        expected
    )
    unscaled = wide, expected - TOPIC, 60 * wide.var(axis=0)
    assert by_groups.se == approx(standard_errors.of_squared_error(*unscaled, near=groups == groups[:, None]))
    assert by_folds.se == approx(standard_errors.of_squared_error(*unscaled), rel=0.02)
    assert aj.loo(model, wide, TOPIC, groups=groups, tol=0.01).value == approx(np.mean((expected - TOPIC) ** 2), 0.03)


def test_rows_that_set_a_scale_are_flagged_by_alo_and_refitted_by_a_search():
    tuned = aj.tune(standard(penalties.Ridge()), COUNTS, TOPIC)
    alpha = float(tuned.model.penalty.strength)
    exact = np.mean((by_pipeline(alpha, COUNTS, TOPIC, model_selection.LeaveOneOut()) - TOPIC) ** 2)
    assert tuned.risk.reliable and tuned.risk.value == approx(exact, rel=0.02)
    assert aj.loo(tuned.model, COUNTS, TOPIC).value == approx(exact)
    assert aj.grid(aj.product(tuned.model, strength=[1e3, alpha]), COUNTS, TOPIC).risks[1] == approx(exact, rel=0.02)
    with pytest.warns(aj.ReliabilityWarning, match="Call loo"):
        assert aj.alo(tuned.model, COUNTS, TOPIC).value < 0.9 * exact
    assert aj.path(tuned.model, COUNTS, TOPIC, strengths=[alpha]).risks[0] == approx(exact, rel=0.02)
    with pytest.warns(aj.ReliabilityWarning, match="Call loo"):
        aj.path(tuned.model, COUNTS, TOPIC, strengths=[alpha], tol=None)


def ridge_risks(X, y, strengths):
    """By brute force: each row is predicted by a ridge fit on the other rows, standardized by themselves."""
    errors = []
    for row in range(len(y)):
        rest, labels = np.delete(X, row, axis=0), np.delete(y, row)
        scaler = preprocessing.StandardScaler().fit(rest)
        left, values, right = np.linalg.svd(scaler.transform(rest), full_matrices=False)
        coefs = values / (values**2 + np.c_[strengths]) * (left.T @ labels) @ right
        errors.append(coefs @ scaler.transform(X[[row]])[0] + labels.mean() - y[row])
    return np.mean(np.square(errors), axis=0)


@pytest.mark.filterwarnings("ignore:.*limit:alojax.ReliabilityWarning")
@pytest.mark.parametrize("rows, nonzero", [(60, 0.08), (60, 1.0), (220, 0.02)])
@pytest.mark.parametrize("seed", range(2))
def test_a_choice_does_not_rest_on_scales_that_saw_the_held_out_row(rows, nonzero, seed):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(0, 1.6, (rows, 24)) * (rng.random((rows, 24)) < nonzero)
    y = np.log1p(X[:, :4]).sum(axis=1) + 0.5 * rng.normal(size=rows)
    model, strengths = standard(penalties.Ridge()), np.geomspace(1e6, 0.1, 22)
    tuned, path = aj.tune(model, X, y), aj.path(model, X, y, strengths=strengths)
    chosen = [tuned.model, path.best, aj.tune_each(model, X, y[:, None], strengths=strengths)[0].model]
    found, least = ridge_risks(X, y, [each.penalty.strength for each in chosen]), ridge_risks(X, y, strengths)
    assert (found < 1.05 * least.min()).all() and tuned.risk.value == approx(found[0], rel=0.02)
    assert np.asarray(path.risks)[path.reliable] == approx(least[np.asarray(path.reliable)], rel=0.1)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(50, 12), (30, 70), (140, 70)], ids=["small", "wide", "shared factor"])
@pytest.mark.parametrize(
    "penalty, loss",
    [
        (penalties.Ridge(0.01), losses.Squared()),
        (penalties.Ridge(3.0), losses.Logistic()),
        (penalties.Lasso(3.0), losses.Squared()),
        (penalties.ElasticNet(2.0), losses.Logistic()),
    ],
)
def test_batched_refits_are_fits_on_columns_scaled_by_hand(penalty, loss, shape, intercept):
    rng, (rows, columns) = np.random.default_rng(0), shape
    X, weights = rng.lognormal(0, 1.5, shape), rng.uniform(0.5, 2, rows)
    X[:, 0] = 0.3 + 5 * (np.arange(rows) == 0)  # constant without its row
    X[1, 1], X[2, 2] = 1e4, 1e7  # each holds nearly all of a variance
    y = np.log(X[:, 3:6]).sum(axis=1) + rng.normal(size=rows)
    y = 1.0 * (y > 0) if isinstance(loss, losses.Logistic) else y
    model, plain = standard(penalty, loss, intercept=intercept), aj.Model(loss, penalty, intercept=intercept)
    new, full = rng.lognormal(size=(3, columns)), aj.fit(model, X, y, weights=weights)
    changes = np.asarray(aj.attribution(model, X, y, new, weights=weights, tol=0))
    for row in range(6):
        rest, labels, own = (np.delete(each, row, axis=0) for each in (X, y, weights))
        scale = np.where(np.ptp(rest, axis=0) > 0, deviations(rest, own), 1)
        expected = aj.fit(plain, rest / scale, labels, weights=own).predict(new / scale) - full.predict(new)
        assert changes[:, row] == approx(np.asarray(expected), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("shape", [(60, 150), (2400, 700)])
def test_a_search_poses_no_design_for_a_refit(shape, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1.5, shape)
    monkeypatch.delattr("alojax._risk.refits.refit._at_own_scales")
    tuned = aj.tune(standard(penalties.Ridge()), X, np.log(X[:, :5]).sum(axis=1) + rng.normal(size=len(X)))
    assert tuned.risk.reliable and tuned.risk.refitted.any()


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize(
    "alo", [aj.alo, pytest.param(jax.jit(aj.alo), marks=pytest.mark.thorough)], ids=["host", "jit"]
)
@pytest.mark.parametrize("penalty", [penalties.Ridge(30.0), penalties.Lasso(15.0)])
def test_the_flag_sees_a_row_that_holds_nearly_all_of_a_variance(penalty, alo):
    model, seen = standard(penalty), set()
    for outlier in (0, 30, 1e3, 1e6):
        columns = np.array(PLAIN)
        columns[0, 0] += outlier
        risk = alo(model, columns, y)
        error = abs(float(risk.value / aj.loo(model, columns, y).value) - 1)
        assert error < 0.1 if risk.reliable else error > 0.02
        seen.add(bool(risk.reliable))
    assert seen == {True, False}


def test_a_search_corrects_for_the_scales_under_a_softmax():
    classes = np.digitize(TOPIC, [1, 3])
    tuned = aj.tune(standard(penalties.Ridge(), losses.Multinomial(3)), COUNTS, classes)
    assert tuned.risk.value == approx(float(aj.loo(tuned.model, COUNTS, classes).value), rel=0.02)


def test_neighbors_leave_the_scales_too():
    near = abs(np.arange(90) - np.arange(90)[:, None]) <= 2
    expected = by_pipeline(20.0, COUNTS, TOPIC, [(np.flatnonzero(~row), [at]) for at, row in enumerate(near)])
    risk = aj.loo(standard(penalties.Ridge(20.0)), COUNTS, TOPIC, neighbors=2, tol=0.01)
    assert risk.value == approx(np.mean((expected - TOPIC) ** 2), rel=0.02)


def test_a_kernel_is_refused():
    with pytest.raises(ValueError, match="Standardize X itself"):
        standard(penalties.Ridge(), kernel=kernels.Rbf())


@pytest.mark.thorough
@pytest.mark.parametrize("estimator", [aj.alo, partial(aj.kfold, folds=np.arange(80) % 3)])
def test_jax_agrees_with_the_host_and_differentiates_the_scales(estimator):
    def risk(X, weights):
        return estimator(standard(penalties.Ridge(30.0)), X, y, weights=weights, uncertainty=False).value

    weights = WEIGHTS + 1
    value, (by_X, by_weights) = jax.jit(jax.value_and_grad(risk, (0, 1)))(X, weights)
    along_X, along_weights = 1e-5 * UNITS * rng.normal(size=X.shape), 1e-5 * rng.normal(size=80)
    change = (risk(X + along_X, weights + along_weights) - risk(X - along_X, weights - along_weights)) / 2
    assert value == approx(float(risk(X, weights)))
    assert np.vdot(by_X, along_X) + by_weights @ along_weights == approx(float(change), rel=1e-4)


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("batched", [True, False])
def test_a_wide_ridge_is_checked_at_its_own_scales_whatever_that_costs(monkeypatch, batched):
    monkeypatch.setattr("alojax._tuning.strength.sweep_review._COSTLY_FIT", 0)
    if not batched:
        monkeypatch.setattr("alojax._risk.refits.refit_methods._at_own_scales", lambda refits: None)
    rng = np.random.default_rng(0)
    X = (rng.random((60, 200)) < 0.1) * rng.lognormal(size=(60, 200))
    y = X[:, :40] @ rng.normal(size=40) + rng.normal(size=60)
    best = aj.tune(aj.Model(losses.Squared(), penalties.Ridge(), standardize=True), X, y)
    assert best.risk.reliable
    np.testing.assert_allclose(best.risk.value, aj.loo(best.model, X, y).value, rtol=0.01)

"""Attribution and prediction intervals, against a refit without each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse, special
from sklearn import linear_model

import alojax as aj
from alojax import kernels, losses, penalties
from alojax._data.status import quiet
from alojax._risk import held_out_fits

ROWS = 39
GROUPS = np.array(list("qwertyuiopasd"))[np.random.default_rng(0).permutation(ROWS) % 13]


def ridge(strength=3.0, **options):
    return aj.Model(losses.Squared(), penalties.Ridge(strength), **options)


def poisson(y, z):
    return jnp.exp(z) - y * z


def data(columns=6, rows=ROWS, labels="amounts", seed=0):
    rng = np.random.default_rng(seed)
    X, new = np.split(rng.standard_t(5, (rows + 5, columns)) + 1, [rows])
    z = (X[:, 0] - X[:, 1]) / 2
    y = {
        "amounts": z + rng.standard_t(4, rows),
        "counts": rng.poisson(np.exp(z / 2)),
        "binary": z + rng.logistic(size=rows) > 0,
        "classes": np.digitize(z + rng.logistic(size=rows), [-0.7, 0.7]),
        "targets": z[:, None] + rng.normal(size=(rows, 2)),
        "dispersed": rng.negative_binomial(2, 2 / (2 + np.exp(1 + z / 2))),
        "times": np.column_stack([rng.exponential(np.exp(z)), rng.uniform(size=rows) < 0.8]),
        "trials": rng.multinomial(5, np.column_stack([special.expit(z), special.expit(-z)])),
    }[labels]
    return X, 1.0 * y, new


def refits(model, X, y, new, groups=None, weights=None, offset=None, offset_new=None, method="predict"):
    """From fits on the other rows alone: (new rows, rows) predictions, and each row's own."""
    labels = np.arange(len(y)) if groups is None else groups
    weights, found, own = np.ones(len(y)) if weights is None else weights, {}, {}
    for label in set(labels):
        kept = labels != label
        fit = aj.fit(model, X[kept], y[kept], weights=weights[kept], offset=None if offset is None else offset[kept])
        found[label] = np.asarray(getattr(fit, method)(new, offset_new))
        own[label] = np.asarray(getattr(fit, method)(X, offset))
    return np.stack([found[label] for label in labels], 1), np.array([own[label][i] for i, label in enumerate(labels)])


def changes(model, X, y, new, **options):
    fit = aj.fit(model, X, y, weights=options.get("weights"), offset=options.get("offset"))
    return refits(model, X, y, new, offset_new=0, **options)[0] - np.asarray(fit.predict(new, 0))[:, None]


def jackknife_plus(means, residuals, rank):
    return -np.sort(residuals - means, axis=1)[:, rank - 1], np.sort(residuals + means, axis=1)[:, rank - 1]


EXACT = {
    "ridge": (ridge(), {}),
    "no intercept": (ridge(intercept=False), {}),
    "wide": (ridge(), {"columns": 80}),
    "all but interpolating": (ridge(1e-10), {"columns": 80}),
    "least norm": (aj.Model(losses.Squared()), {"columns": 80}),
    "kernel": (ridge(0.3, kernel=kernels.Rbf(3.0)), {}),
    "targets": (ridge(), {"labels": "targets"}),
    "wide targets": (ridge(), {"labels": "targets", "columns": 80}),
}
INEXACT = {
    "lasso": (aj.Model(losses.Squared(), penalties.Lasso(4.0)), {"columns": 60}),
    "elastic net of more columns than rows": (
        aj.Model(losses.Squared(), penalties.ElasticNet(3.0, 0.02)),
        {"columns": 120},
    ),
    "poisson": (aj.Model(losses.Poisson(), penalties.Ridge(1.0)), {"labels": "counts"}),
    "standardized": (aj.Model(losses.Squared(), penalties.ElasticNet(3.0), standardize=True), {}),
    "logistic lasso": (aj.Model(losses.Logistic(), penalties.Lasso(1.0)), {"labels": "binary"}),
    "multinomial": (aj.Model(losses.Multinomial(3), penalties.Ridge(1.0)), {"labels": "classes"}),
    "multinomial lasso": (aj.Model(losses.Multinomial(3), penalties.Lasso(1.0)), {"labels": "classes", "columns": 3}),
    "support vectors": (aj.Model(losses.EpsilonInsensitive(0.3), penalties.Ridge(2.0)), {}),
    "quantile": (aj.Model(losses.Pinball(0.7), penalties.Lasso(1.0)), {}),
    "group lasso": (aj.Model(losses.Squared(), penalties.GroupLasso(9.0, np.arange(6) // 2)), {}),
}
LIKELIHOODS = {
    "binomial": (aj.Model(losses.Binomial(), penalties.Ridge(1.0)), {"labels": "trials"}),
    "cox": (aj.Model(losses.Cox(), penalties.Ridge(2.0)), {"labels": "times"}),
    "cox lasso": (aj.Model(losses.Cox(), penalties.Lasso(2.0)), {"labels": "times"}),
    "dispersion": (
        aj.Model(losses.NegativeBinomial(None), penalties.Ridge(1.0)),
        {"labels": "dispersed", "columns": 3},
    ),
    "ordinal": (aj.Model(losses.Ordinal(3), penalties.Ridge(1.0)), {"labels": "classes"}),
    "weibull": (aj.Model(losses.Weibull(), penalties.Ridge(1.0)), {"labels": "times"}),
}


SLOW = {"quantile", "support vectors", "multinomial lasso", "dispersion", "ordinal", "weibull"}


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW)) for name in names]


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


@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
@pytest.mark.parametrize("name", cases(LIKELIHOODS))
def test_other_likelihoods(name, groups):
    model, options = LIKELIHOODS[name]
    X, y, new = data(**options)
    exact = aj.attribution(model, X, y, new, groups=groups, tol=0)
    assert np.asarray(exact) == approx(changes(model, X, y, new, groups=groups), abs=1e-5)
    risk, moves = aj.alo(model, X, y, groups=groups), aj.attribution(model, X, y, X, groups=groups, tol=None)
    assert np.diagonal(moves) == approx(np.asarray(risk.predictions - risk.fit.predict(X)), abs=1e-6)


@pytest.mark.thorough
def test_each_held_out_mean_has_its_own_shared_parameters():
    def lognormal(y, z, shared):
        return (jnp.log(y) - z) ** 2 * jnp.exp(-2 * shared[0]) / 2 + shared[0]

    loss = losses.Custom(lognormal, shared=[0.0], mean=lambda z, shared: jnp.exp(z + jnp.exp(2 * shared[0]) / 2))
    (X, y, new), model = data(columns=2), aj.Model(loss, penalties.Ridge(1.0))
    y = np.exp(y / 2)
    means, own = refits(model, X, y, new, method="predict_mean")
    scales = np.exp([aj.fit(model, X[kept], y[kept]).shared[0] for kept in ~np.eye(ROWS, dtype=bool)])
    right = np.array(jackknife_plus(means, abs(y - own) / (own * scales) * (means * scales), 36))
    assert np.array(aj.prediction_interval(model, X, y, new)) == approx(right, abs=1e-5)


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


def test_failures_and_poor_steps_are_reported():
    X, y, new = data(columns=30, labels="binary")
    with pytest.warns(aj.ReliabilityWarning, match="off exact ones"):
        aj.attribution(aj.Model(losses.Logistic(), penalties.Lasso(1e-3)), X, y, new, tol=None)
    with pytest.warns(aj.ConvergenceWarning):
        assert np.isnan(aj.attribution(aj.Model(losses.Logistic()), X, y, new)).all()
    X, y, new = data(labels="counts")
    X[:, 2], y[:3] = np.arange(ROWS) < 3, (2, 0, 0)
    with pytest.warns(aj.ConvergenceWarning, match="refit without row 0"):
        assert np.isnan(aj.prediction_interval(aj.Model(losses.Poisson()), X, y, new)).all()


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


@pytest.mark.parametrize("name", cases(["wide", "kernel", "targets", "lasso", "support vectors", "quantile"]))
def test_intervals_are_those_of_exact_refits(name):
    model, options = (EXACT | INEXACT)[name]
    X, y, new = data(**options)
    means, own = refits(model, X, y, new)
    right = np.array(jackknife_plus(means, abs(y - own), 32))
    assert np.array(aj.prediction_interval(model, X, y, new, 0.8)) == approx(right, abs=1e-5)


def test_intervals_for_counts_are_on_their_scale_and_never_negative():
    (X, y, new), offset, offset_new = data(labels="counts"), np.cos(np.arange(ROWS)), 1.5 * np.arange(5) - 2
    model = INEXACT["poisson"][0]
    means, own = refits(model, X, y, new, offset=offset, offset_new=offset_new, method="predict_mean")
    right = np.array(jackknife_plus(means, abs(y - own) * np.sqrt(means / own), 36))
    assert (right[0] < 0).any() and (right[0] > 0).any()
    for loss in (model.loss, losses.Custom(poisson, mean=jnp.exp), poisson):
        found = aj.prediction_interval(aj.Model(loss, model.penalty), X, y, new, offset=offset, offset_new=offset_new)
        assert np.array(found) == approx(np.maximum(right, 0), abs=1e-6)


@pytest.mark.parametrize(
    "loss, variance",
    [
        (losses.Gamma(), lambda mean: mean**2),
        (losses.Tweedie(1.3), lambda mean: mean**1.3),
        (losses.NegativeBinomial(0.5), lambda mean: mean + mean**2 / 2),
        (lambda y, z: (y - jnp.exp(z)) ** 2, np.ones_like),
    ],
    ids=["gamma", "tweedie", "negative binomial", "least squares of exp(z)"],
)
def test_residuals_are_scaled_by_the_variance_function(loss, variance):
    (X, y, new), model = data(columns=2, labels="dispersed"), aj.Model(loss, penalties.Ridge(1.0))
    means, own = refits(model, X, y + 1, new, method="predict_mean")
    right = np.array(jackknife_plus(means, abs(y + 1 - own) * np.sqrt(variance(means) / variance(own)), 32))
    assert np.array(aj.prediction_interval(model, X, y + 1, new, 0.8, tol=0)) == approx(np.maximum(right, 0), abs=1e-5)


@pytest.mark.parametrize("level", [1.5, -3.0], ids=["large counts", "rare counts"])
def test_the_rows_of_the_greatest_means_are_covered(level):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 2))
    y, model = rng.poisson(np.exp(level + 0.6 * X[:, 0])), aj.Model(losses.Poisson(), penalties.Ridge())
    top = 1000 + np.flatnonzero(X[1000:, 0] > 1.3)
    low, high = aj.prediction_interval(model, X[:1000], y[:1000], X[top])
    assert np.mean((low <= y[top]) & (y[top] <= high)) > 0.83


@pytest.mark.parametrize("labels", ["amounts", "targets"])
def test_weights_as_precisions(labels, monkeypatch):
    (X, y, new), weights, weights_new = data(labels=labels), np.arange(ROWS) % 4 * 3.0, np.geomspace(0.1, 10, 5)
    kept = weights > 0
    means, own = refits(ridge(), X[kept], y[kept], new, weights=weights[kept])
    ratios = np.sqrt(weights[kept] / weights_new[:, None]).reshape(5, -1, *[1] * (y.ndim - 1))
    right = np.array(jackknife_plus(means, abs(y[kept] - own) * ratios, 27))  # 0.9 of 29 + 1 rows
    monkeypatch.setattr(held_out_fits, "CHUNK_NUMBERS", 2 * y.size * y.ndim)
    found = aj.prediction_interval(ridge(), X, y, new, weights=weights, weights_new=weights_new)
    assert np.array(found) == approx(right)
    found = aj.prediction_interval(ridge(), X, y, new, weights=weights, weights_new=1)
    assert np.array(found)[:, 2] == approx(right[:, 2])


@pytest.mark.thorough
def test_checked_intervals_mend_what_one_step_gets_wrong():
    X, y, new = data(columns=300, rows=150, seed=1)
    model = aj.Model(losses.Squared(), penalties.Lasso(0.3))
    exact = np.array(aj.prediction_interval(model, X, y, new, tol=0))
    with pytest.warns(aj.ReliabilityWarning):
        plain = np.array(aj.prediction_interval(model, X, y, new, tol=None))
    width = np.mean(exact[1] - exact[0])
    assert (
        abs(np.array(aj.prediction_interval(model, X, y, new)) - exact).max() < 0.02 * width < abs(plain - exact).min()
    )


def test_weights_count_as_repeats_or_as_shares():
    (X, y, new), counts = data(), np.arange(ROWS) % 4
    repeated = np.repeat(np.arange(ROWS), counts)
    right = np.array(aj.prediction_interval(ridge(), X[repeated], y[repeated], new))
    assert np.array(aj.prediction_interval(ridge(), X, y, new, weights=counts, frequency=True)) == approx(right)
    right = np.array(aj.prediction_interval(ridge(), X[counts > 0], y[counts > 0], new))
    assert np.array(aj.prediction_interval(ridge(0.3), X, y, new, weights=0.1 * (counts > 0))) == approx(right)


def test_a_new_group_counts_for_a_whole_group():
    X, y, new = data()
    means, own = refits(ridge(), X, y, new, groups=GROUPS)
    right = jackknife_plus(means, abs(y - own), 34)  # 0.8 of 39 + 3 rows
    assert np.array(aj.prediction_interval(ridge(), X, y, new, 0.8, groups=GROUPS)) == approx(np.array(right))


def test_frames_sparse_matrices_and_chunks_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    X, new = (sparse.random_array((rows, 12_000), density=0.01, rng=rng, format="csr") for rows in (99, 90))
    y, dense = rng.normal(size=99), X.toarray()
    right = linear_model.Ridge(3.0).fit(dense[1:], y[1:]).predict(new) - linear_model.Ridge(3.0).fit(dense, y).predict(
        new
    )
    assert np.asarray(aj.attribution(ridge(), X, y, new))[:, 0] == approx(right)
    whole = np.array(aj.prediction_interval(ridge(), dense, y, new.toarray()))
    monkeypatch.setattr(held_out_fits, "CHUNK_NUMBERS", 2**17)
    assert np.array(aj.prediction_interval(ridge(), X, y, new)) == approx(whole)

    X, y, new = data()
    frame, other = (pd.DataFrame(each).add_prefix("x") for each in (X, new))
    found = aj.prediction_interval(ridge(), frame, list(y), other[other.columns[::-1]])
    assert np.array(found) == approx(np.array(aj.prediction_interval(ridge(), X, y[:, None], new)))


X, y, new = data()


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"level": 0.99}, "needs at least 99 rows.* count as 39.*level to 0.975"),
        ({"level": 0.95, "groups": GROUPS}, "needs at least 19 groups.* count as 13"),
        ({"weights": 1 + 1e3 * (np.arange(ROWS) < 2)}, "needs at least 9 rows"),
        ({"level": 90}, "between 0 and 1"),
        ({"tol": 1}, "tol is 1"),
        ({"weights_new": [1, 2]}, "weights_new has shape .* X_new has 5 rows"),
        ({"weights_new": 0}, "weights_new must be"),
        ({"weights_new": 1, "frequency": True}, "Leave one out"),
        ({"model": aj.Model(lambda y, z: (y / 10 - z) ** 2)}, "mean of y is unknown"),
        ({"offset": y}, "offset_new"),
        ({"offset_new": [1, 2]}, "new rows, offset has shape"),
        ({"X_new": new[:, 1:]}, "X_new has 5 columns"),
        ({"X_new": new[:0]}, "X_new has no rows"),
        ({"X_new": new[0]}, "new rows, X has shape"),
        ({"X_new": new * np.nan}, "new rows, X must be finite"),
        ({"model": aj.Model(losses.Logistic()), "y": y > 0}, "predicts classes"),
        ({"model": aj.Model(losses.Custom(lambda y, z: (y - z.sum()) ** 2, outputs=2))}, "one output for each target"),
        ({"model": aj.Model(losses.Weibull()), "y": data(labels="times")[1]}, "censored"),
        ({"model": aj.Model(losses.Binomial()), "y": data(labels="trials")[1]}, "one output for each target"),
        ({"model": linear_model.Ridge()}, "must be a Model"),
    ],
)
def test_bad_input_is_refused(changed, message):
    with pytest.raises(ValueError, match=message):
        aj.prediction_interval(**{"model": ridge(), "X": X, "y": y, "X_new": new} | changed)


def test_a_search_is_not_its_model():
    with pytest.raises(ValueError, match=r"is a Tuned, .* Give its attribute model"):
        aj.prediction_interval(aj.tune(ridge(), X, y), X, y, new)


def test_the_least_number_of_rows_is_enough():
    means, own = refits(ridge(), X[:9], y[:9], new)
    expected = np.array(jackknife_plus(means, abs(y[:9] - own), 9))
    assert np.array(aj.prediction_interval(ridge(), X[:9], y[:9], new, 0.9)) == approx(expected)


def test_refits_and_vast_results_are_refused():
    with pytest.raises(ValueError, match="needs tol=None"):
        jax.jit(aj.prediction_interval)(ridge(), X, y, new)
    many = np.ones((10**6, 1))
    with pytest.raises(ValueError, match="fewer new rows"):
        aj.attribution(ridge(), many, many, many)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
@pytest.mark.parametrize("name", ["kernel", "lasso", "multinomial"])
def test_jit_agrees_with_the_host(name):
    model, options = (EXACT | INEXACT)[name]
    X, y, new = data(**options)
    plain = np.asarray(aj.attribution(model, X, y, new, tol=None))
    assert jax.jit(aj.attribution)(model, X, y, new) == approx(plain, abs=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("weights_new", [None, np.arange(1.0, 6)])
def test_intervals_have_derivatives(weights_new):
    X, y, new = data(labels="counts")

    def width(strength):
        model, weights = aj.Model(losses.Poisson(), penalties.Ridge(strength)), 1 + np.arange(ROWS) % 3
        given = {"weights": weights, "weights_new": weights_new, "groups": GROUPS, "tol": None}
        low, high = aj.prediction_interval(model, X, y, new, 0.7, **given)
        return (high - low).sum()

    value, slope = jax.jit(jax.value_and_grad(width))(9.0)
    assert (value, slope) == approx((float(width(9.0)), float(width(9.0001) - width(8.9999)) / 2e-4), rel=1e-4)

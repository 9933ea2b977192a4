"""`tune_each`, against scikit-learn, refits in NumPy, and `tune` on each problem alone."""

import io
import pickle
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import lasso, ridge
from scipy import sparse, special
from sklearn import linear_model as lm

import alojax as aj
from alojax import losses, metrics, penalties

thorough = pytest.mark.thorough
LOGISTIC = losses.Logistic()
pytestmark = pytest.mark.filterwarnings("ignore:.*limit:alojax.ReliabilityWarning")


def draw(rows=120, columns=6, count=4, kind="real", stack=False, seed=0):
    """Heavy-tailed columns of unlike scales, and signals from weak to strong."""
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, size=(count if stack else 1, rows, columns))
    coef = rng.normal(size=(count, columns, 1)) * (np.arange(columns) < 4)[:, None]
    Z = (X @ coef)[..., 0].T * np.geomspace(0.2, 1, count)
    Y = {
        "real": lambda: Z + rng.standard_t(4, size=Z.shape),
        "binary": lambda: 1.0 * (rng.logistic(size=Z.shape) < Z - 1),
        "count": lambda: 1.0 * rng.poisson(np.exp(np.tanh(Z))),
    }[kind]()
    X = X * np.geomspace(1, 5, columns) + 2
    return X if stack else X[0], Y


def each_alone(model, X, Y, **given):
    def own(value, k):
        return value[:, k] if np.ndim(value) == 2 else value

    return [
        aj.tune(model, X[k] if np.ndim(X) == 3 else X, Y[:, k], **{name: own(v, k) for name, v in given.items()})
        for k in range(Y.shape[1])
    ]


@pytest.fixture
def no_fallback(monkeypatch):
    module = sys.modules["alojax._tuning.tune_each"]
    monkeypatch.setattr(module, "tune_strength", lambda *_: pytest.fail("A problem was tuned alone."))


@pytest.mark.parametrize("shape", [(120, 6), (30, 80)])
def test_ridge_targets_match_scikit_learn(shape, no_fallback):
    X, Y = draw(*shape, count=9)
    found = aj.tune_each(ridge(), X, Y)
    theirs = lm.RidgeCV(np.geomspace(1e-4, 1e9, 800), alpha_per_target=True, store_cv_results=True).fit(X, Y)
    assert_allclose(found.risks, theirs.cv_results_.mean(axis=0).min(axis=1), rtol=2e-4)
    at_ours = lm.Ridge(np.asarray(found.strengths)).fit(X, Y)
    assert_allclose(found.coefs, at_ours.coef_, atol=1e-7)
    assert_allclose(found.predict(X[:7]), at_ours.predict(X[:7]), atol=1e-7)
    left_out = lm.Ridge(np.asarray(found.strengths)).fit(X[1:], Y[1:]).predict(X[:1])[0]
    assert_allclose([each.risk.predictions[0] for each in found], left_out, atol=1e-7)


def test_ridge_targets_of_any_scale_and_noise(no_fallback):
    X, Y = draw()
    quiet = X @ np.arange(6) + 1e-3 * Y[:, 0]
    Y = np.c_[1e-30 * Y[:, 1], 1e30 * Y[:, 1], Y[:, 2] + 1e7, quiet]
    assert_allclose(
        aj.tune_each(ridge(), X, Y).risks, [each.risk.value for each in each_alone(ridge(), X, Y)], rtol=2e-4
    )


def test_ridge_targets_whose_strengths_lie_far_apart(no_fallback):
    X, Y = draw(rows=450, columns=8, count=12)
    X, Y = X * 10.0 ** np.arange(-4, 4), np.c_[Y, np.random.default_rng(2).normal(size=(450, 8))]
    found = aj.tune_each(ridge(), X, Y)
    assert np.ptp(np.log10(found.strengths)) > 12
    assert_allclose(found.risks, [each.risk.value for each in each_alone(ridge(), X, Y)], rtol=2e-4)
    assert_allclose(
        found.predict(X).T, [aj.fit(each.model, X, y).predict(X) for each, y in zip(found, Y.T, strict=True)], atol=1e-6
    )


def pseudo_huber(y, z):
    return jnp.sqrt(1 + (y - z) ** 2)


WEIGHTS = np.random.default_rng(1).integers(0, 4, size=(120, 4)) / 2
CASES = {
    "logistic": (ridge(loss=LOGISTIC), {"kind": "binary"}, {}),
    "wide logistic": (ridge(loss=LOGISTIC), {"kind": "binary", "columns": 150}, {}),
    "offsets": (ridge(loss=losses.Poisson()), {"kind": "count"}, {"offset": WEIGHTS / 3, "weights": WEIGHTS[:, 0]}),
    "weights": (ridge(), {}, {"weights": WEIGHTS}),
    "repeats": (ridge(), {}, {"weights": 2 * WEIGHTS[:, 0], "frequency": True, "offset": WEIGHTS}),
    "stack": (ridge(loss=LOGISTIC), {"kind": "binary", "stack": True}, {"metric": metrics.brier}),
    "own loss": (ridge(loss=pseudo_huber), {}, {}),
    "r2": (ridge(), {}, {"metric": metrics.r2}),
    "kernel": (aj.Model(losses.Squared(), penalties.Ridge(), kernel=aj.kernels.Rbf(20.0)), {}, {}),
    "no intercept": (aj.Model(losses.Squared(), penalties.Ridge(), intercept=False), {}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_answer_is_checked_and_as_good_as_tunes(name, no_fallback):
    model, shape, given = CASES[name]
    X, Y = draw(**shape)
    found = aj.tune_each(model, X, Y, uncertainty=True, **given)
    assert_allclose(found.risks, [each.risk.value for each in each_alone(model, X, Y, **given)], rtol=5e-3, atol=1e-4)
    assert found.reliable.all()

    own, last = {key: value[:, -1] if np.ndim(value) == 2 else value for key, value in given.items()}, found[-1]
    X = X[-1] if X.ndim == 3 else X
    exact = aj.loo(last.model, X, Y[:, -1], **own)
    assert_allclose(last.risk.value, exact.value, rtol=0.01)
    assert_allclose(last.predict(X, offset=0), exact.fit.predict(X, offset=0), atol=1e-6)
    assert found.se is None if name == "r2" else found.se[-1] == pytest.approx(float(exact.se), rel=0.05)


@pytest.mark.parametrize(
    "model, given",
    [
        (lasso(), {}),
        (ridge(loss=losses.Hinge()), {}),
        (ridge(loss=LOGISTIC), {"groups": np.arange(120) // 3}),
        (ridge(loss=LOGISTIC), {"neighbors": 1}),
    ],
)
def test_what_is_not_batched_is_tuned_in_turn(model, given):
    X, Y = draw(kind="binary", count=2)
    found = aj.tune_each(model, X, Y, **given)
    for ours, alone in zip(found, each_alone(model, X, Y, **given), strict=True):
        assert_allclose(ours.risk.predictions, alone.risk.predictions, atol=1e-9)
        assert_allclose(ours.history["risk"], alone.history["risk"])
    assert_allclose(found.predict(X)[:, -1], alone.predict(X), atol=1e-9)


def test_a_sparse_matrix_and_labels_of_two_columns():
    X = sparse.random_array((150, 8000), density=0.004, rng=0, format="csr")
    Y = X[:, :3000] @ np.ones((3000, 2)) + np.random.default_rng(0).normal(size=(150, 2))
    assert_allclose(aj.tune_each(ridge(), X, Y).predict(X), aj.tune_each(ridge(), X.toarray(), Y).predict(X), atol=0.05)

    X, won = draw(kind="count", count=2)
    model, Y = ridge(loss=losses.Binomial()), np.stack([won, 12 - won], axis=2)
    assert_allclose(aj.tune_each(model, X, Y).risks, [each.risk.value for each in each_alone(model, X, Y)])


def test_a_failure_spoils_no_other_and_one_warning_says_so():
    X, Y = draw(kind="binary")
    frame = pd.DataFrame(np.c_[np.zeros(120), Y], columns=list("abcde"))
    with pytest.warns(aj.ConvergenceWarning, match="1 of 5 failed.*problem '?a") as caught:
        found = aj.tune_each(ridge(loss=LOGISTIC), X, frame, uncertainty=True)
    assert len(caught) == 1
    assert np.isnan([found.strengths[0], found.risks[0], found.se[0], *found.coefs[0]]).all()
    assert_allclose(found.risks[1:], aj.tune_each(ridge(loss=LOGISTIC), X, Y).risks)
    table = pd.DataFrame(found.table()).set_index("problem")
    assert (table["status"] == "OK").tolist() == table["reliable"].tolist() == [False] + [True] * 4
    assert np.isfinite(found.predict(X)).all(axis=0).tolist() == table["reliable"].tolist()


def test_a_target_without_signal_is_at_the_strongest_limit():
    X, Y = draw()
    Y[:, 1] -= lm.LinearRegression().fit(X, Y[:, 1]).predict(X)
    with pytest.warns(aj.ReliabilityWarning, match="strongest limit"):
        found = aj.tune_each(ridge(), X, Y[:, 1:])
    assert [each.limit for each in found] == found.table()["limit"].tolist() == ["strongest", None, None]


def test_constant_and_noise_free_targets_are_at_the_limits():
    X, _ = draw()
    Y = np.c_[np.full(120, 3.3), np.full(120, -1e9 / 7), X @ np.arange(6)]
    found = aj.tune_each(ridge(), X, Y)
    assert found.table()["limit"].tolist() == ["strongest", "strongest", "weakest"]
    assert_allclose(found.predict(X), Y, rtol=1e-9)


@pytest.mark.parametrize("model", [ridge(loss=LOGISTIC), lasso(loss=losses.Poisson())])
def test_a_problem_with_one_outcome_is_given_up_at_its_first_fit(model):
    X, Y = draw(kind="binary", count=1)
    with pytest.warns(aj.ConvergenceWarning, match="1 of 1 failed"):
        assert len(aj.tune_each(model, X, Y, weights=1 - Y)[0].history["strength"]) == 1


def test_chunks_change_nothing(monkeypatch):
    X, Y = draw(kind="binary", count=5)
    whole = aj.tune_each(ridge(loss=LOGISTIC), X, Y)
    monkeypatch.setattr("alojax._tuning.batch.lockstep._NEWTONS", 2)
    assert_allclose(aj.tune_each(ridge(loss=LOGISTIC), X, Y).coefs, whole.coefs, atol=1e-9)


def test_predictions_take_frames_stacks_and_offsets():
    (X, Y), offset = draw(kind="count"), WEIGHTS / 3
    frame = pd.DataFrame(X).add_prefix("x")
    found = aj.tune_each(ridge(loss=losses.Poisson()), frame, Y.astype(int).tolist(), offset=offset)
    z = X @ found.coefs.T + found.intercepts
    assert_allclose(found.predict(frame[frame.columns[::-1]], offset), z + offset)
    assert_allclose(found.predict_mean(X, offset[:, 0]), np.exp(z + offset[:, :1]))
    assert_allclose(found.predict_mean(np.array([X] * 4), offset), np.exp(z + offset))
    assert found[2].fit.columns == tuple(frame.columns)
    with pytest.raises(ValueError, match="fitted with an offset"):
        found.predict(X)


def test_data_frames_are_read_by_their_names():
    X, Y = draw(stack=True)
    frames, factors = [pd.DataFrame(each, columns=list("uvwxyz")) for each in X], np.arange(6.0)
    targets, weights = (pd.DataFrame(each, columns=list("abcd")) for each in (Y, WEIGHTS))
    by_name = aj.Model(losses.Squared(), penalties.Ridge(factors=dict(zip("zyxwvu", factors[::-1], strict=True))))
    found = aj.tune_each(by_name, frames, targets, weights=weights.iloc[:, ::-1])
    expected = aj.tune_each(aj.Model(losses.Squared(), penalties.Ridge(factors=factors)), X, Y, weights=WEIGHTS)
    assert_allclose(found.coefs, expected.coefs)
    assert found["c"].risk.value == found.risks[2]
    backwards, offset = [frame.iloc[:, ::-1] for frame in frames], weights.iloc[:, ::-1]
    assert_allclose(found.predict(backwards, offset), expected.predict(X, WEIGHTS))
    assert_allclose(found.predict(backwards[0], offset), expected.predict(X[0], WEIGHTS))


def test_labels_of_one_column_on_a_third_axis():
    X, Y = draw()
    assert_array_equal(aj.tune_each(ridge(), X, Y[..., None]).coefs, aj.tune_each(ridge(), X, Y).coefs)


def test_a_stack_under_a_kernel_predicts_from_each_problems_rows():
    X, Y = draw(kind="binary", stack=True, count=2)
    found = aj.tune_each(aj.Model(LOGISTIC, penalties.Ridge(), kernel=aj.kernels.Rbf(20.0)), X, Y)
    z = np.transpose([aj.fit(each.model, X[k], Y[:, k]).predict(X[0]) for k, each in enumerate(found)])
    assert_allclose(found.predict_mean(X[0]), special.expit(z), atol=1e-6)


def test_a_result_is_stored_whole():
    X, Y = draw()
    found, file = aj.tune_each(ridge(), X, Y, metric=lambda y, z: abs(y - z)), io.BytesIO()
    eqx.tree_serialise_leaves(file, found)
    like = aj.tune_each(ridge(), X, Y, metric=lambda y, z: 2 * abs(y - z))
    for back in (pickle.loads(pickle.dumps(found)), eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)):
        assert_array_equal(back.predict(X), found.predict(X))
        assert back[1].risk.value == found.risks[1] == pytest.approx(float(found[1].risk.score(metrics.absolute_error)))


def test_without_float64_in_jax_only_the_results_are_rounded():
    X, Y = draw()
    with jax.enable_x64(False):
        found = aj.tune_each(ridge(), X, Y + 1e7)
        assert found.risks.dtype == found[0].risk.value.dtype == np.float32
        score = found[0].risk.score(metrics.squared_error)
    assert_allclose([score, *found.risks[1:]], aj.tune_each(ridge(), X, Y).risks, rtol=1e-5)


def with_entry(array, index, value):
    changed = np.array(array)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, Y: aj.tune_each(ridge(), X, Y[:, 0]), "For one problem, call tune"),
        (lambda X, Y: aj.tune_each(ridge(), X, Y.T), r"Pass y\.T"),
        (lambda X, Y: aj.tune_each(ridge(), [X] * 4, list(Y.T)), "column_stack"),
        (lambda X, Y: aj.tune_each(ridge(), [X, X, X[:50], X], Y), "different shapes.*Pad"),
        (lambda X, Y: aj.tune_each(ridge(), [sparse.csr_array(X)] * 4, Y), "lists sparse matrices"),
        (lambda X, Y: aj.tune_each(ridge(), [pd.DataFrame(X)[::-1]] * 4, pd.DataFrame(Y)), "in another order"),
        (lambda X, Y: aj.tune_each(ridge(), np.array([X] * 3), Y), "there are 4 problems"),
        (lambda X, Y: aj.tune_each(ridge(), with_entry([X] * 4, (2, 5, 1), np.nan), Y), r"X\[2\].*row 5, column 1"),
        (lambda X, Y: aj.tune_each(ridge(), X, with_entry(Y, (5, 3), np.nan)), "row 5, column 3"),
        (lambda X, Y: aj.tune_each(ridge(loss=LOGISTIC), X, with_entry(Y, (5, 3), 2)), "Logistic.*row 5, column 3"),
        (lambda X, Y: aj.tune_each(ridge(), X, Y, weights=WEIGHTS.T), "a column per problem"),
        (lambda X, Y: aj.tune_each(ridge(), X, Y, weights=0 * WEIGHTS), "weights is all zero"),
        (lambda X, Y: aj.tune_each(ridge(loss=losses.Multinomial(2)), X, Y), "a loss of one output"),
        (lambda X, Y: aj.tune_each(aj.Model(LOGISTIC), X, Y), "no penalty"),
        (lambda X, Y: jax.jit(lambda Y: aj.tune_each(ridge(), X, Y))(Y), "cannot run under jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(*draw(kind="binary"))


@pytest.mark.parametrize(
    "model, shape",
    [
        (ridge(), {}),
        (ridge(loss=LOGISTIC), {"kind": "binary", "stack": True}),
        (lasso(), {}),
        (lasso(loss=LOGISTIC), {"kind": "binary"}),
    ],
    ids=["ridge", "logistic stack", "lasso", "lasso logistic"],
)
def test_an_accelerator_batches_the_search_the_check_and_the_standard_error(model, shape, monkeypatch, request):
    X, Y = draw(**shape)
    expected = aj.tune_each(model, X, Y)
    request.getfixturevalue("no_fallback")
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", "batched")
        found = aj.tune_each(model, X, Y, uncertainty=True)
    assert_allclose(found.risks, expected.risks, rtol=0.01)
    exact = aj.loo(found[-1].model, X[-1] if X.ndim == 3 else X, Y[:, -1])
    assert_allclose([found.risks[-1], found.se[-1]], [exact.value, exact.se], rtol=0.02)
    assert_allclose(found.coefs[-1], exact.fit.coef, atol=1e-6)


@pytest.mark.parametrize("lacking", [0, 1])
@pytest.mark.parametrize("case", ["no events", "a class missing", "a fold takes a class"])
def test_a_problem_that_lacks_an_outcome_spoils_no_other(case, lacking):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    z, options = 2 * X[:, :2] + rng.normal(size=(40, 2)), {}
    if case == "no events":
        loss, Y = losses.Cox(), np.stack([np.exp(z), np.ones_like(z)], axis=2)
        Y[:, lacking, 1] = 0
    elif case == "a class missing":
        loss, Y = losses.Ordinal(3), np.digitize(z, [-1, 1])
        Y[:, lacking] //= 2
    else:
        loss, Y, options = LOGISTIC, z > 0, {"estimator": partial(aj.kfold, folds=3)}
        Y[:, lacking] = np.arange(40) == 7
    with pytest.warns(aj.ConvergenceWarning, match=f"1 of 2 failed.*problem {lacking}"):
        each = aj.tune_each(ridge(1.0, loss), X, Y, uncertainty=True, **options)
    alone, good = aj.tune(ridge(1.0, loss), X, Y[:, 1 - lacking], **options), 1 - lacking
    assert_allclose(each.risks[good], alone.risk.value, rtol=1e-3)
    # A batch may choose a neighboring strength.
    same = options["estimator"](each[good].model, X, Y[:, good]) if options else alone.risk
    assert_allclose([each.risks[good], each.se[good]], [same.value, same.se])
    assert_allclose(each.predict(X)[:, good], same.fit.predict(X))
    assert each.status[lacking] == each[lacking].risk.status == aj.Status.NOT_FINITE
    assert not each.reliable[lacking]
    assert np.isnan(
        [each.strengths[lacking], each.risks[lacking], each.se[lacking], *each.predict(X)[:, lacking]]
    ).all()
    assert repr(each[lacking])
    with pytest.raises(ValueError, match=r"no events|no row of class|would lack"):
        aj.tune_each(ridge(1.0, loss), X, Y[:, [lacking, lacking]], **options)


@pytest.mark.parametrize("lacking", [0, 2])
@pytest.mark.parametrize(
    "model, options",
    [
        (ridge(), {}),
        (ridge(1.0, losses.Huber()), {"estimator": partial(aj.kfold, folds=np.arange(40) % 4)}),
        (aj.Model(losses.Squared(), penalties.Ridge(groups=[0, 0, 1])), {"over": "factors"}),
    ],
)
def test_a_target_that_is_wholly_missing_spoils_no_other(model, options, lacking):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    Y = X[:, :1] + X[:, 2:] + rng.normal(size=(40, 3))
    others = aj.tune_each(model, X, np.delete(Y, lacking, axis=1), **options)
    Y[:, lacking] = np.nan
    with pytest.raises(ValueError, match="weight 0"):
        aj.tune_each(model, X, Y, **options)
    with pytest.warns(aj.ConvergenceWarning, match=f"1 of 3 failed.*problem {lacking}"):
        each = aj.tune_each(model, X, Y, weights=~np.isnan(Y), **options)
    assert np.isnan(each.risks[lacking]) and repr(each[lacking])
    assert_allclose(np.delete(np.asarray(each.risks), lacking), others.risks, rtol=2e-3)


def test_an_infinite_factor_is_printed():
    model = aj.Model(losses.Squared(), penalties.Ridge(factors=[1, 1, np.inf], groups=[0, 1, 2]))
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))
    assert "to inf" in repr(aj.tune_each(model, X, X[:, :2] + X[:, 1::-1] + rng.normal(size=(80, 2)), over="factors"))


@pytest.mark.parametrize("labels", [["a", None], ["a", np.nan], [0, np.nan]])
def test_a_band_without_a_label_is_refused(labels):
    with pytest.raises(ValueError, match="missing label"):
        penalties.Ridge(groups=labels)


def test_results_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(ValueError, match=r"1000000000 problems need about .* GB of memory.*fewer columns of y"):
        aj.tune_each(ridge(), draw()[0], np.broadcast_to(1.0, (120, 10**9)))


def test_predictions_have_the_callers_precision():
    X, Y = (np.float32(each) for each in draw())
    with jax.enable_x64(False):
        each = aj.tune_each(ridge(), X, Y)
        assert each.predict(X).dtype == each.predict_mean(X).dtype == np.float32


@pytest.mark.parametrize("strategy", ["serial", "batched"])
def test_each_problem_has_its_own_total_weight(strategy, monkeypatch):
    X, Y = draw(kind="binary")
    weights = (np.random.default_rng(1).random(Y.shape) < 0.8) * np.array([1, 2, 0.5, 3])
    with monkeypatch.context() as patch:
        patch.setenv("ALOJAX_STRATEGY", strategy)
        each = aj.tune_each(ridge(loss=LOGISTIC), X, Y, weights=weights)
    exact = [aj.loo(tuned.model, X, Y[:, k], weights=weights[:, k]).value for k, tuned in enumerate(each)]
    assert_allclose(each.risks, exact, rtol=0.01)

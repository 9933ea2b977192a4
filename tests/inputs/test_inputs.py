"""Data as users hold it, and what they are told when it, or the computation, goes wrong."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from reference import WIDE, draw, lasso, ridge
from scipy import sparse

import alojax as aj
from alojax import losses, metrics, penalties

X, y = draw()
X, y = np.round(3 * X), np.round(y)
X[:, 0] = X[:, 0] > 3
SQUARED = losses.Squared()


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "rows, labels",
    [
        (X.astype(int).tolist(), y.astype(int).tolist()),
        (X.astype(np.int8), y.astype(np.float32)[:, None]),
        (np.asfortranarray(X), tuple(y)),
        (jnp.asarray(X, jnp.bfloat16), jnp.asarray(y, int)),
        (pd.DataFrame(X).astype({0: bool, 1: int, 2: "Int64"}), pd.Series(y)),
        (pd.DataFrame(X), pd.DataFrame({"y": y})),
    ],
    ids=["lists", "narrow types", "column order", "JAX", "mixed frame", "frames"],
)
def test_any_numeric_container_gives_the_same_result(rows, labels):
    risk, expected = aj.alo(ridge(), rows, labels), aj.alo(ridge(), X, y)
    assert risk.value == expected.value
    assert np.asarray(risk.fit.predict(rows)) == approx(X @ expected.fit.coef + expected.fit.intercept)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"X": spoiled(X, (4, 2), np.nan)}, "X must be finite.*nan at row 4, column 2.*impute"),
        ({"X": np.ma.masked_greater(X, 8)}, "X must be finite"),
        ({"X": pd.DataFrame(X).astype("Int64").shift(1)}, "missing"),
        ({"X": pd.DataFrame(X).assign(city="Oslo")}, "column 'city' holds text.*Oslo.*Encode"),
        ({"X": X.astype(str)}, "X holds text"),
        ({"X": X + 1j}, "complex"),
        ({"X": [[1, 2], [3]]}, "rectangular"),
        ({"y": sparse.csr_array(X[:, :1])}, "sparse.*toarray"),
        ({"X": X[:, 0]}, r"\(60,\).*reshape"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": np.broadcast_to(1.0, (10**6, 10**6))}, "GB of memory"),
        ({"y": spoiled(y, 7, np.inf)}, "y must be finite.*inf at row 7"),
        ({"y": y[:50]}, r"y has shape \(50,\), but X has 60 rows"),
        ({"y": np.c_[y, y], "model": ridge(1, losses.Huber())}, r"\(60, 2\)"),
        ({"offset": y[:3]}, "offset has shape"),
        ({"weights": spoiled(np.ones(60), 3, -1)}, "weights.*negative.*-1 at row 3"),
        ({"weights": np.zeros(60)}, "All weights are zero"),
        ({"metric": metrics.auc}, "0 or 1 for the metric auc"),
        ({"metric": "accuracy"}, "'accuracy'.*function"),
        ({"model": SQUARED}, "must be a Model"),
        ({"model": ridge(-1.0)}, "Ridge's strength.*negative.*-1"),
        ({"model": ridge([1.0, 2.0])}, "one number.*path"),
        ({"model": ridge(1.0, losses.Huber(0))}, "Huber's delta must be finite and above 0"),
        ({"model": ridge(1.0, losses.Logistic())}, "0 or 1 for the Logistic loss.*Recode"),
        ({"model": ridge(1.0, losses.Poisson())}, "at least 0 for the Poisson loss"),
        ({"model": ridge(1.0, losses.Tweedie(2.5)), "y": abs(y)}, "above 0 for the Tweedie loss"),
        ({"model": ridge(1.0, lambda y, z: jnp.stack([y, z]))}, r"loss returned shape \(2,\).*one row"),
        ({"model": ridge(1.0, lambda y, z: np.exp(z) - y * z)}, "could not be traced.*jax.numpy"),
        ({"model": ridge(1.0, lambda y, z: z**2 if y else z)}, "could not be traced.*jnp.where"),
        ({"model": ridge(1.0, lambda y, z: None)}, "loss returned NoneType"),
        ({"model": aj.Model(SQUARED, lambda coef: coef**2)}, r"penalty returned shape \(8,\).*Sum"),
        ({"model": aj.Model(SQUARED, penalties.ElasticNet(1, 1.5))}, "l1_ratio must be between 0 and 1"),
        ({"model": aj.Model(SQUARED, penalties.Lasso(1, np.ones(9)))}, r"factors have shape \(9,\).*8 columns"),
        ({"model": aj.Model(SQUARED, penalties.Lasso(1, -np.ones(8)))}, "factors.*negative.*position 0"),
        ({"model": aj.Model(SQUARED, penalties.Quadratic(1, np.eye(3)))}, "8×8"),
        ({"model": aj.Model(SQUARED, penalties.Quadratic(1, -np.eye(8)))}, "semidefinite"),
        ({"model": aj.Model(SQUARED, jnp.sum), "X": np.broadcast_to(1.0, (60, 10**6))}, "Use fewer rows or columns"),
    ],
)
@pytest.mark.parametrize("call", [aj.alo, aj.tune], ids=["alo", "tune"])
def test_bad_input_names_its_cause(call, changes, message):
    with pytest.raises(ValueError, match=message):
        call(**{"model": ridge(), "X": X, "y": y, **changes})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: aj.Model(losses.Squared), r"Write Squared\("),
        (lambda: aj.Model(penalties.Ridge(), SQUARED), r"Model\(loss, penalty\)"),
        (lambda: penalties.Quadratic(np.eye(2)), "no matrix"),
        (lambda: penalties.Custom(jnp.sum), "no function"),
        (lambda: aj.fit(aj.Model(SQUARED, intercept=False), X[:, :0], y), "nothing to fit"),
        (lambda: aj.alo(ridge(), X, y, metric=lambda y, z: jnp.ones(2)), "metric returned shape"),
        (lambda: aj.alo(ridge(), X, y).fit.predict(X[:, :3]), "3 columns.*fitted on 8"),
        (lambda: aj.tune(aj.Model(SQUARED), X, y), "no penalty"),
        (lambda: jax.jit(lambda: aj.tune(ridge(), X, y))(), "cannot run under jit"),
        (lambda: aj.path(ridge(), X, y, strengths=[1, -2]), "negative.*-2 at position 1"),
        (lambda: aj.path(ridge(), X, y, strengths=0.5), "must be a sequence"),
    ],
)
def test_misuse_names_its_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "labels", [X[:, 1] > 3, (y > 0) | (X[:, 0] == 1), np.ones(60), np.zeros(60)], ids=["all", "some", "ones", "zeros"]
)
def test_separated_classes_do_not_converge(labels):
    with pytest.warns(aj.ConvergenceWarning, match="separable") as caught:
        fit = aj.fit(aj.Model(losses.Logistic()), X, labels)
    assert caught[0].filename == __file__
    assert fit.status == aj.Status.NOT_CONVERGED and not fit.converged and np.isnan(fit.coef).all()
    assert "NOT_CONVERGED" in repr(fit)


def test_a_loss_that_is_never_finite_says_so():
    with pytest.warns(aj.ConvergenceWarning, match="NaN or infinite"):
        fit = aj.fit(ridge(1.0, lambda y, z: jnp.log(-1 - (y - z) ** 2)), X, y)
    assert fit.status == aj.Status.NOT_FINITE


def test_a_kink_at_the_solution_is_not_passed_off_as_an_optimum():
    with pytest.warns(aj.ConvergenceWarning, match="kink"):
        assert not aj.fit(aj.Model(SQUARED, lambda coef: 50 * abs(coef).sum()), X, y).converged


@pytest.mark.parametrize("strength", [0.0, 1e-15])
def test_a_leverage_of_one_names_its_row(strength):
    with pytest.warns(aj.ReliabilityWarning, match="row 9, whose leverage is 1"):
        risk = aj.alo(ridge(strength), np.c_[X[:, :7], np.arange(60) == 9], y)
    assert risk.status == aj.Status.SINGULAR and not risk.reliable and np.isnan(risk.value) and risk.fit.converged
    assert np.flatnonzero(np.isnan(risk.predictions)).tolist() == [9]


def test_lost_digits_are_reported():
    nearly = np.c_[X[:, :7], X[:, 6] + 1e-13 * X[:, 7]]
    with pytest.warns(aj.ConvergenceWarning, match="three digits"):
        risk = aj.alo(ridge(0.0), nearly, y)
    assert risk.status == aj.Status.SINGULAR and not risk.reliable


def test_a_crowded_lasso_is_unreliable():
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        risk = aj.alo(lasso(1.0), *draw(WIDE))
    assert risk.status == aj.Status.OK and not risk.reliable and "unreliable" in repr(risk)
    # Under grad the value is traced and the status is not, so there is no message to compose.
    slope = jax.grad(lambda model: aj.alo(model, *draw(WIDE)).value)(lasso(1.0)).penalty.strength
    with pytest.warns(aj.ReliabilityWarning):
        assert slope == pytest.approx(float(aj.alo(lasso(1.000001), *draw(WIDE)).value - risk.value) / 1e-6, rel=1e-3)
    assert aj.alo(lasso(50.0), *draw(WIDE), weights=np.full(20, 50), frequency=True).reliable


def test_a_loss_that_is_flat_on_most_rows_is_unreliable():
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        assert not aj.alo(ridge(0.01, losses.Huber(0.01)), X, y).reliable
    assert aj.alo(ridge(0.01, losses.Huber(1.0)), X, y).reliable
    with pytest.warns(aj.ReliabilityWarning, match="off exact leave-one-out"):
        assert not aj.alo(ridge(0.001, losses.Logistic()), np.arange(6)[:, None], [0, 0, 0, 1, 1, 1]).reliable


def test_an_overflowing_metric_is_reported():
    with pytest.warns(aj.ReliabilityWarning, match="metric is NaN or infinite at rows"):
        assert aj.alo(ridge(), X, y, metric=lambda y, z: jnp.log(y)).status == aj.Status.NOT_FINITE


def test_the_host_rounds_only_its_results_to_float32():
    expected = np.float32(aj.fit(ridge(), X, y + 1e7).coef)
    with jax.enable_x64(False):
        found = aj.fit(ridge(), X, y + 1e7).coef
    assert found.dtype == np.float32 and np.array_equal(found, expected)


def test_narrowing_to_float32_warns_in_jax():
    with jax.enable_x64(False), pytest.warns(aj.PrecisionWarning, match="X and y will be rounded"):
        assert jax.eval_shape(lambda: aj.fit(ridge(), X, y).coef).dtype == np.float32


def test_results_print_briefly_and_pickle():
    tuned = aj.tune(ridge(), X, y)
    assert len(repr(tuned).splitlines()) == 4 and f"{float(tuned.risk.value):.6g}" in repr(tuned)
    assert repr(lasso(2, losses.Huber(3))) == "Model(Huber(delta=3), Lasso(strength=2))"
    assert np.array_equal(pickle.loads(pickle.dumps(tuned)).fit.predict(X), tuned.fit.predict(X))

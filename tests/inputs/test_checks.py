"""Data in any container gives one result, and bad input names its cause and remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from reference import draw, ridge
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

"""A failure's warning names its one cause, and the column by its label."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import alojax as aj
from alojax import losses, penalties

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(60, 3)), columns=["age", "dose", "mass"]).assign(rare=1.0 * (np.arange(60) < 3))
REAL, COUNTS, CLASSES = X.age + rng.normal(size=60), 1.0 + rng.poisson(2, 60), 1.0 * (np.arange(60) % 2)
ALONE, LEVELS = 1.0 * (np.arange(60) == 9), np.eye(3)[np.r_[0, 1 + np.arange(59) % 2]][:, 1:]
LOGISTIC, POISSON, SQUARED = (aj.Model(loss) for loss in (losses.Logistic(), losses.Poisson(), losses.Squared()))
FREE_DOSE = penalties.Lasso(1.0, [1, 0, 1, 1])


def message(call, *args, **options):
    with pytest.warns((aj.ConvergenceWarning, aj.ReliabilityWarning)) as caught:
        call(*args, **options)
    (warning,) = caught
    assert warning.filename == __file__ and " may " not in str(warning.message).replace("Float64 may", "")
    return str(warning.message)


def ridge(loss):
    return aj.Model(loss, penalties.Ridge(20.0))


FAILED_FITS = {
    "separable by column 'dose',": (LOGISTIC, X, X.dose > 0.3),
    "separable by column 1,": (LOGISTIC, sparse.csr_array(X), X.dose > 0.3),
    "by column 'dose', so": (aj.Model(losses.Logistic(), FREE_DOSE), X, X.dose > 0.3),
    "by column 'mass', so": (aj.Model(lambda y, z: jnp.logaddexp(0, -y * z)), X, np.sign(X.mass)),
    "y is 1 wherever column 'rare' is 1 (rows 0, 1, 2)": (LOGISTIC, X, np.maximum(CLASSES, X.rare)),
    "separable by columns 'age', 'dose' together": (LOGISTIC, X[["age", "dose"]], 2 * X.age > X.dose),
    "only one class": (ridge(losses.Logistic()), X, np.ones(60)),
    "too weak to hold": (aj.Model(losses.Logistic(), penalties.Ridge(1e-300)), X, X.dose > 0.3),
    "no counts: y is 0 wherever column 'rare' is 1": (POISSON, X, COUNTS * (1 - X.rare)),
    "no counts are separable from the rest by columns": (POISSON, LEVELS, COUNTS * LEVELS.sum(axis=1)),
    "y is all 0": (ridge(losses.Poisson()), X, np.zeros(60)),
    "Class 2 is separable from the rest by column 'age'": (
        aj.Model(losses.Multinomial(3)),
        X[["age", "dose"]],
        np.where(X.age > 1, 2, CLASSES),
    ),
    "Some classes are separable by column 'mass'": (
        aj.Model(losses.Multinomial(4)),
        X[["mass"]],
        CLASSES + 2 * (X.mass > 0),
    ),
    "The loss has a kink": (ridge(lambda y, z: jnp.abs(y - z)), X, REAL),
    "slope jumps at the prediction -1.": (ridge(lambda y, z: jnp.maximum(0, 1 - (2 * y - 1) * z)), 9 * X, CLASSES),
    "The penalty has a kink, at": (aj.Model(losses.Squared(), lambda b: 50 * abs(b).sum()), X, REAL),
    "The penalty has a kink at 0": (aj.Model(losses.Squared(), jnp.linalg.norm), X, REAL),
    "squares of column 'mass' overflow": (ridge(losses.Squared()), X.assign(mass=1e200 * X.mass), REAL),
    "NaN or infinite at row 9": (ridge(lambda y, z: (jnp.log(y) - z) ** 2), X, COUNTS * (1 - ALONE)),
    "falls without bound": (aj.Model(lambda y, z: y * z - jnp.exp(z)), X, COUNTS),
    "columns 'age', 'twin' are collinear to 13 digits": (SQUARED, X.assign(twin=X.age + 1e-13 * REAL), REAL),
}


@pytest.mark.parametrize("expected", FAILED_FITS)
def test_a_failed_fit_names_its_cause(expected):
    assert expected in message(aj.fit, *FAILED_FITS[expected])


@pytest.mark.parametrize("call", [aj.alo, aj.loo, aj.kfold])
def test_risks_name_it_too(call):
    assert "separable by column 'dose'" in message(call, LOGISTIC, X, X.dose > 0.3)


def test_rows_of_no_weight_do_not_count():
    y = np.where(ALONE, X.dose < 0.3, X.dose > 0.3)
    assert "separable by column 'dose'" in message(aj.fit, LOGISTIC, X, y, weights=1 - ALONE)


def test_an_offset_that_overflows():
    assert "logarithm of an exposure" in message(aj.fit, POISSON, X, COUNTS, offset=1e4 * ALONE)


def test_a_failed_refit_is_examined_without_its_rows():
    found = message(aj.loo, POISSON, X, COUNTS * (np.arange(60) > 1))
    assert "without row 2 failed" in found and "y is 0 wherever column 'rare' is 1 (rows 0, 1)" in found


@pytest.mark.parametrize(
    ("model", "columns", "options", "expected"),
    [
        (SQUARED, X.assign(site=ALONE), {}, "Only row 9 determines column 'site', which is 0 in all other rows"),
        (aj.Model(losses.Squared(), penalties.Lasso(0.01)), X.assign(site=ALONE), {}, "column 'site'"),
        (SQUARED, X, {"groups": np.arange(60) // 3}, "Only rows 0, 1, 2 determine column 'rare'"),
        (SQUARED, np.c_[X.age, LEVELS], {}, "Only row 0 determines a combination of columns"),
        (aj.Model(losses.Absolute()), X, {}, "at the loss's kink"),
        (aj.Model(losses.Huber(1e-3)), X[["age", "dose"]], {}, "Widen its curved part"),
    ],
)
def test_a_leverage_of_one_names_what_the_row_determines(model, columns, options, expected):
    assert expected in message(aj.alo, model, columns, REAL, **options)


@pytest.mark.thorough
def test_the_jax_backend_is_examined_on_the_host(monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", "batched")
    for expected in ("separable by column 'dose',", "The loss has a kink", "The penalty has a kink, at"):
        assert expected in message(aj.fit, *FAILED_FITS[expected])
    test_a_failed_refit_is_examined_without_its_rows()

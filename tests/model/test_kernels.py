"""Kernel models, against scikit-learn's kernels and refits."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from reference import draw, extras, ridge
from sklearn.gaussian_process import kernels as theirs
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import alojax as aj
from alojax import kernels, losses, penalties

LENGTHS = np.linspace(2, 5, 8)


def linear(a, b):
    return a @ b


def machine(kernel, strength=0.1, loss=None):
    return aj.Model(loss or losses.Squared(), penalties.Ridge(strength), kernel=kernel)


def solved(K, y, strength, weights):
    """The dual coefficients and the intercept."""
    system = np.block([[K + np.diag(strength / weights), np.ones((len(y), 1))], [np.ones(len(y)), 0]])
    return np.split(np.linalg.solve(system, np.r_[y, 0]), [len(y)])


@pytest.mark.parametrize(
    "kernel, reference",
    [
        (kernels.Rbf(LENGTHS), theirs.RBF(LENGTHS)),
        *((kernels.Matern(3.0, nu), theirs.Matern(3.0, nu=nu)) for nu in (0.5, 1.5, 2.5)),
        (kernels.Polynomial(3, 0.5), lambda A, B: polynomial_kernel(A, B, 3, 1, 0.5)),
    ],
)
def test_new_rows_are_predicted(kernel, reference):
    (X, y), fresh, given = draw(), draw(seed=1)[0], extras(60)
    coef, intercept = solved(reference(X, X), y - given["offset"], 0.1, given["weights"])
    fit = aj.fit(machine(kernel), X, y, **given)
    assert_allclose(fit.predict(fresh, offset=0), reference(fresh, X) @ coef + intercept, 1e-6)


@pytest.mark.parametrize("strength", [0.1, 0.0])
def test_leave_one_out_is_exact_even_when_it_interpolates(strength):
    X, y = draw()
    K, expected = theirs.RBF(LENGTHS)(X), np.zeros(60)
    for row, kept in enumerate(~np.eye(60, dtype=bool)):
        coef, intercept = solved(K[kept][:, kept], y[kept], strength, np.ones(59))
        expected[row] = K[row, kept] @ coef + intercept[0]
    assert_allclose(aj.alo(machine(kernels.Rbf(LENGTHS), strength), X, y).predictions, expected, atol=1e-8)


@pytest.mark.parametrize("call", [aj.alo, aj.kfold])
@pytest.mark.thorough
def test_the_linear_kernel_is_ridge(call):
    X, y = draw(kind="binary")
    dual, primal = (
        call(model, X, y) for model in (machine(linear, 2.0, losses.Logistic()), ridge(2.0, losses.Logistic()))
    )
    assert_allclose([dual.value, dual.se], [primal.value, primal.se], rtol=1e-4)


@pytest.mark.thorough
def test_the_linear_kernel_is_tuned_as_ridge_is():
    X, y = draw(kind="binary")
    dual = aj.tune(machine(linear, 2.0, losses.Logistic()), X, y)
    assert_allclose(dual.risk.value, aj.tune(ridge(2.0, losses.Logistic()), X, y).risk.value, rtol=1e-6)
    # The two searches stop at slightly different strengths, which the least risk does not feel but its error does.
    assert_allclose(dual.risk.se, aj.loo(ridge(dual.model.penalty.strength, losses.Logistic()), X, y).se, rtol=1e-6)


@pytest.mark.thorough
def test_a_bag_of_kernel_fits_predicts_new_rows():
    (X, y), fresh = draw(), draw(seed=1)[0]
    dual, primal = (aj.monotonize(model, X, y, sizes=[40], bags=2) for model in (machine(linear), ridge(0.1)))
    assert_allclose(dual.predict(fresh), primal.predict(fresh), rtol=1e-6)


@pytest.mark.thorough
def test_derivatives_hold_for_a_matrix_of_low_rank():
    X, y = draw()
    check_grads(jax.jit(lambda length: aj.alo(machine(kernels.Rbf(length)), X[:, :1], y).value), (1.5,), 2, ["fwd"])
    check_grads(jax.jit(lambda X: aj.alo(machine(kernels.Matern(3.0)), X, y).value), (jnp.asarray(X),), 1, ["rev"])


def test_what_rounding_decides_is_withheld():
    X, y = draw()
    with pytest.warns(aj.ConvergenceWarning, match="too smooth"):
        assert aj.fit(machine(kernels.Rbf(3.0), 0.0), X[:, :1], y).status == aj.Status.SINGULAR


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: aj.Model(losses.Squared(), penalties.Lasso(), kernel=kernels.Rbf()), "Lasso.* cannot go with .*Rbf"),
        (lambda: machine(lambda a, b: jnp.sum((a - b) ** 2)), "not a distance"),
        (lambda: machine(lambda a, b: a * b), "two rows"),
        (lambda: machine(kernels.Rbf(-1.0)), "length must be finite and above 0"),
        (lambda: machine(kernels.Rbf([1, 2])), "one per column"),
        (lambda: machine(kernels.Matern(nu=2)), "0.5, 1.5 or 2.5"),
        (lambda: machine(kernels.Polynomial(1.5)), "whole number"),
    ],
)
def test_bad_kernels(make, message):
    with pytest.raises(ValueError, match=message):
        aj.fit(make(), *draw())


def test_predictions_do_not_hold_the_matrix_of_all_new_rows():
    rng = np.random.default_rng(0)
    rows, labels, new = rng.normal(size=(200, 2)), rng.normal(size=200), rng.normal(size=(20_000, 2))
    fit = aj.fit(aj.Model(losses.Squared(), penalties.Ridge(), kernel=kernels.Rbf()), rows, labels)
    tracemalloc.start()
    found, peak = fit.predict(new), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(new) * len(rows) / 4
    assert np.allclose(found, rbf_kernel(new, rows, gamma=0.5) @ fit.coef + fit.intercept)

"""Text and genotypes, made small: the solves, the factor that stands in for them, and searches without either."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import alojax as aj
from alojax import losses, penalties
from alojax._backend.choice import backend_for, running_on
from alojax._inputs import sizes
from alojax._linalg.hessian_solver import Hessian
from alojax._linalg.implicit_design import ImplicitDesign, implicit_design

SQUARED, LOGISTIC = losses.Squared(), losses.Logistic()


@pytest.fixture(autouse=True)
def treat_as_large(monkeypatch):
    monkeypatch.setattr(sizes, "_SMALL", 0)
    monkeypatch.setattr(sizes, "ALWAYS_FACTORED", 10)
    monkeypatch.setattr(sizes, "_PRODUCTS_PER_FACTOR", 0)


@pytest.fixture
def never_factor(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_FACTORED", 0)


@pytest.fixture
def host():
    with running_on(backend_for(needs_host=True)):
        yield


def counts(rows, words, length=20):
    """Of words that follow Zipf's law, in documents of very unequal lengths. Two are the same, and one is empty."""
    rng = np.random.default_rng(0)
    common, lengths = 1 / np.arange(2, words + 2), rng.poisson(length * rng.lognormal(-0.5, 1, rows - 1))
    lengths[5] = 0
    row, word = np.repeat(np.arange(rows - 1), lengths), rng.choice(words, lengths.sum(), p=common / common.sum())
    return sparse.csr_array((np.ones(len(row)), (row, word)), (rows - 1, words))[np.r_[0, : rows - 1]]


def genotypes(rows, variants, populations=10):
    """Rare alleles, whose frequencies differ between populations (Balding and Nichols 1995)."""
    rng = np.random.default_rng(0)
    frequencies = rng.beta(0.03 * 5, 0.97 * 5, (populations, variants))
    return sparse.csr_array(1.0 * rng.binomial(2, frequencies[rng.integers(0, populations, rows)]))


def scattered(rows, columns, per_row):
    rng = np.random.default_rng(0)
    return sparse.random_array((rows, columns), density=per_row / columns, rng=rng, data_sampler=rng.standard_normal)


def labels(X, share=1.0, binary=False):
    rng = np.random.default_rng(1)
    z = X @ (rng.normal(size=X.shape[1]) * (rng.random(X.shape[1]) < share))
    z = 2 * (z - z.mean()) / z.std()
    return 1.0 * (rng.logistic(size=len(z)) < z) if binary else z + rng.normal(size=len(z))


def hessian_of(X, strength, may_factor=False):
    """With a free intercept, and some rows of no curvature."""
    d = np.random.default_rng(2).exponential(size=X.shape[0]) * (np.arange(X.shape[0]) % 7 > 0)
    design = implicit_design(sparse.csc_array(X), np.ones(X.shape[0]), True)[0]
    return Hessian(design, d, np.append(np.full(X.shape[1], strength), 0), may_factor)


@pytest.mark.parametrize("may_factor", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
@pytest.mark.parametrize("shape", [(120, 500), (400, 100)])
def test_solves_are_right_at_any_scale_and_for_dependent_right_hand_sides(host, shape, scale, may_factor):
    hessian = hessian_of(counts(*shape) * scale, 0.3 * scale**2, may_factor)
    X, units = hessian.design.written_out(), hessian.diagonal**0.5
    right = np.random.default_rng(3).normal(size=(6, len(X)))
    right[1], right[2], right[3] = 0, right[0], 1e8 * right[3]
    expected = np.linalg.solve(((X * hessian.d) @ X.T + np.diag(hessian.l2)) / np.outer(units, units), right.T).T
    for forcing, some in [(1e-3, slice(None)), (1e-9, slice(None)), (1e-9, 0)]:
        found, converged = hessian.solve(right[some] * units, forcing)
        errors = np.linalg.norm(found * units - expected[some], axis=-1)
        assert converged.all() and np.all(errors <= 100 * forcing * np.linalg.norm(expected[some], axis=-1))


@pytest.mark.parametrize("X", [counts(400, 4000, 60), genotypes(200, 2000)], ids=["text", "genotypes"])
def test_frequent_words_and_populations_cost_few_steps(host, monkeypatch, X):
    hessian, products, times = hessian_of(X, 1.0), [], ImplicitDesign.times
    monkeypatch.setattr(ImplicitDesign, "times", lambda *arguments: products.append(None) or times(*arguments))
    right = hessian.design.transposed_times(np.random.default_rng(3).normal(size=(16, X.shape[0])) * hessian.d**0.5)
    assert hessian.solve(right, 1e-4)[1].all()
    steps = len(products)
    assert hessian.solve_among(True, right, 1e-4)[1].all()
    assert steps < (len(products) - steps) / 2


FREE = np.r_[0, 0, np.ones(698)]
FACTORED = {
    "wide": (aj.Model(SQUARED, penalties.Ridge(0.1)), counts(150, 700)),
    "no intercept": (aj.Model(SQUARED, penalties.Ridge(1.0), intercept=False), counts(150, 700)),
    "flat rows, free columns": (aj.Model(losses.Huber(0.5), penalties.Ridge(10.0, FREE)), counts(150, 700)),
    "tall": (aj.Model(LOGISTIC, penalties.Ridge(0.3)), counts(400, 300, 10)),
    "genotypes": (aj.Model(LOGISTIC, penalties.Ridge(3.0)), genotypes(150, 700)),
    "elastic net": (aj.Model(SQUARED, penalties.ElasticNet(1.0, 0.02)), genotypes(150, 700)),
}


@pytest.mark.parametrize("kind", FACTORED)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_where_a_factor_costs_less_than_probes_the_leverages_are_exact(kind, monkeypatch):
    model, X = FACTORED[kind]
    given = {"y": labels(X, binary=isinstance(model.loss, losses.Logistic)), "weights": np.arange(X.shape[0]) % 4}
    found = aj.alo(model, X, **given)
    monkeypatch.undo()
    expected = aj.alo(model, X.toarray(), **given)
    assert found.status == aj.Status.OK and found.monte_carlo_error is None
    assert_allclose(found.leverage, expected.leverage, atol=1e-6)
    assert_allclose(found.predictions, expected.predictions, rtol=1e-5, atol=1e-5)
    assert_allclose(found.se, expected.se, rtol=0.02)


def test_probes_are_used_where_they_cost_less_or_are_asked_for():
    for X, probes in ((scattered(2000, 2000, 5), None), (FACTORED["wide"][1], 2048)):
        found = aj.alo(aj.Model(SQUARED, penalties.Ridge(30.0)), X, labels(X), probes=probes, uncertainty=False)
        # In the space of the rows, a large constant in the kernel stands for the intercept.
        inverse = np.linalg.inv((X @ X.T).toarray() + 1e4 + 30 * np.eye(X.shape[0]))
        exact = np.mean((inverse @ labels(X) / inverse.diagonal()) ** 2)
        assert abs(found.value - exact) < 3 * found.monte_carlo_error and found.monte_carlo_error < 0.01 * exact


SEARCHES = {
    "lasso on text": (SQUARED, penalties.Lasso(), counts(700, 1500, 30)),
    "logistic ridge": (LOGISTIC, penalties.Ridge(), counts(400, 1000, 30)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", SEARCHES)
def test_a_search_reports_the_risk_of_refitting_every_row(kind, never_factor, monkeypatch):
    loss, penalty, X = SEARCHES[kind]
    y = labels(X, 0.1, loss is LOGISTIC)
    best = aj.tune(aj.Model(loss, penalty), X, y, uncertainty=False)
    monkeypatch.undo()
    risk, exact = best.risk, aj.loo(best.model, X.toarray(), y, uncertainty=False)
    assert risk.reliable and risk.refitted.sum() <= 128
    assert abs(risk.value - exact.value) < 0.01 * exact.value + 2 * risk.monte_carlo_error
    assert_allclose(risk.predictions[risk.refitted], exact.predictions[risk.refitted], atol=0.02)


@pytest.mark.parametrize(
    ("model", "frequency"),
    [
        (aj.Model(SQUARED, penalties.Lasso(4.0)), False),
        pytest.param(aj.Model(SQUARED, penalties.ElasticNet(5.0, 0.9)), True, marks=pytest.mark.thorough),
        pytest.param(aj.Model(LOGISTIC, penalties.Lasso(1.5)), False, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.filterwarnings("ignore::alojax.ReliabilityWarning")
def test_the_check_removes_the_bias_of_a_fixed_support(model, frequency, never_factor, monkeypatch):
    X = scattered(500, 500, 15)
    y = labels(X, 0.1, isinstance(model.loss, losses.Logistic))
    given = {"weights": np.arange(500) % 3, "frequency": True} if frequency else {}
    strengths = [float(model.penalty.strength)]
    plain, checked = (aj.path(model, X, y, strengths=strengths, tol=tol, **given) for tol in (None, 0.01))
    monkeypatch.undo()
    exact = float(aj.loo(model, X.toarray(), y, uncertainty=False, **given).value)
    assert plain.risks[0] > 1.05 * exact
    assert checked.reliable[0] and checked.risks[0] == pytest.approx(exact, rel=0.015)


@pytest.mark.filterwarnings("ignore:The best strength")
def test_a_ridge_search_stops_once_it_overfits_unless_small_columns_hide_a_signal(never_factor):
    X = scattered(1500, 600, 10).tocsc()
    y, model = labels(X), aj.Model(SQUARED, penalties.Ridge())
    rng = np.random.default_rng(5)
    noisy = aj.tune(model, X, y + 3 * rng.normal(size=len(y)), uncertainty=False)
    assert noisy.history["strength"].min() > noisy.model.penalty.strength / 1000

    hidden = rng.normal(size=(len(y), 1)) * (rng.random((len(y), 1)) < 0.3)
    best = aj.tune(model, sparse.hstack([X, 1e-4 * hidden]), 10 * hidden[:, 0] + y, uncertainty=False)
    assert best.risk.value < 2


def test_refits_share_the_hessian_of_the_whole_fit(never_factor, monkeypatch):
    X = counts(48, 300)
    model, y = aj.Model(LOGISTIC, penalties.Ridge(1.0)), labels(X, binary=True)
    found = aj.loo(model, X, y, uncertainty=False)
    monkeypatch.undo()
    assert_allclose(found.predictions, aj.loo(model, X.toarray(), y, uncertainty=False).predictions, atol=1e-5)

"""The optimism of a search that no folds stop, against Takeuchi's formula by autodiff."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import draw, ridge

import alojax as aj
from alojax import losses, metrics, penalties
from alojax._tuning.joint import optimism


def banded(rows, columns, bands, seed=0):
    """A model with a penalty per band of columns, data, and the true coefficients."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=columns) * np.repeat([2.4, 1.2, 0.4, 0], columns // 4) / columns**0.5
    X, penalty = rng.normal(size=(rows, columns)), penalties.Ridge(groups=np.arange(columns) * bands // columns)
    return aj.Model(losses.Squared(), penalty, intercept=False), X, X @ truth + rng.normal(size=rows), truth


def tuned(model, X, y, **options):
    return aj.tune(model, X, y, over=lambda model: model.penalty.factors, **options)


def takeuchi(best, X, y, groups=None):
    """By rows or, for the hat matrix's blocks, by groups of consecutive rows."""
    bands, size = np.asarray(best.model.penalty.groups), 1 if groups is None else len(y) // len(set(groups))

    def shares(logs):
        hat = X @ jnp.linalg.solve(X.T @ X + jnp.diag(jnp.exp(logs)[bands]), X.T)
        slack = jnp.eye(len(y)) - hat * np.kron(np.eye(len(y) // size), np.ones((size, size)))
        return (jnp.linalg.solve(slack, y - hat @ y) ** 2).reshape(-1, size).sum(axis=1) / len(y)

    logs = jnp.log(best.model.penalty.factors)
    g, hessian = jax.jit(jax.jacfwd(shares))(logs), jax.jit(jax.hessian(lambda logs: shares(logs).sum()))(logs)
    return np.trace(np.linalg.solve(hessian, g.T @ g))


def test_it_is_takeuchis_correction():
    model, X, y, _ = banded(80, 24, 2)
    best = tuned(model, X, y)
    assert_allclose(best.optimism, takeuchi(best, X, y), rtol=0.02)
    assert f"{float(best.risk.value + best.optimism):.6g}" in repr(best)
    assert pickle.loads(pickle.dumps(best)).optimism == best.optimism


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options, strategy",
    [({"groups": np.arange(80) // 2}, "serial"), ({"estimator": aj.loo}, "serial"), ({}, "batched")],
    ids=["groups", "refits", "JAX backend"],
)
def test_it_is_that_with_a_compiled_gradient_too(options, strategy, monkeypatch):
    monkeypatch.setenv("ALOJAX_STRATEGY", strategy)
    model, X, y, _ = banded(80, 24, 2)
    best = tuned(model, X, y, **options)
    assert_allclose(best.optimism, takeuchi(best, X, y, options.get("groups")), rtol=0.02)


def test_random_probes_estimate_the_sum_over_many_penalties(monkeypatch):
    model, X, y, _ = banded(800, 40, 40)
    estimate = tuned(model, X, y).optimism
    monkeypatch.setattr(optimism, "_DIRECTIONS", 40)
    assert_allclose(estimate, tuned(model, X, y).optimism, rtol=0.3)


def test_it_does_not_vanish_with_a_risk_that_is_driven_to_0():
    model, X, y, _ = banded(40, 200, 200)
    with pytest.warns(aj.ReliabilityWarning, match="unguarded"):
        best = tuned(model, X, y, optimizer=optax.adam(0.5), steps=60)
    assert best.risk.value < 0.1 and best.optimism > 1


def test_it_is_negative_where_greater_is_better():
    model, X, y, _ = banded(80, 24, 2)
    assert_allclose(tuned(model, X, y, metric=metrics.r2).optimism, -tuned(model, X, y).optimism / y.var(), rtol=0.02)


def test_frequency_weights_count_as_rows():
    (model, X, y, _), counts = banded(90, 24, 4), np.arange(90) % 3
    repeated = tuned(model, np.repeat(X, counts, 0), np.repeat(y, counts))
    assert_allclose(tuned(model, X, y, weights=counts, frequency=True).optimism, repeated.optimism, rtol=1e-3)


@pytest.mark.parametrize(
    "loss, metric", [(losses.Squared(), metrics.absolute_error), (losses.Huber(), metrics.squared_error)], ids=str
)
def test_kinks_and_jumps_at_the_end_of_a_search_do_not_mislead_it(loss, metric):
    found = []
    for seed in range(4):
        model, X, y, _ = banded(240, 24, 12, seed)
        best = tuned(aj.Model(loss, model.penalty), X, y, metric=metric)
        found.append(best.optimism / best.risk.value)
    # Akaike's correction for 12 parameters would be 0.1 of a squared error, and half that of an absolute one.
    assert min(found) > 0.008 and max(found) < 0.125


def test_other_searches_have_none():
    (X, y), labels = draw(), draw(kind="binary")[1]
    classifier = aj.Model(losses.Logistic(), penalties.Ridge(groups=np.zeros(8, int)))
    searches = [
        partial(aj.tune, ridge(), X, y),
        partial(tuned, ridge(), X, y, uncertainty=False),
        partial(tuned, classifier, X, labels, metric=metrics.error_rate),
    ]
    assert all(search().optimism is None for search in searches)

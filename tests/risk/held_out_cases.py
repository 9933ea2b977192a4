"""Models and data for attribution and prediction intervals, and their answers from a refit without each row."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import alojax as aj
from alojax import kernels, losses, penalties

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

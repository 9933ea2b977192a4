"""How often the 95% intervals of `Risk.rescore`, and of `compare` on finished risks, hold the true value.

And how often a rescored risk is flagged, where ALO is far from leave-one-out by the new metric and where it is close.
"""

import argparse
import itertools
import warnings

import jax
import numpy as np
from scipy import stats

import alojax as aj
from alojax import losses, metrics, penalties

FRESH = 20_000
MEDIAN = metrics.Pooled(lambda y, z: np.median(abs(y - z)))
RANKS = metrics.Pooled(lambda y, z: np.corrcoef(stats.rankdata(y), stats.rankdata(z))[0, 1], greater_is_better=True)
CASES = {
    "auc": (metrics.auc, 200, 10, 0.0),
    "auc, many columns": (metrics.auc, 200, 100, 0.0),
    "auc, 10% positive": (metrics.auc, 200, 10, 1.8),
    "r2": (metrics.r2, 200, 10, None),
    "r2, many columns": (metrics.r2, 200, 100, None),
    "absolute_error, many columns": (metrics.absolute_error, 200, 100, None),
    "median absolute error": (MEDIAN, 200, 10, None),
    "rank correlation": (RANKS, 200, 10, None),
}
"""The metric, the rows and columns, and for classes the threshold that makes them."""


def draw(rng, rows, columns, threshold):
    X = rng.normal(size=(rows, columns))
    y = X[:, :5].sum(axis=1) / 5**0.5 + rng.normal(size=rows)
    return X, y if threshold is None else 1.0 * (y > threshold)


def coverage(metric, rows, columns, threshold, replicates):
    """For a model on all columns, and for its difference from one on the five that matter."""
    rng, held = np.random.default_rng(0), []
    model = aj.Model(losses.Squared() if threshold is None else losses.Logistic(), penalties.Ridge(columns / 4))
    X_fresh, y_fresh = draw(rng, FRESH, columns, threshold)
    for _ in range(replicates):
        X, y = draw(rng, rows, columns, threshold)
        risks = [aj.alo(model, X[:, :count], y).rescore(metric) for count in (columns, 5)]
        whole, part = (np.mean(metric(y_fresh, risk.fit.predict(X_fresh[:, : risk.fit.coef.size]))) for risk in risks)
        pairs = ((whole, risks[0].interval()), (whole - part, aj.compare(*risks).interval()))
        held.append([low <= truth <= high for truth, (low, high) in pairs])
    return 100 * np.mean(held, axis=0)


def verdicts(seed):
    """For a reliable ALO risk of a weakly penalized model: whether it was by the loss, the new error, the new flag."""
    rng = np.random.default_rng(seed)
    X = rng.standard_t(rng.choice([3, 30]), (rng.choice([60, 120, 300]), rng.choice([4, 10, 20, 50])))
    z = X[:, :4].sum(axis=1) * rng.choice([0.3, 0.7, 1.5])
    if seed % 3:
        latent, loss, others = z + rng.logistic(size=len(z)), losses.Logistic(), (metrics.error_rate, metrics.brier)
        y = latent > np.quantile(latent, rng.choice([0.5, 0.9]))
    else:
        y, loss = rng.poisson(np.exp(np.clip(1 + z / 2, -5, 6))), losses.Poisson()
        others = metrics.squared_error, metrics.absolute_error
    lasso, ridge = penalties.Lasso(10 ** rng.uniform(-0.5, 1.3)), penalties.Ridge(10 ** rng.uniform(-2, 1.7))
    model = aj.Model(loss, lasso if rng.random() < 1 / 3 else ridge)
    exact = aj.loo(model, X, y, uncertainty=False)
    for old, new in itertools.permutations([metrics.deviance, *others], 2):
        if (risk := aj.alo(model, X, y, metric=old, uncertainty=False)).reliable:
            found = risk.rescore(new)
            yield old is metrics.deviance, abs(found.value / exact.score(new) - 1), not found.reliable


def print_flags(replicates):
    by_loss, errors, flagged = np.array([each for seed in range(replicates) for each in verdicts(seed)], float).T
    print("| estimated by | flagged, of errors above 10% | flagged, of errors below 2% |\n|---|---|---|")
    for name, rows in (("the loss's own metric", by_loss == 1), ("another metric", by_loss == 0)):
        cells = (flagged[rows & kind] for kind in (errors > 0.1, errors < 0.02))
        print(f"| {name} | {' | '.join(f'{cell.sum():.0f} of {len(cell)}' for cell in cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    replicates = parser.parse_args().replicates
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_flags(replicates)
    print("\n| metric | rows × columns | rescore | compare |\n|---|---|---|---|")
    for name, (metric, rows, columns, threshold) in CASES.items():
        one, difference = coverage(metric, rows, columns, threshold, replicates)
        print(f"| {name} | {rows} × {columns} | {one:.0f} | {difference:.0f} |", flush=True)


if __name__ == "__main__":
    main()

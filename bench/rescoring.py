"""How often the 95% intervals of `Risk.rescore`, and of `compare` on finished risks, hold the true value."""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    replicates = parser.parse_args().replicates
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print("| metric | rows × columns | rescore | compare |\n|---|---|---|---|")
    for name, (metric, rows, columns, threshold) in CASES.items():
        one, difference = coverage(metric, rows, columns, threshold, replicates)
        print(f"| {name} | {rows} × {columns} | {one:.0f} | {difference:.0f} |", flush=True)


if __name__ == "__main__":
    main()

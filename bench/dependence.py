"""How often 95% intervals hold the true risk when rows depend on their neighbors, with and without ``neighbors``.

Columns and noise are Gaussian fields of unit variance. The true risk is the fit's on an independent draw.
"""

import argparse
import warnings

import jax
import numpy as np
from scipy import sparse, special

import alojax as aj
from alojax import losses, penalties

NODES, MASSES = np.polynomial.hermite_e.hermegauss(40)


def in_time(rows, correlation_at, window):
    lags = abs(np.arange(rows) - np.arange(rows)[:, None])
    return correlation_at(lags), window


def in_space(rows, length, radius):
    places = np.random.default_rng(0).uniform(size=(rows, 2))
    distances = np.linalg.norm(places - places[:, None], axis=2)
    return 0.8 * np.exp(-((distances / length) ** 2)) + 0.2 * np.eye(rows), sparse.csr_array(distances < radius)


CASES = {
    "independent, window 5": (in_time(300, lambda lags: 1.0 * (lags == 0), 5), 10, False),
    "AR(1) of 0.7, window 10": (in_time(500, lambda lags: 0.7**lags, 10), 5, False),
    "AR(1) of 0.7, window 10, more columns": (in_time(300, lambda lags: 0.7**lags, 10), 30, False),
    "AR(1) of 0.5, window 4, many columns": (in_time(300, lambda lags: 0.5**lags, 4), 120, False),
    "sums of 8 steps, window 7": (in_time(600, lambda lags: np.maximum(1 - lags / 8, 0), 7), 5, False),
    "AR(1) of 0.8, window 12, logistic": (in_time(600, lambda lags: 0.8**lags, 12), 5, True),
    "a field in the plane": (in_space(600, 0.05, 0.09), 10, False),
}


def true_risk(fit, truth, binary):
    coef, intercept = np.asarray(fit.coef), float(fit.intercept)
    if not binary:
        return 1 + np.sum((coef - truth) ** 2) + intercept**2
    # Given the prediction, the sign of the signal plus noise has a probit law.
    length = np.linalg.norm(coef)
    z, along = intercept + length * NODES, coef @ truth / length
    chance = special.ndtr(along * NODES / (1 + truth @ truth - along**2) ** 0.5)
    return MASSES @ (np.logaddexp(0, z) - chance * z) / MASSES.sum()


def coverage(correlations, neighbors, columns, binary, replicates):
    rng, root, truth = np.random.default_rng(0), np.linalg.cholesky(correlations), np.full(columns, columns**-0.5)
    model, held = aj.Model(losses.Logistic() if binary else losses.Squared(), penalties.Ridge(columns)), []
    for _ in range(replicates):
        draws = root @ rng.normal(size=(len(root), columns + 1))
        X, y = draws[:, 1:], draws[:, 1:] @ truth + draws[:, 0]
        risks = [aj.alo(model, X, y > 0 if binary else y, neighbors=each) for each in (None, neighbors)]
        target = true_risk(risks[0].fit, truth, binary)
        held.append([low <= target <= high for low, high in (np.array(risk.interval()) for risk in risks)])
    return 100 * np.mean(held, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=300)
    replicates = parser.parse_args().replicates
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print("| dependence | rows × columns | by rows | with neighbors |\n|---|---|---|---|")
    for name, ((correlations, neighbors), columns, binary) in CASES.items():
        plain, ours = coverage(correlations, neighbors, columns, binary, replicates)
        print(f"| {name} | {len(correlations)} × {columns} | {plain:.0f} | {ours:.0f} |", flush=True)


if __name__ == "__main__":
    main()

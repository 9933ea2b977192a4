"""How far banded ridge in `tune_each` is from the least risk that a search for each target alone finds.

That search is SciPy's L-BFGS from the best single strength, on the closed form of the risk without each run. Bands have
unequal sizes and spectra. Targets range from nearly all signal to nearly all noise, and draw on the bands unequally.
"""

import warnings

import jax
import numpy as np
from scipy.optimize import minimize

import alojax as aj

TARGETS = 60
CASES = [(120, 150, 2, 6), (80, 100, 2, 80), (100, 40, 2, 4), (100, 200, 3, 5), (80, 120, 4, 8), (100, 40, 4, 4)]
CASES += [(150, 60, 5, 150), (120, 200, 5, 5), (200, 100, 10, 5), (240, 200, 20, 6)]
"""Rows, columns, bands and runs."""


def features(rng, rows, columns):
    mix = np.linalg.qr(rng.standard_normal((columns, columns)))[0] * np.arange(1, columns + 1) ** -rng.choice([0, 0.7])
    mix /= np.linalg.norm(mix, axis=1, keepdims=True)
    return rng.standard_normal((rows, columns)) @ mix.T * 10 ** rng.normal(0, 0.3) + 0.3 * rng.normal(size=(rows, 1))


def draw(rows, columns, count):
    rng = np.random.default_rng(1)
    sizes = np.maximum(rng.dirichlet(np.full(count, 2)) * columns, 1).astype(int)
    parts = [features(rng, rows, size) for size in sizes]
    signals = np.array([part @ rng.normal(size=(part.shape[1], TARGETS)) for part in parts])
    shares = rng.dirichlet(np.full(count, 0.4), TARGETS).T[:, None]
    Z = np.sum(signals / signals.std(axis=1, keepdims=True) * shares**0.5, axis=0) * np.geomspace(4, 0.1, TARGETS)
    return np.hstack(parts), Z + rng.normal(size=Z.shape), np.repeat(np.arange(count), sizes)


def risk_and_slope(logs, grams, y, runs):
    """With P the matrix that gives the residuals, those of a run S without it are ``P[S, S]⁻¹ (P·y)[S]``."""
    rows, variances = len(y), np.exp(-logs)
    P = np.linalg.inv(np.tensordot(variances, grams, 1) + np.eye(rows)) - 1 / rows
    by_run = P.reshape(runs, -1, rows)
    blocks = P.reshape(runs, -1, runs, rows // runs)[np.arange(runs), :, np.arange(runs)]
    errors = np.linalg.solve(blocks, by_run @ y[:, None])
    duals, adjoints = P @ y - (errors.mT @ by_run)[:, 0], (np.linalg.solve(blocks, errors).mT @ by_run)[:, 0]
    return np.sum(errors**2) / rows, 2 / rows * variances * np.tensordot(grams, adjoints.T @ duals, 2)


def least_risk(grams, y, runs):
    starts = np.log(np.geomspace(0.01, 1e4, 13))[:, None] * np.ones(len(grams))
    start = min(starts, key=lambda logs: risk_and_slope(logs, grams, y, runs)[0])
    bounds = np.c_[start - 12, start + 16]
    return minimize(risk_and_slope, start, (grams, y, runs), "L-BFGS-B", True, bounds=bounds, tol=1e-6).fun


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print("| rows × columns | bands | runs | median excess | greatest | targets above 1.5% |\n" + "|---" * 6 + "|")
    for rows, columns, count, runs in CASES:
        X, Y, bands = draw(rows, columns, count)
        model = aj.Model(aj.losses.Squared(), aj.penalties.Ridge(groups=bands))
        each = aj.tune_each(model, X, Y, groups=np.arange(rows) * runs // rows, over="factors")
        grams = np.array([A @ A.T for A in ((X - X.mean(axis=0))[:, bands == band] for band in range(count))])
        excess = np.asarray(each.risks) / [least_risk(grams, y, runs) for y in Y.T] - 1
        cells = f"{np.median(excess):.2%} | {excess.max():.2%} | {np.sum(excess > 0.015)} of {TARGETS}"
        print(f"| {rows}×{X.shape[1]} | {count} | {runs} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

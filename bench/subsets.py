"""Risk monotonization: its table, a real case, and the figure in docs/subsets.md, which needs matplotlib."""

import argparse
from pathlib import Path

import jax
import numpy as np
import scipy
from sklearn.datasets import load_digits

import alojax as aj
from alojax import losses, penalties

MIN_L2 = aj.Model(losses.Squared(), intercept=False)
MIN_L1 = aj.Model(losses.Squared(), penalties.MinL1(), intercept=False)
HOLDOUT = {"select": "holdout", "bags": 1}
PROCEDURES = {
    "all rows": None,
    "zero-step": HOLDOUT,
    "zero-step, `blocks=5`": HOLDOUT | {"blocks": 5},
    "one-step": HOLDOUT | {"steps": 1},
    "zero-step, 10 bags": {"select": "holdout"},
    "leave-one-out, 1 bag": {"bags": 1},
    "leave-one-out, 10 bags": {},
    "the same, `pilot=2`": {"pilot": 2},
    "the same, `pilot=5`": {"pilot": 5},
}


def trained(model, X, y, options, seed):
    return aj.fit(model, X, y) if options is None else aj.monotonize(model, X, y, key=seed, **options)


def true_risks(model, truth, rows, options, replicates):
    """For standard Gaussian columns and unit noise."""
    risks = []
    for seed in range(replicates):
        rng = np.random.default_rng([rows, seed])
        X = rng.normal(size=(rows, len(truth)))
        risks.append(
            1 + np.sum((trained(model, X, X @ truth + rng.normal(size=rows), options, seed).coef - truth) ** 2)
        )
    return np.array(risks)


def table():
    sizes, columns = (60, 100, 120, 150, 300), []
    for rows in sizes:
        columns.append([true_risks(MIN_L2, np.full(100, 0.2), rows, options, 100) for options in PROCEDURES.values()])
        jax.clear_caches()
    print(f"| rows | {' | '.join(map(str, sizes))} |\n" + "|---" * 6 + "|")
    for name, risks in zip(PROCEDURES, np.swapaxes(columns, 0, 1), strict=True):
        print(f"| {name} | {' | '.join(f'{risk:.3g}' for risk in risks.mean(axis=1))} |")
    print(f"Standard errors, but for the first row, are at most {np.std(columns, axis=2)[:, 1:].max() / 10:.2f}.")


def digits():
    X, y = load_digits(return_X_y=True)
    X, y, sizes = X / 16 - 0.3, np.where(y < 5, -1.0, 1.0), (100, 200, 300, 400, 800)
    print(f"\n| rows | {' | '.join(map(str, sizes))} |\n" + "|---" * 6 + "|")
    for name in ("all rows", "leave-one-out, 10 bags"):
        found = np.zeros((10, len(sizes), 2))
        for seed in range(10):
            rng = np.random.default_rng(seed)
            features, order = np.maximum(X @ rng.normal(size=(64, 300)), 0), rng.permutation(len(y))
            for index, rows in enumerate(sizes):
                train, fresh = order[:rows], order[800:]
                bag = trained(aj.Model(losses.Squared()), features[train], y[train], PROCEDURES[name], seed)
                z = np.asarray(bag.predict(features[fresh]))
                found[seed, index] = np.mean((z - y[fresh]) ** 2), np.mean(z * y[fresh] <= 0)
        print(f"| {name} | {' | '.join(f'{error:.3g}, {wrong:.1%}' for error, wrong in np.median(found, axis=0))} |")


def min_l2_limit(truth, ratio):
    """Hastie, Montanari, Rosset and Tibshirani (2022)."""
    return 1 / (1 - ratio) if ratio < 1 else 1 + truth @ truth * (1 - 1 / ratio) + 1 / (ratio - 1)


def min_l1_limit(truth, ratio):
    """The state evolution of Li and Wei (2021): a soft threshold at which as many coefficients survive as rows."""
    if ratio < 1:
        return 1 / (1 - ratio)
    rows, normal = len(truth) / ratio, scipy.stats.norm
    values, counts = np.unique(truth, return_counts=True)

    def excess(risk):
        noise = (risk / rows) ** 0.5
        mean = values / noise
        cut = scipy.optimize.brentq(lambda a: counts @ (normal.sf(a - mean) + normal.sf(a + mean)) - rows, 0, 50)
        inside = normal.cdf(cut - mean) - normal.cdf(-cut - mean)
        tails = (cut - mean) * normal.pdf(cut + mean) + (cut + mean) * normal.pdf(cut - mean)
        return 1 + noise**2 * counts @ (1 + cut**2 + (mean**2 - 1 - cut**2) * inside - tails) - risk

    return scipy.optimize.brentq(excess, 1, 1e6)


def figure():
    import matplotlib.pyplot as plt

    ratios, fine = np.array([0.1, 0.4, 0.7, 0.9, 1.2, 2, 4, 10]), np.geomspace(0.1, 30, 300)
    cases = [
        ("least ℓ2 norm, dense signal", MIN_L2, min_l2_limit, np.full(100, 0.2), 40),
        ("least ℓ1 norm, 2 nonzero coefficients", MIN_L1, min_l1_limit, 2**0.5 * (np.arange(100) < 2), 10),
    ]
    canvas, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for axes, (title, model, limit, truth, replicates) in zip(panels, cases, strict=True):
        base = np.array([limit(truth, ratio) for ratio in fine])
        best = np.minimum.accumulate(np.append(base, 1 + truth @ truth)[::-1])[:0:-1]
        axes.plot(fine, base, "k", linewidth=1, label="theory: all rows")
        axes.plot(fine, best, "k--", linewidth=1, label="theory: best subset size")
        names, found = ["all rows", "zero-step", "one-step", "zero-step, 10 bags"], []
        for rows in (100 / ratios).round().astype(int):
            found.append([true_risks(model, truth, rows, PROCEDURES[name], replicates) for name in names])
            jax.clear_caches()
        for name, risks, marker in zip(names, np.swapaxes(found, 0, 1), "os^D", strict=True):
            error = risks.std(axis=1, ddof=1) / replicates**0.5
            axes.errorbar(ratios, risks.mean(axis=1), error, fmt=marker, markersize=4, linewidth=1, label=name)
        axes.set(title=title, xscale="log", xlim=(0.09, 11), ylim=(0.8, 8), xlabel="columns per row, p / n")
    panels[0].set_ylabel("true risk")
    panels[0].legend(frameon=False, fontsize=8, loc="upper left")
    canvas.savefig(Path(__file__).parents[1] / "docs" / "monotonization.png", dpi=120)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (table, digits, figure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    jax.config.update("jax_enable_x64", True)
    parts[parser.parse_args().part]()

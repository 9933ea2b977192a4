"""Prediction sets on real data: their coverage and size beside split conformal sets, for docs/answers.md.

Each split tunes a ridge on the training rows. The split conformal sets fit three quarters of those rows at the same
strength, and take their threshold from the rest. Both are scored on the other rows.
"""

import argparse
import warnings

import jax
import numpy as np
from real_data import load

import alojax as aj
from alojax import losses, penalties

LEVELS, MOST_TESTED = (0.8, 0.9, 0.95), 3000
CASES = {
    "breast cancer": (300, losses.Logistic(), 10),
    "spam": (1000, losses.Logistic(), 10),
    "caravans": (1000, losses.Logistic(), 10),
    "wine": (100, losses.Multinomial(3), 100),
    "digits": (500, losses.Multinomial(10), 10),
    "diamond cuts": (1000, losses.Ordinal(5), 10),
}
"""The training rows, the loss and the number of splits. Wine has only 78 rows left to test on."""


def by_splitting(model, X, y, new, level):
    trained = 3 * len(y) // 4
    fit = aj.fit(model, X[:trained], y[:trained])

    def chances(X):
        means = np.asarray(fit.predict_mean(X))
        return means if means.ndim == 2 else np.column_stack([1 - means, means])

    own = chances(X[trained:])[np.arange(len(y) - trained), y[trained:]]
    return chances(new) >= np.append(np.sort(own)[::-1], 0)[int(np.ceil(round(level * (len(own) + 1), 6))) - 1]


def one_split(source, rows, loss, seed):
    """For each level, the percent covered and the mean size: ours, and then those of the split."""
    X, y = load(source, rows + MOST_TESTED, seed)
    arrays, truth = (X[:rows], y[:rows].astype(int), X[rows:]), y[rows:].astype(int)
    model = aj.tune(aj.Model(loss, penalties.Ridge()), *arrays[:2], uncertainty=False).model
    sets = [[method(model, *arrays, level) for method in (aj.prediction_set, by_splitting)] for level in LEVELS]
    sets = np.array(sets)
    return 100 * sets[:, :, np.arange(len(truth)), truth].mean(axis=-1), sets.sum(axis=-1).mean(axis=-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {list(CASES)}; by default all")
    sources = parser.parse_args().cases or CASES
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print("| data | loss |", *(f"covered at {level:.0%} |" for level in LEVELS), "its spread at 90% | size at 90% |")
    print("|---" * (4 + len(LEVELS)) + "|")
    for source in sources:
        rows, loss, splits = CASES[source]
        covered, sizes = map(
            np.array, zip(*(one_split(source, rows, loss, seed) for seed in range(splits)), strict=True)
        )
        cells = [f"{each:.1f}" for each in covered[..., 0].mean(axis=0)]
        cells += ["{:.1f} / {:.1f}".format(*covered[:, 1].std(axis=0, ddof=1))]
        cells += ["{:.2f} / {:.2f}".format(*sizes[:, 1].mean(axis=0))]
        name = type(loss).__name__ + (f"({loss.classes})" if hasattr(loss, "classes") else "()")
        print(f"| {source}, {rows} rows | `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

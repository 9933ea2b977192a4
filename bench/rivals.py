"""ALO beside exact leave-one-out under structured penalties and kinked losses, and beside GCV and the jackknife."""

import warnings

import jax
import numpy as np

import alojax as aj
from alojax import losses, penalties

ROWS, SEEDS = 200, 5
RUNS = np.repeat([0, 1, 1, 0, -1, 0], 10) / 3
SIGNALS = {
    "lasso": (losses.Squared(), penalties.Lasso, np.r_[np.ones(10), np.zeros(50)] / 2, (60, 30, 15, 7, 2)),
    "fused lasso": (losses.Squared(), penalties.FusedLasso, RUNS, (200, 80, 30, 10, 2)),
    "SVM": (losses.Hinge(), penalties.Ridge, RUNS, (1000, 300, 100, 20, 2)),
    "nuclear norm": (
        losses.Squared(),
        lambda strength: penalties.NuclearNorm(strength, (10, 6)),
        np.outer(np.cos(range(10)), np.sin(range(6))).ravel() / 2,
        (150, 80, 40, 20, 5),
    ),
}


def draw(coef, seed, binary, uneven=False):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, len(coef))) * (np.exp(rng.normal(size=(ROWS, 1)) / 2) if uneven else 1)
    y = X @ coef + rng.normal(size=ROWS)
    return X, 1.0 * (y > 0) if binary else y


def along_paths():
    print("| model | strength | df/n | LOO | ALO's error, mean | worst | flagged |\n" + "|---" * 7 + "|")
    for name, (loss, penalty, coef, strengths) in SIGNALS.items():
        for strength in strengths:
            model, found = aj.Model(loss, penalty(strength)), []
            for seed in range(SEEDS):
                data = draw(coef, seed, name == "SVM")
                alo, exact = aj.alo(model, *data, uncertainty=False), aj.loo(model, *data, uncertainty=False)
                found.append((alo.df / ROWS, exact.value, alo.value / exact.value - 1, ~alo.reliable))
            df, risk, errors, flagged = np.array(found).T
            print(
                f"| {name * (strength == strengths[0])} | {strength} | {df.mean():.2f} | {risk.mean():.3f} | "
                f"{errors.mean():+.1%} | {errors[abs(errors).argmax()]:+.1%} | {flagged.sum():.0f} of {SEEDS} |",
                flush=True,
            )


def as_columns_grow():
    """Columns of zeros pad each design to one shape, so that nothing compiles twice."""
    print("\n| model | rows | p/n | ALO | GCV | jackknife |\n" + "|---" * 6 + "|")
    for loss, uneven in ((losses.Logistic(), False), (losses.Squared(), True)):
        for ratio in (0.05, 0.2, 0.5, 1, 2):
            columns, errors = int(ratio * ROWS), []
            for seed in range(SEEDS):
                X, y = draw(np.full(columns, 2 / columns**0.5), seed, not uneven, uneven)
                call = (aj.Model(loss, penalties.Ridge(columns / 4)), np.pad(X, ((0, 0), (0, 2 * ROWS - columns))), y)
                exact, *others = (
                    each(*call, uncertainty=False).value for each in (aj.loo, aj.alo, aj.gcv, aj.jackknife)
                )
                errors.append(np.array(others) / exact - 1)
            label = "| |" if ratio > 0.05 else "ridge | uneven |" if uneven else "ridge logistic | alike |"
            print(
                f"| {label} {ratio} | " + " | ".join(f"{error:+.1%}" for error in np.mean(errors, axis=0)) + " |",
                flush=True,
            )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    along_paths()
    as_columns_grow()

"""Known results about cross-validation, reproduced with `kfold`, `holdout` and `alo`."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

import alojax as aj
from alojax import losses, metrics, penalties

REPLICATES = 20_000
RIDGE = {50: "8.08 / 2.78", 100: "7.65 / 2.42", 200: "7.45 / 2.30", 500: "7.15 / 2.19", 1000: "7.23 / 2.14"}
LDA = {
    (10, 0.15): {40: "1.44 / 0.83", 160: "1.93 / 1.13", 640: "0.66 / 0.40", 2560: "0.53 / 0.33"},
    (1, 10): {40: "0.43 / 0.19", 160: "0.42 / 0.18", 640: "0.43 / 0.18", 2560: "0.44 / 0.18"},
}
"""From Zhou (2020), Perspectives on Cross-Validation: n times the variance of one split, and of 2-fold."""


def ridge_rows(rng, shape):
    X = rng.multivariate_normal(np.zeros(3), scipy.linalg.toeplitz([1, 0.5, 0.25]), shape)
    return X, X.sum(axis=-1) / 3**0.5 + rng.normal(size=shape)


def lda_rows(gamma):
    def rows(rng, shape):
        y = rng.random(shape) < 0.5
        return np.where(y, rng.exponential(size=shape), rng.gamma(*gamma, shape))[..., None], 1.0 * y

    return rows


def nearest_centre(X, y, weights):
    negative, positive = (2 * (weights * members) @ X[:, 0] / weights.sum() for members in (1 - y, y))
    return lambda rows: abs(rows[:, 0] - negative) - abs(rows[:, 0] - positive)


def variances(model, draw, rows, **options):
    rng, half = np.random.default_rng(rows), np.arange(rows) % 2 == 0
    options |= {"uncertainty": False}

    @jax.jit
    @jax.vmap
    def both(X, y):
        split, folded = aj.holdout(model, X, y, test=half, **options), aj.kfold(model, X, y, folds=half, **options)
        return jnp.stack([split.value, folded.value])

    risks = np.concatenate([both(*draw(rng, (1000, rows))) for _ in range(REPLICATES // 1000)])
    return "{:.2f} / {:.2f}".format(*rows * risks.var(axis=0, ddof=1))


def variance_tables():
    print("| model | rows | measured | published |\n" + "|---" * 4 + "|")
    for rows, published in RIDGE.items():
        model = aj.Model(losses.Squared(), penalties.Ridge(rows), intercept=False)
        print(f"| ridge | {rows} | {variances(model, ridge_rows, rows, rescale=True)} | {published} |", flush=True)
    for gamma, table in LDA.items():
        for rows, published in table.items():
            found = variances(nearest_centre, lda_rows(gamma), rows, metric=metrics.error_rate)
            print(f"| LDA, Gamma{gamma} | {rows} | {found} | {published} |", flush=True)


def errors(rows, columns, strength, estimators, replicates):
    """(replicates, estimators). Each estimate of a ridge fit's risk minus the truth, and that truth."""
    rng, truth, found = np.random.default_rng(0), np.full(columns, 2 / columns**0.5), []
    model = aj.Model(losses.Squared(), penalties.Ridge(strength), intercept=False)
    for _ in range(replicates):
        X = rng.normal(size=(rows, columns))
        y = X @ truth + rng.normal(size=rows)
        risks = [aj.kfold(model, X, y, folds=folds, uncertainty=False) if folds else None for folds in estimators]
        risks = [risk or aj.alo(model, X, y, uncertainty=False) for risk in risks]
        true = 1 + np.sum((np.asarray(risks[0].fit.coef) - truth) ** 2)
        found.append([float(risk.value) - true for risk in risks] + [true])
    return np.array(found)[:, :-1], np.array(found)[:, -1]


def bias_and_consistency():
    folds = [2, 3, 5, 10, 20, None]
    error, true = errors(200, 180, 10.0, folds, 1000)
    print(f"\n| folds | {' | '.join(str(count or 'leave-one-out') for count in folds)} |\n" + "|---" * 7 + "|")
    print(f"| bias | {' | '.join(f'{bias:+.1%}' for bias in error.mean(axis=0) / true.mean())} |")
    print(f"The standard error of each is at most {error.std(axis=0).max() / true.mean() / len(true) ** 0.5:.1%}.")

    sizes = [50, 100, 200, 400, 800]
    squares = [np.mean(errors(rows, rows // 2, rows / 8, [None], 1000)[0] ** 2) for rows in sizes]
    print(f"\n| rows | {' | '.join(map(str, sizes))} |\n" + "|---" * 6 + "|")
    print(f"| rows × mean squared error | {' | '.join(f'{value:.1f}' for value in np.multiply(sizes, squares))} |")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    variance_tables()
    bias_and_consistency()

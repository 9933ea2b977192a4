"""How often 95% intervals hold the true risk, with 200 Gaussian rows and 100 columns."""

import warnings
from functools import partial

import jax
import numpy as np

import alojax as aj
from alojax import losses, metrics, penalties

ROWS, COLUMNS, REPLICATES = 200, 100, 1000
FOLDS = np.arange(ROWS) % 5
TRUTH = np.where(np.arange(COLUMNS) < 10, 0.4, 0.0)
SIGNAL = np.linalg.norm(TRUTH)
ALONG, ACROSS, NOISE = np.random.default_rng(1).normal(size=(3, 200_000))


def labels(z, noise, binary):
    """Gaussian noise, turned logistic for classes."""
    return 1.0 * (z > jax.scipy.special.logit(jax.scipy.special.ndtr(noise))) if binary else z + noise


def true_risk(fit, metric, fresh):
    """A new row matters only through two directions, the truth's and the rest of the fit's."""
    along = fit.coef @ TRUTH / SIGNAL
    across = (fit.coef @ fit.coef - along**2) ** 0.5
    return metric(fresh, along * ALONG + across * ACROSS + fit.intercept).mean()


@partial(jax.jit, static_argnums=2)
def mean_true_risk(fits, fresh, metric):
    return jax.numpy.mean(jax.numpy.array([true_risk(fit, metric, fresh) for fit in fits]))


def coverage(models, metric, estimator, trained):
    """Percent covered: by the rows' standard error alone, and by ours for the fitted and the average target."""
    rng, found, binary = np.random.default_rng(0), [], metric is not metrics.squared_error
    signs, fresh = np.array([1, -1])[: len(models)], labels(SIGNAL * ALONG, NOISE, binary)
    for _ in range(REPLICATES):
        X = rng.normal(size=(ROWS, COLUMNS))
        y = np.asarray(labels(X @ TRUTH, rng.normal(size=ROWS), binary))
        risks = [estimator(model, X, y, metric=metric) for model in models]
        ours = risks[0] if len(models) == 1 else aj.compare(*models, X, y, estimator=estimator, metric=metric)
        rows = signs @ np.array([risk.pointwise for risk in risks])
        plain = np.nanstd(rows, ddof=1) / np.isfinite(rows).sum() ** 0.5
        fits = [[aj.fit(model, X, y, weights=weights) for weights in trained] for model in models]
        target = signs @ np.array([mean_true_risk(each, fresh, metric) for each in fits])
        found.append([ours.value, target, 1.96 * plain, 1.96 * ours.se, np.ptp(ours.interval(target="average")) / 2])
    value, target, plain, fitted, average = np.array(found).T
    misses = abs(value - target), abs(value - target), abs(value - target.mean())
    return [100 * np.mean(miss <= half) for miss, half in zip(misses, (plain, fitted, average), strict=True)]


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", aj.ReliabilityWarning)
    squared, logistic = (partial(aj.Model, loss) for loss in (losses.Squared(), losses.Logistic()))
    settings = {
        "least squares": ([squared(penalties.Ridge(0))], metrics.squared_error),
        "ridge": ([squared(penalties.Ridge(100))], metrics.squared_error),
        "lasso": ([squared(penalties.Lasso(20))], metrics.squared_error),
        "ridge logistic": ([logistic(penalties.Ridge(20))], metrics.log_loss),
        "the same, error rate": ([logistic(penalties.Ridge(20))], metrics.error_rate),
        "difference of two ridges": ([squared(penalties.Ridge(s)) for s in (10, 100)], metrics.squared_error),
    }
    estimators = {
        "`alo`": (aj.alo, [None]),
        "`loo`": (aj.loo, [None]),
        "5-fold": (partial(aj.kfold, folds=FOLDS), [fold != FOLDS for fold in range(5)]),
        "one split": (partial(aj.holdout, test=FOLDS < 2), [FOLDS >= 2]),
    }
    print(f"| | {' | '.join(estimators)} |\n" + "|---" * 5 + "|")
    for name, setting in settings.items():
        cells = ("{:.0f} / **{:.1f}** / {:.0f}".format(*coverage(*setting, *way)) for way in estimators.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()

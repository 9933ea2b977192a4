"""How often 95% intervals hold the true risk: with many columns, with skewed errors, and in time order."""

import argparse
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.model_selection import TimeSeriesSplit

import alojax as aj
from alojax import losses, metrics, penalties

ROWS, COLUMNS, REPLICATES = 200, 100, 500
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
        ends = ours.value - 1.96 * plain, ours.value + 1.96 * plain, *ours.interval(), *ours.interval(target="average")
        found.append([target, *ends])
    target, *ends = np.array(found).T
    return [percent_held(truth, *ends[2 * at : 2 * at + 2]) for at, truth in enumerate((target, target, target.mean()))]


def percent_held(truth, low, high):
    return 100 * np.mean((low <= truth) & (truth <= high))


def beside_the_usual(draw):
    """A table's cell. ``draw(rng)`` gives a risk and its true value."""
    rng, found = np.random.default_rng(0), []
    for _ in range(2 * REPLICATES):
        risk, truth = draw(rng)
        rows = np.asarray(risk.pointwise)[np.isfinite(risk.pointwise)]
        half = 1.96 * rows.std(ddof=1) / len(rows) ** 0.5
        found.append([truth, rows.mean() - half, rows.mean() + half, *risk.interval()])
    truth, *ends = np.array(found).T
    return f"{percent_held(truth, *ends[:2]):.0f} / **{percent_held(truth, *ends[2:]):.0f}**"


def skew():
    """Ridge on 100 rows and 5 columns. Each noise has mean 0, and comes with its variance."""
    noises = {
        "Gaussian": (lambda rng: rng.normal(size=100), 1),
        "exponential": (lambda rng: rng.exponential(size=100) - 1, 1),
        "t₅": (lambda rng: rng.standard_t(5, 100), 5 / 3),
        "t₃": (lambda rng: rng.standard_t(3, 100), 3),
        "lognormal": (lambda rng: rng.lognormal(size=100) - np.exp(0.5), np.e * (np.e - 1)),
    }

    def draw(noise, variance, rng):
        X = rng.normal(size=(100, 5))
        risk = aj.alo(aj.Model(losses.Squared(), penalties.Ridge(1.0)), X, X[:, 0] + noise(rng))
        return risk, variance + float(risk.fit.intercept) ** 2 + np.sum((np.asarray(risk.fit.coef) - np.eye(5)[0]) ** 2)

    print(f"| {' | '.join(noises)} |\n" + "|---" * len(noises) + "|")
    print(f"| {' | '.join(beside_the_usual(partial(draw, *each)) for each in noises.values())} |")


def time_order():
    """Least squares on 2 columns, where the noise is that of forecasts some steps ahead, whose shocks overlap."""
    settings = ((900, 1), (900, 12), (240, 12))

    def draw(rows, steps, rng):
        X, decay = rng.normal(size=(rows, 2)), 0.9 ** np.arange(steps)
        y = X[:, 0] + np.convolve(rng.normal(size=rows + steps - 1), decay, "valid")
        folds = list(TimeSeriesSplit(5, gap=steps).split(X))
        errors = [np.sum((np.linalg.lstsq(X[train], y[train])[0] - [1, 0]) ** 2) for train, _ in folds]
        return aj.kfold(aj.Model(losses.Squared(), intercept=False), X, y, folds=folds), decay @ decay + np.mean(errors)

    print(
        f"| {' | '.join(f'{rows} rows, {steps} ahead' for rows, steps in settings)} |\n" + "|---" * len(settings) + "|"
    )
    print(f"| {' | '.join(beside_the_usual(partial(draw, *each)) for each in settings)} |")


def columns():
    """200 Gaussian rows and 100 columns."""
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
        "5-fold": (partial(aj.kfold, folds=FOLDS), [fold != FOLDS for fold in range(5)]),
        "one split": (partial(aj.holdout, test=FOLDS < 2), [FOLDS >= 2]),
    }
    print(f"| | {' | '.join(estimators)} |\n" + "|---" * 4 + "|")
    for name, setting in settings.items():
        cells = ("{:.0f} / **{:.1f}** / {:.0f}".format(*coverage(*setting, *way)) for way in estimators.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (columns, skew, time_order)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", aj.ReliabilityWarning)
    parts[parser.parse_args().part]()

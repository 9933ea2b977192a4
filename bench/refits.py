"""Time `loo`, `kfold` and `learning_curve` beside scikit-learn, given the better of one BLAS thread and all."""

import time
from functools import partial

import jax
import numpy as np
from cases import CASES, Case, Population
from sklearn import linear_model, model_selection
from threadpoolctl import threadpool_limits

import alojax as aj
from alojax import losses, penalties

LASSO, RIDGE, SEEDS = 35.0, 30.0, 5
SHAPES = CASES | {"every size, 860x400": Case(1000, 400, 400, False, False, 0, 0, 100)}
FOLDS = model_selection.KFold(10)


def warm_lasso_fits(X, y, **options):
    """Each fit starts from that on all rows."""
    full, errors = linear_model.Lasso(LASSO / len(y)).fit(X, y), []
    again = linear_model.Lasso(LASSO / (len(y) - 1), warm_start=True, **options)
    for train, test in model_selection.LeaveOneOut().split(X):
        again.coef_ = full.coef_.copy()
        errors.append(y[test] - again.fit(X[train], y[train]).predict(X[test]))
    return np.mean(np.square(errors))


def cross_val_score(X, y, n_jobs=None, **options):
    estimator = linear_model.LogisticRegression(C=1 / RIDGE, **options)
    return -model_selection.cross_val_score(estimator, X, y, cv=FOLDS, scoring="neg_log_loss", n_jobs=n_jobs).mean()


def every_size():
    """Least-norm least squares on 1 to 860 rows of 400 columns, tested on 140 more."""
    sizes, test = np.arange(1, 861), np.arange(1000) >= 860
    model, split = aj.Model(losses.Squared(), intercept=False), [(np.flatnonzero(~test), np.flatnonzero(test))]

    def ours(X, y):
        return aj.learning_curve(model, X, y, sizes=sizes, test=test).risks[-1]

    def by_lstsq(X, y):
        return [np.mean((y[test] - X[test] @ np.linalg.lstsq(X[:size], y[:size])[0]) ** 2) for size in sizes][-1]

    def theirs(X, y, n_jobs=None):
        estimator, options = linear_model.LinearRegression(fit_intercept=False), {"cv": split, "n_jobs": n_jobs}
        found = model_selection.learning_curve(
            estimator, X, y, train_sizes=sizes, scoring="neg_mean_squared_error", **options
        )
        return -found[2][-1, 0]

    peers = {"`lstsq` per size": by_lstsq, "scikit-learn's `learning_curve`, `n_jobs=2`": partial(theirs, n_jobs=2)}
    compare("every size, 860x400", {"`learning_curve`": ours}, peers, seeds=3)


def timed(call, X, y, threads=None):
    time.sleep(0.3)  # for the last tool's threads to go to sleep
    with threadpool_limits(threads):
        start = time.perf_counter()
        found = call(X, y)
        return float(getattr(found, "value", found)), time.perf_counter() - start


def compare(case, ours, peers, seeds=SEEDS):
    calls = {name: [partial(timed, call)] for name, call in ours.items()}
    calls |= {name: [partial(timed, call, threads=count) for count in (1, None)] for name, call in peers.items()}
    found = {name: [] for name in calls}
    for seed in range(seeds + 1):
        data = Population(SHAPES[case], seed)
        for name, ways in calls.items():
            found[name].append([way(data.X, data.y) for way in ways])
            if seed == 1:
                calls[name] = [ways[np.argmin(np.array(found[name][-1])[:, 1])]]
    found = {name: np.array([min(ways, key=lambda way: way[1]) for ways in runs]) for name, runs in found.items()}
    exact = found[next(iter(ours))]
    for name, runs in found.items():
        seconds, error = np.median(runs[1:, 1]), abs(runs[:, 0] / exact[:, 0] - 1).max()
        ratio, first = seconds / np.median(exact[1:, 1]), f"{runs[0, 1]:.1f}" * (name in ours)
        print(f"| {case} | {name} | {seconds:.3g} | {ratio:.1f}× | {first} | {error:.0e} |", flush=True)


def main():
    jax.config.update("jax_enable_x64", True)
    print("| case | call | seconds | over ours | first call, s | risk differs by |\n" + "|---" * 6 + "|")
    exact = partial(aj.loo, aj.Model(losses.Squared(), penalties.Lasso(LASSO)))
    compare("lasso 800x400", {"`loo`": exact}, {"800 warm-started `Lasso` fits": warm_lasso_fits})
    folded = partial(aj.kfold, aj.Model(losses.Logistic(), penalties.Ridge(RIDGE)), folds=FOLDS)
    compare(
        "ridge logistic 5000x500",
        {"`kfold`, with `se`": folded},
        {
            "`cross_val_score`": cross_val_score,
            "the same, `n_jobs=2`": partial(cross_val_score, n_jobs=2),
            "the same, `tol=1e-8`": partial(cross_val_score, tol=1e-8),
        },
    )
    every_size()


if __name__ == "__main__":
    main()

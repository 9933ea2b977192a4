"""Time `tune` on structured penalties, the SVM, classes and kernels, beside each field's tool with 10 folds.

Prints a table of docs/benchmarks.md. Each tool runs in a process of its own, the peers in the environment that run.py
builds, with one thread and with all; the quicker counts. Seed 0 is the first call, and is not in the median.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
import scipy.stats

FOLDS, GROUP, FRESH = 10, 10, 3000
CASES = {
    "group lasso": (1000, 4000, "adelie"),
    "SLOPE": (500, 1000, "sortedl1"),
    "linear SVM": (2000, 100, "scikit-learn"),
    "kernel SVM": (500, 20, "scikit-learn"),
    "multinomial": (3000, 100, "scikit-learn"),
    "kernel ridge": (1500, 20, "scikit-learn"),
}


def draw(name, seed):
    """Gaussian columns with neighbours correlated at 0.5, a signal of standard deviation 2, and fresh rows."""
    (rows, columns, _), rng = CASES[name], np.random.default_rng(seed)
    X = rng.normal(size=(rows + FRESH, columns))
    for column in range(1, columns):
        X[:, column] = 0.866 * X[:, column] + 0.5 * X[:, column - 1]
    coef = rng.normal(size=(columns, 5)) * (np.arange(columns) < 50)[:, None]
    z = np.sin(X @ coef / columns**0.5) if "kernel" in name else X @ coef
    z *= 2 / z.std(axis=0)
    y = z[:, 0] + rng.normal(size=len(z))
    y = np.argmax(z + rng.gumbel(size=z.shape), axis=1) if name == "multinomial" else y
    y = 1 * (y > 0) if "SVM" in name else y
    return X[:rows], y[:rows], X[rows:], y[rows:]


def fresh_risk(name, y, z):
    if name == "multinomial":
        return np.mean(scipy.special.logsumexp(z, axis=1) - z[np.arange(len(y)), y])
    return np.mean(np.maximum(0, 1 - (2 * y - 1) * z) if "SVM" in name else (y - z) ** 2)


def ours(name, X, y, threads):
    import jax

    import alojax as aj
    from alojax import kernels, losses, penalties

    jax.config.update("jax_enable_x64", True)
    places, loss, penalty = np.arange(X.shape[1]), losses.Squared(), penalties.Ridge()
    if name == "group lasso":
        penalty = penalties.GroupLasso(groups=places // GROUP)
    elif name == "SLOPE":
        penalty = penalties.Slope(sequence=scipy.stats.norm.ppf(1 - 0.1 * (places + 1) / (2 * len(places))))
    loss = losses.Hinge() if "SVM" in name else losses.Multinomial(5) if name == "multinomial" else loss
    model = aj.Model(loss, penalty, kernel=kernels.Rbf(len(places) ** 0.5) if "kernel" in name else None)
    return jax.block_until_ready(aj.tune(model, X, y).fit).predict


def theirs(name, X, y, threads):
    from sklearn import kernel_ridge, linear_model, metrics, model_selection, svm

    if name == "group lasso":
        import adelie as ad

        X, glm = np.asfortranarray(X), ad.glm.gaussian(y)
        common = {"groups": np.arange(0, X.shape[1], GROUP), "n_threads": threads, "progress_bar": False}
        search = ad.cv_grpnet(X, glm, n_folds=FOLDS, seed=0, min_ratio=0.01, lmda_path_size=50, **common)
        state = ad.grpnet(X, glm, lmda_path=search.lmdas[: search.best_idx + 1], early_exit=False, **common)
        return lambda X: X @ state.betas[-1].toarray().ravel() + state.intercepts[-1]
    if name == "SLOPE":
        from sortedl1 import Slope

        search = Slope(q=0.1).cv(X, y, n_folds=FOLDS, q=[0.1], path_length=50)
        return Slope(q=0.1, alpha=np.ravel(search.alphas[0])[np.argmin(search.means[0])]).fit(X, y).predict
    if name == "multinomial":
        options = {"l1_ratios": [0], "scoring": "neg_log_loss", "use_legacy_attributes": False, "n_jobs": threads}
        return (
            linear_model.LogisticRegressionCV(Cs=np.logspace(-4, 1, 30), cv=FOLDS, **options)
            .fit(X, y)
            .decision_function
        )
    gamma, hinge = (
        1 / (2 * X.shape[1]),
        metrics.make_scorer(metrics.hinge_loss, response_method="decision_function", greater_is_better=False),
    )
    estimator, grid, scoring = {
        "linear SVM": (svm.LinearSVC(loss="hinge"), {"C": np.logspace(-3, 1, 15)}, hinge),
        "kernel SVM": (svm.SVC(gamma=gamma), {"C": np.logspace(-1, 3, 15)}, hinge),
        "kernel ridge": (
            kernel_ridge.KernelRidge(kernel="rbf", gamma=gamma),
            {"alpha": np.logspace(-3, 1, 15)},
            "neg_mean_squared_error",
        ),
    }[name]
    search = model_selection.GridSearchCV(estimator, grid, scoring=scoring, cv=FOLDS, n_jobs=threads).fit(X, y)
    return search.decision_function if "SVM" in name else search.predict


def work(name, tool, threads, seeds):
    warnings.simplefilter("ignore")
    found = []
    for seed in map(int, seeds.split(",")):
        X, y, fresh, labels = draw(name, seed)
        start = time.perf_counter()
        predict = {"ours": ours, "theirs": theirs}[tool](name, X, y, int(threads))
        found.append((time.perf_counter() - start, float(fresh_risk(name, labels, np.asarray(predict(fresh))))))
    print(json.dumps(found))


def timed(python, name, tool, threads, seeds):
    limits = {} if tool == "ours" else dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
    command = [python, __file__, "--work", name, tool, str(threads), ",".join(map(str, seeds))]
    environment = os.environ | limits | {"PYTHONWARNINGS": "ignore"}
    return json.loads(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


def compare(name, seeds):
    from run import python_for

    rows, columns, peer = CASES[name]
    first, *later = timed(sys.executable, name, "ours", 0, range(seeds + 1))
    trials = {threads: timed(python_for(peer), name, "theirs", threads, [1]) for threads in {1, os.cpu_count()}}
    threads = min(trials, key=trials.get)
    other = trials[threads] + (
        timed(python_for(peer), name, "theirs", threads, range(2, seeds + 1)) if seeds > 1 else []
    )
    (own, own_risk), (seconds, risk) = (
        (statistics.median(a), np.mean(b)) for a, b in (zip(*x, strict=True) for x in (later, other))
    )
    print(
        f"| {name} {rows}×{columns} | {own:.2f} | {max(later)[0]:.1f} | {first[0]:.0f} | {peer} | {seconds:.1f} | "
        f"{seconds / own:.1f}× | {own_risk / risk:.3f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {list(CASES)}; by default all")
    parser.add_argument("--seeds", type=int, default=5, help="data sets timed after the first")
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(*arguments.work)
    else:
        print(
            "| case | `tune`, s | slowest, s | first call, s | peer | its time, s | ratio | our fresh risk over its |\n"
            + "|---" * 8
            + "|"
        )
        for case in arguments.cases or CASES:
            compare(case, arguments.seeds)

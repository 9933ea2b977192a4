"""Time a tuned Cox lasso beside 10-fold adelie and scikit-survival, and print the table in docs/likelihoods.md.

Each tool runs in a process of its own on one thread, and is timed by its CPU seconds. The peers keep their default
paths of strengths, but stop at 5% of the largest, which is past their best one and saves them most of their time. The
real data are those of the package SurvSet, split anew for each seed into two thirds to tune on and a third to test.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

REAL = {"lymphoma": "DLBCL", "breast cancer": "DBCD"}
"""Rosenwald et al. (2002), and van de Vijver et al. (2002)."""
CASES = [*REAL, "simulated"]
FOLDS, LEAST = 10, 0.05


def simulated(seed, rows=1000, columns=5000, fresh=2000):
    """Neighbouring columns have a correlation of 0.5, 20 of them matter, and about a third of times are censored."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(columns, rows + fresh))
    for column in range(1, columns):
        X[column] = 0.5 * X[column - 1] + 0.75**0.5 * X[column]
    z = rng.choice([-0.25, 0.25], 20) @ X[rng.choice(columns, 20, replace=False)]
    life, end = rng.exponential(np.exp(-z)), rng.exponential(2.5, len(z))
    return X.T, np.c_[np.minimum(life, end), life < end], rows


def real(name, seed):
    from SurvSet.data import SurvLoader

    frame = SurvLoader().load_dataset(ds_name=name)["df"].sample(frac=1, random_state=seed)
    X, rows = frame.filter(regex="^num_").to_numpy(float), 2 * len(frame) // 3
    X = np.nan_to_num((X - np.nanmean(X[:rows], axis=0)) / np.nanstd(X[:rows], axis=0))
    return X, frame[["time", "event"]].to_numpy(float), rows


def by_alojax():
    import jax

    import alojax as aj

    jax.config.update("jax_enable_x64", True)
    return lambda X, y: np.asarray(aj.tune(aj.Model(aj.losses.Cox(), aj.penalties.Lasso()), X, y).fit.coef)


def by_adelie():
    import adelie

    def tuned(X, y):
        X, glm = np.asfortranarray(X), adelie.glm.cox(np.zeros(len(y)), y[:, 0].copy(), y[:, 1].copy())
        options = {"intercept": False, "progress_bar": False, "n_threads": 1}
        folds = adelie.cv_grpnet(X, glm, n_folds=FOLDS, min_ratio=LEAST, seed=0, **options)
        path = folds.lmdas[: folds.best_idx + 1]
        return adelie.grpnet(X, glm, lmda_path=path, early_exit=False, **options).betas[-1].toarray().ravel()

    return tuned


def by_scikit_survival():
    """It has no search of its own, so each fold fits one whole path, which is far quicker than a grid search."""
    from sklearn.model_selection import StratifiedKFold
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    def deviance(y, z):
        order = np.argsort(-y[:, 0], kind="stable")
        last_tied = np.searchsorted(-y[order, 0], -y[order, 0], side="right") - 1
        return y[order, 1] @ (np.logaddexp.accumulate(z[order])[last_tied] - z[order])

    def tuned(X, y):
        labels = Surv.from_arrays(y[:, 1], y[:, 0])
        whole = CoxnetSurvivalAnalysis(l1_ratio=1, alpha_min_ratio=LEAST).fit(X, labels)
        risks = np.zeros(len(whole.alphas_))
        for train, _ in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(X, y[:, 1]):
            z = X @ CoxnetSurvivalAnalysis(l1_ratio=1, alphas=whole.alphas_).fit(X[train], labels[train]).coef_
            own = deviance(y, z) - deviance(y[train], z[train])
            risks += np.pad(own, (0, len(risks) - len(own)), constant_values=np.inf)
        return whole.coef_[:, risks.argmin()]

    return tuned


TOOLS = {"alojax": by_alojax, "adelie": by_adelie, "scikit-survival": by_scikit_survival}


def work(task, case, folder, seeds):
    """Draw the data, or tune on each draw with one tool."""
    warnings.simplefilter("ignore")
    tuned = None if task == "draw" else TOOLS[task]()
    for seed in range(int(seeds)):
        if tuned is None:
            X, y, rows = real(REAL[case], seed) if case in REAL else simulated(seed)
            np.savez(Path(folder, f"data{seed}"), X=X[:rows], y=y[:rows], X_new=X[rows:], y_new=y[rows:])
            continue
        data = np.load(Path(folder, f"data{seed}.npz"))
        X, y, start = data["X"], data["y"], time.process_time()
        coef = tuned(X, y)
        np.savez(Path(folder, f"{task}{seed}"), seconds=time.process_time() - start, z=data["X_new"] @ coef)


def compare(case, seeds, peers, tools):
    from alojax import metrics

    one_thread = os.environ | dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as folder:
        for task in ["draw", *tools]:
            command = [
                sys.executable if task == "alojax" else peers,
                __file__,
                "--work",
                task,
                case,
                folder,
                str(seeds),
            ]
            subprocess.run(command, env=one_thread, check=True)
        data = [np.load(Path(folder, f"data{seed}.npz")) for seed in range(seeds)]
        label, ours = "{}, {}×{}".format(case, *data[0]["X"].shape), None
        for tool in tools:
            found = [np.load(Path(folder, f"{tool}{seed}.npz")) for seed in range(seeds)]
            seconds = statistics.median(float(each["seconds"]) for each in found)
            scores = [metrics.concordance(own["y_new"], each["z"]) for own, each in zip(data, found, strict=True)]
            ratio = f"{seconds / ours:.1f}×" if ours else ""
            print(f"| {label} | {tool} | {seconds:.2f} | {ratio} | {np.mean(scores):.3f} |", flush=True)
            label, ours = "", ours or seconds


def main():
    from run import python_for

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {CASES}; by default all")
    parser.add_argument("--seeds", type=int, default=5, help="data sets for each case")
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument("--peers", help="a Python that has the peers and SurvSet; by default one is built")
    arguments = parser.parse_args()
    print("| data | tool | CPU seconds | over alojax | concordance on fresh rows |\n" + "|---" * 5 + "|", flush=True)
    for case in arguments.cases or CASES:
        compare(case, arguments.seeds, arguments.peers or python_for("survival"), arguments.tools)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()

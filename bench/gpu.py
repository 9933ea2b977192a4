"""Check and time the default device beside the host backend and scikit-learn. Prints a Markdown table.

Every case runs from NumPy arrays to risks on the host, and needs no network. The script exits with 1 if a risk differs
from the host's by more than is allowed, or if time runs out. Words on the command line pick cases.
"""

import argparse
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import batch
import jax
import numpy as np
import sklearn
from cases import CASES, Case, Population
from sklearn import linear_model, model_selection, svm

import alojax as aj
from alojax import losses, penalties

ROUNDING = {"float64": 1e-6, "float32": 1e-3}
TWO_CHECKS = 0.02
"""Searches try different strengths on the two backends, and each checks its choice to 1%."""
RIDGE, LASSO = (aj.Model(losses.Squared(), penalty) for penalty in (penalties.Ridge(30.0), penalties.Lasso(35.0)))
LOGISTIC = aj.Model(losses.Logistic(), penalties.Ridge(30.0))


class Job(NamedTuple):
    """``call(X, y)`` gives risks. The host and the peer do one in ``step`` of the problems or models."""

    data: Callable
    call: Callable
    peer: Callable | None = None
    searches: bool = False
    step: int = 1


def one(case, shrink):
    case = case._replace(**{name: max(getattr(case, name) // shrink, 8) for name in ("rows", "columns", "nonzero")})
    return (data := Population(case, 0)).X, data.y


def many(case, shrink):
    return batch.draw(case._replace(**{name: max(getattr(case, name) // shrink, 20) for name in case._fields[1:4]}))[:2]


def logistic_cv(**options):
    return linear_model.LogisticRegressionCV(cv=10, scoring="neg_log_loss", **options)


def each(name, problems, peer, step):
    case = batch.CASES[name]._replace(problems=problems)

    def call(X, Y, step=1):
        return aj.tune_each(batch.model_of(case.kind), X, Y[:, ::step]).risks

    def by_peer(X, Y):
        return peer.fit(X, Y[:, ::step]) if case.kind == "ridge" else [peer.fit(X, y) for y in Y.T[::step]]

    label = f"`tune_each`, {problems} {name} {case.rows}×{case.columns}"
    return label, Job(partial(many, case), call, by_peer, searches=True, step=step)


def tuned(name, model, peer):
    job = Job(partial(one, CASES[name]), lambda X, y: aj.tune(model, X, y).risk.value, peer.fit, searches=True)
    return f"`tune`, {name}", job


def many_models():
    strengths, case = np.geomspace(1e4, 1e-1, 256), Case(100_000, 1000, 300, True, False, 0, 0, 0)

    def call(X, y, step=1):
        return aj.grid(aj.product(LOGISTIC, strength=strengths[::step]), X, y, tol=None).risks

    def fits_alone(X, y):
        return [linear_model.LogisticRegression(C=1 / strength).fit(X, y) for strength in strengths[::128]]

    return "`grid`, 256 ridge logistic 100000×1000", Job(partial(one, case), call, fits_alone, step=128)


def jobs():
    lasso, logistic = (partial(one, CASES[name]) for name in ("lasso 800x400", "ridge logistic 5000x500"))
    margins, strengths = partial(one, Case(1000, 50, 20, True, False, 0, 0, 0)), np.geomspace(1e3, 3, 16)
    folds, plain = model_selection.KFold(10), {"strengths": strengths, "tol": None}
    machine = aj.Model(losses.Hinge(), penalties.Ridge())

    def by_groups(X, y):
        return aj.path(LOGISTIC, X, y, groups=np.arange(len(y)) // 5, **plain).risks

    def bagged(X, y):
        return aj.learning_curve(RIDGE, X, y, sizes=np.arange(1, 9) * len(y) // 10, bags=32, test=0.1).risks

    searched = model_selection.GridSearchCV(svm.LinearSVC(loss="hinge"), {"C": 1 / strengths}, cv=10, n_jobs=-1)
    return [
        each("ridge", 2000, linear_model.RidgeCV(batch.ALPHAS, alpha_per_target=True), 1),
        each("ridge logistic", 1000, logistic_cv(), 100),
        each("lasso", 1000, linear_model.LassoCV(cv=10), 100),
        many_models(),
        tuned("ridge 10000x1000", RIDGE, linear_model.RidgeCV(batch.ALPHAS)),
        tuned("ridge logistic 5000x500", LOGISTIC, logistic_cv(n_jobs=-1)),
        tuned("lasso 800x400", LASSO, linear_model.LassoCV(cv=10, n_jobs=-1)),
        ("`loo`, lasso 800x400", Job(lasso, lambda X, y: aj.loo(LASSO, X, y).value)),
        (
            "`kfold`, ridge logistic 5000x500",
            Job(
                logistic,
                lambda X, y: aj.kfold(LOGISTIC, X, y, folds=folds).value,
                partial(model_selection.cross_val_score, linear_model.LogisticRegression(C=1 / 30), cv=folds),
            ),
        ),
        ("`path` by groups, ridge logistic 5000x500", Job(logistic, by_groups)),
        (
            "`path` by folds, SVM 1000x50",
            Job(margins, lambda X, y: aj.path(machine, X, y, estimator=aj.kfold, **plain).risks, searched.fit),
        ),
        ("`learning_curve`, 32 bags of ridge 800x400", Job(lasso, bagged)),
    ]


def timed(call, *arguments):
    start = time.perf_counter()
    found = jax.block_until_ready(call(*arguments))
    return found, time.perf_counter() - start


def measure(job, options):
    """The cells of a row, and whether its risks match the host's."""
    data = job.data(options.shrink)
    X, y = (array.astype(options.dtype, copy=False) for array in data)
    with jax.enable_x64(options.dtype == "float64"), mock.patch.dict(os.environ, ALOJAX_STRATEGY="batched"):
        (_, first), (risks, again) = timed(job.call, X, y), timed(job.call, X, y)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected, on_host = timed(job.call, *data, *[job.step] * (job.step > 1))
    start = time.perf_counter()
    if job.peer is not None:
        job.peer(*data)
    peer = "" if job.peer is None else f"{job.step * (time.perf_counter() - start):.3g}"
    difference = np.max(np.abs(np.ravel(risks)[:: job.step] / np.ravel(expected) - 1))
    cells = [f"{again:.3g}", f"{first:.1f}", f"{job.step * on_host:.3g}", peer, f"{difference:.0e}"]
    return cells, difference < (TWO_CHECKS if job.searches else ROUNDING[options.dtype])


def out_of_time():
    print("Out of time. Name the missing cases on the command line.", file=sys.stderr, flush=True)
    os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--dtype", choices=ROUNDING, default="float64")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a trial on a CPU")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after so long")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    (deadline := threading.Timer(60 * options.minutes, out_of_time)).daemon = True
    deadline.start()

    versions = f"JAX {jax.__version__}, scikit-learn {sklearn.__version__}"
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores, {versions}, {options.dtype}\n")
    print(
        "| case | seconds | first call, s | on the host, s | scikit-learn, s | risks differ by |\n" + "|---" * 6 + "|"
    )
    wrong = []
    for name, job in jobs():
        if not options.words or any(word in name for word in options.words):
            cells, matches = measure(job, options)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            wrong += [name] * (not matches)
    sys.exit(f"Beyond the tolerance: {'; '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()

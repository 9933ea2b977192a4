"""Check and time the default device beside the CPU of the same host, and scikit-learn there. Prints a Markdown table.

Every case runs from NumPy arrays on the host to a risk on the host. The reference is the same call in float64 on the
CPU, by the CPU's strategy. Exits with 1 if a result differs from that by more than its tolerance.
"""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import refits
import sklearn
import tools
from cases import CASES, Case, Population
from sklearn.linear_model import LogisticRegression

import alojax as aj
from alojax import losses, penalties

LARGE, LARGE_STRENGTHS = Case(100_000, 1000, 300, True, False, 0, 0, 0), np.geomspace(1e4, 1e-1, 256)
CHECKED = [0, 128, 255]
"""The CPU does only these of the large grid's models."""
TOLERANCES = {"float64": 1e-6, "float32": 1e-3}


class Job(NamedTuple):
    """``call`` is timed. ``compared`` takes its result and the data, and gives its risks and a call that must match."""

    case: Case
    call: Callable
    compared: Callable
    peer: Callable | None = None
    note: str = ""


def model_of(case, strength=1.0):
    loss = losses.Logistic() if case.binary else losses.Squared()
    return aj.Model(loss, (penalties.Lasso if case.sparse else penalties.Ridge)(strength))


def repeated(case, call, risks, peer=None):
    """A job whose reference is the same call."""
    return Job(case, call, lambda result, X, y: (risks(result), lambda: risks(call(X, y))), peer)


def tuning(case):
    def compared(tuned, X, y):
        # Searches try different strengths on different platforms, so the reference is ALO at the chosen one.
        history, best = tuned.history, np.nanargmin(np.where(tuned.history["refitted"], np.nan, tuned.history["risk"]))
        return history["risk"][best], lambda: aj.alo(model_of(case, history["strength"][best]), X, y).value

    slow = case.binary and case.sparse  # liblinear takes minutes
    peer = tools.scikit_learn(case, 0, jobs=-1 if case.binary or case.sparse else None)
    return Job(case, partial(aj.tune, model_of(case)), compared, None if slow else peer)


def many_models():
    def grid(strengths, X, y):
        return aj.grid(aj.product(model_of(LARGE), strength=strengths), X, y)

    def compared(found, X, y):
        return np.asarray(found.risks)[CHECKED], lambda: grid(LARGE_STRENGTHS[CHECKED], X, y).risks

    def one_fit(X, y):
        return LogisticRegression(C=1 / LARGE_STRENGTHS[128]).fit(X, y)

    return Job(LARGE, partial(grid, LARGE_STRENGTHS), compared, one_fit, " (one fit)")


def jobs():
    lasso, logistic, sparse = (
        CASES[name] for name in ("lasso 800x400", "ridge logistic 5000x500", "lasso logistic 2000x4000")
    )
    value, risks, nested = lambda found: found.value, lambda found: found.risks, refits.SHAPES["every size, 860x400"]
    least_norm, test = aj.Model(losses.Squared(), intercept=False), np.arange(1000) >= 860
    curve = partial(aj.learning_curve, least_norm, sizes=np.arange(1, 861), test=test)
    folds = partial(aj.kfold, folds=refits.FOLDS)
    return {f"`tune`, {name}": tuning(case) for name, case in CASES.items()} | {
        "`path`, lasso 800x400, 100 strengths": repeated(
            lasso, partial(aj.path, model_of(lasso), strengths=np.geomspace(800, 8, 100)), risks
        ),
        "`path`, ridge logistic 5000x500, 30 strengths": repeated(
            logistic, partial(aj.path, model_of(logistic), strengths=np.geomspace(1e4, 0.1, 30)), risks
        ),
        "`loo`, lasso 800x400": repeated(
            lasso, partial(aj.loo, model_of(lasso, refits.LASSO)), value, refits.warm_lasso_fits
        ),
        "`kfold`, ridge logistic 5000x500": repeated(
            logistic, partial(folds, model_of(logistic, refits.RIDGE)), value, refits.cross_val_score
        ),
        "`kfold`, lasso logistic 2000x4000": repeated(sparse, partial(folds, model_of(sparse, 30.0)), value),
        # Near the interpolation threshold the risk is too ill-conditioned to compare.
        "`learning_curve`, every size, 860x400": repeated(
            nested, curve, lambda found: found.risks[np.r_[:350, 450:860]]
        ),
        "`grid`, 256 ridge logistic 100000x1000": many_models(),
    }


def timed(call, *arguments):
    start = time.perf_counter()
    found = jax.block_until_ready(call(*arguments))
    return found, time.perf_counter() - start


def measure(job, options):
    """The cells of a row, and the relative difference from the reference."""
    seconds = []
    for seed in range(options.repeats + 1):
        if job.case is not LARGE or not seed:
            data = Population(job.case, seed)
            X, y = data.X.astype(options.dtype, copy=False), data.y.astype(options.dtype)
        with jax.enable_x64(options.dtype == "float64"), mock.patch.dict(os.environ, ALOJAX_STRATEGY="batched"):
            result, taken = timed(job.call, X, y)
            risks, reference = job.compared(result, data.X, data.y)
            risks = np.asarray(risks)
        seconds.append(taken)

    on_cpu = peer = ""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        difference = np.max(abs(risks / np.asarray(reference()) - 1))
        if options.peers and job.case is not LARGE:
            on_cpu = f"{min(timed(job.call, data.X, data.y)[1] for _ in range(2)):.3g}"
    if options.peers and job.peer is not None:
        peer = f"{min(timed(job.peer, data.X, data.y)[1] for _ in range(1 if job.case is LARGE else 2)):.3g}{job.note}"
    return [f"{np.median(seconds[1:]):.3g}", f"{seconds[0]:.1f}", on_cpu, peer, f"{difference:.0e}"], difference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float64")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time neither the CPU nor scikit-learn")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    versions = f"JAX {jax.__version__}, scikit-learn {sklearn.__version__}"
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores, {versions}, {options.dtype}\n")
    print(
        "| case | seconds | first call, s | alojax on the CPU, s | scikit-learn, s | risk differs by |\n"
        + "|---" * 6
        + "|"
    )
    wrong = []
    for name, job in jobs().items():
        if not options.words or any(word in name for word in options.words):
            cells, difference = measure(job, options)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            wrong += [name] * (not difference < TOLERANCES[options.dtype])
    sys.exit(f"Beyond the tolerance: {'; '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()

"""Time the jobs that suit an accelerator, beside each peer that is installed. Prints a Markdown table.

Every job starts from float32 NumPy arrays with default settings, and ends with a risk on fresh rows or an estimate of
one. Each tool runs alone in a fresh process, twice. Words on the command line pick jobs. The script exits with 1 if
alojax fails a job, or its risk is more than 1% above a peer's.
"""

import argparse
import functools
import importlib.util
import json
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gpu_peers as peers
import numpy as np

FRESH, FOLDS = 2000, 10
"""Rows to judge a tuned model by, and the folds of `kfold`."""


class Job(NamedTuple):
    """``ours`` and each peer take (X, y). They return a function that predicts, or an estimate of the risk."""

    title: str
    shape: tuple[int, int, int]
    kind: str
    ours: Callable
    peers: dict[str, Callable]


def draw(shape, kind):
    """Neighbouring columns are correlated. Problems range from nearly all noise to nearly all signal."""
    (rows, columns, problems), rng = shape, np.random.default_rng(0)
    X = rng.standard_normal((rows + FRESH, columns), np.float32)
    X += np.roll(X, 1, axis=1) + rng.standard_normal((len(X), 1), np.float32) / 2
    coef = rng.standard_normal((columns, problems), np.float32)
    if kind == "classes":
        y = rng.permutation(len(X)) % problems
        X += (coef.T + np.roll(coef.T, 1, axis=1))[y] * np.float32(2.5 / columns**0.5)
        return X[:rows], y[:rows], X[rows:], y[rows:]
    if kind == "sparse":
        coef[rng.permuted(np.tile(np.arange(columns)[:, None], problems), axis=0) > columns // 20] = 0
    if kind == "bands":
        coef *= rng.lognormal(size=(2, problems))[peers.bands_of(X)]
    Z = X @ coef
    Z *= np.geomspace(2, 0.3, problems, dtype=np.float32) / Z.std(axis=0)
    noise = rng.logistic(size=Z.shape) if kind == "binary" else rng.standard_normal(Z.shape, np.float32)
    Y = (Z + noise > 0 if kind == "binary" else Z + noise).astype(np.float32)
    Y = Y[:, 0] if problems == 1 else Y
    return X[:rows], Y[:rows], X[rows:], Y[rows:]


def model_of(kind, strength=1.0):
    import alojax as aj

    loss = aj.losses.Logistic() if kind == "binary" else aj.losses.Squared()
    return aj.Model(loss, (aj.penalties.Lasso if kind == "sparse" else aj.penalties.Ridge)(strength))


def calling(name, kind, read, strength=1.0, **options):
    """A public call by its name. alojax is imported only in its own process, since JAX reserves most of a GPU."""

    def call(X, y):
        import alojax as aj

        model = model_of(kind, strength)
        models = aj.product(model, strength=np.geomspace(1e4, 0.1, 256)) if name == "grid" else model
        return read(getattr(aj, name)(models, X, y, **options))

    return call


def tuned(name, kind):
    return calling(name, kind, lambda found: found.predict)


def by_runs(X, Y, banded=False):
    import alojax as aj

    model = aj.Model(aj.losses.Squared(), aj.penalties.Ridge(groups=peers.bands_of(X) if banded else None))
    runs = np.arange(len(X)) * peers.RUNS // len(X)
    return aj.tune_each(model, X, Y, groups=runs, over="factors" if banded else None).predict


def probe(X, y):
    import alojax as aj

    return aj.tune(aj.Model(aj.losses.Multinomial(y.max() + 1), aj.penalties.Ridge()), X, y).predict


def estimate(name, kind="binary", **options):
    return calling(
        name, kind, lambda found: np.min(getattr(found, "value", getattr(found, "risks", None))), 30, **options
    )


RIDGES = {"sklearn+torch": peers.ridge_cv, "himalaya+torch": peers.himalaya_ridge}
LBFGS = {"torch": peers.logistic_cv}
JOBS = {
    "targets": Job("ridge targets", (3600, 2000, 20_000), "real", tuned("tune_each", "real"), RIDGES),
    "runs": Job(
        "ridge targets, by runs", (3600, 2000, 20_000), "real", by_runs, {"himalaya+torch": peers.himalaya_runs}
    ),
    "bands": Job(
        "two bands, by runs",
        (3600, 6000, 6849),
        "bands",
        functools.partial(by_runs, banded=True),
        {"himalaya+torch": peers.himalaya_bands},
    ),
    "labels": Job("logistic labels", (10_000, 200, 500), "binary", tuned("tune_each", "binary"), LBFGS),
    "lassos": Job("lassos", (1000, 500, 1000), "sparse", tuned("tune_each", "sparse"), {"sklearn": peers.lasso_cv}),
    "probe": Job("100 classes", (50_000, 768, 100), "classes", probe, {"torch": peers.softmax_cv}),
    "large-probe": Job("1000 classes", (200_000, 768, 1000), "classes", probe, {"torch": peers.softmax_cv}),
    "logistic": Job("`tune`, logistic", (100_000, 1000, 1), "binary", tuned("tune", "binary"), LBFGS),
    "lasso": Job("`tune`, lasso", (20_000, 4000, 1), "sparse", tuned("tune", "sparse"), {"sklearn": peers.lasso_cv}),
    "grid": Job("`grid`, 256 logistic", (100_000, 1000, 1), "binary", estimate("grid"), {}),
    "kfold": Job("`kfold`, logistic", (100_000, 1000, 1), "binary", estimate("kfold", folds=FOLDS), {}),
    "loo": Job("`loo`, logistic", (5000, 500, 1), "binary", estimate("loo"), {}),
    "sizes": Job(
        "`learning_curve`, 16 bags", (2000, 1000, 1), "real", estimate("learning_curve", "real", bags=16, test=0.1), {}
    ),
}


def shape_of(job, shrink, times):
    rows, columns, problems = job.shape
    problems *= times if problems > 1 else 1
    return max(rows // shrink, 50), max(columns // shrink, 8), max(problems // shrink, min(problems, 4))


def work(name, tool, shrink, times):
    """In a process of its own: print the seconds of two calls, the risk, the device and its peak memory."""
    warnings.simplefilter("ignore")
    job = JOBS[name]
    X, y, X_new, y_new = draw(shape_of(job, shrink, times), job.kind)
    call, seconds = job.peers.get(tool, job.ours), []
    device = our_device() if tool == "alojax" else peers.start(tool)
    for _ in range(2):
        start = time.perf_counter()
        found = call(X, y)
        seconds.append(time.perf_counter() - start)
        if seconds[0] > 10:
            break
    if callable(found):
        found = np.mean(losses_of(job.kind, y_new, np.asarray(found(X_new), float)))
    print(json.dumps({"seconds": seconds, "risk": float(found), "device": device, "peak": peak_bytes(tool, device)}))


def losses_of(kind, y, z):
    if kind == "classes":
        return np.logaddexp.reduce(z, axis=1) - z[np.arange(len(y)), y]
    return np.logaddexp(0, z) - y * z if kind == "binary" else (y - z) ** 2


def peak_bytes(tool, device):
    """On an accelerator, the most that the tool had in use there. On a CPU, that of the process, with the data."""
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if tool == "alojax":
        return importlib.import_module("jax").devices()[0].memory_stats()["peak_bytes_in_use"]
    return importlib.import_module("torch").cuda.max_memory_allocated()


def our_device():
    """Imports and the device's start-up are not timed, for any tool."""
    import jax

    import alojax  # noqa: F401

    return next(iter(jax.device_put(0.0).block_until_ready().devices())).device_kind


def measure(name, tool, shrink, times, limit):
    """What `work` printed, or None if it failed or took more than ``limit`` seconds."""
    command = [sys.executable, __file__, name, "--tool", tool, "--shrink", str(shrink), "--times", str(times)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit, env=os.environ | {"SCIPY_ARRAY_API": "1"})
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(JOBS)}")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a trial on a CPU")
    parser.add_argument("--times", type=int, default=1, help="multiply the number of problems, where there are many")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after so long")
    parser.add_argument("--tool", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tool:
        return work(options.names[0], options.tool, options.shrink, options.times)

    names, deadline, found = options.names or list(JOBS), time.monotonic() + 60 * options.minutes, {}
    # Our own jobs go first, so that slow peers cannot use up their time.
    runs = [(name, "alojax") for name in names] + [(name, tool) for name in names for tool in JOBS[name].peers]
    for name, tool in runs:
        installed = all(importlib.util.find_spec(package) for package in tool.split("+"))
        if installed and (left := deadline - time.monotonic()) > 0:
            found[name, tool] = measure(name, tool, options.shrink, options.times, min(left, 90))

    print(
        "| job | rows × columns × problems | tool | device | first call, s | second, s | peak GB | risk |\n"
        + "|---" * 8
        + "|"
    )
    short = []
    for name in names:
        job, ours = JOBS[name], found.get((name, "alojax"))
        short += [name] * (ours is None)
        for tool in (tool for tool in ("alojax", *job.peers) if (name, tool) in found):
            cells = ["", "failed or ran out of time", "", "", ""]
            if (own := found[name, tool]) is not None:
                first, *second = (f"{seconds:.3g}" for seconds in own["seconds"])
                cells = [own["device"], first, "".join(second), f"{own['peak'] / 1e9:.2g}", f"{own['risk']:.4f}"]
                short += [name] * (ours is not None and ours["risk"] > 1.01 * own["risk"])
            shape = " × ".join(map(str, shape_of(job, options.shrink, options.times)))
            print(f"| {job.title} | {shape} | {tool} | {' | '.join(cells)} |")
    sys.exit(f"Failed, or behind a peer's risk: {', '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()

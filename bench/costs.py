"""What `alo` costs in fits, what compiling and importing cost, and the memory of very wide data."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
from cases import CASES, Case, Population
from tools import our_model


def seconds(call, *args):
    import jax

    start = time.perf_counter()
    jax.block_until_ready(call(*args))
    return time.perf_counter() - start


def alo_in_fits(name):
    import equinox as eqx

    import alojax as aj

    case, data = CASES[name], Population(CASES[name], 0)
    # A strength near the best, found without tune so that alo's is the process's first call.
    strength = 0.6 * np.sqrt(case.rows * (1 if case.binary else 4)) if case.sparse else 50.0
    model = our_model(case)
    model = eqx.tree_at(lambda model: model.penalty, model, type(model.penalty)(strength))
    alo = partial(aj.alo, uncertainty=False)
    first = seconds(aj.alo, model, data.X, data.y)
    pairs = [[seconds(call, model, data.X, data.y) for call in (aj.fit, alo, aj.alo)] for _ in range(8)]
    fit, bare, full = np.median(pairs[1:], axis=0)
    target = 1.5 if case.sparse else 2.5
    print(f"| {name} | {fit:.3g} | {bare / fit:.2f} | {target} | {full / fit:.2f} | {first - full:.1f} |")


def wide(sparse, call):
    import alojax as aj

    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 100_000))
    y = X[:, :5].sum(axis=1) + rng.normal(size=200)
    model = our_model(Case(*X.shape, 5, False, sparse, 0, 0, 0))
    model = aj.Model(model.loss, type(model.penalty)(60.0))
    taken = [seconds(getattr(aj, call), model, X, y) for _ in range(2)][-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {type(model.penalty).__name__} | {call} | {taken:.2g} | {peak:.2f} |")


def import_seconds():
    program = "import time, jax, equinox; t = time.perf_counter(); import alojax; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))


def alone(target, *args):
    process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


if __name__ == "__main__":
    print(
        "| case | fit, s | alo in fits | target | with `se` | alo's first call adds, s |\n" + "|---" * 6 + "|",
        flush=True,
    )
    for name in CASES:
        alone(alo_in_fits, name)
    print("\n| 200x100000 | call | seconds | peak GB |\n" + "|---" * 4 + "|", flush=True)
    for sparse in (False, True):
        for call in ("alo", "tune"):
            alone(wide, sparse, call)
    print(f"\nImporting alojax adds {import_seconds():.2f} s to jax and equinox.")

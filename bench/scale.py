"""Time and memory on large data, for docs/scale.md. Each line is measured in a process of its own, on Linux.

Give the parts to run: sparse, accuracy, tall, growth or capped. Each takes at most a few minutes.
"""

import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse
from cases import Case
from costs import alone
from tools import our_model


def resident(field):
    """Bytes: VmRSS now, VmHWM at the peak, or VmSize of address space."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def measured(call):
    """The result, its seconds, and the peak memory beyond what was held before."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    result = call()
    float(getattr(result, "risk", result).value)
    return result, time.perf_counter() - start, resident("VmHWM") - before


def labels(X, nonzero, binary, rng):
    coef = np.zeros(X.shape[1])
    coef[:nonzero] = rng.normal(size=nonzero)
    z = X @ coef
    z *= 2 / z.std()
    return 1.0 * (rng.random(len(z)) < 1 / (1 + np.exp(-z))) if binary else z + rng.normal(size=len(z))


def sparse_data(rows, columns, density, nonzero, binary):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((rows, columns), density=density, rng=rng, data_sampler=rng.standard_normal)
    return X.tocsr(), labels(X, nonzero, binary, rng)


def setting(binary, lasso):
    """The package, a model and its name."""
    import alojax as aj

    warnings.simplefilter("ignore")
    name = ("lasso" if lasso else "ridge") + " logistic" * binary
    return aj, our_model(Case(0, 0, 0, binary, lasso, 0, 0, 0)), name


def sparse(binary, lasso):
    aj, model, name = setting(binary, lasso)
    X, y = sparse_data(100_000, 50_000, 1e-3, 2500, binary)
    (X, fresh), (y, truth) = (X[:50_000], X[50_000:]), np.split(y, 2)
    best, seconds, _ = measured(lambda: aj.tune(model, X, y))
    z, risk = np.asarray(best.fit.predict(fresh)), best.risk
    new = np.mean(np.logaddexp(0, z) - truth * z if binary else (truth - z) ** 2)
    print(
        f"| {name} | {seconds:.0f} | {resident('VmHWM') / 1e9:.2f} | {len(best.history['risk'])} | {risk.df:.0f} "
        f"| {risk.value:.4f} ± {risk.se:.4f} | {risk.monte_carlo_error or 0:.4f} | {new:.4f} |"
    )


def accuracy(binary, lasso):
    aj, model, name = setting(binary, lasso)
    X, y = sparse_data(2000, 2000, 0.02, 200, binary)
    best = aj.path(model, X, y, strengths=np.geomspace(30, 2, 7), uncertainty=False).best
    direct = aj.alo(best, X.toarray(), y, uncertainty=False)
    risks = [aj.alo(best, X, y, uncertainty=False, probes=128, key=key) for key in range(5)]
    errors, told = np.array([(risk.value - direct.value, risk.monte_carlo_error) for risk in risks]).T / direct.value
    plain = np.mean([risk.pointwise.mean() for risk in risks]) / direct.value - 1
    print(
        f"| {name} | {direct.df / len(y):.2f} | {plain:+.2%} | {errors.mean():+.2%} | {errors.std(ddof=1):.2%} "
        f"| {np.sqrt(np.mean(told**2)):.2%} | {abs(errors).max():.2%} |"
    )


def dense(rows, columns, calls=2):
    aj, model, _ = setting(True, False)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = labels(X, columns, True, rng)
    runs = [measured(lambda: aj.tune(model, X, y)) for _ in range(calls)]
    (best, seconds, _), peak = runs[-1], max(run[2] for run in runs)
    tried = len(best.history["risk"])
    memory = f"{peak / 1e9:.2f} | {peak / X.nbytes:.1f}"
    print(f"| {rows}×{columns} | {seconds:.3g} | {tried} | {seconds / tried:.3g} | {memory} |")


def capped(gigabytes):
    aj, model, _ = setting(True, False)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 50))
    y = labels(X, 50, True, rng)
    aj.fit(model, X, y)  # so that JAX has started its threads
    limit = resident("VmSize") + int(gigabytes * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    start = time.perf_counter()
    try:
        aj.tune(aj.Model(model.loss, model.penalty, kernel=aj.kernels.Rbf(7.0)), X, y)
    except ValueError as error:
        print(f"Refused in {time.perf_counter() - start:.3f} s: {error}")
    else:
        sys.exit("It was not refused.")


MODELS = [(False, True), (True, True), (False, False), (True, False)]
DENSE = "ridge logistic | seconds | strengths | seconds each | peak GB beyond X | in copies of X"
PARTS = {
    "sparse": (
        "50000×50000 | seconds | peak GB | strengths | df | risk | Monte Carlo error | risk on fresh rows",
        sparse,
        MODELS[:2],
    ),
    "accuracy": (
        "2000×2000 | df per row | bias before | bias after | scatter | reported error | worst of 5",
        accuracy,
        MODELS,
    ),
    "tall": (DENSE, dense, [(1_000_000, 100, 1)]),
    "growth": (DENSE, dense, [(20_000, 100), (200_000, 100), (20_000, 1000)]),
    "capped": ("", capped, [(2,)]),
}

if __name__ == "__main__":
    for header, line, settings in (PARTS[part] for part in sys.argv[1:] or PARTS):
        print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|" if header else "", flush=True)
        for arguments in settings:
            alone(line, *arguments)

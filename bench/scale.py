"""Time and memory on large data, for docs/scale.md. Each line is measured in a process of its own, on Linux.

Give the cases to run, by the names in CASES, or none for all. Each takes at most a few minutes.
"""

import resource
import sys
import time
import warnings
from functools import partial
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


def word_counts(rows, words):
    """100 words a row, by Zipf's law, and classes that depend on all of them."""
    rng, common = np.random.default_rng(0), 1 / np.arange(10, words + 10)
    row, word = np.repeat(np.arange(rows), 100), rng.choice(words, 100 * rows, p=common / common.sum())
    X = scipy.sparse.csr_array((np.ones(len(row)), (row, word)), shape=(rows, words))
    return X, 1.0 * (X @ rng.normal(size=words) / 4 + rng.logistic(size=rows) > 0)


def allele_counts(rows, variants, populations=12, drift=0.05):
    """Rare variants as 0, 1 or 2, whose frequencies differ between populations (Balding and Nichols 1995)."""
    rng, spread = np.random.default_rng(0), (1 - drift) / drift
    common = np.clip(rng.exponential(0.04, variants), 0.002, 0.5)
    frequencies = rng.beta(common * spread, (1 - common) * spread, (populations, variants))
    members = np.array_split(rng.integers(0, populations, rows), rows // 200)
    X = scipy.sparse.vstack([scipy.sparse.csr_array(1.0 * rng.binomial(2, frequencies[each])) for each in members])
    return X.tocsr(), labels(X, variants, False, rng)


def setting(binary, lasso):
    """The package, a model and its name."""
    import alojax as aj

    warnings.simplefilter("ignore")
    name = ("lasso" if lasso else "ridge") + " logistic" * binary
    return aj, our_model(Case(0, 0, 0, binary, lasso, 0, 0, 0)), name


def halves(X, y):
    rows = len(y) // 2
    return X[:rows], y[:rows], X[rows:], y[rows:]


def fresh_risk(z, y, binary):
    values = np.logaddexp(0, z) - y * z if binary else (y - z) ** 2
    return f"{values.mean():.4f} ± {values.std() / len(y) ** 0.5:.4f}"


def search(kind, binary, lasso):
    aj, model, name = setting(binary, lasso)
    draw = {
        "text": partial(word_counts, 10_000, 20_000),
        "genotypes": partial(allele_counts, 10_000, 20_000),
        "scattered": partial(sparse_data, 100_000, 50_000, 1e-3, 2500, binary),
    }
    X, y, fresh, truth = halves(*draw[kind]())
    best, seconds, _ = measured(lambda: aj.tune(model, X, y))
    risk, scatter = best.risk, best.risk.monte_carlo_error
    print(
        f"| {kind}, {X.shape[0]}×{X.shape[1]} | {name} | {seconds:.1f} | {resident('VmHWM') / 1e9:.1f} "
        f"| {risk.value:.4f} ± {risk.se:.4f} | {'exact' if scatter is None else f'{scatter:.4f}'} "
        f"| {fresh_risk(np.asarray(best.fit.predict(fresh)), truth, binary)} |"
    )


def text_by_scikit_learn():
    """With the faster of one BLAS thread and all."""
    from sklearn.linear_model import LogisticRegressionCV
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    X, y, fresh, truth = halves(*word_counts(10_000, 20_000))
    peer, times = LogisticRegressionCV(cv=10, scoring="neg_log_loss"), []
    for threads in (1, None):
        with threadpool_limits(threads):
            start = time.perf_counter()
            peer.fit(X, y)
            times.append(time.perf_counter() - start)
    seconds, new = min(times), fresh_risk(peer.decision_function(fresh), truth, True)
    print(f"| the same | `LogisticRegressionCV(cv=10)` | {seconds:.1f} | {resident('VmHWM') / 1e9:.1f} | | | {new} |")


def text_alo():
    """Beside the textbook formula, from the inverse of an n×n matrix whose constant stands for the intercept."""
    aj, _, _ = setting(False, False)
    X, y, _, _ = halves(*word_counts(10_000, 20_000))
    risk, seconds, _ = measured(lambda: aj.alo(aj.Model(aj.losses.Squared(), aj.penalties.Ridge(1.0)), X, y))
    print(f"| `alo`, with its standard error | {seconds:.1f} | {risk.value:.6f} |")
    start = time.perf_counter()
    inverse = np.linalg.inv((X @ X.T).toarray() + np.eye(len(y)) + 1e4)
    value = np.mean((inverse @ y / inverse.diagonal()) ** 2)
    print(f"| NumPy's n×n inverse | {time.perf_counter() - start:.1f} | {value:.6f} |")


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
SEARCH = "X | model | seconds | peak GB | risk | Monte Carlo error | risk on fresh rows"
ACCURACY = "2000×2000 | df per row | bias before | bias after | scatter | reported error | worst of 5"
DENSE = "ridge logistic | seconds | strengths | seconds each | peak GB beyond X | in copies of X"
CASES = {
    "text": (SEARCH, [(search, "text", True, False), (text_by_scikit_learn,)]),
    "genotypes": (SEARCH, [(search, "genotypes", False, False)]),
    "ridge": (SEARCH, [(search, "scattered", False, False)]),
    "lasso": (SEARCH, [(search, "scattered", False, True)]),
    "ridge-logistic": (SEARCH, [(search, "scattered", True, False)]),
    "lasso-logistic": (SEARCH, [(search, "scattered", True, True)]),
    "text-alo": ("ridge at strength 1 on text, 5000×20000 | seconds | risk", [(text_alo,)]),
    "accuracy": (ACCURACY, [(accuracy, *model) for model in MODELS]),
    "tall": (DENSE, [(dense, 1_000_000, 100, 1)]),
    "growth": (DENSE, [(dense, 20_000, 100), (dense, 200_000, 100), (dense, 20_000, 1000)]),
    "capped": ("", [(capped, 2)]),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"There is no case {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    last = None
    for header, lines in (CASES[name] for name in sys.argv[1:] or CASES):
        if header != last:
            print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|" if header else "", flush=True)
        last = header
        for line in lines:
            alone(*line)
